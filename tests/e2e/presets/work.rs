//! A developer's ordinary work, with no configuration.

use std::io::{Read, Write};

use super::CHROMIUM;
use crate::gateway::clients::public_hosts;
use crate::support::host::{by_mode, is_landlock};
use crate::support::mock::Mock;
use crate::support::raw::{RawServer, free_port};
use crate::support::rust::TOOLCHAIN;
use crate::support::terminal::Terminal;
use crate::support::{Project, assert_has, npm, python};

const IDENTITY: &str =
    "[user]\n\tname = Ann \\\"A\\\" Example\n\temail = ann@example.com\n[init]\n\tdefaultBranch = main\n";

/// With the pinned tools on the user's PATH, and mocks for the registries.
fn equipped() -> (Project, Mock, RawServer) {
    let (project, origin, proxy) = public_hosts("");
    project.write("~/packages.py", include_str!("../programs/packages.py"));
    project.outside("rm box.toml policy.dw; cd; /usr/bin/python3 packages.py").succeeds();
    let [python, modules, rust] =
        [&python::ENVIRONMENT, &npm::MODULES, &TOOLCHAIN].map(|path| path.display());
    (project.with_path(&format!("{python}/bin:{modules}/.bin:{modules}/.node/bin:{rust}/bin")), origin, proxy)
}

/// Nothing in it may be denied or asked about.
#[track_caller]
fn work(project: &Project, script: &str) -> String {
    let output = project.dev(script).succeeds();
    assert_eq!(project.run(&["log", "--denied"]).succeeds(), "");
    output
}

#[test]
fn git_works_with_the_users_identity_and_none_of_their_credentials() {
    let project = Project::empty();
    let secrets = "[http]\n\textraHeader = Authorization: hunter2\n[url \"https://hunter2@github.com/\"]\n\tinsteadOf = gh:\n\
                   [commit]\n\tgpgSign = true\n[includeIf \"gitdir:~/project/\"]\n\tpath = work.inc\n[includeIf \"gitdir:~/else/\"]\n\tpath = other.inc\n";
    project.write("~/.gitconfig", format!("\u{feff}{IDENTITY}{secrets}").replace('\n', "\r\n"));
    project.write("~/work.inc", "[user] email = ann@work.example # at work\n");
    project.write("~/other.inc", "[user]\nemail = wrong@example.com\n");
    project.write("~/.config/git/ignore", "*.swp\n");
    let script = "git init -q; echo a | tee a > a.swp; git add -A; git commit -qm first; git init -q --bare ~/remote; \
                  git remote add origin ~/remote; git push -qu origin main; git worktree add -q trees/topic; \
                  (cd trees/topic; echo b > b; git add -A; git commit -qm second); echo c > c; git add c; git commit -qm third; \
                  git -C trees/topic rebase -q main; git log --format='%an %ae %s' topic; git ls-files; git config -l";
    let output = work(&project, script);
    assert_has(
        &output,
        "Ann \"A\" Example ann@work.example second\nAnn \"A\" Example ann@work.example third\n",
    );
    assert_has(&output, " first\na\nc\n");
    assert!(!output.contains("hunter2"), "{output}");
    assert_eq!(
        project.outside("git status -s; git config branch.main.remote; find .git -name '*.lock'").succeeds(),
        "?? trees/\norigin\n"
    );
}

#[test]
fn git_keeps_its_filters_or_stops_and_a_worktree_that_only_the_box_has_is_told_of() {
    let project = Project::empty();
    let filters = "[filter \"lfs\"]\nclean = git-lfs clean -- %f\n[filter \"own\"]\nclean = crypt hunter2\nrequired = true\n";
    project.write("~/.gitconfig", format!("{IDENTITY}{filters}"));
    project.script("~/bin/git-lfs", "#!/bin/sh\necho pointer");
    project.write(".gitattributes", "large filter=lfs\nprivate filter=own\n");
    let path = project.at("~/bin");
    let project = project.with_path(path.to_str().unwrap());
    assert_eq!(
        work(
            &project,
            "git init -q; echo x | tee large > private; git add large; git commit -qm a; git show :large"
        ),
        "pointer\n"
    );
    let _ = project.dev("git add private").fails("clean filter 'own' failed");
    assert_has(
        &project.run(&["run", "--", "git", "worktree", "add", "../beside"]).stderr,
        by_mode("beside is outside the workspace", "'~/beside' [policy: invisible]"),
    );
}

