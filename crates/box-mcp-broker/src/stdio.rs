//! Carries frames between a client's streams and a server's.

use std::io::{self, Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel, sync_channel};
use std::thread::Scope;
use std::time::Duration;

use box_core::mcp::{Conversation, Handled, Onward};
use box_core::policy::thread;
use memchr::memmem;
use parking_lot::Mutex;
use serde_json::json;

use crate::catalog::Server;
use crate::lines::{Line, Lines};
use crate::message::{Frame, Unreadable};
use crate::session::Session;

const MAX_WAITING: usize = 256;
/// How often the open requests are looked over.
const TICK: Duration = Duration::from_millis(250);
/// How many of those a server has to end by itself, and again once it has been asked to.
const GRACE: u32 = 8;

/// What one side reads. `None` once that is closed.
struct Input<'a>(Mutex<Option<Box<dyn Write + Send + 'a>>>);

impl<'a> Input<'a> {
    fn new(stream: impl Write + Send + 'a) -> Self {
        Self(Mutex::new(Some(Box::new(stream))))
    }

    /// After a failure, which may have cut a line short, nothing more is written.
    fn send(&self, line: &[u8]) -> io::Result<()> {
        let mut input = self.0.lock();
        input.as_mut().ok_or(io::ErrorKind::BrokenPipe)?.write_all(line).inspect_err(|_| *input = None)
    }

    fn say(&self, mut message: Vec<u8>) -> io::Result<()> {
        message.push(b'\n');
        self.send(&message)
    }

    fn forward(&self, line: &[u8], onward: Onward) -> io::Result<()> {
        match onward {
            Onward::Unchanged => self.send(line),
            Onward::Changed(message) => self.say(message),
            Onward::Nothing => Ok(()),
        }
    }
}

struct Relay<'a> {
    session: Session,
    client: Input<'a>,
    server: Input<'a>,
    /// How many frames are queued until the tools have been listed.
    unlisted: AtomicUsize,
}

/// A frame that must wait: for the tools to be listed, or for its turn under a budget.
struct Waiting {
    line: Vec<u8>,
    /// The places of its requests whose id was in use.
    refused: Vec<usize>,
    unlisted: bool,
}

impl Waiting {
    fn frame(&self) -> Frame<'_> {
        let mut frame = Frame::parse(&self.line, true);
        self.refused.iter().for_each(|&index| frame.entries[index].message = Err(Unreadable::IdInUse));
        frame
    }
}

