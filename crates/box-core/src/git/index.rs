//! The paths that a repository tracks. See gitformat-index(5).

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ring::digest::{Context, SHA256};

use super::{directories, open, read};
use crate::text::hex;

/// Times, device, inode, mode, owner and size, before an entry's id.
const STAT_BYTES: usize = 40;
const MODE: std::ops::Range<usize> = 24..28;
const EXTENDED: u8 = 0x40;
const MAX_NAME: u64 = 1 << 16;

pub(crate) struct Index {
    pub bytes: u64,
    top: PathBuf,
    reader: BufReader<std::fs::File>,
    version: u32,
    remaining: u32,
    id_bytes: usize,
    /// The last entry's times, id and flags, and its name.
    fixed: Vec<u8>,
    name: Vec<u8>,
}

impl Index {
    /// That of the repository around `directory`.
    pub fn around(directory: &Path) -> Option<Self> {
        let (top, [own, _]) = directory.ancestors().find_map(|top| Some((top, directories(top)?)))?;
        Self::new(open(&own.join("index"))?, top, &own)
    }

    /// A digest of what is staged in the git directory `own`, without the times that any `git status` refreshes.
    pub fn digest(file: std::fs::File, own: &Path) -> Option<String> {
        let (mut index, mut digest) = (Self::new(file, own, own)?, Context::new(&SHA256));
        for _ in 0..index.remaining {
            index.next()?;
            [&index.fixed[MODE], &index.fixed[STAT_BYTES..], &index.name, b"\0"]
                .iter()
                .for_each(|part| digest.update(part));
        }
        Some(hex(digest.finish().as_ref()))
    }

    fn new(file: std::fs::File, top: &Path, own: &Path) -> Option<Self> {
        let (bytes, mut reader, mut header) =
            (file.metadata().ok()?.len(), BufReader::new(file), [[0; 4]; 3]);
        reader.read_exact(header.as_flattened_mut()).ok()?;
        header.starts_with(&[*b"DIRC"]).then_some(())?;
        let [_, version, remaining] = header.map(u32::from_be_bytes);
        let config = read(&super::common_directory(own).join("config")).unwrap_or_default();
        let sha256 = |line: &super::config::Line| {
            line.value_of(&["extensions"], "objectFormat").as_deref() == Some("sha256")
        };
        let id_bytes =
            if super::config::lines(&String::from_utf8_lossy(&config)).iter().any(sha256) { 32 } else { 20 };
        Some(Self {
            bytes,
            top: top.to_owned(),
            reader,
            version,
            remaining,
            id_bytes,
            fixed: Vec::new(),
            name: Vec::new(),
        })
    }

    /// Whether it has this very content for the path.
    pub fn has(mut self, path: &Path, content: &[u8]) -> bool {
        self.any(|own| own == path)
            && self.fixed[STAT_BYTES..][..self.id_bytes]
                == super::objects::id_of("blob", content, self.id_bytes)
    }
}

impl Iterator for Index {
    type Item = PathBuf;

    fn next(&mut self) -> Option<PathBuf> {
        self.remaining = self.remaining.checked_sub(1)?;
        let mut fixed = vec![0; STAT_BYTES + self.id_bytes + 2];
        self.reader.read_exact(&mut fixed).ok()?;
        let extension = if fixed[fixed.len() - 2] & EXTENDED == 0 { 0 } else { 2 };
        self.reader.seek_relative(extension).ok()?;
        // Version 4 says how much of the name before to drop, and has no padding.
        let dropped = if self.version == 4 {
            super::objects::offset_number(&mut self.reader)? as usize
        } else {
            self.name.len()
        };
        self.name.truncate(self.name.len().checked_sub(dropped)?);
        let length = self.reader.by_ref().take(MAX_NAME).read_until(0, &mut self.name).ok()?;
        self.name.pop_if(|last| *last == 0).filter(|_| self.name.len() as u64 <= MAX_NAME)?;
        if self.version != 4 {
            self.reader.seek_relative((-((fixed.len() + length) as i64 + extension)).rem_euclid(8)).ok()?;
        }
        self.fixed = fixed;
        Some(self.top.join(OsStr::from_bytes(&self.name)))
    }
}
