//! The records: append-only, hash-chained JSON Lines, in files of each run's own.
//!
//! docs/records.md describes format 1.

pub mod files;
pub mod read;
pub mod verify;
mod writer;

use std::borrow::Cow;
use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Serialize, Serializer};

use self::writer::Writer;
use crate::approvals::Question;
use crate::config::Overrides;
use crate::denial::Witness;
use crate::event::{Action, Event, Fields, Value};
use crate::launch::Process;
use crate::text::{clip, random_hex};

pub const FORMAT: u32 = 1;
const MAX_TEXT: usize = 4096;
const MAX_ITEMS: usize = 64;
const MAX_FOLDED: usize = 4096;

#[derive(Debug, thiserror::Error)]
#[error("cannot write the records in {}: {source}. If the disk is full, free some space and start the run again", .path.display())]
pub struct RecordError {
    path: PathBuf,
    source: io::Error,
}

/// The records of one run.
pub struct Records {
    run: String,
    /// `None` where nothing is really done.
    open: Option<Mutex<Open>>,
}

struct Open {
    writer: Writer,
    denials: usize,
    /// File decisions that are already recorded, how often each has recurred since, and when it last did.
    repeats: HashMap<Repeat, (u64, i64)>,
}

#[derive(PartialEq, Eq, Hash, Serialize)]
struct Repeat {
    action: Action,
    subject: String,
    verdict: &'static str,
    rule: String,
    source: Option<Value>,
    operation: Option<Value>,
}

#[derive(Serialize)]
pub(crate) struct Decision<'a> {
    pub action: Action,
    pub subject: Cow<'a, str>,
    pub verdict: &'static str,
    pub rule: &'a str,
    #[serde(flatten)]
    pub grounds: Option<Grounds<'a>>,
    #[serde(serialize_with = "as_text")]
    pub request: i64,
    #[serde(serialize_with = "clipped")]
    pub input: &'a Fields,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub process: Option<Process>,
    #[serde(flatten)]
    pub correlation: Option<&'a crate::Correlation>,
}

/// What only a denial has.
#[derive(Serialize)]
pub(crate) struct Grounds<'a> {
    pub reason: String,
    pub enforced: bool,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    pub because: &'a [Witness],
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry_after: Option<u64>,
}

/// JavaScript would round so large a number.
fn as_text<S: Serializer>(time: &i64, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(time)
}

fn clipped<S: Serializer>(fields: &&Fields, serializer: S) -> Result<S::Ok, S::Error> {
    // A launch's options are in its arguments already.
    let fields = fields.iter().filter(|(name, _)| *name != "options" || fields.get("program_path").is_none());
    serializer.collect_map(fields.map(|(name, value)| {
        let value = match value {
            Value::Text(text) if text.len() > MAX_TEXT => Cow::Owned(Value::text(clip(text, MAX_TEXT))),
            Value::Set(items) => Cow::Owned(Value::Set(
                items.iter().take(MAX_ITEMS).map(|item| clip(item, MAX_TEXT).into()).collect(),
            )),
            Value::List(_) | Value::Record(_) => match serde_json::to_string(value) {
                Ok(text) if text.len() > MAX_TEXT => Cow::Owned(Value::text(clip(&text, MAX_TEXT))),
                _ => Cow::Borrowed(value),
            },
            other => Cow::Borrowed(other),
        };
        (name, value)
    }))
}

/// They sort by their start.
pub fn new_run_id() -> String {
    format!("{}-{}", Timestamp::now().strftime("%Y%m%d-%H%M%S%3f"), random_hex(3))
}

impl Records {
    /// Starts a new run's. All in `directory` are kept within `limit` bytes.
    pub fn create(directory: &Path, limit: u64) -> Result<Self, RecordError> {
        let run = new_run_id();
        let writer = Writer::create(directory, &run, limit)?;
        Ok(Self { run, open: Some(Open { writer, denials: 0, repeats: HashMap::new() }.into()) })
    }

    /// For requests that are only tried out.
    pub fn none(run: &str) -> Self {
        Self { run: run.into(), open: None }
    }

    pub fn run(&self) -> &str {
        &self.run
    }

    pub fn denials(&self) -> usize {
        self.open.as_ref().map_or(0, |open| open.lock().denials)
    }

    fn with(&self, work: impl FnOnce(&mut Open) -> Result<(), RecordError>) -> Result<(), RecordError> {
        self.open.as_ref().map_or(Ok(()), |open| work(&mut open.lock()))
    }

    /// Keeps a secret that a sandbox has been given out of the lines from now on.
    pub fn conceal(&self, secret: &str) {
        self.open.iter().for_each(|open| open.lock().writer.conceal(secret));
    }

    /// Records the grants that the command line has added, if it has added any.
    pub fn flags(
        &self,
        Overrides { read, write, allow_hosts, presets, program, read_only, .. }: &Overrides,
        cwd: &Path,
    ) -> Result<(), RecordError> {
        let program = program.as_ref().filter(|own| crate::harness::Harness::implied_by(own).is_some());
        if read.is_empty()
            && write.is_empty()
            && allow_hosts.is_empty()
            && presets.is_empty()
            && program.is_none()
            && !read_only
        {
            return Ok(());
        }
        let whole = |paths: &[PathBuf]| -> Vec<_> {
            let whole = |path: &PathBuf| if path.starts_with("~") { path.clone() } else { cwd.join(path) };
            paths.iter().map(|path| whole(path).to_string_lossy().into_owned()).collect()
        };
        let flags = serde_json::json!({ "read": whole(read), "write": whole(write), "allow_hosts": allow_hosts, "presets": presets, "program": program, "read_only": read_only });
        self.with(|open| open.writer.add("flags", flags))
    }

