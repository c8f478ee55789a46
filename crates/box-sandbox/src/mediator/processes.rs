//! Which launches are under way or running, so that each gets its outcome in the log.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use box_core::Outcome;
use box_core::launch::LaunchPermit;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::unistd::Pid;
use parking_lot::{Mutex, MutexGuard};

use super::FileId;
use crate::sys;

/// The program that a process runs, and its arguments.
#[derive(PartialEq, Eq)]
pub(super) struct Image {
    pub program: FileId,
    pub words: Vec<Vec<u8>>,
}

/// A launch that the kernel has been told to go on with.
pub(super) struct Expected {
    pub thread: Pid,
    pub before: Image,
    pub after: Image,
    pub permit: Option<LaunchPermit>,
    /// Whether this launch gave the process its lineage mark.
    pub marked: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Verdict {
    Started,
    Failed,
    Undecided,
}

struct Tracked {
    /// Registered with [`Processes::deaths`] for as long as it is open.
    pidfd: OwnedFd,
    expected: Vec<Expected>,
    /// The launches that its exit status ends: a shell's, and the program's that it became.
    running: Vec<LaunchPermit>,
}

struct Command {
    process: Pid,
    path: PathBuf,
    /// Whether it is a script, whose next launch may be `env` starting its interpreter.
    awaits_interpreter: bool,
}

pub(super) struct Processes {
    tracked: Mutex<HashMap<Pid, Tracked>>,
    /// The size of `tracked`, so that most calls need not take its lock.
    count: AtomicUsize,
    deaths: Epoll,
    follows_exits: bool,
    command: Mutex<Option<Command>>,
}

/// A permit for descendants is carried by a limit that the kernel no longer uses: it is inherited
/// like nothing else that the supervisor can set, and the filter keeps the sandbox from setting it.
fn set_lineage(pid: Pid, marked: bool) -> nix::Result<()> {
    let (_, hard) = sys::process::limit(pid, libc::RLIMIT_LOCKS, None)?;
    sys::process::limit(pid, libc::RLIMIT_LOCKS, Some((hard.saturating_sub(marked.into()), hard))).map(drop)
}

pub(super) fn mark_lineage(pid: Pid) -> nix::Result<()> {
    set_lineage(pid, true)
}

pub(crate) fn clear_lineage(pid: Pid) -> nix::Result<()> {
    set_lineage(pid, false)
}

pub(super) fn has_lineage(pid: Pid) -> bool {
    sys::process::limit(pid, libc::RLIMIT_LOCKS, None).is_ok_and(|(soft, hard)| soft != hard)
}

fn finish(permits: impl IntoIterator<Item = LaunchPermit>, outcome: Outcome) {
    for permit in permits {
        // The log denies everything from here on, and a process cannot be kept from ending.
        if let Err(denial) = permit.finish(outcome) {
            tracing::error!("a launch's outcome was not logged: {denial}");
        }
    }
}

impl Processes {
    pub fn new(follows_exits: bool) -> nix::Result<Self> {
        Ok(Self {
            tracked: Mutex::default(),
            count: AtomicUsize::new(0),
            deaths: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
            follows_exits,
            command: Mutex::default(),
        })
    }

    /// Whether a launch is of the sandbox's own command, which is whatever it launches first.
    pub fn is_command(
        &self,
        thread: Pid,
        path: &Path,
        is_script: impl FnOnce() -> bool,
        through_env: impl FnOnce() -> bool,
    ) -> bool {
        let mut command = self.command.lock();
        let command = command.get_or_insert_with(|| Command {
            process: thread,
            path: path.to_owned(),
            awaits_interpreter: is_script(),
        });
        command.path == path
            || (command.process == thread && std::mem::take(&mut command.awaits_interpreter) && through_env())
    }

