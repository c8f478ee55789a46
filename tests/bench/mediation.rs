//! Ordinary work in a running box, against the same work outside.

use crate::peers::BUBBLEWRAP;
use crate::support::processes::supervisor_of;
use crate::support::rust::TOOLCHAIN;
use crate::support::{Project, Running};
use crate::{interleaved, pss, report};

/// As a preset that hides secrets would have it: every read is decided, and no listing.
const HIDE_SECRETS: &str = r#"
forbid (principal, action == Box::Action::"fs:read", resource)
when { context.input.operation == Box::FsReadOperation::"read_content" }
when { context.input.path like "*/.env" || context.input.path like "*.pem" };
"#;

const FIXTURES: &str = r#"
import os, random, sys
scale = int(sys.argv[1])
random.seed(1)
words = [f"word{n}" for n in range(5000)]
def tree(top, files):
    for n in range(files):
        directory = f"{top}/p{n // 400}/m{n // 20}"
        os.makedirs(directory, exist_ok=True)
        with open(f"{directory}/f{n}.txt", "w") as file:
            file.write("\n".join(" ".join(random.choices(words, k=8)) for _ in range(random.randint(5, 100))))
tree("repository", 20000 * scale); tree("sources", 8000 * scale)
os.makedirs("crates")
open("crates/Cargo.toml", "w").write('[workspace]\nmembers = ["c*"]\nresolver = "2"\n')
for n in range(6 * scale):
    os.makedirs(f"crates/c{n}/src")
    open(f"crates/c{n}/Cargo.toml", "w").write(f'[package]\nname = "c{n}"\nedition = "2021"\n')
    body = "".join(f"fn f{k}() -> String {{ format!(\"{{:?}}\", (0..{k}).map(|x| x * {k}).collect::<Vec<u64>>()) }}\n" for k in range(40))
    open(f"crates/c{n}/src/main.rs", "w").write(body + "fn main() { " + "".join(f"f{k}(); " for k in range(40)) + "}")
"#;

/// Each has a name, what to do before it, the work, and how many rounds.
const WORK: &[(&str, &str, &str, usize)] = &[
    ("cargo build, 6 crates", "rm -rf crates/target", "(cd crates; cargo build -q --offline)", 9),
    (
        "Python imports",
        "true",
        "python3 -c 'import asyncio, argparse, decimal, email.message, http.server, json, logging, sqlite3, tarfile, unittest, xml.dom.minidom'",
        41,
    ),
    ("git status, 20,000 files", "true", "git -C repository status --short", 41),
    ("grep -r, 8,000 files", "true", "grep -rc absent sources > /dev/null || true", 21),
    ("unpack 20,000 files", "rm -rf unpacked; mkdir unpacked; sync", "tar xf files.tar -C unpacked", 5),
    ("delete 20,000 files", "mkdir -p unpacked; tar xf files.tar -C unpacked; sync", "rm -rf unpacked", 5),
];

fn perform(shell: &mut Running, script: &str) {
    shell.send(&format!("{script}; echo status $?"));
    assert_eq!(shell.line(), "status 0", "{script}");
}

