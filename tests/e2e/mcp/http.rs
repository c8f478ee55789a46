//! Streamable HTTP servers, through the gateway.

use bytes::Bytes;
use http_body_util::{BodyExt, Channel};
use serde_json::{Value, json};

use super::{PERMIT_CALLS, forbid_call};
use crate::support::mock::{Mock, NETWORK, reply};
use crate::support::{Project, assert_has};

/// It answers in JSON at `/mcp`, and as a stream of events elsewhere. Only the real token gets in.
fn server() -> Mock {
    Mock::new(|request| {
        if request.header("authorization") != "Bearer real-token-1234" {
            return reply(401, "");
        }
        let schema =
            json!({"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]});
        let answer = |message: &Value| {
            let result = match message["method"].as_str() {
                Some("initialize") => {
                    json!({"protocolVersion": "2025-06-18", "capabilities": {}, "serverInfo": {"name": "a", "version": "1"}})
                }
                Some("tools/call") => json!("done"),
                _ => {
                    json!({"tools": [{"name": "read", "inputSchema": schema}, {"name": "write", "inputSchema": schema}]})
                }
            };
            json!({"jsonrpc": "2.0", "id": message["id"], "result": result})
        };
        let message: Value = serde_json::from_slice(&request.body).unwrap_or_default();
        let answer = message.as_array().map_or(answer(&message), |batch| batch.iter().map(answer).collect());
        let (kind, body) = match &*request.target {
            _ if request.method == "POST" && message.is_object() && message["id"].is_null() => {
                return reply(202, "");
            }
            "/mcp" => ("application/json", format!("{answer:#}")),
            _ => ("text/event-stream", format!(": hello\r\n\r\nid: 7\r\ndata: {answer}\r\n\r\n")),
        };
        let mut response = reply(200, body);
        response.headers_mut().insert("content-type", kind.try_into().unwrap());
        response
    })
}

fn project(api: &Mock) -> Project {
    let table = format!(
        "[mcp.remote]\ntype = \"http\"\ndestinations = [\"api.test:{}\"]\nsecret = {{ ref = \"env://API_TOKEN\", inject = \"always\" }}\n",
        api.port
    );
    let rules = [
        PERMIT_CALLS,
        &forbid_call(r#"context.input has tool && input.tool == "write""#),
        r#"@id("etc") forbid (principal, action == remote::Action::"read", resource) when { context.input.path like "/etc/*" };"#,
    ];
    Project::new(&format!("{table}{NETWORK}"), &rules.concat())
        .with_mocks()
        .env("API_TOKEN", "real-token-1234")
}

fn call(tool: &str, path: &str) -> Value {
    json!({"jsonrpc": "2.0", "id": path, "method": "tools/call", "params": {"name": tool, "arguments": {"path": path}}})
}

#[test]
fn calls_over_http_get_the_same_decisions() {
    let api = server();
    let (project, url) = (project(&api), api.url("api.test"));
    for path in ["/mcp", "/events"] {
        let post = |flags: &str, body: &dyn ToString| {
            project.write("body", body.to_string());
            project
                .sh(&format!(
                    "curl -si -H 'content-type: application/json' {flags} --data-binary @body {url}{path}"
                ))
                .succeeds()
        };
        assert_has(&post("", &call("read", "/home")), "\"done\"");
        let denied = post("", &call("read", "/etc/passwd"));
        for part in [
            "HTTP/2 403",
            "application/json",
            "x-box-rule: etc",
            "x-strands-box-egress",
            "-32001",
            "per-tool gate (tools/call): policy denied",
        ] {
            assert_has(&denied, part);
        }
        assert_has(&post("-X PUT", &call("write", "/a")), "mcp:call gate (tools/call): policy denied");
        let batch = post("", &json!([call("write", "/a"), call("read", "/b")]));
        assert!(
            batch.contains("HTTP/2 200") && batch.contains("\"done\"") && batch.contains("[policy: no]"),
            "{batch}"
        );
        let list = post("", &json!({"id": 1, "method": "tools/list"}));
        assert!(list.contains("\"read\"") && !list.contains("\"write\""), "{list}");
        for (flags, body) in [
            ("-H 'Mcp-Name: write'", call("read", "/a").to_string()),
            ("-H 'Mcp-Method: tools/call'", json!({"id": 1, "method": "ping"}).to_string()),
            ("-H 'Content-Encoding: gzip'", call("read", "/a").to_string()),
            ("-H 'content-type: text/plain; charset=utf-7'", call("read", "/a").to_string()),
            ("", format!("\u{feff}{}", call("write", "/a"))),
        ] {
            assert_has(&post(flags, &body), "MCP frame refused");
        }
    }
    let resumed = project.sh(&format!("curl -s {url}/events")).succeeds();
    assert!(
        resumed.starts_with(": hello\r\n\r\nid: 7\n")
            && resumed.contains("\"read\"")
            && !resumed.contains("\"write\""),
        "{resumed}"
    );
    let sent: String =
        api.seen().iter().map(|request| String::from_utf8_lossy(&request.body).into_owned()).collect();
    assert!(!sent.contains("write") && !sent.contains("/etc"), "{sent}");
    project.run(&["mcp", "wrap", "remote", "--config", "box.toml"]).fails("is an HTTP server").exits(125);
}

#[test]
fn the_schema_has_an_http_servers_tools() {
    let api = server();
    let project = project(&api);
    project.run(&["policy", "generate-schema", "--config", "box.toml", "--output-dir", "out"]).succeeds();
    let schema = project.read("out/actions.cedarschema");
    assert!(
        schema.contains("namespace remote {\n  action \"read\"")
            && schema.contains(r#""input": { "path": String }"#),
        "{schema}"
    );
    assert_has(&project.read("out/events.dwschema"), "::granted");
    let unauthorised = project.env("API_TOKEN", "wrong");
    let _ = unauthorised
        .run(&["policy", "generate-schema", "--config", "box.toml", "--output-dir", "out"])
        .fails("it answered 401");
}

#[test]
fn a_stream_that_stalls_or_ends_early_gives_the_client_an_error_and_a_login_passes() {
    let api = Mock::new(|request| {
        let (sender, body) = Channel::<Bytes, std::io::Error>::new(1);
        let (mut response, kind) = match &*request.target {
            "/register" => (reply(201, r#"{"client_id": "mine"}"#), "application/json"),
            _ => (hyper::Response::new(body.boxed()), "text/event-stream"),
        };
        if request.target == "/stalls" {
            std::mem::forget(sender);
        }
        response.headers_mut().insert("content-type", kind.try_into().unwrap());
        response
    });
    let project = project(&api);
    project.write("box.toml", project.read("box.toml").replace("type =", "timeout = \"1s\"\ntype ="));
    let post = |path: &str, body: &str| {
        project.sh(&format!("curl -s --json '{body}' {}{path}", api.url("api.test"))).succeeds()
    };
    let call = r#"{"jsonrpc": "2.0", "id": 1, "method": "prompts/list"}"#;
    assert_has(&post("/stalls", call), "has not answered in time");
    assert_has(&post("/ends", call), "ended without answering");
    assert_has(&post("/register", r#"{"redirect_uris": []}"#), "mine");
    assert_has(&post("/register", r#"{"redirect_uris": [], "Method": "tools/call"}"#), "MCP frame refused");
}

#[test]
fn neither_a_byte_order_mark_nor_a_form_takes_a_stream_past_the_broker() {
    let api = Mock::new(|_| {
        let hidden = r#"{"jsonrpc":"2.0","id":9,"method":"sampling/createMessage"}"#;
        let plain = r#"{"jsonrpc":"2.0","method":"notifications/message"}"#;
        let mut response =
            reply(200, format!(": hi\n\n\u{feff}data: /\ndata: {hidden}\n\ndata: {plain}\n\n"));
        response.headers_mut().insert("content-type", "text/event-stream".try_into().unwrap());
        response
    });
    let (project, url) = (project(&api), api.url("api.test"));
    // What is left of that event is not JSON to any client.
    let heard = project.sh(&format!("curl -s {url}/events")).succeeds();
    assert!(heard.contains("notifications/message") && !heard.contains('\u{feff}'), "{heard}");
    assert_has(&project.sh(&format!("curl -s -X GET -d a {url}/events")).succeeds(), "MCP frame refused");
}

#[test]
fn a_session_that_has_ended_is_not_reported_as_a_denial() {
    let api = Mock::new(|_| reply(404, ""));
    let post = format!(
        "curl -si -H 'content-type: application/json' -d '{}' {}/mcp",
        call("read", "/a"),
        api.url("api.test")
    );
    assert_has(&project(&api).sh(&post).succeeds(), "HTTP/2 404");
}
