//! What the supervisor and a sandbox's init say to each other.

use std::ffi::OsString;

use box_core::view::View;
use serde::{Deserialize, Serialize};

use crate::SetupError;
use crate::filter::Stops;
use crate::process::Inheritance;

/// What to run in a sandbox.
#[derive(Debug, Serialize, Deserialize)]
pub struct Program {
    pub path: OsString,
    /// With `argv[0]`.
    pub args: Vec<OsString>,
    pub env: Vec<(String, OsString)>,
    pub cwd: OsString,
    pub user: String,
    pub inheritance: Inheritance,
    /// Whether it gets its terminal at once, or only after [`Control::Foreground`].
    pub foreground: bool,
}

/// The certificates that a sandbox trusts.
#[derive(Serialize, Deserialize)]
pub struct Anchors {
    pub pem: String,
    pub jks: Vec<u8>,
}

/// Sent with the three standard streams.
#[derive(Serialize, Deserialize)]
pub(crate) struct Plan {
    pub view: View,
    pub program: Program,
    pub anchors: Anchors,
    pub aliases: Vec<String>,
    pub stops: Stops,
}

/// Init's first message, which says whether it has its namespaces, and its answer to a [`Plan`]. That comes with: the
/// pidfds of init and the workload, the root, the seccomp listener, the errand channel and the box's socket; with
/// namespaces, the resolver's socket and the gateway's; and the terminal if there is one.
pub(crate) type Built = Result<(), SetupError>;

/// What a run's client can do to it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Control {
    /// To the workload, or to its whole process group.
    Signal { signal: i32, group: bool },
    /// Gives the workload its terminal.
    Foreground,
    /// Stops every process, or continues them.
    Pause(bool),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Report {
    Stopped {
        signal: i32,
    },
    /// `execve` failed.
    NotStarted {
        errno: i32,
    },
    /// The exit code, or 128 plus the signal. No other process of the sandbox is left.
    Exited {
        status: i32,
    },
}

/// What only a process inside the sandbox can do for the supervisor. The answer is an errno if it fails.
#[derive(Serialize, Deserialize)]
pub(crate) enum Errand {
    /// Sent with the socket and a working directory. A socket keeps the name that it was bound by.
    Bind { path: OsString, umask: u32 },
    /// Answered with a non-blocking TCP socket in the sandbox's network.
    Socket { ipv6: bool },
}
