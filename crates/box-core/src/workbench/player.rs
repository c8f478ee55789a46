//! Stands in for a sandbox: makes the request that a description stands for.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;

use super::Description;
use crate::approvals::Answers;
use crate::config::{Config, Process, Role};
use crate::event::{Action, Fields, FileOperation, Kind, Value};
use crate::files::FileRules;
use crate::host::{HOST_LOOPBACK, Host};
use crate::launch::{Launch, Lineage};
use crate::network::floor;
use crate::paths::expand;
use crate::records::Records;
use crate::{Actor, Denial, EventLog, HttpRequest, Permit, Request, Standing};

#[derive(Clone)]
pub struct Player {
    pub actor: Actor,
    pub rules: Arc<FileRules>,
}

/// The permits that a request was given: none, where policy has no say.
pub(super) struct Held {
    permits: Vec<Permit>,
    pub covers_descendants: bool,
}

impl Held {
    pub fn rule(&self) -> &str {
        self.permits.first().map_or("sandbox", Permit::rule)
    }

    pub fn is_budgeted(&self) -> bool {
        self.permits.iter().any(Permit::is_budgeted)
    }

    pub fn finish(self, kind: Kind, output: &Fields) {
        // A log that stores nothing cannot fail to.
        self.permits.into_iter().for_each(|permit| drop(permit.finish_with(kind, output.clone())));
    }

    pub fn release(self) {
        self.permits.into_iter().for_each(Permit::release);
    }
}

impl Player {
    /// For the sandbox that `source` names, with no grant if the configuration has no such table.
    pub fn new(log: &Arc<EventLog>, config: &Config, source: &str, run: &str) -> Self {
        let (role, none) = (Role::named(source), Process::default());
        let process = config.process(&role).unwrap_or(&none);
        let rules = FileRules::new(config, &role, process, &log.policy(), None, Arc::default(), None);
        let actor = Actor::new(
            log.clone(),
            Records::none(run).into(),
            source.into(),
            config.network_for(&role, process),
            None,
        );
        Self { actor, rules: rules.into() }
    }

    /// `recorded` is what permitted the request when it was really made, if something did.
    pub(super) fn play(&self, described: &Description, recorded: Option<&str>) -> Result<Held, Denial> {
        let answers = (recorded == Some("approved")).then(Answers::yes);
        let request = match described.action {
            Action::ShellExec | Action::ShellSpawn => {
                let permit = self.actor.decide_launch(
                    &self.launch(described, recorded),
                    &[],
                    &self.rules,
                    answers.as_ref(),
                )?;
                return Ok(Held {
                    permits: permit.permits.into(),
                    covers_descendants: permit.covers_descendants,
                });
            }
            action if action.is_file() => self.file(described, recorded),
            Action::McpCall => {
                let item = ["tool", "prompt", "uri"]
                    .into_iter()
                    .find_map(|name| Some((name, described.text(name)?)));
                let [server, method] =
                    ["server", "method"].map(|name| described.text(name).unwrap_or_default());
                Some(Request::mcp(server, method, item))
            }
            action @ Action::Tool(_) => {
                let request = Request::new(action, action.name().into(), described.input.clone());
                Some(request.with_standing(Standing::Granted("mcp:call")))
            }
            _ => self.network(described, recorded.is_some()),
        };
        // What these rest on is not in the configuration, or not in the request.
        let unseen = ["command", "sandbox", "websocket:connect", "http:request"]
            .into_iter()
            .find(|own| Some(*own) == recorded);
        let request = request.map(|request| match (&request.standing, unseen) {
            (Standing::Undecided, Some(id)) => request.with_standing(Standing::Granted(id)),
            _ => request,
        });
        let permit =
            request.map(|request| self.actor.decide(request.with_answers(answers.as_ref()))).transpose()?;
        Ok(Held { permits: Vec::from_iter(permit), covers_descendants: false })
    }

