//! Processes, their descriptors, signals, limits and capabilities.

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::ptr::{null, null_mut};

use nix::errno::Errno;
use nix::sched::CloneFlags;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use nix::unistd::{ForkResult, Pid};

use super::owned;

// From linux/capability.h; `libc` has no binding for it.
const CAPABILITY_VERSION_3: u32 = 0x2008_0522;

/// A child of a process with other threads could find one of their locks held for ever.
fn require_single_thread() -> nix::Result<()> {
    // Each thread adds a link to this directory.
    if nix::sys::stat::stat("/proc/self/task")?.st_nlink == 3 { Ok(()) } else { Err(Errno::EDEADLK) }
}

pub fn fork() -> nix::Result<ForkResult> {
    require_single_thread()?;
    // SAFETY: there is no other thread, so the child has all of the state that it could use.
    unsafe { nix::unistd::fork() }
}

/// Forks a sibling of this process into new namespaces. True in the sibling.
pub fn fork_sibling(namespaces: CloneFlags) -> nix::Result<bool> {
    require_single_thread()?;
    let flags = libc::c_long::from(namespaces.bits() | libc::CLONE_PARENT | libc::SIGCHLD);
    // SAFETY: with no stack and no CLONE_VM this is a fork, and there is no other thread.
    Errno::result(unsafe { libc::syscall(libc::SYS_clone, flags, 0usize, 0usize, 0usize, 0usize) })
        .map(|pid| pid == 0)
}

/// Ends the process at once, without running what its parent registered.
pub fn exit(status: i32) -> ! {
    // SAFETY: `_exit` takes an integer and does not return.
    unsafe { libc::_exit(status) }
}

/// Closes every descriptor above the standard streams, apart from `keep`.
///
/// For a process that has just started or forked: whatever owned the others must never use them.
pub fn close_others(keep: &[BorrowedFd]) -> nix::Result<()> {
    let mut keep: Vec<_> = keep.iter().map(|fd| fd.as_raw_fd() as u32).collect();
    keep.sort_unstable();
    let mut first = 3;
    for end in keep.into_iter().chain([u32::MAX]) {
        if first < end {
            // SAFETY: the callers own no descriptor in the range, as documented above.
            Errno::result(unsafe { libc::syscall(libc::SYS_close_range, first, end - 1, 0) })?;
        }
        first = first.max(end.saturating_add(1));
    }
    Ok(())
}

pub fn open_pidfd(pid: Pid) -> nix::Result<OwnedFd> {
    // SAFETY: the arguments are integers, and pidfd_open returns a new descriptor.
    unsafe { owned(libc::syscall(libc::SYS_pidfd_open, pid.as_raw(), 0)) }
}

/// A duplicate of another process's descriptor.
pub fn copy_descriptor(pidfd: BorrowedFd, fd: i32) -> nix::Result<OwnedFd> {
    // SAFETY: the arguments are integers, and pidfd_getfd returns a new descriptor.
    unsafe { owned(libc::syscall(libc::SYS_pidfd_getfd, pidfd.as_raw_fd(), fd, 0)) }
}

pub fn signal_thread(process: Pid, thread: Pid, signal: Signal) -> nix::Result<()> {
    // SAFETY: the arguments are integers.
    Errno::result(unsafe {
        libc::syscall(libc::SYS_tgkill, process.as_raw(), thread.as_raw(), signal as i32)
    })
    .map(drop)
}

pub fn signal(pidfd: BorrowedFd, signal: i32) -> nix::Result<()> {
    // SAFETY: a null `siginfo` is allowed, and the rest are integers.
    let result = unsafe { libc::syscall(libc::SYS_pidfd_send_signal, pidfd.as_raw_fd(), signal, 0usize, 0) };
    Errno::result(result).map(drop)
}

/// That child, or any, once it has ended or stopped, with its raw status. `nix` rejects real-time signals.
pub fn wait(child: Option<Pid>, flags: i32) -> nix::Result<Option<(Pid, i32)>> {
    let mut status = 0;
    // SAFETY: `status` is an integer for the kernel to fill.
    let pid = Errno::result(unsafe {
        libc::waitpid(child.map_or(-1, Pid::as_raw), &mut status, flags | libc::__WALL)
    })?;
    Ok((pid != 0).then_some((Pid::from_raw(pid), status)))
}

