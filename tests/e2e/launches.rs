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

#[test]
fn a_commit_needs_tests_that_passed_since_the_last_source_write() {
    let source = format!("{}/../../examples/tests-before-commit", env!("CARGO_MANIFEST_DIR"));
    let project = Project::empty();
    for file in ["box.toml", "policy.dw"] {
        project.write(file, std::fs::read(format!("{source}/{file}")).unwrap());
    }
    project.write("test_answer.py", "import unittest\nfrom src.answer import ANSWER\nclass T(unittest.TestCase):\n    def test(self): self.assertEqual(ANSWER, 42)\n");
    project.write("src/answer.py", "ANSWER = 1\n");
    project.outside("git init -q; git config user.name a; git config user.email a@example.com").succeeds();
    let (tests, commit) =
        ("/usr/bin/python3 -Bm unittest 2>/dev/null", "git add -A; git -C . commit -q --allow-empty -m x");
    let refused = |script: &str| {
        project.sh(&format!("{script}; {commit}")).fails("[policy: tests_before_commit]").exits(126)
    };

    refused("true");
    refused(tests);
    project.sh(&format!("sed -i s/1/42/ src/answer.py; {tests}; {commit}")).succeeds();
    project.sh(&format!("echo notes > README; {commit}")).succeeds();
    refused("echo >> src/answer.py");
    refused("ln -s /usr/bin/true ~/python3; ~/python3 -m unittest");
    // A launch that fails, in a process that then exits with 0.
    refused(
        "python3 -c 'import os\ntry: os.execve(\"/usr/bin/python3\", [\"python3\", \"-Bm\", \"unittest\"], {\"A\": \"x\" * 200000})\nexcept OSError: pass'",
    );
    project.sh(&format!("{tests}; {commit}")).succeeds();
}

#[test]
fn a_launchs_status_is_logged_before_its_parent_can_act() {
    let after = |status: i32| {
        format!(
            r#"forbid (principal, action == Box::Action::"fs:write", resource) when {{ context.input.path like "*/{status}" }}
           when temporal {{ formerly within 1h Box::Action::"shell:spawn"::response{{ input.program: "sh", output.status: {status} }} }};"#
        )
    };
    let project = Project::new("", &[after(7), after(-1)].concat());
    project.sh(": > 7; : > -1").succeeds();
    project.sh("sh -c 'exit 7'; : > 7").fails("[policy: policy_1]").exits(1);
    project.sh("sh -c 'kill -9 $$'; : > -1").fails("[policy: policy_2]").exits(1);
}

#[test]
fn a_launch_that_is_swapped_after_its_decision_is_caught_before_it_runs() {
    // The child shares memory with a thread that flips the last letter of its argument.
    let program = r#"
import ctypes, os, threading
libc = ctypes.CDLL(None)
name = ctypes.create_string_buffer(b"made-a")
def flip():
    while True:
        libc.memcpy(name, b"made-b", 6); libc.memcpy(name, b"made-a", 6)
threading.Thread(target=flip, daemon=True).start()
argv = (ctypes.c_char_p * 3)(b"touch", ctypes.addressof(name), None)
killed = 0
for _ in range(3000):
    pid = ctypes.c_int()
    if libc.posix_spawn(ctypes.byref(pid), b"/usr/bin/touch", None, None, argv, None) == 0:
        killed += os.waitpid(pid.value, 0)[1] == 9
    if killed == 20 or os.path.exists("made-b"): break
print(os.path.exists("made-b"))
"#;
    let guarded = Project::new("", &rule("forbid", "spawn", r#"context.input.args.contains("made-b")"#));
    assert_eq!(guarded.python(program).succeeds(), "False\n");
    assert_has(&Project::new("", "").python(program).succeeds(), "True\n");
}
