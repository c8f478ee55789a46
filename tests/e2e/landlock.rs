//! What Landlock mode does in place of namespaces. Each test runs where descriptors can be copied, and where not.

use std::net::{TcpListener, UdpSocket};
use std::os::fd::OwnedFd;
use std::process::Stdio;

use nix::sys::signal::{Signal, kill};

use crate::support::host::CONTAINER;
use crate::support::mock::{Mock, NETWORK};
use crate::support::processes::{descendants, is_alive};
use crate::support::raw::free_port;
use crate::support::{Project, Running, eventually};

fn projects(config: &str) -> [Project; 2] {
    ["no_namespaces", CONTAINER].map(|traits| Project::new(config, "").on_host(traits))
}

/// What comes of each line of Python in the box, and outside it.
fn attempts(project: &Project, lines: &[&str]) -> [String; 2] {
    let prelude = "import ctypes, errno, fcntl, os, resource, signal\nfrom socket import *\n\
                   def attempt(line):\n  try: exec(line); return 'ok'\n  except OSError as e: return errno.errorcode[e.errno]\n";
    project.write("attempts.py", format!("{prelude}print(*map(attempt, {lines:?}), end='')"));
    [project.sh("python3 attempts.py").succeeds(), project.outside("python3 attempts.py").succeeds()]
}

#[test]
fn the_hosts_loopback_is_out_of_reach_by_every_kind_of_socket() {
    let (tcp, udp) = (TcpListener::bind("127.0.0.1:0").unwrap(), UdpSocket::bind("127.0.0.1:0").unwrap());
    let [tcp, udp] = [tcp.local_addr(), udp.local_addr()].map(|own| own.unwrap().port());
    for project in projects("[network]\nmode = \"open\"\n") {
        let lines = [
            format!("socket().connect(('127.0.0.1', {tcp}))"),
            format!("socket().connect(('0.0.0.0', {tcp}))"),
            format!("socket(AF_INET6).connect(('::ffff:127.0.0.1', {tcp}))"),
            format!("socket(AF_INET, SOCK_DGRAM).sendto(b'x', ('127.0.0.1', {udp}))"),
            "socket(AF_UNIX, SOCK_DGRAM)".into(),
            // Listening on the same port at another address does not make the host's its own.
            format!("s = create_server(('127.0.0.2', {tcp})); socket().connect(('127.0.0.1', {tcp}))"),
        ];
        let [inside, outside] = attempts(&project, &lines.each_ref().map(String::as_str));
        assert_eq!(inside, "ECONNREFUSED ECONNREFUSED ECONNREFUSED EACCES EACCES EADDRINUSE");
        assert_eq!(outside, "ok ok ok ok ok ok");
        let raw = "print(socket(AF_INET, SOCK_RAW, 1))";
        assert_eq!(attempts(&project, &[raw]), ["EACCES", "EPERM"]);
    }
}

#[test]
fn its_own_servers_are_reached_and_are_tied_to_loopback() {
    for project in projects("") {
        let lines = [
            "s = create_server(('127.0.0.1', 0)); create_connection(s.getsockname()).send(b'x'); s.accept()[0].recv(1)",
            "s = create_server(('', 0)); create_connection(('localhost', s.getsockname()[1])); s.accept()",
            "s = socket(AF_UNIX); s.bind('\\0name'); s.listen(); socket(AF_UNIX).connect('\\0name'); s.close()",
            "socket().setsockopt(SOL_SOCKET, SO_BINDTODEVICE, b'')",
        ];
        let lines = lines.map(|line| line.replace("\\0name", &format!("\\0{}", project.home.display())));
        assert_eq!(
            attempts(&project, &lines.each_ref().map(String::as_str)),
            ["ok ok ok EPERM", "ok ok ok ok"]
        );
        let device =
            "import socket; print(socket.socket().getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16))";
        assert_eq!(project.python(device).succeeds(), "b'lo\\x00'\n");
    }
}

