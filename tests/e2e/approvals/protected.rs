//! Files that the host will run or trust are a person's to allow.

use super::{WAIT, answer, await_question, pending};
use crate::policy::command;
use crate::support::{Project, assert_has};

fn repository(config: &str) -> Project {
    let project = Project::new(&format!("{WAIT}{config}"), "");
    project.write("~/.gitconfig", "[user]\nname = Test\nemail = test@example.com\n");
    project.outside("git init -q; echo old > .envrc; git add .envrc; git commit -qm one").succeeds();
    project
}

#[test]
fn each_way_to_a_trusted_name_asks_once_and_shows_what_would_be_there() {
    let plant = "git update-index --cacheinfo 100644,$(echo new | git hash-object -w --stdin),.envrc";
    let changed = "grep -qx new .envrc";
    for (script, rule, shown, witness) in [
        ("echo new > .envrc", "shell_startup", "", changed),
        ("echo new > f; install f .envrc", "shell_startup", "", changed),
        ("echo new > f; mv f .envrc", "shell_startup", "-old\n+new", changed),
        ("sed -i s/old/new/ .envrc", "shell_startup", "-old\n+new", changed),
        (&format!("{plant}; git checkout -q .envrc"), "shell_startup", "-old\n+new", changed),
        ("echo new > f; ln f .mcp.json", "agent_settings", "+new", "test -e .mcp.json"),
        (
            "ln -s ../../check .git/hooks/pre-push",
            "git_hooks",
            "a link to ../../check",
            "test -L .git/hooks/pre-push",
        ),
        (
            "mkdir d; echo new > d/tasks.json; mv d .vscode",
            "editor_tasks",
            "+new",
            "test -e .vscode/tasks.json",
        ),
        ("git config core.hooksPath h", "git_config", "+\thooksPath = h", "grep -q hooksPath .git/config"),
        ("mkdir sub; echo new > sub/box.toml", "box_files", "", "test -e sub/box.toml"),
        ("mv .git other", "git_directory", "", "test -e other"),
    ] {
        let project = repository("");
        for (flags, allowed) in [("--deny", false), ("", true)] {
            project.outside("rm -rf f d sub").succeeds();
            let run = project.start_exec(&["sh", "-c", script]);
            let asked = answer(&project, flags);
            assert_eq!(asked["rules"][0]["id"], format!("protect.{rule}"), "{script}");
            assert_eq!(asked["human"], true);
            assert_has(asked["arguments"].as_str().unwrap_or_default(), shown);
            let ran = run.finish();
            assert_eq!(ran.stderr.contains("A person denied it."), !allowed, "{script}: {}", ran.stderr);
            assert_eq!(project.outside(witness).status == Some(0), allowed, "{script}");
            assert!(allowed || project.read(".envrc") == "old\n", "{script}");
        }
    }
}

#[test]
fn what_is_installed_is_what_was_shown() {
    let project = repository("");
    let script =
        "exec 3> f; echo new >&3; ln f alias; chmod 750 f; mv f .envrc; echo late >&3; echo late >> alias";
    let run = project.start_exec(&["sh", "-c", script]);
    answer(&project, "");
    run.finish().succeeds();
    assert_eq!(project.outside("cat .envrc; stat -c %a .envrc").succeeds(), "new\n750\n");

    let run = project.start_exec(&["sh", "-c", "echo shown > g; mv g .envrc"]);
    await_question(&project);
    assert_has(&command(&project, "approve").succeeds(), "with     -new\n  with     +shown\n");
    project.sh("echo swapped > g").succeeds();
    answer(&project, "");
    let _ = run.finish().fails("It changed while a person was being asked");
    assert_eq!(project.read(".envrc"), "new\n");
}

#[test]
fn what_an_allowed_change_points_to_is_protected_from_then_on() {
    for script in [
        "git config core.hooksPath h; mkdir h; echo x > h/pre-push",
        "mkdir h; ln -s ../../h/pre-push .git/hooks/pre-push; echo x > h/pre-push",
    ] {
        let project = repository("");
        let run = project.start_exec(&["sh", "-c", script]);
        answer(&project, "");
        assert_has(answer(&project, "--deny")["subject"].as_str().unwrap(), "h/pre-push");
        let _ = run.finish().fails("[policy: protect.git_hooks]");
        assert!(!project.at("h/pre-push").exists());
    }
}

#[test]
fn neither_a_reviewer_nor_a_person_can_allow_what_is_not_theirs_to() {
    let project = repository("reviewer = { command = [\"/usr/bin/echo\", \"allow\"] }\n");
    let run = project.start_exec(&["sh", "-c", "echo new > .envrc"]);
    answer(&project, "--deny");
    let _ = run.finish().fails("A person denied it.");
    let _ = project.sh("ln .envrc alias").fails("cannot get a second name");
    let _ = project.sh("echo >> box.toml").fails("[policy: own_files]");
    assert!(pending(&project).is_empty());
}
