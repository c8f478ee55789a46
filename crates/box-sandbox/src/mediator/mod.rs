//! Serves the calls that a sandbox's filter stops.
//!
//! For each call a worker copies the arguments, resolves paths in the sandbox's view, pins the
//! object, has the core decide on its true path, and then performs the operation itself. What was
//! checked is what happens, whatever the sandbox changes meanwhile.

mod asking;
mod attributes;
mod call;
mod descriptors;
mod direct;
mod dispatch;
mod entries;
mod fixtures;
mod judge;
mod keeping;
mod launch;
mod made_secrets;
mod neighbours;
mod object;
mod open;
mod placing;
mod processes;
mod protected;
mod rename;
mod send;
mod shared_network;
mod socket;
mod umask;
mod walk;
mod workers;

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use box_core::Actor;
use box_core::annex::Annex;
use box_core::approvals::Answers;
use box_core::files::FileRules;
use box_core::undo::Journal;
use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;
use parking_lot::Mutex;

pub use self::fixtures::Fixtures;
use self::fixtures::Held;
use self::neighbours::Terminals;
use self::processes::Processes;
pub(crate) use self::processes::clear_lineage;
use self::shared_network::SharedNetwork;
use self::socket::OwnSockets;
use self::workers::Workers;
use crate::error::During;
use crate::filter::Stops;
use crate::sys::seccomp::Listener;
use crate::tether::Tether;
use crate::{Channel, Endpoints, Report, SetupError, sys};

/// Gives the address in the sandbox at which the gateway takes a connection meant for another. It can ask
/// which program is connecting.
pub type Steer = Box<dyn Fn(SocketAddr, &dyn Fn() -> Option<String>) -> std::net::SocketAddrV4 + Send + Sync>;

/// Gives the gateway its end of a connection that has been steered to this address, in Landlock mode.
pub type HandOver = Box<dyn Fn(std::net::TcpStream, std::net::SocketAddrV4) + Send + Sync>;

/// A file's device and inode.
type FileId = (u64, u64);

pub(crate) struct Parts {
    pub listener: OwnedFd,
    pub tether: Arc<Tether>,
    pub errands: Channel,
    /// The standard streams, which come from outside the sandbox's view.
    pub inherited: Vec<FileId>,
    pub error_stream: OwnedFd,
    pub rules: Arc<FileRules>,
    pub actor: Actor,
    pub journal: Arc<Journal>,
    pub fixtures: Held,
    pub steer: Steer,
    pub hand_over: HandOver,
    pub stops: Stops,
}

pub(crate) struct Mediator {
    listener: Listener,
    tether: Arc<Tether>,
    /// The host's `/proc`, and the supervisor's descriptors in it.
    proc: OwnedFd,
    own_descriptors: OwnedFd,
    errands: Mutex<Channel>,
    /// The sandbox's network namespace, unless it shares the host's.
    network: Option<u64>,
    shared_network: SharedNetwork,
    terminals: Terminals,
    copies_descriptors: bool,
    inherited: Vec<FileId>,
    /// The sandbox's standard error, if it could not be copied from a process. It may be another user's pipe.
    error_stream: Option<OwnedFd>,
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
    pub fn start(parts: Parts, endpoints: &Endpoints) -> Result<Arc<Self>, SetupError> {
        let workload = &parts.tether.workload;
        // No process has anything at this address, so only the error says whether it could be read.
        let nothing = [RemoteIoVec { base: 0, len: 1 }];
        if process_vm_readv(workload.pid, &mut [io::IoSliceMut::new(&mut [0])], &nothing)
            != Err(Errno::EFAULT)
        {
            return Err(SetupError::Unreadable);
        }
        let copies_descriptors = sys::process::copy_descriptor(workload.pidfd.as_fd(), 0).is_ok();
        if !copies_descriptors && !parts.stops.shares_host {
            return Err(SetupError::Unverified("the supervisor may not copy its descriptors".into()));
        }
        Self::new(parts, endpoints, copies_descriptors).during("starting the mediator")
    }

    fn new(parts: Parts, endpoints: &Endpoints, copies_descriptors: bool) -> io::Result<Arc<Self>> {
        let network = endpoints.network.as_ref().map(|(_, gateway)| sys::net::namespace(gateway.as_fd()));
        let directory =
            |path| open(path, OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC, Mode::empty());
        let mediator = Arc::new(Self {
            listener: Listener::new(parts.listener),
            proc: directory("/proc")?,
            own_descriptors: directory("/proc/self/fd")?,
            errands: Mutex::new(parts.errands),
            network: network.transpose()?,
            shared_network: SharedNetwork::new(parts.hand_over),
            terminals: Terminals::default(),
            copies_descriptors,
            sockets: OwnSockets::new(&parts.tether.root, parts.rules.view())?,
            inherited: parts.inherited,
            error_stream: Some(parts.error_stream).filter(|_| !copies_descriptors),
            rules: parts.rules,
            actor: parts.actor,
            journal: parts.journal,
            writing: Arc::default(),
            launchers: Mutex::default(),
            fixtures: parts.fixtures,
            steer: parts.steer,
            descriptors_shared: AtomicBool::new(false),
            processes: Processes::new(parts.stops.exits)?,
            staged: Mutex::default(),
            ever_staged: Mutex::default(),
            deep_files: Mutex::default(),
            explained: Mutex::default(),
            approved: Mutex::default(),
            workers: Workers::default(),
            tether: parts.tether,
        });
        endpoints.terminal.iter().try_for_each(|outer| mediator.note_terminal(outer))?;
        mediator.start_workers()?;
        Ok(mediator)
    }

    /// Only a sandbox in Landlock mode has one.
    pub fn annex(&self) -> Option<&Annex> {
        self.rules.view().annex.as_ref()
    }

    /// Finishes what the sandbox's processes left open, now that none of them is left.
    pub fn wind_up(&self, report: Option<Report>) {
        self.install_staged(None);
        self.finish_secrets();
        self.processes.end_all(matches!(report, Some(Report::NotStarted { .. })));
    }
}
