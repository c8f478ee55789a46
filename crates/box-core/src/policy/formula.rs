//! The usual forms of a temporal block, as arithmetic on tallies. Dogwood's own engine rescans its window
//! for each decision, and is left the other forms.

use dogwood_language::temporal_ast::{
    AggExpr, AggExprKind, CmpOp, Condition, ConditionKind, Predicate, Term, WithinSpec,
};

use super::leaf::{Sought, literal, window};
use super::occurrence::Occurrence;
use super::shape::settle;
use super::tally::{Measure, Outlook, Pattern, Tally};

/// Its indices are those of its patterns.
#[derive(Debug)]
pub(super) enum Formula {
    All(Vec<Formula>),
    Not(Box<Formula>),
    /// The anchor has happened, and none of the others after it. With no others, this is `formerly`.
    Since {
        anchor: usize,
        others: Vec<usize>,
    },
    Compare(CmpOp, Number, Number),
}

#[derive(Clone, Debug)]
pub(super) enum Number {
    Literal(i64),
    Context(String),
    Total(usize),
}

struct Compiler<'a> {
    /// Each predicate of the block, in the order of its text.
    sought: &'a [Sought],
    patterns: Vec<Pattern>,
    /// Names that stand for a total.
    bound: Vec<(&'a str, Number)>,
}

fn conjuncts(condition: &Condition) -> Vec<&Condition> {
    match &condition.kind {
        ConditionKind::And { left, right } => [conjuncts(left), conjuncts(right)].concat(),
        _ => vec![condition],
    }
}

fn predicate(condition: &Condition) -> Option<&Predicate> {
    if let ConditionKind::Predicate(predicate) = &condition.kind { Some(predicate) } else { None }
}

impl<'a> Compiler<'a> {
    fn formula(&mut self, condition: &'a Condition) -> Option<Formula> {
        Some(match &condition.kind {
            ConditionKind::And { .. } => self.all(&conjuncts(condition))?,
            ConditionKind::Not { inner } => Formula::Not(self.formula(inner)?.into()),
            ConditionKind::Formerly { within, body } => Formula::Since {
                anchor: self.pattern(predicate(body)?, within, Measure::Latest, None)?,
                others: vec![],
            },
            ConditionKind::Since { left, within, right } => {
                let other = |part: &Condition| match &part.kind {
                    ConditionKind::Not { inner } => {
                        self.pattern(predicate(inner)?, within, Measure::Latest, None)
                    }
                    _ => None,
                };
                let others = conjuncts(left).into_iter().map(other).collect::<Option<_>>()?;
                Formula::Since {
                    others,
                    anchor: self.pattern(predicate(right)?, within, Measure::Latest, None)?,
                }
            }
            // Two fields of the request need not be numbers.
            ConditionKind::Comparison {
                left: Term::ContextField(_), right: Term::ContextField(_), ..
            } => return None,
            ConditionKind::Comparison { op, left, right } => {
                Formula::Compare(*op, self.number(left)?, self.number(right)?)
            }
            ConditionKind::Exists { var, body } => {
                let parts = conjuncts(body);
                let ConditionKind::Comparison { op: CmpOp::Eq, left, right } = &parts[0].kind else {
                    return None;
                };
                let ((Term::Agg(total), Term::Var(name)) | (Term::Var(name), Term::Agg(total))) =
                    (left, right)
                else {
                    return None;
                };
                let total = self.total(total).filter(|_| name == var.name())?;
                self.bound.push((name, total));
                let rest = self.all(&parts[1..]);
                self.bound.pop();
                rest?
            }
            _ => return None,
        })
    }

