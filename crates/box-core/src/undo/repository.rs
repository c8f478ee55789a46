//! A git directory is put back as a whole or not at all, since a later commit needs the objects that a run has added.

use std::path::{Path, PathBuf};

use crate::git::{self, index::Index};
use crate::place::Node;
use crate::text::sha256_hex;

/// The git directory that a path is in.
pub(super) fn around(path: &Path) -> Option<PathBuf> {
    let depth = path.parent()?.iter().position(|name| name == ".git")?;
    Some(path.iter().take(depth + 1).collect())
}

/// Whether it is among those that no ref or index names by its path.
pub(super) fn is_object(path: &Path) -> bool {
    path.iter().skip_while(|name| *name != ".git").any(|name| name == "objects")
}

/// If the file is the index at `path`: a digest of its entries. Prompts and editors rewrite an index all the time,
/// and that is no change.
pub(super) fn staged(path: &Path, file: &Node) -> Option<String> {
    let is_index = path.ends_with("index") && around(path).is_some();
    Index::digest(is_index.then(|| file.read().ok())??, path.parent()?)
}

/// A digest of its refs and of what is staged, with its worktrees' and submodules'.
pub(super) fn state(directory: &Path) -> String {
    let is_real = Node::at(directory).is_ok_and(|own| own.is_some_and(|own| own.metadata.is_dir()));
    let (mut places, mut parts) =
        (Vec::from_iter(is_real.then(|| (directory.to_owned(), false))), Vec::new());
    while let Some((place, in_refs)) = places.pop() {
        for entry in place.read_dir().into_iter().flatten().flatten() {
            let (path, is) =
                (entry.path(), |names: &[&str]| names.iter().any(|name| entry.file_name() == *name));
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                places.extend(
                    (in_refs || !is(&["objects", "lfs", "logs"])).then(|| (path, in_refs || is(&["refs"]))),
                );
            } else if in_refs || is(&["HEAD", "packed-refs", "tables.list", "index"]) {
                let entries = Node::at(&path).ok().flatten().and_then(|file| staged(&path, &file));
                parts.push(format!(
                    "{path:?}{}",
                    entries.unwrap_or_else(|| sha256_hex(&git::read(&path).unwrap_or_default()))
                ));
            }
        }
    }
    parts.sort();
    sha256_hex(parts.concat().as_bytes())
}
