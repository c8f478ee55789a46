//! Sockets in Landlock mode, where the network is the host's.
//!
//! The supervisor makes each one, and ties a TCP socket to the loopback device, which only a privilege could undo. It then
//! connects only to a listener of the sandbox's own, or to one that is made for that connection and handed to the gateway.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, TcpListener};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use box_core::claims::Claims;
use box_core::host::SANDBOX_ADDRESS;
use box_core::text::{random_hex, sha256_hex};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{SockaddrStorage, getsockname, setsockopt, sockopt::BindToDevice};
use nix::sys::stat::fstat;
use nix::sys::statfs::{FsType, fstatfs};
use parking_lot::Mutex;

use super::HandOver;
use super::call::{Call, Reply, Result};
use super::socket::{Address, Socket};
use crate::sys;

/// How many sockets that neither connect nor listen yet, and how many listeners, are remembered.
const MAX_KEPT: usize = 1024;
/// A connection on loopback is there at once, or has failed.
const ARRIVAL_MS: u16 = 2000;
/// In `/proc/net/tcp`.
const LISTENING: &str = "0A";
/// From linux/magic.h.
const SOCKETS: FsType = FsType(0x534f_434b);

pub(super) struct SharedNetwork {
    hand_over: HandOver,
    /// What the sandbox's abstract names begin with, so that it neither reaches nor takes one of the host's.
    prefix: Vec<u8>,
    /// Where descriptors cannot be copied: our own of each socket that has yet to be used, by its inode, oldest first.
    unused: Mutex<VecDeque<(u64, OwnedFd)>>,
    /// The inodes of its TCP listeners, oldest first.
    listeners: Mutex<VecDeque<u64>>,
    claims: Claims,
}

/// The port and the inode of each TCP listener on the host.
fn listening() -> Result<Vec<(u16, u64)>> {
    let mut found = Vec::new();
    for table in ["/proc/self/net/tcp", "/proc/self/net/tcp6"] {
        let file = match File::open(table) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound && table.ends_with('6') => continue,
            opened => opened.map_err(|_| Errno::EIO)?,
        };
        for line in BufReader::with_capacity(1024, file).lines().skip(1) {
            let line = line.map_err(|_| Errno::EIO)?;
            let fields: Vec<_> = line.split_whitespace().collect();
            // They come first, and the rest is slow to list.
            let [_, local, _, LISTENING, _, _, _, _, _, inode, ..] = fields[..] else { break };
            let port = local.rsplit(':').next().and_then(|port| u16::from_str_radix(port, 16).ok());
            found.push(port.zip(inode.parse().ok()).ok_or(Errno::EIO)?);
        }
    }
    Ok(found)
}

fn port_of(socket: &OwnedFd) -> Option<u16> {
    let own: SockaddrStorage = getsockname(socket.as_raw_fd()).ok()?;
    own.as_sockaddr_in().map(|own| own.port()).or_else(|| Some(own.as_sockaddr_in6()?.port()))
}

impl SharedNetwork {
    pub fn new(hand_over: HandOver) -> Self {
        let prefix = format!("box-{}/", random_hex(6)).into();
        Self {
            hand_over,
            prefix,
            unused: Mutex::default(),
            listeners: Mutex::default(),
            claims: Claims::default(),
        }
    }

    /// Whether the sandbox listens on this port, and whether anything else does.
    fn listeners_on(&self, port: u16) -> Result<[bool; 2]> {
        let (all, own) = (listening()?, self.listeners.lock());
        Ok([true, false].map(|ours| all.iter().any(|(at, inode)| *at == port && own.contains(inode) == ours)))
    }

    /// Our descriptor would keep it open after the caller has closed its own.
    pub fn release(&self, socket: &OwnedFd) {
        fstat(socket).iter().for_each(|stat| self.unused.lock().retain(|(inode, _)| *inode != stat.st_ino));
    }

    /// The same address, unless it is an abstract name.
    pub fn own_name(&self, address: Address) -> Address {
        match address.abstract_name().filter(|name| !name.starts_with(&self.prefix)) {
            Some(name) if name.len() < 64 => Address::new(libc::AF_UNIX, &[&[0], &self.prefix, name]),
            Some(name) => Address::new(libc::AF_UNIX, &[&[0], &self.prefix, sha256_hex(name).as_bytes()]),
            None => address,
        }
    }

    /// With `SO_REUSEPORT` the sandbox could otherwise take a share of a host server's connections.
    pub fn before_bind(&self, address: &Address) -> Result<()> {
        let Some(port) = address.port().filter(|&port| port != 0) else { return Ok(()) };
        // A program looks for a free port by binding a socket and closing it.
        self.unused.lock().retain(|(_, socket)| port_of(socket) != Some(port));
        if self.listeners_on(port)?[1] {
            return Err(Errno::EADDRINUSE);
        }
        self.claims.add(port);
        Ok(())
    }
}

