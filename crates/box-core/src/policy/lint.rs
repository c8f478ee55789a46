//! Rules that load, but probably do not mean what they seem to.

use std::cell::Cell;
use std::path::Path;

use dogwood_language::Validator;

use super::shape::{Shape, Test};
use super::{Policy, Rule};
use crate::LoadError;
use crate::event::Kind;
use crate::source::Mistake;

/// How many steps one comparison of two rules may take.
const FUEL: usize = 2000;

impl Policy {
    /// The warnings that are worth a word at every start: each is for a rule that will miss what it is for.
    pub fn alarms(&self) -> Vec<LoadError> {
        let literals = self.leaves.iter().flat_map(|leaf| {
            leaf.sought.iter().flat_map(|sought| &sought.literals).map(|own| (leaf.rule, own))
        });
        let starred = literals
            .filter_map(|(rule, (_, value))| Some((rule, value.as_str().filter(|text| text.contains('*'))?)));
        let warn = |(rule, text): (usize, &str)| {
            self.at(
                rule,
                text,
                Mistake::new(
                    format!("the `*` in \"{text}\" is literal: past events match by equality only"),
                    "write a block for each value",
                ),
            )
        };
        starred.filter_map(warn).collect()
    }

    /// All warnings, with the alarms first.
    pub fn warnings(&self, home: &Path) -> Vec<LoadError> {
        let mut warnings = self.alarms();
        for (index, rule) in self.rules.iter().enumerate().filter(|(_, rule)| !rule.actions.is_empty()) {
            let mistakes = rule
                .literal_mistakes(home)
                .into_iter()
                .chain(self.history_mistakes(index))
                .chain(self.shadow(index));
            warnings.extend(mistakes.filter_map(|(text, mistake)| self.at(index, &text, mistake)));
        }
        if let Some(((file, _), lowered)) =
            self.source.as_ref().zip(self.lowered.as_ref()).filter(|_| !self.names_tools())
        {
            warnings.extend(
                Validator::new()
                    .validate(lowered)
                    .validation_warnings()
                    .map(|warning| super::load::located(file, warning)),
            );
        }
        warnings
    }

    /// At `text` in the rule, or else at its start.
    fn at(&self, rule: usize, text: &str, mistake: Mistake) -> Option<LoadError> {
        let (file, spans) = self.source.as_ref()?;
        let span = spans.get(rule)?.clone();
        Some(mistake.at(file, span.start + file.text[span].find(text).unwrap_or(0)))
    }

    fn history_mistakes(&self, index: usize) -> Vec<(String, Mistake)> {
        let mut mistakes = Vec::new();
        let mut warn =
            |text: &str, cause: &str, fix: &str| mistakes.push((text.into(), Mistake::new(cause, fix)));
        for leaf in self.leaves.iter().filter(|leaf| leaf.rule == index) {
            if leaf.counts && !self.rules[index].forbids() {
                let cause = "this budget is written as a permit, so it limits nothing that a grant or another permit allows";
                warn("temporal", cause, "write a `forbid` that holds once the budget is spent");
            }
            let is_own = |sought: &super::leaf::Sought| {
                sought.action.is_some_and(|action| self.rules[index].actions.contains(&action))
            };
            if leaf
                .sought
                .iter()
                .any(|sought| sought.kind == Kind::Request.name() && (leaf.counts || is_own(sought)))
            {
                warn(
                    "::request",
                    "`::request` also counts denied requests, and this one",
                    "count `::response` or `::granted`",
                );
            }
            if leaf.formula.is_none() {
                let cause = "this form is checked by scanning its window, so decisions slow as that fills";
                warn(
                    "temporal",
                    cause,
                    "use `formerly`, `since`, `count_within` or `sum_within` on plain events, or a short window",
                );
            }
        }
        mistakes
    }

