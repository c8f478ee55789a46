//! Path resolution, against the kernel's. This process is the supervisor of a real sandbox, whose workload opens each path.
#![no_main]

use std::ffi::OsStr;
use std::fs;
use std::io::{BufRead, BufReader, PipeReader, PipeWriter, Write, pipe};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, symlink};
use std::sync::{Arc, Mutex, OnceLock};

use box_core::config::{Caller, Config, Containment, Overrides, Role, Sources};
use box_core::files::FileRules;
use box_core::records::Records;
use box_core::undo::{Journal, Store};
use box_core::{Actor, EventLog};
use box_sandbox::process::Inheritance;
use box_sandbox::{Anchors, Program, Setup, Starting, Warden, init};

const CONFIG: &str = "box_dir = \"state\"\npolicy = \"policy.dw\"\nagent.filesystem.read = [\"t\"]\n";
const POLICY: &str = r#"permit (principal, action == Box::Action::"shell:spawn", resource);
    forbid (principal, action == Box::Action::"fs:read", resource) when { context.input.path like "*/t/d/s" };"#;
/// Prints the inode, or minus the errno.
const WORKLOAD: &str = "
import os, sys
for line in sys.stdin:
    try: fd = os.open(bytes.fromhex(line), os.O_NONBLOCK); print(os.fstat(fd).st_ino); os.close(fd)
    except OSError as error: print(-error.errno)";
const SECRET: &str = "d/s";
const LINKS: [(&str, &str); 7] =
    [("l", "d"), ("m", "d/e/"), ("n", "l/s"), ("o", "o"), ("x", "gone"), ("d/e/u", "../.."), ("d/g", "./f")];
const EACCES: i64 = 13;

struct Subject {
    paths: PipeWriter,
    answers: BufReader<PipeReader>,
    inodes: Vec<i64>,
}

static SUBJECT: OnceLock<Mutex<Subject>> = OnceLock::new();

fn natively(path: impl AsRef<std::path::Path>) -> i64 {
    fs::metadata(path).map_or_else(|error| -i64::from(error.raw_os_error().unwrap()), |own| own.ino() as i64)
}

fn start() -> Subject {
    let top = std::env::temp_dir().join(format!("box-fuzz-{}", std::process::id()));
    fs::create_dir_all(top.join("t/d/e")).unwrap();
    for (name, text) in
        [("box.toml", CONFIG), ("policy.dw", POLICY), ("t/f", ""), ("t/d/f", ""), ("t/d/s", "")]
    {
        fs::write(top.join(name), text).unwrap();
    }
    let tree = top.join("t");
    std::env::set_current_dir(&tree).unwrap();
    LINKS.iter().for_each(|(link, target)| symlink(target, link).unwrap());
    symlink(tree.join("d"), "a").unwrap();

    let caller = Caller::current().unwrap();
    let sources = Sources::read(Some(&top.join("box.toml")), &caller).unwrap();
    let config = Config::load(&sources, &caller, &Overrides::default()).unwrap();
    fs::create_dir_all(config.private().join("records")).unwrap();
    let log = Arc::new(EventLog::open(config.load_policy(&sources).unwrap(), &config).unwrap().0);
    let records = Arc::new(Records::create(&config.private().join("records"), 16 << 20).unwrap());
    let (role, agent) = (Role::Agent, &config.agent);
    let ((stdin, paths), (answers, stdout)) = (pipe().unwrap(), pipe().unwrap());
    let setup = Setup {
        rules: FileRules::new(&config, &role, agent, &log.policy(), None, Arc::default(), None).into(),
        actor: Actor::new(log.clone(), records, role.to_string(), config.network_for(&role, agent), None),
        journal: Journal::new(&Store::new(&config.private()), "", 0).into(),
        program: Program {
            path: "/usr/bin/python3".into(),
            args: ["python3", "-uc", WORKLOAD].map(Into::into).into(),
            env: Vec::new(),
            cwd: tree.into(),
            user: "fuzzer".into(),
            inheritance: Inheritance::current(),
            foreground: false,
        },
        streams: [stdin.into(), stdout.into(), fs::File::create("/dev/null").unwrap().into()],
        anchors: Anchors { pem: String::new(), jks: Vec::new() },
        aliases: Vec::new(),
        fixtures: Arc::default(),
        steer: Box::new(|_, _| unreachable!("the workload connects to nothing")),
        hand_over: Box::new(|_, _| {}),
    };
    let starting = Starting::new(Containment::Namespaces).unwrap();
    // It ends with this process.
    std::mem::forget(starting.start(setup, &Warden::new(config.limits)).unwrap());
    Subject {
        paths,
        answers: BufReader::new(answers),
        inodes: [SECRET, ".", "f", "d", "d/e", "d/f"].map(natively).into(),
    }
}

fn check(path: &[u8]) {
    let mut subject = SUBJECT.get().unwrap().lock().unwrap();
    let (hex, mut answer) =
        (path.iter().map(|byte| format!("{byte:02x}")).collect::<String>(), String::new());
    subject.paths.write_all((hex + "\n").as_bytes()).unwrap();
    subject.answers.read_line(&mut answer).unwrap();
    let (inside, outside) = (answer.trim().parse::<i64>().unwrap(), natively(OsStr::from_bytes(path)));
    // Above the tree, the sandbox has less than the host.
    let stays = !path.starts_with(b"/") && !path.windows(2).any(|pair| pair == b"..");
    if stays || subject.inodes.contains(&inside) {
        assert_eq!(inside, if outside == subject.inodes[0] { -EACCES } else { outside });
    }
}

libfuzzer_sys::fuzz_target!(
    init: {
        if std::env::args_os().next().is_some_and(|name| name == init::NAME) {
            init::main();
        }
        SUBJECT.get_or_init(|| start().into());
    },
    |bytes: &[u8]| check(bytes.split(|&byte| byte == 0).next().unwrap_or_default())
);
