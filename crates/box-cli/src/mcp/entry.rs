//! One entry of a client's `mcpServers`, as tables of `box.toml`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use box_core::config::script_of;
use box_core::paths::{expand, is_system, resolve_existing, too_broad};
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
const SECRET_WORDS: [&str; 10] =
    ["AUTH", "COOKIE", "CREDENTIAL", "DSN", "KEY", "PASS", "PWD", "SECRET", "SESSION", "TOKEN"];

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Entry {
    pub command: Option<String>,
    pub args: Vec<String>,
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
    /// The variables that the client must go on setting, since it takes them from elsewhere.
    pub kept: Vec<String>,
    pub notices: Vec<String>,
}

pub(super) struct Context<'a> {
    pub name: &'a str,
    pub home: &'a Path,
    /// The directory of the client's file, and the one for this server's secrets.
    pub base: &'a Path,
    pub vault: PathBuf,
}

/// By its name, or as a URL with a login or a query, or by looking random.
fn is_secret(name: &str, value: &str) -> bool {
    let name = name.to_ascii_uppercase();
    let random = |run: &str| {
        run.len() >= 20 && run.contains(|c: char| c.is_ascii_digit()) && run.contains(char::is_alphabetic)
    };
    let in_url = value.split_once("://").is_some_and(|(_, rest)| rest.contains(['@', '?']));
    let named = SECRET_WORDS.iter().any(|word| name.contains(word)) || name.ends_with("_PAT");
    let is_path = value.starts_with(['/', '~']) && Path::new(value).parent().is_some_and(Path::exists);
    !is_path
        && value.len() > 5
        && (named || in_url || value.split(|c: char| !c.is_ascii_alphanumeric()).any(random))
}

fn host_of(url: &str) -> Option<(&str, &str)> {
    let rest = url.strip_prefix("https://").or(url.strip_prefix("http://"))?.split(['?', '#']).next()?;
    let (place, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    Some((place.rsplit('@').next()?, path))
}

/// The host's loopback has another name in a sandbox.
fn as_reached(place: &str) -> String {
    let local = ["localhost", "127.0.0.1"]
        .iter()
        .find_map(|own| place.strip_prefix(own).filter(|rest| rest.is_empty() || rest.starts_with(':')));
    local.map_or(place.into(), |port| format!("{}{port}", box_core::host::HOST_LOOPBACK))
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

    /// Grants what a word names, if that is a path or a web address.
    fn grant(&mut self, context: &Context, word: &str) {
        if let Some((place, _)) = host_of(word) {
            return self.push("network", "allow", as_reached(place));
        }
        let path = expand(word, context.base, context.home);
        if !(word.starts_with(['/', '~', '.']) && path.exists()) || is_system(&path) {
            return;
        } else if too_broad(&resolve_existing(&path), context.home) {
            return self.notices.push(format!(
                "{} is too broad to grant, so name the directories in it that are needed",
                path.display()
            ));
        }
        ["read", "write"]
            .into_iter()
            .for_each(|list| self.push("filesystem", list, &*path.to_string_lossy()));
    }
}

impl Entry {
    pub fn convert(&self, context: &Context) -> Result<Conversion, &'static str> {
        match (&self.command, &self.url) {
            (Some(command), _) => Ok(self.local(command, context)),
            (None, Some(url)) => self.remote(url, context),
            (None, None) => Err("it has neither `command` nor `url`"),
        }
    }

    fn local(&self, program: &str, context: &Context) -> Conversion {
        let mut own = Conversion { server: toml! { type = "stdio" }, ..Conversion::default() };
        let cwd =
            self.cwd.as_ref().map_or(context.base.to_owned(), |cwd| expand(cwd, context.base, context.home));
        let mut command = [&[program.to_owned()], &self.args[..]].concat();
        let script = script_of(&command, &cwd);
        for index in 1..command.len() {
            let (word, before) = (command[index].clone(), command[index - 1].clone());
            let (flag, value) =
                word.split_once('=').filter(|(flag, _)| !flag.contains(':')).unwrap_or(("", &word));
            let flag = if flag.is_empty() && before.starts_with("--") && !before.contains('=') {
                &before
            } else {
                flag
            };
            if is_secret(flag, value) && !value.starts_with(['-', '@']) && !cwd.join(value).exists() {
                let variable = format!("ARGUMENT_{index}");
                let reference = own.store(context, &variable, value);
                own.set("secrets", &variable, reference);
                command[index] = format!("{}${{{variable}}}", &word[..word.len() - value.len()]);
                host_of(value).into_iter().for_each(|_| own.grant(context, value));
            } else if script.as_ref().is_none_or(|script| *script != cwd.join(value)) {
                own.grant(context, value);
            }
        }
        if let Some(script) = script {
            // A script needs the project that it is part of.
            let is_project = |place: &&Path| {
                ["package.json", "pyproject.toml"].iter().any(|file| place.join(file).is_file())
            };
            let project =
                script.ancestors().take_while(|place| !too_broad(place, context.home)).find(is_project);
            own.push("filesystem", "read", &*project.unwrap_or(&script).to_string_lossy());
        }
        own.server.insert("command".into(), command.into());
        if cwd.is_dir()
            && (self.cwd.is_some()
                || self.args.iter().any(|word| !word.starts_with('/') && cwd.join(word).exists()))
        {
            own.server.insert("workspace".into(), (&*cwd.to_string_lossy()).into());
        }
        self.env.iter().for_each(|(variable, value)| Self::variable(variable, value, context, &mut own));
        own
    }

    fn variable(variable: &str, value: &serde_json::Value, context: &Context, own: &mut Conversion) {
        let value = value.as_str().map_or_else(|| value.to_string(), String::from);
        let reference = if value.contains("${") {
            own.kept.push(variable.into());
            format!("env://{variable}")
        } else if is_secret(variable, &value) {
            own.store(context, variable, &value)
        } else {
            own.grant(context, if variable.ends_with("PATH") && value.contains(':') { "" } else { &value });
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
