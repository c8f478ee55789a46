//! Pinned objects of a sandbox's file tree, and their true paths.

use std::ffi::{CStr, CString, OsStr, OsString};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use box_core::FileOperation;
use box_core::paths::below;
use nix::dir::Dir;
use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, OpenHow, ResolveFlag, openat, openat2};
use nix::sys::stat::{FileStat, Mode, fstat, fstatat};

use super::call::{Call, PATH_MAX, Result};
use super::entries::require_one_mount;
use super::{FileId, Mediator};
use crate::sys;

pub(super) const HANDLE: OFlag = OFlag::O_PATH.union(OFlag::O_CLOEXEC);
pub(super) const DELETED: &[u8] = b" (deleted)";

const MAX_TRUE_PATH: usize = 64 << 10;
const MAX_DEEP_FILES: usize = 256;

/// A path as a call gives it.
pub(super) struct Name {
    pub directory: i32,
    pub path: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Origin {
    /// The path leads to it in the sandbox's view.
    Named,
    /// One of the standard streams that came from outside.
    Inherited,
    /// It has lost the name that it was opened by, and that path is as good as any to judge it by.
    Former,
    /// A pipe, a deleted file or the like, reached by a descriptor. Its path is only a description.
    Nameless,
}

pub(super) struct Object {
    pub fd: OwnedFd,
    pub stat: FileStat,
    pub path: PathBuf,
    pub origin: Origin,
    /// The flags of the caller's descriptor, if it was reached by one. Otherwise it is as good as a handle.
    pub held: OFlag,
}

/// A name in a pinned directory, which need not exist.
pub(super) struct Entry {
    pub directory: OwnedFd,
    pub name: OsString,
    /// Whether the path ended in a slash, which demands a directory.
    pub slash: bool,
    pub path: PathBuf,
}

pub(super) enum Found {
    Object(Object),
    Missing(Entry),
}

pub(super) fn kind(stat: &FileStat) -> u32 {
    stat.st_mode & libc::S_IFMT
}

pub(super) fn identity(stat: &FileStat) -> FileId {
    (stat.st_dev, stat.st_ino)
}

pub(super) fn into_path(bytes: Vec<u8>) -> PathBuf {
    OsString::from_vec(bytes).into()
}

pub(super) fn components(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|component| !component.is_empty())
}

impl Object {
    pub fn named(fd: OwnedFd, path: PathBuf) -> Result<Self> {
        Ok(Self { stat: fstat(&fd)?, fd, path, origin: Origin::Named, held: HANDLE })
    }

    pub fn is(&self, wanted: u32) -> bool {
        kind(&self.stat) == wanted
    }

    pub fn is_held_for_writing(&self) -> bool {
        !self.held.contains(OFlag::O_PATH)
            && matches!(self.held & OFlag::O_ACCMODE, OFlag::O_WRONLY | OFlag::O_RDWR)
    }

    /// Its name among the supervisor's descriptors, through which it can be opened or changed.
    pub fn handle(&self) -> CString {
        handle(self.fd.as_fd())
    }

    pub fn full_handle(&self) -> CString {
        CString::new(format!("/proc/self/fd/{}", self.fd.as_raw_fd())).unwrap_or_default()
    }
}

/// A descriptor's name among the supervisor's own.
pub(super) fn handle(fd: BorrowedFd) -> CString {
    CString::new(fd.as_raw_fd().to_string()).unwrap_or_default()
}

impl Entry {
    /// Whether it is `.`, `..` or the root, which no call can create, remove or rename.
    pub fn is_special(&self) -> bool {
        matches!(self.name.as_bytes(), b"." | b".." | b"/")
    }

    pub fn stat(&self) -> Result<Option<FileStat>> {
        match fstatat(&self.directory, self.name.as_os_str(), AtFlags::AT_SYMLINK_NOFOLLOW) {
            Err(Errno::ENOENT) => Ok(None),
            found => found.map(Some),
        }
    }

    pub fn pin(&self) -> Result<Object> {
        let fd = openat(&self.directory, self.name.as_os_str(), HANDLE | OFlag::O_NOFOLLOW, Mode::empty())?;
        Object::named(fd, self.path.clone())
    }
}

impl Mediator {
    /// Pins the object at a true path, which has no link before its last place.
    pub(super) fn pin(&self, path: &Path) -> Result<Object> {
        let how = OpenHow::new()
            .flags(HANDLE | OFlag::O_NOFOLLOW)
            .resolve(ResolveFlag::RESOLVE_NO_SYMLINKS | ResolveFlag::RESOLVE_IN_ROOT);
        let (mut rest, mut above) = (path.as_os_str().as_bytes(), None::<OwnedFd>);
        while rest.len() >= PATH_MAX {
            let part;
            (part, rest) = rest.split_at(
                rest[..PATH_MAX]
                    .iter()
                    .rposition(|&byte| byte == b'/')
                    .filter(|&at| at > 0)
                    .ok_or(Errno::ENAMETOOLONG)?,
            );
            above = Some(openat2(above.as_ref().unwrap_or(&*self.tether.root), part, how)?);
        }
        Object::named(openat2(above.as_ref().unwrap_or(&*self.tether.root), rest, how)?, path.to_owned())
    }

    /// Opens afresh what one of the supervisor's descriptors refers to.
    pub(super) fn reopen(&self, fd: impl AsFd, flags: OFlag) -> Result<OwnedFd> {
        openat(&self.own_descriptors, &*handle(fd.as_fd()), flags | OFlag::O_CLOEXEC, Mode::empty())
    }

