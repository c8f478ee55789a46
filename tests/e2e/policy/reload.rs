//! Edits to a running box's files, and rules that are newer than the box's past.

use serde_json::Value;

use super::{ask, command, forbid, shell};
use crate::history::{CUSTOMER_LABEL, NO_EGRESS, THREE_POSTS, labelled, post};
use crate::support::mock::{Mock, NETWORK};
use crate::support::raw::RawServer;
use crate::support::terminal::Terminal;
use crate::support::{Project, assert_has, eventually};

fn status(project: &Project) -> Value {
    serde_json::from_str(&command(project, "status --json").succeeds()).unwrap()
}

#[track_caller]
fn await_status(project: &Project, part: &str) -> String {
    eventually(part, || command(project, "status").succeeds().contains(part));
    command(project, "status").succeeds()
}

fn no_writes() -> String {
    forbid("no_writes", "fs:write", "when { context.input.path like \"*/out\" }")
}

#[test]
fn a_saved_policy_applies_and_an_invalid_file_keeps_the_old_rules() {
    let project = Project::new("", "");
    assert_eq!(status(&project)["running"], false);
    let mut shell = shell(&project);
    assert_eq!(ask(&mut shell, "touch out"), "");
    project.configure("", &no_writes());
    eventually("the rule applies", || ask(&mut shell, "touch out").contains("denied"));

    for (config, policy, error) in
        [("", "forbid (", "policy.dw:2"), ("[network\n", "", "box.toml:5"), ("[labelz]\n", "", "unknown key")]
    {
        project.configure(config, policy);
        assert_has(&await_status(&project, error), "the old rules stay in force");
        assert_has(&ask(&mut shell, "touch out"), "denied");
        project.sh("true").fails(error).exits(125);
    }
    project.configure("", "");
    eventually("the rule is gone", || ask(&mut shell, "touch out").is_empty());
    assert_eq!(status(&project)["error"], Value::Null);
    assert_eq!(project.verdicts("policy:reload").len(), 2);
    assert_has(&shell.finish().stderr, "notice: the old rules stay in force");
}

#[test]
fn a_file_that_was_only_found_is_reloaded_once_it_is_trusted() {
    let project = Project::new("", &no_writes());
    project.run(&["trust", "--yes"]).succeeds();
    let mut run = project.start(&["exec", "--", "sh", "-c", "while read _; do touch out; echo $?; done"]);
    assert_eq!(ask(&mut run, ""), "1");
    project.configure("", "");
    await_status(&project, "box trust");
    assert_eq!(ask(&mut run, ""), "1");
    project.run(&["trust", "--yes"]).succeeds();
    eventually("the edit applies", || ask(&mut run, "") == "0");
}

#[test]
fn network_settings_apply_to_new_requests_and_to_open_tunnels() {
    let (api, server) = (Mock::ok(), RawServer::new(|mut stream, heard| heard.echo(&mut stream)));
    let allow = |hosts: &str| format!("[network]\nallow_private = [\"*.test\"]\nallow = [{hosts}]\n");
    let project = Project::new(&allow("\"other.test\""), "").with_mocks();
    let (shell, fetch) = (&mut shell(&project), format!("curl -s {}", api.url("api.test")));
    let script = format!(
        "exec 3<>/dev/tcp/other.test/{}; while read l; do echo $l >&3; head -1 <&3; echo .; done",
        server.port
    );
    let tunnel = &mut project.start_exec(&["bash", "-c", &script]);
    assert_has(&ask(shell, &fetch), "[default-deny]");
    project.configure(&allow("\"other.test\", \"api.test\""), "");
    eventually("the host is allowed", || ask(shell, &fetch) == "ok");
    assert_eq!([ask(tunnel, "ping"), tunnel.line()], ["ping", "."]);

    // The connection to the server is still open.
    project.configure("[network]\nallow = [\"api.test\"]\n", "");
    eventually("the address is refused", || ask(shell, &fetch).contains("address_floor"));
    assert_eq!(ask(tunnel, "leak"), ".");
    assert!(!server.heard().contains("leak"));
    assert_eq!(status(&project)["sandboxes"][0]["state"], "current");
}

#[test]
fn a_rule_keeps_its_state_or_is_filled_in_from_the_records() {
    let (api, project) = (Mock::ok(), labelled(""));
    project.sh(&post(&api, "")).succeeds();
    let shell = &mut shell(&project);
    assert_eq!(ask(shell, &post(&api, "")), "200");
    let mut apply = |rules: &str, count: usize, expected: &str| {
        project.configure(&format!("{NETWORK}{CUSTOMER_LABEL}"), rules);
        await_status(&project, &format!(": {count} rules"));
        assert_eq!(ask(shell, &format!("{0}; {0}", post(&api, ""))), expected, "{rules}");
    };
    apply(THREE_POSTS, 2, "200 403");
    apply(&format!("{}{THREE_POSTS}", no_writes()), 3, "403 403");
    apply(&THREE_POSTS.replace(">= 3", ">= 4"), 2, "200 403");
    // A longer window is filled in again, and what the history has is not counted twice.
    apply(&(THREE_POSTS.replace(">= 3", ">= 5").replace("10m", "1h") + &*no_writes()), 3, "200 403");

    ask(shell, "cat customer-data/list.csv");
    project.configure(&format!("{NETWORK}{CUSTOMER_LABEL}"), NO_EGRESS);
    eventually("the earlier read counts", || {
        ask(shell, &format!("curl -s {}", api.url("api.test"))).contains("no_egress")
    });
    assert_eq!(status(&project)["notices"], serde_json::json!([]));
}

