//! The state of one temporal block.

use std::collections::VecDeque;

use dogwood_language::{LoweredPolicySet, TemporalEngine};
use dogwood_local_engine::{LocalTemporalEngine, TickRate};

use super::leaf::Leaf;
use super::occurrence::Occurrence;
use super::tally::{Outlook, Tally};
use crate::event::{Event, Kind};

/// How many past events are shown for each that a block looks for.
const WITNESSES: usize = 3;

pub(super) enum Monitor {
    Tallies {
        tallies: Vec<Tally>,
        /// How many events it has had.
        places: u64,
    },
    Stock(Box<Stock>),
}

/// Dogwood's own, which is given only the events that can matter.
pub(super) struct Stock {
    engine: LocalTemporalEngine,
    /// The times of the last events that it looks for.
    recent: VecDeque<i64>,
    /// Whether it has had no event that it needs, and looks at no field of a request. Its value is
    /// the same for all requests until it has.
    blank: bool,
    /// Its latest value, and the request that that was for.
    value: Option<(i64, bool)>,
}

impl Monitor {
    pub fn new(leaf: &Leaf, lowered: &LoweredPolicySet) -> Result<Self, dogwood_language::Error> {
        if let Some((_, patterns)) = &leaf.formula {
            return Ok(Self::Tallies {
                tallies: patterns.iter().cloned().map(Tally::new).collect(),
                places: 0,
            });
        }
        let mut engine = LocalTemporalEngine::new().with_tick_rate(TickRate::NANOS);
        // It is only ever asked when its one block is needed.
        engine.disable_slicing();
        engine.prepare(std::slice::from_ref(&leaf.field), lowered.cedar_schema(), &[])?;
        let blank = leaf.request_fields.is_empty() && !leaf.sees_the_present;
        Ok(Self::Stock(Stock { engine, recent: VecDeque::new(), blank, value: None }.into()))
    }

    /// For an event that the block needs, and for which it is not asked.
    pub fn observe(&mut self, leaf: &Leaf, event: &impl Occurrence, labels: &[String]) {
        match self {
            Self::Tallies { tallies, places } => {
                *places += 1;
                tallies.iter_mut().for_each(|tally| tally.observe(event, *places));
            }
            Self::Stock(stock) => {
                stock.note(leaf, event);
                let presumed = leaf.presume(event.event()).map(|presumed| presumed.for_dogwood(labels));
                stock.engine.step_monitors(&presumed.unwrap_or_else(|| event.for_dogwood(labels)));
            }
        }
    }

    /// Adds the request, unless it is a probe, and gives the block's value for it. `None` if that depends
    /// on the requests in flight.
    pub fn decide(
        &mut self,
        leaf: &Leaf,
        request: &impl Occurrence,
        outlook: Outlook,
        labels: &[String],
    ) -> Result<Option<bool>, String> {
        let logged = request.event().kind != Kind::Probe && leaf.needs(request);
        if logged && matches!(self, Self::Tallies { .. }) {
            self.observe(leaf, request, labels);
        }
        match self {
            Self::Tallies { tallies, .. } => {
                Ok(leaf.formula.as_ref().and_then(|(own, _)| own.truth(tallies, request, outlook)))
            }
            Self::Stock(_) if outlook.flights.iter().any(|flight| leaf.awaits(flight)) => Ok(None),
            Self::Stock(stock) => {
                if logged {
                    stock.note(leaf, request);
                }
                stock.decide(leaf, request, labels).map(Some)
            }
        }
    }

    /// The times of the latest events that its value for this request rests on.
    pub fn witnesses(&self, leaf: &Leaf, request: &Event) -> Vec<i64> {
        match self {
            Self::Tallies { tallies, .. } => {
                tallies.iter().flat_map(|tally| tally.times(request).take(WITNESSES)).collect()
            }
            Self::Stock(stock) => {
                stock.recent.iter().copied().filter(|time| request.time - time <= leaf.reach).collect()
            }
        }
    }
}

impl Stock {
    fn note(&mut self, leaf: &Leaf, event: &impl Occurrence) {
        self.blank = false;
        if leaf.sought.iter().any(|sought| sought.matches(event)) {
            self.recent.push_front(event.event().time);
            self.recent.truncate(WITNESSES);
        }
    }

    fn decide(&mut self, leaf: &Leaf, request: &impl Occurrence, labels: &[String]) -> Result<bool, String> {
        let (id, probe) = (request.event().request, request.event().kind == Kind::Probe);
        if let Some((_, holds)) = self.value.filter(|&(own, _)| self.blank || (probe && own == id)) {
            return Ok(holds);
        }
        // A block that notices every event would notice a probe too, so it is put back after.
        let saved = (probe && !leaf.selective).then(|| self.engine.share_leaf_state());
        let saved = saved.transpose().map_err(|error| error.to_string())?;
        self.engine.observe(&request.for_dogwood(labels));
        let holds = self.engine.evaluate()?.into_values().next().ok_or("a temporal block had no value")?;
        if let Some(saved) = saved {
            self.engine.adopt_leaf_state(&saved).map_err(|error| error.to_string())?;
        }
        self.value = Some((id, holds));
        Ok(holds)
    }
}
