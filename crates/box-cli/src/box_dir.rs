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

    pub fn create(self) -> Result<Self, Error> {
        for directory in [self.0.join("run"), self.records()] {
            create_private(&directory)?;
        }
        Ok(self)
    }

    pub fn private(&self) -> PathBuf {
        self.0.join(box_core::config::PRIVATE)
    }

    pub fn pins(&self) -> PathBuf {
        self.private().join("pins")
    }

    pub fn records(&self) -> PathBuf {
        box_core::records::files::directory(&self.private())
    }

    /// `box watch` keeps it locked.
    pub fn watchers(&self) -> PathBuf {
        self.0.join("run/watchers")
    }

    pub fn is_running(&self) -> bool {
        self.open_run().is_ok_and(|run_dir| run_dir.0.try_lock().is_err())
    }

    pub fn supervisor_log(&self) -> PathBuf {
        self.0.join("run/supervisor.log")
    }

    /// False if nothing has ever been run in it.
    pub fn exists(&self) -> bool {
        self.0.join("run").exists()
    }

    pub fn open_run(&self) -> Result<RunDir, Error> {
        let path = self.0.join("run");
        // Whoever owns it could listen in the supervisor's place, and be sent the user's secrets.
        for directory in [&self.0, &path] {
            if directory.metadata().during(directory.display())?.uid() != nix::unistd::getuid().as_raw() {
                return Err(Error::ForeignDirectory(directory.clone()));
            }
        }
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
