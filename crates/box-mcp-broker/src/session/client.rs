//! What a client sends.

use std::sync::Arc;
use std::time::{Duration, Instant};

use box_core::approvals::Context;
use box_core::mcp::{Claims, Handled, ToolRules};
use box_core::{Action, Correlation, Denial, Request, Standing};
use rmcp::model::RequestId;

use super::{MAX_OPEN, Open, Session, Sorting, refusal};
use crate::message::{self, Call, Entry, Frame, Message, Unreadable};

/// For a request that does no work of the user's.
pub(super) const PROMPTLY: Duration = Duration::from_secs(30);
const MAX_RECORDED_ID: usize = 128;
/// These are answered only when something else has happened.
const UNTIMED: [&str; 2] = ["subscriptions/listen", "tasks/result"];

/// A call as `mcp:call`, and as its tool's own action if a rule names that.
type Requests = (Request, Option<(Arc<ToolRules>, Request)>);

impl Session {
    /// A server could act on the headers where the policy has seen the body.
    pub(super) fn check_claims(&self, frame: &mut Frame, claims: &Claims) {
        for Entry { message, .. } in &mut frame.entries {
            if let Ok(Message::Call(Call { method, item, .. })) = message
                && (claims.method.as_ref().is_some_and(|claimed| claimed != method)
                    || claims
                        .name
                        .as_ref()
                        .zip(item.as_ref())
                        .is_some_and(|(claimed, (_, own))| claimed != own))
            {
                *message = Err(Unreadable::Disowned);
            }
        }
    }

    /// Takes the ids of the frame's requests, so that they can be cancelled before they are decided.
    /// Returns the places of those whose id is in use.
    pub fn announce(&self, frame: &mut Frame) -> Vec<usize> {
        let (calls, mut refused) = (&mut self.state.lock().calls, Vec::new());
        for (index, Entry { id, message, .. }) in frame.entries.iter_mut().enumerate() {
            let (Some(id), Ok(Message::Call(_))) = (id, &message) else { continue };
            if calls.len() < MAX_OPEN && !calls.contains_key(id) {
                calls.insert(id.clone(), Open::default());
            } else {
                *message = Err(Unreadable::IdInUse);
                refused.push(index);
            }
        }
        refused
    }

    fn requests(&self, call: &Call) -> Requests {
        let request = self
            .server
            .request(&call.method, call.item.as_ref().map(|(field, value)| (*field, value.as_str())));
        match call.tool().map_or(Ok(None), |tool| self.server.tool(tool)) {
            Err(reason) => (request.with_standing(Standing::Refused(reason)), None),
            Ok(rules) => {
                let arguments = call.arguments.map(|arguments| arguments.get());
                (request, rules.map(|rules| (rules.clone(), rules.request(arguments))))
            }
        }
    }

    /// Whether [`Self::decide`] could wait for another call to end.
    pub fn may_wait(&self, frame: &Frame) -> bool {
        frame.calls().any(|(id, call)| self.is_decided(id, call) && self.call_may_wait(call))
    }

    /// Whether it would wait for an answer.
    pub fn would_ask(&self, frame: &Frame) -> bool {
        let asks = |(id, call): (&Option<RequestId>, &Call)| {
            let ((request, tool), actor) = (self.requests(call), &self.server.actor);
            self.is_decided(id, call)
                && (actor.would_ask(&request) || tool.is_some_and(|(_, request)| actor.would_ask(&request)))
        };
        self.server.actor.policy().may_ask(Action::McpCall) && frame.calls().any(asks)
    }

    fn call_may_wait(&self, call: &Call) -> bool {
        let actor = &self.server.actor;
        actor.policy().has_history() && {
            let (mut request, tool) = self.requests(call);
            actor.may_wait(&mut request) || tool.is_some_and(|(_, mut request)| actor.may_wait(&mut request))
        }
    }

    fn would_wait(&self, call: &Call) -> bool {
        let ((request, tool), actor) = (self.requests(call), &self.server.actor);
        actor.would_wait(request) || tool.is_some_and(|(_, request)| actor.would_wait(request))
    }

