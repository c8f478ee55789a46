//! What the box enforces on steps, and what carries from one to the next.

use serde_json::json;

use super::{AGENTS, parallel, save, states, status, step, step_of, with_steps, workflow};
use crate::approvals::with_guard;
use crate::history::{CUSTOMER_LABEL, NO_EGRESS, THREE_POSTS, labelled};
use crate::support::mock::{Mock, NETWORK};
use crate::support::terminal::Terminal;
use crate::support::{Project, assert_has};

fn with_customers(config: &str, policy: &str) -> Project {
    let project = labelled("");
    project.configure(&format!("{config}{NETWORK}{CUSTOMER_LABEL}{AGENTS}"), policy);
    project
}

#[test]
fn a_read_only_step_changes_nothing_by_any_grant_permit_tool_or_server() {
    let tables = r#"
        [tool.tee]
        command = ["tee"]
        filesystem = { read = ["."], write = ["."] }
        [mcp.scribe]
        command = ["sh", "-c", "echo x > by-server"]
        filesystem = { read = ["."], write = ["."] }
    "#;
    let permit = r#"permit (principal, action == Box::Action::"fs:write", resource) when { context.input.path like "~/permitted/*" };"#;
    let project = Project::new(&format!("{AGENTS}{tables}"), permit);
    project
        .outside("git init -q; mkdir ~/permitted ~/flagged; for f in edited gone moved mode; do echo kept > $f; done")
        .succeeds();
    let script = format!(
        "cat edited; echo scratch > $HOME/own && cat $HOME/own
         echo x >> edited; rm -f gone; mv moved away; chmod +x mode; mkdir new; ln -s edited link
         ln mode $HOME/hard && echo x >> $HOME/hard; (echo x >> /proc/self/fd/3) 3< edited; git config a.b c
         echo x > {0}/permitted/a; echo x > {0}/flagged/a; tee by-tool < /dev/null; sleep 1 | box mcp wrap scribe; true",
        project.home.display()
    );
    let look = || {
        project
            .outside("find . ~/permitted ~/flagged -mindepth 1 -not -path './.box*' -printf '%p %m %s\n'")
            .succeeds()
    };
    let before = look();

    save(&project, &[step_of("reader", "a", &script)]);
    let ran = workflow(&project, "run w --write ../flagged");
    assert_has(
        &ran.stderr,
        "'~/project/edited' [policy: workflow.read_only]: This step of the workflow is read-only.",
    );
    assert_eq!([ran.succeeds(), look()], ["kept\nscratch\n", &before]);
    let run = status(&project)["steps"][0]["run"].as_str().unwrap().to_owned();
    let denied = project.run(&["log", "--config", "box.toml", "--denied", "--run", &run]).succeeds();
    ["by-tool", "by-server", "permitted/a", "flagged/a"].iter().for_each(|path| assert_has(&denied, path));
    assert_eq!(project.run(&["policy", "replay", "--config", "box.toml", "--json"]).succeeds(), "");

    save(&project, &[step("a", &script)]);
    workflow(&project, "run w --write ../flagged").succeeds();
    let after = look();
    for made in [
        "edited 644 9",
        "away",
        "mode 755",
        "new",
        "link",
        "permitted/a",
        "flagged/a",
        "by-tool",
        "by-server",
    ] {
        assert_has(&after, made);
    }
    assert!(!after.contains("gone"));
}

#[test]
fn a_policy_that_only_logs_does_not_lift_read_only() {
    let project =
        with_steps(&[step_of("reader", "a", "touch by-reader; true"), step("b", "touch by-writer")]);
    let config = project.read("box.toml");
    project.write(
        "box.toml",
        config.replace("\"policy.dw\"", "{ source = \"policy.dw\", enforcement = \"log_only\" }"),
    );
    assert_has(&workflow(&project, "run w").stderr, "the policy is `log_only`");
    assert_eq!(project.outside("ls by-*").succeeds(), "by-writer\n");
}

#[test]
fn each_step_is_a_fresh_sandbox() {
    let scratch = "${TMPDIR:-/tmp}/note";
    let steps = [
        step("a", &format!("echo x > {scratch}; cat {scratch}")),
        step("b", &format!("echo {{{{a.output}}}}; cat {scratch}; true")),
    ];
    let ran = workflow(&with_steps(&steps), "run w");
    assert_has(&ran.stderr, "note: No such file or directory");
    assert_eq!(ran.succeeds(), "x\n");
}

#[test]
fn a_step_that_reads_labelled_data_stops_a_later_steps_http() {
    let (project, api) = (with_customers("", NO_EGRESS), Mock::ok());
    let curl = format!("curl -sS {}/", api.url("api.test"));
    let steps = [
        step_of("reader", "harmless", "cat public.txt"),
        step("before", &curl),
        parallel("all", &[step_of("reader", "labelled", "cat customer-data/list.csv"), step("idle", "")]),
        step("after", &curl),
        step_of("echo", "both", "{{before.output}} | {{after.output}}"),
    ];
    save(&project, &steps);
    let output = workflow(&project, "run w").succeeds();
    assert!(output.starts_with("ok | "), "{output}");
    assert_has(&output, "[policy: no_egress_after_customer_data]");
    assert_eq!((api.connections(), api.seen().len()), (1, 1));
}

