//! One step while it runs: a connection to the supervisor, and the pipes that are its streams. Nothing here waits.

use std::collections::VecDeque;
use std::io::{self, ErrorKind::WouldBlock, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Instant;

use box_core::Fit;
use box_sandbox::Channel;
use box_workflow::journal::{End, Entry};
use box_workflow::{Failure, Ready};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::console::Console;
use crate::box_dir::BoxDir;
use crate::error::{During, Error};
use crate::protocol::{Errand, Event, VERSION};

const MAX_OUTPUT: usize = 4 << 20;
/// How much of its stderr is shown.
const MAX_ERRORS: usize = 1 << 20;
/// As much as a pipe can be made to hold, so that one read takes all that a step has left.
const MAX_READ: u64 = 1 << 20;

pub(super) struct Step {
    pub label: String,
    pub began: Instant,
    channel: Channel,
    /// With what is yet to be written to it.
    input: Option<(PipeWriter, VecDeque<u8>)>,
    output: Stream,
    errors: Stream,
    errors_shown: usize,
    /// Once it is being ended: what that will count as.
    doom: Option<End>,
}

struct Stream {
    pipe: Option<PipeReader>,
    bytes: Vec<u8>,
}

impl Stream {
    fn new(pipe: PipeReader) -> Self {
        Self { pipe: Some(pipe), bytes: Vec::new() }
    }

    fn read(&mut self) {
        self.pipe.take_if(|pipe| match pipe.take(MAX_READ).read_to_end(&mut self.bytes) {
            Ok(length) => (length as u64) < MAX_READ,
            Err(error) => error.kind() != WouldBlock,
        });
    }
}

impl Step {
    /// The box must have a supervisor that is staying.
    pub fn start(box_dir: &BoxDir, errand: &Errand, ready: &Ready) -> Result<Self, Error> {
        let pipe = || io::pipe().during("cannot create a pipe");
        let ((stdin, input), (output, stdout), (errors, stderr)) = (pipe()?, pipe()?, pipe()?);
        for ours in [input.as_fd(), output.as_fd(), errors.as_fd()] {
            fcntl(ours, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).during("cannot set up a pipe")?;
        }
        let run_dir = box_dir.open_run()?;
        let channel = UnixStream::connect(run_dir.socket()).map(Channel::new);
        let channel = channel.map_err(|_| Error::SupervisorGone(box_dir.supervisor_log()))?;
        // If this fails, the first read says why.
        let streams = [stdin.as_fd(), stdout.as_fd(), stderr.as_fd()];
        let _ = channel.send(&VERSION, &[]).and_then(|()| channel.send(errand, &streams));
        Ok(Self {
            label: ready.label.into(),
            began: Instant::now(),
            channel,
            input: Some((input, Vec::from(ready.prompt).into())),
            output: Stream::new(output),
            errors: Stream::new(errors),
            errors_shown: 0,
            doom: None,
        })
    }

    pub fn sources(&self) -> impl Iterator<Item = PollFd<'_>> {
        let pipes = [&self.output, &self.errors].into_iter().filter_map(|stream| stream.pipe.as_ref());
        let readable =
            pipes.map(AsFd::as_fd).chain([self.channel.as_fd()]).map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        readable.chain(self.input.iter().map(|(pipe, _)| PollFd::new(pipe.as_fd(), PollFlags::POLLOUT)))
    }

    /// The supervisor kills its sandboxes, and says that it has ended once no process is left.
    pub fn kill(&mut self, end: End) {
        self.doom = Some(end);
        self.channel.finish_sending();
    }

    pub fn is_dying(&self) -> bool {
        self.doom.is_some()
    }

    /// Moves what can be moved, and takes the supervisor's next event, if there is one.
    pub fn tend(&mut self, box_dir: &BoxDir, console: &mut Console) -> Result<Option<Entry>, Error> {
        // In this order, so that whatever it has written before an event is read before that.
        let has_event =
            poll(&mut [PollFd::new(self.channel.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1);
        self.write_prompt();
        self.read_output();
        self.errors.read();
        self.show_errors(false, console);
        if !has_event {
            return Ok(None);
        }
        let (event, _) = self
            .channel
            .receive()
            .ok()
            .flatten()
            .ok_or_else(|| Error::SupervisorGone(box_dir.supervisor_log()))?;
        let (lead, step) = (format!("{}: ", self.label), self.label.clone());
        match event {
            Event::Recorded(run) => return Ok(Some(Entry::Began { step, run })),
            Event::Exited { .. } | Event::Failed { .. } => {
                self.show_errors(true, console);
                return Ok(Some(Entry::Ended { step, end: self.end(event) }));
            }
            Event::Asked(run) => console.questions.add(box_dir, run),
            Event::Notice(text) | Event::Remark(text) => console.notice(&text),
            Event::Summary(lines) => console.progress(&lead, &lines.join("\n")),
            Event::Refitted(Fit::Paused(why)) => {
                console.show(&lead, &format!("paused: {why}. Undo the edit to go on, or cancel and resume"));
            }
            Event::Refitted(_) | Event::Accepted | Event::Answer(_) | Event::Started => {}
            Event::Stopped { .. } | Event::NotATable => {}
        }
        Ok(None)
    }

    /// An agent need not read all of it.
    fn write_prompt(&mut self) {
        self.input.take_if(|(pipe, prompt)| {
            loop {
                match pipe.write(prompt.make_contiguous()) {
                    Ok(0) => break true,
                    Ok(length) => drop(prompt.drain(..length)),
                    Err(error) => break error.kind() != WouldBlock,
                }
            }
        });
    }

    fn read_output(&mut self) {
        self.output.read();
        if self.output.bytes.len() > MAX_OUTPUT {
            self.output.bytes.clear();
            self.kill(End::Failed(Failure::new("its output is larger than the limit of 4 MiB")));
        }
    }

    /// Whole lines, unless it is the `last` of them.
    fn show_errors(&mut self, last: bool, console: &mut Console) {
        let (bytes, room) = (&mut self.errors.bytes, MAX_ERRORS.checked_sub(self.errors_shown));
        let Some(room) = room else { return bytes.clear() };
        let whole = bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |newline| newline + 1);
        let length = if last || bytes.len() > room { bytes.len() } else { whole };
        console.show(&format!("{} | ", self.label), &String::from_utf8_lossy(&bytes[..length.min(room)]));
        if length > room {
            console.show(&format!("{}: ", self.label), "the rest of its stderr is not shown");
        }
        self.errors_shown += bytes.drain(..length).len();
    }

    fn end(&mut self, last: Event) -> End {
        match (last, self.doom.take()) {
            (_, Some(failed @ End::Failed(_))) => failed,
            // It has finished before the kill reached it, and so must not be run again.
            (Event::Exited { status: 0 }, _) => End::Completed(
                String::from_utf8_lossy(&self.output.bytes).trim_end_matches(['\r', '\n']).into(),
            ),
            (Event::Exited { status }, None) => {
                End::Failed(Failure { why: format!("exit status {status}"), status })
            }
            (Event::Failed { message, status }, None) => End::Failed(Failure { why: message, status }),
            _ => End::Cancelled,
        }
    }

    /// What it has printed. An agent often says there why it has failed.
    pub fn last_words(&self) -> String {
        let bytes = &self.output.bytes;
        String::from_utf8_lossy(&bytes[bytes.len().saturating_sub(2000)..]).into()
    }
}
