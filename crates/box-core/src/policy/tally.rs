//! The past events that match one pattern, kept so that no question about them needs a scan.

use std::collections::{HashMap, VecDeque};

use super::leaf::Sought;
use super::occurrence::Occurrence;
use crate::event::{Event, Kind, Value};

/// A past event whose arguments are literals, wildcards or fields of the request.
#[derive(Clone, Debug)]
pub(super) struct Pattern {
    pub sought: Sought,
    /// Each of its fields that must equal one of the request's.
    pub joined: Vec<(String, String)>,
    pub measure: Measure,
    /// In nanoseconds.
    pub window: i64,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Measure {
    Latest,
    Count,
    Sum(String),
}

/// When a request is decided, and what could happen before it is.
#[derive(Clone, Copy)]
pub(crate) struct Outlook<'a> {
    pub now: i64,
    /// Whether to count its own `::request`, which is not in the log.
    pub own: bool,
    /// Permitted requests that have no outcome yet.
    pub flights: &'a [&'a Event],
}

pub(super) struct Tally {
    pattern: Pattern,
    /// By the values of the joined fields.
    series: HashMap<Vec<Value>, Series>,
    /// The size at which expired series are next removed.
    sweep_at: usize,
}

#[derive(Default)]
struct Series {
    /// The time of each event, and the total before it.
    events: VecDeque<(i64, i128)>,
    total: i128,
    /// The place of the latest among all events.
    place: u64,
}

impl Series {
    /// The index of the first event at or after `start`.
    fn first(&self, start: i64) -> usize {
        match self.events.front() {
            Some(&(time, _)) if time < start => self.events.partition_point(|&(time, _)| time < start),
            _ => 0,
        }
    }
}

impl Pattern {
    fn key_of_request(&self, request: &impl Occurrence) -> Option<Vec<Value>> {
        self.joined.iter().map(|(_, path)| Some(request.context(path)?.into_owned())).collect()
    }

    /// The least and the most that `event` adds when it is logged as `kind`, if it could match `key`.
    fn foresee(&self, event: &Event, kind: Kind, key: &[Value]) -> Option<(i128, i128)> {
        let agrees = |((path, _), wanted): (&(String, String), &Value)| {
            path.starts_with("output.") || event.logged(path).is_some_and(|own| *own == *wanted)
        };
        if !self.sought.may_match_input(event, kind) || !self.joined.iter().zip(key).all(agrees) {
            return None;
        }
        Some(match &self.measure {
            Measure::Sum(path) if path.starts_with("output.") => (i64::MIN.into(), i64::MAX.into()),
            _ => (self.amount(event), self.amount(event)),
        })
    }

    fn amount(&self, event: &impl Occurrence) -> i128 {
        match &self.measure {
            Measure::Sum(path) => event.logged(path).and_then(|value| value.as_int()).unwrap_or(0).into(),
            _ => 1,
        }
    }
}

/// What a tally holds for one request.
#[derive(Default)]
pub(super) struct Reading {
    /// The place of the latest match in the window.
    pub latest: Option<u64>,
    /// Whether a request in flight could become a match.
    pub pending: bool,
    /// The least and the most that the total could be.
    pub range: (i128, i128),
}

impl Tally {
    pub fn new(pattern: Pattern) -> Self {
        Self { pattern, series: HashMap::new(), sweep_at: 0 }
    }

    pub fn observe(&mut self, event: &impl Occurrence, place: u64) {
        let Self { pattern, series, sweep_at } = self;
        if !pattern.sought.matches(event) {
            return;
        }
        let key = pattern.joined.iter().map(|(path, _)| Some(event.logged(path)?.into_owned()));
        let Some(key) = key.collect() else { return };
        let time = event.event().time;
        let start = time.saturating_sub(pattern.window);
        if series.len() > *sweep_at {
            series.retain(|_, series| series.events.back().is_some_and(|&(time, _)| time >= start));
            *sweep_at = 2 * series.len() + 64;
        }
        let series = series.entry(key).or_default();
        let spent =
            if pattern.measure == Measure::Latest { series.events.len() } else { series.first(start) };
        series.events.drain(..spent);
        series.events.push_back((time, series.total));
        (series.total, series.place) = (series.total + pattern.amount(event), place);
    }

    pub fn read(&self, request: &impl Occurrence, outlook: Outlook) -> Reading {
        let (pattern, mut reading) = (&self.pattern, Reading::default());
        let Some(key) = pattern.key_of_request(request) else { return reading };
        if let Some(series) = self.series.get(&key)
            && let Some((_, before)) =
                series.events.get(series.first(outlook.now.saturating_sub(pattern.window)))
        {
            (reading.latest, reading.range) =
                (Some(series.place), (series.total - before, series.total - before));
        }
        if let Some((own, _)) =
            outlook.own.then(|| pattern.foresee(request.event(), Kind::Request, &key)).flatten()
        {
            (reading.latest, reading.range) =
                (Some(u64::MAX), (reading.range.0 + own, reading.range.1 + own));
        }
        for flight in outlook.flights.iter().filter(|_| !pattern.sought.unexpected) {
            let outcome = |kind| pattern.foresee(flight, kind, &key);
            if let Some((least, most)) = outcome(Kind::Response).or_else(|| outcome(Kind::Error)) {
                reading.pending = true;
                reading.range = (reading.range.0 + least.min(0), reading.range.1 + most.max(0));
            }
        }
        reading
    }

    /// The times of the matches in the window, latest first.
    pub fn times(&self, request: &Event) -> impl Iterator<Item = i64> {
        let start = request.time.saturating_sub(self.pattern.window);
        let series = self.pattern.key_of_request(request).and_then(|key| self.series.get(&key));
        let times = series.into_iter().flat_map(|series| series.events.iter().rev()).map(|&(time, _)| time);
        times.take_while(move |&time| time >= start)
    }
}
