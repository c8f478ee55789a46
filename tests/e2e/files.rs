//! A rule on a file holds by every route to it.

use crate::support::host::by_mode;
use crate::support::{Project, assert_has};

const HIDE: &str = r#"@id("hide") forbid (principal, action == Box::Action::"fs:read", resource)
    when { context.input.path like "*/vault/hidden" || context.input.path == "~/project/hidden" };"#;
const LABEL: &str = "[labels]\nsecret = [\"vault/hidden\"]\n";
const AFTER_LABEL: &str = r#"@id("labelled") forbid (principal, action == Box::Action::"fs:write", resource)
    when { context.input.path like "*/sent" }
    when temporal { formerly within 1h Box::Action::"fs:read"::response{ input.labels.secret: true } };"#;

/// Each is Python whose last expression opens the file.
const ROUTES: &[&str] = &[
    "open('vault/hidden')",
    "open('vault/hidden', 'r+')",
    "os.symlink('vault/hidden', 'link'); open('link')",
    "os.symlink(os.path.abspath('vault'), tmp + '/link'); open(tmp + '/link/hidden')",
    "os.makedirs('a/b'); open('a/b/../../vault/./hidden')",
    "os.mkdir('vault/sub'); os.symlink('vault/sub', 'down'); open('down/../hidden')",
    "os.chdir('vault'); open('hidden')",
    "open(os.open('hidden', 0, dir_fd=os.open('vault', os.O_DIRECTORY)))",
    "open(os.open('hidden', 0, dir_fd=os.open('vault', os.O_PATH)))",
    "open('/proc/self/fd/%d/hidden' % os.open('vault', os.O_PATH))",
    "open('/proc/self/fd/%d' % os.open('vault/hidden', os.O_PATH))",
    "open('/dev/fd/%d' % os.open('vault/hidden', os.O_WRONLY))",
    "open('/proc/self/cwd/vault/hidden')",
    "open('/proc/self/root' + os.path.abspath('vault/hidden'))",
    "fd = os.open('vault/hidden', os.O_PATH); os.set_inheritable(fd, True); other = subprocess.Popen('exec sleep 9', shell=True, close_fds=False); open(f'/proc/{other.pid}/fd/{fd}')",
    "os.link('vault/hidden', 'hard'); open('hard')",
    "os.link('/proc/self/fd/%d' % os.open('vault/hidden', os.O_PATH), 'hard', src_dir_fd=0, follow_symlinks=True); open('hard')",
    "os.rename('vault/hidden', 'moved'); open('moved')",
    "os.rename('vault', 'moved'); open('moved/hidden')",
    "open('plain', 'w'); check(libc.renameat2(-100, b'plain', -100, b'vault/hidden', 2)); open('plain')",
    "os.mkdir('plain'); check(libc.renameat2(-100, b'plain', -100, b'vault', 2)); open('plain/hidden')",
    "open(check(libc.syscall(437, os.open('vault', os.O_PATH), b'/../hidden', (ctypes.c_uint64 * 3)(0, 0, 16), ctypes.c_size_t(24))))",
];

const PRELUDE: &str = "import ctypes, os, subprocess\nlibc = ctypes.CDLL(None, use_errno=True)\n\
    tmp = os.environ.get('TMPDIR', '/tmp')\n\
    def check(result):\n    if result < 0: raise OSError(ctypes.get_errno(), '')\n    return result\n";

fn read_by(route: &str, config: &str, policy: &str, then: &str) -> crate::support::Ran {
    let project = Project::new(config, policy);
    project.write("vault/hidden", "HIDDEN");
    let (steps, opened) = route.rsplit_once("; ").unwrap_or(("", route));
    project.python(&format!("{PRELUDE}{steps}\nprint({opened}.read())\n{then}"))
}

#[test]
fn a_hidden_file_stays_hidden_by_every_route() {
    for route in ROUTES {
        // With the rule absent, and reads mediated all the same.
        assert_eq!(read_by(route, "[log]\nreads = true\n", "", "").succeeds(), "HIDDEN\n", "{route}");
        let refused = read_by(route, "", HIDE, "").fails("[policy: hide]").fails("PermissionError");
        assert_eq!(refused.stdout, "", "{route}");
    }
}

#[test]
fn a_read_by_every_route_is_labelled() {
    let send = "open(tmp + '/x', 'w'); open(os.path.expanduser('~/project/sent'), 'w')";
    for route in ROUTES {
        assert_eq!(
            read_by(route, LABEL, AFTER_LABEL, send).fails("[policy: labelled]").stdout,
            "HIDDEN\n",
            "{route}"
        );
    }
    read_by("open('box.toml')", LABEL, AFTER_LABEL, send).succeeds();
}

