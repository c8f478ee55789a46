//! Puts vetted content under protected names.
//!
//! No sandbox ever holds a writable descriptor of a file with such a name. What git writes there goes
//! to a file with no name, which gets one only after it is closed and vetted. What is renamed there
//! is copied, since a descriptor that was opened earlier could still write to the original.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{Read, Seek, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use box_core::protect::{COMMON_DIRECTORY, MAX_SMALL_FILE, Protection};
use box_core::text::random_hex;
use box_core::{FileOperation, Outcome, Reason};
use nix::dir::Dir;
use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, openat, renameat};
use nix::sys::stat::{FileStat, Mode, fchmod, fstat};
use nix::unistd::{UnlinkatFlags, linkat, unlinkat};

use super::Mediator;
use super::call::{Call, Reply, Result};
use super::object::{Entry, Found, Name, Object, Origin, handle, identity, kind};
use super::rename::effects;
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

impl Mediator {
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
            Err(Errno::EEXIST) => self.rules.protections().before_removal(&entry.path),
            linked => return linked,
        }
        let passing = format!(".box-{}", random_hex(8));
        link(passing.as_ref())?;
        renameat(directory, passing.as_str(), directory, entry.name.as_os_str())
            .inspect_err(|_| _ = unlinkat(directory, passing.as_str(), UnlinkatFlags::NoRemoveDir))
    }

    fn install_copy(&self, content: &[u8], mode: u32, entry: &Entry) -> Result<()> {
        let mut file = unnamed_file(&entry.directory, Mode::empty())?;
        file.write_all(content).map_err(|error| Errno::try_from(error).unwrap_or(Errno::EIO))?;
        fchmod(&file, Mode::from_bits_truncate(mode))?;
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
        self.staged.lock().retain(|Staged { staging: Staging { entry, protection }, file }| {
            if !sys::file::has_no_writer(file.as_fd()) {
                return true;
            }
            let installed = content(file).map_err(|_| protection.reason()).and_then(|vetted| {
                self.rules.protections().vet(*protection, &entry.path, &vetted, false)?;
                // Until now it could have been given another name, and written through that.
                let _exclusive = self.fixtures.exclusive();
                let untouched = fstat(file).is_ok_and(|stat| stat.st_nlink == 0)
                    && sys::file::has_no_writer(file.as_fd());
                if !untouched || content(file) != Ok(vetted) {
                    return Err(protection.reason());
                }
                self.name(file, entry)
                    .map_err(|errno| Reason::new("fault", format!("The file could not be saved: {errno}.")))
            });
            if let Err(reason) = installed {
                if *protection == Protection::GitConfig {
                    self.set_aside(file, entry);
                }
                self.undo_removal(&entry.path);
                let refusal = self.rules.refusal(FileOperation::WriteContent, &entry.path, reason);
                self.actor.decide(refusal).err().zip(call).map(|(denial, call)| call.explain(&denial));
            }
            false
        });
    }
}

impl Call<'_> {
    /// Whether the caller is the system's git. Others get a plain refusal at once, which serves them
    /// better than one after they have written. Nothing else rests on this.
    fn is_git(&self) -> bool {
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
        Some(Staging { entry: self.mediator.entry_at(path)?, protection })
    }

    pub(super) fn stage(&self, staging: Staging, flags: OFlag, mode: Mode) -> Result<Reply> {
        let (mediator, entry) = (self.mediator, &staging.entry);
        let acceptable = mediator.rules.protections().could_accept(staging.protection, &entry.path);
        if acceptable && !matches!(staging.protection, Protection::GitConfig | Protection::GitDirectory) {
            await_room_in_this_second();
        }
        self.adopt_umask()?;
        let mut permits = self.permits()?;
        if !acceptable || mediator.staged.lock().len() >= MAX_STAGED {
            return Err(self.refuse(FileOperation::WriteContent, &entry.path, staging.protection.reason()));
        }
        permits.need_vetted(FileOperation::WriteContent, &entry.path)?;
        let (writer, file) = permits.perform(Outcome::DescriptorIssued, || {
            // Git reads this one back before it makes another mediated call, and it has one right value.
            if entry.name == "commondir" {
                mediator.install_copy(COMMON_DIRECTORY, mode.bits() & !self.umask()?, entry)?;
            }
            let writer = unnamed_file(&entry.directory, mode | Mode::S_IRUSR)?;
            mediator.reader(&writer).map(|file| (writer.into(), file))
        })?;
        mediator.ever_staged.lock().insert(identity(&fstat(&file)?));
        let number = self.inject(&writer, flags.contains(OFlag::O_CLOEXEC))?;
        // Our own descriptor must be closed before the caller goes on, or it would count as a writer.
        drop(writer);
        mediator.staged.lock().push(Staged { staging, file });
        Ok(Reply::Value(number))
    }

    fn read_regular(&self, file: &Object) -> Result<Vec<u8>> {
        if file.is(libc::S_IFREG) { content(&self.mediator.reader(&file.fd)?) } else { Err(Errno::EINVAL) }
    }

    /// How git changes its configuration. The exclusive lock must be held.
    pub(super) fn rename_to_config(&self, from: &Entry, to: &Entry, replaces: bool) -> Result<Reply> {
        let mut permits = self.permits()?;
        for (operation, at_new) in effects(libc::S_IFREG) {
            if at_new {
                permits.need_vetted(operation, &to.path)
            } else {
                permits.need(operation, &from.path)
            }?;
        }
        if replaces {
            permits.need(FileOperation::RemoveFile, &to.path)?;
        }
        let source = from.pin()?;
        let new = self.read_regular(&source)?;
        let vetted = self.mediator.rules.protections().vet(Protection::GitConfig, &to.path, &new, false);
        vetted.map_err(|reason| self.refuse(FileOperation::WriteContent, &to.path, reason))?;
        permits.perform(Outcome::Completed, || {
            self.mediator.install_copy(&new, source.stat.st_mode, to)?;
            self.mediator.before_removal(&from.path);
            unlinkat(&from.directory, from.name.as_os_str(), UnlinkatFlags::NoRemoveDir)
        })?;
        Ok(Reply::Done)
    }

    /// Whether a link under a protected name is one that a checkout is putting back.
    pub(super) fn restores_link(&self, entry: &Entry, target: &[u8]) -> bool {
        let protections = self.mediator.rules.protections();
        let restores = |protection| self.is_git() && protections.vet_link(protection, &entry.path, target);
        protections.of(&entry.path, true).is_some_and(restores)
    }

    /// The lock for adding a name: the exclusive one if that could make a directory a repository.
    pub(super) fn lock_to_create(&self, name: &Name) -> impl Sized {
        let last = Path::new(OsStr::from_bytes(&name.path)).file_name().unwrap_or_default();
        self.mediator.fixtures.lock(makes_repository(last))
    }

    /// If adding `entry` makes its directory a repository, vets the configuration and hooks that
    /// were put there while it was not one. The exclusive lock must be held.
    pub(super) fn vet_new_repository(&self, entry: &Entry) -> Result<()> {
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
                return Err(refuse(Protection::GitHooks.reason()));
            }
        }
        let config = sibling("config")?;
        if let Some(stat) = config.stat()?.filter(|stat| kind(stat) != libc::S_IFDIR) {
            let content =
                self.read_regular(&config.pin()?).map_err(|_| refuse(Protection::GitConfig.reason()))?;
            protections.vet(Protection::GitConfig, &config.path, &content, true).map_err(refuse)?;
            self.mediator.install_copy(&content, stat.st_mode, &config)?;
        }
        Ok(())
    }
}
