//! Exclusive use of the log, so that a verdict and its events are one step.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::{Actor, Flight, Permit, State, replay};
use crate::approvals::Answers;
use crate::denial::{Cause, Witness};
use crate::event::{Event, Kind, Outcome, Request, Standing};
use crate::launch::Process;
use crate::policy::{Frozen, Matches, Policy};
use crate::records::{Decision, Grounds};
use crate::{Denial, Reason};

/// How long a request waits for earlier ones that could change its verdict.
const BUDGET_PATIENCE: Duration = Duration::from_secs(30);

pub(crate) struct Turn<'a> {
    actor: &'a Actor,
    state: MutexGuard<'a, State>,
}

/// A request that is in the log and has been evaluated, but has no verdict yet.
pub(crate) struct Pending {
    pub event: Event,
    pub(super) subject: String,
    pub(super) standing: Standing,
    pub(super) quiet: bool,
    /// Whether a permit's record may be left for an [`super::Unwritten`] to write.
    pub(super) batched: bool,
    /// Whether others may have to wait for its outcome.
    pub(super) budgeted: bool,
    pub(super) answers: Option<Answers>,
    pub(super) questions: Vec<Reason>,
    pub(super) process: Option<Process>,
    pub(super) correlation: Option<Box<crate::Correlation>>,
    pub matches: Result<Arc<Matches>, String>,
}

#[derive(Clone, Copy)]
pub(crate) enum Permitter {
    Rule(usize),
    Grant(&'static str),
}

impl Pending {
    pub fn asks(&self) -> &[usize] {
        self.matches.as_ref().map_or(&[], |matches| &matches.asks)
    }
}

impl Permitter {
    pub(super) fn id(self, policy: &Policy) -> &str {
        match self {
            Self::Rule(rule) => &policy.reason(rule).id,
            Self::Grant(id) => id,
        }
    }
}

impl<'a> Turn<'a> {
    pub(super) fn new(actor: &'a Actor) -> Self {
        Self { actor, state: actor.0.log.state.lock() }
    }

    pub(super) fn actor(&self) -> &'a Actor {
        self.actor
    }

    pub(super) fn policy(&self) -> &Policy {
        &self.state.engine.policy
    }

    /// Whether the request's verdict is the same however those in flight end.
    pub(super) fn is_settled(&mut self, request: &mut Event, standing: &Standing) -> bool {
        if self.state.flights.is_empty() || matches!(standing, Standing::Refused(_)) {
            return true;
        }
        let kind = std::mem::replace(&mut request.kind, Kind::Probe);
        self.stamp(request);
        request.request = request.time;
        // One rename needs several permits, and must not wait for itself.
        let (State { engine, flights, .. }, own) = (&mut *self.state, Some(std::thread::current().id()));
        let others: Vec<_> =
            flights.iter().filter(|flight| flight.thread != own).map(|flight| &flight.request).collect();
        let verdict =
            engine.foresee(request, matches!(standing, Standing::Granted(_)), request.time, &others);
        request.kind = kind;
        verdict.is_some()
    }

    /// Waits until the request [is settled](Self::is_settled). False if that takes too long.
    pub(super) fn await_flights(&mut self, request: &mut Event, standing: &Standing) -> bool {
        let (log, start) = (&self.actor.0.log, Instant::now());
        while !self.is_settled(request, standing) {
            if start.elapsed() > BUDGET_PATIENCE {
                return false;
            }
            // An event that leaves its window can settle it too.
            log.landed.wait_for(&mut self.state, Duration::from_millis(250));
        }
        true
    }

    /// Gives the event its place after all others.
    fn stamp(&mut self, event: &mut Event) {
        let State { engine, history, clock, flights, replayed, fault, .. } = &mut *self.state;
        if !*replayed && fault.is_none() && engine.policy.involves_history(event) {
            (*replayed, *fault) =
                (true, replay(engine, history, clock, flights).err().map(|error| error.to_string()));
        }
        event.time = clock.stamp();
    }

    /// Stores those of the events that a rule can match, and takes a stand-in back, in one write.
    fn persist(&mut self, events: &[&Event], retracted: Option<i64>) -> Result<(), String> {
        let State { engine, history, fault, .. } = &mut *self.state;
        let kept = events.iter().filter(|event| event.kind != Kind::Probe && engine.policy.remembers(event));
        let kept: Vec<_> = kept.map(|&event| event.clone()).collect();
        if fault.is_none() && (!kept.is_empty() || retracted.is_some()) {
            self.actor.0.log.remembered.fetch_add(1, SeqCst);
            let expired = events[0].time - engine.policy.reach().unwrap_or(0);
            *fault = history.write(&kept, retracted, expired).err().map(|error| error.to_string());
        }
        fault.clone().map_or(Ok(()), Err)
    }

