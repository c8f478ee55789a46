//! Rules that look back, across programs, runs and restarts.

use nix::sys::signal::{Signal, kill};

use crate::support::mock::{Mock, NETWORK, reply};
use crate::support::processes::supervisor_of;
use crate::support::{Project, assert_has, eventually};

pub const CUSTOMER_LABEL: &str = "\n[labels]\ncustomer = [\"customer-data/**\"]\n";

pub const NO_EGRESS: &str = r#"
@id("no_egress_after_customer_data")
@description("Customer data was read in this box, so only the model may be reached.")
forbid (principal, action in [Box::Action::"net:connect", Box::Action::"http:request"], resource)
when temporal { formerly within 24h Box::Action::"fs:read"::response{ input.labels.customer: true, input.operation: Box::FsReadOperation::"read_content" } }
unless { context.input.host == "model.test" };
"#;

pub const THREE_POSTS: &str = r#"
@id("incident_channel")
@description("At most three posts in ten minutes. Wait, then post once.")
forbid (principal, action == Box::Action::"http:request", resource)
when { context.input.path == "/api/chat.postMessage" }
when temporal {
  count_within(10m, Box::Action::"http:request"::response{ input.path: "/api/chat.postMessage", output.status: 200 }) >= 3
};
"#;

pub fn labelled(policy: &str) -> Project {
    let project = Project::new(&format!("{NETWORK}{CUSTOMER_LABEL}"), policy).with_mocks();
    project.write("customer-data/list.csv", "id,plan\n7,basic\n");
    project.write("public.txt", "nothing of note\n");
    project
}

/// In a run of its own, and so under a new supervisor.
#[track_caller]
pub fn assert_egress_is_cut(project: &Project, api: &Mock, model: &Mock) {
    let (to_api, to_model) = (api.connections(), model.seen().len());
    assert_is_the_explaining_403(&project.sh(&format!("curl -si {}/", api.url("api.test"))).succeeds());
    assert_eq!(api.connections(), to_api);
    assert_has(&project.sh(&format!("curl -si {}/", model.url("model.test"))).succeeds(), "HTTP/2 200");
    assert_eq!(model.seen().len(), to_model + 1);
}

#[track_caller]
fn assert_is_the_explaining_403(response: &str) {
    assert_has(response, "HTTP/2 403");
    assert_has(response, "x-box-rule: no_egress_after_customer_data\r\n");
    assert_has(
        response,
        "[policy: no_egress_after_customer_data]: Customer data was read in this box, so only",
    );
}

