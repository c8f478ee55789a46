//! Files in writable grants that the host will later run or trust, whether or not they exist yet.
//!
//! A sandbox may delete one, which runs nothing. To write one it needs a person's approval, unless the
//! content is vetted: git's configuration by its keys, and the rest by having been there before the run.

mod names;
mod referenced;

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use similar::TextDiff;

pub(crate) use self::names::is_dependency_directory;
use self::referenced::Referenced;
pub use crate::git::MAX_SMALL_FILE;
pub use crate::git::committed::Committed;
use crate::paths::{Traced, below, within};
use crate::view::View;
use crate::{FileOperation, Reason, git};

/// What git writes to a worktree's `commondir`, and the only thing that may be there.
pub const COMMON_DIRECTORY: &[u8] = b"../..\n";

/// After this a difference is still right, but no longer the smallest.
const DIFF_PATIENCE: Duration = Duration::from_millis(100);
const MAX_REMOVED: usize = 1024;
const MAX_REMOVED_BYTES: usize = 16 << 20;
/// The most files that a restored link may lead to.
const MAX_LINKED: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protection {
    AgentSettings,
    BoxFiles,
    EditorTasks,
    GitConfig,
    /// `.git` itself, and `commondir`.
    GitDirectory,
    GitHooks,
    ShellStartup,
}

impl Protection {
    /// What a person is asked.
    pub fn reason(self) -> Reason {
        self.reason_with("")
    }

    /// Why something is denied that no answer could make safe.
    pub fn reason_with(self, obstacle: &str) -> Reason {
        let (id, what) = match self {
            Self::AgentSettings => ("protect.agent_settings", "Agents on the host will trust these settings"),
            Self::BoxFiles => ("protect.box_files", "This file could define a box"),
            Self::EditorTasks => {
                ("protect.editor_tasks", "An editor on the host can run what this file says")
            }
            Self::GitConfig => (
                "protect.git_config",
                "Apart from harmless keys set by `git config`, git on the host can run what this file says",
            ),
            Self::GitDirectory => {
                ("protect.git_directory", "This decides which configuration and hooks git on the host uses")
            }
            Self::GitHooks => ("protect.git_hooks", "Git on the host will run this hook"),
            Self::ShellStartup => ("protect.shell_startup", "A shell on the host will run this file"),
        };
        Reason::new(id, format!("{what}{obstacle}."))
    }
}

/// The protected files in one sandbox's view.
pub struct Protections {
    view: View,
    workspace: PathBuf,
    referenced: Referenced,
    committed: Arc<Committed>,
    /// The protected files that have been removed or replaced, oldest first. Each may be put back.
    removed: Mutex<VecDeque<Removed>>,
}

#[derive(Clone)]
pub struct Removed {
    path: PathBuf,
    pub content: Vec<u8>,
    pub mode: u32,
}

impl Protections {
    pub(crate) fn new(view: &View, workspace: &Path, committed: Arc<Committed>) -> Self {
        let writable = view.mounts.iter().filter(|mount| mount.writable).map(|mount| mount.path.clone());
        Self {
            referenced: Referenced::new(view.home.clone(), writable.chain([workspace.to_owned()]).collect()),
            view: view.clone(),
            workspace: workspace.to_owned(),
            committed,
            removed: Mutex::default(),
        }
    }

    /// Where a path of the sandbox is on the host's disk, if it is there.
    fn on_host(&self, path: &Path) -> Option<PathBuf> {
        match self.view.mount_of(path) {
            Some(_) => Some(path.to_owned()),
            None => Some(self.view.private_home.join(path.strip_prefix(self.view.own_home()).ok()?)),
        }
    }

    /// Git takes any directory with these two entries for a repository, whatever it is called.
    fn is_git_directory(&self, path: &Path) -> bool {
        let has = |name| self.on_host(path).is_some_and(|path| path.join(name).symlink_metadata().is_ok());
        let names = || path.iter().rev();
        let submodule = || {
            let inner: Vec<_> = names().take_while(|name| *name != ".git").collect();
            inner.last().is_some_and(|first| *first == "modules")
                && names().any(|name| name == ".git")
                && !inner.iter().any(|name| *name == "refs" || *name == "logs")
        };
        names().next().is_some_and(|name| name.eq_ignore_ascii_case(".git"))
            || submodule()
            || (has("objects") && has("refs"))
    }

