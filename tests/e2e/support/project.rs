//! A throw-away home with a project in it, and commands run there as an ordinary user.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::{PermissionsExt, lchown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::{LazyLock, mpsc};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getuid};
use serde_json::Value;
use tempfile::TempDir;

use super::host;

/// Who runs the commands when the tests run as root.
const UNPRIVILEGED: u32 = 54321;
/// Longer than the soak.
const PATIENCE: Duration = Duration::from_secs(1800);

pub const PERMIT_PROGRAMS: &str = "permit (principal, action == Box::Action::\"shell:spawn\", resource);\n";

/// Where things go that must be readable by the unprivileged user, who may not reach the checkout.
pub static CACHE: LazyLock<PathBuf> = LazyLock::new(|| {
    let cache = std::env::temp_dir().join(format!("box-tests-{}", getuid()));
    fs::create_dir_all(&cache).unwrap();
    fs::set_permissions(&cache, Permissions::from_mode(0o755)).unwrap();
    cache.canonicalize().unwrap()
});

/// A copy of the built binary. One that is up to date is left alone, as another test may be running it.
static BINARY: LazyLock<PathBuf> = LazyLock::new(|| {
    let lock = fs::File::open(&*CACHE).unwrap();
    lock.lock().unwrap();
    let copy = CACHE.join("box");
    // In another process: a descriptor open for writing here could be caught by another test's fork.
    let installed =
        Command::new("install").arg("--compare").arg(env!("CARGO_BIN_EXE_box")).arg(&copy).status();
    assert!(installed.unwrap().success());
    copy
});

fn usual_path() -> String {
    format!("{}:/usr/local/bin:/usr/bin:/bin", BINARY.parent().unwrap().display())
}

pub struct Project {
    _directory: TempDir,
    pub home: PathBuf,
    /// `~/project`.
    pub path: PathBuf,
    env: Vec<(String, String)>,
    hosts: Option<PathBuf>,
    traits: &'static str,
}

impl Project {
    pub fn empty() -> Self {
        let directory = TempDir::with_prefix("box-test-").unwrap();
        fs::set_permissions(&directory, Permissions::from_mode(0o755)).unwrap();
        let home = directory.path().canonicalize().unwrap().join("home");
        let (path, traits) = (home.join("project"), host::by_mode("", host::CONTAINER));
        let project = Self { _directory: directory, path, home, env: Vec::new(), hosts: None, traits };
        project.directory(".");
        project
    }

    /// With the workspace granted, `config` added to that, and any program permitted.
    pub fn new(config: &str, policy: &str) -> Self {
        let project = Self::empty();
        project.configure(config, policy);
        project
    }

    /// `config` starts inside `[agent.filesystem]`.
    pub fn configure(&self, config: &str, policy: &str) {
        let base = "policy = \"policy.dw\"\n[agent.filesystem]\nread = [\".\"]\nwrite = [\".\"]\n";
        self.write("box.toml", format!("{base}{config}"));
        self.write("policy.dw", format!("{PERMIT_PROGRAMS}{policy}"));
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// Runs its commands on a host with these traits of `programs/host.py`, whatever the mode of the other tests.
    pub fn on_host(mut self, traits: &'static str) -> Self {
        self.traits = traits;
        self
    }

    /// Makes these names resolve to loopback for `box`, and nothing else resolve at all.
    pub fn resolving(mut self, names: &str) -> Self {
        self.write("~/resolver/hosts", format!("127.0.0.1 localhost {names}\n"));
        self.write("~/resolver/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files\n");
        self.hosts = Some(self.at("~/resolver"));
        self
    }

    /// `path` is relative to the project, or starts with `~/`.
    pub fn at(&self, path: &str) -> PathBuf {
        path.strip_prefix("~/")
            .map_or_else(|| self.path.join(path), |rest| self.home.join(rest))
            .components()
            .collect()
    }

    pub fn directory(&self, path: &str) {
        fs::create_dir_all(self.at(path)).unwrap();
        self.adopt(&self.at(path));
    }

    pub fn write(&self, path: &str, content: impl AsRef<[u8]>) {
        let path = self.at(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        self.adopt(&path);
    }

    pub fn script(&self, path: &str, content: &str) {
        self.write(&format!("{path}.text"), content);
        self.outside(&format!("install -m 755 {0}.text {0} && rm {0}.text", self.at(path).display()))
            .succeeds();
    }

    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.at(path)).unwrap()
    }

