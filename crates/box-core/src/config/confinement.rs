//! `[containment]` and `[limits]`.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Loader, raw};
use crate::LoadError;
use crate::source::Mistake;

/// What keeps a sandbox apart from the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Containment {
    Namespaces,
    Landlock,
}

/// They hold for all the sandboxes of one run together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    /// In bytes.
    pub memory: Option<u64>,
    /// Each thread counts as one.
    pub processes: Option<u64>,
    pub time: Option<Duration>,
}

impl Limits {
    /// The stricter of each.
    pub(super) fn and(self, other: Self) -> Self {
        fn least<T: Ord>(a: Option<T>, b: Option<T>) -> Option<T> {
            a.into_iter().chain(b).min()
        }
        Self {
            memory: least(self.memory, other.memory),
            processes: least(self.processes, other.processes),
            time: least(self.time, other.time),
        }
    }
}

impl std::fmt::Display for Limits {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let each = [
            self.memory.map(|bytes| format!("{} MiB of memory", bytes >> 20)),
            self.processes.map(|count| format!("{count} processes and threads")),
            self.time
                .and_then(|time| jiff::SignedDuration::try_from(time).ok())
                .map(|time| format!("{time:#}")),
        ];
        f.write_str(&each.into_iter().flatten().collect::<Vec<_>>().join(", "))
    }
}

impl Containment {
    pub fn name(self) -> &'static str {
        match self {
            Self::Namespaces => "namespaces",
            Self::Landlock => "landlock",
        }
    }
}

impl Loader<'_> {
    /// `None` is `auto`.
    pub(super) fn containment(&self, table: &raw::Containment) -> Result<Option<Containment>, LoadError> {
        let chosen = self.choice(&table.mode, &["auto", "namespaces", "landlock"], &[])?;
        Ok([Containment::Namespaces, Containment::Landlock].into_iter().find(|own| own.name() == chosen))
    }

    pub(super) fn limits(&self, table: &raw::Limits) -> Result<Limits, LoadError> {
        let count = |count: &toml::Spanned<i64>| {
            let mistake = || self.at(count, Mistake::new("nothing could run", "use 1 or more"));
            u64::try_from(*count.get_ref()).ok().filter(|&count| count > 0).ok_or_else(mistake)
        };
        Ok(Limits {
            memory: Some(self.size(&table.memory, 0, 1)?).filter(|&bytes| bytes > 0),
            processes: table.processes.as_ref().map(count).transpose()?,
            time: table.time.as_ref().map(|text| self.duration(text)).transpose()?,
        })
    }
}
