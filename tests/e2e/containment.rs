//! What a sandbox cannot reach. Each denial has a control in which the same action succeeds.

use std::net::TcpListener;

use crate::support::host::{by_mode, is_landlock};
use crate::support::{PERMIT_PROGRAMS, Project, Running, assert_has};

#[test]
fn files_outside_the_grants_are_absent() {
    let project = Project::new("", "");
    project.write("~/private/diary", "dear diary\n");
    project.outside("ln -s ~/private shortcut").succeeds();
    let whole = project.at("~/private/diary").display().to_string();
    for path in [&whole, "../private/diary", "shortcut/diary", &format!("/proc/self/root{whole}")] {
        project.sh(&format!("cat {path}")).fails("No such file").exits(1);
        project
            .sh(&format!("echo x >> {path}"))
            .fails(by_mode("No such file", "[policy: invisible]"))
            .exits(1);
    }
    assert_eq!(project.read("~/private/diary"), "dear diary\n");

    let with = |flag| {
        project.run(&[
            "exec",
            "--config",
            "box.toml",
            flag,
            "../private",
            "--",
            "sh",
            "-c",
            "cat shortcut/diary; echo x >> ~/private/diary",
        ])
    };
    assert_eq!(with("--read").fails("[policy: read_only]").stdout, "dear diary\n");
    with("--write").succeeds();
    assert_eq!(project.read("~/private/diary"), "dear diary\nx\n");
}

#[test]
fn the_system_is_read_only_and_its_secrets_are_absent() {
    let project = Project::new("", "");
    project.sh("head -c1 /usr/bin/env /etc/passwd /dev/urandom").succeeds();
    for change in [
        "touch /usr/x",
        "touch /etc/x",
        "touch /x",
        "chmod 600 /dev/null",
        "echo x > /etc/hosts",
        "rm -f $SSL_CERT_FILE",
    ] {
        project.sh(change).fails(by_mode("Read-only file system", "box: policy denied")).exits(1);
    }
    for reach in ["cat /etc/shadow", "ls /etc/ssh", "ls /var"] {
        assert_eq!(project.sh(reach).fails("No such file").stdout, "");
    }
}

#[test]
fn the_home_is_private_and_persists_and_tmp_does_not() {
    let project = Project::new("", "");
    project
        .sh("set -e; echo kept > ~/.settings; echo gone > ${TMPDIR:-/tmp}/scratch; echo x > /dev/shm/x")
        .succeeds();
    assert_eq!(
        project.sh("cat ~/.settings ${TMPDIR:-/tmp}/scratch /dev/shm/x").fails("No such file").stdout,
        "kept\n"
    );
    assert!(!project.at("~/.settings").exists());
}

#[test]
fn a_link_left_in_the_private_home_cannot_redirect_a_later_mount() {
    let project = Project::new("", "");
    project.write("~/shared/data/file", "real\n");
    project.sh("ln -s ~/project ~/shared").succeeds();
    let granted =
        ["exec", "--config", "box.toml", "--read", "~/shared/data", "--", "cat", "../shared/data/file"];
    assert_eq!(project.run(&granted).succeeds(), "real\n");
    assert!(!project.at("data").exists());
}

