//! Puts vetted content under protected names.
//!
//! Unless a person allows it, no sandbox holds a writable descriptor of a file with such a name. What git
//! writes there goes to a file with no name, which gets one only after it is closed and vetted.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{Read, Seek, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use box_core::approvals::Context;
use box_core::protect::{COMMON_DIRECTORY, MAX_SMALL_FILE, Protection};
use box_core::text::random_hex;
use box_core::{Denial, FileOperation, Outcome, Reason};
use nix::dir::Dir;
use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, openat, renameat};
use nix::sys::signal::kill;
use nix::sys::stat::{FileStat, Mode, fchmod, fstat};
use nix::unistd::{Pid, UnlinkatFlags, linkat, unlinkat};

use super::Mediator;
use super::call::{Call, Reply, Result};
use super::judge::Permits;
use super::object::{Entry, Found, Name, Object, Origin, handle, identity, kind};
use crate::sys;

const MAX_STAGED: usize = 256;

/// An open for writing that is to be served by a file with no name.
pub(super) struct Staging {
    entry: Entry,
    protection: Protection,
}

pub(super) struct Staged {
    staging: Staging,
    /// Read-only.
    file: File,
    writer: Pid,
    /// Why a person must be asked, once it is closed and has not passed.
    doubt: Option<Reason>,
}

fn content(mut file: &File) -> Result<Vec<u8>> {
    let mut content = Vec::new();
    file.rewind()
        .and_then(|()| file.take(MAX_SMALL_FILE + 1).read_to_end(&mut content))
        .map_err(|_| Errno::EIO)?;
    if content.len() as u64 > MAX_SMALL_FILE { Err(Errno::EFBIG) } else { Ok(content) }
}

/// Git notes a file's change time, to the second, as it writes it, and naming the file changes that
/// time again. Were a second to end in between, git would take the file for a local change.
fn await_room_in_this_second() {
    let passed =
        Duration::from_nanos(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().subsec_nanos().into());
    // Files are stamped by a clock that lags by up to a tick.
    let tick = Duration::from_millis(15);
    if passed < tick {
        std::thread::sleep(tick - passed);
    } else if passed > Duration::from_millis(500) {
        std::thread::sleep(Duration::from_secs(1) + tick - passed);
    }
}

/// Whether an entry of this name is one of the two that make a directory a repository.
pub(super) fn makes_repository(name: &OsStr) -> bool {
    name.eq_ignore_ascii_case("objects") || name.eq_ignore_ascii_case("refs")
}

fn unnamed_file(directory: &OwnedFd, mode: Mode) -> Result<File> {
    openat(directory, ".", OFlag::O_TMPFILE | OFlag::O_WRONLY | OFlag::O_CLOEXEC, mode).map(File::from)
}

fn copy(content: &[u8], mode: u32, entry: &Entry) -> Result<File> {
    let mut file = unnamed_file(&entry.directory, Mode::empty())?;
    file.write_all(content).map_err(|error| Errno::try_from(error).unwrap_or(Errno::EIO))?;
    fchmod(&file, Mode::from_bits_truncate(mode)).map(|()| file)
}

impl Mediator {
    /// Not under the fixtures' lock, which `install_staged` takes after this one.
    pub(super) fn has_room_to_stage(&self) -> bool {
        self.staged.lock().len() < MAX_STAGED
    }

    pub(super) fn was_staged(&self, file: &FileStat) -> bool {
        self.ever_staged.lock().contains(&identity(file))
    }

    fn reader(&self, file: impl AsFd) -> Result<File> {
        self.reopen(file, OFlag::O_NONBLOCK).map(File::from)
    }

    /// Gives a file with no name the entry's, in place of whatever has it.
    fn name(&self, file: &File, entry: &Entry) -> Result<()> {
        let (directory, handle) = (&entry.directory, handle(file.as_fd()));
        let link = |name: &OsStr| {
            linkat(&self.own_descriptors, &*handle, directory, name, AtFlags::AT_SYMLINK_FOLLOW)
        };
        self.before_removal(&entry.path);
        match link(&entry.name) {
            Err(Errno::EEXIST) if self.undo_fault(&entry.path).is_some() => return Err(Errno::EIO),
            Err(Errno::EEXIST) => self.rules.protections().before_removal(&entry.path),
            linked => return linked,
        }
        let passing = format!(".box-{}", random_hex(8));
        link(passing.as_ref())?;
        renameat(directory, passing.as_str(), directory, entry.name.as_os_str())
            .inspect_err(|_| _ = unlinkat(directory, passing.as_str(), UnlinkatFlags::NoRemoveDir))
    }

    fn install_copy(&self, content: &[u8], mode: u32, entry: &Entry) -> Result<()> {
        self.name(&copy(content, mode, entry)?, entry)
    }

    /// Installs a copy that has the mode and the times of `original`.
    pub(super) fn install_likeness(&self, content: &[u8], original: &FileStat, entry: &Entry) -> Result<()> {
        let file = copy(content, original.st_mode, entry)?;
        let times = [original.st_atime, original.st_atime_nsec, original.st_mtime, original.st_mtime_nsec];
        sys::file::set_times(file.as_fd(), Some(times))?;
        self.name(&file, entry)
    }