    /// Gives a path, and the directories above it, to the user who runs the commands.
    pub fn adopt(&self, path: &Path) {
        for path in path.ancestors().filter(|path| getuid().is_root() && path.starts_with(&self.home)) {
            lchown(path, Some(UNPRIVILEGED), Some(UNPRIVILEGED)).unwrap();
        }
    }

    /// Any program, as the ordinary user in the project. `box` is on its PATH.
    pub fn command(&self, program: &str) -> Command {
        let (uid, gid) = if getuid().is_root() {
            (UNPRIVILEGED, UNPRIVILEGED)
        } else {
            (getuid().into(), nix::unistd::getgid().into())
        };
        let mut words = Vec::new();
        if let Some(resolver) = &self.hosts {
            let script = format!(
                "for file in hosts nsswitch.conf; do mount --bind {}/$file /etc/$file || exit; done; \
                 exec unshare --map-user={uid} --map-group={gid} \"$@\"",
                resolver.display()
            );
            words.extend(
                ["unshare", "--map-root-user", "--mount", "sh", "-c", &script, "sh"].map(String::from),
            );
        }
        words.extend(host::wrapper(self.traits).into_iter().chain([program.into()]));
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]);
        command
            .env_clear()
            .env("PATH", usual_path())
            .env("HOME", &self.home)
            .env("USER", "tester")
            .env("LANG", "C.UTF-8");
        command.envs(self.env.iter().cloned()).current_dir(&self.path).uid(uid).gid(gid);
        command
    }

    pub fn start(&self, args: &[&str]) -> Running {
        Running::new(self.command("box").args(args))
    }

    pub fn run(&self, args: &[&str]) -> Ran {
        self.start(args).finish()
    }

    /// A command in the box.
    pub fn start_exec(&self, command: &[&str]) -> Running {
        self.start(&[&["exec", "--config", "box.toml", "--"], command].concat())
    }

    /// A script in a box that has no file.
    pub fn dev(&self, script: &str) -> Ran {
        self.run(&["exec", "--", "bash", "-ec", script])
    }

    /// Puts these directories first on its PATH.
    pub fn with_path(self, directories: &str) -> Self {
        self.env("PATH", &format!("{directories}:{}", usual_path()))
    }

    pub fn exec(&self, command: &[&str]) -> Ran {
        self.start_exec(command).finish()
    }

    pub fn sh(&self, script: &str) -> Ran {
        self.exec(&["bash", "-c", script])
    }

    pub fn python(&self, program: &str) -> Ran {
        self.exec(&["/usr/bin/python3", "-c", program])
    }

    /// A script with no box around it.
    pub fn outside(&self, script: &str) -> Ran {
        Running::new(self.command("bash").args(["-c", script])).finish()
    }

    /// What `box log --json` prints.
    pub fn decisions(&self) -> Vec<Value> {
        let log = self.run(&["log", "--config", "box.toml", "--json"]).succeeds();
        log.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The verdict and subject of each decision on an action, in order.
    pub fn verdicts(&self, action: &str) -> Vec<String> {
        let decisions = self.decisions().into_iter().filter(|record| record["action"] == action);
        decisions
            .map(|record| {
                format!("{} {}", record["verdict"].as_str().unwrap(), record["subject"].as_str().unwrap())
            })
            .collect()
    }

    /// The directory of the only box that has run here.
    pub fn box_dir(&self) -> PathBuf {
        let boxes = fs::read_dir(self.at("~/.local/state/box")).unwrap().map(|entry| entry.unwrap().path());
        let boxes: Vec<_> = boxes.filter(|path| path.join("run").exists()).collect();
        assert_eq!(boxes.len(), 1, "{boxes:?}");
        boxes[0].clone()
    }
}