    /// The entry for a true path.
    pub(super) fn entry_at(&self, path: &Path) -> Option<Entry> {
        let (directory, name) = (self.pin(path.parent()?).ok()?.fd, path.file_name()?.to_owned());
        Some(Entry { directory, name, slash: false, path: path.to_owned() })
    }
}

impl Call<'_> {
    /// What the kernel calls an open object. In the sandbox's mounts, that is its true path.
    pub(super) fn describe(&self, fd: BorrowedFd) -> Result<Vec<u8>> {
        match sys::file::read_link(self.mediator.own_descriptors.as_fd(), &handle(fd)) {
            Err(Errno::ENAMETOOLONG) => self.describe_deep(fd),
            described => described,
        }
    }

    /// The kernel cannot spell a path past PATH_MAX. A directory's is found from its parent's
    /// listing, and a file's is remembered from when it was opened.
    fn describe_deep(&self, fd: BorrowedFd) -> Result<Vec<u8>> {
        let stat = fstat(fd)?;
        let same = |found: FileStat| identity(&found) == identity(&stat);
        if kind(&stat) != libc::S_IFDIR {
            let path = self.mediator.deep_files.lock().get(&identity(&stat)).cloned();
            let path = path.filter(|path| self.mediator.pin(path).is_ok_and(|found| same(found.stat)));
            return path.map(|path| path.into_os_string().into_vec()).ok_or(Errno::ENAMETOOLONG);
        }
        let (mut wanted, mut below, mut at) = (identity(&stat), Vec::new(), None::<Dir>);
        while below.len() + PATH_MAX <= MAX_TRUE_PATH {
            let flags = OFlag::O_DIRECTORY | OFlag::O_CLOEXEC;
            let mut parent = Dir::openat(at.as_ref().map_or(fd, AsFd::as_fd), "..", flags, Mode::empty())?;
            let siblings: Vec<_> = parent.iter().collect::<Result<_>>()?;
            let is_it = |name: &&CStr| {
                fstatat(&parent, *name, AtFlags::AT_SYMLINK_NOFOLLOW)
                    .is_ok_and(|own| identity(&own) == wanted)
            };
            let name = siblings.iter().map(|entry| entry.file_name()).find(is_it).ok_or(Errno::ENOENT)?;
            below = [&b"/"[..], name.to_bytes(), &below].concat();
            match sys::file::read_link(self.mediator.own_descriptors.as_fd(), &handle(parent.as_fd())) {
                Err(Errno::ENAMETOOLONG) => (wanted, at) = (identity(&fstat(&parent)?), Some(parent)),
                above => return above.map(|above| [above, below].concat()),
            }
        }
        Err(Errno::ENAMETOOLONG)
    }

    /// Notes the path of a file that is being opened, if the kernel would not be able to tell it.
    pub(super) fn remember_if_deep(&self, path: &Path, fd: &OwnedFd) {
        if path.as_os_str().len() >= PATH_MAX
            && let Ok(stat) = fstat(fd)
        {
            let mut deep = self.mediator.deep_files.lock();
            if deep.len() == MAX_DEEP_FILES {
                deep.clear();
            }
            deep.insert(identity(&stat), path.to_owned());
        }
    }

    /// Finds out what a descriptor refers to, and keeps that very descriptor.
    pub(super) fn identify(&self, fd: OwnedFd) -> Result<Object> {
        let (mediator, stat) = (self.mediator, fstat(&fd)?);
        let description = self.describe(fd.as_fd())?;
        let path = Path::new(OsStr::from_bytes(&description));
        let same = |found: Object| identity(&found.stat) == identity(&stat);
        let in_view = || {
            let above = path.ancestors().skip(1).find_map(|above| self.mediator.pin(above).ok());
            above.is_some_and(|above| require_one_mount(above.fd.as_fd(), fd.as_fd()).is_ok())
        };
        let origin = if mediator.inherited.contains(&identity(&stat)) {
            Origin::Inherited
        } else if path.is_absolute() && self.mediator.pin(path).is_ok_and(same) {
            return Ok(Object {
                fd,
                stat,
                path: into_path(description),
                origin: Origin::Named,
                held: HANDLE,
            });
        } else if mediator.rules.is_uniform()
            && path.is_absolute()
            && !mediator.rules.view().lacks(FileOperation::ReadContent, path)
            && in_view()
            && !mediator.was_staged(&stat)
        {
            Origin::Former
        } else {
            Origin::Nameless
        };
        let path = into_path(description.strip_suffix(DELETED).unwrap_or(&description).to_vec());
        Ok(Object { fd, stat, path, origin, held: HANDLE })
    }

    /// The caller's working directory, or what one of its descriptors refers to.
    pub(super) fn base(&self, directory: i32) -> Result<OwnedFd> {
        if directory != libc::AT_FDCWD {
            return self.handle_on(directory);
        }
        openat(&self.mediator.proc, &*self.proc_name("cwd"), HANDLE, Mode::empty())
    }

    pub(super) fn base_path(&self, directory: i32) -> Result<Vec<u8>> {
        let name = match directory {
            libc::AT_FDCWD => self.proc_name("cwd"),
            fd => self.proc_name(format_args!("fd/{fd}")),
        };
        sys::file::read_link(self.mediator.proc.as_fd(), &name)
    }
}

/// The process that a path in the sandbox's `/proc` belongs to.
pub(super) fn proc_process(path: &Path) -> Option<u64> {
    let first = components(below(path, Path::new("/proc"))?).next()?;
    std::str::from_utf8(first).ok()?.parse().ok()
}
