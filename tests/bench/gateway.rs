//! The gateway beside Squid, srt and a direct connection, with nginx as the origin.

use std::net::TcpStream;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Channel};
use nix::sys::signal::Signal;

use crate::startup::HISTORY_RULES;
use crate::support::mock::{Mock, NETWORK, RUNTIME};
use crate::support::processes::supervisor_of;
use crate::support::raw::free_port;
use crate::support::{Project, Running, eventually};
use crate::{compare, memory, peers};

const TOKEN: &str = "sk-bench-Zq5f2b8c91Lm7Xw3RtQp0aVd6Hy4";
const ROUNDS: usize = 7;
const STREAMS: usize = 2000;
const NO_DELETE: &str = r#"forbid (principal, action == Box::Action::"http:request", resource) when { context.input.method == "DELETE" };"#;

/// A program with children of its own, which it stops when it is asked to end.
struct Daemon(Option<Running>);

impl Daemon {
    fn start(project: &Project, script: &str, port: u16) -> Self {
        let running =
            Running::new(project.command("bash").args(["-c", &format!("PATH=$PATH:/usr/sbin; {script}")]));
        eventually(script, || TcpStream::connect(("127.0.0.1", port)).is_ok());
        Self(Some(running))
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let running = self.0.take().unwrap();
        running.signal(Signal::SIGTERM);
        let _ = running.finish();
    }
}

fn project(port: u16, policy: &str) -> Project {
    let route =
        format!("[egress.api]\ndestinations = [\"api.test:{port}\"]\nsecret.ref = \"env://API_TOKEN\"\n");
    let labels = "[labels]\ncustomer = [\"customer-data/**\"]\n";
    let project =
        Project::new(&format!("{NETWORK}{route}{labels}"), policy).with_mocks().env("API_TOKEN", TOKEN);
    std::fs::copy(std::env::current_exe().unwrap(), project.at("load")).unwrap();
    project
}

fn shell(project: &Project, script: &str) -> Running {
    Running::new(project.command("bash").args(["-c", &format!("ulimit -n hard; {script}")]))
}

fn boxed(project: &Project) -> Running {
    shell(project, "exec box exec --config box.toml -- ./load --load")
}

/// It answers only requests that carry the real token.
fn nginx(project: &Project, port: u16) -> Daemon {
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path .;"))
        .concat();
    project.write(
        "nginx.conf",
        format!(
            "daemon off; pid nginx.pid; worker_processes 1; events {{ worker_connections 4000; }}
            http {{ access_log off; {temporary} keepalive_requests 100000000; open_file_cache max=9;
                server {{ listen 127.0.0.1:{port} ssl; ssl_protocols TLSv1.3; root .;
                    ssl_certificate ../mock.pem; ssl_certificate_key ../mock.pem;
                    if ($http_authorization != 'Bearer {TOKEN}') {{ return 401; }} }} }}"
        ),
    );
    project.outside("head -c 1K /dev/urandom > small; head -c 256M /dev/urandom > large; sync").succeeds();
    Daemon::start(project, "ulimit -n hard; exec nginx -p $PWD -e nginx.log -c nginx.conf", port)
}

/// It intercepts, decides on the method, replaces the credential and logs each request.
fn squid(project: &Project, port: u16) -> Daemon {
    let here = project.path.display();
    project.write(
        "squid.conf",
        format!(
            "http_port 127.0.0.1:{port} ssl-bump tls-cert={here}/squid.pem tls-key={here}/squid.key
            sslcrtd_program /usr/lib/squid/security_file_certgen -s {here}/certificates -M 4MB
            tls_outgoing_options cafile={here}/../mock-ca.pem
            acl hello at_step SslBump1\nssl_bump peek hello\nssl_bump bump all
            acl api dstdomain api.test\nacl delete method DELETE\nhttp_access deny delete\nhttp_access allow api
            request_header_access Authorization deny all\nrequest_header_replace Authorization Bearer {TOKEN}
            cache deny all\naccess_log stdio:{here}/access.log\ncache_log {here}/squid.log\npid_filename none
            pinger_enable off\nnetdb_filename none\nvisible_hostname bench\ndns_nameservers 127.0.0.1
            shutdown_lifetime 0 seconds\n"
        ),
    );
    let prepare = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=squid -keyout squid.key \
                   -out squid.pem && /usr/lib/squid/security_file_certgen -c -s certificates -M 4MB";
    project.outside(prepare).succeeds();
    Daemon::start(project, &format!("ulimit -n hard; exec squid -N -n bench{port} -f squid.conf"), port)
}

