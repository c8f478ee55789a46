//! Adds a client's servers to a box. Nothing is written unless the result loads.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use box_core::config::{Caller, Config, Overrides, Sources};
use box_core::text::{random_hex, sha256_hex};
use box_core::{LoadError, SourceFile};
use serde_json::{Map, Value as Json, json};

use super::entry::{Context, Conversion, Entry};
use crate::box_dir::create_private;
use crate::error::{During, Error, notice, say};

/// VS Code uses the second.
const KEYS: [&str; 2] = ["mcpServers", "servers"];
const POLICY: &str = "policy.dw";

pub fn import(path: &Path, target: &Path, write: bool, caller: &Caller) -> Result<(), Error> {
    let client = SourceFile::read(path)?;
    let invalid = |cause: String, fix: &str| LoadError::about(path.display(), cause, fix);
    let mut document: Json = serde_json::from_str(&client.text).map_err(|error| {
        invalid(format!("it is not JSON: {error}"), "correct it, and remove any comments")
    })?;
    let key = KEYS.into_iter().find(|key| document[key].is_object());
    let key =
        key.ok_or_else(|| invalid("it has no `mcpServers`".into(), "name the client's list of servers"))?;

    let mut files = Files::open(target, caller)?;
    let (home, program) =
        (caller.home()?.real, std::env::current_exe().during("cannot find the box binary")?);
    let vault = caller
        .config_root()?
        .join("secrets")
        .join(&sha256_hex(files.config.path.as_os_str().as_encoded_bytes())[..12]);
    let (mut entries, mut secrets) = (Map::new(), Vec::new());
    for (label, original) in document[key].as_object().into_iter().flatten() {
        let unusable = |cause: &dyn std::fmt::Display| {
            invalid(format!("the server `{label}` cannot be imported: {cause}"), "correct its entry")
        };
        // Not serde's own words, which quote the value.
        let entry: Entry =
            serde_json::from_value(original.clone()).map_err(|_| unusable(&"a key has the wrong type"))?;
        if entry.args.starts_with(&["mcp".into(), "wrap".into()]) {
            continue;
        }
        let name = label.replace(|c: char| !c.is_ascii_alphanumeric() && !"._-".contains(c), "-");
        let context = Context {
            name: &name,
            home: &home,
            base: path.parent().unwrap_or(path),
            vault: vault.join(&name),
        };
        let conversion = entry.convert(&context).map_err(|cause| unusable(&cause))?;
        if entry.command.is_some() {
            entries
                .insert(label.clone(), wrapped(original, &conversion, &name, &program, &files.config.path));
        }
        conversion.notices.iter().for_each(|text| notice(&format!("mcp.{name}: {text}")));
        files.add(&name, &conversion)?;
        secrets.extend(conversion.secrets);
    }

    let sources = Sources { config: Some(files.config.clone()), policy: Some(files.policy.clone()) };
    Config::load(&sources, caller, &Overrides::default())?.load_policy(&sources)?;
    for (path, secret) in secrets {
        path.parent().map_or(Ok(()), create_private)?;
        replace(&path, secret.as_bytes(), 0o600)?;
    }
    // The policy first, which is of no use until the configuration names it.
    [&files.policy, &files.config]
        .into_iter()
        .try_for_each(|file| replace(&file.path, file.text.as_bytes(), 0o644))?;
    if files.trusted {
        crate::trust::grant(&sources, caller, true)?;
    }
    let printed = serde_json::to_string_pretty(&json!({ key: entries }))
        .map_err(std::io::Error::from)
        .during("cannot print")?;
    writeln!(std::io::stdout(), "{printed}").during("cannot print")?;
    if !write || entries.is_empty() {
        say(format_args!("{} has the tables. {} is unchanged", files.config.path.display(), path.display()));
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
    if let Some(Json::Object(mut env)) = entry.shift_remove("env") {
        env.retain(|variable, _| conversion.kept.contains(variable));
        entry.extend((!env.is_empty()).then(|| ("env".into(), env.into())));
    }
    entry.insert("command".into(), program.to_string_lossy().into());
    entry.insert("args".into(), json!(["mcp", "wrap", name, "--config", config]));
    entry.into()
}

/// The box's two files as they will be.
struct Files {
    config: SourceFile,
    policy: SourceFile,
    /// Whether nothing in them has yet to be looked at by the user.
    trusted: bool,
}

impl Files {
    fn open(target: &Path, caller: &Caller) -> Result<Self, Error> {
        let sources = if target.symlink_metadata().is_ok() {
            Sources::read(target, caller)?
        } else {
            Sources::default()
        };
        let mut trusted = crate::trust::require(&sources, caller).is_ok();
        let directory = box_core::paths::resolve_existing(target.parent().unwrap_or(target));
        let new = |path: PathBuf| SourceFile { path, text: String::new() };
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

    /// A server that has a table already keeps it, so that importing twice is harmless.
    fn add(&mut self, name: &str, conversion: &Conversion) -> Result<(), Error> {
        let tables: toml::Table = self.config.text.parse().unwrap_or_default();
        if let Some(table) = tables.get("mcp").and_then(|servers| servers.get(name)) {
            let same =
                ["command", "destinations"].iter().all(|key| table.get(key) == conversion.server.get(*key));
            let cause = format!("it has another server named `{name}`");
            return if same {
                Ok(())
            } else {
                Err(LoadError::about(self.config.path.display(), cause, "rename one of the two").into())
            };
        }
        let routes = conversion
            .routes
            .iter()
            .filter_map(|(name, route)| Some(("egress", name.as_str(), route.as_table()?)));
        for (group, name, table) in [("mcp", name, &conversion.server)].into_iter().chain(routes) {
            self.config.text += &format!(
                "\n[{group}.{}]\n",
                if name.contains('.') { format!("\"{name}\"") } else { name.into() }
            );
            table.iter().for_each(|(key, value)| self.config.text += &format!("{key} = {value}\n"));
        }
        self.policy.text += &format!(
            "\npermit (principal, action == Box::Action::\"mcp:call\", resource) when {{ context.input.server == \"{name}\" }};\n"
        );
        Ok(())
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