#[test]
fn a_linked_worktree_reaches_its_repository_and_a_forged_one_does_not() {
    let project = Project::empty();
    project.write("~/.gitconfig", IDENTITY);
    let make = "git init -q ~/main; cd ~/main; echo private > untracked; git commit -q --allow-empty -m first; git worktree add -q ~/project";
    project.outside(make).succeeds();
    work(&project, "echo a > a; git add -A; git commit -qm second; ! test -e ~/main/untracked");
    assert_has(&project.outside("git -C ~/main log project").succeeds(), "second");
    let _ = project.dev("echo x > ~/main/.git/hooks/pre-push").fails("protect.git_hooks");
    let forged = "mkdir ~/forged; cd ~/forged; cp ~/project/.git .; box exec -- git log";
    let _ = project.outside(forged).fails("not a git repository");
}

#[test]
fn commits_are_signed_by_the_users_agent_once_its_socket_is_granted() {
    let project = Project::empty();
    project.write(
        "~/.gitconfig",
        format!(
            "{IDENTITY}[gpg]\nformat = ssh\n[commit]\ngpgsign = true\n[user]\nsigningkey = ~/.ssh/key.pub\n"
        ),
    );
    project.write("box.toml", "presets = [\"dev\"]\nagent.sockets = [\"$SSH_AUTH_SOCK\"]\n");
    let inside =
        "git init -q; git commit -q --allow-empty -m signed; git cat-file commit HEAD; ! ls ~/.ssh/key";
    let script = format!(
        "box exec --config box.toml -- ssh-keygen -q -t ed25519 -N '' -f key; mkdir ~/.ssh; mv key* ~/.ssh; \
         ssh-agent sh -c 'ssh-add -q ~/.ssh/key; box exec --config box.toml -- bash -ec \"{inside}\"'"
    );
    assert_has(&project.outside(&script).succeeds(), "BEGIN SSH SIGNATURE");
}

#[test]
fn python_works_with_pip_pytest_uv_and_processes() {
    let (project, _origin, _proxy) = equipped();
    for wheel in python::WHEELS.read_dir().unwrap().map(|entry| entry.unwrap()) {
        let file = wheel.file_name().into_string().unwrap();
        let Some((name, _)) = file.split_once('-') else { continue };
        project.write(
            &format!("~/registries/files.pythonhosted.org/{file}"),
            std::fs::read(wheel.path()).unwrap(),
        );
        project.write(
            &format!("~/registries/pypi.org/simple/{name}/index"),
            format!("<a href=\"https://files.pythonhosted.org/{file}\">{file}</a>"),
        );
    }
    project.write(
        "test_it.py",
        "import asyncio, multiprocessing as m\n\
         def test_pool():\n with m.Pool(2) as pool: assert pool.map(abs, [-1, -2]) == [1, 2]\n\
         def test_manager():\n with m.Manager() as manager: assert manager.dict(a=1)['a'] == 1\n\
         def test_asyncio():\n async def main(): return await (await asyncio.create_subprocess_exec('true')).wait()\n assert asyncio.run(main()) == 0\n",
    );
    assert_has(
        &work(&project, "python3 -m venv .venv; .venv/bin/pip install -q pytest; .venv/bin/pytest -q"),
        "3 passed",
    );
    let ran = project.dev("uv init -q app; cd app; uv add -q demo; uv run -q python -m demo");
    assert_eq!((&*ran.stdout, &*ran.stderr), ("demo\n", ""));
}

#[test]
fn npm_and_pnpm_install_and_keep_their_stores_out_of_the_project() {
    let (project, _origin, _proxy) = equipped();
    for (name, install) in [("npm", "npm install"), ("pnpm", "pnpm add")] {
        let script = format!(
            "mkdir {name}; cd {name}; echo '{{}}' > package.json; {install} @scope/demo >&2; node -r @scope/demo -e 0"
        );
        assert_eq!(work(&project, &script), "demo\n");
    }
    assert_eq!(project.outside("ls -A; find . -name '*store*'").succeeds(), "npm\npnpm\n");
}

#[test]
fn cargo_go_and_make_build_and_run() {
    let (project, _origin, _proxy) = equipped();
    project.write(
        "go/main.go",
        "package main\nimport _ \"example.com/demo\"\nfunc main() { print(\"built\\n\") }\n",
    );
    project.write("c/a.c", "#include <stdio.h>\nint main(void) { puts(\"built\"); }\n");
    for script in [
        "cargo new -q app; cd app; cargo add -q demo; cargo run -q | sed 's/Hello.*/built/'",
        "cd go; export GONOSUMDB=example.com; (go mod init app; go get example.com/demo@v1.0.0) >&2; go run . 2>&1",
        "cd c; make -s CC=gcc a; ./a > $(mktemp); cat ${TMPDIR:-/tmp}/tmp.*",
    ] {
        assert_eq!(work(&project, script), "built\n");
    }
    project.outside("ls ~/.cargo ~/go ~/.cache").exits(2);
}

