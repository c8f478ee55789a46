//! `connect` and `bind`, made by the supervisor on the caller's own socket.

use std::collections::HashMap;
use std::ffi::OsString;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use box_core::host::SANDBOX_ADDRESS;
use box_core::paths::{BOX_MOUNT, within};
use box_core::view::View;
use box_core::{FileOperation, Outcome, Reason};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl, openat};
use nix::sys::socket::{getsockopt, sockopt};
use nix::sys::stat::{Mode, fstat};
use parking_lot::Mutex;

use super::call::{Call, Reply, Result};
use super::entries::require_vacant;
use super::object::{Name, Object, identity};
use super::{FileId, Mediator};
use crate::protocol::Errand;
use crate::{init, sys};

/// The socket files that were bound in this sandbox. Each is held open, so that a socket of the
/// host's can never be given the same inode.
pub(super) struct OwnSockets(Mutex<HashMap<FileId, OwnedFd>>);

impl OwnSockets {
    pub fn new(root: &OwnedFd, view: &View) -> Result<Self> {
        let sockets = Self(Mutex::default());
        let path = view.place(BOX_MOUNT).join(init::SOCKET);
        sockets.add(openat(
            root,
            path.strip_prefix("/").unwrap_or(&path),
            OFlag::O_PATH | OFlag::O_CLOEXEC,
            Mode::empty(),
        )?)?;
        Ok(sockets)
    }

    fn add(&self, file: OwnedFd) -> Result<()> {
        // Each takes a descriptor of the supervisor's, which every run shares.
        const MAX_OWN: usize = 2048;
        let mut all = self.0.lock();
        if all.len() == all.capacity() || all.len() >= MAX_OWN {
            all.retain(|_, file| fstat(&*file).is_ok_and(|stat| stat.st_nlink > 0));
        }
        if all.len() >= MAX_OWN {
            return Err(Errno::ENOBUFS);
        }
        all.insert(identity(&fstat(&file)?), file);
        Ok(())
    }
}

/// A copy of a `sockaddr`.
pub(super) struct Address(pub Vec<u8>);

impl Address {
    pub const MAX: usize = size_of::<libc::sockaddr_storage>();

    pub fn new(family: i32, parts: &[&[u8]]) -> Self {
        Self([&(family as u16).to_ne_bytes()[..], &parts.concat()].concat())
    }

    fn family(&self) -> Option<i32> {
        Some(u16::from_ne_bytes(*self.0.first_chunk()?).into())
    }

    /// The path of a Unix address that is not abstract.
    fn path(&self) -> Option<Name> {
        let path = self.0.get(2..)?.split(|&byte| byte == 0).next()?;
        (self.family() == Some(libc::AF_UNIX) && !path.is_empty())
            .then(|| Name { directory: libc::AT_FDCWD, path: path.to_vec() })
    }

    pub fn abstract_name(&self) -> Option<&[u8]> {
        self.0.get(2..)?.strip_prefix(&[0]).filter(|_| self.family() == Some(libc::AF_UNIX))
    }

    /// If it is an Internet address.
    pub fn port(&self) -> Option<u16> {
        Some(u16::from_be_bytes(*self.0.get(2..)?.first_chunk()?))
    }

    fn internet(&self) -> Option<SocketAddr> {
        let port = self.port()?;
        let ip: IpAddr = match self.family()? {
            libc::AF_INET => Ipv4Addr::from(*self.0.get(4..)?.first_chunk::<4>()?).into(),
            libc::AF_INET6 => Ipv6Addr::from(*self.0.get(8..)?.first_chunk::<16>()?).to_canonical(),
            _ => return None,
        };
        Some(SocketAddr::new(ip, port))
    }

    pub fn of(to: SocketAddrV4, family: i32) -> Self {
        let port = to.port().to_be_bytes();
        match family {
            libc::AF_INET => Self::new(family, &[&port, &to.ip().octets(), &[0; 8]]),
            _ => Self::new(family, &[&port, &[0; 4], &to.ip().to_ipv6_mapped().octets(), &[0; 4]]),
        }
    }
}

/// A duplicate of one of the caller's sockets.
pub(super) struct Socket {
    pub fd: OwnedFd,
    pub family: i32,
    pub kind: i32,
    /// One that was handed in belongs to the host's network.
    pub is_own: bool,
}

