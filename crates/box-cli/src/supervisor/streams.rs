//! Streams that the supervisor reads and writes for a sandbox, on which no wait is without end.

use std::io::{self, PipeReader, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

/// A client's stream, which may or may not block, and on which no wait outlasts `cancel`'s writer.
pub(super) struct Borrowed<'a> {
    pub stream: OwnedFd,
    pub cancel: &'a PipeReader,
}

impl Borrowed<'_> {
    fn when_ready(
        &self,
        readiness: PollFlags,
        mut act: impl FnMut() -> nix::Result<usize>,
    ) -> io::Result<usize> {
        loop {
            let mut sources = [
                PollFd::new(self.stream.as_fd(), readiness),
                PollFd::new(self.cancel.as_fd(), PollFlags::POLLIN),
            ];
            let acted = poll(&mut sources, PollTimeout::NONE).and_then(|_| match sources[1].any() {
                Some(false) => act(),
                _ => Err(Errno::ECANCELED),
            });
            if !matches!(acted, Err(Errno::EINTR | Errno::EAGAIN)) {
                return Ok(acted?);
            }
        }
    }
}

impl Read for Borrowed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.when_ready(PollFlags::POLLIN, || nix::unistd::read(&self.stream, buffer))
    }
}

impl Write for Borrowed<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // A ready pipe takes this much without blocking.
        let part = &bytes[..bytes.len().min(nix::libc::PIPE_BUF)];
        self.when_ready(PollFlags::POLLOUT, || nix::unistd::write(&self.stream, part))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A server's input. A write fails if the server takes nothing of it for `patience`.
pub(super) struct Impatient {
    pipe: OwnedFd,
    patience: PollTimeout,
}

impl Impatient {
    pub fn new(pipe: impl Into<OwnedFd>, patience: Duration) -> nix::Result<Self> {
        let pipe = pipe.into();
        fcntl(&pipe, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        Ok(Self { pipe, patience: patience.try_into().unwrap_or(PollTimeout::MAX) })
    }
}

impl Write for Impatient {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        loop {
            match nix::unistd::write(&self.pipe, bytes) {
                Err(Errno::EAGAIN)
                    if poll(&mut [PollFd::new(self.pipe.as_fd(), PollFlags::POLLOUT)], self.patience)?
                        == 0 =>
                {
                    return Err(io::ErrorKind::TimedOut.into());
                }
                Err(Errno::EAGAIN) => {}
                written => return Ok(written?),
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
