//! `box workflow`: a client of the supervisor that asks for one run for each step of a recipe.

mod agents;
mod console;
mod inputs;
mod launch;
mod recipes;
mod runner;
mod step;

use box_core::text::printable;
use box_workflow::Report;
use box_workflow::journal::{Run, Store};

use crate::arguments::WorkflowCommand;
use crate::error::{Error, say};
use crate::invocation::Invocation;
use crate::output::print_each;

/// Why a workflow is not started.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("`{}` is not KEY=VALUE\n  fix: put quotes around a value with spaces, as in task='add a flag'", printable(.0))]
    NotAnInput(String),
    #[error("the recipe has no input `{}`\n  fix: {}", printable(.key), if .declared.is_empty() { "give it none".into() } else { format!("use: {}", .declared.join(", ")) })]
    UnknownInput { key: String, declared: Vec<String> },
    #[error("the input `{0}` is given twice\n  fix: keep one of the two")]
    RepeatedInput(String),
    #[error("the recipe needs more inputs\n  fix: add {}=VALUE", .0.join("=VALUE "))]
    MissingInputs(Vec<String>),
    #[error(
        "`{0}` stands for the box's agent, and the box has none\n  \
         fix: pass --preset, or set `presets`, `agent.command` or `workflow.agents.{0}.command` in box.toml"
    )]
    NoHarness(String),
    #[error("the workflow run {0} has completed\n  fix: see its output with `box workflow status {0}`")]
    Completed(String),
    #[error("that run began {0}\n  fix: resume it with the same --config, from the same directory")]
    Elsewhere(String),
}

impl Invocation {
    pub fn workflow(&self, command: WorkflowCommand) -> Result<u8, Error> {
        match command {
            WorkflowCommand::Run { recipe, inputs, detach, flags } => {
                self.run_workflow(&recipe, &inputs, flags, detach)
            }
            WorkflowCommand::Resume { run, detach, quiet } => {
                let is_resumable =
                    |run: &Run| Report::new(run, false).is_ok_and(|report| report.is_resumable());
                self.resume_workflow(self.workflow_runs()?.find(run.as_deref(), is_resumable)?, detach, quiet)
            }
            WorkflowCommand::Validate { recipe } => self.validate_recipes(recipe.as_deref()),
            WorkflowCommand::List(format) => self.list_recipes(format.json),
            WorkflowCommand::Status { run: None, format } => self.list_workflow_runs(format.json),
            WorkflowCommand::Status { run, format } => {
                let run = self.workflow_runs()?.find(run.as_deref(), |_| true)?;
                print_each(&[Report::new(&run, true)?], format.json).map(|()| 0)
            }
            WorkflowCommand::Cancel { run } => {
                let run = self.workflow_runs()?.find(run.as_deref(), Run::is_running)?;
                run.cancel()?;
                print_each(&[Report::new(&run, false)?], false).map(|()| 0)
            }
        }
    }

    fn workflow_runs(&self) -> Result<Store, Error> {
        Ok(Store::new(&self.box_dir()?.private()))
    }

    /// A journal that cannot be read does not hide the others.
    fn list_workflow_runs(&self, json: bool) -> Result<u8, Error> {
        let runs = self.workflow_runs()?.runs()?;
        let read =
            |run| Report::new(run, false).inspect_err(|error| say(format_args!("error: {error}"))).ok();
        let reports: Vec<_> = runs.iter().filter_map(read).collect();
        if runs.is_empty() && !json {
            say(format_args!("no workflow has run in this box"));
        }
        print_each(&reports, json).map(|()| u8::from(reports.len() < runs.len()))
    }
}
