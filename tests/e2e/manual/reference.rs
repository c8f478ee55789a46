//! The pages in docs/.

use std::os::unix::net::UnixListener;

use serde_json::json;

use super::readme::{pack, registry};
use super::{lines, swap};
use crate::mcp::{use_tool, with_tools, wrap};
use crate::policy::{ask, command, forbid, shell};
use crate::presets::facing;
use crate::support::mock::{Mock, reply};
use crate::support::{Project, assert_has, eventually, npm};

const TOKEN: &str = "real-token-0123456789";
const OPEN: &str = "[network]\nmode = \"open\"\n";

/// Configures the box, and checks that it loads with no warning.
#[track_caller]
fn load(project: &Project, config: &str, policy: &str) {
    project.configure(config, policy);
    assert_has(&command(project, "policy check").succeeds(), " 0 warnings");
}

/// Puts a shell script on the PATH.
fn with_program(project: Project, name: &str, script: &str) -> Project {
    project.script(&format!("~/bin/{name}"), &format!("#!/bin/sh\n{script}\n"));
    let directory = project.at("~/bin");
    project.with_path(directory.to_str().unwrap())
}

fn authorizations(origin: &Mock) -> Vec<String> {
    origin.seen().iter().map(|request| request.header("authorization").into()).collect()
}

pub fn a_push_is_for_a_human_and_other_questions_for_the_reviewer(rule: &str, table: &str) {
    let verdict = json!({"content": [{"type": "text", "text": "deny: the model objects"}]});
    let (project, model, _proxy) = facing(move |_| reply(200, verdict.to_string()));
    let project =
        with_program(project.env("REVIEW_KEY", TOKEN), "review", "cat > ~/case; echo deny: it leaks");
    load(&project, table, rule);
    project.sh("git init -q && git status").succeeds();
    let _ = project.sh("git push").fails("[policy: push]").fails("nobody to ask");
    assert!(!project.at("~/case").exists());

    let rule = swap(rule, "@ask(\"human\")", "@ask");
    load(&project, table, &rule);
    let _ = project.sh("git push").fails("The reviewer denied it: it leaks");
    assert_has(&project.read("~/case"), "git push");

    let [heading, _, alternative] = lines(table);
    load(&project, &format!("{heading}\n{}", swap(alternative, "# or: ", "")), &rule);
    let _ = project.sh("git push").fails("The reviewer denied it: the model objects");
    assert_eq!(model.seen()[0].header("x-api-key"), TOKEN);
}

pub fn labels_follow_their_globs(table: &str) {
    let project = Project::empty();
    let rule = forbid("labelled", "fs:read", "when { context.input.labels.customer }");
    load(&project, table, &rule);
    for file in ["customer-data/a/b", "top.pii", "a/b/deep.pii", "a/customer-data/other"] {
        project.write(file, format!("{file}\n"));
    }
    let ran = project.sh("cat customer-data/a/b top.pii a/b/deep.pii a/customer-data/other");
    assert_eq!(ran.fails("[policy: labelled]").stdout, "a/customer-data/other\n");
}

pub fn routes_attach_their_secrets(tables: &str) {
    let (project, origin, _proxy) = facing(|_| reply(200, ""));
    let project = with_program(project, "gh", &format!("[ \"$*\" = 'auth token' ] && echo {TOKEN}"));
    project
        .write("~/.aws/credentials", "[work]\naws_access_key_id = AKIDREAL\naws_secret_access_key = key\n");
    load(&project, &format!("{OPEN}{}", swap(tables, "api.github.com", "far.example")), "");
    let script = r#"set -e; env
        curl -sf -H "Authorization: Bearer $GH_TOKEN" https://far.example/user https://github.com/my-org/a
        curl -sf --aws-sigv4 aws:amz:us-west-2:bedrock -u $AWS_ACCESS_KEY_ID:$AWS_SECRET_ACCESS_KEY \
          https://bedrock-runtime.us-west-2.amazonaws.com/model
        curl -s -H "Authorization: Bearer $GH_TOKEN" https://github.com/another-org/a"#;
    let inside = project.sh(script).succeeds();
    assert!(!inside.contains(TOKEN) && !inside.contains("AKIDREAL"), "{inside}");
    let sent = authorizations(&origin);
    assert_eq!(sent[..2], [format!("Bearer {TOKEN}"), format!("Bearer {TOKEN}")]);
    assert_has(&sent[2], "Credential=AKIDREAL/");
    assert!(!sent[3..].concat().contains(TOKEN));
}

pub fn limits_are_in_force(table: &str) {
    let project = Project::empty();
    load(&project, table, "");
    let _running = shell(&project);
    assert_has(&command(&project, "status").succeeds(), "4096 MiB of memory, 512 processes and threads, 30m");
}

