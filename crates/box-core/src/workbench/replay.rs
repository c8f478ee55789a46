//! Decides recorded requests again, under the present files.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use jiff::Timestamp;
use serde::Serialize;

use super::player::Held;
use super::{Description, Error, Player};
use crate::EventLog;
use crate::config::{Config, Overrides};
use crate::event::{Action, Event};
use crate::policy::Policy;
use crate::records::files::Part;
use crate::records::read::{Act, Only, acts, acts_of};
use crate::text::printable;

/// Refusals that rest on more than a record holds, and that no policy lifts.
const UNREPEATABLE: [&str; 12] = [
    "authority",
    "credential",
    "fault",
    "nameless",
    "own_files",
    "paused",
    "pinned",
    "schema",
    "sockets",
    "tunnel",
    "unlistable",
    "unlisted",
];

#[derive(Serialize)]
pub struct Flip {
    time: Timestamp,
    run: String,
    action: Action,
    subject: String,
    was: &'static str,
    was_rule: String,
    verdict: &'static str,
    rule: String,
}

pub struct Replayed {
    pub decisions: usize,
    pub flips: Vec<Flip>,
}

impl fmt::Display for Flip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { time, action, subject, was, was_rule, verdict, rule, .. } = self;
        f.write_str(&printable(&format!(
            "{time:.0}  {was} -> {verdict}  {}  {subject}  [{was_rule} -> {rule}]",
            action.name()
        )))
    }
}

/// The flips in the run that has these `parts`. The other runs in `records` are its history.
/// `configure` gives the configuration with a run's flags.
pub fn replay(
    parts: &[Part],
    records: &Path,
    policy: Policy,
    configure: impl Fn(Option<&Overrides>) -> Arc<Config>,
) -> Result<Replayed, Error> {
    let mut all = Vec::<Act>::new();
    acts_of(parts, &Only::All, |act| all.push(act))?;
    let times = || all.iter().map(|act| act.request.time);
    if let Some(((first, last), reach)) = times().min().zip(times().max()).zip(policy.reach()) {
        let is_history =
            |act: &Act| *act.run != parts[0].run && (first - reach..last).contains(&act.request.time);
        acts(records, first - reach, &Only::All, |act| all.extend(Some(act).filter(is_history)))?;
    }
    // A launch is recorded under both of its actions, and decided under both at once.
    all.retain(|act| act.request.action != Action::ShellExec);
    all.sort_by_key(|act| act.request.time);

    let log = Arc::new(EventLog::rehearsal(policy.into())?);
    let (mut players, mut open) = (HashMap::new(), BTreeMap::<(i64, usize), (Held, Event)>::new());
    let mut replayed = Replayed { decisions: 0, flips: Vec::new() };
    for (index, act) in all.into_iter().enumerate() {
        while let Some(ended) = open.first_entry().filter(|first| first.key().0 <= act.request.time) {
            let (held, outcome) = ended.remove();
            log.move_on(outcome.time);
            held.finish(outcome.kind, &outcome.output);
        }
        let own = *act.run == parts[0].run;
        replayed.decisions += usize::from(own);
        // What another run was refused stays undone.
        if UNREPEATABLE.contains(&&*act.rule)
            || act.rule.starts_with("protect.")
            || !(own || act.went_ahead())
        {
            continue;
        }
        let described =
            Description { action: act.request.action, input: act.request.input.clone(), on_host: false };
        let new = |(run, source): &(Arc<str>, String)| {
            Player::new(&log, &configure(act.flags.as_deref()), source, run)
        };
        let player = players.entry((act.run.clone(), described.source().to_owned())).or_insert_with_key(new);
        log.move_on(act.request.time);
        let played = player.play(&described, Some(if act.refusal.is_none() { &act.rule } else { "" }));
        if own && played.is_ok() != act.refusal.is_none() {
            let (verdict, was, rule) = match &played {
                Ok(held) => ("permit", "deny", held.rule().into()),
                Err(denial) => ("deny", "permit", denial.rule().into()),
            };
            let (run, subject, was_rule) = (act.run.to_string(), act.subject.clone(), act.rule.clone());
            replayed.flips.push(Flip {
                time: act.time,
                run,
                action: described.action,
                subject,
                was,
                was_rule,
                verdict,
                rule,
            });
        }
        match (played, act.went_ahead(), act.outcome) {
            // Later requests would have waited for it.
            (Ok(held), _, Some(outcome)) if held.is_budgeted() => held.finish(outcome.kind, &outcome.output),
            (Ok(held), _, Some(outcome)) => drop(open.insert((outcome.time, index), (held, outcome))),
            (Ok(held), went_ahead, None) if went_ahead || !act.request.responds() => held.release(),
            // It was never made, and counts as having happened.
            _ => {}
        }
    }
    Ok(replayed)
}
