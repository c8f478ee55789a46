//! Messages with descriptors attached, over a Unix stream: a length, then JSON.

use std::io::{self, IoSlice, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use nix::errno::Errno;
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::sys;

/// Room for the largest command line and environment that the kernel accepts, as JSON.
const MAX_MESSAGE: usize = 32 << 20;

pub struct Channel {
    stream: UnixStream,
    sending: Mutex<()>,
}

impl Channel {
    pub fn new(stream: UnixStream) -> Self {
        Self { stream, sending: Mutex::new(()) }
    }

    pub fn pair() -> io::Result<(Self, Self)> {
        UnixStream::pair().map(|(ours, theirs)| (Self::new(ours), Self::new(theirs)))
    }

    pub fn send(&self, message: &impl Serialize, descriptors: &[BorrowedFd]) -> io::Result<()> {
        let mut frame = vec![0; 4];
        serde_json::to_writer(&mut frame, message)?;
        let length = checked_length(frame.len() - 4)? as u32;
        frame[..4].copy_from_slice(&length.to_le_bytes());
        let raw: Vec<_> = descriptors.iter().map(AsRawFd::as_raw_fd).collect();
        let rights = [ControlMessage::ScmRights(&raw)];
        let rights = if raw.is_empty() { &[][..] } else { &rights };
        let _sending = self.sending.lock();
        let sent = loop {
            let socket = self.stream.as_raw_fd();
            match sendmsg::<()>(socket, &[IoSlice::new(&frame)], rights, MsgFlags::MSG_NOSIGNAL, None) {
                Err(Errno::EINTR) => {}
                sent => break sent?,
            }
        };
        (&self.stream).write_all(&frame[sent..])
    }

    /// `None` once the other end is closed. Only one thread may receive.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<Option<(T, Vec<OwnedFd>)>> {
        let mut length = [0; 4];
        let (received, descriptors) = loop {
            match sys::net::receive_with_descriptors(self.stream.as_fd(), &mut length) {
                Err(Errno::EINTR) => {}
                Err(Errno::ECONNRESET) | Ok((0, _)) => return Ok(None),
                received => break received?,
            }
        };
        (&self.stream).read_exact(&mut length[received..])?;
        let length = checked_length(u32::from_le_bytes(length) as usize)?;
        // Memory follows what arrives, not what the peer claims.
        let mut body = Vec::with_capacity(length.min(1 << 16));
        (&self.stream).take(length as u64).read_to_end(&mut body)?;
        Ok(Some((serde_json::from_slice(&body)?, descriptors)))
    }

    /// Makes the other end see this one as closed, though it can still answer.
    pub fn finish_sending(&self) {
        let _ = self.stream.shutdown(Shutdown::Write);
    }

    /// Makes both ends see the other as closed.
    pub fn shut_down(&self) {
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}

fn checked_length(length: usize) -> io::Result<usize> {
    if length > MAX_MESSAGE {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "a message is larger than 32 MiB"));
    }
    Ok(length)
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

impl From<OwnedFd> for Channel {
    fn from(socket: OwnedFd) -> Self {
        Self::new(socket.into())
    }
}

impl From<Channel> for OwnedFd {
    fn from(channel: Channel) -> Self {
        channel.stream.into()
    }
}
