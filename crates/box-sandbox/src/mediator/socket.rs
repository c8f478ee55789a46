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

use super::FileId;
use super::call::{Call, Reply, Result};
use super::entries::require_vacant;
use super::object::{Name, identity};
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
struct Address(Vec<u8>);

impl Address {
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

impl Call<'_> {
    /// The socket, its family and type, and the address.
    fn socket_arguments(&self) -> Result<(OwnedFd, (i32, i32), Address)> {
        let socket = self.descriptor(self.int(0))?;
        let kind = sys::net::kind(socket.as_fd())?;
        let limit = if kind.0 == libc::AF_UNIX {
            size_of::<libc::sockaddr_un>()
        } else {
            size_of::<libc::sockaddr_storage>()
        };
        let length =
            usize::try_from(self.int(2)).ok().filter(|&length| length <= limit).ok_or(Errno::EINVAL)?;
        let address = Address(self.bytes(self.args[1], length)?);
        // A socket that was handed in belongs to the host's network.
        if sys::net::namespace(socket.as_fd())? != self.mediator.network {
            return Err(Errno::EACCES);
        }
        self.confirm()?;
        Ok((socket, kind, address))
    }

    pub(super) fn connect(&self) -> Result<Reply> {
        let (socket, (family, kind), address) = self.socket_arguments()?;
        let outbound = |to: &SocketAddr| {
            kind == libc::SOCK_STREAM
                && address.family() == Some(family)
                && !(to.ip().is_loopback() || to.ip().is_unspecified() || to.ip() == SANDBOX_ADDRESS)
        };
        let mut pinned = None;
        let address = if let Some(to) = address.internet().filter(outbound) {
            Address::of((self.mediator.steer)(to), family)
        } else if let Some(name) = address.path().filter(|_| family == libc::AF_UNIX) {
            let file = pinned.insert(self.reachable_socket(&name)?);
            Address::new(family, &[file.full_handle().as_bytes_with_nul()])
        } else {
            address
        };
        let connect = || sys::net::connect(socket.as_fd(), &address.0);
        let waits = kind != libc::SOCK_DGRAM && fcntl(&socket, FcntlArg::F_GETFL)? & libc::O_NONBLOCK == 0;
        if waits { self.blocking(connect) } else { connect() }.map(|()| Reply::Done)
    }

    /// Neither a read-only mount nor a network namespace stops a connection to a socket file.
    fn reachable_socket(&self, name: &Name) -> Result<super::object::Object> {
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
        let (socket, (family, _), address) = self.socket_arguments()?;
        match address.path().filter(|_| family == libc::AF_UNIX) {
            Some(name) => self.bind_file(socket.as_fd(), name),
            None => sys::net::bind(socket.as_fd(), &address.0),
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
        self.vet_new_repository(&entry)?;
        permits.perform(Outcome::Completed, || {
            self.errand(&errand, &[socket, directory.as_fd()])?;
            self.mediator.sockets.add(entry.pin()?.fd)
        })
    }

    /// Answers a request for a datagram pair with a packet pair.
    pub(super) fn packet_pair(&self) -> Result<Reply> {
        let flags = self.int(1);
        let pair = self.errand(&Errand::PacketPair { nonblocking: flags & libc::SOCK_NONBLOCK != 0 }, &[])?;
        let mut numbers = Vec::new();
        for end in &pair {
            numbers.extend(self.inject(end, flags & libc::SOCK_CLOEXEC != 0)?.to_ne_bytes());
        }
        self.write(self.args[3], &numbers).map(|()| Reply::Done)
    }

    fn errand(&self, errand: &Errand, descriptors: &[BorrowedFd]) -> Result<Vec<OwnedFd>> {
        let init = self.mediator.errands.lock();
        match init.send(errand, descriptors).and_then(|()| init.receive()) {
            Ok(Some((0, made))) => Ok(made),
            Ok(Some((errno, _))) => Err(Errno::from_raw(errno)),
            _ => Err(Errno::EIO),
        }
    }
}
