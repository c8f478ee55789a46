//! `connect` and `bind`, made by the supervisor on the caller's own socket.

use std::collections::HashMap;
use std::ffi::OsString;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use box_core::host::SANDBOX_ADDRESS;
use box_core::paths::{BOX_MOUNT, within};
use box_core::{FileOperation, Outcome, Reason};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl, openat};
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
    pub fn new(root: &OwnedFd) -> Result<Self> {
        let sockets = Self(Mutex::default());
        let path = Path::new(&BOX_MOUNT[1..]).join(init::SOCKET);
        sockets.add(openat(root, &path, OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty())?)?;
        Ok(sockets)
    }

    fn add(&self, file: OwnedFd) -> Result<()> {
        let mut all = self.0.lock();
        if all.len() == all.capacity() {
            all.retain(|_, file| fstat(&*file).is_ok_and(|stat| stat.st_nlink > 0));
        }
        all.insert(identity(&fstat(&file)?), file);
        Ok(())
    }
}

/// A copy of a `sockaddr`.
pub(super) struct Address(pub Vec<u8>);

impl Address {
    pub const MAX: usize = size_of::<libc::sockaddr_storage>();

    fn new(family: i32, parts: &[&[u8]]) -> Self {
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

    fn internet(&self) -> Option<SocketAddr> {
        let port = u16::from_be_bytes(*self.0.get(2..)?.first_chunk()?);
        let ip: IpAddr = match self.family()? {
            libc::AF_INET => Ipv4Addr::from(*self.0.get(4..)?.first_chunk::<4>()?).into(),
            libc::AF_INET6 => Ipv6Addr::from(*self.0.get(8..)?.first_chunk::<16>()?).to_canonical(),
            _ => return None,
        };
        Some(SocketAddr::new(ip, port))
    }

    fn of(to: SocketAddrV4, family: i32) -> Self {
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
    pub fn blocks(&self) -> Result<bool> {
        Ok(fcntl(&self.fd, FcntlArg::F_GETFL)? & libc::O_NONBLOCK == 0)
    }
}

impl Call<'_> {
    pub(super) fn socket(&self, number: i32) -> Result<Socket> {
        let fd = self.descriptor(number)?;
        let (family, kind) = sys::net::kind(fd.as_fd())?;
        let is_own = sys::net::namespace(fd.as_fd())? == self.mediator.network;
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
        Ok((socket, address))
    }

    pub(super) fn connect(&self) -> Result<Reply> {
        let (socket, address) = self.socket_arguments()?;
        let outbound = |to: &SocketAddr| {
            socket.kind == libc::SOCK_STREAM
                && address.family() == Some(socket.family)
                && !(to.ip().is_loopback() || to.ip().is_unspecified() || to.ip() == SANDBOX_ADDRESS)
        };
        let (address, _pinned) = match address.internet().filter(outbound) {
            Some(to) => (Address::of((self.mediator.steer)(to, &|| self.program()), socket.family), None),
            None => self.pin_address(&socket, address)?,
        };
        let connect = || sys::net::connect(socket.fd.as_fd(), &address.0);
        let waits = socket.kind != libc::SOCK_DGRAM && socket.blocks()?;
        if waits { self.blocking(connect) } else { connect() }.map(|()| Reply::Done)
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
        let file = self.reachable_socket(&name)?;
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
        let why = "The socket was made outside this sandbox. To reach it, add it to `sockets` in box.toml.";
        self.refuse(FileOperation::WriteContent, &file.path, Reason::new("sockets", why));
        // Not EACCES: a program must be able to clear away the dead socket of an earlier run.
        Err(Errno::ECONNREFUSED)
    }

    pub(super) fn bind(&self) -> Result<Reply> {
        let (socket, address) = self.socket_arguments()?;
        match address.path().filter(|_| socket.family == libc::AF_UNIX) {
            Some(name) => self.bind_file(socket.fd.as_fd(), name),
            None => sys::net::bind(socket.fd.as_fd(), &address.0),
        }
        .map(|()| Reply::Done)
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
