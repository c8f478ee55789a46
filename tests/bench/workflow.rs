//! What a workflow's step costs, beside a whole `box run`.

use std::process::Stdio;
use std::time::Duration;

use serde_json::json;

use crate::{interleaved, report, startup};

const STEPS: u32 = 20;

pub fn time() {
    let project = startup::project(16, true);
    let agents = "[workflow.agents]\ncoder.command = [\"/bin/true\"]\nplanner = { command = [\"/bin/true\"], read_only = true }\n";
    project.write("box.toml", project.read("box.toml") + agents);
    let mut commands = vec![project.command("box")];
    commands[0].args(["run", "--config", "box.toml", "--", "/bin/true"]);
    for (name, agent, count) in
        [("coder", "coder", STEPS), ("planner", "planner", STEPS), ("single", "coder", 1)]
    {
        let step = |n| json!({"type": "step", "id": format!("s{n}"), "agent": agent, "prompt": "Do it."});
        let recipe = json!({"steps": Vec::from_iter((0..count).map(step))});
        project.write(&format!(".box/workflows/{name}.workflow.json"), recipe.to_string());
        let mut command = project.command("box");
        command.args(["workflow", "run", name, "--config", "box.toml"]);
        commands.push(command);
    }
    let pause = |_| std::thread::sleep(Duration::from_millis(30));
    let mut times = interleaved(commands.len(), 50, pause, |index| {
        assert!(commands[index].stdin(Stdio::null()).stderr(Stdio::null()).status().unwrap().success())
    });
    times[1..3].iter_mut().flatten().for_each(|time| *time /= STEPS);
    report(&["box run", "a step, of 20", "a read-only step, of 20", "a whole workflow of one step"], &times);
}
