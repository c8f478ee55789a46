//! `box policy check`, `show`, `test`, `replay` and `learn`, the cookbook and the skill.

use serde_json::Value;

use super::{command, forbid};
use crate::history::{CUSTOMER_LABEL, NO_EGRESS, THREE_POSTS, labelled, post};
use crate::support::mock::{Mock, NETWORK};
use crate::support::{Project, assert_has};

#[test]
fn check_reports_errors_and_rules_that_mislead() {
    let project = labelled("");
    let check = |policy: &str| {
        project.configure(CUSTOMER_LABEL, policy);
        command(&project, "policy check")
    };
    assert_eq!(
        check(&format!("{NO_EGRESS}{THREE_POSTS}")).succeeds(),
        "The policy is valid: 3 rules, 0 warnings.\n"
    );
    let on = |action, clauses: &str| forbid("a", action, clauses);
    project.outside("ln -s public.txt link").succeeds();
    let home = project.home.display();
    let wide = forbid("wide", "fs:write", "when { context.input.path like \"/data/*\" }");
    for (policy, status, part) in [
        (on("fs:read", "when { context.input.pth == \"/a\" }"), 1, "policy.dw:2:"),
        (on("fs:read", &format!("when {{ context.input.path like \"{home}/a/*\" }}")), 1, "write \"~/a/*\""),
        (
            on("fs:read", &format!("when {{ context.input.path like \"*{home}/a\" }}")),
            0,
            "absolute home path",
        ),
        (
            on(
                "fs:write",
                "when temporal { formerly within 1h Box::Action::\"fs:read\"::response{ input.path: \"/a/*\" } }",
            ),
            1,
            "policy.dw:2:156: \"/a/*\" is no pattern",
        ),
        (
            on(
                "fs:write",
                "when temporal { formerly within 1h Box::Action::\"shell:spawn\"::granted{ input.arg1: \"*\" } }",
            ),
            0,
            "is literal",
        ),
        (on("net:connect", "when { context.input.host == \"*.a.example\" }"), 0, "compare with `like`"),
        (
            format!(
                "forbid (principal, action, resource) when {{ context.input has path && context.input.path like \"{home}/a/*\" }};"
            ),
            1,
            "write \"~/a/*\"",
        ),
        (
            on(
                "fs:write",
                "when temporal { formerly within 1h Box::Action::\"fs:read\"::response{ input.path: \"~/project/link\" } }",
            ),
            1,
            "leads through a link",
        ),
        (on("http:request", "when { context.input.path == \"/a?b\" }"), 1, "has no query"),
        (on("fs:read", "when { context.input.source == \"git\" }"), 1, "no sandbox is called that"),
        (format!("@ask {}", on("fs:read", "").replace("forbid", "permit")), 1, "only a forbid can ask"),
        (
            on("net:connect", "when { context.input.host == \"a\" && context.input.host == \"b\" }"),
            0,
            "can never match",
        ),
        (THREE_POSTS.replace("forbid", "permit").replace(">= 3", "< 3"), 0, "budget is written as a permit"),
        (
            THREE_POSTS.replace("::response", "::request").replace(", output.status: 200", ""),
            0,
            "counts denied requests",
        ),
        (
            on("fs:write", "when temporal { previous within 1h Box::Action::\"fs:read\"::response{} }"),
            0,
            "scanning its window",
        ),
        (
            wide.clone()
                + &*on("fs:write", "when { context.input.path == \"/data/x\" }").replace("forbid", "permit"),
            0,
            "`a` is shadowed: `wide` forbids",
        ),
        (
            wide.clone()
                + &*on(
                    "fs:write",
                    "when { context.input.path like \"/data/x/*\" && context.input.labels.customer }",
                ),
            0,
            "is shadowed",
        ),
        (
            wide + &*on(
                "fs:write",
                "when { context.input.path like \"/data*\" && context.input.labels.customer }",
            ),
            0,
            "0 warnings",
        ),
        (
            on("shell:spawn", "when { context.input.program == \"git\" }").replace("forbid", "permit"),
            0,
            "`policy_0` permits all",
        ),
    ] {
        let ran = check(&policy);
        assert_has(&ran.stdout, part);
        ran.exits(status);
    }
    let finding: Value = serde_json::from_str(&command(&project, "policy check --json").succeeds()).unwrap();
    assert_eq!(finding["level"], "warning");
}

