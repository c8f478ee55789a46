//! What a process inherits from its parent, and how the supervisor sheds it.

use std::io;
use std::os::fd::BorrowedFd;

use nix::sys::signal::Signal;
use nix::sys::stat::{Mode, umask};
use nix::unistd::{ForkResult, Pid, chdir, dup2_stderr, dup2_stdin, dup2_stdout, setsid};
use serde::{Deserialize, Serialize};

use crate::sys;

const THIS: Pid = Pid::from_raw(0);
const LIMITS: [u32; 9] = [
    libc::RLIMIT_AS,
    libc::RLIMIT_CORE,
    libc::RLIMIT_CPU,
    libc::RLIMIT_DATA,
    libc::RLIMIT_FSIZE,
    libc::RLIMIT_MEMLOCK,
    libc::RLIMIT_NOFILE,
    libc::RLIMIT_NPROC,
    libc::RLIMIT_STACK,
];

/// What a workload would have inherited had its client started it directly.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Inheritance {
    umask: u32,
    ignored: Vec<i32>,
    limits: [(u64, u64); LIMITS.len()],
}

impl Inheritance {
    /// Call it before any thread starts: reading the umask changes it for an instant.
    pub fn current() -> Self {
        let mask = umask(Mode::empty());
        umask(mask);
        // Rust ignores SIGPIPE before `main`, so the parent's choice for it is unknown.
        let ignored = Signal::iterator().filter(|&s| s != Signal::SIGPIPE && sys::process::is_ignored(s));
        Self {
            umask: mask.bits(),
            ignored: ignored.map(|signal| signal as i32).collect(),
            limits: LIMITS.map(|resource| sys::process::limit(THIS, resource, None).unwrap_or((0, 0))),
        }
    }

    pub fn ignores(&self, signal: Signal) -> bool {
        self.ignored.contains(&(signal as i32))
    }

    pub(crate) fn adopt(&self) -> nix::Result<()> {
        umask(Mode::from_bits_truncate(self.umask));
        sys::process::reset_signals();
        for &signal in &self.ignored {
            sys::process::set_ignored(signal.try_into()?, true)?;
        }
        for (resource, (soft, hard)) in LIMITS.into_iter().zip(self.limits) {
            let (_, ceiling) = sys::process::limit(THIS, resource, None)?;
            sys::process::limit(THIS, resource, Some((soft.min(ceiling), hard.min(ceiling))))?;
        }
        Ok(())
    }
}

/// Runs `main` in a child that shares nothing with the caller's terminal, streams or signals, and
/// that other processes of the user cannot read. The caller must have no other thread.
///
/// Forking spares the cost of loading this large program a second time.
pub fn spawn_daemon<T>(
    state: T,
    descriptors: impl FnOnce(&T) -> Vec<BorrowedFd>,
    log: BorrowedFd,
    main: impl FnOnce(T),
) -> io::Result<()> {
    if let ForkResult::Parent { .. } = sys::process::fork()? {
        return Ok(());
    }
    let detach = || -> io::Result<()> {
        setsid()?;
        let null = std::fs::File::options().read(true).write(true).open("/dev/null")?;
        dup2_stdin(&null)?;
        dup2_stdout(&null)?;
        dup2_stderr(log)?;
        drop(null);
        sys::process::close_others(&descriptors(&state))?;
        chdir("/")?;
        umask(Mode::from_bits_truncate(0o077));
        nix::sys::prctl::set_dumpable(false)?;
        nix::sys::prctl::set_name(c"box-supervisor")?;
        sys::process::reset_signals();
        for signal in [Signal::SIGPIPE, Signal::SIGXFSZ, Signal::SIGIO] {
            sys::process::set_ignored(signal, true)?;
        }
        for resource in LIMITS.into_iter().filter(|&resource| resource != libc::RLIMIT_STACK) {
            let (_, hard) = sys::process::limit(THIS, resource, None)?;
            sys::process::limit(THIS, resource, Some((hard, hard)))?;
        }
        Ok(())
    };
    if let Err(error) = detach() {
        eprintln!("cannot detach the supervisor: {error}");
        sys::process::exit(1);
    }
    // A thread that panics may have been about to deny or to record, so everything ends with it.
    std::panic::set_hook(Box::new(|panic| {
        let _ = std::io::Write::write_all(&mut std::io::stderr(), format!("{panic}\n").as_bytes());
        if !box_core::history::catches_panic() {
            sys::process::exit(1);
        }
    }));
    main(state);
    sys::process::exit(0)
}
