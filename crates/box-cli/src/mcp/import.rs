//! Adds a client's servers to a box. Nothing is written unless the result loads.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use box_core::config::{Caller, Config, Overrides, Sources};
use box_core::paths::resolve_existing;
use box_core::text::{random_hex, sha256_hex};
use box_core::{LoadError, SourceFile};
use serde_json::{Map, Value as Json, json};

use super::entry::{Context, Conversion, Entry};
use crate::box_dir::create_private;
use crate::error::{During, Error, notice, say};
use crate::output::count;

/// VS Code uses the second.
const KEYS: [&str; 2] = ["mcpServers", "servers"];
const POLICY: &str = "policy.dw";

/// What has been taken from a client's file.
struct Gathered {
    document: Json,
    key: &'static str,
    names: Vec<String>,
    /// The client's new ones.
    entries: Map<String, Json>,
    secrets: Vec<(PathBuf, String)>,
}

/// Adds to `files` each server that `vet` accepts.
fn gather(
    path: &Path,
    files: &mut Files,
    caller: &Caller,
    vet: impl Fn(&Conversion) -> Result<(), String>,
) -> Result<Gathered, Error> {
    let client = SourceFile::read(path)?;
    let invalid = |cause: String, fix: &str| LoadError::about(path.display(), cause, fix);
    // VS Code allows comments and trailing commas.
    let document: Json = jsonc_parser::parse_to_serde_value(&client.text, &Default::default())
        .map_err(|error| invalid(format!("it is not JSON: {error}"), "correct it"))?;
    let key = KEYS.into_iter().find(|key| document[key].is_object());
    let key =
        key.ok_or_else(|| invalid("it has no `mcpServers`".into(), "name the client's list of servers"))?;

    let (home, program) =
        (caller.home()?.real, std::env::current_exe().during("cannot find the box binary")?);
    let vault = caller
        .config_root()?
        .join("secrets")
        .join(&sha256_hex(files.config.path.as_os_str().as_encoded_bytes())[..12]);
    let (mut entries, mut secrets, mut names) = (Map::new(), Vec::new(), Vec::new());
    files.load(caller)?;
    for (label, original) in document[key].as_object().into_iter().flatten() {
        let name = label.replace(|c: char| !c.is_ascii_alphanumeric() && !"._-".contains(c), "-");
        let context = Context {
            name: &name,
            home: &home,
            base: path.parent().unwrap_or(path),
            vault: vault.join(&name),
        };
        let mut take = || {
            let given = original.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
            // Not serde's own words, which quote the value.
            let entry: Entry = serde_json::from_value(
                given.map(|(key, value)| (key, value.clone())).collect(),
            )
            .map_err(|_| "one of `command`, `args`, `env`, `cwd`, `url` and `headers` has the wrong type")?;
            if entry.is_wrapped() {
                return Ok(());
            }
            let conversion = entry.convert(&context)?;
            vet(&conversion)?;
            let grown = files.with(&name, &conversion)?;
            grown.load(caller).map_err(|error| error.cause().to_owned())?;
            *files = grown;
            entries.extend(entry.command.map(|_| {
                (label.clone(), wrapped(original, &conversion, &name, &program, &files.config.path))
            }));
            conversion.notices.iter().for_each(|text| notice(&format!("mcp.{name}: {text}")));
            secrets.extend(conversion.secrets);
            Ok::<_, String>(())
        };
        match take() {
            Ok(()) => names.push(name),
            Err(cause) => notice(&format!("the server `{label}` is left as it is: {cause}")),
        }
    }
    Ok(Gathered { document, key, names, entries, secrets })
}

pub fn import(path: &Path, target: &Path, write: bool, caller: &Caller) -> Result<(), Error> {
    let mut files = Files::open(target, caller)?;
    let Gathered { mut document, key, names, entries, secrets } =
        gather(path, &mut files, caller, |_| Ok(()))?;
    if names.is_empty() {
        let fix = "see the notices above, or name another file";
        return Err(LoadError::about(path.display(), "it has no server that can be imported", fix).into());
    }

    for (path, secret) in secrets {
        path.parent().map_or(Ok(()), create_private)?;
        replace(&path, secret.as_bytes(), 0o600)?;
    }
    files.write(caller)?;
    let printed = serde_json::to_string_pretty(&json!({ key: entries }))
        .map_err(std::io::Error::from)
        .during("cannot print")?;
    writeln!(std::io::stdout(), "{printed}").during("cannot print")?;
    if !write || entries.is_empty() {
        say(format_args!(
            "{} has {}. {} is unchanged",
            files.config.path.display(),
            count(names.len(), "server"),
            path.display()
        ));
        return Ok(());
    }
    let backup = (0..)
        .map(|number| path.with_added_extension(format!("before-box{}", ".1".repeat(number))))
        .find(|own| !own.exists());
    let backup = backup.unwrap_or_default();
    replace(&backup, &fs::read(path).during(path.display())?, 0o600)?;
    entries.into_iter().for_each(|(label, entry)| document[key][label] = entry);
    replace(path, format!("{document:#}\n").as_bytes(), 0o600)?;
    say(format_args!(
        "{} is rewritten. {} is its backup, with the secrets that it held",
        path.display(),
        backup.display()
    ));
    Ok(())
}

/// The client's new entry, which keeps the settings that are the client's own.
fn wrapped(original: &Json, conversion: &Conversion, name: &str, program: &Path, config: &Path) -> Json {
    let mut entry = original.as_object().cloned().unwrap_or_default();
    entry.shift_remove("cwd");
    entry.shift_remove("env");
    entry.extend((!conversion.kept.is_empty()).then(|| ("env".into(), conversion.kept.clone().into())));
    entry.insert("command".into(), program.to_string_lossy().into());
    entry.insert("args".into(), json!(["mcp", "wrap", name, "--config", config]));
    entry.into()
}

