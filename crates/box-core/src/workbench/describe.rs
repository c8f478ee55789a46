//! A request as a person writes it down: an action, and those of its fields that matter.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use crate::LoadError;
use crate::config::{Caller, search};
use crate::event::{Action, Fields, FileOperation, Value};
use crate::host::Host;
use crate::paths::{expand, resolve_existing, spell};
use crate::source::Mistake;

/// Its fields are spelled as a rule sees them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Description {
    #[serde(deserialize_with = "bounded")]
    pub(super) action: Action,
    pub(super) input: Fields,
    /// Whether its path names something of the host's, where a sandbox has scratch space of its own.
    pub(super) on_host: bool,
}

/// A tool's name is kept for good, and a sandbox can send any.
fn bounded<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Action, D::Error> {
    use serde::de::Error;
    static ASKED: parking_lot::Mutex<Vec<String>> = parking_lot::Mutex::new(Vec::new());
    let (name, mut asked) = (String::deserialize(from)?, ASKED.lock());
    if name.contains("::") && !asked.contains(&name) {
        if name.len() > 512 || asked.len() == 1024 {
            return Err(D::Error::custom("a tool's name is too long, or too many have been asked about"));
        }
        asked.push(name.clone());
    }
    name.try_into().map_err(D::Error::custom)
}

/// The fields that have not been used yet.
struct Given<'a> {
    fields: BTreeMap<String, Json>,
    used: Vec<&'static str>,
    input: Fields,
    base: &'a Path,
    home: &'a Path,
}

fn wrong(name: &str, wanted: &str) -> Mistake {
    Mistake::new(format!("`{name}` must be {wanted}"), "docs/policy.md lists each action's fields")
}