    /// Logs a permit. A budgeted message is stored with the response that it counts as if the box ends first.
    fn grant(&mut self, event: &mut Event, budgeted: bool) -> Result<(), String> {
        event.kind = Kind::Granted;
        self.stamp(event);
        self.state.engine.observe(event);
        let stand_in = (budgeted && event.action.is_message()).then(|| {
            let (kind, output) = Outcome::Happened.event(event.action);
            Event { time: self.state.clock.stamp(), kind, output, ..event.clone() }
        });
        match &stand_in {
            Some(stand_in) => self.persist(&[event, stand_in], None)?,
            None => self.persist(&[event], None)?,
        }
        if budgeted {
            let thread = event.action.is_file().then(|| std::thread::current().id());
            self.state.flights.push(Flight {
                request: event.clone(),
                thread,
                stand_in: stand_in.map(|own| own.time),
            });
        }
        Ok(())
    }

    /// Logs an outcome.
    pub(super) fn conclude(&mut self, event: &mut Event) -> Result<(), String> {
        self.stamp(event);
        let flight = self.state.flights.iter().position(|flight| flight.request.request == event.request);
        let flight = flight.map(|index| self.state.flights.swap_remove(index));
        if flight.is_some() {
            self.actor.0.log.landed.notify_all();
        }
        self.state.engine.observe(event);
        self.persist(&[event], flight.and_then(|flight| flight.stand_in))
    }

    /// A `rehearsal` gets the verdict of the real request, and leaves no trace.
    pub fn submit(&mut self, mut request: Request, rehearsal: bool) -> Pending {
        let event = self.actor.event(&mut request, Kind::Request);
        if rehearsal {
            self.rehearse(event, request)
        } else {
            self.submit_event(event, request, &mut Vec::new())
        }
    }

    pub(super) fn rehearse(&mut self, event: Event, request: Request) -> Pending {
        self.evaluate(Event { kind: Kind::Probe, ..event }, request, true, &mut Vec::new())
    }

    pub fn probe(&mut self, mut request: Request) -> Pending {
        let event = self.actor.event(&mut request, Kind::Probe);
        self.submit_event(event, request, &mut Vec::new())
    }

    pub(super) fn submit_event(&mut self, event: Event, request: Request, frozen: &mut Frozen) -> Pending {
        self.evaluate(event, request, self.actor.0.dry, frozen)
    }

    fn evaluate(&mut self, mut event: Event, request: Request, own: bool, frozen: &mut Frozen) -> Pending {
        self.stamp(&mut event);
        event.request = event.time;
        let Request {
            subject,
            standing,
            quiet,
            unseen,
            unreadable,
            answers,
            questions,
            process,
            correlation,
            ..
        } = request;
        let mut matches = match unreadable {
            true => Ok(Arc::default()),
            false => {
                self.persist(&[&event], None).and_then(|()| self.state.engine.evaluate(&event, own, frozen))
            }
        };
        if unseen && let Ok(matches) = &mut matches {
            *matches = self.policy().for_any_request(matches).into();
        }
        let standing = self.actor.0.paused.lock().clone().map_or(standing, Standing::Refused);
        Pending {
            event,
            subject,
            standing,
            quiet,
            batched: false,
            budgeted: false,
            answers,
            questions,
            process,
            correlation,
            matches,
        }
    }

    /// What permits the request, or why it is denied. A forbid beats a question, and that beats any permit.
    pub fn verdict(&self, pending: &Pending) -> Result<Permitter, Cause> {
        self.with_questions(pending, self.unasked(pending), pending.asks())
    }

    /// The same, if no rule asked.
    pub fn unasked(&self, pending: &Pending) -> Result<Permitter, Cause> {
        let matches = pending.matches.as_ref().map_err(|cause| Cause::Fault(cause.clone()))?;
        let reasons = || matches.forbids.iter().map(|&rule| self.policy().reason(rule).clone());
        match (matches.permits.first(), &pending.standing) {
            (_, Standing::Refused(own)) => {
                Err(Cause::Forbidden { reasons: reasons().chain([own.clone()]).collect(), fixed: true })
            }
            _ if !matches.forbids.is_empty() => Err(Cause::Forbidden {
                reasons: reasons().collect(),
                fixed: matches.forbids.iter().any(|&rule| self.policy().binds(rule)),
            }),
            (Some(&rule), _) => Ok(Permitter::Rule(rule)),
            (None, Standing::Granted(id)) => Ok(Permitter::Grant(id)),
            (None, _) => Err(Cause::NoPermit { remedy: pending.event.action.remedy() }),
        }
    }

