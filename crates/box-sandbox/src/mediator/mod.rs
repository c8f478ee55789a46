//! Serves the calls that a sandbox's filter stops.
//!
//! For each call a worker copies the arguments, resolves paths in the sandbox's view, pins the
//! object, has the core decide on its true path, and then performs the operation itself. What was
//! checked is what happens, whatever the sandbox changes meanwhile.

mod asking;
mod attributes;
mod call;
mod direct;
mod dispatch;
mod entries;
mod fixtures;
mod judge;
mod keeping;
mod launch;
mod object;
mod open;
mod placing;
mod processes;
mod protected;
mod rename;
mod send;
mod socket;
mod walk;
mod workers;

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use box_core::Actor;
use box_core::approvals::Answers;
use box_core::files::FileRules;
use box_core::undo::Journal;
use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;
use nix::unistd::Pid;
use parking_lot::Mutex;

pub use self::fixtures::Fixtures;
use self::fixtures::Held;
use self::processes::Processes;
pub(crate) use self::processes::clear_lineage;
use self::socket::OwnSockets;
use self::workers::Workers;
use crate::filter::Stops;
use crate::sys::seccomp::Listener;
use crate::{Channel, Report};

/// Gives the address in the sandbox at which the gateway takes a connection meant for another. It can ask
/// which program is connecting.
pub type Steer = Box<dyn Fn(SocketAddr, &dyn Fn() -> Option<String>) -> std::net::SocketAddrV4 + Send + Sync>;

/// A file's device and inode.
type FileId = (u64, u64);

pub(crate) struct Parts {
    pub listener: OwnedFd,
    pub root: OwnedFd,
    pub errands: Channel,
    /// The sandbox's network namespace.
    pub network: u64,
    /// The standard streams, which come from outside the sandbox's view.
    pub inherited: Vec<FileId>,
    pub rules: Arc<FileRules>,
    pub actor: Actor,
    pub journal: Arc<Journal>,
    pub fixtures: Held,
    pub steer: Steer,
    pub stops: Stops,
}

pub(crate) struct Mediator {
    listener: Listener,
    root: OwnedFd,
    /// The host's `/proc`, and the supervisor's descriptors in it.
    proc: OwnedFd,
    own_descriptors: OwnedFd,
    errands: Mutex<Channel>,
    network: u64,
    inherited: Vec<FileId>,
    rules: Arc<FileRules>,
    actor: Actor,
    journal: Arc<Journal>,
    fixtures: Held,
    steer: Steer,
    sockets: OwnSockets,
    /// Whether two processes have ever had one table of descriptors.
    descriptors_shared: AtomicBool,
    processes: Processes,
    staged: Mutex<Vec<protected::Staged>>,
    /// Each file that has been staged. It may be under a protected name now, unknown to its descriptors.
    ever_staged: Mutex<HashSet<FileId>>,
    deep_files: Mutex<HashMap<FileId, PathBuf>>,
    /// Denials that have been written to a process's standard error, hashed.
    explained: Mutex<HashSet<u64>>,
    /// Launches that have just been approved, by process.
    approved: Mutex<HashMap<Pid, (Instant, Answers)>>,
    /// Files with a secret's name that the sandbox is making.
    writing: Arc<Mutex<Vec<File>>>,
    /// The processes that have made a launch. Some may have ended.
    launchers: Mutex<HashSet<Pid>>,
    workers: Workers,
}

impl Mediator {
    pub fn start(parts: Parts) -> io::Result<Arc<Self>> {
        let directory =
            |path| open(path, OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC, Mode::empty());
        let mediator = Arc::new(Self {
            listener: Listener::new(parts.listener),
            proc: directory("/proc")?,
            own_descriptors: directory("/proc/self/fd")?,
            errands: Mutex::new(parts.errands),
            network: parts.network,
            inherited: parts.inherited,
            rules: parts.rules,
            actor: parts.actor,
            journal: parts.journal,
            writing: Arc::default(),
            launchers: Mutex::default(),
            fixtures: parts.fixtures,
            steer: parts.steer,
            sockets: OwnSockets::new(&parts.root)?,
            descriptors_shared: AtomicBool::new(false),
            processes: Processes::new(parts.stops.exits)?,
            staged: Mutex::default(),
            ever_staged: Mutex::default(),
            deep_files: Mutex::default(),
            explained: Mutex::default(),
            approved: Mutex::default(),
            workers: Workers::default(),
            root: parts.root,
        });
        mediator.start_workers()?;
        Ok(mediator)
    }

    /// Finishes what the sandbox's processes left open, now that none of them is left.
    pub fn wind_up(&self, report: Option<Report>) {
        self.install_staged(None);
        self.finish_secrets();
        self.processes.end_all(matches!(report, Some(Report::NotStarted { .. })));
    }
}
