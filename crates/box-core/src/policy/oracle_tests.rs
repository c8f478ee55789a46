//! Our decision loop against Dogwood's reference interpreter, on seeded random policies and traces.

use std::path::Path;
use std::sync::Arc;

use dogwood_language::Authorizer;
use fastrand::Rng;

use super::{Engine, Policy, load, schema};
use crate::SourceFile;
use crate::event::{Action, Event, FileOperation, HttpRequest, Kind, Outcome, Request, Value};
use crate::host::Host;

const FILE_TESTS: &[&str] = &[
    r#"context.input.path like "/a/*""#,
    r#"context.input.path like "*b*c""#,
    r#"context.input.path == "/a/b""#,
    r#"["/c", "/a/bc"].contains(context.input.path)"#,
    r#"context.input.path != context.input.source"#,
    r#"context.input.labels.secret"#,
    r#"context.input["source"] == "agent""#,
    r#"(if context.input.labels.secret then context.input.path like "/a*" else false)"#,
];
const HTTP_TESTS: &[&str] = &[
    r#"context.input.method == "POST""#,
    r#"context.input.body_bytes > 1"#,
    r#"context.input.host like "*.example""#,
];
const HISTORY: &[&str] = &[
    r#"formerly within 9s Box::Action::"fs:read"::response{ input.labels.secret: true }"#,
    r#"formerly within 5s Box::Action::"fs:read"::error{ input.operation: Box::FsReadOperation::"enumerate" }"#,
    r#"count_within(20s, Box::Action::"http:request"::response{ input.method: "POST", output.status: 200 }) >= 2"#,
    r#"count_within(9s, Box::Action::"fs:write"::request{ input.source: context.input.source }) > 1"#,
    r#"!Box::Action::"fs:write"::granted{ input.path: "/a/b" } since within 30s Box::Action::"http:request"::response{ output.status: 200 }"#,
    r#"formerly within 7s Box::Action::"fs:write"::response{ input.source: context.input.source, input.path: _ }"#,
    r#"sum_within(n, 9s, Box::Action::"http:request"::response{ input.body_bytes: n }) > count_within(5s, Box::Action::"fs:read"::granted{})"#,
    r#"bind(n, count_within(8s, Box::Action::"fs:read"::request{}), n > 1 && n != 4)"#,
    r#"(!Box::Action::"fs:read"::error{} && !Box::Action::"fs:write"::request{}) since within 9s Box::Action::"fs:read"::response{ input.source: context.input.source }"#,
    r#"count_distinct_within(k, 9s, Box::Action::"fs:read"::response{ input.path: k }) >= 3"#,
    r#"previous within 3s Box::Action::"fs:read"::response{ input.path: "/c" }"#,
    r#"formerly within 6s (formerly within 6s Box::Action::"fs:write"::response{ input.path: "/c" })"#,
];

fn pick<'a>(rng: &mut Rng, options: &[&'a str]) -> &'a str {
    options[rng.usize(..options.len())]
}

