//! Reads as much of a JSON-RPC message as a decision needs, refusing any that has two readings.

use rmcp::model::{ErrorCode, RequestId};
use serde_json::value::RawValue;

use crate::json::{Members, repeats_a_key};

/// JavaScript would round a larger id, and its reply would then match no request.
const MAX_ID: i64 = (1 << 53) - 1;
const MAX_BATCH: usize = 1000;

/// The methods that act on one thing: each with the parameter that names it, and the policy's field.
const ITEM_METHODS: [(&str, &str, &str); 3] =
    [("tools/call", "name", "tool"), ("prompts/get", "name", "prompt"), ("resources/read", "uri", "uri")];

/// One line or body: a message, or a batch of them.
pub(crate) struct Frame<'a> {
    pub is_batch: bool,
    pub entries: Vec<Entry<'a>>,
}

pub(crate) struct Entry<'a> {
    pub text: &'a str,
    pub id: Option<RequestId>,
    pub message: Result<Message<'a>, Unreadable>,
}

pub(crate) enum Message<'a> {
    /// It is a notification if it has no id.
    Call(Call<'a>),
    /// With no result, it is an error.
    Reply(Option<&'a RawValue>),
}

pub(crate) struct Call<'a> {
    pub method: String,
    /// The policy's field for the tool, prompt or resource, and its value.
    pub item: Option<(&'static str, String)>,
    pub params: Members<'a>,
    pub arguments: Option<&'a RawValue>,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(crate) enum Unreadable {
    #[error("it is not a JSON object")]
    NotJson,
    #[error("a batch must have from 1 to 1,000 messages")]
    BatchSize,
    #[error("it is larger than the limit of 64 MiB")]
    TooLong,
    #[error("it has a carriage return inside it, where some programs would split it")]
    SplitLine,
    #[error("an object in it has the same key twice")]
    Repeated,
    #[error("`{0}` is repeated or is spelled in another case")]
    Ambiguous(&'static str),
    #[error("`{0}` is missing or has the wrong type")]
    Invalid(&'static str),
    #[error("its `uri` has a plainer spelling, which a rule could be meant for. Send that")]
    Respelled,
    #[error("its headers name another method or item than its body does")]
    Disowned,
    #[error("its id is in use, or 10,000 requests are unanswered")]
    IdInUse,
    #[error(
        "its verdict depends on how an earlier call in this batch ends, so this one must be sent by itself"
    )]
    Queued,
}

impl Unreadable {
    pub fn code(&self) -> ErrorCode {
        if *self == Self::NotJson { ErrorCode::PARSE_ERROR } else { ErrorCode::INVALID_REQUEST }
    }
}

pub(crate) fn id(members: &Members, name: &'static str) -> Result<Option<RequestId>, Unreadable> {
    // As a tree, it could take a hundred times its size.
    if members.raw(name)?.is_some_and(|own| own.get().starts_with(['[', '{'])) {
        return Err(Unreadable::Invalid(name));
    }
    match members.get::<serde_json::Value>(name)? {
        None => Ok(None),
        Some(serde_json::Value::String(id)) => Ok(Some(RequestId::String(id.into()))),
        Some(id) => {
            let id = id.as_i64().filter(|id| (-MAX_ID..=MAX_ID).contains(id));
            Ok(Some(RequestId::Number(id.ok_or(Unreadable::Invalid(name))?)))
        }
    }
}

/// Whether a server's URL parser would leave its scheme and path as they are.
fn is_plain(uri: &str) -> bool {
    let place = uri.split(['?', '#']).next().unwrap_or_default();
    let (scheme, rest) = place.split_once(':').unwrap_or(("", place));
    let rest = rest.to_ascii_lowercase().replace("%2f", "/");
    let is_plain_file = rest.starts_with("//") && !rest.starts_with("//localhost/") && !rest.contains('\\');
    uri.trim() == uri
        && !uri.contains(char::is_control)
        && !scheme.contains(char::is_uppercase)
        && box_core::url::unescaped(place).0.eq_ignore_ascii_case(place)
        && !rest.split(['/', '\\']).any(|segment| matches!(segment, "." | ".."))
        && (scheme != "file" || is_plain_file)
}

impl<'a> Frame<'a> {
    pub fn unreadable(fault: Unreadable) -> Self {
        Self { is_batch: false, entries: vec![Entry { text: "", id: None, message: Err(fault) }] }
    }

    /// `is_line` says that its reader ends a message at a line's end.
    pub fn parse(bytes: &'a [u8], is_line: bool) -> Self {
        let Ok(text) = str::from_utf8(bytes.trim_ascii()) else {
            return Self::unreadable(Unreadable::NotJson);
        };
        let split = is_line && memchr::memchr(b'\r', text.as_bytes()).is_some();
        if !text.starts_with('[') {
            return Self { is_batch: false, entries: vec![Entry::parse(text, split)] };
        }
        match serde_json::from_str::<Vec<&RawValue>>(text) {
            Ok(items) if (1..=MAX_BATCH).contains(&items.len()) => Self {
                is_batch: true,
                entries: items.iter().map(|item| Entry::parse(item.get(), split)).collect(),
            },
            Ok(_) => Self::unreadable(Unreadable::BatchSize),
            Err(_) => Self {
                is_batch: false,
                entries: vec![Entry { text, id: None, message: Err(Unreadable::NotJson) }],
            },
        }
    }

    pub fn is_noise(&self) -> bool {
        matches!(self.entries[..], [Entry { message: Err(Unreadable::NotJson), .. }])
    }

    pub fn calls(&self) -> impl Iterator<Item = (&Option<RequestId>, &Call<'a>)> {
        self.entries.iter().filter_map(|entry| match &entry.message {
            Ok(Message::Call(call)) => Some((&entry.id, call)),
            _ => None,
        })
    }
}

impl<'a> Entry<'a> {
    fn parse(text: &'a str, split: bool) -> Self {
        let members = serde_json::from_str::<Members>(text).map_err(|_| Unreadable::NotJson);
        let (members, id) = match members.and_then(|members| Ok((id(&members, "id")?, members))) {
            Ok((id, members)) => (members, id),
            Err(fault) => return Self { text, id: None, message: Err(fault) },
        };
        let read = || {
            if split {
                return Err(Unreadable::SplitLine);
            } else if repeats_a_key(text) {
                return Err(Unreadable::Repeated);
            }
            let (result, error) = (members.raw("result")?, members.raw("error")?);
            let Some(method) = members.get::<String>("method")? else {
                return result.or(error).map(|_| Message::Reply(result)).ok_or(Unreadable::Invalid("method"));
            };
            if result.or(error).is_some() {
                return Err(Unreadable::Ambiguous("method"));
            }
            let params = Members::of(members.raw("params")?)?;
            let item = ITEM_METHODS.iter().find(|(own, ..)| *own == method);
            let item =
                item.map(|(_, parameter, field)| Ok((*field, params.required(parameter)?))).transpose()?;
            if item.as_ref().is_some_and(|(field, uri): &(&str, String)| *field == "uri" && !is_plain(uri)) {
                return Err(Unreadable::Respelled);
            }
            Ok(Message::Call(Call { method, item, arguments: params.get("arguments")?, params }))
        };
        Self { text, id, message: read() }
    }
}

impl Call<'_> {
    pub fn tool(&self) -> Option<&str> {
        self.item.as_ref().filter(|(field, _)| *field == "tool").map(|(_, name)| name.as_str())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_are_read_as_the_server_will_read_them() {
        let line =
            br#"{"id":"a","me\u0074hod":"tools\/call","params":{"name":"\u0073end","arguments":{"name":1}}}"#;
        let frame = Frame::parse(line, true);
        let (id, call) = frame.calls().next().unwrap();
        assert_eq!(
            (id, &*call.method, call.tool()),
            (&Some(RequestId::String("a".into())), "tools/call", Some("send"))
        );
    }

    #[test]
    fn a_message_with_two_readings_is_refused() {
        for (line, fault) in [
            (r#"{"id":1,"method":"ping","method":"tools/call"}"#, Unreadable::Repeated),
            (r#"{"id":1,"result":{},"Method":"tools/call"}"#, Unreadable::Ambiguous("method")),
            (r#"{"id":1,"result":{},"method":"ping"}"#, Unreadable::Ambiguous("method")),
            (
                r#"{"id":1,"method":"tools/call","params":{"name":"a","NAME":"b"}}"#,
                Unreadable::Ambiguous("name"),
            ),
            (
                r#"{"id":1,"method":"tools/call","params":{"name":"a"},"paramſ":{}}"#,
                Unreadable::Ambiguous("params"),
            ),
            (r#"{"id":1,"method":"tools/call","params":{"name":["a"]}}"#, Unreadable::Invalid("name")),
            (r#"{"id":1.0,"method":"ping"}"#, Unreadable::Invalid("id")),
            (r#"{"id":9007199254740993,"method":"ping"}"#, Unreadable::Invalid("id")),
            ("{\"id\":1,\"method\":\"ping\",\"x\":\r{\"method\":\"tools/call\"}\r}", Unreadable::SplitLine),
            (r#"{"id":1,"method":"ping"}{"id":2,"method":"tools/call"}"#, Unreadable::NotJson),
            (r#"[[{"id":1,"method":"tools/call"}]]"#, Unreadable::NotJson),
            ("[]", Unreadable::BatchSize),
            (r#"{"id":[[0]],"method":"ping"}"#, Unreadable::Invalid("id")),
            (
                r#"{"id":1,"method":"resources/read","params":{"uri":"file:///a/../b"}}"#,
                Unreadable::Respelled,
            ),
            (r#"{"id":1,"method":"resources/read","params":{"uri":"FILE:///b"}}"#, Unreadable::Respelled),
            (r#"{"id":1,"method":"resources/read","params":{"uri":"file:///%62"}}"#, Unreadable::Respelled),
        ] {
            let frame = Frame::parse(line.as_bytes(), true);
            assert_eq!(frame.entries[0].message.as_ref().err(), Some(&fault), "{line}");
        }
    }
}
