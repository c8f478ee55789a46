//! One client's session with one server.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::sync::mpsc::{SyncSender, sync_channel};

use box_core::policy::thread;
use box_core::text::{clip, printable};
use box_core::{Actor, Outcome, Permit, Request};
use parking_lot::Mutex;
use rmcp::model::{ErrorCode, ErrorData, JsonRpcError, RequestId};

use crate::lines::{Line, Lines};
use crate::message::{ITEM_METHODS, Message, Unreadable};

const DENIED: ErrorCode = ErrorCode(-32001);
/// Requests that set a session up and act on nothing.
const UNDECIDED: [&str; 4] = ["initialize", "ping", "server/discover", "subscriptions/listen"];
const MAX_PENDING: usize = 10_000;
const MAX_WAITING: usize = 256;

/// One side of a session.
struct Peer<'a> {
    /// `None` once its input is closed.
    input: Mutex<Option<Box<dyn Write + Send + 'a>>>,
    /// Its requests that await a reply. Those that have an outcome hold their permit until then.
    pending: Mutex<HashMap<RequestId, Option<Permit>>>,
}

impl<'a> Peer<'a> {
    fn new(input: impl Write + Send + 'a) -> Self {
        Self { input: Mutex::new(Some(Box::new(input))), pending: Mutex::default() }
    }

    fn send(&self, line: &[u8]) -> io::Result<()> {
        self.input.lock().as_mut().ok_or(io::ErrorKind::BrokenPipe)?.write_all(line)
    }

    /// A side that has stopped reading may still have replies on their way to the other.
    fn forward(&self, line: &[u8]) -> io::Result<()> {
        self.send(line).or_else(|error| if self.input.lock().is_none() { Ok(()) } else { Err(error) })
    }

    /// False if the id is in use, or too many are.
    fn expect_reply(&self, id: &RequestId) -> bool {
        let mut pending = self.pending.lock();
        let room = pending.len() < MAX_PENDING && !pending.contains_key(id);
        room && pending.insert(id.clone(), None).is_none()
    }

    fn send_error(&self, id: Option<RequestId>, code: ErrorCode, message: String) -> io::Result<()> {
        let mut line = serde_json::to_vec(&JsonRpcError::new(id, ErrorData::new(code, message, None)))?;
        line.push(b'\n');
        self.send(&line)
    }

    /// Answers everything that it is waiting for, so that it never hangs.
    fn fail_pending(&self, why: &str) -> io::Result<()> {
        let pending = std::mem::take(&mut *self.pending.lock());
        pending
            .into_keys()
            .try_for_each(|id| self.send_error(Some(id), ErrorCode::INTERNAL_ERROR, format!("box: {why}")))
    }
}

struct Session<'a> {
    actor: &'a Actor,
    name: &'a str,
}

/// A call that is waiting for its turn under a budget.
struct Waiting {
    line: Vec<u8>,
    id: Option<RequestId>,
    request: Request,
    method: String,
}

