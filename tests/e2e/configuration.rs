//! Loading `box.toml` and `policy.dw`: a mistake gives its file, line, cause and fix, and nothing starts.

use crate::support::{PERMIT_PROGRAMS, Project, assert_has};

#[track_caller]
fn assert_refused(project: &Project, place: &str, cause: &str, fix: &str) {
    let ran = project.run(&["exec", "--config", "box.toml", "--write", ".", "--", "touch", "started"]);
    let (message, remedy) = ran.stderr.split_once("  fix: ").unwrap_or_else(|| panic!("no fix: {ran:?}"));
    assert_has(message, place);
    assert_has(message, cause);
    assert_has(remedy, fix);
    ran.exits(125);
    assert!(!project.at("started").exists());
}

#[test]
fn mistakes_in_the_configuration_are_located() {
    let route = "[egress.a]\ndestinations = [\"a.test\"]\n";
    let project = Project::empty();
    for (config, line, cause, fix) in [
        ("[agent]\ncomand = [\"x\"]", 2, "unknown key `comand`", "`command`"),
        ("\n\n[agent.filesystem]\nwirte = []", 4, "unknown key `wirte`", "`write`"),
        ("[netwrok]", 1, "unknown key `netwrok`", "`network`"),
        ("[agent]\ncommand = \"x\"", 2, "expected a sequence", "brackets"),
        ("[agent]\ncommand = [\"x\", \"--out=${HOME}/a\"]", 2, "nothing expands `${HOME}`", "its value"),
        ("name = \"a\"\nname = \"b\"", 2, "duplicate key", "keep one"),
        ("name = \"a", 1, "string", "correct it"),
        ("name = \"a/b\"", 1, "not a valid name", "A-Z"),
        ("\npolicy = \"absent.dw\"", 2, "absent.dw does not exist", "create it"),
        ("box_dir = \"~\"", 1, "`box_dir` holds", "its own"),
        ("[agent.filesystem]\nread = [\n  \"absent\"]", 3, "cannot grant", "create it"),
        ("[agent.filesystem]\nwrite = [\"~\"]", 2, "too broad", "inside it"),
        ("[agent.filesystem]\nread = [\"/\"]", 2, "too broad", "inside it"),
        ("[agent.filesystem]\nread_file = [\".\"]", 2, "it is a directory", "`read`"),
        ("[agent.filesystem]\ndeny = [\"a/[\"]", 2, "unclosed", "`*`"),
        ("[agent.env]\nSSL_CERT_FILE = \"x\"", 2, "box sets SSL_CERT_FILE itself", "remove it"),
        ("[network]\nmode = \"opne\"", 2, "unknown value", "\"open\""),
        ("[network]\nallow = [\"https://a.test\"]", 2, "not a host pattern", "no scheme"),
        ("[labels]\n\"my-label\" = []", 2, "could not name this label", "letters"),
        ("[mcp.a]\ntype = \"stdio\"", 1, "no command", "add `command`"),
        ("\n[gateway]\nupgrade_http = []", 2, "`gateway` is not implemented", "remove it"),
        (
            "[telemetry.a]\nkind = \"file\"\ndestination = \"a.jsonl\"",
            3,
            "not a whole path",
            "start it with /",
        ),
        (
            "[telemetry.a]\nkind = \"otlp\"\ndestination = \"http://a.test\"\nsecret.ref = \"env://A\"",
            3,
            "could be read",
            "https://",
        ),
        ("[limits]\nprocesses = 0", 2, "nothing could run", "1 or more"),
        ("[containment]\nmode = \"none\"", 2, "unknown value", "\"landlock\""),
        ("[network]\npublish = [70000]", 2, "not a port", "from 1 to 65535"),
        ("[[agent.ingress]]\nlisten = \"0.0.0.0:80\"\nworkload_port = 80", 2, "loopback", "127.0.0.1"),
        (&format!("{route}secret.ref = \"file://~/key\""), 3, "has no variable", "`secret.env`"),
        (&format!("{route}secret.ref = \"cmd://a | b\""), 3, "no shell", "sh -c"),
        (&format!("{route}secret.ref = \"aws://\"\nsecret.env = \"A\""), 4, "only `secret.ref`", "remove it"),
        (
            &format!("{route}secret.ref = \"env://A\"\nsecret.param = \"k\""),
            4,
            "another `secret.placement`",
            "remove it",
        ),
        (
            &format!("{route}secret.ref = \"env://A\"\nsecret.header = \"Host\""),
            4,
            "cannot be sent",
            "X-Api-Key",
        ),
        (
            &format!("{route}secret.ref = \"env://A\"\n[network]\npassthrough = [\"*.test\"]"),
            5,
            "without interception",
            "remove the host",
        ),
        (route, 1, "missing field `secret`", "add `secret`"),
        (&format!("{route}secret.ref = \"env://ABSENT\""), 3, "ABSENT is not set", "export ABSENT"),
        (&format!("{route}secret.ref = \"env://A\"\nused_by = [\"mcp.b\"]"), 4, "no such table", "agent"),
        (
            &format!(
                "{route}secret.ref = \"env://A\"\n[egress.b]\ndestinations = [\"*.test/x\"]\nsecret.ref = \"env://B\""
            ),
            5,
            "overlaps",
            "one credential",
        ),
    ] {
        project.write("box.toml", config);
        assert_refused(&project, &format!("box.toml:{line}:"), cause, fix);
    }
}

