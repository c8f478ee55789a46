//! `box` as a container's first process, which adopts every orphan and which no signal ends by default.

use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, SigmaskHow, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{ForkResult, getpid};

use crate::sys;

/// How long the supervisor has to tidy up, since everything ends with this process.
const GRACE: Duration = Duration::from_secs(1);

/// In process 1, returns only in a child, for which that then stands in. The caller must have no other thread.
pub fn step_aside() -> nix::Result<()> {
    if getpid().as_raw() != 1 {
        return Ok(());
    }
    let before = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let signals = SignalFd::with_flags(&SigSet::all(), SfdFlags::SFD_CLOEXEC)?;
    let ForkResult::Parent { child } = sys::process::fork()? else { return before.thread_set_mask() };
    let status = 'waiting: loop {
        // What a terminal sends has reached the child too.
        if let Ok(Some(sent)) = signals.read_signal()
            && let Ok(signal) = Signal::try_from(sent.ssi_signo as i32)
            && signal != Signal::SIGCHLD
            && sent.ssi_code != libc::SI_KERNEL
        {
            let _ = kill(child, signal);
        }
        while let Some((pid, status)) = sys::process::wait(None, libc::WNOHANG)? {
            if pid == child {
                break 'waiting status;
            }
        }
    };
    let ended = Instant::now();
    while sys::process::wait(None, libc::WNOHANG).is_ok() && ended.elapsed() < GRACE {
        std::thread::sleep(Duration::from_millis(1));
    }
    sys::process::exit(sys::process::shell_status(status))
}
