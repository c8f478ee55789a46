//! What each run of a workflow has done, kept where no sandbox can reach. docs/workflows.md has the format.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use box_core::SourceFile;
use box_core::config::Overrides;
use box_core::text::printable;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::stat::Mode;
use serde::{Deserialize, Serialize};

use crate::{Failure, Progress};

const FORMAT: u32 = 1;
const KEPT_RUNS: usize = 50;
const JOURNAL: &str = "journal";
/// A FIFO that is open for reading just as long as the run goes on. A pid could be another process's by then.
const CANCEL: &str = "cancel";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}: {source}", .path.display())]
    Io { path: PathBuf, source: io::Error },
    #[error("{}:{line}: this line is damaged\n  fix: start the workflow again", .path.display())]
    Damaged { path: PathBuf, line: usize },
    #[error("{} is in format {format}, and this box reads format {FORMAT}\n  fix: use the box that wrote it", .path.display())]
    OtherFormat { path: PathBuf, format: u32 },
    #[error("this box has no workflow run {}\n  fix: see `box workflow status`, with the --config and directory that it was run with", printable(.0))]
    NoRun(String),
    #[error(
        "the workflow run {0} is still going on\n  fix: wait for it, or end it with `box workflow cancel`"
    )]
    Running(String),
    #[error("the workflow run {0} is not going on")]
    NotRunning(String),
}

fn failed<E: Into<io::Error>>(path: &Path) -> impl FnOnce(E) -> Error {
    move |error| Error::Io { path: path.into(), source: error.into() }
}

/// What a run began with. It goes on with this recipe, whatever becomes of the file.
#[derive(Serialize, Deserialize)]
pub struct Start {
    pub name: String,
    pub recipe: SourceFile,
    pub inputs: BTreeMap<String, String>,
    pub workspace: PathBuf,
    /// The box's configuration, unless there was none or it was not trusted.
    pub config: Option<PathBuf>,
    pub flags: Overrides,
}

#[derive(Serialize, Deserialize)]
struct Header<T> {
    v: u32,
    start: T,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    /// `run` is its id in the box's records.
    Began {
        step: String,
        run: String,
    },
    Ended {
        step: String,
        end: End,
    },
    Stopped(End),
    Resumed,
}

/// Of a step, or of the whole run.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum End {
    Completed(String),
    Failed(Failure),
    Paused(String),
    Cancelled,
}

impl Entry {
    pub fn apply(&self, progress: &mut Progress) {
        match self {
            Self::Ended { step, end: End::Completed(output) } => progress.finish(step, Ok(output)),
            Self::Ended { step, end: End::Failed(failure) } => progress.finish(step, Err(failure)),
            Self::Resumed => progress.resume(),
            Self::Began { .. } | Self::Ended { .. } | Self::Stopped(_) => {}
        }
    }
}

/// A box's runs.
pub struct Store(PathBuf);

#[derive(Clone)]
pub struct Run {
    pub id: String,
    directory: PathBuf,
}

/// The right to carry a run on, which one process has at a time.
pub struct Journal {
    pub run: Run,
    /// Locked. It is closed first, so that a run that is seen to have ended can be resumed.
    file: File,
    cancel: File,
}

/// A journal's entries, in order.
pub struct Entries {
    path: PathBuf,
    reader: BufReader<File>,
    lines: usize,
    bytes: u64,
}

impl Store {
    /// `private` is the box's directory of that name.
    pub fn new(private: &Path) -> Self {
        Self(private.join("workflows"))
    }

