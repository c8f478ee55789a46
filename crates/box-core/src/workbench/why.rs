//! A verdict with its grounds, and the smallest change that would turn a denial.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::path::Path;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::{Description, Error, Player, learn};
use crate::LoadError;
use crate::config::Caller;
use crate::denial::Witness;
use crate::event::{Action, Fields};
use crate::policy::Policy;
use crate::records::files::parts;
use crate::records::read::{Act, Only, Refusal, acts_of};
use crate::text::{clip, printable};

/// How many of the last denials are explained.
const LAST: usize = 5;

#[derive(Clone, Serialize, Deserialize)]
pub enum Question {
    LastDenials,
    Requests(Vec<Description>),
}

#[derive(Serialize, Deserialize)]
pub struct Explanation {
    /// Only one that was really made has these two.
    time: Option<Timestamp>,
    run: Option<String>,
    action: Action,
    subject: String,
    verdict: String,
    /// False if a denial is only recorded.
    enforced: bool,
    rule: String,
    /// Where the rule is written.
    origin: Option<String>,
    reason: Option<String>,
    because: Vec<Witness>,
    retry_after: Option<u64>,
    fix: Option<String>,
}

impl Question {
    /// Whether a path can be read and written, or a URL fetched. It is resolved as `caller` sees it.
    pub fn about(target: Option<&str>, caller: &Caller, inside: bool) -> Result<Self, LoadError> {
        let Some(target) = target else { return Ok(Self::LastDenials) };
        let home = caller.home()?.real;
        let asked: &[_] = match crate::paths::expand(target, &caller.cwd, &home).is_dir() {
            _ if target.contains("://") => &[("net:connect", "url", None), ("http:request", "url", None)],
            true => &[("fs:read", "path", Some("enumerate")), ("fs:write", "path", None)],
            false => &[("fs:read", "path", None), ("fs:write", "path", None)],
        };
        let describe = |&(action, field, operation): &(_, &str, Option<&str>)| {
            let fields = [(field, target)].into_iter().chain(operation.map(|own| ("operation", own)));
            let fields: BTreeMap<_, _> = fields.map(|(name, value)| (name.into(), value.into())).collect();
            let described = Description::new(action, fields, &caller.cwd, &home, caller)
                .map_err(|mistake| mistake.about(target))?;
            Ok(Description { on_host: described.on_host && !inside, ..described })
        };
        asked.iter().map(describe).collect::<Result<_, _>>().map(Self::Requests)
    }

    /// `player` gives the sandbox that a `source` names. With `run`, nothing of any other run is told.
    pub fn answer(
        &self,
        player: impl Fn(&str) -> Player,
        records: &Path,
        run: Option<&str>,
    ) -> Result<Vec<Explanation>, Error> {
        let mut answers: Vec<_> = match self {
            Self::Requests(requests) => {
                requests.iter().map(|described| player(described.source()).explain(described)).collect()
            }
            Self::LastDenials => {
                let player = player("agent");
                last_denials(records, run)?.iter().map(|act| player.recall(act)).collect()
            }
        };
        let witnesses = answers.iter_mut().flat_map(|answer| &mut answer.because);
        for witness in witnesses.filter(|witness| run.is_some_and(|run| witness.run.as_deref() != Some(run)))
        {
            (witness.subject, witness.run) = ("(in another run)".into(), None);
        }
        Ok(answers)
    }
}

/// Those of the latest run that had any, each told once, oldest first.
fn last_denials(records: &Path, run: Option<&str>) -> std::io::Result<VecDeque<Act>> {
    let (parts, mut last) = (parts(records)?, VecDeque::<Act>::new());
    for own in
        parts.chunk_by(|a, b| a.run == b.run).rev().filter(|own| run.is_none_or(|run| own[0].run == run))
    {
        acts_of(own, &Only::Denials, |act| {
            // A launch is recorded under both of its actions.
            if act.refusal.is_none() || act.request.action == Action::ShellExec {
                return;
            }
            let same = |other: &Act| {
                (other.request.action, &other.subject, &other.rule)
                    == (act.request.action, &act.subject, &act.rule)
            };
            if !last.iter().any(|other| same(other) && other.request.time > act.request.time) {
                last.retain(|other| !same(other));
                last.insert(last.partition_point(|other| other.request.time < act.request.time), act);
                last.drain(..last.len().saturating_sub(LAST));
            }
        })?;
        if !last.is_empty() {
            break;
        }
    }
    Ok(last)
}