fn random_rule(rng: &mut Rng) -> String {
    let (scope, tests) = match rng.u8(..4) {
        0 => (r#"action == Box::Action::"fs:read""#, FILE_TESTS),
        1 => (r#"action in [Box::Action::"fs:read", Box::Action::"fs:write"]"#, FILE_TESTS),
        2 => (r#"action == Box::Action::"http:request""#, HTTP_TESTS),
        _ => ("action", &[r#"context.input.source == "agent""#][..]),
    };
    let mut rule = format!("{} (principal, {scope}, resource)", pick(rng, &["permit", "forbid"]));
    for _ in 0..rng.u8(..3) {
        let (a, operator, b) = (pick(rng, tests), pick(rng, &["&&", "||", "&& !"]), pick(rng, tests));
        rule += &format!(" {} {{ {a} {operator} ({b}) }}", pick(rng, &["when", "unless"]));
    }
    if rng.bool() {
        rule += &format!(" {} temporal {{ {} }}", pick(rng, &["when", "unless"]), pick(rng, HISTORY));
    }
    rule + ";\n"
}

fn random_request(rng: &mut Rng) -> Request {
    let mut request = if rng.u8(..3) == 0 {
        Request::http(&HttpRequest {
            host: &Host::parse(pick(rng, &["a.example", "other"])).unwrap(),
            port: 443,
            method: pick(rng, &["GET", "POST"]),
            path: "/",
            query: "",
            body_bytes: rng.u64(..4),
            intercepted: true,
        })
    } else {
        let operations = [FileOperation::ReadContent, FileOperation::Enumerate, FileOperation::WriteContent];
        let path = pick(rng, &["/a/b", "/a/bc", "/c", "/bxc", "/a"]);
        let labels = if rng.u8(..4) == 0 { vec!["secret".into()] } else { Vec::new() };
        Request::file(operations[rng.usize(..3)], path.into(), labels)
    };
    request.input.set("run", Value::text("r"));
    request.input.set("source", Value::text(pick(rng, &["agent", "mcp.x"])));
    request
}

#[test]
fn verdicts_and_determining_rules_match_the_interpreter() {
    const SECOND: i64 = 1_000_000_000;
    let labels = vec!["secret".to_owned()];
    let mut verdicts = [0; 2];
    for seed in 0..150 {
        let rng = &mut Rng::with_seed(seed);
        let text: String = (0..rng.u8(1..6)).map(|_| random_rule(rng)).collect();
        let file = SourceFile::new("policy.dw".into(), text);
        let policy = Arc::new(Policy::load(&file, labels.clone(), &[], Path::new("/home/u")).unwrap());
        let mut oracle = Authorizer::new(load::validated(&file, &labels, &[]).unwrap());
        let mut engine = Engine::new(policy.clone()).unwrap();
        let mut history: Vec<Event> = Vec::new();

        for step in 0..120 {
            // As after a restart: only what the history keeps is replayed.
            if step % 40 == 39 {
                engine = Engine::new(policy.clone()).unwrap();
                history.iter().filter(|past| policy.remembers(past)).for_each(|past| engine.observe(past));
            }
            let Request { action, input, .. } = random_request(rng);
            let time = step * SECOND;
            let request =
                Event { time, kind: Kind::Request, action, request: time, input, output: Default::default() };
            if rng.u8(..5) == 0 {
                engine
                    .evaluate(&Event { kind: Kind::Probe, ..request.clone() }, false, &mut Vec::new())
                    .unwrap();
            }
            let ours = engine.evaluate(&request, false, &mut Vec::new()).unwrap();
            let theirs = oracle.is_authorized(&schema::event(&request, step, &labels)).unwrap();
            let mut expected: Vec<_> = theirs.diagnostics().reason().map(|rule| rule.rule_index).collect();
            expected.sort_unstable();
            let determining = if theirs.allowed() { &ours.permits } else { &ours.forbids };
            assert_eq!(*determining, expected, "seed {seed}, step {step}:\n{}", file.text);
            assert_eq!(!ours.permits.is_empty(), theirs.allowed(), "seed {seed}, step {step}");
            verdicts[usize::from(theirs.allowed())] += 1;

            let done = match action {
                _ if rng.u8(..4) == 0 => Outcome::Failed,
                Action::HttpRequest => Outcome::Status([200, 500][rng.usize(..2)]),
                _ => Outcome::DescriptorIssued,
            };
            history.push(request.clone());
            for (kind, output) in [(Kind::Granted, Default::default()), done.event(action)] {
                let event = Event { kind, output, ..request.clone() };
                engine.observe(&event);
                oracle.is_authorized(&schema::event(&event, step, &labels));
                history.push(event);
            }
        }
    }
    assert!(verdicts.iter().all(|&count| count > 1000), "{verdicts:?}");
}
