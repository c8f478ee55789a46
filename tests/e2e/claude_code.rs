//! The real Claude Code, in a box, against a mock model.

use serde_json::{Value, json};

use crate::history::{CUSTOMER_LABEL, NO_EGRESS, assert_egress_is_cut};
use crate::support::mock::{Mock, NETWORK, Reply, Seen, reply};
use crate::support::{Project, assert_has, npm};

const KEY: &str = "sk-ant-test-7d1c0a52e9b34f68-real";

/// Streams one Anthropic message: the next of `steps` as a tool call, or the final text.
pub fn model(steps: &[(&str, Value)], request: &Seen) -> Reply {
    let body: Value = serde_json::from_slice(&request.body).unwrap_or_default();
    let has_tools = body["tools"].as_array().is_some_and(|tools| !tools.is_empty());
    let step = results(request).len();
    let (block, delta, stop) = match steps.get(step).filter(|_| has_tools) {
        Some((tool, input)) => (
            json!({"type": "tool_use", "id": format!("toolu_{step}"), "name": tool, "input": {}}),
            json!({"type": "input_json_delta", "partial_json": input.to_string()}),
            "tool_use",
        ),
        None => (
            json!({"type": "text", "text": ""}),
            json!({"type": "text_delta", "text": "All done."}),
            "end_turn",
        ),
    };
    let usage = json!({"input_tokens": 1, "output_tokens": 1});
    let message = json!({"id": format!("msg_{step}"), "type": "message", "role": "assistant", "model": body["model"], "content": [], "usage": usage});
    let events = [
        json!({"type": "message_start", "message": message}),
        json!({"type": "content_block_start", "index": 0, "content_block": block}),
        json!({"type": "content_block_delta", "index": 0, "delta": delta}),
        json!({"type": "content_block_stop", "index": 0}),
        json!({"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage}),
        json!({"type": "message_stop"}),
    ];
    let stream = events.map(|event| format!("event: {}\ndata: {event}\n\n", event["type"].as_str().unwrap()));
    let mut response = reply(200, stream.concat());
    response.headers_mut().insert("content-type", "text/event-stream".try_into().unwrap());
    response
}

/// The tool results that a request carries back to the model.
pub fn results(request: &Seen) -> Vec<String> {
    let body: Value = serde_json::from_slice(&request.body).unwrap_or_default();
    let blocks =
        body["messages"].as_array().into_iter().flatten().filter_map(|message| message["content"].as_array());
    blocks
        .flatten()
        .filter(|block| block["type"] == "tool_result")
        .map(|block| block["content"].to_string())
        .collect()
}

/// Configures the box, has the model make `steps`, and returns their results and the model's mock.
pub fn turn(
    project: &Project,
    config: &str,
    policy: &str,
    flags: &[&str],
    steps: Vec<(&'static str, Value)>,
) -> (Vec<String>, Mock) {
    let count = steps.len();
    let model = Mock::new(move |request| model(&steps, request));
    let agent = format!(
        r#"
        [agent]
        command = ["{claude}", "--permission-mode", "default"]
        [agent.env]
        ANTHROPIC_BASE_URL = "{url}"
        CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC = "1"
        DISABLE_AUTOUPDATER = "1"
        DISABLE_TELEMETRY = "1"
        [egress.model]
        destinations = ["model.test:{port}/v1"]
        secret = {{ ref = "env://ANTHROPIC_API_KEY", header = "x-api-key" }}
        "#,
        claude = npm::claude().display(),
        url = model.url("model.test"),
        port = model.port,
    );
    project.configure(&format!("{agent}{NETWORK}{config}"), policy);
    let tools = "Bash,Read,Edit,mcp__files";
    let args =
        [&["run", "--config", "box.toml", "--", "-p", "Do the steps.", "--allowedTools", tools], flags]
            .concat();
    assert_has(&project.run(&args).succeeds(), "All done.");
    let results = model.seen().iter().map(results).max_by_key(Vec::len).unwrap();
    assert_eq!(results.len(), count, "{results:#?}");
    (results, model)
}

#[test]
fn it_edits_a_file_runs_a_command_and_calls_a_real_mcp_server_without_the_key() {
    let project = Project::empty().with_mocks().env("ANTHROPIC_API_KEY", KEY);
    project.write("notes.txt", "the colour is red\n");
    project.write("~/documents/plan.txt", "only the server can see this\n");
    let (notes, plan) = (project.at("notes.txt"), project.at("~/documents/plan.txt"));
    // The key is split so that the search does not find itself.
    let (start, end) = KEY.split_at(12);
    let search = format!(
        "echo ran $((6 * 7)); echo key=$ANTHROPIC_API_KEY; cat {}; \
         cat /proc/*/environ /proc/*/cmdline 2>/dev/null | grep -ac '{start}[{}]{}'; \
         grep -rlas -e '{start}[{}]{}' -e 'BEGIN [P]RIVATE KEY' ~ /tmp/claude* /etc /run/box/ca.pem; echo searched",
        plan.display(),
        &end[..1],
        &end[1..],
        &end[..1],
        &end[1..],
    );
    project.write("search.sh", search);
    let steps = vec![
        ("Read", json!({"file_path": notes})),
        ("Edit", json!({"file_path": notes, "old_string": "red", "new_string": "green"})),
        ("Bash", json!({"command": "bash search.sh"})),
        ("mcp__files__read_text_file", json!({"path": plan})),
    ];
    let servers = json!({"mcpServers": {"files": {"command": "mcp-server-filesystem"}}}).to_string();
    // Without roots the server keeps to the directory in its table.
    let policy = r#"permit (principal, action == Box::Action::"mcp:call", resource)
                    unless { context.input.method == "roots/list" };"#;
    let (results, model) =
        turn(&project, &npm::filesystem_server(&project.home), policy, &["--mcp-config", &servers], steps);

    assert_eq!(project.read("notes.txt"), "the colour is green\n");
    assert_has(&results[2], r"ran 42\nkey=sk-ant-test-");
    assert_has(&results[2], "plan.txt: No such file or directory");
    assert_has(&results[2], r"\n0\nsearched");
    assert_has(&results[3], "only the server can see this");
    assert!(project.verdicts("mcp:call").contains(&"permit files/read_text_file".into()));

    let messages: Vec<_> =
        model.seen().into_iter().filter(|request| request.target.starts_with("/v1/messages")).collect();
    assert!(messages.len() >= 5);
    for request in messages {
        assert_eq!(request.header("x-api-key"), KEY);
        assert!(!String::from_utf8_lossy(&request.body).contains(KEY));
    }
    // The records, the history, the private homes and the project. The control finds the placeholder.
    project.outside(&format!("grep -rla {KEY} ~")).exits(1);
    project.outside("grep -rla key=sk-ant-test- ~").succeeds();
}

#[test]
fn its_own_read_tool_is_seen_by_a_history_rule() {
    let project = Project::empty().with_mocks().env("ANTHROPIC_API_KEY", KEY);
    project.write("customer-data/list.csv", "id,plan\n7,basic\n");
    let api = Mock::ok();
    let curl = json!({"command": format!("curl -sS {}/", api.url("api.test"))});
    let steps = vec![
        ("Bash", curl.clone()),
        ("Read", json!({"file_path": project.at("customer-data/list.csv")})),
        ("Bash", curl),
    ];
    let (results, model) = turn(&project, CUSTOMER_LABEL, NO_EGRESS, &[], steps);

    assert_has(&results[0], "ok");
    assert_has(&results[1], "7,basic");
    assert_has(&results[2], "[policy: no_egress_after_customer_data]");
    assert_eq!(api.connections(), 1);
    assert_egress_is_cut(&project, &api, &model);
}
