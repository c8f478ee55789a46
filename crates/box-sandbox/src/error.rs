//! Failures in building a sandbox.

use std::io;

use nix::errno::Errno;
use serde::{Deserialize, Serialize};

/// It crosses from the sandbox's init to the supervisor, so an errno travels as its number.
#[derive(Debug, thiserror::Error, Serialize, Deserialize)]
pub enum SetupError {
    #[error(
        "cannot create the sandbox's namespaces: {}\n  fix: allow unprivileged user namespaces. Check \
         the sysctls user.max_user_namespaces and kernel.apparmor_restrict_unprivileged_userns, or \
         the container's seccomp profile. A box cannot run inside a box",
        Errno::from_raw(*.0)
    )]
    Namespaces(i32),
    #[error("cannot build the sandbox: {step}: {}", Errno::from_raw(*.errno))]
    Step { step: String, errno: i32 },
    #[error(
        "Landlock is not available: {0}\n  fix: use Linux 6.1 or later with `landlock` in its `lsm=` list"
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
