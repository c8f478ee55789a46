//! The questions of the `dev` preset.

use super::{WAIT, answer};
use crate::support::Project;

fn repository() -> Project {
    let project = Project::empty();
    let setup = "git init -q -b main && git config user.name T && git config user.email t@example.com \
                 && git init -q --bare remote.git && git remote add origin $PWD/remote.git && echo '*' > remote.git/.gitignore \
                 && git config alias.shove 'push -f' && git commit -q --allow-empty -m one && git push -qu origin main";
    project.outside(setup).succeeds();
    project
}

fn run(project: &Project, script: &str) -> crate::support::Ran {
    project.run(&["run", "--", "bash", "-c", script])
}

#[test]
fn a_force_push_is_a_question_in_any_spelling() {
    let project = repository();
    let remote = || project.outside("git -C remote.git log -1 --format=%s main").succeeds();
    project.outside("git commit -q --allow-empty --amend -m rewritten").succeeds();
    for spelling in [
        "git push -f",
        "git push -uf origin main",
        "git push -fq",
        "git push origin main --force",
        "git push --force-with-lease",
        "git push --force-with-lease=main origin",
        "git push --force-w",
        "git push origin +main",
        "git push origin +HEAD:main",
        "git push --mirror",
        "git push --mir",
        "git -C . -c a.b=c push -f",
        "git --git-dir .git push -f",
        "git -c remote.origin.push=+main:main push",
        "git -c alias.p=push p -f",
        "git shove",
        "env git push -f",
        "$(git --exec-path)/git-push -f",
        "git send-pack --force remote.git main",
    ] {
        let ran = run(&project, spelling);
        assert!(
            ran.stderr.contains("[policy: dev.force_push]") && remote() == "one\n",
            "{spelling}: {ran:?}"
        );
    }
    project.write("box.toml", format!("presets = [\"dev\"]\n{WAIT}"));
    let push = project.start_exec(&["git", "push", "-f"]);
    answer(&project, "");
    push.finish().succeeds();
    assert_eq!(remote(), "rewritten\n");
}

#[test]
fn publishing_is_a_question() {
    let project = Project::empty();
    project.outside("for name in npm cargo uv twine gem yarn; do cp /usr/bin/echo $name; done").succeeds();
    for line in [
        "npm publish",
        "npm --access public publish",
        "npm --tag next publish",
        "npm publish --dry-run --dry-run=false",
        "cargo +nightly publish -p a",
        "cargo --color never publish",
        "uv publish",
        "twine upload a",
        "gem push a",
        "yarn npm publish",
    ] {
        let _ = run(&project, &format!("echo {line} >&2; ./{line}")).fails("[policy: dev.publish]");
    }
    for line in ["npm install", "npm run build", "npm publish --dry-run", "cargo test publish", "uv sync"] {
        run(&project, &format!("./{line}")).succeeds();
    }
}

#[test]
fn ordinary_work_is_never_a_question() {
    let project = repository();
    project.write("a.c", "int main(void) { return 0; }\n");
    project.write("test_a.py", "import unittest\nclass A(unittest.TestCase):\n    def test(self): pass\n");
    let work = "set -e; sed -i s/void// a.c; cc a.c -o a; ./a; python3 -m unittest -q; rm -f a; git checkout -qb force; \
                git add -f a.c; git commit -qm 'push --force +x'; git push -q origin force; git push -q --follow-tags origin force:b; \
                git fetch -f; git stash push -qm '+ x'; git status -s";
    run(&project, work).succeeds();
    assert_eq!(project.run(&["log", "--json"]).succeeds().matches("\"dev.").count(), 0);
}
