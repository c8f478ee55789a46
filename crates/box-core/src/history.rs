//! The events that temporal rules can match, kept in sled so that they outlive a supervisor.
//!
//! Format 1: the key `format` holds `1`. Each event is its JSON form under `e` followed by its time
//! in nanoseconds, big-endian.

use std::fs::DirEntry;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::event::Event;
use crate::policy::Policy;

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
    reach: i64,
    /// `None` until it is loaded.
    store: Option<sled::Db>,
    appended: u32,
}

fn key(time: i64) -> [u8; 9] {
    let mut key = [b'e'; 9];
    key[1..].copy_from_slice(&time.max(0).to_be_bytes());
    key
}

impl History {
    /// Events are kept for `reach`. Nothing is opened yet.
    pub fn new(path: &Path, reach: Duration) -> Self {
        let reach = reach.as_nanos().try_into().unwrap_or(i64::MAX);
        Self { path: path.to_owned(), reach, store: None, appended: 0 }
    }

    /// Whether there is no store, or one that nothing has touched since it was closed in good order.
    ///
    /// Opening sled takes longer than building a sandbox, so such a store waits for its first use.
    pub fn is_sound(&self) -> bool {
        match self.fingerprint() {
            Ok(found) => std::fs::read_to_string(self.seal()).is_ok_and(|sealed| sealed == found),
            Err(error) => error.kind() == io::ErrorKind::NotFound && !self.seal().exists(),
        }
    }

    fn seal(&self) -> PathBuf {
        self.path.with_extension("closed")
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

    /// The first time, opens the store and passes each unexpired event to `replay`, oldest first.
    pub fn load(&mut self, now: i64, mut replay: impl FnMut(Event)) -> Result<(), HistoryError> {
        if self.store.is_some() {
            return Ok(());
        }
        let mut open = || -> Result<sled::Db, Fault> {
            let _ = std::fs::remove_file(self.seal());
            let store = open_store(&self.path)?;
            match store.get("format")? {
                Some(format) if format != FORMAT => return Err(Fault::Format),
                Some(_) => {}
                None => drop(store.insert("format", FORMAT)?),
            }
            self.prune(&store, now)?;
            for entry in store.scan_prefix("e") {
                replay(serde_json::from_slice(&entry?.1)?);
            }
            Ok(store)
        };
        self.store = Some(open().map_err(|fault| HistoryError { path: self.path.clone(), fault })?);
        Ok(())
    }

    /// Returns once the event is on disk.
    pub fn append(&mut self, event: &Event) -> Result<(), HistoryError> {
        self.appended += 1;
        let append = || -> Result<(), Fault> {
            let store = self.store.as_ref().expect("the log loads the history before it adds to it");
            store.insert(key(event.time), serde_json::to_vec(event)?)?;
            if self.appended.is_multiple_of(PRUNE_EVERY) {
                self.prune(store, event.time)?;
            }
            store.flush()?;
            Ok(())
        };
        append().map_err(|fault| HistoryError { path: self.path.clone(), fault })
    }

    /// Removes the event of this time, which stood in for an outcome that is now known.
    pub fn retract(&mut self, time: i64) -> Result<(), HistoryError> {
        let retract = |store: &sled::Db| store.remove(key(time)).and_then(|_| store.flush()).map(drop);
        self.store
            .as_ref()
            .map_or(Ok(()), retract)
            .map_err(|error| HistoryError { path: self.path.clone(), fault: error.into() })
    }

    fn prune(&self, store: &sled::Db, now: i64) -> sled::Result<()> {
        for expired in store.range(key(0)..key(now.saturating_sub(self.reach))).keys() {
            store.remove(expired?)?;
        }
        Ok(())
    }

    pub fn close(mut self) {
        if self.store.take().is_some_and(|store| store.flush().is_ok()) {
            // Without the seal, the next start merely opens the store at once.
            let _ = self.fingerprint().and_then(|found| std::fs::write(self.seal(), found));
        }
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

/// The ids of the temporal rules that the last supervisor did not have, for which nothing was kept.
///
/// `history.rules` holds the line `1`, for its format, and then the digest of each temporal block.
pub(crate) fn new_rules(path: &Path, policy: &Policy) -> Vec<String> {
    let (path, (ids, digests)): (_, (Vec<_>, Vec<_>)) =
        (path.with_extension("rules"), policy.memories().unzip());
    let (before, now) = (std::fs::read_to_string(&path).ok(), format!("1\n{}", digests.join("\n")));
    if before.as_ref() != Some(&now)
        && let Err(error) = std::fs::write(&path, now)
    {
        tracing::warn!("cannot write {}: {error}", path.display());
    }
    // In a box's first run there is no past to miss.
    let is_new = |digest: &String| before.as_ref().is_some_and(|before| !before.contains(digest));
    let mut new: Vec<_> = ids
        .into_iter()
        .zip(digests)
        .filter(|(_, digest)| is_new(digest))
        .map(|(id, _)| id.to_owned())
        .collect();
    new.dedup();
    new
}
