//! What each run has changed on the host, with enough of what was there to put it back.
//!
//! A run's [`Journal`] notes a path's state before its first change, and keeps a file's content just before that
//! would be lost. So a file that only moves, or only has its mode changed, costs no copy. [`Changes`] reads a
//! journal beside the files as they are now. docs/undo.md describes format 1.

mod changes;
mod format;
mod journal;
mod repository;
mod restore;
mod spare;
mod store;

use std::path::PathBuf;

pub use self::changes::{Change, Changes, Kind, Side};
pub use self::journal::Journal;
pub use self::restore::{Left, Restored};
pub use self::store::Store;
use crate::text::printable;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no changes of a run `{}` are kept\n  fix: take an id from `box diff --runs`", printable(.0))]
    NoRun(String),
    #[error("the run {0} has not ended\n  fix: end it first")]
    Running(String),
    #[error("{} is damaged or was written by a newer box", .0.display())]
    Unreadable(PathBuf),
    #[error("cannot use what was kept for undo: {0}")]
    Io(#[from] std::io::Error),
}
