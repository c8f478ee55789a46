//! No workload hangs the supervisor, or makes it grow without bound.

use crate::support::Project;
use crate::support::processes::supervisor_of;

/// Runs a program, and returns what it has printed and the supervisor's peak in MiB.
fn strain(config: &str, program: &str) -> (String, u64) {
    let project = Project::new(&format!("{config}[limits]\ntime = \"2m\"\n"), "");
    let mut run =
        project.start_exec(&["python3", "-uc", &format!("import os, socket, threading\n{program}\ninput()")]);
    let said = run.line();
    let status = std::fs::read_to_string(format!("/proc/{}/status", supervisor_of(&run))).unwrap();
    let peak = status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap();
    (said, peak.parse::<u64>().unwrap() >> 10)
}

#[test]
fn protected_files_can_be_staged_in_parallel() {
    let program = "
for j in range(4):
    if os.fork() == 0:
        for i in range(500):
            os.mkdir(f'm{j}.{i}'); os.close(os.open(f'm{j}.{i}/.git', os.O_WRONLY | os.O_CREAT))
        os._exit(0)
print(sum(os.wait()[1] for _ in range(4)))";
    assert_eq!(strain("", program).0, "0");
}

#[test]
fn failed_launches_are_not_kept() {
    let program = "
os.close(os.open('bad', os.O_CREAT, 0o755)); errors = []
def launch():
    try: os.execv('./bad', ['x' * 100000] * 15)
    except OSError as error: errors.append(error.errno)
for _ in range(100): thread = threading.Thread(target=launch); thread.start(); thread.join()
print(errors.count(8))";
    let (said, peak) = strain("", program);
    assert!(said == "100" && peak < 400, "{said}, in {peak} MiB");
}

#[test]
fn socket_files_and_deep_directories_have_limits() {
    let program = "
import errno
def attempt(work):
    try: work()
    except OSError as error: return errno.errorcode[error.errno]
binds = [attempt(lambda: socket.socket(socket.AF_UNIX).bind(f'/tmp/s{n}')) for n in range(2100)]
os.mkdir('/tmp/a'); os.chdir('/tmp/a'); shallow = attempt(lambda: os.mkdir('x'))
for _ in range(1000): os.mkdir('/tmp/b'); os.rename('/tmp/a', '/tmp/b/' + 'd' * 100); os.rename('/tmp/b', '/tmp/a')
print(binds[2000], binds[-1], shallow, attempt(lambda: os.mkdir('y')))";
    assert_eq!(strain("", program).0, "None ENOBUFS None ENAMETOOLONG");
}

#[test]
fn messages_take_memory_in_proportion_to_their_size() {
    let program = r#"
import gzip, subprocess, time
frame = b'{"method":"ping","id":[' + b'[0],' * (2 << 20) + b'0]}\n'
said = subprocess.run(['box', 'mcp', 'wrap', 'idle'], input=frame, capture_output=True).stdout
export = gzip.compress(b'\x0a\xa4\xc2\x1e\x12\xa0\xc2\x1e' + b'\x12\x00' * 250000)
for _ in range(8):
    own = socket.create_connection(('telemetry.box.internal', 80))
    own.sendall(b'POST /v1/traces HTTP/1.1\r\nHost: telemetry.box.internal\r\nContent-Encoding: gzip\r\nContent-Length: %d\r\n\r\n%s' % (len(export), export))
    time.sleep(0.05); own.close()
time.sleep(1); print(b'wrong type' in said)"#;
    let config =
        "[mcp.idle]\ncommand = [\"cat\"]\n[telemetry.a]\nkind = \"file\"\ndestination = \"~/otlp\"\n";
    let (said, peak) = strain(config, program);
    assert!(said == "True" && peak < 450, "{said}, in {peak} MiB");
}

#[test]
fn a_question_from_inside_cannot_name_a_tool_of_any_length() {
    let read = |length| {
        let text = format!(r#"{{"action": "s::{}", "input": {{}}, "on_host": false}}"#, "x".repeat(length));
        serde_json::from_str::<box_core::workbench::Description>(&text).is_ok()
    };
    assert_eq!([read(60), read(600)], [true, false]);
}

#[test]
fn bursts_of_calls_never_leave_the_sandbox_without_a_mediator() {
    let program = "
import time
os.mkfifo('/tmp/gate')
for turn in range(200):
    for j in range(24):
        if os.fork() == 0:
            os.open('/tmp/gate', os.O_WRONLY)
            for _ in range(20): os.close(os.open('/tmp/file', os.O_WRONLY | os.O_CREAT))
            os._exit(0)
    time.sleep(0.01)
    gate = os.open('/tmp/gate', os.O_RDWR)
    failures = sum(os.wait()[1] for _ in range(24)); os.close(gate)
print(failures)";
    assert_eq!(strain("", program).0, "0");
}
