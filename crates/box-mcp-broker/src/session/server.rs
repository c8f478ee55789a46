//! What a server sends.

use box_core::approvals::Context;
use box_core::mcp::Handled;
use box_core::text::{clip, printable, random_hex};
use box_core::{Action, Denial, Ongoing, Permit, Request};
use rmcp::model::{ErrorCode, RequestId};
use serde_json::value::RawValue;

use super::{DENIED, MAX_OPEN, Open, Session, Sorting, error, refusal};
use crate::json::{self, Members};
use crate::message::{self, Call, Entry, Frame, Message, Unreadable};

/// Why what a server has said is not passed on.
#[derive(Debug, thiserror::Error)]
enum Withheld {
    #[error("{0}")]
    Denied(#[from] Denial),
    #[error("box: the server's reply was refused: {0}")]
    Unreadable(#[from] Unreadable),
    #[error("box: {0}")]
    Unpinned(String),
    #[error("box: a rule needs this server's results, and this one came apart from its call")]
    Detached,
}

impl Withheld {
    fn error(&self, id: Option<&RequestId>) -> Vec<u8> {
        error(
            id,
            if matches!(self, Self::Denied(_)) { DENIED } else { ErrorCode::INTERNAL_ERROR },
            self.to_string(),
        )
    }
}

impl Session {
    pub fn hear(&self, frame: &Frame) -> Handled {
        let mut sorting = Sorting::default();
        for Entry { text, id, message } in &frame.entries {
            // A line of the server's own log may be JSON too.
            let is_own = || !self.is_http() && !text.contains("jsonrpc");
            match message {
                Ok(Message::Call(call)) if !call.method.contains('/') && is_own() => {
                    self.drop_line(text, &mut sorting)
                }
                Err(Unreadable::Invalid("method")) if is_own() => self.drop_line(text, &mut sorting),
                Ok(Message::Call(call)) => self.hear_call(text, id, call, &mut sorting),
                Ok(Message::Reply(result)) => self.hear_reply(text, id, Ok(*result), &mut sorting),
                Err(fault) if id.is_some() => self.hear_reply(text, id, Err(fault.clone()), &mut sorting),
                Err(_) => self.drop_line(text, &mut sorting),
            }
        }
        sorting.into_handled(frame.is_batch)
    }

    /// A start-up banner, for example.
    fn drop_line(&self, text: &str, sorting: &mut Sorting) {
        self.server.say(&format!("not a message: {}", printable(&clip(text, 200))));
        sorting.answer(None);
    }

    fn hear_call<'a>(&self, text: &'a str, id: &Option<RequestId>, call: &Call, sorting: &mut Sorting<'a>) {
        let mut ongoing = None;
        // Only a client opens a session or a subscription, so only `ping` is spared in this direction.
        if self.is_decided(id, call) || (id.is_some() && call.method != "ping") {
            let request = self.server.request(&call.method, None);
            let mut request = request.with_answers(self.server.actor.answers_for(Action::McpCall).as_ref());
            ongoing = Some(Ongoing::watch(&self.server.actor, &mut request));
            match self.decide_for_server(id, request, text) {
                Ok(()) => {}
                Err(denial) => {
                    return sorting
                        .answer(id.as_ref().map(|id| self.denial(id, "mcp:call", &call.method, &denial)));
                }
            }
        }
        if self.check_detached(&call.params).is_err() || self.decide_input_requests(&call.params).is_err() {
            return sorting.answer(None);
        }
        match (id, call.method.as_str()) {
            (Some(id), _) => {
                let asks = &mut self.state.lock().asks;
                if asks.len() == MAX_OPEN || asks.contains_key(id) {
                    return sorting.answer(Some(refusal(Some(id), &Unreadable::IdInUse)));
                }
                asks.insert(id.clone(), ongoing);
            }
            (None, "notifications/tools/list_changed") => self.server.forget(),
            (None, "notifications/progress" | "notifications/message") => self.wind_clocks(),
            (None, "notifications/cancelled") => {
                if let Ok(Some(id)) = message::id(&call.params, "requestId") {
                    let state = &mut *self.state.lock();
                    state.asks.remove(&id);
                    state.deciding.remove(&id);
                }
            }
            _ => {}
        }
        sorting.pass(text);
    }

    fn decide_for_server(&self, id: &Option<RequestId>, request: Request, text: &str) -> Result<(), Denial> {
        let id = id.clone().unwrap_or_else(|| RequestId::String(random_hex(8).into()));
        self.state.lock().deciding.insert(id.clone());
        let context = || Context { program: Some("the server".into()), arguments: Some(text.into()) };
        let decided =
            self.server.actor.decide_asking(request, context, &|| self.state.lock().deciding.contains(&id));
        self.state.lock().deciding.remove(&id);
        decided.map(Permit::release)
    }

    /// Whether [`Self::hear`] could wait for an answer.
    pub fn may_ask_client(&self, frame: &Frame) -> bool {
        let asks = |Entry { text, id, message }: &Entry| match message {
            Ok(Message::Call(call)) if id.is_some() => {
                self.server.actor.would_ask(&self.server.request(&call.method, None))
            }
            _ => text.contains("inputRequests"),
        };
        self.server.actor.policy().may_ask(Action::McpCall) && frame.entries.iter().any(asks)
    }

    /// From revision 2026-07-28 on, a server puts its requests inside a result.
    fn decide_input_requests(&self, members: &Members) -> Result<(), Withheld> {
        for (_, request) in Members::of(members.raw("inputRequests")?)?.0 {
            let method: String = Members::of(Some(request))?.required("method")?;
            self.decide_for_server(&None, self.server.request(&method, None), request.get())?;
        }
        Ok(())
    }

    fn hear_reply<'a>(
        &self,
        text: &'a str,
        id: &Option<RequestId>,
        result: Result<Option<&'a RawValue>, Unreadable>,
        sorting: &mut Sorting<'a>,
    ) {
        if id.as_ref().is_some_and(|id| self.hear_listing(id, &result)) {
            return sorting.answer(None);
        }
        let open = id.as_ref().and_then(|id| {
            let calls = &mut self.state.lock().calls;
            calls.get(id)?.clock.and_then(|_| calls.remove(id))
        });
        // A client might take it for the reply to an open call, whose response would then go unlogged.
        // Over HTTP a reply can come on another stream than its request.
        let stray = if self.is_http() {
            !self.state.lock().calls.is_empty()
        } else {
            id.is_some() || !matches!(result, Ok(None))
        };
        if open.is_none() && stray {
            return sorting.answer(None);
        }
        let mut open = open.unwrap_or_default();
        match result.map_err(Withheld::from).and_then(|result| self.examine(text, result, &mut open)) {
            Ok(None) => sorting.pass(text),
            Ok(Some(changed)) => sorting.add(changed),
            Err(withheld) => sorting.add(withheld.error(id.as_ref())),
        }
        open.siblings.into_iter().for_each(|refusal| sorting.add(refusal));
    }

