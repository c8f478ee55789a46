//! One entry of a client's `mcpServers`, as tables of `box.toml`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use box_core::config::script_of;
use box_core::host::{HOST_LOOPBACK, after_loopback};
use box_core::paths::{expand, is_system, resolve_existing, too_broad};
use box_core::secrecy::{is_secret, secret_in};
use serde::Deserialize;
use toml::{Table, Value, toml};

/// Variables whose secret is for one service, so that the server can be given a placeholder: each with
/// that service's host and the header that it takes.
const SERVICES: [(&str, &str, &str); 11] = [
    ("ANTHROPIC_API_KEY", "api.anthropic.com", "x-api-key"),
    ("BRAVE_API_KEY", "api.search.brave.com", "X-Subscription-Token"),
    ("EXA_API_KEY", "api.exa.ai", "x-api-key"),
    ("FIGMA_API_KEY", "api.figma.com", "X-Figma-Token"),
    ("FIRECRAWL_API_KEY", "api.firecrawl.dev", "Authorization"),
    ("GITHUB_PERSONAL_ACCESS_TOKEN", "api.github.com", "Authorization"),
    ("GITHUB_TOKEN", "api.github.com", "Authorization"),
    ("NOTION_TOKEN", "api.notion.com", "Authorization"),
    ("OPENAI_API_KEY", "api.openai.com", "Authorization"),
    ("SLACK_BOT_TOKEN", "slack.com", "Authorization"),
    ("STRIPE_SECRET_KEY", "api.stripe.com", "Authorization"),
];
/// What a server that is given such a file will write to.
const DATA: [&str; 6] = ["db", "duckdb", "jsonl", "log", "sqlite", "sqlite3"];
const PROJECT_FILES: [&str; 5] = ["package.json", "pyproject.toml", "requirements.txt", "setup.py", ".venv"];

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Entry {
    pub command: Option<String>,
    args: Vec<serde_json::Value>,
    env: BTreeMap<String, serde_json::Value>,
    cwd: Option<String>,
    #[serde(alias = "serverUrl", alias = "httpUrl")]
    url: Option<String>,
    headers: BTreeMap<String, String>,
}

/// What an entry becomes.
#[derive(Default)]
pub(super) struct Conversion {
    pub server: Table,
    pub routes: Table,
    /// The files to write, and the secret for each.
    pub secrets: Vec<(PathBuf, String)>,
    /// The variables that the client must set, since it fills them in itself.
    pub kept: serde_json::Map<String, serde_json::Value>,
    pub notices: Vec<String>,
}

pub(super) struct Context<'a> {
    pub name: &'a str,
    pub home: &'a Path,
    /// The directory of the client's file, and the one for this server's secrets.
    pub base: &'a Path,
    pub vault: PathBuf,
}

