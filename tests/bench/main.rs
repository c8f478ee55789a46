//! Times box through its command line, beside peers in the same run. docs/performance.md has the method.
//!
//! `cargo bench` runs every part; `cargo bench -- NAME` runs those whose name holds NAME. `soak` runs only by name.
#![expect(clippy::unwrap_used, reason = "a benchmark fails by panicking")]

mod commands;
mod decisions;
mod gateway;
mod load;
mod mcp;
mod mediation;
mod peers;
mod records;
mod soak;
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
    if filter == "soak" {
        return soak::run();
    }
    let parts: [(&str, fn()); 18] = [
        ("startup", startup::time),
        ("workflow", workflow::time),
        ("idle-memory", startup::memory),
        ("commands", commands::time),
        ("mediation-idle", || mediation::time(0, 1)),
        ("mediation-tenfold", || mediation::time(0, 10)),
        ("mediation-busy", || mediation::time(std::thread::available_parallelism().unwrap().get(), 1)),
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

/// Times `count` alternatives in turn, `rounds` times, and returns each one's times, round by round.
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

/// The median, and the 10th and 90th percentiles.
fn spread(figures: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut figures: Vec<_> = figures.collect();
    figures.sort_by(f64::total_cmp);
    [50, 10, 90].map(|percent| figures[figures.len() * percent / 100])
}

/// Prints each one's figure, and its ratio to the first one's in the same round.
fn compare(names: &[&str], figures: &[Vec<f64>], unit: &str) {
    for (name, own) in names.iter().zip(figures) {
        let [median, low, high] = spread(own.iter().copied());
        let [ratio, least, most] = spread(own.iter().zip(&figures[0]).map(|(own, first)| own / first));
        let range = format!("({low:.1} to {high:.1})");
        println!("  {name:<44} {median:>8.1} {unit} {range:<22} {ratio:.2}x ({least:.2} to {most:.2})");
    }
}

fn report(names: &[&str], times: &[Vec<Duration>]) {
    let in_ms = |times: &Vec<Duration>| times.iter().map(|time| time.as_secs_f64() * 1e3).collect();
    compare(names, &Vec::from_iter(times.iter().map(in_ms)), "ms");
}
