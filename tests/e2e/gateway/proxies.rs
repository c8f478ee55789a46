//! Clients that take the gateway for a proxy, and a real proxy beyond it.

use super::{TOKEN, curl, forbid, networked, with_route};
use crate::support::assert_has;
use crate::support::mock::{CERTIFICATES, Mock, NETWORK};
use crate::support::raw::{RawServer, free_port};

const LOGIN: &str = "Proxy-Authorization: Basic YW5uOnBAc3M=\r\n";
const OPEN: &str = "[network]\nmode = \"open\"\nallow_private = [\"api.test\"]\n";

#[test]
fn a_client_with_a_proxy_of_its_own_is_decided_by_where_it_asks_to_go() {
    let api = Mock::ok();
    let (project, port) = (with_route(&api, ""), api.port);
    let proxied = |request: String| curl(&project, &format!("-x http://me:pw@proxy.invalid:3128 {request}"));
    assert_has(
        &proxied(format!("-H \"Authorization: Bearer $API_TOKEN\" https://api.test:{port}/v1")),
        "HTTP/2 200",
    );
    let plain = proxied(format!("http://api.test:{port}/a http://other.test:{port}/b http://far.example/c"));
    assert_eq!(plain.matches("HTTP/1.1 200").count(), 2, "{plain}");
    assert_has(&plain, "'far.example:80' [default-deny]");
    assert_has(&proxied("https://far.example".into()), "'far.example:443' [default-deny]");
    assert_has(
        &proxied(format!("-H 'Host: far.example' http://api.test:{port}/")),
        "request authority rejected",
    );
    assert_has(
        &proxied(format!("-H 'Host: other.test' https://api.test:{port}/")),
        "request authority rejected",
    );

    let seen = api.seen();
    let summary = seen
        .iter()
        .map(|own| [&own.target, own.header("authorization"), own.header("proxy-authorization")].concat());
    assert_eq!(summary.collect::<Vec<_>>(), [format!("/v1Bearer {TOKEN}"), "/a".into(), "/b".into()]);
    assert!(!project.verdicts("net:connect").concat().contains("proxy.invalid"));
}

#[test]
fn requests_go_through_the_upstream_proxy_with_its_login() {
    let api = Mock::ok();
    let proxy = RawServer::proxy(api.port, LOGIN);
    let url = format!("http://ann:p%40ss@127.0.0.1:{}/", proxy.port);
    let project = networked(&format!("{OPEN}[agent]\nenv_pass = [\"HTTPS_PROXY\"]\n"), "");
    let project = project.env("HTTPS_PROXY", &url).env("http_proxy", &url);
    for request in ["https://far.example/a", "http://far.example/b"] {
        assert_has(&curl(&project, &format!("--noproxy '*' {request}")), "ok\n");
    }
    for line in ["CONNECT far.example:443 HTTP/1.1", "GET http://far.example/b HTTP/1.1"] {
        assert_has(&proxy.heard(), line);
    }
    assert_eq!(api.seen()[0].header("proxy-authorization"), "");
    assert!(!project.sh("env").succeeds().contains("p%40ss"));

    let project = project.env("NO_PROXY", "localhost, .test");
    assert_has(&curl(&project, &format!("--noproxy '*' {}", api.url("api.test"))), "ok\n");
    assert_eq!((proxy.connections(), api.connections()), (2, 3));
}

#[test]
fn a_proxy_that_fails_is_never_gone_around() {
    let api = Mock::ok();
    let proxy = RawServer::proxy(api.port, LOGIN);
    for (url, cause) in [
        (format!("http://127.0.0.1:{}", free_port()), "cannot use the upstream proxy"),
        (format!("ann:guess@127.0.0.1:{}", proxy.port), "the upstream proxy wants a login"),
        (
            format!("socks5://ann:guess@127.0.0.1:{}", proxy.port),
            "ALL_PROXY in the environment of `box` is not",
        ),
        ("http://[".into(), "ALL_PROXY in the environment of `box` is not"),
    ] {
        let project = networked(NETWORK, "").env("ALL_PROXY", &url);
        for scheme in ["https", "http"] {
            let response = curl(&project, &format!("{scheme}://api.test:{}", api.port));
            assert!(
                response.contains(" 502") && response.contains(cause) && !response.contains("guess"),
                "{response}"
            );
        }
    }
    assert_eq!(api.connections(), 0);
    assert_has(&curl(&networked(NETWORK, ""), &api.url("api.test")), "ok\n");
}

#[test]
fn the_floor_and_rules_on_addresses_hold_behind_a_proxy() {
    let api = Mock::ok();
    let proxy = RawServer::proxy(api.port, "");
    let project = networked(OPEN, "").env("HTTPS_PROXY", &format!("127.0.0.1:{}", proxy.port));
    assert_has(&curl(&project, &api.url("other.test")), "x-box-rule: address_floor");
    project.configure(OPEN, &forbid("net:connect", r#"context.input has ip && input.ip == "203.0.113.9""#));
    assert_has(&curl(&project, "https://far.example"), "cannot resolve the host");
    assert_eq!(proxy.connections(), 0);
    assert_has(&curl(&project, &api.url("api.test")), "ok\n");
    assert_has(&proxy.heard(), &format!("CONNECT 127.0.0.1:{} ", api.port));
}

#[test]
fn a_proxy_can_be_reached_over_tls_with_an_extra_root() {
    let api = Mock::ok();
    let proxy = RawServer::proxy(api.port, LOGIN);
    let port = proxy.port;
    let front = RawServer::new(move |client, _| {
        client.set_nonblocking(true).unwrap();
        let _ = crate::support::mock::RUNTIME.block_on(async {
            let acceptor = tokio_rustls::TlsAcceptor::from(std::sync::Arc::new(CERTIFICATES.server.clone()));
            let mut client = acceptor.accept(tokio::net::TcpStream::from_std(client)?).await?;
            tokio::io::copy_bidirectional(
                &mut client,
                &mut tokio::net::TcpStream::connect(("127.0.0.1", port)).await?,
            )
            .await
        });
    });
    let url = format!("https://ann:p%40ss@other.test:{}", front.port);
    let project = networked(OPEN, "").env("HTTPS_PROXY", &url).env("SSL_CERT_FILE", "");
    assert_has(&curl(&project, "https://far.example"), "UnknownIssuer");
    let roots = project.at("~/mock-ca.pem");
    assert_has(
        &curl(&project.env("NODE_EXTRA_CA_CERTS", roots.to_str().unwrap()), "https://far.example"),
        "ok\n",
    );
}
