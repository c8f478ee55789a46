//! The requests that are open between a client and a server, and what becomes of each frame.

mod client;
mod listing;
mod server;

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use box_core::mcp::{Claims, Conversation, Handled, Onward, ToolRules};
use box_core::text::{clip, printable};
use box_core::{Denial, Ongoing, Outcome, Permit};
use parking_lot::{Condvar, Mutex};
use rmcp::model::{ErrorCode, ErrorData, JsonRpcError, RequestId};

use self::listing::Listing;
use crate::catalog::{Server, Transport};
use crate::json;
use crate::message::{Call, Frame, Unreadable};

const DENIED: ErrorCode = ErrorCode(-32001);
/// Requests that act on nothing. Over HTTP `initialize` is decided, since no launch has been.
const UNDECIDED: [&str; 3] = ["ping", "server/discover", "subscriptions/listen"];
const MAX_OPEN: usize = 10_000;

pub(crate) struct Session {
    pub server: Arc<Server>,
    state: Mutex<State>,
    /// Signalled when the broker's own request has ended.
    listed: Condvar,
}

#[derive(Default)]
struct State {
    /// The client's requests.
    calls: HashMap<RequestId, Open>,
    /// The server's, each with the permit that its answer must still have.
    asks: HashMap<RequestId, Option<Ongoing>>,
    /// Those of the server's that are being decided, and have not been cancelled.
    deciding: HashSet<RequestId>,
    listing: Option<Listing>,
}

#[derive(Default)]
struct Open {
    /// How long the server may be silent, and since when it has been. `None` until it is sent.
    clock: Option<(Duration, Instant)>,
    permit: Option<Permit>,
    tool: Option<(Arc<ToolRules>, Permit)>,
    /// Refusals from the same batch, which go back with its reply.
    siblings: Vec<Vec<u8>>,
}

impl Open {
    fn is_budgeted(&self) -> bool {
        self.permit.iter().chain(self.tool.iter().map(|(_, permit)| permit)).any(Permit::is_budgeted)
    }

    /// Logs that the server has, or may have, acted.
    fn finish(&mut self, reply: &'static str, structured: Option<&str>) -> Result<(), Denial> {
        let call = self.permit.take().map_or(Ok(()), |permit| permit.finish(Outcome::Happened));
        self.tool.take().map_or(Ok(()), |(rules, permit)| rules.finish(permit, reply, structured)).and(call)
    }

    /// Logs that it was never sent.
    fn fail(self) {
        for permit in self.permit.into_iter().chain(self.tool.map(|(_, permit)| permit)) {
            // It is being refused already.
            let _ = permit.finish(Outcome::Failed);
        }
    }
}

/// What becomes of the messages of one frame.
#[derive(Default)]
struct Sorting<'a> {
    onward: Vec<Cow<'a, [u8]>>,
    /// Whether anything is missing from `onward`, or new in it.
    changed: bool,
    back: Vec<Vec<u8>>,
    denial: Option<Denial>,
}

impl<'a> Sorting<'a> {
    fn pass(&mut self, text: &'a str) {
        self.onward.push(text.as_bytes().into());
    }

    fn add(&mut self, message: Vec<u8>) {
        self.changed = true;
        self.onward.push(message.into());
    }

    fn answer(&mut self, message: Option<Vec<u8>>) {
        self.changed = true;
        self.back.extend(message);
    }

    fn into_handled(self, is_batch: bool) -> Handled {
        let onward = match self.changed {
            false => Onward::Unchanged,
            true => framed(self.onward, is_batch).map_or(Onward::Nothing, Onward::Changed),
        };
        Handled { onward, back: framed(self.back, is_batch), denial: self.denial }
    }
}

fn framed<T: AsRef<[u8]> + Into<Vec<u8>>>(mut messages: Vec<T>, is_batch: bool) -> Option<Vec<u8>> {
    if messages.len() > usize::from(!is_batch) {
        Some(json::array(&messages))
    } else {
        messages.pop().map(Into::into)
    }
}

