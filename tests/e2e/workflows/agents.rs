//! The built-in recipes, with real agents against mock models.

use serde_json::json;

use crate::claude_code::{model, results};
use crate::mcp::agents::{outputs, responses};
use crate::presets::agents::with_agents;
use crate::presets::facing;
use crate::support::mock::{Seen, reply};
use crate::support::{Project, assert_has};

const KEY: &str = "sk-test-7d1c0a52e9b34f68-real";

fn says(request: &Seen, text: &str) -> bool {
    String::from_utf8_lossy(&request.body).contains(text)
}

#[test]
fn plan_and_implement_runs_claude_code_and_the_planner_cannot_write() {
    let (project, model, _proxy) = facing(|request| {
        let who = if says(request, "Implement the following task") { "coder" } else { "planner" };
        let write = json!({"file_path": format!("{who}.txt"), "content": "written\n"});
        let bash = json!({"command": format!("cat notes.txt; echo {who} >> notes.txt")});
        model(&[("Write", write), ("Bash", bash)], request)
    });
    let project = with_agents(project.env("ANTHROPIC_API_KEY", KEY));
    project.write("notes.txt", "the colour is red\n");

    let ran = project.run(&["workflow", "run", "plan-and-implement", "task=paint it green"]);
    assert_has(&ran.stderr, "plan: started (wf-planner, read-only)");
    assert_has(&ran.stderr, "plan: denied fs:write ~/project/notes.txt [workflow.read_only]");
    assert_eq!(ran.succeeds(), "All done.\n");
    assert_eq!(
        project.outside("ls -A; cat notes.txt").succeeds(),
        "coder.txt\nnotes.txt\nthe colour is red\ncoder\n"
    );

    let last_of =
        |text| model.seen().into_iter().filter(|own| says(own, text)).max_by_key(|own| results(own).len());
    let [planner, coder] =
        ["Plan the following task", "Implement the following task"].map(|text| last_of(text).unwrap());
    assert_has(&results(&planner)[0], "EACCES");
    assert_has(&results(&planner)[1], "the colour is red");
    assert_has(&results(&planner)[1], "[policy: workflow.read_only]: This step of the workflow is read-only");
    assert!(says(&planner, "paint it green") && says(&coder, "paint it green"));
    assert!(says(&coder, r"to be wrong:\n\nAll done.\n"), "the coder was not given the plan");
    assert_eq!(coder.header("x-api-key"), KEY);
}

#[test]
fn investigate_runs_codex_read_only() {
    let calls = [(None, "exec_command", json!({"cmd": "cat notes.txt; echo made > made"}))];
    let (project, model, _proxy) =
        facing(
            move |request| if request.method == "POST" { responses(&calls, request) } else { reply(426, "") },
        );
    let project = with_agents(project.env("CODEX_API_KEY", KEY));
    project.write("notes.txt", "the colour is red\n");
    let ran = project.run(&["workflow", "run", "investigate", "brief=which colour", "--preset", "codex"]);
    assert_eq!(ran.succeeds(), "All done.\n");
    let last = model.seen().into_iter().max_by_key(|own| outputs(own).len()).unwrap();
    assert!(says(&last, "which colour") && !project.at("made").exists());
    ["the colour is red", "workflow.read_only"].iter().for_each(|part| assert_has(&outputs(&last)[0], part));
}

#[test]
fn the_default_agents_are_the_boxs_own_command_unless_they_are_declared() {
    let project = Project::new("", "");
    let run = || super::workflow(&project, "run investigate brief=x");
    run().fails("`wf-planner` stands for the box's agent, and the box has none").exits(125);

    project.script("codex", "#!/bin/sh\necho \"$@\"; touch made; true");
    project.configure("[agent]\ncommand = [\"./codex\", \"exec\", \"--model\", \"m\"]", "");
    assert_eq!(run().succeeds(), "exec --model m --skip-git-repo-check --sandbox danger-full-access -\n");
    assert!(!project.at("made").exists());

    project
        .write("~/.config/box/box.toml", "workflow.agents.wf-planner.command = [\"echo\", \"the user's\"]");
    assert_eq!(run().succeeds(), "the user's\n");
    project.configure("[workflow.agents.wf-planner]\ncommand = [\"./codex\", \"own\"]", "");
    assert_eq!(run().succeeds(), "own\n");
    assert!(project.at("made").exists());
}
