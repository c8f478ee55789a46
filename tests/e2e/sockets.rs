//! Unix sockets: the sandbox's own work as usual, and the host's are out of reach.

use std::os::unix::net::{UnixDatagram, UnixListener};

use crate::support::Project;
use crate::support::host::{by_mode, is_landlock};
use crate::support::raw::free_port;

/// Landlock mode has no datagram sockets, as `landlock.rs` checks.
fn with_namespaces() -> Project {
    Project::new("", "").on_host("")
}

#[test]
fn a_socket_of_the_host_is_reached_only_when_named() {
    let project = Project::new("", "");
    let listener = UnixListener::bind(project.at("host.sock")).unwrap();
    listener.set_nonblocking(true).unwrap();
    project.adopt(&project.at("host.sock"));
    let dial = |path: &str| {
        project.python(&format!("import os, socket; socket.socket(socket.AF_UNIX).connect({path})"))
    };
    for path in [
        "'host.sock'",
        "os.symlink('host.sock', 'link') or 'link'",
        "'/proc/self/fd/%d' % os.open('host.sock', os.O_PATH)",
    ] {
        dial(path).fails("[policy: sockets]").exits(1);
    }
    assert!(listener.accept().is_err());

    project.configure("[agent]\nsockets = [\"host.sock\"]\n", "");
    dial("'host.sock'").succeeds();
    assert!(listener.accept().is_ok());
}

#[test]
fn an_abstract_socket_of_the_host_is_out_of_reach() {
    use std::os::linux::net::SocketAddrExt;
    let name = format!("box-test-{}", std::process::id());
    let _listener =
        UnixListener::bind_addr(&std::os::unix::net::SocketAddr::from_abstract_name(&name).unwrap()).unwrap();
    let project = Project::new("", "");
    let dial = format!("python3 -c 'import socket; socket.socket(socket.AF_UNIX).connect(\"\\0{name}\")'");
    project.sh(&dial).fails("ConnectionRefusedError").exits(1);
    project.outside(&dial).succeeds();
}

#[test]
fn the_sandboxs_own_sockets_work_as_usual() {
    let program = r#"
import multiprocessing, socket, tempfile
for family, address in [(socket.AF_UNIX, "own.sock"), (socket.AF_UNIX, tempfile.gettempdir() + "/s"), MORE]:
    server, client = socket.socket(family), socket.socket(family)
    server.bind(address); server.listen()
    assert server.getsockname() == address, server.getsockname()
    client.connect(address); client.send(b"hi")
    assert server.accept()[0].recv(9) == b"hi"
a, b = socket.socketpair(socket.AF_UNIX, socket.KIND)
a.send(b"one"); a.send(b"two")
assert [b.recv(9), b.recv(9)] == [b"one", b"two"]
with multiprocessing.Manager() as manager, multiprocessing.Pool(2) as pool:
    print(manager.list(pool.map(abs, [-1, -2])))
"#;
    let private = r#"(socket.AF_UNIX, b"\0abstract"), (socket.AF_INET, ("127.0.0.1", 3000)), (socket.AF_INET, ("0.0.0.0", 443))"#;
    let more = if is_landlock() {
        format!("(socket.AF_INET, ('127.0.0.1', {}))", free_port())
    } else {
        private.into()
    };
    let program = program.replace("MORE", &more).replace("KIND", by_mode("SOCK_DGRAM", "SOCK_SEQPACKET"));
    assert_eq!(Project::new("", "").python(&program).succeeds(), "[1, 2]\n");
}

#[test]
fn every_kind_of_send_behaves_as_outside() {
    let project = with_namespaces();
    project.write("sends.py", include_str!("programs/sends.py"));
    // With a second thread, the supervisor makes every one of them.
    for threads in ["1", "2"] {
        let command = format!("/usr/bin/python3 sends.py faithful {threads}");
        assert_eq!(project.sh(&command).succeeds(), project.outside(&command).succeeds());
    }
}

#[test]
fn a_datagram_reaches_a_socket_of_the_host_only_when_it_is_named() {
    let project = with_namespaces();
    project.write("sends.py", include_str!("programs/sends.py"));
    let host = UnixDatagram::bind(project.at("host.sock")).unwrap();
    host.set_nonblocking(true).unwrap();
    project.adopt(&project.at("host.sock"));
    let arrived = || std::iter::from_fn(|| host.recv(&mut [0; 9]).ok()).count();

    let refused = project.sh("/usr/bin/python3 sends.py routes");
    assert!(refused.stderr.contains("[policy: sockets]"), "{refused:?}");
    assert_eq!((&*refused.succeeds(), arrived()), (&*"ECONNREFUSED\n".repeat(5), 0));
    project.sh("/usr/bin/python3 sends.py race 100000").succeeds();
    assert_eq!(arrived(), 0);

    project.configure("[agent]\nsockets = [\"host.sock\"]\n", "");
    assert_eq!(project.sh("/usr/bin/python3 sends.py routes").succeeds(), "sent\n".repeat(5));
    assert_eq!(arrived(), 5);
    project.sh("/usr/bin/python3 sends.py race 20000").succeeds();
    assert!(arrived() > 0);
}

#[test]
fn a_send_by_the_supervisor_carries_none_of_its_privilege() {
    let project = with_namespaces();
    project.write("sends.py", include_str!("programs/sends.py"));
    let change = "/usr/bin/python3 sends.py netlink";
    assert_eq!(project.sh(change).succeeds(), "query 0\nchange EPERM\n");
    let owner = format!("unshare --map-root-user --net {change}");
    assert_eq!(project.outside(&owner).succeeds(), "query 0\nchange 0\n");
}
