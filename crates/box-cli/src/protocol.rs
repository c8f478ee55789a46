//! What clients and the supervisor say to each other.
//!
//! A client outside sends [`VERSION`] and an [`Opening`]; one in a sandbox sends only a [`Start`].
//! Either comes with three standard streams, and is followed by `box_sandbox::Control` messages.

use std::ffi::OsString;
use std::path::PathBuf;

use box_core::config::{Caller, Overrides, Sources};
use box_sandbox::process::Inheritance;
use serde::{Deserialize, Serialize};

/// The first message, and [`Event::Failed`] in answer to it, keep their form in every version.
pub const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), " (protocol 1)");

#[derive(Serialize, Deserialize)]
pub struct Opening {
    pub sources: Sources,
    pub caller: Caller,
    pub overrides: Overrides,
    pub start: Start,
}

#[derive(Serialize, Deserialize)]
pub struct Start {
    pub job: Job,
    pub inheritance: Inheritance,
    /// Whether the workload gets the terminal from the start.
    pub foreground: bool,
    pub quiet: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Job {
    /// `agent.command`, with these words added.
    Agent(Vec<OsString>),
    /// Another command, as the agent.
    Command(Vec<OsString>),
    Server(String),
    /// The one in the overrides.
    AdHocServer,
    /// Writes the policy's schemas to this directory.
    Schema(PathBuf),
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
    Notice(String),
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
