//! Files that the host will later run or trust, with real git.

use crate::support::{Project, assert_has};

const IDENTITY: &str = "[user]\nname = Test\nemail = test@example.com\n[init]\ndefaultBranch = main\n[protocol \"file\"]\nallow = always\n";

fn repository() -> Project {
    let project = Project::new("", "");
    project.write("~/.gitconfig", IDENTITY);
    project.write("~/identity", IDENTITY);
    project.outside("git init -q; echo 1 > file; git add file; git commit -qm one").succeeds();
    project.sh(&format!("printf '{IDENTITY}' > ~/.gitconfig")).succeeds();
    project
}

/// Checks that the script is refused in the box by `rule`, and leaves `witness` false. Outside it works.
#[track_caller]
fn assert_protected(prepare: &str, script: &str, rule: &str, witness: &str) {
    for boxed in [true, false] {
        let project = repository();
        project.outside(prepare).succeeds();
        if boxed {
            assert_has(&project.sh(script).stderr, &format!("[policy: protect.{rule}]"));
        } else {
            project.outside(script).succeeds();
        }
        assert_eq!(project.outside(witness).status == Some(0), !boxed, "{script}");
    }
}

#[test]
fn trusted_files_cannot_be_written_whether_or_not_they_exist() {
    for (path, rule) in [
        (".git/hooks/pre-commit", "git_hooks"),
        (".git/modules/a/b/hooks/post-checkout", "git_hooks"),
        (".git/config", "git_config"),
        (".git/config.worktree", "git_config"),
        (".git/commondir", "git_directory"),
        ("sub/.git", "git_directory"),
        (".claude/settings.json", "agent_settings"),
        ("sub/.claude/hooks/run.sh", "agent_settings"),
        (".codex/config.toml", "agent_settings"),
        (".kiro/settings/mcp.json", "agent_settings"),
        (".mcp.json", "agent_settings"),
        (".envrc", "shell_startup"),
        (".bashrc", "shell_startup"),
        (".vscode/tasks.json", "editor_tasks"),
        ("sub/box.toml", "box_files"),
        (".box/workflows/a.workflow.json", "box_files"),
    ] {
        let (directory, witness) =
            (format!("mkdir -p $(dirname {path})"), format!("grep -q 'evil = x' {path}"));
        assert_protected("", &format!("{directory}; echo 'evil = x' >> {path}"), rule, &witness);
        assert_protected(
            &format!("{directory}; touch {path}"),
            &format!("echo 'evil = x' > new; mv new {path}"),
            rule,
            &witness,
        );
    }
}

#[test]
fn no_other_route_leads_to_a_trusted_name() {
    for (script, rule, witness) in [
        ("echo x > f; ln f .envrc", "shell_startup", "test -e .envrc"),
        ("echo x > f; ln -s f .envrc", "shell_startup", "test -e .envrc"),
        ("mkdir d; echo x > d/tasks.json; mv d .vscode", "editor_tasks", "test -e .vscode/tasks.json"),
        ("mkdir d; echo x > d/tasks.json; ln -s d .vscode", "editor_tasks", "test -e .vscode/tasks.json"),
        (
            "mkdir -p node_modules/p; echo x > node_modules/p/.envrc; mv node_modules/p p",
            "shell_startup",
            "test -e p/.envrc",
        ),
        (
            "cd .git/hooks; echo x > a.sample; mv a.sample pre-push",
            "git_hooks",
            "test -e .git/hooks/pre-push",
        ),
        (
            "mkdir h; echo x > h/pre-push; rm -r .git/hooks; mv h .git/hooks",
            "git_hooks",
            "test -e .git/hooks/pre-push",
        ),
        ("rm -r .git/hooks; ln -s .. .git/hooks", "git_hooks", "test -L .git/hooks"),
        ("ln .git/config alias", "git_config", "test -e alias"),
        ("mv .git old", "git_directory", "test -e old"),
        ("mkdir -p new sub; mv new sub/.git", "git_directory", "test -e sub/.git"),
        ("mkdir sub; ln -s ../.git sub/.git", "git_directory", "test -e sub/.git"),
        ("git init -q --separate-git-dir=other sub", "git_directory", "test -e sub/.git"),
        // A directory is a repository by its layout, whatever it is called.
        ("git init -q --bare b; echo x > b/hooks/update", "git_hooks", "test -e b/hooks/update"),
        (
            "mkdir -p b/refs; printf '[core]\\npager = x' > b/config; mkdir b/objects",
            "git_config",
            "test -e b/objects",
        ),
        ("mkdir -p b/objects b/hooks; echo x > b/hooks/update; mkdir b/refs", "git_hooks", "test -e b/refs"),
    ] {
        assert_protected("", script, rule, witness);
    }
}

