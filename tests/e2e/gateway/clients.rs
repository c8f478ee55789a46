//! Real clients, with no setting of their own.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::{TOKEN, networked, server};
use crate::support::mock::{Mock, NETWORK, Reply, Seen, reply};
use crate::support::raw::RawServer;
use crate::support::rust::TOOLCHAIN;
use crate::support::{Project, Ran, assert_has, npm, python};

/// A script in the box, with the pinned tools on its PATH.
fn with_tools(project: &Project, script: &str) -> Ran {
    let [python, modules, rust] =
        [&python::ENVIRONMENT, &npm::MODULES, &TOOLCHAIN].map(|path| path.to_str().unwrap());
    let script =
        format!("set -e; PATH={python}/bin:{modules}/.bin:{modules}/.node/bin:{rust}/bin:$PATH; {script}");
    let grants = ["--read", python, "--read", modules, "--read", rust];
    project.run(&[&["exec", "--config", "box.toml"], &grants[..], &["--", "bash", "-c", &script]].concat())
}

#[test]
fn each_runtime_verifies_an_intercepted_host_and_a_passthrough_one() {
    let (api, project) = (Mock::ok(), networked("", ""));
    let config = "[network]\nallow = [\"api.test\", \"other.test\"]\nallow_private = [\"*.test\"]\npassthrough = [\"other.test\"]\n";
    project.configure(config, "");
    project.write(
        "Get.java",
        r#"import java.net.*; import java.net.http.*;
        class Get { public static void main(String[] urls) throws Exception { for (var url : urls) {
            var request = HttpRequest.newBuilder(URI.create(url)).build();
            var modern = HttpClient.newHttpClient().send(request, HttpResponse.BodyHandlers.ofString()).body();
            if (modern.equals(new String(URI.create(url).toURL().openStream().readAllBytes()))) System.out.print(modern);
        } } }"#,
    );
    project.write(
        "get.go",
        "package main\nimport (\"io\"; \"net/http\"; \"os\")\nfunc main() { for _, url := range os.Args[1:] {\n\
         reply, err := http.Get(url); if err != nil { panic(err) }; io.Copy(os.Stdout, reply.Body) } }",
    );
    let strict = "import ssl, sys, urllib.request as r; c = ssl.create_default_context(); c.verify_flags |= ssl.VERIFY_X509_STRICT";
    for command in [
        "curl -sS".into(),
        format!("python -c '{strict}; [print(r.urlopen(url, context=c).read().decode(), end=\"\") for url in sys.argv[1:]]'"),
        "python -c 'import requests, sys; [print(requests.get(url).text, end=\"\") for url in sys.argv[1:]]'".into(),
        "node --input-type=module -e 'for (const url of process.argv.slice(1)) process.stdout.write(await (await fetch(url)).text())'".into(),
        "java Get.java".into(),
        "CGO_ENABLED=0 go run get.go".into(),
        "wget -qO-".into(),
    ] {
        let script = format!("{command} {} {}", api.url("api.test"), api.url("other.test"));
        assert_eq!(with_tools(&project, &script).succeeds(), "ok\nok\n", "{command}");
    }
    assert!(project.verdicts("http:request").iter().all(|verdict| verdict.starts_with("permit api.test")));
}

/// The public hosts, served from `~/registries` and `~/git`, behind a proxy so that they keep their names and port.
pub fn public_hosts(config: &str) -> (Project, Mock, RawServer) {
    let project = networked(config, "");
    let home = project.home.clone();
    let origin = Mock::new(move |request| {
        if request.header("host") == "github.com" {
            return git_server(home.join("git"), request);
        }
        let index = if request.target.ends_with('/') { "index" } else { "" };
        let file = std::fs::read(home.join(format!(
            "registries/{}{}{index}",
            request.header("host"),
            request.target
        )));
        let mut response = file.map_or_else(|_| reply(404, ""), |content| reply(200, content));
        response.headers_mut().insert("content-type", "text/html".try_into().unwrap());
        response
    });
    let proxy = RawServer::proxy(origin.port, "");
    (project.env("HTTPS_PROXY", &format!("http://127.0.0.1:{}", proxy.port)), origin, proxy)
}

/// A repository whose name starts with `private` needs the token.
fn git_server(root: PathBuf, request: &Seen) -> Reply {
    let login =
        request.header("authorization").strip_prefix("Basic ").map(|pair| STANDARD.decode(pair).unwrap());
    if request.target.contains("/private")
        && !login.is_some_and(|pair| pair.ends_with(format!(":{TOKEN}").as_bytes()))
    {
        let mut response = reply(401, "");
        response.headers_mut().insert("www-authenticate", "Basic realm=\"git\"".try_into().unwrap());
        return response;
    }
    let (path, query) = request.target.split_once('?').unwrap_or((&request.target, ""));
    let mut backend = Command::new("git");
    backend.args(["-c", "safe.directory=*", "http-backend"]).env("GIT_PROJECT_ROOT", root).envs([
        ("GIT_HTTP_EXPORT_ALL", "1"),
        ("REMOTE_USER", "tester"),
        ("PATH_INFO", path),
        ("QUERY_STRING", query),
        ("REQUEST_METHOD", &request.method),
        ("CONTENT_TYPE", request.header("content-type")),
        ("HTTP_CONTENT_ENCODING", request.header("content-encoding")),
        ("GIT_PROTOCOL", request.header("git-protocol")),
    ]);
    let mut backend = backend.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    backend.stdin.take().unwrap().write_all(&request.body).unwrap();
    let output = backend.wait_with_output().unwrap().stdout;
    let (head, body) = output.split_at(output.windows(4).position(|end| end == b"\r\n\r\n").unwrap() + 4);
    let kind = str::from_utf8(head).unwrap().lines().find_map(|line| line.strip_prefix("Content-Type: "));
    let mut response = reply(200, body.to_vec());
    response.headers_mut().insert("content-type", kind.unwrap().try_into().unwrap());
    response
}

