//! Files that are trusted because something points to them: git's includes and hooks, and the
//! targets of protected links.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::{Protection, names};
use crate::git;
use crate::paths::{Traced, expand};

/// How long a change made from outside can go unnoticed.
const FRESH: Duration = Duration::from_secs(1);
const MAX_DIRECTORIES: usize = 4096;
/// Git's own limit.
const MAX_INCLUDE_DEPTH: usize = 10;

type Targets = Arc<Vec<(Protection, PathBuf)>>;

/// What the repositories around a directory refer to, found at first need.
pub(super) struct Referenced {
    home: PathBuf,
    /// Directories that are projects whether or not they are repositories.
    projects: Vec<PathBuf>,
    known: Mutex<(Instant, HashMap<PathBuf, Targets>)>,
}

impl Referenced {
    pub fn new(home: PathBuf, projects: Vec<PathBuf>) -> Self {
        Self { home, projects, known: Mutex::new((Instant::now(), HashMap::new())) }
    }

    pub fn forget(&self) {
        self.known.lock().1.clear();
    }

    pub fn around(&self, directory: &Path) -> Targets {
        let mut known = self.known.lock();
        if known.0.elapsed() > FRESH || known.1.len() > MAX_DIRECTORIES {
            *known = (Instant::now(), HashMap::new());
        }
        let unknown: Vec<_> = directory.ancestors().take_while(|path| !known.1.contains_key(*path)).collect();
        let above = directory.ancestors().nth(unknown.len()).and_then(|path| known.1.get(path).cloned());
        let mut targets = above.unwrap_or_else(|| {
            // A project's repository may refer to a file in another grant.
            let repositories = self.projects.iter().flat_map(|project| project.ancestors());
            Arc::new(repositories.flat_map(|top| self.of(top)).collect())
        });
        for path in unknown.into_iter().rev() {
            let own = self.of(path);
            if !own.is_empty() {
                Arc::make_mut(&mut targets).extend(own);
            }
            known.1.insert(path.to_owned(), targets.clone());
        }
        targets
    }

    fn of(&self, top: &Path) -> Vec<(Protection, PathBuf)> {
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
                add(&mut found, Protection::GitConfig, traced);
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
                add(&mut found, Protection::GitHooks, Traced::partial(&path));
            }
        }
        for (protection, name) in names::all().filter(|(_, name)| {
            top.join(name.split('/').next().unwrap_or(name)).is_symlink() || top.join(name).is_symlink()
        }) {
            add(&mut found, protection, Traced::partial(&top.join(name)));
        }
        found
    }
}

fn add(found: &mut Vec<(Protection, PathBuf)>, protection: Protection, traced: Traced) {
    found.extend(
        traced.links.into_iter().map(|link| link.path).chain([traced.real]).map(|path| (protection, path)),
    );
}
