//! What must hold of the framing for any input. The fuzz target and the seeded tests both call this.

use serde_json::Value;

use crate::lines::{Line, Lines};
use crate::message::{Frame, Message};

/// Whatever is decided and forwarded, an ordinary parser reads as the same call.
pub fn frames(bytes: &[u8]) {
    let mut lines = Lines::new(bytes);
    while let Ok(Some(Line::Whole(line))) = lines.next() {
        assert_eq!(memchr::memchr(b'\n', line), Some(line.len() - 1));
        for entry in Frame::parse(line, true).entries {
            // That parser refuses lone surrogates, huge numbers and deep nesting, which a server is free to do.
            let (Ok(message), Ok(read)) = (entry.message, serde_json::from_str::<Value>(entry.text)) else {
                continue;
            };
            assert_eq!(serde_json::json!(entry.id), read["id"]);
            assert!(!entry.text.contains('\r'));
            let Message::Call(call) = message else {
                assert!(read["method"].is_null());
                continue;
            };
            assert_eq!(read["method"], call.method);
            if let Some((field, item)) = &call.item {
                assert_eq!(read["params"][if *field == "uri" { "uri" } else { "name" }], *item);
            }
            let arguments = call.arguments.and_then(|own| serde_json::from_str(own.get()).ok());
            assert_eq!(arguments.unwrap_or(Value::Null), read["params"]["arguments"]);
        }
    }
}
