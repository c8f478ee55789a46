//! Tells a sandbox's processes and terminals from the host's, which in Landlock mode are beside them.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use nix::errno::Errno;
use nix::sys::stat::{fstat, makedev};
use nix::unistd::Pid;
use parking_lot::Mutex;

use super::call::{Call, Reply, Result};
use super::object::{Object, identity};
use super::{FileId, Mediator};
use crate::family::{self, Member};
use crate::sys;

/// `/dev/ptmx`.
pub(super) const NEW_TERMINAL: u64 = makedev(5, 2);

/// A handle on each terminal that the sandbox has made. Its number is used again, but not while its file has a name.
#[derive(Default)]
pub(super) struct Terminals(Mutex<HashMap<FileId, OwnedFd>>);

fn has_name(file: &OwnedFd) -> bool {
    fstat(file).is_ok_and(|stat| stat.st_nlink > 0)
}

impl Mediator {
    /// Whether a process or thread, as the sandbox's `/proc` numbers it, is neither init nor the host's.
    pub(super) fn is_workloads(&self, process: u64) -> bool {
        match self.annex() {
            None => process != 1,
            Some(_) => i32::try_from(process).is_ok_and(|process| {
                family::ancestors(Pid::from_raw(process)).any(|own| own == self.tether.init.pid)
            }),
        }
    }

    pub(super) fn note_terminal(&self, outer: &OwnedFd) -> Result<()> {
        if self.annex().is_some() {
            let inner =
                self.pin(Path::new(&format!("/dev/pts/{}", sys::terminal::number(outer.as_fd())?)))?;
            let mut all = self.terminals.0.lock();
            all.retain(|_, file| has_name(file));
            all.insert(identity(&inner.stat), inner.fd);
        }
        Ok(())
    }

    pub(super) fn may_open_terminal(&self, device: &Object) -> bool {
        device.stat.st_rdev == NEW_TERMINAL
            || self.terminals.0.lock().get(&identity(&device.stat)).is_some_and(has_name)
    }
}

impl Call<'_> {
    /// Lets a call go on whose target, which is in a register, is a process or thread of the sandbox.
    pub(super) fn act_on(&self, target: i32) -> Result<Reply> {
        match u64::try_from(target) {
            Ok(own @ 1..) if self.mediator.is_workloads(own) => Ok(Reply::Continue),
            Ok(1..) if Member::read(Pid::from_raw(target)).is_some() => Err(Errno::EPERM),
            Ok(1..) => Err(Errno::ESRCH),
            _ => Err(Errno::EINVAL),
        }
    }

    /// The same, where 0 is the caller's own group and a negative number another. A group is never partly the sandbox's.
    pub(super) fn act_on_group(&self, target: i32) -> Result<Reply> {
        let has_member = |group: i32| {
            family::descendants(self.mediator.tether.init.pid).iter().any(|own| own.group.as_raw() == group)
        };
        match target {
            0 => Ok(Reply::Continue),
            1.. => self.act_on(target),
            -1 => Err(Errno::EPERM),
            _ if has_member(target.saturating_neg()) => Ok(Reply::Continue),
            _ => Err(Errno::ESRCH),
        }
    }

    /// Once the sandbox is being ended, a process could outrun that by moving from group to group.
    pub(super) fn regroup(&self) -> Result<Reply> {
        if self.mediator.tether.workload.has_ended() { Err(Errno::EPERM) } else { Ok(Reply::Continue) }
    }
}
