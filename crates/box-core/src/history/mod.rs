//! The events that temporal rules can match, and since when each rule has had them.

mod fill;
mod ledger;
mod store;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

pub(crate) use self::fill::fill;
pub(crate) use self::ledger::Ledger;
use self::store::Store;
pub use self::store::catches_panic;
use crate::event::Event;

#[derive(Debug, thiserror::Error)]
#[error("the history in {} {fault}", .path.display())]
pub struct HistoryError {
    path: PathBuf,
    fault: Fault,
}

#[derive(Debug, thiserror::Error)]
enum Fault {
    #[error(
        "cannot be used: {0}. If the disk is full, free some space and start the box again; otherwise `box history reset` forgets it"
    )]
    Store(#[from] sled::Error),
    #[error("holds a damaged event: {0}. `box history reset` forgets it")]
    Event(#[from] serde_json::Error),
    #[error("is damaged: events that were stored are missing. `box history reset` forgets it")]
    Incomplete,
    #[error("was written by a newer box. Upgrade box")]
    Format,
    #[error(
        "is Strands Box's, which box cannot read, so budgets and rules that look back would start afresh. `box history reset` accepts that"
    )]
    Strands,
}

impl From<std::io::Error> for Fault {
    fn from(error: std::io::Error) -> Self {
        Self::Store(error.into())
    }
}

impl Fault {
    fn at(self, path: &Path) -> HistoryError {
        HistoryError { path: path.into(), fault: self }
    }
}

pub(crate) enum History {
    Stored(Store),
    /// For trying a policy out. By time.
    Scratch(BTreeMap<i64, Event>),
}

impl History {
    /// `private` is the box's private directory. Nothing is opened yet.
    pub fn at(private: &Path) -> Self {
        Self::Stored(Store::new(private.join("history")))
    }

    /// Whether it can wait for its first use to be opened.
    pub fn is_sound(&self) -> bool {
        if let Self::Stored(store) = self { store.is_sound() } else { true }
    }

    /// Visits the events from `start` on, oldest first.
    pub fn each(&mut self, start: i64, visit: impl FnMut(Event)) -> Result<(), HistoryError> {
        match self {
            Self::Stored(store) => store.each(start, visit),
            Self::Scratch(events) => {
                events.range(start..).map(|(_, event)| event.clone()).for_each(visit);
                Ok(())
            }
        }
    }

    pub fn get(&mut self, time: i64) -> Option<Event> {
        match self {
            Self::Stored(store) => store.get(time),
            Self::Scratch(events) => events.get(&time).cloned(),
        }
    }

    /// Adds these, and removes the event at `retracted`, in one step. Returns once that is on disk.
    /// What is older than `expired` may go too.
    pub fn write(
        &mut self,
        added: &[Event],
        retracted: Option<i64>,
        expired: i64,
    ) -> Result<(), HistoryError> {
        match self {
            Self::Stored(store) => store.write(added, retracted, expired),
            Self::Scratch(events) => {
                retracted.map(|time| events.remove(&time));
                events.extend(added.iter().map(|event| (event.time, event.clone())));
                Ok(())
            }
        }
    }

    pub fn erase(&mut self) -> Result<(), HistoryError> {
        if let Self::Stored(store) = self { store.erase() } else { Ok(()) }
    }

    pub fn close(self) {
        if let Self::Stored(store) = self {
            store.close();
        }
    }
}
