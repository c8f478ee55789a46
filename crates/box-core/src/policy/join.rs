//! One policy from the files of several layers.

use std::path::Path;

use dogwood_language::ParsedPolicySet;

use super::{Policy, load, outline, schema};
use crate::{LoadError, SourceFile};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Origin<'a> {
    /// With the layer's name. Nothing below can loosen it.
    Binding(&'a str),
    Preset,
    Project,
    /// Only its forbids count.
    Untrusted,
}

impl Policy {
    /// `files` run from the top layer down.
    pub(crate) fn join(
        files: &[(Origin, &SourceFile)],
        labels: Vec<String>,
        servers: &[&str],
        home: &Path,
    ) -> Result<Self, LoadError> {
        if files.is_empty() {
            return Ok(Self::default());
        }
        let mut places = Vec::new();
        for (index, &(origin, file)) in files.iter().enumerate() {
            let outline = outline::of(file)?;
            for &(name, offset) in &outline.macros {
                let uses = |(_, above): &&(Origin, &SourceFile)| {
                    above.text.split(|c: char| !c.is_alphanumeric() && c != '_').any(|word| word == name)
                };
                if let Some((_, above)) = files[..index].iter().find(uses) {
                    return Err(file.error(
                        offset,
                        format!("this could change what `{name}` means in {}", above.path.display()),
                        "rename it",
                    ));
                }
            }
            // One that ends in the middle of a rule would run on into the next.
            if index + 1 < files.len() && origin != Origin::Preset {
                schema::service()
                    .and_then(|service| ParsedPolicySet::parse(&file.text, &service))
                    .map_err(|error| load::located(file, &error))?;
            }
            places.extend((0..outline.rules.len()).map(|number| (origin, number)));
        }
        let (joined, types) = (
            SourceFile::join(files.iter().map(|(_, file)| *file)),
            files.iter().any(|(origin, _)| *origin != Origin::Preset),
        );
        let mut policy = Self::load_checking(&joined, labels, servers, home, types)?;
        for (rule, (origin, number)) in policy.rules.iter_mut().zip(places) {
            if super::annotation(&rule.cedar, "id").is_none() {
                rule.reason.id = if let Origin::Binding(layer) = origin {
                    format!("{layer}.policy_{number}")
                } else {
                    format!("policy_{number}")
                }
                .into();
            }
            rule.binds = matches!(origin, Origin::Binding(_));
            if origin == Origin::Untrusted && !rule.forbids() {
                rule.actions.clear();
            }
        }
        Ok(policy)
    }
}
