//! The commands that ask a box's supervisor if it has one, and otherwise look at its directory.

use std::fmt;
use std::io::IsTerminal;
use std::path::PathBuf;
use std::sync::Arc;

use box_core::harness::LoginStore;
use box_core::paths::{resolve_existing, spell};
use box_core::place::Place;
use box_core::text::printable;
use box_core::workbench::{Description, Explanation, Player, Question};
use box_core::{EventLog, Fit};

use crate::arguments::LogOptions;
use crate::client::{Consulted, consult};
use crate::error::{During, Error, say};
use crate::invocation::Invocation;
use crate::output::{count, print, print_each};
use crate::protocol::{Errand, Sandboxed, Status};
use crate::trust::confirm;

pub fn tell_why(answers: &[Explanation], json: bool) -> Result<u8, Error> {
    if answers.is_empty() {
        say(format_args!("nothing has been denied"));
    }
    print_each(answers, json).map(|()| 0)
}

impl Invocation {
    fn ask(&self, question: Question) -> Result<Vec<Explanation>, Error> {
        let box_dir = self.box_dir()?;
        match consult(&box_dir, || Ok(Errand::Ask(self.opening(self.overrides())?.into(), question.clone())))?
        {
            Consulted::Answer(answers) => Ok(answers),
            Consulted::Idle(lock) => {
                let config = self.config()?;
                let log = Arc::new(EventLog::preview(config.load_policy(&self.sources()?)?, &config)?);
                drop(lock);
                Ok(question.answer(
                    |source| Player::new(&log, &config, source, ""),
                    &box_dir.records(),
                    None,
                )?)
            }
        }
    }

    pub fn why(&self, target: Option<&str>, json: bool) -> Result<u8, Error> {
        tell_why(&self.ask(Question::about(target, &self.caller, false)?)?, json)
    }

    pub fn eval(&self, action: &str, fields: &[String], json: bool) -> Result<u8, Error> {
        let answers =
            self.ask(Question::Requests(vec![Description::from_words(action, fields, &self.caller)?]))?;
        print_each(&answers, json)?;
        Ok(answers.iter().any(|answer| !answer.is_permit()).into())
    }

    pub fn status(&self, json: bool) -> Result<u8, Error> {
        let status = match consult(&self.box_dir()?, || Ok(Errand::Status))? {
            Consulted::Answer(status) => status,
            Consulted::Idle(_) => Status::default(),
        };
        print_each(&[status], json).map(|()| 0)
    }

    pub fn report(&self, output: Option<PathBuf>, run: Option<String>) -> Result<u8, Error> {
        let box_dir = self.box_dir()?;
        let parts = crate::log::selected(&box_dir.records(), &LogOptions { run, ..LogOptions::default() })?;
        if parts.is_empty() {
            return Err(Error::NoRecords);
        }
        let title = spell(&self.caller.cwd, &self.caller.home()?.real);
        let page = box_core::report::html(&parts, &title).during("cannot read the records")?;
        let own = || std::io::stdout().is_terminal().then(|| box_dir.private().join("report.html"));
        let Some(path) = output.or_else(own) else { return print(&page).map(|()| 0) };
        // Only its last name could be a link that a run has left there for this.
        let whole = self.caller.cwd.join(&path);
        let place =
            whole.parent().zip(whole.file_name()).map(|(above, name)| resolve_existing(above).join(name));
        match place.filter(|place| !place.starts_with("/dev")) {
            Some(place) => Place::write(&place, page.as_bytes()),
            None => std::fs::write(&whole, page),
        }
        .during(format_args!("cannot write {}", path.display()))?;
        say(format_args!("wrote {}", path.display()));
        Ok(0)
    }

    pub fn logout(&self, harness: &str) -> Result<u8, Error> {
        let name = crate::init::harness_named(harness)?;
        let had_one =
            LoginStore::new(&self.caller.state_root()?, name).forget().during("cannot remove the login")?;
        say(format_args!("{}", if had_one { "the login is forgotten" } else { "there was no login" }));
        Ok(0)
    }

    pub fn reset(&self, yes: bool) -> Result<u8, Error> {
        let box_dir = self.box_dir()?;
        if !yes && !confirm("forget this box's history? Rules that look back will start afresh.") {
            return Err(Error::NotConfirmed("forgotten"));
        }
        if let Consulted::<()>::Idle(Some(_lock)) = consult(&box_dir, || Ok(Errand::Reset))? {
            EventLog::reset_at(&box_dir.private())?;
        }
        say(format_args!("the history is forgotten"));
        Ok(0)
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.running {
            return f.write_str("This box is not running.");
        }
        let name = |path: &Option<PathBuf>, none: &str| {
            path.as_ref().map_or(none.into(), |path| path.display().to_string())
        };
        let enforcement = if self.enforced { "" } else { ", recorded and not enforced" };
        let mut lines = vec![
            format!("config   {}", name(&self.config, "the built-in defaults")),
            format!(
                "policy   {}: {}{enforcement}",
                name(&self.policy, "none"),
                count(self.rules.len(), "rule")
            ),
            format!("network  {}", self.network),
        ];
        for Sandboxed { run, source, reads_mediated, containment, limits, fit } in &self.sandboxes {
            let reads = if *reads_mediated { "reads, changes" } else { "changes" };
            lines.push(format!("run      {run}  {source}  deciding {reads}, launches and traffic"));
            lines.push(format!("         contained by {}", containment.name()));
            lines.extend(limits.iter().map(|limits| format!("         limited to {limits}")));
            match fit {
                Fit::Current => {}
                Fit::RestartNeeded(why) => lines.push(format!("         restart needed: {why}")),
                Fit::Paused(why) => {
                    lines.push(format!("         paused: {why}. Restart it, or undo the edit"))
                }
            }
        }
        lines.extend(self.notices.iter().map(|notice| format!("notice   {notice}")));
        lines.extend(self.fault.iter().map(|fault| format!("error    everything is denied: {fault}")));
        if let Some(error) = &self.error {
            lines.push("error    the files have changed, but the old rules stay in force:".into());
            lines.extend(error.lines().map(|line| format!("         {line}")));
        }
        f.write_str(&lines.iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n"))
    }
}