impl Given<'_> {
    fn take(&mut self, name: &'static str) -> Option<Json> {
        self.used.push(name);
        self.fields.remove(name)
    }

    fn text(&mut self, name: &'static str) -> Option<String> {
        self.take(name).map(|value| value.as_str().map_or_else(|| value.to_string(), String::from))
    }

    fn required(&mut self, name: &'static str) -> Result<String, Mistake> {
        self.text(name).ok_or_else(|| wrong(name, "given"))
    }

    fn parsed<T: std::str::FromStr>(
        &mut self,
        name: &'static str,
        wanted: &str,
    ) -> Result<Option<T>, Mistake> {
        self.text(name).map(|text| text.parse().map_err(|_| wrong(name, wanted))).transpose()
    }

    fn copy(&mut self, name: &'static str, default: Option<&str>) {
        let text = self.text(name).or(default.map(String::from));
        self.input.set_text(name, text);
    }

    fn flag(&mut self, name: &'static str, default: Option<bool>) -> Result<(), Mistake> {
        let flag = self.parsed(name, "true or false")?.or(default);
        flag.into_iter().for_each(|flag| self.input.set(name, Value::Bool(flag)));
        Ok(())
    }

    fn set_path(&mut self, name: &'static str, path: impl AsRef<Path>) -> bool {
        let real = resolve_existing(&expand(path, self.base, self.home));
        self.input.set(name, Value::text(spell(&real, self.home)));
        real.exists()
    }

    fn file(&mut self, action: Action) -> Result<bool, Mistake> {
        let operations =
            || FileOperation::ALL.into_iter().filter(|own| own.action() == action).map(FileOperation::name);
        let named = self.text("operation");
        let operation = operations().find(|own| named.as_ref().is_none_or(|named| named == own));
        let operation = operation.ok_or_else(|| {
            wrong("operation", &format!("one of: {}", Vec::from_iter(operations()).join(", ")))
        })?;
        self.input.set("operation", Value::Text(operation.into()));
        self.used.push("labels.NAME");
        let labels = self.fields.extract_if(.., |name, _| name.starts_with("labels."));
        let held = labels
            .filter(|(_, holds)| *holds == true || *holds == "true")
            .map(|(name, _)| name["labels.".len()..].into());
        self.input.set("labels", Value::Set(held.collect()));
        let path = self.required("path")?;
        let whole = expand(&path, self.base, self.home);
        // A link itself is deleted or moved.
        let Some((directory, name)) = whole
            .parent()
            .zip(whole.file_name())
            .filter(|_| matches!(action, Action::FsDelete | Action::FsMove))
        else {
            return Ok(self.set_path("path", path));
        };
        self.input.set("path", Value::text(spell(&resolve_existing(directory).join(name), self.home)));
        Ok(whole.symlink_metadata().is_ok())
    }

    fn launch(&mut self, caller: &Caller) -> Result<bool, Mistake> {
        let split = |name, text: &str| {
            shlex::split(text).ok_or_else(|| wrong(name, "words with their quotes closed"))
        };
        let command =
            self.text("command").map(|text| split("command", &text)).transpose()?.unwrap_or_default();
        let args = match self.take("args") {
            Some(Json::String(text)) if !text.starts_with('[') => Some(split("args", &text)?),
            Some(Json::String(text)) => {
                Some(serde_json::from_str(&text).map_err(|_| wrong("args", "a list of strings"))?)
            }
            list => list
                .map(serde_json::from_value)
                .transpose()
                .map_err(|_| wrong("args", "a list of strings"))?,
        };
        let mut leading: Vec<_> =
            ["subcommand", "arg1", "arg2"].into_iter().filter_map(|name| self.text(name)).collect();
        leading.dedup();
        let args = args.or(command.get(1..).map(Vec::from)).unwrap_or(leading);
        let path = self.text("program_path");
        let written = self
            .text("program")
            .or(command.first().cloned())
            .or(path.clone())
            .ok_or_else(|| wrong("program", "given"))?;
        let found = || search(written.as_ref(), caller.search_path()).next();
        let path = path
            .map(Into::into)
            .or_else(found)
            .unwrap_or_else(|| Path::new(if written.contains('/') { "" } else { "/usr/bin" }).join(&written));
        let on_host = self.set_path("program_path", path);
        self.input.set_text("program", written.rsplit('/').next());
        self.input.set("args", Value::Set(args));
        let cwd = self.text("cwd").unwrap_or_default();
        self.set_path("cwd", cwd);
        self.flag("writable", None).map(|()| on_host)
    }

    /// Fills in the fields that a URL stands for.
    fn url(&mut self, url: &str) -> Result<(), Mistake> {
        let (scheme, rest) =
            url.split_once("://").ok_or_else(|| wrong("url", "like https://example.com/path"))?;
        let rest = rest.split('#').next().unwrap_or_default();
        let (place, target) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
        let (place, (path, query)) =
            (place.rsplit('@').next().unwrap_or_default(), target.split_once('?').unwrap_or((target, "")));
        let encrypted = !matches!(scheme, "http" | "ws");
        let (host, port) = place
            .rsplit_once(':')
            .filter(|_| !place.ends_with(']'))
            .unwrap_or((place, if encrypted { "443" } else { "80" }));
        let path = if path.is_empty() { "/" } else { path };
        for (name, value) in [
            ("host", host),
            ("port", port),
            ("path", path),
            ("query", query),
            ("intercepted", &encrypted.to_string()),
        ] {
            self.fields.entry(name.into()).or_insert(value.into());
        }
        Ok(())
    }

    fn network(&mut self, action: Action) -> Result<(), Mistake> {
        if let Some(url) = self.text("url") {
            self.url(&url)?;
            self.fields.retain(|name, _| {
                action != Action::NetConnect || !["path", "query", "intercepted"].contains(&name.as_str())
            });
        }
        let host =
            Host::parse(&self.required("host")?).ok_or_else(|| wrong("host", "a name or an address"))?;
        self.input.set_text("host", Some(host.as_str()));
        let port: Option<u16> = self.parsed("port", "a port")?;
        self.input.set("port", Value::Int(port.unwrap_or(443).into()));
        if action == Action::NetConnect {
            for name in ["ip", "ip4", "ip6"] {
                let address: Option<std::net::IpAddr> = self.parsed(name, "an address")?;
                self.input.set_text("ip", address.map(|address| address.to_string()));
            }
            return Ok(());
        }
        [("method", "GET"), ("path", "/"), ("query", "")]
            .into_iter()
            .for_each(|(name, default)| self.copy(name, Some(default)));
        let path = crate::url::canonical(self.input.get("path").and_then(Value::as_str).unwrap_or_default());
        self.input.set_text(
            "path",
            Some(path.map_err(|why| {
                Mistake::new(format!("the gateway would refuse it: {why}"), "correct the path")
            })?),
        );
        let size = self.parsed("body_bytes", "a number")?;
        self.input.set("body_bytes", Value::count(size.unwrap_or(0)));
        self.flag("intercepted", Some(true))
    }

    fn mcp(&mut self) -> Result<(), Mistake> {
        let server = self.required("server")?;
        self.input.set_text("server", Some(server));
        let items = [("tool", "tools/call"), ("prompt", "prompts/get"), ("uri", "resources/read")];
        items.into_iter().for_each(|(item, _)| self.copy(item, None));
        self.copy(
            "method",
            items.into_iter().find(|(item, _)| self.input.get(item).is_some()).map(|(_, method)| method),
        );
        self.input
            .get("method")
            .map(drop)
            .ok_or_else(|| wrong("tool", "given, or `prompt`, `uri` or `method`"))
    }
}

