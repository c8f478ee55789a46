//! Finding, checking and listing recipes, and giving them their inputs.

use serde_json::{Value, json};

use super::{AGENTS, save, step, step_of, workflow};
use crate::support::terminal::Terminal;
use crate::support::{Project, assert_has};

fn saying(text: &str) -> String {
    json!({"description": text, "steps": [step_of("echo", "a", text)]}).to_string()
}

#[test]
fn the_first_recipe_of_a_name_is_used_and_the_others_get_a_notice() {
    let project = Project::new(AGENTS, "");
    let paths = [
        "~/.config/box/workflows/investigate.workflow.json",
        ".kiro/workflows/investigate.workflow.json",
        ".box/workflows/investigate.workflow.yml",
        ".box/workflows/investigate.workflow.yaml",
        ".box/workflows/investigate.workflow.json",
    ];
    let mut passed_over = "the built-in investigate".to_owned();
    for path in paths {
        project.write(path, saying(path));
        let (ran, whole) = (workflow(&project, "run investigate"), project.at(path).display().to_string());
        assert_has(&ran.stderr, &format!("notice: {whole} is used in place of {passed_over}\n"));
        assert_eq!(ran.succeeds().trim(), path);
        passed_over = whole;
    }
    assert_eq!(workflow(&project, &format!("run {}", paths[1])).succeeds().trim(), paths[1]);
    workflow(&project, "run investigat").fails("use one of: investigate, plan-and-implement").exits(125);
}

#[test]
fn an_invalid_recipe_is_reported_and_never_replaced() {
    let project = Project::new(AGENTS, "");
    project.write(".box/workflows/investigate.workflow.yaml", saying("valid"));
    project.write("~/elsewhere.json", saying("outside"));
    assert_eq!(workflow(&project, "run investigate").succeeds(), "valid\n");
    for (make, error) in [
        ("echo '{\"steps\": [}' >", "investigate.workflow.json:1:12: it is not JSON"),
        ("head -c 1048577 /dev/zero >", "larger than the limit of 1 MiB"),
        ("printf '\\377\\376{\\0' >", "it is not UTF-8"),
        ("ln -s nowhere", "a link in the project leads to it"),
        ("mkfifo", "not a regular file"),
        ("ln -s ~/elsewhere.json", "a link in the project leads to it"),
    ] {
        project
            .outside(&format!("f=.box/workflows/investigate.workflow.json; rm -f $f; {make} $f"))
            .succeeds();
        workflow(&project, "run investigate").fails(error).exits(125);
        workflow(&project, "validate investigate").fails(error).exits(1);
        let listed = workflow(&project, "list --json").succeeds();
        let listed: Vec<Value> = listed.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        assert_has(listed[0]["error"].as_str().unwrap(), error);
        assert_eq!((&listed[1]["name"], &listed[1]["error"]), (&json!("plan-and-implement"), &Value::Null));
    }
    let ran = workflow(&project, "validate");
    assert_eq!((ran.status, &*ran.stdout), (Some(1), "the built-in plan-and-implement is valid: 2 steps\n"));
}

#[test]
fn no_link_leads_a_recipe_to_a_hidden_file() {
    let project = Project::new(&format!("deny = [\"hidden\"]\n{AGENTS}"), "");
    project.write("hidden/k.workflow.json", saying("for nobody"));
    project.directory(".box/workflows");
    let links = "mkdir .kiro; ln -s ../hidden .kiro/workflows; ln -s hidden/k.workflow.json named.workflow.json; \
                 ln -s ../../hidden/k.workflow.json .box/workflows/b.workflow.json";
    project.outside(links).succeeds();
    for recipe in ["b", "k", "./named.workflow.json"] {
        let ran = workflow(&project, &format!("run {recipe}")).fails("a link in the project leads to it");
        assert!(!format!("{ran:?}").contains("for nobody"));
    }
    assert_eq!(workflow(&project, "run hidden/k.workflow.json").succeeds(), "for nobody\n");
}

