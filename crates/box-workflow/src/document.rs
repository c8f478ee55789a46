//! JSON and YAML as one tree, in which each value knows its place.

use std::collections::{BTreeMap, BTreeSet};

use box_core::{LoadError, SourceFile};
use jsonc_parser::ast;
use jsonc_parser::common::Ranged;
use saphyr_parser::{Event, Parser, ScalarStyle, StrInput};

/// Well past what a valid recipe needs. It bounds the recursion.
const MAX_DEPTH: usize = 64;
/// How much a file's anchors and aliases may stand for together. Each is a copy.
const MAX_COPIED: usize = 1 << 20;

#[derive(Clone)]
pub(crate) struct Value {
    /// Its offset in the file.
    pub at: usize,
    pub shape: Shape,
}

#[derive(Clone)]
pub(crate) enum Shape {
    Null,
    /// Numbers and booleans too, as they were written.
    Text(String),
    List(Vec<Value>),
    Map(Vec<Field>),
}

#[derive(Clone)]
pub(crate) struct Field {
    pub at: usize,
    pub key: String,
    pub value: Value,
}

pub(crate) fn parse(file: &SourceFile) -> Result<Value, LoadError> {
    let is_json = file.path.extension().is_some_and(|own| own == "json");
    let root = if is_json { json(file) } else { Yaml::document(file) }?;
    root.ok_or_else(|| file.error(0, "the recipe is empty", "give it `steps`"))
}

fn map(file: &SourceFile, fields: Vec<Field>) -> Result<Shape, LoadError> {
    let mut seen = BTreeSet::new();
    match fields.iter().find(|field| !seen.insert(&field.key)) {
        Some(again) => {
            Err(file.error(again.at, format!("duplicate key `{}`", again.key), "keep one of the two"))
        }
        None => Ok(Shape::Map(fields)),
    }
}

fn json(file: &SourceFile) -> Result<Option<Value>, LoadError> {
    let options = jsonc_parser::ParseOptions { allow_missing_commas: false, ..Default::default() };
    let parsed = jsonc_parser::parse_to_ast(&file.text, &Default::default(), &options).map_err(|error| {
        file.error(error.range().start, format!("it is not JSON: {}", error.kind()), "correct it")
    })?;
    parsed.value.map(|root| from_json(file, root)).transpose()
}

/// The parser has bounded the depth.
fn from_json(file: &SourceFile, value: ast::Value) -> Result<Value, LoadError> {
    let at = value.start();
    let field = |ast::ObjectProp { name, value }| {
        Ok(Field { at: name.start(), key: name.into_string(), value: from_json(file, value)? })
    };
    let shape = match value {
        ast::Value::NullKeyword(_) => Shape::Null,
        ast::Value::StringLit(text) => Shape::Text(text.value.into()),
        ast::Value::NumberLit(number) => Shape::Text(number.value.into()),
        ast::Value::BooleanLit(truth) => Shape::Text(truth.value.to_string()),
        ast::Value::Array(list) => {
            Shape::List(list.elements.into_iter().map(|own| from_json(file, own)).collect::<Result<_, _>>()?)
        }
        ast::Value::Object(object) => {
            map(file, object.properties.into_iter().map(field).collect::<Result<_, LoadError>>()?)?
        }
    };
    Ok(Value { at, shape })
}

struct Yaml<'a> {
    file: &'a SourceFile,
    parser: Parser<'a, StrInput<'a>>,
    /// The parser counts characters.
    offsets: Vec<usize>,
    anchors: BTreeMap<usize, Value>,
    copied: usize,
}

impl<'a> Yaml<'a> {
    fn document(file: &'a SourceFile) -> Result<Option<Value>, LoadError> {
        let mut yaml = Self {
            file,
            parser: Parser::new_from_str(&file.text),
            offsets: file.text.char_indices().map(|(offset, _)| offset).collect(),
            anchors: BTreeMap::new(),
            copied: 0,
        };
        let root = yaml.value(0)?;
        match root.as_ref().map(|_| yaml.value(0)).transpose()?.flatten() {
            Some(Value { shape: Shape::Null, .. }) | None => Ok(root),
            Some(second) => {
                Err(file.error(second.at, "the file has a second document", "keep one recipe in it"))
            }
        }
    }