    fn all(&mut self, parts: &[&'a Condition]) -> Option<Formula> {
        parts.iter().map(|part| self.formula(part)).collect::<Option<_>>().map(Formula::All)
    }

    fn number(&mut self, term: &Term) -> Option<Number> {
        Some(match term {
            Term::Integer(number) => Number::Literal(*number),
            Term::ContextField(path) => Number::Context(path.join(".")),
            Term::Var(name) => self.bound.iter().rfind(|(own, _)| own == name)?.1.clone(),
            Term::Agg(total) => self.total(total)?,
            _ => return None,
        })
    }

    /// What `count_within` and `sum_within` expand to: one row for each event that matches.
    fn total(&mut self, total: &AggExpr) -> Option<Number> {
        let (summed, rows, body) = match &total.kind {
            AggExprKind::Count { for_vars, body } => (None, for_vars, body),
            AggExprKind::Sum { bound_var, for_vars, body } => (Some(bound_var.name()), for_vars, body),
            AggExprKind::Call(_) => return None,
        };
        let ConditionKind::Formerly { within, body } = &body.kind else { return None };
        let [first, second] = conjuncts(body)[..] else { return None };
        let ((ConditionKind::Predicate(event), ConditionKind::Tp { var })
        | (ConditionKind::Tp { var }, ConditionKind::Predicate(event))) = (&first.kind, &second.kind)
        else {
            return None;
        };
        let has_row = |name: &str| rows.iter().any(|row| row.name() == name);
        if !has_row(var.name()) || !summed.is_none_or(|name| has_row(name) && name != var.name()) {
            return None;
        }
        let amount = summed.map(|name| {
            event.args.iter().position(|own| matches!(&own.value, Term::Var(own) if own == name))
        });
        match amount {
            Some(index) => self.pattern(event, within, Measure::Sum(event.args[index?].name.clone()), index),
            None => self.pattern(event, within, Measure::Count, None),
        }
        .map(Number::Total)
    }

    /// `amount` is the place of the argument that is summed.
    fn pattern(
        &mut self,
        event: &Predicate,
        within: &WithinSpec,
        measure: Measure,
        amount: Option<usize>,
    ) -> Option<usize> {
        let mut joined = Vec::new();
        for (index, argument) in event.args.iter().enumerate() {
            match &argument.value {
                _ if ["input", "output"].contains(&argument.name.as_str()) => return None,
                Term::ContextField(path) => joined.push((argument.name.clone(), path.join("."))),
                Term::Wildcard => {}
                other if literal(other).is_some() || amount == Some(index) => {}
                _ => return None,
            }
        }
        let (sought, window) = (self.sought.get(self.patterns.len())?.clone(), window(within));
        self.patterns.push(Pattern { sought, joined, measure, window });
        Some(self.patterns.len() - 1)
    }
}

impl Formula {
    /// `None` if the block has another form.
    pub fn compile(condition: &Condition, sought: &[Sought]) -> Option<(Self, Vec<Pattern>)> {
        let mut compiler = Compiler { sought, patterns: Vec::new(), bound: Vec::new() };
        Some((compiler.formula(condition)?, compiler.patterns))
    }

    /// `None` if that depends on the requests in flight.
    pub fn truth(&self, tallies: &[Tally], request: &impl Occurrence, outlook: Outlook) -> Option<bool> {
        match self {
            Self::All(parts) => settle(parts.iter().map(|part| part.truth(tallies, request, outlook)), false),
            Self::Not(inner) => inner.truth(tallies, request, outlook).map(|truth| !truth),
            Self::Since { anchor, others } => {
                let anchor = tallies[*anchor].read(request, outlook);
                let others = || others.iter().map(|&other| tallies[other].read(request, outlook));
                let holds = anchor.latest.is_some() && others().all(|other| other.latest <= anchor.latest);
                let may_turn = if holds { others().any(|other| other.pending) } else { anchor.pending };
                (!may_turn).then_some(holds)
            }
            Self::Compare(op, left, right) => {
                let range = |number: &Number| number.range(tallies, request, outlook);
                let Some((left, right)) = range(left).zip(range(right)) else { return Some(false) };
                let less = |a: (i64, i64), b: (i64, i64)| (a.1 < b.0 || a.0 >= b.1).then_some(a.1 < b.0);
                let (below, above) = (less(left, right), less(right, left));
                let differs =
                    if below == Some(true) || above == Some(true) { Some(true) } else { below.and(above) };
                match op {
                    CmpOp::Lt => below,
                    CmpOp::Gt => above,
                    CmpOp::NotEq => differs,
                    CmpOp::Ge => below.map(|truth| !truth),
                    CmpOp::Le => above.map(|truth| !truth),
                    CmpOp::Eq => differs.map(|truth| !truth),
                }
            }
        }
    }
}

impl Number {
    /// The least and the most that it could be. Like Dogwood, it saturates.
    fn range(&self, tallies: &[Tally], request: &impl Occurrence, outlook: Outlook) -> Option<(i64, i64)> {
        match self {
            Self::Literal(number) => Some((*number, *number)),
            Self::Context(path) => request.context(path)?.as_int().map(|number| (number, number)),
            Self::Total(tally) => {
                let clamp = |total: i128| total.clamp(i64::MIN.into(), i64::MAX.into()) as i64;
                let (least, most) = tallies[*tally].read(request, outlook).range;
                Some((clamp(least), clamp(most)))
            }
        }
    }
}