    fn shadow(&self, index: usize) -> Option<(String, Mistake)> {
        let rule = &self.rules[index];
        // A permit that names something also makes it visible or reachable.
        let names = self.leaves.iter().all(|leaf| leaf.rule != index)
            && ["path", "host", "port"].iter().any(|field| !rule.shape.positive_tests(field).is_empty());
        let shadows = |&(place, other): &(usize, &Rule)| {
            let same_effect = other.forbids() == rule.forbids();
            let comparable = if same_effect { rule.forbids() || !names } else { other.forbids() };
            place != index
                && comparable
                && other.covers(rule)
                && (place < index || !same_effect || !rule.covers(other))
        };
        let (_, other) = self.rules.iter().enumerate().find(shadows)?;
        let cause = match (other.forbids(), rule.forbids()) {
            (true, false) => "forbids all that it permits",
            (true, true) => "forbids all that it does",
            (false, _) => "permits all that it does, whatever its conditions",
        };
        Some((
            String::new(),
            Mistake::new(
                format!("the rule `{}` is shadowed: `{}` {cause}", rule.reason.id, other.reason.id),
                "narrow the other rule, or remove this one",
            ),
        ))
    }
}

impl Rule {
    fn literal_mistakes(&self, home: &Path) -> Vec<(String, Mistake)> {
        let (mut mistakes, home) = (Vec::new(), format!("{}/", home.display()));
        self.shape.tests(true, &mut |test, _| {
            let text = test.prefix();
            if test.is_exact() && text.contains('*') {
                mistakes.push((
                    text.into(),
                    Mistake::new(format!("the `*` in \"{text}\" is literal here"), "compare with `like`"),
                ));
            } else if test.field.ends_with("path")
                && test.pieces[1..].iter().any(|piece| piece.contains(&home))
            {
                mistakes.push((
                    home.clone(),
                    Mistake::new(
                        "an absolute home path can never match: such paths start with `~`",
                        "write `~/` in its place",
                    ),
                ));
            }
        });
        let refuted = |part: &&Shape| matches!(part, Shape::Test(test) if test.is_exact() && self.shape.holds(|field| (field == test.field).then_some(test.prefix())) == Some(false));
        if let Some(Shape::Test(Test { field, .. })) = self.shape.conjuncts().into_iter().find(refuted) {
            mistakes.push((
                format!("input.{field}"),
                Mistake::new(
                    format!("the rule can never match: no `{field}` passes all of its tests"),
                    "join the alternatives with `||`",
                ),
            ));
        }
        mistakes
    }

    /// True only if it matches whatever `other` matches.
    fn covers(&self, other: &Self) -> bool {
        !self.asks()
            && other.actions.iter().all(|action| self.actions.contains(action))
            && implies(&other.shape, &self.shape, &Cell::new(FUEL))
    }
}

fn implies(a: &Shape, b: &Shape, fuel: &Cell<usize>) -> bool {
    if fuel.replace(fuel.get().saturating_sub(1)) == 0 {
        return false;
    }
    match (a, b) {
        (_, Shape::All(parts)) => parts.iter().all(|part| implies(a, part, fuel)),
        (Shape::Any(parts), _) => parts.iter().all(|part| implies(part, b, fuel)),
        (Shape::All(parts), _) if parts.iter().any(|part| implies(part, b, fuel)) => true,
        (_, Shape::Any(parts)) => parts.iter().any(|part| implies(a, part, fuel)),
        (Shape::Not(a), Shape::Not(b)) => implies(b, a, fuel),
        (Shape::Test(a), Shape::Test(b)) | (Shape::Number(a, _), Shape::Number(b, _)) => {
            let (first, last) = (a.prefix(), &a.pieces[a.pieces.len() - 1]);
            a.field == b.field
                && match &b.pieces[..] {
                    _ if a.is_exact() => b.holds(first),
                    [start, end] => first.starts_with(start) && last.ends_with(end),
                    _ => a == b,
                }
        }
        (Shape::Opaque(_, a), Shape::Opaque(_, b)) => a == b,
        _ => false,
    }
}