    fn next(&mut self) -> Result<(Event<'a>, usize), LoadError> {
        let offset = |index: usize| self.offsets.get(index).copied().unwrap_or(self.file.text.len());
        match self.parser.next_event() {
            None => Ok((Event::StreamEnd, self.file.text.len())),
            Some(Ok((event, span))) => Ok((event, offset(span.start.index()))),
            Some(Err(error)) => Err(self.file.error(
                offset(error.marker().index()),
                format!("it is not YAML: {}", error.info()),
                "correct it. Text with `: ` in it, or that starts with `{{`, needs quotes",
            )),
        }
    }

    /// `None` at the end of a list, a map or the file.
    fn value(&mut self, depth: usize) -> Result<Option<Value>, LoadError> {
        let (at, anchor, shape) = loop {
            let (event, at) = self.next()?;
            match event {
                Event::Nothing | Event::StreamStart | Event::DocumentStart(_) | Event::DocumentEnd => {}
                Event::SequenceEnd | Event::MappingEnd | Event::StreamEnd => return Ok(None),
                _ if depth > MAX_DEPTH => return Err(self.too_deep(at)),
                Event::Alias(anchor) => break (at, 0, self.alias(anchor, at, depth)?),
                Event::Scalar(text, ScalarStyle::Plain, anchor, None)
                    if matches!(&*text, "" | "~" | "null") =>
                {
                    break (at, anchor, Shape::Null);
                }
                Event::Scalar(text, _, anchor, _) => break (at, anchor, Shape::Text(text.into())),
                Event::SequenceStart(anchor, _) => break (at, anchor, Shape::List(self.items(depth)?)),
                Event::MappingStart(anchor, _) => break (at, anchor, self.fields(depth)?),
            }
        };
        let value = Value { at, shape };
        if anchor != 0 {
            self.count_copy(&value, at, depth)?;
            self.anchors.insert(anchor, value.clone());
        }
        Ok(Some(value))
    }

    fn items(&mut self, depth: usize) -> Result<Vec<Value>, LoadError> {
        std::iter::from_fn(|| self.value(depth + 1).transpose()).collect()
    }

    fn fields(&mut self, depth: usize) -> Result<Shape, LoadError> {
        let (mut items, mut fields) = (self.items(depth)?.into_iter(), Vec::new());
        while let Some((Value { at, shape }, value)) = items.next().zip(items.next()) {
            let Shape::Text(key) = shape else {
                return Err(self.file.error(
                    at,
                    "a key must be text",
                    "put quotes around text that starts with `{{`",
                ));
            };
            fields.push(Field { at, key, value });
        }
        map(self.file, fields)
    }

    fn alias(&mut self, anchor: usize, at: usize, depth: usize) -> Result<Shape, LoadError> {
        let Some(target) = self.anchors.get(&anchor).cloned() else {
            return Err(self.file.error(at, "this alias is inside its own anchor", "write the value out"));
        };
        self.count_copy(&target, at, depth).map(|()| target.shape)
    }

    fn count_copy(&mut self, value: &Value, at: usize, depth: usize) -> Result<(), LoadError> {
        let (size, height) = value.measure();
        self.copied += size;
        if self.copied > MAX_COPIED {
            let cause = "its anchors and aliases stand for more than the limit of 1 MiB";
            return Err(self.file.error(at, cause, "use fewer"));
        }
        if depth + height > MAX_DEPTH { Err(self.too_deep(at)) } else { Ok(()) }
    }

    fn too_deep(&self, at: usize) -> LoadError {
        self.file.error(at, format!("it is nested more than {MAX_DEPTH} deep"), "flatten it")
    }
}

impl Value {
    /// Roughly the bytes that it takes, and how deep it goes.
    fn measure(&self) -> (usize, usize) {
        let add = |(size, height): (usize, usize), (key, inner): (usize, &Self)| {
            let (own, below) = inner.measure();
            (size + key + own, height.max(below + 1))
        };
        let empty = (size_of::<Self>(), 0);
        match &self.shape {
            Shape::Null => empty,
            Shape::Text(text) => (empty.0 + text.len(), 0),
            Shape::List(items) => items.iter().map(|item| (0, item)).fold(empty, add),
            Shape::Map(fields) => fields.iter().map(|field| (field.key.len(), &field.value)).fold(empty, add),
        }
    }
}
