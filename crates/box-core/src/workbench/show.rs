//! Everything that decides a box's requests, each as a rule with its origin.

use std::fmt;

use serde::Serialize;

use super::learn::{beginning, quoted, rule};
use crate::config::{Config, Process, Programs, Right, Role};
use crate::event::{Action, FileOperation};
use crate::host::HostPattern;
use crate::network::{COMMON_HOSTS, Mode};
use crate::paths::spell;
use crate::policy::Policy;
use crate::text::printable;

const CHANGES: [Action; 3] = [Action::FsWrite, Action::FsDelete, Action::FsMove];
const TRAFFIC: [Action; 2] = [Action::NetConnect, Action::HttpRequest];

/// What no policy lifts.
const FIXED: [(&str, &str); 5] = [
    ("hidden", "The box's own state, and credential stores that no grant names, cannot be reached."),
    ("own_files", "The configuration and the policy cannot be changed."),
    (
        "protect.*",
        "Files that would make the host run something, such as git's hooks, are changed only with a person's approval.",
    ),
    (
        "address_floor",
        "Link-local and metadata addresses cannot be reached, nor private ones but by `allow_private`.",
    ),
    ("default-deny", "Whatever nothing permits is denied."),
];

/// What the `dev` preset adds that Dogwood cannot say.
const DEV: [(&str, &str, &str); 2] = [
    ("grant", "permit", "The agent can read and run the toolchains that PATH leads to."),
    (
        crate::dev::SECRETS_RULE,
        "forbid",
        "It asks before the user's own .env files and private keys are read or overwritten.",
    ),
];

#[derive(Serialize)]
pub struct Effective {
    /// As denials and records name it.
    id: String,
    effect: &'static str,
    origin: String,
    /// In Dogwood, or in a comment where that cannot say it.
    text: String,
}

impl fmt::Display for Effective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "// {}, from {}", printable(&self.id), printable(&self.origin))?;
        self.text.lines().try_for_each(|line| writeln!(f, "{}", printable(&line.replace('\t', "    "))))
    }
}

fn host_test(pattern: &HostPattern) -> String {
    let (host, subdomains, port) = pattern.parts();
    let host = if subdomains {
        format!("context.input.host like \"*.{host}\"")
    } else {
        format!("context.input.host == \"{host}\"")
    };
    host + &*port.map(|port| format!(" && context.input.port == {port}")).unwrap_or_default()
}

struct Listing<'a> {
    file: &'a str,
    rules: Vec<Effective>,
}

impl Listing<'_> {
    fn add(&mut self, id: &str, effect: &'static str, key: &str, text: String) {
        self.rules.push(Effective {
            id: id.into(),
            effect,
            origin: format!("`{key}` in {}", self.file),
            text,
        });
    }

    fn table(&mut self, config: &Config, role: &Role, process: &Process) {
        let (own, home) = (format!("context.input.source == \"{role}\""), &config.home.real);
        for grant in &process.grants {
            let path = spell(&grant.path.real, home);
            let tree = |field| {
                format!(
                    "{own}\n    && (context.input.{field} == {} || {})",
                    quoted(&path),
                    beginning(field, &format!("{path}/"))
                )
            };
            let listing = format!(
                " && context.input.operation == Box::FsReadOperation::\"{}\"",
                FileOperation::Enumerate.name()
            );
            let (list, text) = match grant.right {
                Right::Metadata => ("metadata", format!("// {path} is visible to `stat`.")),
                Right::List => ("list", rule("permit", &[Action::FsRead], &(tree("path") + &*listing))),
                Right::Read => ("read", rule("permit", &[Action::FsRead], &tree("path"))),
                Right::Write => ("write", rule("permit", &CHANGES, &tree("path"))),
                Right::Exec => (
                    "exec",
                    [
                        rule("permit", &[Action::FsRead], &tree("path")),
                        rule("permit", &[Action::ShellSpawn], &tree("program_path")),
                    ]
                    .join("\n"),
                ),
            };
            self.add("grant", "permit", &format!("{role}.filesystem.{list}"), text);
        }
        for (id, what, globs) in [
            ("filesystem.deny", "reach", &process.deny),
            ("filesystem.deny_write", "change", &process.deny_write),
        ] {
            globs.iter().for_each(|glob| {
                self.add(id, "forbid", &format!("{role}.{id}"), format!("// {role} cannot {what} {glob}"))
            });
        }
        if process.programs == Programs::Any {
            self.add("grant", "permit", &role.to_string(), rule("permit", &[Action::ShellSpawn], &own));
        }
        for host in &process.hosts {
            self.add(
                "network.allow",
                "permit",
                &format!("{role}.network.allow"),
                rule("permit", &TRAFFIC, &format!("{own} && {}", host_test(host))),
            );
        }
    }

    fn network(&mut self, config: &Config) {
        let (network, own) =
            (config.network_for(&Role::Agent, &Process::default()), "!(context.input.source like \"mcp.*\")");
        for host in &network.allow {
            self.add(
                "network.allow",
                "permit",
                "network.allow",
                rule("permit", &TRAFFIC, &format!("{} && {own}", host_test(host))),
            );
        }
        network.deny.iter().for_each(|host| {
            self.add("network.deny", "forbid", "network.deny", rule("forbid", &TRAFFIC, &host_test(host)))
        });
        let text = match network.mode {
            Mode::Blocked => return,
            Mode::Open => rule("permit", &TRAFFIC, own),
            Mode::Common => {
                let lines: Vec<_> =
                    COMMON_HOSTS.chunks(4).map(|hosts| format!("//   {}", hosts.join(" "))).collect();
                format!("// Downloads, on ports 80 and 443, from:\n{}", lines.join("\n"))
            }
        };
        self.add("network.mode", "permit", "network.mode", text);
    }
}

/// `file` names the configuration.
pub fn effective(config: &Config, policy: &Policy, file: &str) -> Vec<Effective> {
    let mut listing = Listing { file, rules: Vec::new() };
    config.roles().for_each(|(role, process)| listing.table(config, &role, process));
    listing.network(config);
    for (name, globs) in &config.labels {
        let globs: Vec<_> = globs.iter().map(ToString::to_string).collect();
        listing.add(
            &format!("labels.{name}"),
            "label",
            &format!("labels.{name}"),
            format!("// It holds for {}", globs.join(", ")),
        );
    }
    let written = policy.written().map(|(id, forbids, origin, text)| Effective {
        id: id.into(),
        effect: if forbids { "forbid" } else { "permit" },
        origin,
        text: text.into(),
    });
    let fixed = FIXED.map(|(id, text)| Effective {
        id: id.into(),
        effect: "forbid",
        origin: "box itself".into(),
        text: format!("// {text}"),
    });
    let dev = DEV.iter().filter(|_| config.has_preset("dev")).map(|&(id, effect, text)| Effective {
        id: id.into(),
        effect,
        origin: "the dev preset".into(),
        text: format!("// {text}"),
    });
    listing.rules.into_iter().chain(dev).chain(written).chain(fixed).collect()
}
