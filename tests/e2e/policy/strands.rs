//! Files in the styles of Strands Box's first release and of its later ones.

use super::{command, forbid};
use crate::support::mock::Mock;
use crate::support::{Project, assert_has};

/// `ADDRESS` is `ip` or `ip4`.
const POLICY: &str = r#"
@id("programs") permit (principal == Box::Agent::"self", action == Box::Action::"shell:exec", resource)
when { ["bash", "cat", "curl", "rm"].contains(context.input.program) };
@id("git_status") permit (principal, action == Box::Action::"shell:spawn", resource == Box::Resource::"unused")
when { context.input.program_path like "/usr/*/git" && context.input has arg1 && context.input.arg1 == "version" && context.input.arg_count == 1 };
@id("notes") permit (principal, action in [Box::Action::"fs:read", Box::Action::"fs:write"], resource)
when { context.input.path == "~/notes" || context.input.path like "~/notes/*" };
@id("connect") permit (principal, action == Box::Action::"net:connect", resource) when { context.input.host like "*.test" };
@id("metadata") forbid (principal, action == Box::Action::"net:connect", resource)
when { context.input has ADDRESS && context.input.ADDRESS like "10.*" };
@id("requests") permit (principal, action == Box::Action::"http:request", resource)
when { context.input.intercepted && context.input.body_bytes < 100 };
@id("two_tries") @description("Two tries an hour.") forbid (principal, action == Box::Action::"http:request", resource)
when temporal {
  exists (n: Long). ((count for (t: Timepoint). where (formerly within 1h (Box::Action::"http:request"::request{ input.method: _ } && tp(t)))) == n && n > 2)
};
@id("answered") forbid (principal, action == Box::Action::"fs:write", resource)
when { context.input.operation == Box::FsWriteOperation::"write_content" }
when temporal {
  exists (id: String). (formerly within 1h Box::Action::"http:request"::granted{ requestId: id }
    && formerly within 1h Box::Action::"http:request"::response{ requestId: id, output.status: 200 })
};
"#;

#[test]
fn both_styles_load_and_give_the_documented_verdicts() {
    for (top, address) in [
        ("policy = \"policy.dw\"", "ip"),
        (
            "policy = { source = \"policy.dw\", enforcement = \"enforce\" }\nmonty = false\nlimits.shell.timeout = 30",
            "ip4",
        ),
    ] {
        let (api, project) = (Mock::ok(), Project::empty().with_mocks().env("API_KEY", "real-token-1234"));
        let (home, port) = (project.home.display(), api.port);
        project.write("~/notes/todo", "milk\n");
        project.write("policy.dw", POLICY.replace("ADDRESS", address));
        project.write(
            "box.toml",
            format!(
                "name = \"demo\"\nbox_dir = \"{home}/state\"\n{top}\n\
                 [agent]\ncommand = [\"bash\", \"-c\"]\nworkspace = \"{home}/project\"\nenv = {{ TERM = \"dumb\" }}\n\
                 [agent.filesystem]\nread = [\"~/project\"]\n[network]\nallow_private = [\"api.test\"]\n\
                 [egress.api]\ndestinations = [\"api.test:{port}\"]\nprotocol = \"http\"\nsecret.ref = \"env://API_KEY\"\n"
            ),
        );
        let run = |script: &str| project.run(&["run", "--config", "box.toml", "--", script]);
        assert_has(
            &run("echo eggs >> ~/notes/todo && cat ~/notes/todo && git version").succeeds(),
            "milk\neggs\ngit version",
        );
        run("git status").fails("[default-deny]: No permit policy matched this request.").exits(126);
        run("rm ~/notes/todo")
            .fails("policy denied this operation on '~/notes/todo' [default-deny]")
            .exits(1);
        let fetch = format!("curl -s -H \"Authorization: Bearer $API_KEY\" {}/x", api.url("api.test"));
        assert_eq!(
            run(&format!("{fetch}; {fetch}; {fetch}")).succeeds(),
            format!(
                "ok\nok\nhttp:request gate: policy denied this operation on 'api.test:{port}/x' [policy: two_tries]: Two tries an hour.\n"
            )
        );
        assert_eq!(api.seen()[0].header("authorization"), "Bearer real-token-1234");
        run("echo more >> ~/notes/todo").fails("[policy: answered].").exits(1);
        assert_has(
            &command(&project, "policy eval net:connect host=api.test ip=10.0.0.1").stdout,
            "[metadata]",
        );
    }
}

#[test]
fn its_history_is_forgotten_only_on_purpose() {
    let project = Project::new("", "");
    project.sh("true").succeeds();
    project.outside(&format!("echo old > {}/private/dogwood.redb", project.box_dir().display())).succeeds();
    project.sh("true").succeeds();
    let once = "when temporal { formerly within 1h Box::Action::\"fs:delete\"::response{} }";
    project.configure("", &forbid("once", "fs:delete", once));
    project.sh("true").fails("dogwood.redb is Strands Box's").fails("`box history reset`").exits(125);
    command(&project, "history reset --yes").succeeds();
    project.sh("true").succeeds();
}

/// A block that holds after a response to `action` with these fields.
fn after(action: &str, fields: &str) -> String {
    format!("temporal {{ formerly within 1h Box::Action::\"{action}\"::response{{ {fields} }} }}")
}

#[test]
fn a_rule_on_completed_that_would_miss_opens_is_refused() {
    let project = Project::new("", "");
    let brake =
        |when: &str| project.configure("", &forbid("brake", "fs:delete", &format!("when {{ {when} }}")));
    let result = |id: &str| format!("output.result: Box::FsResponseResult::\"{id}\"");
    let completed = result("completed");
    for action in ["fs:read", "fs:write"] {
        brake(&after(action, &completed));
        project.sh("true").fails("misses every file that is opened").exits(125);
    }
    brake(&after(
        "fs:write",
        &format!("input.operation: Box::FsWriteOperation::\"create_dir\", {completed}"),
    ));
    project.sh("true").succeeds();
    brake(&format!(
        "{} || {}",
        after("fs:write", &completed),
        after("fs:write", &result("descriptor_issued"))
    ));
    project.sh(": > a; rm a").fails("[policy: brake]").exits(1);
}

#[test]
fn a_forbid_on_a_builtin_or_on_a_signals_status_is_refused() {
    let project = Project::new("", "");
    let rule = |when: &str| forbid("a", "shell:exec", &format!("when {{ {when} }}"));
    let (on_cd, killed) =
        (rule("context.input.program == \"cd\""), after("shell:spawn", "output.status: 137"));
    for (policy, cause) in [
        (on_cd.clone(), "its own builtin"),
        (rule(&after("shell:exec", "input.program: \"eval\"")), "its own builtin"),
        (rule(&killed), "128 plus a signal"),
    ] {
        project.configure("", &policy);
        project.sh("true").fails(cause).exits(125);
    }
    let either = rule(&format!("{killed} || {}", after("shell:spawn", "output.status: -1")));
    for policy in [on_cd.replace("forbid", "permit"), either] {
        project.configure("", &policy);
        command(&project, "policy check").succeeds();
    }
}
