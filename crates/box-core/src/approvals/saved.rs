//! Answers that have become rules. Each is a file of Dogwood that answers one question, and permits nothing.
//!
//! docs/records.md describes format 1.

use std::collections::HashMap;
use std::fs;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use serde::Serialize;

use super::{Error, Question, Reach, Scope};
use crate::config::Config;
use crate::event::{Action, Event};
use crate::policy::{Engine, Policy};
use crate::text::{printable, random_hex};
use crate::workbench::{quoted, rule};
use crate::{LoadError, SourceFile};

const HEADING: &str = "// A saved answer, format 1.";

/// Where a box's saved rules are. No sandbox sees any of these places.
pub struct Shelves {
    runs: PathBuf,
    project: PathBuf,
    user: PathBuf,
    home: PathBuf,
    /// By the text of the file. `None` for one that does not load.
    loaded: Mutex<HashMap<String, Option<Engine>>>,
}

#[derive(Serialize)]
pub struct SavedRule {
    pub id: String,
    scope: Scope,
    file: PathBuf,
    text: String,
}

impl std::fmt::Display for SavedRule {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}  for the {}", printable(&self.id), format!("{:?}", self.scope).to_lowercase())?;
        self.text.lines().skip(1).try_for_each(|line| write!(f, "\n  {}", printable(line)))
    }
}

fn files(directory: &Path) -> impl Iterator<Item = SourceFile> + use<> {
    let paths = directory.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    paths
        .filter(|path| path.extension().is_some_and(|own| own == "dw"))
        .filter_map(|path| SourceFile::read(&path).ok())
}

fn answers(rule: &str) -> String {
    format!("@answers({})", quoted(rule))
}

impl Shelves {
    pub fn new(config: &Config) -> Self {
        let (runs, project) = (config.box_dir.join("run/approvals"), config.private().join("approvals"));
        Self {
            runs,
            project,
            user: config.user_directory.join("approvals"),
            home: config.home.real.clone(),
            loaded: Mutex::default(),
        }
    }

    fn directory(&self, scope: Scope, run: &str) -> PathBuf {
        match scope {
            Scope::Run => self.runs.join(run),
            Scope::Project => self.project.clone(),
            Scope::User => self.user.clone(),
        }
    }

    fn load(&self, file: &SourceFile, action: Action) -> Result<Engine, LoadError> {
        let policy = Policy::load(file, Vec::new(), &[action.qualified().0], &self.home)?;
        Engine::new(policy.into())
            .map_err(|error| LoadError::about(file.path.display(), error.to_string(), "remove it"))
    }

    /// What the saved rules say to one rule's question. A denial beats an allowance.
    pub(crate) fn answer(&self, request: &Event, run: &str, rule: &str) -> Option<Result<(), String>> {
        let (mut loaded, mark, mut answer) = (self.loaded.lock(), answers(rule), None);
        let all = [Scope::Run, Scope::Project, Scope::User]
            .into_iter()
            .flat_map(|scope| files(&self.directory(scope, run)));
        for file in
            all.filter(|file| file.text.starts_with(HEADING) && file.text.lines().any(|line| line == mark))
        {
            let key = format!("{}\n{}", request.action.qualified().0, file.text);
            let engine = loaded.entry(key).or_insert_with(|| self.load(&file, request.action).ok());
            let Some(Ok(matches)) =
                engine.as_mut().map(|engine| engine.evaluate(request, false, &mut Vec::new()))
            else {
                continue;
            };
            if !matches.forbids.is_empty() {
                let id = file.path.file_stem().unwrap_or_default().display();
                return Some(Err(format!(
                    "A saved answer denies it. `box approve --revoke {id}` takes that back."
                )));
            }
            answer = answer.or((!matches.permits.is_empty()).then_some(Ok(())));
        }
        answer
    }

    /// Returns the ids of the new rules: one for each rule that asked.
    pub(super) fn save(
        &self,
        question: &Question,
        allow: bool,
        scope: Scope,
        reach: Reach,
    ) -> Result<Vec<String>, Error> {
        let (directory, (actions, test, _)) = (self.directory(scope, &question.run), question.cover(reach));
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&directory)?;
        let save = |asking: &crate::Reason| {
            let (id, body) = (
                format!("saved-{}", random_hex(4)),
                rule(if allow { "permit" } else { "forbid" }, &actions, &test),
            );
            let file = SourceFile::new(
                directory.join(format!("{id}.dw")),
                format!("{HEADING}\n{}\n{body}\n", answers(&asking.id)),
            );
            self.load(&file, question.action).map_err(|error| Error::Unsaved(error.cause().into()))?;
            let passing = file.path.with_extension("new");
            fs::write(&passing, &file.text).and_then(|()| fs::rename(&passing, &file.path))?;
            Ok(id)
        };
        question.rules.iter().map(save).collect()
    }

    pub fn list(&self) -> Vec<SavedRule> {
        let runs = self.runs.read_dir().into_iter().flatten().flatten().map(|run| (Scope::Run, run.path()));
        let places = runs.chain([(Scope::Project, self.project.clone()), (Scope::User, self.user.clone())]);
        let describe = |scope, SourceFile { path, text, .. }| SavedRule {
            id: path.file_stem().unwrap_or_default().display().to_string(),
            scope,
            file: path,
            text,
        };
        let mut rules: Vec<_> =
            places.flat_map(|(scope, place)| files(&place).map(move |file| describe(scope, file))).collect();
        rules.sort_by(|a, b| a.file.cmp(&b.file));
        rules
    }

    pub fn revoke(&self, id: &str) -> Result<(), Error> {
        let rule =
            self.list().into_iter().find(|rule| rule.id == id).ok_or_else(|| Error::NotSaved(id.into()))?;
        Ok(fs::remove_file(rule.file)?)
    }

    /// Forgets one run's rules, or every run's.
    pub fn forget(&self, run: Option<&str>) {
        match fs::remove_dir_all(self.runs.join(run.unwrap_or_default())) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                tracing::warn!("cannot remove a run's saved rules: {error}")
            }
            _ => {}
        }
    }
}
