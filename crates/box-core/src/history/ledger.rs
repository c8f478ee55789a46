//! What a box knows about its own past: its clock, and since when each thing has been kept.
//!
//! docs/records.md describes format 1.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{Fault, HistoryError};
use crate::clock::{Anchor, Clock};
use crate::config::Config;
use crate::policy::Policy;

const FORMAT: u32 = 1;
const FILE: &str = "history.json";
const STRANDS_HISTORY: &str = "dogwood.redb";

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Ledger {
    v: u32,
    pub clock: Option<Anchor>,
    /// When the history was last reset. Earlier records fill nothing in.
    pub reset: i64,
    /// What the records have only at times, such as a label, and since when they have had it.
    recorded: BTreeMap<String, i64>,
    /// Each temporal block's digest, and the time from which it has missed nothing.
    blocks: BTreeMap<String, i64>,
}

impl Ledger {
    /// One that cannot be read is begun again, which makes every rule new.
    pub fn read(private: &Path) -> Result<Self, HistoryError> {
        let path = private.join(FILE);
        let json: serde_json::Value =
            serde_json::from_slice(&std::fs::read(&path).unwrap_or_default()).unwrap_or_default();
        if json["v"].as_u64() > Some(FORMAT.into()) {
            return Err(Fault::Format.at(&path));
        }
        Ok(serde_json::from_value(json).unwrap_or(Self { v: FORMAT, ..Self::default() }))
    }

    /// What Strands Box has remembered in this directory is forgotten only on purpose.
    pub fn refuse_strands_history(&self, private: &Path) -> Result<(), HistoryError> {
        let path = private.join(STRANDS_HISTORY);
        if self.reset == 0 && path.exists() { Err(Fault::Strands.at(&path)) } else { Ok(()) }
    }

    pub fn timed_by(&self, clock: &Clock) -> Self {
        Self { clock: clock.anchor(), ..self.clone() }
    }

    pub fn write(&self, private: &Path) -> Result<(), HistoryError> {
        let (path, passing) = (private.join(FILE), private.join("history.json.new"));
        // The rest can be worked out again, and is not worth a slower start.
        let sync = || if self.reset == 0 { Ok(()) } else { std::fs::File::open(&passing)?.sync_all() };
        let written =
            std::fs::write(&passing, serde_json::to_vec(self).unwrap_or_default()).and_then(|()| sync());
        written.and_then(|()| std::fs::rename(&passing, &path)).map_err(|error| Fault::from(error).at(&path))
    }

    /// Takes in a policy that applies from `now`, and returns its new blocks. The records are whole after
    /// the time that `horizon` gives, which is `None` if the box has never run.
    pub fn adopt(
        &mut self,
        policy: &Policy,
        config: &Config,
        now: i64,
        horizon: impl FnOnce() -> Option<i64>,
    ) -> Vec<usize> {
        let horizon = std::cell::LazyCell::new(horizon);
        let since = |name: String| {
            let since = self.recorded.get(&name).copied().unwrap_or_else(|| horizon.map_or(0, |_| now));
            (name, since)
        };
        self.recorded = policy.recorded(config).into_iter().map(since).collect();
        let (old, mut new) = (std::mem::take(&mut self.blocks), Vec::new());
        for (index, block) in policy.blocks(config).enumerate() {
            let whole_from = old.get(&block.digest).copied().unwrap_or_else(|| {
                let Some(horizon) = *horizon else { return 0 };
                new.push(index);
                block
                    .needs
                    .iter()
                    .map(|name| self.recorded.get(name).copied().unwrap_or(now))
                    .fold(horizon, i64::max)
            });
            self.blocks.insert(block.digest, whole_from);
        }
        new
    }

    /// Each of `doubts` is a block, and a time up to which what it was given may not be exact.
    pub fn doubt(&mut self, policy: &Policy, config: &Config, doubts: &BTreeMap<usize, i64>) {
        for (block, &until) in
            policy.blocks(config).enumerate().filter_map(|(index, block)| Some((block, doubts.get(&index)?)))
        {
            self.blocks.entry(block.digest).and_modify(|from| *from = until.max(*from));
        }
    }

    /// The rules that still look back past what they were given, with the time from which each holds.
    pub fn gaps(&self, policy: &Policy, config: &Config, now: i64) -> BTreeMap<String, i64> {
        let mut gaps = BTreeMap::new();
        for block in policy.blocks(config) {
            if let Some(&from) =
                self.blocks.get(&block.digest).filter(|&&from| from > self.reset.max(now - block.reach))
            {
                gaps.entry(block.rule.into())
                    .and_modify(|own: &mut i64| *own = from.max(*own))
                    .or_insert(from);
            }
        }
        gaps
    }
}
