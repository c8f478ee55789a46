//! `box workflow list` and `validate`.

use std::fmt;
use std::path::PathBuf;

use box_core::LoadError;
use box_core::config::{Config, Sources};
use box_core::text::{clip, printable};
use box_workflow::{Found, Input, Library, Recipe};
use serde::Serialize;

use super::agents;
use crate::error::{Error, notice, say};
use crate::invocation::Invocation;
use crate::output::{count, print, print_each};

#[derive(Serialize)]
struct Listed {
    name: String,
    source: PathBuf,
    description: String,
    inputs: Vec<Input>,
    /// Why it is invalid.
    error: Option<String>,
}

impl fmt::Display for Listed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let inputs: String = self.inputs.iter().map(|input| format!(" {}=…", input.name)).collect();
        let about = match &self.error {
            Some(error) => format!("invalid: {error}"),
            None => format!("{} ({})", clip(&self.description, 400), self.source.display()),
        };
        write!(f, "{}{inputs}\n  {}", printable(&self.name), printable(about.trim_start()))
    }
}

/// The recipe, if this box can run it.
pub(super) fn accept(found: Found, config: &Config, mut tell: impl FnMut(&str)) -> Result<Recipe, LoadError> {
    found.notices.iter().for_each(|text| tell(text));
    let recipe = found.recipe?;
    agents::check(&recipe, config)?.iter().for_each(|text| tell(text));
    Ok(recipe)
}

impl Invocation {
    pub(super) fn library(&self, sources: &Sources, config: &Config) -> Result<Library, LoadError> {
        let beside = sources.config.as_ref().and_then(|file| file.path.parent());
        let projects = [&*config.workspace].into_iter().chain(beside).collect();
        Ok(Library::new(projects, &self.caller.config_root()?))
    }

    pub(super) fn list_recipes(&self, json: bool) -> Result<u8, Error> {
        let config = self.config()?;
        let list = |found: Found| {
            let (name, source) = (found.name.clone(), found.path.clone());
            let (description, inputs, error) = match accept(found, &config, notice) {
                Ok(recipe) => (recipe.description, recipe.inputs, None),
                Err(error) => (String::new(), Vec::new(), Some(error.summary())),
            };
            Listed { name, source, description, inputs, error }
        };
        let all = self.library(&self.sources()?, &config)?.all()?;
        print_each(&Vec::from_iter(all.into_iter().map(list)), json).map(|()| 0)
    }

    pub(super) fn validate_recipes(&self, wanted: Option<&str>) -> Result<u8, Error> {
        let (config, mut status) = (self.config()?, 0);
        let library = self.library(&self.sources()?, &config)?;
        let all = wanted
            .map_or_else(|| library.all(), |name| library.find(name, &self.caller.cwd).map(|own| vec![own]));
        for found in all? {
            match accept(found, &config, notice) {
                Ok(recipe) => {
                    let (path, steps) =
                        (recipe.file.path.to_string_lossy(), count(recipe.steps().count(), "step"));
                    print(&format!("{} is valid: {steps}", printable(&path)))?;
                }
                Err(error) => {
                    say(format_args!("error: {error}"));
                    status = 1;
                }
            }
        }
        Ok(status)
    }
}
