//! Real servers and the official conformance suite, through the broker and directly.

use std::os::fd::OwnedFd;
use std::process::Stdio;

use rmcp::model::{CallToolRequestParams, ProtocolVersion};
use rmcp::service::{ClientLifecycleMode, serve_client_with_lifecycle};
use serde_json::{Value, json};
use tokio::net::unix::pipe::{Receiver, Sender};

use super::{PERMIT_CALLS, forbid_call};
use crate::support::mock::RUNTIME;
use crate::support::raw::free_port;
use crate::support::{Project, Running, assert_has, eventually, npm, python};

fn tool(name: &str, arguments: Value) -> Value {
    json!(["tools/call", {"name": name, "arguments": arguments, "_meta": {"progressToken": name}}])
}

fn with_steps(project: Project, steps: Value) -> Project {
    project.write("client.py", include_str!("../programs/mcp_client.py"));
    project.write("steps.json", steps.to_string());
    project
}

/// Returns what the server said, which must be the same in both ways.
fn compare(project: &Project, flags: &str, server: &str) -> String {
    let ask = |wrapper: &str| {
        project
            .outside(&format!("PATH={}:$PATH; python3 client.py {wrapper} {server}", npm::path()))
            .succeeds()
    };
    let direct = ask("");
    assert_eq!(ask(&format!("box mcp wrap {flags} --")), direct);
    direct
}

fn everything() -> Value {
    json!([
        ["tools/list", {}],
        ["prompts/list", {}],
        ["resources/templates/list", {}],
        ["prompts/get", {"name": "args-prompt", "arguments": {"city": "Oslo"}}],
        ["resources/read", {"uri": "demo://resource/static/document/features.md"}],
        tool("get-sum", json!({"a": 1.5, "b": 2})),
        tool("get-tiny-image", json!({})),
        tool("get-structured-content", json!({"location": "Chicago"})),
        tool("trigger-long-running-operation", json!({"duration": 0.2, "steps": 2})),
        tool("trigger-sampling-request", json!({"prompt": "hello"})),
        tool("trigger-elicitation-request", json!({})),
        tool("absent", json!({})),
    ])
}

#[test]
fn real_servers_give_the_same_replies_as_directly() {
    let said = compare(&with_steps(Project::empty(), everything()), "", "mcp-server-everything stdio");
    for part in
        ["is 3.5", "notifications/progress", "sampled", "elicitation/create", "structuredContent", "Oslo"]
    {
        assert_has(&said, part);
    }

    let project = Project::empty();
    project.write("data/é.txt", "text\r\n\u{2028}");
    let data = project.at("data");
    let steps = json!([
        ["tools/list", {}],
        tool("write_file", json!({"path": data.join("new.txt"), "content": "new"})),
        tool(
            "read_multiple_files",
            json!({"paths": [data.join("é.txt"), data.join("new.txt"), data.join("absent")]})
        ),
        tool("directory_tree", json!({"path": data})),
    ]);
    let project = with_steps(project, steps);
    assert_has(
        &compare(&project, "--write data", &format!("mcp-server-filesystem {}", data.display())),
        "Successfully wrote",
    );

    project.outside("cd data; git init -q; git add .; git -c user.name=t -c user.email=t@example.com commit -qm first; echo more >> new.txt").succeeds();
    let steps =
        ["git_status", "git_log", "git_diff_unstaged"].map(|name| tool(name, json!({"repo_path": data})));
    let project = with_steps(project, json!([["tools/list", {}], steps[0], steps[1], steps[2]]));
    assert_has(&compare(&project, "--write data", &python::program("mcp-server-git")), "+newmore");
}

/// It listens on every address, so it gets a box of its own, which publishes it on loopback.
fn everything_over_http() -> (Project, Running, u16) {
    let (project, port) = (Project::empty(), free_port());
    let (modules, path) = (npm::MODULES.display(), npm::path());
    let command = format!(
        "exec box run --read {modules} --publish {port}:3001 -- env PATH={path} mcp-server-everything streamableHttp > /dev/null"
    );
    let running = Running::new(project.command("sh").args(["-c", &command]));
    eventually("the server listens", || {
        project.outside(&format!("curl -s localhost:{port}")).status == Some(0)
    });
    (project, running, port)
}

