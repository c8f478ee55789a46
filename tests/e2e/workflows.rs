//! Saved workflows. In most of these a step's agent is a shell, so that its prompt is what it does.

mod agents;
mod confinement;
mod lifecycle;
mod recipes;

use serde_json::{Value, json};

use crate::support::{Project, Ran, Running, assert_has};

const AGENTS: &str = r#"
[workflow.agents]
sh = { command = ["sh"] }
reader = { command = ["sh"], read_only = true }
echo = { command = ["cat"] }
"#;

fn step_of(agent: &str, id: &str, prompt: &str) -> Value {
    json!({"type": "step", "id": id, "agent": agent, "prompt": prompt})
}

fn step(id: &str, script: &str) -> Value {
    step_of("sh", id, script)
}

fn parallel(policy: &str, branches: &[Value]) -> Value {
    json!({"type": "parallel", "id": "fork", "joinPolicy": policy, "branches": branches})
}

/// As the recipe `w`.
fn save(project: &Project, steps: &[Value]) {
    project.write(".box/workflows/w.workflow.json", json!({"name": "w", "steps": steps}).to_string());
}

fn with_steps(steps: &[Value]) -> Project {
    let project = Project::new(AGENTS, "");
    save(&project, steps);
    project
}

fn start(project: &Project, words: &str) -> Running {
    project
        .start(&["workflow", "--config", "box.toml"].into_iter().chain(words.split(' ')).collect::<Vec<_>>())
}

fn workflow(project: &Project, words: &str) -> Ran {
    start(project, words).finish()
}

fn status(project: &Project) -> Value {
    serde_json::from_str(&workflow(project, "status w --json").succeeds()).unwrap()
}

/// The state of the latest run, and those of its steps by their ids.
fn states(project: &Project) -> String {
    let run = status(project);
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let steps = run["steps"].as_array().unwrap().iter();
    let mut steps: Vec<_> =
        steps.map(|own| format!("{} {}", text(&own["id"]), text(&own["state"]))).collect();
    steps.sort();
    format!("{}: {}", text(&run["state"]), steps.join(", "))
}

/// A script that never ends, with a daemon and a process that ignores signals. They all keep `lock` locked.
const STUBBORN: &str =
    "exec 9>lock; flock 9; setsid sleep 1000 & (trap '' TERM HUP INT; touch busy; sleep 1000) & sleep 1000";
const UNTIL_BUSY: &str = "until [ -e busy ]; do sleep 0.01; done";
const PROBE: &str = "flock -n lock echo none left || echo some left";

#[test]
fn inputs_and_outputs_stay_text() {
    let project = Project::new(AGENTS, "");
    let steps = [
        step_of("echo", "a", "<{{task}}>"),
        json!({"type": "sequence", "id": "s", "steps": [step_of("echo", "b", "{{previous.output}}{{other}}")]}),
        step_of("echo", "c", "{{ a.output }}\n{{s.output}}"),
    ];
    let recipe = json!({"inputs": {"task": "prompt", "other": "string"}, "steps": steps});
    project.write(".kiro/workflows/w.workflow.json", recipe.to_string());
    // More than a pipe holds, in each direction at once.
    let task = format!(
        "{{{{other}}}} {{{{a.output}}}} $(touch made) `touch made` '\" a=b é\t{}",
        "x".repeat(100_000)
    );
    let ran =
        project.run(&["workflow", "run", "w", &format!("task={task}"), "other=", "--config", "box.toml"]);
    for part in
        ["box: workflow w, run 2", "box: a: started (echo)\n", "box: a: completed in", "box: completed\n"]
    {
        assert_has(&ran.stderr, part);
    }
    assert_eq!(ran.succeeds(), format!("<{task}>\n<{task}>\n"));
    assert!(!project.at("made").exists());
    assert_eq!(states(&project), "completed: a completed, b completed, c completed");
}

#[test]
fn a_failing_step_ends_the_run_with_its_status_and_last_words() {
    let project =
        with_steps(&[step("a", "echo not logged in; printf oops >&2; exit 7"), step("b", "touch made")]);
    let ran = workflow(&project, "run w --quiet");
    let said = "box: a | oops\nbox: a | not logged in\nbox: a: failed: exit status 7\nbox: a failed: exit status 7. To go on";
    assert!(ran.stderr.starts_with(said) && ran.stdout.is_empty(), "{ran:?}");
    ran.exits(7);
    assert_eq!(states(&project), "failed: a failed");

    project.configure("[workflow.agents.sh]\ncommand = [\"no-such-agent\"]", "");
    workflow(&project, "run w").fails("a: failed: cannot run `no-such-agent`").exits(127);
    assert!(!project.at("made").exists());
}

