//! Streams that the supervisor reads and writes for a sandbox, on which no wait is without end.

use std::io::{self, PipeReader, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

/// Waking an idle processor takes longer than a quick server's whole answer. So a stream that has last been
/// ready within this time is watched for as long before its reader sleeps.
const BRISK: Duration = Duration::from_micros(200);

/// A client's stream, which may or may not block, and on which no wait outlasts `cancel`'s writer.
pub(super) struct Borrowed<'a> {
    stream: OwnedFd,
    cancel: &'a PipeReader,
    brisk: bool,
}

impl<'a> Borrowed<'a> {
    pub fn new(stream: impl Into<OwnedFd>, cancel: &'a PipeReader) -> Self {
        Self { stream: stream.into(), cancel, brisk: false }
    }

    fn when_ready(
        &mut self,
        readiness: PollFlags,
        mut act: impl FnMut(&OwnedFd) -> nix::Result<usize>,
    ) -> io::Result<usize> {
        let start = Instant::now();
        loop {
            let mut sources = [
                PollFd::new(self.stream.as_fd(), readiness),
                PollFd::new(self.cancel.as_fd(), PollFlags::POLLIN),
            ];
            let watching = self.brisk && start.elapsed() < BRISK;
            let polled = poll(&mut sources, if watching { PollTimeout::ZERO } else { PollTimeout::NONE });
            if polled == Ok(0) {
                std::thread::yield_now();
                continue;
            }
            self.brisk = start.elapsed() < BRISK;
            let acted = polled.and_then(|_| match sources[1].any() {
                Some(false) => act(&self.stream),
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
        self.when_ready(PollFlags::POLLIN, |stream| nix::unistd::read(stream, buffer))
    }
}

impl Write for Borrowed<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // A ready pipe takes this much without blocking.
        let part = &bytes[..bytes.len().min(nix::libc::PIPE_BUF)];
        self.when_ready(PollFlags::POLLOUT, |stream| nix::unistd::write(stream, part))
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
