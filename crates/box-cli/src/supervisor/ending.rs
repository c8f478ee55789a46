//! What is seen to when a run has ended: its journal and the summary.

use box_core::text::printable;
use box_core::workbench::{Player, Question};
use box_sandbox::Channel;

use super::run::Run;
use crate::error::Error;
use crate::output::count;
use crate::protocol::Event;
use crate::undo::Tally;

impl Run<'_> {
    /// What could not be kept is told even where there is no `summary`.
    pub(super) fn conclude(&self, summary: bool, client: &Channel) {
        let tell = |event| drop(client.send(&event, &[]));
        // A login that has just been made is taken in.
        self.config.harnesses.iter().for_each(|harness| drop(self.config.share_login(harness)));
        let failed = |what: &str, error: Error| {
            tell(Event::Notice(format!("{what}: {error}")));
            Vec::<String>::new()
        };
        let mut lines =
            self.changes(summary).unwrap_or_else(|error| failed("this run may not be undone in full", error));
        if summary {
            lines
                .extend(self.denials().unwrap_or_else(|error| failed("the denials cannot be listed", error)));
        }
        if !lines.is_empty() {
            tell(Event::Summary(lines));
        }
    }

    fn changes(&self, summary: bool) -> Result<Vec<String>, Error> {
        let ending = self.journal.end().map_err(box_core::undo::Error::Io)?;
        let is_told = summary || ending.has_losses;
        let Some(changes) = ending.changes.filter(|_| is_told) else { return Ok(Vec::new()) };
        let tally = Tally::new(&changes, &[], &self.caller.cwd);
        let unseen = tally.worktrees.iter().filter(|tree| !self.config.agent.is_granted(tree)).map(|tree| {
            let tree = printable(&tree.to_string_lossy()).into_owned();
            format!("the worktree {tree} is outside the workspace, so only the box has its files. Its commits are in your repository")
        });
        let changed =
            (summary && !tally.is_empty()).then(|| format!("{tally}. See `box diff` and `box undo`"));
        let lost = tally.lost.iter().zip(["", " in ignored directories"]).filter_map(|(paths, place)| {
            let (first, number) = (paths.first()?, count(paths.len(), "file"));
            Some(format!(
                "undo could not keep {number}{place}, such as {first}. Its limit is `undo.max_size`"
            ))
        });
        Ok(changed.into_iter().chain(lost).chain(unseen).collect())
    }

    fn denials(&self) -> Result<Vec<String>, Error> {
        let (number, run) = (self.records.denials(), self.records.run());
        if number == 0 {
            return Ok(Vec::new());
        }
        let player = |source: &str| Player::new(self.log, self.config, source, run);
        let last = Question::LastDenials.answer(player, &self.supervisor.box_dir.records(), Some(run))?;
        let rest = (number > last.len())
            .then(|| format!("{} in all. See `box log --denied --run {run}`", count(number, "denial")));
        Ok(last.iter().flat_map(|own| own.brief()).map(|line| printable(&line).into()).chain(rest).collect())
    }
}
