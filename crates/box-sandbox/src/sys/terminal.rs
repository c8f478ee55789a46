//! Terminal control.

use std::os::fd::{AsRawFd, BorrowedFd};

use nix::errno::Errno;

pub fn window_size(terminal: BorrowedFd) -> nix::Result<libc::winsize> {
    let mut size = libc::winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: this request fills one `winsize`.
    Errno::result(unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCGWINSZ, &mut size) }).map(|_| size)
}

pub fn copy_window_size(from: BorrowedFd, to: BorrowedFd) -> nix::Result<()> {
    let size = window_size(from)?;
    // SAFETY: this request reads one `winsize`.
    Errno::result(unsafe { libc::ioctl(to.as_raw_fd(), libc::TIOCSWINSZ, &size) }).map(drop)
}

/// Makes `terminal` the controlling terminal of this session leader.
pub fn control(terminal: BorrowedFd) -> nix::Result<()> {
    // SAFETY: this request takes an integer.
    Errno::result(unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCSCTTY, 0) }).map(drop)
}

/// The number under `/dev/pts` of the terminal whose outer end this is.
pub fn number(outer: BorrowedFd) -> nix::Result<u32> {
    let mut number = 0u32;
    // SAFETY: this request fills one unsigned integer.
    Errno::result(unsafe { libc::ioctl(outer.as_raw_fd(), libc::TIOCGPTN, &mut number) }).map(|_| number)
}
