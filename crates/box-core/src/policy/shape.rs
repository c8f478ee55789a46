//! The shape of a rule's conditions: which fields it reads, and which literals it tests them for.
//!
//! This is for analysis and cache keys. Cedar alone decides.

use serde_json::Value as Json;

/// A test of one input field against a literal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Test {
    pub field: String,
    /// The text between wildcards. `==` has a single piece.
    pub pieces: Vec<String>,
}

impl Test {
    pub fn is_exact(&self) -> bool {
        self.pieces.len() == 1
    }

    /// The text before any wildcard.
    pub fn prefix(&self) -> &str {
        &self.pieces[0]
    }

    pub fn holds<'a>(&self, text: &'a str) -> bool {
        let [first, middle @ .., last] = &self.pieces[..] else { return text == self.prefix() };
        // Comparing with an empty string's dangling pointer is slow on some processors.
        let rest = if first.is_empty() { Some(text) } else { text.strip_prefix(first.as_str()) };
        let rest =
            rest.and_then(|rest| if last.is_empty() { Some(rest) } else { rest.strip_suffix(last.as_str()) });
        let after = |rest: &'a [u8], piece: &String| {
            Some(&rest[memchr::memmem::find(rest, piece.as_bytes())? + piece.len()..])
        };
        rest.and_then(|rest| middle.iter().try_fold(rest.as_bytes(), after)).is_some()
    }
}

/// A part of the context that an expression reads in some other way than a [`Test`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Read {
    Field(String),
    AllInput,
    Output,
}

#[derive(Debug)]
pub(super) enum Shape {
    All(Vec<Shape>),
    Any(Vec<Shape>),
    Not(Box<Shape>),
    Test(Test),
    /// A test against an integer, in decimal. To a cache it is a read of the field.
    Number(Test, Read),
    /// The value of the temporal block with this id.
    Past(String),
    /// With the expression itself.
    Opaque(Vec<Read>, Json),
}

impl Shape {
    /// From a policy in Cedar's JSON form.
    pub fn of_policy(policy: &Json) -> Self {
        let clauses = policy["conditions"].as_array().into_iter().flatten().map(|clause| {
            let body = Self::of(&clause["body"]);
            if clause["kind"] == "unless" { Self::Not(body.into()) } else { body }
        });
        Self::All(clauses.collect())
    }

    fn of(expression: &Json) -> Self {
        Self::recognise(expression).unwrap_or_else(|| {
            let mut reads = Vec::new();
            collect_reads(expression, &mut reads);
            Self::Opaque(reads, expression.clone())
        })
    }

    fn recognise(expression: &Json) -> Option<Self> {
        let (operator, operands) = expression.as_object()?.iter().next()?;
        let (left, right) = (&operands["left"], &operands["right"]);
        let equality = || equals(left, right).or_else(|| equals(right, left));
        Some(match operator.as_str() {
            "Value" if *operands == true => Self::All(Vec::new()),
            "&&" => Self::All(vec![Self::of(left), Self::of(right)]),
            "||" => Self::Any(vec![Self::of(left), Self::of(right)]),
            "!" => Self::Not(Self::of(&operands["arg"]).into()),
            "." if left["Var"] == "context" && operands["attr"].as_str()?.contains("__temporal_") => {
                Self::Past(operands["attr"].as_str()?.into())
            }
            "==" => equality()?,
            "!=" => Self::Not(equality()?.into()),
            "contains" => Self::any_of(right, left)?,
            "in" if right["Set"].is_array() => Self::any_of(left, right)?,
            "like" => {
                let mut pieces = vec![String::new()];
                for element in operands["pattern"].as_array()? {
                    match element["Literal"].as_str() {
                        Some(text) => pieces.last_mut()?.push_str(text),
                        None => pieces.push(String::new()),
                    }
                }
                Self::Test(Test { field: input_field(left)?, pieces })
            }
            _ => return None,
        })
    }

    fn any_of(field: &Json, set: &Json) -> Option<Self> {
        let tests = set["Set"].as_array()?.iter().map(|member| equals(field, member));
        tests.collect::<Option<_>>().map(Self::Any)
    }

    /// Visits each test, with whether its truth can only help the rule to match.
    pub fn tests<'a>(&'a self, positive: bool, visit: &mut impl FnMut(&'a Test, bool)) {
        match self {
            Self::All(parts) | Self::Any(parts) => {
                parts.iter().for_each(|part| part.tests(positive, visit));
            }
            Self::Not(inner) => inner.tests(!positive, visit),
            Self::Test(test) | Self::Number(test, _) => visit(test, positive),
            Self::Past(_) | Self::Opaque(..) => {}
        }
    }

