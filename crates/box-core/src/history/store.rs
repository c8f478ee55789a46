//! The history on disk, in sled. docs/records.md describes format 1.

use std::fs::{self, DirEntry, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::{Fault, HistoryError};
use crate::event::Event;

const FORMAT: &[u8] = b"1";
/// sled's own file lock can outlast the supervisor's by an instant when that is killed.
const LOCK_PATIENCE: Duration = Duration::from_secs(5);
/// Expired events are removed at a supervisor's first write, and then once in this many.
const PRUNE_EVERY: u64 = 1024;

thread_local! {
    static CATCHING: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// Whether a panic of this thread's will be reported as damage to the store.
pub fn catches_panic() -> bool {
    CATCHING.get()
}

pub(crate) struct Store {
    path: PathBuf,
    open: Option<Open>,
}

/// sled takes a damaged log for one that was cut short by a crash, and drops the rest without a word. So
/// what it should hold is counted, and the count of writes is also kept beside it.
struct Open {
    db: sled::Db,
    mark: File,
    writes: u64,
    events: u64,
    writes_when_opened: u64,
    /// sled's log, the directory of its large pages, and the latest of those that has been synced.
    log: File,
    blobs: PathBuf,
    synced_blob: i64,
}

impl Open {
    /// sled's `flush` only calls `sync_file_range`, which a power cut can undo, and skips its blobs.
    fn sync(&mut self) -> Result<(), Fault> {
        self.db.flush()?;
        let ids =
            self.blobs.read_dir()?.filter_map(|own| own.ok()?.file_name().to_str()?.parse::<i64>().ok());
        let new: Vec<_> = ids.filter(|&id| id > self.synced_blob).collect();
        for id in &new {
            absent_is_fine(File::open(self.blobs.join(id.to_string())).and_then(|blob| blob.sync_data()))?;
        }
        // The first write also needs the names that lead to the log.
        let directories = if self.writes == self.writes_when_opened + 1 { 3 } else { new.len().min(1) };
        self.blobs.ancestors().take(directories).try_for_each(|own| File::open(own)?.sync_all())?;
        self.synced_blob = new.into_iter().fold(self.synced_blob, i64::max);
        Ok(self.log.sync_data()?)
    }
}

fn key(time: i64) -> [u8; 9] {
    let mut key = [b'e'; 9];
    key[1..].copy_from_slice(&time.max(0).to_be_bytes());
    key
}

fn absent_is_fine(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

impl Store {
    pub fn new(path: PathBuf) -> Self {
        Self { path, open: None }
    }

    /// Whether there is no store, or one that nothing has touched since it was closed in good order.
    ///
    /// Opening sled takes longer than building a sandbox, so such a store waits for its first use.
    pub fn is_sound(&self) -> bool {
        match self.fingerprint() {
            Ok(found) => fs::read_to_string(self.seal()).is_ok_and(|sealed| sealed == found),
            Err(error) => {
                error.kind() == io::ErrorKind::NotFound && !self.mark().exists() && !self.seal().exists()
            }
        }
    }

    fn seal(&self) -> PathBuf {
        self.path.with_extension("closed")
    }

    fn mark(&self) -> PathBuf {
        self.path.with_extension("writes")
    }

    fn fingerprint(&self) -> io::Result<String> {
        let describe = |entry: io::Result<DirEntry>| {
            let (name, file) = entry.and_then(|entry| Ok((entry.file_name(), entry.metadata()?)))?;
            Ok(format!("{name:?} {} {} {}.{}\n", file.len(), file.mode(), file.ctime(), file.ctime_nsec()))
        };
        let mut lines = self.path.read_dir()?.map(describe).collect::<io::Result<Vec<_>>>()?;
        lines.sort();
        Ok(lines.concat())
    }

    fn with<T>(&mut self, work: impl FnOnce(&mut Open) -> Result<T, Fault>) -> Result<T, HistoryError> {
        let attempt = std::panic::AssertUnwindSafe(|| match &mut self.open {
            Some(open) => work(open),
            None => work(self.open.insert(self.connect()?)),
        });
        // sled panics on some kinds of damage.
        CATCHING.set(true);
        let result = std::panic::catch_unwind(attempt);
        CATCHING.set(false);
        result.unwrap_or(Err(Fault::Incomplete)).map_err(|fault| fault.at(&self.path))
    }

    fn connect(&self) -> Result<Open, Fault> {
        let untouched = self.is_sound();
        if !untouched && !self.path.exists() {
            return Err(Fault::Incomplete);
        }
        absent_is_fine(fs::remove_file(self.seal()))?;
        let db = open_database(&self.path)?;
        if db.get("format")?.is_some_and(|format| format != FORMAT) {
            return Err(Fault::Format);
        }
        let number = |bytes: &[u8]| bytes.try_into().map_or(0, u64::from_be_bytes);
        let stored = |name| db.get(name).map(|bytes| bytes.map_or(0, |bytes| number(&bytes)));
        let (writes, events) = (stored("writes")?, stored("held")?);
        let mark = File::options().write(true).create(true).truncate(false).open(self.mark())?;
        let count = || db.scan_prefix("e").keys().try_fold(0, |count, key| key.map(|_| count + 1));
        if writes < number(&fs::read(self.mark())?) || (!untouched && count()? != events) {
            return Err(Fault::Incomplete);
        }
        let (log, blobs) = (File::open(self.path.join("db"))?, self.path.join("blobs"));
        Ok(Open { db, mark, writes, events, writes_when_opened: writes, log, blobs, synced_blob: -1 })
    }

    pub fn each(&mut self, start: i64, mut visit: impl FnMut(Event)) -> Result<(), HistoryError> {
        self.with(|open| {
            let mut events = open.db.range(key(start)..=key(i64::MAX)).values();
            events.try_for_each(|event| serde_json::from_slice(&event?).map(&mut visit).map_err(Fault::from))
        })
    }

    pub fn get(&mut self, time: i64) -> Option<Event> {
        serde_json::from_slice(&self.with(|open| Ok(open.db.get(key(time))?)).ok()??).ok()
    }

    pub fn write(
        &mut self,
        added: &[Event],
        retracted: Option<i64>,
        expired: i64,
    ) -> Result<(), HistoryError> {
        self.with(|open| {
            let (mut batch, mut removed) = (sled::Batch::default(), Vec::new());
            if (open.writes - open.writes_when_opened).is_multiple_of(PRUNE_EVERY) {
                removed = open.db.range(key(0)..key(expired)).keys().collect::<Result<_, _>>()?;
                batch.insert("format", FORMAT);
            }
            if let Some(retracted) = retracted.map(|time| sled::IVec::from(&key(time)))
                && !removed.contains(&retracted)
                && open.db.contains_key(&retracted)?
            {
                removed.push(retracted);
            }
            let (writes, events) = (open.writes + 1, open.events + added.len() as u64 - removed.len() as u64);
            removed.into_iter().for_each(|key| batch.remove(key));
            for event in added {
                batch.insert(&key(event.time), serde_json::to_vec(event)?);
            }
            batch.insert("writes", &writes.to_be_bytes());
            batch.insert("held", &events.to_be_bytes());
            open.db.apply_batch(batch)?;
            (open.writes, open.events) = (writes, events);
            open.sync()?;
            Ok(open.mark.write_all_at(&writes.to_be_bytes(), 0)?)
        })
    }

    pub fn erase(&mut self) -> Result<(), HistoryError> {
        self.open = None;
        // The mark last, so that a store that is half removed is never taken for a new one.
        let removals = [fs::remove_file(self.seal()), fs::remove_dir_all(&self.path)];
        let removed = removals.into_iter().try_for_each(absent_is_fine);
        removed
            .and_then(|()| absent_is_fine(fs::remove_file(self.mark())))
            .map_err(|error| Fault::from(error).at(&self.path))
    }

    pub fn close(mut self) {
        if self.open.take().is_some_and(|open| open.db.flush().is_ok()) {
            // Without the seal, the next start merely opens the store at once.
            let _ = self.fingerprint().and_then(|found| fs::write(self.seal(), found));
        }
    }
}

fn open_database(path: &Path) -> sled::Result<sled::Db> {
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
