//! Reaching a path from outside, where a sandbox may have put a link at any step of it.

use std::ffi::OsString;
use std::fs::{File, Metadata, Permissions};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags, OFlag, OpenHow, ResolveFlag, openat, openat2, readlinkat, renameat};
use nix::sys::stat::{Mode, mkdirat};
use nix::unistd::{UnlinkatFlags, linkat, unlinkat};

use crate::text::random_hex;

fn pin(path: &Path) -> nix::Result<OwnedFd> {
    let how = OpenHow::new()
        .flags(OFlag::O_PATH | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC)
        .resolve(ResolveFlag::RESOLVE_NO_SYMLINKS);
    match openat2(AT_FDCWD, path, how) {
        Err(Errno::ENAMETOOLONG) => {
            path.iter().try_fold(pin(Path::new("/"))?, |above, name| openat2(above, name, how))
        }
        pinned => pinned,
    }
}

/// A pinned object, which may be a link.
pub struct Node {
    handle: File,
    pub metadata: Metadata,
}

impl Node {
    /// `None` if nothing is there, or if the way there has a link in it.
    pub fn at(path: &Path) -> io::Result<Option<Self>> {
        match pin(path) {
            Err(Errno::ENOENT | Errno::ENOTDIR | Errno::ELOOP) => Ok(None),
            handle => Self::of(handle?).map(Some),
        }
    }

    pub fn of(handle: OwnedFd) -> io::Result<Self> {
        let handle = File::from(handle);
        Ok(Self { metadata: handle.metadata()?, handle })
    }

    fn own_path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.handle.as_raw_fd()).into()
    }

    /// Only a regular file is opened.
    pub(crate) fn open(&self, options: &std::fs::OpenOptions) -> io::Result<File> {
        if self.metadata.is_file() { options.open(self.own_path()) } else { Err(Errno::EINVAL.into()) }
    }

    pub(crate) fn read(&self) -> io::Result<File> {
        self.open(File::options().read(true))
    }

    pub(crate) fn target(&self) -> Option<PathBuf> {
        self.metadata.is_symlink().then(|| readlinkat(&self.handle, "").ok())?.map(Into::into)
    }

    pub(crate) fn set_mode(&self, mode: u32) -> io::Result<()> {
        if self.metadata.is_symlink() {
            return Err(Errno::ELOOP.into());
        }
        std::fs::set_permissions(self.own_path(), Permissions::from_mode(mode & 0o7777))
    }

    /// Gives it another name.
    pub(crate) fn link(&self, place: &Place) -> io::Result<()> {
        let follow = AtFlags::AT_SYMLINK_FOLLOW;
        Ok(linkat(AT_FDCWD, &self.own_path(), &place.directory, &*place.name, follow)?)
    }
}

/// A name in a pinned directory.
pub struct Place {
    pub directory: OwnedFd,
    pub name: OsString,
}

impl Place {
    pub fn at(path: &Path) -> io::Result<Self> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::EINVAL)?;
        Ok(Self { directory: pin(parent)?, name: name.into() })
    }

    /// As [`Self::at`], with the directories above it made if need be.
    pub fn made(path: &Path) -> io::Result<Self> {
        match (Self::at(path), path.parent()) {
            (Err(error), Some(parent)) if error.kind() == io::ErrorKind::NotFound => {
                let above = Self::made(parent)?;
                // Another run may have just made it.
                let _ = mkdirat(&above.directory, &*above.name, Mode::S_IRWXU);
                Self::at(path)
            }
            (found, _) => found,
        }
    }

    pub fn create(&self) -> io::Result<File> {
        let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
        let file = File::from(openat(&self.directory, &*self.name, flags, Mode::empty())?);
        // A mediator's thread has its caller's umask.
        file.set_permissions(Permissions::from_mode(0o600)).map(|()| file)
    }

    pub fn remove(&self, directory: bool) -> io::Result<()> {
        let flag = if directory { UnlinkatFlags::RemoveDir } else { UnlinkatFlags::NoRemoveDir };
        Ok(unlinkat(&self.directory, &*self.name, flag)?)
    }

    /// Has `make` put something beside it, which then takes its place in one step.
    pub fn replace(&self, make: impl FnOnce(&Self) -> io::Result<()>) -> io::Result<()> {
        let passing =
            Self { directory: self.directory.try_clone()?, name: format!(".box-{}", random_hex(8)).into() };
        let made = make(&passing)
            .and_then(|()| Ok(renameat(&self.directory, &*passing.name, &self.directory, &*self.name)?));
        // A rename between two names of one file leaves both.
        let _ = passing.remove(false);
        made
    }

    /// Writes a file that only its owner can read.
    pub fn write(path: &Path, content: &[u8]) -> io::Result<()> {
        Self::made(path)?.replace(|passing| io::Write::write_all(&mut passing.create()?, content))
    }
}