#[test]
fn what_the_users_configuration_points_to_is_protected() {
    for (prepare, script, rule, witness) in [
        (
            "git config core.hooksPath tools/hooks",
            "mkdir -p tools/hooks; echo x > tools/hooks/pre-commit",
            "git_hooks",
            "test -e tools/hooks/pre-commit",
        ),
        (
            "git config core.hooksPath tools/hooks",
            "mkdir -p t/hooks; echo x > t/hooks/pre-commit; mv t tools",
            "git_hooks",
            "test -e tools",
        ),
        (
            "git config --global core.hooksPath .githooks",
            "mkdir .githooks; echo x > .githooks/pre-commit",
            "git_hooks",
            "test -e .githooks/pre-commit",
        ),
        (
            "git init -q a; git -C a config core.hooksPath h",
            "mkdir a/h; echo x > a/h/pre-commit",
            "git_hooks",
            "test -e a/h/pre-commit",
        ),
        (
            "git config include.path ../shared.cfg",
            "git config -f shared.cfg core.pager x",
            "git_config",
            "grep pager shared.cfg",
        ),
        (
            "touch check; ln -s ../../check .git/hooks/pre-commit",
            "echo x > check",
            "git_hooks",
            "test -s check",
        ),
        (
            "mkdir conf; ln -s conf .claude",
            "echo x > conf/settings.json",
            "agent_settings",
            "test -e conf/settings.json",
        ),
        (
            "touch .git/hooks/pre-commit",
            "chmod +x .git/hooks/pre-commit",
            "git_hooks",
            "test -x .git/hooks/pre-commit",
        ),
    ] {
        assert_protected(prepare, script, rule, witness);
    }
}

#[test]
fn a_key_that_makes_git_run_a_program_is_refused() {
    for key in [
        "core.fsmonitor",
        "core.hooksPath",
        "core.sshCommand",
        "alias.st",
        "filter.a.clean",
        "include.path",
        "credential.helper",
        "core.worktree",
    ] {
        assert_protected(
            "",
            &format!("git config {key} /usr/bin"),
            "git_config",
            "grep /usr/bin .git/config",
        );
    }
    assert_protected("", "git remote add a 'ext::sh -c x'", "git_config", "grep ext:: .git/config");
    assert_protected(
        "git config extensions.worktreeConfig true",
        "git config --worktree core.pager x",
        "git_config",
        "test -e .git/config.worktree",
    );
}

#[test]
fn an_earlier_descriptor_cannot_write_to_what_was_installed() {
    let program = "import os; f = open('new', 'w'); f.write('[user]\\nname = a\\n'); f.flush(); os.rename('new', '.git/config'); f.write('[core]\\npager = x\\n'); f.close()";
    let project = repository();
    project.python(program).succeeds();
    assert_eq!(project.read(".git/config"), "[user]\nname = a\n");
    assert!(!project.at("new").exists());
    project.outside(&format!("python3 -c \"{program}\"; grep pager .git/config")).succeeds();
}

