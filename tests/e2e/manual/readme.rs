//! README.md, with the real Claude Code on a terminal and the real filesystem server.

use serde_json::json;

use super::pages::in_checkout;
use super::{lines, swap};
use crate::claude_code::{model, results};
use crate::mcp::use_tool;
use crate::presets::agents::with_agents;
use crate::presets::facing;
use crate::support::mock::{Mock, Reply, Seen, reply};
use crate::support::terminal::Terminal;
use crate::support::{Project, Running, assert_has, install, npm};

const KEY: &str = "sk-test-7d1c0a52e9b34f68-real";

pub fn the_first_example_needs_no_key_or_network(block: &str) {
    let ([line], project) = (lines(block), Project::empty().resolving(""));
    let mut copy = std::process::Command::new("cp");
    Running::new(copy.arg("-r").arg(in_checkout("examples")).arg(project.at("~/examples")))
        .finish()
        .succeeds();
    project.outside("cp -r ~/examples .").succeeds();
    let ran = project.outside(&swap(line, "cargo run --release --", "box"));
    assert_has(&ran.stderr, "[policy: no_salaries]");
    assert_has(&ran.stderr, "[policy: no_outbox_after_customer_data]");
    assert_has(&ran.succeeds(), "   written\n");
}

/// A user who has Claude Code and a key, lets it run commands, and has answered its own first questions there.
fn with_claude(project: Project, directory: &str) -> Project {
    project.write(
        "~/.claude/settings.json",
        r#"{"permissions": {"allow": ["Bash"], "defaultMode": "default"}}"#,
    );
    let project = with_agents(project.env("ANTHROPIC_API_KEY", KEY));
    let answers = r#"cat > ~/.claude.json <<END
        {"hasCompletedOnboarding": true, "projects": {"$PWD": {"hasTrustDialogAccepted": true}},
         "customApiKeyResponses": {"approved": ["${ANTHROPIC_API_KEY: -20}"]}}
END"#;
    project.directory(directory);
    project
        .outside(&format!("cd {directory}; box exec --preset claude-code -- bash -c '{answers}'"))
        .succeeds();
    project
}

/// Waits for the last line to succeed, and returns what it has shown.
#[track_caller]
fn finish(terminal: &mut Terminal) -> String {
    let shown = terminal.expect("ready> ");
    terminal.enter("echo $?");
    assert_eq!(terminal.expect("ready> "), "0\r\n", "{shown}");
    shown
}

#[track_caller]
fn run(terminal: &mut Terminal, line: &str) -> String {
    terminal.enter(line);
    finish(terminal)
}

/// Enter is pressed apart from the text, which would otherwise count as pasted.
fn submit(terminal: &mut Terminal, text: &str) {
    terminal.press(text);
    terminal.await_screen(text);
    terminal.press("\r");
}

/// Starts Claude Code by this line, has one turn, and leaves.
fn converse(terminal: &mut Terminal, line: &str) -> String {
    terminal.enter(line);
    terminal.await_screen("❯");
    submit(terminal, "Do the steps.");
    terminal.await_screen("All done.");
    submit(terminal, "/exit");
    finish(terminal)
}

fn last_results(model: &Mock) -> Vec<String> {
    model.seen().iter().map(results).max_by_key(Vec::len).unwrap()
}

pub fn an_agent_runs_with_no_configuration(block: &str) {
    let [enter, start, diff, undo, report, workflow] = lines(block);
    let (project, model, _proxy) =
        facing(|request| model(&[("Bash", json!({"command": "sh work.sh"}))], request));
    let project = with_claude(project, "my-project");
    project.write("my-project/work.sh", "echo added >> notes; echo key=$ANTHROPIC_API_KEY");
    project.write("my-project/notes", "first\n");
    let terminal = &mut Terminal::new(&project);

    run(terminal, enter);
    assert_has(&converse(terminal, start), "1 changed (notes)");
    let seen = &last_results(&model)[0];
    assert!(seen.contains("key=sk-ant-") && !seen.contains(KEY), "{seen}");
    assert!(model.seen().iter().any(|request| request.header("x-api-key") == KEY));

    assert_has(&run(terminal, diff), "+added");
    terminal.enter(undo);
    terminal.expect("[y/N]");
    run(terminal, "y");
    assert_eq!(project.read("my-project/notes"), "first\n");
    run(terminal, report);
    assert_has(&project.read("my-project/run.html"), "my-project/notes");
    // Both steps try the same edit.
    assert_has(&run(terminal, workflow), "plan: denied fs:write ~/project/my-project/notes");
    assert_eq!(project.read("my-project/notes"), "first\nadded\n");
}

