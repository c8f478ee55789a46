//! Ordinary programs cannot tell that they are mediated.

use std::collections::BTreeMap;

use crate::support::{Project, Running};

/// Everything is stopped, decided, permitted and recorded.
fn fully_mediated() -> Project {
    Project::new("[log]\nreads = true\n", "permit (principal, action, resource);")
}

/// Also one in which reads are decided but not recorded, since those take a shorter way.
fn both_ways() -> [Project; 2] {
    let listings = r#"forbid (principal, action == Box::Action::"fs:read", resource)
                      when { context.input.operation == Box::FsReadOperation::"enumerate" && context.input.path like "*/absent" };"#;
    [fully_mediated(), Project::new("", listings)]
}

/// Runs a Python program in a box and outside, each in a directory of its own, and compares.
#[track_caller]
fn assert_same(program: &str, expected: &str) {
    both_ways().iter().for_each(|project| assert_same_in(project, program, expected));
}

#[track_caller]
fn assert_same_in(project: &Project, program: &str, expected: &str) {
    project.write("program.py", program);
    let script =
        |directory| format!("mkdir {directory}; cd {directory}; echo input | python3 ../program.py | cat");
    assert_eq!(project.outside(&script("native")).succeeds(), expected);
    assert_eq!(project.sh(&script("inside")).succeeds(), expected);
}

#[test]
fn random_operations_give_the_same_results_and_trees() {
    both_ways().iter().for_each(assert_random_operations_agree);
}

fn assert_random_operations_agree(project: &Project) {
    project.write("operations.py", include_str!("programs/random_operations.py"));
    let script = |directory| format!("mkdir {directory}; cd {directory}; python3 ../operations.py 0 150 300");
    let (native, inside) =
        (project.outside(&script("native")).succeeds(), project.sh(&script("inside")).succeeds());
    // After one difference the rest of that seed follows from it.
    let by_seed = |output: &str| {
        let mut seeds: Vec<Vec<String>> = Vec::new();
        for line in output.lines() {
            seeds.extend((line.split(' ').nth(1) == Some("0")).then(Vec::new));
            seeds.last_mut().unwrap().push(line.into());
        }
        seeds
    };
    let first_difference =
        |(native, inside): (Vec<String>, Vec<String>)| native.into_iter().zip(inside).find(|(a, b)| a != b);
    let differences: Vec<_> =
        by_seed(&native).into_iter().zip(by_seed(&inside)).filter_map(first_difference).collect();
    assert!(differences.is_empty() && native == inside, "natively, then in the box: {differences:?}");
    for errno in
        ["EEXIST", "ELOOP", "ENOTDIR", "EISDIR", "ENOTEMPTY", "EXDEV", "EACCES", "ENAMETOOLONG", "ENXIO"]
    {
        assert!(native.contains(errno), "no operation gave {errno}");
    }
}

/// The tests of CPython's that differ in a box, each because of a documented part of containment.
const CONTAINED: &[&str] = &[
    // Only the user's own ids exist, so switching to another fails with EINVAL instead of EPERM.
    "test.test_subprocess.POSIXProcessTestCase.test_group",
    "test.test_subprocess.POSIXProcessTestCase.test_user",
];

/// These need the user to be in /etc/passwd, which always holds in a box and may not outside.
const NEED_AN_ACCOUNT: [&str; 4] =
    ["PathTest.test_expanduser", "PathTest.test_group", "PathTest.test_home", "PathTest.test_owner"];

