//! Where a route's secret comes from, and the proof that no sandbox can change that.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use super::{Caller, Config, Loader, raw, search};
use crate::LoadError;
use crate::harness::{Login, LoginStore};
use crate::paths::{Traced, within};
use crate::policy::Policy;
use crate::source::Mistake;
use crate::view::writable_trees;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    Variable(String),
    File(PathBuf),
    /// The program, then its arguments.
    Command(Vec<String>),
    /// With no profile, the keys in the environment or the default profile.
    Aws {
        profile: Option<String>,
        credentials: PathBuf,
        config: PathBuf,
    },
    /// A subscription's. `home` is the private home of the agent that may log in.
    Login {
        login: Box<Login>,
        store: LoginStore,
        home: PathBuf,
    },
}

impl Source {
    pub(super) fn aws(profile: &str, caller: &Caller, home: &Path) -> Self {
        let file = |variable, name| match caller.var(variable) {
            Some(path) => crate::paths::expand(path, &caller.cwd, home),
            None => home.join(".aws").join(name),
        };
        Self::Aws {
            profile: Some(profile.to_owned()).filter(|profile| !profile.is_empty()),
            credentials: file("AWS_SHARED_CREDENTIALS_FILE", "credentials"),
            config: file("AWS_CONFIG_FILE", "config"),
        }
    }

    /// The files that hold the secret, or say how to get it.
    pub(crate) fn files(&self) -> Vec<&Path> {
        match self {
            Self::File(path) => vec![path],
            Self::Aws { credentials, config, .. } => vec![credentials, config],
            Self::Variable(_) | Self::Command(_) | Self::Login { .. } => Vec::new(),
        }
    }
}

impl Loader<'_> {
    /// It runs in the root directory, where no sandbox has left anything for it to find.
    pub(super) fn outside_command(&self, words: Vec<String>) -> Source {
        let absolute = |(index, word): (usize, String)| {
            let is_path = ["./", "../", "~/"].iter().any(|start| word.starts_with(start));
            if is_path || (index == 0 && word.contains('/')) {
                self.path(&word).to_string_lossy().into_owned()
            } else {
                word
            }
        };
        Source::Command(words.into_iter().enumerate().map(absolute).collect())
    }

    pub(super) fn secret_source(&self, reference: &raw::Text) -> Result<Source, LoadError> {
        let mistake = |cause: &str, fix: &str| self.at(reference, Mistake::new(cause, fix));
        match reference.get_ref().split_once("://") {
            Some(("env" | "file" | "cmd", "")) => Err(mistake("it names nothing", "add a name after `://`")),
            Some(("env", name)) => Ok(Source::Variable(name.into())),
            Some(("file", path)) => Ok(Source::File(self.path(path))),
            Some(("cmd", line)) => {
                let words = shlex::split(line).filter(|words| !words.is_empty());
                let words = words.ok_or_else(|| mistake("the command is incomplete", "close its quotes"))?;
                if words.iter().any(|word| ["|", "||", "&&", ";", "<", ">"].contains(&word.as_str())) {
                    return Err(mistake("no shell runs this command", "write `cmd://sh -c '…'`"));
                }
                Ok(self.outside_command(words))
            }
            Some(("aws", profile)) => Ok(Source::aws(profile, self.caller, self.home)),
            Some(("credsd", _)) => Err(self.unimplemented(reference, "`credsd://`")),
            // No excerpt: the line may hold the secret itself.
            _ => Err(LoadError::about(
                self.file.place(reference.span().start),
                "`secret.ref` must name where the secret is, not hold it",
                "write \"env://NAME\", \"file://PATH\", \"cmd://COMMAND\" or \"aws://PROFILE\"",
            )),
        }
    }
}

/// The places that some sandbox of a box can write, from which the box must run and trust nothing.
#[derive(Clone)]
pub struct Untrusted(Vec<PathBuf>);

#[derive(Debug, thiserror::Error)]
pub enum CommandError {
    #[error("`{0}` is not installed")]
    Missing(String),
    #[error("{} is where a sandbox can change it", .0.display())]
    Writable(PathBuf),
}

