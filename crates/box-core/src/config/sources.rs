//! The files that define a box.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::layers::Layer;
use super::{Caller, Config, Overrides, raw, with_loader};
use crate::paths::{expand, resolve_existing};
use crate::{LoadError, SourceFile};

/// The texts that define a box. With no `config`, the built-in defaults apply.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sources {
    pub config: Option<SourceFile>,
    pub policy: Option<SourceFile>,
    pub layers: Vec<Layer>,
    /// Whether `config` and `policy` were merely found, and so can only tighten.
    pub untrusted: bool,
}

fn read_config(path: &Path, caller: &Caller) -> Result<SourceFile, LoadError> {
    let path = expand(path, &caller.cwd, &caller.home()?.real);
    // The directory is resolved so that two spellings of one file are one box.
    SourceFile::read(&match (path.parent(), path.file_name()) {
        (Some(directory), Some(name)) => resolve_existing(directory).join(name),
        _ => path,
    })
}

impl Sources {
    /// A box's own files, if it has any, and the layers above them.
    pub fn read(path: Option<&Path>, caller: &Caller) -> Result<Self, LoadError> {
        let own = path.map_or(Ok(Self::default()), |path| Self::read_own(path, caller))?;
        Ok(Self { layers: Layer::read_all(&own, caller)?, ..own })
    }

    pub(super) fn read_own(path: &Path, caller: &Caller) -> Result<Self, LoadError> {
        let config = read_config(path, caller)?;
        let (document, _) = raw::Document::parse_only(&config, &["policy"])?;
        let policy = with_loader(&config, caller, |loader| {
            let Some(key) = document.policy else { return Ok(None) };
            let (raw::PolicyKey::Path(source) | raw::PolicyKey::Table { source, .. }) = key.get_ref();
            let path = loader.path(source);
            let missing = format!("the policy {} does not exist", path.display());
            loader.require(&key, path.exists(), &missing, "create it, or correct the path")?;
            SourceFile::read(&path).map(Some)
        })?;
        Ok(Self { config: Some(config), policy, ..Self::default() })
    }

    /// Whether they give the same configuration, whatever the policies.
    pub fn is_configured_as(&self, other: &Self) -> bool {
        let layers = |sources: &'_ Self| {
            sources
                .layers
                .iter()
                .map(|layer| (layer.config.clone(), layer.policies.len()))
                .collect::<Vec<_>>()
        };
        (&self.config, self.untrusted, layers(self)) == (&other.config, other.untrusted, layers(other))
    }

    /// The top-level keys in which two configurations differ, apart from what applies at once.
    pub fn differences(&self, other: &Self) -> Option<String> {
        let [old, new] = [self, other].map(|sources| {
            let layers = sources.layers.iter().filter_map(|layer| {
                Some((
                    format!("the {} layer", layer.name),
                    layer.config.as_ref()?.text.parse::<toml::Table>().ok()?.into(),
                ))
            });
            let mut table = sources
                .config
                .iter()
                .flat_map(|file| file.text.parse::<toml::Table>())
                .next()
                .unwrap_or_default();
            table.remove("policy");
            table.extend(layers.chain(sources.untrusted.then(|| ("trust".into(), false.into()))));
            drop_live_keys(&mut table);
            table
        });
        let keys: std::collections::BTreeSet<_> =
            old.keys().chain(new.keys()).filter(|&key| old.get(key) != new.get(key)).collect();
        (!keys.is_empty()).then(|| keys.iter().map(|key| format!("`{key}`")).collect::<Vec<_>>().join(", "))
    }
}

fn drop_live_keys(table: &mut toml::Table) {
    table.retain(|key, value| {
        let toml::Value::Table(inner) = value else { return true };
        if key == "network" {
            inner.retain(|key, _| !["mode", "allow", "deny", "allow_private"].contains(&key));
        }
        drop_live_keys(inner);
        !inner.is_empty()
    });
}

impl Config {
    /// The directory of the box that `file` defines, whether or not the rest of it is valid.
    pub fn locate(file: Option<&Path>, caller: &Caller, overrides: &Overrides) -> Result<PathBuf, LoadError> {
        let file = file.map_or(Ok(super::no_file(caller)), |path| read_config(path, caller))?;
        with_loader(&file, caller, |loader| {
            Ok(resolve_existing(&loader.locate(&raw::Document::salvage(&file), overrides)?.0))
        })
    }
}
