//! One run: the agent's sandbox, and those that it asks for.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

use box_core::EventLog;
use box_core::approvals::Asker;
use box_core::config::{Caller, Config, Containment, Role};
use box_core::protect::Committed;
use box_core::records::Records;
use box_core::tracked::TrackedSecrets;
use box_core::undo::Journal;
use box_gateway::{Secrets, Telemetry};
use box_sandbox::{Channel, Sandbox, Starting, Warden};

use parking_lot::Mutex;

use super::browser::Callbacks;
use super::reload::Origin;
use super::workload::{Task, Workload};
use super::{Supervisor, answer, failure, receive, tables, thread, three_streams};
use crate::error::Error;
use crate::protocol::{Event, Job, Start};

/// How many sandboxes an agent can have asked for at once.
const MAX_REQUESTS: usize = 128;

pub(super) struct Run<'a> {
    pub supervisor: &'a Supervisor,
    pub containment: Containment,
    pub warden: Warden,
    pub telemetry: Option<Arc<Telemetry>>,
    pub origin: &'a Arc<Origin>,
    pub config: &'a Config,
    pub caller: &'a Caller,
    pub secrets: Secrets,
    pub log: &'a Arc<EventLog>,
    pub records: Arc<Records>,
    pub asker: Arc<Asker>,
    pub committed: Arc<Committed>,
    pub journal: Arc<Journal>,
    pub callbacks: Mutex<Callbacks>,
}

impl Run<'_> {
    /// Runs what a client outside asked for, and returns its last event.
    pub fn execute(
        &self,
        starting: Starting,
        start: &Start,
        streams: [OwnedFd; 3],
        client: &Channel,
        leftovers: &mut Option<Sandbox>,
    ) -> Result<Event, Error> {
        let agent = &self.config.agent;
        let mut words: Vec<OsString> = match &start.job {
            Job::Agent(args) => {
                // With no command at all, a preset's own program is meant.
                let lacks_one = agent.command.is_empty()
                    && args.first().is_none_or(|first| first.as_encoded_bytes().starts_with(b"-"));
                let implied = self
                    .config
                    .harnesses
                    .iter()
                    .map(|own| own.program)
                    .find(|own| lacks_one && !own.is_empty());
                implied
                    .into_iter()
                    .chain(agent.command.iter().map(String::as_str))
                    .map(Into::into)
                    .chain(args.iter().cloned())
                    .collect()
            }
            Job::Command(command) => command.clone(),
            Job::Step(command) => {
                let _ = client.send(&Event::Recorded(self.records.run().into()), &[]);
                command.clone()
            }
            Job::Schema(directory) => return self.write_schemas(directory, start, &streams, client),
            Job::Server(_) | Job::AdHocServer | Job::Alias { .. } | Job::Why(_) | Job::Open(_) => {
                let task = tables::task_for(self.config, &start.job)?.ok_or(Error::NoCommand)?;
                return self.start_table(starting, task, start, streams, client);
            }
        };
        let program = words.first().map(PathBuf::from).unwrap_or_default();
        if let Some(harness) = self.config.harnesses.iter().find(|own| program.ends_with(own.program)) {
            for word in words.iter_mut().skip(1) {
                word.to_str()
                    .and_then(|own| harness.words.get(own))
                    .into_iter()
                    .for_each(|other| *word = other.into());
            }
        }
        let aliases = tables::aliases(self.config);
        let task = Task {
            role: Role::Agent,
            process: agent,
            words,
            cwd: self.config.workspace.clone(),
            aliases,
            secrets: Vec::new(),
        };
        self.config.furnish().into_iter().for_each(|notice| drop(client.send(&Event::Notice(notice), &[])));
        let mut ports = self.publish(client)?;
        let workload = self.launch(starting, task, start, streams)?;
        ports.serve(workload.sandbox())?;

        // Beside the run, so that a large repository delays neither its start nor its end.
        let tracked =
            TrackedSecrets::new(&self.config.workspace, &workload.player().rules).and_then(|search| {
                let (rules, policy, quick) = (workload.player().rules, self.log.policy(), search.is_quick());
                Some((thread().spawn(move || search.find(&rules, &policy)).ok()?, quick))
            });

        let ended = std::thread::scope(|scope| {
            let mut open = Vec::<std::sync::Weak<Channel>>::new();
            let ended = workload.attend(client, |request| {
                open.retain(|channel| channel.strong_count() > 0);
                if open.len() == MAX_REQUESTS {
                    return drop(request.send(&failure(Error::TooManyRequests(MAX_REQUESTS)), &[]));
                }
                let request = Arc::new(request);
                open.push(Arc::downgrade(&request));
                let workload = &workload;
                let answer =
                    move || drop(request.send(&self.answer(&request, workload).unwrap_or_else(failure), &[]));
                if let Err(error) = thread().spawn_scoped(scope, answer) {
                    tracing::error!("cannot serve the agent's request: {error}");
                }
            });
            open.iter().filter_map(std::sync::Weak::upgrade).for_each(|request| request.shut_down());
            ended
        });
        drop(ports);
        if let Some((search, quick)) = tracked
            && (quick || search.is_finished())
            && let Ok(Some(notice)) = search.join()
        {
            let _ = client.send(&Event::Notice(notice), &[]);
        }
        *leftovers = Some(workload.into_sandbox());
        ended
    }

    /// Serves a request from inside the agent's sandbox, which can ask why, have a page opened, and start only what a table names.
    fn answer(&self, client: &Channel, agent: &Workload) -> Result<Event, Error> {
        let (start, streams) = receive::<Start>(client)?;
        if let Job::Why(question) = &start.job {
            return answer(question.answer(
                |_| agent.player(),
                &self.supervisor.box_dir.records(),
                Some(self.records.run()),
            )?);
        }
        if let Job::Open(url) = &start.job {
            return answer(self.open_page(url, agent, client)?);
        }
        match tables::task_for(self.config, &start.job)? {
            Some(task) => self.start_table(
                Starting::new(self.containment)?,
                task,
                &start,
                three_streams(streams)?,
                client,
            ),
            None => Ok(Event::NotATable),
        }
    }

    fn start_table(
        &self,
        starting: Starting,
        task: Task,
        start: &Start,
        streams: [OwnedFd; 3],
        client: &Channel,
    ) -> Result<Event, Error> {
        match task.role.clone() {
            Role::Server(name) => self.serve_mcp(starting, &name, start, streams, client),
            _ => self.launch(starting, task, start, streams)?.attend(client, drop),
        }
    }
}
