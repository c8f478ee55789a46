//! An MCP server in its own sandbox, with the broker between it and its client's streams.

use std::io::{self, PipeReader, PipeWriter, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::time::{Duration, Instant};

use box_core::secrecy::{is_secret, secret_in};
use box_core::text::printable;
use box_mcp_broker::{Pins, Server, Transport};
use box_sandbox::{Channel, Control, Starting};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use parking_lot::Mutex;

use super::run::Run;
use super::streams::{Borrowed, Impatient};
use super::workload::Workload;
use super::{tables, thread};
use crate::error::{During, Error};
use crate::protocol::{Event, Start};

/// A server that fails within this has not got started.
const EARLY: Duration = Duration::from_secs(10);

pub(super) fn pipe() -> Result<(PipeReader, PipeWriter), Error> {
    io::pipe().during("cannot create a pipe")
}

/// Runs `work` while what is written to its argument is copied to the client's standard error. A sandbox
/// never holds that stream itself, since it may be a terminal.
pub(super) fn with_errors<T>(
    stderr: &OwnedFd,
    client: &Channel,
    work: impl FnOnce(PipeWriter) -> Result<T, Error>,
) -> Result<T, Error> {
    let ((mut errors, error_output), (cancel, give_up), (copied, copying)) = (pipe()?, pipe()?, pipe()?);
    let mut stderr = Borrowed::new(stderr.try_clone().during("cannot copy a stream")?, &cancel);
    std::thread::scope(|scope| {
        let copy = move || {
            // A server must not block on a client that has closed its standard error.
            let _ = io::copy(&mut errors, &mut stderr).or_else(|_| io::copy(&mut errors, &mut io::sink()));
            drop(copying);
        };
        thread().spawn_scoped(scope, copy).during("cannot start a thread")?;
        let result = work(error_output);
        linger(&copied, client);
        drop(give_up);
        result
    })
}

/// A server's last words are delivered for as long as the client is there to read them.
fn linger(delivered: &PipeReader, client: &Channel) {
    let mut sources = [delivered.as_fd(), client.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
    while poll(&mut sources, PollTimeout::NONE) == Err(Errno::EINTR) {}
}

impl Run<'_> {
    /// Fetches its package if need be, and starts it. Also returns its output and its input.
    pub(super) fn start_server(
        &self,
        starting: Starting,
        name: &String,
        start: &Start,
        errors: &PipeWriter,
        client: &Channel,
    ) -> Result<(Workload, PipeReader, PipeWriter), Error> {
        let server = &self.config.mcp[name];
        server.fault.clone().map_or_else(|| self.config.check_arguments(&server.process), Err)?;
        let command = &server.process.command;
        let passed = server
            .process
            .env_pass
            .iter()
            .filter_map(|name| self.caller.var(name)?.to_str().filter(|value| is_secret(name, value)));
        // A short one would also blot out what is no secret.
        let secrets = (0..command.len()).filter_map(|index| secret_in(command, index)).chain(passed);
        secrets
            .filter(|secret| secret.len() >= 6 && !secret.contains("${"))
            .for_each(|secret| self.records.conceal(secret));
        let process = self.with_package(name, server, start, errors, client)?;
        let mut task = tables::server(self.config, (name, &process));
        for (variable, source, place) in &server.secrets {
            let secret = self.secrets.reveal(source, place)?;
            self.records.conceal(&secret);
            let reference = format!("${{{variable}}}");
            for word in task.words.iter_mut().skip(1) {
                *word = word.to_string_lossy().replace(&reference, &secret).into();
            }
            task.secrets.push((variable.clone(), secret));
        }
        let ((input, to_server), (from_server, output)) = (pipe()?, pipe()?);
        let errors = errors.try_clone().during("cannot create a pipe")?;
        Ok((
            self.launch(starting, task, start, [input.into(), output.into(), errors.into()])?,
            from_server,
            to_server,
        ))
    }

    /// A client's user does not know where it starts its servers.
    fn acceptance(&self, name: &str) -> String {
        let quoted = |path: &Path| format!("'{}'", printable(&path.to_string_lossy()).replace('\'', "'\\''"));
        let config =
            self.origin.sources.config.as_ref().map(|file| format!(" --config {}", quoted(&file.path)));
        let own = self.origin.overrides.name.as_ref().map(|name| format!(" --name {name}"));
        format!(
            "cd {} && box mcp accept {name}{}{}",
            quoted(&self.caller.cwd),
            config.unwrap_or_default(),
            own.unwrap_or_default()
        )
    }

    pub(super) fn serve_mcp(
        &self,
        starting: Starting,
        name: &String,
        start: &Start,
        [stdin, stdout, stderr]: [OwnedFd; 3],
        client: &Channel,
    ) -> Result<Event, Error> {
        with_errors(&stderr, client, |errors| {
            let (workload, from_server, to_server) =
                self.start_server(starting, name, start, &errors, client)?;
            let table = &self.config.mcp[name];
            let to_server = Impatient::new(to_server, table.timeout).during("cannot create a pipe")?;
            let pins = Pins::new(&self.supervisor.box_dir.pins(), &table.pins);
            let errors = Mutex::new(errors);
            let server = Server::new(workload.player().actor, name, Transport::Stdio, table.timeout, pins)
                .notifying(self.acceptance(name), move |text| {
                    drop(errors.lock().write_all(format!("box: notice: {text}\n").as_bytes()))
                });
            let server = if table.ad_hoc { server.permitted() } else { server };

            let ((reading, stop_reading), (writing, stop_writing), (relayed, relaying)) =
                (pipe()?, pipe()?, pipe()?);
            let streams = (Borrowed::new(stdin, &reading), Borrowed::new(stdout, &writing));
            let from_server = Borrowed::new(from_server, &writing);
            let dismiss = |force| match force {
                true => workload.kill(),
                false => drop(
                    workload.sandbox().control(Control::Signal { signal: nix::libc::SIGTERM, group: true }),
                ),
            };
            let started = Instant::now();
            std::thread::scope(|scope| {
                let relay = move || {
                    box_mcp_broker::relay(
                        server,
                        streams,
                        (from_server, to_server),
                        || drop(stop_reading),
                        dismiss,
                    );
                    drop(relaying);
                };
                thread().spawn_scoped(scope, relay).during("cannot start the broker")?;
                let ended = workload.attend(client, drop);
                if !matches!(ended, Err(Error::RunEnded)) {
                    linger(&relayed, client);
                }
                drop(stop_writing);
                if table.ad_hoc
                    && started.elapsed() < EARLY
                    && matches!(ended, Ok(Event::Exited { status: 1..128 }))
                {
                    let hint = "the server sees no file of yours but its script. If it needs its project, pass --read DIR";
                    let _ = client.send(&Event::Notice(hint.into()), &[]);
                }
                ended
            })
        })
    }
}