    /// The table, with no entry left for a process that has died: its pid may be another's by now.
    fn living(&self) -> MutexGuard<'_, HashMap<Pid, Tracked>> {
        let mut tracked = self.tracked.lock();
        let mut deaths = [EpollEvent::empty(); 16];
        while let Ok(count @ 1..) = self.deaths.wait(&mut deaths, EpollTimeout::ZERO) {
            for death in &deaths[..count] {
                if let Some(process) = tracked.remove(&Pid::from_raw(death.data() as i32)) {
                    self.end(process, Outcome::Happened);
                }
            }
        }
        self.count.store(tracked.len(), SeqCst);
        tracked
    }

    fn end(&self, process: Tracked, outcome: Outcome) {
        let _ = self.deaths.delete(&process.pidfd);
        let unconfirmed = process.expected.into_iter().filter_map(|expected| expected.permit);
        if self.follows_exits {
            finish(unconfirmed, Outcome::Happened);
        } else {
            unconfirmed.for_each(LaunchPermit::release);
        }
        finish(process.running, outcome);
    }

    pub fn expect(&self, pid: Pid, pidfd: OwnedFd, expected: Expected) -> nix::Result<()> {
        let mut tracked = self.living();
        if !tracked.contains_key(&pid) {
            self.deaths.add(&pidfd, EpollEvent::new(EpollFlags::EPOLLIN, pid.as_raw() as u64))?;
        }
        let process =
            tracked.entry(pid).or_insert(Tracked { pidfd, expected: Vec::new(), running: Vec::new() });
        // A thread that has gone will make no call that settles its launch.
        let is_gone = |own: &mut Expected| !Path::new(&format!("/proc/{pid}/task/{}", own.thread)).exists();
        finish(process.expected.extract_if(.., is_gone).filter_map(|own| own.permit), Outcome::Failed);
        process.expected.push(expected);
        self.count.store(tracked.len(), SeqCst);
        Ok(())
    }

    /// Takes the launch that this thread made, or that has made it the only thread of its process.
    pub fn outstanding(&self, thread: Pid) -> Option<(Pid, Expected)> {
        if self.count.load(SeqCst) == 0 {
            return None;
        }
        self.living().iter_mut().find_map(|(&pid, process)| {
            let own = process.expected.iter().position(|expected| expected.thread == thread);
            let index = own.or_else(|| (pid == thread).then(|| process.expected.len().checked_sub(1))?)?;
            Some((pid, process.expected.remove(index)))
        })
    }

    pub fn settle(&self, pid: Pid, expected: Expected, verdict: Verdict) {
        match verdict {
            Verdict::Started => expected.permit.into_iter().for_each(|permit| self.started(pid, permit)),
            Verdict::Failed => finish(expected.permit, Outcome::Failed),
            Verdict::Undecided => {
                if let Some(process) = self.tracked.lock().get_mut(&pid) {
                    process.expected.push(expected);
                }
            }
        }
        let mut tracked = self.tracked.lock();
        let idle = |process: &Tracked| !self.follows_exits && process.expected.is_empty();
        if tracked.get(&pid).is_some_and(idle)
            && let Some(process) = tracked.remove(&pid)
        {
            self.end(process, Outcome::Happened);
            self.count.store(tracked.len(), SeqCst);
        }
    }

    pub fn started(&self, pid: Pid, permit: LaunchPermit) {
        if !self.follows_exits {
            return permit.release();
        }
        if let Some(process) = self.tracked.lock().get_mut(&pid) {
            process.running.push(permit);
        }
    }

    pub fn exited(&self, pid: Pid, status: i32) {
        let process = self.living().remove(&pid);
        if let Some(process) = process {
            self.end(process, Outcome::Status(status.into()));
        }
    }

    /// `not_started` is for a command whose own `execve` failed.
    pub fn end_all(&self, not_started: bool) {
        for (_, mut process) in self.tracked.lock().drain() {
            if not_started {
                finish(process.expected.drain(..).filter_map(|expected| expected.permit), Outcome::Failed);
            }
            self.end(process, Outcome::Happened);
        }
    }
}
