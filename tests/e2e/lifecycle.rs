//! The supervisor's life, and what is left after it.

use std::fs;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::support::processes::{descendants, is_alive, supervisor_of};
use crate::support::{Project, Running, eventually};

/// A run with a daemon, a process that ignores signals and an MCP server, and all of its processes.
fn busy_run() -> (Project, Running, Vec<Pid>) {
    let project = Project::new("[mcp.idle]\ncommand = [\"sh\", \"-c\", \"echo up >&2; sleep 1000\"]\n", "");
    let script =
        "setsid sleep 1000 & (trap '' TERM HUP INT; sleep 1000) & sleep 1000 | box mcp wrap idle 2>&1";
    let mut run = project.start_exec(&["bash", "-c", script]);
    assert_eq!(run.line(), "up");
    let mut processes = Vec::new();
    eventually("the run's processes start", || {
        processes = descendants(run.pid());
        let sleeping =
            |pid: &&Pid| fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|name| name == "sleep\n");
        processes.iter().filter(sleeping).count() == 4
    });
    (project, run, processes)
}

#[track_caller]
fn assert_nothing_is_left(project: &Project, processes: &[Pid]) {
    eventually("every process of the run ends", || !processes.iter().copied().any(is_alive));
    assert_eq!(project.outside("ls -A").succeeds(), "box.toml\npolicy.dw\n");
    assert_eq!(project.sh("echo again").succeeds(), "again\n");
}

#[test]
fn killing_the_client_leaves_nothing() {
    let (project, run, processes) = busy_run();
    run.signal(Signal::SIGKILL);
    assert_nothing_is_left(&project, &processes);
}

#[test]
fn killing_the_supervisor_leaves_nothing() {
    let (project, run, processes) = busy_run();
    kill(supervisor_of(&run), Signal::SIGKILL).unwrap();
    run.finish().fails("the supervisor ended").exits(125);
    assert_nothing_is_left(&project, &processes);
}

#[test]
fn the_end_of_the_workload_leaves_nothing() {
    let (project, run, processes) = busy_run();
    run.signal(Signal::SIGTERM);
    run.finish().exits(143);
    assert_nothing_is_left(&project, &processes);
}

#[test]
fn killing_one_client_ends_only_its_run() {
    let project = Project::new("", "");
    let [mut first, mut second] = [(); 2].map(|()| {
        let mut run = project.start_exec(&["cat"]);
        run.send("up");
        assert_eq!(run.line(), "up");
        run
    });
    first.send("going");
    first.signal(Signal::SIGKILL);
    assert_eq!(first.finish().status, None);
    second.send("still here");
    assert_eq!(second.finish().succeeds(), "still here\n");
}

#[test]
fn runs_that_start_and_end_together_all_succeed() {
    let project = Project::new("", "");
    let script = "for a in 1 2 3 4; do (for b in $(seq 25); do box exec --config box.toml -- echo x; done) & done; wait";
    let ran = project.outside(script);
    assert_eq!(ran.stderr, "");
    assert_eq!(ran.succeeds(), "x\n".repeat(100));
}

#[test]
fn a_run_keeps_its_environment_and_flags_to_itself() {
    let project = Project::new("[agent]\nenv_pass = [\"MINE\"]\n", "");
    project.write("~/extra/file", "");
    let probe = "echo ${MINE:-unset} $(ls ~/extra 2>/dev/null); cat";
    let flags = ["exec", "--config", "box.toml", "--read", "../extra", "--", "sh", "-c", probe];
    let mut first = Running::new(project.command("box").args(flags).env("MINE", "first"));
    assert_eq!(first.line(), "first file");
    assert_eq!(project.sh(probe).succeeds(), "unset\n");
}

#[test]
fn a_running_box_refuses_other_files_with_the_way_out() {
    let project = Project::new("", "");
    project.write("other.toml", "");
    let mut first = project.start_exec(&["sh", "-c", "echo up; cat"]);
    first.line();
    project
        .run(&["exec", "--config", "other.toml", "--", "true"])
        .fails("another configuration")
        .fails("fix:")
        .exits(125);
    project.run(&["exec", "--config", "other.toml", "--name", "second", "--", "true"]).succeeds();
    first.finish().succeeds();
    project.run(&["exec", "--config", "other.toml", "--", "true"]).succeeds();
}

#[test]
fn a_client_of_another_version_is_refused() {
    let project = Project::new("", "");
    let mut first = project.start_exec(&["sh", "-c", "echo up; cat"]);
    first.line();
    let client = r#"
import socket
s = socket.socket(socket.AF_UNIX); s.connect("supervisor")
s.sendall(b'\x07\0\0\0"9.9.9"'); print(s.recv(999)[4:].decode())"#;
    project.write("client.py", client);
    let answer = project
        .outside(&format!("cd {}/run; python3 ~/project/client.py", project.box_dir().display()))
        .succeeds();
    crate::support::assert_has(&answer, "and this is 9.9.9\\n  fix: end its runs");
}
