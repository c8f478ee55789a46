//! What is needed to measure a sandbox and to end it, from any thread.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;

use box_core::config::Containment;
use box_core::paths::SCRATCH;
use nix::errno::Errno;
use nix::fcntl::{OFlag, openat};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::Signal;
use nix::sys::stat::Mode;
use nix::sys::statvfs::fstatvfs;
use nix::unistd::Pid;

use crate::family::{self, Member, named_field};
use crate::sys;

/// Has init end a sandbox in Landlock mode. Killing the workload would not do: a tracer could keep that from init.
pub(crate) const END: Signal = Signal::SIGUSR1;

pub(crate) struct Handle {
    pub pidfd: OwnedFd,
    pub pid: Pid,
}

pub(crate) struct Tether {
    pub containment: Containment,
    pub init: Handle,
    pub workload: Handle,
    pub root: Arc<OwnedFd>,
}

impl Handle {
    pub fn new(pidfd: OwnedFd) -> std::io::Result<Self> {
        let about = std::fs::read(format!("/proc/self/fdinfo/{}", pidfd.as_raw_fd()))?;
        Ok(Self { pid: Pid::from_raw(named_field(&about, "Pid", 10).ok_or(Errno::ESRCH)? as i32), pidfd })
    }

    pub fn has_ended(&self) -> bool {
        poll(&mut [PollFd::new(self.pidfd.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
    }
}

impl Tether {
    /// Ends every process in the sandbox.
    pub fn cut(&self) {
        // With no PID namespace, it is init that ends the rest.
        let signal = if self.containment == Containment::Landlock { END } else { Signal::SIGKILL };
        let _ = sys::process::signal(self.init.pidfd.as_fd(), signal as i32);
    }

    /// Its threads, and the bytes that it keeps in memory. They are counted exactly only if they could be over `enough`.
    pub fn usage(&self, enough: u64) -> (u64, u64) {
        let mut members = if self.init.has_ended() { Vec::new() } else { family::descendants(self.init.pid) };
        let threads = members.iter().map(|member| member.threads).sum();
        members.retain(|member| !member.is_zombie || member.threads > 1);
        // A first thread that has ended shows none of its process's memory.
        for member in members.iter_mut().filter(|member| member.is_zombie) {
            let threads =
                std::fs::read_dir(format!("/proc/{}/task", member.pid)).into_iter().flatten().flatten();
            let mut threads =
                threads.filter_map(|own| own.file_name().to_str()?.parse().ok()).map(Pid::from_raw);
            member.pid = threads
                .find(|&own| Member::read(own).is_some_and(|own| !own.is_zombie))
                .unwrap_or(member.pid);
        }
        let bytes = |pid: Pid, file: &str, names: [&str; 3]| {
            let text = std::fs::read(format!("/proc/{pid}/{file}")).ok()?;
            names.iter().map(|name| Some(named_field(&text, name, 10)? << 10)).sum::<Option<u64>>()
        };
        // This counts a page once for each process that shares it, and costs next to nothing.
        let rough = |pid| bytes(pid, "status", ["RssAnon", "RssShmem", "VmSwap"]).unwrap_or(0);
        let exact = |pid| {
            bytes(pid, "smaps_rollup", ["Pss_Anon", "Pss_Shmem", "SwapPss"]).unwrap_or_else(|| rough(pid))
        };
        let total =
            |each: &dyn Fn(Pid) -> u64| self.scratch() + members.iter().map(|own| each(own.pid)).sum::<u64>();
        (threads, Some(total(&rough)).filter(|&bytes| bytes <= enough).unwrap_or_else(|| total(&exact)))
    }

    /// What its own mounts hold in memory.
    fn scratch(&self) -> u64 {
        let used = |tree: &&str| {
            let mount = openat(&*self.root, &tree[1..], OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty());
            let size = mount.and_then(fstatvfs).ok()?;
            Some((size.blocks() - size.blocks_free()) * size.fragment_size())
        };
        SCRATCH.iter().filter(|_| self.containment == Containment::Namespaces).filter_map(used).sum()
    }
}
