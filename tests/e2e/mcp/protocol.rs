//! Batches, requests from the server, and servers that misbehave.

use serde_json::{Value, json};

use super::{call, exchange, forbid_call, next, outcome, plain, use_tool, with_tools, wrap};
use crate::history::CUSTOMER_LABEL;
use crate::support::{Running, assert_has, eventually};

fn request(id: i32, tool: &str, arguments: Value) -> Value {
    json!({"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": {"name": tool, "arguments": arguments}})
}

/// Has the server say these, in a call that it leaves open.
fn prompt(session: &mut Running, id: i32, lines: Value) {
    session.send(&request(id, "read", json!({"say": lines})).to_string());
}

#[test]
fn each_call_of_a_batch_is_decided_and_it_has_one_answer() {
    let project = with_tools(
        plain(&["read", "write"]),
        "",
        &forbid_call(r#"context.input has tool && input.tool == "write""#),
    );
    let session = &mut wrap(&project, "my-tools");
    let mut answers = |tools: &[&str]| {
        let batch: Value = tools.iter().zip(1..).map(|(tool, id)| request(id, tool, json!({}))).collect();
        let replies = exchange(session, &format!("{batch:#}").replace('\n', ""));
        let summary = |reply: &Value| {
            format!("{} {}", reply["id"], reply["error"]["code"].as_i64().unwrap_or_default())
        };
        let mut answers: Vec<_> = replies.as_array().unwrap().iter().map(summary).collect();
        answers.sort();
        answers
    };
    assert_eq!(answers(&["read", "read"]), ["1 0", "2 0"]);
    assert_eq!(answers(&["write", "read", "write", "read"]), ["1 -32001", "2 0", "3 -32001", "4 0"]);
    assert_eq!(answers(&["write"]), ["1 -32001"]);
    let heard = project.read("~/server/heard");
    assert!(!heard.contains("write") && heard.contains("[  {    \"jsonrpc\""), "{heard}");
}

#[test]
fn a_servers_requests_are_decided_and_pass_while_a_call_is_open() {
    let project =
        with_tools(plain(&["read"]), "", &forbid_call(r#"input.method == "sampling/createMessage""#));
    let session = &mut wrap(&project, "my-tools");
    let ask = |id, method| json!({"jsonrpc": "2.0", "id": id, "method": method});
    prompt(
        session,
        1,
        json!([
            ask(1, "sampling/createMessage"),
            [ask(2, "sampling/createMessage"), ask(3, "roots/list")],
            ask(4, "elicitation/create")
        ]),
    );
    assert_eq!([next(session), next(session)], [json!([ask(3, "roots/list")]), ask(4, "elicitation/create")]);
    for id in [1, 3, 4] {
        session.send(&json!({"id": id, "result": format!("answer-{id}")}).to_string());
    }
    eventually("the server has its answers", || project.read("~/server/heard").contains("answer-4"));
    let heard = project.read("~/server/heard");
    assert!(heard.contains("answer-3") && !heard.contains("answer-1"), "{heard}");
    assert_eq!(heard.matches("[policy: no]. (sampling/createMessage)").count(), 2);
}

#[test]
fn an_answer_to_a_server_obeys_history() {
    let rule = r#"@id("no") forbid (principal, action == Box::Action::"mcp:call", resource)
                  when temporal { formerly within 1h Box::Action::"fs:read"::response{ input.labels.customer: true } };"#;
    for (file, passes) in [("public.txt", true), ("customer-data/list.csv", false)] {
        let project = with_tools(plain(&["read"]), CUSTOMER_LABEL, rule);
        project.write(file, "");
        let session = &mut wrap(&project, "my-tools");
        prompt(session, 1, json!([{"id": "ask", "method": "sampling/createMessage"}]));
        next(session);
        project.exec(&["cat", file]).succeeds();
        session.send(r#"{"id":"ask","result":"what was read"}"#);
        eventually("the server has an answer", || {
            project.read("~/server/heard").matches("\"ask\"").count() == 2
        });
        assert_eq!(project.read("~/server/heard").contains("what was read"), passes);
    }
}

#[test]
fn requests_inside_a_stateless_result_are_decided() {
    let project =
        with_tools(plain(&["read"]), "", &forbid_call(r#"input.method == "sampling/createMessage""#));
    let session = &mut wrap(&project, "my-tools");
    let context = json!({"io.modelcontextprotocol/protocolVersion": "2026-07-28", "progressToken": 1});
    let mut needing = |method: &str| {
        let result = json!({"resultType": "input_required", "inputRequests": {"a": {"method": "roots/list"}, "b": {"method": method}}});
        outcome(&call(
            session,
            "tools/call",
            json!({"name": "read", "_meta": context, "arguments": {"result": result}}),
        ))
    };
    assert_has(&needing("elicitation/create"), "input_required");
    assert_has(&needing("sampling/createMessage"), "'my-tools/sampling/createMessage' [policy: no]");
    // The broker's own listing is in the client's revision.
    let listing: Value =
        serde_json::from_str(project.read("~/server/heard").lines().next().unwrap()).unwrap();
    assert_eq!(
        listing["params"],
        json!({"_meta": {"io.modelcontextprotocol/protocolVersion": "2026-07-28"}})
    );
}

#[test]
fn a_reply_that_is_ambiguous_stray_or_too_large_does_not_reach_the_client() {
    let project = with_tools(plain(&["read"]), "", "");
    let session = &mut wrap(&project, "my-tools");
    prompt(session, 1, json!([r#"{"id":"1","result":"stray"}"#, r#"{"id":1,"result":{"a":1,"a":2}}"#]));
    assert_has(&outcome(&next(session)), "the same key twice");
    assert_has(&use_tool(session, "read", json!({"size": 65 << 20})), "larger than the limit of 64 MiB");
    assert_eq!(use_tool(session, "read", json!({"size": 17 << 20})).len(), (17 << 20) + 2);
    let too_large = exchange(session, &request(1, "read", json!({"x": "x".repeat(65 << 20)})).to_string());
    assert_has(&outcome(&too_large), "larger than the limit of 64 MiB");
}

#[test]
fn a_server_that_hangs_gives_an_error_and_harms_no_other() {
    let project = with_tools(plain(&["read"]), "timeout = \"2s\"\n", "");
    let (hanging, other) = (&mut wrap(&project, "my-tools"), &mut wrap(&project, "my-tools"));
    hanging.send(&request(1, "read", json!({"sleep": 30, "progress": true})).to_string());
    assert_eq!(
        std::iter::repeat_with(|| next(hanging)).find(|own| own["id"] == 1).unwrap()["result"],
        "slept"
    );
    prompt(hanging, 2, json!([]));
    assert_has(&outcome(&next(hanging)), "has not answered in time");
    eventually("the call is cancelled", || {
        project.read("~/server/heard").contains(r#""params":{"requestId":2}"#)
    });

    // It stops reading too, with more sent than its pipe holds.
    hanging.send(&request(3, "read", json!({"sleep": 6000})).to_string());
    hanging.send(&request(4, "read", json!({"padding": "x".repeat(1 << 20)})).to_string());
    assert_eq!(use_tool(other, "read", json!({})), "\"done\"");
    assert!(
        [next(hanging), next(hanging)]
            .iter()
            .all(|reply| outcome(reply).starts_with("box: the server `my-tools` has"))
    );
    assert_has(&use_tool(hanging, "read", json!({})), "box: the server `my-tools`");
}

#[test]
fn calls_keep_their_order_while_the_tools_are_listed_and_a_cancelled_one_is_dropped() {
    let project = with_tools(plain(&["a", "b", "c", "d", "e"]), "", "");
    let mut session = wrap(&project, "my-tools");
    let calls = (1..=40).map(|id| request(id, ["e", "a"][id as usize % 2], json!({})).to_string());
    let cancel = r#"{"method":"notifications/cancelled","params":{"requestId":2}}"#;
    session.send(&calls.chain([cancel.into()]).collect::<Vec<_>>().join("\n"));
    let ids = session
        .finish()
        .succeeds()
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap()["id"].as_i64())
        .collect::<Vec<_>>();
    assert_eq!(ids, (1..=40).filter(|&id| id != 2).map(Some).collect::<Vec<_>>());
}