const GIT: &str = "git -c user.name=t -c user.email=t@example.com";

fn make_repositories(project: &Project) {
    let script = format!(
        "set -e; git init -q -b main ~/seed; cd ~/seed; echo content > file; git add file; {GIT} commit -qm first; \
         for name in public private; do git clone -q --bare . ~/git/team/$name.git; done"
    );
    project.outside(&script).succeeds();
}

/// Pushes more than git's buffer holds, which it then sends in chunks.
fn push(directory: &str) -> String {
    format!(
        "cd {directory}; head -c 3000000 /dev/urandom > large; git add large; {GIT} commit -qm second; git push -q"
    )
}

#[test]
fn package_managers_install_under_common_and_cannot_publish() {
    let (project, origin, _proxy) = public_hosts("[network]\nmode = \"common\"\n");
    project.write("~/packages.py", include_str!("../programs/packages.py"));
    project.outside("cd; /usr/bin/python3 packages.py").succeeds();
    for (script, expected) in [
        ("npm init -y >&2; npm install @scope/demo >&2; node -r @scope/demo -e 0", "demo\n"),
        ("pip install -q --target ~/lib demo; python ~/lib/demo.py", "demo\n"),
        ("uv venv -q ~/env; uv pip install -q -p ~/env demo; ~/env/bin/python -m demo", "demo\n"),
        (
            "cargo new -q ~/app; cd ~/app; cargo add -q demo; cargo fetch -q; cat ~/.cargo/registry/src/*/demo*/src/*",
            "// demo\n",
        ),
        (
            "cd; GONOSUMDB=example.com go mod download example.com/demo@v1.0.0; cat ~/go/pkg/mod/example.com/*/demo.go",
            "package demo\n",
        ),
    ] {
        assert_eq!(with_tools(&project, script).succeeds(), expected);
    }
    let publish = "npm publish --//registry.npmjs.org/:_authToken=own";
    let published = || origin.seen().iter().any(|request| request.method == "PUT");
    let _ = with_tools(&project, publish).fails("403");
    assert!(!published());
    project.configure("[network]\nmode = \"common\"\nallow = [\"registry.npmjs.org\"]\n", "");
    let _ = with_tools(&project, publish);
    assert!(published());
}

#[test]
fn git_fetches_under_common_and_cannot_push() {
    let (project, _origin, _proxy) = public_hosts("[network]\nmode = \"common\"\n");
    make_repositories(&project);
    assert_eq!(
        project.sh("git clone -q https://github.com/team/public.git && cat public/file").succeeds(),
        "content\n"
    );
    let _ = project.sh(&push("public")).fails("add the host to `[network] allow`");
    project.configure("[network]\nmode = \"common\"\nallow = [\"github.com\"]\n", "");
    project.sh("git -C public push -q").succeeds();
}

#[test]
fn git_logs_in_over_https_after_its_first_request() {
    for (placement, secret) in [("header", TOKEN.to_owned()), ("basic_auth", format!("ann:{TOKEN}"))] {
        let config = format!(
            "[network]\nallow = [\"github.com\"]\n[egress.git]\ndestinations = [\"github.com/team\"]\n\
             secret = {{ ref = \"env://API_TOKEN\", placement = \"{placement}\" }}\n"
        );
        let (project, origin, _proxy) = public_hosts(&config);
        let project = project.env("API_TOKEN", &secret);
        make_repositories(&project);
        project.sh("git clone -q https://github.com/team/public.git").succeeds();
        assert!(origin.seen().iter().all(|request| request.header("authorization").is_empty()));
        project
            .sh(&format!("set -e; git clone -q https://github.com/team/private.git; {}", push("private")))
            .succeeds();
        let log = project
            .sh("git clone -q https://me:$API_TOKEN@github.com/team/private.git again; git -C again log");
        assert_has(&log.succeeds(), "second");
        project.outside(&format!("grep -rla {TOKEN} ~")).exits(1);
    }
}

#[test]
fn git_works_over_ssh_where_a_permit_names_it() {
    let project = networked(NETWORK, "");
    make_repositories(&project);
    let (_server, port) = server(&project, "ssh");
    let ssh = "export GIT_SSH_COMMAND='ssh -o StrictHostKeyChecking=accept-new'";
    let clone = format!(
        "set -e; {ssh}; git clone -q ssh://api.test:{port}{}/git/team/private.git",
        project.home.display()
    );
    let _ = project.sh(&clone).fails(&format!("add \"api.test:{port}\" to `[network] allow`"));
    project.configure(&NETWORK.replacen("*.test", &format!("*.test:{port}"), 1), "");
    project.sh(&format!("{clone}; {}", push("private"))).succeeds();
    assert_has(&project.outside("git -C ~/git/team/private.git log").succeeds(), "second");
}