#[test]
fn a_handle_gives_nothing_once_its_file_has_lost_its_name() {
    let by_handle = |flags| {
        format!(
            "fd = os.open('vault/hidden', {flags}); os.unlink('vault/hidden'); os.rename('vault', 'x'); open(f'/proc/self/fd/{{fd}}')"
        )
    };
    for flags in ["os.O_PATH", "os.O_WRONLY"] {
        read_by(&by_handle(flags), "", HIDE, "").fails("PermissionError").exits(1);
        assert_eq!(read_by(&by_handle(flags), "[log]\nreads = true\n", "", "").succeeds(), "HIDDEN\n");
    }
}

#[test]
fn a_hidden_program_cannot_be_run_to_read_it() {
    let with = |policy| {
        let project = Project::new("", policy);
        project.outside("cp /usr/bin/true hidden").succeeds();
        project.sh("./hidden")
    };
    with(HIDE).fails("[policy: hide]").exits(126);
    with("").succeeds();
}

#[test]
fn a_file_that_appears_or_is_replaced_after_the_start_is_hidden() {
    for (policy, expected) in [(HIDE, "refused"), ("", "HIDDEN")] {
        let project = Project::new("", policy);
        let mut run = project.start_exec(&[
            "sh",
            "-c",
            "echo up; while read _; do cat vault/hidden || echo refused; done",
        ]);
        run.line();
        for change in ["mkdir vault; echo HIDDEN > vault/hidden", "echo HIDDEN > new; mv new vault/hidden"] {
            project.outside(change).succeeds();
            run.send("go");
            assert_eq!(run.line(), expected);
        }
    }
}

fn assert_race_is_lost(race: &str) {
    let counts = |policy| -> Vec<u32> {
        let project = Project::new("", policy);
        project.write("public", "PUBLIC");
        project.write("hidden", "HIDDEN");
        project.write("races.py", include_str!("programs/races.py"));
        let output = project.exec(&["python3", "races.py", race, "100000"]).succeeds();
        output.split_whitespace().map(|count| count.parse().unwrap()).collect()
    };
    let (control, guarded) = (counts(""), counts(HIDE));
    assert!(control[1] > 0, "the race never reached the hidden file: {control:?}");
    assert!(guarded[0] > 0 && guarded[1] == 0 && guarded[2] > 0, "public, hidden, failed: {guarded:?}");
}

#[test]
fn a_thread_that_changes_the_path_gains_nothing() {
    assert_race_is_lost("path");
}

#[test]
fn a_thread_that_swaps_a_link_gains_nothing() {
    assert_race_is_lost("link");
}

#[test]
fn each_change_raises_its_event_and_a_forbid_stops_it() {
    let calls = [
        ("open('kept/new', 'x')", "fs:write write_content"),
        ("open('kept/f', 'a')", "fs:write write_content"),
        ("os.open('kept/f', os.O_RDONLY | os.O_TRUNC)", "fs:write write_content"),
        ("os.open('kept', os.O_TMPFILE | os.O_WRONLY)", "fs:write write_content"),
        ("check(libc.creat(b'kept/new', 0o600))", "fs:write write_content"),
        ("os.truncate('kept/f', 0)", "fs:write write_content"),
        ("os.mkfifo('kept/new')", "fs:write write_content"),
        ("import socket; socket.socket(socket.AF_UNIX).bind('kept/new')", "fs:write write_content"),
        ("os.link('kept/f', 'alias')", "fs:write write_content"),
        ("os.link('free', 'kept/new')", "fs:write write_content"),
        ("os.mkdir('kept/new')", "fs:write create_dir"),
        ("os.symlink('f', 'kept/new')", "fs:write symlink"),
        ("os.chmod('kept/f', 0o600)", "fs:write set_permissions"),
        ("os.chmod(os.open('kept/f', 0), 0o600)", "fs:write set_permissions"),
        ("os.chmod('/proc/self/fd/%d' % os.open('kept/f', os.O_PATH), 0o600)", "fs:write set_permissions"),
        ("os.chown('kept/f', os.getuid(), -1)", "fs:write set_permissions"),
        ("os.chown(os.open('kept/f', 0), os.getuid(), -1)", "fs:write set_permissions"),
        (
            "check(libc.fchownat(os.open('kept/f', os.O_PATH), b'', -1, -1, 0x1000))",
            "fs:write set_permissions",
        ),
        ("os.utime('kept/f', (1, 1))", "fs:write set_permissions"),
        ("os.utime(os.open('kept/f', 0), (1, 1))", "fs:write set_permissions"),
        ("os.setxattr('kept/f', 'user.a', b'1')", "fs:write set_permissions"),
        ("os.removexattr(os.open('kept/f', 0), 'user.old')", "fs:write set_permissions"),
        ("os.unlink('kept/f')", "fs:delete remove_file"),
        ("os.rmdir('kept/d')", "fs:delete remove_dir"),
        ("os.rename('kept/f', 'moved')", "fs:move rename"),
        ("os.rename('free', 'kept/f')", "fs:move rename"),
        ("os.rename('kept', 'moved')", "fs:move rename"),
    ];
    let forbid = r#"forbid (principal, action in [Box::Action::"fs:write", Box::Action::"fs:delete", Box::Action::"fs:move"], resource)
                    when { context.input.path like "*/kept/*" };"#;
    let state = "find kept -printf '%p %m %s %T@ %C@\\n' | sort";
    for (call, event) in calls {
        let project = Project::new("", forbid);
        project.outside("mkdir -p kept/d; echo x > kept/f; : > free; python3 -c 'import os; os.setxattr(\"kept/f\", \"user.old\", b\"\")'").succeeds();
        let (program, before) = (format!("{PRELUDE}{call}"), project.outside(state).succeeds());
        project.python(&program).fails("PermissionError").exits(1);
        assert_eq!(project.outside(state).succeeds(), before, "{call}");
        let denied = project.decisions().into_iter().find(|record| record["verdict"] == "deny").unwrap();
        assert_eq!(
            format!("{} {}", denied["action"], denied["input"]["operation"]).replace('"', ""),
            event,
            "{call}"
        );
        project.configure("", "");
        project.python(&program).succeeds();
    }
}

