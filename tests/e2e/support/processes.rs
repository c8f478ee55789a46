//! The processes that a test has started.

use std::fs;

use nix::unistd::Pid;

use super::Running;

fn children(pid: Pid) -> Vec<Pid> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let lists: Vec<_> =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok()).collect();
    lists.join(" ").split_whitespace().map(|pid| Pid::from_raw(pid.parse().unwrap())).collect()
}

pub fn descendants(pid: Pid) -> Vec<Pid> {
    children(pid).into_iter().flat_map(|child| [vec![child], descendants(child)].concat()).collect()
}

/// The supervisor that this run's client started.
pub fn supervisor_of(run: &Running) -> Pid {
    let children = children(run.pid());
    assert_eq!(children.len(), 1);
    children[0]
}

pub fn is_alive(pid: Pid) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}
