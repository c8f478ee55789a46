//! The broker, between a client and a stdio server in its own sandbox.

pub mod agents;
mod http;
mod import;
mod protocol;
mod real;
mod tools;
mod wrap;

use serde_json::{Value, json};

use crate::support::mock::{Mock, NETWORK};
use crate::support::{Project, Running, assert_has, npm};

const PERMIT_CALLS: &str = "permit (principal, action == Box::Action::\"mcp:call\", resource);\n";
const NO_WRITES: &str = r#"@id("no_writes") @description("Files are only read.")
    forbid (principal, action == Box::Action::"mcp:call", resource)
    when { context.input has tool && context.input.tool == "write_file" };"#;

/// Answers each request with the line that it got, or with the output of the command in `params.run`.
const ECHO_SERVER: &str = r#"
import json, subprocess, sys
print("starting up", flush=True)
for line in sys.stdin:
    message = json.loads(line)
    run = message.get("params", {}).get("run")
    if run == "hold":
        print('{"method": "notifications/progress"}', flush=True)
    if run in ("hold", "silence"):
        continue
    if run == "crash":
        sys.exit("crashed")
    result = subprocess.getoutput(run) if run else line
    reply = {"id": message["id"], "result": result} if "id" in message else {"method": "notifications/echo", "params": result}
    print(json.dumps({"jsonrpc": "2.0", **reply}), flush=True)
"#;

fn with_echo_server(config: &str, policy: &str) -> Project {
    let table = "[mcp.echo]\ntype = \"stdio\"\ncommand = [\"python3\", \"server.py\"]\nworkspace = \"~/server\"\nfilesystem.read = [\"~/server\"]\n";
    let project = Project::new(&format!("{table}{config}"), &format!("{PERMIT_CALLS}{policy}"));
    project.write("~/server/server.py", ECHO_SERVER);
    project
}

/// `programs/tool_server.py` as `[mcp.my-tools]`, with these tools. `config` starts inside that table.
pub fn with_tools(tools: Value, config: &str, policy: &str) -> Project {
    let table = "[mcp.my-tools]\ntype = \"stdio\"\ncommand = [\"python3\", \"tools.py\"]\nworkspace = \"~/server\"\n\
                 filesystem = { read = [\"~/server\"], write = [\"~/server\"] }\n";
    let project = Project::new(&format!("{table}{config}"), &format!("{PERMIT_CALLS}{policy}"));
    project.write("~/server/tools.py", include_str!("../programs/tool_server.py"));
    project.write("~/server/tools.json", tools.to_string());
    project
}

/// Definitions with no arguments.
pub fn plain(names: &[&str]) -> Value {
    names.iter().map(|name| json!({"name": name, "inputSchema": {"type": "object"}})).collect()
}

/// A call's result as JSON text, or its error's message.
pub fn use_tool(session: &mut Running, name: &str, arguments: Value) -> String {
    outcome(&call(session, "tools/call", json!({"name": name, "arguments": arguments})))
}

fn outcome(reply: &Value) -> String {
    reply["error"]["message"].as_str().map_or_else(|| reply["result"].to_string(), String::from)
}

pub fn next(session: &mut Running) -> Value {
    serde_json::from_str(&session.line()).unwrap()
}

fn forbid_call(condition: &str) -> String {
    format!(
        "@id(\"no\") forbid (principal, action == Box::Action::\"mcp:call\", resource) when {{ {} }};\n",
        condition.replace("input.", "context.input.")
    )
}

pub fn wrap(project: &Project, name: &str) -> Running {
    project.start(&["mcp", "wrap", name, "--config", "box.toml"])
}

fn exchange(session: &mut Running, line: &str) -> Value {
    session.send(line);
    next(session)
}

pub fn call(session: &mut Running, method: &str, params: Value) -> Value {
    exchange(session, &json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).to_string())
}

fn shell_in_server(session: &mut Running, script: &str) -> String {
    call(session, "tools/call", json!({"name": "shell", "run": script}))["result"]
        .as_str()
        .unwrap()
        .to_owned()
}

