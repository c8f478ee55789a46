//! Times box through its command line, beside peers in the same run. docs/performance.md has the method.
//!
//! `cargo bench` runs every part; `cargo bench -- NAME` runs those whose name holds NAME.
#![expect(clippy::unwrap_used, reason = "a benchmark fails by panicking")]

mod startup;
#[expect(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../e2e/support/mod.rs"]
mod support;

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

fn main() {
    let filter = std::env::args().skip(1).find(|word| !word.starts_with('-')).unwrap_or_default();
    let parts: [(&str, fn()); 2] = [("startup", startup::time), ("idle-memory", startup::memory)];
    for (name, part) in parts.into_iter().filter(|(name, _)| name.contains(&filter)) {
        println!("\n{name}");
        part();
    }
}

/// Runs the commands in turn, `rounds` times, and returns each one's times in order of length.
fn interleaved(commands: &mut [Command], rounds: usize, mut between: impl FnMut()) -> Vec<Vec<Duration>> {
    let mut times = vec![Vec::new(); commands.len()];
    // The first round only warms the caches.
    for round in 0..=rounds {
        for (command, times) in commands.iter_mut().zip(&mut times) {
            between();
            let start = Instant::now();
            let status = command.stdin(Stdio::null()).stdout(Stdio::null()).status();
            times.extend((round > 0).then(|| start.elapsed()));
            assert!(status.as_ref().is_ok_and(|status| status.success()), "{command:?}: {status:?}");
        }
    }
    times.iter_mut().for_each(|times| times.sort());
    times
}

/// Prints each median, its middle 80%, and its ratio to the first.
fn report(names: &[&str], times: &[Vec<Duration>]) {
    let at = |times: &[Duration], percent: usize| times[times.len() * percent / 100].as_secs_f64() * 1e3;
    for (name, own) in names.iter().zip(times) {
        let (median, ratio) = (at(own, 50), at(own, 50) / at(&times[0], 50));
        println!("  {name:<44} {median:>8.1} ms  ({:.1} to {:.1})  {ratio:.2}x", at(own, 10), at(own, 90));
    }
}
