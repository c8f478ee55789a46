//! The resolver and the HTTP gateway.

pub mod clients;
mod credentials;
mod limits;
mod protocols;
mod proxies;
mod publish;
mod sources;
mod tunnels;

use crate::history::{NO_EGRESS, labelled};
use crate::support::mock::{Mock, NETWORK};
use crate::support::{Project, Running, assert_has, eventually, python};

const TOKEN: &str = "sk-test-Zq5f2b8c91Lm7Xw3Rt";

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

/// `action` is refused with the id `no` when `condition` holds of `input`.
fn forbid(action: &str, condition: &str) -> String {
    let condition = condition.replace("input.", "context.input.");
    format!(
        "@id(\"no\") forbid (principal, action == Box::Action::\"{action}\", resource) when {{ {condition} }};\n"
    )
}

/// A program of `programs/clients.py`, in the box, with the pinned Python packages.
fn client(project: &Project, arguments: &[&str]) -> Running {
    project.write("clients.py", include_str!("../programs/clients.py"));
    let (packages, python) = (python::ENVIRONMENT.to_str().unwrap(), python::program("python"));
    let command = ["exec", "--config", "box.toml", "--read", packages, "--", &python, "-u", "clients.py"];
    project.start(&[&command, arguments].concat())
}

/// A server of `programs/servers.py`, outside the box, and its port.
fn server(project: &Project, kind: &str) -> (Running, String) {
    project.write("~/servers.py", include_str!("../programs/servers.py"));
    let mut command = project.command(&python::program("python"));
    let mut server = Running::new(command.args(["-u", "servers.py", kind]).current_dir(&project.home));
    let port = server.line();
    (server, port)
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
    for part in ["HTTP/2 403", "x-box-rule: default-deny", "x-strands-box-egress: refused", "[network] allow"]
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
    assert_has(&curl(&project, &format!("-X delete {url}/x")), "HTTP/2 400");
    // A client that is still sending gets the answer too.
    assert_has(
        &project
            .sh(&format!("head -c 9000000 /dev/zero | curl -s -H Expect: -X DELETE --data-binary @- {url}"))
            .succeeds(),
        "no_delete",
    );
    assert_eq!(api.connections(), 0);
    assert_has(&curl(&project, &format!("-X PUT {url}/x")), "HTTP/2 200");
}

#[test]
fn deny_wins_over_open_and_over_a_permit() {
    let config = "[network]\nmode = \"open\"\ndeny = [\"other.test\"]\nallow_private = [\"*.test\"]\n";
    let (api, project) = (Mock::ok(), networked(config, "permit (principal, action, resource);"));
    assert_has(&curl(&project, &api.url("other.test")), "x-box-rule: network.deny");
    assert_has(&curl(&project, &api.url("api.test")), "HTTP/2 200");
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
        assert_has(&curl(&project, &api.url(host)), "HTTP/2 200");
    }
}

