//! Notes a path's state for undo, before it changes.

use std::path::Path;

use box_core::Reason;
use box_core::place::Node;

use super::Mediator;
use super::object::Object;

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
}