impl Drop for Project {
    /// So that a directory which a test made read-only can be removed.
    fn drop(&mut self) {
        let _ = Command::new("chmod").args(["-Rf", "u+rwX"]).arg(&self.home).status();
    }
}

/// Dropping it kills the command.
pub struct Running {
    child: Child,
    stdout: Option<BufReader<ChildStdout>>,
    errors: Option<std::thread::JoinHandle<String>>,
    /// Dropping this calls the watchdog off.
    _alive: mpsc::Sender<()>,
}

impl Running {
    pub fn new(command: &mut Command) -> Self {
        Self::with_streams(command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()))
    }

    pub fn with_streams(command: &mut Command) -> Self {
        let mut child = command.spawn().unwrap();
        let (pid, (alive, ended)) = (Pid::from_raw(child.id() as i32), mpsc::channel());
        std::thread::spawn(move || {
            if ended.recv_timeout(PATIENCE) == Err(mpsc::RecvTimeoutError::Timeout) {
                let _ = kill(pid, Signal::SIGKILL);
            }
        });
        let errors = child.stderr.take().map(|stderr| std::thread::spawn(move || text_of(stderr)));
        Self { stdout: child.stdout.take().map(BufReader::new), child, errors, _alive: alive }
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }

    pub fn signal(&self, signal: Signal) {
        kill(self.pid(), signal).unwrap();
    }

    pub fn send(&mut self, line: &str) {
        self.child.stdin.as_mut().unwrap().write_all(format!("{line}\n").as_bytes()).unwrap();
    }

    #[track_caller]
    pub fn line(&mut self) -> String {
        let mut line = String::new();
        if self.stdout.as_mut().unwrap().read_line(&mut line).unwrap() == 0 {
            panic!("the output ended; stderr:\n{}", self.errors.take().unwrap().join().unwrap());
        }
        line.trim_end().to_owned()
    }

    /// Closes its input and waits for it.
    pub fn finish(mut self) -> Ran {
        drop(self.child.stdin.take());
        let stdout = self.stdout.take().map(text_of).unwrap_or_default();
        let stderr = self.errors.take().map(|errors| errors.join().unwrap()).unwrap_or_default();
        let (fallbacks, rest): (Vec<_>, Vec<_>) =
            stderr.split_inclusive('\n').partition(|line| line.starts_with(host::FALLBACK));
        Ran {
            status: self.child.wait().unwrap().code(),
            stdout,
            stderr: rest.concat(),
            fallback: fallbacks.concat(),
        }
    }
}

fn text_of(mut stream: impl Read) -> String {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).unwrap();
    String::from_utf8_lossy(&bytes).into_owned()
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[derive(Debug)]
#[must_use]
pub struct Ran {
    /// `None` if a signal ended it.
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    /// What `auto` has said on stderr, which is left out of that so that a test holds in either mode.
    pub fallback: String,
}

impl Ran {
    /// Returns its output.
    #[track_caller]
    pub fn succeeds(self) -> String {
        assert_eq!(self.status, Some(0), "stdout:\n{}\nstderr:\n{}", self.stdout, self.stderr);
        self.stdout
    }

    /// Checks that it failed and said `why`.
    #[track_caller]
    pub fn fails(self, why: &str) -> Self {
        assert!(
            self.status != Some(0) && self.stderr.contains(why),
            "expected a failure with {why:?}: {self:#?}"
        );
        self
    }

    #[track_caller]
    pub fn exits(self, status: i32) {
        assert_eq!(self.status, Some(status), "{self:#?}");
    }
}
