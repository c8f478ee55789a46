//! Budgets, reloading, durability and the workbench.

mod budgets;
mod durability;
mod reload;
mod strands;
mod why;
mod workbench;

use crate::support::{Project, Ran, Running};

/// A command of the box that `Project::new` has configured.
pub fn command(project: &Project, words: &str) -> Ran {
    project.outside(&format!("box --config box.toml {words}"))
}

/// A box in which each line that is sent is run, and answered with one.
pub fn shell(project: &Project) -> Running {
    let mut shell =
        project.start_exec(&["bash", "-c", "while read -r line; do echo $(eval \"$line\" 2>&1); done"]);
    assert_eq!(ask(&mut shell, "echo ready"), "ready");
    shell
}

pub fn ask(shell: &mut Running, line: &str) -> String {
    shell.send(line);
    shell.line()
}

pub fn forbid(id: &str, action: &str, clauses: &str) -> String {
    format!("@id(\"{id}\") forbid (principal, action == Box::Action::\"{action}\", resource) {clauses};\n")
}
