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
    let probe = "cat ~/project/granted; echo $API_TOKEN; touch ~/.box-package/x; curl -s https://pypi.org/simple/server/";
    for server in ["npx -y @scope/server@1", "uvx --python /usr/bin/python3 server"] {
        let seen = run_in(&mut start(server), probe);
        for part in ["granted\nreal\n", "Read-only file system", "[default-deny]", "argument"] {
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