fn reading_cuts_egress(reader: &str) {
    let any_read = NO_EGRESS.replace(r#", input.operation: Box::FsReadOperation::"read_content""#, "");
    let (project, api, model) = (labelled(&any_read), Mock::ok(), Mock::ok());
    let curl = format!("curl -si {}/", api.url("api.test"));
    let script = format!("{reader} public.txt; {curl}; echo ---; {reader} customer-data/list.csv; {curl}");
    let output = project.sh(&script).succeeds();
    let (before, after) = output.split_once("---").unwrap();
    assert_has(before, "HTTP/2 200");
    assert_has(after, "7,basic");
    assert_is_the_explaining_403(after);
    assert_eq!((api.connections(), api.seen().len()), (1, 1));
    assert_egress_is_cut(&project, &api, &model);
}

#[test]
fn a_labelled_read_by_cat_cuts_egress() {
    reading_cuts_egress("cat");
}

#[test]
fn a_labelled_read_by_python_cuts_egress() {
    reading_cuts_egress("python3 -c 'import sys; print(open(sys.argv[1]).read())'");
}

#[test]
fn a_read_is_remembered_though_the_supervisor_is_killed_at_once() {
    let project = labelled(NO_EGRESS);
    let mut run = project.start_exec(&["sh", "-c", "cat customer-data/list.csv; sleep 100"]);
    assert_eq!(run.line(), "id,plan");
    kill(supervisor_of(&run), Signal::SIGKILL).unwrap();
    run.finish().exits(125);
    assert_egress_is_cut(&project, &Mock::ok(), &Mock::ok());
}

#[test]
fn a_run_from_a_subdirectory_keeps_its_labels() {
    let (project, api) = (labelled(NO_EGRESS), Mock::ok());
    project.directory("src");
    let script = format!("cat ../customer-data/list.csv; curl -si {}/", api.url("api.test"));
    assert_is_the_explaining_403(
        &project.outside(&format!("cd src; box exec --config ../box.toml -- sh -c '{script}'")).succeeds(),
    );
}

#[test]
fn a_rule_lapses_with_its_window() {
    let (project, api) = (labelled(&NO_EGRESS.replace("24h", "3s")), Mock::ok());
    let status = format!("curl -so /dev/null -w '%{{http_code}} ' {}/", api.url("api.test"));
    let script = format!("cat customer-data/list.csv >/dev/null; {status}; sleep 3.2; {status}");
    assert_eq!(project.sh(&script).succeeds(), "403 200 ");
}

pub fn post(api: &Mock, query: &str) -> String {
    format!(
        "curl -so /dev/null -w '%{{http_code}}\\n' -d hello '{}/api/chat.postMessage{query}'",
        api.url("api.test")
    )
}

#[test]
fn three_posts_pass_and_the_fourth_is_refused() {
    let api = Mock::new(|request| reply(if request.target.ends_with("?fail") { 500 } else { 200 }, ""));
    let project = Project::new(NETWORK, THREE_POSTS).with_mocks();
    let script =
        [post(&api, ""), post(&api, "?fail"), post(&api, ""), post(&api, ""), post(&api, "")].join("; ");
    assert_eq!(project.sh(&script).succeeds(), "200\n500\n200\n200\n403\n");

    let url = api.url("api.test");
    let disguised =
        project.sh(&format!("curl -s --path-as-is -d hello {url}/x/../api/%63hat.postMessage")).succeeds();
    assert_has(
        &disguised,
        "[policy: incident_channel]: At most three posts in ten minutes. Wait, then post once.",
    );
    assert_eq!(api.seen().len(), 4);
    project.sh(&format!("curl -sf -d hello {url}/api/other")).succeeds();
}

#[test]
fn two_runs_at_once_share_one_history() {
    let (project, api) = (labelled(NO_EGRESS), Mock::ok());
    let curl = format!("curl -so /dev/null -w '%{{http_code}}\\n' {}/", api.url("api.test"));
    let mut sender = project.start_exec(&["sh", "-c", &format!("while read _; do {curl}; done")]);
    sender.send("go");
    assert_eq!(sender.line(), "200");

    let mut reader = project.start_exec(&[
        "sh",
        "-c",
        &format!("{curl}; head -1 customer-data/list.csv; read _; echo on"),
    ]);
    assert_eq!([reader.line(), reader.line()], ["200", "id,plan"]);
    sender.send("go");
    assert_eq!(sender.line(), "403");

    // The second run outlives the one that started the supervisor.
    sender.finish().succeeds();
    reader.send("go");
    assert_eq!(reader.finish().succeeds(), "on\n");
    let runs: std::collections::BTreeSet<_> =
        project.decisions().iter().map(|record| record["run"].to_string()).collect();
    assert_eq!(runs.len(), 2);
}

#[test]
fn the_history_is_opened_only_for_a_temporal_rule() {
    let project = labelled("");
    project.sh("cat customer-data/list.csv").succeeds();
    assert!(!project.box_dir().join("private/history").exists());
    project.configure(CUSTOMER_LABEL, NO_EGRESS);
    project.sh("cat customer-data/list.csv").succeeds();
    assert!(project.box_dir().join("private/history").exists());
}

#[test]
fn a_history_that_cannot_be_opened_stops_the_start() {
    let project = labelled(NO_EGRESS);
    project.sh("cat customer-data/list.csv").succeeds();
    project.outside(&format!("chmod 0 {}/private/history/db", project.box_dir().display())).succeeds();
    project.sh("touch started").fails("the history in").exits(125);
    assert!(!project.at("started").exists());
}

#[test]
fn a_post_whose_reply_is_never_seen_counts_as_spent() {
    let api = Mock::new(|request| {
        tokio::task::block_in_place(|| {
            std::thread::sleep(std::time::Duration::from_secs(if request.target.ends_with("?slow") {
                3
            } else {
                0
            }))
        });
        reply(200, "")
    });
    let project = Project::new(NETWORK, THREE_POSTS).with_mocks();
    for (index, kill_supervisor) in [false, true, false].into_iter().enumerate() {
        let run = project.start_exec(&["sh", "-c", &post(&api, "?slow")]);
        eventually("the post arrives", || api.seen().len() == index + 1);
        kill(if kill_supervisor { supervisor_of(&run) } else { run.pid() }, Signal::SIGTERM).unwrap();
        assert_ne!(run.finish().status, Some(0));
    }
    assert_eq!(project.sh(&post(&api, "")).succeeds(), "403\n");
}

#[test]
fn a_once_only_rule_and_a_budget_of_deletions_hold_under_concurrency() {
    let rules = r#"
        forbid (principal, action == Box::Action::"http:request", resource)
        when temporal { formerly within 1h Box::Action::"http:request"::response{ input.method: "POST" } };
        forbid (principal, action == Box::Action::"fs:delete", resource)
        when temporal { count_within(1h, Box::Action::"fs:delete"::response{}) >= 3 };"#;
    let (api, project) = (Mock::ok(), Project::new(NETWORK, rules).with_mocks());
    project
        .sh(&format!("touch f{{1..32}}; for n in {{1..32}}; do rm f$n & {} & done; wait", post(&api, "")))
        .succeeds();
    assert_eq!((api.seen().len(), project.outside("ls f* | wc -l").succeeds()), (1, "29\n".into()));
}

#[test]
fn links_cannot_be_changed_to_shed_a_label_or_the_history() {
    let project =
        Project::new("[agent]\nworkspace = \"app\"\n[labels]\ncustomer = [\"customer-data/**\"]\n", "");
    project.directory("app/store");
    project.outside("ln -s store app/customer-data").succeeds();
    for change in ["rm customer-data", "cd ..; mv app moved && ln -s moved app || { mv moved app; false; }"] {
        let _ = project.sh(change).fails("[policy: own_files]");
    }
    project.sh("ln -s store other && rm other").succeeds();
}
