//! The policy workbench's commands that need no running box.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use box_core::config::{Config, Overrides, Sources};
use box_core::policy::Policy;
use box_core::records::files::{Part, parts};
use box_core::workbench::{self, Scenarios};
use box_core::{LoadError, SourceFile};
use serde_json::json;

use crate::error::{During, Error, say};
use crate::invocation::Invocation;
use crate::output::{count, print, print_each};

const SCENARIOS: &str = ".test.toml";

impl Invocation {
    /// The box's policy, or the one in `file`.
    fn policy(&self, config: &Config, file: Option<&Path>) -> Result<Policy, LoadError> {
        let sources = self.sources()?;
        let policy =
            file.map(|file| SourceFile::read(&self.caller.cwd.join(file))).transpose()?.or(sources.policy);
        let mut policy = config.load_policy(&Sources { policy, ..sources })?;
        // What is being tried is what the rules would do.
        policy.log_only = false;
        Ok(policy)
    }

    /// The parts of one run, by default the last that decided anything.
    fn run_parts(&self, run: Option<&str>) -> Result<Vec<Part>, Error> {
        let directory = self.box_dir()?.records();
        let all = parts(&directory).during(directory.display())?;
        let mut runs = all.chunk_by(|a, b| a.run == b.run).rev();
        let found = runs.find(|own| run.map_or_else(|| own[0].has_decisions(), |run| own[0].run == run));
        found.map(Vec::from).ok_or_else(|| run.map_or(Error::NoRecords, |run| Error::NoRun(run.into())))
    }

    pub fn check(&self, file: Option<&Path>, json: bool) -> Result<u8, Error> {
        let loaded = self.config().and_then(|config| Ok((self.policy(&config, file)?, config)));
        let (level, findings) = match &loaded {
            Ok((policy, config)) => ("warning", policy.warnings(&config.home.real)),
            Err(error) => ("error", vec![error.clone()]),
        };
        for finding in &findings {
            let (place, cause, fix) = finding.parts();
            print(&if json {
                json!({ "level": level, "place": place, "cause": cause, "fix": fix }).to_string()
            } else {
                format!("{level}: {finding}")
            })?;
        }
        if let (Ok((policy, _)), false) = (&loaded, json) {
            print(&format!(
                "The policy is valid: {}, {}.",
                count(policy.written().count(), "rule"),
                count(findings.len(), "warning")
            ))?;
        }
        Ok(loaded.is_err().into())
    }

    pub fn show(&self, json: bool) -> Result<u8, Error> {
        let config = self.config()?;
        let file = self
            .sources()?
            .config
            .map_or("the built-in defaults".into(), |file| file.path.display().to_string());
        print_each(&workbench::effective(&config, &self.policy(&config, None)?, &file), json).map(|()| 0)
    }

    pub fn test(&self, files: &[PathBuf], json: bool) -> Result<u8, Error> {
        let (config, mut files) =
            (self.config()?, files.iter().map(|file| self.caller.cwd.join(file)).collect::<Vec<_>>());
        if files.is_empty() {
            let directory =
                self.sources()?.config.map_or(self.caller.cwd.clone(), |file| file.path.with_file_name(""));
            let entries =
                directory.read_dir().during(directory.display())?.flatten().map(|entry| entry.path());
            files = entries.filter(|path| path.to_string_lossy().ends_with(SCENARIOS)).collect();
            files.sort();
        }
        let mut tested = Vec::new();
        for file in &files {
            let scenarios = Scenarios::read(file)?;
            tested.extend(scenarios.run(
                self.policy(&config, scenarios.policy().as_deref())?,
                &config,
                &self.caller,
            )?);
        }
        if tested.is_empty() {
            return Err(Error::NoScenarios);
        }
        print_each(&tested, json)?;
        let failed = tested.iter().filter(|scenario| !scenario.passed).count();
        say(format_args!("{} passed, {failed} failed", tested.len() - failed));
        Ok((failed > 0).into())
    }

    pub fn replay(&self, run: Option<&str>, file: Option<&Path>, json: bool) -> Result<u8, Error> {
        let (parts, records, own) = (self.run_parts(run)?, self.box_dir()?.records(), self.as_written());
        let (config, sources) = (Arc::new(own.config()?), own.sources()?);
        let configure = |flags: Option<&Overrides>| {
            let flagged = flags.and_then(|flags| {
                Config::load(&sources, &self.caller, flags)
                    .inspect_err(|error| crate::error::notice(&error.summary()))
                    .ok()
            });
            flagged.map_or(config.clone(), Arc::new)
        };
        let replayed = workbench::replay(&parts, &records, own.policy(&config, file)?, configure)?;
        print_each(&replayed.flips, json)?;
        say(format_args!(
            "{} of {} in the run {} would flip",
            replayed.flips.len(),
            count(replayed.decisions, "verdict"),
            parts[0].run
        ));
        Ok(0)
    }

    pub fn learn(&self, run: Option<&str>) -> Result<u8, Error> {
        let parts = self.run_parts(run)?;
        match workbench::learn(&parts, &self.config()?)? {
            text if text.is_empty() => say(format_args!("nothing was denied in the run {}", parts[0].run)),
            text => print(&format!(
                "// From the run {}. Review it before you add it to the policy.\n\n{text}",
                parts[0].run
            ))?,
        }
        Ok(0)
    }
}