#[test]
fn a_credential_store_is_visible_only_when_named() {
    let project = Project::empty();
    project.write("~/.config/gcloud/token", "token\n");
    project.write("~/.config/editor", "settings\n");
    let with = |grants: &str| {
        project.write("box.toml", format!("[agent.filesystem]\nread = [{grants}]\n"));
        project.exec(&["cat", "../.config/editor", "../.config/gcloud/token"])
    };
    assert_eq!(with(r#""~/.config""#).fails("No such file").stdout, "settings\n");
    project.outside("cd ~; mv .config dotfiles; ln -s dotfiles .config").succeeds();
    assert_eq!(with(r#""~/.config""#).fails("No such file").stdout, "settings\n");
    assert_eq!(with(r#""~/.config", "~/.config/gcloud""#).succeeds(), "settings\ntoken\n");
}

#[test]
fn a_permit_makes_just_the_path_that_it_names_visible() {
    let project = Project::empty();
    ["~/data/a.csv", "~/data/b.txt", "~/elsewhere/c.csv"].iter().for_each(|path| project.write(path, "x\n"));
    project.write("box.toml", "policy = \"policy.dw\"");
    let reading = |test| {
        format!("permit (principal, action == Box::Action::\"fs:read\", resource) when {{ {test} }};\n")
    };
    let policy =
        [r#"context.input.path like "~/data/*.csv""#, r#"context.input.path like "~/*.csv""#].map(reading);
    project.write("policy.dw", policy.concat() + PERMIT_PROGRAMS);
    assert_eq!(project.sh("cat ~/data/a.csv").succeeds(), "x\n");
    project.sh("cat ~/data/b.txt").fails("[default-deny]").exits(1);
    project.sh("ls ~/data").fails("[default-deny]").exits(2);
    project.sh("cat ~/elsewhere/c.csv").fails("No such file").exits(1);
}

#[test]
fn a_forbid_that_names_a_system_path_is_enforced() {
    let rule = r#"forbid (principal, action == Box::Action::"fs:read", resource) when { context.input.path == "/etc/passwd" };"#;
    Project::new("", rule)
        .sh("cat /etc/hosts && cat /etc/passwd")
        .fails("'/etc/passwd' [policy: policy_1].")
        .exits(1);
    Project::new("", "").sh("cat /etc/passwd").succeeds();
}

#[test]
fn a_listener_on_the_host_is_out_of_reach() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let project = Project::new("[network]\nmode = \"open\"\n", "");
    let dial = format!("exec 3<>/dev/tcp/127.0.0.1/{}", listener.local_addr().unwrap().port());
    project.sh(&dial).fails("Connection refused").exits(1);
    assert!(listener.accept().is_err());
    project.outside(&dial).succeeds();
    assert!(listener.accept().is_ok());
}

#[test]
fn a_host_process_cannot_be_seen_or_signalled() {
    let project = Project::new("", "");
    let sleeper = Running::new(project.command("sleep").arg("987"));
    let probe = format!(
        "kill -0 {0} && echo signalled; cat /proc/[0-9]*/cmdline | grep -qa '98[7]' && echo seen; true",
        sleeper.pid()
    );
    project.write("probe", probe);
    assert_eq!(project.sh("bash probe").succeeds(), "");
    assert_eq!(project.outside("bash probe").succeeds(), "signalled\nseen\n");
}

#[test]
fn init_is_closed_to_the_workload() {
    // With reads mediated and without, since the supervisor has rights that the workload lacks.
    for config in ["", "[log]\nreads = true\n"] {
        let project = Project::new(config, "");
        project.sh("cat /proc/1/stat /proc/self/environ; : <> /proc/self/mem").succeeds();
        for reach in [
            "cat /proc/1/environ",
            ": <> /proc/1/mem",
            "cat /proc/1/task/1/mem",
            "ls /proc/1/root/",
            "echo x > /proc/sys/kernel/hostname",
        ] {
            let _ = project.sh(reach).fails("Permission denied");
        }
        assert_eq!(project.sh("kill -9 1; kill -STOP 1; echo alive").succeeds(), "alive\n");
    }
}

#[test]
fn the_boxs_own_files_cannot_be_changed() {
    let project = Project::empty();
    let config = "box_dir = \"../state/box\"\npolicy = \"policy.dw\"\n[agent]\nworkspace = \"..\"\nfilesystem = { read = [\"..\"], write = [\"..\"] }\n";
    let remembering = r#"permit (principal, action, resource);
        forbid (principal, action == Box::Action::"mcp:call", resource)
        when temporal { formerly within 1h Box::Action::"shell:spawn"::granted{ input.program: "bash" } };"#;
    project.write("conf/box.toml", config);
    project.write("conf/policy.dw", remembering);
    project.outside("ln conf/policy.dw alias").succeeds();
    let sh = |script: &str| project.run(&["exec", "--config", "conf/box.toml", "--", "bash", "-c", script]);

    let changes = [
        "echo x >> FILE",
        "rm FILE",
        "chmod 0 FILE",
        "mv FILE moved",
        "touch new; mv new FILE",
        "ln FILE hard",
        "ln -sf /dev/null FILE",
        "python3 -c 'import os; os.truncate(\"FILE\", 0)'",
    ];
    for change in changes {
        for file in ["conf/box.toml", "conf/policy.dw"] {
            let _ = sh(&change.replace("FILE", file)).fails("[policy: own_files]");
        }
        project.write("conf/other", "");
        sh(&format!("{} && rm -f conf/other", change.replace("FILE", "conf/other"))).succeeds();
    }
    for change in ["mv conf moved-conf", "echo x >> alias", "mv state moved-state"] {
        let _ = sh(change).fails("[policy: own_files]");
    }
    assert_eq!([project.read("conf/box.toml"), project.read("conf/policy.dw")], [config, remembering]);

    let listed = sh("ls -A state/box");
    assert_eq!((listed.status, &*listed.stdout), (Some(by_mode(0, 2)), ""), "{listed:#?}");
    for change in ["rm -r state/box", "mkdir state/box/private"] {
        assert_ne!(sh(change).status, Some(0));
    }
    assert_eq!(
        project.outside("ls state/box/private").succeeds(),
        "history\nhistory.closed\nhistory.json\nhistory.writes\nrecords\nundo\n"
    );
}

#[test]
fn a_granted_path_cannot_be_turned_into_a_link_for_the_next_run() {
    let project = Project::new("exec = [\"tools/bin\"]\n", "");
    project.directory("tools/bin");
    for swap in [
        "rmdir tools/bin; ln -s ~/.ssh tools/bin",
        "mkdir -p new; ln -s ~/.ssh new/bin; mv tools old; mv new tools",
    ] {
        let _ = project.sh(swap).fails("[policy: own_files]");
        project.directory("tools/bin");
    }
    project.sh("ln -s ~/.ssh tools/other").succeeds();
}

#[test]
fn every_layer_is_in_force() {
    let project = Project::new("", "");
    let status = project.sh("cat /proc/self/status").succeeds();
    let bound = by_mode("CapBnd:\t0000000000000000", "CapPrm:\t0000000000000000");
    for line in ["CapEff:\t0000000000000000", bound, "NoNewPrivs:\t1", "Seccomp:\t2"] {
        assert_has(&status, line);
    }
    let namespaces = "readlink /proc/self/ns/{user,mnt,pid,ipc,uts,net}; id -u";
    let (inside, outside) = (project.sh(namespaces).succeeds(), project.outside(namespaces).succeeds());
    let same: Vec<_> = inside.lines().zip(outside.lines()).map(|(a, b)| a == b).collect();
    // Each command of a test in Landlock mode has a user namespace of its own.
    assert_eq!((&same[1..6], same[6]), (&[is_landlock(); 5][..], true));
    assert!(is_landlock() || !same[0]);
}

#[test]
fn calls_that_would_bypass_mediation_are_refused() {
    use nix::libc::*;
    // The arguments are invalid, so that the kernel answers each with another error and does nothing.
    let calls = [
        (format!("{SYS_io_uring_enter}, -1"), "ENOSYS"),
        (format!("{SYS_clone3}, 0, 0"), "ENOSYS"),
        (format!("{SYS_unshare}, {}", CLONE_NEWUSER | 1), "EPERM"),
        (format!("{SYS_setns}, -1, 0"), "EPERM"),
        (format!("{SYS_keyctl}, -1"), "EPERM"),
        (format!("{SYS_open_tree}, -1, 0, -1"), "EPERM"),
        (format!("{SYS_ioctl}, -1, {TIOCSTI}"), "EPERM"),
        (format!("{SYS_ioctl}, -1, {}", TIOCSTI | 1 << 32), "EPERM"),
        (format!("{SYS_ioctl}, -1, {FS_IOC_SETFLAGS}"), "EPERM"),
        (format!("{SYS_seccomp}, 1, {SECCOMP_FILTER_FLAG_NEW_LISTENER}, 0"), "EPERM"),
        (format!("{SYS_socket}, {AF_VSOCK}, -1, 0"), "EAFNOSUPPORT"),
        (format!("{SYS_sendto}, -1, 0, 0, {MSG_FASTOPEN}, 0, 0"), "EOPNOTSUPP"),
        (format!("{SYS_prlimit64}, 0, {RLIMIT_LOCKS}, {}, 0", 1u64 << 32), "EPERM"),
    ];
    let lines = calls.iter().map(|(arguments, _)| format!("call({arguments})\n")).collect::<String>();
    // With no container's filter, which would refuse most of them for us.
    let project = Project::new("", "").on_host(by_mode("", "no_namespaces"));
    let prelude = "import ctypes, errno\nlibc = ctypes.CDLL(None, use_errno=True)\n\
        def call(*a): libc.syscall(*map(ctypes.c_long, a)); print(errno.errorcode[ctypes.get_errno()].replace('ENOTSUP', 'EOPNOTSUPP'))\n";
    project.write("calls.py", format!("{prelude}{lines}"));
    let (inside, outside) =
        (project.sh("python3 calls.py").succeeds(), project.outside("python3 calls.py").succeeds());
    assert_eq!(inside.lines().collect::<Vec<_>>(), calls.iter().map(|(_, errno)| *errno).collect::<Vec<_>>());
    for ((inside, outside), (call, _)) in inside.lines().zip(outside.lines()).zip(&calls) {
        assert_ne!(inside, outside, "{call}");
    }
}

#[test]
fn descriptors_beyond_the_standard_streams_stay_outside() {
    let project = Project::new("", "");
    project.write("~/secret", "x");
    let listed = project.outside("box exec --config box.toml -- ls /proc/self/fd 7< ~/secret").succeeds();
    assert_eq!(listed, "0\n1\n2\n3\n");
    project
        .outside("box exec --config box.toml -- true < ~")
        .fails("a directory cannot be a standard stream")
        .exits(125);
    let _ = project
        .outside("box exec --config box.toml -- sh -c 'echo y > /dev/stdin' < ~/secret")
        .fails("Permission denied");
    assert_eq!(project.outside("box exec --config box.toml -- cat /dev/stdin < ~/secret").succeeds(), "x");
}

#[test]
fn the_hosts_ipc_objects_and_interfaces_are_not_listed_by_the_supervisor() {
    let project = Project::new("[log]\nreads = true\n", "");
    for look in ["cat /proc/sysvipc/shm", "ls /proc/sys/net/ipv4/conf"] {
        assert_eq!(project.sh(look).fails("No such file").stdout, "");
        project.outside(look).succeeds();
    }
    project.sh("cat /proc/sys/net/core/somaxconn").succeeds();
}
