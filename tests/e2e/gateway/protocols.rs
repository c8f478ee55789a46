//! HTTP in its versions, streams, gRPC and WebSocket.

use std::io::{Read, Write};

use bytes::Bytes;
use http_body_util::{BodyExt, Channel};
use hyper::Response;

use super::{TOKEN, client, curl, forbid, networked, server};
use crate::history::{CUSTOMER_LABEL, NO_EGRESS};
use crate::support::mock::{Mock, NETWORK, RUNTIME, reply};
use crate::support::raw::RawServer;
use crate::support::{Running, assert_has, eventually, npm};

#[test]
fn a_connection_is_kept_alive_on_both_sides() {
    let (api, project) = (Mock::ok(), networked(NETWORK, ""));
    let connects =
        project.sh(&format!("curl -s -w '%{{num_connects}}' '{}/[1-3]'", api.url("api.test"))).succeeds();
    assert_eq!((&*connects, api.connections(), api.seen().len()), ("ok\n1ok\n0ok\n0", 1, 3));
}

#[test]
fn a_server_that_closes_each_connection_is_dialled_again() {
    let api = Mock::new(|_| {
        let mut response = reply(200, "ok\n");
        response.headers_mut().insert("connection", "close".try_into().unwrap());
        response
    });
    let output = networked(NETWORK, "").sh(&format!("curl -s '{}/[1-20]'", api.url("api.test"))).succeeds();
    assert_eq!(output, "ok\n".repeat(20));
}

#[test]
fn large_bodies_pass_both_ways() {
    let (api, project) = (Mock::new(|request| reply(200, request.body.clone())), networked(NETWORK, ""));
    let url = api.url("api.test");
    project.sh(&format!("head -c 40000000 /dev/urandom > ~/in; curl -sT ~/in {url}/ | cmp - ~/in && curl -sT - {url}/ < ~/in | cmp - ~/in")).succeeds();
}

#[test]
fn a_rule_on_body_size_holds_for_a_chunked_upload() {
    let rule = r#"@id("small") forbid (principal, action == Box::Action::"http:request", resource) when { context.input.body_bytes > 100 };"#;
    let (api, project) = (Mock::ok(), networked(NETWORK, rule));
    let upload = |bytes| {
        project.sh(&format!("head -c {bytes} /dev/zero | curl -sT - {}/", api.url("api.test"))).succeeds()
    };
    assert_has(&upload(101), "[policy: small]");
    assert_eq!(upload(100), "ok\n");
    assert_eq!(api.seen().len(), 1);
}

#[test]
fn each_version_of_http_reaches_each() {
    let project = networked(NETWORK, "");
    for (protocols, flag, http2) in [
        (&["h2", "http/1.1"][..], "--http2", true),
        (&["h2", "http/1.1"], "--http1.1", false),
        (&["http/1.1"], "--http2", false),
        (&["h2"], "--http1.1", true),
        (&["http/1.1"], "--http1.0", false),
    ] {
        let api = Mock::speaking(protocols, |request| reply(200, request.body.clone()));
        let request =
            format!("curl -s {flag} -H 'Cookie: a=1' -H 'Cookie: b=2' -d sent {}/x", api.url("api.test"));
        assert_eq!(project.sh(&request).succeeds(), "sent");
        let seen = &api.seen()[0];
        assert_eq!((seen.http2, seen.header("host")), (http2, &*format!("api.test:{}", api.port)));
        if (flag, http2) == ("--http2", false) {
            assert_eq!(seen.header("cookie"), "a=1; b=2");
        }
    }
    let api = Mock::ok();
    assert_has(
        &curl(&project, &format!("--noproxy api.test --http2-prior-knowledge http://api.test:{}", api.port)),
        "HTTP/2 200",
    );
    assert!(api.seen()[0].http2);
}

#[test]
fn clients_share_connections_to_a_server() {
    let project = networked(NETWORK, "");
    for flag in ["--http1.1", "--http2 --parallel"] {
        let api = Mock::ok();
        project
            .sh(&format!("for n in 1 2 3; do curl -sf {flag} '{}/[1-20]' || exit; done", api.url("api.test")))
            .succeeds();
        assert_eq!((api.connections(), api.seen().len()), (1, 60), "{flag}");
    }
}

#[test]
fn header_names_keep_their_case_and_a_reply_can_end_with_its_connection() {
    let origin = RawServer::new(|mut stream, heard| {
        heard.until(&mut stream, "\r\n\r\n");
        stream.write_all(b"HTTP/1.0 200 Fine\r\nX-MiXed: 1\r\n\r\nto the end").unwrap();
    });
    let response =
        curl(&networked(NETWORK, ""), &format!("-H 'sOAPaction: x' http://api.test:{}", origin.port));
    assert_has(&origin.heard(), "\r\nsOAPaction: x\r\n");
    assert!(
        response.contains("200 Fine\r\nX-MiXed: 1\r\n") && response.ends_with("to the end"),
        "{response}"
    );
}

