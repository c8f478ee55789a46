//! The decision loop: a monitor for each temporal block, and a slice of rules for each action.

use std::sync::Arc;

use super::Policy;
use super::monitor::Monitor;
use super::occurrence::Occurrence;
use super::slice::{Matches, Slice};
use super::tally::Outlook;
use crate::clock::SECOND;
use crate::event::{Event, Kind};

/// A request waits, without trying every outcome, if more blocks than this depend on those in flight.
const MAX_UNSETTLED: usize = 4;

/// Temporal blocks, by [`super::leaf::Leaf::key`], and the value that each is held at.
pub(crate) type Frozen = Vec<(Arc<str>, Option<bool>)>;

pub(crate) struct Engine {
    pub policy: Arc<Policy>,
    monitors: Vec<Monitor>,
    /// By action, built at first use.
    slices: Vec<Slice>,
}

impl Engine {
    pub fn new(policy: Arc<Policy>) -> Result<Self, dogwood_language::Error> {
        let monitors = policy
            .lowered
            .iter()
            .flat_map(|lowered| policy.leaves.iter().map(|leaf| Monitor::new(leaf, lowered)));
        Ok(Self { monitors: monitors.collect::<Result<_, _>>()?, policy, slices: Vec::new() })
    }

    /// For each block, the place of one in `old` whose state serves it. Each serves once.
    pub fn heirs(&self, old: &Self) -> Vec<Option<usize>> {
        let mut left: Vec<_> = old.policy.leaves.iter().map(|leaf| Some(&leaf.key)).collect();
        let mut take =
            |key| left.iter().position(|own| *own == Some(key)).inspect(|&place| left[place] = None);
        self.policy.leaves.iter().map(|leaf| take(&leaf.key)).collect()
    }

    pub fn inherit(&mut self, old: &mut Self) {
        for (new, place) in self.heirs(old).into_iter().enumerate() {
            place
                .into_iter()
                .for_each(|place| std::mem::swap(&mut self.monitors[new], &mut old.monitors[place]));
        }
    }

    /// Adds an event that needs no verdict.
    pub fn observe(&mut self, event: &impl Occurrence) {
        for (leaf, monitor) in self.policy.leaves.iter().zip(&mut self.monitors) {
            if leaf.needs(event) {
                monitor.observe(leaf, event, &self.policy.labels);
            }
        }
    }

    /// Adds a request, or a probe, and finds the rules that decide it. `own` is as in [`Outlook`].
    ///
    /// For a probe, each block in `frozen` keeps the value that is given for it, or else is given its own.
    pub fn evaluate(
        &mut self,
        request: &impl Occurrence,
        own: bool,
        frozen: &mut Frozen,
    ) -> Result<Arc<Matches>, String> {
        let outlook = Outlook { now: request.event().time, own, flights: &[] };
        let (slice, truths) = self.truths(request, outlook, frozen)?;
        self.slices[slice].evaluate(request, &truths, &self.policy)
    }

    /// The slice of the request's action, and the value of each of its blocks.
    fn truths(
        &mut self,
        request: &impl Occurrence,
        outlook: Outlook,
        frozen: &mut Frozen,
    ) -> Result<(usize, Vec<Option<bool>>), String> {
        let (policy, event) = (&*self.policy, request.event());
        let slice = self.slices.iter().position(|slice| slice.action == event.action).unwrap_or_else(|| {
            self.slices.push(Slice::new(event.action, policy));
            self.slices.len() - 1
        });
        let mut truths = Vec::with_capacity(self.slices[slice].leaves.len());
        for (index, (leaf, monitor)) in policy.leaves.iter().zip(&mut self.monitors).enumerate() {
            let in_slice = self.slices[slice].leaves.contains(&index);
            if in_slice && policy.consults(leaf, event) {
                let kept = frozen.iter_mut().find(|(key, _)| *key == leaf.key).map(|(_, value)| value);
                let truth = match kept {
                    Some(Some(holds)) => Some(*holds),
                    Some(kept) => monitor
                        .decide(leaf, request, outlook, &policy.labels)
                        .inspect(|&truth| *kept = truth)?,
                    None => monitor.decide(leaf, request, outlook, &policy.labels)?,
                };
                truths.push(truth);
                continue;
            }
            truths.extend(in_slice.then_some(Some(false)));
            if event.kind != Kind::Probe && leaf.needs(request) {
                monitor.observe(leaf, request, &policy.labels);
            }
        }
        Ok((slice, truths))
    }

    /// Whether a probe would be let through as a request, and which rules would ask, unless that depends on the requests in flight.
    pub fn foresee(
        &mut self,
        probe: &Event,
        granted: bool,
        now: i64,
        flights: &[&Event],
    ) -> Option<(bool, Vec<usize>)> {
        let Ok((slice, mut truths)) =
            self.truths(probe, Outlook { now, own: true, flights }, &mut Vec::new())
        else {
            return Some(Default::default());
        };
        let unsettled: Vec<_> = (0..truths.len()).filter(|&index| truths[index].is_none()).collect();
        if unsettled.len() > MAX_UNSETTLED {
            return None;
        }
        let mut verdicts = (0..1 << unsettled.len()).map(|choice: u32| {
            unsettled
                .iter()
                .enumerate()
                .for_each(|(bit, &index)| truths[index] = Some(choice >> bit & 1 == 1));
            let matches = self.slices[slice].evaluate(probe, &truths, &self.policy);
            let verdict = |own: Arc<Matches>| {
                own.forbids.is_empty().then(|| (granted || !own.permits.is_empty(), own.asks.clone()))
            };
            matches.ok().and_then(verdict).unwrap_or_default()
        });
        verdicts.next().filter(|first| verdicts.all(|other| other == *first))
    }

    /// The seconds after which a denied request would be permitted, if nothing else happened meanwhile.
    pub fn wait(&mut self, denied: &Event, granted: bool) -> Option<u64> {
        let probe = Event { kind: Kind::Probe, ..denied.clone() };
        // One rule can lapse into a permit before another lapses into a denial.
        let mut moments = Vec::new();
        for (leaf, monitor) in self.policy.leaves.iter().zip(&self.monitors) {
            let lapses = monitor
                .witnesses(leaf, denied)
                .into_iter()
                .map(|time| (time + leaf.reach - denied.time) / SECOND);
            moments.extend(lapses.chain([leaf.reach / SECOND + 1]).filter(|&seconds| seconds > 0));
        }
        moments.sort_unstable();
        let mut permits = |seconds| {
            self.foresee(&probe, granted, probe.time + seconds * SECOND, &[]) == Some((true, Vec::new()))
        };
        let (mut early, mut late) = (0, moments.into_iter().find(|&seconds| permits(seconds))?);
        while late - early > 1 {
            let middle = early.midpoint(late);
            *(if permits(middle) { &mut late } else { &mut early }) = middle;
        }
        Some(late.unsigned_abs())
    }

    /// The times of the past events behind these rules' verdict on a request, oldest first.
    pub fn witnesses(&self, request: &Event, rules: &[usize]) -> Vec<i64> {
        let blocks =
            self.policy.leaves.iter().zip(&self.monitors).filter(|(leaf, _)| rules.contains(&leaf.rule));
        let mut times: Vec<_> = blocks.flat_map(|(leaf, monitor)| monitor.witnesses(leaf, request)).collect();
        times.sort_unstable();
        times.dedup();
        times
    }
}
