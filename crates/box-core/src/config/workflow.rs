//! `[workflow.agents]`: the commands that a recipe's steps can name.

use std::collections::BTreeMap;

use super::{Config, Loader, MAX_TABLE_NAME, raw};
use crate::LoadError;
use crate::harness::Harness;

#[derive(Clone, Debug)]
pub struct StepAgent {
    /// If it is empty, [`Config::headless_command`] is meant.
    pub command: Vec<String>,
    pub read_only: bool,
}

pub(super) fn built_in() -> BTreeMap<String, StepAgent> {
    let agent = |(name, read_only): (&str, _)| (name.into(), StepAgent { command: Vec::new(), read_only });
    [("wf-planner", true), ("wf-coder", false)].map(agent).into()
}

impl Loader<'_> {
    pub(super) fn step_agents(&self, table: &raw::Workflow) -> Result<Vec<(String, StepAgent)>, LoadError> {
        let agent = |(name, raw::StepAgent { command, read_only }): (_, &_)| {
            let agent =
                StepAgent { command: self.command(command, &BTreeMap::new())?, read_only: *read_only };
            Ok((self.name(name, MAX_TABLE_NAME)?, agent))
        };
        table.agents.iter().map(agent).collect()
    }
}

impl Config {
    /// The box's agent, as a command that takes a prompt on stdin. One that no preset knows is run as it is.
    pub fn headless_command(&self) -> Option<Vec<String>> {
        let own = &self.agent.command;
        let Some(program) = own.first() else {
            let harness = self.harnesses.iter().find(|harness| !harness.headless.is_empty())?;
            return Some([&[harness.program.into()], &harness.headless[..]].concat());
        };
        let words = Harness::implied_by(program).and_then(Harness::named).unwrap_or_default().headless;
        // It may have the subcommand already.
        let has_first = words.first().is_some_and(|first| own.contains(first));
        Some([own, &words[usize::from(has_first)..]].concat())
    }
}
