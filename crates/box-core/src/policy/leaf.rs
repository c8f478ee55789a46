//! One `temporal { … }` block: which events it can match, and how far back it looks.

use std::sync::Arc;

use dogwood_language::TemporalField;
use dogwood_language::temporal_ast::{
    AggExprKind, CmpOp, Condition, ConditionKind, Predicate, Term, WithinSpec,
};

use super::formula::Formula;
use super::occurrence::Occurrence;
use super::tally::Pattern;
use crate::clock::SECOND;
use crate::event::{Action, Event, Fields, Kind, Value};

/// The fields of a reply that count against the sandbox if it is never seen.
const PRESUMED: [&str; 2] = ["status", "reply"];

/// A past event that a block looks for, with the arguments that are literals.
#[derive(Clone, Debug)]
pub(super) struct Sought {
    /// `None` for an action that is never raised.
    pub action: Option<Action>,
    pub kind: String,
    pub literals: Vec<(String, Value)>,
    /// The name of every argument, such as `input.path`.
    pub paths: Vec<String>,
    /// Those that may have any value, but must have one.
    wildcards: Vec<String>,
    /// Whether one more such event can only help to permit.
    pub loosens: bool,
    /// Whether it is a failure that is looked for and not counted. Nothing waits for that, or presumes it.
    pub unexpected: bool,
}

/// An entity of the box's own is told from others by its id alone.
pub(super) fn literal(term: &Term) -> Option<Value> {
    Some(match term {
        Term::Bool(value) => Value::Bool(*value),
        Term::Integer(value) => Value::Int(*value),
        Term::String(text) => Value::text(text),
        Term::Entity { ty, id } if ty.starts_with("Box::") => Value::text(id),
        _ => return None,
    })
}

impl Sought {
    fn new(predicate: &Predicate, loosens: bool) -> Self {
        let literals = predicate.args.iter().filter_map(|own| Some((own.name.clone(), literal(&own.value)?)));
        let namespace = predicate.namespace.split_last().map_or(String::new(), |(_, path)| path.join("::"));
        Self {
            action: Action::named(&namespace, &predicate.action),
            paths: predicate.args.iter().map(|argument| argument.name.clone()).collect(),
            wildcards: predicate
                .args
                .iter()
                .filter(|own| own.value == Term::Wildcard && own.name.contains('.'))
                .map(|own| own.name.clone())
                .collect(),
            kind: predicate.kind.clone(),
            literals: literals.collect(),
            loosens,
            unexpected: false,
        }
    }

    pub fn literal(&self, name: &str) -> Option<&str> {
        self.literals.iter().find(|(own, _)| own == name).and_then(|(_, value)| value.as_str())
    }

    fn is_failure(&self) -> bool {
        let fails = |(name, value): &(String, Value)| name == "output.status" && value.as_int() >= Some(400);
        self.kind == Kind::Error.name()
            || self.literals.iter().any(fails)
            || self.literal("output.reply").is_some_and(|own| own.ends_with("error"))
    }

    /// The members of `input` or the like that it looks at.
    pub fn members_of<'a>(&'a self, group: &'a str) -> impl Iterator<Item = &'a str> {
        self.paths
            .iter()
            .filter_map(move |path| path.strip_prefix(group)?.strip_prefix('.')?.split('.').next())
    }

    /// False only if an event of this kind, with this event's input, cannot match.
    pub fn may_match_input(&self, event: &Event, kind: Kind) -> bool {
        let agrees = |(name, literal): &(String, Value)| {
            !name.starts_with("input.") || event.logged(name).is_some_and(|own| *own == *literal)
        };
        self.action == Some(event.action) && self.kind == kind.name() && self.literals.iter().all(agrees)
    }

    /// Whether the event has all of its fields and literals. A reply that was never seen may have been any.
    pub fn matches(&self, occurrence: &impl Occurrence) -> bool {
        let event = occurrence.event();
        let presumed = |name: &str| {
            !self.loosens
                && !self.unexpected
                && PRESUMED.iter().any(|own| name.strip_prefix("output.") == Some(own))
                && event.is_unanswered()
        };
        let agrees = |(name, literal): &(String, Value)| {
            occurrence.logged(name).is_some_and(|own| *own == *literal) || presumed(name)
        };
        self.action == Some(event.action)
            && self.kind == event.kind.name()
            && self.literals.iter().all(agrees)
            && self.wildcards.iter().all(|name| occurrence.logged(name).is_some() || presumed(name))
    }
}

#[derive(Debug)]
pub(super) struct Leaf {
    pub field: TemporalField,
    /// Equal for two blocks that mean the same.
    pub key: Arc<str>,
    /// `None` if it is left to Dogwood's own engine.
    pub formula: Option<(Formula, Vec<Pattern>)>,
    /// Whether it has a `count` or a `sum`.
    pub counts: bool,
    /// Whether it looks at the request itself, other than through `context`.
    pub sees_the_present: bool,
    /// The index of the rule that it is part of.
    pub rule: usize,
    pub sought: Vec<Sought>,
    /// Whether events that match nothing in [`Self::sought`] leave its value unchanged.
    pub selective: bool,
    /// In nanoseconds. Nested windows add up.
    pub reach: i64,
    /// Every field name that it uses, of past events or of the request.
    pub fields: Vec<String>,
    /// Those of the request alone, and `tp` if it uses the request's own time point.
    pub request_fields: Vec<String>,
}