#[test]
fn repeated_changes_are_filled_in_with_their_count_and_order() {
    let project = Project::new("", "");
    project.sh(": > a; : > b; : > a; : > a").succeeds();
    let write = |path| format!("Box::Action::\"fs:write\"::response{{ input.path: \"~/project/{path}\" }}");
    for (condition, holds) in [
        (format!("count_within(1h, {}) == 3", write("a")), true),
        (format!("count_within(2h, {}) == 3", write("a")), true),
        (format!("!{} since within 1h {}", write("b"), write("a")), true),
        (format!("!{} since within 1h {}", write("a"), write("b")), false),
    ] {
        project.configure("", &forbid("past", "fs:delete", &format!("when temporal {{ {condition} }}")));
        let ran = project.sh(": > c; rm c");
        assert_eq!((ran.status, ran.stderr.contains("notice")), (Some(holds.into()), false), "{condition}");
    }
}

#[test]
fn a_rule_that_the_records_cannot_serve_says_from_when_it_holds() {
    let project = Project::new("", "");
    project.sh("true").succeeds();
    project.configure(CUSTOMER_LABEL, &format!("{THREE_POSTS}{NO_EGRESS}"));
    let notices = project.sh("true").stderr;
    assert!(
        notices.contains("`no_egress_after_customer_data` is new or edited")
            && notices.contains("holds from 2"),
        "{notices}"
    );
    assert_eq!(notices.lines().count(), 1);
    let shell = shell(&project);
    assert_has(&command(&project, "status").succeeds(), "holds from 2");
    assert_eq!(shell.finish().stderr, "");
}

#[test]
fn an_edit_that_a_run_cannot_follow_pauses_it_or_asks_for_a_restart() {
    let project = Project::new("", "");
    project.write("secret", "hidden\n");
    project.write("~/notes/todo", "milk\n");
    let mut run = project.start_exec(&[
        "bash",
        "-c",
        "echo; while read -r file; do read -r line < $file; echo $line; done",
    ]);
    run.line();
    project.configure("", r#"permit (principal, action == Box::Action::"fs:write", resource) when { context.input.path like "~/project/*" };"#);
    await_status(&project, "2 rules");
    assert_eq!(
        (ask(&mut run, "secret"), &status(&project)["sandboxes"][0]["state"]),
        ("hidden".into(), &"current".into())
    );
    project.configure("exec = [\"~/notes\"]\n", "");
    await_status(&project, "restart needed");

    let no_secret = forbid("no_secret", "fs:read", "when { context.input.path like \"*/secret\" }");
    for (config, policy, why) in [
        ("", &*no_secret, "rule on reads"),
        ("deny = [\"secret\"]\n", "", "has grown"),
        (CUSTOMER_LABEL, "", "label"),
    ] {
        project.configure(config, policy);
        assert_has(&await_status(&project, why), "paused");
        let stopped = |pid| {
            std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| stat.contains("(bash) T "))
        };
        eventually("it is stopped", || {
            crate::support::processes::descendants(run.pid()).into_iter().any(stopped)
        });
        run.send("secret");
        // A new run is under the new rules.
        assert_eq!(project.sh("cat secret").status == Some(0), why == "label");
        project.configure("", "");
        assert_eq!(run.line(), "hidden");
    }
    assert_has(&run.finish().stderr, "this run is paused: the policy now has a rule on reads");
}

#[test]
fn a_paused_run_gives_the_terminal_back_and_ends_on_ctrl_c() {
    let project = Project::new("", "");
    let mut terminal = Terminal::new(&project);
    let settings = terminal.settings();
    terminal.enter("box exec --config box.toml -- sh -c 'echo star\"\"ted; cat'");
    terminal.expect("started");
    project.configure("deny = [\"secret\"]\n", "");
    terminal.expect("this run is paused");
    assert_eq!(terminal.settings(), settings);
    terminal.press("\x03");
    terminal.expect("ready> ");
    terminal.enter("echo $?");
    terminal.expect("130");
}

#[test]
fn the_history_is_reset_only_from_outside_and_on_purpose() {
    let (api, project) = (Mock::ok(), labelled(NO_EGRESS));
    let (mut shell, fetch) = (shell(&project), format!("curl -s {}", api.url("api.test")));
    assert_has(&ask(&mut shell, "cat customer-data/*; box history reset --yes"), "inside a box");
    command(&project, "history reset").fails("pass --yes").exits(125);
    assert_has(&ask(&mut shell, &fetch), "no_egress");
    command(&project, "history reset --yes").succeeds();
    assert_eq!(ask(&mut shell, &fetch), "ok");
    assert_has(&ask(&mut shell, &format!("cat customer-data/*; {fetch}")), "no_egress");
    shell.finish().succeeds();
    command(&project, "history reset --yes").succeeds();
    // An edited rule is not filled in from before it.
    project.configure(&format!("{NETWORK}{CUSTOMER_LABEL}"), &NO_EGRESS.replace("24h", "48h"));
    assert_eq!(project.sh(&fetch).succeeds(), "ok\n");
    assert_eq!(project.verdicts("history:reset").len(), 2);
}
