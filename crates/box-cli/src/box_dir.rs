//! The layout of a box's directory.

use std::fs::{DirBuilder, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use crate::error::{During, Error};

#[derive(Clone)]
pub struct BoxDir(PathBuf);

pub fn create_private(path: &Path) -> Result<(), Error> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path)
        .during(format_args!("cannot create {}", path.display()))
}

impl BoxDir {
    pub fn at(path: PathBuf) -> Self {
        Self(path)
    }

    pub fn create(path: PathBuf) -> Result<Self, Error> {
        let this = Self(path);
        for directory in [this.0.join("run"), this.records()] {
            create_private(&directory)?;
        }
        // Whoever owns it could listen in the supervisor's place, and be sent the user's secrets.
        for directory in [&this.0, &this.0.join("run")] {
            if directory.metadata().during(directory.display())?.uid() != nix::unistd::getuid().as_raw() {
                return Err(Error::ForeignDirectory(directory.clone()));
            }
        }
        Ok(this)
    }

    pub fn private(&self) -> PathBuf {
        self.0.join("private")
    }

    pub fn pins(&self) -> PathBuf {
        self.0.join("private/pins")
    }

    pub fn records(&self) -> PathBuf {
        self.0.join("private/records")
    }

    pub fn history(&self) -> PathBuf {
        self.0.join("private/history")
    }

    pub fn supervisor_log(&self) -> PathBuf {
        self.0.join("run/supervisor.log")
    }

    pub fn open_run(&self) -> Result<RunDir, Error> {
        let path = self.0.join("run");
        File::open(&path).map(RunDir).during(format_args!("cannot open {}", path.display()))
    }
}

/// The directory of the supervisor's socket. The supervisor holds a lock on it for its whole life.
pub struct RunDir(pub File);

impl RunDir {
    /// Through the descriptor, since the real path may be too long for a socket address.
    pub fn socket(&self) -> PathBuf {
        format!("/proc/self/fd/{}/supervisor", self.0.as_raw_fd()).into()
    }
}