/// Returns the soft and hard limit of a process, and replaces them if `new` is given.
pub fn limit(pid: Pid, resource: u32, new: Option<(u64, u64)>) -> nix::Result<(u64, u64)> {
    let new = new.map(|(rlim_cur, rlim_max)| libc::rlimit { rlim_cur, rlim_max });
    let mut old = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `new` is null or an `rlimit`, and `old` is one for the kernel to fill.
    let result =
        unsafe { libc::prlimit(pid.as_raw(), resource, new.as_ref().map_or(null(), |new| new), &mut old) };
    Errno::result(result).map(|_| (old.rlim_cur, old.rlim_max))
}

/// Clears the effective, permitted and inheritable capabilities of this thread.
pub fn drop_capabilities() -> nix::Result<()> {
    let (header, sets) = ([CAPABILITY_VERSION_3, 0], [0u32; 6]);
    // SAFETY: version 3 reads a header of two integers and two sets of three.
    Errno::result(unsafe { libc::syscall(libc::SYS_capset, header.as_ptr(), sets.as_ptr()) }).map(drop)
}

/// Empties the bounding set, so that not even uid 0 regains a capability by `execve`.
pub fn drop_bounding_set() -> nix::Result<()> {
    for capability in 0usize.. {
        // SAFETY: the arguments are integers.
        match Errno::result(unsafe { libc::prctl(libc::PR_CAPBSET_DROP, capability, 0usize, 0usize, 0usize) })
        {
            Ok(_) => {}
            Err(Errno::EINVAL) => break,
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

pub fn is_ignored(signal: Signal) -> bool {
    // SAFETY: `sigaction` is plain integers and optional pointers, for which zero is valid.
    let mut current: libc::sigaction = unsafe { std::mem::zeroed() };
    // SAFETY: a null new action only reads the current one into `current`.
    let result = unsafe { libc::sigaction(signal as i32, null(), &mut current) };
    result == 0 && current.sa_sigaction == libc::SIG_IGN
}

pub fn set_ignored(signal: Signal, ignored: bool) -> nix::Result<()> {
    let handler = if ignored { SigHandler::SigIgn } else { SigHandler::SigDfl };
    // SAFETY: neither disposition runs any code.
    unsafe { sigaction(signal, &SigAction::new(handler, SaFlags::empty(), SigSet::empty())) }.map(drop)
}

/// Makes `signal` interrupt a blocking call and do nothing else.
pub fn interrupt_on(signal: Signal) -> nix::Result<()> {
    extern "C" fn nothing(_: i32) {}
    let action = SigAction::new(SigHandler::Handler(nothing), SaFlags::empty(), SigSet::empty());
    // SAFETY: the handler is empty, so it is safe at any moment.
    unsafe { sigaction(signal, &action) }.map(drop)
}

/// Gives every signal its default action, and unblocks it.
pub fn reset_signals() {
    for signal in 1..=libc::SIGRTMAX() {
        // SAFETY: the kernel reads a zeroed action, which is the default one and runs no code. The
        // library's wrapper would skip its own two signals, which `posix_spawn` leaves ignored.
        unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, &[0u64; 4], 0usize, size_of::<u64>()) };
    }
    // SAFETY: the set is initialised, and the old mask is not asked for.
    unsafe { libc::sigprocmask(libc::SIG_SETMASK, SigSet::empty().as_ref(), null_mut()) };
}

/// The version of Landlock that the kernel enforces.
pub fn landlock_abi() -> nix::Result<u32> {
    // From linux/landlock.h.
    const VERSION: u32 = 1;
    // SAFETY: with this flag the kernel reads no memory, and makes no descriptor.
    Errno::result(unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0usize, 0usize, VERSION) })
        .map(|abi| abi as u32)
}

/// The exit code in a status from [`wait`], or 128 plus the signal.
pub fn shell_status(status: i32) -> i32 {
    if libc::WIFSIGNALED(status) { 128 + libc::WTERMSIG(status) } else { libc::WEXITSTATUS(status) }
}

/// A pidfd of one thread, from Linux 6.9. `PIDFD_THREAD` is `O_EXCL`.
pub fn open_thread(thread: Pid) -> nix::Result<OwnedFd> {
    // SAFETY: the arguments are integers, and pidfd_open returns a new descriptor.
    unsafe { owned(libc::syscall(libc::SYS_pidfd_open, thread.as_raw(), libc::O_EXCL)) }
}