fn srt(project: &Project, port: u16) -> Running {
    let settings = serde_json::json!({
        "network": { "allowedDomains": ["api.test", format!("127.0.0.1:{port}")], "deniedDomains": [], "tlsTerminate": {} },
        "filesystem": { "denyRead": [], "allowWrite": [], "denyWrite": [] },
        "credentials": { "envVars": [{ "name": "API_TOKEN", "mode": "mask", "injectHosts": ["api.test"] }] },
    });
    project.write("srt.json", settings.to_string());
    let path = format!("PATH={}:$PATH", peers::srt_path());
    shell(
        project,
        &format!("{path} NODE_EXTRA_CA_CERTS=$SSL_CERT_FILE exec srt --settings srt.json ./load --load"),
    )
}

fn ask(client: &mut Running, kind: &str, port: u16, count: usize) -> f64 {
    client.send(&format!("{kind} {port} {count}"));
    client.line().parse().unwrap()
}

pub fn time() {
    let (port, proxy) = (free_port(), free_port());
    let (plain, history) = (project(port, NO_DELETE), project(port, &format!("{NO_DELETE}{HISTORY_RULES}")));
    let _daemons = (nginx(&plain, port), squid(&plain, proxy));
    let through_squid =
        format!("HTTPS_PROXY=127.0.0.1:{proxy} SSL_CERT_FILE=squid.pem API_TOKEN=x exec ./load --load");
    let mut clients = [
        ("Squid", shell(&plain, &through_squid)),
        ("srt", srt(&plain, port)),
        ("direct", shell(&plain, "exec ./load --load")),
        ("box", boxed(&plain)),
        ("box, 3 history rules", boxed(&history)),
    ];

    let client = &mut clients[3].1;
    ask(client, "requests", port, 1);
    let before = memory(supervisor_of(client), "VmRSS");
    ask(client, "download", port, 1);
    println!("  a download adds {:.1} MiB at its peak", memory(supervisor_of(client), "VmHWM") - before);

    for (title, kind, count) in [
        ("requests a second, 1 connection", "requests", 1),
        ("requests a second, 32 connections", "requests", 32),
        ("requests a second, 320 connections", "requests", 320),
        ("new connections a second, 8 at a time", "connections", 8),
        ("256 MiB download, MB/s", "download", 1),
    ] {
        // srt drops connections when there are that many.
        let mut clients: Vec<_> =
            clients.iter_mut().filter(|(name, _)| count < 320 || *name != "srt").collect();
        let mut figures = vec![Vec::new(); clients.len()];
        // The first round only warms up.
        for round in 0..=ROUNDS {
            for ((_, client), figures) in clients.iter_mut().zip(&mut figures) {
                figures.extend(Some(ask(client, kind, port, count)).filter(|_| round > 0));
            }
        }
        println!(" {title}");
        compare(&Vec::from_iter(clients.iter().map(|(name, _)| *name)), &figures, "");
    }
    clients.into_iter().for_each(|(_, client)| drop(client.finish()));
}

/// Each stream gets a byte a second, from when all are open.
pub fn streams() {
    const SECONDS: usize = 10;
    let (_, hard) = nix::sys::resource::getrlimit(nix::sys::resource::Resource::RLIMIT_NOFILE).unwrap();
    nix::sys::resource::setrlimit(nix::sys::resource::Resource::RLIMIT_NOFILE, hard, hard).unwrap();
    let all = Arc::new(tokio::sync::Barrier::new(STREAMS));
    let origin = Mock::new(move |_| {
        let ((mut sender, body), all) = (Channel::<Bytes, std::io::Error>::new(1), all.clone());
        RUNTIME.spawn(async move {
            all.wait().await;
            for _ in 0..SECONDS {
                sender.send_data("x".into()).await.unwrap();
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        });
        hyper::Response::new(body.boxed())
    });
    let project = project(origin.port, NO_DELETE);
    let mut client = boxed(&project);
    assert_eq!(ask(&mut client, "streams", origin.port, STREAMS), (STREAMS * SECONDS) as f64);
    let peak = memory(supervisor_of(&client), "VmHWM");
    println!("  {STREAMS} streams were open together for {SECONDS} s with no error, in {peak:.0} MiB");
}
