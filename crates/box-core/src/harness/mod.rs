//! Presets for particular agents. Each is a file in `presets/`, whose keys are these structures' fields.

mod database;
mod login;
mod settings;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;

pub use self::login::{Login, LoginStore, PLACEHOLDER_MARK};
use self::settings::Settings;

/// Each one's name, the program that implies it, and its file.
const ALL: [(&str, &str, &str); 6] = [
    ("claude-code", "claude", include_str!("../../presets/claude-code.toml")),
    ("codex", "codex", include_str!("../../presets/codex.toml")),
    ("gemini-cli", "gemini", include_str!("../../presets/gemini-cli.toml")),
    ("kiro-cli", "kiro-cli", include_str!("../../presets/kiro-cli.toml")),
    ("opencode", "opencode", include_str!("../../presets/opencode.toml")),
    ("strands", "strands", include_str!("../../presets/strands.toml")),
];

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Harness {
    #[serde(skip)]
    pub name: &'static str,
    #[serde(skip)]
    pub program: &'static str,
    /// What has become of its own sandbox.
    pub notice: Option<String>,
    /// Arguments of its program that are replaced.
    pub words: BTreeMap<String, String>,
    /// The arguments with which it takes a prompt on stdin, asks nothing, and prints its answer.
    pub(crate) headless: Vec<String>,
    pub(crate) hosts: Vec<String>,
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) env_pass: Vec<String>,
    /// The user's instructions and skills, below the home.
    read: Vec<String>,
    /// Read-only files that only the sandbox has.
    pub(crate) files: BTreeMap<String, String>,
    settings: Vec<Settings>,
    pub(crate) keys: Vec<Key>,
    /// Hosts whose requests are signed, if the user has AWS credentials.
    pub(crate) aws: Vec<String>,
    pub(crate) login: Option<Login>,
}

/// It applies if the user has the variable.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Key {
    pub variable: String,
    pub destinations: Vec<String>,
    /// The variable with which the user can name another.
    pub base_url: Option<String>,
    /// What its placeholder starts with. That is the same in every run, since agents remember which key they have seen.
    #[serde(default)]
    pub prefix: String,
}

impl Harness {
    /// Each one's name and program.
    pub fn known() -> impl Iterator<Item = (&'static str, &'static str)> {
        ALL.into_iter().map(|(name, program, _)| (name, program))
    }

    /// The name of the one that a command's first word stands for.
    pub fn implied_by(program: &str) -> Option<&'static str> {
        Self::known().find(|(_, own)| Path::new(program).ends_with(own)).map(|(name, _)| name)
    }

    /// As much of `dev` as these keys can say.
    pub(crate) fn dev() -> Self {
        Self {
            name: "dev",
            ..toml::from_str(include_str!("../../presets/dev.toml")).expect("most tests load it")
        }
    }

    /// By its name or its program's.
    pub fn named(wanted: &str) -> Option<Self> {
        let (name, program, text) =
            ALL.into_iter().find(|(name, program, _)| [*name, *program].contains(&wanted))?;
        Some(Self { name, program, ..toml::from_str(text).expect("a test loads each preset") })
    }

    /// The user's instructions and skills. What is in a directory that ends in `/*` is taken one by one, so that it may
    /// be a link, and the agent can add its own.
    pub(crate) fn instructions(&self, home: &Path) -> impl Iterator<Item = PathBuf> {
        self.read.iter().flat_map(move |path| match path.strip_suffix("/*") {
            None => vec![home.join(path)],
            Some(directory) => {
                let entries = home.join(directory).read_dir().into_iter().flatten().flatten();
                entries
                    .filter(|own| !own.file_name().as_encoded_bytes().starts_with(b"."))
                    .map(|own| own.path())
                    .collect()
            }
        })
    }

    /// Brings a private home up to date with the user's settings, and says what could not be.
    pub(crate) fn copy_settings(&self, home: &Path, private_home: &Path) -> Vec<String> {
        let copy = |own: &Settings| {
            own.copy(home, private_home).err().map(|cause| format!("~/{} is not used: {cause}", own.path))
        };
        self.settings.iter().filter_map(copy).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_preset_loads_by_its_name_and_by_its_program() {
        for (name, program) in Harness::known() {
            assert_eq!([name, program].map(|own| Harness::named(own).unwrap().name), [name; 2]);
        }
    }
}
