//! The supervisor's handle on one sandbox.

use std::io;
use std::net::{TcpListener, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use box_core::config::Containment;
use box_core::files::FileRules;
use box_core::undo::Journal;
use box_core::{Actor, FileOperation};
use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::sys::stat::fstat;
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::Pid;

use crate::error::During;
use crate::filter::Stops;
use crate::init::annex;
use crate::mediator::{Mediator, Parts};
use crate::protocol::{Anchors, Built, Errand, Plan};
use crate::tether::{Handle, Tether};
use crate::{
    Channel, Control, Fixtures, HandOver, Program, Report, SetupError, Steer, Warden, diagnosis, family,
    init, landlock_abi, sys,
};

/// The first version of Landlock that keeps signals in.
const SCOPED: u32 = 6;

/// A sandbox that is building what it can before it knows what it is for.
pub struct Starting {
    channel: Channel,
    containment: Containment,
    is_ready: bool,
    /// Those that it is to have back, if it has been kept off one.
    processors: Option<CpuSet>,
    creator: Creator,
}

/// The process that creates the namespaces and leaves. In Landlock mode it stays, as init.
struct Creator(Option<Child>);

impl Drop for Creator {
    fn drop(&mut self) {
        let _ = self.0.as_mut().map(Child::wait);
    }
}

/// A scheduler may leave a new process waiting behind its parent, which is about to load the policy, beside an idle processor.
fn send_elsewhere(process: Pid) -> Option<CpuSet> {
    let all = sched_getaffinity(process).ok()?;
    let mut others = all;
    others.unset(sched_getcpu().ok()?).and_then(|()| sched_setaffinity(process, &others)).ok().map(|()| all)
}

pub struct Setup {
    pub rules: Arc<FileRules>,
    pub actor: Actor,
    pub journal: Arc<Journal>,
    pub program: Program,
    pub streams: [OwnedFd; 3],
    pub anchors: Anchors,
    /// Names on the sandbox's PATH that run the `box` binary.
    pub aliases: Vec<String>,
    pub fixtures: Arc<Fixtures>,
    pub steer: Steer,
    pub hand_over: HandOver,
}

/// The sockets inside a sandbox that the supervisor answers on.
pub struct Endpoints {
    /// The resolver's and the gateway's. In Landlock mode each connection is handed over instead.
    pub network: Option<(UdpSocket, TcpListener)>,
    pub requests: UnixListener,
    /// The outer end of the workload's terminal, if one of its streams was a terminal.
    pub terminal: Option<OwnedFd>,
}

/// Dropping it ends every process in the sandbox.
pub struct Sandbox {
    channel: Channel,
    tether: Arc<Tether>,
    mediator: Arc<Mediator>,
}

impl Starting {
    pub fn new(containment: Containment) -> Result<Self, SetupError> {
        if containment == Containment::Landlock {
            nix::sys::prctl::set_child_subreaper(true).during("adopting orphans")?;
        }
        let (channel, theirs) = Channel::pair().during("creating a channel")?;
        let creator = Command::new("/proc/self/exe")
            .arg0(init::NAME)
            .arg(containment.name())
            .env_clear()
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .spawn()
            .during("starting init")?;
        let processors = send_elsewhere(Pid::from_raw(creator.id() as i32));
        Ok(Self {
            channel,
            containment,
            is_ready: containment == Containment::Landlock,
            processors,
            creator: Creator(Some(creator)),
        })
    }

    pub fn containment(&self) -> Containment {
        self.containment
    }

    /// Waits until it is known whether the host gives it its namespaces.
    pub fn ready(self) -> Result<Self, SetupError> {
        if !self.is_ready {
            self.channel
                .receive::<Built>()
                .ok()
                .flatten()
                .ok_or(SetupError::Vanished)?
                .0
                .map_err(diagnosis::explain)?;
        }
        Ok(Self { is_ready: true, ..self })
    }

    /// Returns once every layer is verified and the workload's launch is being decided.
    pub fn start(self, setup: Setup, warden: &Warden) -> Result<(Sandbox, Endpoints), SetupError> {
        // In this order, so that after a failure the channel is closed before init is waited for.
        let Self { mut creator, containment, channel, processors, .. } = self.ready()?;
        let Setup { rules, actor, journal, program, streams, anchors, aliases, fixtures, steer, hand_over } =
            setup;
        let shares_host = containment == Containment::Landlock;
        if shares_host != rules.view().annex.is_some() {
            return Err(SetupError::Unverified("its rules are for the other mode".into()));
        }
        let mut inherited = Vec::new();
        for stream in &streams {
            let stat = fstat(stream).during("inspecting a standard stream")?;
            let is_addressable = |(_, kind)| ![libc::SOCK_STREAM, libc::SOCK_SEQPACKET].contains(&kind);
            if stat.st_mode & libc::S_IFMT == libc::S_IFDIR {
                return Err(SetupError::DirectoryStream);
            } else if shares_host && sys::net::kind(stream.as_fd()).is_ok_and(is_addressable) {
                return Err(SetupError::DatagramStream);
            }
            inherited.push((stat.st_dev, stat.st_ino));
        }
        let view = rules.view().clone();
        std::fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&view.private_home)
            .during("creating the private home")?;
        let fixtures = fixtures.hold(&view);
        let stops = Stops {
            reads: rules.mediates(FileOperation::ReadContent),
            listings: rules.mediates(FileOperation::Enumerate),
            exits: rules.sees_exits(),
            shares_host,
            signals: shares_host && landlock_abi()? < SCOPED,
        };
        let plan = Plan { view, program, anchors, aliases, stops };
        // If init has failed already, its own message says more than a broken pipe would.
        let _ = channel.send(&plan, &streams.each_ref().map(AsFd::as_fd));
        let [.., error_stream] = { streams };

        let (built, descriptors) = channel.receive::<Built>().ok().flatten().ok_or(SetupError::Vanished)?;
        built?;
        let mut descriptors = descriptors.into_iter();
        let mut next = || descriptors.next().ok_or(SetupError::Vanished);
        let mut handle = || Handle::new(next()?).during("identifying a process");
        let (init, workload, root) = (handle()?, handle()?, Arc::new(next()?));
        let (listener, errands, requests) = (next()?, next()?.into(), next()?.into());
        let network = if shares_host { None } else { Some((next()?.into(), TcpListener::from(next()?))) };
        let endpoints = Endpoints { network, requests, terminal: next().ok() };
        let restore =
            |all| [&init, &workload].into_iter().try_for_each(|own| sched_setaffinity(own.pid, all));
        processors.iter().try_for_each(restore).during("giving it every processor")?;
        let tether = Arc::new(Tether { containment, init, workload, root });
        warden.admit(&tether).during("applying the limits")?;
        let parts = Parts {
            listener,
            tether: tether.clone(),
            errands,
            inherited,
            error_stream,
            rules,
            actor,
            journal,
            fixtures,
            steer,
            hand_over,
            stops,
        };
        let mediator = Mediator::start(parts, &endpoints)?;
        creator.0.take_if(|_| shares_host);
        Ok((Sandbox { channel, tether, mediator }, endpoints))
    }
}

