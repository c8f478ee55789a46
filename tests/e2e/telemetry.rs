//! `[telemetry.*]`, read back with OpenTelemetry's own protobuf definitions.

use std::net::TcpListener;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use serde_json::{Value, json};

use crate::support::mock::{Mock, NETWORK, reply};
use crate::support::{Project, assert_has, eventually, python};

const NO_SALARIES: &str = r#"@id("no_salaries") @description("Pay is private.")
    forbid (principal, action == Box::Action::"fs:read", resource) when { context.input.path like "*/salaries" };"#;
const TO_FILE: &str = "[telemetry.file]\nkind = \"file\"\ndestination = \"~/otlp/records.jsonl\"\n";
const KEY: &str = "otlp-key-0123456789abcdef";

fn to_collector(url: &str) -> String {
    format!("[telemetry.main]\nkind = \"otlp\"\ndestination = \"{url}\"\n")
}

fn project(config: &str) -> Project {
    let project = Project::new(config, NO_SALARIES).with_mocks().env("OTLP_KEY", KEY);
    project.write("salaries", "");
    project.write("otlp.py", include_str!("programs/otlp.py"));
    project
}

fn decode(project: &Project, lines: &str) -> Vec<Value> {
    project.write("~/exports", lines);
    let decoded =
        project.outside(&format!("{} otlp.py decode < ~/exports", python::program("python"))).succeeds();
    decoded.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn received(project: &Project, collector: &Mock) -> Vec<Value> {
    let hex = |body: &[u8]| body.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    let lines: Vec<_> =
        collector.seen().iter().map(|own| format!("{} {}", own.target, hex(&own.body))).collect();
    decode(project, &lines.join("\n"))
}

fn count(items: &[Value], wanted: &Value) -> usize {
    items
        .iter()
        .filter(|item| wanted.as_object().unwrap().iter().all(|(key, value)| item[key] == *value))
        .count()
}

#[test]
fn a_file_and_a_collector_get_every_decision_with_strands_attributes() {
    let (collector, api) = (Mock::ok(), Mock::ok());
    let sinks =
        format!("{TO_FILE}{}secret.ref = \"env://OTLP_KEY\"\n", to_collector(&collector.url("other.test")));
    let project = project(&format!("{NETWORK}{sinks}"));
    let trace = "4bf92f3577b34da6a3ce929d0e0e4736";
    let script = format!(
        "cat salaries; env; curl -s -H 'traceparent: 00-{trace}-00f067aa0ba902b7-01' {}",
        api.url("api.test")
    );
    assert!(!project.sh(&script).succeeds().contains(KEY));
    assert_eq!(collector.seen()[0].header("authorization"), format!("Bearer {KEY}"));

    let items = received(&project, &collector);
    let denial = json!({
        "signal": "logs", "name": "strands.box.policy.decision", "service.name": "strands-box", "strands.box.source": "box",
        "strands.box.policy.action": "fs:read", "strands.box.policy.verdict": "deny", "strands.box.policy.cause": "forbidden",
        "strands.box.policy.rule": "no_salaries", "strands.box.policy.determining.ids": ["no_salaries"],
        "strands.box.policy.description": "Pay is private.", "file.path": "~/project/salaries",
    });
    let request = json!({
        "signal": "spans", "trace": trace, "strands.box.trace.parent_span_id": "00f067aa0ba902b7",
        "http.request.method": "GET", "server.address": "api.test", "server.port": api.port,
    });
    let stopped = json!({"name": "strands.box.control", "strands.box.control.operation": "box_stopped"});
    assert_eq!([&denial, &request, &stopped].map(|wanted| count(&items, wanted)), [1, 1, 1], "{items:#?}");
    assert_eq!(
        count(&items, &json!({"signal": "logs", "name": "strands.box.policy.decision"})),
        project.decisions().len()
    );

    let written = decode(&project, &project.read("~/otlp/records.jsonl"));
    assert!(written.len() == items.len() && written.iter().all(|item| items.contains(item)), "{written:#?}");
}

#[test]
fn the_agents_own_signals_are_passed_on_and_cannot_pass_for_the_boxs() {
    let collector = Mock::ok();
    let project = project(&format!("{TO_FILE}{}", to_collector(&collector.url("other.test"))));
    let (packages, python) = (python::ENVIRONMENT.to_str().unwrap(), python::program("python"));
    let send = || {
        project.run(&["exec", "--config", "box.toml", "--read", packages, "--", &python, "otlp.py", "send"])
    };
    assert_eq!(send().stderr, "");
    for items in [received(&project, &collector), decode(&project, &project.read("~/otlp/records.jsonl"))] {
        for name in ["think", "tokens"] {
            let wanted = json!({"name": name, "service.name": "my-agent", "strands.box.source": "agent"});
            assert_eq!(count(&items, &wanted), 1, "{items:#?}");
        }
    }

    // It is a way out like any other, so a rule can close it.
    let before = count(&received(&project, &collector), &json!({"name": "think"}));
    let closed = r#"forbid (principal, action == Box::Action::"http:request", resource);"#;
    project.configure(&to_collector(&collector.url("other.test")), closed);
    let _ = send();
    assert_eq!(count(&received(&project, &collector), &json!({"name": "think"})), before);
}

#[test]
fn a_bad_export_is_refused_with_its_cause() {
    let project = project(TO_FILE);
    let post = |source: &str, options: &str| {
        let curl = "curl -s -w ' %{http_code}' --data-binary @- $OTEL_EXPORTER_OTLP_TRACES_ENDPOINT";
        project.sh(&format!("{source} | {curl} {options}")).succeeds()
    };
    assert_eq!(post("echo '{\"resourceSpans\": []}'", "-H 'content-type: application/json'"), "{} 200");
    assert_has(&post("echo nonsense", ""), "is not OTLP");
    assert_has(&post("head -c 50M /dev/zero | gzip", "-H 'content-encoding: gzip'"), "limited to 4 MiB");
}

#[test]
fn include_selects_and_the_file_is_the_boxs_own() {
    let project = project(
        "[telemetry.file]\nkind = \"file\"\ndestination = \"~/project/out.jsonl\"\ninclude = [\"deny\"]\n",
    );
    project.sh("echo x > other.jsonl && echo forged >> out.jsonl").fails("[policy: own_files]").exits(1);
    let items = decode(&project, &project.read("out.jsonl"));
    assert_eq!((items.len(), count(&items, &json!({"strands.box.policy.verdict": "deny"}))), (2, 2));
}

#[test]
fn a_silent_or_absent_collector_holds_up_no_decision_and_loses_no_record() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let absent = tokio::net::TcpSocket::new_v4().unwrap();
    absent.bind(([127, 0, 0, 1], 0).into()).unwrap();
    for place in [silent.local_addr(), absent.local_addr()] {
        let project = project(&format!("{TO_FILE}{}", to_collector(&format!("http://{}", place.unwrap()))));
        let ran = project.sh("sleep 0.5; for n in $(seq 200); do echo > file-$n; done");
        assert_has(&ran.stderr, "`telemetry.main` has missed some records");
        ran.succeeds();
        assert_eq!(project.verdicts("fs:write").len(), 200);
        let items = decode(&project, &project.read("~/otlp/records.jsonl"));
        assert_eq!(count(&items, &json!({"signal": "logs", "strands.box.policy.action": "fs:write"})), 200);
    }
}

#[test]
fn a_collector_that_comes_back_gets_what_it_missed() {
    let tries = AtomicUsize::new(0);
    let collector = Mock::new(move |_| reply(if tries.fetch_add(1, SeqCst) < 2 { 503 } else { 200 }, ""));
    let project = project(&to_collector(&collector.url("other.test")));
    let run = project.start_exec(&["cat"]);
    eventually("it is tried a third time", || collector.seen().len() > 2);
    assert_eq!(run.finish().stderr, "");
    let seen = collector.seen();
    assert!(!seen[0].body.is_empty() && seen[2].body == seen[0].body);
}