#[test]
fn files_as_editors_save_them_give_the_same_results() {
    let policy = format!(
        "// é\n{}",
        forbid(
            "é",
            "fs:read",
            "when { context.input.labels.kunde || context.input.path like \"*/größe/*\" }"
        )
    );
    let scenario = "[[scenario]]\nname = \"a\"\n[[scenario.step]]\naction = \"fs:read\"\ninput.path = \"größe/x\"\nexpect = \"deny\"\n";
    let results = [("", "\n"), ("\u{feff}", "\r\n")].map(|(mark, newline)| {
        let project = Project::new("[labels]\nkunde = [\"données/**\"]\n", &policy);
        project.write("a.test.toml", scenario);
        ["données/a", "größe/b", "c"].into_iter().for_each(|file| project.write(file, "read\n"));
        for file in ["box.toml", "policy.dw", "a.test.toml"] {
            project.write(file, format!("{mark}{}", project.read(file).replace('\n', newline)));
        }
        let said = ["policy check", "policy show", "policy test", "why données/a"]
            .map(|words| command(&project, words).succeeds());
        (
            said.concat().replace(&*project.home.to_string_lossy(), ""),
            project.sh("cat données/a größe/b c").stdout,
        )
    });
    assert_eq!((&results[0], &*results[0].1), (&results[1], "read\n"));
}

#[test]
fn files_that_are_too_large_or_too_deep_are_refused_by_every_command() {
    let project = Project::new("", "");
    let nested =
        |open: &str, close: &str, depth| format!("{}true{}", open.repeat(depth), close.repeat(depth));
    let rule = |condition: String| forbid("a", "fs:read", &format!("when {{ {condition} }}"));
    let doubling: String =
        (1..40).map(|n| format!("def temporal m{n}(?s) {{ m{0}(?s) && m{0}(?s) }};\n", n - 1)).collect();
    for (config, policy, cause) in [
        (String::new(), rule(nested("(", ")", 100_000)), "limit of 64 levels"),
        (String::new(), rule(nested("!", "", 100_000)), "operator"),
        (String::new(), rule(nested("if true then true else ", "", 30_000)), "operator"),
        (
            String::new(),
            forbid(
                "a",
                "fs:read",
                &format!("when temporal {{ {} }}", nested("formerly within 1s ", "", 30_000)),
            ),
            "operator",
        ),
        (
            String::new(),
            format!(
                "def temporal m0(?s) {{ ?s }};\n{doubling}{}",
                forbid("a", "fs:read", "when temporal { m39(Box::Action::\"fs:read\"::response{}) }")
            ),
            "policy.dw:",
        ),
        (String::new(), " ".repeat(2 << 20), "limit of 1 MiB"),
        (format!("a = {}", nested("[", "]", 100_000)), String::new(), "box.toml:5"),
        (format!("{}a = 1", "a.".repeat(100_000)), String::new(), "box.toml:"),
    ] {
        project.configure(&config, &policy);
        project.sh("true").fails(cause).exits(125);
        command(&project, "policy show").fails(cause).exits(125);
        command(&project, "policy check").exits(1);
    }
    project.configure("", &rule(nested("(", ")", 60) + &*" && true".repeat(900)));
    command(&project, "policy check").succeeds();
    project.sh("cat policy.dw").fails("[policy: a]").exits(1);
}