#[test]
fn a_request_that_crosses_a_closing_connection_is_sent_again_only_if_that_is_safe() {
    let origin = RawServer::new(|mut stream, heard| {
        heard.until(&mut stream, "\r\n\r\n");
        stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nok\n").unwrap();
        heard.until(&mut stream, "\r\n\r\n");
    });
    let url = format!("http://api.test:{}", origin.port);
    let replies =
        networked(NETWORK, "").sh(&format!("curl -s {url}/1 {url}/2 --next -s -X POST {url}/3")).succeeds();
    assert!(replies.starts_with("ok\nok\nbox: the exchange with the server failed"), "{replies}");
    assert_eq!(["GET /2", "POST /3"].map(|line| origin.heard().matches(line).count()), [2, 1]);
}

#[test]
fn an_upstream_abort_is_an_abort() {
    let project = networked(NETWORK, "");
    for protocols in [["h2"], ["http/1.1"]] {
        for flag in ["--http2", "--http1.1", "--http1.0"] {
            let (go_on, told) = tokio::sync::watch::channel(());
            let api = Mock::speaking(&protocols, move |request| {
                let ((mut sender, body), mut told) = (Channel::<Bytes, std::io::Error>::new(1), told.clone());
                let aborts = request.target == "/abort";
                RUNTIME.spawn(async move {
                    sender.send_data("data: one\n".into()).await.unwrap();
                    if aborts && told.changed().await.is_ok() {
                        sender.abort(std::io::ErrorKind::Other.into());
                    }
                });
                Response::new(body.boxed())
            });
            let url = api.url("api.test");
            project.exec(&["curl", "-sN", flag, &url]).succeeds();
            let mut run = project.start_exec(&["curl", "-sSN", flag, &format!("{url}/abort")]);
            assert_eq!(run.line(), "data: one");
            go_on.send(()).unwrap();
            let _ = run.finish().fails("curl: (");
        }
    }
}

#[test]
fn an_upload_that_its_client_abandons_does_not_arrive_as_complete() {
    let project = networked(NETWORK, "");
    for flag in ["--http2", "--http1.1"] {
        for (ending, complete) in [("exec 3>&-", true), ("kill $!", false)] {
            let api = Mock::ok();
            let upload = format!("curl -s {flag} -T . {}/ < ~/in &", api.url("api.test"));
            let script = format!(
                "rm -f ~/in; mkfifo ~/in; {upload} exec 3> ~/in; echo part >&3; read _; {ending}; read _"
            );
            let mut run = project.start_exec(&["bash", "-c", &script]);
            eventually("the upload streams", || {
                api.seen().first().is_some_and(|seen| seen.body == b"part\n")
            });
            run.send("");
            eventually("the upload ends", || api.seen()[0].complete.is_some());
            assert_eq!(api.seen()[0].complete, Some(complete), "{flag}");
        }
    }
}

#[test]
fn a_rule_on_body_size_holds_for_a_stream_that_cannot_be_measured_first() {
    let (api, project) =
        (Mock::ok(), networked(NETWORK, &forbid("http:request", "input.body_bytes > 20000000")));
    let upload = |bytes| {
        project
            .sh(&format!("head -c {bytes} /dev/zero | curl -s --http1.1 -T - {}/", api.url("api.test")))
            .stdout
    };
    assert_eq!(upload(20_000_000), "ok\n");
    assert_ne!(upload(21_000_000), "ok\n");
    assert_eq!(api.seen()[0].body.len(), 20_000_000);
    assert!(api.seen()[1].body.len() <= 20_000_000);
    assert!(project.verdicts("http:request")[2].starts_with("deny"));
}

#[test]
fn a_budget_of_bytes_counts_all_of_a_chunked_upload() {
    let rule = r#"@id("quota") forbid (principal, action == Box::Action::"http:request", resource)
        when temporal { sum_within(n, 1h, Box::Action::"http:request"::request{ input.body_bytes: n }) > 40000000 };"#;
    let (api, project) = (Mock::ok(), networked(NETWORK, rule));
    let upload = format!("head -c 25000000 /dev/urandom | tee sent | curl -s -T - {}/", api.url("api.test"));
    assert_eq!(project.sh(&upload).succeeds(), "ok\n");
    assert!(api.seen()[0].body == std::fs::read(project.at("sent")).unwrap());
    assert_has(&project.sh(&upload).succeeds(), "[policy: quota]");
    assert_eq!(api.seen().len(), 1);
}

fn routed(port: &str) -> String {
    format!(
        "{NETWORK}{CUSTOMER_LABEL}[egress.api]\ndestinations = [\"api.test:{port}\"]\nsecret.ref = \"env://API_TOKEN\"\n"
    )
}

