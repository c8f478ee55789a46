//! Each tool's definition as it was first seen, so that a server cannot change what the model is told.
//!
//! Format 1: a JSON object with `v`, and `accepted` and `changed`, which each map a name to a definition.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use box_core::text::{clip, printable};
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

const FORMAT: u32 = 1;
/// A server that keeps inventing tools must not fill the disk.
const MAX_BYTES: usize = 64 << 20;

#[derive(Debug, thiserror::Error)]
#[error("cannot use the pinned tools in {}: {source}. To pin them afresh, remove that file", .path.display())]
pub struct PinError {
    path: PathBuf,
    source: io::Error,
}

/// The pins of one server.
#[derive(Clone)]
pub struct Pins(PathBuf);

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Pinned {
    v: u32,
    pub accepted: BTreeMap<String, Json>,
    changed: BTreeMap<String, Json>,
}

/// A tool that is withheld.
#[derive(PartialEq)]
pub struct Change {
    pub tool: String,
    before: Json,
    after: Json,
}

impl Pins {
    pub fn new(directory: &Path, server: &str) -> Self {
        Self(directory.join(format!("{server}.json")))
    }

    /// Each server that has pins in `directory`.
    pub fn all(directory: &Path) -> Vec<(String, Self)> {
        let files = fs::read_dir(directory).into_iter().flatten().flatten();
        let names =
            files.filter_map(|file| Some(file.file_name().to_str()?.strip_suffix(".json")?.to_owned()));
        names.map(|name| (name.clone(), Self::new(directory, &name))).collect()
    }

    /// Reads them, and saves what `change` has changed. Other runs and `box mcp accept` wait meanwhile.
    fn update<T>(&self, change: impl FnOnce(&mut Pinned) -> T) -> Result<T, PinError> {
        let update = || {
            let directory = self.0.parent().unwrap_or(&self.0);
            fs::create_dir_all(directory)?;
            let lock = File::open(directory)?;
            lock.lock()?;
            let before = match fs::read(&self.0) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    Pinned { v: FORMAT, ..Pinned::default() }
                }
                text => serde_json::from_slice(&text?)?,
            };
            if before.v != FORMAT {
                return Err(io::Error::other("they were written by a newer box"));
            }
            let mut after = before.clone();
            let result = change(&mut after);
            if after != before {
                let (text, passing) = (serde_json::to_vec_pretty(&after)?, self.0.with_extension("new"));
                if text.len() > MAX_BYTES {
                    return Err(io::Error::other("they would be larger than 64 MiB"));
                }
                File::create(&passing).and_then(|mut file| file.write_all(&text).and(file.sync_all()))?;
                fs::rename(passing, &self.0)?;
            }
            Ok(result)
        };
        update().map_err(|source| PinError { path: self.0.clone(), source })
    }

    /// Pins each tool that is new, and notes each that has changed. Returns the accepted definitions.
    pub(crate) fn see(&self, listed: &[(&str, &Json)]) -> Result<BTreeMap<String, Json>, PinError> {
        self.update(|pinned| {
            for &(name, definition) in listed {
                if pinned.accepted.entry(name.into()).or_insert_with(|| definition.clone()) == definition {
                    pinned.changed.remove(name);
                } else {
                    pinned.changed.insert(name.into(), definition.clone());
                }
            }
            pinned.accepted.clone()
        })
    }

    pub fn changes(&self) -> Result<Vec<Change>, PinError> {
        self.update(|Pinned { accepted, changed, .. }| {
            let change =
                |(tool, after): (&String, &Json)| Some(Change::new(tool, accepted.get(tool)?, after));
            changed.iter().filter_map(change).collect()
        })
    }

    /// Accepts the definitions that were shown, whatever the server has said since.
    pub fn accept(&self, changes: &[Change]) -> Result<(), PinError> {
        self.update(|pinned| {
            for Change { tool, after, .. } in changes {
                pinned.accepted.insert(tool.clone(), after.clone());
                pinned.changed.retain(|name, latest| name != tool || latest != after);
            }
        })
    }
}

impl Change {
    pub(crate) fn new(tool: &str, before: &Json, after: &Json) -> Self {
        Self { tool: tool.into(), before: before.clone(), after: after.clone() }
    }

    /// A line for each value that has gone and each that has come, safe for a terminal.
    pub fn lines(&self) -> Vec<String> {
        let mut lines = Vec::new();
        differences(&clip(&self.tool, 200), Some(&self.before), Some(&self.after), &mut lines);
        lines.iter().map(|line| printable(line).into_owned()).collect()
    }
}

fn differences(place: &str, before: Option<&Json>, after: Option<&Json>, lines: &mut Vec<String>) {
    match (before, after) {
        _ if before == after => {}
        (Some(Json::Object(before)), Some(Json::Object(after))) => {
            for key in before.keys().chain(after.keys()).collect::<BTreeSet<_>>() {
                differences(&format!("{place}.{key}"), before.get(key), after.get(key), lines);
            }
        }
        _ => {
            let sides = [('-', before), ('+', after)].into_iter();
            lines.extend(sides.filter_map(|(sign, value)| {
                Some(format!("{sign} {place}: {}", visible(&value?.to_string())))
            }));
        }
    }
}

/// A model reads characters that a terminal does not show.
fn visible(text: &str) -> String {
    let shown = |c: char| c.is_ascii() || c.is_alphanumeric();
    text.chars().map(|c| if shown(c) { c.to_string() } else { c.escape_unicode().to_string() }).collect()
}
