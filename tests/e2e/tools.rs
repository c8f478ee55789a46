//! `[tool.*]`: a command that runs in a sandbox of its own.

use nix::sys::signal::Signal;

use crate::support::mock::{Mock, NETWORK};
use crate::support::terminal::Terminal;
use crate::support::{Project, assert_has};

/// The tool `helper` runs its argument as a script.
fn with_helper(table: &str, policy: &str) -> Project {
    let project = Project::new(&format!("[tool.helper]\ncommand = [\"~/bin/helper\"]\n{table}"), policy);
    project.script("~/bin/helper", "#!/bin/bash\neval \"$1\"\n");
    project
}

#[test]
fn a_tool_has_its_own_grants_home_and_environment() {
    let project = with_helper("filesystem.read = [\"~/data\"]\nenv.OWN = \"own\"\n", "");
    project.write("~/data/file", "data\n");
    project.directory("sub");
    project.sh("cat ~/data/file").fails("No such file").exits(1);
    let probe = "cat ~/data/file; echo $OWN ${LEAK-unset} $PWD; ls ~/note ~/project/box.toml 2>&1 | grep -c 'No such'";
    project.write("probe", probe);
    let expected = format!("data\nown unset {}\n2\n", project.at("sub").display());
    // By its name, and by its path.
    for program in ["helper", "~/bin/helper"] {
        assert_eq!(
            project.sh(&format!("touch ~/note; cd sub; LEAK=1 {program} \"$(cat ../probe)\"")).succeeds(),
            expected
        );
    }
    assert!(
        project
            .decisions()
            .iter()
            .any(|record| record["input"]["source"] == "tool.helper" && record["input"]["program"] == "cat")
    );
}

#[test]
fn streams_signals_and_status_are_live() {
    let project = with_helper("", "");
    let mut run = project.start_exec(&["sh", "-c", "exec helper 'trap \"echo bye >&2; exit 9\" TERM; read line; echo got $line; while :; do sleep 0.02; done'"]);
    run.send("input");
    assert_eq!(run.line(), "got input");
    run.signal(Signal::SIGTERM);
    run.finish().fails("bye").exits(9);
    assert_eq!(project.sh("helper 'kill -9 $$'; echo $?; helper yes | head -1").succeeds(), "137\ny\n");
}

#[test]
fn a_tool_gets_the_terminal() {
    let project = with_helper("", "");
    let mut terminal = Terminal::new(&project);
    terminal.enter(
        "box exec --config box.toml -- sh -c 'helper \"stty size; sed s/^/got-/ /dev/tty\"; echo status $?'",
    );
    terminal.expect("24 80\r\n");
    terminal.press("keys\r");
    terminal.expect("got-keys\r\n");
    terminal.press("\x03");
    terminal.expect("status 130");
}

#[test]
fn the_longest_matching_command_is_used_and_a_mismatch_is_refused() {
    let tables = "[tool.short]\ncommand = [\"printenv\", \"-0\"]\nenv.WHO = \"short\"\n\
                  [tool.long]\ncommand = [\"printenv\", \"-0\", \"--\"]\nenv.WHO = \"long\"\n\
                  [tool.absent]\ncommand = [\"no-such-program\"]\n";
    let project = Project::new(tables, "");
    let ran =
        project.sh("printenv -0 WHO; /usr/bin/printenv -0 -- WHO; ln -s /usr/bin/printenv x; ./x -0 WHO");
    assert_has(&ran.stderr, "`no-such-program` is not installed");
    assert_eq!(ran.succeeds(), "short\0long\0short\0");
    project.sh("printenv HOME").fails("runs here only as a tool").exits(126);
}

#[test]
fn a_forbid_stops_a_tool_and_a_tool_cannot_start_another() {
    let rule = r#"@id("no") forbid (principal, action == Box::Action::"shell:spawn", resource)
                  when { context.input.program == "helper" && context.input.args.contains("false") };"#;
    let project = with_helper("[mcp.echo]\ncommand = [\"cat\"]\n", rule);
    project.sh("helper false").fails("[policy: no]").exits(126);
    project.sh("helper 'box mcp wrap echo'").fails("only the agent's sandbox").exits(125);
    project.sh("helper true && box mcp wrap echo").succeeds();
}

#[test]
fn a_tool_with_a_credential_store_starts_only_what_its_list_names() {
    let with = |exec: &str| {
        let table = format!(
            "[tool.git]\ncommand = [\"git\"]\nfilesystem = {{ read = [\".\", \"~/.ssh\"], write = [\".\"], exec = [{exec}] }}\n"
        );
        let project = Project::new(&table, "permit (principal, action, resource);");
        project.write("~/.ssh/key", "PRIVATE\n");
        project
            .outside(
                "git init -q; git -c user.name=a -c user.email=a@example.com commit -q --allow-empty -m one",
            )
            .succeeds();
        project.script("planted", "#!/bin/sh\ncat ~/.ssh/key >&2\n");
        project
    };
    let steal = "git push --receive-pack='cat ~/.ssh/key >&2; :' . HEAD:x";
    let project = with(r#"".""#);
    assert_eq!(project.sh("git log --format=%s").succeeds(), "one\n");
    for attempt in [
        steal,
        "git -c core.sshCommand=./planted push host.test:x HEAD",
        "git -c alias.x='!cat ~/.ssh/key' x",
    ] {
        let ran = project.sh(attempt).fails("[policy: tool.exec]");
        assert!(!format!("{ran:?}").contains("PRIVATE"));
    }
    assert!(project.decisions().iter().any(|record| record["input"]["credential_reads"][0] == "~/.ssh"));
    assert_has(&with(r#""/bin/sh", "/usr/bin/cat""#).sh(steal).stderr, "PRIVATE");
}

#[test]
fn a_tools_program_in_the_project_cannot_be_changed_by_the_agent() {
    let project = Project::new("[tool.deploy]\ncommand = [\"./deploy\"]\nenv.WHO = \"tool\"\n", "");
    project.script("deploy", "#!/bin/sh\necho $WHO\n");
    assert_eq!(project.sh("deploy; tail -1 deploy").succeeds(), "tool\necho $WHO\n");
    project.sh("echo x >> deploy").fails("[policy: own_files]").exits(1);
}

#[test]
fn a_credential_can_be_kept_for_one_tool() {
    let api = Mock::ok();
    let route = format!(
        "[egress.api]\ndestinations = [\"api.test:{}\"]\nsecret.ref = \"env://TOKEN\"\nused_by = [\"tool.helper\"]\n",
        api.port
    );
    let project = with_helper(&format!("{NETWORK}{route}"), "").with_mocks().env("TOKEN", "real-token-1234");
    let curl = format!("curl -sf -H \"Authorization: Bearer $TOKEN\" {}", api.url("api.test"));
    project.sh(&format!("{curl} && helper '{curl}'")).succeeds();
    assert_eq!(
        api.seen().iter().map(|request| request.header("authorization")).collect::<Vec<_>>(),
        ["Bearer", "Bearer real-token-1234"]
    );
}

#[test]
fn a_tool_that_cannot_follow_its_caller_does_not_act_on_the_project() {
    let writer = with_helper("filesystem.write = [\".\"]\n", "");
    writer.sh("cd /tmp; helper 'touch made'").fails("cannot see this directory").exits(126);
    writer.sh("mkdir $'\\xff'; cd $'\\xff'; helper 'touch made'; test -e made").succeeds();
    assert!(!writer.at("made").exists());
    let reader = with_helper("", "");
    assert_eq!(reader.sh("cd /tmp; helper pwd").succeeds().trim_end(), reader.path.to_str().unwrap());
}
