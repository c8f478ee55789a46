//! What `box` does with what a host offers: `auto`, refusals, `box doctor`, and being a container's first process.

use nix::sys::signal::{Signal, kill};
use serde_json::Value;

use crate::support::host::{self, CONTAINER};
use crate::support::processes::descendants;
use crate::support::{Project, Running, assert_has, eventually};

fn on(traits: &'static str, config: &str) -> Project {
    Project::new(config, "").on_host(traits)
}

/// Its exit status, and each check's finding.
fn doctor(project: &Project) -> (Option<i32>, impl Fn(&str) -> Value + use<>) {
    let ran = project.run(&["doctor", "--json"]);
    let all: Vec<Value> = ran.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    (ran.status, move |check: &str| all.iter().find(|own| own["check"] == check).unwrap().clone())
}

#[test]
fn auto_picks_landlock_only_without_namespaces_and_says_why_in_one_line() {
    let usual = on("", "").sh("touch started");
    assert_eq!((usual.status, &*usual.fallback), (Some(0), ""));
    for (traits, cause, fix) in [
        ("no_namespaces", "user namespaces are switched off", "user.max_user_namespaces"),
        ("container", "a container's seccomp profile", "seccomp=unconfined"),
    ] {
        let project = on(traits, "[containment]\nmode = \"namespaces\"\n");
        project.sh("touch started").fails(cause).fails(fix).exits(125);
        assert!(!project.at("started").exists());

        project.configure("", "");
        let ran = project.sh("touch started");
        assert_has(&ran.fallback, cause);
        assert_eq!((ran.fallback.lines().count(), &*ran.stderr), (1, ""));
        assert!(project.at("started").exists());

        project.configure("[containment]\nmode = \"landlock\"\n", "");
        let ran = project.sh("true");
        assert_eq!((ran.status, &*ran.fallback), (Some(0), ""));

        let (status, finding) = doctor(&project);
        assert_eq!((status, &finding("auto")["detail"]), (Some(0), &"picks landlock mode".into()));
        assert_has(finding("namespaces")["fix"].as_str().unwrap(), fix);
    }
}

#[test]
fn a_masked_proc_is_named_as_the_cause() {
    let project = on("", "");
    let after = |setup: &str| {
        project.outside(&format!(
            "unshare -rm sh -c '{setup}; exec unshare --map-user=1000 --map-group=1000 box exec --config box.toml -- true'"
        ))
    };
    let (masked, whole) = (after("mount --bind /dev/null /proc/version"), after("true"));
    assert_has(&masked.fallback, "masks parts of /proc");
    assert_eq!((masked.status, whole.status, &*whole.fallback), (Some(0), Some(0), ""));
}

#[test]
fn nothing_runs_without_landlock_or_a_listener() {
    for (traits, check, cause) in [
        ("no_landlock", "Landlock", "lsm="),
        ("container,no_landlock", "Landlock", "lsm="),
        ("listener_taken", "seccomp listener", "WSL2"),
        ("container,listener_taken", "seccomp listener", "WSL2"),
    ] {
        let project = on(traits, "");
        project.sh("touch started").fails(cause).fails("fix:").exits(125);
        assert!(!project.at("started").exists());
        let (status, finding) = doctor(&project);
        assert_eq!((status, &finding(check)["works"]), (Some(1), &false.into()));
        assert_has(&finding(check).to_string(), cause);
    }
}

#[test]
fn a_box_in_a_box_is_refused_with_the_cause() {
    let project = Project::new("", "");
    project.write("inner/box.toml", "");
    project.sh("cd inner; box exec --config box.toml -- touch started").fails("inside a box").exits(125);
    assert!(!project.at("inner/started").exists());
}

