//! Which box a command line means.

use std::path::{Path, PathBuf};

use box_core::LoadError;
use box_core::config::{AdHoc, Caller, Config, FILE_NAME, Overrides, Sources};

use crate::arguments::RunFlags;
use crate::box_dir::BoxDir;
use crate::error::{self, Error};
use crate::protocol::{Job, Opening};
use crate::{client, trust};

pub struct Invocation {
    pub caller: Caller,
    /// The configuration, if `--config` has named it.
    pub named: Option<PathBuf>,
    pub name: Option<String>,
}

impl Invocation {
    pub fn file(&self) -> Option<PathBuf> {
        self.named
            .clone()
            .or_else(|| self.caller.cwd.join(FILE_NAME).symlink_metadata().is_ok().then(|| FILE_NAME.into()))
    }

    pub fn sources(&self) -> Result<Sources, LoadError> {
        trust::read(self.file().as_deref(), self.named.is_some(), &self.caller)
    }

    /// The same, with a file that was only found taken as it is written. Nothing may be run with that.
    pub fn as_written(&self) -> Self {
        Self { caller: self.caller.clone(), named: self.file(), name: self.name.clone() }
    }

    pub fn overrides(&self) -> Overrides {
        Overrides { name: self.name.clone(), ..Overrides::default() }
    }

    pub fn config(&self) -> Result<Config, LoadError> {
        let config = Config::load(&self.sources()?, &self.caller, &self.overrides())?;
        config.notices.iter().for_each(|text| error::notice(text));
        Ok(config)
    }

    /// Whether or not the rest of the configuration is valid.
    pub fn box_dir(&self) -> Result<BoxDir, LoadError> {
        let locate =
            |file: Option<&Path>| Config::locate(file, &self.caller, &self.overrides()).map(BoxDir::at);
        let own = locate(self.file().as_deref());
        // A file that is not trusted does not choose the box, unless it did when that was started.
        if self.sources().is_ok_and(|sources| sources.untrusted)
            && !own.as_ref().is_ok_and(BoxDir::is_running)
        {
            locate(None)
        } else {
            own
        }
    }

    /// What a supervisor is told, which it will act on.
    pub fn opening(&self, overrides: Overrides) -> Result<Opening, Error> {
        Ok(Opening {
            sources: self.sources()?,
            caller: self.caller.clone(),
            overrides,
            named: self.named.is_some(),
        })
    }

    pub fn flagged(&self, RunFlags { grants, publish, preset: presets }: RunFlags) -> Overrides {
        let (read, write, allow_hosts) = (grants.read, grants.write, grants.allow_host);
        Overrides { read, write, allow_hosts, publish, presets, ..self.overrides() }
    }

    pub fn run(&self, job: Job, flags: RunFlags, server: Option<AdHoc>) -> Result<u8, Error> {
        let program = match &job {
            Job::Agent(words) | Job::Command(words) => {
                words.first().map(|word| word.to_string_lossy().into())
            }
            _ => None,
        };
        let start = client::start(job, flags.grants.quiet);
        let opening = self.opening(Overrides { program, server, ..self.flagged(flags) })?;
        let loaded = Config::load(&opening.sources, &self.caller, &opening.overrides)?;
        loaded.notices.iter().filter(|_| !start.quiet).for_each(|text| error::notice(text));
        if start.is_narrated() {
            show_banner(&loaded, start.attended);
        }
        client::run(&BoxDir::at(loaded.box_dir).create()?, opening, start)
    }
}

pub fn show_banner(config: &Config, attended: bool) {
    for (topic, text) in config.overview(attended) {
        error::say(format_args!("{topic:<7}  {}", box_core::text::printable(&text)));
    }
}
