//! Detaching, cancelling, crashing and resuming.

use nix::sys::signal::{Signal, kill};
use serde_json::Value;

use super::{PROBE, STUBBORN, parallel, save, start, states, status, step, with_steps, workflow};
use crate::support::processes::{descendants, is_alive, supervisor_of};
use crate::support::{Project, assert_has, eventually};

const WHOLE: &str = "a\nb\nc\nc\nd\n";

/// Each step notes in `log` that it has run. `c` hangs the first time, once `b` has ended.
fn hanging() -> Project {
    let note = |id: &str, rest: &str| step(id, &format!("echo {id} >> log; {rest}"));
    let hang =
        format!("until [ -e go ]; do sleep 0.01; done; echo c >> log; [ -e busy ] || {{ {STUBBORN}; }}");
    let branches = [note("b", "echo second"), step("c", &hang)];
    with_steps(&[
        note("a", "echo first"),
        parallel("all", &branches),
        note("d", "echo {{a.output}} {{b.output}}"),
    ])
}

fn await_hang(project: &Project) {
    eventually("it has begun", || project.at("log").exists());
    eventually("b has ended", || states(project) == "running: a completed, b completed, c running");
    project.write("go", "");
    eventually("c hangs", || project.at("busy").exists());
    assert_eq!(project.outside(PROBE).succeeds(), "some left\n");
}

#[track_caller]
fn assert_resumes(project: &Project) {
    assert_eq!([workflow(project, "resume").succeeds(), project.read("log")], ["first second\n", WHOLE]);
    workflow(project, "resume").fails("has completed").exits(125);
}

#[test]
fn a_run_that_was_killed_resumes_with_its_recipe_and_repeats_no_finished_step() {
    for kills_supervisor in [false, true] {
        let project = hanging();
        let run = start(&project, "run w");
        await_hang(&project);
        workflow(&project, "resume").fails("is still going on").exits(125);
        let processes = descendants(run.pid());
        kill(if kills_supervisor { supervisor_of(&run) } else { run.pid() }, Signal::SIGKILL).unwrap();
        let ran = run.finish();
        assert_eq!(ran.status, kills_supervisor.then_some(125), "{ran:?}");
        eventually("every process of the run ends", || !processes.iter().copied().any(is_alive));
        assert_eq!(states(&project), "interrupted: a completed, b completed, c interrupted");

        save(&project, &[step("other", "echo edited")]);
        project.run(&["workflow", "resume"]).fails("resume it with the same --config").exits(125);
        assert_resumes(&project);
        assert_eq!(
            states(&project),
            "completed: a completed, b completed, c completed, c interrupted, d completed"
        );
    }
}

#[test]
fn a_signal_cancels_a_run_and_leaves_no_process() {
    let project = hanging();
    let run = start(&project, "run w");
    await_hang(&project);
    run.signal(Signal::SIGTERM);
    run.finish().fails("cancelled. To go on: box workflow resume 2").exits(143);
    assert_eq!(project.outside(PROBE).succeeds(), "none left\n");
    assert_resumes(&project);
}

#[test]
fn a_detached_run_goes_on_until_it_is_cancelled() {
    let project = hanging();
    workflow(&project, "cancel").fails("no workflow run yet").exits(125);
    let id = workflow(&project, "run w --detach").succeeds().trim().to_owned();
    await_hang(&project);
    assert_eq!(workflow(&project, "status").succeeds(), format!("{id}  running      w\n"));
    assert_has(&workflow(&project, &format!("cancel {id}")).succeeds(), "cancelled");
    assert_eq!(project.outside(PROBE).succeeds(), "none left\n");
    assert_eq!(states(&project), "cancelled: a completed, b completed, c cancelled");
    let box_status: Value =
        serde_json::from_str(&project.run(&["status", "--config", "box.toml", "--json"]).succeeds()).unwrap();
    assert_eq!(box_status["running"], false);
    workflow(&project, "cancel").fails("is not going on").exits(125);

    assert_eq!(workflow(&project, "resume w --detach").succeeds().trim(), id);
    eventually("it completes", || status(&project)["output"] == "first second");
    assert_eq!(project.read("log"), WHOLE);
    let log = std::fs::read_to_string(status(&project)["log"].as_str().unwrap()).unwrap();
    ["box: c: cancelled", "box: d: completed"].iter().for_each(|line| assert_has(&log, line));
}

#[test]
fn a_failed_run_resumes_at_the_step_that_failed_with_its_flags() {
    let project = Project::new(super::AGENTS, "");
    project.directory("~/shelf");
    save(
        &project,
        &[step("a", "echo a >> log"), step("b", &format!("cat {}", project.at("~/shelf/book").display()))],
    );
    workflow(&project, "run w --read ../shelf").fails("b failed").exits(1);
    project.write("~/shelf/book", "found\n");
    assert_eq!([workflow(&project, "resume").succeeds(), project.read("log")], ["found\n", "a\n"]);
}

#[test]
fn kills_at_random_moments_repeat_only_the_step_that_was_running() {
    let steps: Vec<_> = (0..50).map(|n| step(&format!("s{n}"), &format!("echo {n} >> log"))).collect();
    let (project, mut kills) = (with_steps(&steps), 0);
    project.write("log", "");
    let count = || project.read("log").lines().count();
    for words in ["run w"].into_iter().chain(["resume"; 8]) {
        let (before, run) = (count(), start(&project, words));
        eventually("it gets on", || count() > before + 1);
        std::thread::sleep(std::time::Duration::from_micros(fastrand::u64(..8000)));
        let processes = descendants(run.pid());
        drop(run);
        eventually("its supervisor ends", || !processes.iter().copied().any(is_alive));
        kills += 1;
        if count() > 40 {
            break;
        }
    }
    if status(&project)["state"] != "completed" {
        workflow(&project, "resume").succeeds();
    }
    let mut log: Vec<u32> = project.read("log").lines().map(|n| n.parse().unwrap()).collect();
    assert!(log.len() <= 50 + kills, "{log:?}");
    log.dedup();
    assert!(log.into_iter().eq(0..50));
}