#[test]
fn doctor_finds_what_the_tests_were_told_of_the_host() {
    let project = on("", "");
    let (status, finding) = doctor(&project);
    for check in ["Landlock", "seccomp listener", "namespaces", "namespaces mode", "landlock mode"] {
        assert_eq!(finding(check)["works"], true, "{}", finding(check));
    }
    assert_eq!((status, &finding("auto")["detail"]), (Some(0), &"picks namespaces mode".into()));
    assert_eq!(finding("cgroup")["works"], host::cgroup().is_some(), "is BOX_TEST_CGROUP right?");

    let binary = project.outside("readlink -f $(command -v box)").succeeds();
    let profile = project.run(&["doctor", "--apparmor"]).succeeds();
    assert_has(&profile, binary.trim());
    assert_has(&profile, "userns,");
}

/// `box` as the first process of a PID namespace, in a default container's filter.
fn as_first_process(project: &Project, script: &str) -> Running {
    let mut command = project.command("unshare");
    command.args(["--map-current-user", "--pid", "--fork", "--kill-child", "--mount-proc"]);
    command
        .args(host::wrapper(CONTAINER))
        .args(["box", "exec", "--config", "box.toml", "--", "bash", "-c", script]);
    Running::new(&mut command)
}

#[test]
fn as_process_one_it_reaps_orphans_and_passes_sigterm_on() {
    let project = on("", "");
    let script = "trap 'echo tidied; exit 7' TERM; for n in 1 2 3; do (true &); done; echo up; while :; do sleep 0.05; done";
    let mut run = as_first_process(&project, script);
    assert_eq!(run.line(), "up");
    let first = descendants(run.pid())[0];
    assert_has(
        &std::fs::read_to_string(format!("/proc/{first}/status")).unwrap(),
        &format!("NSpid:\t{first}\t1\n"),
    );

    // As `kubectl exec` does: a process that enters from outside, and leaves an orphan.
    let enter =
        format!("nsenter --target {first} --user --pid --preserve-credentials sh -c 'sleep 987 >&- 2>&- &'");
    let outer_user = format!("--user=/proc/{}/ns/user", run.pid());
    project.outside(&enter.replace("--user", &outer_user)).succeeds();
    let mut orphan = None;
    eventually("the orphan is adopted", || {
        let is_it =
            |pid: &_| std::fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|own| own == b"sleep\x00987\0");
        orphan = descendants(first).into_iter().find(is_it);
        orphan.is_some()
    });
    kill(orphan.unwrap(), Signal::SIGKILL).unwrap();
    eventually("the orphan is reaped", || !descendants(first).contains(&orphan.unwrap()));

    kill(first, Signal::SIGTERM).unwrap();
    assert_eq!(run.line(), "tidied");
    run.finish().exits(7);
    assert_has(&project.outside("cat ~/.local/state/box/*/private/records/*").succeeds(), "\"status\":7");
}

#[test]
fn the_kubernetes_jobs_box_runs_from_files_laid_out_as_a_config_map_is() {
    let manifest = include_str!("../../deploy/kubernetes/job.yaml");
    let project = on(CONTAINER, "")
        .env("API_TOKEN", "an-api-token-0123456789")
        .env("OTLP_TOKEN", "an-otlp-token-0123456789");
    let (collector, home) = (crate::support::mock::Mock::ok(), project.home.to_str().unwrap());
    for name in ["box.toml", "policy.dw"] {
        let rest = manifest.split_once(&format!("  {name}: |\n")).unwrap().1.lines();
        let lines: Vec<_> = rest.take_while(|line| line.is_empty() || line.starts_with("    ")).collect();
        let text = (lines.join("\n").replace("/var/lib/box", home))
            .replace("/workspace", project.path.to_str().unwrap())
            .replace("https://collector.example.com:4318", &format!("http://localhost:{}", collector.port));
        project.write(&format!("~/config/..2027_01_01/{name}"), text);
    }
    project.outside("cd ~/config; ln -s ..2027_01_01 ..data; ln -s ..data/box.toml ..data/policy.dw .; chmod -R a-w .").succeeds();
    assert_eq!(project.run(&["run", "--config", "../config/box.toml"]).succeeds(), "hello\n");
    assert!(project.at("~/job/private/records").exists());
    assert_eq!(collector.seen()[0].header("authorization"), "Bearer an-otlp-token-0123456789");
}