fn error(id: Option<&RequestId>, code: ErrorCode, message: String) -> Vec<u8> {
    serde_json::to_vec(&JsonRpcError::new(id.cloned(), ErrorData::new(code, message, None)))
        .expect("it has only text and numbers")
}

fn refusal(id: Option<&RequestId>, fault: &Unreadable) -> Vec<u8> {
    error(id, fault.code(), format!("MCP frame refused: {fault}"))
}

impl Session {
    pub fn new(server: Arc<Server>) -> Self {
        Self { server, state: Mutex::default(), listed: Condvar::new() }
    }

    fn is_http(&self) -> bool {
        self.server.transport == Transport::Http
    }

    /// Leaving the id off a request does not make it a notification.
    fn is_decided(&self, id: &Option<RequestId>, call: &Call) -> bool {
        !(UNDECIDED.contains(&call.method.as_str())
            || (call.method == "initialize" && !self.is_http())
            || (id.is_none() && call.method.starts_with("notifications/")))
    }

    /// `gate` is the step that refused, which only HTTP's form names.
    fn denial(&self, id: &RequestId, gate: &str, method: &str, denial: &Denial) -> Vec<u8> {
        let method = clip(&printable(method), 128).into_owned();
        error(
            Some(id),
            DENIED,
            if self.is_http() {
                format!("{gate} gate ({method}): {denial}")
            } else {
                format!("{denial} ({method})")
            },
        )
    }

    /// Ends the requests that `select` picks. Returns each one's id, and the client's answer.
    fn end(&self, why: &str, select: impl Fn(&Open) -> bool) -> Vec<(RequestId, Vec<u8>)> {
        let ended: Vec<_> = self.state.lock().calls.extract_if(|_, open| select(open)).collect();
        let answer = |(id, mut open): (RequestId, Open)| {
            let mut answers = std::mem::take(&mut open.siblings);
            answers.push(error(Some(&id), ErrorCode::INTERNAL_ERROR, format!("box: {why}")));
            Some((id, framed(answers, false)?))
        };
        ended.into_iter().filter_map(answer).collect()
    }

    pub fn is_idle(&self) -> bool {
        self.state.lock().calls.is_empty()
    }

    /// Ends the requests that the server has been silent on for too long. It may be waiting for the client.
    pub fn expire(&self) -> Vec<(RequestId, Vec<u8>)> {
        let waits = |state: &State| !state.asks.is_empty() || !state.deciding.is_empty();
        if waits(&self.state.lock()) {
            self.wind_clocks();
        }
        let why = format!(
            "the server `{}` has not answered in time. Only for a slow tool will a longer `timeout` help",
            self.server.name
        );
        self.end(&why, |open| open.clock.is_some_and(|(patience, since)| since.elapsed() > patience))
    }

    fn wind_clocks(&self) {
        self.state
            .lock()
            .calls
            .values_mut()
            .filter_map(|open| open.clock.as_mut())
            .for_each(|clock| clock.1 = Instant::now());
    }
}

impl Conversation for Session {
    fn question(&self, frame: &[u8]) -> Option<Vec<u8>> {
        self.next_question(&Frame::parse(frame, false))
    }

    fn client_said(&self, frame: &[u8], claims: &Claims) -> Handled {
        let mut frame = Frame::parse(frame, false);
        self.check_claims(&mut frame, claims);
        self.announce(&mut frame);
        self.decide(&frame)
    }

    fn server_said(&self, frame: &[u8]) -> Handled {
        self.hear(&Frame::parse(frame, false))
    }

    fn overdue(&self) -> Vec<Vec<u8>> {
        self.expire().into_iter().map(|(_, answer)| answer).collect()
    }

    fn abandon(&self, what: &str) -> Vec<Vec<u8>> {
        self.abandon_listing();
        self.state.lock().deciding.clear();
        let why = format!("the server `{}` {what}", self.server.name);
        self.end(&why, |_| true).into_iter().map(|(_, answer)| answer).collect()
    }

    fn patience(&self) -> Duration {
        self.server.timeout
    }
}
