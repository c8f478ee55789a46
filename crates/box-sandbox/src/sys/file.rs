//! Calls on files whose arguments come from a sandbox unparsed.

use std::ffi::CStr;
use std::os::fd::{AsRawFd, BorrowedFd};

use nix::errno::Errno;

/// `statx` with only the mount's id asked for.
pub fn mount_id(fd: BorrowedFd) -> nix::Result<u64> {
    // SAFETY: `statx` is plain integers, for which zero is valid.
    let mut found: libc::statx = unsafe { std::mem::zeroed() };
    // SAFETY: the path is a C string and `found` is a `statx` for the kernel to fill.
    let result = unsafe {
        libc::statx(fd.as_raw_fd(), c"".as_ptr(), libc::AT_EMPTY_PATH, libc::STATX_MNT_ID, &mut found)
    };
    Errno::result(result).map(|_| found.stx_mnt_id)
}

/// `times` holds seconds and nanoseconds of access, then of modification. `None` means now.
pub fn set_times(fd: BorrowedFd, times: Option<[i64; 4]>) -> nix::Result<()> {
    let times = times.map(|[a, b, c, d]| {
        [libc::timespec { tv_sec: a, tv_nsec: b }, libc::timespec { tv_sec: c, tv_nsec: d }]
    });
    let times = times.as_ref().map_or(std::ptr::null(), |times| times.as_ptr());
    // SAFETY: the path is a C string, and `times` is null or two timespecs that outlive the call.
    let result = unsafe { libc::utimensat(fd.as_raw_fd(), c"".as_ptr(), times, libc::AT_EMPTY_PATH) };
    Errno::result(result).map(drop)
}

pub fn set_attribute(path: &CStr, name: &CStr, value: &[u8], flags: i32) -> nix::Result<()> {
    // SAFETY: both strings are C strings, and the kernel reads `value.len()` bytes of `value`.
    let result =
        unsafe { libc::setxattr(path.as_ptr(), name.as_ptr(), value.as_ptr().cast(), value.len(), flags) };
    Errno::result(result).map(drop)
}

pub fn remove_attribute(path: &CStr, name: &CStr) -> nix::Result<()> {
    // SAFETY: both arguments are C strings.
    Errno::result(unsafe { libc::removexattr(path.as_ptr(), name.as_ptr()) }).map(drop)
}

/// `readlinkat` into a buffer on the stack; this runs for most opens.
pub fn read_link(directory: BorrowedFd, name: &CStr) -> nix::Result<Vec<u8>> {
    let mut buffer = [std::mem::MaybeUninit::<u8>::uninit(); libc::PATH_MAX as usize];
    // SAFETY: the kernel writes at most `buffer.len()` bytes to `buffer`.
    let length = Errno::result(unsafe {
        libc::readlinkat(directory.as_raw_fd(), name.as_ptr(), buffer.as_mut_ptr().cast(), buffer.len())
    })?;
    // SAFETY: the kernel has just written the first `length` bytes.
    Ok(unsafe { std::slice::from_raw_parts(buffer.as_ptr().cast::<u8>(), length as usize) }.to_vec())
}

/// Whether nothing has the file open for writing, or mapped so. `fd` must be read-only.
pub fn has_no_writer(fd: BorrowedFd) -> bool {
    // SAFETY: this request takes an integer.
    let lease = |kind: i32| unsafe { libc::fcntl(fd.as_raw_fd(), libc::F_SETLEASE, kind) } == 0;
    lease(libc::F_RDLCK) && lease(libc::F_UNLCK)
}