    fn path(&self, described: &Description, name: &str) -> PathBuf {
        let home = &self.rules.view().home;
        expand(described.text(name).unwrap_or_default(), home, home)
    }

    fn file(&self, described: &Description, recorded: Option<&str>) -> Option<Request> {
        let operation =
            FileOperation::ALL.into_iter().find(|own| Some(own.name()) == described.text("operation"))?;
        let path = self.path(described, "path");
        let mut request = match recorded {
            Some(_) => self.rules.classify(operation, &path),
            None => self.rules.imagine(operation, &path, described.on_host),
        }?;
        if let (Some(Value::Set(given)), Some(Value::Set(own)), None) =
            (described.input.get("labels"), request.input.get("labels"), recorded)
        {
            request.input.set("labels", Value::Set([&own[..], given].concat()));
        }
        Some(request)
    }

    fn launch(&self, described: &Description, recorded: Option<&str>) -> Launch {
        let path = self.path(described, "program_path");
        let writable =
            self.rules.is_writable(&path) && !(described.on_host && self.rules.view().is_scratch(&path));
        Launch {
            name: described.text("program").unwrap_or_default().into(),
            args: if let Some(Value::Set(args)) = described.input.get("args") {
                args.clone()
            } else {
                Vec::new()
            },
            cwd: self.path(described, "cwd"),
            writable: described.input.get("writable").map_or(writable, |own| *own == Value::Bool(true)),
            lineage: match recorded {
                Some("command") => Lineage::Command,
                Some("descendant") => Lineage::Descendant,
                _ => Lineage::Other,
            },
            path,
            process: None,
        }
    }

    fn network(&self, described: &Description, recorded: bool) -> Option<Request> {
        let number = |name| described.input.get(name).and_then(Value::as_int).unwrap_or(0);
        let text = |name| described.text(name).unwrap_or_default();
        let (host, port, network) =
            (&Host::parse(text("host"))?, number("port").try_into().ok()?, self.actor.network());
        let address: Option<IpAddr> = described.text("ip").and_then(|address| address.parse().ok());
        let (request, standing) = if described.action == Action::NetConnect {
            (
                Request::connect(host, port, &address.map(floor::spellings).unwrap_or_default()),
                network.standing_to_connect(host, port),
            )
        } else {
            let (body_bytes, intercepted) = (
                number("body_bytes").unsigned_abs(),
                described.input.get("intercepted") == Some(&Value::Bool(true)),
            );
            let http = HttpRequest {
                host,
                port,
                method: text("method"),
                path: text("path"),
                query: text("query"),
                body_bytes,
                intercepted,
            };
            // The type that a fetch by git would have.
            let content_type =
                (http.method == "POST" || body_bytes > 0).then_some("application/x-git-upload-pack-request");
            for path in crate::url::aliases(http.path).iter().filter(|_| !recorded) {
                let alias =
                    Request::http(&HttpRequest { path, ..http }).with_standing(Standing::Granted("alias"));
                if self.actor.dry().verify_unasked(alias.clone()).is_err() {
                    return Some(alias);
                }
            }
            let request = if described.action == Action::HttpRequest {
                Request::http(&http)
            } else {
                Request::websocket(&http)
            };
            (request, network.standing_of(&http, || http.is_download(content_type)))
        };
        let refusal = match host.as_str() {
            HOST_LOOPBACK => {
                let names = |request: Request| {
                    self.actor.dry().decide(request).is_ok_and(|permit| permit.names("host", HOST_LOOPBACK))
                };
                let named = network.names_host(host, port)
                    || names(Request::connect(host, port, &[]))
                    || names(request.clone());
                (!named
                    && !self.actor.policy().asks_unmatched(described.action)
                    && (address.is_some() || (!recorded && described.action != Action::NetConnect)))
                    .then(floor::unnamed_loopback)
            }
            _ => address
                .or(host.address())
                .and_then(|address| floor::refusal(address, network.may_be_private(host, port))),
        };
        Some(request.with_standing(refusal.map_or(standing, Standing::Refused)))
    }
}
