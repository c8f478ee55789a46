//! Creating a file with the caller's umask, which the kernel takes from the thread that creates it.

use std::cell::Cell;

use nix::sched::{CloneFlags, unshare};
use nix::sys::stat::{Mode, umask};
use parking_lot::Mutex;

use super::call::{Call, Result};

thread_local!(static HAS_OWN: Cell<bool> = const { Cell::new(false) });

/// Gives this thread a umask of its own, unless a container's profile refuses that.
pub(super) fn unshare_umask() {
    HAS_OWN.set(unshare(CloneFlags::CLONE_FS).is_ok());
}

impl Call<'_> {
    /// Wraps `create`, which must not block. The umask is read now, so the call must be confirmed after this.
    pub(super) fn masked<T, F: FnOnce() -> T>(&self, create: F) -> Result<impl FnOnce() -> T + use<T, F>> {
        // What another thread of the supervisor creates meanwhile is in a directory that only the user can enter.
        static SHARED: Mutex<()> = Mutex::new(());
        let mask = Mode::from_bits_truncate(self.umask()?);
        Ok(move || {
            let turn = (!HAS_OWN.get()).then(|| SHARED.lock());
            let (before, created) = (umask(mask), create());
            turn.as_ref().map(|_| umask(before));
            created
        })
    }
}
