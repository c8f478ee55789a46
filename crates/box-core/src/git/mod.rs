//! Reads git's state from outside a sandbox that may have written any of it.
//!
//! It follows no link, runs no program, maps no file and checks each object against its id. Git's
//! own libraries do not promise that, which is why the little that is needed is here.

pub(crate) mod committed;
pub(crate) mod config;
pub(crate) mod index;
mod objects;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use nix::fcntl::{AT_FDCWD, OFlag, OpenHow, ResolveFlag, openat2};

/// No configuration, pointer or protected file is larger.
pub const MAX_SMALL_FILE: u64 = 1 << 20;

/// Opens a regular file whose path has no link in it.
pub(crate) fn open(path: &Path) -> Option<File> {
    let how = OpenHow::new()
        .flags(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK | OFlag::O_NOCTTY)
        .resolve(ResolveFlag::RESOLVE_NO_SYMLINKS);
    // Opening a FIFO would wake its writer.
    path.symlink_metadata().ok().filter(|file| file.is_file())?;
    Some(File::from(openat2(AT_FDCWD, path, how).ok()?))
        .filter(|file| file.metadata().is_ok_and(|file| file.is_file()))
}

pub(crate) fn read_up_to(source: impl Read, limit: u64) -> Option<Vec<u8>> {
    let mut content = Vec::new();
    source.take(limit + 1).read_to_end(&mut content).ok().filter(|&length| length as u64 <= limit)?;
    Some(content)
}

pub(crate) fn read(path: &Path) -> Option<Vec<u8>> {
    read_up_to(open(path)?, MAX_SMALL_FILE)
}

/// Joins two paths and removes each `..`, without looking at the disk.
pub(crate) fn join(base: &Path, path: impl AsRef<Path>) -> PathBuf {
    crate::paths::normalise(&base.join(path))
}

/// The git directory that a `.git` file in `worktree` points to.
pub(crate) fn pointer_target(worktree: &Path, content: &[u8]) -> Option<PathBuf> {
    let target = std::str::from_utf8(content).ok()?.strip_prefix("gitdir: ")?.trim_end_matches(['\r', '\n']);
    Some(join(worktree, target))
}

/// The git directory of the worktree whose top is `top`, and the one that it shares with others.
pub(crate) fn directories(top: &Path) -> Option<[PathBuf; 2]> {
    let entry = top.join(".git");
    let own = if entry.metadata().ok()?.is_dir() {
        entry.canonicalize().ok()?
    } else {
        pointer_target(top, &read(&entry)?)?
    };
    Some([own.clone(), common_directory(&own)])
}

fn common_directory(own: &Path) -> PathBuf {
    read(&own.join("commondir"))
        .map_or(own.into(), |text| join(own, String::from_utf8_lossy(&text).trim_end()))
}