    /// After a refusal to write `path`, puts back what was removed to make room for that.
    pub(super) fn undo_removal(&self, path: &Path) {
        if let Some(removed) = self.rules.protections().last_removed(path)
            && let Some(entry) = self.entry_at(path).filter(|entry| entry.stat() == Ok(None))
            && let Err(errno) = self.install_copy(&removed.content, removed.mode, &entry)
        {
            tracing::error!("cannot put {path:?} back: {errno}");
        }
    }

    /// Git has its own copy of what it writes. Another program may be moving the only one.
    fn set_aside(&self, file: &File, entry: &Entry) {
        let aside =
            self.entry_at(&entry.path.with_extension("refused")).filter(|aside| aside.stat() == Ok(None));
        if let Some((aside, Ok(content))) = aside.zip(Some(content(file))) {
            let _ = self.install_copy(&content, 0o600, &aside);
        }
    }

    /// Vets and names each staged file that has been closed. A close is not mediated, so this runs
    /// before every call that is, and at the sandbox's end.
    pub(super) fn install_staged(&self, call: Option<&Call>) {
        let mut staged = self.staged.lock();
        staged.retain_mut(|own| {
            if own.doubt.is_none() && sys::file::has_no_writer(own.file.as_fd()) {
                own.doubt = self.install_vetted(own).err();
                return own.doubt.is_some();
            }
            true
        });
        // It is the writer that waits for the answer, for as long as there is one.
        let is_due = |own: &mut Staged| {
            own.doubt.is_some()
                && call.is_none_or(|call| call.tid == own.writer || kill(own.writer, None).is_err())
        };
        let doubted: Vec<_> = staged.extract_if(.., is_due).collect();
        drop(staged);
        for Staged { staging: Staging { entry, protection }, file, doubt, .. } in doubted {
            let Err(denial) = self.install_approved(&file, &entry, doubt, call) else { continue };
            if protection == Protection::GitConfig {
                self.set_aside(&file, &entry);
            }
            self.undo_removal(&entry.path);
            call.zip(denial).map(|(call, denial)| call.explain(&denial));
        }
    }

    fn install_vetted(&self, staged: &Staged) -> std::result::Result<(), Reason> {
        let Staged { staging: Staging { entry, protection }, file, .. } = staged;
        let vetted = content(file).map_err(|_| protection.reason())?;
        self.rules.protections().vet(*protection, &entry.path, &vetted, false)?;
        // Until now it could have been given another name, and written through that.
        let _exclusive = self.fixtures.exclusive();
        let untouched =
            fstat(file).is_ok_and(|stat| stat.st_nlink == 0) && sys::file::has_no_writer(file.as_fd());
        if !untouched || content(file) != Ok(vetted) {
            return Err(protection.reason());
        }
        self.name(file, entry).map_err(unsaved)
    }

    /// Asks about a staged file, if there is a call that can wait, and installs a copy of what was shown.
    fn install_approved(
        &self,
        file: &File,
        entry: &Entry,
        question: Option<Reason>,
        call: Option<&Call>,
    ) -> std::result::Result<(), Option<Denial>> {
        let (operation, path) = (FileOperation::WriteContent, &entry.path);
        let refuse = |errno| self.actor.decide(self.rules.refusal(operation, path, unsaved(errno))).err();
        let (shown, stat) = (content(file).map_err(refuse)?, fstat(file).map_err(refuse)?);
        let request = self.rules.request_asking(operation, path, question).ok_or(None)?;
        let permit = match call {
            Some(call) => {
                let difference = || self.rules.protections().difference(path, &shown);
                let context = || Context { program: call.program(), arguments: Some(difference()) };
                self.actor.decide_asking(request, context, &|| call.still_wanted().is_ok())
            }
            None => self.actor.decide(request),
        }?;
        let _exclusive = self.fixtures.exclusive();
        // Its directory may have moved while the question waited.
        let entry = self.entry_at(path).ok_or_else(|| refuse(Errno::ENOENT))?;
        self.install_likeness(&shown, &stat, &entry).map_err(refuse)?;
        self.rules.protections().after_change();
        Ok(permit.finish(Outcome::Completed)?)
    }
}

fn unsaved(errno: Errno) -> Reason {
    Reason::new("fault", format!("The file could not be saved: {errno}."))
}

