//! The processes that descend from one, as `/proc` shows them.

use std::collections::HashMap;
use std::str::FromStr;

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, getpid};

use crate::sys;

/// The kernel's default for the most processes at once, so no line of ancestors is longer.
const MAX_DEPTH: usize = 1 << 22;

pub(crate) struct Member {
    pub pid: Pid,
    pub group: Pid,
    pub threads: u64,
    pub is_zombie: bool,
    parent: Pid,
}

/// A number in a process's `stat`, counted from the field after its name, which may hold anything.
pub(crate) fn stat_field<T: FromStr>(stat: &[u8], index: usize) -> Option<T> {
    let fields = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
    fields.split_whitespace().nth(index)?.parse().ok()
}

/// The first word on the named line of a file such as `status`.
pub(crate) fn named_field(text: &[u8], name: &str, radix: u32) -> Option<u64> {
    let line = text
        .split(|&byte| byte == b'\n')
        .find_map(|line| line.strip_prefix(name.as_bytes())?.strip_prefix(b":"))?;
    u64::from_str_radix(str::from_utf8(line).ok()?.split_whitespace().next()?, radix).ok()
}

impl Member {
    pub fn read(pid: Pid) -> Option<Self> {
        let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
        let id = |index| stat_field(&stat, index).map(Pid::from_raw);
        let is_zombie = stat_field(&stat, 0) == Some('Z');
        Some(Self { pid, parent: id(1)?, group: id(2)?, threads: stat_field(&stat, 17)?, is_zombie })
    }
}

/// Nearest first. `pid` may be a thread's.
pub(crate) fn ancestors(pid: Pid) -> impl Iterator<Item = Pid> {
    std::iter::successors(Some(pid), |&pid| Some(Member::read(pid)?.parent)).skip(1).take(MAX_DEPTH)
}

pub(crate) fn descendants(top: Pid) -> Vec<Member> {
    let mut children = HashMap::<_, Vec<_>>::new();
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    for member in
        entries.filter_map(|entry| Member::read(Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)))
    {
        children.entry(member.parent).or_default().push(member);
    }
    let (mut found, mut next) = (children.remove(&top).unwrap_or_default(), 0);
    while let Some(member) = found.get(next) {
        found.extend(children.remove(&member.pid).unwrap_or_default());
        next += 1;
    }
    found
}

/// By its group too, which also reaches a child that it has just forked. Each has a group that only a sandbox is in.
pub(crate) fn signal_all(members: &[Member], signal: Signal) {
    for member in members.iter().filter(|member| member.group.as_raw() > 1) {
        // It fails only for one that has gone.
        let _ = (killpg(member.group, signal), kill(member.pid, signal));
    }
}

/// Ends the processes that this one has adopted from an init that was killed. Only a sandbox's have a filter more than ours.
pub(crate) fn end_strays() {
    let filters =
        |pid| named_field(&std::fs::read(format!("/proc/{pid}/status")).ok()?, "Seccomp_filters", 10);
    let (this, ours) = (getpid(), filters(getpid()));
    loop {
        let mut strays = descendants(this);
        strays.retain(|own| own.parent == this && filters(own.pid) > ours);
        if strays.is_empty() {
            return;
        }
        signal_all(&strays, Signal::SIGKILL);
        // One that is traced can be waited for only once its tracer, which may be adopted next, has gone.
        strays.iter().for_each(|own| _ = sys::process::wait(Some(own.pid), libc::WNOHANG));
        std::thread::sleep(std::time::Duration::from_micros(200));
    }
}