#[test]
fn a_budget_holds_across_steps_and_branches() {
    let (project, api) = (with_customers("", THREE_POSTS), Mock::ok());
    let post = |id| {
        step(
            id,
            &format!(
                "curl -so /dev/null -w '%{{http_code}}' -d hi {}/api/chat.postMessage",
                api.url("api.test")
            ),
        )
    };
    save(&project, &[post("first"), parallel("all", &["a", "b", "c", "d", "e"].map(post))]);
    let output = workflow(&project, "run w").succeeds();
    assert_eq!((output.matches("200").count(), output.matches("403").count(), api.seen().len()), (2, 3, 3));
}

#[test]
fn an_artifact_is_a_path_that_only_a_sandbox_opens() {
    let project = with_customers("deny = [\"hidden.txt\"]\n", NO_EGRESS);
    ["hidden.txt", "~/outside.txt"].iter().for_each(|path| project.write(path, "hunter2"));
    let mut maker = step(
        "make",
        &format!("echo the plan > {{{{artifacts.plan}}}}; ln -s {}/outside.txt link", project.home.display()),
    );
    maker["artifacts"] =
        json!({"plan": "plan.md", "link": "link", "hidden": "hidden.txt", "data": "customer-data/list.csv"});
    let reader = "echo {{artifacts.plan}}; cat {{artifacts.plan}} {{artifacts.link}} {{artifacts.hidden}} {{artifacts.data}}; true";
    save(&project, &[maker, step_of("reader", "use", reader)]);
    let ran = workflow(&project, "run w");
    assert!(!ran.stderr.contains("hunter2"));
    assert_eq!(ran.succeeds(), format!("{}\nthe plan\nid,plan\n7,basic\n", project.at("plan.md").display()));
    assert!(project.verdicts("fs:read").contains(&"permit ~/project/customer-data/list.csv".into()));
}

#[test]
fn a_sandbox_cannot_see_a_runs_state_and_a_found_file_declares_no_agent() {
    let project = with_steps(&[step("a", "true")]);
    workflow(&project, "run w").succeeds();
    let look = format!("ls {}/private/workflows/*/journal", project.box_dir().display());
    project.outside(&look).succeeds();
    project.sh(&look).fails("No such file").exits(2);

    let run = || project.run(&["workflow", "run", "w"]);
    run().fails("Ignored: `workflow`").fails("there is no agent `sh`").exits(125);
    project.run(&["trust", "--yes"]).succeeds();
    run().succeeds();
}

#[test]
fn text_from_a_recipe_or_a_step_stays_text_on_a_terminal() {
    let project = Project::new(AGENTS, "");
    let evil = "\x1b]0;title\x07";
    let script = "printf '\\033[2Jout\\n'; printf '\\033[2J\\rerr\\nbox: completed\\n' >&2";
    let recipe = json!({"description": evil, "inputs": {"task": evil}, "steps": [step("a", script)]});
    project.write(".box/workflows/w.workflow.json", recipe.to_string());
    project.write(&format!(".box/workflows/{evil}.workflow.yaml"), format!("steps: [{{type: \"{evil}\"}}]"));
    let mut terminal = Terminal::new(&project);
    terminal.enter("for c in list validate 'run w' 'status w'; do box workflow --config box.toml $c; done");
    let mut shown = terminal.expect("box: input task (\\u{1b}]0;title\\u{7}): ");
    terminal.press("anything\r");
    shown += &terminal.expect("ready> ");
    assert!(!shown.contains(['\x1b', '\x07']), "{shown:?}");
    assert_has(&shown, "box: a | \\u{1b}[2J\\rerr\r\nbox: a | box: completed");
    assert_eq!(shown.matches("\\u{1b}[2Jout").count(), 2, "{shown}");
}

#[test]
fn a_steps_question_is_put_on_the_terminal_while_other_branches_go_on() {
    let project = with_guard(AGENTS, "");
    let asker = step("a", "echo > guarded/allowed; echo > guarded/refused; true");
    save(&project, &[parallel("all", &[asker, step("b", "until [ -e go ]; do sleep 0.01; done")])]);
    let mut terminal = Terminal::new(&project);
    let settings = terminal.settings();
    terminal.enter("box workflow run w --config box.toml > output");
    terminal.await_screen("guarded/allowed");
    project.write("go", "");
    crate::support::eventually("the other branch ends", || {
        states(&project) == "running: a running, b completed"
    });
    for (file, answer) in [("guarded/allowed", "y\r"), ("guarded/refused", "n\r")] {
        terminal.await_screen(file);
        assert!(!terminal.await_screen("Your answer, then Enter: ").contains("completed"));
        terminal.press(answer);
    }
    assert_has(&terminal.await_screen("box: completed"), "b: completed");
    terminal.expect("ready> ");
    assert_eq!(terminal.settings(), settings);
    assert_eq!(project.outside("ls guarded; cat output").succeeds(), "allowed\ndeep\n\n\n\n");
}
