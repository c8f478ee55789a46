//! `box mcp import`.

use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use super::{ECHO_SERVER, shell_in_server};
use crate::support::{Project, Running, assert_has};

const SECRETS: [&str; 5] = [
    "ghp_A1b2C3d4E5f6G7h8I9j0K1l2M3n4O5p6",
    "plain-password",
    "argument-secret",
    "postgres://ann:pw@db/main",
    "header-secret",
];

fn with_client() -> (Project, String) {
    let project = Project::empty();
    project.write("~/server/main.py", ECHO_SERVER);
    project.write("~/notes/todo.txt", "milk");
    let env = json!({"GITHUB_TOKEN": SECRETS[0], "DB_PASSWORD": SECRETS[1], "MODE": "fast \"é\"", "PORT": 80, "OTHER_KEY": "${OTHER}"});
    let args = json!([
        project.at("~/server/main.py"),
        project.at("~/notes"),
        "--api-key",
        SECRETS[2],
        SECRETS[3],
        "${workspaceFolder}",
        "/"
    ]);
    let servers = json!({
        "My Notes": {"command": "python3", "args": args, "env": env, "autoApprove": ["read"]},
        "remote": {"url": "https://mcp.example.com/v1", "headers": {"Authorization": format!("Bearer {}", SECRETS[4])}},
    });
    let text = format!("\u{feff}{:#}", json!({"theme": "dark", "mcpServers": servers})).replace('\n', "\r\n");
    project.write("~/client.json", &text);
    (project, text)
}

#[test]
fn an_imported_server_runs_from_its_new_entry_with_its_secrets_moved_out() {
    let (project, original) = with_client();
    let imported = project.run(&["mcp", "import", "../client.json"]);
    for part in ["real value of DB_PASSWORD", "/ is too broad", "is unchanged"] {
        assert_has(&imported.stderr, part);
    }
    let written = [&*imported.stdout, &imported.stderr, &project.read("box.toml")].concat();
    assert!(SECRETS.iter().all(|secret| !written.contains(secret)), "{written}");
    assert_has(&written, "destinations = [\"mcp.example.com/v1\"]");
    assert_eq!(project.read("~/client.json"), original);
    assert_eq!(project.outside("find ~/.config/box -type f -perm 600 | wc -l").succeeds(), "5\n");

    let entry = serde_json::from_str::<Value>(&imported.succeeds()).unwrap()["mcpServers"]["My Notes"].take();
    assert_eq!(
        [&entry["autoApprove"], &entry["env"]],
        [&json!(["read"]), &json!({"ARGUMENT_6": "${workspaceFolder}", "OTHER_KEY": "${OTHER}"})]
    );
    let mut command = project.command(entry["command"].as_str().unwrap());
    command.args(entry["args"].as_array().unwrap().iter().map(|word| word.as_str().unwrap()));
    let session = &mut Running::new(
        command.env("OTHER_KEY", "expanded").env("ARGUMENT_6", "the-folder").current_dir("/"),
    );
    let seen = shell_in_server(session, "cat ~/notes/todo.txt; env; tr '\\0' ' ' < /proc/$PPID/cmdline");
    for part in [
        "milk",
        " the-folder /",
        "GITHUB_TOKEN=ghp_",
        "MODE=fast \"é\"",
        "PORT=80",
        "OTHER_KEY=expanded",
        SECRETS[1],
        SECRETS[2],
        SECRETS[3],
    ] {
        assert_has(&seen, part);
    }
    assert!(!seen.contains(SECRETS[0]));
}

#[test]
fn the_clients_file_changes_only_on_request_with_a_backup() {
    let (project, original) = with_client();
    project.write("box.toml", "# Mine.\n[agent]\ncommand = [\"true\"]\n");
    project.run(&["mcp", "import", "../client.json"]).succeeds();
    let config = project.read("box.toml");
    assert_has(&config, "# Mine.\n[agent]");
    for _ in 0..2 {
        project.run(&["mcp", "import", "../client.json", "--write"]).succeeds();
    }
    assert_eq!((project.read("box.toml"), project.read("~/client.json.before-box")), (config, original));
    assert_eq!(
        project.at("~/client.json.before-box").metadata().unwrap().permissions().mode() & 0o777,
        0o600
    );
    let rewritten = project.read("~/client.json");
    assert!(
        rewritten.contains("\"theme\": \"dark\"")
            && rewritten.contains("\"wrap\"")
            && !rewritten.contains(SECRETS[1])
    );
    // Importing does not vouch for what was in the file before.
    project.run(&["run"]).fails("box trust").exits(125);
}

#[test]
fn each_name_of_the_loopback_becomes_the_hosts() {
    let project = Project::empty();
    let args =
        ["http://localhost:81/", "http://127.0.0.1:82/", "http://[::1]:83/", "http://localhost.test:84/"];
    project.write("~/client.json", json!({"mcpServers": {"a": {"command": "x", "args": args}}}).to_string());
    project.run(&["mcp", "import", "../client.json"]).succeeds();
    for host in ["host.box.internal:81", "host.box.internal:82", "host.box.internal:83", "localhost.test:84"]
    {
        assert_has(&project.read("box.toml"), &format!("\"{host}\""));
    }
}

#[test]
fn a_file_that_cannot_be_imported_changes_nothing() {
    let project = Project::empty();
    for (text, cause) in [
        ("{\"mcpServers\": {", "it is not JSON"),
        ("{}", "no `mcpServers`"),
        (r#"{"mcpServers": {"a": {"env": {"A_KEY": "long-secret"}}}}"#, "neither `command` nor `url`"),
        (r#"{"mcpServers": {"a": {"command": "x", "args": "long-secret"}}}"#, "wrong type"),
    ] {
        project.write("~/client.json", text);
        let refused = project.run(&["mcp", "import", "../client.json", "--write"]).fails(cause);
        assert!(!refused.stderr.contains("long-secret"));
        assert_eq!(project.outside("cd; find . -type f").succeeds(), "./client.json\n");
    }
}

#[test]
fn an_entry_that_cannot_be_imported_is_left_and_replaces_no_secret() {
    let project = Project::empty();
    project.write("~/key.json", "");
    let import = |token: &str| {
        let text = r#"{ // As VS Code saves it.
            "servers": {
                "work": {"command": "x", "args": [8080], "cwd": null, "env": {"MY_TOKEN": "TOKEN", "KEY_FILE": "~/key.json"}},
                "a-b": {"command": "x"}, "a_b": {"command": "y"}, "boxed": {"command": "docker", "args": ["run"]},
            }}"#;
        project.write("~/client.json", text.replace("\"TOKEN\"", &format!("{token:?}")));
        project.run(&["mcp", "import", "../client.json"])
    };
    let first = import("first-token");
    for part in ["`a_b` is left as it is", "`boxed` is left as it is", "has 2 servers"] {
        assert_has(&first.stderr, part);
    }
    assert!(!project.read("box.toml").contains("write"));
    let second = import("second-token");
    assert!(
        second.stderr.contains("another server named `work`") && !second.stdout.contains("work"),
        "{second:?}"
    );
    assert_eq!(project.outside("cat ~/.config/box/secrets/*/work/*").succeeds(), "first-token");
}
