//! Copies those of the user's settings that hold no secret and run nothing.

use std::error::Error;
use std::path::Path;

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::place::{Node, Place};

/// An agent's file of state can be much larger than its settings.
const MAX_BYTES: u64 = 64 << 20;

type Table = Map<String, Value>;

/// A file below the home, in JSON or TOML.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Settings {
    pub path: String,
    /// Only these keys are copied.
    keep: Vec<String>,
    /// Whether the sandbox's copy goes its own way, where it would otherwise follow the user's edits.
    #[serde(default)]
    once: bool,
    /// What a new copy starts with.
    #[serde(default)]
    start: Table,
}

impl Settings {
    fn parse(&self, file: Option<&Node>) -> Result<Table, Box<dyn Error>> {
        let Some(file) = file.filter(|file| file.metadata.len() > 0) else { return Ok(Table::new()) };
        let text = std::io::read_to_string(std::io::Read::take(file.read()?, MAX_BYTES))?;
        let text = text.trim_start_matches('\u{feff}');
        // A parser's own message could quote a secret.
        Ok(match self.path.ends_with(".toml") {
            true => toml::from_str(text).map_err(|_| "it is not valid TOML")?,
            false => jsonc_parser::parse_to_serde_value(text, &Default::default())
                .map_err(|_| "it is not valid JSON")?,
        })
    }

    pub fn copy(&self, home: &Path, private_home: &Path) -> Result<(), Box<dyn Error>> {
        let place = private_home.join(&self.path);
        let users = home.join(&self.path).canonicalize().map_or(Ok(None), |real| Node::at(&real))?;
        let own = Node::at(&place)?;
        let modified = |file: &Option<Node>| file.as_ref().and_then(|file| file.metadata.modified().ok());
        let is_due = if own.is_some() {
            !self.once && modified(&users) > modified(&own)
        } else {
            users.is_some() || !self.start.is_empty()
        };
        if !is_due {
            return Ok(());
        }
        let mut table = self.start.clone();
        table.extend(self.parse(own.as_ref())?);
        table.extend(self.parse(users.as_ref())?.into_iter().filter(|(key, _)| self.keep.contains(key)));
        let text = if self.path.ends_with(".toml") {
            toml::to_string(&table)?
        } else {
            serde_json::to_string_pretty(&table)?
        };
        Ok(Place::write(&place, text.as_bytes())?)
    }
}
