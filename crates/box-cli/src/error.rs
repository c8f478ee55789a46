//! The box's own failures, and the exit status of each.

use std::fmt::Display;
use std::io::{self, Write};
use std::path::PathBuf;

use box_core::text::printable;
use nix::errno::Errno;

const INSTALL_IT: &str =
    "\n  fix: install it, or give its path. A script's interpreter must be visible in the box too";

pub const BOX_FAILED: u8 = 125;
const REFUSED: u8 = 126;
const MISSING: u8 = 127;
const KILLED: u8 = 137;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Load(#[from] box_core::LoadError),
    #[error(transparent)]
    Open(#[from] box_core::OpenError),
    #[error(transparent)]
    Record(#[from] box_core::records::RecordError),
    #[error(transparent)]
    Setup(#[from] box_sandbox::SetupError),
    #[error(transparent)]
    Certificate(#[from] box_gateway::CertificateError),
    #[error(transparent)]
    Workbench(#[from] box_core::workbench::Error),
    #[error(transparent)]
    Approval(#[from] box_core::approvals::Error),
    #[error(transparent)]
    Undo(#[from] box_core::undo::Error),
    #[error(transparent)]
    Journal(#[from] box_workflow::journal::Error),
    #[error(transparent)]
    Workflow(#[from] crate::workflow::Refusal),
    #[error(transparent)]
    Denied(#[from] box_core::Denial),
    #[error("cannot start the browser: {0}. Open the page yourself")]
    Browser(#[from] box_core::config::CommandError),
    #[error("only an https:// page can be opened outside the box")]
    NotAPage,
    #[error("there is no preset for `{}`\n  fix: use one of: {}", printable(.0), harnesses())]
    NoHarness(String),
    #[error("{} exists already\n  fix: edit it, or move it away first", .0.display())]
    Exists(PathBuf),
    #[error("`box watch` needs a terminal\n  fix: use `box log --follow` and `box approve`")]
    NoTerminal,
    #[error("{step}: {source}")]
    Io { step: String, source: io::Error },
    /// The supervisor's error, as its client got it.
    #[error("{message}")]
    Relayed { message: String, status: u8 },

    #[error("there is nothing to run\n  fix: set `agent.command` in box.toml, or give a command after `--`")]
    NoCommand,
    #[error("cannot run `{}`: {}{}", printable(.program), .errno.desc(), if *.errno == Errno::ENOENT { INSTALL_IT } else { "" })]
    NotStarted { program: String, errno: Errno },
    #[error("there is no MCP server `{}`\n  fix: {}", printable(.name), known_servers(.known))]
    NoServer { name: String, known: Vec<String> },
    #[error("`{0}` is an HTTP server, which is brokered when a client in the box connects to it")]
    NotStdio(String),
    #[error(
        "the package of the server `{0}` could not be fetched\n  fix: see the installer's messages above"
    )]
    NotFetched(String),
    #[error(
        "the package of the server `{0}` has no one program\n  fix: name it, as in `npx -p PACKAGE PROGRAM`"
    )]
    NoProgram(String),
    #[error("cannot ask the server `{server}` for its tools: {}", printable(.cause))]
    Undiscovered { server: String, cause: String },
    #[error("no tool of a server `{}` has been pinned in this box\n  fix: use the --config and directory that it is wrapped with", printable(.0))]
    NoPins(String),
    #[error(transparent)]
    Pins(#[from] box_mcp_broker::PinError),
    #[error("this is inside a box, where only `box why` and `box mcp wrap NAME` work")]
    Inside,
    #[error("`{}` runs here only as a tool, and no `[tool.*]` command starts with these arguments", printable(.0))]
    NoTool(String),
    #[error(
        "the tool `{0}` cannot see this directory\n  fix: run it in the workspace, or set its `workspace`"
    )]
    ToolElsewhere(String),
    #[error("the agent has {0} tools and servers running already, which is the limit")]
    TooManyRequests(usize),

    #[error(
        "this box is running under box {running}, and this is {ours}\n  fix: end its runs, or pick another box with --name"
    )]
    OtherVersion { running: &'static str, ours: String },
    #[error(
        "this box is running with {0}\n  fix: end its runs first, or give this one its own `name` or `box_dir`"
    )]
    OtherSources(String),
    #[error("the configuration now names another box\n  fix: start its runs again")]
    OtherBox,
    #[error("the supervisor ended, and the run with it; see {}", .0.display())]
    SupervisorGone(PathBuf),
    #[error("the run ended before its command did")]
    RunEnded,
    #[error("the run was ended at its limit of {0}\n  fix: raise it in `[limits]`")]
    Limit(box_core::config::Limits),
    #[error("no AppArmor profile can name {}\n  fix: install box at a path of letters, digits and `/._-+ `", printable(&.0.to_string_lossy()))]
    OddPath(PathBuf),
    #[error("{} belongs to another user\n  fix: choose another `box_dir`", .0.display())]
    ForeignDirectory(PathBuf),

    #[error(
        "{} is not trusted as it is now, and its box is running under the files that were\n  \
         fix: read it and run `box trust`, or name it with --config",
        printable(&.0.to_string_lossy())
    )]
    Untrusted(PathBuf),
    #[error("there is no box.toml here to trust")]
    NothingToTrust,
    #[error("nothing was {0}\n  fix: answer `y` on a terminal, or pass --yes")]
    NotConfirmed(&'static str),

    #[error("there is no run `{}` in this box\n  fix: take an id from `box log`", printable(.0))]
    NoRun(String),
    #[error("this box has no recorded run\n  fix: use the --config and directory that it was run with")]
    NoRecords,
    #[error(
        "there is no scenario to run\n  fix: write NAME.test.toml beside the configuration; docs/workbench.md has the format"
    )]
    NoScenarios,
    #[error("{}:{line}: this record is damaged or was written by a newer box", .path.display())]
    BadRecord { path: PathBuf, line: u64 },
}

fn harnesses() -> String {
    box_core::harness::Harness::known().map(|(name, _)| name).collect::<Vec<_>>().join(", ")
}

fn known_servers(known: &[String]) -> String {
    if known.is_empty() {
        "add an `[mcp.NAME]` table".into()
    } else {
        format!("use one of: {}", known.join(", "))
    }
}

impl Error {
    pub fn status(&self) -> u8 {
        match self {
            Self::Relayed { status, .. } => *status,
            Self::NotStarted { errno: Errno::ENOENT | Errno::ENOTDIR, .. } => MISSING,
            Self::NotStarted { .. } | Self::NoTool(_) | Self::ToolElsewhere(_) => REFUSED,
            Self::Limit(_) => KILLED,
            _ => BOX_FAILED,
        }
    }
}

pub trait During<T> {
    /// Names the step that failed.
    fn during(self, step: impl Display) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> During<T> for Result<T, E> {
    fn during(self, step: impl Display) -> Result<T, Error> {
        self.map_err(|error| Error::Io { step: step.to_string(), source: error.into() })
    }
}

/// The box's own voice. A closed stderr is no reason to change the exit status.
pub fn say(message: std::fmt::Arguments) {
    let _ = io::stderr().write_all(format!("box: {message}\n").as_bytes());
}

pub fn notice(text: &str) {
    say(format_args!("notice: {}", printable(text)));
}
