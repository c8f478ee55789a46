//! Opening and creating files.

use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use box_core::paths::{DEVICES, within};
use box_core::protect::Protection;
use box_core::{FileOperation, Outcome, Reason};
use nix::errno::Errno;
use nix::fcntl::{OFlag, ResolveFlag, openat};
use nix::sys::stat::{Mode, makedev};

use super::call::{Call, Reply, Result};
use super::judge::Permits;
use super::neighbours::NEW_TERMINAL;
use super::object::{Entry, Found, Name, Object, Origin, proc_process};
use super::protected::makes_repository;
use crate::family::stat_field;

/// `O_TMPFILE` without the `O_DIRECTORY` that is part of it.
const TMPFILE: OFlag = OFlag::O_TMPFILE.difference(OFlag::O_DIRECTORY);
/// The supervisor must neither keep the descriptor in a child nor gain a terminal by it.
const OURS: OFlag = OFlag::O_CLOEXEC.union(OFlag::O_NOCTTY);
const CONTROLLING_TERMINAL: u64 = makedev(5, 0);
/// What `ps` reads of init and of the host's processes. The rest is as private as the kernel would keep it.
const PUBLIC_OF_PROCESS: [&str; 7] = ["cgroup", "comm", "mountinfo", "mounts", "stat", "statm", "status"];
/// How often to look again when another process creates the file first.
const MAX_TRIES: usize = 16;

#[derive(Clone, Copy)]
struct Opening {
    flags: OFlag,
    mode: Mode,
    /// Whether the flags are in a register, where the caller cannot change them.
    fixed_flags: bool,
}

impl Opening {
    fn access(self) -> OFlag {
        self.flags & OFlag::O_ACCMODE
    }

    fn reads(self) -> bool {
        self.access() != OFlag::O_WRONLY
    }

    fn writes(self) -> bool {
        self.access() != OFlag::O_RDONLY || self.has(OFlag::O_TRUNC)
    }

    fn has(self, flags: OFlag) -> bool {
        self.flags.contains(flags)
    }

    fn reply(self, fd: OwnedFd) -> Reply {
        Reply::Descriptor { fd, close_on_exec: self.has(OFlag::O_CLOEXEC) }
    }
}

