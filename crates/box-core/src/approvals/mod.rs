//! The third verdict: a question for a person, or for a reviewer that stands in for one.
//!
//! No lock is held while a question waits. Deciding a request that needs an answer only returns the question.
//! Its caller has that asked, and then decides the request afresh with the [`Answers`] in hand.

mod desk;
mod question;
mod review;
mod saved;

use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

pub use self::desk::{Asker, Desk};
pub(crate) use self::question::{Asked, UNMATCHED};
pub use self::question::{Context, Question};
pub use self::review::{INSTRUCTIONS, Reviewer};
pub use self::saved::{SavedRule, Shelves};
use crate::Reason;
use crate::event::{Action, Event};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no pending request `{}`\n  fix: it may have been answered or given up; `box approve` lists the others", crate::text::printable(.0))]
    NotPending(String),
    #[error("there is no saved rule `{}`\n  fix: take an id from `box approve --saved`", crate::text::printable(.0))]
    NotSaved(String),
    #[error("cannot save the rule: {0}")]
    Unsaved(String),
    #[error("cannot use the saved rules: {0}")]
    Io(#[from] std::io::Error),
}

/// Whom a saved rule is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Scope {
    Run,
    Project,
    User,
}

/// What it covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Reach {
    Exact,
    Prefix,
    All,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Answer {
    pub allow: bool,
    /// `None` answers once.
    pub rule: Option<(Scope, Reach)>,
}

/// What has been said about the requests of one action.
#[derive(Clone, Debug, Default)]
pub struct Answers(Arc<Mutex<Vec<Said>>>);

#[derive(Clone, Debug)]
struct Said {
    /// `None` stands for any.
    about: Option<Event>,
    rules: Vec<Reason>,
    /// Why it is not allowed, if it is not.
    refusal: Option<String>,
}

/// Whether an answer about one holds for the other.
fn is_same_act(a: &Event, b: &Event) -> bool {
    let agree = |names: &[&str]| names.iter().all(|name| a.input.get(name) == b.input.get(name));
    match (a.action, b.action) {
        // A shim goes on to start the real program in its own place.
        (Action::ShellSpawn, Action::ShellSpawn) => agree(&["program", "args", "cwd"]),
        (a, b) if a.is_traffic() && b.is_traffic() => agree(&["host", "port"]),
        _ => (a.action, &a.input) == (b.action, &b.input),
    }
}

impl Answers {
    /// For replaying a request that was approved.
    pub(crate) fn yes() -> Self {
        Self(Arc::new(vec![Said { about: None, rules: Vec::new(), refusal: None }].into()))
    }

    pub(crate) fn add(&self, about: &Event, rules: Vec<Reason>, refusal: Option<String>) {
        self.0.lock().push(Said { about: Some(about.clone()), rules, refusal });
    }

    /// `None` if this rule's question has had no answer.
    pub(crate) fn of(&self, request: &Event, rule: &str) -> Option<Result<(), String>> {
        let concerns = |said: &&Said| {
            said.about.as_ref().is_none_or(|about| {
                said.rules.iter().any(|own| own.id == rule) && is_same_act(about, request)
            })
        };
        self.0.lock().iter().find(concerns).map(|said| said.refusal.clone().map_or(Ok(()), Err))
    }

    /// Only what was allowed, of both. A request's answer also holds for the connection that it needs.
    pub fn carry(&self, other: &Self) -> Self {
        let mut all = self.0.lock().clone();
        all.extend(other.0.lock().iter().cloned());
        all.retain(|said| said.refusal.is_none());
        Self(Arc::new(all.into()))
    }

    pub(crate) fn count(&self) -> usize {
        self.0.lock().len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    /// Whether someone has allowed what no rule covers, having been shown its very name.
    pub fn names_its_target(&self) -> bool {
        self.0
            .lock()
            .iter()
            .any(|said| said.refusal.is_none() && said.rules.iter().any(|rule| rule.id == UNMATCHED))
    }
}
