//! Servers with no table, their packages, and the history that they share.

use serde_json::json;

use super::{
    ECHO_SERVER, NO_WRITES, PERMIT_CALLS, call, outcome, shell_in_server, use_tool, with_echo_server,
};
use crate::gateway::clients::public_hosts;
use crate::support::mock::{Mock, NETWORK};
use crate::support::{Project, Running, assert_has, npm, python};

/// Runs `script` in a server that has no list of tools.
fn run_in(session: &mut Running, script: &str) -> String {
    let reply = call(session, "resources/read", json!({"uri": "a", "run": script}));
    reply["result"].as_str().unwrap_or_else(|| panic!("{reply}\n{}", session.line())).into()
}

#[test]
fn any_command_is_wrapped_with_no_file_and_gets_only_its_flags() {
    let (api, project) = (Mock::ok(), Project::empty().with_mocks().env("API_TOKEN", "passed-on"));
    project.write("server.py", ECHO_SERVER);
    project.write("private.txt", "private");
    project.directory("out");
    let (path, url) = (project.path.display(), api.url("host.box.internal"));
    let probe =
        format!("cd {path}; cat private.txt; echo \" ${{API_TOKEN:-unset}}\"; touch out/made; curl -s {url}");
    // As a desktop client would, from the root.
    let start = |flags: &str| {
        let command = format!("cd /; exec box mcp wrap {flags} -- python3 {path}/server.py");
        Running::new(project.command("sh").args(["-c", &command]))
    };
    let bare = shell_in_server(&mut start(""), &probe);
    for part in ["private.txt: No such file", " unset", "cannot touch", "[default-deny]"] {
        assert_has(&bare, part);
    }
    let flags = format!(
        "--read {path}/private.txt --write {path}/out --env API_TOKEN --allow-host host.box.internal"
    );
    assert_eq!(shell_in_server(&mut start(&flags), &probe), "private passed-on\nok");
    assert!(project.at("out/made").exists());
    project.run(&["mcp", "wrap", "--", "no-such-server"]).fails("cannot run").exits(127);
}

#[test]
fn a_command_is_under_its_boxs_forbids_and_has_a_home_of_its_own() {
    let project = Project::new("", NO_WRITES);
    project.write("a/server.py", ECHO_SERVER);
    project.write("b/server.py", ECHO_SERVER);
    let start = |script| project.start(&["mcp", "wrap", "--config", "box.toml", "--", "python3", script]);
    assert_has(
        &use_tool(&mut start("a/server.py"), "write_file", json!({})),
        "'server/write_file' [policy: no_writes]",
    );
    assert_eq!(run_in(&mut start("a/server.py"), "echo kept > ~/note; ls"), "a");
    assert_eq!(run_in(&mut start("a/server.py"), "cat ~/note"), "kept");
    assert_has(&run_in(&mut start("b/server.py"), "cat ~/note"), "No such file");
}

#[test]
fn a_package_is_fetched_once_with_no_grant_or_secret_and_runs_with_no_network() {
    let (project, origin, _proxy) = public_hosts("");
    project.write("~/packages.py", include_str!("../programs/packages.py"));
    project
        .outside("cd; /usr/bin/python3 packages.py; echo granted > project/granted; rm project/box.toml")
        .succeeds();
    let project = project.env("API_TOKEN", "real");
    let start = |server: &str| {
        let path = format!("{}:{}/bin:$PATH", npm::path(), python::ENVIRONMENT.display());
        let command =
            format!("PATH={path} exec box mcp wrap --read granted --env API_TOKEN -- {server} argument");
        Running::new(project.command("sh").args(["-c", &command]))
    };
    let probe = "cat ~/project/granted; echo $API_TOKEN; curl -s https://pypi.org/simple/server/";
    for server in ["npx -y @scope/server@1", "uvx --python /usr/bin/python3 server"] {
        let seen = run_in(&mut start(server), probe);
        for part in ["granted\nreal\n", "[default-deny]", "argument"] {
            assert_has(&seen, part);
        }
        let requests = origin.seen().len();
        assert_has(&run_in(&mut start(server), "echo again"), "again");
        assert_eq!(origin.seen().len(), requests);
    }
    let installing = run_in(&mut start("npx -y @scope/server@1"), "cat seen");
    assert!(installing.contains("No such file") && installing.contains("no secret"), "{installing}");
    start("npx -y @scope/absent").finish().fails("could not be fetched").exits(125);
    start("npx --call x").finish().fails("does not know the option `--call`").exits(125);
}

#[test]
fn servers_of_one_configuration_share_a_history_wherever_their_clients_are() {
    let rule = r#"@id("after_reading")
        forbid (principal, action in [Box::Action::"mcp:call", Box::Action::"http:request"], resource)
        when { context.input.source != "mcp.echo" }
        when temporal { formerly within 1h Box::Action::"mcp:call"::response{ input.server: "echo" } };"#;
    let mail = "[mcp.mail]\ntype = \"stdio\"\ncommand = [\"python3\", \"-u\", \"server.py\"]\nworkspace = \"~/server\"\nfilesystem.read = [\"~/server\"]\n";
    let (api, project) = (Mock::ok(), with_echo_server(&format!("{mail}{NETWORK}"), rule).with_mocks());
    let start = |directory: &str, server| {
        let command = format!("cd {directory}; exec box mcp wrap {server} --config ~/project/box.toml");
        Running::new(project.command("bash").args(["-c", &command]))
    };
    let (sender, fetch) = (&mut start("/", "mail"), format!("curl -s {}", api.url("api.test")));
    assert_has(&use_tool(sender, "send", json!({})), "send");
    assert_eq!(project.sh(&fetch).succeeds(), "ok\n");
    use_tool(&mut start("~/server", "echo"), "read", json!({}));
    assert_has(&use_tool(sender, "send", json!({})), "[policy: after_reading]");
    assert_has(&project.sh(&fetch).succeeds(), "[policy: after_reading]");
}