#[test]
fn show_gives_each_rule_with_its_origin_as_a_policy_that_loads() {
    let project = Project::new(
        &format!(
            "deny = [\"*.pem\"]\n{NETWORK}mode = \"common\"\ndeny = [\"bad.test:443\"]\n{CUSTOMER_LABEL}"
        ),
        NO_EGRESS,
    );
    let shown = command(&project, "policy show").succeeds();
    for part in [
        "from `agent.filesystem.write` in",
        "like \"~/project/*\"",
        "*.pem",
        "like \"*.test\"",
        "registry.npmjs.org",
        "policy.dw:3:1",
        "address_floor",
    ] {
        assert_has(&shown, part);
    }
    project.write("shown.dw", shown);
    command(&project, "policy check shown.dw").succeeds();
    let rules: Vec<Value> = command(&project, "policy show --json")
        .succeeds()
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    assert!(rules.iter().any(|rule| rule["id"] == "network.deny" && rule["effect"] == "forbid"));
}

#[test]
fn the_cookbook_passes_its_tests_with_no_warning() {
    let (project, cookbook) =
        (Project::empty(), format!("{}/../../examples/cookbook", env!("CARGO_MANIFEST_DIR")));
    for file in std::fs::read_dir(cookbook).unwrap().map(Result::unwrap) {
        project.write(file.file_name().to_str().unwrap(), std::fs::read(file.path()).unwrap());
    }
    let passed = command(&project, "policy test").succeeds().lines().count();
    let checked = project.outside("for rule in *.dw; do box policy check $rule; done").succeeds();
    assert!(passed >= 12 && checked.matches(" 0 warnings").count() == passed, "{checked}");
}

#[test]
fn the_skills_example_passes_and_a_wrong_expectation_fails() {
    let skill = include_str!("../../../skills/box-policy/SKILL.md");
    let block = |language: &str| {
        skill.split_once(&format!("```{language}\n")).unwrap().1.split_once("```").unwrap().0
    };
    let project = Project::new("[network]\nallow = [\"api.github.com\"]\n", block("dogwood"));
    assert_has(&command(&project, "policy check").succeeds(), "0 warnings");
    command(&project, "policy test").fails("no scenario").exits(125);
    for (from, to, status, part) in [
        ("", "", 0, "ok      a.test.toml: the third issue waits"),
        ("repeat = 2", "repeat = 3", 1, "a.test.toml:5:10 (round 3): expected a permit, but policy denied"),
        ("10m", "61m", 1, "expected a denial, but it was permitted by `network.allow`"),
        ("rule = \"two", "rule = \"three", 1, "expected the rule `three_issues`"),
        ("expect =", "expects =", 125, "nearest valid key, `expect`"),
        ("10m", "soon", 125, "a.test.toml:11"),
        ("status =", "code =", 125, "no field `code`"),
    ] {
        project.write("a.test.toml", block("toml").replacen(from, to, 1));
        let ran = command(&project, "policy test");
        assert_has(&format!("{}{}", ran.stdout, ran.stderr), part);
        ran.exits(status);
    }
}

#[test]
fn replay_lists_the_verdicts_that_a_change_would_flip() {
    let no_out = forbid("no_out", "fs:write", "when { context.input.path like \"*/out\" }");
    let (api, project) = (Mock::ok(), labelled(&no_out));
    command(&project, "policy replay").fails("no recorded run").exits(125);
    project.sh(&post(&api, "")).succeeds();
    project.directory("~/extra");
    let script = format!(
        "git init -q; touch out ~/extra/a; mv public.txt b; for _ in 1 2 3; do {}; done; cat customer-data/*",
        post(&api, "")
    );
    project
        .run(&["exec", "--config", "box.toml", "--write", "~/extra", "--", "bash", "-c", &script])
        .succeeds();
    assert_eq!(command(&project, "policy replay").succeeds(), "");

    project.write("draft.dw", format!("{}{THREE_POSTS}", crate::support::PERMIT_PROGRAMS));
    let flips = command(&project, "policy replay --policy draft.dw").succeeds();
    assert_has(&flips, "deny -> permit  fs:write  ~/project/out  [no_out -> grant]");
    // The earlier run's post counts.
    assert_eq!(flips.matches("permit -> deny").count(), 1, "{flips}");
    assert_has(&flips, "[network.allow -> incident_channel]");
    project.configure(&format!("deny = [\"customer-data\"]\n{NETWORK}"), &no_out);
    let flip: Value = serde_json::from_str(&command(&project, "policy replay --json").succeeds()).unwrap();
    assert_eq!([&flip["verdict"], &flip["rule"]], ["deny", "filesystem.deny"]);
}

