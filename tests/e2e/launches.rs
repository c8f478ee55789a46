//! Which programs may start, and what policy learns about them.

use serde_json::json;

use crate::support::{Project, assert_has};

fn with_policy(policy: &str) -> Project {
    let project = Project::new("", "");
    project.write("policy.dw", policy);
    project
}

fn rule(effect: &str, action: &str, test: &str) -> String {
    format!("{effect} (principal, action == Box::Action::\"shell:{action}\", resource) when {{ {test} }};\n")
}

#[test]
fn with_no_permit_only_the_command_itself_starts() {
    let project = with_policy("");
    assert_eq!(project.sh("bash -c 'echo again'; ls").fails("'ls' [default-deny]").stdout, "again\n");
    project.script("script", "#!/usr/bin/env sh\necho through env");
    assert_eq!(project.exec(&["./script"]).succeeds(), "through env\n");
}

#[test]
fn an_exec_permit_covers_only_standard_utilities() {
    let project = with_policy(&rule("permit", "exec", "true"));
    project.sh("ls | sed 1d | awk 1; python3 -c pass").succeeds();
    project.sh("git --version").fails("[default-deny]").exits(126);
    project.sh("ln -s $(type -p git) cat; ./cat --version").fails("[default-deny]").exits(126);
    project.sh("cp /usr/bin/ls .; ./ls").fails("[default-deny]").exits(126);
}

#[test]
fn a_spawn_permit_covers_the_programs_descendants() {
    let project = with_policy(&rule("permit", "spawn", r#"context.input.program == "timeout""#));
    // Also one that is orphaned first.
    let nested = "timeout 100 sh -c '( (sleep 0.1; git --version) & )' | { read version; echo $version; }";
    assert_has(&project.sh(nested).succeeds(), "git version");
    project.sh("timeout 100 true; git --version").fails("[default-deny]").exits(126);
    project.sh("ulimit -Sx 5; git --version").fails("[default-deny]").exits(126);
}

#[test]
fn an_exec_grant_allows_the_programs_under_it() {
    let project = with_policy("");
    project.script("tools/hello", "#!/bin/sh\necho hello");
    project.sh("tools/hello").fails("[default-deny]").exits(126);
    project.write("box.toml", project.read("box.toml") + "exec = [\"tools\"]");
    assert_eq!(project.sh("tools/hello").succeeds(), "hello\n");
}

#[test]
fn a_forbid_on_either_action_stops_a_launch_however_it_is_named() {
    for action in ["exec", "spawn"] {
        let project = Project::new("", &rule("forbid", action, r#"context.input.program == "tac""#));
        project.script("script", "#!/usr/bin/tac\n");
        project.exec(&["tac"]).fails("[policy: policy_1]").exits(126);
        for disguise in ["/usr/bin/tac", "exec -a cat tac", "ln -sf /usr/bin/tac other; ./other", "./script"]
        {
            project.sh(disguise).fails("[policy: policy_1]").exits(126);
        }
        project.sh("exec -a tac cat").succeeds();
    }
}

#[test]
fn a_launch_is_recorded_under_both_actions_with_its_fields() {
    let project = Project::new("", "");
    project.directory("sub");
    project
        .sh("cd sub; ln -s /usr/bin/true git; ./git -C x push -f; PATH=/absent:/usr/bin env env true")
        .succeeds();
    let launches = |program: &str| -> Vec<_> {
        project.decisions().into_iter().filter(|record| record["input"]["program"] == program).collect()
    };
    let git = launches("git");
    assert_eq!([&git[0]["action"], &git[1]["action"]], ["shell:exec", "shell:spawn"]);
    let expected = json!({
        "command": "git -C x push -f", "program": "git", "program_path": "/usr/bin/true", "writable": true,
        "args": ["-C", "x", "push", "-f"], "arg_count": 4, "arg1": "-C", "arg2": "x", "subcommand": "push",
        "cwd": "~/project/sub", "source": "agent", "run": git[0]["run"],
    });
    assert_eq!(git[1]["input"], expected);
    // The probes of /absent raised nothing.
    let plain = launches("true");
    assert_eq!((plain.len(), &plain[0]["input"]["writable"]), (2, &json!(false)));
}