fn with_remote(port: u16, policy: &str) -> Project {
    let config = format!(
        "[mcp.everything]\ntype = \"http\"\ndestinations = [\"host.box.internal:{port}\"]\n[network]\nallow = [\"host.box.internal\"]\n"
    );
    Project::new(&config, &format!("{PERMIT_CALLS}{policy}")).with_mocks()
}

#[test]
fn the_conformance_suite_has_the_same_results_through_the_box() {
    let (_home, _server, port) = everything_over_http();
    let project = with_remote(port, "");
    let suite = format!(
        "PATH={}; conformance server --url http://host.box.internal:{port}/mcp | sed -n '/SUMMARY/,$p'",
        npm::path()
    );
    let direct = project.outside(&suite).succeeds();
    let modules = npm::MODULES.to_str().unwrap();
    assert_eq!(
        project
            .run(&["exec", "--config", "box.toml", "--read", modules, "--", "sh", "-c", &suite])
            .succeeds(),
        direct
    );
    assert!(direct.matches('✓').count() >= 10 && project.verdicts("mcp:call").len() >= 30, "{direct}");
}

#[test]
fn a_real_server_over_http_can_ask_its_client_unless_that_is_forbidden() {
    let (_home, _server, port) = everything_over_http();
    let client = format!("python3 client.py http://host.box.internal:{port}/mcp");
    let steps = json!([
        tool("get-sum", json!({"a": 1, "b": 2})),
        tool("trigger-sampling-request", json!({"prompt": "a"}))
    ]);
    let project = with_steps(with_remote(port, ""), steps.clone());
    let said = project.sh(&client).succeeds();
    assert_eq!(said, project.outside(&client).succeeds());
    assert_has(&said, "sampled");
    let project =
        with_steps(with_remote(port, &forbid_call(r#"input.method == "sampling/createMessage""#)), steps);
    let said = project.sh(&client).succeeds();
    assert!(said.contains("[policy: no]") && !said.contains("sampled"), "{said}");
}

#[test]
fn a_stateless_client_and_server_are_brokered_and_the_schema_is_generated() {
    let server = "from mcp.server import MCPServer\nserver = MCPServer('pay')\n\
                  @server.tool()\ndef pay(amount: float, note: str | None = None) -> str: return f'paid {amount}'\nserver.run()";
    let table = format!(
        "[mcp.bank]\ntype = \"stdio\"\ncommand = [\"{}\", \"server.py\"]\nfilesystem.read_file = [\"server.py\"]\n",
        python::program("python")
    );
    let rule = r#"@id("large") forbid (principal, action == bank::Action::"pay", resource) when { context.input.amount > 9 };"#;
    let project = Project::new(&table, &format!("{PERMIT_CALLS}{rule}"));
    project.write("server.py", server);
    let mut command = project.command("box");
    let mut wrapped = command
        .args(["mcp", "wrap", "bank", "--config", "box.toml"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let (output, input) =
        (OwnedFd::from(wrapped.stdout.take().unwrap()), OwnedFd::from(wrapped.stdin.take().unwrap()));
    let answers = RUNTIME.block_on(async {
        let transport = (Receiver::from_owned_fd(output).unwrap(), Sender::from_owned_fd(input).unwrap());
        let lifecycle =
            ClientLifecycleMode::Discover { preferred_versions: vec![ProtocolVersion::V_2026_07_28] };
        let client = serve_client_with_lifecycle((), transport, lifecycle).await.unwrap();
        let pay = |amount| {
            CallToolRequestParams::new("pay")
                .with_arguments(json!({"amount": amount}).as_object().unwrap().clone())
        };
        let answers =
            format!("{:?} {:?}", client.call_tool(pay(8.5)).await, client.call_tool(pay(9.5)).await);
        client.cancel().await.unwrap();
        answers
    });
    wrapped.wait().unwrap();
    assert!(
        answers.contains("paid 8.5") && answers.contains("[policy: large]") && !answers.contains("paid 9.5"),
        "{answers}"
    );

    project.run(&["policy", "generate-schema", "--config", "box.toml", "--output-dir", "."]).succeeds();
    assert_has(&project.read("actions.cedarschema"), r#""input": { "amount": Long, "note"?: String }"#);
}