    /// A task's result, or one on a resumed stream, has no call that it could be logged for.
    fn check_detached(&self, members: &Members) -> Result<(), Withheld> {
        if !self.server.actor.policy().uses_results_of(&self.server.name) {
            return Ok(());
        }
        let inner = Members::of(members.raw("result")?)?;
        members
            .raw("structuredContent")?
            .or(inner.raw("structuredContent")?)
            .map_or(Ok(()), |_| Err(Withheld::Detached))
    }

    /// Logs the response before its content can be used. Returns the message if it has to change.
    ///
    /// A result is known by its shape, so that no choice of id or stream avoids this.
    fn examine(
        &self,
        text: &str,
        result: Option<&RawValue>,
        open: &mut Open,
    ) -> Result<Option<Vec<u8>>, Withheld> {
        let members = Members::of(result)?;
        if open.permit.is_none() {
            self.check_detached(&members)?;
        }
        let reply = match (result, members.raw("isError")?) {
            (None, _) => "protocol_error",
            (_, Some(failed)) if failed.get() == "true" => "tool_error",
            _ => "result",
        };
        open.finish(
            reply,
            members.raw("structuredContent")?.map(RawValue::get).filter(|_| reply == "result"),
        )?;
        self.decide_input_requests(&members)?;
        let Some(list) = members.raw("tools")?.filter(|list| list.get().starts_with('[')) else {
            return Ok(None);
        };
        let page: Vec<_> = members.required("tools")?;
        let shown = self.server.learn(&page).map_err(Withheld::Unpinned)?;
        if members.get::<String>("nextCursor")?.is_none() {
            self.server.report_unlisted();
        }
        Ok((shown.len() < page.len()).then(|| json::splice(text, list.get(), &json::array(&shown))))
    }
}
