//! The vocabulary of the event log.
//!
//! Dogwood does not check events against the schema, and a missing field silently fails to match,
//! so every request is built by a constructor that supplies all of its fields.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::Reason;
use crate::approvals::Answers;
use crate::host::Host;
use crate::mcp::ToolAction;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "&str", try_from = "String")]
pub enum Action {
    FsRead,
    FsWrite,
    FsDelete,
    FsMove,
    NetConnect,
    HttpRequest,
    WebSocketConnect,
    ShellExec,
    ShellSpawn,
    McpCall,
    Tool(&'static ToolAction),
}

impl Action {
    pub(crate) const ALL: [Self; 10] = [
        Self::FsRead,
        Self::FsWrite,
        Self::FsDelete,
        Self::FsMove,
        Self::NetConnect,
        Self::HttpRequest,
        Self::WebSocketConnect,
        Self::ShellExec,
        Self::ShellSpawn,
        Self::McpCall,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::FsRead => "fs:read",
            Self::FsWrite => "fs:write",
            Self::FsDelete => "fs:delete",
            Self::FsMove => "fs:move",
            Self::NetConnect => "net:connect",
            Self::HttpRequest => "http:request",
            Self::WebSocketConnect => "websocket:connect",
            Self::ShellExec => "shell:exec",
            Self::ShellSpawn => "shell:spawn",
            Self::McpCall => "mcp:call",
            Self::Tool(tool) => &tool.shown,
        }
    }

    /// Its namespace and its id, as a policy writes them.
    pub(crate) fn qualified(self) -> (&'static str, &'static str) {
        if let Self::Tool(tool) = self { (&tool.namespace, &tool.name) } else { ("Box", self.name()) }
    }

    pub(crate) fn named(namespace: &str, id: &str) -> Option<Self> {
        match namespace {
            "Box" => Self::ALL.into_iter().find(|action| action.name() == id),
            _ => Some(Self::Tool(ToolAction::named(namespace, id))),
        }
    }

    pub(crate) fn is_tool(self) -> bool {
        matches!(self, Self::Tool(_))
    }

    pub(crate) fn is_traffic(self) -> bool {
        self.family() == Self::NetConnect
    }

    /// The first of those that are decided together.
    pub(crate) fn family(self) -> Self {
        match self {
            Self::HttpRequest | Self::WebSocketConnect => Self::NetConnect,
            Self::ShellSpawn => Self::ShellExec,
            Self::Tool(_) => Self::McpCall,
            other => other,
        }
    }

    /// Whether it is sent out, and then answered.
    pub(crate) fn is_message(self) -> bool {
        matches!(self, Self::HttpRequest | Self::WebSocketConnect | Self::McpCall | Self::Tool(_))
    }

    pub(crate) fn is_file(self) -> bool {
        matches!(self, Self::FsRead | Self::FsWrite | Self::FsDelete | Self::FsMove)
    }

    /// What would help when no permit matched.
    pub(crate) fn remedy(self) -> &'static str {
        match self {
            Self::FsRead => "To allow it, add the path to `filesystem.read` in box.toml.",
            Self::FsWrite | Self::FsDelete | Self::FsMove => {
                "To allow it, add the path to `filesystem.write` in box.toml."
            }
            Self::NetConnect | Self::HttpRequest | Self::WebSocketConnect => {
                "To allow it, add the host to `[network] allow` in box.toml."
            }
            Self::ShellExec | Self::ShellSpawn => {
                "To allow it, permit `shell:spawn` for the program or add it to `filesystem.exec`."
            }
            Self::McpCall | Self::Tool(_) => "To allow it, permit `mcp:call` for this server in the policy.",
        }
    }
}

impl From<Action> for &str {
    fn from(action: Action) -> Self {
        action.name()
    }
}

