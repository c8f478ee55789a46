//! What is put to a person, and the rules that an answer could become.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Reach;
use crate::Reason;
use crate::denial::Witness;
use crate::event::{Action, Event, Fields, Kind, Value};
use crate::text::{printable, random_hex};
use crate::workbench::{beginning, quoted};

/// The id of the question about what no rule covers.
pub(crate) const UNMATCHED: &str = "unmatched";

/// A request that only lacks an answer.
#[derive(Clone, Debug)]
pub(crate) struct Asked {
    pub request: Event,
    pub rules: Vec<Reason>,
    /// Whether one of them is never left to the reviewer.
    pub human: bool,
    /// Whether one of them is a layer's.
    pub binds: bool,
}

/// What an enforcement point knows of a request, beyond what rules see.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Context {
    /// Who wants it.
    pub program: Option<String>,
    /// A call's arguments, or what would be put in a file.
    pub arguments: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Question {
    pub id: String,
    pub time: Timestamp,
    pub run: String,
    pub source: String,
    pub(crate) action: Action,
    pub subject: String,
    pub(crate) input: Fields,
    #[serde(flatten)]
    pub context: Context,
    pub(crate) rules: Vec<Reason>,
    pub human: bool,
    pub(crate) because: Vec<Witness>,
    /// Why the reviewer has passed it on.
    pub review: Option<String>,
    /// How many identical requests it stands for.
    pub waiting: usize,
}

/// Everything that tells this request from another.
fn subject(Event { action, input, .. }: &Event) -> String {
    let text = |name| input.get(name).and_then(Value::as_str).unwrap_or_default();
    match (action, input.get("args")) {
        (Action::ShellSpawn, Some(Value::Set(args))) => {
            let words = [text("program_path")].into_iter().chain(args.iter().map(String::as_str));
            format!("{}  (in {})", shlex::try_join(words).unwrap_or_default(), text("cwd"))
        }
        (Action::HttpRequest | Action::WebSocketConnect, _) => {
            let query =
                Some(text("query")).filter(|query| !query.is_empty()).map(|query| format!("?{query}"));
            let size = input
                .get("body_bytes")
                .and_then(Value::as_int)
                .filter(|&size| size > 0)
                .map(|size| format!("  ({size} bytes)"));
            format!(
                "{} {}{}{}",
                text("method"),
                input.subject(*action),
                query.unwrap_or_default(),
                size.unwrap_or_default()
            )
        }
        _ if action.is_file() => format!("{}  ({})", text("path"), text("operation")),
        _ => input.subject(*action),
    }
}

impl Question {
    pub(crate) fn new(
        asked: &Asked,
        run: &str,
        source: &str,
        context: Context,
        because: Vec<Witness>,
    ) -> Self {
        let Asked { request, rules, human, .. } = asked.clone();
        let (id, time, run, source, subject) =
            (random_hex(4), Timestamp::now(), run.into(), source.into(), subject(&request));
        let Event { action, input, .. } = request;
        Self {
            id,
            time,
            run,
            source,
            action,
            subject,
            input,
            context,
            rules,
            human,
            because,
            review: None,
            waiting: 0,
        }
    }

    pub(super) fn request(&self) -> Event {
        Event {
            time: 0,
            kind: Kind::Probe,
            action: self.action,
            request: 0,
            input: self.input.clone(),
            output: Fields::default(),
        }
    }