impl Leaf {
    /// `permits` is whether the block's truth helps to permit, if that is plain.
    pub fn new(field: &TemporalField, rule: usize, permits: Option<bool>) -> Self {
        let mut leaf = Self {
            field: field.clone(),
            key: format!("{permits:?} {}", dogwood_local_engine::leaf_key(field)).into(),
            formula: None,
            counts: false,
            sees_the_present: false,
            rule,
            sought: Vec::new(),
            selective: true,
            reach: 0,
            fields: Vec::new(),
            request_fields: Vec::new(),
        };
        leaf.study(&field.condition.condition, 0, permits);
        leaf.sought.iter_mut().for_each(|sought| sought.unexpected = !leaf.counts && sought.is_failure());
        leaf.formula = Formula::compile(&field.condition.condition, &leaf.sought);
        leaf.selective |= leaf.formula.is_some();
        leaf
    }

    fn study(&mut self, condition: &Condition, reach: i64, permits: Option<bool>) {
        self.reach = self.reach.max(reach);
        match &condition.kind {
            ConditionKind::And { left, right } | ConditionKind::Or { left, right } => {
                self.study(left, reach, permits);
                self.study(right, reach, permits);
            }
            ConditionKind::Not { inner } => self.study(inner, reach, permits.map(|permits| !permits)),
            ConditionKind::Exists { body, .. } => self.study(body, reach, permits),
            ConditionKind::Formerly { within, body } => {
                self.selective &= needs_predicate(body);
                self.study(body, reach.saturating_add(window(within)), permits);
            }
            ConditionKind::Previous { within, body } => {
                self.selective = false;
                self.study(body, reach.saturating_add(window(within)), permits);
            }
            ConditionKind::Since { left, within, right } => {
                self.selective &= needs_predicate(right)
                    && matches!(&left.kind, ConditionKind::Not { inner } if needs_predicate(inner));
                self.study(left, reach.saturating_add(window(within)), permits);
                self.study(right, reach.saturating_add(window(within)), permits);
            }
            ConditionKind::Predicate(predicate) => {
                self.sought.push(Sought::new(predicate, permits == Some(true)));
                for argument in &predicate.args {
                    self.fields.extend(argument.field_path());
                    self.study_term(&argument.value, reach, None);
                }
            }
            ConditionKind::Comparison { op, left, right } => {
                let grows = match op {
                    CmpOp::Ge | CmpOp::Gt => permits,
                    CmpOp::Le | CmpOp::Lt => permits.map(|permits| !permits),
                    CmpOp::Eq | CmpOp::NotEq => None,
                };
                let plain = |term: &Term| matches!(term, Term::Agg(_));
                self.study_term(left, reach, grows.filter(|_| plain(left)));
                self.study_term(right, reach, grows.filter(|_| plain(right)).map(|grows| !grows));
            }
            ConditionKind::Tp { .. } if reach == 0 => self.request_fields.push("tp".into()),
            ConditionKind::Tp { .. } => {}
            ConditionKind::Call(_) | ConditionKind::SigilRef { .. } | ConditionKind::Refine { .. } => {
                self.selective = false;
            }
        }
    }

    fn study_term(&mut self, term: &Term, reach: i64, permits: Option<bool>) {
        self.sees_the_present |= matches!(term, Term::ScopeField(_) | Term::Array(_));
        if let Term::ContextField(path) = term {
            self.fields.extend(path.iter().cloned());
            self.request_fields.extend(path.iter().cloned());
        }
        term.for_each_operand_agg(&mut |aggregate| match &aggregate.kind {
            AggExprKind::Sum { body, .. } | AggExprKind::Count { body, .. } => {
                self.counts = true;
                self.study(body, reach, permits);
            }
            AggExprKind::Call(_) => self.selective = false,
        });
    }

    pub fn seeks(&self, event: &Event, kind: Kind) -> bool {
        self.sought.iter().any(|sought| sought.may_match_input(event, kind))
    }

    /// Whether the outcome of a request in flight could change its value.
    pub fn awaits(&self, request: &Event) -> bool {
        let ends_as = |sought: &Sought| {
            [Kind::Response, Kind::Error].into_iter().any(|kind| sought.may_match_input(request, kind))
        };
        self.sought.iter().any(|sought| !sought.unexpected && ends_as(sought))
    }

    /// If it is a response that was never seen: that response, with the output that counts against the sandbox.
    pub fn presume(&self, response: &Event) -> Option<Event> {
        if !response.is_unanswered() {
            return None;
        }
        let counted = |sought: &&Sought| {
            !sought.loosens && !sought.unexpected && sought.may_match_input(response, Kind::Response)
        };
        let mut literals = self.sought.iter().filter(counted).flat_map(|sought| &sought.literals);
        let output = literals.find_map(|(name, value)| {
            let field = PRESUMED.into_iter().find(|own| name.strip_prefix("output.") == Some(own));
            Some((field?, value.clone()))
        })?;
        Some(Event { output: Fields::new([output]), ..response.clone() })
    }

    /// Whether the event can change this block's value, now or later.
    pub fn needs(&self, event: &impl Occurrence) -> bool {
        !self.selective || self.sought.iter().any(|sought| sought.matches(event))
    }
}

pub(super) fn window(within: &WithinSpec) -> i64 {
    within.interval().seconds().saturating_mul(SECOND)
}

/// Whether a condition can hold only at an event that one of its predicates matches.
fn needs_predicate(condition: &Condition) -> bool {
    match &condition.kind {
        ConditionKind::Predicate(_) => true,
        ConditionKind::And { left, right } => needs_predicate(left) || needs_predicate(right),
        ConditionKind::Or { left, right } => needs_predicate(left) && needs_predicate(right),
        ConditionKind::Exists { body, .. } => needs_predicate(body),
        _ => false,
    }
}
