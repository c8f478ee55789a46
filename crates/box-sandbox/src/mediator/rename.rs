//! Renames, which give new paths to a whole tree at once.

use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use box_core::paths::within;
use box_core::{FileOperation, Outcome, Reason};
use nix::dir::{Dir, Type};
use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, RenameFlags, renameat2};
use nix::sys::stat::{FileStat, Mode, fstatat};

use super::call::{Call, Reply, Result};
use super::entries::{placing, removing, require_one_mount};
use super::judge::Permits;
use super::object::{Entry, Name, identity, kind};
use super::placing::Placement;

/// Each level holds a descriptor. A path of PATH_MAX bytes has fewer levels than this.
const MAX_DEPTH: usize = 2048;

/// What a move of an object of this kind counts as, at its old path (false) and its new one (true).
fn effects(kind: u32) -> [(FileOperation, bool); 4] {
    let reading = if kind == libc::S_IFDIR { FileOperation::Enumerate } else { FileOperation::ReadContent };
    [(FileOperation::Rename, false), (FileOperation::Rename, true), (reading, false), (placing(kind), true)]
}

impl Call<'_> {
    pub(super) fn rename(&self, old: &Name, new: &Name, flags: u32) -> Result<Reply> {
        let (exchange, keep) = (RenameFlags::RENAME_EXCHANGE, RenameFlags::RENAME_NOREPLACE);
        let flags = RenameFlags::from_bits_retain(flags);
        // A whiteout would leave a device node behind.
        if ![RenameFlags::empty(), exchange, keep].contains(&flags) {
            return Err(Errno::EINVAL);
        }
        let points = self.mediator.fixtures.exclusive();
        let (from, to) = (self.walk(true).entry(old)?, self.walk(true).entry(new)?);
        require_one_mount(from.directory.as_fd(), to.directory.as_fd())?;
        // By their directories, since what is moved may itself be a grant.
        self.require_one_grant(
            from.path.parent().unwrap_or(&from.path),
            to.path.parent().unwrap_or(&to.path),
        )?;
        if from.is_special() || to.is_special() {
            return Err(if flags == keep && !from.is_special() { Errno::EEXIST } else { Errno::EBUSY });
        }
        let moved = from.stat()?.ok_or(Errno::ENOENT)?;
        let replaced = to.stat()?;
        let is_directory = |stat: &FileStat| kind(stat) == libc::S_IFDIR;
        let arriving = if flags == exchange { replaced.ok_or(Errno::ENOENT)? } else { moved };
        if flags == keep && replaced.is_some() {
            return Err(Errno::EEXIST);
        } else if (from.slash && !is_directory(&moved)) || (to.slash && !is_directory(&arriving)) {
            return Err(Errno::ENOTDIR);
        } else if from.path != to.path && within(&to.path, &from.path) {
            return Err(Errno::EINVAL);
        } else if replaced.is_some_and(|replaced| identity(&replaced) == identity(&moved)) {
            return Ok(Reply::Done);
        }

        let protections = self.mediator.rules.protections();
        let (mut permits, mut placements) = (self.permits()?, Vec::new());
        self.judge_move(&mut permits, &mut placements, &from, &to, &moved)?;
        match replaced {
            Some(replaced) if flags == exchange => {
                self.judge_move(&mut permits, &mut placements, &to, &from, &replaced)?
            }
            Some(replaced) => permits.need(removing(kind(&replaced)), &to.path)?,
            None => {}
        }
        if points.any_within(&from.path) || points.any_within(&to.path) {
            return Err(Errno::EBUSY);
        }
        if replaced.is_some() && flags != exchange {
            self.mediator.before_removal(&to.path);
            placements.first().inspect(|_| protections.before_removal(&to.path));
        }
        permits.perform(Outcome::Completed, || {
            placements.iter().try_for_each(|placement| self.secure(placement))?;
            renameat2(&from.directory, from.name.as_os_str(), &to.directory, to.name.as_os_str(), flags)
        })?;
        if is_directory(&moved) || is_directory(&arriving) || !placements.is_empty() {
            protections.after_change();
        }
        Ok(Reply::Done)
    }

    fn judge_move(
        &self,
        permits: &mut Permits,
        placements: &mut Vec<Placement>,
        from: &Entry,
        to: &Entry,
        moved: &FileStat,
    ) -> Result<()> {
        let rules = &self.mediator.rules;
        let against = |operation| rules.protections().against(operation, &to.path);
        let protection = against(placing(kind(moved))).or_else(|| against(FileOperation::Rename));
        for (operation, at_new) in effects(kind(moved)) {
            let path = if at_new { &to.path } else { &from.path };
            match protection {
                None => permits.need(operation, path)?,
                Some(protection) if operation == placing(kind(moved)) => {
                    placements.push(self.judge_placing(permits, protection, &from.pin()?, path)?)
                }
                // One question is enough for a file, which could as well be read and deleted.
                Some(_) if at_new || kind(moved) == libc::S_IFREG => permits.need_vetted(operation, path)?,
                Some(_) => permits.need(operation, path)?,
            }
        }
        self.vet_new_repository(permits, to)?;
        if kind(moved) != libc::S_IFDIR || (rules.ignores_tree(&from.path) && rules.ignores_tree(&to.path)) {
            return Ok(());
        }
        self.judge_beneath(permits, placements, from.directory.as_fd(), &from.name, [&from.path, &to.path], 0)
    }

    /// `paths` are the directory's old and new paths.
    fn judge_beneath(
        &self,
        permits: &mut Permits,
        placements: &mut Vec<Placement>,
        parent: BorrowedFd,
        name: &OsStr,
        paths: [&Path; 2],
        depth: usize,
    ) -> Result<()> {
        let unknown = |_| {
            let why = "A directory is moved only if all that is in it can be judged, and this one cannot be listed.";
            self.refuse(FileOperation::Rename, paths[0], Reason::new("unlistable", why))
        };
        if depth == MAX_DEPTH {
            return Err(Errno::ENAMETOOLONG);
        }
        let flags = OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
        let mut directory = Dir::openat(parent, name, flags, Mode::empty()).map_err(unknown)?;
        let children: Vec<_> = directory.iter().collect::<Result<_>>().map_err(unknown)?;
        for child in children {
            let name = OsStr::from_bytes(child.file_name().to_bytes());
            let kind = match child.file_type() {
                _ if name == "." || name == ".." => continue,
                Some(Type::Directory) => libc::S_IFDIR,
                Some(Type::Symlink) => libc::S_IFLNK,
                Some(_) => libc::S_IFREG,
                None => kind(&fstatat(&directory, name, AtFlags::AT_SYMLINK_NOFOLLOW).map_err(unknown)?),
            };
            let [old, new] = paths.map(|path| path.join(name));
            let protections = self.mediator.rules.protections();
            // What was protected where it came from has been vetted already.
            let protection = (protections.against(placing(kind), &new))
                .filter(|&protection| protections.of(&old, kind == libc::S_IFLNK) != Some(protection));
            for (operation, at_new) in effects(kind) {
                match protection.filter(|_| operation == placing(kind)) {
                    Some(protection) => placements.push(self.judge_placing(
                        permits,
                        protection,
                        &self.mediator.pin(&old)?,
                        &new,
                    )?),
                    None => permits.need_beneath(operation, if at_new { &new } else { &old })?,
                }
            }
            if kind == libc::S_IFDIR {
                self.judge_beneath(permits, placements, directory.as_fd(), name, [&old, &new], depth + 1)?;
            }
        }
        Ok(())
    }
}
