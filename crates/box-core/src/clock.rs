//! A box's own time, in nanoseconds. It starts as the wall's, and does not follow that when it is set.

use std::time::SystemTime;

use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

pub(crate) const SECOND: i64 = 1_000_000_000;

/// How a box's time relates to the host's two clocks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Anchor {
    boot: String,
    /// Added to the time since that boot.
    after_boot: i64,
    /// Added to the wall's time, which is all there is to go by after the next boot.
    after_wall: i64,
}

pub(crate) struct Clock {
    /// `None` for one that moves only when it is told to.
    anchor: Option<Anchor>,
    latest: i64,
}

fn since_boot() -> i64 {
    let time = clock_gettime(ClockId::CLOCK_BOOTTIME).expect("Linux has this clock");
    time.tv_sec() * SECOND + time.tv_nsec()
}

fn wall() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos().try_into().unwrap_or(i64::MAX)
}

impl Anchor {
    fn carry(old: Option<&Self>, boot: String, since_boot: i64, wall: i64) -> Self {
        let now = match old {
            Some(old) if old.boot == boot => since_boot + old.after_boot,
            _ => wall + old.map_or(0, |old| old.after_wall),
        };
        // The two clocks are not read at one instant, which is no reason to store another anchor.
        let kept = old.map(|old| old.after_wall).filter(|kept| (now - wall - kept).abs() < SECOND / 10);
        Self { boot, after_boot: now - since_boot, after_wall: kept.unwrap_or(now - wall) }
    }
}

impl Clock {
    pub fn resume(old: Option<&Anchor>) -> Self {
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id");
        let boot = boot.map_or_else(|_| crate::text::random_hex(8), |id| id.trim().into());
        Self { anchor: Some(Anchor::carry(old, boot, since_boot(), wall())), latest: 0 }
    }

    pub fn manual() -> Self {
        Self { anchor: None, latest: 0 }
    }

    /// For the next supervisor to resume from.
    pub fn anchor(&self) -> Option<Anchor> {
        self.anchor.as_ref().map(|own| Anchor::carry(Some(own), own.boot.clone(), since_boot(), wall()))
    }

    /// Each is later than the one before.
    pub fn stamp(&mut self) -> i64 {
        self.latest =
            self.anchor.as_ref().map_or(0, |own| since_boot() + own.after_boot).max(self.latest + 1);
        self.latest
    }

    /// Moves on to `time`, if that is still to come, and runs from there.
    pub fn reach(&mut self, time: i64) {
        if let Some(anchor) = &mut self.anchor {
            anchor.after_boot = anchor.after_boot.max(time - since_boot());
        }
        self.latest = self.latest.max(time);
    }

    /// The reverse of [`Self::on_the_wall`].
    pub fn when(&self, wall: jiff::Timestamp) -> i64 {
        i64::try_from(wall.as_nanosecond()).unwrap_or(0) + self.anchor().map_or(0, |anchor| anchor.after_wall)
    }

    /// What the wall's clock, as it is set now, showed at `time`.
    pub fn on_the_wall(&self, time: i64) -> jiff::Timestamp {
        let time = time - self.anchor().map_or(0, |anchor| anchor.after_wall);
        jiff::Timestamp::from_nanosecond(time.into()).unwrap_or(jiff::Timestamp::MAX)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn setting_the_wall_clock_moves_no_window() {
        for jump in [86_400, -86_400] {
            let mut anchor = None;
            // A start, one after the jump, and one after a boot.
            let times = [("a", 10, 1_000_000), ("a", 70, 1_000_060 + jump), ("b", 5, 1_000_100 + jump)].map(
                |(boot, up, wall)| {
                    let carried = Anchor::carry(anchor.as_ref(), boot.into(), up * SECOND, wall * SECOND);
                    up + anchor.insert(carried).after_boot / SECOND
                },
            );
            assert_eq!(times, [1_000_000, 1_000_060, 1_000_100]);
        }
    }

    #[test]
    fn a_history_from_the_future_does_not_stop_the_clock() {
        let (mut clock, future) = (Clock::resume(None), wall() + 3600 * SECOND);
        clock.reach(future);
        std::thread::sleep(std::time::Duration::from_millis(2));
        assert!(clock.stamp() > future + 1_000_000);
    }
}
