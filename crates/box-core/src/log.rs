//! The one ordered event log of a box, which decides each request with its history in view.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::ThreadId;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::Denial;
use crate::denial::Cause;
use crate::event::{Event, Fields, Kind, Outcome, Request, Standing, Value};
use crate::history::{History, HistoryError};
use crate::policy::{Engine, Matches, Policy, Sizing};
use crate::records::{Decision, Records};

/// How long a request waits for an earlier one that counts against the same budget.
const BUDGET_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error(transparent)]
    History(#[from] HistoryError),
    #[error("cannot prepare the policy's temporal rules: {0}")]
    Temporal(#[from] dogwood_language::Error),
}

pub struct EventLog {
    policy: Arc<Policy>,
    state: Mutex<State>,
    budget_freed: Condvar,
    /// How many events this supervisor has added to the history.
    remembered: AtomicU64,
}

struct State {
    engine: Engine,
    history: Option<History>,
    /// The time of the latest event.
    clock: i64,
    /// Set once the history has missed an event. Nothing is permitted after that.
    fault: Option<String>,
    /// Each budget with a request in flight, and the thread that is performing it if it is on a file.
    busy: Vec<(usize, Option<ThreadId>)>,
}

fn wall_clock() -> i64 {
    let elapsed = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    elapsed.as_nanos().try_into().unwrap_or(i64::MAX)
}

impl EventLog {
    /// The store at `history` is used only if the policy has a temporal rule.
    ///
    /// Also returns a notice for each such rule that knows nothing of earlier runs.
    pub fn open(policy: Policy, history: &Path) -> Result<(Self, Vec<String>), OpenError> {
        let notice = |id| {
            format!("the rule `{id}` is new or edited, so it holds from {:.0} on", jiff::Timestamp::now())
        };
        let notices = crate::history::new_rules(history, &policy).into_iter().map(notice).collect();
        let policy = Arc::new(policy);
        let mut state = State {
            engine: Engine::new(policy.clone())?,
            history: policy.reach().map(|reach| History::new(history, reach)),
            clock: 0,
            fault: None,
            busy: Vec::new(),
        };
        if state.history.as_ref().is_some_and(|history| !history.is_sound()) {
            state.load_history()?;
        }
        let (state, remembered) = (Mutex::new(state), AtomicU64::new(0));
        Ok((Self { policy, state, budget_freed: Condvar::new(), remembered }, notices))
    }

    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    /// Releases the history for the next supervisor. Every later request is denied.
    pub fn close(&self) {
        let mut state = self.state.lock();
        let faultless = state.fault.replace("the box is stopping".into()).is_none();
        state.history.take().filter(|_| faultless).into_iter().for_each(History::close);
    }
}

impl State {
    fn load_history(&mut self) -> Result<(), HistoryError> {
        let Some(history) = &mut self.history else { return Ok(()) };
        history.load(wall_clock(), |event| {
            self.clock = self.clock.max(event.time);
            self.engine.observe(&event);
        })
    }
}

/// Temporal blocks, by index, and the value that each is held at.
pub(crate) type Frozen = Vec<(usize, Option<bool>)>;

/// One sandbox's handle on the log.
#[derive(Clone)]
pub struct Actor(Arc<Identity>);

struct Identity {
    log: Arc<EventLog>,
    records: Arc<Records>,
    source: String,
}

/// A request that is in the log and has been evaluated, but has no verdict yet.
pub(crate) struct Pending {
    pub event: Event,
    subject: String,
    standing: Standing,
    quiet: bool,
    /// Whether a permit's record may be left for an [`Unwritten`] to write.
    batched: bool,
    pub matches: Result<Arc<Matches>, String>,
}

/// Exclusive use of the log, so that a verdict and its events are one step.
pub(crate) struct Turn<'a> {
    actor: &'a Actor,
    state: MutexGuard<'a, State>,
}

