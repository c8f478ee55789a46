//! The broker's own `tools/list`, for a client that calls a tool without having listed it.

use std::time::Instant;

use box_core::text::random_hex;
use rmcp::model::{ConstString, ListToolsRequestMethod, RequestId};
use serde_json::value::RawValue;
use serde_json::{Value as Json, json};

use super::Session;
use super::client::PROMPTLY;
use crate::json::Members;
use crate::message::{Frame, Unreadable};

const MAX_PAGES: usize = 256;
/// What each request must carry in a revision that has no `initialize`.
const CONTEXT: [&str; 3] = [
    "io.modelcontextprotocol/protocolVersion",
    "io.modelcontextprotocol/clientInfo",
    "io.modelcontextprotocol/clientCapabilities",
];

pub(super) struct Listing {
    /// The request for the latest page, until it is answered.
    awaited: Option<RequestId>,
    cursor: Option<String>,
    pages: usize,
    /// Once it has ended, whether it was whole.
    ended: Option<bool>,
}

impl Session {
    pub fn needs_listing(&self, frame: &Frame) -> bool {
        frame.calls().any(|(_, call)| call.tool().is_some_and(|tool| self.server.needs_listing(tool)))
    }

    /// The request for the next page, if `frame` needs one. The last one must have had its chance to be answered.
    pub fn next_question(&self, frame: &Frame) -> Option<Vec<u8>> {
        let listing = self.state.lock().listing.take();
        let (cursor, pages) = match listing {
            None if self.needs_listing(frame) => (None, 0),
            None => return None,
            Some(Listing { awaited: None, cursor, pages, ended: None }) if pages < MAX_PAGES => {
                (cursor, pages)
            }
            Some(Listing { ended, .. }) => {
                self.server.end_listing(ended == Some(true));
                return None;
            }
        };
        let given = frame.calls().find_map(|(_, call)| {
            let meta = call.params.raw("_meta").ok()?.filter(|own| own.get().len() <= MAX_META)?;
            serde_json::from_str::<Json>(meta.get()).ok()
        });
        let given = given.unwrap_or_default();
        let context: serde_json::Map<_, _> =
            CONTEXT.iter().filter_map(|&key| Some((key.into(), given.get(key)?.clone()))).collect();
        let context =
            Some(context).filter(|context| !context.is_empty()).map(|context| ("_meta", context.into()));
        let params = context.into_iter().chain(cursor.map(|cursor| ("cursor", Json::from(cursor))));
        let id = RequestId::String(format!("box-{}", random_hex(8)).into());
        let request = json!({"jsonrpc": "2.0", "id": id, "method": ListToolsRequestMethod::VALUE, "params": Json::from_iter(params)});
        self.state.lock().listing =
            Some(Listing { awaited: Some(id), cursor: None, pages: pages + 1, ended: None });
        Some(request.to_string().into())
    }

    pub fn await_listing(&self) {
        let deadline = Instant::now() + PROMPTLY.min(self.server.timeout);
        let waiting =
            |state: &mut super::State| state.listing.as_ref().is_some_and(|own| own.awaited.is_some());
        self.listed.wait_while_until(&mut self.state.lock(), waiting, deadline);
    }

    pub(super) fn abandon_listing(&self) {
        self.conclude_page(None, Some(false));
    }

    /// True if the reply is to the broker's own request.
    pub(super) fn hear_listing(
        &self,
        id: &RequestId,
        result: &Result<Option<&RawValue>, Unreadable>,
    ) -> bool {
        if self.state.lock().listing.as_ref().is_none_or(|own| own.awaited.as_ref() != Some(id)) {
            return false;
        }
        let read = || {
            let members = Members::of(result.clone().ok()?).ok()?;
            let learned = self.server.learn(&members.required::<Vec<_>>("tools").ok()?);
            learned.inspect_err(|error| self.server.say(error)).ok()?;
            members.get::<String>("nextCursor").ok()
        };
        match read() {
            Some(Some(cursor)) => self.conclude_page(Some(cursor), None),
            last => self.conclude_page(None, Some(last.is_some())),
        }
        true
    }

    fn conclude_page(&self, cursor: Option<String>, ended: Option<bool>) {
        if let Some(listing) = &mut self.state.lock().listing {
            *listing = Listing { awaited: None, cursor, pages: listing.pages, ended };
        }
        self.listed.notify_all();
    }
}

/// A larger one is not read, since as a tree it could take a hundred times its size.
const MAX_META: usize = 64 << 10;
