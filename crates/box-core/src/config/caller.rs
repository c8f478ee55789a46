//! The surroundings of a `box` command, which its run is resolved against.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::LoadError;
use crate::paths::Traced;

const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

/// It holds the user's whole environment, so it has no `Debug`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Caller {
    pub cwd: PathBuf,
    env: BTreeMap<String, OsString>,
}

impl Caller {
    pub fn current() -> Result<Self, LoadError> {
        let unusable =
            |cause: String| LoadError::about("the working directory", cause, "change to another directory");
        let cwd = std::env::current_dir().map_err(|error| unusable(error.to_string()))?;
        if cwd.to_str().is_none() {
            return Err(unusable("its path is not UTF-8".into()));
        }
        let env = std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value)));
        Ok(Self { cwd, env: env.collect() })
    }

    /// A variable that is set and not empty.
    pub fn var(&self, name: &str) -> Option<&OsStr> {
        self.env.get(name).map(OsString::as_os_str).filter(|value| !value.is_empty())
    }

    pub fn vars(&self) -> impl Iterator<Item = (&String, &OsString)> {
        self.env.iter()
    }

    pub fn search_path(&self) -> &OsStr {
        self.var("PATH").unwrap_or(DEFAULT_PATH.as_ref())
    }

    pub fn home(&self) -> Result<Traced, LoadError> {
        let unusable = |cause: String| {
            LoadError::about("HOME", cause, "set HOME to the absolute path of your home directory")
        };
        let home = Path::new(self.var("HOME").ok_or_else(|| unusable("it is not set".into()))?);
        if !home.is_absolute() || home.parent().is_none() || home.to_str().is_none() {
            return Err(unusable(format!("{} cannot be a home directory", home.display())));
        }
        // A service account's home need not exist: the sandbox gets a private one at that path.
        Ok(Traced::partial(home))
    }

    /// Where boxes are kept by default, with what the user has trusted.
    pub fn state_root(&self) -> Result<PathBuf, LoadError> {
        self.xdg("XDG_STATE_HOME", ".local/state")
    }

    pub fn config_root(&self) -> Result<PathBuf, LoadError> {
        self.xdg("XDG_CONFIG_HOME", ".config")
    }

    fn xdg(&self, variable: &str, default: &str) -> Result<PathBuf, LoadError> {
        let base = match self.var(variable).map(Path::new).filter(|path| path.is_absolute()) {
            Some(base) => base.to_owned(),
            None => self.home()?.real.join(default),
        };
        Ok(base.join("box"))
    }
}

/// Every executable file that a bare name could mean, in order.
pub fn search<'a>(name: &'a OsStr, search_path: &'a OsStr) -> impl Iterator<Item = PathBuf> + 'a {
    std::env::split_paths(search_path).map(move |directory| directory.join(name)).filter(|path| {
        path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
    })
}
