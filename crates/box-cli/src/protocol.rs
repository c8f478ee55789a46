//! What clients and the supervisor say to each other.
//!
//! A client outside sends [`VERSION`] and an [`Errand`]; one in a sandbox sends only a [`Start`].
//! A start comes with three standard streams, and is followed by `box_sandbox::Control` messages.

use std::ffi::OsString;
use std::path::PathBuf;

use box_core::Fit;
use box_core::approvals::Answer;
use box_core::config::{Caller, Containment, Overrides, Sources};
use box_core::workbench::Question;
use box_sandbox::process::Inheritance;
use serde::{Deserialize, Serialize};

/// The first message, and [`Event::Failed`] in answer to it, keep their form in every version.
pub const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), " (protocol 1)");

#[derive(Serialize, Deserialize)]
pub struct Opening {
    pub sources: Sources,
    pub caller: Caller,
    pub overrides: Overrides,
    /// Whether the configuration was named, and not merely found.
    pub named: bool,
}

/// All but a run get one [`Event::Answer`].
#[derive(Serialize, Deserialize)]
pub enum Errand {
    Run(Box<Opening>, Box<Start>),
    Ask(Box<Opening>, Question),
    /// Keeps the box loaded. It is accepted like a run, and answered once the client has no more to say.
    Hold(Box<Opening>),
    Status,
    Reset,
    Pending {
        run: Option<String>,
        limit: usize,
    },
    Answer(String, Answer),
}

#[derive(Default, Serialize, Deserialize)]
pub struct Status {
    pub running: bool,
    pub config: Option<PathBuf>,
    pub policy: Option<PathBuf>,
    /// The ids of those in force.
    pub rules: Vec<String>,
    pub enforced: bool,
    pub network: String,
    /// Why the files as they are now are not in force.
    pub error: Option<String>,
    /// Why everything is denied.
    pub fault: Option<String>,
    pub notices: Vec<String>,
    pub sandboxes: Vec<Sandboxed>,
}

#[derive(Serialize, Deserialize)]
pub struct Sandboxed {
    pub run: String,
    pub source: String,
    pub reads_mediated: bool,
    pub containment: Containment,
    /// Its run's, and what enforces them.
    pub limits: Option<String>,
    #[serde(flatten)]
    pub fit: Fit,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Start {
    pub job: Job,
    pub inheritance: Inheritance,
    /// Whether the workload gets the terminal from the start.
    pub foreground: bool,
    /// Whether its client can put a question to a person.
    pub attended: bool,
    pub quiet: bool,
}

impl Start {
    /// Whether it gets a banner and a summary.
    pub fn is_narrated(&self) -> bool {
        matches!(self.job, Job::Agent(_) | Job::Step(_)) && !self.quiet
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Job {
    /// `agent.command`, with these words added.
    Agent(Vec<OsString>),
    /// Another command, as the agent.
    Command(Vec<OsString>),
    /// The same, as a step of a workflow.
    Step(Vec<OsString>),
    Server(String),
    /// The one in the overrides.
    AdHocServer,
    /// Writes the policy's schemas to this directory.
    Schema(PathBuf),
    /// From inside a sandbox, about its own run.
    Why(Question),
    /// From inside a sandbox: a page for the user's browser.
    Open(String),
    /// Whichever table a program and its arguments stand for. The program is an alias's bare name,
    /// or the true path of a tool's program.
    Alias {
        program: PathBuf,
        args: Vec<OsString>,
        cwd: OsString,
    },
}

#[derive(Serialize, Deserialize)]
pub enum Event {
    /// The supervisor will stay for this client. Before this, nothing has been started.
    Accepted,
    /// The id of a step's run.
    Recorded(String),
    /// Before the workload starts, or after it has ended.
    Notice(String),
    /// Harmless lines, after the workload has ended.
    Summary(Vec<String>),
    /// A notice while it runs.
    Remark(String),
    /// The run with this id has a question.
    Asked(String),
    /// The box's files have been edited.
    Refitted(Fit),
    Answer(serde_json::Value),
    /// With the outer end of the workload's terminal, if it has one.
    Started,
    Stopped {
        signal: i32,
    },
    Exited {
        status: u8,
    },
    Failed {
        message: String,
        status: u8,
    },
    /// The alias stands for no table with these arguments.
    NotATable,
}
