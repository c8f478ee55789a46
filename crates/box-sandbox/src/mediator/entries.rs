//! Adding names to directories and removing them.

use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use box_core::{FileOperation, Outcome};
use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag};
use nix::sys::stat::{Mode, SFlag, fstat, mkdirat, mknodat};
use nix::unistd::{AccessFlags, UnlinkatFlags, faccessat, linkat, symlinkat, unlinkat};

use super::call::{Call, Reply, Result};
use super::object::{Entry, Name, Origin, kind};
use super::placing::Placement;
use crate::sys;

pub(super) enum Creation {
    Directory(u32),
    Node(u32, u64),
    Symlink(Vec<u8>),
}

/// The operation that puts an object of this kind under a name.
pub(super) fn placing(kind: u32) -> FileOperation {
    match kind {
        libc::S_IFDIR => FileOperation::CreateDir,
        libc::S_IFLNK => FileOperation::Symlink,
        _ => FileOperation::WriteContent,
    }
}

pub(super) fn removing(kind: u32) -> FileOperation {
    if kind == libc::S_IFDIR { FileOperation::RemoveDir } else { FileOperation::RemoveFile }
}

pub(super) fn require_one_mount(a: BorrowedFd, b: BorrowedFd) -> Result<()> {
    if sys::file::mount_id(a)? == sys::file::mount_id(b)? { Ok(()) } else { Err(Errno::EXDEV) }
}

/// Errors that the kernel would give come before any decision, so that `mkdir -p` through a
/// read-only directory is no denial.
pub(super) fn require_vacant(entry: &Entry, for_directory: bool) -> Result<()> {
    if entry.is_special() || entry.stat()?.is_some() {
        Err(Errno::EEXIST)
    } else if entry.slash && !for_directory {
        Err(Errno::ENOENT)
    } else {
        Ok(())
    }
}

/// The kernel looks at the directory's permissions before it finds `errno`.
fn unless_unwritable(entry: &Entry, errno: Errno) -> Errno {
    if fstat(&entry.directory).is_ok_and(|directory| directory.st_nlink == 0) {
        return Errno::ENOENT;
    }
    faccessat(&entry.directory, ".", AccessFlags::W_OK, AtFlags::AT_EACCESS).err().unwrap_or(errno)
}

