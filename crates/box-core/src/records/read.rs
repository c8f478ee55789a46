//! The records as what was asked for, decided and done.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::Path;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use memchr::memmem::Finder;
use serde::Deserialize;

use super::files::{Part, parts};
use super::{FORMAT, MAX_FOLDED};
use crate::config::Overrides;
use crate::denial::Witness;
use crate::event::{Action, Event, Fields, Kind, Outcome, Value};

/// How many of a run's latest decisions wait for their outcome.
const MAX_OPEN: usize = 1 << 16;
/// No more repeats of one decision are given back.
const MAX_REPEATS: u64 = 100_000;
/// The files' times are the wall's, which may have been set since.
const SLACK: SignedDuration = SignedDuration::from_hours(48);

#[derive(Deserialize)]
pub(super) struct Header<'a> {
    pub run: &'a str,
    pub kind: &'a str,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Line {
    v: u32,
    time: Timestamp,
    kind: String,
    action: String,
    subject: String,
    verdict: String,
    rule: String,
    reason: String,
    enforced: Option<bool>,
    because: Vec<Witness>,
    retry_after: Option<u64>,
    request: String,
    at: String,
    count: u64,
    source: Option<Value>,
    operation: Option<Value>,
    input: Fields,
    output: Fields,
}

/// One recorded decision, and how its action ended.
#[derive(Clone)]
pub(crate) struct Act {
    pub time: Timestamp,
    pub run: Arc<str>,
    /// The grants that its run's command line added.
    pub flags: Option<Arc<Overrides>>,
    pub request: Event,
    pub subject: String,
    pub rule: String,
    /// `None` for a permit.
    pub refusal: Option<Refusal>,
    pub outcome: Option<Event>,
    /// If it is one of several that were folded: how early they may have begun. Else the greatest time.
    pub guessed_from: i64,
}

#[derive(Clone)]
pub(crate) struct Refusal {
    pub reason: String,
    pub enforced: bool,
    pub because: Vec<Witness>,
    pub retry_after: Option<u64>,
}

impl Act {
    pub fn went_ahead(&self) -> bool {
        self.refusal.as_ref().is_none_or(|refusal| !refusal.enforced)
    }

    pub fn events(&self) -> impl Iterator<Item = Event> {
        let granted = self.went_ahead().then(|| Event { kind: Kind::Granted, ..self.request.clone() });
        [self.request.clone()].into_iter().chain(granted).chain(self.outcome.clone())
    }

    /// Gives it the outcome that is implied where none is recorded. In a `live` run that may still come.
    fn conclude(mut self, live: bool) -> Self {
        let Event { action, input, .. } = &self.request;
        let opens = matches!(
            input.get("operation").and_then(Value::as_str),
            Some("read_content" | "enumerate" | "write_content")
        );
        let implied = match action {
            _ if self.outcome.is_some() || !self.went_ahead() => None,
            _ if action.is_file() => Some(if opens { Outcome::DescriptorIssued } else { Outcome::Completed }),
            _ => (!live && action.is_message() && self.request.responds()).then_some(Outcome::Happened),
        };
        if let Some((kind, output)) = implied.map(|outcome| outcome.event(*action)) {
            self.outcome = Some(Event { kind, output, ..self.request.clone() });
        }
        self
    }
}

/// Which acts are wanted. It spares the parsing of other lines, and may let some of them by.
pub(crate) enum Only {
    All,
    Denials,
    Actions(Vec<Action>),
}

impl Only {
    fn marks(&self) -> Vec<Finder<'static>> {
        let marks = match self {
            Self::All => vec![String::new()],
            Self::Denials => vec!["\"verdict\":\"deny\"".into()],
            Self::Actions(actions) => {
                actions.iter().map(|action| format!("\"action\":{}", serde_json::json!(action))).collect()
            }
        };
        marks.iter().map(|mark| Finder::new(mark).into_owned()).collect()
    }
}

/// Visits the acts of every run that may have any from `start` on, in no order.
pub(crate) fn acts(directory: &Path, start: i64, only: &Only, mut visit: impl FnMut(Act)) -> io::Result<()> {
    let start = Timestamp::from_nanosecond(start.into()).ok().and_then(|start| start.checked_sub(SLACK).ok());
    let parts = parts(directory)?;
    let mut runs =
        parts.chunk_by(|a, b| a.run == b.run).filter(|run| run.iter().any(|part| part.modified() >= start));
    runs.try_for_each(|run| acts_of(run, only, &mut visit))
}

