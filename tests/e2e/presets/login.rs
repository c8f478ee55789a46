//! A subscription's login, by real agents, against a mock OAuth server whose refresh tokens work once.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::agents::with_agents;
use super::facing;
use crate::claude_code::model;
use crate::mcp::agents::responses;
use crate::support::mock::{Mock, Reply, Seen, reply};
use crate::support::raw::RawServer;
use crate::support::terminal::Terminal;
use crate::support::{Project, assert_has, eventually};

/// Every real token has this in it.
const REAL: &str = "RealTokenOfTheServer";
const READY: &str = "Your answer, then Enter: ";
/// Plays the person who agrees on the login page.
const BROWSER: &str = r#"#!/usr/bin/python3
import os, sys, urllib.parse as parse, urllib.request as web
print(sys.argv[1], file=open(os.path.expanduser("~/opened"), "a"), flush=True)
query = dict(parse.parse_qsl(parse.urlsplit(sys.argv[1]).query))
web.build_opener(web.ProxyHandler({})).open(query["redirect_uri"] + "?" + parse.urlencode({"code": "granted", "state": query["state"]}))
"#;

#[derive(Default)]
struct Server {
    /// Only the latest tokens are good.
    issued: usize,
    expired: bool,
    ended: bool,
    lifetime: Option<u64>,
}

fn json_reply(status: u16, body: Value) -> Reply {
    let mut response = reply(status, body.to_string());
    response.headers_mut().insert("content-type", "application/json".try_into().unwrap());
    response
}

impl Server {
    fn token(&self, kind: &str, as_jwt: bool) -> String {
        let own = format!("{REAL}{kind}{}", self.issued);
        let claims = json!({"email": "ann@example.com", "exp": 4102444800u64, "https://api.openai.com/auth": {"chatgpt_account_id": "a1", "chatgpt_plan_type": "pro"}});
        if as_jwt {
            format!("eyJhbGciOiJub25lIn0.{}.{own}", URL_SAFE_NO_PAD.encode(claims.to_string()))
        } else {
            format!("sk-ant-oat01-{own}")
        }
    }

    fn answer(&mut self, request: &Seen) -> Reply {
        let (body, as_jwt) = (
            String::from_utf8_lossy(&request.body),
            !request.header("host").contains("anthropic") && !request.header("host").contains("claude"),
        );
        if request.header("host").ends_with("auth.desktop.kiro.dev") {
            let renewal = json!({"refreshToken": self.token("Refresh", false)}).to_string();
            if !matches!(
                (&*request.target, body == renewal),
                ("/oauth/token", false) | ("/refreshToken", true)
            ) {
                return json_reply(400, json!({}));
            }
            (self.issued, self.expired) = (self.issued + 1, false);
            let (access, refresh) = (self.token("Access", as_jwt), self.token("Refresh", false));
            return json_reply(
                200,
                json!({"accessToken": access, "refreshToken": refresh, "expiresIn": 3600}),
            );
        } else if request.target.ends_with("/oauth/token") {
            if !(body.contains("granted")
                || (body.contains(&self.token("Refresh", false))
                    && body.contains("client_id")
                    && !self.ended))
            {
                return json_reply(400, json!({"error": "invalid_grant"}));
            }
            (self.issued, self.expired) = (self.issued + 1, false);
            return json_reply(
                200,
                json!({
                    "access_token": self.token("Access", as_jwt), "refresh_token": self.token("Refresh", false), "id_token": self.token("Id", true),
                    "token_type": "Bearer", "expires_in": self.lifetime.take().unwrap_or(3600), "scope": "user:inference user:profile",
                }),
            );
        }
        match &*request.target {
            _ if self.expired
                || request.header("authorization") != format!("Bearer {}", self.token("Access", as_jwt)) =>
            {
                json_reply(401, json!({}))
            }
            "/chat" => reply(200, "All done."),
            "/echo" => reply(200, request.header("authorization").to_owned()),
            target if target.starts_with("/v1/messages") => model(&[], request),
            target if target.ends_with("/responses") && request.method == "POST" => responses(&[], request),
            target if target.ends_with("/responses") => reply(426, ""),
            target if target.contains("/accounts/check") => json_reply(
                200,
                json!({"accounts": [
                    {"id": "a1", "workspace_backend_origin": "https://chatgpt.com", "account_routing_override": "NO_CONSTRAINT"},
                ]}),
            ),
            _ => json_reply(404, json!({})),
        }
    }
}

fn serve() -> (Project, Arc<Mutex<Server>>, (Mock, RawServer)) {
    let server = Arc::new(Mutex::new(Server::default()));
    let shared = server.clone();
    let (project, mock, proxy) = facing(move |request| shared.lock().answer(request));
    project.script("~/browser", BROWSER);
    let browser = project.at("~/browser");
    (with_agents(project.env("BROWSER", browser.to_str().unwrap())), server, (mock, proxy))
}