impl Call<'_> {
    pub(super) fn create(&self, name: &Name, creation: Creation) -> Result<Reply> {
        let kind = match &creation {
            Creation::Directory(_) => libc::S_IFDIR,
            Creation::Symlink(target) if target.is_empty() => return Err(Errno::ENOENT),
            Creation::Symlink(_) => libc::S_IFLNK,
            Creation::Node(..) => libc::S_IFREG,
        };
        let _lock = self.lock_to_create(name);
        let entry = self.walk(true).entry(name)?;
        require_vacant(&entry, kind == libc::S_IFDIR)?;
        let (directory, name) = (&entry.directory, entry.name.as_os_str());
        let create = self.masked(|| match &creation {
            Creation::Directory(mode) => mkdirat(directory, name, Mode::from_bits_truncate(*mode)),
            Creation::Symlink(target) => symlinkat(OsStr::from_bytes(target), directory, name),
            Creation::Node(mode, device) => {
                let kind = SFlag::from_bits_retain(mode & libc::S_IFMT);
                mknodat(directory, name, kind, Mode::from_bits_truncate(*mode), *device)
            }
        })?;
        let mut permits = self.permits()?;
        let protections = self.mediator.rules.protections();
        let refuse = |reason| self.refuse(FileOperation::WriteContent, &entry.path, reason);
        match (&creation, protections.against(placing(kind), &entry.path)) {
            (_, None) => permits.need_vetted(placing(kind), &entry.path)?,
            (Creation::Symlink(target), Some(own))
                if self.is_git() && protections.vet_link(own, &entry.path, target) =>
            {
                permits.need_vetted(placing(kind), &entry.path)?
            }
            (Creation::Symlink(target), Some(protection)) => {
                self.secure(&self.judge_link(&mut permits, protection, &entry.path, target.clone())?)?
            }
            (_, Some(protection)) => {
                return Err(refuse(protection.reason_with(", so it cannot be a pipe or a socket")));
            }
        }
        self.vet_new_repository(&mut permits, &entry)?;
        permits.perform(Outcome::Completed, create)?;
        Ok(Reply::Done)
    }

    /// As with mounts: a second name in scratch space would outlast the grant, and undo would not see through it.
    pub(super) fn require_one_grant(&self, a: &Path, b: &Path) -> Result<()> {
        let view = self.mediator.rules.view();
        if view.annex.is_none() || view.mount_of(a) == view.mount_of(b) { Ok(()) } else { Err(Errno::EXDEV) }
    }

    pub(super) fn link(&self, old: &Name, new: &Name, flags: i32) -> Result<Reply> {
        if flags & !(libc::AT_SYMLINK_FOLLOW | libc::AT_EMPTY_PATH) != 0 {
            return Err(Errno::EINVAL);
        }
        let follow = if flags & libc::AT_SYMLINK_FOLLOW == 0 { libc::AT_SYMLINK_NOFOLLOW } else { 0 };
        let _lock = self.lock_to_create(new);
        let (source, _) = self.object_at(old, follow | (flags & libc::AT_EMPTY_PATH))?;
        let entry = self.walk(true).entry(new)?;
        require_vacant(&entry, false)?;
        require_one_mount(source.fd.as_fd(), entry.directory.as_fd())?;
        self.require_one_grant(&source.path, &entry.path)?;
        if source.is(libc::S_IFDIR) {
            return Err(unless_unwritable(&entry, Errno::EPERM));
        }
        let (mut permits, protections) = (self.permits()?, self.mediator.rules.protections());
        if matches!(source.origin, Origin::Named | Origin::Former) {
            // The new name gives whatever access its own path has to the old name's content.
            permits.need(FileOperation::ReadContent, &source.path)?;
            if let Some(protection) = protections.against(FileOperation::WriteContent, &source.path)
                && !self.mediator.rules.frozen().contains(&source.path)
            {
                let reason = protection.reason_with(", so it cannot get a second name");
                return Err(self.refuse(FileOperation::WriteContent, &source.path, reason));
            }
            permits.need_on(FileOperation::WriteContent, &source.path, &source.stat)?;
        } else if source.stat.st_nlink != 0 {
            // Its other names are unknown. With none, the kernel links only an O_TMPFILE.
            return Err(Errno::ENOENT);
        }
        let operation = placing(kind(&source.stat));
        let placement = match protections.against(operation, &entry.path) {
            // A copy is made there, so the kernel will not be the one to refuse a deleted file.
            Some(_) if source.stat.st_nlink == 0 && !source.held.contains(OFlag::O_TMPFILE) => {
                return Err(Errno::ENOENT);
            }
            Some(protection) => Some(self.judge_placing(&mut permits, protection, &source, &entry.path)?),
            None => permits.need_vetted(operation, &entry.path).map(|()| None)?,
        };
        self.vet_new_repository(&mut permits, &entry)?;
        permits.perform(Outcome::Completed, || {
            if let Some(Placement::File { content, stat, .. }) = &placement {
                return self.mediator.install_likeness(content, stat, &entry);
            }
            placement.iter().try_for_each(|placement| self.secure(placement))?;
            let (own, follow) = (&self.mediator.own_descriptors, AtFlags::AT_SYMLINK_FOLLOW);
            linkat(own, &*source.handle(), &entry.directory, entry.name.as_os_str(), follow)
        })?;
        Ok(Reply::Done)
    }

    pub(super) fn remove(&self, name: &Name, flags: i32) -> Result<Reply> {
        if flags & !libc::AT_REMOVEDIR != 0 {
            return Err(Errno::EINVAL);
        }
        let directory = flags != 0;
        let points = self.mediator.fixtures.still();
        let entry = self.walk(true).entry(name)?;
        match entry.name.as_bytes() {
            _ if entry.is_special() && !directory => return Err(Errno::EISDIR),
            b"." => return Err(Errno::EINVAL),
            b".." => return Err(Errno::ENOTEMPTY),
            b"/" => return Err(Errno::EBUSY),
            _ => {}
        }
        let kind = kind(&entry.stat()?.ok_or(Errno::ENOENT)?);
        let flag = if directory { UnlinkatFlags::RemoveDir } else { UnlinkatFlags::NoRemoveDir };
        if entry.slash && !directory {
            return Err(if kind == libc::S_IFDIR { Errno::EISDIR } else { Errno::ENOTDIR });
        } else if directory != (kind == libc::S_IFDIR) {
            return Err(unless_unwritable(&entry, if directory { Errno::ENOTDIR } else { Errno::EISDIR }));
        } else if points.contains(&entry.path) {
            return Err(Errno::EBUSY);
        }
        let mut permits = self.permits()?;
        permits.need(removing(kind), &entry.path)?;
        self.mediator.rules.protections().before_removal(&entry.path);
        self.mediator.before_removal(&entry.path);
        permits.perform(Outcome::Completed, || unlinkat(&entry.directory, entry.name.as_os_str(), flag))?;
        Ok(Reply::Done)
    }
}
