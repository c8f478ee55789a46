//! The decision loop: a temporal monitor for each block, and a slice of rules for each action.

use std::sync::Arc;

use dogwood_language::TemporalEngine;
use dogwood_local_engine::{LocalTemporalEngine, TickRate};

use super::slice::{Matches, Slice};
use super::{Policy, schema};
use crate::event::{Event, Kind};

pub(crate) struct Engine {
    policy: Arc<Policy>,
    monitors: Vec<Monitor>,
    /// By action, built at first use.
    slices: Vec<Slice>,
}

struct Monitor {
    engine: LocalTemporalEngine,
    /// Whether it has had no event that it needs, and looks at no field of a request. Its value is
    /// the same for all requests until it has.
    blank: bool,
    blank_value: Option<bool>,
}

impl Engine {
    pub fn new(policy: Arc<Policy>) -> Result<Self, dogwood_language::Error> {
        let mut monitors = Vec::new();
        if let Some(lowered) = &policy.lowered {
            for leaf in &policy.leaves {
                let mut monitor = LocalTemporalEngine::new().with_tick_rate(TickRate::NANOS);
                // A monitor is only ever asked when its one block is needed.
                monitor.disable_slicing();
                monitor.prepare(std::slice::from_ref(&leaf.field), lowered.cedar_schema(), &[])?;
                monitors.push(Monitor {
                    engine: monitor,
                    blank: leaf.request_fields.is_empty(),
                    blank_value: None,
                });
            }
        }
        Ok(Self { policy, monitors, slices: Default::default() })
    }

    /// Adds an event that needs no verdict.
    pub fn observe(&mut self, event: &Event) {
        let mut converted = None;
        for (leaf, monitor) in self.policy.leaves.iter().zip(&mut self.monitors) {
            if leaf.needs(event) {
                monitor.blank = false;
                if let Some(presumed) = event.is_unanswered().then(|| leaf.presume(event)).flatten() {
                    monitor.engine.step_monitors(&schema::event(&presumed, event.time, &self.policy.labels));
                    continue;
                }
                monitor.engine.step_monitors(
                    converted.get_or_insert_with(|| schema::event(event, event.time, &self.policy.labels)),
                );
            }
        }
    }

    /// Adds a request, or a probe, and finds the rules that decide it.
    ///
    /// For a probe, each block in `frozen` keeps the value that is given for it, or else is given its own.
    pub fn evaluate(
        &mut self,
        event: &Event,
        frozen: &mut [(usize, Option<bool>)],
    ) -> Result<Arc<Matches>, String> {
        let policy = &*self.policy;
        let index = self.slices.iter().position(|slice| slice.action == event.action).unwrap_or_else(|| {
            self.slices.push(Slice::new(
                event.action,
                &policy.rules,
                policy.leaves_deciding(event.action).collect(),
            ));
            self.slices.len() - 1
        });
        let slice = &mut self.slices[index];
        let mut converted = None;
        let mut history = Vec::with_capacity(slice.leaves.len());
        for (index, (leaf, monitor)) in policy.leaves.iter().zip(&mut self.monitors).enumerate() {
            let deciding = policy.consults(leaf, event);
            if !deciding && slice.leaves.contains(&index) {
                history.push((leaf.field.id.as_str(), false));
            }
            if !deciding && (event.kind == Kind::Probe || !leaf.needs(event)) {
                continue;
            }
            let Monitor { engine: monitor, blank, blank_value } = monitor;
            *blank &= !leaf.needs(event);
            let mut kept = frozen.iter_mut().find(|(own, _)| *own == index).map(|(_, value)| value);
            if let Some(holds) = kept.as_deref().copied().flatten().or(blank_value.filter(|_| *blank)) {
                kept.into_iter().for_each(|kept| *kept = Some(holds));
                history.push((leaf.field.id.as_str(), holds));
                continue;
            }
            let converted = converted.get_or_insert_with(|| schema::event(event, event.time, &policy.labels));
            // A block that notices every event would notice a probe too, so it is put back after.
            let saved = (event.kind == Kind::Probe && !leaf.selective)
                .then(|| monitor.share_leaf_state())
                .transpose()
                .map_err(|error| error.to_string())?;
            monitor.observe(converted);
            if deciding {
                let holds = monitor.evaluate()?.remove(&leaf.field.id);
                *blank_value = holds;
                kept.iter_mut().for_each(|kept| **kept = holds);
                history.push((leaf.field.id.as_str(), holds.ok_or("a temporal block had no value")?));
            }
            if let Some(saved) = saved {
                monitor.adopt_leaf_state(&saved).map_err(|error| error.to_string())?;
            }
        }
        slice.evaluate(event, &history, &policy.rules, &policy.labels)
    }
}
