//! Answers that become rules.

use serde_json::Value;

use super::{WAIT, answer, await_question, guarded, pending, question, with_guard};
use crate::policy::{ask, command, forbid, shell};
use crate::support::mock::{Mock, NETWORK};
use crate::support::{Project, Running, assert_has};

/// Whether writing the file raises a question, which is then denied.
fn asks(project: &Project, shell: &mut Running, file: &str) -> bool {
    let done = project.at("done");
    shell.send(&format!("(: > {file}); : > done"));
    crate::support::eventually("it ends or asks", || done.exists() || !pending(project).is_empty());
    let asked = !done.exists();
    asked.then(|| answer(project, "--deny"));
    shell.line();
    std::fs::remove_file(done).unwrap();
    asked
}

fn allow(project: &Project, shell: &mut Running, line: &str, flags: &str) -> String {
    shell.send(line);
    answer(project, flags);
    shell.line()
}

#[test]
fn a_rule_covers_what_it_was_made_for() {
    for (reach, expected) in
        [("exact", [false, true, true]), ("prefix", [false, false, true]), ("all", [false; 3])]
    {
        let project = with_guard(WAIT, "");
        let shell = &mut shell(&project);
        let first = "'guarded/deep/a*\"b'";
        assert_eq!(
            allow(&project, shell, &format!(": > {first}"), &format!("--scope run --reach {reach}")),
            ""
        );
        let files = [first, "'guarded/deep/axx\"b'", "guarded/c"];
        assert_eq!(files.map(|file| asks(&project, shell, file)), expected, "{reach}");
    }
}

#[test]
fn a_rule_lasts_for_its_scope_and_can_be_read_and_revoked() {
    for (scope, expected) in [("run", [true, true]), ("project", [false, true]), ("user", [false, false])] {
        let project = with_guard(WAIT, "");
        let mut first = shell(&project);
        allow(&project, &mut first, ": > guarded/a", &format!("--scope {scope}"));
        let saved: Value =
            serde_json::from_str(&command(&project, "approve --saved --json").succeeds()).unwrap();
        assert_has(saved["text"].as_str().unwrap(), "context.input.path == \"~/project/guarded/a\"");
        assert_has(&ask(&mut first, &format!("cat {}", saved["file"])), "No such file");
        first.finish().succeeds();
        let same_box = asks(&project, &mut shell(&project), "guarded/a");
        project.write("box.toml", format!("name = \"other\"\n{}", project.read("box.toml")));
        let other = &mut shell(&project);
        assert_eq!([same_box, asks(&project, other, "guarded/a")], expected, "{scope}");
        if scope == "user" {
            command(&project, &format!("approve --revoke {}", saved["id"])).succeeds();
            assert!(asks(&project, other, "guarded/a"));
        }
    }
}

#[test]
fn a_rule_lifts_only_the_question_that_was_asked() {
    let project = with_guard(WAIT, "");
    allow(&project, &mut shell(&project), ": > guarded/a", "--scope project --reach all");
    project.sh("touch guarded/b").succeeds();
    project.configure(
        WAIT,
        &(guarded() + &*forbid("no", "fs:write", "when { context.input.path like \"*/b\" }")),
    );
    let _ = project.sh("touch guarded/b").fails("[policy: no]");
    project.configure(WAIT, &(guarded() + &*question("second", "fs:write", "input.path like \"*/b\"")));
    let _run = project.start_exec(&["touch", "guarded/b"]);
    assert_eq!(await_question(&project)["rules"].to_string().matches("\"id\"").count(), 1);
    assert_eq!(await_question(&project)["rules"][0]["id"], "second");
}

#[test]
fn a_saved_denial_is_not_asked_again_and_a_host_is_allowed_whole() {
    let api = Mock::ok();
    let config = format!("{}{WAIT}unmatched = \"ask\"\n", NETWORK.replace("allow = [\"*.test\"]", ""));
    let project = Project::new(&config, "").with_mocks();
    let (shell, fetch) = (&mut shell(&project), |host, path| format!("curl -s {}/{path}", api.url(host)));
    assert_eq!(allow(&project, shell, &fetch("api.test", "a"), "--scope run --reach all"), "ok");
    assert_eq!(ask(shell, &fetch("api.test", "b -d x")), "ok");
    assert_eq!(allow(&project, shell, &fetch("model.test", "a"), "--scope run"), "ok");
    assert_eq!(ask(shell, &fetch("model.test", "a")), "ok");
    assert_has(&allow(&project, shell, &fetch("model.test", "b"), "--deny"), "denied");
    assert_has(
        &allow(&project, shell, &fetch("other.test", "a"), "--deny --scope run --reach all"),
        "denied",
    );
    assert_has(&ask(shell, &fetch("other.test", "b")), "box approve --revoke saved-");
    assert_eq!(api.seen().len(), 4);
}

#[test]
fn format_1_is_read() {
    let project = with_guard("", "");
    let _ = project.sh("touch guarded/a").fails("nobody to ask");
    let rule = "permit (principal, action == Box::Action::\"fs:write\", resource) when { context.input.path like \"*/a\" };";
    project.write(
        "~/.config/box/approvals/saved-1.dw",
        format!("// A saved answer, format 1.\n@answers(\"guard\")\n{rule}\n"),
    );
    project.sh("touch guarded/a").succeeds();
}
