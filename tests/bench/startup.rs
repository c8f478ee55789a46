//! Cold start to exit, and idle memory.

use std::process::Stdio;
use std::time::Duration;

use crate::support::processes::descendants;
use crate::support::rust::TOOLCHAIN;
use crate::support::{CACHE, Project, Running, host};
use crate::{interleaved, pss, report};

const CONFIG: &str = r#"
[network]
allow = ["api.test"]
[egress.api]
destinations = ["api.test"]
secret.ref = "env://API_TOKEN"
[labels]
customer = ["customer-data/**"]
"#;

pub const HISTORY_RULES: &str = r#"
forbid (principal, action in [Box::Action::"net:connect", Box::Action::"http:request"], resource)
when temporal { formerly within 24h Box::Action::"fs:read"::response{ input.labels.customer: true } }
unless { context.input.host == "model.test" };
forbid (principal, action == Box::Action::"http:request", resource)
when { context.input.path == "/api/chat.postMessage" }
when temporal {
  count_within(10m, Box::Action::"http:request"::response{ input.path: "/api/chat.postMessage", output.status: 200 }) >= 3
};
forbid (principal, action == Box::Action::"shell:spawn", resource)
when { context.input.program == "git" && context.input has subcommand && context.input.subcommand == "push" }
unless temporal {
  !Box::Action::"fs:write"::response{ input.source: "agent" } since within 24h
  Box::Action::"shell:spawn"::response{ input.program: "cargo", input.subcommand: "test", output.status: 0 }
};
"#;

/// Beside the one permit that every project has.
pub fn project(plain_rules: usize, history: bool) -> Project {
    let rule = |n| {
        format!(
            "forbid (principal, action == Box::Action::\"fs:read\", resource) when {{ context.input.path like \"*/secret-{n}/*\" }};\n"
        )
    };
    let policy = (0..plain_rules).map(rule).collect::<String>() + if history { HISTORY_RULES } else { "" };
    Project::new(CONFIG, &policy).env("API_TOKEN", "not-a-real-token")
}

pub fn time() {
    let large = project(16, true);
    large.outside("for d in $(seq 300); do mkdir $d; (cd $d; touch $(seq 1000)); done; sync").succeeds();
    let (bare, configured) =
        (Project::empty(), [project(4, false), project(1, true), project(16, true), large]);
    let mut commands = vec![bare.command("bwrap"), bare.command("box")];
    commands[0].args([
        "--unshare-all",
        "--ro-bind",
        "/",
        "/",
        "--dev",
        "/dev",
        "--proc",
        "/proc",
        "/bin/true",
    ]);
    commands[1].args(["run", "--", "/bin/true"]);
    for project in &configured {
        let mut command = project.command("box");
        command.args(["run", "--config", "box.toml", "--", "/bin/true"]);
        commands.push(command);
    }
    // A program under an agent's name gets that agent's preset. The toolchain and the identity are there to be found.
    let large = &configured[3];
    large.outside("mkdir ~/bin; cp /bin/true ~/bin/claude; git config --global user.name Ann").succeeds();
    large.write("~/.claude/CLAUDE.md", "Be brief.");
    large.write("~/.claude/settings.json", r#"{"model": "any"}"#);
    let path = format!(
        "{}:{}/bin:{}:/usr/bin:/bin",
        large.at("~/bin").display(),
        TOOLCHAIN.display(),
        CACHE.display()
    );
    let mut presets = large.command("box");
    presets.args(["run", "--", "claude"]).env("PATH", path).env("ANTHROPIC_API_KEY", "sk-not-a-real-key");
    large.outside("mv box.toml large.toml").succeeds();
    commands[5] = large.command("box");
    commands[5].args(["run", "--config", "large.toml", "--name", "large", "--", "/bin/true"]);
    commands.push(presets);
    let named = project(16, true);
    named.write("box.toml", named.read("box.toml") + "[containment]\nmode = \"landlock\"\n");
    commands.push(named.command("box"));
    commands[7].args(["run", "--config", "box.toml", "--", "/bin/true"]);
    // A shell waits in the container, so that entering that is not timed.
    let contained = project(16, true).on_host(host::CONTAINER);
    let each =
        "while read _; do box run --config box.toml -- /bin/true </dev/null 2>/dev/null; echo $?; done";
    let mut shell = Running::new(contained.command("sh").args(["-c", each]));
    // The pause lets the last supervisor leave and the kernel free its namespaces, so each start is cold.
    let pause = |_| std::thread::sleep(Duration::from_millis(30));
    let times = interleaved(commands.len() + 1, 100, pause, |index| match commands.get_mut(index) {
        Some(command) => {
            assert!(command.stdin(Stdio::null()).stderr(Stdio::null()).status().unwrap().success())
        }
        None => {
            shell.send("");
            assert_eq!(shell.line(), "0");
        }
    });
    let names = [
        "bubblewrap (no network, no policy)",
        "box, no files",
        "box, 5 rules",
        "box, 5 rules, 3 with history",
        "box, 20 rules, 3 with history",
        "the same, in a project of 300,000 files",
        "no files there: dev and claude-code",
        "20 rules, Landlock mode",
        "the same, picked by auto in a container",
    ];
    report(&names, &times);
}

pub fn memory() {
    let project = project(16, true);
    let mut run =
        project.start_exec(&["sh", "-c", "curl -so /dev/null https://other.test/; echo idle; read _"]);
    run.line();
    std::thread::sleep(Duration::from_secs(1));
    let mut total = 0.0;
    // The client, the supervisor and init. What follows them is the workload.
    for (name, pid) in ["client", "supervisor", "init"]
        .into_iter()
        .zip([run.pid()].into_iter().chain(descendants(run.pid())))
    {
        println!("  {name:<12} {:>5.1} MiB", pss(pid));
        total += pss(pid);
    }
    println!("  {:<12} {total:>5.1} MiB PSS", "together");
}