#[test]
fn cpythons_own_suite_agrees() {
    let project = fully_mediated();
    let runner = r#"
import sys, unittest
class Result(unittest.TestResult):
    def note(self, test, outcome): print("=>", test.id(), outcome, file=sys.__stdout__, flush=True)
    def addSuccess(self, test): self.note(test, "passed")
    def addSkip(self, test, why): self.note(test, "skipped")
    def addError(self, test, error): self.note(test, f"failed {error[1]!r}")
    addFailure = addError
    def addSubTest(self, test, subtest, error): error and self.addError(test, error)
unittest.defaultTestLoader.loadTestsFromNames(["test.test_" + name for name in sys.argv[1:]]).run(Result())
"#;
    project.write("runner.py", runner);
    let script = |directory| {
        format!(
            "mkdir {directory}; cd {directory}; TMPDIR=$PWD /usr/bin/python3 ../runner.py os shutil tempfile pathlib subprocess"
        )
    };
    let native = Running::new(project.command("bash").args(["-c", &script("native")]));
    let inside = project.start_exec(&["bash", "-c", &script("inside")]);
    let outcomes = |run: Running| -> BTreeMap<String, String> {
        let output = run.finish().succeeds();
        let lines = output.lines().filter_map(|line| line.strip_prefix("=> ")?.split_once(' '));
        lines.map(|(test, outcome)| (test.into(), outcome.into())).collect()
    };
    let (native, inside) = std::thread::scope(|scope| {
        let native = scope.spawn(|| outcomes(native));
        let inside = outcomes(inside);
        (native.join().unwrap(), inside)
    });
    let passed = native.values().filter(|outcome| *outcome == "passed").count();
    assert!(
        passed > 900 && native.keys().eq(inside.keys()),
        "{passed} passed natively; is CPython's test suite installed?"
    );
    let word = |outcome: &str| outcome.split(' ').next().map(String::from);
    let differs = |(test, outcome): &(&String, &String)| {
        word(outcome) != word(&native[*test])
            && !CONTAINED.contains(&test.as_str())
            && !(*outcome == "passed" && NEED_AN_ACCOUNT.iter().any(|name| test.ends_with(name)))
    };
    let differences: Vec<_> = inside.iter().filter(differs).collect();
    assert!(differences.is_empty(), "{differences:#?}");
}

#[test]
fn the_standard_streams_and_proc_self_are_the_callers() {
    let program = r#"
import os, threading
print(open("/dev/stdin").read().strip(), flush=True)
with open("/dev/stdout", "w") as out: out.write("out\n")
assert open("/proc/self/stat").read().split()[0] == str(os.getpid())
def in_thread(): print(open("/proc/thread-self/stat").read().split()[0] == str(threading.get_native_id()))
thread = threading.Thread(target=in_thread); thread.start(); thread.join()
with open("/proc/self/comm", "w") as name: name.write("renamed")
print(open("/proc/self/comm").read().strip(), open("/proc/self/exe", "rb").read(4), "proc" in open("/proc/mounts").read())
with open("f", "w+") as file:
    file.write("kept"); file.flush(); os.unlink("f")
    print(open(f"/dev/fd/{file.fileno()}").read())
memory = os.memfd_create("m"); os.write(memory, b"memfd"); print(open(f"/proc/self/fd/{memory}").read())
unnamed = os.open(".", os.O_TMPFILE | os.O_WRONLY, 0o600); os.write(unnamed, b"linked")
os.link(f"/proc/self/fd/{unnamed}", "named", src_dir_fd=0, follow_symlinks=True); print(open("named").read())
"#;
    assert_same(program, "input\nout\nTrue\nrenamed b'\\x7fELF' True\nkept\nmemfd\nlinked\n");
}

#[test]
fn paths_near_the_limit_work_and_longer_ones_fail() {
    let program = r#"
import errno, os
deep = "/".join(["d" * 200] * 20)
os.makedirs(deep)
longest = deep + "/" + "f" * (4095 - len(deep) - 1)
for path in (longest, longest + "f"):
    try:
        open(path, "w").close(); open(path).close(); os.rename(path, path[:-1] + "g"); print("ok")
    except OSError as error:
        print(errno.errorcode[error.errno])
# Deeper than any one path can say.
for _ in range(30):
    os.mkdir("e" * 200); os.chdir("e" * 200)
with open("f", "w") as file: file.write("deep"); os.fchmod(file.fileno(), 0o600)
os.rename("f", "g"); print(open("../" + "e" * 200 + "/g").read(), flush=True)
os.system("/usr/bin/rm g && echo removed")
"#;
    assert_same(program, "ok\nENAMETOOLONG\ndeep\nremoved\n");
}

