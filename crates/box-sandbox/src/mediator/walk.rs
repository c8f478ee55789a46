//! Looks a path up as the caller would, ending with the object pinned and its true path known.
//!
//! The kernel is never allowed to follow a link for us: it would do so from the supervisor's root,
//! and `/proc/self` would be the supervisor.

use std::ffi::OsStr;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use box_core::paths::MAX_LINKS;
use nix::errno::Errno;
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat, openat2};
use nix::sys::stat::Mode;

use super::call::{Call, PATH_MAX, Result};
use super::object::{
    DELETED, Entry, Found, HANDLE, Name, Object, Origin, components, into_path, proc_process,
};
use crate::sys;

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

impl<'a> Call<'a> {
    pub(super) fn walk(&'a self, follow: bool) -> Walk<'a> {
        Walk { call: self, follow, creating: false, restrictions: ResolveFlag::empty(), links: Vec::new() }
    }

    /// The object of a call that takes `AT_SYMLINK_NOFOLLOW` and `AT_EMPTY_PATH`.
    pub(super) fn object_at(&self, name: &Name, flags: i32) -> Result<(Object, Vec<PathBuf>)> {
        if flags & !(libc::AT_SYMLINK_NOFOLLOW | libc::AT_EMPTY_PATH) != 0 {
            return Err(Errno::EINVAL);
        }
        if name.path.is_empty() && flags & libc::AT_EMPTY_PATH != 0 {
            let is_cwd = name.directory == libc::AT_FDCWD;
            let object =
                if is_cwd { self.identify(self.base(name.directory)?) } else { self.held(name.directory) };
            return Ok((object?, Vec::new()));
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
        if !matches!(parent.origin, Origin::Named | Origin::Former) {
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
        if absolute && self.restrictions.contains(ResolveFlag::RESOLVE_BENEATH) {
            return Err(Errno::EXDEV);
        }
        let start = || {
            if absolute && !self.restrictions.contains(ResolveFlag::RESOLVE_IN_ROOT) {
                return self.call.mediator.pin(Path::new("/"));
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
        let path = plain_path(base, rest)?;
        // A final dot needs search permission, which only a real step checks.
        let dotted = rest != b"./" && components(rest).last() == Some(b".");
        if (self.creating && rest.ends_with(b"/")) || (dotted && rest != b".") {
            return None;
        }
        let (path, slash) = (into_path(path), rest.ends_with(b"/") || dotted);
        Some(match self.call.mediator.pin(&path) {
            Ok(object) if object.is(libc::S_IFLNK) && (self.follow || slash) => return None,
            Ok(object) if slash && !object.is(libc::S_IFDIR) => Err(Errno::ENOTDIR),
            Ok(object) if dotted && object.stat.st_mode & libc::S_IXUSR == 0 => return None,
            Ok(object) => Ok(Found::Object(object)),
            Err(Errno::ENOENT) if self.creating => {
                let (parent, name) = (path.parent()?, path.file_name()?.to_owned());
                self.call
                    .mediator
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

            if last && self.creating && !after.is_empty() {
                return Err(Errno::EISDIR);
            }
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
                    return Ok(Found::Missing(Entry {
                        directory: at.fd,
                        name: name.into(),
                        slash: false,
                        path,
                    }));
                }
                next => next?,
            };
            if !(next.is(libc::S_IFLNK) && follow) {
                at = next;
                continue;
            }
            if proc_process(&at.path).is_some() {
                let call = self.call;
                at = self
                    .magic_link(&next.path, || call.identify(openat(&at.fd, name, HANDLE, Mode::empty())?))?;
                continue;
            }

            self.count_link(&next.path, ResolveFlag::RESOLVE_NO_SYMLINKS)?;
            let target = self.link_target(&next)?;
            if target.starts_with(b"/") {
                if beneath || self.restrictions.contains(ResolveFlag::RESOLVE_NO_XDEV) {
                    return Err(Errno::EXDEV);
                }
                at = self.call.mediator.pin(&top)?;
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
            _ if !matches!(at.origin, Origin::Named | Origin::Former) => return Err(Errno::EACCES),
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
        let copy = || {
            call.held(number.into())
                .map_err(|errno| if errno == Errno::EBADF { Errno::ENOENT } else { errno })
        };
        self.magic_link(&at.path.join(name), copy).map(Some)
    }

    /// A link in a process's `/proc` directory leads to an object, not to a path.
    fn magic_link(&mut self, link: &Path, follow: impl FnOnce() -> Result<Object>) -> Result<Object> {
        self.count_link(link, ResolveFlag::RESOLVE_NO_SYMLINKS | ResolveFlag::RESOLVE_NO_MAGICLINKS)?;
        if self.restrictions.intersects(
            ResolveFlag::RESOLVE_BENEATH | ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_XDEV,
        ) {
            return Err(Errno::EXDEV);
        }
        if proc_process(link).is_some_and(|process| !self.call.mediator.is_workloads(process)) {
            return Err(Errno::EACCES);
        }
        let object = follow()?;
        // The descriptor may have come from another view, where the mount is less restricted.
        if object.origin == Origin::Named { self.call.mediator.pin(&object.path) } else { Ok(object) }
    }
}

/// Joins a directory's true path and a path with no `..` in it. Unless there is a link on the way,
/// the result is a true path too.
pub(super) fn plain_path(mut path: Vec<u8>, rest: &[u8]) -> Option<Vec<u8>> {
    if !path.starts_with(b"/") || path.ends_with(DELETED) {
        return None;
    }
    path.reserve(rest.len() + 1);
    for component in components(rest).filter(|component| *component != b".") {
        if component == b".." {
            return None;
        } else if path != b"/" {
            path.push(b'/');
        }
        path.extend_from_slice(component);
    }
    (path.len() < PATH_MAX).then_some(path)
}
