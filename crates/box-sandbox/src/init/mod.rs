//! The first process of a sandbox: it builds the walls, starts the workload and outlives it.
//!
//! It is a fresh image with an empty environment, so none of the supervisor's memory is in it. The
//! order matters:
//!
//! 1. namespaces, the network and the system's part of the root, while the policy is still loading;
//! 2. the plan's mounts, then the pivot, after which no host path can be named;
//! 3. the loss of all capabilities;
//! 4. in the workload alone, Landlock and then seccomp, whose first stop is the workload's launch.
//!
//! In Landlock mode an annex takes the place of the first two.

pub(crate) mod annex;
mod furniture;
mod reaper;
mod root;
mod tree;
pub(crate) mod walls;
mod workload;

use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::Path;

use box_core::annex::Annex;
use box_core::config::Containment;
use box_core::host::{GATEWAY_PORT, SANDBOX_ADDRESS, SANDBOX_NETMASK};
use box_core::paths::BOX_MOUNT;
use nix::sched::CloneFlags;
use nix::sys::signal::SigSet;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};
use nix::unistd::{Gid, Uid, getgid, getpid, getuid};

use self::reaper::Reaper;
use self::root::BareRoot;
use crate::error::During;
use crate::protocol::{Built, Plan};
use crate::{Channel, SetupError, sys};

/// The `argv[0]` under which the `box` binary must call [`main`].
pub const NAME: &str = "box-init";
/// Below [`BOX_MOUNT`]: the supervisor's narrow socket, the gateway's CA, and program aliases.
pub const SOCKET: &str = "socket";
pub const CA_CERTIFICATE: &str = "ca.pem";
pub const JAVA_TRUST_STORE: &str = "ca.jks";
pub const ALIASES: &str = "bin";
/// Below [`BOX_MOUNT`]: the `box` binary itself.
pub const BINARY: &str = "box";

pub(crate) const CREATING: &str = "creating them";
const NAMESPACES: [(&str, CloneFlags); 6] = [
    ("user", CloneFlags::CLONE_NEWUSER),
    ("mnt", CloneFlags::CLONE_NEWNS),
    ("pid", CloneFlags::CLONE_NEWPID),
    ("ipc", CloneFlags::CLONE_NEWIPC),
    ("uts", CloneFlags::CLONE_NEWUTS),
    ("net", CloneFlags::CLONE_NEWNET),
];

/// Standard input is the channel to the supervisor.
pub fn main() -> ! {
    let Ok(supervisor) = std::io::stdin().as_fd().try_clone_to_owned().map(Channel::from) else {
        sys::process::exit(1)
    };
    let shares_host = std::env::args_os().nth(1).is_some_and(|mode| mode == Containment::Landlock.name());
    let mut annex = None;
    let _ = nix::sys::prctl::set_name(c"box-init");
    let built = if shares_host { build_on_host(&supervisor, &mut annex) } else { build(&supervisor) };
    let last_word = match built {
        Ok(Some(reaper)) => reaper.run(&supervisor).map(Ok),
        Ok(None) => None,
        Err(error) => Some(Err(error)),
    };
    // Otherwise the kernel ends every process of a PID namespace with its first.
    if annex.is_some() {
        reaper::end_all(true);
    }
    let _ = last_word.map(|word| match word {
        Ok(report) => supervisor.send(&report, &[]),
        Err(error) => supervisor.send(&Built::Err(error), &[]),
    });
    annex.iter().for_each(annex::remove);
    sys::process::exit(0)
}

/// `None` in the process that only created the namespaces, and if the supervisor changes its mind.
fn build(supervisor: &Channel) -> Result<Option<Reaper>, SetupError> {
    let (uid, gid) = (getuid(), getgid());
    let outside = namespace_ids()?;
    let all = NAMESPACES.iter().map(|(_, flag)| *flag).collect();
    if !sys::process::fork_sibling(all).during(CREATING)? {
        return Ok(None);
    }
    map_identity(uid, gid)?;
    stand_apart()?;
    let ((resolver, gateway), root) = (listen().during("setting up the network")?, BareRoot::new()?);
    supervisor.send(&Built::Ok(()), &[]).during("answering the supervisor")?;
    let root = root.with_system()?;
    if namespace_ids()?.iter().zip(&outside).any(|(inner, outer)| inner == outer) {
        return Err(SetupError::Unverified("it shares a namespace with the host".into()));
    }

    let Some((plan, streams)) = supervisor.receive::<Plan>().during("receiving the plan")? else {
        return Ok(None);
    };
    let root = root.complete(&plan)?;
    let socket = own_socket(&plan)?;
    sys::mount::restrict(root.as_fd(), libc::MOUNT_ATTR_RDONLY, false).during("sealing the root")?;
    sys::process::drop_bounding_set().during("dropping capabilities")?;
    start(supervisor, &plan, streams, &root, &[socket.as_fd(), resolver.as_fd(), gateway.as_fd()]).map(Some)
}

