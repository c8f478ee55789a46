//! The resolver and the HTTP gateway.

use std::sync::Arc;

use bytes::Bytes;
use http_body_util::{BodyExt, Channel};
use hyper::Response;
use tokio::sync::Notify;

use crate::history::{NO_EGRESS, labelled};
use crate::support::mock::{Mock, NETWORK, RUNTIME, reply};
use crate::support::{Project, assert_has, eventually};

const TOKEN: &str = "real-token-5f2b8c91";

fn networked(config: &str, policy: &str) -> Project {
    Project::new(config, policy).with_mocks().env("API_TOKEN", TOKEN)
}

fn with_route(api: &Mock, extra: &str) -> Project {
    let route = format!(
        "[egress.api]\ndestinations = [\"api.test:{}/v1\"]\nsecret.ref = \"env://API_TOKEN\"\n",
        api.port
    );
    networked(&format!("{NETWORK}{route}{extra}"), "")
}

fn curl(project: &Project, arguments: &str) -> String {
    project.sh(&format!("curl -si {arguments}")).succeeds()
}

#[test]
fn clients_need_no_settings_and_both_actions_are_decided() {
    let (api, project) = (Mock::ok(), networked(NETWORK, ""));
    let (url, port) = (api.url("api.test"), api.port);
    assert_has(&curl(&project, &format!("-d abc '{url}/a?b=c'")), "\r\n\r\nok\n");
    assert_has(&curl(&project, &format!("http://API.test.:{port}/plain")), "\r\n\r\nok\n");
    let strict = "import ssl, urllib.request as r; c = ssl.create_default_context(); c.verify_flags |= ssl.VERIFY_X509_STRICT";
    assert_eq!(
        project.python(&format!("{strict}; print(r.urlopen('{url}', context=c).status)")).succeeds(),
        "200\n"
    );

    let seen = &api.seen()[0];
    assert_eq!((&*seen.method, &*seen.target, &*seen.body), ("POST", "/a?b=c", &b"abc"[..]));
    let inputs = |action: &str| -> Vec<_> {
        project
            .decisions()
            .into_iter()
            .filter(|record| record["action"] == action)
            .map(|record| record["input"].clone())
            .collect()
    };
    let (connects, requests) = (inputs("net:connect"), inputs("http:request"));
    assert!(connects[0]["ip"].is_null());
    assert_eq!([&connects[1]["ip"], &connects[1]["ip4"]], ["127.0.0.1"; 2]);
    let fields = |index: usize| {
        ["host", "method", "path", "query", "body_bytes", "intercepted"]
            .map(|name| requests[index][name].to_string())
            .join(" ")
    };
    assert_eq!(fields(0), r#""api.test" "POST" "/a" "b=c" 3 true"#);
    assert_eq!(fields(1), r#""api.test" "GET" "/plain" "" 0 false"#);
}

#[test]
fn every_name_resolves_and_a_refusal_explains_itself() {
    let (api, project) = (Mock::ok(), networked("[network]\nallow_private = [\"api.test\"]\n", ""));
    assert_has(&project.sh("getent ahostsv4 no-such-name.invalid").succeeds(), "198.18.");
    let url = api.url("api.test");
    let refused = curl(&project, &url);
    for part in
        ["HTTP/1.1 403", "x-box-rule: default-deny", "x-strands-box-egress: refused", "[network] allow"]
    {
        assert_has(&refused, part);
    }
    assert_has(
        &refused,
        &format!("\r\n\r\npolicy denied this operation on 'api.test:{}' [default-deny]: No permit", api.port),
    );
    assert_eq!(api.connections(), 0);
    project
        .run(&["exec", "--config", "box.toml", "--allow-host", "api.test", "--", "curl", "-sf", &url])
        .succeeds();
}

#[test]
fn a_rule_on_requests_alone_keeps_the_host_from_being_dialled() {
    let rule = r#"@id("no_delete") forbid (principal, action == Box::Action::"http:request", resource) when { context.input.method == "DELETE" };"#;
    let (api, project) = (Mock::ok(), networked(NETWORK, rule));
    let url = api.url("api.test");
    assert_has(
        &curl(&project, &format!("-X DELETE {url}/x")),
        "http:request gate: policy denied this operation on 'api.test:",
    );
    assert_has(&curl(&project, &format!("-X delete {url}/x")), "HTTP/1.1 400");
    // A client that is still sending gets the answer too.
    assert_has(
        &project
            .sh(&format!("head -c 9000000 /dev/zero | curl -s -H Expect: -X DELETE --data-binary @- {url}"))
            .succeeds(),
        "no_delete",
    );
    assert_eq!(api.connections(), 0);
    assert_has(&curl(&project, &format!("-X PUT {url}/x")), "HTTP/1.1 200");
}

#[test]
fn deny_wins_over_open_and_over_a_permit() {
    let config = "[network]\nmode = \"open\"\ndeny = [\"other.test\"]\nallow_private = [\"*.test\"]\n";
    let (api, project) = (Mock::ok(), networked(config, "permit (principal, action, resource);"));
    assert_has(&curl(&project, &api.url("other.test")), "x-box-rule: network.deny");
    assert_has(&curl(&project, &api.url("api.test")), "HTTP/1.1 200");
}

#[test]
fn no_wildcard_reaches_the_hosts_loopback() {
    let (api, project) =
        (Mock::ok(), networked("[network]\nmode = \"open\"\n", "permit (principal, action, resource);"));
    for host in ["api.test", "host.box.internal"] {
        assert_has(&curl(&project, &api.url(host)), "x-box-rule: address_floor");
    }
    assert_eq!(api.connections(), 0);

    let named = r#"permit (principal, action in [Box::Action::"net:connect", Box::Action::"http:request"], resource)
                   when { context.input.host == "host.box.internal" };"#;
    for (config, policy, host) in [
        ("[network]\nmode = \"open\"\nallow_private = [\"api.test\"]", "", "api.test"),
        ("[network]\nallow = [\"host.box.internal\"]", "", "host.box.internal"),
        ("", named, "host.box.internal"),
    ] {
        project.configure(config, policy);
        assert_has(&curl(&project, &api.url(host)), "HTTP/1.1 200");
    }
}

#[test]
fn the_name_looked_up_the_tls_name_and_host_must_agree() {
    let (api, project) = (Mock::ok(), networked(NETWORK, ""));
    let (url, port) = (api.url("api.test"), api.port);
    for disguise in [
        format!("-H 'Host: other.test' {url}"),
        format!("--request-target https://other.test/ {url}"),
        format!(
            "-H 'Host: api.test:{port}' --connect-to other.test:{port}:api.test:{port} {}",
            api.url("other.test")
        ),
    ] {
        assert_has(&curl(&project, &disguise), "request authority rejected");
    }
    assert_eq!(api.connections(), 0);
    assert_has(&curl(&project, &format!("-H 'Host: API.test' {url}")), "HTTP/1.1 200");
}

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

/// Sends `first`, and `second` only once the test has been told of `first`.
fn two_part_server(first: String, second: String) -> (Mock, Arc<Notify>) {
    let go_on = Arc::new(Notify::new());
    let signal = go_on.clone();
    let mock = Mock::new(move |_| {
        let ((mut sender, body), signal, parts) =
            (Channel::<Bytes>::new(1), signal.clone(), [first.clone(), second.clone()]);
        RUNTIME.spawn(async move {
            let [first, second] = parts;
            sender.send_data(first.into()).await.unwrap();
            signal.notified().await;
            sender.send_data(second.into()).await.unwrap();
        });
        Response::new(body.boxed())
    });
    (mock, go_on)
}

#[test]
fn a_reply_streams_and_an_echo_split_between_chunks_is_redacted() {
    let (start, end) = TOKEN.split_at(7);
    let (api, go_on) = two_part_server(format!("data: one\nkey {start}"), format!("{end} end\n"));
    let project = with_route(&api, "");
    let mut run = project.start_exec(&["curl", "-sN", &api.url("api.test")]);
    assert_eq!(run.line(), "data: one");
    go_on.notify_one();
    assert_eq!(run.finish().succeeds(), "key [REDACTED] end\n");
}

#[test]
fn large_bodies_pass_both_ways() {
    let (api, project) = (Mock::new(|request| reply(200, request.body.clone())), networked(NETWORK, ""));
    let url = api.url("api.test");
    project.sh(&format!("head -c 40000000 /dev/urandom > /tmp/in; curl -sT /tmp/in {url}/ | cmp - /tmp/in && curl -sT - {url}/ < /tmp/in | cmp - /tmp/in")).succeeds();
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
fn open_connections_and_uploads_obey_history() {
    let on_connect = NO_EGRESS.replace(r#", Box::Action::"http:request"]"#, "]");
    let (api, project) = (Mock::ok(), labelled(&on_connect));
    let program = format!(
        r#"
import http.client as h
idle, upload = (h.HTTPSConnection("api.test", {}) for _ in "ab")
idle.request("GET", "/"); print(idle.getresponse().read().decode(), end="", flush=True)
def body():
    yield b"harmless"; input()
    yield open("customer-data/list.csv", "rb").read()
try:
    upload.request("POST", "/", body()); print(upload.getresponse().status)
except OSError:
    print(403)
idle.request("GET", "/"); print(idle.getresponse().status)"#,
        api.port
    );
    let mut run = project.start_exec(&["python3", "-c", &program]);
    assert_eq!(run.line(), "ok");
    eventually("the upload streams", || api.seen().get(1).is_some_and(|upload| upload.body == b"harmless"));
    run.send("");
    assert_eq!(run.finish().succeeds(), "403\n403\n");
    assert_eq!(api.seen().iter().map(|request| request.body.len()).collect::<Vec<_>>(), [0, 8]);
}

#[test]
fn the_last_request_of_a_budget_is_not_cut_off_by_it() {
    let rule = r#"forbid (principal, action == Box::Action::"http:request", resource)
                  when temporal { count_within(1h, Box::Action::"http:request"::granted{}) >= 1 };"#;
    let (api, project) = (Mock::ok(), networked(NETWORK, rule));
    let post = format!("-d hello {}", api.url("api.test"));
    assert_has(&curl(&project, &post), "HTTP/1.1 200");
    assert_has(&curl(&project, &post), "HTTP/1.1 403");
}

#[test]
fn a_secret_goes_only_to_its_destination_over_tls() {
    let api = Mock::ok();
    let (project, url) = (with_route(&api, ""), api.url("api.test"));
    let placeholder = project.sh("echo $API_TOKEN").succeeds();
    assert!(placeholder.starts_with("strands_box_") && placeholder.len() == 12 + 64 + 1, "{placeholder}");
    let authorised =
        |url: &str| curl(&project, &format!("--path-as-is -H \"Authorization: Bearer $API_TOKEN\" {url}"));
    for url in
        [format!("{url}/v1/x"), format!("{url}/v1x"), format!("{url}/v1/../x"), api.url("other.test") + "/v1"]
    {
        assert_has(&authorised(&url), "HTTP/1.1 200");
    }
    let real: Vec<_> = api
        .seen()
        .iter()
        .map(|request| request.header("authorization") == format!("Bearer {TOKEN}"))
        .collect();
    assert_eq!(real, [true, false, false, false]);

    assert_has(
        &authorised(&format!("http://api.test:{}/v1", api.port)),
        "credential not permitted on a plaintext request",
    );
    assert_has(&curl(&project, &format!("{url}/v1")), "blocked by egress control");
    assert_eq!(api.seen().len(), 4);
}

#[test]
fn inject_always_needs_no_placeholder() {
    let api = Mock::ok();
    let project = with_route(
        &api,
        "secret.inject = \"always\"\nsecret.header = \"X-Key\"\nsecret.prefix = \"Token \"\n",
    );
    curl(&project, &format!("-H 'Connection: x-key' {}/v1", api.url("api.test")));
    assert_eq!(api.seen()[0].header("x-key"), format!("Token {TOKEN}"));
}

#[test]
fn a_secret_is_not_sent_to_a_server_that_cannot_be_verified() {
    let api = Mock::ok();
    let project = with_route(&api, "secret.inject = \"always\"\n").env("SSL_CERT_FILE", "/dev/null");
    let response = curl(&project, &format!("{}/v1", api.url("api.test")));
    assert_has(&response, "HTTP/1.1 502");
    assert_has(&response, "UnknownIssuer");
    assert_eq!((api.connections(), api.seen().len()), (1, 0));
}

#[test]
fn a_secret_comes_back_by_no_route() {
    let api = Mock::new(|request| {
        let mut response = reply(200, request.header("authorization").to_owned());
        let headers = response.headers_mut();
        headers.insert("x-echo", request.headers["authorization"].clone());
        headers.insert("x-box-rule", "forged".try_into().unwrap());
        headers.extend(
            request
                .target
                .ends_with("zip")
                .then(|| (hyper::header::CONTENT_ENCODING, "gzip".try_into().unwrap())),
        );
        response
    });
    let project =
        with_route(&api, "secret.inject = \"always\"\n[agent]\nenv_pass = [\"API_TOKEN\", \"COPY\"]\n")
            .env("COPY", TOKEN);
    let url = api.url("api.test");
    let output = project
        .exec(&["sh", "-c", &format!("curl -si --compressed {url}/v1 {url}/v1/zip; env; echo $0"), TOKEN])
        .succeeds();
    assert_eq!(output.matches("Bearer [REDACTED]").count(), 2);
    assert_has(&output, "response blocked by egress control");
    assert!(!output.contains(TOKEN) && !output.contains("forged"), "{output}");
    assert_eq!(api.seen()[0].header("accept-encoding"), "identity");
    project.outside(&format!("grep -rla {TOKEN} ~")).exits(1);
}

#[test]
fn another_protocol_is_told_why_it_gets_nowhere() {
    let talk = |config, greeting| {
        networked(config, "")
            .sh(&format!("exec 3<>/dev/tcp/api.test/22; printf '{greeting}' >&3; cat <&3"))
            .succeeds()
    };
    assert_has(&talk("", ""), "'api.test:22' [default-deny]");
    assert_has(&talk("", "SSH-2.0-x"), "'api.test:22' [default-deny]");
    assert_has(&talk(NETWORK, "SSH-2.0-x"), "a protocol other than HTTP is not implemented");
}

#[test]
fn the_trust_store_cannot_be_changed_from_inside() {
    let project = Project::new("", "").env("SSL_CERT_FILE", "ca.pem").env("SSL_CERT_DIR", "roots");
    project.directory("roots");
    for file in ["ca.pem", "roots/new.pem"] {
        project.sh(&format!("echo x >> {file}")).fails("[policy: own_files]").exits(1);
    }
    project.sh("echo x >> other.pem").succeeds();
}
