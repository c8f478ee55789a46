//! Kills, damage, full disks, rotation and the hash chain.

use std::time::Duration;

use nix::sys::signal::{Signal, kill};

use super::{command, forbid};
use crate::history::{NO_EGRESS, labelled};
use crate::support::processes::supervisor_of;
use crate::support::{Project, assert_has};

#[test]
fn two_hundred_kills_at_random_moments_lose_nothing() {
    let made = "formerly within 1h Box::Action::\"fs:write\"::granted{ input.path: context.input.path }";
    let seen = "formerly within 1h Box::Action::\"fs:write\"::response{ input.path: context.input.path }";
    let policy = forbid("made", "fs:delete", &format!("unless temporal {{ {made} }}"))
        + &*forbid(
            "seen",
            "fs:write",
            &format!(
                "when {{ context.input.operation == Box::FsWriteOperation::\"set_permissions\" }} unless temporal {{ {seen} }}"
            ),
        );
    let (project, mut rng, mut used) =
        (Project::new("", &policy), fastrand::Rng::with_seed(6), String::new());
    project.directory("out");
    for round in 0..200 {
        let mut run = project.start_exec(&[
            "bash",
            "-c",
            &format!("echo; for ((n = 0; ; n++)); do : > out/{round}-$n && echo out/{round}-$n; done"),
        ]);
        run.line();
        // The first of them opens the history, so some kills land in that.
        std::thread::sleep(Duration::from_micros(rng.u64(..40_000)));
        kill(supervisor_of(&run), Signal::SIGKILL).unwrap();
        let ran = run.finish();
        assert!(!ran.stderr.contains("history"), "{}", ran.stderr);
        used += &ran.stdout;
    }
    assert!(used.lines().count() > 200);
    project.write("used", &used);
    // Each file that a program got has its response, and each that exists has its permit.
    project.sh("xargs chmod 600 < used && find out -type f -delete").succeeds();
    project.write("out/other", "");
    let _ = project.sh("chmod 600 out/other; rm out/other").fails("[policy: made]").fails("[policy: seen]");
    command(&project, "log --verify").succeeds();
}

#[test]
fn a_damaged_history_stops_the_box_until_it_is_reset() {
    for damage in [
        "rm -r history",
        "truncate -s 100 history/db",
        "printf XXXX | dd of=history/db bs=1 conv=notrunc seek=$(grep -abo list.csv history/db | tail -1 | cut -d: -f1)",
    ] {
        let project = labelled(NO_EGRESS);
        project.sh("cat customer-data/list.csv").succeeds();
        project.outside(&format!("cd {}/private; {damage}", project.box_dir().display())).succeeds();
        project.sh("true").fails("the history in").fails("`box history reset`").exits(125);
        command(&project, "history reset --yes").succeeds();
        project.sh("cat customer-data/list.csv").succeeds();
    }
}

#[test]
fn a_full_disk_denies_with_the_way_out() {
    let project = labelled(NO_EGRESS);
    let script = r#"mkdir ~/state; mount -t tmpfs -o size=3m none ~/state; export XDG_STATE_HOME=~/state
        boxed() { unshare --map-user=1 --map-group=1 box exec --config box.toml -- bash -c "$1"; }
        mkfifo ask done; (cat ask; cat /dev/zero > ~/state/filler 2>/dev/null; echo > done) &
        boxed 'cat c*/*; echo > ask; read _ < done; for _ in {1..999}; do read _ < c*/* || break; done; cat c*/*'
        rm ~/state/filler; boxed 'cat c*/*'"#;
    project.write("script", script);
    let ran = project.outside("unshare --map-root-user --mount bash script");
    assert!(ran.stderr.contains("No space left") && ran.stderr.contains("free some space"), "{}", ran.stderr);
    assert_eq!(ran.succeeds().matches("7,basic").count(), 2);
}

#[test]
fn records_rotate_under_their_limit_and_still_verify() {
    let project = Project::new("[log]\nmax_size = \"1MiB\"\n", "");
    project.sh("touch first").succeeds();
    project.sh("for n in {1..6000}; do : > f$n; done").succeeds();
    let size = |project: &Project| {
        project.outside(&format!("cat {}/private/records/* | wc -c", project.box_dir().display())).succeeds()
    };
    crate::support::eventually("it has rotated", || {
        (800_000..=1 << 20).contains(&size(&project).trim().parse::<u32>().unwrap())
    });
    let writes = project.verdicts("fs:write");
    assert_eq!(writes.last().unwrap(), "permit ~/project/f6000");
    assert!(!writes.concat().contains("first"));
    assert_has(&command(&project, "log --verify").succeeds(), "its start has been rotated away");
    project.configure(
        "",
        &forbid(
            "new",
            "fs:delete",
            "when temporal { formerly within 1h Box::Action::\"fs:write\"::response{} }",
        ),
    );
    assert_has(&project.sh("true").stderr, "holds from");
    project
        .outside(&format!("cd {}/private/records; rm $(ls -t | sed -n 9p)", project.box_dir().display()))
        .succeeds();
    let broken = command(&project, "log --verify");
    assert_has(&broken.stdout, "the part before this one is missing");
    broken.exits(1);
}

#[test]
fn verify_finds_an_edited_removed_or_moved_line() {
    let project = Project::new("", "");
    project.sh("for n in 1 2 3 4; do : > f$n; done").succeeds();
    let file = format!("{}/private/records/*", project.box_dir().display());
    project.outside(&format!("cp {file} original")).succeeds();
    for (edit, found) in [
        ("", "intact  7 lines"),
        ("4s/f2/g2/", ".jsonl:4: this line was edited"),
        ("$s/\"status\":0/\"status\":1/", ".jsonl:7:"),
        ("1d", ".jsonl:1:"),
        ("5d", ".jsonl:5:"),
        ("4{h;d};5G", ".jsonl:4:"),
        ("3p", ".jsonl:4:"),
        ("6,$d", "it has no end"),
    ] {
        project.outside(&format!("sed '{edit}' original > {file}")).succeeds();
        let verified = command(&project, "log --verify");
        assert_has(&verified.stdout, found);
        verified.exits(found.contains(".jsonl").into());
    }
}

#[test]
fn each_remembered_event_reaches_the_disk() {
    let rule = r#"forbid (principal, action == Box::Action::"fs:delete", resource)
        when temporal { count_within(1h, Box::Action::"fs:write"::response{ input.source: "agent" }) >= 100 };"#;
    let syncs = |policy| {
        let traced = "strace -f -e fdatasync -o ~/trace box exec --config box.toml -- touch $(seq 10); grep -c 'fdatasync(' ~/trace";
        Project::new("", policy).outside(traced).stdout.trim().parse::<usize>().unwrap()
    };
    assert!(syncs(rule) >= syncs("") + 10);
}