    /// Oldest first.
    pub fn runs(&self) -> Result<Vec<Run>, Error> {
        let entries = match self.0.read_dir() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.map_err(failed(&self.0))?,
        };
        let runs = entries
            .flatten()
            .map(|own| Run { id: own.file_name().to_string_lossy().into(), directory: own.path() });
        let mut runs: Vec<_> = runs.filter(|run| run.directory.join(JOURNAL).exists()).collect();
        runs.sort_by(|a, b| a.id.cmp(&b.id));
        Ok(runs)
    }

    /// The one with that id, or else the latest that is `eligible` and of the workflow with that name, if any.
    pub fn find(&self, wanted: Option<&str>, eligible: impl Fn(&Run) -> bool) -> Result<Run, Error> {
        let runs = self.runs()?;
        let is_of =
            |run: &&Run| wanted.is_none_or(|name| run.read().is_ok_and(|(start, _)| start.name == name));
        let latest = || runs.iter().rev().filter(is_of);
        let run = runs.iter().find(|run| Some(&*run.id) == wanted);
        let run = run.or_else(|| latest().find(|run| eligible(run))).or_else(|| latest().next());
        run.cloned().ok_or_else(|| Error::NoRun(wanted.map_or("yet".into(), |own| format!("`{own}`"))))
    }

    pub fn create(&self, start: &Start) -> Result<Journal, Error> {
        for old in self.runs()?.iter().rev().skip(KEPT_RUNS - 1).filter(|run| !run.is_running()) {
            // Another command may be doing the same.
            let _ = fs::remove_dir_all(&old.directory);
        }
        let id = box_core::records::new_run_id();
        let run = Run { directory: self.0.join(&id), id };
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&run.directory)
            .map_err(failed(&run.directory))?;
        nix::unistd::mkfifo(&run.directory.join(CANCEL), Mode::S_IRUSR | Mode::S_IWUSR)
            .map_err(failed(&run.directory))?;
        // It gets its name once it has its first line, so that no run is ever listed without one.
        let passing = run.directory.join("new");
        let mut journal = Journal::open(run, &passing)?;
        journal.write(&Header { v: FORMAT, start })?;
        fs::rename(&passing, journal.run.directory.join(JOURNAL)).map_err(failed(&passing))?;
        Ok(journal)
    }
}

impl Run {
    /// Where a run that is detached writes its progress.
    pub fn log(&self) -> PathBuf {
        self.directory.join("log")
    }

    /// It fails if nothing is reading.
    fn open_cancel(&self) -> io::Result<File> {
        File::options().write(true).custom_flags(nix::libc::O_NONBLOCK).open(self.directory.join(CANCEL))
    }

    pub fn is_running(&self) -> bool {
        self.open_cancel().is_ok()
    }

    /// Returns once the run has ended.
    pub fn cancel(&self) -> Result<(), Error> {
        let asked = self.open_cancel().and_then(|mut fifo| fifo.write_all(b"\n").map(|()| fifo));
        let fifo = asked.map_err(|_| Error::NotRunning(self.id.clone()))?;
        // The loss of its reader is reported whatever is asked for.
        while poll(&mut [PollFd::new(fifo.as_fd(), PollFlags::empty())], PollTimeout::NONE)
            == Err(Errno::EINTR)
        {}
        Ok(())
    }

    pub fn read(&self) -> Result<(Start, Entries), Error> {
        let path = self.directory.join(JOURNAL);
        let reader = BufReader::new(File::open(&path).map_err(failed(&path))?);
        let mut entries = Entries { path, reader, lines: 0, bytes: 0 };
        match entries.line::<Header<serde_json::Value>>()? {
            Some(Header { v: FORMAT, start }) => {
                Ok((serde_json::from_value(start).map_err(|_| entries.damaged())?, entries))
            }
            Some(Header { v: format, .. }) => Err(Error::OtherFormat { path: entries.path, format }),
            None => Err(entries.damaged()),
        }
    }

    /// [`Journal::replay`] must come before anything is added.
    pub fn claim(self) -> Result<Journal, Error> {
        let path = self.directory.join(JOURNAL);
        Journal::open(self, &path)
    }
}

impl Entries {
    fn damaged(&self) -> Error {
        Error::Damaged { path: self.path.clone(), line: self.lines }
    }

    /// A last line with no end is still being written, or was when its run was killed.
    fn line<T: serde::de::DeserializeOwned>(&mut self) -> Result<Option<T>, Error> {
        let mut line = Vec::new();
        self.lines += 1;
        self.reader.read_until(b'\n', &mut line).map_err(failed(&self.path))?;
        if line.last() != Some(&b'\n') {
            return Ok(None);
        }
        self.bytes += line.len() as u64;
        serde_json::from_slice(&line).map(Some).map_err(|_| self.damaged())
    }
}

impl Iterator for Entries {
    type Item = Result<Entry, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        self.line().transpose()
    }
}

