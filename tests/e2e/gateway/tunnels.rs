//! Protocols other than HTTP, and passthrough hosts.

use std::io::{Read, Write};

use super::{curl, forbid, networked};
use crate::history::{CUSTOMER_LABEL, NO_EGRESS};
use crate::support::mock::{CERTIFICATES, Mock, NETWORK};
use crate::support::raw::RawServer;
use crate::support::{Project, assert_has};

const PRIVATE: &str = "\n[network]\nallow_private = [\"*.test\"]\n";
const NAMED: &str = "\n[network]\nallow_private = [\"*.test\"]\nallow = [\"api.test\"]\n";

fn echo_server(greeting: &'static str) -> RawServer {
    RawServer::new(move |mut stream, heard| {
        stream.write_all(greeting.as_bytes()).unwrap();
        heard.echo(&mut stream);
    })
}

fn talk(project: &Project, port: u16, script: &str) -> String {
    project.sh(&format!("exec 3<>/dev/tcp/api.test/{port}; {script}")).stdout
}

fn permit_connect(condition: &str) -> String {
    format!(
        "permit (principal, action == Box::Action::\"net:connect\", resource) when {{ context.input.{condition} }};"
    )
}

#[test]
fn another_protocol_needs_a_permit_that_names_its_host_or_port() {
    let (server, project) = (echo_server(""), networked("", ""));
    let port = server.port;
    let ask = |config: &str, policy: &str| {
        project.configure(config, policy);
        talk(&project, port, "echo ping >&3; grep -m1 -e ping -e denied <&3")
    };
    assert_has(&ask(PRIVATE, ""), "[default-deny]");
    for (config, policy) in [
        (NETWORK.to_owned(), String::new()),
        (format!("{PRIVATE}mode = \"open\"\n"), String::new()),
        (PRIVATE.to_owned(), permit_connect("host like \"*.test\"")),
        (PRIVATE.to_owned(), permit_connect("port != 22")),
    ] {
        assert_has(&ask(&config, &policy), "needs a permit that names the host or the port");
    }
    assert_eq!(server.connections(), 0);
    for (config, policy) in [
        (NAMED.to_owned(), forbid("http:request", "input.method != \"GET\"")),
        (format!("{PRIVATE}allow = [\"*.test:{port}\"]\n"), String::new()),
        (PRIVATE.to_owned(), permit_connect("host == \"api.test\"")),
        (PRIVATE.to_owned(), permit_connect(&format!("port == {port}"))),
    ] {
        assert_eq!(ask(&config, &policy), "ping\n", "{config}{policy}");
    }
}

#[test]
fn a_server_can_speak_first() {
    let server = echo_server("220 ready\n");
    let script = "head -1 <&3; echo 'GET / HTTP/1.1' >&3; head -1 <&3";
    assert_eq!(talk(&networked(NAMED, ""), server.port, script), "220 ready\nGET / HTTP/1.1\n");
    assert_has(&talk(&networked(PRIVATE, ""), server.port, "cat <&3"), "[default-deny]");
    assert_eq!(server.connections(), 1);
}

#[test]
fn another_protocol_can_be_inside_tls() {
    let server = RawServer::new(|stream, heard| {
        let mut config = CERTIFICATES.server.clone();
        config.alpn_protocols = vec![b"mqtt".into()];
        let tls = rustls::ServerConnection::new(config.into()).unwrap();
        heard.echo(&mut rustls::StreamOwned::new(tls, stream));
    });
    let program = format!(
        "import socket, ssl; c = ssl.create_default_context(); c.set_alpn_protocols(['mqtt'])\n\
         s = c.wrap_socket(socket.create_connection(('api.test', {})), server_hostname='api.test')\n\
         s.sendall(b'\\x10ping\\n'); print(s.selected_alpn_protocol(), s.recv(999))",
        server.port
    );
    assert_has(&networked(NETWORK, "").python(&program).succeeds(), "[policy: tunnel]");
    assert_eq!(networked(NAMED, "").python(&program).succeeds(), "mqtt b'\\x10ping\\n'\n");
}

#[test]
fn psql_reaches_a_database_or_is_told_why_not() {
    // It declines encryption, accepts anyone, and completes any statement.
    let server = RawServer::new(|mut stream, _| {
        let ready = "Z\0\0\0\x05I";
        for answer in
            ["N".to_owned(), format!("R\0\0\0\x08\0\0\0\0{ready}"), format!("C\0\0\0\x0bCOMMIT\0{ready}")]
        {
            assert!(stream.read(&mut [0; 999]).unwrap() > 0);
            stream.write_all(answer.as_bytes()).unwrap();
        }
    });
    let psql = format!("psql -X 'host=api.test port={} gssencmode=disable' -c commit", server.port);
    assert_eq!(networked(NAMED, "").sh(&psql).succeeds(), "COMMIT\n");
    let _ = networked(NETWORK, "").sh(&psql).fails("needs a permit that names the host or the port");
}