impl Player {
    fn explain(&self, described: &Description) -> Explanation {
        let dry = Self { actor: self.actor.dry(), rules: self.rules.clone() };
        let played = dry.play(described, None);
        let verdict = played.as_ref().map_or_else(|denial| denial.verdict(), |_| "permit").into();
        let (rule, refusal) = match played {
            Ok(held) => (held.rule().to_owned(), None),
            Err(denial) => {
                let (rule, reason, enforced) =
                    (denial.rule().into(), denial.to_string(), !self.actor.turn().only_logs(&denial.cause));
                (
                    rule,
                    Some(Refusal {
                        reason,
                        enforced,
                        because: denial.because,
                        retry_after: denial.retry_after,
                    }),
                )
            }
        };
        let subject = described.input.subject(described.action);
        Explanation {
            verdict,
            ..self.compose(described.action, &described.input, subject, rule, refusal, Timestamp::now())
        }
    }

    fn recall(&self, act: &Act) -> Explanation {
        let (subject, rule) = (act.subject.clone(), act.rule.clone());
        let explanation = self.compose(
            act.request.action,
            &act.request.input,
            subject,
            rule,
            act.refusal.clone(),
            act.time,
        );
        Explanation { time: Some(act.time), run: Some(act.run.to_string()), ..explanation }
    }

    fn compose(
        &self,
        action: Action,
        input: &Fields,
        subject: String,
        rule: String,
        refusal: Option<Refusal>,
        time: Timestamp,
    ) -> Explanation {
        let policy = self.actor.policy();
        let fix = refusal.as_ref().and_then(|refusal| self.fix(&policy, action, input, &rule, refusal, time));
        let verdict = if refusal.is_some() { "deny" } else { "permit" }.into();
        let enforced = refusal.as_ref().is_none_or(|refusal| refusal.enforced);
        let (reason, because, retry_after) =
            refusal.map(|own| (Some(own.reason), own.because, own.retry_after)).unwrap_or_default();
        Explanation {
            time: None,
            run: None,
            action,
            subject,
            verdict,
            enforced,
            origin: policy.origin(&rule),
            rule,
            reason,
            because,
            retry_after,
            fix,
        }
    }

    fn fix(
        &self,
        policy: &Policy,
        action: Action,
        input: &Fields,
        rule: &str,
        refusal: &Refusal,
        time: Timestamp,
    ) -> Option<String> {
        let wait = refusal
            .retry_after
            .and_then(|seconds| time.checked_add(SignedDuration::from_secs(seconds.try_into().ok()?)).ok());
        let change = match policy.origin(rule) {
            Some(_) if rule.starts_with("dev.") => {
                Some("answer its question, on the run's terminal or in `box watch`".into())
            }
            Some(_) => learn::exactly(action, input)
                .map(|test| format!("add this to the rule `{rule}`: unless {{ {test} }}")),
            None => learn::grant(action, input, rule, &self.rules.view().home),
        };
        let options = [
            wait.map(|end| format!("wait until {end:.0}")),
            change,
            (!refusal.because.is_empty()).then(|| "run `box history reset`".into()),
        ];
        Some(options.into_iter().flatten().collect::<Vec<_>>().join("; or ")).filter(|fix| !fix.is_empty())
    }
}

impl Explanation {
    pub fn is_permit(&self) -> bool {
        self.reason.is_none()
    }

    /// For a denial: what it was, and what would allow it or else why nothing would.
    pub fn brief(&self) -> [String; 2] {
        let verdict = if self.enforced { "denied" } else { "would deny" };
        let why =
            || self.reason.as_deref().and_then(|own| own.rsplit("]: ").next()).unwrap_or_default().into();
        [
            format!("{verdict} {} {} [{}]", self.action.name(), clip(&self.subject, 200), self.rule),
            format!(
                "  {}",
                self.fix.as_ref().map_or_else(why, |fix| format!("to allow it: {}", clip(fix, 500)))
            ),
        ]
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let when = self.time.map(|time| format!("{time:.0}  ")).unwrap_or_default();
        let mut lines = vec![format!(
            "{when}{:<6}  {}  {}  [{}]",
            self.verdict,
            self.action.name(),
            self.subject,
            self.rule
        )];
        lines.extend(self.reason.iter().map(|reason| format!("  {reason}")));
        lines.extend(
            (!self.enforced).then(|| "  This is not enforced, since the policy is `log_only`.".into()),
        );
        lines.extend(self.origin.iter().map(|origin| format!("  rule: {origin}")));
        for Witness { time, event, subject, run } in &self.because {
            let run = run.as_ref().map(|run| format!(", in run {run}")).unwrap_or_default();
            lines.push(format!("  after: {time:.0}  {event}  {subject}{run}"));
        }
        lines.extend(self.fix.iter().map(|fix| format!("  to allow it: {fix}")));
        f.write_str(&lines.iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n"))
    }
}
