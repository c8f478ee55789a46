//! One `temporal { … }` block: which events it can match, and how far back it looks.

use dogwood_language::TemporalField;
use dogwood_language::temporal_ast::{AggExprKind, CmpOp, Condition, ConditionKind, Predicate, Term};

use crate::event::{Action, Event, Fields, Kind, Value};

/// A past event that a block looks for, with the arguments that are literals.
#[derive(Debug)]
pub(super) struct Sought {
    /// `None` for an action that is never raised.
    pub action: Option<Action>,
    pub kind: String,
    pub literals: Vec<(String, Value)>,
    /// The name of every argument, such as `input.path`.
    pub paths: Vec<String>,
    /// Whether one more such event can only help to permit.
    pub loosens: bool,
}

impl Sought {
    fn new(predicate: &Predicate, loosens: bool) -> Self {
        let literals = predicate.args.iter().filter_map(|argument| {
            let value = match &argument.value {
                Term::Bool(value) => Value::Bool(*value),
                Term::Integer(value) => Value::Int(*value),
                Term::String(text) | Term::Entity { id: text, .. } => Value::text(text),
                _ => return None,
            };
            Some((argument.name.clone(), value))
        });
        Self {
            action: Action::named(predicate.namespace.first().map_or("", String::as_str), &predicate.action),
            paths: predicate.args.iter().map(|argument| argument.name.clone()).collect(),
            kind: predicate.kind.clone(),
            literals: literals.collect(),
            loosens,
        }
    }

    pub fn literal(&self, name: &str) -> Option<&str> {
        self.literals.iter().find(|(own, _)| own == name).and_then(|(_, value)| value.as_str())
    }

    /// The members of `input` or the like that it looks at.
    pub fn members_of<'a>(&'a self, group: &'a str) -> impl Iterator<Item = &'a str> {
        self.paths
            .iter()
            .filter_map(move |path| path.strip_prefix(group)?.strip_prefix('.')?.split('.').next())
    }

    /// False only if an event of this kind, with this event's input, cannot match.
    pub fn may_match_input(&self, event: &Event, kind: Kind) -> bool {
        self.action == Some(event.action)
            && self.kind == kind.name()
            && self.literals.iter().all(|(name, literal)| {
                match (name.strip_prefix("input.labels."), name.strip_prefix("input.")) {
                    (Some(label), _) if event.action.is_file() => {
                        *literal == Value::Bool(event.input.has_label(label))
                    }
                    (_, Some(field)) => event.input.at(field) == Some(literal),
                    (_, None) => true,
                }
            })
    }
}

#[derive(Debug)]
pub(super) struct Leaf {
    pub field: TemporalField,
    /// The index of the rule that it is part of.
    pub rule: usize,
    pub sought: Vec<Sought>,
    /// Whether events that match nothing in [`Self::sought`] leave its value unchanged.
    pub selective: bool,
    /// In seconds. Nested windows add up.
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
            rule,
            sought: Vec::new(),
            selective: true,
            reach: 0,
            fields: Vec::new(),
            request_fields: Vec::new(),
        };
        leaf.study(&field.condition.condition, 0, permits);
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
                self.study(body, reach + within.interval().seconds(), permits);
            }
            ConditionKind::Previous { within, body } => {
                self.selective = false;
                self.study(body, reach + within.interval().seconds(), permits);
            }
            ConditionKind::Since { left, within, right } => {
                self.selective &= needs_predicate(right)
                    && matches!(&left.kind, ConditionKind::Not { inner } if needs_predicate(inner));
                self.study(left, reach + within.interval().seconds(), permits);
                self.study(right, reach + within.interval().seconds(), permits);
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
        if let Term::ContextField(path) = term {
            self.fields.extend(path.iter().cloned());
            self.request_fields.extend(path.iter().cloned());
        }
        term.for_each_operand_agg(&mut |aggregate| match &aggregate.kind {
            AggExprKind::Sum { body, .. } | AggExprKind::Count { body, .. } => {
                self.study(body, reach, permits);
            }
            AggExprKind::Call(_) => self.selective = false,
        });
    }

    /// Changes whenever the events that the history keeps for it do.
    pub fn digest(&self) -> String {
        let sought: Vec<_> =
            self.sought.iter().map(|sought| (sought.action, &sought.kind, &sought.literals)).collect();
        crate::text::sha256_hex(
            &serde_json::to_vec(&(self.selective, self.reach, sought)).unwrap_or_default(),
        )
    }

    pub fn seeks(&self, event: &Event, kind: Kind) -> bool {
        self.sought.iter().any(|sought| sought.may_match_input(event, kind))
    }

    /// A response that was never seen, with the output that counts against the sandbox.
    pub fn presume(&self, response: &Event) -> Option<Event> {
        let counted = |sought: &&Sought| !sought.loosens && sought.may_match_input(response, Kind::Response);
        let mut literals = self.sought.iter().filter(counted).flat_map(|sought| &sought.literals);
        let output = literals.find_map(|(name, value)| {
            let field = ["status", "reply"].into_iter().find(|own| name.strip_prefix("output.") == Some(own));
            Some((field?, value.clone()))
        })?;
        Some(Event { output: Fields::new([output]), ..response.clone() })
    }

    /// Whether the event can change this block's value, now or later.
    pub fn needs(&self, event: &Event) -> bool {
        !self.selective || self.seeks(event, event.kind)
    }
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