impl Call<'_> {
    /// Whether the caller is the system's git. Others are asked about at once, since a refusal then serves
    /// them better than one after they have written. Nothing else rests on this.
    pub(super) fn is_git(&self) -> bool {
        self.program_path().is_ok_and(|program| program.ends_with(b"/git"))
    }

    /// Whether an open should be staged: it gives a protected file whole new content that may pass.
    pub(super) fn staging(&self, found: &Found, flags: OFlag) -> Option<Staging> {
        let touches = !flags.intersects(OFlag::O_TRUNC | OFlag::O_APPEND);
        let path = match found {
            Found::Missing(entry) => &entry.path,
            Found::Object(object) if object.origin == Origin::Named && object.is(libc::S_IFREG) => {
                let whole = flags.contains(OFlag::O_TRUNC) || (touches && object.stat.st_size == 0);
                (whole && !flags.contains(OFlag::O_EXCL)).then_some(&object.path)?
            }
            _ => return None,
        };
        let protection = self.mediator.rules.protections().of(path, false)?;
        // Other implementations of git, and `cp -r`, create a repository's configuration directly.
        let new_config = protection == Protection::GitConfig
            && path.ends_with("config")
            && matches!(found, Found::Missing(_));
        // uv keeps git out of its cache with an empty `.git`.
        let marker = touches && path.ends_with(".git");
        if flags & OFlag::O_ACCMODE != OFlag::O_WRONLY || !(new_config || marker || self.is_git()) {
            return None;
        }
        let could_pass = self.mediator.rules.protections().could_accept(protection, path);
        could_pass.then_some(Staging { entry: self.mediator.entry_at(path)?, protection })
    }

    pub(super) fn stage(&self, staging: Staging, flags: OFlag, mode: Mode) -> Result<Reply> {
        let (mediator, entry) = (self.mediator, &staging.entry);
        if !matches!(staging.protection, Protection::GitConfig | Protection::GitDirectory) {
            await_room_in_this_second();
        }
        let create = self.masked(|| unnamed_file(&entry.directory, mode | Mode::S_IRUSR))?;
        let mut permits = self.permits()?;
        permits.need_vetted(FileOperation::WriteContent, &entry.path)?;
        let (writer, file) = permits.perform(Outcome::DescriptorIssued, || {
            // Git reads this one back before it makes another mediated call, and it has one right value.
            if entry.name == "commondir" {
                mediator.install_copy(COMMON_DIRECTORY, mode.bits() & !self.umask()?, entry)?;
            }
            let writer = create()?;
            mediator.reader(&writer).map(|file| (writer.into(), file))
        })?;
        mediator.ever_staged.lock().insert(identity(&fstat(&file)?));
        let number = self.inject(&writer, flags.contains(OFlag::O_CLOEXEC))?;
        // Our own descriptor must be closed before the caller goes on, or it would count as a writer.
        drop(writer);
        mediator.staged.lock().push(Staged { staging, file, writer: self.tid, doubt: None });
        Ok(Reply::Value(number))
    }

    pub(super) fn read_regular(&self, file: &Object) -> Result<Vec<u8>> {
        if file.is(libc::S_IFREG) { content(&self.mediator.reader(&file.fd)?) } else { Err(Errno::EINVAL) }
    }

    /// The lock for adding a name: the exclusive one if that could make a directory a repository.
    pub(super) fn lock_to_create(&self, name: &Name) -> impl Sized {
        let last = Path::new(OsStr::from_bytes(&name.path)).file_name().unwrap_or_default();
        self.mediator.fixtures.lock(makes_repository(last))
    }

    /// If adding `entry` makes its directory a repository, vets the configuration and hooks that
    /// were put there while it was not one. The exclusive lock must be held.
    pub(super) fn vet_new_repository(&self, permits: &mut Permits, entry: &Entry) -> Result<()> {
        let protections = self.mediator.rules.protections();
        let Some(directory) = protections.completes_repository(&entry.path) else { return Ok(()) };
        let sibling = |name: &str| {
            let parent = entry.directory.try_clone().map_err(|_| Errno::EMFILE)?;
            Ok::<_, Errno>(Entry {
                directory: parent,
                name: name.into(),
                slash: false,
                path: directory.join(name),
            })
        };
        let refuse = |reason| self.refuse(FileOperation::CreateDir, &entry.path, reason);

        let hooks = sibling("hooks")?;
        if hooks.stat()?.is_some() {
            let flags = OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
            let harmless = |name: &[u8]| name == b"." || name == b".." || name.ends_with(b".sample");
            let only_samples =
                Dir::openat(&hooks.directory, "hooks", flags, Mode::empty()).is_ok_and(|mut hooks| {
                    hooks.iter().all(|hook| hook.is_ok_and(|hook| harmless(hook.file_name().to_bytes())))
                });
            if !only_samples {
                return Err(refuse(
                    Protection::GitHooks.reason_with(", so make the repository first and then its hooks"),
                ));
            }
        }
        let config = sibling("config")?;
        if let Some(stat) = config.stat()?.filter(|stat| kind(stat) != libc::S_IFDIR) {
            let content = self.read_regular(&config.pin()?).map_err(|_| {
                refuse(Protection::GitConfig.reason_with(", so it must be a plain file of at most 1 MiB"))
            })?;
            let vetted = protections.vet(Protection::GitConfig, &config.path, &content, true);
            if vetted.is_err() {
                self.judge_content(permits, &config.path, &content, vetted)?;
            }
            self.mediator.install_copy(&content, stat.st_mode, &config)?;
        }
        Ok(())
    }
}