#[test]
fn the_name_looked_up_the_tls_name_and_host_must_agree() {
    let (api, project) = (Mock::ok(), networked(NETWORK, ""));
    let (url, port) = (api.url("api.test"), api.port);
    for disguise in [
        format!("-H 'Host: other.test' {url}"),
        format!("--http1.1 -H 'Host: other.test' {url}"),
        format!("--http1.1 -H 'Host: api.test:1' {url}"),
        format!("--http1.1 --request-target https://other.test/ {url}"),
        format!(
            "-H 'Host: api.test:{port}' --connect-to other.test:{port}:api.test:{port} {}",
            api.url("other.test")
        ),
    ] {
        assert_has(&curl(&project, &disguise), "request authority rejected");
    }
    assert_eq!(api.connections(), 0);
    assert_has(&curl(&project, &format!("-H 'Host: API.test' {url}")), "HTTP/2 200");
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
    assert_has(&curl(&project, &post), "HTTP/2 200");
    assert_has(&curl(&project, &post), "HTTP/2 403");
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

#[test]
fn a_forbid_holds_for_each_common_reading_of_a_request() {
    let rule = forbid(
        "http:request",
        r#"input.method == "DELETE" || input.path == "/admin/users" || input.path == "/@a/b:c" || input.query like "*force*""#,
    );
    let (api, project) = (Mock::ok(), networked(NETWORK, &rule));
    let url = api.url("api.test");
    for request in [
        "/%61dmin/users",
        "/x/../admin/users",
        "//admin//users",
        "/admin%2Fusers",
        "/admin%5Cusers",
        "/admin\\;x/users",
        "/%40a/b%3Ac",
        "/x?%66orce",
        "/x -H 'X-HTTP-Method-Override: delete'",
    ] {
        assert_has(&curl(&project, &format!("--path-as-is {url}{request}")), "x-box-rule: no");
    }
    assert_has(&curl(&project, &format!("{url}/x/..%2Fadmin/users")), "HTTP/2 400");
    assert_eq!(api.connections(), 0);
    curl(&project, &format!("--path-as-is -H 'X-HTTP-Method-Override: PATCH' {url}/a//%62/./c%2fd"));
    assert_eq!(api.seen()[0].target, "/a//b/c%2Fd");
}

#[test]
fn a_pooled_connection_to_the_hosts_loopback_serves_only_what_is_named() {
    let named = r#"permit (principal, action == Box::Action::"http:request", resource)
                   when { context.input.host == "host.box.internal" && context.input.path == "/named" };"#;
    let (api, project) = (Mock::ok(), networked("[network]\nmode = \"open\"\n", named));
    let replies = project.sh(&format!("curl -s {}/{{named,other}}", api.url("host.box.internal"))).succeeds();
    assert!(replies.starts_with("ok\n") && replies.contains("[policy: address_floor]"), "{replies}");
    assert_eq!(api.seen().len(), 1);
}

#[test]
fn an_http2_connection_and_its_uploads_obey_history() {
    let on_request = NO_EGRESS.replace(r#"Box::Action::"net:connect", "#, "").replace(
        "unless {",
        // A block that the upload's own response could match.
        r#"unless temporal { formerly within 1h Box::Action::"http:request"::response{ output.status: 299 } } unless {"#,
    );
    for (file, arrives) in [("public.txt", true), ("customer-data/list.csv", false)] {
        let (api, project) = (Mock::ok(), labelled(&on_request));
        let url = api.url("api.test");
        let script =
            format!("{{ echo first; read _; cat {file}; }} | curl -s -T . {url}/up --next -s {url}/after");
        let mut run = project.start_exec(&["bash", "-c", &script]);
        eventually("the upload streams", || {
            api.seen().first().is_some_and(|upload| upload.body == b"first\n")
        });
        run.send("");
        let replies = run.finish().stdout;
        assert_eq!(replies.contains("no_egress_after_customer_data"), !arrives, "{replies}");
        let seen = api.seen();
        assert_eq!((seen[0].http2, seen[0].body.len() > 6, seen.len() == 2), (true, arrives, arrives));
    }
}

#[test]
fn no_other_spelling_avoids_a_rule_on_size_a_pair_of_tests_or_a_budget() {
    let budget = r#"forbid (principal, action == Box::Action::"http:request", resource)
        when temporal { count_within(1h, Box::Action::"http:request"::response{ input.path: "/post" }) >= 9 };"#;
    let rule = forbid(
        "http:request",
        r#"input.path == "/up" && (input.body_bytes > 100 || input.method == "DELETE")"#,
    );
    let (api, project) = (Mock::ok(), networked(NETWORK, &(rule + budget)));
    let url = api.url("api.test");
    let upload =
        |bytes| project.sh(&format!("head -c {bytes} /dev/zero | curl -s -T - {url}//up")).succeeds();
    assert_has(&upload(101), "[policy: no]");
    assert_has(&curl(&project, &format!("-X POST -H 'X-HTTP-Method: DELETE' {url}//up")), "[policy: no]");
    assert_has(&curl(&project, &format!("{url}//post")), "a history rule would miss it");
    assert_eq!(api.connections(), 0);
    assert_eq!(upload(100), "ok\n");
    assert_has(&curl(&project, &format!("{url}/post")), "ok\n");
}