impl Call<'_> {
    pub(super) fn new_socket(&self) -> Result<Reply> {
        let (family, kind) = (self.int(0), self.int(1));
        let fd = sys::net::socket(family, kind | libc::SOCK_CLOEXEC, self.int(2))?;
        if [libc::AF_INET, libc::AF_INET6].contains(&family) {
            setsockopt(&fd, BindToDevice, &"lo".into())?;
        }
        if !self.mediator.copies_descriptors {
            let kept = (fstat(&fd)?.st_ino, fd.try_clone().map_err(|_| Errno::EMFILE)?);
            let mut unused = self.mediator.shared_network.unused.lock();
            if unused.len() == MAX_KEPT {
                unused.pop_front();
            }
            unused.push_back(kept);
        }
        Ok(Reply::Descriptor { fd, close_on_exec: kind & libc::SOCK_CLOEXEC != 0 })
    }

    /// Sockets are known by their inode numbers, which a file anywhere else could have too.
    fn handle_on_socket(&self, number: i32) -> Result<OwnedFd> {
        let handle = self.handle_on(number)?;
        if fstatfs(&handle)?.filesystem_type() == SOCKETS { Ok(handle) } else { Err(Errno::ENOTSOCK) }
    }

    /// Our own descriptor of one of the caller's sockets that is not in use yet.
    pub(super) fn unused_socket(&self, number: i32) -> Result<OwnedFd> {
        let stat = fstat(self.handle_on_socket(number)?)?;
        let unused = self.mediator.shared_network.unused.lock();
        let (_, socket) = unused.iter().rfind(|(inode, _)| *inode == stat.st_ino).ok_or(Errno::EISCONN)?;
        socket.try_clone().map_err(|_| Errno::EMFILE)
    }

    /// Any socket may listen, since each is tied to loopback.
    pub(super) fn listen(&self) -> Result<Reply> {
        let (network, socket) = (&self.mediator.shared_network, self.handle_on_socket(self.int(0))?);
        self.confirm()?;
        network.release(&socket);
        let (inode, all) = (fstat(&socket)?.st_ino, listening()?);
        let is_listening = |inode: &u64| all.iter().any(|(_, other)| other == inode);
        let mut listeners = network.listeners.lock();
        if listeners.len() >= MAX_KEPT {
            listeners.retain(is_listening);
        }
        // So could a socket, once the numbers have wrapped round.
        if !is_listening(&inode) {
            listeners.push_back(inode);
        }
        Ok(Reply::Continue)
    }

    pub(super) fn connect_on_host(&self, socket: &Socket, to: SocketAddr, address: &Address) -> Result<()> {
        let network = &self.mediator.shared_network;
        if to.ip().is_loopback() || to.ip().is_unspecified() {
            let is_own = network.listeners_on(to.port())? == [true, false];
            return if is_own { self.dial(socket, address) } else { Err(Errno::ECONNREFUSED) };
        }
        let steered = match to {
            SocketAddr::V4(resolver) if *resolver.ip() == SANDBOX_ADDRESS && resolver.port() == 53 => {
                resolver
            }
            _ => (self.mediator.steer)(to, &|| self.program()),
        };
        let failed = |error| Errno::try_from(error).unwrap_or(Errno::EIO);
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).map_err(failed)?;
        listener.set_nonblocking(true).map_err(failed)?;
        let here = SocketAddrV4::new(Ipv4Addr::LOCALHOST, listener.local_addr().map_err(failed)?.port());
        let dialled = self.dial(socket, &Address::of(here, socket.family));
        if !matches!(dialled, Ok(()) | Err(Errno::EINPROGRESS)) {
            return dialled;
        }
        // For this instant another process could connect too, from another port or another address.
        let own: SockaddrStorage = getsockname(socket.fd.as_raw_fd())?;
        let own = own
            .as_sockaddr_in()
            .map(|own| SocketAddr::from(*own))
            .or_else(|| Some(SocketAddr::from(*own.as_sockaddr_in6()?)));
        let own = own.map(|own| (own.ip().to_canonical(), own.port()));
        while poll(&mut [PollFd::new(listener.as_fd(), PollFlags::POLLIN)], ARRIVAL_MS) != Ok(0) {
            match listener.accept() {
                Ok((stream, peer)) if own == Some((peer.ip(), peer.port())) => {
                    (network.hand_over)(stream, steered);
                    return dialled;
                }
                Err(error) if error.kind() != std::io::ErrorKind::WouldBlock => return Err(failed(error)),
                _ => {}
            }
        }
        Err(Errno::ETIMEDOUT)
    }
}
