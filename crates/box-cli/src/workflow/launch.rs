//! `box workflow run` and `resume`, up to the first step. Whatever can be refused is refused before that.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::PathBuf;

use box_core::config::{Config, Overrides, Sources};
use box_core::paths::expand;
use box_workflow::journal::{Entry, Run, Start, Store};
use box_workflow::{Progress, Recipe};

use super::agents::{self, Agents};
use super::console::Console;
use super::runner::{Runner, Setting};
use super::{Refusal, inputs, recipes};
use crate::arguments::RunFlags;
use crate::box_dir::BoxDir;
use crate::client;
use crate::error::{During, Error, say};
use crate::invocation::{Invocation, show_banner};
use crate::output::print;
use crate::protocol::{Errand, Job};

fn trusted_file(sources: &Sources) -> Option<PathBuf> {
    sources.config.as_ref().filter(|_| !sources.untrusted).map(|file| file.path.clone())
}

impl Invocation {
    pub(super) fn run_workflow(
        &self,
        wanted: &str,
        words: &[String],
        flags: RunFlags,
        detach: bool,
    ) -> Result<u8, Error> {
        let (mut console, sources) = (Console::new(flags.grants.quiet), self.sources()?);
        let mut flags = self.flagged(flags);
        let mut config = self.workflow_config(&sources, &flags, &mut console)?;
        // They are saved with the run, which may be resumed from another directory.
        for path in flags.read.iter_mut().chain(&mut flags.write) {
            *path = expand(&*path, &self.caller.cwd, &config.home.real);
        }
        let found = self.library(&sources, &config)?.find(wanted, &self.caller.cwd)?;
        let (name, recipe) =
            (found.name.clone(), recipes::accept(found, &config, |text| console.notice(text))?);
        // With no file to say which agent the box has, it is the one that `box init` would choose.
        if trusted_file(&sources).is_none() && agents::resolve(&recipe, &config).is_err() {
            flags.presets.extend(self.detect_harness().map(String::from));
            config = self.workflow_config(&sources, &flags, &mut console)?;
        }
        let (agents, inputs) = (agents::resolve(&recipe, &config)?, inputs::gather(&recipe.inputs, words)?);
        let (workspace, file) = (config.workspace.clone(), trusted_file(&sources));
        let start = Start { name, recipe: recipe.file.clone(), inputs, workspace, config: file, flags };
        let setting = self.hold_box(&config, agents, &start, detach, &mut console)?;
        let journal = Store::new(&config.private()).create(&start)?;
        let progress = Progress::new(&recipe, &start.inputs, &start.workspace);
        Runner { setting, progress, journal, console }.launch(&start.name, detach)
    }

    pub(super) fn resume_workflow(&self, run: Run, detach: bool, quiet: bool) -> Result<u8, Error> {
        let (mut console, sources, mut journal) = (Console::new(quiet), self.sources()?, run.claim()?);
        let (start, entries) = journal.run.read()?;
        let recipe = Recipe::parse(start.recipe.clone())?;
        let mut progress = Progress::new(&recipe, &start.inputs, &start.workspace);
        if journal.replay(entries, &mut progress)? {
            return Err(Refusal::Completed(journal.run.id).into());
        }
        let config = self.workflow_config(&sources, &start.flags, &mut console)?;
        // Under other files the same names could stand for agents with other limits.
        if (&start.config, &start.workspace) != (&trusted_file(&sources), &config.workspace) {
            let file = start.config.map_or("no trusted box.toml".into(), |path| path.display().to_string());
            return Err(Refusal::Elsewhere(format!("in {}, with {file}", start.workspace.display())).into());
        }
        let setting =
            self.hold_box(&config, agents::resolve(&recipe, &config)?, &start, detach, &mut console)?;
        journal.add(&Entry::Resumed)?;
        Entry::Resumed.apply(&mut progress);
        Runner { setting, progress, journal, console }.launch(&start.name, detach)
    }

    fn workflow_config(
        &self,
        sources: &Sources,
        flags: &Overrides,
        console: &mut Console,
    ) -> Result<Config, Error> {
        let config = Config::load(sources, &self.caller, flags)?;
        config.notices.iter().for_each(|text| console.notice(text));
        Ok(config)
    }

    fn hold_box(
        &self,
        config: &Config,
        agents: Agents,
        Start { flags, .. }: &Start,
        detach: bool,
        console: &mut Console,
    ) -> Result<Setting<'_>, Error> {
        let (box_dir, mut start) = (
            BoxDir::at(config.box_dir.clone()).create()?,
            client::start(Job::Step(Vec::new()), console.quiet),
        );
        (start.foreground, start.attended) = (false, start.attended && !detach);
        if start.is_narrated() {
            show_banner(config, start.attended);
        }
        let errand = Errand::Hold(self.opening(flags.clone())?.into());
        let hold =
            client::engage(&box_dir, |channel| channel.send(&errand, &[]), |text| console.notice(&text))?;
        Ok(Setting { invocation: self, box_dir, agents, flags: flags.clone(), start, hold })
    }
}

impl Runner<'_> {
    fn launch(mut self, name: &str, detach: bool) -> Result<u8, Error> {
        let run = self.journal.run.clone();
        self.console.progress("workflow ", &format!("{}, run {}", box_core::text::printable(name), run.id));
        if !detach {
            return self.run();
        }
        let log = File::options().create(true).append(true).open(run.log()).during(run.log().display())?;
        let main = |runner: Self| {
            let _ = nix::sys::prctl::set_name(c"box-workflow");
            runner.run().err().iter().for_each(|error| say(format_args!("error: {error}")));
        };
        box_sandbox::process::spawn_daemon(
            self,
            |runner| runner.journal.descriptors().into_iter().chain([runner.setting.hold.as_fd()]).collect(),
            log.as_fd(),
            main,
        )
        .during("cannot detach")?;
        print(&run.id).map(|()| 0)
    }
}