/// The box's two files as they will be.
#[derive(Clone)]
pub struct Files {
    pub config: SourceFile,
    pub policy: SourceFile,
    /// Whether nothing in them has yet to be looked at by the user.
    pub trusted: bool,
}

impl Files {
    fn open(target: &Path, caller: &Caller) -> Result<Self, Error> {
        let sources = crate::trust::read(target.symlink_metadata().is_ok().then_some(target), false, caller)?;
        let mut trusted = !sources.untrusted;
        let directory = resolve_existing(target.parent().unwrap_or(target));
        let new = |path: PathBuf| SourceFile::new(path, String::new());
        let mut config =
            sources.config.unwrap_or_else(|| new(directory.join(target.file_name().unwrap_or_default())));
        let policy = match sources.policy {
            Some(policy) => policy,
            None => {
                config.text.insert_str(0, &format!("policy = \"{POLICY}\"\n"));
                let path = directory.join(POLICY);
                trusted &= !path.exists();
                if path.exists() { SourceFile::read(&path)? } else { new(path) }
            }
        };
        Ok(Self { config, policy, trusted })
    }

    fn sources(&self) -> Sources {
        Sources { config: Some(self.config.clone()), policy: Some(self.policy.clone()), ..Sources::default() }
    }

    pub fn write(&self, caller: &Caller) -> Result<(), Error> {
        // The policy first, which is of no use until the configuration names it.
        [&self.policy, &self.config]
            .into_iter()
            .try_for_each(|file| replace(&file.path, file.text.as_bytes(), 0o644))?;
        if self.trusted { crate::trust::grant(&self.sources(), caller, true) } else { Ok(()) }
    }

    /// Takes the servers of a project's own list that ask for nothing beyond the project, and returns their names.
    pub fn adopt(&mut self, list: &Path, caller: &Caller) -> Vec<String> {
        let is_inside = |path: &toml::Value| {
            path.as_str().is_some_and(|own| {
                !own.starts_with('~') && resolve_existing(&caller.cwd.join(own)).starts_with(&caller.cwd)
            })
        };
        let is_modest = |(key, value): (&String, &toml::Value)| match (&**key, value.as_table()) {
            ("filesystem", Some(lists)) => {
                lists.values().all(|own| own.as_array().is_some_and(|own| own.iter().all(is_inside)))
            }
            (key, _) => ["type", "command", "env", "workspace"].contains(&key),
        };
        let vet = |own: &Conversion| {
            let why = || {
                format!(
                    "it wants a secret, a host or other files. Read it, and run `box mcp import {}`",
                    list.display()
                )
            };
            (own.routes.is_empty() && own.secrets.is_empty() && own.server.iter().all(is_modest))
                .then_some(())
                .ok_or_else(why)
        };
        gather(list, self, caller, vet)
            .inspect_err(|error| say(format_args!("notice: {error}")))
            .map_or(Vec::new(), |own| own.names)
    }

    pub fn load(&self, caller: &Caller) -> Result<(), LoadError> {
        Config::load(&self.sources(), caller, &Overrides::default())?.load_policy(&self.sources()).map(drop)
    }

    /// A server that has a table already keeps it, with any grant that was added, so that importing twice is harmless.
    fn with(&self, name: &str, conversion: &Conversion) -> Result<Self, String> {
        let (tables, mut grown) = (self.config.text.parse::<toml::Table>().unwrap_or_default(), self.clone());
        if let Some(table) = tables.get("mcp").and_then(|servers| servers.get(name)) {
            let keys = ["command", "destinations", "env", "secrets", "secret"];
            let same = keys.iter().all(|key| table.get(key) == conversion.server.get(*key))
                && conversion
                    .secrets
                    .iter()
                    .all(|(path, secret)| fs::read(path).is_ok_and(|stored| stored == secret.as_bytes()));
            return same
                .then_some(grown)
                .ok_or_else(|| format!("{} has another server named `{name}`", self.config.path.display()));
        }
        let routes = conversion
            .routes
            .iter()
            .filter_map(|(name, route)| Some(("egress", name.as_str(), route.as_table()?)));
        for (group, name, table) in [("mcp", name, &conversion.server)].into_iter().chain(routes) {
            grown.config.text += &format!(
                "\n[{group}.{}]\n",
                if name.contains('.') { format!("\"{name}\"") } else { name.into() }
            );
            table.iter().for_each(|(key, value)| grown.config.text += &format!("{key} = {value}\n"));
        }
        grown.policy.text += &format!(
            "\npermit (principal, action == Box::Action::\"mcp:call\", resource) when {{ context.input.server == \"{name}\" }};\n"
        );
        Ok(grown)
    }
}

/// Writes a whole file or none of it. One that exists keeps its mode, and a link its place.
fn replace(path: &Path, content: &[u8], mode: u32) -> Result<(), Error> {
    let path = path.canonicalize().unwrap_or(path.to_owned());
    let mode = path.metadata().map_or(mode, |file| file.permissions().mode());
    let passing = path.with_added_extension(random_hex(4));
    let write = || {
        let mut file = File::options().write(true).create_new(true).mode(mode).open(&passing)?;
        file.write_all(content).and(file.sync_all()).and_then(|()| fs::rename(&passing, &path))
    };
    write()
        .inspect_err(|_| drop(fs::remove_file(&passing)))
        .during(format_args!("cannot write {}", path.display()))
}