/// With `spinners` other processes using the processors, and `scale` times as many files and crates.
pub fn time(spinners: usize, scale: usize) {
    let (project, toolchain) = (Project::empty(), &*TOOLCHAIN);
    project.write("fixtures.py", FIXTURES);
    let setup = "tar cf files.tar repository; cd repository; git init -q; git add -A; \
                 git -c user.name=a -c user.email=a@example.com -c gc.auto=0 commit -qm all; sleep 1; git status -s; sync";
    project.outside(&format!("python3 fixtures.py {scale}; {setup}")).succeeds();
    let mut shells = vec![Running::new(&mut project.command("bash"))];
    // srt is bubblewrap once it has started.
    shells.push(Running::new(project.command("sh").args([
        "-c",
        &format!("exec {BUBBLEWRAP} --bind . $PWD --tmpfs /var/tmp --setenv TMPDIR /var/tmp bash"),
    ])));
    let landlock = "[containment]\nmode = \"landlock\"";
    for (name, policy, more) in
        [("plain", "", ""), ("hiding", HIDE_SECRETS, ""), ("landlock", HIDE_SECRETS, landlock)]
    {
        let grants = format!("read = [\".\", \"{}\"]\nwrite = [\".\"]\n{more}", toolchain.display());
        project.write(
            &format!("{name}.toml"),
            format!("name = \"{name}\"\npolicy = \"{name}.dw\"\n[agent.filesystem]\n{grants}"),
        );
        project.write(&format!("{name}.dw"), format!("{}{policy}", crate::support::PERMIT_PROGRAMS));
        shells.push(project.start(&["run", "--config", &format!("{name}.toml"), "--", "bash"]));
    }
    shells.iter_mut().for_each(|shell| perform(shell, &format!("PATH={}/bin:/usr/bin", toolchain.display())));
    // Each in a session of its own, as another user's work would be.
    let _spinners: Vec<_> = (0..spinners)
        .map(|_| Running::new(project.command("setsid").args(["sh", "-c", "while :; do :; done"])))
        .collect();
    let chosen = WORK.iter().enumerate().filter(|(index, _)| match (spinners, scale) {
        (0, 1) => true,
        // Unpacking and deleting are timed only so. Python's imports have no size.
        (_, 1) => *index < 4,
        _ => [0, 2, 3].contains(index),
    });
    for (_, (name, before, work, rounds)) in chosen {
        println!(" {name}{}", if scale > 1 { format!(", times {scale}") } else { String::new() });
        let prepare = |_| drop(project.outside(before).succeeds());
        let rounds = (rounds / scale).max(3);
        let times = interleaved(shells.len(), rounds, prepare, |index| perform(&mut shells[index], work));
        report(&["native", "bubblewrap", "no rule on reads", "reads mediated", "Landlock mode"], &times);
    }
}

/// Whole runs, so that the journal's end and the summary count.
pub fn undo() {
    let project = Project::empty().with_path(&format!("{}/bin", TOOLCHAIN.display()));
    project.write("fixtures.py", FIXTURES);
    project
        .outside("python3 fixtures.py 1; tar cf files.tar repository; echo target > .gitignore")
        .succeeds();
    let names = ["off", "on"];
    project.write("off.toml", "name = \"off\"\npresets = [\"dev\"]\nundo.max_size = \"0MiB\"");
    project.write("on.toml", "name = \"on\"\npresets = [\"dev\"]");
    let rebuild = ("the same, after an edit", "touch crates/c*/src/main.rs", WORK[0].2, 25);
    for (name, before, work, rounds) in [(WORK[0].0, WORK[0].1, WORK[0].2, 25), rebuild, WORK[4], WORK[5]] {
        println!(" {name}");
        let prepare = |_| drop(project.outside(before).succeeds());
        let run = |index: usize| {
            project.run(&["run", "--config", &format!("{}.toml", names[index]), "--", "bash", "-c", work])
        };
        report(&names, &interleaved(2, rounds, prepare, |index| drop(run(index).succeeds())));
    }
    let start = std::time::Instant::now();
    project.run(&["undo", "--config", "on.toml"]).succeeds();
    println!(" box undo puts those back in {:.0} ms", start.elapsed().as_secs_f64() * 1e3);
}

pub fn memory() {
    let project = Project::new("", HIDE_SECRETS);
    project.outside("touch $(seq 10000)").succeeds();
    let program = "import os\nwhile input():\n    for n in range(1_000_000): os.close(os.open(str(n % 10000 + 1), 0))\n    print(flush=True)";
    let mut run = project.start_exec(&["python3", "-c", program]);
    for millions in 1..=10 {
        run.send("go");
        run.line();
        println!("  supervisor after {millions:>2} million opens  {:.1} MiB PSS", pss(supervisor_of(&run)));
    }
}
