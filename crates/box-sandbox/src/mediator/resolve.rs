//! Looks a path up as the caller would, ending with the object pinned and its true path known.
//!
//! The kernel is never allowed to follow a link for us: it would do so from the supervisor's root,
//! and `/proc/self` would be the supervisor.

use std::ffi::{CString, OsStr, OsString};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use box_core::paths::{MAX_LINKS, below};
use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, OpenHow, ResolveFlag, openat, openat2};
use nix::sys::stat::{FileStat, Mode, fstat, fstatat};

use super::FileId;
use super::call::{Call, PATH_MAX, Result};
use crate::sys;

const HANDLE: OFlag = OFlag::O_PATH.union(OFlag::O_CLOEXEC);
const DELETED: &[u8] = b" (deleted)";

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
    /// A pipe, a deleted file or the like, reached by a descriptor. Its path is only a description.
    Nameless,
}

pub(super) struct Object {
    pub fd: OwnedFd,
    pub stat: FileStat,
    pub path: PathBuf,
    pub origin: Origin,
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

/// One lookup.
pub(super) struct Walk<'a> {
    call: &'a Call<'a>,
    /// Whether a link in the last place is followed.
    follow: bool,
    /// Whether a missing last name is an answer rather than an error.
    creating: bool,
    /// The restrictions of `openat2`.
    restrictions: ResolveFlag,
    /// Where each link that was followed is.
    pub links: Vec<PathBuf>,
}

pub(super) fn kind(stat: &FileStat) -> u32 {
    stat.st_mode & libc::S_IFMT
}

pub(super) fn identity(stat: &FileStat) -> FileId {
    (stat.st_dev, stat.st_ino)
}

fn into_path(bytes: Vec<u8>) -> PathBuf {
    OsString::from_vec(bytes).into()
}

fn components(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|component| !component.is_empty())
}

impl Object {
    fn named(fd: OwnedFd, path: PathBuf) -> Result<Self> {
        Ok(Self { stat: fstat(&fd)?, fd, path, origin: Origin::Named })
    }

    pub fn is(&self, wanted: u32) -> bool {
        kind(&self.stat) == wanted
    }

    /// Its name among the supervisor's descriptors, through which it can be opened or changed.
    pub fn handle(&self) -> CString {
        handle(self.fd.as_fd())
    }

    pub fn full_handle(&self) -> CString {
        CString::new(format!("/proc/self/fd/{}", self.fd.as_raw_fd())).unwrap_or_default()
    }
}

