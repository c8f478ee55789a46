//! Shows how files differ from what they were before a run.

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::time::Duration;

use box_core::text::printable;
use box_core::undo::{Change, Changes, Kind, Side};
use serde_json::json;
use similar::TextDiff;

use super::{Tally, shown};
use crate::arguments::DiffOptions;
use crate::error::{Error, say};
use crate::invocation::Invocation;
use crate::output::{count, print};

/// A larger file is only named.
const MAX_TEXT: u64 = 4 << 20;
/// After this the difference is still right, but no longer the smallest.
const PATIENCE: Duration = Duration::from_secs(1);

impl Invocation {
    pub fn diff(&self, options: &DiffOptions) -> Result<u8, Error> {
        if options.runs {
            return self.list_runs(options.format.json).map(|()| 0);
        }
        let Some((changes, paths)) = self.changes(&options.selection, false)? else { return Ok(0) };
        let (cwd, mut bulks) = (&self.caller.cwd, BTreeMap::<_, usize>::new());
        let coloured = std::io::stdout().is_terminal() && self.caller.var("NO_COLOR").is_none();
        if !options.format.json {
            say(format_args!(
                "since before the {} {}",
                if changes.undoes.is_some() { "undo" } else { "run" },
                changes.run
            ));
        }
        for change in changes.among(&paths) {
            let (kept, later) = (change.is_kept(), change.is_later());
            if options.format.json {
                let (path, directory) = (change.path.to_string_lossy(), change.is_directory());
                print(&json!({ "run": changes.run, "path": path, "change": change.kind, "directory": directory, "kept": kept, "later": later }).to_string())?;
                continue;
            } else if let Some(bulk) =
                change.bulk().filter(|bulk| !paths.iter().any(|own| own.starts_with(bulk)))
            {
                *bulks.entry(bulk).or_default() += 1;
                continue;
            }
            let name = shown(change.path, cwd) + if change.is_directory() { "/" } else { "" };
            let notes =
                [(later, "  (changed again since the run)"), (!kept, "  (its earlier content was not kept)")];
            let heading = format!(
                "{:<7}  {name}{}",
                change.kind,
                notes.map(|(holds, note)| if holds { note } else { "" }).concat()
            );
            let lines =
                [heading].into_iter().chain(if options.stat { Vec::new() } else { details(&change, &name) });
            print(
                &lines.map(|line| if coloured { paint(line) } else { line }).collect::<Vec<_>>().join("\n"),
            )?;
        }
        let summarise = |(bulk, number): (std::path::PathBuf, _)| {
            print(&format!(
                "{} in {}/, which are shown if it is named",
                count(number, "change"),
                shown(&bulk, cwd)
            ))
        };
        bulks.into_iter().try_for_each(summarise).map(|()| 0)
    }

    fn list_runs(&self, json: bool) -> Result<(), Error> {
        let store = self.store()?;
        store.runs().iter().try_for_each(|run| {
            let changes = Changes::open(&store, run)?;
            let differs = changes.among(&[]).next().is_some();
            let summary = if differs {
                Tally::new(&changes, &[], &self.caller.cwd).to_string()
            } else {
                "nothing differs now".into()
            };
            print(&match &changes.undoes {
                undoes if json => json!({ "run": run, "undoes": undoes, "summary": summary }).to_string(),
                Some(undone) => format!("{run}  the undo of {undone}: {summary}"),
                None => format!("{run}  {summary}"),
            })
        })
    }
}

fn text(side: &Side) -> Option<&str> {
    let bytes = if side.mode == 0 { &[] } else { side.content.as_deref()? };
    str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'))
}

fn details(change: &Change, name: &str) -> Vec<String> {
    let [old, new] = change.sides(MAX_TEXT);
    let mut lines = Vec::from_iter(
        (change.kind == Kind::Changed && old.mode != new.mode)
            .then(|| format!("mode {:o} to {:o}", old.mode, new.mode)),
    );
    match (text(&old), text(&new)) {
        _ if change.is_directory() || !change.is_kept() => {}
        (Some(before), Some(now)) => {
            let label = |side: &Side, prefix| {
                if side.mode == 0 { "/dev/null".into() } else { format!("{prefix}/{name}") }
            };
            let diff = TextDiff::configure().timeout(PATIENCE).diff_lines(before, now);
            let unified = diff.unified_diff().header(&label(&old, "a"), &label(&new, "b")).to_string();
            let harmless = |line: &str| line.split('\t').map(printable).collect::<Vec<_>>().join("\t");
            lines.extend(unified.split_terminator('\n').map(harmless));
        }
        _ => lines.push(format!("{} to {}, not shown as text", count(old.size as usize, "byte"), new.size)),
    }
    lines
}

fn paint(line: String) -> String {
    let style = match line.as_bytes().first() {
        Some(b'+') => 32,
        Some(b'-') => 31,
        Some(b'@') => 36,
        Some(b' ' | b'\\') | None => return line,
        _ => 1,
    };
    format!("\x1b[{style}m{line}\x1b[0m")
}
