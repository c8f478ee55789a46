//! What was committed before a run began.

use std::collections::{HashMap, HashSet, VecDeque};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::objects::{Id, Objects, id_of, parse_id};
use super::{open, read, read_up_to};

const MAX_PACKED_REFS: u64 = 256 << 20;
/// A search that takes longer than this finds nothing.
const PATIENCE: Duration = Duration::from_secs(10);

/// The commits that each repository's references named before this run first changed one of them.
///
/// They are noted at that first change, so a run's start costs nothing. Objects need no such care,
/// since an id vouches for all that it leads to.
#[derive(Default)]
pub struct Committed(Mutex<HashMap<(u64, u64), Tips>>);

type Tips = Arc<Vec<Id>>;

impl Committed {
    /// To be called before any change to `path`.
    pub(crate) fn before_change(&self, path: &Path) {
        let bytes = path.as_os_str().as_bytes();
        if !(bytes.ends_with(b"HEAD") || bytes.windows(4).any(|part| part == b"refs")) {
            return;
        }
        for (place, git_directory) in path.ancestors().zip(path.ancestors().skip(1)) {
            let name = place.file_name().unwrap_or_default();
            let worktree_head = name == "worktrees" && path.ends_with("HEAD");
            if name == "refs" || name == "packed-refs" || name == "HEAD" || worktree_head {
                self.tips(git_directory);
            }
        }
    }

    fn tips(&self, git_directory: &Path) -> Tips {
        // By inode, since a repository can be moved.
        let Ok(found) = git_directory.symlink_metadata() else { return Arc::default() };
        self.0
            .lock()
            .entry((found.dev(), found.ino()))
            .or_insert_with(|| references(git_directory).into())
            .clone()
    }

    /// Whether an earlier commit has `content` at `path`, or has anything there if that is `None`.
    pub(crate) fn has(&self, git_directory: &Path, path: &Path, content: Option<&[u8]>) -> bool {
        let tips = self.tips(git_directory);
        let Some(length) = tips.first().map(Vec::len) else { return false };
        // A checkout may have given it Windows line endings.
        let as_stored =
            |text: &[u8]| [text.to_vec(), String::from_utf8_lossy(text).replace("\r\n", "\n").into()];
        let wanted = content.map(|content| as_stored(content).map(|content| id_of("blob", &content, length)));
        let (mut objects, deadline) = (Objects::new(git_directory), Instant::now() + PATIENCE);
        let mut queue: VecDeque<_> = tips.iter().cloned().collect();
        let mut seen = HashSet::new();
        while let Some(id) = queue.pop_front().filter(|_| Instant::now() < deadline) {
            let Some(object) = seen.insert(id.clone()).then(|| objects.get(&id)).flatten() else { continue };
            let head = object.content.split(|&byte| byte == b'\n').take_while(|line| !line.is_empty());
            for line in head.filter(|_| matches!(object.kind, "commit" | "tag")) {
                let field = |name: &str| line.strip_prefix(name.as_bytes()).and_then(parse_id);
                queue.extend(field("parent ").or(field("object ")));
                let blob = field("tree ").and_then(|tree| look_up(&mut objects, tree, path));
                if blob.is_some_and(|blob| wanted.as_ref().is_none_or(|wanted| wanted.contains(&blob))) {
                    return true;
                }
            }
        }
        false
    }
}

fn look_up(objects: &mut Objects, tree: Id, path: &Path) -> Option<Id> {
    path.iter().try_fold(tree, |id, name| {
        let tree = objects.get(&id).filter(|object| object.kind == "tree")?;
        let mut rest = &tree.content[..];
        loop {
            let (label, after) = rest.split_at(rest.iter().position(|&byte| byte == 0)?);
            let entry;
            (entry, rest) = after[1..].split_at_checked(id.len())?;
            if label.splitn(2, |&byte| byte == b' ').nth(1)? == name.as_bytes() {
                return Some(entry.to_vec());
            }
        }
    })
}

fn references(git_directory: &Path) -> Vec<Id> {
    let children = |directory: PathBuf| directory.read_dir().into_iter().flatten().flatten();
    let mut files = vec![git_directory.join("HEAD")];
    files.extend(children(git_directory.join("worktrees")).map(|worktree| worktree.path().join("HEAD")));
    let mut directories = vec![git_directory.join("refs")];
    while let Some(directory) = directories.pop() {
        for entry in children(directory) {
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) { &mut directories } else { &mut files }
                .push(entry.path());
        }
    }
    let packed = open(&git_directory.join("packed-refs"))
        .and_then(|file| read_up_to(file, MAX_PACKED_REFS))
        .unwrap_or_default();
    let loose = files.iter().filter_map(|file| parse_id(&read(file)?));
    loose.chain(packed.split(|&byte| byte == b'\n').filter_map(parse_id)).collect()
}
