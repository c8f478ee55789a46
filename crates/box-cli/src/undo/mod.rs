//! `box diff` and `box undo`.

mod diff;
mod tally;

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use box_core::paths::{expand, resolve_existing};
use box_core::text::printable;
use box_core::undo::{Changes, Left, Store};

pub use self::tally::Tally;
use crate::arguments::Selection;
use crate::error::{Error, say};
use crate::invocation::Invocation;
use crate::output::count;
use crate::trust::confirm;

/// No more paths than this are named in one list.
const MAX_NAMED: usize = 20;

/// Relative to `base` if it is in there, and harmless.
fn shown(path: &Path, base: &Path) -> String {
    let inner = path.strip_prefix(base).ok().filter(|inner| !inner.as_os_str().is_empty());
    printable(&inner.unwrap_or(path).to_string_lossy()).into()
}

fn list(heading: &str, lines: Vec<String>) {
    let rest = (lines.len() > MAX_NAMED).then(|| format!("and {} more", lines.len() - MAX_NAMED));
    let named: Vec<_> = lines.into_iter().take(MAX_NAMED).chain(rest).collect();
    if !named.is_empty() {
        say(format_args!("{heading}:\n  {}", named.join("\n  ")));
    }
}

impl Invocation {
    fn store(&self) -> Result<Store, Error> {
        Ok(Store::new(&self.box_dir()?.private()))
    }

    /// The nearest directory above this one whose own box has changes.
    fn box_above(&self) -> Option<PathBuf> {
        let has_changes = |cwd: &&Path| {
            let mut above = Self { caller: self.caller.clone(), named: None, name: self.name.clone() };
            above.caller.cwd = cwd.into();
            above.store().is_ok_and(|store| !store.runs().is_empty())
        };
        self.caller.cwd.ancestors().skip(1).find(has_changes).map(Into::into)
    }

    /// `None`, with a message, if nothing differs.
    fn changes(
        &self,
        Selection { run, paths }: &Selection,
        force: bool,
    ) -> Result<Option<(Changes, Vec<PathBuf>)>, Error> {
        let (store, home) = (self.store()?, self.caller.home()?.real);
        // The run may have put a link anywhere on the way, so a path means itself as well as what it leads to.
        let meanings = |written: &PathBuf| {
            let path = box_core::paths::normalise(&expand(written, &self.caller.cwd, &home));
            let above =
                path.parent().zip(path.file_name()).map(|(above, name)| resolve_existing(above).join(name));
            [path].into_iter().chain(above)
        };
        let paths: Vec<_> = paths.iter().flat_map(meanings).collect();
        let changes = match run {
            Some(run) => Some(Changes::open(&store, run)?),
            None => Changes::latest(&store, &paths, force)?,
        };
        if let Some(changes) = &changes {
            list(
                "changes to these, and perhaps more, could not be noted",
                changes.missed.iter().map(|path| shown(path, &self.caller.cwd)).collect(),
            );
        }
        let changes = changes.filter(|changes| changes.among(&paths).next().is_some());
        if changes.is_none() {
            let what = if paths.is_empty() { "anything" } else { "that" };
            let hint = self
                .box_above()
                .map(|place| format!(". One in {} has", shown(&place, Path::new(""))))
                .unwrap_or_default();
            say(format_args!("no run in this directory has changed {what}{hint}"));
        }
        Ok(changes.map(|changes| (changes, paths)))
    }

    pub fn undo(&self, selection: &Selection, force: bool, yes: bool) -> Result<u8, Error> {
        let (store, cwd) = (self.store()?, &self.caller.cwd);
        store.await_rest()?;
        let Some((changes, paths)) = self.changes(selection, force)? else { return Ok(0) };
        let whose = format!("the {} {}", if changes.undoes.is_some() { "undo" } else { "run" }, changes.run);
        if !yes
            && std::io::stdin().is_terminal()
            && !confirm(&format!("undo {whose}: {}?", Tally::new(&changes, &paths, cwd)))
        {
            return Err(Error::NotConfirmed("undone"));
        }
        let done = changes.restore(&paths, force)?;
        list(
            "these had changed since, and were put back all the same",
            done.overwritten.iter().map(|path| shown(path, cwd)).collect(),
        );
        let mut left: Vec<_> = done.left.iter().collect();
        left.sort_by_key(|(_, why)| !matches!(why, Left::Later));
        list(
            "these were left as they are",
            left.iter().map(|(path, why)| format!("{}: {why}", shown(path, cwd))).collect(),
        );
        if left.iter().any(|(_, why)| matches!(why, Left::Later)) {
            say(format_args!("`box undo --force` also puts back what has changed since"));
        }
        let back = if done.is_reversible {
            format!(". `box undo --run {}` reverses that", done.run)
        } else {
            String::new()
        };
        say(format_args!("{} put back as before {whose}{back}", count(done.count, "file")));
        store.forget_old_runs();
        Ok((!left.is_empty()).into())
    }
}