/// `parts` are those of one run, in order. A damaged line is left out.
pub(crate) fn acts_of(parts: &[Part], only: &Only, mut visit: impl FnMut(Act)) -> io::Result<()> {
    let Some(run) = parts.first().map(|part| Arc::<str>::from(&*part.run)) else { return Ok(()) };
    let live = parts.iter().any(Part::is_live);
    let killed = !live
        && !parts.last().is_some_and(|last| last.tail().last().is_some_and(|line| line["kind"] == "end"));
    let (mut open, mut flags) = (BTreeMap::<i64, Act>::new(), None);
    let (mut folded, mut files) = (HashMap::<_, (usize, Act)>::new(), 0);
    let marks = only.marks();
    let mut take = |text: &[u8]| {
        marks.iter().find_map(|mark| mark.find(text))?;
        let line = serde_json::from_slice::<Line>(text).ok().filter(|line| line.v <= FORMAT)?;
        if line.kind == "flags" {
            flags = serde_json::from_slice(text).ok().map(Arc::new);
        }
        let action = Action::try_from(line.action).ok()?;
        match &*line.kind {
            "decision" => {
                let time = line.request.parse().ok()?;
                let [source, operation] = ["source", "operation"].map(|name| line.input.get(name).cloned());
                // A run that was killed has lost its counts of repeats.
                let guessed_from =
                    if killed && action.is_file() && !line.input.is_labelled() { i64::MIN } else { i64::MAX };
                let Line { reason, because, retry_after, input, .. } = line;
                let refusal = (line.verdict == "deny").then(|| Refusal {
                    reason,
                    enforced: line.enforced != Some(false),
                    because,
                    retry_after,
                });
                let request = Event {
                    time,
                    kind: Kind::Request,
                    action,
                    request: time,
                    input,
                    output: Fields::default(),
                };
                let (run, flags, subject, rule) = (run.clone(), flags.clone(), line.subject, line.rule);
                let act = Act {
                    time: line.time,
                    run,
                    flags,
                    request,
                    subject,
                    rule,
                    refusal,
                    outcome: None,
                    guessed_from,
                };
                if action.is_file() {
                    // The writer folds only its latest.
                    files += 1;
                    if folded.len() > 4 * MAX_FOLDED {
                        folded.retain(|_, (place, _)| files - *place <= 2 * MAX_FOLDED);
                    }
                    folded.insert(
                        (action, act.subject.clone(), act.rule.clone(), source, operation),
                        (files, act.clone()),
                    );
                }
                if act.went_ahead() && !matches!(only, Only::Denials) {
                    open.insert(time, act);
                } else {
                    visit(act);
                }
                if open.len() > MAX_OPEN {
                    (0..MAX_OPEN / 2)
                        .filter_map(|_| open.pop_first())
                        .for_each(|(_, act)| visit(act.conclude(live)));
                }
            }
            "repeats" => {
                let (_, first) =
                    folded.remove(&(action, line.subject, line.rule, line.source, line.operation))?;
                let latest: i64 = line.at.parse().ok()?;
                // Only the last one's time is known, so the others are spread evenly.
                let count = line.count.clamp(1, MAX_REPEATS) as i64;
                let guessed_from =
                    if count > 1 { first.request.time.min(first.guessed_from) } else { first.guessed_from };
                for time in (0..count).map(|before| latest - before * ((latest - first.request.time) / count))
                {
                    let request = Event { time, request: time, ..first.request.clone() };
                    visit(Act { request, guessed_from, ..first.clone() }.conclude(live));
                }
            }
            "control" => {}
            kind => {
                let mut act = open.remove(&line.request.parse().ok()?)?;
                let kind = if kind == "error" { Kind::Error } else { Kind::Response };
                act.outcome = Some(Event {
                    time: line.at.parse().ok()?,
                    kind,
                    output: line.output,
                    ..act.request.clone()
                });
                visit(act);
            }
        }
        Some(())
    };
    parts.iter().try_for_each(|part| part.each_line(|line| take(line).unwrap_or_default()).map(drop))?;
    open.into_values().for_each(|act| visit(act.conclude(live)));
    Ok(())
}
