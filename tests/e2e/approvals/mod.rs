//! Questions and their answers, the layers, and files that are not trusted.

mod layers;
mod preset;
mod protected;
mod reviewer;
mod saved;
mod screen;
mod trust;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::mcp::{call, next, plain, use_tool, with_tools, wrap};
use crate::policy::{ask, command, forbid, shell};
use crate::support::mock::{Mock, NETWORK};
use crate::support::raw::RawServer;
use crate::support::{Project, assert_has, eventually};

const WAIT: &str = "\n[approvals]\nwait = true\n";

fn question(id: &str, action: &str, condition: &str) -> String {
    let clause = format!("when {{ {} }}", condition.replace("input.", "context.input."));
    format!("@ask {}", forbid(id, action, &clause))
}

fn guarded() -> String {
    question("guard", "fs:write", "input.path like \"*/guarded/*\"")
}

/// Writing in `guarded` is a question.
pub fn with_guard(config: &str, policy: &str) -> Project {
    let project = Project::new(config, &(guarded() + policy));
    project.directory("guarded/deep");
    project
}

fn pending(project: &Project) -> Vec<Value> {
    let listed = command(project, "approve --json").succeeds();
    listed.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[track_caller]
fn await_question(project: &Project) -> Value {
    eventually("one question is pending", || pending(project).len() == 1);
    pending(project).remove(0)
}

/// Answers the only question, and returns it.
#[track_caller]
fn answer(project: &Project, flags: &str) -> Value {
    let asked = await_question(project);
    command(project, &format!("approve {} {flags}", asked["id"])).succeeds();
    asked
}

#[test]
fn only_the_asking_action_waits_and_an_answer_holds_once() {
    let project = with_guard(WAIT, "");
    let (mut first, mut second) = (shell(&project), shell(&project));
    first.send("echo one > guarded/a && echo written");
    let asked = await_question(&project);
    assert_eq!([&asked["action"], &asked["program"]], ["fs:write", "/usr/bin/bash"]);
    assert_eq!(ask(&mut second, "echo free > other; cat other"), "free");
    assert!(!project.at("guarded/a").exists());
    answer(&project, "");
    assert_eq!((&*first.line(), &*project.read("guarded/a")), ("written", "one\n"));

    first.send("echo two > guarded/a");
    answer(&project, "--deny");
    assert_has(&first.line(), "A person denied it.");
    assert_eq!(project.read("guarded/a"), "one\n");
    command(&project, &format!("approve {}", asked["id"])).fails("no pending request").exits(125);
    first.finish().succeeds();
    let verdicts = project.verdicts("fs:write");
    let guarded = verdicts.iter().filter(|verdict| verdict.ends_with("guarded/a"));
    assert_eq!(guarded.map(|verdict| &verdict[..4]).collect::<Vec<_>>(), ["perm", "deny"]);
}

#[test]
fn deny_beats_ask_and_an_answer_cannot_outlive_a_new_denial() {
    let after_lock = "when { context.input.path like \"*/guarded/*\" } \
                      when temporal { formerly within 1h Box::Action::\"fs:delete\"::response{} }";
    let never = forbid("never", "fs:write", "when { context.input.path like \"*/never\" }");
    let project = with_guard(WAIT, &(never + &*forbid("late", "fs:write", after_lock)));
    project.sh("touch guarded/never").fails("[policy: never]").exits(1);
    let run = project.start_exec(&["sh", "-c", ": > guarded/a"]);
    await_question(&project);
    project.sh("touch x; rm x").succeeds();
    answer(&project, "");
    let _ = run.finish().fails("[policy: late]");
    assert!(!project.at("guarded/a").exists());
}

#[test]
fn with_nobody_to_ask_or_no_answer_in_time_it_is_denied_with_the_way_forward() {
    let project = with_guard("", "");
    let _ = project.sh("touch guarded/a").fails("nobody to ask").fails("box watch").fails("[policy: guard]");
    project.configure(&format!("{WAIT}timeout = \"1s\"\n"), &guarded());
    let _ = project.sh("touch guarded/a").fails("nobody answered in time");
    assert!(!project.at("guarded/a").exists());
}

#[test]
fn a_question_shows_the_program_the_rule_and_the_history_as_plain_text() {
    let rule = forbid(
        "after",
        "shell:spawn",
        "when { context.input.program == \"touch\" } when temporal { formerly within 1h Box::Action::\"fs:delete\"::response{} }",
    );
    let project = Project::new(WAIT, &format!("@ask @description(\"Something was deleted.\") {rule}"));
    let run = project.start_exec(&["bash", "-c", "touch old; rm old; touch $'a\\e[2J\\nb' c; true"]);
    await_question(&project);
    let shown = command(&project, "approve").succeeds();
    for part in [
        "/usr/bin/bash, in agent",
        "after: Something was deleted.",
        "fs:delete",
        "project/old",
        "/usr/bin/touch 'a",
        "b' c",
    ] {
        assert_has(&shown, part);
    }
    assert!(!shown.contains('\x1b') && !shown.contains("\nb"), "{shown}");
    answer(&project, "");
    run.finish().succeeds();
    assert!(project.at("c").exists());
}

#[test]
fn a_request_whose_caller_gave_up_never_runs() {
    let api = Mock::ok();
    let rules = question("post", "http:request", "input.method == \"POST\"")
        + &*question("launch", "shell:spawn", "input.program == \"mkdir\"");
    let project = with_guard(&format!("{WAIT}{NETWORK}"), &rules).with_mocks();
    let shell = &mut shell(&project);
    let url = api.url("api.test");
    for (start, signal) in [
        ("touch guarded/a".into(), "TERM"),
        ("touch guarded/a".into(), "KILL"),
        ("mkdir made".into(), "KILL"),
        (format!("curl -sd x {url}"), "KILL"),
        (format!("curl --http1.1 -sd x {url}"), "TERM"),
        (format!("curl --http1.1 -sX POST {url}"), "TERM"),
    ] {
        let pid = ask(shell, &format!("{start} >/dev/null 2>&1 & echo $!"));
        let asked = await_question(&project);
        ask(shell, &format!("kill -{signal} {pid}"));
        eventually(&format!("`{start}` is withdrawn"), || pending(&project).is_empty());
        command(&project, &format!("approve {}", asked["id"])).fails("no pending request").exits(125);
    }
    assert!(api.seen().is_empty() && !project.at("made").exists() && !project.at("guarded/a").exists());
    shell.send(&format!("curl -sd x {url}"));
    answer(&project, "");
    assert_eq!((&*shell.line(), api.seen().len()), ("ok", 1));
}

#[test]
fn a_run_that_ends_takes_its_questions_along() {
    let project = with_guard(WAIT, "");
    let (_other, run) = (shell(&project), project.start_exec(&["touch", "guarded/a"]));
    await_question(&project);
    run.signal(Signal::SIGKILL);
    eventually("it is withdrawn", || pending(&project).is_empty());
    assert!(!project.at("guarded/a").exists());
}

#[test]
fn what_no_rule_covers_is_asked_about_by_its_exact_target() {
    let (api, server) = (Mock::ok(), RawServer::new(|mut stream, heard| heard.echo(&mut stream)));
    let project = Project::empty().with_mocks();
    let config = "[agent.filesystem]\nread = [\".\"]\nexec = [\"/usr/bin/bash\", \"/usr/bin/curl\"]\n\
                  [network]\nallow_private = [\"*.test\"]\ndeny = [\"model.test\"]\n";
    project.write("box.toml", format!("{config}{WAIT}unmatched = \"ask\"\n"));
    let (shell, url) = (&mut shell(&project), api.url("api.test"));
    shell.send(&format!("curl -s -d abc '{url}/a?b=c'"));
    assert_eq!(await_question(&project)["subject"], format!("POST api.test:{}/a?b=c  (3 bytes)", api.port));
    assert_eq!(api.connections(), 0);
    answer(&project, "");
    assert_eq!(shell.line(), "ok");
    shell.send(&format!("curl -s {url}/other"));
    answer(&project, "--deny");
    assert_has(&shell.line(), "A person denied it.");
    assert_has(&ask(shell, &format!("curl -s {}", api.url("model.test"))), "policy denied");
    assert_eq!(api.seen().len(), 1);

    shell.send(&format!(
        "exec 3<>/dev/tcp/other.test/{}; printf 'hi\\n' >&3; read -r l <&3; echo $l",
        server.port
    ));
    assert_eq!(answer(&project, "")["subject"], format!("other.test:{}", server.port));
    assert_eq!(shell.line(), "hi");
    shell.send("/usr/bin/id -u >/dev/null && echo ran");
    assert_eq!(answer(&project, "")["action"], "shell:spawn");
    assert_eq!(shell.line(), "ran");
}

#[test]
fn a_tool_call_waits_alone_and_is_dropped_when_it_is_cancelled() {
    let rule = question("send", "mcp:call", "context.input has tool && input.tool == \"send\"");
    let project = with_tools(plain(&["send", "look"]), WAIT, &rule);
    let session = &mut wrap(&project, "my-tools");
    let send = |id: u8| {
        json!({"id": id, "method": "tools/call", "params": {"name": "send", "arguments": {"to": id}}})
            .to_string()
    };
    session.send(&send(7));
    assert_eq!(await_question(&project)["arguments"], r#"{"to":7}"#);
    assert_eq!(use_tool(session, "look", json!({})), "\"done\"");
    assert_eq!(call(session, "tools/list", json!({}))["result"]["tools"][0]["name"], "send");
    session.send(r#"{"method":"notifications/cancelled","params":{"requestId":7}}"#);
    eventually("it is withdrawn", || pending(&project).is_empty());
    session.send(&send(8));
    answer(&project, "--deny");
    assert_has(next(session)["error"]["message"].as_str().unwrap(), "A person denied it.");
    session.send(&send(9));
    answer(&project, "");
    assert_eq!(next(session)["id"], 9);
    let heard = project.read("~/server/heard");
    assert!(heard.contains(r#""to":9"#) && heard.matches("\"to\"").count() == 1, "{heard}");
}

/// Each of `count` threads makes a file, whose name is its number modulo `names`.
fn writers(count: usize, names: usize) -> String {
    format!(
        "import threading\nthreading.stack_size(1 << 18)\n\
         def write(n): open(f'guarded/{{n % {names}}}', 'a').write('x')\n\
         for n in range({count}): threading.Thread(target=write, args=[n]).start()"
    )
}

#[test]
fn identical_requests_are_one_question() {
    let project = with_guard(WAIT, "");
    let run = project.start_exec(&["python3", "-c", &writers(20, 1)]);
    eventually("all are waiting", || await_question(&project)["waiting"] == 20);
    answer(&project, "");
    assert_eq!((&*run.finish().stderr, project.read("guarded/0").len()), ("", 20));
}

#[test]
fn a_thousand_questions_at_once_lose_nothing_and_block_nothing() {
    let project = with_guard(WAIT, "");
    let mut other = shell(&project);
    let supervisor = crate::support::processes::supervisor_of(&other);
    let run = project.start_exec(&["python3", "-c", &writers(1000, 1000)]);
    eventually("all are pending", || pending(&project).len() == 1000);
    assert_eq!(ask(&mut other, "echo free > other; cat other"), "free");
    let status = std::fs::read_to_string(format!("/proc/{supervisor}/status")).unwrap();
    let resident = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    assert!(resident.trim_end_matches("kB").trim().parse::<u32>().unwrap() < 200 << 10, "{resident}");
    let asked = pending(&project);
    let refused = asked[0]["input"]["path"].as_str().unwrap().rsplit('/').next().unwrap();
    command(&project, &format!("approve {} --deny", asked[0]["id"])).succeeds();
    command(&project, &format!("approve {} --scope run --reach prefix", asked[1]["id"])).succeeds();
    assert_eq!(run.finish().stderr.matches("PermissionError").count(), 1);
    for name in (0..1000).map(|n| n.to_string()) {
        assert_eq!(project.at(&format!("guarded/{name}")).exists(), name != refused, "{name}");
    }
}