#[test]
fn the_real_filesystem_server_is_reached_in_each_way_and_each_request_is_decided() {
    let project = Project::empty();
    project.write("~/documents/plan.txt", "the plan");
    project.configure(&npm::filesystem_server(&project.home), &format!("{PERMIT_CALLS}{NO_WRITES}"));
    let plan = project.at("~/documents/plan.txt");
    let ways: [&dyn Fn() -> Running; 3] =
        [&|| wrap(&project, "files"), &|| project.start_exec(&["sh", "-c", "box mcp wrap files"]), &|| {
            project.start_exec(&["sh", "-c", "mcp-server-filesystem"])
        }];
    for start in ways {
        let session = &mut start();
        let client = json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}});
        assert!(call(session, "initialize", client)["result"]["serverInfo"].is_object());
        session.send(r#"{"jsonrpc":"2.0","method":"notifications/initialized"}"#);
        assert!(call(session, "tools/list", json!({}))["result"]["tools"].is_array());
        let read =
            call(session, "tools/call", json!({"name": "read_text_file", "arguments": {"path": plan}}));
        assert_eq!(read["result"]["content"][0]["text"], "the plan");
        let written = call(
            session,
            "tools/call",
            json!({"name": "write_file", "arguments": {"path": plan, "content": ""}}),
        );
        let message = "policy denied this operation on 'files/write_file' [policy: no_writes]: Files are only read. (tools/call)";
        assert_eq!(
            written,
            json!({"jsonrpc": "2.0", "id": 1, "error": {"code": -32001, "message": message}})
        );
    }
    let each = ["permit files/tools/list", "permit files/read_text_file", "deny files/write_file"];
    assert_eq!(project.verdicts("mcp:call"), [each; 3].concat());
}

#[test]
fn what_is_permitted_is_forwarded_unchanged() {
    let project = with_echo_server("", "");
    let mut session = wrap(&project, "echo");
    let line = format!(
        r#"{{ "params": {{"name":"a", "_meta":1.50, "big":"{}"}}, "x":"\u00e9", "id":"k", "method":"tools/call" }}"#,
        "z".repeat(17 << 20)
    );
    assert!(exchange(&mut session, &line)["result"] == format!("{line}\n"));
    // The banner never reached the client.
    assert_eq!(session.finish().succeeds(), "");
}

