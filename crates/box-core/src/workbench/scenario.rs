//! `box policy test`: timed requests, and the verdicts that they should get.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value as Json;
use toml::Spanned;

use super::player::Held;
use super::{Description, Error, Player};
use crate::config::{Caller, Config, parse_duration, parse_toml};
use crate::event::{Action, Fields, Kind, Outcome, Value};
use crate::policy::Policy;
use crate::source::Mistake;
use crate::text::printable;
use crate::{Denial, EventLog, LoadError, SourceFile};

const MAX_REPEATS: u32 = 1_000_000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    policy: Option<PathBuf>,
    scenario: Vec<Scenario>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Scenario {
    name: Spanned<String>,
    step: Vec<Step>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Step {
    action: Spanned<String>,
    at: Option<Spanned<String>>,
    #[serde(default)]
    input: BTreeMap<String, Json>,
    #[serde(default)]
    output: Fields,
    #[serde(default)]
    fails: bool,
    repeat: Option<u32>,
    expect: Option<Verdict>,
    rule: Option<String>,
    retry_after: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Permit,
    Ask,
    Deny,
}

/// One file of them.
pub struct Scenarios {
    file: SourceFile,
    document: Document,
}

#[derive(Serialize)]
pub struct Tested {
    file: PathBuf,
    name: String,
    pub passed: bool,
    /// The first step that did not go as expected.
    failure: Option<String>,
}

impl fmt::Display for Tested {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let file = self.file.file_name().unwrap_or_default().to_string_lossy();
        write!(
            f,
            "{:<6}  {}: {}",
            if self.passed { "ok" } else { "FAILED" },
            printable(&file),
            printable(&self.name)
        )?;
        self.failure.iter().try_for_each(|failure| write!(f, "\n  {}", printable(failure)))
    }
}

impl Step {
    /// What is wrong with the verdict, if anything.
    fn judge(&self, played: &Result<Held, Denial>) -> Option<String> {
        let (verdict, rule, wait) = match played {
            Ok(held) => (Verdict::Permit, held.rule(), None),
            Err(denial) => (
                if denial.verdict() == "ask" { Verdict::Ask } else { Verdict::Deny },
                denial.rule(),
                denial.retry_after,
            ),
        };
        let got =
            played.as_ref().map_or_else(ToString::to_string, |_| format!("it was permitted by `{rule}`"));
        let expected = match (self.expect.unwrap_or(Verdict::Permit), &self.rule, self.retry_after) {
            (Verdict::Permit, ..) if verdict != Verdict::Permit => "a permit".into(),
            (Verdict::Ask, ..) if verdict != Verdict::Ask => "a question".into(),
            (Verdict::Deny, ..) if verdict != Verdict::Deny => "a denial".into(),
            (_, Some(wanted), _) if wanted != rule => format!("the rule `{wanted}`"),
            (.., Some(wanted)) if Some(wanted) != wait => {
                return Some(format!(
                    "expected a wait of {wanted} s, but {}",
                    wait.map_or("no wait helps".into(), |wait| format!("it is {wait} s"))
                ));
            }
            _ => return None,
        };
        Some(format!("expected {expected}, but {got}"))
    }

    /// It succeeds, unless the step says otherwise.
    fn outcome(&self, action: Action) -> (Kind, Fields) {
        let (kind, mut output) = match action {
            _ if self.fails => return Outcome::Failed.event(action),
            Action::HttpRequest => Outcome::Status(200).event(action),
            Action::WebSocketConnect => Outcome::Status(101).event(action),
            Action::ShellExec | Action::ShellSpawn => Outcome::Status(0).event(action),
            Action::Tool(_) => (Kind::Response, Fields::new([("reply", Value::Text("result".into()))])),
            Action::FsRead | Action::FsWrite => Outcome::DescriptorIssued.event(action),
            Action::FsDelete | Action::FsMove => Outcome::Completed.event(action),
            Action::NetConnect | Action::McpCall => Outcome::Happened.event(action),
        };
        for name in ["status", "result", "reply", "structured"] {
            self.output.get(name).into_iter().for_each(|value| output.set(name, value.clone()));
        }
        (kind, output)
    }
}

impl Scenarios {
    pub fn read(path: &Path) -> Result<Self, LoadError> {
        let file = SourceFile::read(path)?;
        Ok(Self { document: parse_toml(&file)?, file })
    }

    /// The policy that it names in place of the box's.
    pub fn policy(&self) -> Option<PathBuf> {
        Some(self.file.path.with_file_name("").join(self.document.policy.as_ref()?))
    }

    pub fn run(&self, policy: Policy, config: &Config, caller: &Caller) -> Result<Vec<Tested>, Error> {
        let policy = Arc::new(policy);
        let run = |scenario: &Scenario| {
            let failure =
                self.play(scenario, &Arc::new(EventLog::rehearsal(policy.clone())?), config, caller)?;
            Ok(Tested {
                file: self.file.path.clone(),
                name: scenario.name.get_ref().clone(),
                passed: failure.is_none(),
                failure,
            })
        };
        self.document.scenario.iter().map(run).collect()
    }

    fn play(
        &self,
        scenario: &Scenario,
        log: &Arc<EventLog>,
        config: &Config,
        caller: &Caller,
    ) -> Result<Option<String>, LoadError> {
        let (mut players, mut now) = (HashMap::new(), 0);
        for step in &scenario.step {
            let at = |mistake: Mistake| mistake.at(&self.file, step.action.span().start);
            let described = Description::new(
                step.action.get_ref(),
                step.input.clone(),
                &config.workspace,
                &config.home.real,
                caller,
            )
            .map_err(at)?;
            let (kind, output) = step.outcome(described.action);
            if let Some((name, _)) = step.output.iter().find(|(name, _)| output.get(name).is_none()) {
                return Err(at(Mistake::new(
                    format!("its output has no field `{name}`"),
                    "use `status`, `result`, `reply` or `structured`",
                )));
            } else if step.repeat.is_some_and(|repeat| !(1..=MAX_REPEATS).contains(&repeat)) {
                return Err(at(Mistake::new("`repeat` is out of range", "use 1 to 1000000")));
            }
            if let Some(text) = &step.at {
                let time = parse_duration(text.get_ref()).map(|time| time.as_nanos() as i64);
                let time =
                    time.and_then(|time| if time < now { Err("put the steps in order") } else { Ok(time) });
                now = time.map_err(|fix| {
                    self.file.error(text.span().start, "it is not a time at or after the last step's", fix)
                })?;
                log.move_on(now);
            }
            let new = |(source, run): &(String, String)| Player::new(log, config, source, run);
            let run = described.text("run").filter(|_| !described.action.is_tool()).unwrap_or("test");
            let player = players.entry((described.source().into(), run.into())).or_insert_with_key(new);
            for round in 1..=step.repeat.unwrap_or(1) {
                let played = player.play(&described, None);
                if let Some(failure) = step.judge(&played) {
                    let round = step.repeat.map(|_| format!(" (round {round})")).unwrap_or_default();
                    return Ok(Some(format!(
                        "{}{round}: {failure}",
                        self.file.place(step.action.span().start)
                    )));
                }
                played.into_iter().for_each(|held| held.finish(kind, &output));
            }
        }
        Ok(None)
    }
}
