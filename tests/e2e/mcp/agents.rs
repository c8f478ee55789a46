//! Real agents, against mock models, each calling a wrapped tool and being refused another call.

use serde_json::{Value, json};

use super::PERMIT_CALLS;
use crate::claude_code::{model, results, turn};
use crate::support::mock::{Mock, NETWORK, Reply, Seen, reply};
use crate::support::{Project, assert_has, npm, python};

const RULE: &str = r#"@id("no_secrets") forbid (principal, action == files::Action::"read_text_file", resource)
                      when { context.input.path like "*secret*" };
                      forbid (principal, action == Box::Action::"mcp:call", resource) when { context.input.method == "roots/list" };"#;

fn documents() -> (Project, [Value; 2]) {
    let project = Project::empty().with_mocks().env("ANTHROPIC_API_KEY", "sk-ant-test-7d1c0a52e9b34f68");
    project.write("~/documents/plan.txt", "the plan");
    project.write("~/documents/secret.txt", "the secret");
    let reads =
        ["plan", "secret"].map(|name| json!({"path": project.at(&format!("~/documents/{name}.txt"))}));
    (project, reads)
}

fn assert_refused_once(results: &[String]) {
    assert_has(&results[0], "the plan");
    assert_has(&results[1], "[policy: no_secrets]");
}

fn configure(project: &Project) {
    project.configure(
        &format!("{}{NETWORK}", npm::filesystem_server(&project.home)),
        &format!("{PERMIT_CALLS}{RULE}"),
    );
}

#[test]
fn claude_code_is_told_which_rule_refused_its_call() {
    let (project, reads) = documents();
    let servers =
        json!({"mcpServers": {"files": {"command": "box", "args": ["mcp", "wrap", "files"]}}}).to_string();
    let steps = reads.map(|read| ("mcp__files__read_text_file", read)).into();
    let table = npm::filesystem_server(&project.home);
    assert_refused_once(
        &turn(&project, &table, &format!("{PERMIT_CALLS}{RULE}"), &["--mcp-config", &servers], steps).0,
    );
}

#[test]
fn a_strands_agent_is_told_which_rule_refused_its_call() {
    let (project, reads) = documents();
    configure(&project);
    let model = Mock::new(move |request| model(&reads.clone().map(|read| ("read_text_file", read)), request));
    let agent = format!(
        "from mcp import StdioServerParameters, stdio_client\nfrom strands import Agent\n\
         from strands.models.anthropic import AnthropicModel\nfrom strands.tools.mcp import MCPClient\n\
         model = AnthropicModel(client_args=dict(api_key='none', base_url='{}'), model_id='mock', max_tokens=99)\n\
         files = MCPClient(lambda: stdio_client(StdioServerParameters(command='box', args=['mcp', 'wrap', 'files'])))\n\
         Agent(model=model, tools=[files])('Do the steps.')",
        model.url("model.test")
    );
    let packages = python::ENVIRONMENT.to_str().unwrap();
    let command =
        ["exec", "--config", "box.toml", "--read", packages, "--", &python::program("python"), "-c", &agent];
    assert_has(&project.run(&command).succeeds(), "All done.");
    assert_refused_once(&results(&model.seen().pop().unwrap()));
}

/// The outputs of the calls that a request to OpenAI's Responses API carries.
pub fn outputs(request: &Seen) -> Vec<String> {
    let body: Value = serde_json::from_slice(&request.body).unwrap_or_default();
    let items = body["input"].as_array().into_iter().flatten();
    items
        .filter(|item| item["type"] == "function_call_output")
        .map(|item| item["output"].to_string())
        .collect()
}

/// Streams one response: the next of `calls`, each a namespace, a name and arguments, or the final text.
pub fn responses(calls: &[(Option<&str>, &str, Value)], request: &Seen) -> Reply {
    let step = outputs(request).len();
    let item = match calls.get(step) {
        Some((namespace, name, arguments)) => {
            json!({"type": "function_call", "call_id": format!("call_{step}"), "namespace": namespace, "name": name, "arguments": arguments.to_string()})
        }
        None => {
            json!({"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "All done."}]})
        }
    };
    let events = [
        json!({"type": "response.output_item.done", "item": item}),
        json!({"type": "response.completed", "response": {"id": format!("response_{step}")}}),
    ];
    let mut response = reply(200, events.map(|event| format!("data: {event}\n\n")).concat());
    response.headers_mut().insert("content-type", "text/event-stream".try_into().unwrap());
    response
}

#[test]
fn codex_is_told_which_rule_refused_its_call() {
    let (project, reads) = documents();
    configure(&project);
    let calls = reads.map(|read| (Some("mcp__files"), "read_text_file", read));
    let model = Mock::new(move |request| responses(&calls, request));
    let settings = [
        "model='mock'".into(),
        "model_provider='mock'".into(),
        format!(
            "model_providers.mock={{name='mock', base_url='{}/v1', wire_api='responses'}}",
            model.url("model.test")
        ),
        "mcp_servers.files={command='box', args=['mcp', 'wrap', 'files'], required=true}".into(),
        "analytics.enabled=false".into(),
        "check_for_update_on_startup=false".to_owned(),
    ];
    let codex = npm::codex();
    let mut command = vec![
        codex.to_str().unwrap(),
        "exec",
        "--skip-git-repo-check",
        "--dangerously-bypass-approvals-and-sandbox",
    ];
    command.extend(settings.iter().flat_map(|setting| ["-c", setting]).chain(["Do the steps."]));
    assert_has(&project.exec(&command).succeeds(), "All done.");
    assert_refused_once(&model.seen().iter().map(outputs).max_by_key(Vec::len).unwrap());
}
