//! One sandbox's handle on the log.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::{Mutex, RwLock};

use super::turn::{Pending, Turn};
use super::{EventLog, Permit, Unwritten};
use crate::approvals::Asker;
use crate::event::{Event, Fields, Kind, Request, Standing, Value};
use crate::network::Network;
use crate::policy::{Frozen, Policy, Sizing};
use crate::records::Records;
use crate::{Denial, Reason};

#[derive(Clone)]
pub struct Actor(pub(super) Arc<Identity>);

pub(super) struct Identity {
    pub log: Arc<EventLog>,
    pub records: Arc<Records>,
    pub source: String,
    /// Who answers its questions.
    pub asker: Option<Arc<Asker>>,
    network: RwLock<Arc<Network>>,
    /// Why everything that it asks for is refused, while that is so.
    pub paused: Mutex<Option<Reason>>,
    /// Whether its requests get their verdicts without being made.
    pub dry: bool,
}

impl Actor {
    /// `source` is `agent`, `tool.NAME` or `mcp.NAME`.
    pub fn new(
        log: Arc<EventLog>,
        records: Arc<Records>,
        source: String,
        network: Network,
        asker: Option<Arc<Asker>>,
    ) -> Self {
        let mut runs = log.runs.lock();
        runs.retain(|run| run.strong_count() > 0 && run.as_ptr() != Arc::as_ptr(&records));
        runs.push(Arc::downgrade(&records));
        drop(runs);
        Self(Arc::new(Identity {
            log,
            records,
            source,
            asker,
            network: Arc::new(network).into(),
            paused: None.into(),
            dry: false,
        }))
    }

    /// Its twin, whose requests get their verdicts and leave no trace.
    pub fn dry(&self) -> Self {
        let (log, source, paused) =
            (self.0.log.clone(), self.0.source.clone(), self.0.paused.lock().clone().into());
        let records = Records::none(self.run()).into();
        Self(Arc::new(Identity {
            log,
            records,
            source,
            asker: None,
            network: self.network().into(),
            paused,
            dry: true,
        }))
    }

    pub fn run(&self) -> &str {
        self.0.records.run()
    }

    pub fn policy(&self) -> Arc<Policy> {
        self.0.log.policy()
    }

    /// `[network]`, as it applies to this sandbox now.
    pub fn network(&self) -> Arc<Network> {
        self.0.network.read().clone()
    }

    /// Gives it other network settings, and a reason to refuse it everything or none.
    pub fn revise(&self, network: Network, paused: Option<Reason>) {
        (*self.0.network.write(), *self.0.paused.lock()) = (network.into(), paused);
        self.0.log.revise();
    }

    /// It changes whenever the policy or the network settings do.
    pub fn edition(&self) -> u64 {
        self.0.log.edition.load(SeqCst)
    }

    pub(crate) fn remembered(&self) -> u64 {
        self.0.log.remembered.load(SeqCst)
    }

