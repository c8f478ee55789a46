//! The files that hold a box's records, and their rotation.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// A file counts as at least this much, which bounds how many there are.
const LEAST_BYTES: u64 = 32 << 10;

/// One file of a run's records.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Part {
    pub run: String,
    /// From 1.
    pub number: u32,
    pub path: PathBuf,
}

impl Part {
    pub(super) fn new(directory: &Path, run: &str, number: u32) -> Self {
        let name = if number == 1 { format!("{run}.jsonl") } else { format!("{run}.{number}.jsonl") };
        Self { run: run.into(), number, path: directory.join(name) }
    }

    /// Whether its run is still writing to it.
    pub fn is_live(&self) -> bool {
        File::open(&self.path).is_ok_and(|file| file.try_lock_shared().is_err())
    }

    /// A run that has only had its history reset has none.
    pub fn has_decisions(&self) -> bool {
        let lines = File::open(&self.path)
            .into_iter()
            .flat_map(|file| BufReader::new(file).lines().map_while(Result::ok));
        lines.take(8).any(|line| {
            serde_json::from_str::<super::read::Header>(&line).is_ok_and(|header| header.kind == "decision")
        })
    }

    /// Its last few lines.
    pub(crate) fn tail(&self) -> Vec<serde_json::Value> {
        let read = || {
            let (mut file, mut text) = (File::open(&self.path)?, Vec::new());
            file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(32 << 10)))?;
            file.read_to_end(&mut text).map(|_| text)
        };
        read()
            .unwrap_or_default()
            .split(|&byte| byte == b'\n')
            .filter_map(|line| serde_json::from_slice(line).ok())
            .collect()
    }

    pub(super) fn modified(&self) -> Option<Timestamp> {
        self.path.metadata().ok()?.modified().ok()?.try_into().ok()
    }

    /// Visits its whole lines, with their newlines, and says whether more follows them. A part that has just been rotated away has none.
    pub(crate) fn each_line(&self, mut visit: impl FnMut(&[u8])) -> io::Result<bool> {
        let mut file = match File::open(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
            file => BufReader::new(file?),
        };
        let mut line = Vec::new();
        while file.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
            visit(&line);
            line.clear();
        }
        Ok(!line.is_empty())
    }
}

/// Reads one run's lines as they are written.
pub struct Follower {
    directory: PathBuf,
    part: Part,
    file: Option<BufReader<File>>,
    /// A line that is not whole yet.
    begun: Vec<u8>,
    has_skipped: bool,
}

impl Follower {
    pub fn new(directory: &Path, run: &str) -> Self {
        let part = Part::new(directory, run, 1);
        Self {
            directory: directory.into(),
            file: File::open(&part.path).ok().map(BufReader::new),
            part,
            begun: Vec::new(),
            has_skipped: false,
        }
    }

    /// Whether a part was rotated away before its turn.
    pub fn has_skipped(&self) -> bool {
        self.has_skipped
    }

    /// Visits new lines until there are no more or they come to `enough` bytes, and returns their size.
    pub fn read(&mut self, enough: usize, mut visit: impl FnMut(&[u8])) -> io::Result<usize> {
        let mut total = 0;
        loop {
            // Asked first, since nothing is added to a part that is no longer live.
            let is_whole = !self.part.is_live();
            while let Some(file) = self.file.as_mut().filter(|_| total < enough)
                && file.read_until(b'\n', &mut self.begun)? > 0
                && self.begun.ends_with(b"\n")
            {
                total += self.begun.len();
                visit(&std::mem::take(&mut self.begun));
            }
            let later = if is_whole && total < enough { parts(&self.directory)? } else { Vec::new() };
            let Some(next) =
                later.into_iter().find(|own| own.run == self.part.run && own.number > self.part.number)
            else {
                return Ok(total);
            };
            self.file = File::open(&next.path).ok().map(BufReader::new);
            self.has_skipped |= next.number != self.part.number + 1 || self.file.is_none();
            (self.part, self.begun) = (next, Vec::new());
        }
    }
}

/// `private` is a box's private directory.
pub fn directory(private: &Path) -> PathBuf {
    private.join("records")
}

/// By run, oldest first.
pub fn parts(directory: &Path) -> io::Result<Vec<Part>> {
    let entries = match fs::read_dir(directory) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries?,
    };
    let part = |path: PathBuf| {
        let stem = path.file_name()?.to_str()?.strip_suffix(".jsonl")?;
        let (run, number) = stem.split_once('.').unwrap_or((stem, "1"));
        Some(Part { run: run.into(), number: number.parse().ok()?, path })
    };
    let mut parts: Vec<_> = entries
        .filter_map(|entry| entry.map(|entry| part(entry.path())).transpose())
        .collect::<Result<_, _>>()?;
    parts.sort();
    Ok(parts)
}

/// How far rotation has gone.
#[derive(Serialize, Deserialize)]
pub(crate) struct Rotated {
    v: u32,
    /// No part that was last written after this has been removed.
    pub until: Timestamp,
}

pub(crate) fn rotated(directory: &Path) -> Option<Rotated> {
    serde_json::from_slice(&fs::read(directory.with_extension("rotated")).ok()?).ok()
}

/// Removes the parts that were last written longest ago, until the rest fit in `limit` bytes.
pub fn rotate(directory: &Path, limit: u64) {
    let sized =
        |part: Part| Some((part.modified()?, part.path.metadata().ok()?.len().max(LEAST_BYTES), part));
    let mut parts: Vec<_> = parts(directory).unwrap_or_default().into_iter().filter_map(sized).collect();
    parts.sort_by(|a, b| (a.0, &a.2).cmp(&(b.0, &b.2)));
    let mut total: u64 = parts.iter().map(|(_, size, _)| size).sum();
    for (modified, size, part) in parts {
        if total <= limit {
            return;
        } else if part.is_live() {
            continue;
        }
        let until = rotated(directory).map_or(modified, |before| before.until.max(modified));
        let noted = fs::write(
            directory.with_extension("rotated"),
            serde_json::to_vec(&Rotated { v: 1, until }).unwrap_or_default(),
        );
        if let Err(error) = noted.and(fs::remove_file(&part.path)) {
            tracing::warn!("cannot rotate {}: {error}", part.path.display());
        }
        total -= size;
    }
}