impl Sandbox {
    pub fn control(&self, control: Control) -> io::Result<()> {
        self.channel.send(&control, &[])
    }

    /// Blocks until the workload stops or ends. `None` if the sandbox was killed.
    pub fn report(&self) -> Option<Report> {
        let report = self.channel.receive().ok().flatten().map(|(report, _)| report);
        if !matches!(report, Some(Report::Stopped { .. })) {
            self.mediator.wind_up(report);
        }
        report
    }

    /// Makes TCP sockets in the sandbox's network, for IPv6 if told so.
    pub fn socket_maker(&self) -> impl Fn(bool) -> io::Result<OwnedFd> + use<> {
        let mediator = self.mediator.clone();
        move |ipv6| mediator.errand(&Errand::Socket { ipv6 }, &[])?.ok_or(io::ErrorKind::NotFound.into())
    }

    pub fn kill(&self) {
        self.tether.cut();
    }
}

/// Readable when there is a report.
impl AsFd for Sandbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        self.kill();
        // Init can be waited for only once all of the sandbox has gone.
        let ended = waitid(Id::PIDFd(self.tether.init.pidfd.as_fd()), WaitPidFlag::WEXITED);
        if let Some(own) = self.mediator.annex().filter(|_| !matches!(ended, Ok(WaitStatus::Exited(_, 0)))) {
            family::end_strays();
            annex::remove(own);
        }
        self.mediator.wind_up(None);
        self.mediator.stop();
    }
}
