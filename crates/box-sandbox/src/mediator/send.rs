//! Sends that can carry an address, by which a Unix datagram could reach any visible socket.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::AtFlags;
use nix::sys::signal::Signal;
use nix::sys::socket::{getsockopt, sockopt::SendTimeout};
use nix::sys::stat::fstatat;
use nix::sys::time::TimeValLike;

use super::call::{Call, Reply, Result};
use super::socket::{Address, Socket};
use crate::sys;

/// A stream is copied in pieces of this size, and a longer datagram is refused.
const MAX_PIECE: usize = 8 << 20;
const MAX_CONTROL: usize = 128 << 10;
const MAX_PARTS: usize = libc::UIO_MAXIOV as usize;
/// The most that the kernel sends in one call.
const MAX_SENT: usize = 0x7fff_f000;
const CONTROL_HEAD: usize = size_of::<libc::cmsghdr>();

/// The supervisor owns the sandbox's network, so only control messages that need no privilege pass.
const UNPRIVILEGED: [(i32, i32); 9] = [
    (libc::SOL_SOCKET, libc::SO_TIMESTAMPING),
    (libc::SOL_UDP, libc::UDP_SEGMENT),
    (libc::SOL_IP, libc::IP_PKTINFO),
    (libc::SOL_IP, libc::IP_TOS),
    (libc::SOL_IP, libc::IP_TTL),
    (libc::SOL_IPV6, libc::IPV6_PKTINFO),
    (libc::SOL_IPV6, libc::IPV6_TCLASS),
    (libc::SOL_IPV6, libc::IPV6_HOPLIMIT),
    (libc::SOL_IPV6, libc::IPV6_DONTFRAG),
];

/// A stretch of the caller's memory: its address and length.
type Part = (u64, usize);

struct Message {
    name: Part,
    data: Vec<Part>,
    control: Part,
}