    /// The actions and the test of a rule with this reach, and that in words.
    pub(super) fn cover(&self, reach: Reach) -> (Vec<Action>, String, String) {
        let text = |name| self.input.get(name).and_then(Value::as_str).unwrap_or_default();
        let literal = |name: &str| match self.input.get(name)? {
            Value::Text(text) => Some(quoted(text)),
            value @ (Value::Int(_) | Value::Bool(_)) => serde_json::to_string(value).ok(),
            _ => None,
        };
        let argument = |name: &str| {
            Some(format!("context.input has {0} && context.input[{0}] == {1}", quoted(name), literal(name)?))
        };
        let test = |name: &&str| {
            let optional = ["subcommand", "tool", "prompt", "uri"]
                .contains(name)
                .then(|| format!("context.input has {name} && "));
            Some(format!("{}context.input.{name} == {}", optional.unwrap_or_default(), literal(name)?))
        };
        let plain = |names: &[&str]| names.iter().filter_map(test).collect::<Vec<_>>();
        let directory = |name| text(name).rfind('/').map_or("", |end| &text(name)[..=end]);
        let mut actions = vec![self.action];
        let (tests, words) = match (self.action, reach) {
            (Action::Tool(_), Reach::All) => (vec!["true".into()], "any call to this tool".into()),
            (Action::Tool(_), _) if self.input.iter().all(|(name, _)| argument(name).is_some()) => (
                self.input.iter().filter_map(|(name, _)| argument(name)).chain(["true".into()]).collect(),
                format!("calls with {}", self.subject),
            ),
            // No rule can say that a list or a fraction is just this one.
            (Action::Tool(_), _) => (vec!["false".into()], "nothing more".into()),
            (Action::ShellSpawn, Reach::Exact) => {
                (plain(&["program_path", "command"]), "this command".into())
            }
            (Action::ShellSpawn, Reach::Prefix) => (
                plain(&["program_path", "subcommand"]),
                format!("{} {} …", text("program"), text("subcommand")),
            ),
            (Action::ShellSpawn, Reach::All) => {
                (plain(&["program_path"]), format!("any use of {}", text("program_path")))
            }
            (Action::McpCall, Reach::All) => {
                (plain(&["server"]), format!("anything on the server {}", text("server")))
            }
            (Action::McpCall, Reach::Prefix) if !directory("uri").is_empty() => (
                [
                    plain(&["server", "method"]),
                    vec![format!("context.input has uri && {}", beginning("uri", directory("uri")))],
                ]
                .concat(),
                format!("{}*", directory("uri")),
            ),
            (Action::McpCall, _) => (
                plain(&["server", "method", "tool", "prompt", "uri"]),
                format!("{}, with any arguments", self.subject),
            ),
            (action, Reach::All) if action.is_traffic() => {
                actions = Action::ALL.into_iter().filter(|own| own.is_traffic()).collect();
                (plain(&["host"]), format!("anything on {}", text("host")))
            }
            (Action::NetConnect, _) => (plain(&["host", "port"]), self.subject.clone()),
            (action, Reach::Exact) if action.is_traffic() => {
                (plain(&["host", "port", "method", "path", "query"]), "this method and URL".into())
            }
            (action, Reach::Prefix) if action.is_traffic() => (
                [plain(&["host", "port", "method"]), vec![beginning("path", directory("path"))]].concat(),
                format!("{} {}{}*", text("method"), text("host"), directory("path")),
            ),
            (_, Reach::Exact) => (plain(&["path"]), text("path").into()),
            (_, Reach::Prefix) => {
                (vec![beginning("path", directory("path"))], format!("{}*", directory("path")))
            }
            (_, Reach::All) => (Vec::new(), format!("any {} that this rule asks about", self.action.name())),
        };
        let own = if self.action.is_tool() { Vec::new() } else { plain(&["source"]) };
        (actions, [own, tests].concat().join("\n    && "), words)
    }

    /// What a rule with this reach would cover, made harmless.
    pub fn covers(&self, reach: Reach) -> String {
        printable(&self.cover(reach).2).into()
    }

    /// For a person to read, made harmless. The request itself comes last, since it can be of any length.
    pub fn lines(&self) -> Vec<String> {
        let program =
            self.context.program.as_ref().map(|program| format!("{program}, in ")).unwrap_or_default();
        let others =
            if self.waiting > 1 { format!(", {} times at once", self.waiting) } else { String::new() };
        let mut lines = vec![format!("by       {program}{} of run {}{others}", self.source, self.run)];
        lines.extend(self.rules.iter().map(|Reason { id, description }| {
            format!("rule     {id}: {}", description.as_deref().unwrap_or("it asks first"))
        }));
        lines.extend(self.because.iter().map(|Witness { time, event, subject, .. }| {
            format!("after    {time:.0}  {event}  {}", crate::text::clip(subject, 200))
        }));
        lines.extend(self.review.iter().map(|reason| format!("review   unsure: {reason}")));
        lines.push(format!("request  {}  {}", self.action.name(), self.subject));
        let arguments = self.context.arguments.iter().flat_map(|arguments| arguments.split('\n'));
        lines.extend(arguments.map(|line| format!("with     {line}")));
        lines.iter().map(|line| printable(line).into()).collect()
    }
}

impl std::fmt::Display for Question {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}  since {:.0}\n  {}", self.id, self.time, self.lines().join("\n  "))
    }
}
