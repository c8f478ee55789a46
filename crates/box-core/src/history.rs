//! The events that temporal rules can match, kept in sled so that they outlive a supervisor.
//!
//! Format 1: the key `format` holds `1`. Each event is its JSON form under `e` followed by its time
//! in nanoseconds, big-endian.

use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::event::Event;

const FORMAT: &[u8] = b"1";
/// sled's own file lock can outlast the supervisor's by an instant when that is killed.
const LOCK_PATIENCE: Duration = Duration::from_secs(5);
/// Expired events are removed once for this many new ones.
const PRUNE_EVERY: u32 = 1024;

#[derive(Debug, thiserror::Error)]
#[error("the history in {} {fault}", .path.display())]
pub struct HistoryError {
    path: PathBuf,
    fault: Fault,
}

#[derive(Debug, thiserror::Error)]
enum Fault {
    #[error("cannot be used: {0}. Free some disk space or, to forget it, remove that directory")]
    Store(#[from] sled::Error),
    #[error("holds a damaged event: {0}. To forget it, remove that directory")]
    Event(#[from] serde_json::Error),
    #[error("was written by a newer box. Upgrade box")]
    Format,
}

pub(crate) struct History {
    path: PathBuf,
    store: sled::Db,
    reach: i64,
    appended: u32,
}

fn key(time: i64) -> [u8; 9] {
    let mut key = [b'e'; 9];
    key[1..].copy_from_slice(&time.max(0).to_be_bytes());
    key
}

impl History {
    /// Opens the store and passes each event within `reach` of `now` to `replay`, oldest first.
    pub fn open(
        path: &Path,
        reach: Duration,
        now: i64,
        mut replay: impl FnMut(Event),
    ) -> Result<Self, HistoryError> {
        let mut open = || -> Result<Self, Fault> {
            let store = open_store(path)?;
            match store.get("format")? {
                Some(format) if format != FORMAT => return Err(Fault::Format),
                Some(_) => {}
                None => drop(store.insert("format", FORMAT)?),
            }
            let reach = reach.as_nanos().try_into().unwrap_or(i64::MAX);
            let history = Self { path: path.to_owned(), store, reach, appended: 0 };
            history.prune(now)?;
            for entry in history.store.scan_prefix("e") {
                replay(serde_json::from_slice(&entry?.1)?);
            }
            Ok(history)
        };
        open().map_err(|fault| HistoryError { path: path.to_owned(), fault })
    }

    /// Returns once the event is on disk.
    pub fn append(&mut self, event: &Event) -> Result<(), HistoryError> {
        self.appended += 1;
        let append = || -> Result<(), Fault> {
            self.store.insert(key(event.time), serde_json::to_vec(event)?)?;
            if self.appended.is_multiple_of(PRUNE_EVERY) {
                self.prune(event.time)?;
            }
            self.store.flush()?;
            Ok(())
        };
        append().map_err(|fault| HistoryError { path: self.path.clone(), fault })
    }

    fn prune(&self, now: i64) -> sled::Result<()> {
        for expired in self.store.range(key(0)..key(now.saturating_sub(self.reach))).keys() {
            self.store.remove(expired?)?;
        }
        Ok(())
    }
}

fn open_store(path: &Path) -> sled::Result<sled::Db> {
    let deadline = Instant::now() + LOCK_PATIENCE;
    loop {
        let config = sled::Config::new().path(path).cache_capacity(1 << 20).flush_every_ms(None);
        match config.open() {
            Err(sled::Error::Io(error)) if is_locked(&error) && Instant::now() < deadline => {
                std::thread::sleep(Duration::from_micros(200));
            }
            opened => return opened,
        }
    }
}

/// sled reports this only in words.
fn is_locked(error: &io::Error) -> bool {
    error.to_string().contains("could not acquire lock")
}