impl TryFrom<String> for Action {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let (namespace, id) = name.split_once("::").unwrap_or(("Box", &name));
        Self::named(namespace, id).ok_or_else(|| format!("unknown action `{name}`"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileOperation {
    ReadContent,
    Enumerate,
    WriteContent,
    CreateDir,
    /// Mode, owner, times and extended attributes.
    SetPermissions,
    Symlink,
    RemoveFile,
    RemoveDir,
    Rename,
}

impl FileOperation {
    pub(crate) const ALL: [Self; 9] = [
        Self::ReadContent,
        Self::Enumerate,
        Self::WriteContent,
        Self::CreateDir,
        Self::SetPermissions,
        Self::Symlink,
        Self::RemoveFile,
        Self::RemoveDir,
        Self::Rename,
    ];

    pub fn action(self) -> Action {
        match self {
            Self::ReadContent | Self::Enumerate => Action::FsRead,
            Self::WriteContent | Self::CreateDir | Self::SetPermissions | Self::Symlink => Action::FsWrite,
            Self::RemoveFile | Self::RemoveDir => Action::FsDelete,
            Self::Rename => Action::FsMove,
        }
    }

    pub fn changes(self) -> bool {
        self.action() != Action::FsRead
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::ReadContent => "read_content",
            Self::Enumerate => "enumerate",
            Self::WriteContent => "write_content",
            Self::CreateDir => "create_dir",
            Self::SetPermissions => "set_permissions",
            Self::Symlink => "symlink",
            Self::RemoveFile => "remove_file",
            Self::RemoveDir => "remove_dir",
            Self::Rename => "rename",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Kind {
    Request,
    Granted,
    Response,
    Error,
    /// A question about a request that is not being made. No rule can match it and it is not kept.
    #[serde(skip)]
    Probe,
}

impl Kind {
    pub const LOGGED: [Self; 4] = [Self::Request, Self::Granted, Self::Response, Self::Error];

    pub fn name(self) -> &'static str {
        match self {
            Self::Request => "request",
            Self::Granted => "granted",
            Self::Response => "response",
            Self::Error => "error",
            Self::Probe => "probe",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum Value {
    Bool(bool),
    Int(i64),
    /// A string, or the id of an `operation` or a `result`.
    Text(Cow<'static, str>),
    /// A set of strings, or the names of the labels that hold.
    Set(Vec<String>),
    /// Only a tool's arguments and results have these three.
    Fraction(Fraction),
    List(Vec<Value>),
    Record(BTreeMap<String, Value>),
}

/// A number that is not whole, in millionths.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "f64", try_from = "f64")]
pub(crate) struct Fraction(pub i64);

impl Fraction {
    pub const UNITS: i64 = 1_000_000;

    /// However little it is off a whole number, it stays on its side of that.
    pub fn new(number: f64) -> Option<Self> {
        let below = Some(number.floor()).filter(|below| below.abs() < 1e12)?;
        let part = ((number - below) * Self::UNITS as f64).round() as i64;
        Some(Self(below as i64 * Self::UNITS + part.clamp(1, Self::UNITS - 1)))
    }

    pub fn rounded_up(self) -> i64 {
        self.0.div_euclid(Self::UNITS) + 1
    }
}

impl From<Fraction> for f64 {
    fn from(fraction: Fraction) -> Self {
        fraction.0 as f64 / Fraction::UNITS as f64
    }
}

impl TryFrom<f64> for Fraction {
    type Error = &'static str;

    fn try_from(number: f64) -> Result<Self, Self::Error> {
        Self::new(number).ok_or("the number is too large")
    }
}

impl Value {
    pub fn text(text: impl Into<String>) -> Self {
        Self::Text(text.into().into())
    }

    pub fn count(count: u64) -> Self {
        Self::Int(count.try_into().unwrap_or(i64::MAX))
    }

    pub fn has_fraction(&self) -> bool {
        match self {
            Self::Fraction(_) => true,
            Self::List(items) => items.iter().any(Self::has_fraction),
            Self::Record(members) => members.values().any(Self::has_fraction),
            _ => false,
        }
    }

    pub fn as_int(&self) -> Option<i64> {
        if let Self::Int(number) = self { Some(*number) } else { None }
    }

    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::Text(text) => Some(text),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Fields(Vec<(Cow<'static, str>, Value)>);

impl Fields {
    pub fn new(fields: impl IntoIterator<Item = (&'static str, Value)>) -> Self {
        // Room for what the log adds, so that a decision allocates this once.
        let fields = fields.into_iter();
        let mut all = Vec::with_capacity(fields.size_hint().0 + 3);
        all.extend(fields.map(|(name, value)| (name.into(), value)));
        Self(all)
    }

    /// The members of a record.
    pub fn of(record: Value) -> Self {
        let Value::Record(members) = record else { return Self::default() };
        Self(members.into_iter().map(|(name, value)| (name.into(), value)).collect())
    }

    /// By a path such as `options.force`.
    pub fn at(&self, path: &str) -> Option<&Value> {
        let mut names = path.split('.');
        let first = self.get(names.next()?)?;
        names.try_fold(
            first,
            |value, name| if let Value::Record(members) = value { members.get(name) } else { None },
        )
    }

    pub fn set(&mut self, name: &'static str, value: Value) {
        match self.0.iter_mut().find(|(own, _)| own == name) {
            Some((_, slot)) => *slot = value,
            None => self.0.push((name.into(), value)),
        }
    }

    pub fn set_text(&mut self, name: &'static str, text: Option<impl Into<String>>) {
        if let Some(text) = text {
            self.set(name, Value::text(text));
        }
    }

    pub fn get(&self, name: &str) -> Option<&Value> {
        self.iter().find_map(|(own, value)| (own == name).then_some(value))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.0.iter().map(|(name, value)| (name.as_ref(), value))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// What a request with this input is about, for a person to read.
    pub fn subject(&self, action: Action) -> String {
        let text = |name| self.get(name).and_then(Value::as_str).unwrap_or_default();
        match (action, self.get("args")) {
            (Action::Tool(_), _) => serde_json::to_string(self).unwrap_or_default(),
            (Action::McpCall, _) => {
                let item =
                    ["tool", "prompt", "uri", "method"].map(text).into_iter().find(|item| !item.is_empty());
                format!("{}/{}", text("server"), item.unwrap_or_default())
            }
            (_, Some(Value::Set(args))) => [&[text("program").to_owned()], &args[..]].concat().join(" "),
            _ if action.is_file() => text("path").into(),
            _ => format!(
                "{}:{}{}",
                text("host"),
                self.get("port").and_then(Value::as_int).unwrap_or(0),
                text("path")
            ),
        }
    }

    pub fn is_labelled(&self) -> bool {
        matches!(self.get("labels"), Some(Value::Set(held)) if !held.is_empty())
    }

    pub fn has_label(&self, label: &str) -> bool {
        matches!(self.get("labels"), Some(Value::Set(held)) if held.iter().any(|own| own == label))
    }
}

impl Serialize for Fields {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

impl<'de> Deserialize<'de> for Fields {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self(BTreeMap::deserialize(deserializer)?.into_iter().collect()))
    }
}

/// One entry of the log. Its JSON form is the format of the history.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Event {
    /// By the box's [clock](crate::clock).
    pub time: i64,
    pub kind: Kind,
    pub action: Action,
    /// The time of the request that this event belongs to, which no other request shares.
    pub request: i64,
    pub input: Fields,
    #[serde(default, skip_serializing_if = "Fields::is_empty")]
    pub output: Fields,
}

impl Event {
    /// Whether its action has an outcome that others could wait for.
    pub fn responds(&self) -> bool {
        match self.action {
            // A program's comes at its exit, which its own children cannot wait for.
            Action::ShellExec | Action::ShellSpawn => false,
            Action::NetConnect => self.input.get("ip").is_some(),
            Action::McpCall => ["tool", "prompt", "uri"].iter().any(|item| self.input.get(item).is_some()),
            _ => true,
        }
    }

    /// Whether it stands for a message that was sent, or may have been, and whose reply was never seen.
    pub fn is_unanswered(&self) -> bool {
        let unknown = |reply: &Value| reply.as_str() == Some("indeterminate");
        self.kind == Kind::Response
            && self.action.is_message()
            && (self.output.is_empty() || self.output.get("reply").is_some_and(unknown))
    }
}

/// What the configuration says about a request, apart from the policy.
#[derive(Clone, Debug)]
pub enum Standing {
    Undecided,
    /// Counts as a permit with this id.
    Granted(&'static str),
    /// Counts as a forbid.
    Refused(Reason),
}

/// How a permitted action ended.
#[derive(Clone, Copy, Debug)]
pub enum Outcome {
    /// It happened, or may have, and there is nothing more to say.
    Happened,
    Completed,
    DescriptorIssued,
    /// An HTTP status or an exit status.
    Status(i64),
    /// It certainly did not happen.
    Failed,
}

impl Outcome {
    pub(crate) fn event(self, action: Action) -> (Kind, Fields) {
        let result = |id: &'static str| Some(("result", Value::Text(id.into())));
        let output = match self {
            Self::Failed => return (Kind::Error, Fields::default()),
            Self::Completed => result("completed"),
            Self::DescriptorIssued => result("descriptor_issued"),
            Self::Status(status) => Some(("status", Value::Int(status))),
            Self::Happened => match action {
                Action::ShellExec | Action::ShellSpawn => Some(("status", Value::Int(-1))),
                Action::Tool(_) => Some(("reply", Value::Text("indeterminate".into()))),
                action if action.is_file() => result("indeterminate"),
                _ => None,
            },
        };
        (Kind::Response, output.map_or_else(Fields::default, |field| Fields::new([field])))
    }
}

/// An owned, canonical description of something that a sandbox wants to do.
#[derive(Clone, Debug)]
pub struct Request {
    pub(crate) action: Action,
    pub(crate) subject: String,
    pub(crate) input: Fields,
    pub(crate) standing: Standing,
    /// Whether a permit goes unrecorded. A denial never does.
    pub(crate) quiet: bool,
    /// Whether it stands for every request that a tunnel could carry.
    pub(crate) unseen: bool,
    /// Whether its input could not be read, so that no rule is asked.
    pub(crate) unreadable: bool,
    /// Without these, a question is a denial.
    pub(crate) answers: Option<Answers>,
    /// What the box itself would have a person asked, if the request is otherwise permitted.
    pub(crate) questions: Vec<Reason>,
    pub(crate) process: Option<crate::launch::Process>,
    pub(crate) correlation: Option<Box<Correlation>>,
}

/// The sender's own names for a request, which are recorded and which no rule sees.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Correlation {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub traceparent: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tracestate: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub jsonrpc_id: Option<String>,
}

#[derive(Clone, Copy)]
pub struct HttpRequest<'a> {
    pub host: &'a Host,
    pub port: u16,
    pub method: &'a str,
    pub path: &'a str,
    pub query: &'a str,
    pub body_bytes: u64,
    pub intercepted: bool,
}

impl Request {
    pub(crate) fn new(action: Action, subject: String, input: Fields) -> Self {
        Self {
            action,
            subject,
            input,
            standing: Standing::Undecided,
            quiet: false,
            unseen: false,
            unreadable: false,
            answers: None,
            questions: Vec::new(),
            process: None,
            correlation: None,
        }
    }

    pub(crate) fn file(operation: FileOperation, path: String, labels: Vec<String>) -> Self {
        let input = Fields::new([
            ("path", Value::text(&path)),
            ("operation", Value::Text(operation.name().into())),
            ("labels", Value::Set(labels)),
        ]);
        Self::new(operation.action(), path, input)
    }

    /// `addresses` is empty before the lookup; an IPv6 address may be followed by the IPv4 one in it.
    pub fn connect(host: &Host, port: u16, addresses: &[IpAddr]) -> Self {
        let mut input =
            Fields::new([("host", Value::text(host.as_str())), ("port", Value::Int(port.into()))]);
        input.set_text("ip", addresses.first().map(IpAddr::to_string));
        for address in addresses {
            let family = if address.is_ipv4() { "ip4" } else { "ip6" };
            input.set(family, Value::text(address.to_string()));
        }
        Self::new(Action::NetConnect, host.with_port(port), input)
    }

    pub fn http(request: &HttpRequest<'_>) -> Self {
        let mut this = Self { action: Action::HttpRequest, ..Self::websocket(request) };
        this.input.set("body_bytes", Value::count(request.body_bytes));
        this
    }

    pub fn websocket(request: &HttpRequest<'_>) -> Self {
        let input = Fields::new([
            ("host", Value::text(request.host.as_str())),
            ("port", Value::Int(request.port.into())),
            ("method", Value::text(request.method)),
            ("path", Value::text(request.path)),
            ("query", Value::text(request.query)),
            ("intercepted", Value::Bool(request.intercepted)),
        ]);
        Self::new(Action::WebSocketConnect, request.host.with_port(request.port) + request.path, input)
    }

    /// Whatever requests a tunnel could carry. Only rules that do not tell them apart decide it.
    pub fn unseen_http(host: &Host, port: u16) -> Self {
        let blank =
            HttpRequest { host, port, method: "", path: "", query: "", body_bytes: 0, intercepted: false };
        Self { unseen: true, ..Self::http(&blank) }
    }

    /// `item` is the `tool`, `prompt` or `uri` field and its value, for the methods that have one.
    pub fn mcp(server: &str, method: &str, item: Option<(&'static str, &str)>) -> Self {
        let mut input = Fields::new([("server", Value::text(server)), ("method", Value::text(method))]);
        if let Some((field, value)) = item {
            input.set(field, Value::text(value));
        }
        let subject = format!("{server}/{}", item.map_or(method, |(_, value)| value));
        Self::new(Action::McpCall, subject, input)
    }

    pub fn action(&self) -> Action {
        self.action
    }

    pub fn with_correlation(self, correlation: Option<Correlation>) -> Self {
        Self { correlation: correlation.map(Box::new), ..self }
    }

    pub fn with_answers(self, answers: Option<&Answers>) -> Self {
        Self { answers: answers.cloned(), ..self }
    }

    pub fn answers(&self) -> Option<&Answers> {
        self.answers.as_ref()
    }

    pub fn with_question(mut self, question: Reason) -> Self {
        self.questions.push(question);
        Self { quiet: false, ..self }
    }

    pub fn has_question(&self) -> bool {
        !self.questions.is_empty()
    }

    pub fn with_standing(self, standing: Standing) -> Self {
        Self { standing, ..self }
    }
}
