//! Gives new temporal blocks their past, from the records.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;

use super::{Fault, History, HistoryError};
use crate::event::{Action, Event, Kind, Value};
use crate::policy::Policy;
use crate::records::read::acts;

/// What makes two events the same one. The records fold a file's decisions, so those are only counted.
#[derive(PartialEq, Eq, Hash)]
enum Identity {
    Request(i64),
    File([Option<Value>; 4]),
}

fn identity(event: &Event) -> (Action, Kind, Identity) {
    let identity = match event.action.is_file() {
        true => {
            Identity::File(["run", "source", "path", "operation"].map(|name| event.input.get(name).cloned()))
        }
        false => Identity::Request(event.request),
    };
    (event.action, event.kind, identity)
}

#[derive(Default)]
pub(crate) struct Filled {
    /// By block: the time up to which the records have only a guess at its events.
    pub doubts: BTreeMap<usize, i64>,
    /// Requests under a budget whose outcome is still to come.
    pub in_flight: Vec<Event>,
}

/// Adds the recorded events from `start` on that these blocks of the policy need, unless the history has them.
pub(crate) fn fill(
    history: &mut History,
    records: &Path,
    start: i64,
    policy: &Policy,
    blocks: &[usize],
) -> Result<Filled, HistoryError> {
    let (mut events, mut filled) = (Vec::new(), Filled::default());
    let each = acts(records, start, &policy.sought_by(blocks), |act| {
        for event in act.events().filter(|event| event.time >= start && policy.any_needs(blocks, event)) {
            for &block in
                blocks.iter().filter(|&&block| act.guessed_from < start && policy.any_needs(&[block], &event))
            {
                let until = filled.doubts.entry(block).or_default();
                *until = event.time.max(*until);
            }
            events.push(event);
        }
        if act.went_ahead()
            && act.outcome.is_none()
            && act.request.action.is_message()
            && policy.is_budgeted(&act.request)
        {
            filled.in_flight.push(act.request);
        }
    });
    each.map_err(|error| Fault::from(error).at(records))?;
    if events.is_empty() {
        return Ok(filled);
    }
    let (mut held, mut times) = (HashMap::<_, usize>::new(), HashSet::new());
    history.each(start, |event| {
        times.insert(event.time);
        *held.entry(identity(&event)).or_default() += 1;
    })?;
    events.sort_by_key(|event| event.time);
    events.retain(|event| {
        held.get_mut(&identity(event)).filter(|left| **left > 0).map(|left| *left -= 1).is_none()
    });
    let mut latest = 0;
    for event in &mut events {
        latest = (event.time.max(latest + 1)..).find(|time| !times.contains(time)).unwrap_or(event.time);
        event.time = latest;
    }
    // In pieces, since sled holds a batch in memory several times over.
    events.chunks(4096).try_for_each(|events| history.write(events, None, 0)).map(|()| filled)
}
