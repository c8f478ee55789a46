//! `box diff` and `box undo`.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::sys::signal::{Signal, kill};

use crate::support::processes::supervisor_of;
use crate::support::terminal::Terminal;
use crate::support::{Project, assert_has};

/// Each path's mode, and its bytes or its target.
type Tree = BTreeMap<PathBuf, (u32, Vec<u8>)>;

fn tree(directory: &Path) -> Tree {
    let mut all = Tree::new();
    for path in directory.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        let file = path.symlink_metadata().unwrap();
        all.extend(if file.is_dir() { tree(&path) } else { Tree::new() });
        let target =
            || path.read_link().map(|own| own.into_os_string().into_encoded_bytes()).unwrap_or_default();
        let content = if file.is_file() { fs::read(&path).unwrap() } else { target() };
        all.insert(path, (file.mode(), content));
    }
    all
}

#[track_caller]
fn assert_is(project: &Project, expected: &Tree) {
    let now = tree(&project.path);
    let differs = |path: &&PathBuf| now.get(*path) != expected.get(*path);
    let other: Vec<_> = now
        .keys()
        .chain(expected.keys())
        .filter(differs)
        .take(6)
        .map(|path| (path, now.get(path), expected.get(path)))
        .collect();
    assert!(other.is_empty(), "now, then expected: {other:?}");
}

fn prepared(script: &str) -> Project {
    let project = Project::empty();
    project.outside(&format!("set -e; {script}")).succeeds();
    project
}

#[test]
fn after_rm_rf_everything_comes_back_and_that_can_be_undone() {
    let project = prepared(
        "git init -q; mkdir -p src/deep empty sealed; echo code > src/a.rs; echo '#!/bin/sh' > run; chmod 751 run; \
         git add -A; git -c user.name=t -c user.email=t@example.com commit -qm first; echo KEY=1 > .env; echo x > $'odd\\xff\\n'; \
         echo one > twin; ln twin src/twin; ln -s ../run src/link; ln -s /nowhere dangling; mkfifo pipe; \
         head -c 3000000 /dev/urandom > src/deep/large; echo x > sealed/a; chmod 500 sealed; cp run .git/hooks/pre-push",
    );
    let before = tree(&project.path);
    let summary = project.run(&["run", "--", "bash", "-c", "chmod -R u+w .; rm -rf ./* ./.[!.]*"]).stderr;
    assert_has(&summary, "11 deleted (.env, dangling, odd");
    assert_is(&project, &Tree::new());
    project.run(&["undo"]).succeeds();
    assert_is(&project, &before);
    let check = "git fsck 2>&1; git --no-optional-locks status -suno; stat -c %h twin run";
    assert_eq!(project.outside(check).succeeds(), "2\n1\n");
    project.run(&["undo", "--yes"]).succeeds();
    assert_is(&project, &Tree::new());
    project.run(&["undo"]).succeeds();
    assert_is(&project, &before);
}

#[test]
fn random_operations_are_undone_and_done_again() {
    let project = Project::empty();
    project.write("operations.py", include_str!("programs/random_operations.py"));
    project.outside("python3 operations.py 0 120 400").succeeds();
    project
        .outside(
            "find [0-9]* -type f -exec sh -c 'for f; do chmod u+w \"$f\"; echo \"$f\" >> \"$f\"; done' sh {} +",
        )
        .succeeds();
    let mut trees = vec![tree(&project.path)];
    for round in 1..=2 {
        project.dev(&format!("ROUND={round} /usr/bin/python3 operations.py 0 120 400")).succeeds();
        trees.push(tree(&project.path));
    }
    assert!(trees[0].iter().filter(|(path, own)| trees[1].get(*path) != Some(own)).count() > 200);
    for expected in [1, 2, 1] {
        project.run(&["undo"]).succeeds();
        assert_is(&project, &trees[expected]);
    }
    let runs = project.run(&["diff", "--runs"]).succeeds();
    project.run(&["undo", "--run", runs.split(' ').next().unwrap()]).succeeds();
    assert_is(&project, &trees[0]);
}

