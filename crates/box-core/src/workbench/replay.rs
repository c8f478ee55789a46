//! Decides recorded requests again, under the present files.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use jiff::Timestamp;
use serde::Serialize;

use super::player::Held;
use super::{Description, Error, Player};
use crate::config::{Config, Overrides};
use crate::event::{Action, Event, Value};
use crate::policy::Policy;
use crate::records::files::Part;
use crate::records::read::{Act, Only, acts, acts_of};
use crate::text::printable;
use crate::{EventLog, Reason, Request, Standing};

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
        // A reset is a run of its own, with two lines.
        let others = crate::records::files::parts(records)?;
        let is_reset = |part: &&Part| {
            part.run < parts[0].run
                && !part.has_decisions()
                && part.tail().iter().any(|line| line["action"] == "history:reset")
        };
        let reset = others
            .iter()
            .rfind(is_reset)
            .and_then(|part| part.tail().first()?["time"].as_str()?.parse::<Timestamp>().ok());
        let is_history = |act: &Act| {
            *act.run != parts[0].run
                && Some(act.time) > reset
                && (first - reach..last).contains(&act.request.time)
        };
        acts(records, first - reach, &Only::All, |act| all.extend(Some(act).filter(is_history)))?;
    }
    // A launch is recorded under both of its actions, and decided under both at once.
    all.retain(|act| act.request.action != Action::ShellExec);
    all.sort_by_key(|act| act.request.time);

    let log = Arc::new(EventLog::rehearsal(policy.into())?);
    let (mut players, mut open) = (HashMap::new(), BTreeMap::<(i64, usize), (Held, Event)>::new());
    let (mut replayed, mut covering) = (Replayed { decisions: 0, flips: Vec::new() }, HashSet::new());
    for (index, act) in all.into_iter().enumerate() {
        while let Some(ended) = open.first_entry().filter(|first| first.key().0 <= act.request.time) {
            let (held, outcome) = ended.remove();
            log.move_on(outcome.time);
            held.finish(outcome.kind, &outcome.output);
        }
        let own = *act.run == parts[0].run;
        replayed.decisions += usize::from(own);
        let described =
            Description { action: act.request.action, input: act.request.input.clone(), on_host: false };
        let new = |(run, source): &(Arc<str>, String)| {
            Player::new(&log, &configure(act.flags.as_deref()), source, run)
        };
        let player = players.entry((act.run.clone(), described.source().to_owned())).or_insert_with_key(new);
        log.move_on(act.request.time);
        let is_cut = matches!((described.input.get("args"), described.input.get("arg_count")), (Some(Value::Set(args)), Some(&Value::Int(count))) if count as usize > args.len());
        // What another run was refused stays undone, and so does what cannot be decided again.
        if !act.went_ahead()
            && (!own || is_cut || UNREPEATABLE.contains(&&*act.rule) || act.rule.starts_with("protect."))
        {
            let request = Request::new(described.action, act.subject, described.input);
            let _ =
                player.actor.decide(request.with_standing(Standing::Refused(Reason::new("recorded", ""))));
            continue;
        }
        // Which launch it descends from is not recorded, but one of its run must still cover it.
        let recorded = Some(&*act.rule)
            .filter(|&rule| act.refusal.is_none() && (rule != "descendant" || covering.contains(&act.run)));
        let played = player.play(&described, Some(recorded.unwrap_or_default()));
        covering.extend(played.as_ref().is_ok_and(|held| held.covers_descendants).then(|| act.run.clone()));
        let unanswered =
            played.as_ref().is_err_and(|denial| denial.verdict() == "ask" && denial.rule() == act.rule);
        if own
            && !unanswered
            && (played.is_ok() != act.refusal.is_none()
                || played.as_ref().is_err_and(|denial| denial.verdict() == "ask"))
        {
            let was = if act.refusal.is_none() { "permit" } else { "deny" };
            let (verdict, rule) = played.as_ref().map_or_else(
                |denial| (denial.verdict(), denial.rule().into()),
                |held| ("permit", held.rule().into()),
            );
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
