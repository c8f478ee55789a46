//! One client's session with one server.

use std::collections::HashMap;
use std::io::{self, Read, Write};

use box_core::text::{clip, printable};
use box_core::{Actor, Outcome, Permit, Request};
use parking_lot::Mutex;
use rmcp::model::{ErrorCode, ErrorData, JsonRpcError, RequestId};

use crate::lines::{Line, Lines};
use crate::message::{Message, Unreadable};

const DENIED: ErrorCode = ErrorCode(-32001);
/// Requests that set a session up and act on nothing.
const UNDECIDED: [&str; 4] = ["initialize", "ping", "server/discover", "subscriptions/listen"];
const MAX_PENDING: usize = 10_000;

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
    std::thread::scope(|scope| {
        let requests =
            std::thread::Builder::new().stack_size(box_core::policy::STACK_BYTES).spawn_scoped(scope, || {
                // An error means that one side has gone, which the other learns as its stream closes.
                let _ = session.pump(from_client, &client, &server, false);
                *server.input.lock() = None;
            });
        if requests.is_ok() {
            let _ = session.pump(from_server, &server, &client, true);
        }
        hang_up();
    });
    let _ = client.fail_pending(&format!("the server `{name}` ended without answering"));
}

impl Session<'_> {
    fn pump(&self, output: impl Read, from: &Peer, to: &Peer, from_server: bool) -> io::Result<()> {
        let mut lines = Lines::new(output);
        while let Some(line) = lines.next()? {
            let (line, parsed) = match line {
                Line::Whole(line) => (line, Message::parse(line)),
                Line::TooLong => (&[][..], Err((Unreadable::TooLong, None))),
            };
            match parsed {
                Ok(message) => self.pass(line, message, from, to)?,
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

    fn pass(&self, line: &[u8], message: Message, from: &Peer, to: &Peer) -> io::Result<()> {
        match message {
            Message::Call { id, method, item } => {
                if let Err((code, why)) = self.admit(from, id.as_ref(), &method, item) {
                    return if id.is_some() { from.send_error(id, code, why) } else { Ok(()) };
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
        // A side that has stopped reading may still have replies on their way to the other.
        to.send(line).or_else(|error| if to.input.lock().is_none() { Ok(()) } else { Err(error) })
    }

    fn admit(
        &self,
        from: &Peer,
        id: Option<&RequestId>,
        method: &str,
        item: Option<(&'static str, String)>,
    ) -> Result<(), (ErrorCode, String)> {
        if let Some(id) = id {
            let pending = from.pending.lock();
            if pending.contains_key(id) || pending.len() == MAX_PENDING {
                let why =
                    format!("MCP frame refused: its id is in use, or {MAX_PENDING} requests are unanswered");
                return Err((ErrorCode::INVALID_REQUEST, why));
            }
        }
        // Leaving the id off a request does not make it a notification.
        let exempt = UNDECIDED.contains(&method) || (id.is_none() && method.starts_with("notifications/"));
        let mut held = None;
        if !exempt {
            let request =
                Request::mcp(self.name, method, item.as_ref().map(|(field, value)| (*field, value.as_str())));
            let permit = self
                .actor
                .decide(request)
                .map_err(|denial| (DENIED, format!("{denial} ({})", clip(&printable(method), 128))))?;
            if item.is_some() { held = Some(permit) } else { permit.release() }
        }
        if let Some(id) = id {
            from.pending.lock().insert(id.clone(), held);
        }
        Ok(())
    }
}
