//! Calls through the broker beside calls straight to the same server.

use serde_json::{Value, json};

use crate::support::processes::supervisor_of;
use crate::support::{Project, Running, assert_has, npm};
use crate::{interleaved, memory, report};

const CALLS: usize = 1000;
const PERMIT: &str = r#"permit (principal, action == Box::Action::"mcp:call", resource);"#;
const ON_ARGUMENT: &str = r#"forbid (principal, action == test::Action::"echo", resource)
    when { context.input.message like "*secret*" };"#;
const ON_HISTORY: &str = r#"forbid (principal, action == Box::Action::"mcp:call", resource)
    when temporal { formerly within 1h Box::Action::"mcp:call"::response{ input.tool: "get-env" } };"#;
const BUDGET: &str = r#"forbid (principal, action == Box::Action::"mcp:call", resource)
    when temporal { count_within(1h, Box::Action::"mcp:call"::response{ input.tool: "echo" }) >= 1000000 };"#;

/// Answers at once, with as many bytes as the message says.
const BARE_SERVER: &str = r#"
import json, sys
for call in map(json.loads, sys.stdin):
    if "id" in call:
        size = int(call["params"].get("arguments", {}).get("message", 0))
        result = b'{"tools":[{"name":"echo"}],"content":[{"type":"text","text":"%s"}]}' % (b"x" * size)
        sys.stdout.buffer.write(b'{"jsonrpc":"2.0","id":%s,"result":%s}\n' % (json.dumps(call["id"]).encode(), result))
        sys.stdout.buffer.flush()
"#;

/// The direct session, and one for each policy.
fn sessions(command: &[&str], policies: &[&str]) -> Vec<(Running, Project)> {
    let table = format!(
        "[mcp.test]\ntype = \"stdio\"\ncommand = {command:?}\nenv.PATH = {:?}\nfilesystem.read = [\".\"]\n",
        npm::path()
    );
    let start = |policy: Option<&&str>| {
        let project = Project::new(&table, &format!("{PERMIT}{}", policy.unwrap_or(&"")));
        project.write("server.py", BARE_SERVER);
        let mut session = match policy {
            Some(_) => project.start(&["mcp", "wrap", "test", "--config", "box.toml"]),
            None => Running::new(project.command(command[0]).args(&command[1..]).env("PATH", npm::path())),
        };
        let client = json!({"name": "bench", "version": "1"});
        let hello = json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client});
        ask(&mut session, "initialize", hello);
        (session, project)
    };
    [None].into_iter().chain(policies.iter().map(Some)).map(start).collect()
}

fn ask(session: &mut Running, method: &str, params: Value) -> String {
    session.send(&json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).to_string());
    session.line()
}

fn echo(session: &mut Running, message: usize) -> String {
    ask(session, "tools/call", json!({"name": "echo", "arguments": {"message": message.to_string()}}))
}

pub fn calls() {
    let names = ["direct", "box", "box, a history rule", "box, a budget", "box, a rule on an argument"];
    for (command, policies) in [
        (&["mcp-server-everything", "stdio"][..], &["", ON_HISTORY, BUDGET, ON_ARGUMENT][..]),
        (&["python3", "server.py"], &["", ON_HISTORY, BUDGET]),
    ] {
        let mut sessions = sessions(command, policies);
        let times = interleaved(sessions.len(), 15, drop, |index| {
            (0..CALLS).for_each(|size| assert_has(&echo(&mut sessions[index].0, size), "\"content\""));
        });
        println!("  {CALLS} calls in turn to {}", command.join(" "));
        report(&names, &times);
    }
}

pub fn results() {
    for mebibytes in [1, 4, 16, 60] {
        let mut sessions = sessions(&["python3", "server.py"], &[""]);
        echo(&mut sessions[1].0, 1);
        let supervisor = supervisor_of(&sessions[1].0);
        let (before, size) = (memory(supervisor, "VmRSS"), mebibytes << 20);
        let times = interleaved(2, 9, drop, |index| assert!(echo(&mut sessions[index].0, size).len() > size));
        let copies = (memory(supervisor, "VmHWM") - before) / mebibytes as f64;
        println!("  a result of {mebibytes} MiB, with {copies:.1} copies in memory at the peak");
        report(&["direct", "box"], &times);
    }
}
