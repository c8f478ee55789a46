//! `[limits]`, by a cgroup where the tests are told of one, and otherwise by the watchdog.

use crate::support::processes::{descendants, is_alive};
use crate::support::{Project, assert_has, eventually, host};

fn limited(limits: &str) -> Project {
    Project::new(&format!("[limits]\n{limits}\n"), "")
}

#[test]
fn memory_is_counted_over_all_of_a_runs_processes() {
    let project = limited("memory = \"150MiB\"");
    let hold = |count: usize, seconds: u32| {
        let one = format!("python3 -c 'import time; x = b\"x\" * (60 << 20); time.sleep({seconds})' & ");
        project.sh(&format!("{}wait", one.repeat(count)))
    };
    hold(1, 1).succeeds();
    hold(4, 600).fails("the run was ended at its limit of 150 MiB of memory").exits(137);
    assert_has(
        &project.outside("cat ~/.local/state/box/*/private/records/*").succeeds(),
        "\"limit\":\"150 MiB",
    );
}

#[test]
fn shared_and_reserved_memory_is_not_counted_twice_or_early() {
    let program = "import mmap, os, time\nreserved = mmap.mmap(-1, 1 << 30, mmap.MAP_PRIVATE)\nshared = b'x' * (60 << 20)\n\
                   os.fork(); os.fork(); time.sleep(1)";
    limited("memory = \"150MiB\"").python(program).succeeds();
}

#[test]
fn processes_are_limited() {
    let project = limited("processes = 20");
    let start = |count: u32, seconds: u32| {
        project.sh(&format!("for n in $(seq {count}); do sleep {seconds} & done; wait"))
    };
    start(10, 1).succeeds();
    start(30, 600).fails("its limit of 20 processes and threads").exits(137);
}

#[test]
fn time_ends_every_process_and_is_reported() {
    limited("time = \"10m\"").sh("sleep 0.3").succeeds();
    let project = limited("time = \"5s\"");
    let mut run = project.start_exec(&["bash", "-c", "trap '' TERM; setsid sleep 600 & echo up; sleep 600"]);
    assert_eq!(run.line(), "up");
    let processes = descendants(run.pid());
    run.finish().fails("its limit of 5s").exits(137);
    eventually("every process ends", || !processes.iter().copied().any(is_alive));
}

#[test]
fn status_names_the_mode_and_the_means_and_no_cgroup_is_left() {
    let project = limited("memory = \"1GiB\"\nprocesses = 100");
    let mut run = project.start_exec(&["sh", "-c", "echo up; cat /proc/self/cgroup; cat"]);
    assert_eq!(run.line(), "up");
    let status = project.run(&["status", "--config", "box.toml"]).succeeds();
    let means = if host::cgroup().is_some() { "cgroup v2" } else { "a watchdog" };
    assert_has(&status, &format!("1024 MiB of memory, 100 processes and threads, by {means}"));
    assert_has(&status, host::by_mode("contained by namespaces", "contained by landlock"));
    let groups = run.finish().succeeds();
    let own = groups.split(['/', '\n']).find(|name| name.starts_with("box-run-"));
    assert_eq!(own.is_some(), host::cgroup().is_some(), "{groups}");
    eventually("its cgroup is removed", || {
        host::cgroup().zip(own).is_none_or(|(above, own)| !above.join(own).exists())
    });
}

#[test]
fn memory_is_counted_after_the_first_thread_has_ended() {
    let program = "import ctypes, threading, time\ndef hold(): time.sleep(0.3); x = b'x' * (300 << 20); time.sleep(600)\n\
                   threading.Thread(target=hold).start(); ctypes.CDLL(None).pthread_exit(0)";
    limited("memory = \"150MiB\"\ntime = \"1m\"").python(program).fails("150 MiB of memory").exits(137);
}
