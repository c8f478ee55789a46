//! Which box a command line means.

use std::path::PathBuf;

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
        self.file().map_or(Ok(Sources::default()), |path| Sources::read(&path, &self.caller))
    }

    pub fn overrides(&self) -> Overrides {
        Overrides { name: self.name.clone(), ..Overrides::default() }
    }

    pub fn config(&self) -> Result<Config, LoadError> {
        Config::load(&self.sources()?, &self.caller, &self.overrides())
    }

    /// Whether or not the rest of the configuration is valid.
    pub fn box_dir(&self) -> Result<BoxDir, LoadError> {
        Config::locate(self.file().as_deref(), &self.caller, &self.overrides()).map(BoxDir::at)
    }

    /// What a supervisor is told, which it will act on.
    pub fn opening(&self, overrides: Overrides) -> Result<Opening, Error> {
        let (sources, named) = (self.sources()?, self.named.is_some());
        if !named {
            trust::require(&sources, &self.caller)?;
        }
        Ok(Opening { sources, caller: self.caller.clone(), overrides, named })
    }

    pub fn run(
        &self,
        job: Job,
        RunFlags { grants, publish }: RunFlags,
        server: Option<AdHoc>,
    ) -> Result<u8, Error> {
        let (read, write, allow_hosts) = (grants.read, grants.write, grants.allow_host);
        let overrides = Overrides { read, write, allow_hosts, publish, server, ..self.overrides() };
        let opening = match self.opening(overrides.clone()) {
            // A client starts its servers in whatever project is open.
            Err(Error::Untrusted(_)) if overrides.server.is_some() && self.named.is_none() => {
                error::notice("./box.toml is not trusted, so this server runs without it");
                Opening { sources: Sources::default(), caller: self.caller.clone(), overrides, named: false }
            }
            opening => opening?,
        };

        let loaded = Config::load(&opening.sources, &self.caller, &opening.overrides)?;
        loaded.notices.iter().filter(|_| !grants.quiet).for_each(|text| error::notice(text));
        client::run(&BoxDir::create(loaded.box_dir)?, opening, client::start(job, grants.quiet))
    }
}
