//! Keeps a running box to its files as they are saved.

use std::sync::{Arc, Weak};
use std::time::Duration;

use box_core::config::{Caller, Config, Containment, Overrides, Process, Role, Sources};
use box_core::files::FileRules;
use box_core::paths::Traced;
use box_core::policy::Policy;
use box_core::records::Records;
use box_core::{Actor, EventLog, Fit, LoadError, Reason};
use box_sandbox::Channel;
use parking_lot::Mutex;

use super::Supervisor;
use crate::error::Error;
use crate::protocol::{Event, Sandboxed, Status};

/// An editor may empty a file before it writes it, so a change is taken once it has been seen twice.
const LOOK_EVERY: Duration = Duration::from_millis(200);

/// What a run began with.
pub(super) struct Origin {
    pub sources: Sources,
    pub caller: Caller,
    pub overrides: Overrides,
    pub config: Arc<Config>,
}

/// A running sandbox, as far as edits concern it.
pub(super) struct Member {
    pub origin: Arc<Origin>,
    pub records: Arc<Records>,
    pub role: Role,
    pub process: Process,
    pub program: Option<Traced>,
    pub rules: Arc<FileRules>,
    pub actor: Actor,
    /// To the thread that attends it.
    pub news: Channel,
    pub limits: Option<String>,
    pub fit: Mutex<Fit>,
}

/// The files that the box is running under.
pub(super) struct Loaded {
    pub log: Arc<EventLog>,
    current: Arc<Origin>,
    /// Whether a client has named the configuration, so that its edits need no `box trust`.
    named: bool,
    /// Why the files as they are now are not in force.
    problem: Option<String>,
    members: Vec<Weak<Member>>,
}

impl Origin {
    /// Its configuration under these files. What its flags granted and has since gone is left out.
    fn under(&self, sources: &Sources) -> Result<Arc<Config>, LoadError> {
        if sources.is_configured_as(&self.sources) {
            return Ok(self.config.clone());
        }
        let mut overrides = self.overrides.clone();
        let exists = |path: &std::path::PathBuf| {
            box_core::paths::expand(path, &self.caller.cwd, &self.config.home.real).exists()
        };
        [&mut overrides.read, &mut overrides.write].into_iter().for_each(|paths| paths.retain(exists));
        Config::load(sources, &self.caller, &overrides).map(Arc::new)
    }
}

impl Member {
    /// Applies what can be applied, and pauses the sandbox if that is not enough.
    fn refit(&self, sources: &Sources, policy: &Policy) {
        let Self { origin, role, process, .. } = self;
        let fresh = FileRules::new(
            &origin.config,
            role,
            process,
            policy,
            self.program.as_ref(),
            Arc::default(),
            self.rules.view().annex.clone(),
        );
        let mut fit = self.rules.adapt(&fresh);
        let network = match origin.under(sources) {
            Ok(config) => {
                let others = origin
                    .sources
                    .differences(sources)
                    .map(|keys| Fit::RestartNeeded(format!("{keys} has changed")));
                fit = fit
                    .max(Fit::of_table(&origin.config, &config, role, process))
                    .max(others.unwrap_or_default());
                config.network_for(role, config.process(role).unwrap_or(process))
            }
            Err(error) => {
                fit =
                    Fit::Paused(format!("the configuration does not load for this run: {}", error.summary()));
                (*self.actor.network()).clone()
            }
        };
        let paused = if let Fit::Paused(why) = &fit {
            Some(Reason::new("paused", format!("This run is paused: {why}.")))
        } else {
            None
        };
        // The sandbox is stopped first, or what it is in the middle of would be refused.
        if std::mem::replace(&mut *self.fit.lock(), fit.clone()) != fit {
            self.tell(&Event::Refitted(fit));
        }
        self.actor.revise(network, paused);
    }

    /// A sandbox that is not listening has ended.
    fn tell(&self, event: &Event) {
        let _ = self.news.send(event, &[]);
    }
}

impl Loaded {
    pub fn open(origin: &Arc<Origin>, named: bool) -> Result<(Self, Vec<String>), Error> {
        let policy = origin.config.load_policy(&origin.sources)?;
        let mut notices = alarms(&policy);
        let (log, gaps) = EventLog::open(policy, &origin.config)?;
        notices.extend(gaps);
        Ok((
            Self { log: log.into(), current: origin.clone(), named, problem: None, members: Vec::new() },
            notices,
        ))
    }

    /// For a further client, whose files may be newer.
    pub fn join(&mut self, origin: &Arc<Origin>, named: bool) -> Result<Vec<String>, Error> {
        let path = |sources: &Sources| sources.config.as_ref().map(|file| file.path.clone());
        match path(&self.current.sources) {
            running if running == path(&origin.sources) => {}
            None => return Err(Error::OtherSources("the built-in defaults".into())),
            Some(path) => {
                return Err(Error::OtherSources(format!("another configuration, {}", path.display())));
            }
        }
        // Such a client would be under the forbids and permits of the others, with files that nobody has accepted.
        self.check_trust(&origin.sources)?;
        self.named |= named;
        // What it read may have been caught half saved, or be out of date by now.
        if origin.sources != self.current.sources && self.read().is_ok_and(|now| now == origin.sources) {
            return self.adopt(origin.clone());
        }
        Ok(Vec::new())
    }

