//! Servers in the sandbox that the host can reach.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};

use crate::support::host::is_landlock;
use crate::support::raw::free_port;
use crate::support::{Project, assert_has};

/// Answers on each `HOST/PORT` with what it was sent, in capitals.
const SERVER: &str = r#"
import socket, sys, threading
def serve(server):
    while client := server.accept()[0]:
        client.sendall(client.makefile("rb").read().upper()); client.close()
for host, port in (place.split("/") for place in sys.argv[1:]):
    server = socket.create_server((host, int(port)), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    threading.Thread(target=serve, args=(server,), daemon=True).start()
print(flush=True); input()"#;

fn ask(host: &str, port: u16) -> std::io::Result<String> {
    let (mut stream, mut answer) = (TcpStream::connect((host, port))?, String::new());
    stream.write_all(b"hello")?;
    stream.shutdown(Shutdown::Write)?;
    stream.read_to_string(&mut answer).map(|_| answer)
}

#[test]
fn a_published_port_reaches_a_server_of_either_family_from_loopback_alone() {
    let [four, six, mapped, ingress, flagged, closed, empty, inner] = [(); 8].map(|()| free_port());
    let config = format!(
        "[network]\npublish = [{four}, {six}, \"{mapped}:{inner}\", {empty}]\n\
         [[agent.ingress]]\nlisten = \"127.0.0.1:{ingress}\"\nworkload_port = {inner}\n"
    );
    let project = Project::new(&config, "");
    let places = format!("127.0.0.1/{four} ::1/{six} 0.0.0.0/{inner} ::/{flagged} 0.0.0.0/{closed}");
    let flag = flagged.to_string();
    let command = ["exec", "--config", "box.toml", "--publish", &flag, "--", "python3", "-c", SERVER];
    let mut run = project.start(&command.into_iter().chain(places.split(' ')).collect::<Vec<_>>());
    run.line();
    // In Landlock mode the servers are the host's own listeners, so only another port needs a relay.
    let relayed = [mapped, ingress, four, six, flagged];
    assert_eq!([ask("127.0.0.1", four).unwrap(), ask("::1", six).unwrap()], ["HELLO"; 2]);
    for &port in if is_landlock() { &relayed[..2] } else { &relayed } {
        assert_eq!(["127.0.0.1", "::1"].map(|host| ask(host, port).unwrap()), ["HELLO"; 2]);
        // A listener on every address would answer here too.
        assert!(ask("127.0.0.2", port).is_err());
    }
    assert_eq!([closed, empty].map(|port| ask("127.0.0.1", port).is_ok()), [is_landlock(), false]);

    let beside = project.sh("true");
    assert_has(&beside.stderr, &format!("port {mapped} stays published for another run"));
    beside.succeeds();
    run.send("");
    run.finish().succeeds();
    TcpListener::bind(("127.0.0.1", mapped)).unwrap();
}

#[test]
fn a_port_that_is_taken_stops_the_start() {
    let taken = TcpListener::bind(("127.0.0.1", free_port())).unwrap();
    let port = taken.local_addr().unwrap().port();
    let project = Project::new(&format!("[network]\npublish = [\"{port}:80\"]\n"), "");
    project.sh("touch ran").fails(&format!("cannot publish port {port}: Address already in use")).exits(125);
    assert!(!project.at("ran").exists());
    drop(taken);
    project.sh("true").succeeds();
}