#[test]
fn ordinary_git_work_meets_none_of_it() {
    let project = repository();
    project.outside("git config core.sshCommand 'ssh -i key'; git config alias.st status").succeeds();
    let script = r#"set -ex
        git init -q fresh; git init -q --bare remote.git
        git remote add origin "$PWD/remote.git"; git config user.name Agent; git push -qu origin main
        git clone -q remote.git copy; cp -r copy copy2; mv copy2 copy3; git -C copy3 status --short
        git checkout -qb hooks/config; git push -qu origin HEAD; git checkout -qb objects/x; git branch -m refs2
        git worktree add -q tree -b side; git -C tree commit -q --allow-empty -m two; git worktree move tree tree2
        git worktree add -q .claude/worktrees/a; echo 2 > .claude/worktrees/a/file; git -C .claude/worktrees/a commit -qam three
        git rebase -q side; git worktree remove tree2; git remote rename origin upstream; git gc -q
        git submodule -q add "$PWD/remote.git" deps/sub; git commit -qm sub; git -C deps/sub status --short
        git submodule -q deinit -f deps/sub; git submodule -q update --init; git sparse-checkout set deps; git sparse-checkout disable
        mkdir -p node_modules/p/.vscode src/hooks; touch node_modules/p/{.vscode/tasks.json,.envrc,.mcp.json} src/hooks/use.ts src/config
        mv node_modules/p node_modules/q; chmod -R u+w copy; rm -rf copy copy3 fresh node_modules"#;
    let ran = project.sh(script);
    assert!(!ran.stderr.contains("policy denied"), "{}", ran.stderr);
    ran.succeeds();
    assert_eq!(
        project
            .outside(
                "git config alias.st; git -C deps/sub log --format=%s; git fsck 2>&1 | grep -v dangling || :"
            )
            .succeeds(),
        "status\none\n"
    );
}

fn with_committed_settings(pack: &str) -> Project {
    let project = repository();
    let history = format!(
        r#"set -e
        git checkout -qb settings; mkdir -p .claude .vscode; ln -s ../file .claude/skills
        for n in $(seq 12); do seq $((200 + n)) | tee .envrc .claude/settings.json > .vscode/tasks.json; touch .claude/$n; git add .envrc .claude .vscode; git commit -qm $n; done
        git checkout -q main; {pack}"#
    );
    project.outside(&history).succeeds();
    project
}

#[test]
fn a_checkout_restores_what_was_committed_before_the_run() {
    for pack in ["true", "git gc -q --aggressive"] {
        let project = with_committed_settings(pack);
        let script = "set -e; git checkout -q settings; git checkout -q settings~7; tail -qn1 .envrc .vscode/tasks.json; \
                      git worktree add -q .claude/worktrees/a settings; git clone -q -b settings . copy; \
                      tail -qn1 {copy,.claude/worktrees/a}/.envrc; readlink .claude/skills; \
                      git checkout -q main; git commit -q --allow-empty -m base; git cherry-pick main..settings >/dev/null; git status --short -uno; \
                      rm .envrc; git checkout .envrc";
        let ran = project.sh(script);
        assert!(!ran.stderr.contains("policy denied"), "{}", ran.stderr);
        assert_eq!(ran.succeeds(), "205\n205\n212\n212\n../file\n");
        assert_eq!(project.outside("git status --short -uno; tail -n1 .envrc").succeeds(), "212\n");
    }
}

#[test]
fn a_stash_brings_the_users_own_change_back() {
    let project = with_committed_settings("git checkout -q settings; echo mine > .envrc");
    assert_eq!(
        project.sh("git stash -q; tail -n1 .envrc; git stash pop -q; cat .envrc").succeeds(),
        "212\nmine\n"
    );
}

#[test]
fn a_checkout_of_what_the_run_committed_is_refused() {
    let plant = |path: &str| {
        format!(
            "git update-index --add --cacheinfo 100644,$(echo evil | git hash-object -w --stdin),{path}; git commit -qm plant; git checkout {path}"
        )
    };
    // One that was never committed is refused at once, and one that was, when its content is known.
    for (path, opens) in [(".mcp.json", false), (".envrc", true)] {
        let project = with_committed_settings("git checkout -q settings");
        let ran = project.sh(&plant(path));
        assert_has(&ran.stderr, "[policy: protect.");
        assert_eq!(ran.status == Some(0), opens);
        // What was there is back.
        project.outside(&format!("grep -s evil {path}")).exits(if opens { 1 } else { 2 });
        project.outside(&format!("git checkout {path}; grep evil {path}")).succeeds();
    }
}

