//! Any JSON Schema as a Cedar type, and JSON as a value of that type.

use std::collections::BTreeMap;
use std::fmt;

use serde_json::Value as Json;

use crate::event::{Fraction, Value};

/// A schema that expands further than this, as one that refers to itself does, is JSON text from there on.
const MAX_DEPTH: usize = 12;
const MAX_NODES: usize = 4096;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Type {
    Bool,
    Number,
    Text,
    /// What Cedar has no one type for. A string is itself, and anything else is its JSON text.
    Mixed,
    Set(Box<Type>),
    Record(BTreeMap<String, Member>),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Member {
    ty: Type,
    required: bool,
    /// What the server uses if it is left out.
    default: Option<Json>,
}

/// A type, unless only null is allowed, and whether null is.
type Nullable = (Option<Type>, bool);

struct Reader<'a> {
    root: &'a Json,
    /// The references that are being followed.
    open: Vec<&'a str>,
    nodes: usize,
}

impl<'a> Reader<'a> {
    fn read(&mut self, schema: &'a Json, depth: usize) -> Nullable {
        self.nodes += 1;
        if depth > MAX_DEPTH || self.nodes > MAX_NODES {
            return (Some(Type::Mixed), true);
        }
        let mut parts: Vec<_> = self.own(schema, depth).into_iter().collect();
        if let Some(reference) = schema["$ref"].as_str() {
            let target = reference.strip_prefix('#').and_then(|pointer| self.root.pointer(pointer));
            let target = target.filter(|_| !self.open.contains(&reference));
            self.open.push(reference);
            parts.push(target.map_or((Some(Type::Mixed), true), |target| self.read(target, depth + 1)));
            self.open.pop();
        }
        for key in ["allOf", "anyOf", "oneOf"] {
            let each = schema[key].as_array().into_iter().flatten().map(|part| self.read(part, depth + 1));
            parts.extend(each.reduce(if key == "allOf" { both } else { either }));
        }
        let (ty, nullable) = parts.into_iter().reduce(both).unwrap_or((Some(Type::Mixed), true));
        (ty, nullable || schema["nullable"] == true)
    }

    /// What the schema says by itself, if anything.
    fn own(&mut self, schema: &'a Json, depth: usize) -> Option<Nullable> {
        let name_of = |value: &Json| match value {
            Json::Null => "null",
            Json::Bool(_) => "boolean",
            Json::Number(_) => "number",
            Json::String(_) => "string",
            Json::Array(_) | Json::Object(_) => "mixed",
        };
        let names: Vec<_> = match (&schema["type"], &schema["enum"], schema.get("const")) {
            (Json::String(name), ..) => vec![name.as_str()],
            (Json::Array(names), ..) => names.iter().filter_map(Json::as_str).collect(),
            (_, Json::Array(values), _) => values.iter().map(name_of).collect(),
            (.., Some(value)) => vec![name_of(value)],
            _ if schema["properties"].is_object() => vec!["object"],
            _ => Vec::new(),
        };
        let named = |name| match name {
            "null" => (None, true),
            "boolean" => (Some(Type::Bool), false),
            "integer" | "number" => (Some(Type::Number), false),
            "string" => (Some(Type::Text), false),
            "array" => {
                let items = match self.read(&schema["items"], depth + 1) {
                    (Some(ty), false) if schema.get("prefixItems").is_none() => ty,
                    _ => Type::Mixed,
                };
                (Some(Type::Set(items.into())), false)
            }
            "object" => (Some(self.record(schema, depth)), false),
            _ => (Some(Type::Mixed), false),
        };
        names.into_iter().map(named).reduce(either)
    }

    fn record(&mut self, schema: &'a Json, depth: usize) -> Type {
        let Some(properties) = schema["properties"].as_object().filter(|all| !all.is_empty()) else {
            return Type::Mixed;
        };
        let member = |(name, property): (&String, &'a Json)| {
            let (ty, nullable) = self.read(property, depth + 1);
            let ty = ty.unwrap_or(Type::Mixed);
            let listed = schema["required"].as_array().is_some_and(|all| all.iter().any(|own| own == name));
            let default = property.get("default").filter(|default| ty.value(default).is_ok()).cloned();
            (name.clone(), Member { required: listed && (!nullable || ty == Type::Mixed), ty, default })
        };
        Type::Record(properties.iter().map(member).collect())
    }
}

fn either((a, a_null): Nullable, (b, b_null): Nullable) -> Nullable {
    let ty = match (a, b) {
        (Some(a), Some(b)) => Some(a.merge(b, false)),
        (a, b) => a.or(b),
    };
    (ty, a_null || b_null)
}

