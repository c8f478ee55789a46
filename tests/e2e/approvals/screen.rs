//! Each way of answering, on a real pseudo-terminal, while a full-screen program runs.

use super::{answer, await_question, pending, with_guard};
use crate::support::terminal::Terminal;
use crate::support::{Project, assert_has, eventually};

const READY: &str = "Your answer, then Enter: ";

fn start(project: &Project) -> Terminal {
    project.write("screen.py", include_str!("../programs/screen.py"));
    let mut terminal = Terminal::new(project);
    terminal.enter("box run --config box.toml -- python3 screen.py");
    terminal.await_screen("the agent's screen");
    terminal
}

/// Has the program write its next file, and waits until the question takes keys.
fn provoke(terminal: &mut Terminal) -> String {
    terminal.press("w");
    terminal.await_screen(READY)
}

/// Ends the program, and returns the keys that it got.
fn finish(project: &Project, mut terminal: Terminal) -> String {
    terminal.press("q");
    assert!(!terminal.await_screen("ready> box run").contains("approval"));
    eventually("it has ended", || project.at("keys").exists());
    project.read("keys")
}

#[test]
fn on_the_runs_own_terminal() {
    let project = with_guard("", "");
    let mut terminal = start(&project);
    let shown = provoke(&mut terminal);
    for part in ["box needs your approval", "python3", "guard", "~/project/guarded/1"] {
        assert_has(&shown, part);
    }
    assert!(!shown.contains("the agent's screen"), "{shown}");
    terminal.press("y\r");
    let restored = terminal.await_screen("1 written");
    assert!(restored.contains("the agent's screen") && !restored.contains("approval"), "{restored}");

    provoke(&mut terminal);
    terminal.press("maybe\r");
    terminal.await_screen("not one of the answers");
    terminal.press("n\r");
    terminal.await_screen("2 refused");
    provoke(&mut terminal);
    terminal.press("\x03");
    terminal.await_screen("3 refused");
    provoke(&mut terminal);
    terminal.press("y 2 run\r");
    terminal.await_screen("4 written");
    terminal.press("w");
    terminal.await_screen("5 written");
    assert_eq!(finish(&project, terminal), "wwwww");
}

#[test]
fn neither_earlier_keys_nor_the_terminals_own_replies_answer() {
    let project = with_guard("", "");
    let mut terminal = start(&project);
    terminal.press("wy\ry\r");
    terminal.await_screen("Keys are ignored");
    terminal.press("y\r");
    terminal.await_screen(READY);
    // What a terminal sends when it has been asked for a title that a sandbox has set.
    terminal.press("\x1b]ly\r\x1b\\\x1b[0y\r");
    terminal.await_screen("not one of the answers");
    assert_eq!(pending(&project).len(), 1);
    assert!(!project.at("guarded/1").exists());
    terminal.press("y\r");
    terminal.await_screen("1 written");
}

#[test]
fn nothing_in_the_sandbox_can_answer() {
    let project = with_guard("", "");
    let mut terminal = start(&project);
    project.write("inject.py", "import fcntl, termios\nfor key in b'y\\r': fcntl.ioctl(open('/dev/tty'), termios.TIOCSTI, bytes([key]))");
    provoke(&mut terminal);
    let id = await_question(&project)["id"].to_string();
    project.write(
        "order",
        format!("printf 'y\\r' > /dev/tty; python3 inject.py; box approve {id}; echo $? > tried"),
    );
    eventually("it has tried", || {
        std::fs::read_to_string(project.at("tried")).is_ok_and(|text| !text.is_empty())
    });
    assert_ne!(project.read("tried"), "0\n");
    assert_eq!(pending(&project).len(), 1);
    terminal.press("y\r");
    terminal.await_screen("1 written");
}

#[test]
fn by_box_approve_from_another_terminal() {
    let project = with_guard("", "");
    let mut terminal = start(&project);
    provoke(&mut terminal);
    answer(&project, "");
    assert_has(&terminal.await_screen("1 written"), "the agent's screen");
    assert_eq!(finish(&project, terminal), "w");
}

#[test]
fn in_box_watch_also_for_a_run_with_no_terminal() {
    let project = with_guard("", "");
    let mut watch = Terminal::new(&project);
    watch.enter("box watch --config box.toml");
    watch.await_screen("q leaves");
    let mut terminal = start(&project);
    provoke(&mut terminal);
    assert_has(&watch.await_screen(READY), "guarded/1");
    watch.press("y\r");
    assert_has(&terminal.await_screen("1 written"), "the agent's screen");
    watch.await_screen("permit");

    let run = project.start_exec(&["sh", "-c", ": > guarded/headless"]);
    assert_has(&watch.await_screen(READY), "guarded/headless");
    watch.press("y\r");
    run.finish().succeeds();
    watch.await_screen("q leaves");
    watch.press("q");
    watch.await_screen("ready> box watch");
    assert_eq!(finish(&project, terminal), "w");
}
