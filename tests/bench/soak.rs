//! A build, HTTP and MCP together in one box, with reloads and killed clients. `SOAK_MINUTES` changes its 20 minutes.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use nix::unistd::Pid;

use crate::memory;
use crate::support::mock::{Mock, NETWORK, reply};
use crate::support::processes::supervisor_of;
use crate::support::{PATIENCE, PERMIT_PROGRAMS, Project, eventually};

const TOKEN: &str = "sk-soak-Zq5f2b8c91Lm7Xw3RtQp0aVd6Hy4";
/// With small stores, so that they fill up early.
const CONFIG: &str = r#"
[egress.api]
destinations = ["api.test:PORT"]
secret.ref = "env://API_TOKEN"
[mcp.counter]
command = ["/usr/bin/python3", "soak.py", "serve"]
filesystem.read = ["."]
[log]
max_size = "64MiB"
[undo]
max_size = "32MiB"
"#;
const POLICY: &str = r#"
permit (principal, action == Box::Action::"mcp:call", resource);
forbid (principal, action == Box::Action::"fs:read", resource) when { context.input.path like "*/secret-EDITION" };
forbid (principal, action == Box::Action::"http:request", resource)
when temporal { count_within(30s, Box::Action::"http:request"::response{ input.method: "POST" }) >= 1000000 };
"#;
const TURN: Duration = Duration::from_secs(3);
const MEASURES: [&str; 4] = ["MiB of memory", "descriptors", "threads", "MiB on disk"];
/// In the order of [`Tally`].
const COUNTED: [&str; 4] = ["/steady/", "/doomed/", "\"tool\":\"count\"", "\"verdict\":\"deny\""];

type Tally = Arc<[AtomicUsize; 4]>;

fn sample(project: &Project, supervisor: Pid) -> [f64; 4] {
    let entries = |name| std::fs::read_dir(format!("/proc/{supervisor}/{name}")).unwrap().count() as f64;
    let disk = project.outside("du -sk ~/.local/state/box 2>/dev/null | cut -f1").succeeds();
    [
        memory(supervisor, "VmRSS"),
        entries("fd"),
        entries("task"),
        disk.trim().parse::<f64>().unwrap() / 1024.0,
    ]
}

pub fn run() {
    let minutes = std::env::var("SOAK_MINUTES").map_or(20, |own| own.parse().unwrap());
    let (served, recorded) = (Tally::default(), Tally::default());
    let tally = served.clone();
    let api = Mock::new(move |request| {
        tally[usize::from(request.target.starts_with(COUNTED[1]))].fetch_add(1, SeqCst);
        reply(if request.header("authorization") == format!("Bearer {TOKEN}") { 200 } else { 401 }, "ok")
    });
    let (port, project) = (api.port.to_string(), Project::empty().with_mocks().env("API_TOKEN", TOKEN));
    let config = format!("{NETWORK}{}", CONFIG.replace("PORT", &port));
    let edit = |edition: usize| {
        let rules = POLICY.replace("EDITION", &edition.to_string());
        project.write("next.dw", [PERMIT_PROGRAMS, &rules].concat());
        std::fs::rename(project.at("next.dw"), project.at("policy.dw")).unwrap();
    };
    project.configure(&config, "");
    edit(0);
    project.write("soak.py", include_str!("../e2e/programs/soak.py"));
    project.sh("true").succeeds();

    // The records are counted as they come, since rotation takes them away.
    let mut log = project.command("box");
    let mut log = log
        .args(["log", "--config", "box.toml", "--json", "--follow"])
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let (lines, tally) = (BufReader::new(log.stdout.take().unwrap()).lines(), recorded.clone());
    std::thread::spawn(move || {
        for line in lines.map(Result::unwrap) {
            let kind = COUNTED.iter().rposition(|mark| line.contains(mark));
            kind.into_iter().for_each(|kind| _ = tally[kind].fetch_add(1, SeqCst));
        }
    });

    let mut load = project.start_exec(&["/usr/bin/python3", "soak.py", "load", &port]);
    assert_eq!(load.line(), "up");
    let (supervisor, began, mut samples) = (supervisor_of(&load), Instant::now(), Vec::new());
    while began.elapsed() < Duration::from_secs(minutes * 60) {
        edit(samples.len() + 1);
        let doomed = project.start_exec(&["/usr/bin/python3", "soak.py", "doomed", &port]);
        std::thread::sleep(TURN.mul_f64(fastrand::Rng::with_seed(samples.len() as u64).f64()));
        doomed.signal(Signal::SIGKILL);
        assert_eq!(doomed.finish().status, None);
        std::thread::sleep(TURN / 2);
        samples.push(sample(&project, supervisor));
        let built = project.at("c/f0.c").metadata().unwrap().modified().unwrap();
        assert!(built.elapsed().unwrap_or_default() < PATIENCE, "the build has stalled");
    }
    project.write("stop", "");
    let done: Vec<usize> =
        load.finish().succeeds().split_whitespace().map(|own| own.parse().unwrap()).collect();
    let count = |tally: &Tally| tally.each_ref().map(|own| own.load(SeqCst));
    println!(
        "  {} builds, {} MCP calls, {} requests, {} reloads and killed clients",
        done[0],
        done[1],
        done[2],
        samples.len()
    );

    let quarters = |measure: usize| {
        let most = |own: &[[f64; 4]]| own.iter().map(|sample| sample[measure]).fold(0.0, f64::max);
        samples.chunks(samples.len().div_ceil(4)).map(most).collect::<Vec<_>>()
    };
    for (measure, name) in MEASURES.iter().enumerate() {
        println!("  {name:<14} at most {:.0?} in each quarter", quarters(measure));
    }
    std::thread::sleep(TURN);
    println!("  served {:?}, recorded {:?}", count(&served), count(&recorded));
    eventually("the records have every request and call", || {
        count(&recorded)[0] == done[2] && count(&recorded)[2] == done[1]
    });
    log.kill().and_then(|()| log.wait()).unwrap();
    assert_eq!(count(&served)[0], done[2]);
    // A killed client can have had one request permitted that never arrived.
    assert!((0..=samples.len()).contains(&(count(&recorded)[1] - count(&served)[1])));
    project.run(&["log", "--config", "box.toml", "--verify"]).succeeds();
    for (measure, name) in MEASURES.iter().enumerate() {
        let most = quarters(measure);
        assert!(most[3] <= most[1] * 1.25 + 8.0, "{name} keep growing");
    }
}
