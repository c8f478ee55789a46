//! Exit status, signals, pipes and terminals behave as they do outside.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::support::processes::descendants;
use crate::support::terminal::Terminal;
use crate::support::{Project, assert_has, eventually};

const BOXED: &str = "box exec --config box.toml --";

#[test]
fn the_exit_status_is_the_workloads() {
    let project =
        Project::new("", r#"forbid (principal, action, resource) when { context.input.run == "none" };"#);
    project.sh("exit 0").exits(0);
    project.sh("exit 42").exits(42);
    project.sh("kill -SEGV $$").exits(139);
    project.sh("kill -34 $$").exits(162);
    project.exec(&["no-such-program"]).fails("cannot run `no-such-program`").exits(127);
    project.exec(&["./no-such-program"]).fails("No such file").exits(127);
    project.exec(&["./box.toml"]).fails("Permission denied").exits(126);
    project.run(&["run", "--config", "box.toml"]).fails("there is nothing to run").exits(125);
    project.run(&["run", "--no-such-flag"]).fails("--no-such-flag").exits(125);
}

#[test]
fn run_adds_its_arguments_to_the_agents_command() {
    let project = Project::new("[agent]\ncommand = [\"printf\", \"%s|\"]\n", "");
    assert_eq!(project.run(&["run", "--config", "box.toml", "--", "a b", "", "--x"]).succeeds(), "a b||--x|");
    assert_eq!(project.outside("box run --config box.toml -- $'\\xff' | od -An -tx1").succeeds(), " ff 7c\n");
}

#[test]
fn bytes_pass_through_pipes_unchanged() {
    let project = Project::new("", "");
    project
        .outside(&format!("head -c 5000000 /dev/urandom > in; cat in | {BOXED} cat | cmp - in"))
        .succeeds();
    let ran = project.sh("echo out; echo err >&2");
    assert_eq!((&*ran.stdout, &*ran.stderr), ("out\n", "err\n"));
    assert_eq!(
        project.outside(&format!("{BOXED} yes | head -1; echo ${{PIPESTATUS[0]}}")).succeeds(),
        "y\n141\n"
    );
    assert_eq!(
        project.outside(&format!("{BOXED} sh -c 'echo a > /dev/stdout' > ~/out; cat ~/out")).succeeds(),
        "a\n"
    );
}

#[test]
fn input_that_the_workload_does_not_read_is_left() {
    let project = Project::new("", "");
    assert_eq!(
        project.outside(&format!("printf 'a\\nb\\n' | {{ {BOXED} bash -c 'read x'; cat; }}")).succeeds(),
        "b\n"
    );
}

#[test]
fn signals_reach_the_workload() {
    let project = Project::new("", "");
    for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGQUIT, Signal::SIGUSR1] {
        let handler = format!(
            "import signal, sys, time\nsignal.signal({}, lambda *_: sys.exit(7))\nprint(flush=True)\ntime.sleep(100)",
            signal as i32
        );
        let mut run = project.start_exec(&["python3", "-c", &handler]);
        run.line();
        run.signal(signal);
        run.finish().exits(7);
    }
}

#[test]
fn the_umask_limits_and_ignored_signals_are_inherited() {
    let project = Project::new("", "");
    let report =
        "bash -c 'umask; ulimit -Sn; trap -p; grep SigBlk /proc/self/status; rm -f f; touch f; stat -c %a f'";
    let under = |wrapper| {
        project.outside(&format!("umask 027; ulimit -Sn 300; trap '' HUP; {wrapper} {report}")).succeeds()
    };
    assert_eq!(under(BOXED), under(""));
}

#[test]
fn only_the_listed_variables_are_inherited() {
    let config = "[agent]\nenv_pass = [\"EDITOR\"]\nenv.MODE = \"set\"\n";
    let project =
        Project::new(config, "").env("EDITOR", "vi").env("LC_TIME", "C").env("SOME_TOKEN", "secret");
    assert_eq!(
        project.sh("echo $EDITOR $MODE $LC_TIME $USER $(whoami) ${SOME_TOKEN-unset}").succeeds(),
        "vi set C tester tester unset\n"
    );
}

#[test]
fn a_terminal_program_gets_keys_its_size_and_interrupts() {
    let project = Project::new("[log]\nreads = true\n", "");
    let mut terminal = Terminal::new(&project);
    let before = terminal.settings();
    project.write("ui", "trap 'stty size; exec sed \"s/^/got-/\"' WINCH; tty; stty size; read name < /dev/tty; echo \"hello $name\" > /dev/tty; while :; do sleep 0.02; done");
    terminal.enter(&format!("{BOXED} bash ui; echo status $?"));
    assert_eq!(terminal.expect("24 80\r\n"), "/dev/pts/0\r\n");
    terminal.press("worlx\x7fd\r");
    terminal.expect("hello world\r\n");
    terminal.resize(50, 132);
    terminal.expect("50 132\r\n");
    terminal.press("x\r");
    terminal.expect("got-x\r\n");
    terminal.press("\x03");
    terminal.expect("status 130");
    assert_eq!(terminal.settings(), before);
}