    /// Whether a denial with this cause is recorded and not enforced.
    pub fn only_logs(&self, cause: &Cause) -> bool {
        self.policy().log_only
            && match cause {
                Cause::NoPermit { .. } => true,
                Cause::Forbidden { fixed, .. } => !fixed,
                Cause::Asks(asked) => !asked.binds,
                Cause::Fault(_) => false,
            }
    }

    fn record(
        &self,
        Pending { event, subject, process, correlation, .. }: &Pending,
        rule: &str,
        grounds: Option<Grounds>,
    ) -> Result<(), String> {
        let verdict = if grounds.is_some() { "deny" } else { "permit" };
        let (action, request, input) = (event.action, event.request, &event.input);
        let decision = Decision {
            action,
            subject: subject.into(),
            verdict,
            rule,
            grounds,
            request,
            input,
            process: *process,
            correlation: correlation.as_deref(),
        };
        self.actor.0.records.decision(decision).map_err(|error| error.to_string())
    }

    /// The past events behind the rules that forbid the request, or ask about it.
    pub(super) fn witnesses(&mut self, pending: &Pending) -> Vec<Witness> {
        let State { engine, history, clock, .. } = &mut *self.state;
        let rules = pending
            .matches
            .as_ref()
            .map_or(&[][..], |own| if own.forbids.is_empty() { &own.asks } else { &own.forbids });
        let times =
            engine.witnesses(&pending.event, rules).into_iter().filter(|&time| time != pending.event.request);
        times
            .filter_map(|time| history.get(time))
            .map(|event| Witness::new(&event, clock.on_the_wall(event.time)))
            .collect()
    }

    /// Adds what the history has to say, and records the denial.
    fn explain(&mut self, pending: &Pending, cause: Cause, enforced: bool) -> (Denial, Result<(), String>) {
        let mut denial = Denial::new(pending.subject.clone(), cause);
        if !matches!(pending.standing, Standing::Refused(_))
            && pending.matches.is_ok()
            && self.policy().depends_on_history(&pending.event)
        {
            denial.because = self.witnesses(pending);
            // A launch is also denied for what its other action says.
            let denies = self.unasked(pending).is_err() || !pending.asks().is_empty();
            let granted = matches!(pending.standing, Standing::Granted(_));
            denial.retry_after = denies.then(|| self.state.engine.wait(&pending.event, granted)).flatten();
        }
        let grounds = Grounds {
            reason: denial.to_string(),
            enforced,
            because: &denial.because,
            retry_after: denial.retry_after,
        };
        let recorded = self.record(pending, denial.rule(), Some(grounds)).and_then(|()| self.actor.flush());
        (denial, recorded)
    }

    pub(super) fn deny(&mut self, pending: Pending, cause: Cause) -> Denial {
        let (denial, recorded) = self.explain(&pending, cause, true);
        if let Err(error) = recorded {
            tracing::error!("a denial was not recorded: {error}");
        }
        denial
    }

    /// Records a verdict. A permit that cannot be recorded or remembered becomes a denial.
    pub fn settle(
        &mut self,
        mut pending: Pending,
        verdict: Result<Permitter, Cause>,
    ) -> Result<Permit, Denial> {
        let (dry, policy) = (self.actor.0.dry, self.state.engine.policy.clone());
        let (permitter, recorded) = match verdict {
            Ok(permitter) if pending.quiet => (permitter, Ok(())),
            Ok(permitter) => {
                let recorded = self.record(&pending, permitter.id(&policy), None);
                (permitter, recorded.and_then(|()| if pending.batched { Ok(()) } else { self.actor.flush() }))
            }
            Err(cause) if !dry && self.only_logs(&cause) => {
                (Permitter::Grant("log_only"), self.explain(&pending, cause, false).1)
            }
            Err(cause) => return Err(self.deny(pending, cause)),
        };
        if let Err(fault) = recorded
            .and_then(|()| if dry { Ok(()) } else { self.grant(&mut pending.event, pending.budgeted) })
        {
            return Err(self.deny(pending, Cause::Fault(fault)));
        }
        let Pending { event, subject, quiet, budgeted, matches, .. } = pending;
        let (actor, matches) = (self.actor.clone(), matches.unwrap_or_default());
        Ok(Permit {
            actor,
            policy,
            permitter,
            event: (!dry).then_some(event),
            subject,
            quiet,
            matches,
            budgeted,
            begun: true,
        })
    }
}
