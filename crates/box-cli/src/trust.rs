//! A `./box.toml` that was merely found can only tighten until the user has accepted its content.
//!
//! Format 1: `trusted/v1-DIGEST` in the state directory exists for each accepted set of files.

use std::io::{IsTerminal, stdin};
use std::path::{Path, PathBuf};

use box_core::config::{Caller, Sources};
use box_core::text::{printable, printable_lines, sha256_hex};
use box_core::{LoadError, SourceFile};

use crate::box_dir::create_private;
use crate::error::{During, Error, say};

const MAX_FILES: usize = 1000;

/// The configuration, its policy, and what is in `.box` beside it.
fn covered(sources: &Sources) -> Result<Vec<SourceFile>, LoadError> {
    let mut files: Vec<_> = sources.config.iter().chain(&sources.policy).cloned().collect();
    let (mut places, mut seen) =
        (Vec::from_iter(sources.config.as_ref().map(|file| file.path.with_file_name(".box"))), 0);
    while let Some(place) = places.pop() {
        seen += 1;
        if seen > MAX_FILES {
            return Err(LoadError::about(".box", "it has more than 1,000 entries", "move some of them"));
        } else if place.is_file() {
            files.push(SourceFile::read(&place)?);
        }
        places.extend(place.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()));
        places.sort();
    }
    Ok(files)
}

/// The digest covers each file's path and text.
fn marker(sources: &Sources, caller: &Caller) -> Result<PathBuf, LoadError> {
    let files = covered(sources)?;
    let digests = files
        .iter()
        .flat_map(|file| [file.path.as_os_str().as_encoded_bytes(), file.text.as_bytes()].map(sha256_hex));
    let name = format!("v1-{}", sha256_hex(digests.collect::<String>().as_bytes()));
    Ok(caller.state_root()?.join("trusted").join(name))
}

/// Reads a box's files. Unless the configuration was `named`, they are marked if they are not trusted.
pub fn read(path: Option<&Path>, named: bool, caller: &Caller) -> Result<Sources, LoadError> {
    let sources = Sources::read(path, caller)?;
    Ok(Sources {
        untrusted: !named && sources.config.is_some() && !marker(&sources, caller)?.exists(),
        ..sources
    })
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
        for file in covered(sources)? {
            let lines = printable_lines(&file.text).replace('\n', "\n    ");
            say(format_args!("{}:\n    {lines}", printable(&file.path.to_string_lossy())));
        }
        confirm("trust these files?").then_some(()).ok_or(Error::NotConfirmed("trusted"))?;
    }
    let marker = marker(sources, caller)?;
    marker.parent().map_or(Ok(()), create_private)?;
    std::fs::write(&marker, "").during(format_args!("cannot write {}", marker.display()))
}