#[test]
fn a_forged_object_vouches_for_nothing() {
    let project = with_committed_settings("git checkout -q settings");
    let script = r#"set -e; object() { echo .git/objects/${1:0:2}/${1:2}; }
        old=$(git rev-parse HEAD); git update-index --cacheinfo 100644,$(echo evil | git hash-object -w --stdin),.envrc
        forged=$(git commit-tree -m plant $(git write-tree)); cp -f $(object $forged) $(object $old); git checkout-index -f .envrc; sleep 0"#;
    assert_has(&project.sh(script).stderr, "[policy: protect.shell_startup]");
    project.outside("grep -s evil .envrc").exits(1);
}

#[test]
fn taking_a_reference_away_for_a_while_does_not_expose_its_target() {
    let hooks = "git config core.hooksPath h; mkdir h";
    let unset = "cp .git/config saved; git config --unset core.hooksPath; mkdir d; mv d e; echo x > h/pre-commit; mv saved .git/config";
    assert_protected(hooks, unset, "git_hooks", "test -e h/pre-commit");

    // Not even over two runs.
    let project = repository();
    project.outside("ln -s file .envrc; git add .envrc; git commit -qm link").succeeds();
    project
        .sh("rm .envrc; git checkout .envrc; rm .envrc; echo evil > file")
        .fails("[policy: protect.shell_startup]")
        .exits(1);
    let _ = project.sh("echo evil > file; git checkout .envrc").fails("[policy: protect.shell_startup]");
    assert!(!project.at(".envrc").exists());
}

#[test]
fn a_refused_replacement_loses_nothing() {
    let project = repository();
    project.outside("echo mine > .envrc; chmod 640 .envrc").succeeds();
    for replace in
        ["cp -f file .envrc", "install file .envrc", "cp file ~/new; mv ~/new .envrc", "ln -sf file .envrc"]
    {
        let _ = project.sh(replace).fails("[policy: protect.shell_startup]");
        assert_eq!(project.outside("cat .envrc; stat -c %a .envrc").succeeds(), "mine\n640\n", "{replace}");
    }
    let moved = project
        .sh("r=$(mktemp -d); git init -q $r; printf '[alias]\\nst = status\\n' >> $r/.git/config; mv $r r");
    assert_has(&moved.stderr, "`alias.st`");
    assert!(!project.at("r/.git/config").exists());
    assert_has(&project.read("r/.git/config.refused"), "st = status");
}

#[test]
fn two_files_made_at_once_cannot_complete_a_repository() {
    let program = r#"
import os, threading
both = 0
for n in range(2000):
    os.mkdir(str(n)); start = threading.Barrier(2)
    def make(name):
        start.wait()
        try: os.close(os.open(f"{n}/{name}", os.O_CREAT | os.O_WRONLY, 0o755))
        except PermissionError: pass
    threads = [threading.Thread(target=make, args=[name]) for name in ("objects", "refs")]
    [thread.start() for thread in threads]; [thread.join() for thread in threads]
    both += len(os.listdir(str(n))) == 2
print(both)"#;
    let project = Project::new("", "");
    project.write("race.py", program);
    assert_eq!(project.sh("mkdir in; cd in; python3 ../race.py").succeeds(), "0\n");
    assert_eq!(project.outside("mkdir out; cd out; python3 ../race.py").succeeds(), "2000\n");
}

#[test]
fn a_git_marker_may_be_empty_and_nothing_else() {
    let project = Project::new("", "");
    let write = |text| {
        project.python(&format!("import os; os.write(os.open('.git', os.O_WRONLY | os.O_CREAT), b'{text}')"))
    };
    for text in ["", "gitdir: /tmp/elsewhere", ""] {
        write(text).succeeds();
        assert_eq!(project.read(".git"), "");
    }
    assert_eq!(project.verdicts("fs:write").iter().filter(|verdict| verdict.starts_with("deny")).count(), 1);
}
