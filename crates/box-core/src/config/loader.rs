//! Turns the keys of one file into checked values, with errors that point at them.

use std::path::{Path, PathBuf};

use toml::Spanned;

use super::{Caller, raw};
use crate::host::HostPattern;
use crate::paths::expand;
use crate::pattern::PathPattern;
use crate::source::Mistake;
use crate::{LoadError, SourceFile};

pub(super) struct Loader<'a> {
    pub file: &'a SourceFile,
    /// The directory that relative paths start from.
    pub base: &'a Path,
    pub home: &'a Path,
    pub caller: &'a Caller,
}

impl Loader<'_> {
    pub fn at<T>(&self, value: &Spanned<T>, mistake: Mistake) -> LoadError {
        mistake.at(self.file, value.span().start)
    }

    pub fn require<T>(
        &self,
        value: &Spanned<T>,
        holds: bool,
        cause: &str,
        fix: &str,
    ) -> Result<(), LoadError> {
        if holds { Ok(()) } else { Err(self.at(value, Mistake::new(cause, fix))) }
    }

    pub fn unimplemented<T>(&self, value: &Spanned<T>, what: &str) -> LoadError {
        let cause = format!("{what} is not implemented in this version of box");
        self.at(value, Mistake::new(cause, "remove it; docs/configuration.md lists what works"))
    }

    /// One of `valid`, whose first entry is the default.
    pub fn choice(
        &self,
        value: &Option<raw::Text>,
        valid: &[&'static str],
        unimplemented: &[&str],
    ) -> Result<&'static str, LoadError> {
        let Some(value) = value else { return Ok(valid[0]) };
        let text = value.get_ref().as_str();
        if unimplemented.contains(&text) {
            return Err(self.unimplemented(value, &format!("\"{text}\"")));
        }
        valid.iter().copied().find(|word| *word == text).ok_or_else(|| {
            let fix = format!("use \"{}\"", valid.join("\" or \""));
            self.at(value, Mistake::new(format!("unknown value \"{text}\""), fix))
        })
    }

    pub fn path(&self, text: &str) -> PathBuf {
        expand(text, self.base, self.home)
    }

    pub fn pattern(&self, text: &raw::Text, bases: &[&Path]) -> Result<PathPattern, LoadError> {
        PathPattern::new(text.get_ref(), bases, self.home).map_err(|mistake| self.at(text, mistake))
    }

    pub fn hosts(&self, list: &[raw::Text]) -> Result<Vec<HostPattern>, LoadError> {
        let parse =
            |text: &raw::Text| HostPattern::parse(text.get_ref()).map_err(|mistake| self.at(text, mistake));
        list.iter().map(parse).collect()
    }

    /// The name of a box or of a table, which also names a directory.
    pub fn name(&self, text: &raw::Text, limit: usize) -> Result<String, LoadError> {
        self.require(text, is_name(text.get_ref(), limit), "it is not a valid name", &name_rule(limit))?;
        Ok(text.get_ref().clone())
    }
}

pub(super) fn is_name(name: &str, limit: usize) -> bool {
    (1..=limit).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

pub(super) fn name_rule(limit: usize) -> String {
    format!("use 1 to {limit} of A-Z a-z 0-9 . _ -")
}