#[test]
fn diff_shows_what_differs_as_plain_text() {
    let project = prepared(
        "git init -q; echo target > .gitignore; printf 'a\\nb\\n' > edited; echo x > gone; echo x > same; echo x > tool",
    );
    let script = r"printf 'a\n\e[2Jc\n' > edited; rm gone; echo x > same; chmod 755 tool; echo new > $'n\ew'; printf '\0' > binary; \
                   touch passing; rm passing; mkdir target; touch target/{a,b}; git add same";
    project.dev(&script.replace("\\\n", "")).succeeds();
    let shown = project.run(&["diff"]).succeeds();
    for part in [
        "changed  edited\n--- a/edited\n+++ b/edited\n@@ -1,2 +1,2 @@\n a\n-b\n+\\u{1b}[2Jc\n",
        "deleted  gone\n",
        "added    n\\u{1b}w\n",
        "mode 100644 to 100755",
        "0 bytes to 1, not shown as text",
        "2 changes in target/",
        "changes in .git/",
    ] {
        assert_has(&shown, part);
    }
    assert!(!["same", "passing", "\x1b"].iter().any(|part| shown.contains(part)), "{shown}");
    assert_eq!(project.run(&["diff", "--stat", "target/a"]).succeeds(), "added    target/a\n");
    assert_has(&project.run(&["diff", "--json", "gone"]).succeeds(), r#""change":"deleted""#);

    let mut terminal = Terminal::new(&project);
    for (prefix, coloured) in [("", true), ("NO_COLOR=1 ", false)] {
        terminal.enter(&format!("{prefix}box diff gone"));
        assert_eq!(terminal.expect("ready> ").contains('\x1b'), coloured);
    }
    terminal.enter("box undo gone");
    terminal.expect("1 deleted (gone)? [y/N]");
    terminal.enter("y");
    terminal.expect("1 file put back");
    assert_eq!((&*project.read("gone"), project.at("binary").exists()), ("x\n", true));
}

#[test]
fn a_later_change_is_left_unless_it_is_forced_and_is_not_lost_even_then() {
    let project = prepared("echo old | tee a b c > d");
    project.dev("echo agent | tee a b > c; mkdir new; touch new/own").succeeds();
    project.outside("echo user | tee a > new/users").succeeds();
    project.run(&["undo", "c"]).succeeds();
    assert_eq!([project.read("b"), project.read("c")], ["agent\n", "old\n"]);
    project.run(&["undo"]).fails("a: it has changed since the run").fails("new: it holds something").exits(1);
    assert_eq!(["a", "b", "new/users"].map(|name| project.read(name)), ["user\n", "old\n", "user\n"]);

    let said = project.run(&["undo", "--force", "a"]).stderr;
    assert_has(&said, "put back all the same:\n  a\n");
    assert_eq!(project.read("a"), "old\n");
    project.run(&["undo", "a"]).succeeds();
    assert_eq!(project.read("a"), "user\n");
}

#[test]
fn a_refresh_of_gits_index_is_no_change_and_staging_is_one() {
    let commit = "git add -A; git -c user.name=t -c user.email=t@example.com commit -qm x";
    let project = prepared(&format!("git init -q; echo old | tee a > b; {commit}"));
    project.dev(&format!("echo new > a; {commit}")).succeeds();
    project.outside("touch -d yesterday b; git status").succeeds();
    project.dev("touch -d today b; git status").succeeds();
    project.run(&["undo"]).succeeds();
    assert_eq!(project.outside("git status -s; git rev-list --count HEAD; cat a").succeeds(), "1\nold\n");
    project.outside("touch c; git add c").succeeds();
    project.run(&["undo"]).fails(".git: it has changed since").exits(1);
}

#[test]
fn a_change_by_the_user_between_two_runs_is_a_later_one() {
    let project = prepared("echo old > a");
    project.dev("echo first > a").succeeds();
    project.write("a", "user");
    project.dev("echo second > a").succeeds();
    project.run(&["undo"]).succeeds();
    let runs = project.run(&["diff", "--runs"]).succeeds();
    project.run(&["undo", "--run", runs.split(' ').next().unwrap()]).fails("changed since").exits(1);
    assert_eq!(project.read("a"), "user");
}

#[test]
fn it_follows_no_link_out_of_the_project_and_runs_nothing_of_it() {
    let project =
        prepared("mkdir -p sub ~/other; echo inner | tee sub/a > b; echo outer | tee ~/other/a > ~/other/b");
    let (outside, before) = (tree(&project.at("~/other")), tree(&project.path));
    project.dev("rm -r sub b; ln -s ~/other sub; ln -s ~/other/b b").succeeds();
    assert!(!project.run(&["diff"]).succeeds().contains("outer"));
    project.run(&["undo", "sub/a", "b"]).succeeds();
    assert_is(&project, &before);

    project.dev("echo changed > sub/a").succeeds();
    project.outside("mv sub moved; ln -s ~/other sub").succeeds();
    project.run(&["undo", "--force"]).fails("sub/a: ").exits(1);
    assert_eq!(tree(&project.at("~/other")), outside);
}

#[test]
fn what_was_kept_cannot_be_changed_through_a_descriptor_or_another_name() {
    let project = Project::new("", "");
    project.outside("echo old | tee a b > c; ln b twin").succeeds();
    project
        .sh("exec 3< a; rm a b; echo spoilt > /proc/self/fd/3; echo spoilt > twin; mv c d; echo spoilt > d")
        .succeeds();
    project.run(&["undo", "--config", "box.toml"]).succeeds();
    assert_eq!(["a", "b", "c", "twin"].map(|name| project.read(name)), ["old\n"; 4]);
}

#[test]
fn a_file_that_is_moved_by_linking_comes_back_and_shares_nothing_with_the_store() {
    let project = prepared("echo target > .gitignore; mkdir target; echo old | tee a > target/a");
    let before = tree(&project.path);
    project.dev("for own in . target; do ln $own/a $own/b; rm $own/a; done").succeeds();
    assert_eq!(project.outside("stat -c %h b target/b").succeeds(), "1\n1\n");
    project.run(&["undo"]).succeeds();
    assert_is(&project, &before);
}

#[test]
fn a_killed_run_can_be_undone_and_a_running_one_cannot() {
    for kills_supervisor in [false, true] {
        let project = prepared("git init -q; echo old | tee a > b");
        let (before, status) = (tree(&project.path), "git status --porcelain --ignored");
        let mut run = project.start(&["run", "--", "bash", "-c", "echo new > a; mv b c; echo; read"]);
        run.line();
        assert_eq!(project.outside(status).succeeds(), "?? a\n?? c\n");
        project.run(&["undo"]).fails("has not ended").exits(125);
        kill(if kills_supervisor { supervisor_of(&run) } else { run.pid() }, Signal::SIGKILL).unwrap();
        assert_eq!(project.outside(status).succeeds(), "?? a\n?? c\n");
        project.run(&["undo"]).succeeds();
        assert_is(&project, &before);
    }
}

#[test]
fn at_its_limit_it_gives_up_ignored_directories_first_and_says_so() {
    let project = Project::new("[undo]\nmax_size = \"4MiB\"\n", "");
    let fill = "echo node_modules > .gitignore; mkdir node_modules vendor; \
                for file in node_modules/{a,b,c} vendor/a work; do head -c 1000000 /dev/urandom > $file; done; head -c 5000000 /dev/zero > huge";
    project.outside(fill).succeeds();
    let before = tree(&project.path);
    let said = project.sh("rm -r .gitignore node_modules vendor work huge").stderr;
    assert_has(&said, "could not keep 1 file, such as huge");
    assert_has(&said, "could not keep 3 files in ignored directories");
    let size = project.outside(&format!("du -sk {}/private/undo", project.box_dir().display())).succeeds();
    assert!(size.split('\t').next().unwrap().parse::<u32>().unwrap() < 4096, "{size}");
    project.run(&["undo", "--config", "box.toml"]).fails("huge: its content was not kept").exits(1);
    let mut expected = before;
    expected.retain(|path, _| !path.ends_with("huge") && !path.parent().unwrap().ends_with("node_modules"));
    assert_is(&project, &expected);
}

/// A file stands where the directory of journals would be made.
fn with_no_place_for_journals(config: &str) -> Project {
    let project = Project::new(config, "");
    project.write("work", "old\n");
    project.sh("true").succeeds();
    project.outside(&format!(": > {}/private/undo", project.box_dir().display())).succeeds();
    project
}

#[test]
fn a_change_that_cannot_be_noted_is_denied() {
    let project = with_no_place_for_journals("");
    let before = tree(&project.path);
    for script in ["echo new > work", "rm -f work", "mv work moved", "chmod 700 work", "mkdir made"] {
        project.sh(script).fails("cannot be noted for undo").exits(1);
        assert_is(&project, &before);
    }
    project.sh("rm -f work; cat work > ${TMPDIR:-/tmp}/scratch").succeeds();
    project.configure("[undo]\nmax_size = \"0MiB\"\n", "");
    project.sh("echo new > work").succeeds();
}

#[test]
fn the_summary_has_its_denials_though_the_journal_has_failed() {
    let project = with_no_place_for_journals("deny = [\"secret\"]\n");
    project.write("secret", "");
    let said =
        project.run(&["run", "--config", "box.toml", "--", "sh", "-c", "cat secret; rm -f work"]).stderr;
    assert_has(&said, "this run may not be undone in full");
    assert_has(&said, "box: denied fs:read ~/project/secret [filesystem.deny]");
}

#[test]
fn a_move_copies_nothing_and_state_on_another_file_system_works() {
    let state = tempfile::TempDir::new_in("/dev/shm").unwrap();
    fs::set_permissions(&state, std::os::unix::fs::PermissionsExt::from_mode(0o777)).unwrap();
    let project = prepared("mkdir data; head -c 9000000 /dev/zero > data/a; echo old > b")
        .env("XDG_STATE_HOME", state.path().to_str().unwrap());
    let before = tree(&project.path);
    project.dev("mv data moved; chmod 600 moved/a; rm b").succeeds();
    assert_eq!(project.outside("find $XDG_STATE_HOME -size +1M").succeeds(), "");
    project.run(&["undo"]).succeeds();
    assert_is(&project, &before);
}

#[test]
fn a_repository_that_has_moved_on_is_never_broken() {
    let project = prepared(
        "git init -q; git config user.name t; git config user.email t@example.com; echo old > a; git add a; git commit -qm first",
    );
    project.dev("echo new | tee a > b; git add -A").succeeds();
    project.outside("git commit -qm mine").succeeds();
    project.run(&["undo"]).fails("left as they are:\n  .git: it has changed since the run\nbox").exits(1);
    let check = "git fsck --no-dangling && git show HEAD:b && cat a";
    assert_eq!(project.outside(check).succeeds(), "new\nold\n");
    project.run(&["undo", "--force"]).succeeds();
    assert_eq!(project.outside(check).succeeds(), "new\nold\n");
}

#[test]
fn a_file_that_was_moved_and_then_edited_is_neither_lost_nor_taken_for_its_earlier_self() {
    let project = prepared("echo precious > n");
    project.dev("mv n m").succeeds();
    project.write("m", "PRECIOUS\n");
    for flags in [&["undo"][..], &["undo", "--force"]] {
        project.run(flags).fails("n: its content was not kept").exits(1);
        assert_eq!(project.outside("ls; cat m").succeeds(), "m\nPRECIOUS\n");
    }
}

#[test]
fn a_run_that_leaves_things_as_they_were_is_passed_over_and_a_partial_undo_is_reversed() {
    let project = prepared("mkdir sub; echo old | tee a b > c");
    project.dev("echo agent | tee a > b").succeeds();
    project.dev("touch c notes; rm notes").succeeds();
    project.outside("echo user | tee b c > notes").succeeds();
    assert_has(
        &project.outside("cd sub; box undo").stderr,
        &format!("One in {} has", project.path.display()),
    );
    let all = || project.outside("cat a b c notes").succeeds().replace('\n', " ");
    project.run(&["undo"]).exits(1);
    assert_eq!(all(), "old user user user ");
    project.run(&["undo"]).succeeds();
    assert_eq!(all(), "agent user user user ");
    project.run(&["undo", "--force"]).succeeds();
    assert_eq!(all(), "old old user user ");
}