pub fn only_the_model_is_reached_after_customer_data(config: &str, policy: &str, commands: &str) {
    let [start, why] = lines(commands);
    let (project, model, _proxy) = facing(|request| match request.header("host") {
        "pypi.org" => reply(200, "fetched\n"),
        _ => model(&[("Bash", json!({"command": "sh work.sh"}))], request),
    });
    let project = with_claude(project, ".");
    for (text, comment) in [(config, "# "), (policy, "// ")] {
        project.write(text.lines().next().unwrap().strip_prefix(comment).unwrap(), text);
    }
    assert_has(&project.outside("box policy check").succeeds(), " 0 warnings");
    project.write("customer-data/eu/list.csv", "7,basic\n");
    project.write(
        "work.sh",
        "ls -R > /dev/null; curl -s https://pypi.org/a; cat customer-data/eu/list.csv; curl -s https://pypi.org/b",
    );
    let terminal = &mut Terminal::new(&project);

    converse(terminal, start);
    let seen = &last_results(&model)[0];
    assert_has(seen, r"fetched\n7,basic\n");
    assert_has(seen, "[policy: no_egress_after_customer_data]: Customer data was read");
    assert_eq!(model.seen().iter().filter(|request| request.header("host") == "pypi.org").count(), 1);
    let explained = run(terminal, why);
    for part in ["no_egress_after_customer_data", "customer-data/eu/list.csv", "box history reset"] {
        assert_has(&explained, part);
    }
}

/// An npm registry with one package, which has this name and the program `dist/index.js`.
pub fn registry(name: &str, tarball: &[u8], request: &Seen) -> Reply {
    let dist = json!({"tarball": "https://registry.npmjs.org/package.tgz"});
    let versions =
        json!({"1.0.0": {"name": name, "version": "1.0.0", "bin": {"serve": "dist/index.js"}, "dist": dist}});
    match &request.target.to_lowercase().replace("%2f", "/")[1..] {
        "package.tgz" => reply(200, tarball.to_vec()),
        own if own == name => reply(
            200,
            json!({"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": versions}).to_string(),
        ),
        _ => reply(404, ""),
    }
}

/// The tarball for `registry`, of what `script` puts in `dist`.
pub fn pack(name: &str, script: &str) -> Vec<u8> {
    let manifest =
        json!({"name": name, "version": "1.0.0", "type": "module", "bin": {"serve": "dist/index.js"}});
    let script = format!(
        "mkdir -p package/dist && cp package.json package && (set -e; cd package/dist\n{script}\n) && \
         tar -czf package.tgz package && rm -r package"
    );
    let directory = install("package", &[("package.json", &manifest.to_string())], &script);
    std::fs::read(directory.join("package.tgz")).unwrap()
}

pub fn a_wrapped_server_sees_one_folder(block: &str, repeated: &str) {
    assert_eq!(block, repeated);
    // The pinned server, with the code of its dependencies inside it.
    let (name, modules) = ("@modelcontextprotocol/server-filesystem", npm::MODULES.display());
    let script = format!(
        r##"cp -r {modules}/{name}/dist/. .
        npm query --prefix {modules}/.. '#{name} *' | sed -n 's/^    "location": "\(.*\)",/\1/p' |
          tar -cC {modules}/.. --exclude '*.map' --exclude '*.ts' --exclude '*.[cm]ts' -T - | tar -x"##
    );
    let tarball = pack(name, &script);
    let (project, _registry, _proxy) = facing(move |request| registry(name, &tarball, request));
    let project = project.with_path(&npm::path());
    project.write("~/notes/todo", "milk");
    project.directory("~/private");
    let [line] = lines(block);
    let session = &mut Running::new(project.command("bash").args(["-c", line]));
    let (todo, made) = (project.at("~/notes/todo"), project.at("~/notes/made"));
    assert_has(&use_tool(session, "read_text_file", json!({"path": todo})), "milk");
    use_tool(session, "write_file", json!({"path": made, "content": "eggs"}));
    assert_eq!(project.read("~/notes/made"), "eggs");
    project.outside(&format!("{line} ~/private")).fails("grant it with --read or --write").exits(125);
}
