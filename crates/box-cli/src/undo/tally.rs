//! A run's changes in one line.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::{Path, PathBuf};

use box_core::undo::{Changes, Kind};

use super::shown;

/// How many paths are named for each kind of change.
const EXAMPLES: usize = 3;

#[derive(Default)]
pub struct Tally {
    files: BTreeMap<Kind, (usize, Vec<String>)>,
    bulk: BTreeSet<String>,
    /// What cannot be put back, apart from what is in ignored directories, and then that.
    pub lost: [Vec<String>; 2],
    /// Where the worktrees are that have been added to a repository.
    pub worktrees: Vec<PathBuf>,
}

impl Tally {
    pub fn new(changes: &Changes, paths: &[PathBuf], base: &Path) -> Self {
        let mut tally = Self::default();
        tally.lost[0].extend(changes.missed.iter().map(|path| shown(path, base)));
        for change in changes.among(paths) {
            let bulk = change.bulk();
            if !change.is_kept() {
                let is_spare = bulk.as_ref().is_some_and(|own| !own.ends_with(".git"));
                tally.lost[usize::from(is_spare)].push(shown(change.path, base));
            }
            if change.kind == Kind::Added && bulk.is_some() && change.path.ends_with("gitdir") {
                let [_, now] = change.sides(4096);
                let pointer =
                    PathBuf::from(String::from_utf8_lossy(&now.content.unwrap_or_default()).trim_end());
                tally.worktrees.extend(pointer.parent().filter(|own| own.is_absolute()).map(Into::into));
            }
            if let Some(bulk) = bulk {
                tally.bulk.insert(shown(&bulk, base) + "/");
            } else if !change.is_directory() {
                let (count, named) = tally.files.entry(change.kind).or_default();
                *count += 1;
                named.extend((*count <= EXAMPLES).then(|| shown(change.path, base)));
            }
        }
        tally
    }

    pub fn is_empty(&self) -> bool {
        self.files.is_empty() && self.bulk.is_empty()
    }
}

fn some_of<'a>(named: impl IntoIterator<Item = &'a String>, count: usize) -> String {
    let named = named.into_iter().take(EXAMPLES).map(String::as_str);
    named.chain((count > EXAMPLES).then_some("…")).collect::<Vec<_>>().join(", ")
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let files = self
            .files
            .iter()
            .map(|(kind, (count, named))| format!("{count} {kind} ({})", some_of(named, *count)));
        let bulk =
            (!self.bulk.is_empty()).then(|| format!("changes in {}", some_of(&self.bulk, self.bulk.len())));
        f.write_str(&if self.is_empty() {
            "directories alone".into()
        } else {
            files.chain(bulk).collect::<Vec<_>>().join("; ")
        })
    }
}
