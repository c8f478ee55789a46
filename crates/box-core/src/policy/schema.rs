//! The schemas that policies are validated against, and our events in Dogwood's terms.

use std::collections::BTreeMap;

use dogwood_language::{self as dogwood, PolicySchema, ServiceSchema};

use serde_json::Value as Json;

use crate::event::{Action, Event, Fields, Fraction, Value};
use crate::mcp::Type;

pub(super) const PRINCIPAL: (&str, &str) = ("Box::Agent", "self");
pub(super) const RESOURCE: (&str, &str) = ("Box::Resource", "unused");

pub(super) const EVENTS: &str = include_str!("events.dwschema");

/// A tool's namespace, its name as it is written between quotes, and its definition.
pub(super) type Declared<'a> = (String, String, &'a Json);

pub(super) fn service() -> Result<ServiceSchema, dogwood::Error> {
    ServiceSchema::builder().event_schema_str(EVENTS).build()
}

/// Label names are identifiers: the configuration has checked that.
pub(super) fn actions_text(labels: &[String], tools: &[Declared]) -> String {
    let fields: Vec<_> = labels.iter().map(|label| format!("\"{label}\": Bool")).collect();
    let mut schema = include_str!("actions.cedarschema").replacen("LABELS", &fields.join(", "), 1);
    for server in tools.chunk_by(|a, b| a.0 == b.0) {
        schema += &format!("\nnamespace {} {{\n", server[0].0);
        for (_, name, definition) in server {
            let [input, structured] = ["inputSchema", "outputSchema"].map(|key| Type::of(&definition[key]));
            let output = format!("{{ \"reply\": String, \"structured\"?: {structured} }}");
            schema += &format!(
                "  action \"{name}\" appliesTo {{\n    principal: Box::Agent, resource: Box::Resource,\n    \
                 context: {{ \"input\": {input}, \"output\"?: {output} }}\n  }};\n"
            );
        }
        schema += "}\n";
    }
    schema
}

pub(super) fn actions(labels: &[String], tools: &[Declared]) -> Result<PolicySchema, dogwood::Error> {
    PolicySchema::from_cedarschema_str(&actions_text(labels, tools))
}

/// The entity type of a field that holds an enumeration.
fn enumeration(action: Action, field: &str) -> Option<&'static str> {
    match (field, action) {
        (_, Action::Tool(_)) => None,
        ("result", _) => Some("Box::FsResponseResult"),
        ("operation", Action::FsRead) => Some("Box::FsReadOperation"),
        ("operation", Action::FsWrite) => Some("Box::FsWriteOperation"),
        ("operation", Action::FsDelete) => Some("Box::FsDeleteOperation"),
        ("operation", Action::FsMove) => Some("Box::FsMoveOperation"),
        _ => None,
    }
}

pub(super) fn record(action: Action, fields: &Fields, labels: &[String]) -> dogwood::Value {
    let convert = |name: &str, value: &Value| match (value, enumeration(action, name)) {
        (Value::Text(id), Some(ty)) => dogwood::Value::Entity { ty: ty.into(), id: id.to_string() },
        (Value::Set(held), _) if name == "labels" && action.is_file() => dogwood::Value::Object(
            labels.iter().map(|l| (l.clone(), dogwood::Value::Bool(held.contains(l)))).collect(),
        ),
        _ => plain(value, false),
    };
    let members = fields.iter().map(|(name, value)| (name.to_owned(), convert(name, value)));
    dogwood::Value::Object(members.collect::<BTreeMap<_, _>>())
}

/// A tool's arguments with each number in the units of a [`Fraction`]. `None` if one is too large for that.
pub(super) fn record_in_small_units(fields: &Fields) -> Option<dogwood::Value> {
    fn fits(value: &Value) -> bool {
        match value {
            Value::Int(number) => number.checked_mul(Fraction::UNITS).is_some(),
            Value::List(items) => items.iter().all(fits),
            Value::Record(members) => members.values().all(fits),
            _ => true,
        }
    }
    let members =
        fields.iter().map(|(name, value)| fits(value).then(|| (name.to_owned(), plain(value, true))));
    members.collect::<Option<_>>().map(dogwood::Value::Object)
}

pub(super) fn plain(value: &Value, small_units: bool) -> dogwood::Value {
    // Past events compare arrays in order, and these are sets.
    let set = |mut items: Vec<dogwood::Value>| {
        items.sort_by_cached_key(|item| format!("{item:?}"));
        items.dedup();
        dogwood::Value::Array(items)
    };
    match value {
        Value::Bool(value) => dogwood::Value::Bool(*value),
        Value::Int(number) => {
            dogwood::Value::Int(if small_units { number * Fraction::UNITS } else { *number })
        }
        Value::Fraction(number) => {
            dogwood::Value::Int(if small_units { number.0 } else { number.rounded_up() })
        }
        Value::Text(text) => dogwood::Value::String(text.to_string()),
        Value::Set(items) => set(items.iter().cloned().map(dogwood::Value::String).collect()),
        Value::List(items) => set(items.iter().map(|item| plain(item, small_units)).collect()),
        Value::Record(members) => dogwood::Value::Object(
            members.iter().map(|(name, own)| (name.clone(), plain(own, small_units))).collect(),
        ),
    }
}

/// `time` is in the units of whichever engine gets the event.
pub(super) fn event(event: &Event, time: i64, labels: &[String]) -> dogwood::Event {
    let entity = |(ty, id): (&str, &str)| dogwood::Value::Entity { ty: ty.into(), id: id.into() };
    let input = record(event.action, &event.input, labels);
    let (namespace, id) = event.action.qualified();
    let mut builder = dogwood::Event::builder_for(&[namespace, "Action"], id, event.kind.name())
        .timestamp(time)
        .principal_for(PRINCIPAL.0, PRINCIPAL.1)
        .resource_for(RESOURCE.0, RESOURCE.1)
        .logged_field("callerPrincipal", entity(PRINCIPAL))
        .logged_field("callerResource", entity(RESOURCE))
        .logged_field("requestId", dogwood::Value::String(event.request.to_string()))
        .logged_field("input", input.clone())
        .request_context_field("input", input);
    if !event.output.is_empty() {
        builder = builder.logged_field("output", record(event.action, &event.output, labels));
    }
    builder.build()
}