#[test]
fn a_mistake_anywhere_is_reported_with_its_place_before_anything_runs() {
    let project = Project::new(AGENTS, "");
    let first = "steps:\n  - {type: step, id: a, agent: sh, prompt: touch made}\n  - ";
    for (second, error) in [
        ("{type: step, id: b, agent: sh, prompt: 'x {{nope}}'}", "3:47: `{{nope}}` is not a declared input"),
        ("{type: step, id: a, agent: sh, prompt: x}", "3:22: duplicate id `a`"),
        ("{type: watch, id: b, handler: command}", "3:12: unsupported node type `watch`"),
        ("{type: step, id: b, agent: bash, prompt: x}", "3:32: there is no agent `bash`"),
        ("{type: step, id: b, agent: reader, read_only: false}", "3:40: unsupported key `read_only`"),
    ] {
        project.write(".box/workflows/w.workflow.yaml", format!("{first}{second}\n"));
        workflow(&project, "run w").fails(&format!("w.workflow.yaml:{error}")).fails(second).exits(125);
    }
    save(&project, &[step("a", "touch made")]);
    project.write("policy.dw", "forbid (");
    workflow(&project, "run w --detach").fails("policy.dw:1:").exits(125);
    assert!(!project.at("made").exists() && workflow(&project, "status").succeeds().is_empty());
    project.configure(AGENTS, "");
    workflow(&project, "run w").succeeds();
    assert!(project.at("made").exists());
}

#[test]
fn a_recipe_as_kiro_or_windows_saves_it_runs() {
    let project = Project::new(AGENTS, "");
    let yaml = "---\n# A comment\nname: w\nmodelId: auto\ninputs:\n  task: prompt\nsteps:\n  - type: step\n    id: a\n    agent: reader\n    \
                artifacts: {plan: plan.md}\n    prompt: |\n      echo café\n      echo {{task}}\n";
    let json = "{\n\t\"modelId\": \"auto\", \"inputs\": {\"task\": \"prompt\"},\n\t\"steps\": [{\"type\": \"step\", \"id\": \"a\", \
                \"agent\": \"reader\", \"artifacts\": {\"plan\": \"plan.md\"}, \"prompt\": \"echo caf\\u00e9\\necho {{task}}\"},]\n}\n";
    for (ending, text) in [("yaml", yaml), ("json", json)] {
        project.write(
            &format!(".kiro/workflows/w.workflow.{ending}"),
            format!("\u{feff}{}", text.replace('\n', "\r\n")),
        );
        let ran = workflow(&project, "run w task=open");
        assert_has(&ran.stderr, "`modelId` has no meaning here");
        assert_has(&ran.stderr, "`a` is read-only, so it cannot write an artifact");
        assert_eq!(ran.succeeds(), "café\nopen\n");
    }
}

#[test]
fn a_missing_input_is_asked_for_on_a_terminal_and_is_an_error_elsewhere() {
    let project = Project::new(AGENTS, "");
    let recipe = "inputs: {what: the thing, who: , where: string}\n\
                  steps: [{type: step, id: a, agent: echo, prompt: '{{what}}/{{who}}/{{where}}'}]";
    project.write(".box/workflows/w.workflow.yaml", recipe);
    assert_has(&workflow(&project, "list").succeeds(), "w what=… who=… where=…");
    for (words, error) in [
        ("where=here", "add what=VALUE who=VALUE\n"),
        ("whom=x", "the recipe has no input `whom`"),
        ("what=a flag", "`flag` is not KEY=VALUE"),
        ("who=a who=b", "`who` is given twice"),
    ] {
        workflow(&project, &format!("run w {words}")).fails(error).exits(125);
    }
    let mut terminal = Terminal::new(&project);
    terminal.enter("box workflow run w where=here --config box.toml");
    for (question, answer) in [("input what (the thing): ", "a flag\r"), ("input who: ", "me\r")] {
        terminal.expect(question);
        terminal.press(answer);
    }
    assert_has(&terminal.expect("a flag/me/here\r\n"), "box: a: started (echo)");
}