impl Actor {
    /// `source` is `agent`, `tool.NAME` or `mcp.NAME`.
    pub fn new(log: Arc<EventLog>, records: Arc<Records>, source: String) -> Self {
        Self(Arc::new(Identity { log, records, source }))
    }

    pub fn policy(&self) -> &Policy {
        &self.0.log.policy
    }

    pub(crate) fn turn(&self) -> Turn<'_> {
        Turn { actor: self, state: self.0.log.state.lock() }
    }

    fn event(&self, request: &mut Request, kind: Kind) -> Event {
        let mut input = std::mem::take(&mut request.input);
        // A tool's input is its arguments alone, which may have these very names.
        if !request.action.is_tool() {
            input.set("run", Value::text(self.0.records.run()));
            input.set("source", Value::text(&self.0.source));
        }
        Event { time: 0, kind, action: request.action, request: 0, input, output: Fields::default() }
    }

    fn flush(&self) -> Result<(), String> {
        self.0.records.flush().map_err(|error| error.to_string())
    }

    /// Looks at the request as an event that is only asked about.
    fn ask<T>(&self, request: &mut Request, look: impl FnOnce(&Policy, &Event) -> T) -> T {
        let event = self.event(request, Kind::Probe);
        let seen = look(self.policy(), &event);
        request.input = event.input;
        seen
    }

    /// Whether [`Self::decide`] could wait for another request to end.
    pub fn may_wait(&self, request: &mut Request) -> bool {
        self.policy().is_temporal(request.action)
            && self.ask(request, |policy, event| !policy.budgets(event).is_empty())
    }

    /// Decides and records a request. The caller may act on it only while it holds the permit.
    pub fn decide(&self, request: Request) -> Result<Permit, Denial> {
        self.decide_in(request, false)
    }

    /// As [`Self::decide`], for a caller with many requests at once, whose records can share one write.
    pub fn decide_batched(&self, request: Request) -> Result<Unwritten, Denial> {
        self.decide_in(request, true).map(Unwritten)
    }

    fn decide_in(&self, mut request: Request, batched: bool) -> Result<Permit, Denial> {
        let event = self.event(&mut request, Kind::Request);
        let budgets = self.policy().budgets(&event);
        let mut turn = self.turn();
        // One rename needs several permits, and must not wait for itself.
        let holder = (!budgets.is_empty() && event.action.is_file()).then(|| std::thread::current().id());
        let free = turn.wait_for(&budgets, holder);
        let mut pending = Pending { batched, ..turn.submit_event(event, request, &mut []) };
        if !free {
            pending.matches = Err("an earlier request under the same budget is still unanswered".into());
        }
        let verdict = turn.verdict(&pending);
        let mut permit = turn.settle(pending, verdict)?;
        let presumed = turn.presume(&mut permit, &budgets);
        turn.state.busy.extend(budgets.iter().map(|&budget| (budget, holder)));
        permit.budgets = budgets;
        // A permit that is dropped takes the log's lock.
        drop(turn);
        presumed.map_err(|cause| permit.fault(cause))?;
        Ok(permit)
    }

    /// Whether the request is permitted and would leave no trace in the records or the history, so
    /// that it can be acted on without a permit. If not, it must be decided.
    pub fn passes_unnoticed(&self, mut request: Request) -> bool {
        let event = self.event(&mut request, Kind::Probe);
        if !request.quiet || self.policy().could_notice(&event) {
            return false;
        }
        let mut turn = self.turn();
        let pending = turn.submit_event(event, request, &mut []);
        turn.verdict(&pending).is_ok()
    }

    pub(crate) fn remembered(&self) -> u64 {
        self.0.log.remembered.load(Ordering::SeqCst)
    }

    pub(crate) fn may_change(&self, request: &mut Request) -> bool {
        self.policy().is_temporal(request.action) && self.ask(request, Policy::depends_on_history)
    }

    pub fn sizing(&self, mut request: Request) -> Sizing {
        self.ask(&mut request, Policy::sizing)
    }

    /// The id of a rule that would have to see the requests that this one stands for.
    pub fn inspector(&self, unseen: &mut Request) -> Option<String> {
        self.ask(unseen, |policy, event| policy.inspector(event).map(|reason| reason.id.to_string()))
    }

    /// Whether a permit is for any of the requests that this one stands for.
    pub fn permits_some(&self, unseen: &mut Request) -> bool {
        self.ask(unseen, Policy::permits_some_requests)
    }

    /// Whether the request would be permitted. It leaves no trace.
    pub fn would_permit(&self, request: Request) -> bool {
        let mut turn = self.turn();
        let pending = turn.probe(request);
        turn.verdict(&pending).is_ok()
    }

    /// Whether the request is denied now and always will be. It leaves no trace.
    pub fn never_permits(&self, request: Request) -> bool {
        let Pending { event, standing, matches, .. } = self.turn().probe(request);
        matches.is_ok_and(|matches| {
            self.policy().never_permits(&event, &matches, matches!(standing, Standing::Granted(_)))
        })
    }

    /// Judges a request without making it an event. Only a denial is recorded.
    pub fn verify(&self, request: Request) -> Result<(), Denial> {
        self.confirm(request, &mut [])
    }

    /// Whether some temporal block would count `alias`, but not the request that it is another reading of.
    pub fn counts_only(&self, alias: &mut Request, request: &mut Request) -> bool {
        let own = self.ask(request, Policy::soughts);
        self.ask(alias, Policy::soughts).into_iter().zip(own).any(|(alias, own)| alias && !own)
    }

    /// The present value of each block that the request's own events could change.
    pub(crate) fn freeze(&self, request: &mut Request) -> Frozen {
        let mut frozen: Frozen =
            self.ask(request, Policy::swayed_by).into_iter().map(|leaf| (leaf, None)).collect();
        if !frozen.is_empty() {
            let mut request = request.clone();
            self.turn().submit_event(self.event(&mut request, Kind::Probe), request, &mut frozen);
        }
        frozen
    }

    pub(crate) fn confirm(
        &self,
        mut request: Request,
        frozen: &mut [(usize, Option<bool>)],
    ) -> Result<(), Denial> {
        let mut turn = self.turn();
        let pending = turn.submit_event(self.event(&mut request, Kind::Probe), request, frozen);
        match turn.verdict(&pending) {
            Ok(_) => Ok(()),
            denied => turn.settle(pending, denied).map(drop),
        }
    }
}