/// Relays until the server closes its output.
///
/// Each pair is what that side writes and what it reads. A write to the server must fail rather than wait
/// for ever, and `hang_up` must make a read of the client's stream end. `dismiss` asks a server to end that
/// has outlived its client, and with `true` makes it.
pub fn relay<'a>(
    server: Server,
    (from_client, to_client): (impl Read + Send, impl Write + Send + 'a),
    (from_server, to_server): (impl Read, impl Write + Send + 'a),
    hang_up: impl FnOnce(),
    dismiss: impl Fn(bool) + Send,
) {
    let session = Session::new(Arc::new(server));
    let relay =
        &Relay { session, client: Input::new(to_client), server: Input::new(to_server), unlisted: 0.into() };
    std::thread::scope(|scope| {
        let (alive, ended) = channel::<()>();
        // An error means that one side has gone, which the other learns as its stream closes.
        let requests = thread().spawn_scoped(scope, || {
            let _ = relay.read_client(from_client);
            *relay.server.0.lock() = None;
        });
        if requests.and(thread().spawn_scoped(scope, move || relay.watch(&ended, dismiss))).is_ok() {
            let _ = relay.read_server(from_server, scope);
        }
        drop(alive);
        hang_up();
        // This also frees whatever is waiting.
        relay.end_all("ended without answering");
    });
    relay.end_all("ended without answering");
}

impl Relay<'_> {
    fn end_all(&self, what: &str) {
        let answers = self.session.abandon(what);
        let _ = answers.into_iter().try_for_each(|answer| self.client.say(answer));
    }

    fn watch(&self, ended: &Receiver<()>, dismiss: impl Fn(bool)) {
        let mut needless = 0;
        while ended.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
            needless += u32::from(
                self.session.is_idle() && self.server.0.try_lock().is_some_and(|input| input.is_none()),
            );
            if needless > 0 && needless % GRACE == 0 {
                dismiss(needless > GRACE);
            }
            let (ids, answers): (Vec<_>, Vec<_>) = self.session.expire().into_iter().unzip();
            let _ = answers.into_iter().try_for_each(|answer| self.client.say(answer));
            for id in ids {
                let cancellation = json!({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": id}});
                let _ = self.server.say(cancellation.to_string().into());
            }
        }
    }

    /// Frames that must wait do so on a second thread, so that the cancellation or the reply that would
    /// end the wait can pass them.
    fn read_client(&self, output: impl Read) -> io::Result<()> {
        let (queue, waiting) = sync_channel::<Waiting>(MAX_WAITING);
        std::thread::scope(|scope| {
            thread().spawn_scoped(scope, || {
                waiting.into_iter().try_for_each(|frame| self.take_turn(frame, scope))
            })?;
            let (mut lines, queue) = (Lines::new(output), queue);
            while let Some(line) = lines.next()? {
                let (line, mut frame) = match line {
                    Line::Whole(line) => (line, Frame::parse(line, true)),
                    Line::TooLong => (&[][..], Frame::unreadable(Unreadable::TooLong)),
                };
                let refused = self.session.announce(&mut frame);
                // Calls keep their order, since a later one may depend on an earlier.
                let behind =
                    || self.unlisted.load(SeqCst) > 0 && frame.calls().any(|(_, call)| call.item.is_some());
                let unlisted = behind() || self.session.needs_listing(&frame);
                if unlisted || self.session.may_wait(&frame) || self.session.would_ask(&frame) {
                    self.unlisted.fetch_add(unlisted.into(), SeqCst);
                    queue
                        .send(Waiting { line: line.into(), refused, unlisted })
                        .map_err(|_| io::ErrorKind::BrokenPipe)?;
                } else {
                    self.to_server(line, self.session.decide(&frame))?;
                }
            }
            Ok(())
        })
    }

    fn take_turn<'s>(&'s self, waiting: Waiting, scope: &'s Scope<'s, '_>) -> io::Result<()> {
        let (frame, unlisted) = (waiting.frame(), waiting.unlisted);
        while let Some(question) = self.session.next_question(&frame) {
            if self.server.say(question).is_ok() {
                self.session.await_listing();
            }
        }
        let asks = self.session.would_ask(&frame);
        let decide = move || self.to_server(&waiting.line, self.session.decide(&waiting.frame()));
        // Only the call that is asked about waits for the answer.
        let sent = if asks { thread().spawn_scoped(scope, decide).map(drop) } else { decide() };
        self.unlisted.fetch_sub(unlisted.into(), SeqCst);
        sent
    }

    fn to_server(&self, line: &[u8], Handled { onward, back, .. }: Handled) -> io::Result<()> {
        back.map_or(Ok(()), |answer| self.client.say(answer))?;
        match self.server.forward(line, onward) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                self.end_all("ended without answering")
            }
            Err(_) => self.end_all("has stopped reading"),
            Ok(()) => {}
        }
        Ok(())
    }

    fn to_client(&self, line: &[u8], frame: &Frame) -> io::Result<()> {
        let Handled { onward, back, .. } = self.session.hear(frame);
        // A server that has stopped reading may still have replies on their way.
        let _ = back.map(|answer| self.server.say(answer));
        self.client.forward(line, onward)
    }

    fn read_server<'s>(&'s self, output: impl Read, scope: &'s Scope<'s, '_>) -> io::Result<()> {
        let mut lines = Lines::new(output);
        while let Some(line) = lines.next()? {
            let Line::Whole(line) = line else {
                // It was probably a reply, and to which request cannot be known.
                self.end_all(&format!("sent a message that was refused: {}", Unreadable::TooLong));
                continue;
            };
            let (mut line, mut frame) = (line, Frame::parse(line, true));
            // What it printed with no newline runs into its next message.
            if frame.is_noise()
                && let Some(start) = memmem::find(line, b"{\"").filter(|&start| start > 0)
            {
                self.session.hear(&Frame::parse(&line[..start], true));
                (line, frame) = (&line[start..], Frame::parse(&line[start..], true));
            }
            if frame.is_noise() && memmem::find(line, b"\"jsonrpc\"").is_some() {
                self.end_all("sent a message that is not valid JSON");
                continue;
            }
            if self.session.may_ask_client(&frame) {
                let line = line.to_vec();
                thread().spawn_scoped(scope, move || self.to_client(&line, &Frame::parse(&line, true)))?;
            } else {
                self.to_client(line, &frame)?;
            }
        }
        Ok(())
    }
}
