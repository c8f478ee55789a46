//! Asks a person about what a rename or a link would put under a protected name.
//!
//! The question shows the content, and the name is given to a fresh copy of just that: a descriptor that
//! was opened earlier, or another link, could still write to the original.

use std::ffi::OsStr;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use box_core::protect::Protection;
use box_core::{FileOperation, Reason};
use nix::errno::Errno;
use nix::fcntl::readlinkat;
use nix::sys::stat::FileStat;

use super::call::{Call, Result};
use super::judge::Permits;
use super::object::{Object, kind};

/// The most that one call can put under protected names.
const MAX_SHOWN: usize = 16 << 20;

/// What is to be put under a protected name, as it was judged.
pub(super) enum Placement {
    /// Each file in it is judged on its own.
    Directory,
    File {
        source: PathBuf,
        content: Vec<u8>,
        stat: Box<FileStat>,
    },
    Link {
        protection: Protection,
        path: PathBuf,
        target: Vec<u8>,
    },
}

impl Call<'_> {
    /// Gets the permit to put `source` at `path`, which has this protection.
    pub(super) fn judge_placing(
        &self,
        permits: &mut Permits,
        protection: Protection,
        source: &Object,
        path: &Path,
    ) -> Result<Placement> {
        let refuse =
            |obstacle| self.refuse(FileOperation::WriteContent, path, protection.reason_with(obstacle));
        match kind(&source.stat) {
            libc::S_IFDIR => {
                let detail = || format!("the directory {}", source.path.display());
                let identity = source.path.as_os_str().as_bytes();
                self.show(permits, FileOperation::CreateDir, path, protection.reason(), identity, detail)?;
                Ok(Placement::Directory)
            }
            libc::S_IFLNK => {
                self.judge_link(permits, protection, path, readlinkat(&source.fd, "")?.into_vec())
            }
            libc::S_IFREG => {
                let content = self.read_regular(source).map_err(|errno| match errno {
                    Errno::EFBIG => refuse(", and over 1 MiB is too much to show to a person"),
                    errno => errno,
                })?;
                let protections = self.mediator.rules.protections();
                let vetted = match protection {
                    Protection::GitConfig => protections.vet(protection, path, &content, false),
                    _ => Err(protection.reason()),
                };
                self.judge_content(permits, path, &content, vetted)?;
                Ok(Placement::File { source: source.path.clone(), content, stat: source.stat.into() })
            }
            _ => Err(refuse(", so it cannot be a pipe or a socket")),
        }
    }

    /// Gets the permit to put `content` at `path`, from a person unless it is `vetted`.
    pub(super) fn judge_content(
        &self,
        permits: &mut Permits,
        path: &Path,
        content: &[u8],
        vetted: std::result::Result<(), Reason>,
    ) -> Result<()> {
        let Err(question) = vetted else { return permits.need_vetted(FileOperation::WriteContent, path) };
        let detail = || self.mediator.rules.protections().difference(path, content);
        self.show(permits, FileOperation::WriteContent, path, question, content, detail)
    }

    pub(super) fn judge_link(
        &self,
        permits: &mut Permits,
        protection: Protection,
        path: &Path,
        target: Vec<u8>,
    ) -> Result<Placement> {
        let detail = || {
            format!(
                "a link to {}\nWhatever is there, now or later, will count.",
                OsStr::from_bytes(&target).display()
            )
        };
        self.show(permits, FileOperation::Symlink, path, protection.reason(), &target, detail)?;
        Ok(Placement::Link { protection, path: path.to_owned(), target })
    }

    /// Asks, and holds the answer to `shown`, which the sandbox could change while the question waits.
    fn show(
        &self,
        permits: &mut Permits,
        operation: FileOperation,
        path: &Path,
        question: Reason,
        shown: &[u8],
        detail: impl FnOnce() -> String,
    ) -> Result<()> {
        let mut all = self.asking.shown.borrow_mut();
        let changed = all.entry(path.to_owned()).or_insert_with(|| shown.to_owned()) != shown;
        let obstacle = match all.values().map(Vec::len).sum() {
            _ if changed => "It changed while a person was being asked about it. Try again.",
            MAX_SHOWN.. => "Over 16 MiB of protected files at once is too much to show to a person.",
            _ => {
                let permitted = permits.need_approval(operation, path, question);
                self.asking.detail.replace(self.asking.question.borrow().as_ref().map(|_| detail()));
                return permitted;
            }
        };
        Err(self.refuse(operation, path, Reason { description: Some(obstacle.into()), ..question }))
    }

    /// Makes sure that nothing but what was judged can come to be under the name. The exclusive lock must be held.
    pub(super) fn secure(&self, placement: &Placement) -> Result<()> {
        match placement {
            Placement::Directory => {}
            Placement::File { source, content, stat } => {
                let source = self.mediator.entry_at(source).ok_or(Errno::ENOENT)?;
                self.mediator.install_likeness(content, stat, &source)?;
            }
            Placement::Link { protection, path, target } => {
                self.mediator.rules.protections().follow_link(*protection, path, target);
            }
        }
        Ok(())
    }
}