#[test]
fn a_script_in_a_command_keeps_its_variables() {
    let project =
        Project::new("[agent]\ncommand = [\"sh\", \"-c\", \"echo ${WORD}\"]\nenv.WORD = \"kept\"\n", "");
    assert_eq!(project.run(&["run", "--config", "box.toml"]).succeeds(), "kept\n");
}

#[test]
fn a_literal_secret_is_refused_without_being_shown() {
    let project =
        Project::new("[egress.a]\ndestinations = [\"a.test\"]\nsecret.ref = \"hunter2-hunter2\"\n", "");
    assert!(!project.sh("true").fails("must name where the secret is").stderr.contains("hunter2"));
}

#[test]
fn mistakes_in_the_policy_are_located() {
    let project = Project::new("", "");
    let on = |action: &str, rest: &str| {
        format!("forbid (principal, action == Box::Action::\"{action}\", resource)\n{rest};")
    };
    let home = project.home.display();
    project.outside("mkdir real; ln -s real link").succeeds();
    for (policy, line, cause, fix) in [
        (on("fs:read", "when { context.input.path == }"), 3, "", ""),
        (on("fs:read", "when { context.input.paht == \"/a\" }"), 3, "paht", "path"),
        (on("fs:raed", ""), 2, "fs:raed", ""),
        (on("fs:read", "when { context.input.labels.customer }"), 3, "customer", ""),
        (
            on("fs:read", "when temporal { formerly within 31d Box::Action::\"fs:read\"::response{} }"),
            3,
            "30d",
            "",
        ),
        (
            format!("@id(\"a\") {0}\n// ; @id(\"a\")\n@id(\"a\") {0}", on("mcp:call", "")),
            5,
            "duplicate @id \"a\"",
            "its own @id",
        ),
        (
            on("fs:read", "when { context.input.path like \"~/project/link/a*\" }"),
            3,
            "through a link",
            "\"~/project/real/a\"",
        ),
        (
            on("fs:read", "when { context.input.path like \"~/project/./*\" }"),
            3,
            "can never match",
            "plain path",
        ),
        (on("shell:spawn", "when { context.input.program == \"/bin/rm\" }"), 3, "base name", "program_path"),
        (on("http:request", "when { context.input.method == \"post\" }"), 3, "capitals", "POST"),
        (on("http:request", "when { context.input.path == \"api\" }"), 3, "slash", "/api"),
        (on("net:connect", "when { context.input.host == \"a.test:80\" }"), 3, "port", "separately"),
        (on("fs:other", ""), 2, "cannot be enforced", "`fs:read`"),
        (
            on("fs:read", "when { context.input.operation == Box::FsReadOperation::\"read_metadata\" }"),
            2,
            "cannot be enforced",
            "`read_content`",
        ),
        (
            on(
                "mcp:call",
                "when temporal { formerly within 1h Box::Action::\"fs:read\"::response{ input.operation: Box::FsReadOperation::\"read_link\" } }",
            ),
            2,
            "cannot be enforced",
            "`read_content`",
        ),
        (
            on("http:request", "when { context has output && context.output.status == 200 }"),
            2,
            "cannot be enforced",
            "`::response`",
        ),
        (
            on("fs:read", &format!("when {{ context.input.path like \"{home}/a/*\" }}")),
            3,
            "can never match",
            "\"~/a/*\"",
        ),
        (on("fs:read", "when { context.input.path == \".env\" }"), 3, "paths are absolute", "`*/`"),
        (on("net:connect", "when { context.input.host == \"API.test\" }"), 3, "lowercase", "\"api.test\""),
        (
            on("fs:read", &format!("when {{ {}true{} }}", "(".repeat(5000), ")".repeat(5000))),
            3,
            "limit of 64 levels",
            "split it",
        ),
    ] {
        project.configure("", &policy);
        assert_refused(&project, &format!("policy.dw:{line}:"), cause, fix);
    }
}

#[test]
fn the_longest_rule_that_is_accepted_is_enforced() {
    let tests: Vec<_> = (0..400).map(|n| format!("context.input.program == \"p{n}\"")).collect();
    let rule = format!(
        "@id(\"long\") forbid (principal, action == Box::Action::\"shell:spawn\", resource) when {{ {} || context.input.program == \"ls\" }};",
        tests.join(" || ")
    );
    let project = Project::new("", &rule);
    project.exec(&["ls"]).fails("[policy: long]").exits(126);
    project.exec(&["true"]).succeeds();
}

#[test]
fn a_rule_that_fails_to_evaluate_denies() {
    let rule = r#"forbid (principal, action == Box::Action::"shell:spawn", resource)
                  when { context.input.arg_count * 9223372036854775807 < 0 };"#;
    let project = Project::new("", rule);
    project.exec(&["echo", "one"]).succeeds();
    project.exec(&["echo", "one", "two"]).fails("because the request could not be evaluated").exits(126);
}

