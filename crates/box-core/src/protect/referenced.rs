//! Files that are trusted because something points to them: git's includes and hooks, and the
//! targets of protected links.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::{Protection, names};
use crate::git;
use crate::paths::{Traced, expand, within};

/// How long a change made from outside can go unnoticed.
const FRESH: Duration = Duration::from_secs(1);
const MAX_DIRECTORIES: usize = 4096;
/// Git's own limit.
const MAX_INCLUDE_DEPTH: usize = 10;

/// What the repositories around a path refer to, found at first need.
pub(super) struct Referenced {
    home: PathBuf,
    /// Directories that are projects whether or not they are repositories.
    projects: Vec<PathBuf>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// It only grows: a reference that is taken away could be put back.
    targets: HashMap<OsString, Protection>,
    searched: HashSet<OsString>,
    searched_at: Option<Instant>,
}

impl Referenced {
    pub fn new(home: PathBuf, projects: Vec<PathBuf>) -> Self {
        Self { home, projects, state: Mutex::default() }
    }

    pub fn search_again(&self) {
        self.state.lock().searched_at = None;
    }

    pub fn keep(&self, protection: Protection, target: Traced) {
        self.state.lock().keep([(protection, target)]);
    }

    /// The nearest target that holds `path` and that `applies`. With `as_link`, also one that `path` holds.
    pub fn holding(&self, path: &Path, as_link: bool, applies: impl Fn(&Path) -> bool) -> Option<Protection> {
        let mut state = self.state.lock();
        if state.searched_at.is_none_or(|time| time.elapsed() > FRESH)
            || state.searched.len() > MAX_DIRECTORIES
        {
            (state.searched, state.searched_at) = (HashSet::new(), Some(Instant::now()));
            // A project's repository may refer to a file in another grant.
            self.projects.iter().for_each(|project| self.search(&mut state, project));
        }
        self.search(&mut state, path.parent()?);
        let above = path
            .ancestors()
            .find_map(|place| state.targets.get(place.as_os_str()).filter(|_| applies(place)));
        let below = || {
            state
                .targets
                .iter()
                .find(|(target, _)| within(target.as_ref(), path))
                .map(|(_, protection)| protection)
        };
        above.or_else(|| as_link.then(below)?).copied()
    }

    fn search(&self, state: &mut State, directory: &Path) {
        for top in directory.ancestors() {
            if state.searched.contains(top.as_os_str()) {
                return;
            }
            state.searched.insert(top.into());
            state.keep(self.of(top));
        }
    }

    fn of(&self, top: &Path) -> Vec<(Protection, Traced)> {
        let repository = git::directories(top);
        let mut found = Vec::new();
        if repository.is_none() && !self.projects.iter().any(|project| project == top) {
            return found;
        }
        let mut configs = vec![
            PathBuf::from("/etc/gitconfig"),
            self.home.join(".gitconfig"),
            self.home.join(".config/git/config"),
        ];
        let mut hooks = Vec::new();
        if let Some([own, common]) = repository {
            configs.extend([common.join("config"), own.join("config.worktree")]);
            hooks.push(common.join("hooks"));
        }
        for _ in 0..MAX_INCLUDE_DEPTH {
            for config in std::mem::take(&mut configs) {
                let traced = Traced::partial(&config);
                let content = git::read(&traced.real).unwrap_or_default();
                let directory = config.parent().unwrap_or(top);
                for line in git::config::lines(&String::from_utf8_lossy(&content)) {
                    configs.extend(
                        line.value_of(&["include", "includeIf"], "path")
                            .map(|path| expand(path, directory, &self.home)),
                    );
                    hooks.extend(
                        line.value_of(&["core"], "hooksPath")
                            .filter(|path| !path.is_empty())
                            .map(|path| expand(path, top, &self.home)),
                    );
                }
                found.push((Protection::GitConfig, traced));
            }
            configs.sort();
            configs.dedup();
        }
        for directory in hooks {
            let links = directory
                .read_dir()
                .into_iter()
                .flatten()
                .flatten()
                .filter(|hook| hook.file_type().is_ok_and(|kind| kind.is_symlink()));
            for path in links.map(|link| link.path()).chain([directory.clone()]) {
                found.push((Protection::GitHooks, Traced::partial(&path)));
            }
        }
        for (protection, name) in names::all().filter(|(_, name)| {
            top.join(name.split('/').next().unwrap_or(name)).is_symlink() || top.join(name).is_symlink()
        }) {
            found.push((protection, Traced::partial(&top.join(name))));
        }
        found
    }
}

impl State {
    fn keep(&mut self, found: impl IntoIterator<Item = (Protection, Traced)>) {
        for (protection, traced) in found {
            let paths = traced.links.into_iter().map(|link| link.path).chain([traced.real]);
            // These are protected by their place.
            let usual = |path: &PathBuf| {
                path.ends_with(".git/config")
                    || path.ends_with(".git/hooks")
                    || path.ends_with("config.worktree")
            };
            self.targets.extend(paths.filter(|path| !usual(path)).map(|path| (path.into(), protection)));
        }
    }
}
