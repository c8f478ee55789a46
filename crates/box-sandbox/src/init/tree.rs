//! Places files, links and mounts in the root that is being built, never through a link.
//!
//! Part of that root is the private home, where an earlier run may have left anything.

use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags, OFlag, OpenHow, ResolveFlag, openat, openat2, readlinkat, renameat};
use nix::sys::stat::{Mode, fstat, fstatat, mkdirat};
use nix::unistd::{UnlinkatFlags, symlinkat, unlinkat};

use crate::error::During;
use crate::{SetupError, sys};

const HANDLE: OFlag = OFlag::O_PATH.union(OFlag::O_CLOEXEC).union(OFlag::O_NOFOLLOW);

pub(super) struct Tree {
    pub root: OwnedFd,
    /// Host trees (true) and the covers in them (false). Nothing is created or moved in a host tree.
    hosted: Vec<(PathBuf, bool)>,
}

/// Opens a host path that must have no link in it.
pub(super) fn pin(path: &Path) -> nix::Result<OwnedFd> {
    let how =
        OpenHow::new().flags(OFlag::O_PATH | OFlag::O_CLOEXEC).resolve(ResolveFlag::RESOLVE_NO_SYMLINKS);
    openat2(AT_FDCWD, path, how)
}

impl Tree {
    pub fn new(root: OwnedFd) -> Self {
        Self { root, hosted: Vec::new() }
    }

    fn parent<'a>(&self, path: &'a Path) -> nix::Result<(OwnedFd, &'a OsStr)> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::EINVAL)?;
        Ok((self.directory(parent)?, name))
    }

    pub fn existing(&self, path: &Path, flags: OFlag) -> nix::Result<OwnedFd> {
        let how = OpenHow::new()
            .flags(HANDLE | flags)
            .resolve(ResolveFlag::RESOLVE_NO_SYMLINKS | ResolveFlag::RESOLVE_IN_ROOT);
        openat2(&self.root, path, how)
    }

    pub fn directory(&self, path: &Path) -> nix::Result<OwnedFd> {
        self.existing(path, OFlag::O_DIRECTORY).or_else(|_| self.entry(path, libc::S_IFDIR))
    }

    /// A directory or an empty file at `path`, made if need be.
    fn entry(&self, path: &Path, kind: u32) -> nix::Result<OwnedFd> {
        let (parent, name) = self.parent(path)?;
        let found =
            fstatat(&parent, name, AtFlags::AT_SYMLINK_NOFOLLOW).map(|stat| stat.st_mode & libc::S_IFMT);
        let fits = |found: u32| found != libc::S_IFLNK && (found == libc::S_IFDIR) == (kind == libc::S_IFDIR);
        if !found.is_ok_and(fits) {
            self.make_room(path, &parent, name)?;
            let made = if kind == libc::S_IFDIR {
                mkdirat(&parent, name, Mode::from_bits_truncate(0o755))
            } else {
                create(&parent, name).map(drop)
            };
            // Another run may be making the same place in the shared home.
            made.or_else(|errno| if errno == Errno::EEXIST { Ok(()) } else { Err(errno) })?;
        }
        let entry = openat(&parent, name, HANDLE, Mode::empty())?;
        if fits(fstat(&entry)?.st_mode & libc::S_IFMT) { Ok(entry) } else { Err(Errno::ENOTDIR) }
    }

    /// Moves aside what is in the way, so that nothing a sandbox saved is lost.
    fn make_room(&self, path: &Path, parent: &OwnedFd, name: &OsStr) -> nix::Result<()> {
        if self.hosted.iter().rfind(|(tree, _)| path.starts_with(tree)).is_some_and(|(_, hosted)| *hosted) {
            return Err(Errno::ENOENT);
        }
        match fstatat(parent, name, AtFlags::AT_SYMLINK_NOFOLLOW) {
            // What the other mode has put there holds nothing.
            Ok(_) if unlinkat(parent, name, UnlinkatFlags::RemoveDir).is_ok() => Ok(()),
            Ok(stat) => {
                let aside = format!("{}.moved-{}", name.to_string_lossy(), stat.st_ino);
                renameat(parent, name, parent, aside.as_str())
            }
            Err(_) => Ok(()),
        }
    }

    pub fn write(&self, path: impl AsRef<Path>, content: impl AsRef<[u8]>) -> Result<File, SetupError> {
        let path = path.as_ref();
        let write = || {
            let (parent, name) = self.parent(path)?;
            let mut file = File::from(create(&parent, name)?);
            file.write_all(content.as_ref()).map(|()| file)
        };
        write().during(format_args!("writing {}", path.display()))
    }

    pub fn link(&self, path: impl AsRef<Path>, target: impl AsRef<Path>) -> Result<(), SetupError> {
        let (path, target) = (path.as_ref(), target.as_ref());
        let link = || {
            let (parent, name) = self.parent(path)?;
            let in_place = || readlinkat(&parent, name).is_ok_and(|found| found == target);
            match symlinkat(target, &parent, name) {
                Err(Errno::EEXIST) if in_place() => Ok(()),
                Err(Errno::EEXIST) => {
                    self.make_room(path, &parent, name)?;
                    symlinkat(target, &parent, name)
                }
                made => made,
            }
        };
        link().during(format_args!("linking {}", path.display()))
    }

    /// Shows `source`, with what is mounted below it, at `path`.
    pub fn bind(&self, source: &OwnedFd, path: &Path, attributes: u64) -> Result<(), SetupError> {
        let bind = || {
            let mount = sys::mount::copy(source.as_fd())?;
            sys::mount::restrict(mount.as_fd(), attributes, true)?;
            let point = self.entry(path, fstat(source)?.st_mode & libc::S_IFMT)?;
            sys::mount::attach(mount.as_fd(), point.as_fd())
        };
        bind().during(format_args!("mounting {}", path.display()))
    }

    /// As [`Self::bind`], for a host path at its own place.
    pub fn host(&mut self, path: &Path, attributes: u64) -> Result<(), SetupError> {
        self.bind(&pin(path).during(format_args!("opening {}", path.display()))?, path, attributes)?;
        self.hosted.push((path.to_owned(), true));
        Ok(())
    }

    /// Mounts a new file system at `path`.
    pub fn create(
        &self,
        path: impl AsRef<Path>,
        kind: &CStr,
        options: &[(&CStr, &CStr)],
        attributes: u64,
    ) -> Result<OwnedFd, SetupError> {
        let path = path.as_ref();
        let create = || {
            let mount = sys::mount::create(kind, options, attributes)?;
            sys::mount::attach(mount.as_fd(), self.directory(path)?.as_fd())?;
            Ok::<_, Errno>(mount)
        };
        create().during(format_args!("mounting {}", path.display()))
    }

    /// Covers a host directory with an empty one, in which mounts can be made until it is sealed.
    pub fn cover(&mut self, path: &Path, attributes: u64) -> Result<OwnedFd, SetupError> {
        let cover = self.create(path, c"tmpfs", &[(c"mode", c"0755")], attributes)?;
        self.hosted.push((path.to_owned(), false));
        Ok(cover)
    }
}

fn create(parent: &OwnedFd, name: &OsStr) -> nix::Result<OwnedFd> {
    let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
    openat(parent, name, flags, Mode::from_bits_truncate(0o644))
}