#[test]
fn toolchains_are_read_only_and_what_is_beside_them_is_not_visible() {
    let project = Project::empty().env("TMPDIR", &format!("/{}", "long".repeat(50)));
    let say = |file: &str| format!("#!/bin/sh\ncat ~/{file}\n");
    for (program, needs) in [
        (".cargo/bin/rustup", ".rustup/toolchains/stable/own"),
        (".nvm/versions/node/v22/bin/nodejs", ".nvm/versions/node/v22/include/node/own"),
        (".pyenv/shims/pypy", ".pyenv/versions/3/own"),
        ("sdk/go1/bin/gotool", "sdk/go1/pkg/tool/own"),
        ("jdk/21/bin/jtool", "jdk/21/lib/modules"),
        ("store/tool/bin/linked", ".local/share/uv/python/cpython/bin/own"),
    ] {
        project.script(&format!("~/{program}"), &say(needs));
        project.write(&format!("~/{needs}"), "x");
    }
    let hidden = [
        ".cargo/credentials.toml",
        ".cargo/config.toml",
        ".nvm/versions/node/v22/etc/npmrc",
        "scripts/notes",
        "scripts/bin/.env",
        "private",
    ];
    hidden.iter().for_each(|file| project.write(&format!("~/{file}"), "secret"));
    project.write("~/scripts/pyvenv.cfg", "");
    let links = "cd; mkdir -p scripts/bin profile; ln -s 21 jdk/current; ln -s ~/store/tool/bin/linked ~/private profile; ln -s profile .nix-profile";
    project.outside(links).succeeds();
    let path = ".cargo/bin .nvm/versions/node/v22/bin .pyenv/shims sdk/go1/bin jdk/current/bin .nix-profile scripts/bin project/bin";
    let path: Vec<_> = path.split(' ').map(|own| format!("{}/{own}", project.home.display())).collect();
    let project = project.with_path(&path.join(":"));
    assert_eq!(work(&project, "rustup; nodejs; pypy; gotool; jtool; linked; mktemp >/dev/null"), "xxxxxx");
    let _ = project.dev("touch ~/.pyenv/versions/new").fails("read-only");
    // Nor can a link that a run has left on the PATH choose what the next one sees.
    project.script("~/other/program", "secret");
    project.dev("mkdir bin; ln -s ~/other/program bin").succeeds();
    for config in ["", "agent.filesystem.read = [\"sub\"]"] {
        project.directory("sub");
        project.write("box.toml", config);
        assert_eq!(project.dev(&format!("cd; cat other/program {} || :", hidden.join(" "))).succeeds(), "");
    }
}

#[test]
fn chromium_opens_a_dev_server_and_so_does_the_host() {
    let (project, _origin, _proxy) = equipped();
    project.write("index.html", "<script>document.write(6 * 7)</script>");
    project.write("~/registries/pypi.org/page", "from outside");
    let port = free_port().to_string();
    let script = format!(
        "python3 -m http.server {port} &>/dev/null & until curl -so /dev/null localhost:{port}; do sleep 0.05; done; \
         for url in http://localhost:{port} https://pypi.org/page; do echo $({CHROMIUM} --dump-dom $url); done; read"
    );
    let mut run = project.start(&["run", "--publish", &port, "--", "bash", "-c", &script]);
    assert_has(&run.line(), "42");
    assert_eq!(run.line().contains("from outside"), !is_landlock());
    let (mut stream, mut page) =
        (std::net::TcpStream::connect(format!("127.0.0.1:{port}")).unwrap(), String::new());
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    stream.read_to_string(&mut page).unwrap();
    assert_has(&page, "6 * 7");
    assert_has(&run.finish().stderr, "Chromium's own sandbox is off");
}

#[test]
fn vim_edits_a_file_inside_tmux() {
    let project = Project::empty().env("SHELL", "/bin/bash");
    project.write("notes", "first\n");
    let mut terminal = Terminal::new(&project);
    terminal.enter("box run -- tmux new 'vim -n notes; vim notes'");
    terminal.await_screen("\"notes\" 1L");
    terminal.press("osecond\x1b:wq\r");
    terminal.await_screen("\"notes\" 2L");
    terminal.press("othird\x1b:wq\r");
    terminal.expect("1 changed (notes). See");
    assert_eq!(
        project.outside("cat notes; ls -A; box log --denied").succeeds(),
        "first\nsecond\nthird\nnotes\n"
    );
}
