//! What a command prints on its standard output.

use std::fmt::Display;
use std::io::{self, Write};

use serde::Serialize;

use crate::error::{During, Error};

/// A reader that has had enough is no failure.
pub fn print(text: &str) -> Result<(), Error> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.during("cannot print"),
    }
}

pub fn print_each(items: &[impl Display + Serialize], json: bool) -> Result<(), Error> {
    items.iter().try_for_each(|item| match json {
        true => print(&serde_json::to_string(item).map_err(io::Error::from).during("cannot print")?),
        false => print(&item.to_string()),
    })
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
