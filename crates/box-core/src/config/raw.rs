//! `box.toml` as written: its keys, their types and their places.

use std::collections::BTreeMap;

use serde::Deserialize;
use toml::Spanned;
use toml::de::{DeTable, DeValue, Deserializer};

use crate::{LoadError, SourceFile};

pub(super) type Text = Spanned<String>;
pub(super) type Table<T> = BTreeMap<Text, T>;

/// Keys that would be accepted and then not enforced. `*` is any name.
const UNIMPLEMENTED: &[&str] = &[
    "egress.*.backends",
    "experimental-features",
    "gateway",
    "mcp.*.argument_wildcards",
    "mcp.*.backends",
    "mcp.*.ingress",
    "secret-source",
    "tool.*.grammar",
    "tool.*.ingress",
];

/// Strands Box keys for macOS or for its embedded interpreters.
const MEANINGLESS: &[&str] = &[
    "agent.file-watching",
    "file-attributes",
    "limits.shell",
    "mcp.*.file-watching",
    "monty",
    "tool.*.file-watching",
];

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Document {
    pub name: Option<Text>,
    pub box_dir: Option<Text>,
    pub policy: Option<Spanned<PolicyKey>>,
    pub agent: Process,
    pub tool: Table<Process>,
    pub mcp: Table<Process>,
    pub egress: Table<Egress>,
    pub network: Network,
    pub labels: Table<Vec<Text>>,
    pub log: Log,
    pub undo: Undo,
    pub presets: Vec<Text>,
    pub approvals: Approvals,
    pub containment: Containment,
    pub limits: Limits,
    pub telemetry: Table<Telemetry>,
    pub workflow: Workflow,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Workflow {
    pub agents: Table<StepAgent>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct StepAgent {
    pub command: Vec<Text>,
    pub read_only: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Telemetry {
    pub kind: Text,
    pub destination: Text,
    pub include: Option<Spanned<Vec<Text>>>,
    pub secret: Option<HeaderSecret>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct HeaderSecret {
    #[serde(rename = "ref")]
    pub reference: Text,
    pub header: Option<Text>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Limits {
    pub memory: Option<Text>,
    pub processes: Option<Spanned<i64>>,
    pub time: Option<Text>,
}

#[derive(Deserialize)]
#[serde(untagged, deny_unknown_fields, expecting = "expected a path, or a table with `source`")]
pub(super) enum PolicyKey {
    Path(String),
    Table { source: String, enforcement: Option<String> },
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Process {
    #[serde(rename = "type")]
    pub kind: Option<Text>,
    pub command: Vec<Text>,
    pub workspace: Option<Text>,
    pub env: Table<Text>,
    pub env_pass: Vec<Text>,
    pub sockets: Vec<Text>,
    pub filesystem: Filesystem,
    pub network: ProcessNetwork,
    pub ingress: Vec<Ingress>,
    pub destinations: Vec<Text>,
    pub secret: Option<Secret>,
    pub secrets: Table<Text>,
    pub timeout: Option<Text>,
}

impl Process {
    pub fn describes_process(&self) -> bool {
        self.workspace.is_some()
            || self.filesystem != Filesystem::default()
            || self.network != ProcessNetwork::default()
            || !([&self.command, &self.env_pass, &self.sockets].iter().all(|list| list.is_empty())
                && self.env.is_empty()
                && self.secrets.is_empty())
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Ingress {
    pub listen: Text,
    pub workload_port: u16,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Filesystem {
    pub read: Vec<Text>,
    pub write: Vec<Text>,
    pub read_file: Vec<Text>,
    pub write_file: Vec<Text>,
    pub list: Vec<Text>,
    pub metadata: Vec<Text>,
    pub exec: Vec<Text>,
    pub deny: Vec<Text>,
    pub deny_write: Vec<Text>,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct ProcessNetwork {
    pub contain_egress: Option<Spanned<bool>>,
    pub allow: Vec<Text>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Egress {
    pub destinations: Vec<Text>,
    pub protocol: Option<Text>,
    pub secret: Secret,
    pub used_by: Option<Vec<Text>>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Secret {
    #[serde(rename = "ref")]
    pub reference: Text,
    pub env: Option<Text>,
    pub placement: Option<Text>,
    pub header: Option<Text>,
    pub prefix: Option<Text>,
    pub param: Option<Text>,
    pub inject: Option<Text>,
    pub phantom_prefix: Option<Text>,
    pub ttl: Option<Text>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Network {
    pub mode: Option<Text>,
    pub allow: Vec<Text>,
    pub deny: Vec<Text>,
    pub allow_private: Vec<Text>,
    pub passthrough: Vec<Text>,
    pub publish: Vec<Spanned<Port>>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a port")]
pub(super) enum Port {
    Number(i64),
    Pair(String),
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Log {
    pub reads: bool,
    pub max_size: Option<Text>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Undo {
    pub max_size: Option<Text>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Approvals {
    pub unmatched: Option<Text>,
    pub timeout: Option<Text>,
    pub wait: Option<bool>,
    pub reviewer: Option<Spanned<Reviewer>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Reviewer {
    pub command: Vec<String>,
    pub url: Option<Text>,
    pub model: Option<String>,
    pub api: Option<Text>,
    pub secret: Option<Reference>,
    pub timeout: Option<Text>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Reference {
    #[serde(rename = "ref")]
    pub reference: Text,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Containment {
    pub mode: Option<Text>,
}

impl Document {
    /// Also returns a notice for each key that has no meaning here.
    pub fn parse(file: &SourceFile) -> Result<(Self, Vec<String>), LoadError> {
        let located = |error| located(file, &error);
        let mut table = DeTable::parse(&file.text).map_err(located)?;
        let mut notices = Vec::new();
        screen(file, table.get_mut(), &mut Vec::new(), &mut notices)?;
        Ok((Self::deserialize(Deserializer::from(table)).map_err(located)?, notices))
    }

    /// Reads only these keys, and also returns the others.
    pub fn parse_only(file: &SourceFile, kept: &[&str]) -> Result<(Self, Vec<Text>), LoadError> {
        let (mut table, mut others) =
            (DeTable::parse(&file.text).map_err(|error| located(file, &error))?, Vec::new());
        keep(table.get_mut(), "", kept, &mut others);
        Ok((Self::deserialize(Deserializer::from(table)).map_err(|error| located(file, &error))?, others))
    }

    /// Only the keys that say which box it is, as far as they can be read.
    pub fn salvage(file: &SourceFile) -> Self {
        let (mut table, _) = DeTable::parse_recoverable(&file.text);
        let has_servers = table
            .get_ref()
            .get("mcp")
            .and_then(|servers| servers.get_ref().as_table())
            .is_some_and(|own| !own.is_empty());
        let text = |value: Option<Spanned<DeValue>>| {
            Some(Text::new(value.as_ref()?.span(), value?.get_ref().as_str()?.into()))
        };
        let workspace =
            table.get_ref().get("agent").and_then(|agent| agent.get_ref().get("workspace")).cloned();
        Self {
            name: text(table.get_mut().remove("name")),
            box_dir: text(table.get_mut().remove("box_dir")),
            agent: Process { workspace: text(workspace), ..Process::default() },
            mcp: has_servers
                .then(|| (Text::new(0..0, String::new()), Process::default()))
                .into_iter()
                .collect(),
            ..Self::default()
        }
    }
}

fn keep(table: &mut DeTable, above: &str, kept: &[&str], others: &mut Vec<Text>) {
    for key in table.keys().cloned().collect::<Vec<_>>() {
        let name = format!("{above}{}", key.get_ref());
        let leads_on =
            kept.iter().any(|own| own.strip_prefix(&name).is_some_and(|rest| rest.starts_with('.')));
        match table.get_mut(&key).map(Spanned::get_mut) {
            _ if kept.contains(&&*name) => {}
            Some(DeValue::Table(inner)) if leads_on => keep(inner, &format!("{name}."), kept, others),
            _ if leads_on => {}
            _ => {
                table.remove(&key);
                others.push(Text::new(key.span(), name));
            }
        }
    }
}

/// For any TOML file of the user's.
pub(crate) fn parse_toml<T: serde::de::DeserializeOwned>(file: &SourceFile) -> Result<T, LoadError> {
    toml::from_str(&file.text).map_err(|error| located(file, &error))
}

fn located(file: &SourceFile, error: &toml::de::Error) -> LoadError {
    let (cause, fix) = explain(error.message());
    file.error(error.span().map_or(0, |span| span.start), cause, fix)
}

fn screen(
    file: &SourceFile,
    table: &mut DeTable,
    path: &mut Vec<String>,
    notices: &mut Vec<String>,
) -> Result<(), LoadError> {
    let mut ignored = Vec::new();
    for (key, value) in table.iter_mut() {
        path.push(key.get_ref().to_string());
        let listed = |pattern: &&str| {
            pattern.split('.').count() == path.len()
                && pattern.split('.').zip(&*path).all(|(part, name)| part == "*" || part == name)
        };
        let (name, offset) = (path.join("."), key.span().start);
        if UNIMPLEMENTED.iter().any(listed) {
            let cause = format!("`{name}` is not implemented in this version of box");
            return Err(file.error(offset, cause, "remove it"));
        } else if MEANINGLESS.iter().any(listed) {
            notices.push(format!("{}: `{name}` has no meaning here", file.place(offset)));
            ignored.push(key.clone());
        } else if let DeValue::Table(inner) = value.get_mut() {
            screen(file, inner, path, notices)?;
        }
        path.pop();
    }
    for key in ignored {
        table.remove(&key);
    }
    Ok(())
}

/// Splits serde's message into a cause and a fix.
fn explain(message: &str) -> (String, String) {
    let mut quoted = message.split('`').skip(1).step_by(2);
    let fix = match quoted.next() {
        Some(key) if message.starts_with("unknown field") => {
            let nearest = quoted.min_by_key(|valid| strsim::damerau_levenshtein(key, valid));
            let fix = nearest.map_or("remove it".into(), |key| {
                format!("remove it, or use the nearest valid key, `{key}`")
            });
            return (format!("unknown key `{key}`"), fix);
        }
        Some(key) if message.starts_with("missing field") => format!("add `{key}` to this table"),
        _ if message.contains("duplicate key") => "keep one of the two".into(),
        _ if message.contains("a sequence") => "write a list in brackets, like [\"a\"]".into(),
        _ => "correct it; the docs show each key and its type".into(),
    };
    (message.trim_end().to_owned(), fix)
}
