//! A tool as an action of its own, with its arguments as `context.input`.

use parking_lot::Mutex;
use serde_json::Value as Json;

use super::Type;
use crate::event::{Action, Fields, Kind, Value};
use crate::policy::Policy;
use crate::{Denial, Permit, Reason, Request, Standing};

/// `NAMESPACE::Action::"NAME"`. There is one for each that a policy, or its history, has named.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct ToolAction {
    pub(crate) namespace: String,
    pub(crate) name: String,
    /// As the records have it.
    pub(crate) shown: String,
}

impl ToolAction {
    pub(crate) fn named(namespace: &str, name: &str) -> &'static Self {
        static ALL: Mutex<Vec<&ToolAction>> = Mutex::new(Vec::new());
        let mut all = ALL.lock();
        all.iter().copied().find(|own| own.namespace == namespace && own.name == name).unwrap_or_else(|| {
            let shown = format!("{namespace}::{name}");
            let new = Box::leak(Box::new(Self { namespace: namespace.into(), name: name.into(), shown }));
            all.push(new);
            new
        })
    }
}

/// The namespace of a server's tools.
pub fn namespace_of(server: &str) -> String {
    let name = server.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
    if name.starts_with(|c: char| c.is_ascii_digit()) { format!("_{name}") } else { name }
}

/// What the policy needs of the calls to one tool. Only what its rules use is read, recorded or remembered.
pub struct ToolRules {
    action: Action,
    subject: String,
    input: Type,
    structured: Type,
}

impl ToolRules {
    /// `None` if no rule names the tool. An error if one does not fit its definition.
    /// `definition` gives that of any of the server's tools.
    pub fn new<'a>(
        policy: &Policy,
        server: &str,
        name: &str,
        definition: &dyn Fn(&str) -> Option<&'a Json>,
    ) -> Result<Option<Self>, Reason> {
        let (Some(tool), Some(own)) = (policy.tool(server, name), definition(name)) else { return Ok(None) };
        policy.check_tool(tool, definition).map_err(|error| {
            Reason::new(
                "schema",
                format!(
                    "A rule does not fit this tool's schema, so it cannot be enforced: {}",
                    error.summary()
                ),
            )
        })?;
        let action = Action::Tool(tool);
        Ok(Some(Self {
            action,
            subject: format!("{server}/{name}"),
            input: Type::of(&own["inputSchema"]).keeping(|field| policy.uses_argument(action, field)),
            structured: Type::of(&own["outputSchema"]).keeping(|field| policy.uses_result(action, field)),
        }))
    }

    /// Only a forbid denies it. `arguments` is JSON.
    pub fn request(&self, arguments: Option<&str>) -> Request {
        let read = || {
            let given = match arguments.filter(|_| self.input != Type::Record(Default::default())) {
                Some(text) => tree(text)?,
                None => Json::Object(Default::default()),
            };
            self.input.value(&given).map_err(|misfit| misfit.to_string())
        };
        let request = |input| Request::new(self.action, self.subject.clone(), input);
        match read() {
            Ok(value) => request(Fields::of(value)).with_standing(Standing::Granted("mcp:call")),
            Err(fault) => {
                let why =
                    format!("A rule needs this tool's arguments, and they do not fit its schema: {fault}.");
                Request { unreadable: true, ..request(Fields::default()) }
                    .with_standing(Standing::Refused(Reason::new("schema", why)))
            }
        }
    }

    pub fn is_always_forbidden(&self, policy: &Policy) -> bool {
        policy.always_forbids(&Request::new(self.action, String::new(), Fields::default()))
    }

    /// `reply` is `result`, `tool_error`, `protocol_error`, `cancelled` or `indeterminate`.
    pub fn finish(
        &self,
        permit: Permit,
        reply: &'static str,
        structured: Option<&str>,
    ) -> Result<(), Denial> {
        let mut output = Fields::new([("reply", Value::Text(reply.into()))]);
        let Some(text) = structured.filter(|_| self.structured != Type::Record(Default::default())) else {
            return permit.finish_with(Kind::Response, output);
        };
        match tree(text).ok().and_then(|json| self.structured.value(&json).ok()) {
            Some(value) => {
                output.set("structured", value);
                permit.finish_with(Kind::Response, output)
            }
            // A rule would miss what the client is about to read.
            None => permit.finish_with(Kind::Response, output).and(Err(Denial::fault(
                self.subject.clone(),
                "a rule needs this tool's result, and it does not fit its schema",
            ))),
        }
    }
}

/// Each value in a tree takes about a hundred bytes, however short it is written, so their number is limited.
fn tree(text: &str) -> Result<Json, String> {
    const MAX_VALUES: usize = 500_000;
    let (mut quoted, mut escaped) = (false, false);
    let starts_value = |&byte: &u8| {
        quoted ^= byte == b'"' && !escaped;
        escaped = byte == b'\\' && !escaped;
        !quoted && matches!(byte, b',' | b'[' | b'{')
    };
    if text.len() > MAX_VALUES && text.bytes().filter(starts_value).count() > MAX_VALUES {
        return Err("they have more than 500,000 values".into());
    }
    serde_json::from_str(text).map_err(|error| error.to_string())
}
