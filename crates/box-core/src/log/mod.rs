//! The one ordered event log of a box, which decides each request with its history in view.

mod actor;
mod asking;
mod permit;
mod turn;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::thread::ThreadId;

use parking_lot::{Condvar, Mutex, RwLock};

pub use self::actor::Actor;
pub use self::permit::{Permit, Unwritten};
pub(crate) use self::turn::{Pending, Permitter, Turn};
use crate::approvals::{Desk, Shelves};
use crate::clock::Clock;
use crate::config::Config;
use crate::event::Event;
use crate::history::{History, HistoryError, Ledger, fill};
use crate::policy::{Engine, Policy};
use crate::records::{RecordError, Records, files};

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error(transparent)]
    History(#[from] HistoryError),
    #[error(transparent)]
    Record(#[from] RecordError),
    #[error("cannot prepare the policy's temporal rules: {0}")]
    Temporal(#[from] dogwood_language::Error),
}

pub struct EventLog {
    /// The box's private directory. `None` if nothing is to be stored.
    private: Option<PathBuf>,
    /// The engine's, for those who do not need the log itself.
    policy: RwLock<Arc<Policy>>,
    state: Mutex<State>,
    /// Signalled when a flight has ended, or the rules have changed.
    landed: Condvar,
    /// How many events this supervisor has added to the history.
    remembered: AtomicU64,
    /// How many times the rules have changed.
    edition: AtomicU64,
    runs: Mutex<Vec<Weak<Records>>>,
    /// `None` where saved answers do not count either.
    desk: Option<Arc<Desk>>,
}

struct State {
    engine: Engine,
    history: History,
    /// Whether the engine has been given the history.
    replayed: bool,
    ledger: Ledger,
    clock: Clock,
    /// Set once the history has missed an event. Nothing is permitted after that.
    fault: Option<String>,
    flights: Vec<Flight>,
}

/// A request under a budget that is permitted, and has no outcome yet.
struct Flight {
    request: Event,
    /// The thread that is performing it, if it is on a file.
    thread: Option<ThreadId>,
    /// The time of the response that stands in the history until the real one.
    stand_in: Option<i64>,
}

impl EventLog {
    fn new(
        private: Option<&Path>,
        history: History,
        ledger: Ledger,
        clock: Clock,
    ) -> Result<Self, OpenError> {
        let policy = Arc::<Policy>::default();
        let engine = Engine::new(policy.clone())?;
        let state =
            State { engine, history, replayed: false, ledger, clock, fault: None, flights: Vec::new() }
                .into();
        let (landed, remembered, edition, runs) = Default::default();
        Ok(Self {
            private: private.map(Into::into),
            policy: policy.into(),
            state,
            landed,
            remembered,
            edition,
            runs,
            desk: None,
        })
    }

    fn with_desk(self, config: &Config) -> Self {
        Self { desk: Some(Desk::new(Shelves::new(config)).into()), ..self }
    }

    pub fn desk(&self) -> Option<&Desk> {
        self.desk.as_deref()
    }

    /// The box's own log. Also returns a notice for each new rule whose past the records cannot give.
    pub fn open(policy: Policy, config: &Config) -> Result<(Self, Vec<String>), OpenError> {
        let private = config.private();
        let ledger = Ledger::read(&private)?;
        let clock = Clock::resume(ledger.clock.as_ref());
        let log = Self::new(Some(&private), History::at(&private), ledger, clock)?.with_desk(config);
        log.desk.iter().for_each(|desk| desk.shelves.forget(None));
        let notices = log.reload(policy, config)?;
        Ok((log, notices))
    }

    /// A copy of the log as a run would find it now. Nobody else may have the history open.
    pub fn preview(policy: Policy, config: &Config) -> Result<Self, OpenError> {
        let (private, mut events) = (config.private(), BTreeMap::new());
        if policy.has_history() && private.join("history").exists() {
            let mut stored = History::at(&private);
            stored.each(0, |event| drop(events.insert(event.time, event)))?;
            stored.close();
        }
        let ledger = Ledger::read(&private)?;
        let clock = Clock::resume(ledger.clock.as_ref());
        let log = Self::new(None, History::Scratch(events), ledger, clock)?.with_desk(config);
        log.reload(policy, config).map(|_| log)
    }

    /// An empty log, whose time is set by [`Self::move_on`].
    pub(crate) fn rehearsal(policy: Arc<Policy>) -> Result<Self, OpenError> {
        let log = Self::new(None, History::Scratch(BTreeMap::new()), Ledger::default(), Clock::manual())?;
        (log.state.lock().engine, *log.policy.write()) = (Engine::new(policy.clone())?, policy);
        Ok(log)
    }

    pub(crate) fn move_on(&self, time: i64) {
        self.state.lock().clock.reach(time);
    }

    pub fn policy(&self) -> Arc<Policy> {
        self.policy.read().clone()
    }

    /// Puts another policy in force, or leaves the old one. Returns notices as [`Self::open`] does.
    pub fn reload(&self, policy: Policy, config: &Config) -> Result<Vec<String>, OpenError> {
        let policy = Arc::new(policy);
        let mut engine = Engine::new(policy.clone())?;
        let state = &mut *self.state.lock();
        if let Some(private) = self.private.as_ref().filter(|_| policy.has_history()) {
            state.ledger.refuse_strands_history(private)?;
        }
        let (now, records) = (state.clock.stamp(), files::directory(&config.private()));
        let mut ledger = state.ledger.timed_by(&state.clock);
        let new = ledger.adopt(&policy, config, now, || horizon(&records, &state.clock));
        let start = now - policy.reach().unwrap_or(0);
        if !new.is_empty() {
            self.runs.lock().iter().filter_map(Weak::upgrade).try_for_each(|run| run.unfold())?;
            let filled = fill(&mut state.history, &records, start.max(ledger.reset), &policy, &new)?;
            ledger.doubt(&policy, config, &filled.doubts);
            let is_new = |request: &Event| {
                state.flights.iter().all(|flight| flight.request.request != request.request)
            };
            let flights: Vec<_> = filled
                .in_flight
                .into_iter()
                .filter(is_new)
                .map(|request| Flight { request, thread: None, stand_in: None })
                .collect();
            state.flights.extend(flights);
        }
        let replayed = state.replayed || (policy.has_history() && !state.history.is_sound());
        if replayed && (!state.replayed || engine.heirs(&state.engine).contains(&None)) {
            replay(&mut engine, &mut state.history, &mut state.clock, &state.flights)?;
        }
        if let Some(private) = self.private.as_ref().filter(|_| ledger != state.ledger) {
            ledger.write(private)?;
        }
        if state.replayed {
            engine.inherit(&mut state.engine);
        }
        let known = state.ledger.gaps(&policy, config, now);
        (state.engine, state.ledger, state.replayed, *self.policy.write()) =
            (engine, ledger, replayed, policy);
        self.revise();
        Ok(state.gaps(config, |rule| !known.contains_key(rule)))
    }

    /// Has everything that is under way decided again.
    fn revise(&self) {
        self.edition.fetch_add(1, SeqCst);
        self.landed.notify_all();
    }

    /// What is wrong with the history, if anything, and each rule that knows less of the past than it looks at.
    pub fn health(&self, config: &Config) -> (Option<String>, Vec<String>) {
        let mut state = self.state.lock();
        (state.fault.clone(), state.gaps(config, |_| true))
    }

    /// Forgets the history. The reset is recorded first.
    pub fn reset(&self) -> Result<(), OpenError> {
        let state = &mut *self.state.lock();
        let Some(private) = &self.private else { return Ok(()) };
        let records = Records::create(&files::directory(private), u64::MAX)?;
        records
            .control("history:reset", &private.join("history"))
            .and_then(|()| records.end(Some(0), None))?;
        state.ledger.reset = state.clock.stamp();
        state.ledger.clock = state.clock.anchor();
        state.ledger.write(private)?;
        state.history.erase()?;
        (state.engine, state.fault) = (Engine::new(state.engine.policy.clone())?, None);
        self.revise();
        Ok(())
    }

    /// As [`Self::reset`], for a box that is not running. Its policy and its history need not load.
    pub fn reset_at(private: &Path) -> Result<(), OpenError> {
        let ledger = Ledger::read(private)?;
        let clock = Clock::resume(ledger.clock.as_ref());
        Self::new(Some(private), History::at(private), ledger, clock)?.reset()
    }

    /// Releases the history for the next supervisor. Every later request is denied.
    pub fn close(&self) {
        let state = &mut *self.state.lock();
        let history = std::mem::replace(&mut state.history, History::Scratch(BTreeMap::new()));
        if state.fault.replace("the box is stopping".into()).is_none() {
            history.close();
        }
        let ledger = state.ledger.timed_by(&state.clock);
        if let Some(private) = self.private.as_ref().filter(|_| ledger != state.ledger)
            && let Err(error) = ledger.write(private)
        {
            tracing::warn!("{error}");
        }
    }
}

/// The time after which no record is missing. `None` if the box has never run.
fn horizon(records: &Path, clock: &Clock) -> Option<i64> {
    let has_run = || records.read_dir().is_ok_and(|mut entries| entries.next().is_some());
    files::rotated(records).map(|rotated| clock.when(rotated.until)).or_else(|| has_run().then_some(0))
}

/// A request that is still in flight will bring its own response.
fn replay(
    engine: &mut Engine,
    history: &mut History,
    clock: &mut Clock,
    flights: &[Flight],
) -> Result<(), HistoryError> {
    let (start, mut latest) = (clock.stamp() - engine.policy.reach().unwrap_or(0), 0);
    history.each(start, |event| {
        latest = event.time;
        if flights.iter().all(|flight| flight.stand_in != Some(event.time)) {
            engine.observe(&event);
        }
    })?;
    clock.reach(latest);
    Ok(())
}

impl State {
    fn gaps(&mut self, config: &Config, wanted: impl Fn(&str) -> bool) -> Vec<String> {
        let gaps = self.ledger.gaps(&self.engine.policy, config, self.clock.stamp());
        let notice = |(rule, from)| {
            let from = self.clock.on_the_wall(from);
            format!(
                "the rule `{rule}` is new or edited, and the records lack some of what it looks for, so it holds from {from:.0} on"
            )
        };
        gaps.into_iter().filter(|(rule, _)| wanted(rule)).map(notice).collect()
    }
}
