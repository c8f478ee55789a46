//! The directory that holds a box's journals, and what is given up to keep it within its limit.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::format::Content;
use crate::place::{Node, Place};

/// Older runs than these are forgotten.
const MAX_RUNS: usize = 50;
/// A file takes at least this much.
pub(super) const BLOCK: u64 = 4096;

#[derive(Clone)]
pub struct Store(PathBuf);

/// One run's directory.
pub(super) struct Shelf(pub PathBuf);

/// Bytes of what is worth keeping, and of what is in ignored directories.
type Sizes = [u64; 2];

impl Store {
    /// `private` is a box's private directory, with no link in its path.
    pub fn new(private: &Path) -> Self {
        Self(private.join("undo"))
    }

    /// Oldest first.
    pub fn runs(&self) -> Vec<String> {
        let entries = self.0.read_dir().into_iter().flatten().flatten();
        let mut runs: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
        runs.retain(|run| self.shelf(run).journal().exists());
        runs.sort();
        runs
    }

    pub(super) fn shelf(&self, run: &str) -> Shelf {
        Shelf(self.0.join(run))
    }

    pub fn forget_old_runs(&self) {
        let old = self.runs().into_iter().rev().skip(MAX_RUNS).map(|run| self.shelf(&run));
        old.filter(|shelf| !shelf.is_live()).for_each(|shelf| _ = fs::remove_dir_all(shelf.0));
    }
}

impl Shelf {
    pub fn journal(&self) -> PathBuf {
        self.0.join("journal")
    }

    fn part(&self, spare: bool) -> PathBuf {
        self.0.join(if spare { "spare" } else { "kept" })
    }

    pub fn content(&self, content: Content) -> PathBuf {
        self.part(content.spare).join(content.number.to_string())
    }

    /// Returns its journal, locked.
    pub fn create(&self) -> io::Result<File> {
        for directory in [self.0.parent().unwrap_or(&self.0), &self.0, &self.part(false), &self.part(true)] {
            fs::create_dir_all(directory)?;
            fs::set_permissions(directory, Permissions::from_mode(0o700))?;
        }
        let journal = Place::at(&self.journal())?.create()?;
        journal.lock().map(|()| journal)
    }

    pub fn is_live(&self) -> bool {
        File::open(self.journal()).is_ok_and(|journal| journal.try_lock_shared().is_err())
    }

    pub fn link(&self, content: Content, file: &Node) -> io::Result<()> {
        file.link(&Place::at(&self.content(content))?)
    }

    pub fn copy(&self, content: Content, file: &Node) -> io::Result<()> {
        Place::at(&self.content(content))?
            .replace(|passing| io::copy(&mut file.read()?, &mut passing.create()?).map(drop))
    }

    pub fn note_sizes(&self, sizes: Sizes) {
        // Without the note they are counted.
        let _ = Place::write(&self.0.join("sizes"), format!("{sizes:?}").as_bytes());
    }

    fn sizes(&self) -> Sizes {
        let count = |spare| {
            let files = self.part(spare).read_dir().into_iter().flatten().flatten();
            files.filter_map(|file| file.metadata().ok()).map(|file| file.len().max(BLOCK)).sum()
        };
        let noted = fs::read(self.0.join("sizes")).ok().and_then(|text| serde_json::from_slice(&text).ok());
        noted.unwrap_or_else(|| [false, true].map(count))
    }

    fn drop_spare(&self, sizes: &mut Sizes) {
        self.part(true)
            .read_dir()
            .into_iter()
            .flatten()
            .flatten()
            .for_each(|file| _ = fs::remove_file(file.path()));
        sizes[1] = 0;
    }
}

/// How much one run may still keep.
pub(super) struct Room {
    pub store: Store,
    limit: u64,
    pub own: Sizes,
    /// Whether it has given up something that this run had kept.
    pub has_dropped: bool,
    /// The runs that have ended, oldest first. They are looked at only once something is kept.
    older: Option<Vec<(Shelf, Sizes)>>,
}

impl Room {
    pub fn new(store: Store, limit: u64) -> Self {
        Self { store, limit, own: [0; 2], has_dropped: false, older: None }
    }

    /// Gives up older runs' ignored files, then this run's, then older runs. Ignored files displace only their like.
    pub fn make(&mut self, shelf: &Shelf, bytes: u64, spare: bool) -> bool {
        let Self { store, limit, own, has_dropped, older } = self;
        let older = older.get_or_insert_with(|| {
            let shelves = store.runs().into_iter().map(|run| store.shelf(&run)).filter(|own| !own.is_live());
            shelves.map(|shelf| (shelf.sizes(), shelf)).map(|(sizes, shelf)| (shelf, sizes)).collect()
        });
        let [kept, _] = *own;
        let fixed = if spare { own[1] + older.iter().map(|(_, sizes)| sizes[0]).sum::<u64>() } else { 0 };
        if (kept + fixed).saturating_add(bytes) > *limit {
            return false;
        }
        while older.iter().map(|(_, sizes)| sizes).chain([&*own]).flatten().sum::<u64>() + bytes > *limit {
            if let Some((old, sizes)) = older.iter_mut().find(|(_, sizes)| sizes[1] > 0) {
                old.drop_spare(sizes);
                old.note_sizes(*sizes);
            } else if own[1] > 0 {
                shelf.drop_spare(own);
                *has_dropped = true;
            } else {
                let _ = fs::remove_dir_all(older.remove(0).0.0);
            }
        }
        own[usize::from(spare)] += bytes;
        true
    }
}
