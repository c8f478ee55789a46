//! Clients that are malformed, oversized, stalled or many.

use bytes::Bytes;
use http_body_util::{BodyExt, Channel};
use hyper::Response;

use super::networked;
use crate::support::mock::{Mock, NETWORK, RUNTIME, reply};

/// Defines `send`, which opens a connection to the mock, and `answer`, which gives its status and last line.
fn prelude(api: &Mock) -> String {
    format!(
        r#"
import socket, ssl
def send(text):
    client = socket.create_connection(("api.test", {}))
    client.sendall(text.replace("HOST", "Host: api.test\n").replace("\n", "\r\n").encode("latin-1"))
    return client
def answer(client):
    lines = client.makefile("rb").read().decode().splitlines() or ["- closed", "closed"]
    return lines[0].split()[1] + " " + lines[-1]
"#,
        api.port
    )
}

#[test]
fn a_malformed_or_ambiguous_request_is_refused_with_the_cause() {
    let (api, project) = (Mock::ok(), networked(&NETWORK.replace("*.test", "api.test"), ""));
    let ask = |request: &str| {
        let request = request.replacen("HOST", "HOSTConnection: close\\n", 1);
        project.python(&format!("{}print(answer(send({request})))", prelude(&api))).succeeds()
    };
    for (request, status, cause) in [
        (
            r"'POST / HTTP/1.1\nHOSTContent-Length: 4\nTransfer-Encoding: chunked\n\n0\n\n'",
            400,
            "both Content-Length and",
        ),
        (
            r"'POST / HTTP/1.1\nHOSTTransfer-Encoding: chunked\ncontent-length: 4\n\n0\n\n'",
            400,
            "both Content-Length and",
        ),
        (r"'POST / HTTP/1.1\nHOSTContent-Length: 1\nContent-Length: 2\n\nab'", 400, "content-length"),
        (r"'POST / HTTP/1.1\nHOSTContent-Length: +1\n\na'", 400, "content-length"),
        (r"'POST / HTTP/1.1\nHOSTTransfer-Encoding: gzip, chunked\n\n0\n\n'", 400, "other than chunked"),
        (r"'POST / HTTP/1.1\nHOSTTransfer-Encoding : chunked\n\n0\n\n'", 400, "header"),
        (r"'GET / HTTP/1.1\nHOSTX: a\n folded\n\n'", 400, "header"),
        (r"'GET / HTTP/1.1\nHOSTHost: other.test\n\n'", 400, "more than one `Host`"),
        (r"'GET / HTTP/1.1\nConnection: close\n\n'", 400, "no `Host`"),
        (r"'G\0T / HTTP/1.1\nHOST\n'", 400, "method"),
        (r"'GET /a b HTTP/1.1\nHOST\n'", 400, "version"),
        (r"'GET /%zz HTTP/1.1\nHOST\n'", 400, "bad `%` escape"),
        (r"'GET / HTTP/1.1\nHOSTX: ' + 'a' * 70000 + '\n\n'", 431, "64 KiB"),
        (r"'GET /' + 'a' * 9000000", 431, "64 KiB"),
        (r"'GET / HTTP/1.1\nHOST' + 'X: a\n' * 101 + '\n'", 431, "100 headers"),
    ] {
        let answer = ask(request);
        assert!(
            answer.starts_with(&format!("{status} box: ")) && answer.contains(cause),
            "{request}: {answer}"
        );
    }
    assert_eq!(api.connections(), 0);
    assert!(
        ask(r"'POST / HTTP/1.1\nHOSTTransfer-Encoding: chunked\n\nzz\n'")
            .starts_with("400 box: the request's body")
    );
    assert_eq!(ask(r"'GET / HTTP/1.1\nHOSTX: ' + 'a' * 60000 + '\n\n'"), "200 ok\n");
    assert_eq!(
        ask(r"'POST / HTTP/1.1\nHOSTTransfer-Encoding: chunked\n\n11\ncontent-length: 1\n0\n\n'"),
        "200 ok\n"
    );
}

#[test]
fn a_client_that_stalls_is_refused_while_others_are_served() {
    let (api, project) = (Mock::ok(), networked(NETWORK, ""));
    let program = r#"
stalled = [send(text) for text in ["GET / HTTP/1.1\nHO", "", "\x16\x03\x01", "PUT / HTTP/1.1\nHOSTContent-Length: 9\n\npart"]]
idle, many = send("GET / HTTP/1.1\nHOST\n"), [send("GET /") for _ in range(500)]
print(answer(send("GET / HTTP/1.1\nHOSTConnection: close\n\n")))
print(*map(answer, stalled), sep="\n")
idle.sendall(b"GET / HTTP/1.1\r\nHost: api.test\r\nConnection: close\r\n\r\n")
print(idle.makefile().read().count("200 OK"))"#;
    let printed = project.python(&[&prelude(&api), program].concat()).succeeds();
    let starts = [
        "200 ok",
        "408 box: the request's head",
        "408 box: the client said nothing",
        "closed",
        "408 box: the request's body stalled",
        "2",
    ];
    assert!(
        printed.lines().count() == 6
            && printed.lines().zip(starts).all(|(line, start)| line.starts_with(start)),
        "{printed}"
    );
}

#[test]
fn more_streams_than_a_server_allows_on_one_connection_are_all_open_at_once() {
    // The mock allows 200 on a connection, and ends none until all have begun.
    let all = std::sync::Arc::new(tokio::sync::Barrier::new(280));
    let api = Mock::new(move |request| {
        if request.target == "/first" {
            return reply(200, "");
        }
        let ((mut sender, body), all) = (Channel::<Bytes, std::io::Error>::new(1), all.clone());
        RUNTIME.spawn(async move {
            all.wait().await;
            sender.send_data("x".into()).await.unwrap();
        });
        Response::new(body.boxed())
    });
    let script = format!("curl -s -m 60 -Z --parallel-max 300 {0}/first '{0}/[1-280]'", api.url("api.test"));
    assert_eq!(networked(NETWORK, "").sh(&script).succeeds(), "x".repeat(280));
    assert!(api.connections() < 10, "{}", api.connections());
}
