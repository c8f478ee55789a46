//! What stands in for mounts in Landlock mode, where a sandbox shares the host's file tree.
//!
//! Its own files are in one private directory, each at its usual path below that. Whatever else
//! the host has is absent to it, as it would be without a mount.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::FileOperation;
use crate::paths::{BOX_MOUNT, CPU_TREE, DEVICES, OWN_ETC, SCRATCH, SYSTEM_BUNDLES, is_runtime, within};
use crate::text::random_hex;
use crate::view::View;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Annex {
    pub directory: PathBuf,
    /// The `box` binary, which the sandbox runs to ask for things.
    pub binary: PathBuf,
}

impl Annex {
    pub fn new() -> std::io::Result<Self> {
        // Not below `box_dir`: the path of a socket in it must be short.
        let directory = Path::new("/tmp").canonicalize()?.join(format!("box-{}", random_hex(6)));
        Ok(Self { directory, binary: std::env::current_exe()? })
    }

    /// Where it has what would be at an absolute `path`.
    pub fn place(&self, path: impl AsRef<Path>) -> PathBuf {
        self.directory.join(path.as_ref().strip_prefix("/").unwrap_or(path.as_ref()))
    }
}

impl View {
    /// Where the sandbox finds one of its own places, such as `/tmp`.
    pub fn place(&self, path: impl AsRef<Path>) -> PathBuf {
        self.annex.as_ref().map_or_else(|| path.as_ref().into(), |annex| annex.place(&path))
    }

    /// Where it finds its private home.
    pub fn own_home(&self) -> &Path {
        if self.annex.is_some() { &self.private_home } else { &self.home }
    }

    /// A variable's value, in which a path that mounts would have led into the private home does so too.
    pub fn rehomed(&self, value: &str) -> PathBuf {
        let path = Path::new(value);
        let is_private = self.annex.is_some() && !value.contains(':') && self.mount_of(path).is_none();
        let rest = path.strip_prefix(&self.home).ok().filter(|_| is_private && !self.is_annexed(path));
        rest.map_or_else(|| path.into(), |rest| self.private_home.join(rest))
    }

    /// The host directories that are its own to write, and that no rule is needed for.
    pub fn scratch_trees(&self) -> impl Iterator<Item = PathBuf> {
        let package = self.package.iter().map(|(installed, _)| installed.clone());
        let trees =
            SCRATCH.iter().map(|tree| self.place(tree)).chain([self.private_home.clone()]).chain(package);
        trees.filter(|_| self.annex.is_some())
    }

    /// Whether the path is in its annex, its private home or its package.
    pub(crate) fn is_annexed(&self, path: &Path) -> bool {
        self.annex.as_ref().is_some_and(|annex| {
            within(path, &annex.directory)
                || within(path, &self.private_home)
                || self.package.as_ref().is_some_and(|(installed, _)| within(path, installed))
        })
    }

    /// The path that a rule knows an annexed one by, which is where it would be mounted.
    pub(crate) fn usual_path(&self, path: &Path) -> Option<PathBuf> {
        let below = |tree: &Path, usual: &Path| {
            Some(usual.join(path.strip_prefix(tree).ok()?).components().collect())
        };
        let usual: PathBuf = below(&self.annex.as_ref()?.directory, Path::new("/"))
            .or_else(|| below(&self.private_home, &self.home))?;
        // What it has made itself must not pass for a granted file.
        self.mount_of(&usual).is_none().then_some(usual)
    }

    /// A path as a program has written it, if that is one for which the annex has a stand-in.
    pub fn stand_in(&self, written: &[u8]) -> Option<PathBuf> {
        let (annex, path) = (self.annex.as_ref()?, Path::new(std::ffi::OsStr::from_bytes(written)));
        let is_file = OWN_ETC.iter().chain(&SYSTEM_BUNDLES).any(|own| own.as_bytes() == written);
        // With its directory, which may be listed. One directly in /etc could differ in size from what
        // `stat` has found there, so it is reached only by the variable that names it.
        let mut presets = self.files.iter().filter_map(|(own, _)| Path::new(own).parent());
        let is_presets = presets.any(|above| above != Path::new("/etc") && within(path, above));
        let has_one = is_file || is_presets || within(path, "/dev/shm") || within(path, BOX_MOUNT);
        (has_one && self.mount_of(path).is_none()).then(|| annex.place(path))
    }

    /// Whether the operation is possible without a grant, on a path that has none.
    pub(crate) fn lends(&self, operation: FileOperation, path: &Path) -> bool {
        let Some(annex) = &self.annex else { return true };
        // The mediator sees to whose process or terminal it is.
        let is_live = || {
            DEVICES.iter().any(|device| path == Path::new(device))
                || ["/dev/ptmx", "/dev/pts", "/proc"].iter().any(|tree| within(path, tree))
        };
        let leads_to_own = || {
            let own =
                self.mounts.iter().map(|mount| &mount.path).chain([&annex.directory, &self.private_home]);
            own.chain(self.package.iter().map(|(installed, _)| installed)).any(|own| within(own, path))
        };
        match operation {
            FileOperation::ReadContent | FileOperation::Enumerate => {
                is_runtime(path)
                    || self.is_annexed(path)
                    || within(path, CPU_TREE)
                    || path == annex.binary
                    || is_live()
                    || (operation == FileOperation::Enumerate
                        && (leads_to_own() || path == Path::new("/dev")))
            }
            _ => self.is_scratch(path) || (operation == FileOperation::WriteContent && is_live()),
        }
    }

    /// Whether a sandbox with mounts of its own would find nothing there to read.
    pub fn lacks(&self, operation: FileOperation, path: &Path) -> bool {
        self.annex.is_some()
            && path.is_absolute()
            && !operation.changes()
            && match self.mount_of(path) {
                Some(_) => self.hides(path),
                None => !self.lends(operation, path),
            }
    }
}