#[test]
fn files_as_windows_saves_them_mean_the_same() {
    let project = Project::empty();
    project.write("données/clé", "x");
    let config = "policy = \"policy.dw\"\n[agent.filesystem]\nread = [\".\"]\n";
    let policy = format!(
        "// a comment\n{PERMIT_PROGRAMS}@id(\"é\")\nforbid (principal, action == Box::Action::\"fs:read\", resource)\nwhen {{ context.input.path like \"*/clé\" }};\n"
    );
    for (path, text) in [("box.toml", config), ("policy.dw", &policy)] {
        project.write(path, format!("\u{feff}{}", text.replace('\n', "\r\n")));
    }
    project.sh("cat box.toml && cat données/clé").fails("'~/project/données/clé' [policy: é].").exits(1);

    project.write("box.toml", [0xff, 0xfe, b'n', 0]);
    assert_refused(&project, "box.toml", "not UTF-8", "save it as UTF-8");
    project.write("box.toml", "#".repeat((1 << 20) + 1));
    assert_refused(&project, "box.toml", "limit of 1 MiB", "shorten it");
}

#[test]
fn a_strands_box_file_loads() {
    let project = Project::empty();
    project.write("readme", "hello\n");
    let (home, path) = (project.home.display(), project.path.display());
    project.write(
        "~/conf/policy.dw",
        r#"
        permit (principal, action == Box::Action::"shell:exec", resource);
        permit (principal, action == Box::Action::"fs:read", resource)
        when { context.input.path == "~/project" || context.input.path like "~/project/*" };"#,
    );
    project.write(
        "~/conf/box.toml",
        format!(
            r#"
        name = "demo"
        box_dir = "{home}/demo-box"
        monty = false
        policy = {{ source = "policy.dw", enforcement = "enforce" }}
        limits.shell.timeout = 30
        [agent]
        command = ["/bin/sh", "-c"]
        workspace = "{path}""#
        ),
    );
    let ran = project.run(&["run", "--config", "../conf/box.toml", "--", "ls; cat readme"]);
    assert_has(&ran.stderr, "box.toml:4:9: `monty` has no meaning here");
    assert_eq!(ran.succeeds(), "readme\nhello\n");
    assert_eq!(project.run(&["run", "--quiet", "--config", "../conf/box.toml", "--", "true"]).stderr, "");
}

#[test]
fn with_no_file_the_workspace_is_granted_and_nothing_else() {
    let project = Project::empty();
    project.run(&["run", "--", "sh", "-c", "git init -q && echo x > made"]).succeeds();
    assert_eq!(project.read("made"), "x\n");
    project.run(&["run", "--", "sh", "-c", "echo x > box.toml"]).fails("[policy: own_files]").exits(2);
    assert_has(&project.run(&["run", "--", "curl", "-s", "https://api.test/"]).succeeds(), "nobody to ask");
    project.outside("cd ~; box run -- true").fails("holds your home").exits(125);
}

#[test]
fn grants_may_be_links_nested_or_repeated() {
    let project = Project::empty();
    project.write("~/real/sub/file", "x\n");
    project.outside("ln -s real ~/link").succeeds();
    project.write("box.toml", "[agent.filesystem]\nread = [\"~/link\", \"../link/sub\", \"~/link\"]\nwrite = [\"~/link/sub\"]\nexec = [\"/usr\"]");
    assert_eq!(project.sh("echo y >> ~/link/sub/file; cat ~/real/sub/file").succeeds(), "x\ny\n");
    project.sh("touch ~/link/new").fails("[policy: read_only]").exits(1);
}

#[test]
fn each_list_grants_what_it_says() {
    let project = Project::empty();
    for path in ["listed/f", "stated/f", "dropbox/f", "one", "two", "work/keep/f", "work/a.pem", "work/free"]
    {
        project.write(path, "x\n");
    }
    project.write(
        "box.toml",
        r#"
        [agent.filesystem]
        exec = ["/usr"]
        list = ["listed"]
        metadata = ["stated"]
        read = ["work"]
        write = ["dropbox", "work"]
        read_file = ["one"]
        write_file = ["two"]
        deny = ["**/*.pem"]
        deny_write = ["work/keep"]"#,
    );
    project.sh("ls listed && stat stated/f && echo y > dropbox/new && cat one work/keep/f && echo y > two && rm work/free").succeeds();
    assert_has(
        &project.run(&["run", "--config", "box.toml", "--", "true"]).stderr,
        "can read /usr, ~/project/one; can list ~/project/listed; can stat ~/project/stated\n",
    );
    for refused in [
        "cat listed/f",
        "ls stated",
        "cat dropbox/f",
        "echo y > one",
        "cat two",
        "cat work/a.pem",
        "touch work/b.pem",
        "rm work/keep/f",
        "mv work/keep work/k",
    ] {
        let _ = project.sh(refused).fails("policy denied this operation");
    }
}