#[test]
fn a_secret_that_a_server_is_given_stays_out_of_the_records() {
    let table = "[mcp.echo]\ntype = \"stdio\"\ncommand = [\"python3\", \"server.py\", \"--key=${KEY}\"]\n\
                 filesystem.read_file = [\"server.py\"]\nsecrets.KEY = \"file://~/key\"\n";
    let project = Project::new(table, PERMIT_CALLS);
    project.write("server.py", ECHO_SERVER);
    project.write("~/key", "hunter2\"hunter2\n");
    let reply = call(
        &mut super::wrap(&project, "echo"),
        "prompts/get",
        json!({"name": "a", "run": "/bin/echo $KEY; tr '\\0' ' ' < /proc/$PPID/cmdline"}),
    );
    assert_eq!(outcome(&reply).matches("hunter2").count(), 4);
    assert_has(&project.verdicts("shell:spawn")[0], "--key=[REDACTED]");
    project.outside("grep -rla hunter2 ~/.local").exits(1);
}

#[test]
fn a_directory_that_scratch_space_would_stand_in_for_is_refused() {
    let project = Project::empty();
    project.write("server.py", ECHO_SERVER);
    project.directory("~/notes");
    let wrap = |flags: &str, directory| {
        project.outside(&format!("box mcp wrap {flags} -- python3 server.py {directory}"))
    };
    wrap("", "~/notes").fails("grant it with --read or --write").exits(125);
    wrap("", "/tmp").fails("name the directories inside it").exits(125);
    wrap("--write ~/notes", "~/notes").succeeds();
}

#[test]
fn a_commands_secrets_stay_out_of_what_the_box_stores() {
    let project = Project::empty().env("API_TOKEN", "token-in-a-banner");
    project.write("server.sh", "echo \"using $API_TOKEN\"; /bin/echo $API_TOKEN");
    project.write("box.toml", "# Not trusted.");
    let ran = project.outside(
        "box mcp wrap --env API_TOKEN -- sh server.sh --api-key key-in-a-word postgres://a:password@db",
    );
    assert_has(&ran.stderr, "not a message: using token-in-a-banner");
    project.outside("grep -rlaE 'in-a-|password@' ~/.local").exits(1);
    project.outside("grep -rla 'api-key .REDACTED' ~/.local").succeeds();
}

#[test]
fn a_server_that_outlives_its_client_is_ended_once_it_has_answered() {
    let project = Project::empty();
    project.write(
        "server.sh",
        "trap '' TERM; read _; sleep 3; echo '{\"id\": 1, \"result\": \"late\"}'; sleep 999",
    );
    let ran = project.outside(r#"echo '{"id": 1, "method": "ping"}' | box mcp wrap -- sh server.sh"#);
    assert_has(&ran.stdout, "late");
}

#[test]
fn one_servers_fault_or_name_is_not_anothers() {
    let gone = "[mcp.gone]\ntype = \"stdio\"\ncommand = [\"cat\"]\nfilesystem.read = [\"~/unplugged\"]\n";
    let project = with_echo_server(gone, "");
    assert_has(&use_tool(&mut super::wrap(&project, "echo"), "read", json!({})), "read");
    super::wrap(&project, "gone").finish().fails("cannot grant").exits(125);
    project
        .run(&["mcp", "wrap", "--config", "box.toml", "--", "echo"])
        .fails("that name is taken")
        .exits(125);
}

#[test]
fn what_a_server_prints_around_its_messages_does_not_lose_them() {
    let project = super::with_tools(super::plain(&["a"]), "", "");
    let session = &mut super::wrap(&project, "my-tools");
    let reply = r#"{"jsonrpc": "2.0", "id": 1, "result": "heard"}"#;
    let logs = [r#"{"level": "info", "id": 1}"#, r#"{"level": "info", "method": "GET"}"#, reply];
    for lines in [json!([format!("working... {reply}")]), json!([format!("\u{feff}{reply}")]), json!(logs)] {
        assert_eq!(use_tool(session, "a", json!({"say": lines})), "\"heard\"");
    }
    assert_has(
        &use_tool(session, "a", json!({"say": [reply.replace("\"heard\"", "NaN")]})),
        "not valid JSON",
    );
}

#[test]
fn a_reloaded_rule_on_a_tools_arguments_applies_to_an_open_session() {
    let schema = json!({"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]});
    let project = super::with_tools(json!([{"name": "pay", "inputSchema": schema}]), "", "");
    let session = &mut super::wrap(&project, "my-tools");
    assert_has(&use_tool(session, "pay", json!({"n": 9})), "done");
    let rule = r#"@id("large") forbid (principal, action == my_tools::Action::"pay", resource) when { context.input.n > 5 };"#;
    project.write("policy.dw", project.read("policy.dw") + rule);
    crate::support::eventually("it applies", || {
        use_tool(session, "pay", json!({"n": 9})).contains("[policy: large]")
    });
    assert_has(&use_tool(session, "pay", json!({"n": 1})), "done");
    // Had the tools been forgotten, a call at that moment would have been refused as unlisted.
    assert_eq!(project.read("~/server/heard").matches("tools/list").count(), 1);
}