#[test]
fn ctrl_z_and_fg_work() {
    let project = Project::new("", "");
    let mut terminal = Terminal::new(&project);
    terminal.enter(&format!("{BOXED} sh -c 'echo up; exec sed s/^/got-/'"));
    terminal.expect("up\r\n");
    terminal.press("\x1a");
    terminal.expect("Stopped");
    terminal.expect("ready> ");
    let cooked = terminal.settings();
    terminal.enter("fg");
    eventually("the box takes the terminal again", || terminal.settings() != cooked);
    terminal.press("more\r");
    terminal.expect("got-more\r\n");
    terminal.press("\x04");
    terminal.expect("ready> ");
}

#[test]
fn a_shell_in_the_box_has_job_control() {
    let project = Project::new("", "");
    let mut terminal = Terminal::new(&project);
    terminal.enter(&format!("{BOXED} env PS1='inner$ ' bash --norc --noediting"));
    assert_eq!(terminal.expect("inner$ "), "");
    terminal.enter("sh -c 'echo up; exec sleep 100'");
    terminal.expect("up\r\n");
    terminal.press("\x1a");
    terminal.expect("Stopped");
    terminal.expect("inner$ ");
}

#[test]
fn a_pipeline_shares_the_terminal() {
    let project = Project::new("", "");
    let mut terminal = Terminal::new(&project);
    // The box leaves the keyboard to the next command, until its own workload asks for it.
    terminal.enter(&format!("{BOXED} sh -c 'echo note >&2; until [ -e done ]; do sleep 0.02; done' | {{ read a < /dev/tty; echo got-$a; touch done; }}"));
    terminal.expect("note\r\n");
    terminal.press("outer\r");
    terminal.expect("got-outer\r\n");
    terminal.expect("ready> ");
    terminal.enter(&format!("{BOXED} head -1 | tr a-z A-Z"));
    terminal.press("inner\r");
    terminal.expect("INNER\r\n");
}

#[test]
fn a_background_run_stops_when_it_needs_the_terminal() {
    let project = Project::new("", "");
    let mut terminal = Terminal::new(&project);
    terminal.enter(&format!("{BOXED} sed 's/^/got-/;q' & wait $!; jobs"));
    assert_has(&terminal.expect("ready> "), "Stopped");
    let cooked = terminal.settings();
    terminal.enter("fg");
    eventually("the box takes the terminal", || terminal.settings() != cooked);
    terminal.press("late\r");
    terminal.expect("got-late\r\n");
}

#[test]
fn the_terminal_is_restored_whichever_process_crashes() {
    let project = Project::new("", "");
    project.write(
        "ui",
        r"stty raw -echo; printf '\e[?1049h\e[?25l\e[?1000hdrawn'; head -c 1 >/dev/null; kill -SEGV $$",
    );
    let mut terminal = Terminal::new(&project);
    let before = terminal.settings();
    // This shell does not put the mode back by itself.
    let start = |terminal: &mut Terminal| {
        terminal.enter(&format!(
            "sh -c 'exec 3<&0; {BOXED} bash ui <&3 & echo $! > client; wait $!; echo status $?; exec cat'"
        ));
        terminal.expect("drawn");
        eventually("the client is known", || {
            project.at("client").exists() && project.read("client").ends_with('\n')
        });
        assert_ne!(terminal.settings(), before);
        let client = Pid::from_raw(project.read("client").trim().parse().unwrap());
        std::fs::remove_file(project.at("client")).unwrap();
        client
    };
    for victim in ["workload", "supervisor", "client"] {
        let client = start(&mut terminal);
        match victim {
            "workload" => terminal.press("x"),
            "supervisor" => kill(descendants(client)[0], Signal::SIGKILL).unwrap(),
            _ => kill(client, Signal::SIGKILL).unwrap(),
        }
        let shown = terminal.expect("status 1");
        eventually("the mode is back", || terminal.settings() == before);
        for reset in ["\x1b[?1049l", "\x1b[?25h", "\x1b[?1000l"].into_iter().filter(|_| victim != "client") {
            assert_has(&shown, reset);
        }
        // A read that began in raw mode takes no notice of an end of file, so a line comes first.
        terminal.press("\r\x04");
        terminal.expect("ready> ");
    }
}