    /// Whether a temporal block's truth helps the rule to match, if that is plain.
    pub fn polarity(&self, block: &str) -> Option<bool> {
        match self {
            Self::All(parts) | Self::Any(parts) => parts.iter().find_map(|part| part.polarity(block)),
            Self::Not(inner) => inner.polarity(block).map(|helps| !helps),
            Self::Past(id) if id == block => Some(true),
            _ => None,
        }
    }

    /// The parts that must all hold.
    pub fn conjuncts(&self) -> Vec<&Self> {
        if let Self::All(parts) = self {
            parts.iter().flat_map(Self::conjuncts).collect()
        } else {
            vec![self]
        }
    }

    pub fn positive_tests(&self, field: &str) -> Vec<&Test> {
        let mut found = Vec::new();
        self.tests(true, &mut |test, positive| {
            if positive && test.field == field {
                found.push(test);
            }
        });
        found
    }

    pub fn reads(&self) -> Vec<&Read> {
        match self {
            Self::All(parts) | Self::Any(parts) => parts.iter().flat_map(Self::reads).collect(),
            Self::Not(inner) => inner.reads(),
            Self::Test(_) | Self::Past(_) => Vec::new(),
            Self::Number(_, read) => vec![read],
            Self::Opaque(reads, _) => reads.iter().collect(),
        }
    }

    /// Whether the conditions hold, if the texts that `known` gives for input fields settle that.
    pub fn holds<'a>(&self, known: impl Fn(&str) -> Option<&'a str>) -> Option<bool> {
        self.truth(&|test| known(&test.field).map(|text| test.holds(text)))
    }

    fn truth(&self, of: &impl Fn(&Test) -> Option<bool>) -> Option<bool> {
        let fold = |parts: &[Self], decisive| settle(parts.iter().map(|part| part.truth(of)), decisive);
        match self {
            Self::All(parts) => fold(parts, false),
            Self::Any(parts) => fold(parts, true),
            Self::Not(inner) => inner.truth(of).map(|truth| !truth),
            Self::Test(test) | Self::Number(test, _) => of(test),
            Self::Past(_) | Self::Opaque(..) => None,
        }
    }
}

/// The `||` of truths that may be unknown if `decisive` is true, and else their `&&`.
pub(super) fn settle(truths: impl Iterator<Item = Option<bool>>, decisive: bool) -> Option<bool> {
    let mut result = Some(!decisive);
    for truth in truths {
        if truth == Some(decisive) {
            return truth;
        }
        result = result.and(truth);
    }
    result
}

fn equals(field: &Json, literal: &Json) -> Option<Shape> {
    let field = input_field(field)?;
    let value = &literal["Value"];
    if let Some(number) = value.as_i64() {
        return Some(Shape::Number(
            Test { field: field.clone(), pieces: vec![number.to_string()] },
            Read::Field(field),
        ));
    }
    // An entity of another type is simply unequal, so its id alone says nothing.
    let text = match value["__entity"]["type"].as_str() {
        Some(ty) if field == "operation" && ty.ends_with("Operation") => &value["__entity"]["id"],
        _ => value,
    };
    Some(Shape::Test(Test { field, pieces: vec![text.as_str()?.to_owned()] }))
}

/// The attributes of an expression of the form `context.a.b`.
fn context_path(expression: &Json) -> Option<Vec<&str>> {
    if expression["Var"] == "context" {
        return Some(Vec::new());
    }
    let access = expression.get(".")?;
    let mut path = context_path(&access["left"])?;
    path.push(access["attr"].as_str()?);
    Some(path)
}

fn input_field(expression: &Json) -> Option<String> {
    match context_path(expression)?[..] {
        ["input", field] => Some(field.to_owned()),
        _ => None,
    }
}

fn collect_reads(expression: &Json, reads: &mut Vec<Read>) {
    let tested = || {
        let has = expression.get("has")?;
        let mut path = context_path(&has["left"])?;
        path.push(has["attr"].as_str()?);
        Some(path)
    };
    if let Some(path) = context_path(expression).or_else(tested) {
        match path[..] {
            [] | ["input"] => reads.push(Read::AllInput),
            ["input", field, ..] => reads.push(Read::Field(field.to_owned())),
            ["output", ..] => reads.push(Read::Output),
            // The value of a temporal block.
            _ => {}
        }
        return;
    }
    match expression {
        Json::Array(items) => items.iter().for_each(|item| collect_reads(item, reads)),
        Json::Object(members) => members.values().for_each(|item| collect_reads(item, reads)),
        _ => {}
    }
}