/// Sets `made` as soon as there is an annex to remove.
fn build_on_host(supervisor: &Channel, made: &mut Option<Annex>) -> Result<Option<Reaper>, SetupError> {
    stand_apart()?;
    nix::sys::prctl::set_child_subreaper(true).during("adopting orphans")?;
    // It must outlive the sandbox, whatever is sent to every process of the user's or by the sandbox's terminal.
    SigSet::all().thread_block().during("blocking signals")?;
    let Some((plan, streams)) = supervisor.receive::<Plan>().during("receiving the plan")? else {
        return Ok(None);
    };
    annex::build(&plan, made)?;
    let (root, socket) = (tree::pin(Path::new("/")).during("opening the root")?, own_socket(&plan)?);
    // Only root can, and with `no_new_privs` nobody needs to.
    let _ = sys::process::drop_bounding_set();
    start(supervisor, &plan, streams, &root, &[socket.as_fd()]).map(Some)
}

fn stand_apart() -> Result<(), SetupError> {
    // The workload has our uid, and this process has neither of its filters.
    nix::sys::prctl::set_dumpable(false).during("making init unreadable")?;
    nix::unistd::setsid().map(drop).during("starting a session")
}

fn own_socket(plan: &Plan) -> Result<UnixListener, SetupError> {
    UnixListener::bind(plan.view.place(BOX_MOUNT).join(SOCKET)).during("creating the box's socket")
}

/// Starts the workload, and hands the supervisor what it needs to serve it.
fn start(
    supervisor: &Channel,
    plan: &Plan,
    streams: Vec<OwnedFd>,
    root: &OwnedFd,
    sockets: &[BorrowedFd],
) -> Result<Reaper, SetupError> {
    sys::process::drop_capabilities().during("dropping capabilities")?;
    nix::sys::prctl::set_no_new_privs().during("setting no_new_privs")?;
    let streams = streams.try_into().map_err(|_| SetupError::Vanished)?;
    let (errands, errands_outside) = Channel::pair().during("creating a channel")?;
    let (reaper, listener, terminal) = Reaper::start(plan, streams, errands)?;
    let pidfd = |pid| sys::process::open_pidfd(pid).during("opening a pidfd");
    let (init, workload) = (pidfd(getpid())?, pidfd(reaper.workload)?);
    let mut handed =
        vec![init.as_fd(), workload.as_fd(), root.as_fd(), listener.as_fd(), errands_outside.as_fd()];
    handed.extend(sockets.iter().copied().chain(terminal.as_ref().map(AsFd::as_fd)));
    supervisor.send(&Built::Ok(()), &handed).during("answering the supervisor")?;
    Ok(reaper)
}

fn namespace_ids() -> Result<Vec<std::path::PathBuf>, SetupError> {
    let read = |(name, _): &(&str, CloneFlags)| std::fs::read_link(format!("/proc/self/ns/{name}"));
    NAMESPACES.iter().map(read).collect::<Result<_, _>>().during("reading /proc/self/ns")
}

/// The user keeps their own ids.
fn map_identity(uid: Uid, gid: Gid) -> Result<(), SetupError> {
    let maps = [
        ("setgroups", "deny".to_owned()),
        ("uid_map", format!("{uid} {uid} 1")),
        ("gid_map", format!("{gid} {gid} 1")),
    ];
    maps.iter()
        .try_for_each(|(file, text)| std::fs::write(format!("/proc/self/{file}"), text))
        .during("mapping the user")
}

/// The namespace has only loopback. These two sockets, held from outside, are all that answers in it.
fn listen() -> std::io::Result<(UdpSocket, TcpListener)> {
    let control = socket(AddressFamily::Inet, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?;
    sys::net::raise_loopback(control.as_fd(), SANDBOX_ADDRESS, SANDBOX_NETMASK)?;
    // Nothing is lost or late on loopback, so there is no use in pacing, or in closed connections
    // that keep every port taken. A host that forbids these settings is only slower.
    for (setting, value) in [("tcp_congestion_control", "reno"), ("tcp_max_tw_buckets", "2048")] {
        let _ = std::fs::write(format!("/proc/sys/net/ipv4/{setting}"), value);
    }
    let gateway = TcpListener::bind((Ipv4Addr::UNSPECIFIED, GATEWAY_PORT))?;
    nix::sys::socket::listen(&gateway, nix::sys::socket::Backlog::MAXCONN)?;
    Ok((UdpSocket::bind((SANDBOX_ADDRESS, 53))?, gateway))
}
