//! The files that a user writes, and errors that point into them.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::text::{clip, printable};

const MAX_BYTES: u64 = 1 << 20;

/// A configuration or policy file as it was read, once.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SourceFile {
    pub path: PathBuf,
    pub text: String,
    /// If it is several files in one: where each begins, and its path.
    #[serde(skip)]
    parts: Vec<(usize, PathBuf)>,
}

impl SourceFile {
    pub fn new(path: PathBuf, text: String) -> Self {
        Self { path, text, parts: Vec::new() }
    }

    /// A place in the result is given by the file that it is from.
    pub(crate) fn join<'a>(files: impl Iterator<Item = &'a Self>) -> Self {
        let mut joined = Self::new(PathBuf::new(), String::new());
        for file in files {
            joined.parts.push((joined.text.len(), file.path.clone()));
            (joined.path, joined.text) = (file.path.clone(), format!("{}{}\n", joined.text, file.text));
        }
        joined.text.pop();
        joined
    }

    fn part(&self, offset: usize) -> (usize, &Path) {
        self.parts
            .iter()
            .rfind(|(start, _)| *start <= offset)
            .map_or((0, &self.path), |(start, path)| (*start, path))
    }

    pub fn read(path: &Path) -> Result<Self, LoadError> {
        let fail = |cause: String, fix: &str| LoadError::about(path.display(), cause, fix);
        let unreadable =
            |error: io::Error| fail(format!("cannot read it: {error}"), "check the path and its permissions");
        if !path.metadata().map_err(unreadable)?.is_file() {
            return Err(fail("it is not a regular file".into(), "name a file"));
        }
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
            .map_err(unreadable)?;
        if bytes.len() as u64 > MAX_BYTES {
            return Err(fail("it is larger than the limit of 1 MiB".into(), "shorten it"));
        }
        let text = String::from_utf8(bytes)
            .map_err(|error| fail(format!("it is not UTF-8: {error}"), "save it as UTF-8"))?;
        let text = text.trim_start_matches('\u{feff}').to_owned();
        Ok(Self::new(path.into(), text))
    }

    /// `file:line:column` of a byte offset.
    pub fn place(&self, offset: usize) -> String {
        let (line, column, _) = self.locate(offset);
        format!("{}:{line}:{column}", self.part(offset).1.display())
    }

    pub fn error(&self, offset: usize, cause: impl Into<String>, fix: impl Into<String>) -> LoadError {
        let (line, _, excerpt) = self.locate(offset);
        LoadError {
            excerpt: Some(format!("{line:>5} | {}", clip(&excerpt.replace('\t', " "), 200))),
            ..LoadError::about(self.place(offset), cause, fix)
        }
    }

    fn locate(&self, offset: usize) -> (usize, usize, &str) {
        let before = &self.text[..self.text.floor_char_boundary(offset)];
        let start = before.rfind('\n').map_or(0, |newline| newline + 1);
        (
            before[self.part(offset).0..].matches('\n').count() + 1,
            before[start..].chars().count() + 1,
            self.text[start..].lines().next().unwrap_or_default(),
        )
    }
}

/// A mistake in what the user supplied: where it is, its cause and its fix.
#[derive(Clone, Debug)]
pub struct LoadError {
    place: String,
    excerpt: Option<String>,
    cause: String,
    fix: String,
}

impl LoadError {
    pub fn about(place: impl ToString, cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { place: place.to_string(), excerpt: None, cause: cause.into(), fix: fix.into() }
    }

    /// On one line, without the excerpt or the fix.
    pub fn summary(&self) -> String {
        format!("{}: {}", self.place, self.cause)
    }

    /// Its place, its cause and its fix.
    pub fn parts(&self) -> (&str, &str, &str) {
        (&self.place, &self.cause, &self.fix)
    }

    pub fn cause(&self) -> &str {
        &self.cause
    }
}

impl fmt::Display for LoadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}: {}", printable(&self.place), printable(&self.cause))?;
        if let Some(excerpt) = &self.excerpt {
            writeln!(f, "{}", printable(excerpt))?;
        }
        write!(f, "  fix: {}", printable(&self.fix))
    }
}

impl std::error::Error for LoadError {}

/// A cause and a fix that do not know their place yet.
#[derive(Debug)]
pub(crate) struct Mistake {
    pub cause: String,
    pub fix: String,
}

impl Mistake {
    pub fn new(cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { cause: cause.into(), fix: fix.into() }
    }

    pub fn at(self, file: &SourceFile, offset: usize) -> LoadError {
        file.error(offset, self.cause, self.fix)
    }

    pub fn about(self, place: impl ToString) -> LoadError {
        LoadError::about(place, self.cause, self.fix)
    }
}
