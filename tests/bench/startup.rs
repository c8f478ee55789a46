//! Cold start to exit, and idle memory.

use std::process::{Command, Stdio};
use std::time::Duration;

use crate::support::processes::descendants;
use crate::support::rust::TOOLCHAIN;
use crate::support::{CACHE, Project, Running, host};
use crate::{interleaved, peers, pss, report};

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

fn command(project: &Project, line: &str) -> Command {
    let words: Vec<_> = line.split(' ').collect();
    let mut command = project.command(words[0]);
    command.args(&words[1..]).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    command
}

/// A program under an agent's name gets that agent's preset. The toolchain and the identity are there to be found.
fn with_presets(project: &Project) -> Command {
    project.outside("mkdir ~/bin; cp /bin/true ~/bin/claude; git config --global user.name Ann").succeeds();
    project.write("~/.claude/CLAUDE.md", "Be brief.");
    project.write("~/.claude/settings.json", r#"{"model": "any"}"#);
    let (own, toolchain) = (project.at("~/bin"), TOOLCHAIN.display());
    let path = format!("{}:{toolchain}/bin:{}:/usr/bin:/bin", own.display(), CACHE.display());
    let mut command = command(project, "box run -- claude");
    command.env("PATH", path).env("ANTHROPIC_API_KEY", "sk-not-a-real-key");
    command
}

pub fn time() {
    let adding = |tables: &str| {
        let project = project(16, true);
        project.write("box.toml", project.read("box.toml") + tables);
        project
    };
    let watched = "[limits]\nmemory = \"4GiB\"\n[telemetry.a]\nkind = \"file\"\ndestination = \"~/otlp\"\n";
    let configured = [
        ("box, 5 rules", project(4, false)),
        ("box, 5 rules, 3 with history", project(1, true)),
        ("box, 20 rules, 3 with history", project(16, true)),
        ("the same, with limits and telemetry", adding(watched)),
        ("the same, in Landlock mode", adding("[containment]\nmode = \"landlock\"\n")),
        ("box, 200 rules", project(196, true)),
    ];
    let (bare, large) = (Project::empty(), project(16, true));
    large.outside("mv box.toml large.toml; for d in $(seq 300); do mkdir $d; (cd $d; touch $(seq 1000)); done; sync").succeeds();
    let peer = |words: &str| command(&bare, &format!("{words} /bin/true"));
    let mut commands = vec![
        ("bubblewrap (no network, no policy)", peer(peers::BUBBLEWRAP)),
        ("Codex's sandbox", peer(&peers::codex())),
        ("srt", peer(&peers::srt(&bare))),
        ("box, no files", peer("box run --")),
    ];
    commands.extend(
        configured.iter().map(|(name, own)| (*name, command(own, "box run --config box.toml -- /bin/true"))),
    );
    commands.extend([
        (
            "box, 20 rules, 300,000 files",
            command(&large, "box run --config large.toml --name large -- /bin/true"),
        ),
        ("no files there: dev and claude-code", with_presets(&large)),
    ]);
    // A shell waits in the container, so that entering that is not timed.
    let contained = project(16, true).on_host(host::CONTAINER);
    let each =
        "while read _; do box run --config box.toml -- /bin/true </dev/null 2>/dev/null; echo $?; done";
    let mut shell = Running::new(contained.command("sh").args(["-c", each]));
    // The pause lets the last supervisor leave and the kernel free its namespaces, so each start is cold.
    let pause = |_| std::thread::sleep(Duration::from_millis(30));
    let times = interleaved(commands.len() + 1, 50, pause, |index| match commands.get_mut(index) {
        Some((name, command)) => assert!(command.status().unwrap().success(), "{name}"),
        None => {
            shell.send("");
            assert_eq!(shell.line(), "0");
        }
    });
    let names = commands.iter().map(|(name, _)| *name).chain(["box, 20 rules, by auto in a container"]);
    report(&Vec::from_iter(names), &times);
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
