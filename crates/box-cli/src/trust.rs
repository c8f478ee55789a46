//! A `./box.toml` that was merely found is used only once the user has accepted its content.
//!
//! Format 1: `trusted/v1-DIGEST` in the state directory exists for each accepted set of files.

use std::io::{IsTerminal, stdin};
use std::path::PathBuf;

use box_core::config::{Caller, Sources};
use box_core::text::{printable, sha256_hex};

use crate::box_dir::create_private;
use crate::error::{During, Error, say};

/// The digest covers each file's path and text.
fn marker(sources: &Sources, caller: &Caller) -> Result<PathBuf, Error> {
    let files = sources.config.iter().chain(&sources.policy);
    let digests = files
        .flat_map(|file| [file.path.as_os_str().as_encoded_bytes(), file.text.as_bytes()].map(sha256_hex));
    let name = format!("v1-{}", sha256_hex(digests.collect::<String>().as_bytes()));
    Ok(caller.state_root()?.join("trusted").join(name))
}

pub fn require(sources: &Sources, caller: &Caller) -> Result<(), Error> {
    match &sources.config {
        Some(config) if !marker(sources, caller)?.exists() => Err(Error::Untrusted(config.path.clone())),
        _ => Ok(()),
    }
}

/// Asks the person, if there is a terminal.
pub fn confirm(question: &str) -> bool {
    say(format_args!("{question} [y/N]"));
    let mut answer = String::new();
    stdin().is_terminal()
        && stdin().read_line(&mut answer).is_ok()
        && matches!(answer.trim(), "y" | "Y" | "yes")
}

pub fn grant(sources: &Sources, caller: &Caller, yes: bool) -> Result<(), Error> {
    if sources.config.is_none() {
        return Err(Error::NothingToTrust);
    }
    if !yes {
        for file in sources.config.iter().chain(&sources.policy) {
            let lines: Vec<_> =
                file.text.lines().map(|line| printable(&line.replace('\t', "    ")).into_owned()).collect();
            say(format_args!("{}:\n    {}", printable(&file.path.to_string_lossy()), lines.join("\n    ")));
        }
        confirm("trust these files?").then_some(()).ok_or(Error::NotConfirmed("trusted"))?;
    }
    let marker = marker(sources, caller)?;
    marker.parent().map_or(Ok(()), create_private)?;
    std::fs::write(&marker, "").during(format_args!("cannot write {}", marker.display()))
}
