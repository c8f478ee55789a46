//! The schemas that policies are validated against, and our events in Dogwood's terms.

use std::collections::BTreeMap;

use dogwood_language::{self as dogwood, PolicySchema, ServiceSchema};

use crate::event::{Action, Event, Fields, Value};

pub(super) const PRINCIPAL: (&str, &str) = ("Box::Agent", "self");
pub(super) const RESOURCE: (&str, &str) = ("Box::Resource", "unused");

pub(super) fn service() -> Result<ServiceSchema, dogwood::Error> {
    ServiceSchema::builder().event_schema_str(include_str!("events.dwschema")).build()
}

/// Label names are identifiers: the configuration has checked that.
pub(super) fn actions(labels: &[String]) -> Result<PolicySchema, dogwood::Error> {
    let fields: Vec<_> = labels.iter().map(|label| format!("\"{label}\": Bool")).collect();
    let schema = include_str!("actions.cedarschema").replacen("LABELS", &fields.join(", "), 1);
    PolicySchema::from_cedarschema_str(&schema)
}

/// The entity type of a field that holds an enumeration.
fn enumeration(action: Action, field: &str) -> Option<&'static str> {
    match (field, action) {
        ("result", _) => Some("Box::FsResponseResult"),
        ("operation", Action::FsRead) => Some("Box::FsReadOperation"),
        ("operation", Action::FsWrite) => Some("Box::FsWriteOperation"),
        ("operation", Action::FsDelete) => Some("Box::FsDeleteOperation"),
        ("operation", Action::FsMove) => Some("Box::FsMoveOperation"),
        _ => None,
    }
}

pub(super) fn record(action: Action, fields: &Fields, labels: &[String]) -> dogwood::Value {
    let convert = |name: &str, value: &Value| match value {
        Value::Bool(value) => dogwood::Value::Bool(*value),
        Value::Int(value) => dogwood::Value::Int(*value),
        Value::Text(text) => match enumeration(action, name) {
            Some(ty) => dogwood::Value::Entity { ty: ty.into(), id: text.to_string() },
            None => dogwood::Value::String(text.to_string()),
        },
        Value::Set(held) if name == "labels" => dogwood::Value::Object(
            labels.iter().map(|l| (l.clone(), dogwood::Value::Bool(held.contains(l)))).collect(),
        ),
        Value::Set(items) => {
            let mut items = items.clone();
            // Past events compare arrays in order, and these are sets.
            items.sort();
            items.dedup();
            dogwood::Value::Array(items.into_iter().map(dogwood::Value::String).collect())
        }
    };
    let members = fields.iter().map(|(name, value)| (name.to_owned(), convert(name, value)));
    dogwood::Value::Object(members.collect::<BTreeMap<_, _>>())
}

/// `time` is in the units of whichever engine gets the event.
pub(super) fn event(event: &Event, time: i64, labels: &[String]) -> dogwood::Event {
    let entity = |(ty, id): (&str, &str)| dogwood::Value::Entity { ty: ty.into(), id: id.into() };
    let input = record(event.action, &event.input, labels);
    let mut builder = dogwood::Event::builder_for(&["Box", "Action"], event.action.name(), event.kind.name())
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