impl Description {
    /// From the command line's `FIELD=VALUE` words. Paths may be relative to the working directory.
    pub fn from_words(action: &str, words: &[String], caller: &Caller) -> Result<Self, LoadError> {
        let is_tool = action.contains("::") && !action.starts_with("Box::");
        let mut fields = BTreeMap::new();
        for word in words {
            let (name, text) = word
                .split_once('=')
                .ok_or_else(|| LoadError::about(word, "it has no `=`", "write FIELD=VALUE"))?;
            let typed = serde_json::from_str(text).ok().filter(|_| is_tool);
            fields.insert(
                name.trim_start_matches("context.").trim_start_matches("input.").into(),
                typed.unwrap_or(Json::from(text)),
            );
        }
        Self::new(action, fields, &caller.cwd, &caller.home()?.real, caller)
            .map_err(|mistake| mistake.about(action))
    }

    pub(super) fn new(
        action: &str,
        mut fields: BTreeMap<String, Json>,
        base: &Path,
        home: &Path,
        caller: &Caller,
    ) -> Result<Self, Mistake> {
        let action =
            Action::try_from(action.replace("::Action::", "::").replace('"', "")).map_err(|cause| {
                Mistake::new(
                    cause,
                    format!("use SERVER::TOOL, or one of: {}", Action::ALL.map(Action::name).join(", ")),
                )
            })?;
        if action.is_tool() {
            let arguments = serde_json::from_value(Json::from_iter(fields))
                .map_err(|_| wrong("input", "free of nulls"))?;
            return Ok(Self { action, input: arguments, on_host: false });
        }
        if let Some(Json::Object(labels)) = fields.remove("labels") {
            fields.extend(labels.into_iter().map(|(name, holds)| (format!("labels.{name}"), holds)));
        }
        let (mut given, mut on_host) =
            (Given { fields, used: Vec::new(), input: Fields::default(), base, home }, false);
        match action {
            Action::ShellExec | Action::ShellSpawn => on_host = given.launch(caller)?,
            Action::McpCall => given.mcp()?,
            _ if action.is_file() => on_host = given.file(action)?,
            _ => given.network(action)?,
        }
        ["source", "run"].into_iter().for_each(|name| given.copy(name, None));
        match given.fields.keys().next() {
            Some(name) => Err(Mistake::new(
                format!("it takes no field `{name}`"),
                format!("use these: {}", given.used.join(", ")),
            )),
            None => Ok(Self { action, input: given.input, on_host }),
        }
    }

    pub(super) fn text(&self, name: &str) -> Option<&str> {
        self.input.get(name)?.as_str()
    }

    /// Which sandbox asks.
    pub fn source(&self) -> &str {
        self.text("source").filter(|_| !self.action.is_tool()).unwrap_or("agent")
    }
}