#[test]
fn grpc_streams_with_its_trailers_a_credential_and_a_denial() {
    let project = networked("", "");
    let (mut server, port) = server(&project, "grpc");
    let rules = forbid("http:request", r#"input.path == "/test/Drop" || input.body_bytes > 9000000"#);
    project.configure(&routed(&port), &rules);
    let printed = client(&project, &["grpc", &format!("api.test:{port}")]).finish().succeeds();
    let masked = format!("{:*<1$}", "[REDACTED]", TOKEN.len());
    let denial = format!(
        "http:request gate: policy denied this operation on 'api.test:{port}/test/Drop' [policy: no]."
    );
    let expected = format!(
        "Bearer {masked} Bearer [REDACTED]\ns sk sk-\nNOT_FOUND no such thing\nPERMISSION_DENIED {denial}\n"
    );
    assert_eq!(printed, expected);
    assert_eq!(server.line(), format!("Bearer {TOKEN}"));
}

#[test]
fn a_websocket_carries_frames_both_ways_until_history_forbids_it() {
    let project = networked("", "");
    let (mut server, port) = server(&project, "websocket");
    project.write("customer-data/list.csv", "customer\n");
    project.write("public.txt", "public\n");
    project.configure(&routed(&port), NO_EGRESS);
    let url = format!("wss://api.test:{port}");
    let printed = client(&project, &["websocket", &url]).finish().succeeds();
    assert_eq!(printed, "Bearer [REDACTED]\n[REDACTED]\nends in sk\nTrue\npublic\nclosed\n");
    assert_eq!([server.line(), server.line()], [format!("Bearer {TOKEN}"), "4 messages".into()]);
}

#[test]
fn a_websocket_is_decided_at_its_handshake_under_both_actions() {
    let project = networked("", "");
    let (_server, port) = server(&project, "websocket");
    let permit = |action| {
        format!(
            "permit (principal, action in [Box::Action::\"net:connect\", Box::Action::\"{action}\"], resource);"
        )
    };
    for (policy, expected) in [
        (permit("http:request"), "open"),
        (permit("websocket:connect"), "open"),
        (permit("net:connect"), "403 default-deny"),
        (permit("http:request") + &*forbid("websocket:connect", r#"input.path == "/chat""#), "403 no"),
        (permit("websocket:connect") + &*forbid("http:request", r#"input.path == "/chat""#), "403 no"),
    ] {
        project.configure("[network]\nallow_private = [\"api.test\"]\n", &policy);
        let url = format!("wss://api.test:{port}/chat");
        assert_eq!(client(&project, &["handshake", &url]).finish().succeeds().trim(), expected, "{policy}");
    }
}

#[test]
fn only_a_websocket_can_take_a_connection_over() {
    let origin = RawServer::new(|mut stream, heard| {
        heard.until(&mut stream, "\r\n\r\n");
        stream.write_all(b"HTTP/1.1 101 Switching\r\nConnection: upgrade\r\nUpgrade: h2c\r\n\r\n").unwrap();
        let _ = stream.read(&mut [0]);
    });
    let project = networked(NETWORK, "");
    for protocol in ["h2c", "websocket"] {
        let request =
            format!("-H 'Connection: upgrade' -H 'Upgrade: {protocol}' http://api.test:{}", origin.port);
        assert_has(&curl(&project, &request), "switches to a protocol that was not asked for");
        assert_eq!(origin.heard().contains(protocol), protocol == "websocket");
    }
}

#[test]
fn a_permit_for_websockets_is_none_for_requests() {
    let permit = r#"permit (principal, action in [Box::Action::"net:connect", Box::Action::"websocket:connect"], resource);"#;
    let (api, project) = (Mock::ok(), networked("[network]\nallow_private = [\"api.test\"]\n", permit));
    let upgrade = |method| {
        curl(&project, &format!("--http1.1 -X {method} -H 'Upgrade: websocket' {}", api.url("api.test")))
    };
    assert_has(&upgrade("DELETE"), "[default-deny]");
    assert_eq!(api.connections(), 0);
    assert_has(&upgrade("GET"), "only a WebSocket is permitted here");
}

#[test]
fn a_server_that_takes_one_stream_at_a_time_gets_another_connection() {
    let server = "const pem = require('fs').readFileSync('../mock.pem');
        const server = require('http2').createSecureServer({key: pem, cert: pem, settings: {maxConcurrentStreams: 1}},
            (request, reply) => request.url == '/held' ? reply.write('open\\n') : reply.end('ok\\n'));
        server.listen(0, '127.0.0.1', () => console.log(`${server.address().port}`));";
    let project = networked(NETWORK, "");
    let mut server = Running::new(project.command(npm::node().to_str().unwrap()).args(["-e", server]));
    let url = format!("https://api.test:{}", server.line());
    assert_eq!(
        project.sh(&format!("{{ read _; curl -s -m 30 {url}; }} < <(curl -sN {url}/held)")).succeeds(),
        "ok\n"
    );
}