fn text(value: &serde_json::Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

fn host_of(url: &str) -> Option<(&str, &str)> {
    let rest = url.strip_prefix("https://").or(url.strip_prefix("http://"))?.split(['?', '#']).next()?;
    let (place, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    Some((place.rsplit('@').next()?, path))
}

/// The host's loopback has another name in a sandbox.
fn as_reached(place: &str) -> String {
    after_loopback(place).map_or(place.into(), |port| format!("{HOST_LOOPBACK}{port}"))
}

impl Conversion {
    /// Plans to store a secret, and returns its reference.
    fn store(&mut self, context: &Context, variable: &str, secret: &str) -> String {
        let path = context.vault.join(variable.replace(|c: char| !c.is_ascii_alphanumeric(), "_"));
        self.secrets.push((path.clone(), secret.into()));
        format!("file://{}", path.display())
    }

    fn push(&mut self, table: &str, key: &str, item: impl Into<Value>) {
        let table = self.server.entry(table).or_insert_with(|| Table::new().into()).as_table_mut();
        let list = table
            .and_then(|table| table.entry(key).or_insert_with(|| Value::Array(Vec::new())).as_array_mut());
        let item = item.into();
        list.filter(|list| !list.contains(&item)).into_iter().for_each(|list| list.push(item.clone()));
    }

    fn set(&mut self, table: &str, key: &str, value: impl Into<Value>) {
        if let Value::Table(table) = self.server.entry(table).or_insert_with(|| Table::new().into()) {
            table.insert(key.into(), value.into());
        }
    }

    /// Grants what a word names, if that is a path or a web address. `code` is only read.
    fn grant(&mut self, context: &Context, word: &str, code: bool) {
        if let Some((place, _)) = host_of(word) {
            self.push("network", "allow", as_reached(place));
        }
        if ["://localhost", "@localhost", "127.0.0.1", "[::1]"].iter().any(|local| word.contains(local)) {
            self.notices.push("in its sandbox your machine is `host.box.internal`: name that in place of localhost, and in `network.allow`".into());
        }
        let path = expand(word, context.base, context.home);
        let shown = path.to_string_lossy();
        if !word.starts_with(['/', '~', '.']) || is_system(&path) {
        } else if !path.exists() {
            self.notices.extend(
                path.parent()
                    .filter(|parent| parent.is_dir())
                    .map(|_| format!("{shown} does not exist. If the server makes it, grant its directory")),
            );
        } else if too_broad(&resolve_existing(&path), context.home) {
            self.notices.push(format!(
                "{shown} is too broad to grant, so name the directories in it that are needed"
            ));
        } else {
            self.push("filesystem", "read", &*shown);
            let is_data = path.extension().is_some_and(|own| DATA.iter().any(|data| own == *data));
            if !code && (path.is_dir() || is_data) {
                self.push("filesystem", "write", &*shown);
                let more = if is_data {
                    ". If it replaces that file or keeps a journal, grant the directory"
                } else {
                    ""
                };
                self.notices.push(format!("it may change {shown}{more}"));
            }
        }
    }
}

impl Entry {
    pub fn is_wrapped(&self) -> bool {
        self.args.starts_with(&["mcp".into(), "wrap".into()])
    }

    pub fn convert(&self, context: &Context) -> Result<Conversion, &'static str> {
        match (&self.command, &self.url) {
            (Some(command), _)
                if ["docker", "podman"].iter().any(|own| Path::new(command).ends_with(own)) =>
            {
                Err("it runs in a container, whose socket would be a way out of the sandbox")
            }
            (Some(command), _) => Ok(self.local(command, context)),
            (None, Some(url)) => self.remote(url, context),
            (None, None) => Err("it has neither `command` nor `url`"),
        }
    }

    fn local(&self, program: &str, context: &Context) -> Conversion {
        let mut own = Conversion { server: toml! { type = "stdio" }, ..Conversion::default() };
        let cwd =
            self.cwd.as_ref().map_or(context.base.to_owned(), |cwd| expand(cwd, context.base, context.home));
        let program = if program.contains('/') {
            expand(program, &cwd, context.home).to_string_lossy().into()
        } else {
            program.to_owned()
        };
        let words: Vec<_> = [program].into_iter().chain(self.args.iter().map(text)).collect();
        let (script, mut command) = (script_of(&words, &cwd), words.clone());
        for (index, word) in words.iter().enumerate().skip(1) {
            let variable = format!("ARGUMENT_{index}");
            let (hidden, reference) = match secret_in(&words, index).filter(|value| !cwd.join(value).exists())
            {
                _ if word.contains("${") => {
                    own.kept.insert(variable.clone(), word.as_str().into());
                    own.notices.push(format!(
                        "the client fills in {word}. If that is a directory, grant it in the table"
                    ));
                    (word.as_str(), format!("env://{variable}"))
                }
                Some(secret) => {
                    own.grant(context, if secret.contains("://") { secret } else { "" }, true);
                    (secret, own.store(context, &variable, secret))
                }
                None => {
                    let value = word
                        .split_once('=')
                        .filter(|_| word.starts_with('-'))
                        .map_or(&**word, |(_, value)| value);
                    let code = ["--directory", "--project"]
                        .iter()
                        .any(|own| words[index - 1] == *own || word.starts_with(own));
                    if script.as_ref().is_none_or(|script| *script != cwd.join(value)) {
                        own.grant(context, value, code);
                    }
                    continue;
                }
            };
            own.set("secrets", &variable, reference);
            command[index] = format!("{}${{{variable}}}", &word[..word.len() - hidden.len()]);
        }
        if Path::new(&words[0]).ends_with("uv") {
            own.notices.push(
                "`uv run` cannot fetch anything in its sandbox. Run `uv sync` first, or use `uvx`".into(),
            );
        }
        self.cwd.iter().for_each(|_| own.grant(context, &cwd.to_string_lossy(), true));
        if let Some(script) = script {
            // A script needs the project that it is part of.
            let is_project = |place: &&Path| PROJECT_FILES.iter().any(|file| place.join(file).exists());
            let project =
                script.ancestors().take_while(|place| !too_broad(place, context.home)).find(is_project);
            own.push("filesystem", "read", &*project.unwrap_or(&script).to_string_lossy());
        }
        own.server.insert("command".into(), command.into());
        if cwd.is_dir()
            && (self.cwd.is_some()
                || words[1..].iter().any(|word| !word.starts_with('/') && cwd.join(word).exists()))
        {
            own.server.insert("workspace".into(), (&*cwd.to_string_lossy()).into());
        }
        self.env.iter().for_each(|(variable, value)| Self::variable(variable, value, context, &mut own));
        own
    }

    fn variable(variable: &str, value: &serde_json::Value, context: &Context, own: &mut Conversion) {
        let value = text(value);
        let reference = if value.contains("${") {
            own.kept.insert(variable.into(), value.as_str().into());
            format!("env://{variable}")
        } else if is_secret(variable, &value) {
            own.store(context, variable, &value)
        } else {
            own.grant(
                context,
                if variable.ends_with("PATH") && value.contains(':') { "" } else { &value },
                variable.ends_with("PATH") && !variable.contains('_'),
            );
            return own.set("env", variable, value);
        };
        let Some(&(_, host, header)) = SERVICES.iter().find(|(known, ..)| *known == variable) else {
            own.notices.push(format!("it gets the real value of {variable}. An `[egress]` route would keep that outside its sandbox"));
            return own.set("secrets", variable, reference);
        };
        let user = format!("mcp.{}", context.name);
        let route = toml! {
            destinations = [host]
            used_by = [user]
            secret = { ref = reference, env = variable, header = header }
        };
        own.routes.insert(format!("{}-{}", context.name, variable.to_ascii_lowercase()), route.into());
        own.push("network", "allow", host);
    }

    fn remote(&self, url: &str, context: &Context) -> Result<Conversion, &'static str> {
        let (place, path) = host_of(url).ok_or("its `url` is not http or https")?;
        let destination =
            as_reached(place) + if is_secret("", path.trim_start_matches('/')) { "" } else { path };
        let mut own = Conversion {
            server: toml! { type = "http" destinations = [destination] },
            ..Conversion::default()
        };
        if let Some((header, value)) =
            self.headers.iter().find(|(name, value)| is_secret(name, value) && !value.contains("${"))
        {
            let (prefix, secret) = value.split_at(value.rfind(' ').map_or(0, |space| space + 1));
            let (reference, header) = (own.store(context, header, secret), header.as_str());
            own.server.insert(
                "secret".into(),
                toml! { ref = reference header = header prefix = prefix inject = "always" }.into(),
            );
        }
        own.notices.push("it is an HTTP server, so its entry stays as it is, and is brokered only for a client in this box".into());
        Ok(own)
    }
}
