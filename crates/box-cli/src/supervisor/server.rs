//! An MCP server in its own sandbox, with the broker between it and its client's streams.

use std::io::{self, PipeReader, Read, Write};
use std::os::fd::{AsFd, OwnedFd};

use box_sandbox::{Channel, Starting};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::run::Run;
use super::thread;
use super::workload::Task;
use crate::error::{During, Error};
use crate::protocol::{Event, Start};

/// A client's stream, which may or may not block, and on which no wait outlasts `cancel`'s writer.
struct Borrowed<'a> {
    stream: OwnedFd,
    cancel: &'a PipeReader,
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

impl Run<'_> {
    /// The server never holds the client's streams, not even standard error, which may be a terminal.
    pub(super) fn serve_mcp(
        &self,
        starting: Starting,
        name: &str,
        task: Task,
        start: &Start,
        streams: [OwnedFd; 3],
        client: &Channel,
    ) -> Result<Event, Error> {
        let pipe = || io::pipe().during("cannot create a pipe");
        let ((input, to_server), (from_server, output), (mut errors, error_output)) =
            (pipe()?, pipe()?, pipe()?);
        let ((reading, stop_reading), (writing, stop_writing)) = (pipe()?, pipe()?);
        let workload =
            self.launch(starting, task, start, [input.into(), output.into(), error_output.into()])?;

        let [stdin, stdout, stderr] = streams;
        let from_client = Borrowed { stream: stdin, cancel: &reading };
        let [to_client, mut client_errors] =
            [stdout, stderr].map(|stream| Borrowed { stream, cancel: &writing });
        let (relayed, relaying) = pipe()?;
        let also_relaying = relaying.try_clone().during("cannot create a pipe")?;
        std::thread::scope(|scope| {
            let actor = &workload.actor;
            let broker = thread().spawn_scoped(scope, move || {
                box_mcp_broker::relay(
                    actor,
                    name,
                    (from_client, to_client),
                    (from_server, to_server),
                    || drop(stop_reading),
                );
                drop(relaying);
            });
            let copier = thread().spawn_scoped(scope, move || {
                // A server must not block on a client that has closed its standard error.
                let _ = io::copy(&mut errors, &mut client_errors)
                    .or_else(|_| io::copy(&mut errors, &mut io::sink()));
                drop(also_relaying);
            });
            if let Err(error) = broker.and(copier) {
                workload.kill();
                return Err(error).during("cannot start the broker");
            }
            let ended = workload.attend(client, drop);
            // The server's last words are delivered for as long as the client is there to read them.
            if !matches!(ended, Err(Error::RunEnded)) {
                let mut sources = [
                    PollFd::new(relayed.as_fd(), PollFlags::POLLIN),
                    PollFd::new(client.as_fd(), PollFlags::POLLIN),
                ];
                while poll(&mut sources, PollTimeout::NONE) == Err(Errno::EINTR) {}
            }
            drop(stop_writing);
            ended
        })
    }
}