#[test]
fn no_other_process_can_use_the_gateway() {
    let api = Mock::ok();
    for project in projects(NETWORK).map(Project::with_mocks) {
        let program = format!(
            "import socket, sys\ns = socket.create_connection(('api.test', {}))\nprint(s.getpeername()[1], flush=True)\n\
             sys.stdin.read()\ns.send(b'GET / HTTP/1.0\\r\\nHost: api.test:{0}\\r\\n\\r\\n'); print(s.makefile().readline())",
            api.port
        );
        let mut run = project.start_exec(&["python3", "-c", &program]);
        let port = run.line();
        // Nothing of the run's listens, so not the port that its connection was made to.
        let sockets =
            descendants(run.pid()).into_iter().flat_map(|pid| std::fs::read_dir(format!("/proc/{pid}/fd")));
        let held: Vec<_> =
            sockets.flatten().filter_map(|fd| std::fs::read_link(fd.ok()?.path()).ok()).collect();
        let table = std::fs::read_to_string("/proc/net/tcp").unwrap();
        let rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
        let own: Vec<_> = rows.filter(|row| held.contains(&format!("socket:[{}]", row[9]).into())).collect();
        assert!(
            own.iter().any(|row| row[2].ends_with(&format!(":{:04X}", port.parse::<u16>().unwrap()))),
            "{own:?}"
        );
        assert!(own.iter().all(|row| row[3] != "0A"), "{own:?}");
        assert!(run.finish().succeeds().contains(" 200 "));
    }
}

#[test]
fn a_host_process_cannot_be_acted_on() {
    for project in projects("") {
        let mut sleeper = Running::new(project.command("sh").args(["-c", "echo up; exec sleep 600"]));
        sleeper.line();
        let lines = [
            "os.kill(PID, signal.SIGCONT)",
            "signal.pidfd_send_signal(os.pidfd_open(PID), signal.SIGCONT)",
            "os.setpriority(os.PRIO_PROCESS, PID, 19)",
            "os.sched_setaffinity(PID, os.sched_getaffinity(0))",
            "resource.prlimit(PID, resource.RLIMIT_CORE, (0, 0))",
            "open('/proc/PID/cmdline').read()",
            "open('/proc/PID/oom_score_adj', 'w').close()",
        ];
        let on = |pid: String| {
            attempts(&project, &lines.map(|line| line.replace("PID", &pid)).each_ref().map(String::as_str))
        };
        let [inside, outside] = on(sleeper.pid().to_string());
        assert!(!inside.contains("ok"), "{inside}");
        // Each command of a test has a user namespace of its own, which does not matter to these.
        assert_eq!(outside, "ok ok ok ok ok ok ok");
        let own = "p = os.fork() or signal.pause(); os.setpriority(os.PRIO_PROCESS, p, 19); os.kill(p, 9); os.wait()";
        assert_eq!(attempts(&project, &[own]), ["ok", "ok"]);
    }
}

#[test]
fn its_home_and_tmp_are_private_folders_and_the_hosts_are_closed() {
    for project in projects("") {
        project.write("~/diary", "dear diary\n");
        let places =
            project.sh("echo x > ~/kept; echo x > $TMPDIR/gone; echo $HOME; echo $TMPDIR").succeeds();
        let [home, tmp] = places.lines().map(std::path::Path::new).collect::<Vec<_>>()[..] else {
            panic!("{places}")
        };
        assert!(home.starts_with(project.box_dir()) && home.join("kept").exists());
        eventually("its temporary folder is removed", || !tmp.exists());

        let (diary, beside) = (project.at("~/diary"), project.at("~/new"));
        let lines = [format!("open('{}')", diary.display()), format!("open('{}', 'w')", beside.display())];
        let [inside, outside] = attempts(&project, &lines.each_ref().map(String::as_str));
        assert_eq!((inside.contains("ok"), &*outside), (false, "ok ok"));
    }
}

