//! Asks the core about file operations, and tells a process why it was refused.

use std::hash::BuildHasher;
use std::path::{Path, PathBuf};

use box_core::files::frozen_reason;
use box_core::{Action, Denial, FileOperation, Outcome, Permit, Reason, Request};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::stat::{FileStat, stat};
use nix::sys::termios::{LocalFlags, tcgetattr};

use super::call::{Call, Result, ticker};
use super::object::{identity, kind};

const MAX_EXPLAINED: usize = 4096;

/// The permits that one call needs. Unless [`Self::perform`] succeeds, each is logged as failed.
pub(super) struct Permits<'a> {
    call: &'a Call<'a>,
    held: Vec<Permit>,
    /// The first change that it needs. The others are in the same grant.
    change: Option<(FileOperation, PathBuf)>,
    /// Each path with a secret's name that it touches, and whether it writes there.
    secrets: Vec<(PathBuf, bool)>,
}

impl<'a> Call<'a> {
    pub(super) fn permits(&'a self) -> Result<Permits<'a>> {
        self.confirm()?;
        Ok(Permits { call: self, held: Vec::new(), change: None, secrets: Vec::new() })
    }

    /// Records and explains a refusal that no policy can lift.
    pub(super) fn refuse(&self, operation: FileOperation, path: &Path, reason: Reason) -> Errno {
        self.asking.unwritten.borrow_mut().push(path.to_owned());
        match self.mediator.actor.decide(self.mediator.rules.refusal(operation, path, reason)) {
            Err(denial) => self.explain(&denial),
            Ok(_) => Errno::EACCES,
        }
    }

    /// Refuses a change to one of the box's own files under another name.
    pub(super) fn spare_own_files(
        &self,
        operation: FileOperation,
        path: &Path,
        object: &FileStat,
    ) -> Result<()> {
        let same = |own: &PathBuf| stat(own).is_ok_and(|own| identity(&own) == identity(object));
        if object.st_nlink > 1
            && kind(object) == libc::S_IFREG
            && self.mediator.rules.frozen().iter().any(same)
        {
            return Err(self.refuse(operation, path, frozen_reason()));
        }
        Ok(())
    }

    /// Writes the denial to the caller's standard error, once, and returns the call's error.
    pub(super) fn explain(&self, denial: &Denial) -> Errno {
        if denial.is_question() {
            self.asking.question.replace(Some(denial.clone()));
            return Errno::EACCES;
        }
        let text = format!("box: {denial}\n");
        let mut explained = self.mediator.explained.lock();
        if explained.len() == MAX_EXPLAINED {
            explained.clear();
        }
        let key = explained.hasher().hash_one(&text);
        if explained.insert(key) {
            drop(explained);
            if self.write_error_stream(&text).is_err() {
                self.mediator.explained.lock().remove(&key);
            }
        }
        Errno::EACCES
    }

    fn write_error_stream(&self, text: &str) -> Result<()> {
        let stream = self.writer(libc::STDERR_FILENO)?;
        self.confirm()?;
        // A terminal that is not reading lines belongs to a full-screen program, and nobody reads
        // a device that is no terminal.
        let readable = match tcgetattr(&stream) {
            Ok(settings) => settings.local_flags.contains(LocalFlags::ICANON),
            Err(_) => kind(&nix::sys::stat::fstat(&stream)?) != libc::S_IFCHR,
        };
        let mut room = [PollFd::new(std::os::fd::AsFd::as_fd(&stream), PollFlags::POLLOUT)];
        if !readable || poll(&mut room, PollTimeout::ZERO)? == 0 {
            return Err(Errno::EAGAIN);
        }
        let _ticking = ticker()?;
        nix::unistd::write(&stream, text.as_bytes()).map(drop)
    }
}

impl Permits<'_> {
    pub fn need(&mut self, operation: FileOperation, path: &Path) -> Result<()> {
        self.ask(operation, path, self.call.mediator.rules.request(operation, path))
    }

    /// As [`Self::need`], for a change to an object that exists and so may have other names.
    pub fn need_on(&mut self, operation: FileOperation, path: &Path, object: &FileStat) -> Result<()> {
        self.call.spare_own_files(operation, path, object)?;
        self.need(operation, path)
    }

    /// As [`Self::need`], for an entry that moves along with its directory.
    pub fn need_beneath(&mut self, operation: FileOperation, path: &Path) -> Result<()> {
        let mediator = self.call.mediator;
        self.ask(operation, path, mediator.rules.request_beneath(operation, path, &mediator.actor.policy()))
    }

    /// As [`Self::need`], where the caller sees to the name's protection.
    pub fn need_vetted(&mut self, operation: FileOperation, path: &Path) -> Result<()> {
        self.ask(operation, path, self.call.mediator.rules.request_asking(operation, path, None))
    }

    /// As [`Self::need`], with a question for a person.
    pub fn need_approval(&mut self, operation: FileOperation, path: &Path, question: Reason) -> Result<()> {
        self.ask(operation, path, self.call.mediator.rules.request_asking(operation, path, Some(question)))
    }

    fn ask(&mut self, operation: FileOperation, path: &Path, request: Option<Request>) -> Result<()> {
        let mediator = self.call.mediator;
        if mediator.rules.view().lacks(operation, path) {
            return Err(Errno::ENOENT);
        } else if let Some(request) = request {
            let answers = self.call.answers(mediator.actor.answers_to(&request));
            let permit = mediator.actor.decide(request.with_answers(answers.as_ref()));
            if permit.is_err() && operation.action() == Action::FsWrite {
                self.call.asking.unwritten.borrow_mut().push(path.to_owned());
            }
            self.held.push(permit.map_err(|denial| self.call.explain(&denial))?);
        }
        if operation.changes() {
            mediator.before_change(path);
            self.change.get_or_insert_with(|| (operation, path.to_owned()));
        }
        if mediator.rules.secrets.as_ref().is_some_and(|own| own.is_named(path)) {
            let writes = matches!(operation, FileOperation::WriteContent | FileOperation::SetPermissions);
            self.secrets.push((path.to_owned(), writes));
        }
        Ok(())
    }

    /// The files with a secret's name that it writes. None if it touches one of the user's, which it may be moving.
    fn making(&self) -> Vec<PathBuf> {
        let Some(users) = &self.call.mediator.rules.secrets else { return Vec::new() };
        let written = self.secrets.iter().filter(|(_, writes)| *writes);
        let written: Vec<PathBuf> = written.map(|(path, _)| path.clone()).collect();
        if written.is_empty() || self.secrets.iter().any(|(path, _)| users.holds(path)) {
            return Vec::new();
        }
        written
    }

    /// Acts, and logs the outcome before the caller can see the result.
    pub fn perform<T>(mut self, outcome: Outcome, act: impl FnOnce() -> Result<T>) -> Result<T> {
        // Only by now has all been noted that the change would lose.
        if let Some((operation, path)) = &self.change
            && let Some(reason) = self.call.mediator.undo_fault(path)
        {
            return Err(self.call.refuse(*operation, path, reason));
        }
        let making = self.making();
        let result = act()?;
        making.iter().for_each(|path| self.call.mediator.follow_secret(path));
        for permit in std::mem::take(&mut self.held) {
            permit.finish(outcome).map_err(|denial| self.call.explain(&denial))?;
        }
        Ok(result)
    }
}

impl Drop for Permits<'_> {
    fn drop(&mut self) {
        for permit in self.held.drain(..) {
            // The call is failing already.
            let _ = permit.finish(Outcome::Failed);
        }
    }
}
