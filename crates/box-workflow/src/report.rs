//! A run as `box workflow status` shows it.

use std::fmt;
use std::path::PathBuf;

use box_core::text::printable;
use serde::Serialize;

use crate::journal::{End, Entry, Error, Run};

#[derive(Serialize)]
pub struct Report {
    id: String,
    name: String,
    #[serde(flatten)]
    standing: Standing,
    /// In the order in which they began.
    steps: Vec<StepReport>,
    #[serde(skip_serializing_if = "Option::is_none")]
    log: Option<PathBuf>,
    #[serde(skip)]
    detailed: bool,
}

#[derive(Serialize)]
struct StepReport {
    id: String,
    /// Its id in the box's records, if it came as far as to have one.
    run: Option<String>,
    #[serde(flatten)]
    standing: Standing,
}

#[derive(Clone, Serialize)]
struct Standing {
    state: State,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    output: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum State {
    Running,
    Interrupted,
    Completed,
    Failed,
    Paused,
    Cancelled,
}

impl Standing {
    const RUNNING: Self = Self { state: State::Running, reason: None, output: None };

    fn new(end: End, detailed: bool) -> Self {
        let (state, reason, output) = match end {
            End::Completed(output) => (State::Completed, None, detailed.then_some(output)),
            End::Failed(failure) => (State::Failed, Some(failure.why), None),
            End::Paused(why) => (State::Paused, Some(why), None),
            End::Cancelled => (State::Cancelled, None, None),
        };
        Self { state, reason, output }
    }

    fn line(&self, subject: &str) -> String {
        let (state, reason) =
            (format!("{:?}", self.state).to_lowercase(), self.reason.as_deref().unwrap_or_default());
        printable(format!("{state:<11}  {subject}  {}", reason.lines().next().unwrap_or_default()).trim_end())
            .into()
    }
}

impl Report {
    /// Only a `detailed` one has outputs, and shows its steps.
    pub fn new(run: &Run, detailed: bool) -> Result<Self, Error> {
        // Before and after, since it may end or be resumed while it is read.
        let (was_running, (start, entries)) = (run.is_running(), run.read()?);
        let log = Some(run.log()).filter(|log| log.exists());
        let mut report = Self {
            id: run.id.clone(),
            name: start.name,
            standing: Standing::RUNNING,
            steps: Vec::new(),
            log,
            detailed,
        };
        for entry in entries {
            report.note(entry?);
        }
        if !was_running && !run.is_running() {
            report.interrupt();
        }
        Ok(report)
    }

    fn note(&mut self, entry: Entry) {
        match entry {
            Entry::Began { step, run } => {
                self.steps.push(StepReport { id: step, run: Some(run), standing: Standing::RUNNING })
            }
            Entry::Ended { step, end } => {
                let standing = Standing::new(end, self.detailed);
                match self
                    .steps
                    .iter_mut()
                    .rfind(|own| own.id == step && own.standing.state == State::Running)
                {
                    Some(begun) => begun.standing = standing,
                    None => self.steps.push(StepReport { id: step, run: None, standing }),
                }
            }
            Entry::Stopped(end) => self.standing = Standing::new(end, self.detailed),
            Entry::Resumed => {
                self.interrupt();
                self.standing = Standing::RUNNING;
            }
        }
    }

    fn interrupt(&mut self) {
        let all = self.steps.iter_mut().map(|step| &mut step.standing).chain([&mut self.standing]);
        all.filter(|own| own.state == State::Running).for_each(|own| own.state = State::Interrupted);
    }

    pub fn is_resumable(&self) -> bool {
        !matches!(self.standing.state, State::Running | State::Completed)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}  {}", self.id, self.standing.line(&self.name))?;
        if !self.detailed {
            return Ok(());
        }
        for step in &self.steps {
            let subject = step.run.as_ref().map_or(step.id.clone(), |run| format!("{} (run {run})", step.id));
            write!(f, "\n  {}", step.standing.line(&subject))?;
        }
        if let Some(log) = &self.log {
            write!(f, "\nIts progress is in {}", printable(&log.to_string_lossy()))?;
        }
        self.standing
            .output
            .iter()
            .try_for_each(|output| write!(f, "\n\n{}", box_core::text::printable_lines(output)))
    }
}
