//! The user's own `.env` files and private keys in the workspace.
//!
//! Format 1: `made/v1-DIGEST` in a box's private directory exists for each such file as a sandbox has left it.

use std::collections::HashSet;
use std::fs::Metadata;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use crate::git::index::Index;
use crate::paths::below;
use crate::place::{Node, Place};
use crate::protect::is_dependency_directory;
use crate::text::sha256_hex;
use crate::{FileOperation, Reason, git};

pub(crate) const RULE: &str = "dev.secrets";
const STARTS: [&str; 7] = [".env-", ".env.", ".env_", "id_dsa", "id_ecdsa", "id_ed25519", "id_rsa"];
const ENDINGS: [&str; 10] = ["env", "envrc", "jks", "key", "keystore", "p12", "p8", "pem", "pfx", "ppk"];
/// Anywhere in a name, and at its end.
const TEMPLATES: [&[&str]; 2] =
    [&["example", "sample", "template"], &["default", "defaults", "dist", "pub", "schema", "tmpl", "tpl"]];
/// How deep in a toolchain a file can be the user's, and not one of its own tests'.
const MAX_DEPTH: usize = 2;

pub struct UserSecrets {
    workspace: PathBuf,
    /// What the presets have made visible.
    found: Vec<PathBuf>,
    /// What the workspace's `.env` files are links to.
    linked: Vec<PathBuf>,
    /// Those that a grant names, which are not asked about, and whether that is for writing.
    granted: Vec<(PathBuf, bool)>,
    made: PathBuf,
    /// The files that a sandbox is still writing, by device and inode.
    unfinished: Mutex<HashSet<(u64, u64)>>,
    /// To make one of these again is to overwrite it.
    removed: Mutex<HashSet<PathBuf>>,
}

fn is_secret_name(name: &[u8]) -> bool {
    let is = |word: &[u8], list: &[&str]| list.iter().any(|own| word.eq_ignore_ascii_case(own.as_bytes()));
    let ending = name.iter().rposition(|&byte| byte == b'.').map(|dot| &name[dot + 1..]);
    let ends_in = |list| ending.is_some_and(|ending| is(ending, list));
    let is_template = || {
        ends_in(TEMPLATES[1])
            || (!ends_in(&["local"])
                && name.split(|byte| b".-_".contains(byte)).any(|word| is(word, TEMPLATES[0])))
    };
    (STARTS.iter().any(|start| name.starts_with(start.as_bytes()))
        || ends_in(&ENDINGS)
        || name == b".dev.vars")
        && !is_template()
}

impl UserSecrets {
    pub(crate) fn new(
        workspace: &Path,
        found: Vec<PathBuf>,
        private: &Path,
        granted: Vec<(PathBuf, bool)>,
    ) -> Self {
        let links =
            [".env", ".env.local"].iter().map(|name| workspace.join(name)).filter(|own| own.is_symlink());
        let linked = links.filter_map(|link| link.canonicalize().ok()).collect();
        let (workspace, made) = (workspace.into(), private.join("made"));
        Self {
            workspace,
            found,
            linked,
            granted,
            made,
            unfinished: Mutex::default(),
            removed: Mutex::default(),
        }
    }

    /// Whether a file here could be one, going by its path.
    pub fn is_named(&self, path: &Path) -> bool {
        let directories = |tree: &PathBuf| Some(below(path, tree)?.rsplit(|&byte| byte == b'/').skip(1));
        let is_own = |name: &[u8]| name != b".git" && !is_dependency_directory(name);
        let is_placed = || {
            directories(&self.workspace).is_some_and(|mut names| names.all(is_own))
                || self.found.iter().filter_map(directories).any(|names| names.count() < MAX_DEPTH)
        };
        let name = path.as_os_str().as_bytes().rsplit(|&byte| byte == b'/').next();
        (name.is_some_and(is_secret_name) && is_placed()) || self.linked.iter().any(|own| own == path)
    }

    /// Whether the user's is here, or was until a sandbox removed it.
    pub fn holds(&self, path: &Path) -> bool {
        self.is_named(path)
            && Node::at(path).map_or(true, |file| match file {
                None => self.removed.lock().contains(path),
                Some(file) => {
                    file.metadata.is_file() && !self.is_made(&file.metadata) && !is_public(path, &file)
                }
            })
    }

    pub(crate) fn question(&self, operation: FileOperation, path: &Path) -> Option<Reason> {
        let is_granted =
            || self.granted.iter().any(|(own, writes)| own == path && *writes == operation.changes());
        match operation {
            FileOperation::ReadContent | FileOperation::WriteContent if self.holds(path) && !is_granted() => {
                Some(Reason::new(RULE, "This file is the user's own, and may hold secrets."))
            }
            FileOperation::RemoveFile if self.holds(path) => {
                self.removed.lock().insert(path.into());
                None
            }
            _ => None,
        }
    }

    fn marker(&self, file: &Metadata) -> PathBuf {
        let stamp = format!("{:?}", (file.ino(), file.size(), file.mtime(), file.mtime_nsec()));
        self.made.join(format!("v1-{}", &sha256_hex(stamp.as_bytes())[..32]))
    }

    fn is_made(&self, file: &Metadata) -> bool {
        self.unfinished.lock().contains(&(file.dev(), file.ino())) || self.marker(file).exists()
    }

    /// A sandbox has begun to write a file that was not the user's.
    pub fn begin(&self, file: &Metadata) {
        self.unfinished.lock().insert((file.dev(), file.ino()));
    }

    /// It has finished. If the user fills it in afterwards, it is theirs.
    pub fn finish(&self, file: &Metadata) {
        // Without the marker it is asked about.
        let _ = (file.nlink() > 0).then(|| Place::write(&self.marker(file), b""));
        self.unfinished.lock().remove(&(file.dev(), file.ino()));
    }
}

/// Whether it is a certificate, or has the very content that git tracks. A sandbox could add any name to the index,
/// but not the id of content that it does not know.
fn is_public(path: &Path, file: &Node) -> bool {
    let mut content = Vec::new();
    let read = file.read().and_then(|file| file.take(git::MAX_SMALL_FILE + 1).read_to_end(&mut content));
    let is_certificate = path.as_os_str().as_bytes().ends_with(b".pem")
        && memchr::memmem::find(&content, b"PRIVATE KEY").is_none();
    read.is_ok_and(|length| length as u64 <= git::MAX_SMALL_FILE)
        && (is_certificate
            || path.parent().and_then(Index::around).is_some_and(|index| index.has(path, &content)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_known_by_name_and_templates_are_not_among_them() {
        for name in [
            ".env",
            ".env.local",
            ".env.production.local",
            "prod.env",
            "id_rsa",
            "tls.KEY",
            "a.pem",
            ".env-prod",
            ".envrc",
            "id_rsa_work",
            "default.key",
            ".env.sample.local",
        ] {
            assert!(is_secret_name(name.as_bytes()), "{name}");
        }
        for name in
            [".env.example", "sample.env", ".env.local.template", "id_rsa.pub", "env", "key", "env.rs"]
        {
            assert!(!is_secret_name(name.as_bytes()), "{name}");
        }
    }
}
