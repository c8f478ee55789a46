//! Failures in building a sandbox.

use std::io;

use nix::errno::Errno;
use serde::{Deserialize, Serialize};

const LISTENER_TAKEN: &str = "another supervisor holds the only one, so run box outside that sandbox. On WSL2, remove \
                              `networkingMode=mirrored` from .wslconfig and run `wsl --shutdown`";

/// It crosses from the sandbox's init to the supervisor, so an errno travels as its number.
#[derive(Debug, thiserror::Error, Serialize, Deserialize)]
pub enum SetupError {
    #[error("this host gives a sandbox no namespaces: {cause}\n  fix: {fix}")]
    Namespaces { cause: String, fix: String },
    #[error(
        "cannot get a seccomp listener ({}), and without one no rule on files could be enforced\n  fix: {}",
        Errno::from_raw(*.0),
        if *.0 == libc::EBUSY { LISTENER_TAKEN } else { "use Linux 6.1 or later, built with CONFIG_SECCOMP_FILTER" }
    )]
    Listener(i32),
    #[error(
        "the supervisor may not read the arguments of a sandbox's calls\n  fix: set the sysctl kernel.yama.ptrace_scope to \
         0 or 1, and let the container's seccomp profile allow process_vm_readv"
    )]
    Unreadable,
    #[error("in Landlock mode a datagram socket cannot be a standard stream: it could send anywhere")]
    DatagramStream,
    #[error("cannot build the sandbox: {step}: {}", Errno::from_raw(*.errno))]
    Step { step: String, errno: i32 },
    #[error(
        "Landlock is not available: {0}\n  fix: use Linux 6.1 or later with `landlock` in its `lsm=` list, and let a container's seccomp profile allow its calls"
    )]
    Landlock(String),
    #[error("the sandbox failed its own check, so nothing was started: {0}")]
    Unverified(String),
    #[error("a directory cannot be a standard stream: it would lead out of the sandbox")]
    DirectoryStream,
    #[error("the sandbox ended while it was being built")]
    Vanished,
}

pub(crate) trait During<T> {
    /// Names the step that failed.
    fn during(self, step: impl std::fmt::Display) -> Result<T, SetupError>;
}

impl<T, E: Into<io::Error>> During<T> for Result<T, E> {
    fn during(self, step: impl std::fmt::Display) -> Result<T, SetupError> {
        self.map_err(|error| SetupError::Step {
            step: box_core::text::printable(&step.to_string()).into_owned(),
            errno: error.into().raw_os_error().unwrap_or(libc::EIO),
        })
    }
}
