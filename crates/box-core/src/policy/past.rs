//! What a policy's temporal blocks need of the past, and what the records have of it.

use super::Policy;
use super::leaf::{Leaf, Sought};
use crate::config::Config;
use crate::event::{Action, Event, Kind, Value};
use crate::paths::expand;
use crate::records::read::Only;
use crate::text::sha256_hex;

/// No run's records have everything.
const EVERYTHING: &str = "everything";
const READS: &str = "reads";
const EXITS: &str = "exits";

pub(crate) struct Block<'a> {
    pub rule: &'a str,
    /// Changes whenever the events that the history keeps for it do.
    pub digest: String,
    pub reach: i64,
    /// Those of [`Policy::recorded`] without which the records cannot serve it.
    pub needs: Vec<String>,
}

fn label(name: &str, config: &Config) -> String {
    let globs = config
        .labels
        .iter()
        .find(|(own, _)| own == name)
        .map(|(_, globs)| globs.iter().map(ToString::to_string));
    format!("label {name} {}", &sha256_hex(format!("{:?}", globs.map(Vec::from_iter)).as_bytes())[..16])
}

impl Sought {
    /// What is recorded of it only because a rule looks for it.
    fn asks_for(&self, config: &Config) -> Vec<String> {
        let outside =
            |path: &&str| !config.agent.is_granted(&expand(path, &config.workspace, &config.home.real));
        match self.action {
            Some(Action::ShellExec | Action::ShellSpawn) if self.kind == Kind::Response.name() => {
                vec![EXITS.into()]
            }
            Some(action @ Action::Tool(_)) => {
                let fields = self.paths.iter().map(String::as_str).chain([""]);
                fields.map(|path| format!("{} {path}", action.name())).collect()
            }
            Some(action) if action.is_file() => {
                self.literal("input.path").filter(outside).map(String::from).into_iter().collect()
            }
            _ => Vec::new(),
        }
    }

    fn needs(&self, config: &Config) -> Vec<String> {
        let mut needs = self.asks_for(config);
        if self.action.is_some_and(Action::is_file) {
            needs.extend(self.members_of("input.labels").map(|name| label(name, config)));
        }
        let labelled = |(path, value): &(String, Value)| {
            path.starts_with("input.labels.") && *value == Value::Bool(true)
        };
        if self.action == Some(Action::FsRead) && !self.literals.iter().any(labelled) {
            needs.push(READS.into());
        }
        needs
    }
}

impl Policy {
    /// What the records have under this policy and configuration, of all that they have only at times.
    pub(crate) fn recorded(&self, config: &Config) -> Vec<String> {
        let asked =
            self.leaves.iter().flat_map(|leaf| &leaf.sought).flat_map(|sought| sought.asks_for(config));
        let labels = config.labels.iter().map(|(name, _)| label(name, config));
        asked.chain(labels).chain(config.log_reads.then(|| READS.into())).collect()
    }

    /// In the order of their indices.
    pub(crate) fn blocks<'a>(&'a self, config: &'a Config) -> impl Iterator<Item = Block<'a>> {
        self.leaves.iter().map(|Leaf { rule, sought, selective, reach, .. }| {
            let mut needs: Vec<_> = sought.iter().flat_map(|sought| sought.needs(config)).collect();
            needs.extend((!selective).then(|| EVERYTHING.into()));
            let kept: Vec<_> =
                sought.iter().map(|sought| (sought.action, &sought.kind, &sought.literals)).collect();
            let digest = sha256_hex(&serde_json::to_vec(&(reach, kept, &needs)).unwrap_or_default());
            Block { rule: &self.reason(*rule).id, digest, reach: *reach, needs }
        })
    }

    pub(crate) fn sought_by(&self, blocks: &[usize]) -> Only {
        let leaves = || blocks.iter().map(|&index| &self.leaves[index]);
        let actions = leaves().flat_map(|leaf| &leaf.sought).filter_map(|sought| sought.action);
        if leaves().all(|leaf| leaf.selective) { Only::Actions(actions.collect()) } else { Only::All }
    }

    /// Whether one of these blocks needs the event.
    pub(crate) fn any_needs(&self, blocks: &[usize], event: &Event) -> bool {
        blocks.iter().any(|&index| self.leaves[index].needs(event))
    }
}
