//! What works with no file: ordinary work under `dev`, real agents under their presets, and `box init`.

pub mod agents;
mod init;
mod login;
mod secrets;
mod work;

use crate::support::mock::{Mock, Reply, Seen};
use crate::support::raw::RawServer;
use crate::support::terminal::Terminal;
use crate::support::{Project, assert_has};

pub const CHROMIUM: &str = "chromium --headless --disable-gpu --disable-quic --no-first-run \
                            --disable-background-networking --disable-component-update --disable-sync";

/// A project for which every public host is this mock, by way of a proxy.
pub fn facing(answer: impl Fn(&Seen) -> Reply + Send + Sync + 'static) -> (Project, Mock, RawServer) {
    let mock = Mock::new(answer);
    let proxy = RawServer::proxy(mock.port, "");
    (
        Project::empty().with_mocks().env("HTTPS_PROXY", &format!("http://127.0.0.1:{}", proxy.port)),
        mock,
        proxy,
    )
}

#[test]
fn a_run_begins_with_a_banner_and_ends_with_its_changes_and_denials() {
    let (project, origin, _proxy) = facing(|_| crate::support::mock::reply(200, "ok\n"));
    project.write(".env", "KEY=1");
    let script = "echo x > made; cat .env; curl -s https://far.example/a; echo x > .envrc; exit 3";
    let ran = project.run(&["run", "--", "sh", "-c", script]);
    for part in [
        "box: presets  dev\nbox: files    can change ~/project; can read your toolchains\nbox: network  downloads",
        "box: 1 added (made). See `box diff` and `box undo`",
        "box: denied fs:read ~/project/.env [dev.secrets]\nbox:   to allow it: ",
        &format!("--read {}", project.at(".env").display()),
        "--allow-host far.example",
        "[protect.shell_startup]\nbox:   A shell on the host",
    ] {
        assert_has(&ran.stderr, part);
    }
    ran.exits(3);
    assert!(origin.seen().is_empty());
    let allowed = ["run", "--quiet", "--read", ".env", "--allow-host", "far.example", "--", "sh", "-c"];
    let ran = project.run(&[&allowed[..], &["cat .env; curl -s https://far.example/a; rm made"]].concat());
    assert_eq!((&*ran.stdout, &*ran.stderr), ("KEY=1ok\n", ""));
}

#[test]
fn on_a_terminal_other_hosts_are_asked_about_unless_the_network_is_blocked() {
    let (project, origin, _proxy) = facing(|_| crate::support::mock::reply(200, "fetched\n"));
    let mut terminal = Terminal::new(&project);
    terminal.enter("box run -- curl -s https://pypi.org/a https://far.example/b");
    assert_has(&terminal.await_screen("Your answer, then Enter: "), "GET far.example:443/b");
    terminal.press("y\r");
    terminal.expect("ready> ");
    assert_eq!(origin.seen().len(), 2);
    project.write("box.toml", "network.mode = \"blocked\"");
    terminal.enter("box run -- curl -s https://pypi.org/a");
    terminal.expect("[default-deny]");
}

#[test]
fn the_home_and_the_root_are_refused_with_the_reason() {
    let project = Project::empty();
    for place in ["~", "/"] {
        project.outside(&format!("cd {place}; box run -- true")).fails("holds your home").exits(125);
    }
    project.run(&["run", "--", "true"]).succeeds();
}

#[test]
fn there_are_completions_and_a_manual_page() {
    let project = Project::empty();
    let complete = "source <(box completions bash); COMP_WORDS=(box un); COMP_CWORD=1; _box box un box; echo ${COMPREPLY[@]}";
    assert_eq!(project.outside(complete).succeeds(), "undo\n");
    for shell in ["zsh", "fish"] {
        assert_has(&project.run(&["completions", shell]).succeeds(), "allow-host");
    }
    let shown = project.outside("box man | MANWIDTH=200 man --warnings -l -");
    assert_eq!(shown.stderr, "");
    for part in ["box policy replay [OPTIONS]", "--allow-host <HOST>", "EXIT STATUS"] {
        assert_has(&shown.stdout, part);
    }
}