    fn read(&self) -> Result<Sources, String> {
        let Origin { sources, caller, .. } = &*self.current;
        let path = sources.config.as_ref().map(|file| &*file.path);
        crate::trust::read(path, self.named, caller).map_err(|error| error.to_string())
    }

    /// An edit that nobody has accepted must not loosen what runs under files that were.
    fn check_trust(&self, sources: &Sources) -> Result<(), Error> {
        let lost = sources.config.as_ref().filter(|_| sources.untrusted && !self.current.sources.untrusted);
        lost.map_or(Ok(()), |file| Err(Error::Untrusted(file.path.clone())))
    }

    fn members(&self) -> impl Iterator<Item = Arc<Member>> {
        self.members.iter().filter_map(Weak::upgrade)
    }

    /// Takes in a sandbox that is about to start, which was built for `policy`.
    pub fn enrol(&mut self, member: &Arc<Member>, policy: &Arc<Policy>) {
        self.members.retain(|member| member.strong_count() > 0);
        self.members.push(Arc::downgrade(member));
        let now = self.log.policy();
        if member.origin.sources != self.current.sources || !Arc::ptr_eq(policy, &now) {
            member.refit(&self.current.sources, &now);
        }
    }

    fn adopt(&mut self, next: Arc<Origin>) -> Result<Vec<String>, Error> {
        let policy = next.config.load_policy(&next.sources)?;
        let mut notices = alarms(&policy);
        // Before the policy itself, so that no sandbox is ever under rules that it could get around.
        self.members().for_each(|member| member.refit(&next.sources, &policy));
        let gaps = self.log.reload(policy, &next.config).inspect_err(|_| {
            self.members().for_each(|member| member.refit(&self.current.sources, &self.log.policy()));
        })?;
        notices.extend(gaps);
        let file = next
            .sources
            .policy
            .as_ref()
            .filter(|_| next.sources.config == self.current.sources.config)
            .or(next.sources.config.as_ref());
        let mut runs: Vec<_> = self.members().collect();
        runs.sort_by(|a, b| a.records.run().cmp(b.records.run()));
        runs.dedup_by(|a, b| Arc::ptr_eq(&a.records, &b.records));
        for member in runs {
            // If it cannot be written, the run's next action is denied and says so.
            let _ = file.map(|file| member.records.control("policy:reload", &file.path));
            notices.iter().for_each(|notice| member.tell(&Event::Remark(notice.clone())));
        }
        (self.current, self.problem) = (next, None);
        Ok(notices)
    }

    /// For files that have stayed the same from one look to the next.
    fn consider(&mut self, sources: Result<Sources, String>) {
        let attempt = |sources: Sources| {
            let Origin { caller, overrides, config, .. } = &*self.current;
            if sources == self.current.sources {
                return Ok(());
            }
            self.check_trust(&sources)?;
            let next = Origin {
                config: self.current.under(&sources)?,
                sources,
                caller: caller.clone(),
                overrides: overrides.clone(),
            };
            if next.config.box_dir != config.box_dir {
                return Err(Error::OtherBox);
            }
            self.adopt(next.into()).map(drop)
        };
        let problem =
            sources.and_then(|sources| { attempt }(sources).map_err(|error| error.to_string())).err();
        if let Some(problem) = problem.as_ref().filter(|_| problem != self.problem) {
            let remark = Event::Remark(format!(
                "the old rules stay in force: {}",
                problem.lines().next().unwrap_or_default()
            ));
            self.members().for_each(|member| member.tell(&remark));
        }
        self.problem = problem;
    }

    pub fn status(&self) -> Status {
        let Origin { sources, config, .. } = &*self.current;
        let (policy, (fault, notices)) = (self.log.policy(), self.log.health(config));
        let describe = |member: Arc<Member>| Sandboxed {
            run: member.records.run().into(),
            source: member.role.to_string(),
            reads_mediated: member.rules.mediates(box_core::FileOperation::ReadContent),
            containment: if member.rules.view().annex.is_some() {
                Containment::Landlock
            } else {
                Containment::Namespaces
            },
            limits: member.limits.clone(),
            fit: member.fit.lock().clone(),
        };
        Status {
            running: true,
            config: sources.config.as_ref().map(|file| file.path.clone()),
            policy: sources.policy.as_ref().map(|file| file.path.clone()),
            rules: policy.written().map(|(id, ..)| id.into()).collect(),
            enforced: !policy.log_only,
            network: config.network_for(&Role::Agent, &Process::default()).to_string(),
            error: self.problem.clone(),
            fault,
            notices,
            sandboxes: self.members().map(describe).collect(),
        }
    }
}

fn alarms(policy: &Policy) -> Vec<String> {
    let unenforced = policy
        .log_only
        .then(|| "the policy is `log_only`: its denials are recorded, and not enforced".into());
    policy.alarms().iter().map(LoadError::summary).chain(unenforced).collect()
}

impl Supervisor {
    /// Never returns.
    pub(super) fn watch(&self) {
        let (mut seen, mut considered) = (None, None);
        loop {
            std::thread::sleep(LOOK_EVERY);
            let Some(loaded) = &mut *self.loaded.lock() else { continue };
            let now = Some(loaded.read());
            if now == seen && now != considered {
                now.iter().for_each(|sources| loaded.consider(sources.clone()));
                considered = now.clone();
            }
            seen = now;
        }
    }
}