#[test]
fn nothing_outlives_a_killed_reaper_or_outruns_the_end() {
    for project in projects("") {
        let script = "setsid sleep 600 & (setsid sh -c 'sleep 600 & wait' &); echo $PPID $TMPDIR; sleep 600";
        let mut run = project.start_exec(&["bash", "-c", script]);
        let line = run.line();
        let (reaper, tmp) = line.split_once(' ').unwrap();
        let processes = descendants(run.pid());
        kill(*processes.iter().find(|pid| pid.to_string() == reaper).unwrap(), Signal::SIGKILL).unwrap();
        assert_ne!(run.finish().status, Some(0));
        eventually("all is gone", || {
            !processes.iter().copied().any(is_alive) && !std::path::Path::new(tmp).exists()
        });

        // Each holds the output open, so the run's output ends only when all have.
        let hopping = "import os, time\nend = time.time() + 600\nif os.fork(): time.sleep(0.3); print('done')\n\
                       else:\n  while time.time() < end:\n    if os.fork(): os._exit(0)\n    try: os.setsid()\n    except OSError: pass";
        assert_eq!(project.python(hopping).succeeds(), "done\n");
    }
}

#[test]
fn a_listener_of_the_hosts_cannot_be_made_to_count_as_its_own() {
    for project in projects("") {
        let host = TcpListener::bind("127.0.0.1:0").unwrap();
        // Listeners are known by their inode numbers. This is the surest way to have a descriptor with the same.
        let port = host.local_addr().unwrap().port();
        let program = format!(
            "import socket; socket.socket(fileno=0).listen(); socket.create_connection(('127.0.0.1', {port}))"
        );
        let mut command = project.command("box");
        command.args(["exec", "--config", "box.toml", "--", "python3", "-c", &program]);
        let ran = Running::with_streams(command.stdin(OwnedFd::from(host)).stderr(Stdio::piped())).finish();
        ran.fails("ConnectionRefusedError").exits(1);
        let own = "import socket; s = socket.socket(); s.listen(); socket.create_connection(s.getsockname())";
        project.python(own).succeeds();
    }
}

#[test]
fn it_cannot_stand_in_for_a_local_collector_that_is_down() {
    let server = |port: u16| {
        format!(
            "import socket\ns = socket.create_server(('127.0.0.1', {port})); print('up', flush=True)\n\
             print(b'a-key' in s.accept()[0].recv(9999))"
        )
    };
    let port = free_port();
    let sink = format!(
        "[telemetry.a]\nkind = \"otlp\"\ndestination = \"http://localhost:{port}\"\nsecret.ref = \"env://KEY\"\n"
    );
    let project = Project::new(&sink, "").on_host(CONTAINER).env("KEY", "a-key-0123456789abcdef");
    assert_eq!(project.python(&server(port)).succeeds(), "up\nFalse\n");
    let mut collector = Running::new(project.command("python3").args(["-c", &server(port)]));
    collector.line();
    project.sh("true").succeeds();
    assert_eq!(collector.finish().succeeds(), "True\n");
}

#[test]
fn a_tracer_does_not_outlast_a_limit_and_no_folder_is_left() {
    let program = "import ctypes, os, time\nlibc = ctypes.CDLL(None); libc.prctl(0x59616d61, -1, 0, 0, 0)\n\
                   os.chdir(os.environ['TMPDIR']); print(os.getcwd(), flush=True)\n\
                   for _ in range(30): os.mkdir('d' * 200); os.chdir('d' * 200)\nopen('f', 'w'); os.chmod('.', 0o500)\n\
                   if not os.fork(): os.setsid(); print(libc.ptrace(0x4206, os.getppid(), 0, 0), flush=True)\ntime.sleep(6000)";
    let project = Project::new("[limits]\ntime = \"10s\"\n", "").on_host(CONTAINER);
    let ran = project.python(program).fails("its limit of 10s");
    let (tmp, traced) = ran.stdout.split_once('\n').unwrap();
    assert_eq!(traced, "0\n");
    eventually("its temporary folder is removed", || !std::path::Path::new(tmp).exists());
}