    /// For a frame that has been announced.
    pub fn decide(&self, frame: &Frame) -> Handled {
        let (mut sorting, mut first_sent, mut budgeted) = (Sorting::default(), None, false);
        for Entry { text, id, message } in &frame.entries {
            let call = match message {
                Err(fault) => {
                    sorting.answer(Some(refusal(id.as_ref(), fault)));
                    continue;
                }
                Ok(Message::Reply(_)) => {
                    self.answer_server(text, id, &mut sorting);
                    continue;
                }
                Ok(Message::Call(call)) => call,
            };
            // It was cancelled while it waited.
            if id.as_ref().is_some_and(|id| !self.state.lock().calls.contains_key(id)) {
                sorting.answer(None);
                continue;
            }
            let opened = match self.is_decided(id, call) {
                // It would wait for a reply to what has not been sent.
                true if budgeted && self.would_wait(call) => {
                    Err(id.as_ref().map(|id| refusal(Some(id), &Unreadable::Queued)))
                }
                true => self.open(id, call).map_err(|(gate, denial)| {
                    let denial = sorting.denial.insert(denial);
                    id.as_ref().map(|id| self.denial(id, gate, &call.method, denial))
                }),
                false => Ok(Open::default()),
            };
            budgeted |= opened.as_ref().is_ok_and(Open::is_budgeted);
            match (opened, id) {
                (Err(answer), id) => {
                    let wanted = id.as_ref().is_some_and(|id| self.state.lock().calls.remove(id).is_some());
                    sorting.answer(answer.filter(|_| wanted));
                }
                (Ok(_), None) => {
                    self.notice_cancellation(call);
                    sorting.pass(text);
                }
                (Ok(open), Some(id)) => {
                    if self.start(id, call, open) {
                        first_sent = first_sent.or(Some(id));
                        sorting.pass(text);
                    } else {
                        sorting.answer(None);
                    }
                }
            }
        }
        // A batch has one answer.
        if let Some(id) = first_sent.filter(|_| !sorting.back.is_empty())
            && let Some(open) = self.state.lock().calls.get_mut(id)
        {
            open.siblings = std::mem::take(&mut sorting.back);
        }
        sorting.into_handled(frame.is_batch)
    }

    fn open(&self, id: &Option<RequestId>, call: &Call) -> Result<Open, (&'static str, Denial)> {
        let ((request, tool), actor) = (self.requests(call), &self.server.actor);
        let context = || Context {
            program: Some("its client".into()),
            arguments: call.arguments.map(|own| own.get().into()),
        };
        let wanted = || id.as_ref().is_some_and(|id| self.state.lock().calls.contains_key(id));
        let jsonrpc_id = id.as_ref().map(RequestId::to_string).filter(|id| id.len() <= MAX_RECORDED_ID);
        let correlation = Some(Correlation { jsonrpc_id, ..Correlation::default() });
        let decide = |request: Request| {
            actor.decide_asking(request.with_correlation(correlation.clone()), context, &wanted)
        };
        let permit = decide(request).map_err(|denial| ("mcp:call", denial))?;
        if call.item.is_none() {
            permit.release();
            return Ok(Open::default());
        }
        let open = Open { permit: Some(permit), ..Open::default() };
        match tool.map(|(rules, request)| decide(request).map(|permit| (rules, permit))).transpose() {
            Ok(tool) => Ok(Open { tool, ..open }),
            Err(denial) => {
                open.fail();
                Err(("per-tool", denial))
            }
        }
    }

    /// False if it was cancelled while it was being decided.
    fn start(&self, id: &RequestId, call: &Call, open: Open) -> bool {
        let patience = match call.method.as_str() {
            method if UNTIMED.contains(&method) => Duration::MAX,
            _ if call.item.is_some() => self.server.timeout,
            _ => PROMPTLY.min(self.server.timeout),
        };
        let mut state = self.state.lock();
        if let Some(slot) = state.calls.get_mut(id).filter(|slot| slot.clock.is_none()) {
            *slot = Open { clock: Some((patience, Instant::now())), ..open };
            return true;
        }
        drop(state);
        open.fail();
        false
    }

    /// The server may have acted already, so the call counts as made.
    fn notice_cancellation(&self, call: &Call) {
        if call.method == "notifications/cancelled"
            && let Ok(Some(id)) = message::id(&call.params, "requestId")
        {
            let cancelled = self.state.lock().calls.remove(&id);
            // There is no result to withhold.
            let _ = cancelled.map(|mut open| open.finish("cancelled", None));
        }
    }

    /// An answer goes only to what the server has asked and may still ask. Over HTTP it is an exchange of its own.
    fn answer_server<'a>(&self, text: &'a str, id: &Option<RequestId>, sorting: &mut Sorting<'a>) {
        let asked = id.as_ref().and_then(|id| Some((id, self.state.lock().asks.remove(id)?)));
        match asked.map(|(id, ongoing)| (id, ongoing.map_or(Ok(()), |mut ongoing| ongoing.check()))) {
            Some((id, Err(denial))) => sorting.add(self.denial(id, "mcp:call", "reply", &denial)),
            None if !self.is_http() => sorting.answer(None),
            _ => sorting.pass(text),
        }
    }
}