/// Relays between a client's streams and a server's until the server closes its output.
///
/// Each pair is what that side writes and what it reads. `hang_up` must make a read of the client's
/// stream end.
pub fn relay<'a>(
    actor: &Actor,
    name: &str,
    (from_client, to_client): (impl Read + Send, impl Write + Send + 'a),
    (from_server, to_server): (impl Read, impl Write + Send + 'a),
    hang_up: impl FnOnce(),
) {
    let (session, client, server) = (Session { actor, name }, Peer::new(to_client), Peer::new(to_server));
    let unanswered = || drop(client.fail_pending(&format!("the server `{name}` ended without answering")));
    std::thread::scope(|scope| {
        // An error means that one side has gone, which the other learns as its stream closes.
        let requests = thread().spawn_scoped(scope, || {
            let _ = session.pump(from_client, &client, &server, false);
            *server.input.lock() = None;
        });
        if requests.is_ok() {
            let _ = session.pump(from_server, &server, &client, true);
        }
        hang_up();
        // This also frees whatever is waiting under a budget.
        unanswered();
    });
    unanswered();
}

impl Session<'_> {
    /// Calls that must wait for a budget queue on a second thread, so that the cancellation or the
    /// reply that would end the wait can pass them.
    fn pump(&self, output: impl Read, from: &Peer, to: &Peer, from_server: bool) -> io::Result<()> {
        let (queue, waiting) = sync_channel::<Waiting>(MAX_WAITING);
        std::thread::scope(|scope| {
            thread().spawn_scoped(scope, || {
                let wanted =
                    |call: &Waiting| call.id.as_ref().is_none_or(|id| from.pending.lock().contains_key(id));
                waiting
                    .into_iter()
                    .filter(wanted)
                    .try_for_each(|call| self.call(&call.line, call.id, call.request, &call.method, from, to))
            })?;
            self.read(output, from, to, from_server, queue)
        })
    }

    fn read(
        &self,
        output: impl Read,
        from: &Peer,
        to: &Peer,
        from_server: bool,
        queue: SyncSender<Waiting>,
    ) -> io::Result<()> {
        let mut lines = Lines::new(output);
        while let Some(line) = lines.next()? {
            let (line, parsed) = match line {
                Line::Whole(line) => (line, Message::parse(line)),
                Line::TooLong => (&[][..], Err((Unreadable::TooLong, None))),
            };
            match parsed {
                Ok(message) => self.pass(line, message, from, to, &queue)?,
                // It was probably a reply, and to which request cannot be known.
                Err((fault @ Unreadable::TooLong, _)) if from_server => {
                    to.fail_pending(&format!("a message from the server was refused: {fault}"))?;
                }
                // A start-up banner, for example.
                Err((fault, _)) if from_server => {
                    let text = String::from_utf8_lossy(&line[..line.len().min(400)]);
                    tracing::info!(
                        "mcp.{}: dropped a line ({fault}): {}",
                        self.name,
                        printable(&clip(&text, 200))
                    );
                }
                Err((fault, id)) => {
                    from.send_error(id, fault.code(), format!("MCP frame refused: {fault}"))?
                }
            }
        }
        Ok(())
    }

    fn pass(
        &self,
        line: &[u8],
        message: Message,
        from: &Peer,
        to: &Peer,
        queue: &SyncSender<Waiting>,
    ) -> io::Result<()> {
        match message {
            Message::Call { id, method, item } => {
                if let Some(id) = &id
                    && !from.expect_reply(id)
                {
                    let why = format!(
                        "MCP frame refused: its id is in use, or {MAX_PENDING} requests are unanswered"
                    );
                    return from.send_error(Some(id.clone()), ErrorCode::INVALID_REQUEST, why);
                }
                // Leaving the id off a request does not make it a notification.
                if !(UNDECIDED.contains(&method.as_str())
                    || (id.is_none() && method.starts_with("notifications/")))
                {
                    let item = item.as_ref().map(|(field, value)| (*field, value.as_str()));
                    let mut request = Request::mcp(self.name, &method, item);
                    if !self.actor.may_wait(&mut request) {
                        return self.call(line, id, request, &method, from, to);
                    }
                    let queued = queue.send(Waiting { line: line.to_vec(), id, request, method });
                    return queued.map_err(|_| io::ErrorKind::BrokenPipe.into());
                }
            }
            // The server may have acted already, so dropping the permit counts it as done.
            Message::Cancellation(id) => {
                let permit = from.pending.lock().remove(&id);
                drop(permit);
            }
            Message::Reply(id) => {
                let permit = id.as_ref().and_then(|id| to.pending.lock().remove(id)).flatten();
                // The response is in the history before its content can be used.
                if let Some(Err(denial)) = permit.map(|permit| permit.finish(Outcome::Happened)) {
                    return to.send_error(id, DENIED, denial.to_string());
                }
            }
        }
        to.forward(line)
    }

    fn call(
        &self,
        line: &[u8],
        id: Option<RequestId>,
        request: Request,
        method: &str,
        from: &Peer,
        to: &Peer,
    ) -> io::Result<()> {
        let permit = match self.actor.decide(request) {
            Ok(permit) if ITEM_METHODS.iter().any(|(own, ..)| *own == method) => permit,
            Ok(permit) => {
                permit.release();
                return to.forward(line);
            }
            Err(denial) => {
                let Some(id) = id.filter(|id| from.pending.lock().remove(id).is_some()) else {
                    return Ok(());
                };
                return from.send_error(
                    Some(id),
                    DENIED,
                    format!("{denial} ({})", clip(&printable(method), 128)),
                );
            }
        };
        if let Some(id) = id {
            let mut pending = from.pending.lock();
            let Some(held) = pending.get_mut(&id).filter(|held| held.is_none()) else {
                // It was cancelled while it waited.
                drop(pending);
                return permit.finish(Outcome::Failed).map_err(io::Error::other);
            };
            *held = Some(permit);
        }
        to.forward(line)
    }
}
