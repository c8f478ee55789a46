//! Each system call that `nix` does not wrap safely, wrapped once. No other module has unsafe code.

pub mod file;
pub mod mount;
pub mod net;
pub mod process;
pub mod seccomp;
pub mod terminal;

use std::os::fd::{FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;

/// # Safety
/// `result` must come from a call that returns a new descriptor or -1.
unsafe fn owned(result: libc::c_long) -> nix::Result<OwnedFd> {
    // SAFETY: the caller vouches that the descriptor is new, so nothing else owns it.
    Errno::result(result).map(|fd| unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}