fn both((a, a_null): Nullable, (b, b_null): Nullable) -> Nullable {
    (a.zip(b).map(|(a, b)| a.merge(b, true)), a_null && b_null)
}

/// Why a value is not of its type. It names the place, and holds no part of the value.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("`{place}` {fault}")]
pub(crate) struct Misfit {
    pub place: String,
    pub fault: &'static str,
}

impl Misfit {
    fn under(self, name: &str) -> Self {
        Self {
            place: if self.place.is_empty() { name.into() } else { format!("{name}.{}", self.place) },
            ..self
        }
    }
}

impl Type {
    pub fn of(schema: &Json) -> Self {
        match (Reader { root: schema, open: Vec::new(), nodes: 0 }).read(schema, 0) {
            (Some(record @ Self::Record(_)), _) => record,
            _ => Self::Record(BTreeMap::new()),
        }
    }

    /// The type of what is both, if `all`, or else of what is either.
    fn merge(self, other: Self, all: bool) -> Self {
        match (self, other) {
            (Self::Mixed, known) | (known, Self::Mixed) if all => known,
            (Self::Set(a), Self::Set(b)) => Self::Set(a.merge(*b, all).into()),
            (Self::Record(mut a), Self::Record(mut b)) => {
                for (name, own) in &mut a {
                    let Some(other) = b.remove(name) else {
                        own.required &= all;
                        own.default = own.default.take().filter(|_| all);
                        continue;
                    };
                    own.ty = std::mem::replace(&mut own.ty, Self::Mixed).merge(other.ty, all);
                    own.required =
                        if all { own.required || other.required } else { own.required && other.required };
                    own.default =
                        own.default.take().filter(|default| all || Some(default) == other.default.as_ref());
                }
                let alone = |own: Member| Member {
                    required: all && own.required,
                    default: own.default.filter(|_| all),
                    ..own
                };
                a.extend(b.into_iter().map(|(name, own)| (name, alone(own))));
                Self::Record(a)
            }
            (a, b) if a == b => a,
            _ => Self::Mixed,
        }
    }

    pub fn member(&self, name: &str) -> Option<&Member> {
        if let Self::Record(members) = self { members.get(name) } else { None }
    }

    /// The same record with only these members.
    pub fn keeping(mut self, wanted: impl Fn(&str) -> bool) -> Self {
        if let Self::Record(members) = &mut self {
            members.retain(|name, _| wanted(name));
        }
        self
    }

    /// A server might read "5" as 5, so what is not of its type is refused and not guessed at.
    pub fn value(&self, json: &Json) -> Result<Value, Misfit> {
        let misfit = |fault| Misfit { place: String::new(), fault };
        Ok(match (self, json) {
            (Self::Bool, Json::Bool(value)) => Value::Bool(*value),
            (Self::Text | Self::Mixed, Json::String(text)) => Value::text(text),
            (Self::Mixed, other) => Value::text(plain(other).to_string()),
            (Self::Number, Json::Number(number)) => match plain(json).as_i64() {
                Some(whole) => Value::Int(whole),
                None => {
                    Value::Fraction(number.as_f64().and_then(Fraction::new).ok_or(misfit("is too large"))?)
                }
            },
            (Self::Set(ty), Json::Array(items)) => {
                Value::List(items.iter().map(|item| ty.value(item)).collect::<Result<_, _>>()?)
            }
            (Self::Record(members), Json::Object(given)) => {
                let mut record = BTreeMap::new();
                for (name, member) in members {
                    // Go's parser would take this other key for the same.
                    let upper = name.to_uppercase();
                    let alike = |key: &String| !members.contains_key(key) && key.to_uppercase() == upper;
                    let value = match given.get(name).or(member.default.as_ref()) {
                        _ if given.keys().any(alike) => Err(misfit("is also spelled in another case")),
                        Some(value) if !value.is_null() || member.required => member.ty.value(value),
                        None if member.required => Err(misfit("is missing")),
                        _ => continue,
                    };
                    record.insert(name.clone(), value.map_err(|misfit| misfit.under(name))?);
                }
                Value::Record(record)
            }
            _ => return Err(misfit("is not of the type that the tool declares")),
        })
    }
}

