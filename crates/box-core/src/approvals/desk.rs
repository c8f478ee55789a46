//! The questions that are waiting for an answer.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::{Answer, Error, Question, Reviewer, Shelves, review};
use crate::config::Approvals;
use crate::records::Records;

/// More requests than this at once are denied.
const MAX_WAITING: usize = 1500;
/// How much text their questions may hold together.
const MAX_BYTES: usize = 64 << 20;
const MAX_REVIEWS: usize = 4;
/// How often a request looks at whether it is still wanted.
const TICK: Duration = Duration::from_millis(250);

const NOBODY: &str = "It needs approval, and there is nobody to ask. To allow it, run the box on a terminal, keep `box watch` open, \
                      or set `approvals.wait = true` and use `box approve`.";
const LATE: &str = "It needs approval, and nobody answered in time. To allow it, try again and answer, or raise `approvals.timeout`.";
const GIVEN_UP: &str = "It needed approval, and was given up first.";

/// Who can answer for one run.
pub struct Asker {
    pub settings: Approvals,
    pub reviewer: Option<Reviewer>,
    /// Tells the run's client that there is a question, if that has a terminal.
    pub bell: Option<Box<dyn Fn() + Send + Sync>>,
    /// A file that `box watch` keeps locked.
    pub watchers: PathBuf,
    pub records: Arc<Records>,
}

pub struct Desk {
    pub shelves: Shelves,
    /// Oldest first.
    open: Mutex<Vec<Arc<Open>>>,
    reviews: AtomicUsize,
}

struct Open {
    asker: Arc<Asker>,
    bytes: usize,
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    question: Question,
    stage: Stage,
}

#[derive(Clone, PartialEq)]
enum Stage {
    New,
    Reviewing,
    WithPerson,
    Answered(Result<(), String>),
    /// A rule has been saved that answers it.
    Outdated,
}

impl Asker {
    fn has_person(&self) -> bool {
        self.bell.is_some()
            || self.settings.wait
            || File::open(&self.watchers).is_ok_and(|file| file.try_lock().is_err())
    }

    /// An answer that cannot be recorded allows nothing.
    fn record(&self, question: &Question, by: &str, allow: Option<bool>, reason: &str) -> Result<(), String> {
        let answer = allow.map_or("unsure", |allow| if allow { "allow" } else { "deny" });
        self.records.answer(question, by, answer, reason).map_err(|error| error.to_string())
    }
}

impl Open {
    fn is_for(&self, other: &Question) -> bool {
        let State { question: own, stage } = &*self.state.lock();
        !matches!(stage, Stage::Answered(_) | Stage::Outdated)
            && (&own.subject, &own.run, &own.input, &own.rules, &own.context.arguments)
                == (&other.subject, &other.run, &other.input, &other.rules, &other.context.arguments)
            && own.action == other.action
    }

    fn move_to(&self, state: &mut State, stage: Stage) {
        state.stage = stage;
        self.changed.notify_all();
    }
}

impl Desk {
    pub(crate) fn new(shelves: Shelves) -> Self {
        Self { shelves, open: Mutex::default(), reviews: 0.into() }
    }

    fn join(&self, question: Question, asker: &Arc<Asker>) -> Result<Arc<Open>, String> {
        let mut all = self.open.lock();
        let bytes = 3 * question.subject.len() + question.context.arguments.as_ref().map_or(0, String::len);
        let waiting: usize = all.iter().map(|open| open.state.lock().question.waiting).sum();
        if waiting >= MAX_WAITING || all.iter().map(|open| open.bytes).sum::<usize>() + bytes > MAX_BYTES {
            return Err(
                "It needs approval, and too many requests are waiting for that. Try again later.".into()
            );
        }
        let open = all.iter().find(|open| open.is_for(&question)).cloned().unwrap_or_else(|| {
            let state = State { question, stage: Stage::New }.into();
            all.push(Open { asker: asker.clone(), bytes, state, changed: Condvar::new() }.into());
            all[all.len() - 1].clone()
        });
        open.state.lock().question.waiting += 1;
        Ok(open)
    }

    /// Waits for the answer. `None` if the request should simply be decided again, as it should once `changed` holds.
    pub(crate) fn ask(
        self: &Arc<Self>,
        question: Question,
        asker: &Arc<Asker>,
        wanted: &dyn Fn() -> bool,
        changed: &dyn Fn() -> bool,
    ) -> Option<Result<(), String>> {
        let open = match self.join(question, asker) {
            Ok(open) => open,
            Err(refusal) => return Some(Err(refusal)),
        };
        let deadline = Instant::now() + asker.settings.timeout;
        let answer = loop {
            self.advance(&open);
            let mut state = open.state.lock();
            if !matches!(state.stage, Stage::Answered(_) | Stage::Outdated) {
                open.changed.wait_until(&mut state, deadline.min(Instant::now() + TICK));
            }
            let stage = state.stage.clone();
            drop(state);
            match stage {
                _ if !wanted() => break Some(Err(GIVEN_UP.into())),
                Stage::Answered(answer) => break Some(answer),
                Stage::Outdated => break None,
                _ if Instant::now() >= deadline => break Some(Err(LATE.into())),
                _ if changed() => break None,
                _ => {}
            }
        };
        let mut all = self.open.lock();
        let waiting = &mut open.state.lock().question.waiting;
        *waiting -= 1;
        all.retain(|other| *waiting > 0 || !Arc::ptr_eq(other, &open));
        answer
    }