impl Socket {
    fn is_internet(&self) -> bool {
        [libc::AF_INET, libc::AF_INET6].contains(&self.family)
    }

    pub fn blocks(&self) -> Result<bool> {
        Ok(fcntl(&self.fd, FcntlArg::F_GETFL)? & libc::O_NONBLOCK == 0)
    }
}

impl Call<'_> {
    pub(super) fn socket(&self, number: i32) -> Result<Socket> {
        let fd = if self.mediator.copies_descriptors {
            self.duplicate(number)
        } else {
            self.unused_socket(number)
        }?;
        let (family, kind) = sys::net::kind(fd.as_fd())?;
        let is_own = match self.mediator.network {
            Some(own) => sys::net::namespace(fd.as_fd())? == own,
            None if family == libc::AF_UNIX || family == libc::AF_NETLINK => true,
            None => {
                kind == libc::SOCK_STREAM
                    && getsockopt(&fd, sockopt::BindToDevice)?.as_encoded_bytes().starts_with(b"lo")
            }
        };
        Ok(Socket { fd, family, kind, is_own })
    }

    pub(super) fn address(&self, socket: &Socket, at: u64, length: usize) -> Result<Address> {
        let limit =
            if socket.family == libc::AF_UNIX { size_of::<libc::sockaddr_un>() } else { Address::MAX };
        if length > limit { Err(Errno::EINVAL) } else { self.bytes(at, length).map(Address) }
    }

    /// The arguments of `connect` and `bind`.
    fn socket_arguments(&self) -> Result<(Socket, Address)> {
        let socket = self.socket(self.int(0))?;
        let length = usize::try_from(self.int(2)).map_err(|_| Errno::EINVAL)?;
        let address = self.address(&socket, self.args[1], length)?;
        if !socket.is_own {
            return Err(Errno::EACCES);
        }
        self.confirm()?;
        let shared = self.mediator.annex().map(|_| &self.mediator.shared_network);
        Ok((
            socket,
            match shared {
                Some(network) => network.own_name(address),
                None => address,
            },
        ))
    }

    pub(super) fn connect(&self) -> Result<Reply> {
        let (socket, address) = self.socket_arguments()?;
        if self.mediator.annex().is_some() && socket.is_internet() {
            let to = address.internet().filter(|_| address.family() == Some(socket.family));
            return self
                .connect_on_host(&socket, to.ok_or(Errno::EAFNOSUPPORT)?, &address)
                .map(|()| Reply::Done);
        }
        let outbound = |to: &SocketAddr| {
            socket.kind == libc::SOCK_STREAM
                && address.family() == Some(socket.family)
                && !(to.ip().is_loopback() || to.ip().is_unspecified() || to.ip() == SANDBOX_ADDRESS)
        };
        let (address, _pinned) = match address.internet().filter(outbound) {
            Some(to) => (Address::of((self.mediator.steer)(to, &|| self.program()), socket.family), None),
            None => self.pin_address(&socket, address)?,
        };
        self.dial(&socket, &address).map(|()| Reply::Done)
    }

    pub(super) fn dial(&self, socket: &Socket, address: &Address) -> Result<()> {
        let connect = || sys::net::connect(socket.fd.as_fd(), &address.0);
        let waits = socket.kind != libc::SOCK_DGRAM && socket.blocks()?;
        let dialled = if waits { self.blocking(connect) } else { connect() };
        if !self.mediator.copies_descriptors && matches!(dialled, Ok(()) | Err(Errno::EINPROGRESS)) {
            self.mediator.shared_network.release(&socket.fd);
        }
        dialled
    }

    /// The address that the supervisor gives a message, and what must stay open until it is sent.
    pub(super) fn addressee(&self, socket: &Socket, address: Address) -> Result<(Address, Option<Object>)> {
        match socket.family {
            _ if address.0.is_empty() => Ok((address, None)),
            _ if !socket.is_own => Err(Errno::EACCES),
            // An addressed message has its sender's privilege, and the supervisor owns this network.
            // With no address it goes to the kernel with the privilege of the socket's maker.
            libc::AF_NETLINK if address.0.iter().skip(4).take(8).all(|&byte| byte == 0) => {
                Ok((Address(Vec::new()), None))
            }
            libc::AF_NETLINK => Err(Errno::EPERM),
            _ if socket.kind == libc::SOCK_DGRAM => self.pin_address(socket, address),
            _ => Ok((address, None)),
        }
    }

    /// Replaces the path of a socket file by the supervisor's own handle on it.
    fn pin_address(&self, socket: &Socket, address: Address) -> Result<(Address, Option<Object>)> {
        let Some(name) = address.path().filter(|_| socket.family == libc::AF_UNIX) else {
            return Ok((address, None));
        };
        let file = self.reachable_socket(&self.redirect(name))?;
        Ok((Address::new(socket.family, &[file.full_handle().as_bytes_with_nul()]), Some(file)))
    }

    /// Neither a read-only mount nor a network namespace stops a connection to a socket file.
    fn reachable_socket(&self, name: &Name) -> Result<Object> {
        let _still = self.mediator.fixtures.still();
        let file = self.walk(true).object(name)?;
        if !file.is(libc::S_IFSOCK) {
            return Err(Errno::ECONNREFUSED);
        }
        let own = self.mediator.sockets.0.lock().contains_key(&identity(&file.stat));
        if own || self.mediator.rules.view().sockets.contains(&file.path) {
            return Ok(file);
        }
        if self.mediator.rules.view().lacks(FileOperation::ReadContent, &file.path) {
            return Err(Errno::ENOENT);
        }
        let why = "The socket was made outside this sandbox. To reach it, add it to `sockets` in box.toml.";
        self.refuse(FileOperation::WriteContent, &file.path, Reason::new("sockets", why));
        // Not EACCES: a program must be able to clear away the dead socket of an earlier run.
        Err(Errno::ECONNREFUSED)
    }

    pub(super) fn bind(&self) -> Result<Reply> {
        let (socket, address) = self.socket_arguments()?;
        let network = &self.mediator.shared_network;
        if self.mediator.annex().is_some() && socket.is_internet() {
            network.before_bind(&address)?;
        }
        match address.path().filter(|_| socket.family == libc::AF_UNIX) {
            Some(name) => self.bind_file(socket.fd.as_fd(), self.redirect(name)),
            None => sys::net::bind(socket.fd.as_fd(), &address.0),
        }?;
        if socket.family == libc::AF_NETLINK {
            network.release(&socket.fd);
        }
        Ok(Reply::Done)
    }

    fn bind_file(&self, socket: BorrowedFd, name: Name) -> Result<()> {
        // Init looks the path up again, and must find what was judged.
        let _exclusive = self.mediator.fixtures.exclusive();
        let mut walk = self.walk(true);
        let entry = walk.entry(&name)?;
        require_vacant(&entry, false)
            .map_err(|errno| if errno == Errno::EEXIST { Errno::EADDRINUSE } else { errno })?;
        // The socket keeps the caller's spelling wherever that is sure to mean the same to init.
        let written = OsString::from_vec(name.path);
        let cwd = self.identify(self.base(libc::AT_FDCWD)?)?;
        let same = if Path::new(&written).is_absolute() {
            !walk.links.iter().any(|link| within(link, "/proc"))
        } else {
            cwd.path.join(&written) == entry.path
        };
        let (directory, path) =
            if same { (&cwd.fd, written) } else { (&entry.directory, entry.name.clone()) };
        let errand = Errand::Bind { path, umask: self.umask()? };
        let mut permits = self.permits()?;
        permits.need(FileOperation::WriteContent, &entry.path)?;
        self.vet_new_repository(&mut permits, &entry)?;
        permits.perform(Outcome::Completed, || {
            self.mediator.errand(&errand, &[socket, directory.as_fd()])?;
            self.mediator.sockets.add(entry.pin()?.fd)
        })
    }
}

impl Mediator {
    pub fn errand(&self, errand: &Errand, descriptors: &[BorrowedFd]) -> Result<Option<OwnedFd>> {
        let init = self.errands.lock();
        match init.send(errand, descriptors).and_then(|()| init.receive()) {
            Ok(Some((None, mut made))) => Ok(made.pop()),
            Ok(Some((Some(errno), _))) => Err(Errno::from_raw(errno)),
            _ => Err(Errno::EIO),
        }
    }
}