impl Turn<'_> {
    fn wait_for(&mut self, budgets: &[usize], holder: Option<ThreadId>) -> bool {
        if budgets.is_empty() {
            return true;
        }
        let deadline = Instant::now() + BUDGET_PATIENCE;
        let busy = |state: &mut State| {
            state
                .busy
                .iter()
                .any(|(budget, other)| budgets.contains(budget) && (holder.is_none() || *other != holder))
        };
        !self.actor.0.log.budget_freed.wait_while_until(&mut self.state, busy, deadline).timed_out()
    }

    /// Stores the response that a budgeted message will count as if the box ends before its reply.
    fn presume(&mut self, permit: &mut Permit, budgets: &[usize]) -> Result<(), String> {
        let sent = |event: &&Event| !budgets.is_empty() && event.action.is_message();
        let Some(request) = permit.event.as_ref().filter(sent) else { return Ok(()) };
        let (kind, output) = Outcome::Happened.event(request.action);
        let mut response = Event { kind, output, ..request.clone() };
        self.stamp(&mut response);
        self.persist(&response).map(|()| permit.presumed = Some(response.time))
    }

    /// Gives the event its place after all others. Times are unique and never go backwards.
    fn stamp(&mut self, event: &mut Event) {
        if self.state.fault.is_none() && self.actor.policy().involves_history(event) {
            self.state.fault = self.state.load_history().err().map(|error| error.to_string());
        }
        self.state.clock = wall_clock().max(self.state.clock + 1);
        event.time = self.state.clock;
    }

    fn persist(&mut self, event: &Event) -> Result<(), String> {
        let state = &mut *self.state;
        if let (None, Some(history)) = (&state.fault, &mut state.history)
            && event.kind != Kind::Probe
            && self.actor.policy().remembers(event)
        {
            self.actor.0.log.remembered.fetch_add(1, Ordering::SeqCst);
            state.fault = history.append(event).err().map(|error| error.to_string());
        }
        state.fault.clone().map_or(Ok(()), Err)
    }

    fn append(&mut self, event: &mut Event, kind: Kind) -> Result<(), String> {
        event.kind = kind;
        self.stamp(event);
        self.state.engine.observe(event);
        self.persist(event)
    }

    pub fn submit(&mut self, mut request: Request) -> Pending {
        let event = self.actor.event(&mut request, Kind::Request);
        self.submit_event(event, request, &mut [])
    }

    pub fn probe(&mut self, mut request: Request) -> Pending {
        let event = self.actor.event(&mut request, Kind::Probe);
        self.submit_event(event, request, &mut [])
    }

    fn submit_event(
        &mut self,
        mut event: Event,
        request: Request,
        frozen: &mut [(usize, Option<bool>)],
    ) -> Pending {
        self.stamp(&mut event);
        event.request = event.time;
        let Request { subject, standing, quiet, unseen, unreadable, .. } = request;
        let mut matches = match unreadable {
            true => Ok(Arc::default()),
            false => self.persist(&event).and_then(|()| self.state.engine.evaluate(&event, frozen)),
        };
        if unseen && let Ok(matches) = &mut matches {
            *matches = self.actor.policy().for_any_request(matches).into();
        }
        Pending { event, subject, standing, quiet, batched: false, matches }
    }

    /// What permits the request, or why it is denied. A forbid beats any permit.
    pub fn verdict(&self, pending: &Pending) -> Result<Permitter, Cause> {
        let matches = pending.matches.as_ref().map_err(|cause| Cause::Fault(cause.clone()))?;
        let mut reasons: Vec<_> =
            matches.forbids.iter().map(|&rule| self.actor.policy().reason(rule).clone()).collect();
        if let Standing::Refused(reason) = &pending.standing {
            reasons.push(reason.clone());
        }
        match (matches.permits.first(), &pending.standing) {
            _ if !reasons.is_empty() => Err(Cause::Forbidden(reasons)),
            (Some(&rule), _) => Ok(Permitter::Rule(rule)),
            (None, Standing::Granted(id)) => Ok(Permitter::Grant(id)),
            (None, _) => Err(Cause::NoPermit { remedy: pending.event.action.remedy() }),
        }
    }

    /// Records a verdict. A permit that cannot be recorded or remembered becomes a denial.
    pub fn settle(&mut self, pending: Pending, verdict: Result<Permitter, Cause>) -> Result<Permit, Denial> {
        let Pending { mut event, subject, quiet, batched, matches, .. } = pending;
        let actor = self.actor;
        let record = |event: &Event, subject: &str, verdict, rule: &str, reason| {
            let decision = Decision {
                action: event.action,
                subject: subject.into(),
                verdict,
                rule,
                reason,
                request: event.request.to_string(),
                input: &event.input,
            };
            actor.0.records.decision(event.request, decision).map_err(|error| error.to_string())?;
            if batched && verdict == "permit" { Ok(()) } else { actor.flush() }
        };
        let granted = verdict.and_then(|permitter| {
            let rule = match permitter {
                Permitter::Rule(rule) => &actor.policy().reason(rule).id,
                Permitter::Grant(id) => id,
            };
            if !quiet {
                record(&event, &subject, "permit", rule, None).map_err(Cause::Fault)?;
            }
            self.append(&mut event, Kind::Granted).map_err(Cause::Fault)
        });
        match granted {
            Ok(()) => Ok(Permit {
                actor: actor.clone(),
                event: Some(event),
                subject,
                quiet,
                matches: matches.unwrap_or_default(),
                budgets: Vec::new(),
                presumed: None,
            }),
            Err(cause) => {
                let denial = Denial { subject, cause };
                let reason = Some(denial.to_string());
                if let Err(error) = record(&event, &denial.subject, "deny", denial.rule(), reason) {
                    tracing::error!("a denial was not recorded: {error}");
                }
                Err(denial)
            }
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Permitter {
    Rule(usize),
    Grant(&'static str),
}

/// Leave to perform one action. Dropped without an outcome, it counts as having happened.
#[must_use]
pub struct Permit {
    actor: Actor,
    event: Option<Event>,
    subject: String,
    quiet: bool,
    matches: Arc<Matches>,
    budgets: Vec<usize>,
    /// The time of the response that stands in the history until the real one.
    presumed: Option<i64>,
}

impl Permit {
    /// Whether a rule that permitted this tests for the very value, with no wildcard.
    pub fn names(&self, field: &str, value: &str) -> bool {
        self.matches.permits.iter().any(|&rule| self.actor.policy().names(rule, field, value))
    }

    /// Whether other requests wait for this one's outcome.
    pub fn is_budgeted(&self) -> bool {
        !self.budgets.is_empty()
    }

    /// Logs how the action ended. On an error its result must be withheld from the sandbox.
    pub fn finish(self, outcome: Outcome) -> Result<(), Denial> {
        self.finish_batched(outcome)?.write().map(drop)
    }

    /// As [`Self::finish`]. The result must be withheld until the record is written too.
    pub fn finish_batched(mut self, outcome: Outcome) -> Result<Unwritten, Denial> {
        self.log(outcome).map_err(|cause| self.fault(cause))?;
        Ok(Unwritten(self))
    }

    pub(crate) fn finish_with(mut self, output: Fields) -> Result<(), Denial> {
        self.conclude(Kind::Response, output)
            .and_then(|()| self.actor.flush())
            .map_err(|cause| self.fault(cause))
    }

    fn fault(&mut self, cause: String) -> Denial {
        Denial::fault(std::mem::take(&mut self.subject), cause)
    }

    /// Gives the permit up, for an action that has no outcome of its own, and so no budget.
    pub fn release(mut self) {
        self.event = None;
    }

    fn log(&mut self, outcome: Outcome) -> Result<(), String> {
        let Some(event) = &self.event else { return Ok(()) };
        let (kind, output) = outcome.event(event.action);
        self.conclude(kind, output)
    }

    fn conclude(&mut self, kind: Kind, output: Fields) -> Result<(), String> {
        let Some(mut event) = self.event.take() else { return Ok(()) };
        event.output = output;
        let mut turn = self.actor.turn();
        for budget in &self.budgets {
            if let Some(index) = turn.state.busy.iter().position(|(own, _)| own == budget) {
                turn.state.busy.swap_remove(index);
            }
            self.actor.0.log.budget_freed.notify_all();
        }
        turn.append(&mut event, kind)?;
        if let (Some(time), Some(history)) = (&self.presumed, &mut turn.state.history) {
            history.retract(*time).map_err(|error| error.to_string())?;
        }
        // A file's permit stands for its response, which halves the records of a build.
        if self.quiet || (event.action.is_file() && kind == Kind::Response) {
            return Ok(());
        }
        self.actor.0.records.outcome(&event).map_err(|error| error.to_string())
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if self.event.is_some()
            && let Err(error) = self.log(Outcome::Happened).and_then(|()| self.actor.flush())
        {
            tracing::error!("an outcome was not logged: {error}");
        }
    }
}

/// A permit whose latest record may not be in the file yet, and which is of no use until it is.
#[must_use]
pub struct Unwritten(Permit);

impl Unwritten {
    pub fn write(self) -> Result<Permit, Denial> {
        let mut permit = self.0;
        if !permit.quiet {
            permit.actor.flush().map_err(|cause| permit.fault(cause))?;
        }
        Ok(permit)
    }
}