#[test]
fn a_rule_on_writing_alone_holds_against_a_rename() {
    let rule = r#"@id("frozen") forbid (principal, action == Box::Action::"fs:write", resource) when { context.input.path like "*/dir/f" };"#;
    for script in ["mkdir dir; touch new; mv new dir/f", "mkdir new; touch new/f; mv new dir"] {
        Project::new("", rule).sh(script).fails("[policy: frozen]").exits(1);
        Project::new("", "").sh(script).succeeds();
    }
}

#[test]
fn the_denial_reaches_that_process_once_and_never_blocks_it() {
    let project = Project::new("", HIDE);
    project.write("hidden", "");
    let thrice = "python3 -c 'import os\nfor _ in 1, 2, 3:\n  try: open(\"hidden\")\n  except OSError: pass'";
    let ran = project.sh(&format!("{thrice} {} errors; true", by_mode("2>", "2>>")));
    assert_eq!(ran.stderr, "");
    assert_eq!(
        project.read("errors"),
        "box: policy denied this operation on '~/project/hidden' [policy: hide].\n"
    );

    let full_pipe = "import os\nr, w = os.pipe(); os.write(w, b'x' * 65536); os.dup2(w, 2)\ntry: open('hidden')\nexcept PermissionError: print('refused')";
    assert_eq!(project.python(full_pipe).succeeds(), "refused\n");
    let screen = |raw: &str| {
        project.python(&format!(
        "import os, tty\nouter, inner = os.openpty(); {raw}; os.dup2(inner, 2)\ntry: open('hidden')\nexcept OSError: os.write(2, b'end')\n\
         shown = b''\nwhile not shown.endswith(b'end'): shown += os.read(outer, 999)\nprint(shown)"
    )).succeeds()
    };
    assert_has(&screen("pass"), "[policy: hide]");
    assert_eq!(screen("tty.setraw(inner)"), "b'end'\n");
}

#[test]
fn the_user_is_told_when_a_hidden_or_labelled_file_is_tracked() {
    for (config, policy, version) in [("", HIDE, 2), (LABEL, "", 4), ("deny = [\"vault\"]", "", 3)] {
        let project = Project::new(config, policy);
        project.write("vault/hidden", "");
        project.outside("git init -q; git add box.toml; git add -N policy.dw").succeeds();
        assert_eq!(project.sh("true").stderr, "");
        project.outside(&format!("git add vault; git update-index --index-version {version}")).succeeds();
        assert_has(
            &project.sh("true").stderr,
            "~/project/vault/hidden is hidden or labelled, but git tracks it",
        );
    }
}

#[test]
fn work_is_not_saved_into_the_part_of_a_workspace_that_is_not_granted() {
    let project = Project::empty();
    project.write("sub/a", "");
    project.write("box.toml", "agent.filesystem = { read = [\"sub\"], write = [\"sub\"] }");
    let script = "echo x > sub/b && echo x > ~/own && echo x > beside";
    _ = project
        .run(&["run", "--config", "box.toml", "--", "sh", "-c", script])
        .fails(by_mode("not granted", "No grant covers"));
    assert!(project.at("sub/b").exists() && !project.at("beside").exists());
}
