//! What must be noted around a change: its path's state for undo, and whose a file with a secret's name is.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;

use box_core::Reason;
use box_core::dev::UserSecrets;
use box_core::place::Node;
use nix::fcntl::OFlag;

use super::Mediator;
use super::object::Object;
use crate::sys;

/// A close is not mediated, so a file that is being written is looked at this often.
const LOOK_EVERY: Duration = Duration::from_millis(10);
/// Each holds a descriptor. A further one counts as the user's.
const MAX_WRITING: usize = 256;

fn finish(secrets: &UserSecrets, file: &File) {
    file.metadata().iter().for_each(|file| secrets.finish(file));
}

impl Mediator {
    /// False if the path is not the host's.
    pub(super) fn before_change(&self, path: &Path) -> bool {
        let mount = self.rules.view().mount_of(path).filter(|mount| mount.writable);
        mount.is_some_and(|mount| self.journal.note(path, &mount.path))
    }

    /// Why `path` must stay as it is, once the journal has failed.
    pub(super) fn undo_fault(&self, path: &Path) -> Option<Reason> {
        self.rules.view().mount_of(path).filter(|mount| mount.writable)?;
        let fault = self.journal.fault()?;
        let fix = "If the disk is full, free some space and run again; `undo.max_size = \"0MiB\"` switches undo off.";
        Some(Reason::new("fault", format!("The change cannot be noted for undo: {fault}. {fix}")))
    }

    pub(super) fn before_removal(&self, path: &Path) {
        if self.before_change(path) {
            self.journal.before_removal(path);
        }
    }

    pub(super) fn before_writing(&self, file: &Object) {
        if file.is(libc::S_IFREG) && self.rules.view().mount_of(&file.path).is_some() {
            self.journal.before_writing(file.fd.try_clone().and_then(Node::of));
        }
    }

    /// The file is the box's own as its writer leaves it, and only so.
    pub(super) fn follow_secret(&self, path: &Path) {
        let file = self.pin(path).ok().filter(|own| own.is(libc::S_IFREG));
        let file = file.and_then(|own| self.reopen(&own.fd, OFlag::O_NONBLOCK).ok()).map(File::from);
        let Some((file, secrets)) = file.zip(self.rules.secrets.clone()) else { return };
        let mut all = self.writing.lock();
        if sys::file::has_no_writer(file.as_fd()) {
            return finish(&secrets, &file);
        } else if all.len() == MAX_WRITING {
            return;
        }
        file.metadata().iter().for_each(|file| secrets.begin(file));
        all.push(file);
        let writing = self.writing.clone();
        let look = move || {
            std::thread::sleep(LOOK_EVERY);
            let mut all = writing.lock();
            all.extract_if(.., |file| sys::file::has_no_writer(file.as_fd()))
                .for_each(|file| finish(&secrets, &file));
            !all.is_empty()
        };
        // With no thread, they are finished at the sandbox's end.
        let _ = (all.len() == 1).then(|| std::thread::Builder::new().spawn(move || while look() {}));
    }

    pub(super) fn finish_secrets(&self) {
        if let Some(secrets) = &self.rules.secrets {
            self.writing.lock().drain(..).for_each(|file| finish(secrets, &file));
        }
    }
}