    /// Gives a new question to the reviewer, if that is free, or else to the person.
    fn advance(self: &Arc<Self>, open: &Arc<Open>) {
        let mut state = open.state.lock();
        if state.stage != Stage::New {
            return;
        } else if open.asker.reviewer.is_none() || state.question.human || state.question.review.is_some() {
            let has_person = open.asker.has_person();
            open.move_to(
                &mut state,
                if has_person { Stage::WithPerson } else { Stage::Answered(Err(NOBODY.into())) },
            );
            drop(state);
            return open.asker.bell.iter().for_each(|ring| ring());
        } else if self
            .reviews
            .fetch_update(SeqCst, SeqCst, |count| (count < MAX_REVIEWS).then_some(count + 1))
            .is_err()
        {
            return;
        }
        let (desk, own, question) = (self.clone(), open.clone(), state.question.clone());
        match std::thread::Builder::new().spawn(move || desk.review(&own, &question)) {
            Ok(_) => state.stage = Stage::Reviewing,
            Err(_) => _ = self.reviews.fetch_sub(1, SeqCst),
        }
    }

    fn review(self: Arc<Self>, open: &Open, question: &Question) {
        let asker = &open.asker;
        let (allow, reason) =
            review::read(asker.reviewer.as_ref().map_or(Err("there is none".into()), |reviewer| {
                reviewer(&review::case(question, &asker.records))
            }));
        let stage = match (asker.record(question, "reviewer", allow, &reason), allow) {
            (Err(fault), _) => Stage::Answered(Err(fault)),
            (_, Some(true)) => Stage::Answered(Ok(())),
            (_, Some(false)) => Stage::Answered(Err(format!("The reviewer denied it: {reason}"))),
            (_, None) => Stage::New,
        };
        let mut state = open.state.lock();
        state.question.review = Some(reason);
        if state.stage == Stage::Reviewing {
            open.move_to(&mut state, stage);
        }
        drop(state);
        self.reviews.fetch_sub(1, SeqCst);
        let next = self.open.lock().iter().find(|other| matches!(&*other.state.lock(), State { stage: Stage::New, question } if question.review.is_none())).cloned();
        next.iter().for_each(|next| self.advance(next));
    }

    /// Up to `limit` of those that a person can answer, oldest first, and how many there are.
    pub fn pending(&self, run: Option<&str>, limit: usize) -> (Vec<Question>, usize) {
        let (mut questions, mut count) = (Vec::new(), 0);
        for open in &*self.open.lock() {
            let state = open.state.lock();
            if state.stage == Stage::WithPerson && run.is_none_or(|run| run == state.question.run) {
                questions.extend((count < limit).then(|| state.question.clone()));
                count += 1;
            }
        }
        (questions, count)
    }

    /// A person's answer. Returns the ids of the rules that it has become.
    pub fn answer(&self, id: &str, Answer { allow, rule }: Answer) -> Result<Vec<String>, Error> {
        let all = self.open.lock().clone();
        let open = all
            .iter()
            .find(|open| open.state.lock().question.id == id)
            .ok_or_else(|| Error::NotPending(id.into()))?;
        let mut state = open.state.lock();
        if state.stage != Stage::WithPerson || state.question.waiting == 0 {
            return Err(Error::NotPending(id.into()));
        }
        let saved = rule.map_or(Ok(Vec::new()), |(scope, reach)| {
            self.shelves.save(&state.question, allow, scope, reach)
        })?;
        let recorded = open.asker.record(
            &state.question,
            "person",
            Some(allow),
            &if saved.is_empty() { "once".into() } else { saved.join(", ") },
        );
        open.move_to(
            &mut state,
            Stage::Answered(recorded.and(allow.then_some(()).ok_or("A person denied it.".into()))),
        );
        drop(state);
        for other in all.iter().filter(|_| !saved.is_empty()) {
            let question = other.state.lock().question.clone();
            if question
                .rules
                .iter()
                .any(|rule| self.shelves.answer(&question.request(), &question.run, &rule.id).is_some())
            {
                let mut state = other.state.lock();
                let stage = if matches!(state.stage, Stage::Answered(_)) {
                    state.stage.clone()
                } else {
                    Stage::Outdated
                };
                other.move_to(&mut state, stage);
            }
        }
        Ok(saved)
    }
}