#[test]
fn a_blocked_open_stalls_nothing_and_can_be_interrupted() {
    let program = r#"
import os, signal, subprocess, threading
readers = []
for n in range(20):
    os.mkfifo(f"p{n}")
    readers.append(subprocess.Popen(["cat", f"p{n}"], stdout=subprocess.PIPE))
os.mkfifo("never"); open("plain", "w").close(); os.rename("plain", "moved")
readers.pop().kill()
os.mkfifo("early"); early = subprocess.Popen("echo first > early", shell=True)
import time; time.sleep(0.1); assert open("early").read() == "first\n"
for n, reader in enumerate(readers):
    with open(f"p{n}", "w") as fifo: fifo.write("x")
    assert reader.communicate()[0] == b"x"

class Alarm(Exception): pass
def interrupt(*_): raise Alarm
signal.signal(signal.SIGALRM, interrupt); signal.setitimer(signal.ITIMER_REAL, 0.2)
try:
    open("never")
except Alarm:
    print("interrupted")

# With SA_RESTART the open goes on waiting.
import ctypes
signal.signal(signal.SIGALRM, lambda *_: None); signal.siginterrupt(signal.SIGALRM, False)
signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
writer = subprocess.Popen("sleep 0.4; : > never", shell=True)
print(ctypes.CDLL(None).open(b"never", 0) >= 0)
signal.setitimer(signal.ITIMER_REAL, 0)

# And a thread other than the first can be interrupted too.
signal.siginterrupt(signal.SIGALRM, True)
thread = threading.Thread(target=lambda: print(ctypes.CDLL(None).open(b"p0", 0))); thread.start()
while thread.is_alive():
    try: signal.pthread_kill(thread.ident, signal.SIGALRM)
    except ProcessLookupError: pass
    thread.join(0.05)
"#;
    assert_same(program, "interrupted\nTrue\n-1\n");
}

#[test]
fn a_storm_of_signals_never_makes_a_call_happen_twice() {
    let program = r#"
import os, signal
signal.signal(signal.SIGALRM, lambda *_: None); signal.siginterrupt(signal.SIGALRM, False)
signal.setitimer(signal.ITIMER_REAL, 0.0002, 0.0002)
before = len(os.listdir("/proc/self/fd"))
for _ in range(3000):
    os.close(os.open("f", os.O_CREAT | os.O_EXCL | os.O_WRONLY)); os.mkdir("d"); os.rename("f", "d/f"); os.unlink("d/f"); os.rmdir("d")
signal.setitimer(signal.ITIMER_REAL, 0)
print(len(os.listdir("/proc/self/fd")) - before)
"#;
    assert_same(program, "0\n");
}

#[test]
fn a_process_that_hides_its_memory_is_served_all_the_same() {
    let program = r#"
import ctypes, os
ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)
directory = os.open(".", os.O_RDONLY)
os.close(os.open("f", os.O_CREAT | os.O_WRONLY, dir_fd=directory)); os.chmod("f", 0o600)
print(open("/proc/self/status").read().count("Name:"), flush=True)
os.execv("/usr/bin/ls", ["ls"])
"#;
    assert_same(program, "1\nf\n");
}

#[test]
fn a_thread_can_use_its_descriptors_after_the_first_has_ended() {
    let program = "import ctypes, os, socket, threading, time\ndef late():\n  time.sleep(0.3)\n  \
                   for work in lambda: os.pidfd_open(threading.get_native_id(), os.O_EXCL), lambda: socket.socket().bind(('127.0.0.1', 0)):\n    \
                   try: work(); print('yes', flush=True)\n    except OSError: print('no', flush=True)\n  os._exit(0)\n\
                   threading.Thread(target=late).start(); ctypes.CDLL(None).pthread_exit(0)";
    // Just where the kernel has pidfds of threads.
    let said = Project::new("", "").python(program).succeeds();
    assert!(["yes\nyes\n", "no\nno\n"].contains(&&*said), "{said}");
}

#[test]
fn a_workload_has_every_processor_that_its_client_has() {
    let (project, look) = (Project::new("", ""), "python3 -c 'import os; print(os.sched_getaffinity(0))'");
    assert_eq!(project.sh(look).succeeds(), project.outside(look).succeeds());
}