impl Journal {
    fn open(run: Run, path: &Path) -> Result<Self, Error> {
        let file = File::options().create(true).append(true).mode(0o600).open(path).map_err(failed(path))?;
        file.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => Error::Running(run.id.clone()),
            TryLockError::Error(error) => failed(path)(error),
        })?;
        let fifo = run.directory.join(CANCEL);
        // Being a writer too, it does not see an end when somebody has only looked.
        let cancel = File::options().read(true).write(true).open(&fifo).map_err(failed(&fifo))?;
        Ok(Self { run, file, cancel })
    }

    /// Brings `progress` to where the run had come, and drops a line that it had only begun. True if it had completed.
    pub fn replay(&mut self, mut entries: Entries, progress: &mut Progress) -> Result<bool, Error> {
        let mut completed = false;
        for entry in &mut entries {
            let entry = entry?;
            entry.apply(progress);
            completed = matches!(entry, Entry::Stopped(End::Completed(_)));
        }
        self.file.set_len(entries.bytes).map(|()| completed).map_err(failed(&entries.path))
    }

    pub fn add(&mut self, entry: &Entry) -> Result<(), Error> {
        self.write(entry)?;
        // What follows a step must not have happened unless the step is known to have.
        let synced = if matches!(entry, Entry::Ended { .. }) { self.file.sync_data() } else { Ok(()) };
        synced.map_err(failed(&self.run.directory))
    }

    fn write(&mut self, line: &impl Serialize) -> Result<(), Error> {
        let mut line = serde_json::to_vec(line).map_err(failed(&self.run.directory))?;
        line.push(b'\n');
        self.file.write_all(&line).map_err(failed(&self.run.directory))
    }

    /// Readable once the run is to be cancelled.
    pub fn cancellation(&self) -> BorrowedFd<'_> {
        self.cancel.as_fd()
    }

    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.file.as_fd(), self.cancel.as_fd()]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::recipe::tests::{recipe, step};

    fn start(recipe: SourceFile) -> Start {
        let (inputs, workspace, flags) = Default::default();
        Start { name: "w".into(), recipe, inputs, workspace, config: None, flags }
    }

    #[test]
    fn a_workflow_journal_that_is_cut_anywhere_resumes_from_its_whole_lines() {
        let (directory, recipe) =
            (tempfile::tempdir().unwrap(), recipe(&[step("a", ""), step("b", "")]).unwrap());
        let mut journal = Store::new(directory.path()).create(&start(recipe.file.clone())).unwrap();
        let (run, path) = (journal.run.clone(), journal.run.directory.join(JOURNAL));
        let header = fs::read(&path).unwrap().len();
        journal.add(&Entry::Ended { step: "a".into(), end: End::Completed("é".into()) }).unwrap();
        assert!(run.is_running() && matches!(run.clone().claim(), Err(Error::Running(_))));
        drop(journal);
        assert!(matches!(run.cancel(), Err(Error::NotRunning(_))));

        let whole = fs::read(&path).unwrap();
        for length in header..=whole.len() {
            fs::write(&path, &whole[..length]).unwrap();
            let (mut journal, (start, entries)) = (run.clone().claim().unwrap(), run.read().unwrap());
            let mut progress = Progress::new(&recipe, &start.inputs, &start.workspace);
            journal.replay(entries, &mut progress).unwrap();
            assert_eq!(progress.ready()[0].label, if length == whole.len() { "b" } else { "a" });
            journal.add(&Entry::Resumed).unwrap();
            assert!(matches!(run.read().unwrap().1.last(), Some(Ok(Entry::Resumed))));
        }
        fs::write(&path, [&whole[..], b"{}\n"].concat()).unwrap();
        assert!(matches!(run.read().unwrap().1.last(), Some(Err(Error::Damaged { line: 3, .. }))));
        fs::write(&path, "{\"v\": 2, \"start\": []}\n").unwrap();
        assert!(matches!(run.read(), Err(Error::OtherFormat { format: 2, .. })));
    }

    #[test]
    fn old_workflow_runs_are_forgotten_unless_they_go_on() {
        let directory = tempfile::tempdir().unwrap();
        let (store, start) =
            (Store::new(directory.path()), start(SourceFile::new("r".into(), String::new())));
        let first = store.create(&start).unwrap();
        (0..KEPT_RUNS + 20).for_each(|_| drop(store.create(&start).unwrap()));
        assert_eq!(store.runs().unwrap().len(), KEPT_RUNS + 1);
        assert_eq!(store.find(Some("w"), Run::is_running).unwrap().id, first.run.id);
    }
}
