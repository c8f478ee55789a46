//! Init's life once the workload runs: reaping, passing signals on, and running errands.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal, kill, killpg};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, bind, socket};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{ForkResult, Pid, chdir, fchdir, getpid, tcsetpgrp};

use super::workload;
use crate::error::During;
use crate::protocol::{Built, Control, Errand, Plan, Report};
use crate::tether::END;
use crate::{Channel, SetupError, family, sys};

pub(super) struct Reaper {
    pub workload: Pid,
    shares_host: bool,
    /// Carries an errno if the workload's `execve` fails.
    launch: Channel,
    terminal: Option<OwnedFd>,
    children: SignalFd,
    errands: Channel,
}

/// Signals every process of the sandbox but init.
fn signal_all(shares_host: bool, signal: Signal) {
    if shares_host {
        family::signal_all(&family::descendants(getpid()), signal);
    } else {
        // It fails only if there is none.
        let _ = kill(Pid::from_raw(-1), signal);
    }
}

/// Returns once init has no child, and so, since it adopts every orphan, no descendant.
pub(super) fn end_all(shares_host: bool) {
    loop {
        match sys::process::wait(None, libc::WNOHANG) {
            Err(Errno::ECHILD) => return,
            Ok(Some(_)) | Err(_) => {}
            Ok(None) => {
                signal_all(shares_host, Signal::SIGKILL);
                std::thread::sleep(Duration::from_micros(200));
            }
        }
    }
}

impl Reaper {
    /// Also returns the seccomp listener, and the outer end of the terminal.
    pub fn start(
        plan: &Plan,
        mut streams: [OwnedFd; 3],
        errands: Channel,
    ) -> Result<(Self, OwnedFd, Option<OwnedFd>), SetupError> {
        let terminal = workload::replace_terminal(&mut streams)?;
        let (outer, terminal) = terminal.map(|pair| (pair.master, pair.slave)).unzip();
        let mut watched = SigSet::from(Signal::SIGCHLD);
        watched.extend(plan.stops.shares_host.then_some(END));
        // SIGTTOU would stop either process from handing the terminal over.
        let children = (watched | Signal::SIGTTOU)
            .thread_block()
            .and_then(|()| SignalFd::with_flags(&watched, SfdFlags::SFD_CLOEXEC))
            .during("watching for children")?;
        let (launch, inside) = Channel::pair().during("creating a channel")?;
        let workload = match sys::process::fork().during("forking the workload")? {
            ForkResult::Child => workload::become_workload(plan, &streams, terminal.as_ref(), &inside),
            ForkResult::Parent { child } => child,
        };
        // Before anything can signal it by its group, which must not be init's.
        let _ = nix::unistd::setpgid(workload, workload);
        drop((inside, streams));
        // Standard error is the supervisor's log until here, for a panic's sake.
        nix::unistd::dup2_stderr(std::io::stdout()).during("leaving the supervisor's log")?;
        let (built, mut listener) = launch.receive::<Built>().ok().flatten().ok_or(SetupError::Vanished)?;
        built?;
        let listener = listener.pop().ok_or(SetupError::Vanished)?;
        Ok((
            Self { workload, shares_host: plan.stops.shares_host, launch, terminal, children, errands },
            listener,
            outer,
        ))
    }

    /// Returns when the workload has ended, with how it has, or when the supervisor has.
    pub fn run(self, supervisor: &Channel) -> Option<Report> {
        loop {
            let sources = [supervisor.as_fd(), self.errands.as_fd(), self.children.as_fd()];
            let mut sources = sources.map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            if poll(&mut sources, PollTimeout::NONE).is_err_and(|errno| errno != Errno::EINTR) {
                return None;
            }
            let [control, errand, child] = sources.map(|source| source.any().unwrap_or(true));
            if (control && self.obey(supervisor).is_none()) || (errand && self.run_errand().is_none()) {
                return None;
            } else if child && let Some(report) = self.reap(supervisor) {
                return Some(report);
            }
        }
    }

    fn obey(&self, supervisor: &Channel) -> Option<()> {
        // Failure means that the workload has just gone, which is reported next.
        let _ = match supervisor.receive().ok()??.0 {
            Control::Signal { signal, group } => Signal::try_from(signal).and_then(|signal| {
                if group { killpg(self.workload, signal) } else { kill(self.workload, signal) }
            }),
            Control::Pause(pause) => {
                signal_all(self.shares_host, if pause { Signal::SIGSTOP } else { Signal::SIGCONT });
                Ok(())
            }
            Control::Foreground => {
                self.terminal.as_ref().map_or(Ok(()), |terminal| tcsetpgrp(terminal, self.workload))
            }
        };
        Some(())
    }

    fn run_errand(&self) -> Option<()> {
        let (errand, descriptors) = self.errands.receive().ok()??;
        let made = match (errand, &descriptors[..]) {
            (Errand::Bind { path, umask: mask }, [socket, directory]) => {
                umask(Mode::from_bits_truncate(mask));
                let bound = fchdir(directory)
                    .and_then(|()| UnixAddr::new(path.as_os_str()))
                    .and_then(|address| bind(socket.as_raw_fd(), &address));
                chdir("/").and(bound).map(|()| None)
            }
            (Errand::Socket { ipv6 }, []) => {
                let family = if ipv6 { AddressFamily::Inet6 } else { AddressFamily::Inet };
                socket(family, SockType::Stream, SockFlag::SOCK_NONBLOCK, None).map(Some)
            }
            _ => Err(Errno::EINVAL),
        };
        let descriptors: Vec<_> = made.iter().flatten().map(AsFd::as_fd).collect();
        self.errands.send(&made.as_ref().err().map(|&errno| errno as i32), &descriptors).ok()
    }

    /// `None` while the workload lives.
    fn reap(&self, supervisor: &Channel) -> Option<Report> {
        if self.children.read_signal().ok().flatten().is_some_and(|sent| sent.ssi_signo == END as u32) {
            end_all(self.shares_host);
            return Some(Report::Exited { status: sys::process::shell_status(libc::SIGKILL) });
        }
        while let Ok(Some((pid, status))) = sys::process::wait(None, libc::WNOHANG | libc::WUNTRACED) {
            if pid != self.workload {
                continue;
            }
            if libc::WIFSTOPPED(status) {
                // If the supervisor has gone, the next poll says so.
                let _ = supervisor.send(&Report::Stopped { signal: libc::WSTOPSIG(status) }, &[]);
                continue;
            }
            end_all(self.shares_host);
            return Some(match self.launch.receive() {
                Ok(Some((errno, _))) => Report::NotStarted { errno },
                _ => Report::Exited { status: sys::process::shell_status(status) },
            });
        }
        None
    }
}
