//! The supervisor's handle on one sandbox.

use std::io;
use std::net::{TcpListener, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use box_core::files::FileRules;
use box_core::undo::Journal;
use box_core::{Actor, FileOperation};
use nix::sys::stat::fstat;
use nix::sys::wait::{Id, WaitPidFlag, waitid};

use crate::error::During;
use crate::filter::Stops;
use crate::mediator::{Mediator, Parts};
use crate::protocol::{Anchors, Built, Errand, Plan};
use crate::{Channel, Control, Fixtures, Program, Report, SetupError, Steer, init, sys};

/// A sandbox that is building what it can before it knows what it is for.
pub struct Starting {
    channel: Channel,
    _creator: Creator,
}

/// The process that creates the namespaces and leaves.
struct Creator(Child);

impl Drop for Creator {
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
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
}

/// The sockets inside a sandbox that the supervisor answers on.
pub struct Endpoints {
    pub resolver: UdpSocket,
    pub gateway: TcpListener,
    pub requests: UnixListener,
    /// The outer end of the workload's terminal, if one of its streams was a terminal.
    pub terminal: Option<OwnedFd>,
}

/// Dropping it ends every process in the sandbox.
pub struct Sandbox {
    channel: Channel,
    init: OwnedFd,
    mediator: Arc<Mediator>,
}

impl Starting {
    pub fn new() -> Result<Self, SetupError> {
        let (channel, theirs) = Channel::pair().during("creating a channel")?;
        let creator = Command::new("/proc/self/exe")
            .arg0(init::NAME)
            .env_clear()
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .spawn()
            .during("starting init")?;
        Ok(Self { channel, _creator: Creator(creator) })
    }

    /// Returns once every layer is verified and the workload's launch is being decided.
    pub fn start(self, setup: Setup) -> Result<(Sandbox, Endpoints), SetupError> {
        let Setup { rules, actor, journal, program, streams, anchors, aliases, fixtures, steer } = setup;
        let mut inherited = Vec::new();
        for stream in &streams {
            let stat = fstat(stream).during("inspecting a standard stream")?;
            if stat.st_mode & libc::S_IFMT == libc::S_IFDIR {
                return Err(SetupError::DirectoryStream);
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
        };
        let plan = Plan { view, program, anchors, aliases, stops };
        // If init has failed already, its own message says more than a broken pipe would.
        let _ = self.channel.send(&plan, &streams.each_ref().map(AsFd::as_fd));
        drop(streams);

        let (built, descriptors) =
            self.channel.receive::<Built>().ok().flatten().ok_or(SetupError::Vanished)?;
        built?;
        let mut descriptors = descriptors.into_iter();
        let mut next = || descriptors.next().ok_or(SetupError::Vanished);
        let (init, root, listener, errands) = (next()?, next()?, next()?, next()?.into());
        let endpoints = Endpoints {
            resolver: next()?.into(),
            gateway: next()?.into(),
            requests: next()?.into(),
            terminal: next().ok(),
        };
        let network = sys::net::namespace(endpoints.gateway.as_fd()).during("identifying the network")?;
        let parts = Parts {
            listener,
            root,
            errands,
            network,
            inherited,
            rules,
            actor,
            journal,
            fixtures,
            steer,
            stops,
        };
        let mediator = Mediator::start(parts).during("starting the mediator")?;
        Ok((Sandbox { channel: self.channel, init, mediator }, endpoints))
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
        let _ = sys::process::kill(self.init.as_fd());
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
        // Init can be waited for only once all of its namespace has gone.
        let _ = waitid(Id::PIDFd(self.init.as_fd()), WaitPidFlag::WEXITED);
        self.mediator.wind_up(None);
        self.mediator.stop();
    }
}