/// With whole numbers written as such and keys in order, so that one value has one text.
fn plain(json: &Json) -> Json {
    match json {
        Json::Number(number) if number.is_f64() => match number.as_f64() {
            Some(float) if float.fract() == 0.0 && float.abs() < i64::MAX as f64 => (float as i64).into(),
            _ => json.clone(),
        },
        Json::Array(items) => items.iter().map(plain).collect(),
        Json::Object(members) => {
            let sorted: BTreeMap<_, _> = members.iter().collect();
            sorted.into_iter().map(|(name, value)| (name.clone(), plain(value))).collect()
        }
        _ => json.clone(),
    }
}

/// In Cedar's schema syntax.
impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bool => f.write_str("Bool"),
            Self::Number => f.write_str("Long"),
            Self::Text | Self::Mixed => f.write_str("String"),
            Self::Set(items) => write!(f, "Set<{items}>"),
            Self::Record(members) => {
                let member = |(name, Member { ty, required, .. }): (&String, &Member)| {
                    format!("\"{}\"{}: {ty}", name.escape_debug(), if *required { "" } else { "?" })
                };
                write!(f, "{{ {} }}", members.iter().map(member).collect::<Vec<_>>().join(", "))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn of(property: Json) -> Type {
        let node = json!({"properties": {"name": {"type": "string"}, "next": {"$ref": "#/$defs/node"}}, "required": ["name"]});
        Type::of(
            &json!({"type": "object", "properties": {"a": property}, "required": ["a"], "$defs": {"node": node}}),
        )
    }

    #[test]
    fn every_schema_has_a_type() {
        let object = |name: &str| json!({"properties": {"kind": {"const": name}, name: {"type": "number"}}, "required": ["kind", name]});
        for (property, expected) in [
            (json!({"type": "number"}), r#""a": Long"#),
            (json!({"type": ["string", "null"]}), r#""a"?: String"#),
            (json!({"anyOf": [{"type": "boolean"}, {"type": "null"}]}), r#""a"?: Bool"#),
            (json!({"type": ["string", "integer"]}), r#""a": String"#),
            (json!({"enum": [1, 2.5]}), r#""a": Long"#),
            (json!({"type": "array", "items": {"type": "integer"}}), r#""a": Set<Long>"#),
            (json!({"type": "array"}), r#""a": Set<String>"#),
            (json!({"$ref": "#/$defs/node"}), r#""a": { "name": String, "next"?: String }"#),
            (
                json!({"oneOf": [object("x"), object("y")]}),
                r#""a": { "kind": String, "x"?: Long, "y"?: Long }"#,
            ),
            (
                json!({"allOf": [object("x"), object("y")]}),
                r#""a": { "kind": String, "x": Long, "y": Long }"#,
            ),
            (json!({"$ref": "https://example.com/schema"}), r#""a": String"#),
            (json!(true), r#""a": String"#),
        ] {
            assert_eq!(of(property).to_string(), format!("{{ {expected} }}"));
        }
    }

    #[test]
    fn a_schema_that_doubles_at_each_level_is_read_quickly() {
        let level = |n: usize| {
            (n.to_string(), json!({"anyOf": vec![json!({"$ref": format!("#/$defs/{}", n + 1)}); 50]}))
        };
        let schema = json!({"properties": {"a": {"$ref": "#/$defs/0"}}, "$defs": Json::Object((0..50).map(level).collect())});
        assert_eq!(Type::of(&schema).to_string(), r#"{ "a"?: String }"#);
    }

    #[test]
    fn a_value_has_one_reading_or_is_refused() {
        for (property, given, expected) in [
            (json!({"type": "integer"}), json!({"a": 5.0}), Ok(r#"{"a":5}"#)),
            (json!({"type": "number"}), json!({"a": 0.25}), Ok(r#"{"a":0.25}"#)),
            (json!({"type": "boolean", "default": true}), json!({}), Ok(r#"{"a":true}"#)),
            (json!({}), json!({"a": {"z": 1.0, "b": null}}), Ok(r#"{"a":"{\"b\":null,\"z\":1}"}"#)),
            (
                json!({"type": "integer"}),
                json!({"a": "5"}),
                Err("`a` is not of the type that the tool declares"),
            ),
            (json!({"type": "integer"}), json!({"a": 1e30}), Err("`a` is too large")),
            (json!({"type": "integer"}), json!({"a": 1, "A": 2}), Err("`a` is also spelled in another case")),
            (json!({"$ref": "#/$defs/node"}), json!({"a": {}}), Err("`a.name` is missing")),
        ] {
            let value = of(property).value(&given);
            let value = value
                .map(|value| serde_json::to_string(&value).unwrap())
                .map_err(|misfit| misfit.to_string());
            assert_eq!(value.as_deref().map_err(String::as_str), expected);
        }
    }
}
