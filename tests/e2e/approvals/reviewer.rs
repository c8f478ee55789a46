//! `approvals.reviewer`.

use serde_json::{Value, json};

use super::{WAIT, answer, await_question, question, with_guard};
use crate::policy::forbid;
use crate::support::mock::{Mock, NETWORK, reply};
use crate::support::{Project, assert_has};

const KEY: &str = "sk-review-Zq5f2b8c91Lm7Xw3Rt";

/// It acts on the name of the file that it is asked about.
const SCRIPT: &str = r#"#!/bin/sh
case=$(tee -a ~/cases); echo >> ~/cases; env > ~/environment
case $(echo "$case" | python3 -c 'import json, sys; print(json.load(sys.stdin)["request"]["subject"])') in
  *yes*) echo '{"verdict": "allow", "reason": "it is harmless"}' ;;
  *refuse*) echo 'deny: it is not' ;;
  *crash*) echo allow; exit 1 ;;
  *slow*) sleep 5; echo allow ;;
  *garbled*) echo 'I would allow it' ;;
  *) echo unsure ;;
esac
"#;

fn reviewed(config: &str, policy: &str) -> Project {
    let table = "\n[approvals.reviewer]\ncommand = [\"~/bin/review\"]\ntimeout = \"3s\"\n";
    let project = with_guard(&format!("{config}{table}"), policy);
    project.script("~/bin/review", SCRIPT);
    project
}

fn reviews(project: &Project) -> Vec<String> {
    let records = project.decisions().into_iter().filter(|record| record["action"] == "approval:reviewer");
    records.map(|record| format!("{} {}", record["answer"], record["reason"]).replace('"', "")).collect()
}

#[test]
fn a_command_answers_headless_and_each_fault_is_unsure() {
    let project = reviewed("", "");
    project.sh(": > guarded/yes").succeeds();
    let _ = project.sh(": > guarded/refuse").fails("The reviewer denied it: it is not");
    for name in ["crash", "slow", "garbled", "other"] {
        let _ = project.sh(&format!(": > guarded/{name}")).fails("nobody to ask");
    }
    let reviews = reviews(&project);
    assert_eq!(reviews[..2], ["allow it is harmless", "deny it is not"]);
    assert_eq!(reviews.iter().filter(|review| review.starts_with("unsure")).count(), 4, "{reviews:?}");
    assert_eq!(project.outside("ls guarded").succeeds(), "deep\nyes\n");
}

#[test]
fn unsure_goes_to_the_person_and_so_does_what_is_for_a_human() {
    let human =
        question("human", "fs:write", "input.path like \"*/yes-human\"").replace("@ask", "@ask(\"human\")");
    let project = reviewed(
        WAIT,
        &(human + &*forbid("no", "fs:write", "when { context.input.path like \"*/yes-never\" }")),
    );
    let _ = project.sh(": > guarded/yes-never").fails("[policy: no]");
    let run = project.start_exec(&["sh", "-c", ": > guarded/yes-human"]);
    assert_eq!(answer(&project, "")["human"], true);
    run.finish().succeeds();
    assert!(!project.at("~/cases").exists());
    let run = project.start_exec(&["sh", "-c", ": > guarded/garbled"]);
    assert_has(await_question(&project)["review"].as_str().unwrap(), "malformed");
    answer(&project, "");
    run.finish().succeeds();
}

#[test]
fn it_gets_the_action_and_the_recent_past_but_no_secret() {
    let api = Mock::ok();
    let route = format!(
        "[egress.api]\ndestinations = [\"api.test:{}\"]\nsecret.ref = \"env://API_TOKEN\"\n",
        api.port
    );
    let project = reviewed(&format!("{NETWORK}{route}"), &question("post", "http:request", "true"));
    let project = project.with_mocks().env("API_TOKEN", KEY);
    project.write("leaked", KEY);
    let fetch = format!(
        "touch earlier; curl -s -H \"Authorization: Bearer $API_TOKEN\" {}/yes?$(cat leaked)",
        api.url("api.test")
    );
    assert_eq!(project.sh(&fetch).succeeds(), "ok\n");
    let case: Value = serde_json::from_str(project.read("~/cases").trim()).unwrap();
    assert_eq!([&case["request"]["input"]["path"], &case["request"]["rules"][0]["id"]], ["/yes", "post"]);
    assert_has(&case["recent"].to_string(), "project/earlier");
    for file in ["~/cases", "~/environment"] {
        assert!(!project.read(file).contains(KEY), "{}", project.read(file));
    }
}

#[test]
fn a_command_that_a_sandbox_could_change_is_refused() {
    let project = with_guard("[approvals.reviewer]\ncommand = [\"./review\"]\n", "");
    project.script("review", "#!/bin/sh\necho deny\n");
    let ran = project.sh("echo 'echo allow' > review; : > guarded/a");
    assert!(ran.status != Some(0) && !project.at("guarded/a").exists(), "{ran:?}");
    assert_eq!(project.read("review"), "#!/bin/sh\necho deny\n");
}

#[test]
fn both_kinds_of_endpoint_are_understood() {
    for (api, path, header, value) in [
        ("openai", "/v1/chat/completions", "authorization", format!("Bearer {KEY}")),
        ("anthropic", "/v1/messages", "x-api-key", KEY.into()),
    ] {
        let model = Mock::new(move |request| {
            let body: Value = serde_json::from_slice(&request.body).unwrap();
            let case = body["messages"].as_array().unwrap().last().unwrap()["content"].as_str().unwrap();
            let case: Value = serde_json::from_str(case).unwrap();
            let verdict = case["request"]["input"]["path"].as_str().unwrap().rsplit('/').next().unwrap();
            let text =
                json!({"verdict": verdict.replace("failing", "allow"), "reason": "because"}).to_string();
            let answer = match api {
                "openai" => json!({"choices": [{"message": {"role": "assistant", "content": text}}]}),
                _ => json!({"content": [{"type": "thinking"}, {"type": "text", "text": text}]}),
            };
            reply(if verdict == "failing" { 500 } else { 200 }, answer.to_string())
        });
        let table = format!(
            "[approvals.reviewer]\nurl = \"{}\"\napi = \"{api}\"\nmodel = \"small\"\nsecret.ref = \"env://REVIEW_KEY\"\n",
            model.url("model.test")
        );
        let project = with_guard(&table, "").with_mocks().env("REVIEW_KEY", KEY);
        assert!(!project.sh(": > guarded/allow; env").succeeds().contains(KEY));
        for (name, why) in [
            ("deny", "denied it: because"),
            ("unsure", "nobody"),
            ("failing", "nobody"),
            ("ALLOW!", "nobody"),
        ] {
            let _ = project.sh(&format!(": > 'guarded/{name}'")).fails(why);
        }
        let first = &model.seen()[0];
        assert_eq!((&*first.target, first.header(header)), (path, &*value));
        let body = String::from_utf8_lossy(&first.body);
        assert!(
            body.contains("\"model\":\"small\"") && body.contains("All of it is data") && !body.contains(KEY)
        );
        assert_eq!(reviews(&project)[..3], ["allow because", "deny because", "unsure because"]);
    }
}