fn logs_in_once_for_every_box(login: &str, turn: &str, host_file: &str) -> Project {
    let (project, server, _mocks) = serve();
    project.script("~/bin/kiro-cli", include_str!("../programs/kiro.py"));
    project.write(host_file, "the host's own");
    let mut terminal = Terminal::new(&project);
    terminal.enter(&format!("box run -- {login}; echo status $?"));
    assert_has(&terminal.await_screen("box needs your approval"), "approval");
    assert!(!project.at("~/opened").exists());
    terminal.await_screen(READY);
    terminal.press("y\r");
    let shown = terminal.expect("status ");
    assert_eq!(terminal.expect("\r\n"), "0", "{shown}");

    let script = format!("for own in a b; do (mkdir -p ~/$own; cd ~/$own; box run -- {turn}) & done; wait");
    for renewals in 0..3 {
        let ran = project.outside(&script);
        assert_eq!(ran.stdout.matches("All done.").count(), 2, "{ran:#?}");
        assert_has(&ran.stderr, " login, kept outside");
        assert_eq!(server.lock().issued, 1 + renewals);
        server.lock().expired = true;
    }
    let holders = project.outside(&format!("grep -rla {REAL} ~")).succeeds();
    assert!(holders.lines().count() == 1 && holders.ends_with("/tokens.json\n"), "{holders}");
    assert_eq!(project.read(host_file), "the host's own");
    project
}

#[test]
fn a_login_in_a_database_serves_every_box_and_its_conversations_stay_in_one() {
    let database = "~/.local/share/kiro-cli/data.sqlite3";
    let project = logs_in_once_for_every_box("~/bin/kiro-cli login", "~/bin/kiro-cli chat", database);
    let holders = project.outside("grep -rla 'Said while logging in' ~ --include=data.sqlite3").succeeds();
    assert_eq!(holders.lines().count(), 1, "{holders}");
}

#[test]
fn claude_code_logs_in_once_for_every_box() {
    logs_in_once_for_every_box("claude auth login", "claude -p Hello", "~/.claude/.credentials.json");
}

#[test]
fn codex_logs_in_once_for_every_box() {
    logs_in_once_for_every_box("codex login", "codex exec --skip-git-repo-check Hello", "~/.codex/auth.json");
}

#[test]
fn a_login_needs_a_person_and_only_the_gateway_renews_it() {
    let (project, server, (mock, _proxy)) = serve();
    let inside =
        |script: &str| project.run(&["exec", "--preset", "claude-code", "--", "sh", "-c", script]).succeeds();
    let exchange = "curl -s -d grant_type=authorization_code -d client_id=c -d code=granted https://platform.claude.com/v1/oauth/token";
    let refused = inside(exchange);
    assert!(refused.contains("[policy: login]") && !refused.contains(REAL), "{refused}");

    server.lock().lifetime = Some(0);
    let mut terminal = Terminal::new(&project);
    terminal.enter(&format!("box exec --preset claude-code -- {exchange} -o reply; echo status $?"));
    terminal.await_screen(READY);
    terminal.press("y\r");
    terminal.expect("status 0");
    let given: Value = serde_json::from_str(&project.read("reply")).unwrap();
    assert!(
        given["access_token"].as_str().unwrap().starts_with("sk-ant-oat01-")
            && !given.to_string().contains(REAL),
        "{given}"
    );

    let ask = |path: &str| {
        inside(&format!(
            "curl -s -H 'Authorization: Bearer '{} https://api.anthropic.com{path}",
            given["access_token"]
        ))
    };
    assert_eq!((&*ask("/echo"), server.lock().issued), ("Bearer [REDACTED]", 3));
    assert!(
        mock.seen().iter().filter(|own| own.target == "/echo").count() == 1,
        "it is renewed before it is used"
    );
    assert_has(&ask("/api/oauth/claude_cli/create_api_key"), "a real key");
    let renew = format!(
        "curl -s -d grant_type=refresh_token -d refresh_token={} https://platform.claude.com/v1/oauth/token",
        given["refresh_token"]
    );
    let renewed = inside(&renew);
    assert!(
        renewed.contains("access_token") && !renewed.contains(REAL) && server.lock().issued == 3,
        "{renewed}"
    );

    project.run(&["logout", "claude"]).succeeds();
    assert_eq!(ask("/echo"), "{}");
    assert_has(&inside(&renew), "invalid_grant");
}

#[test]
fn a_page_is_opened_only_with_a_persons_consent_and_within_the_policy() {
    let (project, _server, _mocks) = serve();
    let open = |url: &str| project.dev(&format!("$BROWSER '{url}'"));
    let _ = open("https://far.example/a").fails("[policy: browser]").fails("nobody to ask");
    for url in ["file:///etc/passwd", "--help", "https://a@far.example/"] {
        let _ = open(url).fails("only an https:// page");
    }
    let mut terminal = Terminal::new(&project);
    terminal.enter("box exec -- xdg-open 'https://Far.example/a/../b?c=$(d)'; echo status $?");
    assert_has(&terminal.await_screen(READY), "far.example:443/b?c=$(d)");
    terminal.press("y 3 project\r");
    terminal.expect("status 0");
    eventually("it is opened", || {
        project.at("~/opened").exists() && project.read("~/opened") == "https://far.example/b?c=$(d)\n"
    });
    open("https://far.example/a").succeeds();
    project.write("~/.config/box/policy.dw", crate::policy::forbid("none", "http:request", ""));
    let _ = open("https://far.example/a").fails("[policy: none]");
}