    pub(crate) fn turn(&self) -> Turn<'_> {
        Turn::new(self)
    }

    pub(super) fn event(&self, request: &mut Request, kind: Kind) -> Event {
        let mut input = std::mem::take(&mut request.input);
        // A tool's input is its arguments alone, which may have these very names.
        if !request.action.is_tool() {
            input.set("run", Value::text(self.run()));
            input.set("source", Value::text(&self.0.source));
        }
        let kind = if self.0.dry { Kind::Probe } else { kind };
        Event { time: 0, kind, action: request.action, request: 0, input, output: Fields::default() }
    }

    pub(super) fn flush(&self) -> Result<(), String> {
        self.0.records.flush().map_err(|error| error.to_string())
    }

    /// Looks at the request as an event that is only asked about.
    fn look_at<T>(&self, request: &mut Request, look: impl FnOnce(&Policy, &Event) -> T) -> T {
        let event = self.event(request, Kind::Probe);
        let seen = look(&self.policy(), &event);
        request.input = event.input;
        seen
    }

    /// Whether [`Self::decide`] could wait for another request to end, or for the disk.
    pub fn may_wait(&self, request: &mut Request) -> bool {
        self.policy().has_history()
            && self.look_at(request, |policy, event| policy.may_hold(event) || policy.is_budgeted(event))
    }

    /// Whether it would, as things stand.
    pub fn would_wait(&self, mut request: Request) -> bool {
        let mut event = self.event(&mut request, Kind::Probe);
        let mut turn = self.turn();
        turn.policy().may_hold(&event) && !turn.is_settled(&mut event, &request.standing)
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
        let mut event = self.event(&mut request, Kind::Request);
        let mut turn = self.turn();
        let settled = self.0.dry
            || !turn.policy().may_hold(&event)
            || turn.await_flights(&mut event, &request.standing);
        if settled && request.answers.is_some() {
            let rehearsal = turn.rehearse(event.clone(), request.clone());
            turn.question(&rehearsal, &turn.verdict(&rehearsal)).map_or(Ok(()), Err)?;
        }
        let budgeted = !self.0.dry && turn.policy().is_budgeted(&event);
        let mut pending = Pending { batched, budgeted, ..turn.submit_event(event, request, &mut Vec::new()) };
        if !settled {
            pending.matches =
                Err("earlier requests under the same budget have had no answer for 30 s".into());
        }
        let verdict = turn.verdict(&pending);
        turn.question(&pending, &verdict).map_or_else(|| turn.settle(pending, verdict), Err)
    }

    /// Whether the request is permitted and would leave no trace in the records or the history, so
    /// that it can be acted on without a permit. If not, it must be decided.
    pub fn passes_unnoticed(&self, mut request: Request) -> bool {
        let (event, mut turn) = (self.event(&mut request, Kind::Probe), self.turn());
        if !request.quiet || turn.policy().could_notice(&event) {
            return false;
        }
        let pending = turn.submit_event(event, request, &mut Vec::new());
        turn.verdict(&pending).is_ok()
    }

    pub(crate) fn may_change(&self, request: &mut Request) -> bool {
        self.policy().is_temporal(request.action) && self.look_at(request, Policy::depends_on_history)
    }

    pub fn sizing(&self, mut request: Request) -> Sizing {
        self.look_at(&mut request, Policy::sizing)
    }

    /// The id of a rule that would have to see the requests that this one stands for.
    pub fn inspector(&self, unseen: &mut Request) -> Option<String> {
        self.look_at(unseen, |policy, event| policy.inspector(event).map(|reason| reason.id.to_string()))
    }

    /// Whether a permit is for any of the requests that this one stands for.
    pub fn permits_some(&self, unseen: &mut Request) -> bool {
        self.look_at(unseen, Policy::permits_some_requests)
    }

    /// Whether the request would go ahead. It leaves no trace.
    pub fn would_permit(&self, request: Request) -> bool {
        let mut turn = self.turn();
        let pending = turn.probe(request);
        turn.verdict(&pending).err().is_none_or(|cause| turn.only_logs(&cause))
    }

    /// Whether the request is denied now and always will be. It leaves no trace.
    pub fn never_permits(&self, request: Request) -> bool {
        let mut turn = self.turn();
        let Pending { event, standing, matches, .. } = turn.probe(request);
        matches.is_ok_and(|matches| {
            turn.policy().never_permits(&event, &matches, matches!(standing, Standing::Granted(_)))
        })
    }

    /// Judges a request without making it an event. Only a denial is recorded.
    pub fn verify(&self, request: Request) -> Result<(), Denial> {
        self.confirm(request, &mut Vec::new())
    }

    /// As [`Self::verify`], where a question is left for later.
    pub fn verify_unasked(&self, request: Request) -> Result<(), Denial> {
        self.verify(request.with_answers(Some(&crate::approvals::Answers::yes())))
    }

    /// Whether some temporal block would count `alias`, but not the request that it is another reading of.
    pub fn counts_only(&self, alias: &mut Request, request: &mut Request) -> bool {
        let own = self.look_at(request, Policy::soughts);
        self.look_at(alias, Policy::soughts).into_iter().zip(own).any(|(alias, own)| alias && !own)
    }

    /// The present value of each block that the request's own events could change.
    pub(crate) fn freeze(&self, request: &mut Request) -> Frozen {
        let mut frozen = self.look_at(request, Policy::swayed_by);
        if !frozen.is_empty() {
            let mut request = request.clone();
            self.turn().submit_event(self.event(&mut request, Kind::Probe), request, &mut frozen);
        }
        frozen
    }

    pub(crate) fn confirm(&self, mut request: Request, frozen: &mut Frozen) -> Result<(), Denial> {
        let mut turn = self.turn();
        let pending = turn.submit_event(self.event(&mut request, Kind::Probe), request, frozen);
        match turn.verdict(&pending) {
            Err(cause) if !turn.only_logs(&cause) => Err(turn.deny(pending, cause)),
            _ => Ok(()),
        }
    }
}
