//! The lines of a journal.

use std::ffi::OsString;
use std::fs::Metadata;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::UNIX_EPOCH;

use nix::libc::{S_IFDIR, S_IFMT, S_IFREG};
use serde::{Deserialize, Serialize};

pub(super) const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Line {
    Start {
        v: u32,
        undoes: Option<String>,
    },
    Before(Before),
    /// This content was about to be lost. It is in the store, if there was room.
    Saved(Content),
    /// It has not been lost after all, and is not in the store.
    Stays(Content),
    /// A change to this path could not be noted.
    Missed(Name),
    After(Name, Stamp),
    /// The [state](super::repository::state) of a git directory.
    Repository(Name, String),
    /// It has ended up as it was.
    Same(Name),
    /// Every path that has no `After` was absent.
    End,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Before {
    pub path: Name,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stamp: Option<Stamp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target: Option<Name>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub content: Option<Content>,
    /// How many of the path's names lead to the ignored directory that it is in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub spare: Option<usize>,
}

/// The content of one file, whatever names it has.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Content {
    pub number: usize,
    pub spare: bool,
}

/// A device, an inode, and its birth, since its number can be used again.
pub(super) type Identity = (u64, u64, u64);

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Stamp {
    pub mode: u32,
    pub size: u64,
    pub links: u64,
    pub identity: Identity,
    /// These two are in nanoseconds.
    pub modified: i64,
    pub changed: i64,
}

impl Stamp {
    pub fn of(file: &Metadata) -> Self {
        let time = |seconds: i64, rest| seconds.saturating_mul(1_000_000_000).saturating_add(rest);
        let born = file.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        Self {
            mode: file.mode(),
            size: file.size(),
            links: file.nlink(),
            identity: (file.dev(), file.ino(), born.unwrap_or_default().as_nanos() as u64),
            modified: time(file.mtime(), file.mtime_nsec()),
            changed: time(file.ctime(), file.ctime_nsec()),
        }
    }

    /// What an edit would change, and not what gaining or losing another name or an entry does.
    pub fn version(self) -> impl PartialEq {
        (self.mode, (!self.is_directory()).then_some((self.size, self.identity, self.modified)))
    }

    pub fn kind(&self) -> u32 {
        self.mode & S_IFMT
    }

    pub fn is_file(&self) -> bool {
        self.kind() == S_IFREG
    }

    pub fn is_directory(&self) -> bool {
        self.kind() == S_IFDIR
    }
}

/// Text, or a list of bytes if it is not UTF-8.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub(super) enum Name {
    Text(String),
    Bytes(Vec<u8>),
}

impl From<PathBuf> for Name {
    fn from(path: PathBuf) -> Self {
        path.into_os_string().into_string().map_or_else(|other| Self::Bytes(other.into_vec()), Self::Text)
    }
}

impl From<Name> for PathBuf {
    fn from(name: Name) -> Self {
        match name {
            Name::Text(text) => text.into(),
            Name::Bytes(bytes) => OsString::from_vec(bytes).into(),
        }
    }
}
