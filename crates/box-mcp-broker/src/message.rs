//! Reads as much of a JSON-RPC message as a decision needs, refusing any that has two readings.

use std::fmt;

use rmcp::model::{ErrorCode, RequestId};
use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

/// JavaScript would round a larger id, and its reply would then match no request.
const MAX_ID: i64 = (1 << 53) - 1;

/// The methods that act on one thing: each with the parameter that names it, and the policy's field.
pub(crate) const ITEM_METHODS: [(&str, &str, &str); 3] =
    [("tools/call", "name", "tool"), ("prompts/get", "name", "prompt"), ("resources/read", "uri", "uri")];

#[derive(Debug, PartialEq)]
pub(crate) enum Message {
    /// It has no id if it is a notification.
    Call {
        id: Option<RequestId>,
        method: String,
        /// The policy's field for the tool, prompt or resource, and its value.
        item: Option<(&'static str, String)>,
    },
    Cancellation(RequestId),
    Reply(Option<RequestId>),
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum Unreadable {
    #[error("it is not a JSON object")]
    NotJson,
    #[error("batches are not implemented in this version of box")]
    Batch,
    #[error("it is larger than the limit of 64 MiB")]
    TooLong,
    #[error("it has a carriage return inside it, where some programs would split it")]
    SplitLine,
    #[error("`{0}` is repeated or is spelled in another case")]
    Ambiguous(&'static str),
    #[error("`{0}` is missing or has the wrong type")]
    Invalid(&'static str),
}

impl Unreadable {
    pub fn code(&self) -> ErrorCode {
        if *self == Self::NotJson { ErrorCode::PARSE_ERROR } else { ErrorCode::INVALID_REQUEST }
    }
}

/// An object's members, repeats included.
struct Members<'a>(Vec<(String, &'a RawValue)>);

impl<'de> Deserialize<'de> for Members<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Collect;
        impl<'de> Visitor<'de> for Collect {
            type Value = Members<'de>;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("an object")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
                std::iter::from_fn(|| map.next_entry().transpose()).collect::<Result<_, _>>().map(Members)
            }
        }
        deserializer.deserialize_map(Collect)
    }
}

impl<'a> Members<'a> {
    /// Parsers differ on which repeat wins, and Go's matches keys in any case.
    fn get<T: Deserialize<'a>>(&self, name: &'static str) -> Result<Option<T>, Unreadable> {
        let upper = name.to_uppercase();
        let mut alike = self.0.iter().filter(|(key, _)| key.to_uppercase() == upper);
        match (alike.next(), alike.next()) {
            (None, _) => Ok(None),
            (Some((key, value)), None) if key == name => {
                serde_json::from_str(value.get()).map_err(|_| Unreadable::Invalid(name))
            }
            _ => Err(Unreadable::Ambiguous(name)),
        }
    }

    fn required<T: Deserialize<'a>>(&self, name: &'static str) -> Result<T, Unreadable> {
        self.get(name)?.ok_or(Unreadable::Invalid(name))
    }

    fn id(&self, name: &'static str) -> Result<Option<RequestId>, Unreadable> {
        match self.get::<serde_json::Value>(name)? {
            None => Ok(None),
            Some(serde_json::Value::String(id)) => Ok(Some(RequestId::String(id.into()))),
            Some(id) => {
                let id = id.as_i64().filter(|id| (-MAX_ID..=MAX_ID).contains(id));
                Ok(Some(RequestId::Number(id.ok_or(Unreadable::Invalid(name))?)))
            }
        }
    }
}

impl Message {
    /// A failure comes with the message's id, where that much could be read.
    pub fn parse(line: &[u8]) -> Result<Self, (Unreadable, Option<RequestId>)> {
        let line = line.trim_ascii();
        let members: Members = serde_json::from_slice(line).map_err(|_| {
            let batch = line.starts_with(b"[") && serde_json::from_slice::<&RawValue>(line).is_ok();
            (if batch { Unreadable::Batch } else { Unreadable::NotJson }, None)
        })?;
        let id = members.id("id").map_err(|fault| (fault, None))?;
        let read = || {
            if line.contains(&b'\r') {
                return Err(Unreadable::SplitLine);
            }
            let Some(method) = members.get::<String>("method")? else {
                let answers = members.0.iter().any(|(key, _)| key == "result" || key == "error");
                return if answers {
                    Ok(Self::Reply(id.clone()))
                } else {
                    Err(Unreadable::Invalid("method"))
                };
            };
            let parameters = || members.required::<Members>("params");
            if method == "notifications/cancelled"
                && id.is_none()
                && let Some(cancelled) = parameters()?.id("requestId")?
            {
                return Ok(Self::Cancellation(cancelled));
            }
            let item = ITEM_METHODS.iter().find(|(own, ..)| *own == method);
            let item = item
                .map(|(_, parameter, field)| Ok((*field, parameters()?.required(parameter)?)))
                .transpose()?;
            Ok(Self::Call { id: id.clone(), method, item })
        };
        read().map_err(|fault| (fault, id))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_are_read_as_the_server_will_read_them() {
        let line =
            br#"{"id":"a","me\u0074hod":"tools\/call","params":{"name":"\u0073end","arguments":{"name":1}}}"#;
        let expected = Message::Call {
            id: Some(RequestId::String("a".into())),
            method: "tools/call".into(),
            item: Some(("tool", "send".into())),
        };
        assert_eq!(Message::parse(line), Ok(expected));
    }

    #[test]
    fn a_message_with_two_readings_is_refused() {
        for (line, fault) in [
            (r#"{"id":1,"method":"ping","method":"tools/call"}"#, Unreadable::Ambiguous("method")),
            (r#"{"id":1,"result":{},"Method":"tools/call"}"#, Unreadable::Ambiguous("method")),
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
            (r#"[{"id":1,"method":"tools/call"}]"#, Unreadable::Batch),
        ] {
            assert_eq!(Message::parse(line.as_bytes()).map_err(|(fault, _)| fault), Err(fault), "{line}");
        }
    }
}
