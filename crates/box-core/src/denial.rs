//! Why a request was refused, in the words that the agent and the person read.

use std::borrow::Cow;
use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::approvals::Asked;
use crate::event::{Event, Value};
use crate::text::{clip, printable};

/// A rule that refuses, by its id and its description.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reason {
    pub id: Cow<'static, str>,
    pub description: Option<Cow<'static, str>>,
}

impl Reason {
    pub fn new(id: &'static str, description: impl Into<Cow<'static, str>>) -> Self {
        Self { id: id.into(), description: Some(description.into()) }
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Cause {
    Forbidden {
        /// Never empty.
        reasons: Vec<Reason>,
        /// Whether one of them is not the policy's.
        fixed: bool,
    },
    NoPermit {
        remedy: &'static str,
    },
    Asks(Box<Asked>),
    Fault(String),
}

/// A past event that a verdict rests on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Witness {
    pub time: Timestamp,
    /// Such as `fs:read::response`.
    pub event: String,
    pub subject: String,
    pub run: Option<String>,
}

impl Witness {
    pub fn new(Event { action, kind, input, .. }: &Event, time: Timestamp) -> Self {
        let run = input.get("run").and_then(Value::as_str).filter(|_| !action.is_tool()).map(String::from);
        Self {
            time,
            event: format!("{}::{}", action.name(), kind.name()),
            subject: clip(&input.subject(*action), 1024).into(),
            run,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Denial {
    pub(crate) subject: String,
    pub(crate) cause: Cause,
    pub(crate) because: Vec<Witness>,
    /// The seconds after which it would be permitted, if waiting will help.
    pub retry_after: Option<u64>,
    /// Whether it is a question that has yet to be asked, and so has left no trace.
    pub(crate) open: bool,
}

impl Denial {
    pub(crate) fn new(subject: String, cause: Cause) -> Self {
        Self { subject, cause, because: Vec::new(), retry_after: None, open: false }
    }

    pub(crate) fn fault(subject: String, cause: impl Into<String>) -> Self {
        Self::new(subject, Cause::Fault(cause.into()))
    }

    /// Whether it must be given to [`crate::Actor::ask`].
    pub fn is_question(&self) -> bool {
        self.open
    }

    pub(crate) fn verdict(&self) -> &'static str {
        if matches!(self.cause, Cause::Asks(_)) { "ask" } else { "deny" }
    }

    /// The id of the first rule that refused.
    pub fn rule(&self) -> &str {
        match &self.cause {
            Cause::Forbidden { reasons, .. } => &reasons[0].id,
            Cause::Asks(asked) => &asked.rules[0].id,
            Cause::NoPermit { .. } => "default-deny",
            Cause::Fault(_) => "fault",
        }
    }
}

impl fmt::Display for Denial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |reasons: &[Reason]| {
            let each = reasons.iter().map(|Reason { id, description }| match description {
                Some(description) => format!("[policy: {id}]: {description}"),
                None => format!("[policy: {id}]."),
            });
            each.collect::<Vec<_>>().join("; ")
        };
        let tail = match &self.cause {
            Cause::Forbidden { reasons, .. } => list(reasons),
            Cause::Asks(asked) => format!("{} It needs approval.", list(&asked.rules)),
            Cause::NoPermit { remedy } => {
                format!("[default-deny]: No permit policy matched this request. {remedy}")
            }
            Cause::Fault(cause) => {
                format!("because the request could not be evaluated. Cause: {cause}")
            }
        };
        let subject = printable(&self.subject);
        let message =
            format!("policy denied this operation on '{}' {}", clip(&subject, 1024), printable(&tail));
        f.write_str(&clip(&message, 4096))
    }
}

impl std::error::Error for Denial {}