#[test]
fn http_cannot_be_disguised_as_another_protocol() {
    // It skips what is not a request, as lenient servers do.
    let server = RawServer::new(|mut stream, heard| {
        while let line = heard.until(&mut stream, "\n")
            && !line.is_empty()
        {
            if line.starts_with("junk!") {
                stream.write_all(b"HTTP/1.1 400 Go On\r\n\r\n").unwrap();
            }
        }
    });
    let project = networked(NAMED, &forbid("http:request", "input.method == \"POST\""));
    let request = r"printf 'POST /x HTTP/1.1\r\nHost: api.test\r\nConnection: close\r\n\r\n' >&3; cat <&3";
    for (disguise, rule) in [
        ("sleep 0.5", "no"),
        (r"printf '\r\n' >&3; sleep 0.5", "no"),
        ("echo junk >&3; sleep 0.5", "tunnel"),
        ("echo 'junk!' >&3; sleep 0.5", "tunnel"),
        (r"printf 'GET ftp://api.test/HTTP\r\n' >&3; sleep 0.5", "tunnel"),
        (r"printf 'junk\nPOST /y HT' >&3; sleep 0.5; printf 'TP/1.1\r\n\r\n' >&3", "tunnel"),
    ] {
        let answer = talk(&project, server.port, &format!("trap '' PIPE; {disguise}; {request}"));
        assert_has(&answer, &format!("x-box-rule: {rule}"));
    }
    assert!(server.heard().contains("junk") && !server.heard().contains("HTTP"), "{}", server.heard());
}

#[test]
fn a_permit_for_a_web_port_opens_no_tunnel_past_the_rules_on_requests() {
    let server = echo_server("");
    let proxy = RawServer::proxy(server.port, "");
    let project = networked("", "").env("HTTPS_PROXY", &format!("127.0.0.1:{}", proxy.port));
    let requests = |condition| {
        format!(
            "permit (principal, action == Box::Action::\"http:request\", resource) when {{ context.input.{condition} }};"
        )
    };
    for (rules, expected) in [
        (requests("host == \"other.test\""), "[default-deny]"),
        (requests("method == \"GET\""), "[default-deny]"),
        (
            requests("host == \"api.test\"") + &*forbid("http:request", "input.method == \"POST\""),
            "the rule `no`",
        ),
        (requests("host == \"api.test\""), "ping"),
    ] {
        assert_eq!(proxy.connections(), 0);
        project.configure(PRIVATE, &(permit_connect("port == 443") + &*rules));
        assert_has(&talk(&project, 443, "echo ping >&3; grep -m1 -e ping -e denied <&3"), expected);
    }
}

#[test]
fn a_tunnel_carries_nothing_once_history_forbids_either_action() {
    for other in [r#"Box::Action::"net:connect", "#, r#", Box::Action::"http:request""#] {
        let server = echo_server("");
        let project = networked(&format!("{NAMED}{CUSTOMER_LABEL}"), &NO_EGRESS.replace(other, ""));
        project.write("customer-data/list.csv", "customer\n");
        project.write("public.txt", "public\n");
        let script =
            "for file in public.txt customer-data/list.csv; do cat $file >&3; head -1 <&3 || echo cut; done";
        assert_eq!(talk(&project, server.port, script), "public\ncut\n");
        assert_has(&talk(&project, server.port, "echo again >&3; cat <&3"), "no_egress_after_customer_data");
        assert_eq!((&*server.heard(), server.connections()), ("public\n", 1));
    }
}

/// Asks with the mocks' own CA alone, as a client that pins its server does.
fn pinned(project: &Project, api: &Mock, flags: &str) -> bool {
    project.write("pinned.pem", &CERTIFICATES.authority);
    project.sh(&format!("curl -s --cacert pinned.pem {flags} {}", api.url("api.test"))).stdout == "ok\n"
}

#[test]
fn a_passthrough_host_is_not_intercepted_and_must_be_named() {
    let (api, project) = (Mock::ok(), networked(NAMED, ""));
    assert!(!pinned(&project, &api, ""));
    project.configure(&format!("{NETWORK}passthrough = [\"*.test\"]\n"), "");
    assert_has(&curl(&project, &api.url("api.test")), "A passthrough host needs a permit that names");
    assert_eq!(api.connections(), 0);

    project.configure(&format!("{NAMED}passthrough = [\"*.test\"]\n"), "");
    let fronted = format!("--connect-to other.test:{0}:api.test:{0} {1}", api.port, api.url("other.test"));
    assert_has(&curl(&project, &fronted), "request authority rejected");
    assert!(pinned(&project, &api, "") && pinned(&project, &api, "-x proxy.invalid:1"));
    assert_eq!((api.seen().len(), project.verdicts("http:request").len()), (2, 0));
}

#[test]
fn a_passthrough_host_sidesteps_no_rule_on_requests() {
    let (api, project) = (Mock::ok(), networked("", ""));
    let counted = |input| {
        format!(
            "@id(\"no\") forbid (principal, action == Box::Action::\"fs:delete\", resource) \
             when temporal {{ formerly within 1h Box::Action::\"http:request\"::response{{ input.{input} }} }};"
        )
    };
    let only_get = "permit (principal, action == Box::Action::\"http:request\", resource) when { context.input.method == \"GET\" };";
    for (rule, refusal) in [
        (forbid("http:request", "input.method == \"POST\""), Some("the rule `no`")),
        (forbid("http:request", "input.host == \"api.test\" && input.body_bytes > 9"), Some("the rule `no`")),
        (forbid("http:request", "input.host == \"api.test\""), Some("[policy: no]")),
        (counted("host: \"api.test\""), Some("the rule `no`")),
        (only_get.into(), Some("[default-deny]")),
        (counted("host: \"other.test\""), None),
        (forbid("http:request", "input.method == \"POST\" && input.host != \"api.test\""), None),
        (forbid("http:request", "input.method == \"POST\" && input.port == 1"), None),
        (String::new(), None),
    ] {
        project.configure(
            &format!("{PRIVATE}passthrough = [\"api.test\"]\n"),
            &(permit_connect("host == \"api.test\"") + &*rule),
        );
        assert_eq!(pinned(&project, &api, ""), refusal.is_none(), "{rule}");
        refusal.iter().for_each(|why| assert_has(&curl(&project, &api.url("api.test")), why));
    }
}
