//! What the decision loop asks of an event.

use std::borrow::Cow;

use cedar_policy::{Entities, EntityUid};

use super::schema;
use crate::event::{Event, Value};

/// A box's events have one principal and one resource. The loop does not count on that, so that it can be
/// checked against Dogwood's corpus.
pub(crate) trait Occurrence {
    fn event(&self) -> &Event;

    /// A field as a temporal block sees it, by a path such as `input.host`.
    fn logged(&self, path: &str) -> Option<Cow<'_, Value>>;

    /// The same, of `context`.
    fn context(&self, path: &str) -> Option<Cow<'_, Value>> {
        self.logged(path).filter(|_| path.starts_with("input."))
    }

    fn for_dogwood(&self, labels: &[String]) -> dogwood_language::Event;

    /// `None` for a box's own.
    fn surroundings(&self) -> Option<&Surroundings> {
        None
    }
}

/// All that Cedar can see of a request, apart from its action and the history.
pub(crate) struct Surroundings {
    /// Equal only where everything but `context.input` is.
    pub key: Value,
    pub principal: EntityUid,
    pub resource: EntityUid,
    pub context: Vec<(String, dogwood_language::Value)>,
    pub entities: Entities,
}

impl Occurrence for Event {
    fn event(&self) -> &Event {
        self
    }

    fn logged(&self, path: &str) -> Option<Cow<'_, Value>> {
        let value = match path.split_once('.').unwrap_or((path, "")) {
            ("input", field) => match field.strip_prefix("labels.").filter(|_| self.action.is_file()) {
                Some(label) => Value::Bool(self.input.has_label(label)),
                None => return self.input.at(field).map(comparable),
            },
            ("output", field) => return self.output.at(field).map(comparable),
            ("requestId", _) => Value::text(self.request.to_string()),
            ("callerPrincipal", _) => Value::Text(schema::PRINCIPAL.1.into()),
            ("callerResource", _) => Value::Text(schema::RESOURCE.1.into()),
            _ => return None,
        };
        Some(Cow::Owned(value))
    }

    fn for_dogwood(&self, labels: &[String]) -> dogwood_language::Event {
        schema::event(self, self.time, labels)
    }
}

/// Two of these are equal just when Dogwood would find the values equal.
fn comparable(value: &Value) -> Cow<'_, Value> {
    match value {
        Value::Bool(_) | Value::Int(_) | Value::Text(_) => Cow::Borrowed(value),
        Value::Fraction(number) => Cow::Owned(Value::Int(number.rounded_up())),
        _ => Cow::Owned(Value::Set(vec![format!("{:?}", schema::plain(value, false))])),
    }
}
