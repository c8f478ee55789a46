//! Where recipes are found, and which one a name means.

use std::collections::BTreeSet;
use std::io::ErrorKind::{NotADirectory, NotFound};
use std::path::{Path, PathBuf};

use box_core::{LoadError, SourceFile};

use crate::Recipe;

/// In order of precedence.
const ENDINGS: [&str; 3] = [".workflow.json", ".workflow.yaml", ".workflow.yml"];
const IN_PROJECT: [&str; 2] = [".box/workflows", ".kiro/workflows"];
const BUILT_IN: [(&str, &str); 2] = [
    ("investigate", include_str!("../recipes/investigate.workflow.yaml")),
    ("plan-and-implement", include_str!("../recipes/plan-and-implement.workflow.yaml")),
];

pub struct Library {
    /// In order of precedence, each with the project that it is in, if any.
    directories: Vec<(PathBuf, Option<PathBuf>)>,
}

/// The first recipe of its name, valid or not.
pub struct Found {
    pub name: String,
    pub path: PathBuf,
    pub recipe: Result<Recipe, LoadError>,
    /// One for each other recipe of that name.
    pub notices: Vec<String>,
}

fn name_of(path: &Path) -> Option<&str> {
    let file = path.file_name()?.to_str()?;
    ENDINGS.iter().find_map(|ending| file.strip_suffix(ending))
}

fn is_absent(error: &std::io::Error) -> bool {
    matches!(error.kind(), NotFound | NotADirectory)
}

/// A project's links are a stranger's. No policy decides this read, so none may lead it to a hidden or labelled file.
fn read(path: &Path, project: Option<&Path>) -> Result<SourceFile, LoadError> {
    if project.is_some_and(|top| path.ancestors().take_while(|own| *own != top).any(Path::is_symlink)) {
        let fix = "copy the recipe here, or keep it in ~/.config/box/workflows";
        return Err(LoadError::about(path.display(), "a link in the project leads to it", fix));
    }
    SourceFile::read(path)
}

impl Library {
    /// `projects` are true paths. `user` is the directory of the user's layer.
    pub fn new(mut projects: Vec<&Path>, user: &Path) -> Self {
        projects.dedup();
        let own =
            projects.iter().flat_map(|&top| IN_PROJECT.map(|below| (top.join(below), Some(top.into()))));
        Self { directories: own.chain([(user.join("workflows"), None)]).collect() }
    }

    /// `wanted` is a name, or the path of a recipe from `cwd`.
    pub fn find(&self, wanted: &str, cwd: &Path) -> Result<Found, LoadError> {
        let path = Path::new(wanted);
        if wanted.contains('/') || name_of(path).is_some() {
            let (name, path) = (name_of(path).unwrap_or(wanted).into(), cwd.join(path));
            let mut projects = self.directories.iter().filter_map(|(_, project)| project.as_deref());
            let project = projects.find(|top| path.starts_with(top));
            return Ok(Found {
                name,
                recipe: read(&path, project).and_then(Recipe::parse),
                path,
                notices: Vec::new(),
            });
        } else if let Some(found) = self.named(wanted) {
            return Ok(found);
        }
        let names = Vec::from_iter(self.names()?).join(", ");
        Err(LoadError::about(wanted, "there is no workflow of that name", format!("use one of: {names}")))
    }

    pub fn all(&self) -> Result<Vec<Found>, LoadError> {
        Ok(self.names()?.iter().filter_map(|name| self.named(name)).collect())
    }

    fn names(&self) -> Result<BTreeSet<String>, LoadError> {
        let mut names = BTreeSet::from(BUILT_IN.map(|(name, _)| name.to_owned()));
        for (directory, _) in &self.directories {
            match directory.read_dir() {
                Ok(entries) => {
                    names.extend(entries.flatten().filter_map(|own| Some(name_of(&own.path())?.into())))
                }
                Err(error) if is_absent(&error) => {}
                Err(error) => {
                    let cause = format!("cannot list it: {error}");
                    return Err(LoadError::about(directory.display(), cause, "check its permissions"));
                }
            }
        }
        Ok(names)
    }

    fn named(&self, name: &str) -> Option<Found> {
        let files = self.directories.iter().flat_map(|(directory, project)| {
            ENDINGS.map(|ending| (directory.join(format!("{name}{ending}")), project.as_deref()))
        });
        // One that cannot be looked at must not give way to the next.
        let mut files =
            files.filter(|(path, _)| !path.symlink_metadata().is_err_and(|error| is_absent(&error)));
        let built_in = BUILT_IN.iter().find(|(own, _)| *own == name);
        let mut built_in =
            built_in.map(|(_, text)| SourceFile::new(format!("the built-in {name}").into(), (*text).into()));
        let (path, file) = match files.next() {
            Some((path, project)) => (path.clone(), read(&path, project)),
            None => built_in.take().map(|file| (file.path.clone(), Ok(file)))?,
        };
        let others = files.map(|(other, _)| other).chain(built_in.map(|file| file.path));
        let notices = others
            .map(|other| format!("{} is used in place of {}", path.display(), other.display()))
            .collect();
        Some(Found { name: name.into(), path, recipe: file.and_then(Recipe::parse), notices })
    }
}
