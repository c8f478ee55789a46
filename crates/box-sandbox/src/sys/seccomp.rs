//! Installing a filter, and the supervisor's end of its notifications.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use nix::errno::Errno;

use super::owned;

// From linux/seccomp.h; `libc` has no binding for it.
const SYNC_WAKE_UP: u64 = 1;

/// Filters this thread and its descendants. Once a call has been received, only a fatal signal can
/// interrupt it, so no operation is ever performed twice.
pub fn install(program: &[libc::sock_filter]) -> nix::Result<OwnedFd> {
    let len = program.len().try_into().map_err(|_| Errno::E2BIG)?;
    let program = libc::sock_fprog { len, filter: program.as_ptr().cast_mut() };
    let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
    // SAFETY: the kernel only reads `len` instructions, and returns a new descriptor.
    unsafe { owned(libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program)) }
}

pub struct Listener(OwnedFd);

impl Listener {
    pub fn new(fd: OwnedFd) -> Self {
        // SAFETY: this request takes an integer. Before Linux 6.6 it fails, which only costs time.
        unsafe { libc::ioctl(fd.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, SYNC_WAKE_UP) };
        Self(fd)
    }

    pub fn receive(&self) -> nix::Result<libc::seccomp_notif> {
        // SAFETY: the structure is plain integers, and the kernel requires it to be zero.
        let mut call: libc::seccomp_notif = unsafe { std::mem::zeroed() };
        // SAFETY: this request fills one `seccomp_notif`, whose size is part of its number.
        let result = unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call) };
        Errno::result(result).map(|_| call)
    }

    /// Whether the call is still waiting, and so whether its pid still means the same thread.
    pub fn is_waiting(&self, id: u64) -> bool {
        // SAFETY: this request reads one u64.
        retry(|| unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &id) }).is_ok()
    }

    /// `result` is the call's value, or a positive errno.
    pub fn respond(&self, id: u64, result: Result<i32, i32>, flags: u32) -> nix::Result<()> {
        let (val, error) = (result.unwrap_or(0).into(), -result.err().unwrap_or(0));
        let response = libc::seccomp_notif_resp { id, val, error, flags };
        // SAFETY: this request reads one `seccomp_notif_resp`.
        retry(|| unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &response) })
            .map(drop)
    }

    /// Gives the caller a duplicate of `fd` and returns its number. No signal can come between this
    /// and the answer, since only a fatal one interrupts a call that has been received.
    pub fn inject(&self, id: u64, fd: BorrowedFd, close_on_exec: bool) -> nix::Result<i32> {
        let request = libc::seccomp_notif_addfd {
            id,
            flags: 0,
            srcfd: fd.as_raw_fd() as u32,
            newfd: 0,
            newfd_flags: if close_on_exec { libc::O_CLOEXEC as u32 } else { 0 },
        };
        // SAFETY: this request reads one `seccomp_notif_addfd`.
        Errno::result(unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ADDFD, &request) })
    }
}

fn retry(call: impl Fn() -> i32) -> nix::Result<i32> {
    loop {
        match Errno::result(call()) {
            Err(Errno::EINTR) => {}
            result => return result,
        }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
