//! Where a secret is put, and that it never comes back.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use http_body_util::{BodyExt, Channel};
use hyper::Response;
use tokio::sync::Notify;

use super::{TOKEN, client, curl, networked, with_route};
use crate::support::mock::{Mock, NETWORK, RUNTIME, reply};
use crate::support::{assert_has, python};

/// Sends `first`, and `second` only once the test has been told of `first`.
fn two_part_server(first: String, second: String) -> (Mock, Arc<Notify>) {
    let go_on = Arc::new(Notify::new());
    let signal = go_on.clone();
    let mock = Mock::new(move |_| {
        let ((mut sender, body), signal, parts) =
            (Channel::<Bytes, std::io::Error>::new(1), signal.clone(), [first.clone(), second.clone()]);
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
fn a_secret_goes_only_to_its_destination_over_tls() {
    let api = Mock::ok();
    let (project, url) = (with_route(&api, ""), api.url("api.test"));
    let placeholder = project.sh("echo $API_TOKEN").succeeds();
    assert!(placeholder.starts_with("sk-test-") && placeholder.trim().len() == TOKEN.len(), "{placeholder}");
    assert_ne!(placeholder.trim(), TOKEN);
    let authorised =
        |url: &str| curl(&project, &format!("--path-as-is -H \"Authorization: Bearer $API_TOKEN\" {url}"));
    for url in
        [format!("{url}/v1/x"), format!("{url}/v1x"), format!("{url}/v1/../x"), api.url("other.test") + "/v1"]
    {
        assert_has(&authorised(&url), "HTTP/2 200");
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
    assert_has(&response, "HTTP/2 502");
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

/// Sends back all that it was sent, as a debugging endpoint does.
fn echo() -> Mock {
    Mock::new(|request| {
        let sent = request.header("authorization");
        let decoded =
            sent.strip_prefix("Basic ").map(|pair| STANDARD.decode(pair).unwrap()).unwrap_or_default();
        reply(200, format!("{} {sent} {}", request.target, String::from_utf8(decoded).unwrap()))
    })
}

#[test]
fn a_secret_goes_in_basic_authentication() {
    let api = echo();
    let project =
        with_route(&api, "secret.placement = \"basic_auth\"\n").env("API_TOKEN", &format!("ann:{TOKEN}"));
    let url = api.url("api.test") + "/v1";
    assert_has(&curl(&project, &format!("-u anyone:$API_TOKEN {url}")), "/v1 Basic [REDACTED] [REDACTED]");
    // This one sends its password only once it has been asked.
    assert_has(&curl(&project, &format!("--anyauth -u anyone:$API_TOKEN {url}")), "HTTP/2 200");
    assert_has(&curl(&project, &format!("-u ann:guess {url}")), "HTTP/2 403");
    let sent: Vec<_> = api.seen().iter().map(|request| request.header("authorization").to_owned()).collect();
    assert_eq!(sent, vec![format!("Basic {}", STANDARD.encode(format!("ann:{TOKEN}"))); 2]);
}

#[test]
fn a_bearer_token_can_be_sent_as_a_password() {
    let api = echo();
    let project = with_route(&api, "");
    for user in ["a", "ab", "abc"] {
        let echoed = curl(&project, &format!("-u {user}:$API_TOKEN {}/v1", api.url("api.test")));
        let pair = STANDARD.encode(format!("{user}:{TOKEN}"));
        assert_eq!(api.seen().pop().unwrap().header("authorization"), format!("Basic {pair}"));
        assert!(!echoed.contains(TOKEN) && !echoed.contains(&pair[8..24]), "{echoed}");
    }
}

#[test]
fn a_secret_goes_in_a_query_and_stays_out_of_the_records() {
    let api = echo();
    let placement =
        "secret.placement = \"query_param\"\nsecret.param = \"key\"\nsecret.phantom_prefix = \"fake_\"\n";
    let (project, url) =
        (with_route(&api, placement).env("API_TOKEN", "5f2b/8c+91&x=Lm7"), api.url("api.test"));
    assert_eq!(project.sh("echo ${API_TOKEN:0:5} ${#API_TOKEN}").succeeds(), "fake_ 69\n");
    assert_has(
        &curl(&project, &format!("\"{url}/v1?a=1&key=$API_TOKEN&b=$API_TOKEN&k%65y=2\"")),
        "key=[REDACTED]&b=fake_",
    );
    assert_has(&api.seen()[0].target, "/v1?a=1&key=5f2b%2F8c%2B91%26x%3DLm7&b=fake_");
    assert_has(&curl(&project, &format!("'{url}/v1?key=guess'")), "`key=$API_TOKEN` in the query");
    assert_eq!(api.seen().len(), 1);
    project.outside("grep -rla Lm7 ~/.local").exits(1);
}

#[test]
fn a_secret_does_not_follow_a_redirect() {
    let api = Mock::new(|request| {
        let mut response = reply(if request.target == "/v1" { 302 } else { 200 }, "");
        let elsewhere = request.header("host").replace("api.", "https://other.");
        response.headers_mut().insert("location", elsewhere.try_into().unwrap());
        response
    });
    let request =
        format!("--location-trusted -H \"Authorization: Bearer $API_TOKEN\" {}/v1", api.url("api.test"));
    curl(&with_route(&api, ""), &request);
    let seen = api.seen();
    assert_eq!(
        seen.iter().map(|own| own.header("authorization").contains(TOKEN)).collect::<Vec<_>>(),
        [true, false]
    );
    assert_has(seen[1].header("authorization"), "Bearer sk-test-");
}

#[test]
fn a_long_reply_keeps_its_length_and_trailers_are_redacted() {
    let api = Mock::new(|request| {
        if request.target == "/long" {
            return reply(200, format!("{}{TOKEN}.", "x".repeat(300_000)));
        }
        let (mut sender, body) = Channel::<Bytes, std::io::Error>::new(2);
        let trailers = [("x-late".try_into().unwrap(), TOKEN.try_into().unwrap())].into_iter().collect();
        RUNTIME.spawn(async move { sender.send_trailers(trailers).await.unwrap() });
        Response::new(body.boxed())
    });
    let (project, url) = (with_route(&api, ""), api.url("api.test"));
    let long = curl(&project, &format!("-r 0-300005 {url}/long"));
    // In pieces, a secret could not be recognised.
    assert_eq!(api.seen()[0].header("range"), "");
    assert_has(&long, &format!("content-length: {}", 300_001 + TOKEN.len()));
    assert!(long.ends_with(&format!("x{:*<1$}.", "[REDACTED]", TOKEN.len())));
    assert_has(&curl(&project, &format!("-D - {url}/trailers")), "x-late: [REDACTED]");
}

#[test]
fn only_the_sandboxes_in_used_by_get_a_secret() {
    let api = Mock::ok();
    let tool = "used_by = [\"tool.fetch\"]\nsecret.inject = \"always\"\n[tool.fetch]\ncommand = [\"curl\"]\n";
    let (project, url) = (with_route(&api, tool), api.url("api.test"));
    project
        .sh(&format!("test -z $API_TOKEN && wget -qO- {url}/v1/agent && curl -s {url}/v1/tool"))
        .succeeds();
    let sent: Vec<_> = api.seen().iter().map(|request| request.header("authorization").to_owned()).collect();
    assert_eq!(sent, [String::new(), format!("Bearer {TOKEN}")]);
}

#[test]
fn boto3_signs_with_placeholders_and_the_server_sees_a_real_signature() {
    let api = Mock::new(|request| match &*request.method {
        "GET" => reply(200, request.header("x-amz-security-token").to_owned()),
        _ => reply(200, ""),
    });
    let route =
        format!("[egress.aws]\ndestinations = [\"api.test:{}\"]\nsecret.ref = \"aws://work\"\n", api.port);
    let project = networked(&format!("{NETWORK}{route}"), "");
    let keys = "[default]\r\naws_access_key_id = WRONG\r\n[work]\r\n; rotated\r\naws_access_key_id=AKIDREAL\r\n\
                aws_secret_access_key = real/signing+key\r\naws_session_token = real/session+token\r\n";
    project.write("~/.aws/credentials", format!("\u{feff}{keys}"));
    project.write("~/.aws/config", "[profile work]\nregion = eu-west-1\ns3 =\n  region = nested\n");
    let printed = client(&project, &["boto3", &api.url("api.test")]).finish().succeeds();
    assert_eq!(printed, "eu-west-1 AKIABOXPLACEHOLDER00\n[REDACTED]\n200\n");

    // botocore's own signer, outside the box and with the real key, must come to the same signatures.
    let seen = api.seen().into_iter().enumerate().map(|(index, request)| {
        project.write(&format!("body-{index}"), &request.body);
        let headers: serde_json::Map<_, _> = request
            .headers
            .keys()
            .map(|name| (name.to_string(), request.header(name.as_str()).into()))
            .collect();
        serde_json::json!({ "method": request.method, "target": request.target, "headers": headers })
    });
    project.write("seen.json", serde_json::Value::from_iter(seen).to_string());
    let verified = project.outside(&format!("{} clients.py verify", python::program("python"))).succeeds();
    assert_eq!(verified, "s3 True\n".repeat(3) + "dynamodb True\ns3 True\n");
}