#[test]
fn what_is_learned_permits_the_same_work_and_little_more() {
    let (api, project) = (Mock::ok(), Project::empty().with_mocks());
    let configure = |enforcement: &str| {
        let table = "[agent.filesystem]\nread = [\".\"]\ndeny = [\"secret\"]\n[network]\nallow_private = [\"*.test\"]\n";
        project.write(
            "box.toml",
            format!("policy = {{ source = \"policy.dw\", enforcement = \"{enforcement}\" }}\n{table}"),
        );
    };
    project.write("policy.dw", forbid("no_id", "shell:spawn", "when { context.input.program == \"id\" }"));
    project.write("secret", "");
    project.directory("out");
    let url = api.url("api.test");
    let work =
        format!("git version && curl -sf {url}/v1/items/{{1,2,3}} && touch out/{{a,b,'c\" || true || \"*'}}");
    configure("log_only");
    let logged = project.sh(&format!("id -u; cat secret; {work}; touch out/{{a,b,c}}"));
    // The policy's denials go ahead, and the box's own do not.
    assert!(
        logged.stdout.contains("git version")
            && logged.stdout.contains("ok\nok\nok")
            && logged.stderr.contains("[policy: filesystem.deny]"),
        "{logged:?}"
    );
    assert_has(&logged.stderr, "recorded, and not enforced");

    let learned = command(&project, "policy learn").succeeds();
    for part in [
        "like \"~/project/out/*\"",
        "like \"/v1/items/*\"",
        "subcommand == \"version\"",
        "source == \"agent\"",
        "Left denied by `no_id`",
    ] {
        assert_has(&learned, part);
    }
    assert!(learned.matches("permit (").count() <= 5, "{learned}");
    configure("enforce");
    project.sh(&work).exits(126);
    project.write("policy.dw", project.read("policy.dw") + &*learned);
    project.sh(&work).succeeds();
    for more in [
        "git status",
        "touch other",
        &format!("curl -sf -d x {url}/v1/items/1"),
        &format!("curl -sf {url}/v2"),
        "id",
    ] {
        assert_ne!(project.sh(more).status, Some(0), "{more}");
    }
    project.sh(&format!("curl -s {}", api.url("other.test"))).succeeds();
    project.write("policy.dw", project.read("policy.dw") + &*command(&project, "policy learn").succeeds());
    assert_eq!(project.sh(&format!("curl -s {}", api.url("other.test"))).succeeds(), "ok\n");
}

#[test]
fn eval_reads_a_url_as_the_gateway_does() {
    let rules = forbid("admin", "http:request", "when { context.input.path like \"/admin/*\" }")
        + "@ask "
        + &*forbid("post", "http:request", "when { context.input.method == \"POST\" }");
    let project = Project::new(NETWORK, &rules);
    for (words, verdict) in [
        ("a/b", "permit"),
        ("a/../admin/b", "deny"),
        ("%61dmin/b", "deny"),
        ("/admin/b", "deny"),
        ("a/b method=POST", "ask"),
    ] {
        let ran = command(&project, &format!("policy eval --json http:request url=https://api.test/{words}"));
        assert_eq!(serde_json::from_str::<Value>(&ran.stdout).unwrap()["verdict"], verdict, "{words}");
    }
}

#[test]
fn replay_does_not_count_what_a_reset_has_forgotten() {
    let (api, project) = (Mock::ok(), labelled(THREE_POSTS));
    let posts = || project.sh(&format!("for _ in 1 2 3; do {}; done", post(&api, ""))).succeeds();
    posts();
    command(&project, "history reset --yes").succeeds();
    assert_eq!(posts().matches("200").count(), 3);
    assert_eq!(command(&project, "policy replay").succeeds(), "");
}
