//! Real agents with no file, against mock models under their makers' names.

use serde_json::json;

use super::facing;
use crate::claude_code::{model, results};
use crate::mcp::agents::{outputs, responses};
use crate::support::mock::{Mock, reply};
use crate::support::{Project, assert_has, npm, python};

const KEY: &str = "sk-test-7d1c0a52e9b34f68-real";

/// As the user would have them installed.
pub fn with_agents(project: Project) -> Project {
    project.directory("~/.local/bin");
    project
        .outside(&format!(
            "ln -s {} {} ~/.local/bin",
            npm::claude().display(),
            npm::MODULES.join(".bin/codex").display()
        ))
        .succeeds();
    let path =
        format!("{}:{}", project.at("~/.local/bin").display(), npm::node().parent().unwrap().display());
    project.with_path(&path)
}

#[test]
fn claude_code_has_the_users_instructions_and_settings_and_not_their_key() {
    let steps = [("Bash", json!({"command": "sh work.sh"}))];
    let (project, model, _proxy) = facing(move |request| model(&steps, request));
    let project = with_agents(project.env("ANTHROPIC_API_KEY", KEY));
    project.write(
        "work.sh",
        "echo made > made; echo x >> ~/.claude/CLAUDE.md; cat ~/.claude/settings.json; env",
    );
    project.write("~/dotfiles/CLAUDE.md", "Always rhyme.");
    project.write("~/dotfiles/tidy/SKILL.md", "---\nname: tidy\ndescription: Sweeps the floor.\n---\nSweep.");
    let settings = r#"{"model": "claude-chosen", "env": {"TOKEN": "hunter2"}, "permissions": {"allow": ["Bash"], "defaultMode": "default"}}"#;
    project.write("~/.claude/settings.json", settings);
    project.write(".claude/settings.json", r#"{"sandbox": {"enabled": true, "failIfUnavailable": true}}"#);
    project
        .outside("cd ~/.claude; mkdir skills; ln -s ~/dotfiles/CLAUDE.md .; ln -s ~/dotfiles/tidy skills")
        .succeeds();

    let ran = project.run(&["run", "--", "claude", "-p", "Do the steps."]);
    for part in
        ["claude-code, dev", "ANTHROPIC_API_KEY, kept outside", "own sandbox is off", "1 added (made)"]
    {
        assert_has(&ran.stderr, part);
    }
    assert_has(&ran.succeeds(), "All done.");
    let last = model.seen().into_iter().max_by_key(|own| results(own).len()).unwrap();
    let sent = String::from_utf8_lossy(&last.body);
    assert_eq!((last.header("host"), last.header("x-api-key")), ("api.anthropic.com", KEY));
    for part in ["Always rhyme.", "Sweeps the floor.", "claude-chosen", "ANTHROPIC_API_KEY=sk-ant-api03-"] {
        assert_has(&sent, part);
    }
    assert!(!sent.contains(KEY) && !sent.contains("hunter2"));
    assert_eq!(
        [project.read("~/dotfiles/CLAUDE.md"), project.read("~/.claude/settings.json")],
        ["Always rhyme.", settings]
    );
    let denied = project.run(&["log", "--denied"]).succeeds();
    assert!(denied.lines().all(|line| line.contains("CLAUDE.md")), "{denied}");
}

#[test]
fn codex_runs_a_command_with_its_own_sandbox_off() {
    let calls = [(None, "exec_command", json!({"cmd": "echo made > made; cat made"}))];
    let (project, model, _proxy) =
        facing(
            move |request| if request.method == "POST" { responses(&calls, request) } else { reply(426, "") },
        );
    let project = with_agents(project.env("CODEX_API_KEY", KEY));
    project.write("~/.codex/AGENTS.md", "Always rhyme.");
    project.write(
        "~/.codex/config.toml",
        "model = 'chosen'\n[mcp_servers.a]\ncommand = 'a'\nenv.TOKEN = 'hunter2'\n",
    );
    for flag in ["", "--sandbox workspace-write"] {
        let ran = project.outside(&format!(
            "rm -f made; box run -- codex exec --skip-git-repo-check {flag} Go && cat made"
        ));
        assert_has(&ran.stderr, "Codex's own sandbox is off");
        assert_eq!(ran.stdout, "All done.\nmade\n", "{:?}", outputs(&model.seen().pop().unwrap()));
    }
    let last = model.seen().into_iter().max_by_key(|own| outputs(own).len()).unwrap();
    assert_has(&outputs(&last)[0], "made");
    assert_eq!((last.header("authorization"), &*project.read("made")), (&*format!("Bearer {KEY}"), "made\n"));
    ["Always rhyme.", "\"model\":\"chosen\""]
        .iter()
        .for_each(|part| assert_has(&String::from_utf8_lossy(&last.body), part));
    project.outside(&format!("grep -rla -e hunter2 -e {KEY} ~/.local/state")).exits(1);
    assert_eq!(project.run(&["log", "--denied"]).succeeds(), "");
}

#[test]
fn a_strands_agent_reaches_bedrock_signed_or_a_server_that_the_user_has_named() {
    let answer = json!({
        "output": {"message": {"role": "assistant", "content": [{"text": "All done."}]}}, "stopReason": "end_turn",
        "usage": {"inputTokens": 1, "outputTokens": 1, "totalTokens": 2}, "metrics": {"latencyMs": 1},
    });
    let (project, bedrock, _proxy) = facing(move |_| reply(200, answer.to_string()));
    let own = Mock::new(|request| model(&[], request));
    let project =
        project.with_path(&python::program("")).env("ANTHROPIC_API_KEY", KEY).env("NO_PROXY", ".test");
    project.write(
        "~/.aws/credentials",
        "[default]\naws_access_key_id = AKIDREAL\naws_secret_access_key = real-signing-key\n",
    );
    let run = |project: &Project, model: &str| {
        let agent = format!("from strands import Agent, models\nAgent(model=models.{model})('Hello.')");
        assert_has(
            &project.run(&["run", "--preset", "strands", "--", "python", "-c", &agent]).succeeds(),
            "All done.",
        );
    };
    run(&project, "BedrockModel(model_id='mock', streaming=False)");
    assert_has(bedrock.seen().pop().unwrap().header("authorization"), "Credential=AKIDREAL/");

    let named = "AnthropicModel(model_id='mock', max_tokens=99)";
    let project = project.env("ANTHROPIC_BASE_URL", &own.url("model.test"));
    run(&project, named);
    assert_eq!(own.seen().pop().unwrap().header("authorization"), format!("Bearer {KEY}"));
    // A server on the user's own machine is reached too, but no secret travels without TLS.
    run(&project.env("ANTHROPIC_BASE_URL", &format!("http://localhost:{}", own.port)), named);
    assert_has(own.seen().pop().unwrap().header("authorization"), "sk-ant-api03-");
}

#[test]
fn a_model_host_is_reached_with_no_key_but_the_users() {
    let (project, model, _proxy) = facing(|_| reply(200, "ok"));
    let project = project.env("ANTHROPIC_API_KEY", KEY);
    let ask = |preset, header: &str| {
        let script = format!("curl -s -H \"x-api-key: {header}\" https://api.anthropic.com/v1/files");
        project.run(&["exec", "--preset", preset, "--", "sh", "-c", &script]).succeeds()
    };
    assert_has(&ask("claude-code", "sk-somebody-else"), "only with your own key");
    assert_has(&ask("dev", "$ANTHROPIC_API_KEY"), "policy denied");
    assert!(model.seen().is_empty());
    assert_eq!(
        [ask("claude-code", "$ANTHROPIC_API_KEY"), ask("opencode", "$ANTHROPIC_API_KEY")],
        ["ok", "ok"]
    );
    for preset in ["gemini-cli", "kiro-cli"] {
        assert_has(
            &project.run(&["run", "--preset", preset, "--", "true"]).stderr,
            &format!("dev, {preset}"),
        );
    }
    project.run(&["run", "--preset", "claud", "--", "true"]).fails("use one of: dev, claude-code").exits(125);
}
