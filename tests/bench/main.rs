//! Times box through its command line, beside peers in the same run. docs/performance.md has the method.
//!
//! `cargo bench` runs every part; `cargo bench -- NAME` runs those whose name holds NAME.
#![expect(clippy::unwrap_used, reason = "a benchmark fails by panicking")]

mod decisions;
mod gateway;
mod load;
mod mcp;
mod mediation;
mod records;
mod startup;
#[expect(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../e2e/support/mod.rs"]
mod support;
mod workflow;

use std::time::{Duration, Instant};

fn main() {
    if std::env::args().any(|word| word == "--load") {
        return load::main();
    }
    let filter = std::env::args().skip(1).find(|word| !word.starts_with('-')).unwrap_or_default();
    let parts: [(&str, fn()); 16] = [
        ("startup", startup::time),
        ("workflow", workflow::time),
        ("idle-memory", startup::memory),
        ("mediation-idle", || mediation::time(0)),
        ("mediation-busy", || mediation::time(std::thread::available_parallelism().unwrap().get())),
        ("mediation-memory", mediation::memory),
        ("undo", mediation::undo),
        ("records", records::time),
        ("decisions-files", decisions::files),
        ("decisions-growth", decisions::growth),
        ("decisions-stored", decisions::stored),
        ("decisions-questions", decisions::questions),
        ("gateway-rates", gateway::time),
        ("gateway-streams", gateway::streams),
        ("mcp-calls", mcp::calls),
        ("mcp-results", mcp::results),
    ];
    for (name, part) in parts.into_iter().filter(|(name, _)| name.contains(&filter)) {
        println!("\n{name}");
        part();
    }
}

/// Times `count` alternatives in turn, `rounds` times, and returns each one's times in order of length.
fn interleaved(
    count: usize,
    rounds: usize,
    mut prepare: impl FnMut(usize),
    mut run: impl FnMut(usize),
) -> Vec<Vec<Duration>> {
    let mut times = vec![Vec::new(); count];
    // The first round only warms the caches.
    for round in 0..=rounds {
        for (index, times) in times.iter_mut().enumerate() {
            prepare(index);
            let start = Instant::now();
            run(index);
            times.extend((round > 0).then(|| start.elapsed()));
        }
    }
    times.iter_mut().for_each(|times| times.sort());
    times
}

/// A process's proportional set size in MiB.
fn pss(pid: nix::unistd::Pid) -> f64 {
    let rollup = std::fs::read_to_string(format!("/proc/{pid}/smaps_rollup"))
        .expect("only root can read a supervisor's memory map");
    let kib = |line: &str| line.strip_prefix("Pss:")?.split_whitespace().next()?.parse::<f64>().ok();
    rollup.lines().find_map(kib).unwrap() / 1024.0
}

/// A line of a process's status, in MiB.
fn memory(pid: nix::unistd::Pid, name: &str) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let kib = |line: &str| line.strip_prefix(name)?.split_whitespace().nth(1)?.parse::<f64>().ok();
    status.lines().find_map(kib).unwrap() / 1024.0
}

/// Prints each median, its middle 80%, and its ratio to the first.
fn report(names: &[&str], times: &[Vec<Duration>]) {
    let at = |times: &[Duration], percent: usize| times[times.len() * percent / 100].as_secs_f64() * 1e3;
    for (name, own) in names.iter().zip(times) {
        let (median, ratio) = (at(own, 50), at(own, 50) / at(&times[0], 50));
        println!("  {name:<44} {median:>8.1} ms  ({:.1} to {:.1})  {ratio:.2}x", at(own, 10), at(own, 90));
    }
}