#[test]
fn output_past_the_limits_is_refused_or_dropped() {
    let project =
        with_steps(&[step("a", "yes | head -c 9000000 >&2; head -c 4194304 /dev/zero"), step("b", "yes")]);
    let ran = workflow(&project, "run w");
    assert_has(&ran.stderr, "a: the rest of its stderr is not shown");
    assert_eq!(ran.stderr.matches("a | y\n").count(), 1 << 19);
    ran.fails("b failed: its output is larger than the limit of 4 MiB").exits(1);
    assert_eq!(states(&project), "failed: a completed, b failed");
}

#[test]
fn a_repeat_goes_on_until_its_text_or_its_limit() {
    let repeat = |rounds: u32, at_limit: &str| {
        let work = step("work", "echo '[{{review.output}}]' >> log");
        let review = step("review", "n=$(wc -l < log); [ $n = 3 ] && echo APPROVED || echo again $n");
        with_steps(&[json!({
            "type": "repeat", "id": "loop", "steps": [work, review],
            "maxIterations": rounds, "stopCondition": {"containsText": "APPROVED"}, "onMaxIterations": at_limit,
        })])
    };
    let whole = "[]\n[again 1]\n[again 2]\n";
    let project = repeat(9, "abort");
    assert_eq!([workflow(&project, "run w").succeeds(), project.read("log")], ["APPROVED\n", whole]);
    workflow(&repeat(2, "abort"), "run w").fails("loop has reached its `maxIterations`").exits(1);
    assert_eq!(workflow(&repeat(2, "continue"), "run w").succeeds(), "again 2\n");

    let project = repeat(2, "pause");
    workflow(&project, "run w").fails("paused: loop has reached").exits(75);
    assert_has(&states(&project), "paused: review#1 completed, review#2 completed, work#1");
    assert_eq!([workflow(&project, "resume").succeeds(), project.read("log")], ["APPROVED\n", whole]);
}

#[test]
fn all_waits_for_every_branch_and_a_failing_one_cancels_the_rest() {
    // Neither can end unless both are running.
    let meet = |own: &str, other| {
        step(own, &format!("touch {own}; until [ -e {other} ]; do sleep 0.01; done; echo {own}"))
    };
    let after = step_of("echo", "then", "{{previous.output}}");
    let project = with_steps(&[parallel("all", &[meet("a", "b"), meet("b", "a")]), after.clone()]);
    assert_eq!(workflow(&project, "run w").succeeds(), "a\n\nb\n");

    let failing = step("b", &format!("{UNTIL_BUSY}; ({PROBE}) >&2; exit 3"));
    save(&project, &[parallel("all", &[step("a", STUBBORN), failing]), after]);
    workflow(&project, "run w").fails("b | some left").exits(3);
    assert_eq!(project.outside(PROBE).succeeds(), "none left\n");
    assert_eq!(states(&project), "failed: a cancelled, b failed");
}

#[test]
fn all_settled_goes_on_past_a_failing_branch() {
    let slow = step("b", "until [ -e failed ]; do sleep 0.01; done; sleep 0.2; echo late");
    let branches = [step("a", "echo half; touch failed; exit 3"), slow];
    let project = with_steps(&[
        parallel("allSettled", &branches),
        step_of("echo", "then", "[{{a.output}}] [{{b.output}}]"),
    ]);
    assert_eq!(workflow(&project, "run w").succeeds(), "[] [late]\n");
    assert_eq!(states(&project), "completed: a failed, b completed, then completed");
}

#[test]
fn any_takes_the_first_success_and_a_cancelled_branch_leaves_no_process() {
    let loser = json!({"type": "sequence", "id": "slow", "steps": [step("b", STUBBORN), step("never", "touch made")]});
    let winner = step("c", &format!("{UNTIL_BUSY}; sleep 0.2; {PROBE}"));
    let after = step("then", &format!("echo {{{{fork.output}}}}; {PROBE}"));
    let project = with_steps(&[parallel("any", &[step("a", "exit 3"), loser, winner]), after]);
    assert_eq!(workflow(&project, "run w").succeeds(), "some left\nnone left\n");
    assert_eq!(states(&project), "completed: a failed, b cancelled, c completed, then completed");

    save(
        &project,
        &[parallel("any", &[step("a", "exit 3"), step("b", "exit 4")]), step("then", "touch made")],
    );
    workflow(&project, "run w").exits(3);
    assert_eq!(states(&project), "failed: a failed, b failed");
    assert!(!project.at("made").exists());
}

#[test]
fn fifty_branches_run_at_once() {
    let script = "until [ $(ls in | wc -l) = 50 ]; do sleep 1; done";
    let branches: Vec<_> =
        (0..50).map(|n| step(&format!("s{n}"), &format!("touch in/{n}; {script}; echo {n}"))).collect();
    let project = with_steps(&[parallel("all", &branches)]);
    project.directory("in");
    let output = workflow(&project, "run w").succeeds();
    assert!(output.split_whitespace().map(|n| n.parse::<u32>().unwrap()).eq(0..50), "{output}");
}