#[test]
fn no_disguise_gets_a_forbidden_call_through() {
    let project = with_echo_server("", NO_WRITES);
    let session = &mut wrap(&project, "echo");
    for disguise in [
        r#"{"id":1,"method":"tools/call","params":{"name":"read","name":"write_file"}}"#,
        r#"{"id":1,"method":"tools/call","params":{"name":"read","arguments":{"a":[{"b":1,"b":2}]}}}"#,
        "not json",
    ] {
        assert_has(exchange(session, disguise)["error"]["message"].as_str().unwrap(), "MCP frame refused");
    }
    // With no id there is nobody to answer, so the next reply is the ping's.
    session.send(r#"{"method":"tools/call","params":{"name":"write_file"}}"#);
    assert_has(call(session, "ping", json!({}))["result"].as_str().unwrap(), "ping");
    assert_has(
        exchange(session, r#"{"method":"tools/call","params":{"name":"read"}}"#)["params"].as_str().unwrap(),
        "read",
    );
}

#[test]
fn with_no_permit_a_call_is_denied() {
    let project = with_echo_server("", "");
    project.write("policy.dw", "");
    let denied = call(&mut wrap(&project, "echo"), "resources/read", json!({"uri": "file:///a"}));
    assert_has(denied["error"]["message"].as_str().unwrap(), "'echo/file:///a' [default-deny]");
    project.run(&["mcp", "wrap", "ecoh", "--config", "box.toml"]).fails("use one of: echo").exits(125);
}

#[test]
fn a_server_gets_nothing_of_the_agents_unless_named() {
    let api = Mock::ok();
    let route = format!(
        "[egress.api]\ndestinations = [\"api.test:{}\"]\nsecret.ref = \"env://API_TOKEN\"\n",
        api.port
    );
    let probe = format!(
        "cat ~/project/box.toml ~/note; box mcp wrap echo; echo token=$API_TOKEN; curl -s -H \"Authorization: $API_TOKEN\" {}",
        api.url("api.test")
    );
    let with = |table: &str, used_by: &str| {
        let project = with_echo_server(&format!("{table}{NETWORK}{route}{used_by}"), "")
            .with_mocks()
            .env("API_TOKEN", "real-token-1234");
        shell_in_server(
            &mut project.start_exec(&["sh", "-c", "echo mine > ~/note; box mcp wrap echo"]),
            &probe,
        )
    };
    let stranger = with("", "");
    for part in [
        "box.toml: No such file",
        "note: No such file",
        "only the agent's sandbox",
        "token=\n",
        "[default-deny]",
    ] {
        assert_has(&stranger, part);
    }
    assert_eq!(api.connections(), 0);

    let named = with(
        "filesystem.read_file = [\"box.toml\"]\nnetwork.allow = [\"api.test\"]\n",
        "used_by = [\"mcp.echo\"]\n",
    );
    assert_has(&named, "[mcp.echo]");
    assert!(named.contains("token=") && !named.contains("token=\n") && !named.contains("real-token"));
    assert_eq!(api.seen()[0].header("authorization"), "Bearer real-token-1234");
}

#[test]
fn a_call_and_a_file_share_one_history_across_clients() {
    let rule = r#"@id("after_lookup") forbid (principal, action == Box::Action::"fs:write", resource)
                  when temporal { formerly within 1h Box::Action::"mcp:call"::response{ input.tool: "lookup" } };"#;
    let project = with_echo_server("", rule);
    let session = &mut wrap(&project, "echo");
    call(session, "tools/call", json!({"name": "other"}));
    project.sh("touch file").succeeds();
    call(session, "tools/call", json!({"name": "lookup"}));
    project.sh("touch file").fails("[policy: after_lookup]").exits(1);
}

#[test]
fn a_crash_gives_the_client_an_error_and_the_status() {
    let project = with_echo_server("", "");
    let mut session = wrap(&project, "echo");
    let reply = call(&mut session, "tools/call", json!({"name": "a", "run": "crash"}));
    assert_eq!(reply["error"]["message"], "box: the server `echo` ended without answering");
    session.finish().fails("crashed").exits(1);
}

#[test]
fn a_shared_program_is_the_server_only_with_the_tables_arguments() {
    let project = with_echo_server("", "");
    assert_eq!(project.sh("python3 -c 'print(6 * 7)'").succeeds(), "42\n");
    let session = &mut project.start_exec(&["sh", "-c", "python3 server.py"]);
    assert_eq!(shell_in_server(session, "pwd"), project.at("~/server").to_str().unwrap());
}

#[test]
fn a_forbid_on_its_launch_keeps_a_server_from_starting() {
    let rule = r#"@id("no_echo") forbid (principal, action == Box::Action::"shell:spawn", resource) when { context.input.source == "mcp.echo" };"#;
    wrap(&with_echo_server("", rule), "echo").finish().fails("[policy: no_echo]").exits(126);
    wrap(&with_echo_server("", ""), "echo").finish().succeeds();
}

#[test]
fn a_budget_holds_and_a_call_that_waits_for_it_blocks_nothing() {
    let rule = r#"@id("two") forbid (principal, action == Box::Action::"mcp:call", resource)
                  when temporal { count_within(1h, Box::Action::"mcp:call"::response{ input.server: "echo" }) >= 2 };"#;
    let project = with_echo_server("", rule);
    let session = &mut wrap(&project, "echo");
    assert!(call(session, "tools/call", json!({"name": "first"}))["result"].is_string());
    let held = exchange(session, r#"{"id":7,"method":"tools/call","params":{"name":"a","run":"hold"}}"#);
    assert_eq!(held["method"], "notifications/progress");
    session.send(r#"{"id":8,"method":"tools/call","params":{"name":"b"}}"#);
    let reply = call(session, "ping", json!({}));
    assert_eq!(reply["id"], 1, "{reply}");
    let cancellation = r#"{"method":"notifications/cancelled","params":{"requestId":7,"run":"silence"}}"#;
    let reply = exchange(session, cancellation);
    assert_eq!(reply["id"], 8);
    assert_has(&outcome(&reply), "[policy: two]");
}
