//! Tells the files with a secret's name that a sandbox has made from the user's.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;

use box_core::dev::UserSecrets;
use nix::fcntl::OFlag;

use super::Mediator;
use crate::sys;

/// A close is not mediated, so a file that is being written is looked at this often.
const LOOK_EVERY: Duration = Duration::from_millis(10);
/// Each holds a descriptor. A further one counts as the user's.
const MAX_WRITING: usize = 256;

fn finish(secrets: &UserSecrets, file: &File) {
    file.metadata().iter().for_each(|file| secrets.finish(file));
}

impl Mediator {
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
