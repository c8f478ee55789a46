//! What the agents that a recipe names stand for in a box.

use std::collections::BTreeMap;

use box_core::LoadError;
use box_core::config::{Config, StepAgent};
use box_workflow::{Recipe, Step};

use super::Refusal;
use crate::error::Error;

/// Each has a command.
pub(super) type Agents = BTreeMap<String, StepAgent>;

fn agent_of<'a>(step: &Step, recipe: &Recipe, config: &'a Config) -> Result<&'a StepAgent, LoadError> {
    config.step_agents.get(&step.agent).ok_or_else(|| {
        let known: Vec<_> = config.step_agents.keys().map(String::as_str).collect();
        let fix = format!(
            "declare it in a trusted box.toml as `[workflow.agents.NAME]`, or use one of: {}",
            known.join(", ")
        );
        recipe.file.error(step.agent_at, format!("there is no agent `{}`", step.agent), fix)
    })
}

/// Returns the recipe's notices, with those that depend on its agents.
pub(super) fn check(recipe: &Recipe, config: &Config) -> Result<Vec<String>, LoadError> {
    let mut notices = recipe.notices.clone();
    for (id, step) in recipe.steps() {
        if agent_of(step, recipe, config)?.read_only && step.has_artifacts() {
            let place = recipe.file.place(step.agent_at);
            notices.push(format!(
                "{place}: `{id}` is read-only, so it cannot write an artifact in the project. Use {{{{{id}.output}}}}"
            ));
        }
    }
    Ok(notices)
}

pub(super) fn resolve(recipe: &Recipe, config: &Config) -> Result<Agents, Error> {
    let headless = config.headless_command();
    let resolve = |(_, step): (_, &Step)| {
        let mut agent = agent_of(step, recipe, config)?.clone();
        if agent.command.is_empty() {
            agent.command = headless.clone().ok_or_else(|| Refusal::NoHarness(step.agent.clone()))?;
        }
        Ok((step.agent.clone(), agent))
    };
    recipe.steps().map(resolve).collect()
}