impl Call<'_> {
    pub(super) fn send_to(&self) -> Result<Reply> {
        let Some(socket) = self.socket_to_send_on()? else { return Ok(Reply::Continue) };
        let name = (self.args[4], usize::try_from(self.int(5)).map_err(|_| Errno::EINVAL)?);
        let message = Message { name, data: vec![(self.args[1], self.args[2] as usize)], control: (0, 0) };
        self.send(&socket, message, self.int(3)).map(Reply::Value)
    }

    pub(super) fn send_message(&self) -> Result<Reply> {
        let Some(socket) = self.socket_to_send_on()? else { return Ok(Reply::Continue) };
        self.send(&socket, self.message(self.args[1])?, self.int(2)).map(Reply::Value)
    }

    pub(super) fn send_messages(&self) -> Result<Reply> {
        let Some(socket) = self.socket_to_send_on()? else { return Ok(Reply::Continue) };
        let count = (self.int(2) as u32).min(MAX_PARTS as u32) as i32;
        for index in 0..count {
            let header = self.args[1].wrapping_add(index as u64 * size_of::<libc::mmsghdr>() as u64);
            let sent = self.message(header).and_then(|message| {
                let whole = message.data.iter().fold(0usize, |sum, part| sum.saturating_add(part.1));
                let length = self.send(&socket, message, self.int(3))?;
                self.write(header + size_of::<libc::msghdr>() as u64, &length.to_ne_bytes())?;
                Ok(length as usize == whole)
            });
            match sent {
                Ok(true) => {}
                Ok(false) => return Ok(Reply::Value(index + 1)),
                Err(errno) if index == 0 => return Err(errno),
                Err(_) => return Ok(Reply::Value(index)),
            }
        }
        Ok(Reply::Value(count))
    }

    /// A process is about to share its descriptors with another, which could then swap them.
    pub(super) fn share_descriptors(&self) -> Reply {
        self.mediator.descriptors_shared.store(true, SeqCst);
        Reply::Continue
    }

    /// `None` if the kernel can be left to it: the socket reaches no file whatever the address, and
    /// nobody can put another in its place.
    fn socket_to_send_on(&self) -> Result<Option<Socket>> {
        let threads = fstatat(&self.mediator.proc, &*self.proc_name("task"), AtFlags::empty())?.st_nlink - 2;
        let alone = threads == 1 && !self.mediator.descriptors_shared.load(SeqCst);
        let socket = self.socket(self.int(0))?;
        let harmless = socket.kind == libc::SOCK_STREAM
            || socket.kind == libc::SOCK_SEQPACKET
            || (socket.family != libc::AF_UNIX && socket.is_own);
        Ok((!(alone && harmless)).then_some(socket))
    }

    fn message(&self, header: u64) -> Result<Message> {
        let [name, name_length, parts, count, control, control_length] = self.words(header)?;
        if count as usize > MAX_PARTS {
            return Err(Errno::EMSGSIZE);
        }
        let name_length = usize::try_from(name_length as i32).map_err(|_| Errno::EINVAL)?;
        let parts = self.bytes(parts as u64, count as usize * size_of::<libc::iovec>())?;
        let part = |[base, length]: &[[u8; 8]; 2]| {
            let length = usize::try_from(i64::from_ne_bytes(*length)).map_err(|_| Errno::EINVAL)?;
            Ok((u64::from_ne_bytes(*base), length))
        };
        Ok(Message {
            name: (name as u64, if name == 0 { 0 } else { name_length.min(Address::MAX) }),
            data: parts.as_chunks().0.as_chunks().0.iter().map(part).collect::<Result<_>>()?,
            control: (control as u64, control_length as usize),
        })
    }

    /// Copies the control messages, with the descriptors in them replaced by duplicates.
    fn control(&self, (address, length): Part) -> Result<(Vec<u8>, Vec<OwnedFd>)> {
        if length > MAX_CONTROL {
            return Err(Errno::ENOBUFS);
        }
        let written = self.bytes(address, length)?;
        let (mut control, mut held, mut rest) = (Vec::new(), Vec::new(), &written[..]);
        while let Some(head) = rest.first_chunk::<CONTROL_HEAD>() {
            let int = |at: usize| i32::from_ne_bytes([head[at], head[at + 1], head[at + 2], head[at + 3]]);
            let length = head.first_chunk().map_or(0, |length| usize::from_ne_bytes(*length));
            let mut body = rest.get(CONTROL_HEAD..length).ok_or(Errno::EINVAL)?.to_vec();
            rest = rest.get(length.next_multiple_of(8)..).unwrap_or_default();
            match (int(8), int(12)) {
                (libc::SOL_SOCKET, libc::SCM_RIGHTS) => {
                    for number in body.as_chunks_mut().0 {
                        if held.len() == sys::net::SCM_MAX_FD {
                            return Err(Errno::EINVAL);
                        }
                        let copy = self.duplicate(i32::from_ne_bytes(*number))?;
                        *number = copy.as_raw_fd().to_ne_bytes();
                        held.push(copy);
                    }
                }
                // The kernel supplies the sender's own to a receiver that asks.
                (libc::SOL_SOCKET, libc::SCM_CREDENTIALS) => continue,
                kind if UNPRIVILEGED.contains(&kind) => {}
                _ => return Err(Errno::EPERM),
            }
            control.extend(head.iter().chain(&body));
            control.resize(control.len().next_multiple_of(8), 0);
        }
        Ok((control, held))
    }

    /// Copies the next `limit` bytes of `parts`, and takes them off.
    fn gather(&self, parts: &mut [Part], limit: usize) -> Result<Vec<u8>> {
        let mut data = Vec::new();
        for (address, length) in parts {
            let (start, taken) = (data.len(), (limit - data.len()).min(*length));
            data.resize(start + taken, 0);
            self.read_into(*address, &mut data[start..])?;
            (*address, *length) = (address.wrapping_add(taken as u64), *length - taken);
        }
        Ok(data)
    }

    fn send(&self, socket: &Socket, Message { name, mut data, control }: Message, flags: i32) -> Result<i32> {
        let (address, _pinned) = self.addressee(socket, self.address(socket, name.0, name.1)?)?;
        let (mut control, _held) = self.control(control)?;
        let total = data.iter().fold(0usize, |sum, part| sum.saturating_add(part.1)).min(MAX_SENT);
        let stream = socket.kind == libc::SOCK_STREAM;
        if !stream && total > MAX_PIECE {
            return Err(Errno::EMSGSIZE);
        }
        let waits = flags & libc::MSG_DONTWAIT == 0 && socket.blocks()?;
        // With MSG_ZEROCOPY the kernel would read the supervisor's memory after it had been reused.
        let own_flags = flags & !libc::MSG_ZEROCOPY | libc::MSG_NOSIGNAL;
        let (mut sent, mut piece, mut offset) = (0, Vec::new(), 0);
        loop {
            if offset == piece.len() {
                let size = if stream { MAX_PIECE / 32 } else { MAX_PIECE };
                piece = match self.gather(&mut data, size.min(total - sent)) {
                    Err(_) if sent > 0 => return Ok(sent as i32),
                    gathered => gathered?,
                };
                offset = 0;
                self.confirm()?;
            }
            let send =
                |flags| sys::net::send(socket.fd.as_fd(), &address.0, &piece[offset..], &control, flags);
            let result = match send(own_flags | libc::MSG_DONTWAIT) {
                Err(Errno::EAGAIN) if waits => self.when_room(socket, || send(own_flags)),
                result => result,
            };
            match result {
                Ok(length) => (sent, offset) = (sent + length, offset + length),
                Err(_) if sent > 0 => return Ok(sent as i32),
                Err(Errno::EPIPE) if stream && flags & libc::MSG_NOSIGNAL == 0 => {
                    sys::process::signal_thread(self.process()?.0, self.tid, Signal::SIGPIPE)?;
                    return Err(Errno::EPIPE);
                }
                Err(errno) => return Err(errno),
            }
            if sent >= total || !stream {
                return Ok(sent as i32);
            }
            control.clear();
        }
    }

    /// Each interruption starts the kernel's own count of `SO_SNDTIMEO` again.
    fn when_room(&self, socket: &Socket, send: impl Fn() -> Result<usize>) -> Result<usize> {
        let patience = Duration::from_micros(getsockopt(&socket.fd, SendTimeout)?.num_microseconds() as u64);
        let start = Instant::now();
        self.blocking(|| {
            if !patience.is_zero() && start.elapsed() > patience { Err(Errno::EAGAIN) } else { send() }
        })
    }
}
