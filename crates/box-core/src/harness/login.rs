//! A subscription's login, which is made once and serves all of a user's boxes.
//!
//! The gateway keeps the tokens here. The agent saves their placeholders in files of its own format, and those files
//! are handed on to its other boxes. docs/presets.md describes format 1.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::database;
use crate::git::read;
use crate::place::{Node, Place};

/// Every placeholder of a login's has this in it.
pub const PLACEHOLDER_MARK: &str = "boxPlaceholder00";

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Login {
    /// What the address of its page starts with.
    pub pages: Vec<String>,
    /// The hosts that give out tokens, and how the path for that ends.
    pub token_hosts: Vec<String>,
    pub token_path: String,
    /// Where tokens are renewed, by the path that gave them out, if that is another.
    #[serde(default)]
    pub renewed_at: BTreeMap<String, String>,
    pub(crate) destinations: Vec<String>,
    /// Paths that would trade the login for another secret.
    #[serde(default)]
    pub never: Vec<String>,
    /// Where the agent saves it, below the home. The first has the placeholders.
    #[serde(default)]
    files: Vec<String>,
    /// If those files are SQLite databases: the tables that hold the login.
    #[serde(default)]
    tables: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LoginStore(PathBuf);

impl LoginStore {
    /// `state` is the directory of the user's boxes, with no link in its path.
    pub fn new(state: &Path, harness: &str) -> Self {
        Self(state.join("logins").join(harness))
    }

    pub fn tokens(&self) -> PathBuf {
        self.0.join("tokens.json")
    }

    /// While it is held, no other box renews or replaces the tokens.
    pub fn lock(&self) -> io::Result<File> {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
        File::open(&self.0).and_then(|directory| directory.lock().map(|()| directory))
    }

    /// A refresh token may work only once, so its successor must survive a crash.
    pub fn save(&self, tokens: &[u8]) -> io::Result<()> {
        Place::at(&self.tokens())?.replace(|passing| {
            let mut file = passing.create()?;
            io::Write::write_all(&mut file, tokens).and_then(|()| file.sync_all())
        })
    }

    /// The agent with this private home is about to save a new login.
    pub fn expect_files(&self, private_home: &Path) -> io::Result<()> {
        Place::write(&self.0.join("origin"), private_home.as_os_str().as_encoded_bytes())
    }

    /// False if there was none.
    pub fn forget(&self) -> io::Result<bool> {
        let (_lock, had_one) = (self.lock()?, self.tokens().exists());
        fs::remove_dir_all(&self.0).map(|()| had_one)
    }

    /// Takes in the files of a new login, and gives a home that has none those that are here.
    pub(crate) fn share(&self, login: &Login, private_home: &Path) -> io::Result<()> {
        let (origin, kept) = (self.0.join("origin"), self.0.join("files"));
        let read = |path: &Path| match &login.tables[..] {
            [] => read(path),
            tables => database::excerpt(path, tables),
        };
        let copy = |from: &Path, to: &Path| {
            let mut files =
                login.files.iter().filter_map(|file| Some((to.join(file), read(&from.join(file))?)));
            files.try_for_each(|(place, content)| Place::write(&place, &content))
        };
        let Some(first) = login.files.first().filter(|_| self.tokens().exists()) else { return Ok(()) };
        let is_saved = |home: &PathBuf| {
            read(&home.join(first))
                .is_some_and(|own| memchr::memmem::find(&own, PLACEHOLDER_MARK.as_bytes()).is_some())
        };
        if let Some(home) = fs::read_to_string(&origin).ok().map(PathBuf::from).filter(is_saved) {
            copy(&home, &kept)?;
            // Another box may have been first.
            let _ = fs::remove_file(origin);
        }
        Node::at(&private_home.join(first))?.map_or_else(|| copy(&kept, private_home), |_| Ok(()))
    }
}