fn handle(fd: BorrowedFd) -> CString {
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

impl<'a> Call<'a> {
    pub(super) fn walk(&'a self, follow: bool) -> Walk<'a> {
        Walk { call: self, follow, creating: false, restrictions: ResolveFlag::empty(), links: Vec::new() }
    }

    /// Pins the object at a true path, which has no link before its last place.
    pub(super) fn pin(&self, path: &Path) -> Result<Object> {
        let how = OpenHow::new()
            .flags(HANDLE | OFlag::O_NOFOLLOW)
            .resolve(ResolveFlag::RESOLVE_NO_SYMLINKS | ResolveFlag::RESOLVE_IN_ROOT);
        Object::named(openat2(&self.mediator.root, path, how)?, path.to_owned())
    }

    /// What the kernel calls an open object. In the sandbox's mounts, that is its true path.
    fn describe(&self, fd: BorrowedFd) -> Result<Vec<u8>> {
        sys::file::read_link(self.mediator.own_descriptors.as_fd(), &handle(fd))
    }

    /// Finds out what a descriptor refers to, and keeps that very descriptor.
    pub(super) fn identify(&self, fd: OwnedFd) -> Result<Object> {
        let stat = fstat(&fd)?;
        let description = self.describe(fd.as_fd())?;
        let path = Path::new(OsStr::from_bytes(&description));
        let same = |found: Object| identity(&found.stat) == identity(&stat);
        let (origin, path) = if self.mediator.inherited.contains(&identity(&stat)) {
            (Origin::Inherited, description)
        } else if path.is_absolute() && self.pin(path).is_ok_and(same) {
            (Origin::Named, description)
        } else {
            (Origin::Nameless, description.strip_suffix(DELETED).unwrap_or(&description).to_vec())
        };
        Ok(Object { fd, stat, path: into_path(path), origin })
    }

    /// The caller's working directory, or what one of its descriptors refers to.
    pub(super) fn base(&self, directory: i32) -> Result<OwnedFd> {
        if directory != libc::AT_FDCWD {
            return self.descriptor(directory);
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

    /// The object of a call that takes `AT_SYMLINK_NOFOLLOW` and `AT_EMPTY_PATH`.
    pub(super) fn object_at(&self, name: &Name, flags: i32) -> Result<(Object, Vec<PathBuf>)> {
        if flags & !(libc::AT_SYMLINK_NOFOLLOW | libc::AT_EMPTY_PATH) != 0 {
            return Err(Errno::EINVAL);
        }
        if name.path.is_empty() && flags & libc::AT_EMPTY_PATH != 0 {
            return Ok((self.identify(self.base(name.directory)?)?, Vec::new()));
        }
        let mut walk = self.walk(flags & libc::AT_SYMLINK_NOFOLLOW == 0);
        Ok((walk.object(name)?, walk.links))
    }
}

impl Walk<'_> {
    pub fn creating(self, creating: bool) -> Self {
        Self { creating, ..self }
    }

    pub fn restricted(self, restrictions: ResolveFlag) -> Self {
        Self { restrictions, ..self }
    }

    pub fn object(&mut self, name: &Name) -> Result<Object> {
        match self.find(name)? {
            Found::Object(object) => Ok(object),
            Found::Missing(_) => Err(Errno::ENOENT),
        }
    }

    /// Resolves all but the last name.
    pub fn entry(&mut self, name: &Name) -> Result<Entry> {
        let path = &name.path[..];
        let end = path.iter().rposition(|&byte| byte != b'/').map_or(0, |last| last + 1);
        let start = path[..end].iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1);
        let (parent, last): (&[u8], &[u8]) = match (&path[..start], &path[start..end]) {
            _ if path.is_empty() => return Err(Errno::ENOENT),
            (_, b"") => (b"/", b"/"),
            (b"", last) => (b"./", last),
            split => split,
        };
        let parent = self.object(&Name { directory: name.directory, path: parent.to_vec() })?;
        if parent.origin != Origin::Named {
            return Err(Errno::ENOENT);
        }
        let last = OsStr::from_bytes(last);
        Ok(Entry {
            path: parent.path.join(last),
            directory: parent.fd,
            name: last.into(),
            slash: end < path.len(),
        })
    }

    pub fn find(&mut self, name: &Name) -> Result<Found> {
        if name.path.is_empty() {
            return Err(Errno::ENOENT);
        }
        let absolute = name.path[0] == b'/';
        if self.restrictions.is_empty() {
            let base = if absolute { Ok(b"/".to_vec()) } else { self.call.base_path(name.directory) };
            if let Some(found) = base.ok().and_then(|base| self.leap(base, &name.path)) {
                return found;
            }
        }
        let start = || {
            if absolute && !self.restrictions.contains(ResolveFlag::RESOLVE_IN_ROOT) {
                return self.call.pin(Path::new("/"));
            }
            let fd = self.call.base(name.directory)?;
            let path = into_path(self.call.describe(fd.as_fd())?);
            Object::named(fd, path)
        };
        let start = start()?;
        self.step_by_step(start, name.path.clone())
    }

    /// The usual case in one system call: with no link and no `..`, the text is the true path.
    /// `None` if that does not settle it.
    fn leap(&self, base: Vec<u8>, rest: &[u8]) -> Option<Result<Found>> {
        if !base.starts_with(b"/") || base.ends_with(DELETED) {
            return None;
        }
        let mut path = base;
        for component in components(rest) {
            match component {
                b".." => return None,
                b"." => {}
                name => {
                    if path != b"/" {
                        path.push(b'/');
                    }
                    path.extend_from_slice(name);
                }
            }
        }
        // A final dot needs search permission, which only a real step checks.
        let dotted = rest != b"./" && components(rest).last() == Some(b".");
        if path.len() >= PATH_MAX || (dotted && rest != b".") {
            return None;
        }
        let (path, slash) = (into_path(path), rest.ends_with(b"/") || dotted);
        Some(match self.call.pin(&path) {
            Ok(object) if object.is(libc::S_IFLNK) && (self.follow || slash) => return None,
            Ok(object) if slash && !object.is(libc::S_IFDIR) => Err(Errno::ENOTDIR),
            Ok(object) if dotted && object.stat.st_mode & libc::S_IXUSR == 0 => return None,
            Ok(object) => Ok(Found::Object(object)),
            Err(Errno::ENOENT) if self.creating => {
                let (parent, name) = (path.parent()?, path.file_name()?.to_owned());
                self.call
                    .pin(parent)
                    .map(|parent| Found::Missing(Entry { directory: parent.fd, name, slash, path }))
            }
            Err(errno @ (Errno::ENOENT | Errno::ENOTDIR)) => Err(errno),
            Err(_) => return None,
        })
    }

    fn step_by_step(&mut self, mut at: Object, mut rest: Vec<u8>) -> Result<Found> {
        let scoped =
            self.restrictions.intersects(ResolveFlag::RESOLVE_BENEATH | ResolveFlag::RESOLVE_IN_ROOT);
        let beneath = self.restrictions.contains(ResolveFlag::RESOLVE_BENEATH);
        let top = if scoped { at.path.clone() } else { PathBuf::from("/") };
        if beneath && rest.starts_with(b"/") {
            return Err(Errno::EXDEV);
        }
        let mut offset = 0;
        loop {
            if !at.is(libc::S_IFDIR) && offset < rest.len() {
                return Err(Errno::ENOTDIR);
            }
            offset += rest[offset..].iter().take_while(|&&byte| byte == b'/').count();
            let Some(name) = components(&rest[offset..]).next() else { return Ok(Found::Object(at)) };
            offset += name.len();
            let (name, after) = (OsStr::from_bytes(name), &rest[offset..]);
            let last = components(after).next().is_none();
            let follow = self.follow || !after.is_empty();

            if name == ".." && at.path == top {
                if beneath {
                    return Err(Errno::EXDEV);
                }
                continue;
            }
            if follow && let Some(object) = self.own_descriptor(&at, name)? {
                at = object;
                continue;
            }
            let next = match self.child(&at, name) {
                Err(Errno::ENOENT) if last && self.creating && at.origin == Origin::Named => {
                    let path = at.path.join(name);
                    let slash = !after.is_empty();
                    return Ok(Found::Missing(Entry { directory: at.fd, name: name.into(), slash, path }));
                }
                next => next?,
            };
            if !(next.is(libc::S_IFLNK) && follow) {
                at = next;
                continue;
            }
            if proc_process(&at.path).is_some() {
                at = self.magic_link(&next.path, || openat(&at.fd, name, HANDLE, Mode::empty()))?;
                continue;
            }

            self.count_link(&next.path, ResolveFlag::RESOLVE_NO_SYMLINKS)?;
            let target = self.link_target(&next)?;
            if target.starts_with(b"/") {
                if beneath || self.restrictions.contains(ResolveFlag::RESOLVE_NO_XDEV) {
                    return Err(Errno::EXDEV);
                }
                at = self.call.pin(&top)?;
            }
            (rest, offset) = ([&target, after].concat(), 0);
            if self.restrictions.is_empty()
                && let Some(found) = self.leap(at.path.as_os_str().as_bytes().to_vec(), &rest)
            {
                return found;
            }
        }
    }

    fn child(&self, at: &Object, name: &OsStr) -> Result<Object> {
        let how = OpenHow::new()
            .flags(HANDLE | OFlag::O_NOFOLLOW)
            .resolve(self.restrictions & ResolveFlag::RESOLVE_NO_XDEV);
        let fd = openat2(&at.fd, name, how)?;
        let path = match name.as_bytes() {
            b"." => at.path.clone(),
            // Asked afresh, in case the directory has been moved from outside.
            b".." => into_path(self.call.describe(fd.as_fd())?),
            _ if at.origin != Origin::Named => return Err(Errno::EACCES),
            _ => at.path.join(name),
        };
        let origin = if name == "." { at.origin } else { Origin::Named };
        Ok(Object { origin, ..Object::named(fd, path)? })
    }

    fn count_link(&mut self, path: &Path, refused_by: ResolveFlag) -> Result<()> {
        if self.links.len() == MAX_LINKS || self.restrictions.intersects(refused_by) {
            return Err(Errno::ELOOP);
        }
        self.links.push(path.to_owned());
        Ok(())
    }

    fn link_target(&self, link: &Object) -> Result<Vec<u8>> {
        match link.path.as_os_str().as_bytes() {
            b"/proc/self" => Ok(self.call.inner_ids()?.0.to_string().into()),
            b"/proc/thread-self" => {
                self.call.inner_ids().map(|(pid, tid)| format!("{pid}/task/{tid}").into())
            }
            _ => sys::file::read_link(link.fd.as_fd(), c""),
        }
    }

    /// `/proc/PID/fd/N` of the caller's own process, as a duplicate that shows its access mode.
    fn own_descriptor(&mut self, at: &Object, name: &OsStr) -> Result<Option<Object>> {
        let number = name.to_str().and_then(|name| name.parse::<u16>().ok());
        let (Some(pid), Some(number), true) = (proc_process(&at.path), number, at.path.ends_with("fd"))
        else {
            return Ok(None);
        };
        if pid != self.call.inner_ids()?.0 {
            return Ok(None);
        }
        let call = self.call;
        let copy = || call.descriptor(number.into()).map_err(|_| Errno::ENOENT);
        self.magic_link(&at.path.join(name), copy).map(Some)
    }

    /// A link in a process's `/proc` directory leads to an object, not to a path.
    fn magic_link(&mut self, link: &Path, follow: impl FnOnce() -> Result<OwnedFd>) -> Result<Object> {
        self.count_link(link, ResolveFlag::RESOLVE_NO_SYMLINKS | ResolveFlag::RESOLVE_NO_MAGICLINKS)?;
        if self.restrictions.intersects(
            ResolveFlag::RESOLVE_BENEATH | ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_XDEV,
        ) {
            return Err(Errno::EXDEV);
        }
        if proc_process(link) == Some(1) {
            return Err(Errno::EACCES);
        }
        let object = self.call.identify(follow()?)?;
        // The descriptor may have come from another view, where the mount is less restricted.
        if object.origin == Origin::Named { self.call.pin(&object.path) } else { Ok(object) }
    }
}

/// The process that a path in the sandbox's `/proc` belongs to.
pub(super) fn proc_process(path: &Path) -> Option<u64> {
    let first = components(below(path, Path::new("/proc"))?).next()?;
    std::str::from_utf8(first).ok()?.parse().ok()
}
