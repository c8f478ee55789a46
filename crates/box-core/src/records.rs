//! The records: one append-only, hash-chained JSON Lines file for each run.
//!
//! docs/records.md describes format 1.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Serialize, Serializer};

use crate::event::{Action, Event, Fields, Value};
use crate::text::{clip, random_hex, sha256_hex};

pub const FORMAT: u32 = 1;
const MAX_TEXT: usize = 4096;
const MAX_ITEMS: usize = 64;
const MAX_FOLDED: usize = 4096;

#[derive(Debug, thiserror::Error)]
#[error("cannot write the records in {}: {source}", .path.display())]
pub struct RecordError {
    path: PathBuf,
    source: io::Error,
}

/// The records of one run.
pub struct Records {
    run: String,
    path: PathBuf,
    writer: Mutex<Writer>,
}

struct Writer {
    file: File,
    previous: String,
    /// Set once a line may have been cut short, after which the chain cannot go on.
    broken: Option<io::ErrorKind>,
    /// File decisions that are already recorded, and how often each has recurred since.
    repeats: HashMap<Repeat, u64>,
    /// Whole lines that are yet to be written.
    unwritten: Vec<u8>,
    /// Secrets that a sandbox holds, as they are written in JSON.
    concealed: Vec<String>,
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
struct Line<'a, T> {
    v: u32,
    time: Timestamp,
    run: &'a str,
    kind: &'a str,
    #[serde(flatten)]
    body: T,
    prev: &'a str,
}

#[derive(Serialize)]
pub(crate) struct Decision<'a> {
    pub action: Action,
    pub subject: Cow<'a, str>,
    pub verdict: &'static str,
    pub rule: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    pub request: String,
    #[serde(serialize_with = "clipped")]
    pub input: &'a Fields,
}

fn clipped<S: Serializer>(fields: &&Fields, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(fields.iter().map(|(name, value)| {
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

impl Records {
    /// Starts the file of a new run. Run ids sort by their start.
    pub fn create(directory: &Path) -> Result<Self, RecordError> {
        let run = format!("{}-{}", Timestamp::now().strftime("%Y%m%d-%H%M%S%3f"), random_hex(3));
        let path = directory.join(format!("{run}.jsonl"));
        let file = OpenOptions::new()
            .append(true)
            .create_new(true)
            .mode(0o600)
            .open(&path)
            .map_err(|source| RecordError { path: path.clone(), source })?;
        let writer = Writer {
            file,
            previous: String::new(),
            broken: None,
            repeats: HashMap::new(),
            unwritten: Vec::new(),
            concealed: Vec::new(),
        };
        Ok(Self { run, path, writer: Mutex::new(writer) })
    }

    pub fn run(&self) -> &str {
        &self.run
    }

    /// Keeps a secret that a sandbox has been given out of the lines from now on.
    pub fn conceal(&self, secret: &str) {
        let quoted = serde_json::Value::from(secret).to_string();
        self.writer.lock().concealed.push(quoted[1..quoted.len() - 1].to_owned());
    }

    /// This and [`Self::outcome`] only add to what [`Self::flush`] will write.
    pub(crate) fn decision(&self, time: i64, mut decision: Decision) -> Result<(), RecordError> {
        let mut writer = self.writer.lock();
        let repeat = decision.action.is_file().then(|| Repeat {
            action: decision.action,
            subject: decision.subject.to_string(),
            verdict: decision.verdict,
            rule: decision.rule.to_owned(),
            source: decision.input.get("source").cloned(),
            operation: decision.input.get("operation").cloned(),
        });
        if let Some(count) = repeat.as_ref().and_then(|repeat| writer.repeats.get_mut(repeat)) {
            *count += 1;
            return Ok(());
        }
        if decision.subject.len() > MAX_TEXT {
            decision.subject = clip(&decision.subject, MAX_TEXT).into_owned().into();
        }
        self.write(&mut writer, timestamp(time), "decision", decision)?;
        if let Some(repeat) = repeat {
            if writer.repeats.len() == MAX_FOLDED {
                self.write_repeats(&mut writer)?;
            }
            writer.repeats.insert(repeat, 0);
        }
        Ok(())
    }

    pub(crate) fn outcome(&self, event: &Event) -> Result<(), RecordError> {
        #[derive(Serialize)]
        struct Outcome<'a> {
            action: Action,
            request: String,
            #[serde(serialize_with = "clipped")]
            output: &'a Fields,
        }
        let request = event.request.to_string();
        let body = Outcome { action: event.action, request, output: &event.output };
        self.write(&mut self.writer.lock(), timestamp(event.time), event.kind.name(), body)
    }

    /// Writes the folded counts and the run's exit status, if it had one.
    pub fn end(&self, status: Option<i32>) -> Result<(), RecordError> {
        let mut writer = self.writer.lock();
        self.write_repeats(&mut writer)?;
        self.write(&mut writer, Timestamp::now(), "end", serde_json::json!({ "status": status }))?;
        drop(writer);
        self.flush()
    }

    /// Once it has succeeded, every line that was added before it is in the file.
    pub(crate) fn flush(&self) -> Result<(), RecordError> {
        let Writer { file, broken, unwritten, .. } = &mut *self.writer.lock();
        if broken.is_none() {
            *broken = file.write_all(unwritten).err().map(|error| error.kind());
        }
        unwritten.clear();
        broken.map_or(Ok(()), |cause| Err(RecordError { path: self.path.clone(), source: cause.into() }))
    }

    fn write_repeats(&self, writer: &mut Writer) -> Result<(), RecordError> {
        #[derive(Serialize)]
        struct Counted {
            #[serde(flatten)]
            repeat: Repeat,
            count: u64,
        }
        let repeats: Vec<_> = writer.repeats.drain().filter(|(_, count)| *count > 0).collect();
        repeats.into_iter().try_for_each(|(repeat, count)| {
            self.write(writer, Timestamp::now(), "repeats", Counted { repeat, count })
        })
    }

    fn write(
        &self,
        writer: &mut Writer,
        time: Timestamp,
        kind: &str,
        body: impl Serialize,
    ) -> Result<(), RecordError> {
        let start = writer.unwritten.len();
        let line = Line { v: FORMAT, time, run: &self.run, kind, body: &body, prev: &writer.previous };
        serde_json::to_writer(&mut writer.unwritten, &line).map_err(|error| {
            writer.unwritten.truncate(start);
            RecordError { path: self.path.clone(), source: error.into() }
        })?;
        for secret in &writer.concealed {
            let line = String::from_utf8_lossy(&writer.unwritten[start..]).replace(secret, "[REDACTED]");
            writer.unwritten.splice(start.., line.bytes());
        }
        writer.previous = sha256_hex(&writer.unwritten[start..]);
        writer.unwritten.push(b'\n');
        Ok(())
    }
}

fn timestamp(nanoseconds: i64) -> Timestamp {
    Timestamp::from_nanosecond(nanoseconds.into()).unwrap_or(Timestamp::MAX)
}
