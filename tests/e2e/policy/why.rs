//! `box why` and `box policy eval`.

use serde_json::Value;

use super::{ask, command, forbid, shell};
use crate::history::{NO_EGRESS, THREE_POSTS, labelled, post};
use crate::support::mock::Mock;
use crate::support::{Project, assert_has};

#[test]
fn why_names_the_past_event_and_a_change_that_works() {
    let (api, project) = (Mock::ok(), labelled(NO_EGRESS));
    let url = api.url("api.test");
    assert_has(&command(&project, "why").stderr, "nothing has been denied");
    assert_eq!(command(&project, &format!("why {url}")).succeeds().matches("permit").count(), 2);
    project.sh(&format!("cat customer-data/list.csv; curl -s {url}")).succeeds();
    for words in ["why".into(), format!("why {url}")] {
        let told = command(&project, &words).succeeds();
        for part in [
            "[no_egress_after_customer_data]",
            "policy.dw:3:1",
            "fs:read::response  ~/project/customer-data/list.csv",
            "wait until 2",
        ] {
            assert_has(&told, part);
        }
    }
    let told: Value = serde_json::from_str(&command(&project, "why --json").succeeds()).unwrap();
    let change =
        told["fix"].as_str().unwrap().split("; or ").find_map(|fix| fix.split_once("`: ")).unwrap().1;
    project.write("policy.dw", project.read("policy.dw").replace("unless", &format!("{change} unless")));
    assert_eq!(project.sh(&format!("curl -s {url}")).succeeds(), "ok\n");
}

#[test]
fn why_works_inside_for_that_run_alone() {
    let (api, project) = (Mock::ok(), labelled(&format!("{NO_EGRESS}{THREE_POSTS}")));
    project.write("~/notes/todo", "");
    project.sh("cat customer-data/list.csv; touch box.toml").exits(1);
    let shell = &mut shell(&project);
    assert_has(&ask(shell, "box why"), "nothing has been denied");
    let told = ask(shell, &format!("{}; box why", post(&api, "")));
    assert!(told.contains("(in another run)") && !told.contains("list.csv"), "{told}");
    assert_has(
        &ask(shell, &format!("cat customer-data/* >/dev/null; box why {}", api.url("api.test"))),
        "list.csv",
    );
    for told in [ask(shell, "box why ~/notes/todo"), command(&project, "why ~/notes/todo").succeeds()] {
        assert_has(&told, "[invisible]");
        assert_has(&told, "add \"~/notes/todo\" to `filesystem.read`");
    }
    assert_has(&ask(shell, "box why box.toml"), "[own_files]");
}

#[test]
fn eval_decides_with_the_history_and_changes_nothing() {
    let push = forbid(
        "push",
        "shell:spawn",
        "when { context.input has subcommand && context.input.subcommand == \"push\" }",
    );
    let once = forbid(
        "once",
        "mcp:call",
        "when temporal { count_within(1h, Box::Action::\"mcp:call\"::request{}) > 1 }",
    );
    let permit = "permit (principal, action == Box::Action::\"mcp:call\", resource) when { context.input.server == \"a\" };";
    let project = labelled(&format!("{NO_EGRESS}{push}{once}{permit}"));
    project.write("~/.ssh/key", "");
    let check = |cases: &[(&str, i32, &str)]| {
        for (words, status, part) in cases {
            let ran = command(&project, &format!("policy eval {words}"));
            assert_has(&format!("{}{}", ran.stdout, ran.stderr), part);
            ran.exits(*status);
        }
    };
    let steady = [
        ("fs:read path=customer-data/list.csv", 0, "[grant]"),
        ("fs:read path=/usr/bin/env", 0, "[sandbox]"),
        ("fs:read path=~/.ssh/key", 1, "[invisible]"),
        ("fs:read path=/etc/shadow", 1, "[invisible]"),
        ("fs:write path=/usr/bin/env", 1, "[read_only]"),
        ("fs:write path=policy.dw", 1, "[own_files]"),
        ("shell:spawn 'command=git -C x push'", 1, "[push]"),
        ("shell:exec program=git subcommand=status", 0, "[policy_0]"),
        ("mcp:call server=a tool=t", 0, "permit"),
        ("mcp:call server=a tool=t", 0, "permit"),
        ("mcp:call server=b tool=t", 1, "add this to the policy"),
        ("net:connect host=model.test ip=10.0.0.1", 0, "[network.allow]"),
        ("net:connect host=model.test ip=169.254.169.254", 1, "[address_floor]"),
        ("net:connect host=model.test ip=::ffff:a9fe:a9fe", 1, "[address_floor]"),
        ("http:request host=model.test metod=GET", 125, "no field `metod`"),
        ("http:request host=model.test port=x", 125, "`port` must be a port"),
        ("fs:raed path=x", 125, "unknown action"),
    ];
    check(&steady);
    check(&[
        ("http:request url=https://api.test/x method=POST", 0, "[network.allow]"),
        ("http:request host=example.com", 1, "--allow-host"),
    ]);
    assert!(!project.at("~/.local/state").exists());

    let mut shell = shell(&project);
    check(&steady);
    ask(&mut shell, "cat customer-data/*");
    let recorded = project.decisions().len();
    check(&[("http:request host=api.test", 1, "no_egress")]);
    shell.finish().succeeds();
    check(&[("http:request host=api.test", 1, "no_egress")]);
    assert_eq!(project.decisions().len(), recorded);
    Project::empty().run(&["policy", "eval", "fs:write", "path=new"]).succeeds();
}
