//! Carries one run's telemetry to one sink, at that sink's pace.

use std::collections::VecDeque;
use std::fs::{DirBuilder, File};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use box_core::config::{Caller, Sink, Target};
use box_core::records::files::Follower;
use box_core::{EventLog, LoadError};
use parking_lot::{Condvar, Mutex};
use tokio::runtime::Handle;

use super::batch::{Batch, Origin, PATHS, Parcel};
use super::decisions::Digest;
use crate::Secrets;
use crate::upstream::Endpoint;

const LOOK_EVERY: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(8);
const PATIENCE: Duration = Duration::from_secs(10);
/// Of records, in one export.
const BATCH_BYTES: usize = 256 << 10;
/// Of the agent's exports, which unlike decisions are not on disk.
const MAX_WAITING: usize = 16 << 20;

type Key = Box<dyn Fn() -> Result<String, String> + Send>;

pub(super) struct Courier {
    mailbox: Arc<Mailbox>,
    way: Way,
}

enum Way {
    File(File),
    Collector { endpoints: Vec<Endpoint>, secret: Option<(String, Key)>, runtime: Handle },
}

enum Undelivered {
    ForNow(String),
    ForGood(String),
}

pub(super) struct Mailbox {
    sink: Sink,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<Parcel>,
    bytes: usize,
    is_closed: bool,
    is_done: bool,
    /// Why something will never arrive.
    loss: Option<String>,
}

impl Mailbox {
    fn pack(&self, batch: &Batch) -> Parcel {
        batch.pack(matches!(self.sink.target, Target::File(_)))
    }

    /// Whether there was room for one of the agent's, if the sink wants it.
    pub fn post(&self, batch: &Batch) -> Option<bool> {
        if matches!(batch, Batch::Traces(_)) && !self.sink.include.contains(&"trace") {
            return None;
        }
        let (parcel, mut state) = (self.pack(batch), self.state.lock());
        let has_room = state.bytes + parcel.bytes.len() <= MAX_WAITING;
        if has_room {
            // An empty one takes up room too.
            state.bytes += parcel.bytes.len() + size_of::<Parcel>();
            state.waiting.push_back(parcel);
        } else {
            state.loss = Some("it was too slow for the agent's own".into());
        }
        Some(has_room)
    }

    fn next(&self) -> Option<Parcel> {
        let mut state = self.state.lock();
        state.waiting.pop_front().inspect(|parcel| state.bytes -= parcel.bytes.len() + size_of::<Parcel>())
    }

    pub fn close(&self) {
        self.state.lock().is_closed = true;
        self.changed.notify_all();
    }

    fn rest(&self, time: Duration) {
        self.changed.wait_while_for(&mut self.state.lock(), |state| !state.is_closed, time);
    }

    /// A notice, if not everything has arrived by `deadline`.
    pub fn outcome(&self, deadline: Instant) -> Option<String> {
        let mut state = self.state.lock();
        self.changed.wait_while_until(&mut state, |state| !state.is_done, deadline);
        let why = state.loss.clone().or((!state.is_done).then(|| "it was too slow".into()))?;
        Some(format!(
            "`telemetry.{}` has missed some records: {why}. `box log` has every decision",
            self.sink.name
        ))
    }
}

/// A link could have been left by a run from before this file was the box's own.
fn open(path: &Path) -> std::io::Result<File> {
    path.parent().map_or(Ok(()), |above| DirBuilder::new().recursive(true).mode(0o700).create(above))?;
    File::options()
        .create(true)
        .append(true)
        .mode(0o600)
        .custom_flags(nix::libc::O_NOFOLLOW | nix::libc::O_NONBLOCK)
        .open(path)
}

impl Courier {
    pub fn new(sink: &Sink, secrets: &Secrets, caller: &Caller, runtime: Handle) -> Result<Self, LoadError> {
        let mistake = |cause: String| {
            LoadError::about(format!("telemetry.{}", sink.name), cause, "correct its `destination`")
        };
        let way = match &sink.target {
            Target::File(path) => Way::File(
                open(path).map_err(|error| mistake(format!("cannot write {}: {error}", path.display())))?,
            ),
            Target::Collector(base) => {
                let endpoints = PATHS.iter().map(|path| Endpoint::new(&format!("{base}{path}"), caller));
                let keep = |(header, source, place): &(String, _, String)| {
                    Ok::<_, LoadError>((header.clone(), Box::new(secrets.keep(source, place)?) as Key))
                };
                Way::Collector {
                    endpoints: endpoints
                        .collect::<Option<_>>()
                        .ok_or_else(|| mistake("it is not a URL".into()))?,
                    secret: sink.secret.as_ref().map(keep).transpose()?,
                    runtime,
                }
            }
        };
        Ok(Self {
            mailbox: Mailbox { sink: sink.clone(), state: Mutex::default(), changed: Condvar::new() }.into(),
            way,
        })
    }

