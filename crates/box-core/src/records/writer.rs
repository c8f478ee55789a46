//! Chains a run's lines, and writes them to one part after another.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use serde::Serialize;

use super::files::{self, Part};
use super::verify::{HASH_KEY, link};
use super::{FORMAT, RecordError};

/// A part is begun when the one before has reached this fraction of the limit.
const PARTS: u64 = 32;

pub(super) struct Writer {
    directory: PathBuf,
    limit: u64,
    pub part: Part,
    file: File,
    size: u64,
    /// The hash of the latest line.
    hash: String,
    /// Set once a line may have been cut short, after which the chain cannot go on.
    broken: Option<i32>,
    /// Whole lines that are yet to be written.
    unwritten: Vec<u8>,
    /// Secrets that a sandbox holds, as they are written in JSON.
    concealed: Vec<String>,
}

#[derive(Serialize)]
struct Line<'a, T> {
    v: u32,
    time: Timestamp,
    run: &'a str,
    kind: &'a str,
    #[serde(flatten)]
    body: T,
}

/// The lock tells others that it is still being written.
fn begin(part: &Part) -> io::Result<File> {
    let file = File::options().append(true).create_new(true).mode(0o600).open(&part.path)?;
    file.lock().map(|()| file)
}

impl Writer {
    pub fn create(directory: &Path, run: &str, limit: u64) -> Result<Self, RecordError> {
        let part = Part::new(directory, run, 1);
        let file = begin(&part).map_err(|source| RecordError { path: part.path.clone(), source })?;
        let (hash, unwritten, concealed) = Default::default();
        Ok(Self {
            directory: directory.into(),
            limit,
            part,
            file,
            size: 0,
            hash,
            broken: None,
            unwritten,
            concealed,
        })
    }

    pub fn conceal(&mut self, secret: &str) {
        let quoted = serde_json::Value::from(secret).to_string();
        self.concealed.push(quoted[1..quoted.len() - 1].to_owned());
    }

    pub fn redact(&self, json: String) -> String {
        self.concealed.iter().fold(json, |json, secret| json.replace(secret, "[REDACTED]"))
    }

    pub fn add(&mut self, kind: &str, body: impl Serialize) -> Result<(), RecordError> {
        let start = self.unwritten.len();
        let line = Line { v: FORMAT, time: Timestamp::now(), run: &self.part.run, kind, body };
        serde_json::to_writer(&mut self.unwritten, &line).map_err(|error| {
            self.unwritten.truncate(start);
            RecordError { path: self.part.path.clone(), source: error.into() }
        })?;
        // Its closing brace comes after the hash.
        self.unwritten.pop();
        if !self.concealed.is_empty() {
            let line = self.redact(String::from_utf8_lossy(&self.unwritten[start..]).into());
            self.unwritten.splice(start.., line.bytes());
        }
        self.hash = link(self.hash.as_bytes(), &self.unwritten[start..]);
        [HASH_KEY, &self.hash, "\"}\n"]
            .iter()
            .for_each(|text| self.unwritten.extend_from_slice(text.as_bytes()));
        Ok(())
    }

    pub fn flush(&mut self) -> Result<(), RecordError> {
        if self.broken.is_none() && !self.unwritten.is_empty() {
            self.broken = self.write().err().map(|error| error.raw_os_error().unwrap_or(nix::libc::EIO));
        }
        self.unwritten.clear();
        let error =
            |errno| RecordError { path: self.part.path.clone(), source: io::Error::from_raw_os_error(errno) };
        self.broken.map(error).map_or(Ok(()), Err)
    }

    fn write(&mut self) -> io::Result<()> {
        if self.size >= self.limit / PARTS {
            let next = Part::new(&self.directory, &self.part.run, self.part.number + 1);
            (self.file, self.part, self.size) = (begin(&next)?, next, 0);
            files::rotate(&self.directory, self.limit - self.limit / PARTS);
        }
        self.size += self.unwritten.len() as u64;
        self.file.write_all(&self.unwritten)
    }
}
