//! Directories of builds and dependencies that git ignores, which can be made again.

use std::collections::HashMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ignore::gitignore::GitignoreBuilder;

use crate::protect::is_dependency_directory;

const BUILDS: [&str; 12] = [
    ".mypy_cache",
    ".next",
    ".nuxt",
    ".pytest_cache",
    ".ruff_cache",
    ".turbo",
    "__pycache__",
    "_build",
    "build",
    "dist",
    "obj",
    "out",
];

/// Whether each directory with such a name is ignored.
#[derive(Default)]
pub(super) struct Spare(HashMap<PathBuf, bool>);

impl Spare {
    /// How many of the path's names lead to one, below `top`. `read` gives an ignore file as it was before the run.
    pub fn holding(
        &mut self,
        path: &Path,
        top: &Path,
        read: impl Fn(&Path) -> Option<Vec<u8>>,
    ) -> Option<usize> {
        let is_listed = |name: &std::ffi::OsStr| {
            is_dependency_directory(name.as_bytes()) || BUILDS.iter().any(|own| name == *own)
        };
        let names = path.iter().zip(1..).skip(top.iter().count());
        names.filter(|(name, _)| is_listed(name)).map(|(_, count)| count).find(|&count| {
            let directory: PathBuf = path.iter().take(count).collect();
            // Its own ignore file is made after it, and a file may have such a name too.
            directory != path
                && *self.0.entry(directory).or_insert_with_key(|own| is_ignored(own, top, &read))
        })
    }
}

fn is_ignored(directory: &Path, top: &Path, read: impl Fn(&Path) -> Option<Vec<u8>>) -> bool {
    let mut places = directory.ancestors().take_while(|place| place.starts_with(top));
    let verdict = places.find_map(|place| {
        let (text, mut rules) = (read(&place.join(".gitignore"))?, GitignoreBuilder::new(place));
        // Git passes over a line that is no pattern.
        String::from_utf8_lossy(&text)
            .trim_start_matches('\u{feff}')
            .lines()
            .for_each(|line| _ = rules.add_line(None, line));
        let rules = rules.build().ok()?;
        let found = rules.matched_path_or_any_parents(directory.join("anything"), false);
        (!found.is_none()).then(|| found.is_ignore())
    });
    verdict.unwrap_or(false)
}