impl Untrusted {
    /// A link on the way counts too, since it could be pointed elsewhere.
    fn holds(&self, path: &Path) -> bool {
        let traced = Traced::partial(path);
        let mut places = traced.links.iter().map(|link| &link.path).chain([&traced.real]);
        places.any(|place| self.0.iter().any(|tree| within(place, tree)))
    }

    /// The command, to be run outside with the caller's environment, less what a sandbox could plant.
    pub fn command(&self, words: &[String], caller: &Caller) -> Result<std::process::Command, CommandError> {
        let trusted = |list: &std::ffi::OsStr| -> OsString {
            let kept = std::env::split_paths(list).filter(|path| !(path.is_absolute() && self.holds(path)));
            std::env::join_paths(kept).unwrap_or_default()
        };
        let name = words.first().map_or("", String::as_str);
        let path = trusted(caller.search_path());
        let found = search(name.as_ref(), &path).find(|program| program.is_absolute());
        let mut paths = words.iter().flat_map(|word| paths_in(word, caller)).chain(found.clone());
        if let Some(path) = paths.find(|path| self.holds(path)) {
            return Err(CommandError::Writable(path));
        }
        let mut command =
            std::process::Command::new(found.ok_or_else(|| CommandError::Missing(name.into()))?);
        command.args(&words[1..]).current_dir("/").env_clear();
        for (name, value) in caller.vars().filter(|(name, _)| *name != "PWD") {
            let kept = if value.as_encoded_bytes().contains(&b'/') { trusted(value) } else { value.clone() };
            let planted = paths_in(kept.to_str().unwrap_or_default(), caller).any(|path| self.holds(&path));
            if kept.is_empty() == value.is_empty() && !planted {
                command.env(name, kept);
            }
        }
        Ok(command)
    }
}

/// The absolute paths that a word may name, also as a line of shell or a list of options.
fn paths_in<'a>(word: &'a str, caller: &'a Caller) -> impl Iterator<Item = PathBuf> + 'a {
    let parts = word.split(|c: char| c.is_whitespace() || "=;&|<>()`\"'".contains(c)).chain([word]);
    let expand = |part: &str| {
        let (first, rest) = part.split_once('/').unwrap_or((part, ""));
        let variable = if first == "~" { Some("HOME") } else { first.strip_prefix('$') };
        let start = variable.and_then(|name| caller.var(name.trim_matches(['{', '}'])));
        start.map_or(part.into(), |start| Path::new(start).join(rest))
    };
    parts.map(expand).filter(|path: &PathBuf| path.is_absolute())
}

impl Config {
    /// Each secret's source and the reviewer's command, and where that is written.
    pub(crate) fn sources(&self) -> impl Iterator<Item = (&Source, &String)> {
        let given =
            self.mcp.values().flat_map(|server| &server.secrets).map(|(_, source, place)| (source, place));
        let reviewer =
            self.approvals.reviewer.iter().flat_map(|own| &own.source).map(|(source, place)| (source, place));
        let sinks =
            self.telemetry.iter().flat_map(|own| &own.secret).map(|(_, source, place)| (source, place));
        self.routes
            .iter()
            .map(|route| (&route.source, &route.place))
            .chain(given)
            .chain(reviewer)
            .chain(sinks)
    }

    /// The variables of `box` that hold a secret.
    pub fn secret_variables(&self) -> Vec<String> {
        self.sources()
            .filter_map(
                |(source, _)| if let Source::Variable(name) = source { Some(name.clone()) } else { None },
            )
            .collect()
    }

    /// Fails if a sandbox could change where a secret comes from.
    pub fn untrusted(&self, policy: &Policy, caller: &Caller) -> Result<Untrusted, LoadError> {
        let mut trees = writable_trees(self, policy);
        trees.push(self.box_dir.join("home"));
        let untrusted = Untrusted(trees);
        for (source, place) in self.sources() {
            let mut files = source.files().into_iter();
            let mut error =
                files.find(|file| untrusted.holds(file)).map(|file| CommandError::Writable(file.into()));
            if let Source::Command(words) = source {
                error = untrusted.command(words, caller).err();
            }
            if let Some(error @ CommandError::Writable(_)) = error {
                return Err(LoadError::about(place, error.to_string(), "move it out of every write grant"));
            }
        }
        Ok(untrusted)
    }
}
