//! A recipe's inputs, from the command line or from the person.

use std::collections::BTreeMap;
use std::io::{self, Write};

use box_core::text::{clip, printable};
use box_workflow::Input;

use super::Refusal;
use crate::client::is_attended;

pub(super) fn gather(declared: &[Input], words: &[String]) -> Result<BTreeMap<String, String>, Refusal> {
    let (mut values, names) = (BTreeMap::new(), || declared.iter().map(|input| input.name.clone()));
    for word in words {
        let (key, value) = word.split_once('=').ok_or_else(|| Refusal::NotAnInput(word.clone()))?;
        if !names().any(|name| name == key) {
            return Err(Refusal::UnknownInput { key: key.into(), declared: names().collect() });
        } else if values.insert(key.to_owned(), value.to_owned()).is_some() {
            return Err(Refusal::RepeatedInput(key.into()));
        }
    }
    for input in declared {
        if !values.contains_key(&input.name) {
            let missing =
                || Refusal::MissingInputs(names().filter(|name| !values.contains_key(name)).collect());
            values.insert(input.name.clone(), ask(input).ok_or_else(missing)?);
        }
    }
    Ok(values)
}

fn ask(Input { name, hint }: &Input) -> Option<String> {
    let hint = if hint.is_empty() { String::new() } else { format!(" ({})", printable(&clip(hint, 200))) };
    is_attended().then(|| write!(io::stderr(), "box: input {name}{hint}: "))?.ok()?;
    io::stdin().lines().next()?.ok()
}