    /// The directory that becomes a repository when something is put at `path`.
    pub fn completes_repository<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        let name = path.file_name()?;
        let other = [["objects", "refs"], ["refs", "objects"]]
            .into_iter()
            .find(|[own, _]| name.eq_ignore_ascii_case(own))?[1];
        let directory = path.parent()?;
        (self.on_host(directory)?.join(other).symlink_metadata().is_ok() && !self.is_git_directory(directory))
            .then_some(directory)
    }

    /// This holds in the private home too: a link from a project could lead git there.
    fn in_repository(&self, path: &Path) -> Option<Protection> {
        let name = path.file_name()?;
        let is = |wanted: &str| name.eq_ignore_ascii_case(wanted);
        let hooks = |place: &Path| place.file_name().is_some_and(|name| name.eq_ignore_ascii_case("hooks"));
        let in_git_directory =
            |place: &Path| place.parent().is_some_and(|parent| self.is_git_directory(parent));
        if is(".git") || is("commondir") {
            Some(Protection::GitDirectory)
        } else if is("config.worktree") || (is("config") && in_git_directory(path)) {
            Some(Protection::GitConfig)
        } else {
            path.ancestors()
                .any(|place| hooks(place) && in_git_directory(place))
                .then_some(Protection::GitHooks)
        }
    }

    /// What protects the name `path`. A link is also judged by what it would stand in for.
    pub fn of(&self, path: &Path, as_link: bool) -> Option<Protection> {
        let Some(mount) = self.view.mount_of(path) else {
            return self
                .in_repository(path)
                .filter(|_| within(path, self.view.own_home()) && !is_sample(path, as_link));
        };
        let by_name = || {
            let names: Vec<_> = path.iter().skip(1).map(OsStrExt::as_bytes).collect();
            names::protection(&names, mount.path.iter().count() - 1, as_link)
        };
        // A hooks directory that is the project itself protects only the hooks.
        let applies = |target: &Path| {
            !within(&mount.path, target)
                || below(path, target).is_some_and(|rest| rest.is_empty() || is_hook_name(rest))
        };
        // First, since it must learn what a configuration refers to before that is changed.
        let by_reference = self.referenced.holding(path, as_link, applies);
        let protection = self.in_repository(path).or_else(by_name).or(by_reference)?;
        (protection != Protection::GitHooks || !is_sample(path, as_link)).then_some(protection)
    }

    /// The protection that stands against an operation.
    pub fn against(&self, operation: FileOperation, path: &Path) -> Option<Protection> {
        use FileOperation::*;
        if operation.changes() && self.view.mount_of(path).is_some() {
            self.committed.before_change(path);
        }
        match operation {
            WriteContent | Rename => self.of(path, false),
            Symlink => self.of(path, true),
            // Only a hook is switched on by its mode.
            SetPermissions => self.of(path, false).filter(|protection| {
                *protection == Protection::GitHooks && self.on_host(path).is_some_and(|path| !path.is_dir())
            }),
            ReadContent | Enumerate | CreateDir | RemoveFile | RemoveDir => None,
        }
    }

    /// To be called once a directory has moved or a protected file has changed, since other files may be referred to now.
    pub fn after_change(&self) {
        self.referenced.search_again();
    }

    /// From now on, what a link at a protected `path` leads to is protected too.
    pub fn follow_link(&self, protection: Protection, path: &Path, target: &[u8]) {
        self.referenced.keep(protection, Traced::partial(&path.with_file_name(OsStr::from_bytes(target))));
    }

    /// How `content` differs from what is at `path`, or was until just now, for a person to read.
    pub fn difference(&self, path: &Path, content: &[u8]) -> String {
        let present = self.on_host(path).and_then(|path| git::read(&path));
        let old = present.or_else(|| Some(self.last_removed(path)?.content)).unwrap_or_default();
        let [old, new] = [&old[..], content].map(String::from_utf8_lossy);
        let difference = TextDiff::configure().timeout(DIFF_PATIENCE).diff_lines(&old, &new);
        match difference.unified_diff().context_radius(2).to_string().strip_suffix('\n') {
            Some(lines) => lines.into(),
            None if content.is_empty() => "no content".into(),
            None => "the same text as before".into(),
        }
    }

    /// To be called before anything is removed or replaced.
    pub fn before_removal(&self, path: &Path) {
        let Some(on_host) = self.of(path, false).and_then(|_| self.on_host(path)) else { return };
        let (Some(content), Ok(file)) = (git::read(&on_host), on_host.symlink_metadata()) else { return };
        let mut removed = self.removed.lock();
        removed.push_back(Removed { path: path.to_owned(), content, mode: file.mode() });
        while removed.len() > MAX_REMOVED
            || removed.iter().map(|file| file.content.len()).sum::<usize>() > MAX_REMOVED_BYTES
        {
            removed.pop_front();
        }
    }

    /// What was last removed from `path`. Many programs replace a file by removing it first, and a
    /// refusal of the second step must not lose it.
    pub fn last_removed(&self, path: &Path) -> Option<Removed> {
        self.removed.lock().iter().rfind(|file| file.path == path).cloned()
    }

    /// Whether a link at a protected `path` only restores what was there, and leads only to such.
    /// From then on its target is protected too.
    pub fn vet_link(&self, protection: Protection, path: &Path, target: &[u8]) -> bool {
        let traced = Traced::partial(&path.with_file_name(OsStr::from_bytes(target)));
        let mut places: Vec<_> =
            traced.links.iter().map(|link| &link.path).chain([&traced.real]).cloned().collect();
        places.retain(|place| self.view.mount_of(place).is_some_and(|mount| mount.writable));
        if protection == Protection::GitDirectory
            || self.view.hides(&traced.real)
            || !self.was_there(path, Some(target))
        {
            return false;
        }
        for _ in 0..MAX_LINKED {
            let Some(place) = places.pop() else {
                self.referenced.keep(protection, traced);
                return true;
            };
            let Ok(found) = place.symlink_metadata() else { continue };
            if found.is_dir() {
                places.extend(place.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()));
                continue;
            }
            let content = place
                .read_link()
                .map(|link| link.into_os_string().into_encoded_bytes())
                .ok()
                .or_else(|| git::read(&place));
            if !content.is_some_and(|content| self.was_there(&place, Some(&content))) {
                return false;
            }
        }
        false
    }

    /// Whether there is any content that [`Self::vet`] would accept here.
    pub fn could_accept(&self, protection: Protection, path: &Path) -> bool {
        matches!(protection, Protection::GitConfig | Protection::GitDirectory) || self.was_there(path, None)
    }

    /// Whether `content` may be installed at `path`. `fresh` means that what is there now vouches for nothing.
    pub fn vet(
        &self,
        protection: Protection,
        path: &Path,
        content: &[u8],
        fresh: bool,
    ) -> Result<(), Reason> {
        let directory = path.parent().unwrap_or(path);
        let accepted = match protection {
            Protection::GitConfig => {
                let old = self
                    .on_host(path)
                    .filter(|_| !fresh)
                    .and_then(|path| git::read(&path))
                    .unwrap_or_default();
                match git::config::first_harm(&old, content, |tree| self.is_own_tree(directory, tree)) {
                    Some(harm) if !self.was_there(path, Some(content)) => {
                        let why = format!("Git on the host could run a program because of {harm}.");
                        return Err(Reason::new("protect.git_config", why));
                    }
                    _ => true,
                }
            }
            Protection::GitDirectory if path.ends_with("commondir") => content == COMMON_DIRECTORY,
            Protection::GitDirectory if content.is_empty() && path.ends_with(".git") => true,
            Protection::GitDirectory => git::pointer_target(directory, content).is_some_and(|target| {
                let mut places = target
                    .ancestors()
                    .skip(1)
                    .filter(|place| place.ends_with("worktrees") || place.ends_with("modules"));
                self.on_host(&target).is_some()
                    && places.any(|place| place.parent().is_some_and(|parent| self.is_git_directory(parent)))
            }),
            _ => self.was_there(path, Some(content)),
        };
        if accepted { Ok(()) } else { Err(protection.reason()) }
    }

    /// A submodule's `core.worktree` leads from `TOP/.git/modules/…` to a plain directory in TOP.
    fn is_own_tree(&self, git_directory: &Path, tree: &str) -> bool {
        let tree = git::join(git_directory, tree);
        let top = git_directory
            .ancestors()
            .find(|place| place.ends_with(".git/modules"))
            .and_then(|place| place.parent()?.parent());
        top.is_some_and(|top| within(&tree, top))
            && self.of(&tree, true).is_none()
            && !tree.iter().any(|name| name == ".git")
            && self.on_host(&tree).is_some_and(|tree| crate::paths::resolve_existing(&tree) == tree)
    }

    /// Whether `content`, or anything if it is `None`, was at `path` or committed for it before the run.
    fn was_there(&self, path: &Path, content: Option<&[u8]>) -> bool {
        let removed =
            |file: &Removed| file.path == path && content.is_none_or(|content| content == file.content);
        if self.removed.lock().iter().any(removed) {
            return true;
        }
        let repository = |directory: &Path| {
            let (top, [_, common]) =
                directory.ancestors().find_map(|top| Some((top.to_owned(), git::directories(top)?)))?;
            self.view.mount_of(&common).map(|_| (top, common))
        };
        let Some((top, common)) = path.parent().and_then(repository) else { return false };
        let inner = path.strip_prefix(top).unwrap_or(path);
        // The workspace's history also vouches for a clone of it.
        let workspace =
            repository(&self.workspace).map(|(_, common)| common).filter(|other| *other != common);
        [common]
            .into_iter()
            .chain(workspace)
            .any(|git_directory| self.committed.has(&git_directory, inner, content))
    }
}

fn is_sample(path: &Path, as_link: bool) -> bool {
    !as_link && path.as_os_str().as_bytes().ends_with(b".sample")
}

fn is_hook_name(name: &[u8]) -> bool {
    let starts = [
        "applypatch-",
        "commit-msg",
        "fsmonitor-",
        "post-",
        "pre-",
        "prepare-",
        "proc-",
        "push-to-",
        "reference-",
        "sendemail-",
        "update",
    ];
    !name.contains(&b'/')
        && !name.contains(&b'.')
        && starts.iter().any(|start| name.starts_with(start.as_bytes()))
}
