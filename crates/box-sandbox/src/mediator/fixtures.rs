//! Keeps the shape of the file tree still while a path is being judged.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use box_core::paths::within;
use box_core::view::View;
use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};

/// The mount points of every sandbox of a box, behind the lock that renames take exclusively.
///
/// The kernel protects a mount point only from processes in its own namespace, which the supervisor
/// is not. Moving one, or a directory above it, would put a granted tree under an undecided name.
#[derive(Default)]
pub struct Fixtures(RwLock<Points>);

#[derive(Default)]
pub(super) struct Points(Vec<PathBuf>);

/// One sandbox's entries, until it is dropped.
pub(crate) struct Held {
    all: Arc<Fixtures>,
    own: Vec<PathBuf>,
}

impl Fixtures {
    pub(crate) fn hold(self: Arc<Self>, view: &View) -> Held {
        let mounts = view.mounts.iter().map(|mount| &mount.path);
        let own: Vec<_> = mounts
            .chain(&view.hidden)
            .chain(&view.tools)
            .chain([&view.home])
            .cloned()
            .chain(view.scratch_trees())
            .collect();
        self.0.write().0.extend(own.iter().cloned());
        Held { all: self, own }
    }
}

impl Held {
    /// While this is held, no sandbox of the box can rename anything.
    pub(super) fn still(&self) -> RwLockReadGuard<'_, Points> {
        self.all.0.read()
    }

    /// Either lock.
    pub(super) fn lock(&self, exclusive: bool) -> impl Sized {
        (exclusive.then(|| self.exclusive()), (!exclusive).then(|| self.still()))
    }

    /// While this is held, no sandbox of the box can add, remove or rename anything.
    pub(super) fn exclusive(&self) -> RwLockWriteGuard<'_, Points> {
        self.all.0.write()
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        let points = &mut self.all.0.write().0;
        for path in &self.own {
            if let Some(index) = points.iter().position(|point| point == path) {
                points.swap_remove(index);
            }
        }
    }
}

impl Points {
    pub fn contains(&self, path: &Path) -> bool {
        self.0.iter().any(|point| point == path)
    }

    pub fn any_within(&self, tree: &Path) -> bool {
        self.0.iter().any(|point| within(point, tree))
    }
}