    pub fn spawn(
        self,
        records: Follower,
        origin: Arc<Origin>,
        log: Arc<EventLog>,
    ) -> Result<Arc<Mailbox>, LoadError> {
        let mailbox = self.mailbox.clone();
        let carry = move || {
            let ended = self.carry(records, &origin, &log);
            let mut state = self.mailbox.state.lock();
            (state.is_done, state.loss) = (true, ended.err().or(state.loss.take()));
            self.mailbox.changed.notify_all();
        };
        let spawned = std::thread::Builder::new().spawn(carry);
        spawned.map(|_| mailbox).map_err(|error| {
            LoadError::about("telemetry", format!("cannot start a thread: {error}"), "end some processes")
        })
    }

    fn carry(&self, mut records: Follower, origin: &Origin, log: &EventLog) -> Result<(), String> {
        let mailbox = &*self.mailbox;
        let mut digest = Digest::begin(origin, &mailbox.sink.include);
        loop {
            let (is_last, policy) = (mailbox.state.lock().is_closed, log.policy());
            let read = records
                .read(BATCH_BYTES, |line| digest.add(line, &policy))
                .map_err(|error| error.to_string())?;
            if records.has_skipped() {
                mailbox.state.lock().loss = Some("they were rotated away first".into());
            }
            let agents = mailbox.next();
            let is_idle = read < BATCH_BYTES && agents.is_none();
            digest
                .take()
                .iter()
                .map(|batch| mailbox.pack(batch))
                .chain(agents)
                .try_for_each(|parcel| self.deliver(&parcel))?;
            match (is_idle, is_last) {
                (true, true) => return Ok(()),
                (true, false) => mailbox.rest(LOOK_EVERY),
                (false, _) => {}
            }
        }
    }

    /// Keeps trying for as long as the run lasts, and once more.
    fn deliver(&self, parcel: &Parcel) -> Result<(), String> {
        let mut pause = LOOK_EVERY;
        loop {
            let is_last = self.mailbox.state.lock().is_closed;
            match self.way.send(parcel) {
                Err(Undelivered::ForNow(why)) if is_last => return Err(why),
                Err(Undelivered::ForNow(_)) => self.mailbox.rest(pause),
                Err(Undelivered::ForGood(why)) => break self.mailbox.state.lock().loss = Some(why),
                Ok(()) => break,
            }
            pause = LONGEST_PAUSE.min(pause * 2);
        }
        Ok(())
    }
}

impl Way {
    fn send(&self, Parcel { signal, bytes }: &Parcel) -> Result<(), Undelivered> {
        let (endpoints, secret, runtime) = match self {
            // Part of the line may be there, so it is not written again.
            Self::File(file) => {
                return { file }.write_all(bytes).map_err(|error| Undelivered::ForGood(error.to_string()));
            }
            Self::Collector { endpoints, secret, runtime } => (endpoints, secret, runtime),
        };
        let value = |(header, key): &(String, Key)| {
            key().map(|key| if header == "authorization" { format!("Bearer {key}") } else { key })
        };
        let value = secret.as_ref().map(value).transpose().map_err(Undelivered::ForNow)?;
        let mut headers = vec![("content-type", "application/x-protobuf")];
        headers.extend(secret.as_ref().map(|(header, _)| &**header).zip(value.as_deref()));
        let posted = runtime.block_on(async {
            tokio::time::timeout(PATIENCE, endpoints[*signal].post(&headers, bytes.clone())).await
        });
        let posted = posted
            .map_err(|_| "it did not answer".into())
            .and_then(|own| own.map_err(|error| error.to_string()));
        let (status, _) = posted.map_err(Undelivered::ForNow)?;
        match status.as_u16() {
            200..300 => Ok(()),
            // The only ones that OTLP lets a client try again.
            429 | 502..=504 => Err(Undelivered::ForNow(format!("it answered {status}"))),
            _ => Err(Undelivered::ForGood(format!("it answered {status}"))),
        }
    }
}
