//! A configuration in a few lines, for the start of a run.

use std::collections::BTreeSet;
use std::path::Path;

use super::{Config, Right, Role, Source};
use crate::network::Mode;
use crate::paths::spell;
use crate::policy::Unmatched;

/// How many of one kind are named.
const MAX_NAMED: usize = 4;

const VERBS: [&str; 4] = ["change", "read", "list", "stat"];

/// Its place in [`VERBS`].
fn rank(right: Right) -> usize {
    match right {
        Right::Write => 0,
        Right::Read | Right::Exec => 1,
        Right::List => 2,
        Right::Metadata => 3,
    }
}

fn some_of(names: impl IntoIterator<Item = String>) -> Option<String> {
    let names = BTreeSet::from_iter(names);
    let rest = (names.len() > MAX_NAMED).then(|| format!("{} more", names.len() - MAX_NAMED));
    Some(names.into_iter().take(MAX_NAMED).chain(rest).collect::<Vec<_>>().join(", "))
        .filter(|own| !own.is_empty())
}

fn joined(parts: impl IntoIterator<Item = Option<String>>) -> Option<String> {
    Some(parts.into_iter().flatten().collect::<Vec<_>>().join("; ")).filter(|own| !own.is_empty())
}

impl Config {
    /// Each line's topic and text. If the run is `attended`, there is a person to ask.
    pub fn overview(&self, attended: bool) -> Vec<(&'static str, String)> {
        let (home, grants) = (&self.home.real, &self.agent.grants);
        // A path is named once, for the most that can be done to it.
        let most = |path: &Path| {
            grants.iter().filter(|own| own.path.real.as_path() == path).map(|own| rank(own.right)).min()
        };
        let files = joined(VERBS.iter().enumerate().map(|(place, verb)| {
            let paths = grants.iter().filter(|own| most(&own.path.real) == Some(place));
            let toolchains =
                (self.dev.is_some() && place == rank(Right::Read)).then(|| "your toolchains".to_owned());
            some_of(paths.map(|own| spell(&own.path.real, home)).chain(toolchains))
                .map(|list| format!("can {verb} {list}"))
        }));
        let network = self.network_for(&Role::Agent, &self.agent);
        let hosts = joined([
            (network.mode == Mode::Open).then(|| "any public host".into()),
            (network.mode == Mode::Common).then(|| "downloads from registries and code hosts".into()),
            some_of(network.allow.iter().map(ToString::to_string)),
            (attended && self.unmatched() != Unmatched::Deny && network.mode != Mode::Open)
                .then(|| "asks about others".into()),
        ]);
        let secrets = self.routes.iter().filter(|route| route.is_used_by("agent")).filter_map(|route| {
            match &route.source {
                Source::Login { store, .. } => {
                    store.tokens().exists().then(|| format!("your {} login", route.name))
                }
                Source::Aws { .. } => Some("your AWS credentials".into()),
                _ => Some(route.variable.clone().unwrap_or_else(|| route.name.clone())),
            }
        });
        let top = self.workspace.ancestors().find(|top| top.join(".git").exists());
        let top = top.filter(|top| self.dev.is_some() && *top != home && !self.agent.is_granted(top));
        let lines = [
            ("presets", some_of(self.presets.iter().cloned())),
            ("files", files.or(Some("only what the policy permits".into()))),
            ("network", hosts.or(Some("only what the policy permits".into()))),
            ("secrets", some_of(secrets).map(|list| format!("{list}, kept outside"))),
            (
                "note",
                top.map(|top| {
                    format!("git will not find its repository: start in {} for that", spell(top, home))
                }),
            ),
        ];
        let notices = self.harnesses.iter().map(|harness| ("note", harness.notice.clone()));
        lines.into_iter().chain(notices).filter_map(|(topic, text)| Some((topic, text?))).collect()
    }
}