    /// Records something that the person has done to the box.
    pub fn control(&self, action: &str, subject: &Path) -> Result<(), RecordError> {
        let body = serde_json::json!({ "action": action, "subject": subject.to_string_lossy(), "verdict": "permit", "rule": "user" });
        self.with(|open| open.writer.add("control", body).and_then(|()| open.writer.flush()))
    }

    /// Records what a person or the reviewer has said. Only `allow` counts as a permit.
    pub(crate) fn answer(
        &self,
        question: &Question,
        by: &str,
        answer: &str,
        reason: &str,
    ) -> Result<(), RecordError> {
        let body = serde_json::json!({
            "action": format!("approval:{by}"),
            "subject": clip(&format!("{}  {}", question.action.name(), question.subject), MAX_TEXT),
            "verdict": if answer == "allow" { "permit" } else { "deny" },
            "rule": question.rules[0].id,
            "answer": answer,
            "reason": reason,
        });
        self.with(|open| open.writer.add("control", body).and_then(|()| open.writer.flush()))
    }

    /// The last few lines that have been written.
    pub(crate) fn latest(&self) -> Vec<serde_json::Value> {
        self.open
            .as_ref()
            .map(|open| open.lock().writer.part.clone())
            .map(|part| part.tail())
            .unwrap_or_default()
    }

    /// JSON text, without what [`Self::conceal`] was given.
    pub(crate) fn redact(&self, json: String) -> String {
        self.open.iter().fold(json, |json, open| open.lock().writer.redact(json))
    }

    /// This and [`Self::outcome`] only add to what [`Self::flush`] will write.
    pub(crate) fn decision(&self, mut decision: Decision) -> Result<(), RecordError> {
        self.with(|open| {
            // A launch is recorded under both of its actions.
            open.denials += usize::from(decision.grounds.is_some() && decision.action != Action::ShellExec);
            let repeat = (decision.action.is_file() && !decision.input.is_labelled()).then(|| Repeat {
                action: decision.action,
                subject: decision.subject.to_string(),
                verdict: decision.verdict,
                rule: decision.rule.to_owned(),
                source: decision.input.get("source").cloned(),
                operation: decision.input.get("operation").cloned(),
            });
            if let Some((count, latest)) = repeat.as_ref().and_then(|repeat| open.repeats.get_mut(repeat)) {
                (*count, *latest) = (*count + 1, decision.request);
                return Ok(());
            }
            if decision.subject.len() > MAX_TEXT {
                decision.subject = clip(&decision.subject, MAX_TEXT).into_owned().into();
            }
            open.writer.add("decision", decision)?;
            if let Some(repeat) = repeat {
                if open.repeats.len() == MAX_FOLDED {
                    open.write_repeats()?;
                }
                open.repeats.insert(repeat, (0, 0));
            }
            Ok(())
        })
    }

    pub(crate) fn outcome(&self, event: &Event) -> Result<(), RecordError> {
        #[derive(Serialize)]
        struct Outcome<'a> {
            action: Action,
            #[serde(serialize_with = "as_text")]
            request: i64,
            #[serde(serialize_with = "as_text")]
            at: i64,
            #[serde(serialize_with = "clipped")]
            output: &'a Fields,
        }
        let body =
            Outcome { action: event.action, request: event.request, at: event.time, output: &event.output };
        self.with(|open| open.writer.add(event.kind.name(), body))
    }

    /// Writes all that is held back, for someone who is about to read the records.
    pub(crate) fn unfold(&self) -> Result<(), RecordError> {
        self.with(|open| open.write_repeats().and_then(|()| open.writer.flush()))
    }

    /// Writes the folded counts and the run's exit status, if it had one, and the `limit` that has ended it.
    pub fn end(&self, status: Option<i32>, limit: Option<String>) -> Result<(), RecordError> {
        self.with(|open| {
            open.write_repeats()?;
            let mut body = serde_json::json!({ "status": status });
            limit.into_iter().for_each(|limit| body["limit"] = limit.into());
            open.writer.add("end", body).and_then(|()| open.writer.flush())
        })
    }

    /// Once it has succeeded, every line that was added before it is in the file.
    pub(crate) fn flush(&self) -> Result<(), RecordError> {
        self.with(|open| open.writer.flush())
    }
}

impl Open {
    fn write_repeats(&mut self) -> Result<(), RecordError> {
        #[derive(Serialize)]
        struct Counted {
            #[serde(flatten)]
            repeat: Repeat,
            count: u64,
            #[serde(serialize_with = "as_text")]
            at: i64,
        }
        let mut recurred = self.repeats.drain().filter(|(_, (count, _))| *count > 0);
        recurred
            .try_for_each(|(repeat, (count, at))| self.writer.add("repeats", Counted { repeat, count, at }))
    }
}
