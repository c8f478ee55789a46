//! The commands that read the records, on those of a real run.

use crate::support::Project;
use crate::{interleaved, report};

/// Each turn leaves two records. Every hundredth is denied, and every thousandth starts a program.
const WORK: &str = "
import os, subprocess, sys
for n in range(int(sys.argv[1]) // 2):
    name = f'work/{n}' + ('.pem' if n % 100 == 0 else '')
    try: open(name, 'w').close(); os.remove(name)
    except PermissionError: pass
    if n % 1000 == 0: subprocess.run('true')
";

pub fn time() {
    let config = "deny = [\"**/*.pem\"]\n[log]\nmax_size = \"2GiB\"\n[undo]\nmax_size = \"0MiB\"\n";
    let projects = ["100000", "1000000"].map(|count| {
        let project = Project::new(config, "");
        project.directory("work");
        project.exec(&["python3", "-c", WORK, count]).succeeds();
        project
    });
    for command in ["log", "log --denied", "why", "report"] {
        println!(" box {command}");
        let script = format!("box --config box.toml {command} > /dev/null");
        let times = interleaved(2, 5, drop, |index| drop(projects[index].outside(&script).succeeds()));
        report(&["100,000 records", "a million"], &times);
    }
}