pub fn each_type_of_server_is_reached(tables: &str) {
    // It stands in for GitHub's server, and its one tool fetches a URL.
    let script = r#"cat > index.js <<'END'
#!/usr/bin/env node
for await (const line of (await import('readline')).createInterface({input: process.stdin})) {
  const {id, params} = JSON.parse(line), url = params?.arguments?.url;
  const result = url ? await (await fetch(url)).text() : {tools: [{name: 'get', inputSchema: {type: 'object'}}]};
  console.log(JSON.stringify({jsonrpc: '2.0', id, result}));
}
END"#;
    let name = "@modelcontextprotocol/server-github";
    let tarball = pack(name, script);
    let (project, origin, _proxy) = facing(move |request| match request.header("host") {
        "registry.npmjs.org" => registry(name, &tarball, request),
        _ => reply(200, r#"{"jsonrpc": "2.0", "id": 1, "result": {"reached": true}}"#),
    });
    let project = project.with_path(&npm::path()).env("DOCS_TOKEN", TOKEN);
    let tables = swap(&swap(tables, "api.github.com", "github.com"), "mcp.example.com", "far.example");
    let permit = "permit (principal, action == Box::Action::\"mcp:call\", resource);";
    load(&project, &format!("{OPEN}{tables}"), permit);

    let session = &mut wrap(&project, "github");
    assert_has(&use_tool(session, "get", json!({"url": "https://github.com/"})), "reached");
    assert_has(&use_tool(session, "get", json!({"url": "https://pypi.org/"})), "policy denied");
    project.write("call", r#"{"jsonrpc": "2.0", "id": 1, "method": "prompts/get", "params": {"name": "a"}}"#);
    let post = r#"curl -s -H "Authorization: Bearer $DOCS_TOKEN" --json @call https://far.example/mcp"#;
    assert_has(&project.sh(post).succeeds(), "reached");
    assert_eq!(authorizations(&origin).pop().unwrap(), format!("Bearer {TOKEN}"));
    assert_eq!(project.verdicts("mcp:call").pop().unwrap(), "permit docs/a");
}

pub fn a_large_payment_is_denied(rule: &str) {
    let schema =
        json!({"type": "object", "properties": {"amount": {"type": "number"}}, "required": ["amount"]});
    let project = with_tools(json!([{"name": "pay", "inputSchema": schema}]), "", rule);
    project.write("box.toml", swap(&project.read("box.toml"), "my-tools", "my-bank"));
    let session = &mut wrap(&project, "my-bank");
    assert_has(&use_tool(session, "pay", json!({"amount": 100})), "done");
    assert_has(&use_tool(session, "pay", json!({"amount": 100.5})), "policy denied");
}

pub fn the_fourth_post_waits(rule: &str, denial: &str, scenario: &str) {
    let (project, origin, _proxy) = facing(|_| reply(200, "posted\n"));
    load(&project, OPEN, rule);
    let output =
        project.sh("for _ in 1 2 3 4; do curl -s -d a https://far.example/api/chat.postMessage; done");
    let denial = swap(denial, "SUBJECT", "far.example:443/api/chat.postMessage");
    let denial = swap(&denial, "ID", "incident_channel");
    let denial = swap(&denial, "DESCRIPTION", "At most three posts in ten minutes. Wait, then post once.");
    assert_has(&output.succeeds(), &format!("posted\nhttp:request gate: {}", denial.trim_end()));
    assert_eq!(origin.seen().len(), 3);

    load(&project, OPEN, "");
    project.write("three-posts.dw", rule);
    project.write("posts.test.toml", scenario);
    assert_has(
        &command(&project, "policy test").succeeds(),
        "ok      posts.test.toml: the fourth post waits",
    );
}

pub fn each_form_is_a_usual_one(forms: &str) {
    let (project, action) = (Project::empty(), "Box::Action::\"http:request\"");
    let scenario = r#"[[scenario]]
        name = "it comes to hold"
        step = [
          { action = "fs:write", input.path = "a" },
          { action = "http:request", input = { url = "https://a.example", body_bytes = 400000 }, repeat = 3 },
          { action = "fs:write", input.path = "a", expect = "deny", rule = "form" },
          { action = "fs:write", input.path = "a", at = "61m" },
        ]"#;
    project.write("form.test.toml", scenario);
    for form in lines::<4>(forms) {
        let form = form
            .replace('A', action)
            .replace('E', &format!("{action}::response{{ input.host: \"a.example\" }}"))
            .replace('F', &format!("{action}::response{{ input.host: \"b.example\" }}"));
        load(&project, OPEN, &forbid("form", "fs:write", &format!("when temporal {{ {form} }}")));
        command(&project, "policy test").succeeds();
    }
}

pub fn a_tool_has_what_the_agent_lacks(tables: &str) {
    let (project, origin, _proxy) = facing(|_| reply(200, "ok\n"));
    let socket = project.at("~/agent.sock");
    let _listener = UnixListener::bind(&socket).unwrap();
    project.adopt(&socket);
    let fetch = r#"curl -s -H "Authorization: Bearer $GH_TOKEN" https://github.com/user"#;
    let project = project.env("GH_TOKEN", TOKEN).env("SSH_AUTH_SOCK", socket.to_str().unwrap());
    let project = with_program(project, "gh", fetch);
    load(&project, &format!("{OPEN}{}", swap(tables, "api.github.com", "github.com")), "");

    project.write("dial.py", "import os, socket\nsocket.socket(socket.AF_UNIX).connect(os.environ['SSH_AUTH_SOCK'])\nprint('dialled')");
    let agent = &mut shell(&project);
    assert_eq!(ask(agent, "git -c 'alias.dial=!python3 dial.py' dial"), "dialled");
    assert_has(&ask(agent, &format!("SSH_AUTH_SOCK={} python3 dial.py", socket.display())), "Error");
    assert_eq!([ask(agent, "gh"), ask(agent, fetch)], ["ok", "ok"]);
    assert_eq!(authorizations(&origin), [&*format!("Bearer {TOKEN}"), "Bearer"]);
}

pub fn a_strands_box_is_checked_run_and_explained(commands: &str) {
    let [check, run, why] = lines(commands);
    let rule = forbid("no_pay", "fs:read", "when { context.input.path like \"*/pay\" }");
    let project = Project::new("[agent]\ncommand = [\"cat\", \"notes\", \"pay\"]\n", &rule);
    project.write("box.toml", format!("monty = false\n{}", project.read("box.toml")));
    ["notes", "pay"].iter().for_each(|name| project.write(name, name));
    let checked = project.outside(check);
    assert_has(&format!("{}{}", checked.stdout, checked.stderr), "monty");
    checked.succeeds();
    assert_eq!(project.outside(run).fails("[policy: no_pay]").stdout, "notes");
    assert_has(&project.outside(why).succeeds(), "no_pay");
}

pub fn decisions_reach_a_collector_and_denials_a_file(tables: &str) {
    let (project, collector, _proxy) = facing(|_| reply(200, ""));
    let project = project.env("OTLP_TOKEN", TOKEN);
    let tables = swap(tables, "collector.example.com", "far.example");
    load(&project, &format!("deny_write = [\"refused\"]\n{tables}"), "");
    let _ = project.sh(": > permitted; : > refused").fails("policy denied");
    let sent = collector.seen().into_iter().filter(|request| request.target == "/v1/logs");
    let sent: String = sent.map(|request| String::from_utf8_lossy(&request.body).into_owned()).collect();
    let holds = |text: &str| ["project/permitted", "project/refused"].map(|path| text.contains(path));
    assert_eq!([holds(&sent), holds(&project.read("~/box-denials.jsonl"))], [[true, true], [false, true]]);
    assert_eq!(authorizations(&collector)[0], format!("Bearer {TOKEN}"));
}

pub fn a_request_is_decided_without_being_made(block: &str) {
    let ([line], (project, _origin, proxy)) = (lines(block), facing(|_| reply(200, "")));
    project.outside(line).exits(1);
    project.configure("[network]\nallow = [\"api.github.com\"]\n", "");
    project.outside("box trust --yes").succeeds();
    assert_has(&project.outside(line).succeeds(), "network.allow");
    assert_eq!(proxy.connections(), 0);
}

pub fn the_built_in_recipes_run(commands: &str) {
    let [implement, detach, status] = lines(commands);
    // Its answer is its prompt. The README's test has the real one.
    let project = with_program(Project::empty(), "claude", "cat");
    assert_has(&project.outside(implement).succeeds(), "add a --verbose flag");
    let id = project.outside(detach).succeeds();
    eventually("it has its answer", || project.outside(status).succeeds().contains("why is the build slow?"));
    assert_has(&project.outside(status).succeeds(), id.trim());
}

pub fn a_recipe_repeats_until_it_is_approved(recipe: &str) {
    let agent = r#"prompt=$(cat); case $prompt in
        Review*) if grep -q 'easy.*again' prompts; then echo LGTM; else echo again; fi ;;
        *) echo "$prompt" >> prompts ;; esac"#;
    let project = with_program(Project::empty(), "claude", agent);
    project.write(".box/workflows/fix.workflow.yaml", recipe);
    project.outside("box workflow validate fix").succeeds();
    project.outside("box workflow run fix task=hard").exits(75);
    assert_eq!(project.read("prompts").lines().count(), 3);
    assert_eq!(project.outside("rm prompts; box workflow run fix task=easy").succeeds(), "LGTM\n");
    assert_eq!(project.read("prompts").lines().count(), 2);
}

pub fn a_declared_agent_is_read_only(table: &str) {
    let project = with_program(Project::empty(), "claude", "echo \"$* $(cat)\"; touch made; true");
    load(&project, table, "");
    let step = json!({"type": "step", "id": "a", "agent": "reviewer", "prompt": "Look."});
    project.write(".box/workflows/w.workflow.json", json!({"name": "w", "steps": [step]}).to_string());
    let ran = command(&project, "workflow run w");
    assert_has(&ran.stderr, "workflow.read_only");
    assert_eq!((&*ran.succeeds(), project.at("made").exists()), ("-p --model opus Look.\n", false));
}
