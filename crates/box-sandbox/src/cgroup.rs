//! A cgroup of one run's own, where the host has delegated a part of its version 2 tree.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use box_core::config::Limits;
use box_core::text::random_hex;
use nix::unistd::{AccessFlags, Pid, access, getpid};

const TREE: &str = "/sys/fs/cgroup";
/// A run that is put beside the supervisor's cgroup must not shed these.
const INHERITED: [&str; 6] =
    ["memory.max", "memory.high", "memory.swap.max", "pids.max", "cpu.max", "cpuset.cpus"];

pub(crate) struct Cgroup(PathBuf);

/// This process's cgroup, and the one that may be given a child. Only the root can have both processes and children.
fn place() -> Option<(PathBuf, PathBuf)> {
    let listed = fs::read_to_string("/proc/self/cgroup").ok()?;
    let own = Path::new(TREE).join(listed.lines().find_map(|line| line.strip_prefix("0::/"))?);
    let is_delegated = |group: &&Path| {
        let enabled = fs::read_to_string(group.join("cgroup.subtree_control")).unwrap_or_default();
        ["memory", "pids"].iter().all(|wanted| enabled.split_whitespace().any(|own| own == *wanted))
            && [*group, &group.join("cgroup.procs")]
                .iter()
                .all(|path| access(*path, AccessFlags::W_OK).is_ok())
    };
    let parent = own.ancestors().take(2).find(is_delegated)?.to_owned();
    Some((own, parent))
}

pub fn has_delegated_cgroup() -> bool {
    place().is_some()
}

/// A supervisor that was killed has left its own behind, empty.
fn sweep(parent: &Path) {
    for entry in parent.read_dir().into_iter().flatten().flatten() {
        let name = entry.file_name();
        let owner = name.to_str().and_then(|name| name.strip_prefix("box-run-")?.split_once('-'));
        if owner.is_some_and(|(pid, _)| !Path::new("/proc").join(pid).exists()) {
            let _ = fs::remove_dir(entry.path());
        }
    }
}

impl Cgroup {
    pub fn create(limits: &Limits) -> io::Result<Self> {
        let (own, parent) = place().ok_or(io::ErrorKind::Unsupported)?;
        sweep(&parent);
        let path = parent.join(format!("box-run-{}-{}", getpid(), random_hex(4)));
        fs::create_dir(&path)?;
        let this = Self(path);
        for name in INHERITED.iter().filter(|_| own != parent) {
            fs::read(own.join(name)).ok().map_or(Ok(()), |value| fs::write(this.0.join(name), value))?;
        }
        if let Some(bytes) = limits.memory {
            this.lower("memory.max", bytes)?;
            // A kernel without swap has no such file.
            this.0.join("memory.swap.max").exists().then(|| this.lower("memory.swap.max", 0)).transpose()?;
        }
        limits.processes.map_or(Ok(()), |count| this.lower("pids.max", count))?;
        Ok(this)
    }

    fn lower(&self, name: &str, limit: u64) -> io::Result<()> {
        let now = fs::read_to_string(self.0.join(name))?.trim().parse().unwrap_or(u64::MAX);
        fs::write(self.0.join(name), limit.min(now).to_string())
    }

    pub fn add(&self, process: Pid) -> io::Result<()> {
        fs::write(self.0.join("cgroup.procs"), process.to_string())
    }

    /// Whether the kernel has refused it a thread, and memory.
    pub fn refusals(&self) -> (bool, bool) {
        let happened = |file: &str, event: &str| {
            let events = fs::read_to_string(self.0.join(file)).unwrap_or_default();
            events
                .lines()
                .any(|line| line.split_once(' ').is_some_and(|(name, count)| name == event && count != "0"))
        };
        (happened("pids.events", "max"), happened("memory.events", "oom"))
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}
