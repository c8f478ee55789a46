//! The records on disk, and `box log`.

use box_core::text::sha256_hex;
use serde_json::Value;

use crate::support::{Project, assert_has};

const NO_SECRET: &str = r#"@id("no_secret") forbid (principal, action == Box::Action::"fs:read", resource)
                           when { context.input.path like "*secret*" };"#;

fn log(project: &Project, flags: &[&str]) -> String {
    project.run(&[&["log", "--config", "box.toml"], flags].concat()).succeeds()
}

#[test]
fn the_log_lists_decisions_and_filters_them() {
    let project = Project::new("", NO_SECRET);
    assert_eq!(log(&project, &[]), "");
    project.write("secret", "");
    project.sh("touch made; cat secret").exits(1);
    project.exec(&["true"]).succeeds();

    let decisions = project.decisions();
    for record in &decisions {
        for field in ["time", "run", "action", "subject", "verdict", "rule"] {
            assert!(record[field].is_string(), "{field} in {record}");
        }
    }
    assert_has(&log(&project, &[]), "permit  fs:write      ~/project/made  [grant]\n");
    let denied = log(&project, &["--denied"]);
    assert_eq!(denied.lines().count(), 1);
    assert_has(&denied, "deny    fs:read       ~/project/secret  [no_secret]\n");
    assert_eq!(
        log(&project, &["--run", decisions.last().unwrap()["run"].as_str().unwrap()]).lines().count(),
        2
    );
    project.run(&["log", "--config", "box.toml", "--run", "absent"]).fails("no run `absent`").exits(125);
}

#[test]
fn follow_shows_a_run_while_it_goes_on() {
    let project = Project::new("", NO_SECRET);
    project.write("secret", "");
    let mut follower = project.start(&["log", "--config", "box.toml", "--follow", "--denied"]);
    let _run = project.start_exec(&["sh", "-c", "cat secret; cat"]);
    assert_has(&follower.line(), "[no_secret]");
}

#[test]
fn each_line_is_versioned_and_chained_to_the_one_before() {
    let project = Project::new("", "");
    project.sh("for _ in 1 2 3; do : > same; done; exit 4").exits(4);
    let file =
        std::fs::read_dir(project.box_dir().join("private/records")).unwrap().next().unwrap().unwrap().path();
    let (mut previous, mut records) = (String::new(), Vec::new());
    for line in std::fs::read_to_string(&file).unwrap().lines() {
        let record: Value = serde_json::from_str(line).unwrap();
        previous = sha256_hex((previous + line.rsplit_once(",\"hash\":").unwrap().0).as_bytes());
        assert_eq!((&record["v"], &record["hash"]), (&1.into(), &previous.as_str().into()));
        records.push(record);
    }
    let kinds: Vec<_> = records.iter().map(|record| record["kind"].as_str().unwrap()).collect();
    assert_eq!(kinds, ["decision", "decision", "decision", "repeats", "end"]);
    assert_eq!((&records[3]["count"], &records[4]["status"]), (&2.into(), &4.into()));

    project.outside(&format!("sed -i '2s/.*/garbage/' {}", file.display())).succeeds();
    let damaged = project.run(&["log", "--config", "box.toml"]).fails(".jsonl:2: this record is damaged");
    assert_eq!(damaged.stdout.lines().count(), 3);
}

#[test]
fn plain_reads_are_recorded_only_on_request() {
    let project = Project::new("", NO_SECRET);
    project.exec(&["cat", "policy.dw"]).succeeds();
    assert_eq!(project.verdicts("fs:read"), [""; 0]);
    project.configure("[log]\nreads = true\n", "");
    project.exec(&["cat", "policy.dw"]).succeeds();
    assert_eq!(project.verdicts("fs:read"), ["permit ~/project/policy.dw"]);
}

#[test]
fn text_from_the_sandbox_cannot_drive_a_terminal() {
    let project = Project::new("", NO_SECRET);
    project.write("secret\x1b[2J\nx", "");
    let ran = project.python("import os; os.open('secret\\x1b[2J\\nx', 0)");
    for shown in [ran.stderr.lines().next().unwrap(), &log(&project, &["--denied"])] {
        assert_has(shown, r"secret\u{1b}[2J\nx");
    }
}

#[test]
fn an_action_that_cannot_be_recorded_is_denied() {
    let project = Project::new("", "");
    let with_limit = |blocks| {
        project.outside(&format!("ulimit -f {blocks}; box exec --config box.toml -- bash -c 'for n in {{1..99}}; do : > f$n || exit; done'"))
    };
    with_limit("4").fails("cannot write the records").exits(1);
    assert!(!project.at("f99").exists());
    with_limit("unlimited").succeeds();
}