impl Call<'_> {
    pub(super) fn open_how(&self, name: &Name, address: u64, size: u64) -> Result<Reply> {
        const KNOWN: usize = size_of::<libc::open_how>();
        match size as usize {
            ..KNOWN => return Err(Errno::EINVAL),
            4097.. => return Err(Errno::E2BIG),
            size if self.bytes(address, size)?[KNOWN..].iter().any(|&byte| byte != 0) => {
                return Err(Errno::E2BIG);
            }
            _ => {}
        }
        let [flags, mode, restrictions] = self.words(address)?;
        let flags = i32::try_from(flags).map_err(|_| Errno::EINVAL)?;
        // Such a handle can be neither handed over nor left to the kernel, as the flags could change.
        if flags & libc::O_PATH != 0 {
            return Err(Errno::ENOSYS);
        }
        let creates = flags & (libc::O_CREAT | TMPFILE.bits()) != 0;
        let restrictions = restrictions as u64 & !libc::RESOLVE_CACHED;
        let scopes = ResolveFlag::RESOLVE_BENEATH | ResolveFlag::RESOLVE_IN_ROOT;
        match ResolveFlag::from_bits(restrictions) {
            Some(known) if !known.contains(scopes) && mode & !(if creates { 0o7777 } else { 0 }) == 0 => {
                self.open(name, flags, mode as u32, Some(known))
            }
            _ => Err(Errno::EINVAL),
        }
    }

    /// `restrictions` is given for `openat2`.
    pub(super) fn open(
        &self,
        name: &Name,
        flags: i32,
        mode: u32,
        restrictions: Option<ResolveFlag>,
    ) -> Result<Reply> {
        let opening = Opening {
            flags: OFlag::from_bits_retain(flags),
            mode: Mode::from_bits_truncate(mode),
            fixed_flags: restrictions.is_none(),
        };
        let creating = opening.has(OFlag::O_CREAT);
        let exclusive = opening.has(OFlag::O_CREAT | OFlag::O_EXCL);
        let bad_temporary = !opening.has(OFlag::O_DIRECTORY) || opening.access() == OFlag::O_RDONLY;
        if opening.has(OFlag::O_CREAT | OFlag::O_DIRECTORY) || (opening.has(TMPFILE) && bad_temporary) {
            return Err(Errno::EINVAL);
        }
        if creating && name.path.ends_with(b"/") {
            let entry =
                self.walk(true).restricted(restrictions.unwrap_or(ResolveFlag::empty())).entry(name)?;
            return Err(if exclusive && entry.is_special() { Errno::EEXIST } else { Errno::EISDIR });
        }
        if restrictions.is_none()
            && let Some(opened) = self.read_directly(name, opening.flags)
        {
            return opened.map(|fd| opening.reply(fd));
        }
        // Two files made at once could each miss the other and together make a repository. Which
        // name is made is known only after the lookup, since the last link is followed.
        let mut alone = false;
        let may_stage = (opening.writes() || creating) && self.mediator.has_room_to_stage();
        for _ in 0..MAX_TRIES {
            let still = self.mediator.fixtures.lock(alone);
            let walk = self.walk(!opening.has(OFlag::O_NOFOLLOW) && !exclusive).creating(creating);
            let found = walk.restricted(restrictions.unwrap_or(ResolveFlag::empty())).find(name)?;
            if may_stage && let Some(staging) = self.staging(&found, opening.flags) {
                drop(still);
                return self.stage(staging, opening.flags, opening.mode);
            }
            match found {
                Found::Missing(entry) if !alone && makes_repository(&entry.name) => alone = true,
                Found::Missing(entry)
                    if self.mediator.rules.protections().completes_repository(&entry.path).is_some() =>
                {
                    // Git would take an executable file for that directory, and no real one has it.
                    return Err(self.refuse(
                        FileOperation::WriteContent,
                        &entry.path,
                        Protection::GitDirectory.reason_with(", and this file would make a repository"),
                    ));
                }
                Found::Object(_) if exclusive => return Err(Errno::EEXIST),
                Found::Object(object) => return self.open_existing(&object, opening, still),
                Found::Missing(entry) => match self.open_new(&entry, opening) {
                    Err(Errno::EEXIST) if !exclusive => {}
                    opened => return opened,
                },
            }
        }
        Err(Errno::EAGAIN)
    }

    fn permits_to_create(&self, path: &Path, opening: Opening) -> Result<Permits<'_>> {
        let mut permits = self.permits()?;
        permits.need(FileOperation::WriteContent, path)?;
        if opening.reads() {
            permits.need(FileOperation::ReadContent, path)?;
        }
        Ok(permits)
    }

    fn open_new(&self, entry: &Entry, opening: Opening) -> Result<Reply> {
        // O_EXCL: whatever has appeared under the name since the lookup has not been judged.
        let flags = opening.flags | OURS | OFlag::O_EXCL;
        let create = self.masked(|| openat(&entry.directory, entry.name.as_os_str(), flags, opening.mode))?;
        let permits = self.permits_to_create(&entry.path, opening)?;
        let fd = permits.perform(Outcome::DescriptorIssued, create)?;
        self.remember_if_deep(&entry.path, &fd);
        Ok(opening.reply(fd))
    }

    /// `still` is released before anything that could block.
    fn open_existing(&self, object: &Object, opening: Opening, still: impl Sized) -> Result<Reply> {
        let directory = object.is(libc::S_IFDIR);
        if opening.has(OFlag::O_DIRECTORY) && !directory {
            return Err(Errno::ENOTDIR);
        } else if object.is(libc::S_IFLNK) {
            return Err(Errno::ELOOP);
        } else if opening.has(TMPFILE) {
            let create = self.masked(|| openat(&object.fd, ".", opening.flags | OURS, opening.mode))?;
            let permits = self.permits_to_create(&object.path.join("#unnamed"), opening)?;
            return permits.perform(Outcome::DescriptorIssued, create).map(|fd| opening.reply(fd));
        } else if directory && (opening.writes() || opening.has(OFlag::O_CREAT)) {
            return Err(Errno::EISDIR);
        }

        if object.is(libc::S_IFCHR) && object.origin == Origin::Named && self.is_own_device(&object.path) {
            // Landlock lets the workload itself write to these devices and to nothing else, so the
            // answer is the same for any path. Only so can it gain a controlling terminal.
            let is_walled =
                self.mediator.annex().is_none() || DEVICES.iter().any(|own| object.path == Path::new(own));
            if !is_walled && !self.mediator.may_open_terminal(object) {
                return Err(Errno::ENOENT);
            } else if is_walled
                && opening.fixed_flags
                && matches!(opening.access(), OFlag::O_WRONLY | OFlag::O_RDWR)
            {
                return Ok(Reply::Continue);
            } else if object.stat.st_rdev == CONTROLLING_TERMINAL {
                return self.open_existing(&self.controlling_terminal()?, opening, still);
            }
        }

        let mut permits = self.permits()?;
        if matches!(object.origin, Origin::Named | Origin::Former) {
            self.remember_if_deep(&object.path, &object.fd);
            self.check_proc(&object.path, directory, opening)?;
            if opening.writes() {
                permits.need_on(FileOperation::WriteContent, &object.path, &object.stat)?;
            }
            if opening.reads() {
                let operation = if directory { FileOperation::Enumerate } else { FileOperation::ReadContent };
                permits.need(operation, &object.path)?;
            }
        } else if !is_already_open(object, opening) {
            let operation =
                if opening.writes() { FileOperation::WriteContent } else { FileOperation::ReadContent };
            let why = "This file has no name in the sandbox, so it can be reopened only as its descriptor already is.";
            return Err(self.refuse(operation, &object.path, Reason::new("nameless", why)));
        }
        drop(still);
        if opening.writes() {
            self.mediator.before_writing(object);
        }

        let flags = opening.flags.difference(OFlag::O_CREAT | OFlag::O_NOFOLLOW) | OURS;
        let reopen = || self.mediator.reopen(&object.fd, flags);
        let may_block = !(directory || object.is(libc::S_IFREG));
        let fd = permits.perform(Outcome::DescriptorIssued, || {
            if may_block { self.blocking(reopen) } else { reopen() }
        })?;
        if object.is(libc::S_IFCHR) && object.stat.st_rdev == NEW_TERMINAL {
            self.mediator.note_terminal(&fd)?;
        }
        Ok(opening.reply(fd))
    }

    fn is_own_device(&self, path: &Path) -> bool {
        within(path, "/dev") && self.mediator.rules.view().mount_of(path).is_none()
    }

    /// `/dev/tty` would be the supervisor's terminal, so find the caller's among the sandbox's.
    fn controlling_terminal(&self) -> Result<Object> {
        let device = stat_field::<u64>(&self.proc_file("stat")?, 4);
        let device = device.filter(|&device| device != 0).ok_or(Errno::ENXIO)?;
        self.mediator.pin(Path::new(&format!("/dev/pts/{}", nix::sys::stat::minor(device))))
    }

    /// The supervisor has rights over processes that the caller lacks, and a root user could set the host's parameters.
    fn check_proc(&self, path: &Path, directory: bool, opening: Opening) -> Result<()> {
        // These show their opener's namespaces, which are the host's.
        let has = |names: &[&str]| path.iter().any(|part| names.iter().any(|name| part == *name));
        let is_hosts = || {
            (has(&["conf", "neigh"]) && !has(&["all", "default", "lo"]))
                || has(&["tcp_fastopen_key", "stable_secret"])
        };
        if within(path, "/proc/sysvipc") || (within(path, "/proc/sys/net") && is_hosts()) {
            return Err(Errno::ENOENT);
        }
        let allowed = match proc_process(path).map(|process| self.mediator.is_workloads(process)) {
            Some(false) if opening.writes() => false,
            Some(false) if directory => !["fd", "fdinfo", "map_files"].iter().any(|own| path.ends_with(own)),
            // A host process may have a secret among its arguments.
            Some(false) if path.ends_with("cmdline") => self.mediator.annex().is_none(),
            Some(false) => PUBLIC_OF_PROCESS.iter().any(|public| path.ends_with(public)),
            Some(true) => {
                !opening.writes() || !path.as_os_str().as_bytes().windows(5).any(|part| part == b"/net/")
            }
            None => !opening.writes() || !within(path, "/proc"),
        };
        if allowed { Ok(()) } else { Err(Errno::EACCES) }
    }
}

/// An object with no name in the sandbox cannot be judged, so reopening it through `/proc` must give
/// no more than its descriptor does already.
fn is_already_open(object: &Object, opening: Opening) -> bool {
    let description = object.path.as_os_str().as_bytes();
    // Pipes and memfds were never in the file tree.
    let anonymous =
        !description.starts_with(b"/") || (description.starts_with(b"/memfd:") && object.stat.st_nlink == 0);
    (anonymous && object.origin == Origin::Nameless)
        || (object.is(libc::S_IFDIR) && object.stat.st_nlink == 0)
        || (!object.held.contains(OFlag::O_PATH)
            && (!opening.reads()
                || matches!(object.held & OFlag::O_ACCMODE, OFlag::O_RDONLY | OFlag::O_RDWR))
            && (!opening.writes() || object.is_held_for_writing()))
}
