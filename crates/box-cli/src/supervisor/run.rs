//! One run: the agent's sandbox, and those that it asks for.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use box_core::EventLog;
use box_core::config::{Caller, Config, Role};
use box_core::launch::is_general_purpose;
use box_core::records::Records;
use box_sandbox::{Channel, Sandbox, Starting};

use super::workload::Task;
use super::{Supervisor, failure, receive, thread, three_streams};
use crate::error::Error;
use crate::protocol::{Event, Job, Start};

/// How many sandboxes an agent can have asked for at once.
const MAX_REQUESTS: usize = 128;

pub(super) struct Run<'a> {
    pub supervisor: &'a Supervisor,
    pub config: Config,
    pub caller: Caller,
    pub log: Arc<EventLog>,
    pub records: Arc<Records>,
}

fn alias_of(command: &[String]) -> Option<&str> {
    Path::new(command.first()?).file_name()?.to_str().filter(|name| *name != "box")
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
        let words: Vec<OsString> = match &start.job {
            Job::Agent(args) => agent.command.iter().map(Into::into).chain(args.iter().cloned()).collect(),
            Job::Command(command) => command.clone(),
            Job::Server(_) | Job::Alias { .. } => return self.start_table(starting, start, streams, client),
        };
        let mut aliases: Vec<_> =
            self.config.mcp.values().filter_map(|table| alias_of(&table.command)).map(String::from).collect();
        aliases.sort();
        aliases.dedup();
        let task =
            Task { role: Role::Agent, process: agent, words, cwd: self.config.workspace.clone(), aliases };
        let workload = self.launch(starting, task, start, streams)?;

        let ended = std::thread::scope(|scope| {
            let mut open = Vec::<std::sync::Weak<Channel>>::new();
            let ended = workload.attend(client, |request| {
                open.retain(|channel| channel.strong_count() > 0);
                if open.len() == MAX_REQUESTS {
                    return drop(request.send(&failure(Error::TooManyRequests(MAX_REQUESTS)), &[]));
                }
                let request = Arc::new(request);
                open.push(Arc::downgrade(&request));
                let answer = move || drop(request.send(&self.answer(&request).unwrap_or_else(failure), &[]));
                if let Err(error) = thread().spawn_scoped(scope, answer) {
                    tracing::error!("cannot serve the agent's request: {error}");
                }
            });
            open.iter().filter_map(std::sync::Weak::upgrade).for_each(|request| request.shut_down());
            ended
        });
        *leftovers = Some(workload.into_sandbox());
        ended
    }

    /// Serves a request from inside the agent's sandbox, which can start only what a table names.
    fn answer(&self, client: &Channel) -> Result<Event, Error> {
        let (start, streams) = receive::<Start>(client)?;
        match self.table_for(&start.job)? {
            Some(_) => self.start_table(Starting::new()?, &start, three_streams(streams)?, client),
            None => Ok(Event::NotATable),
        }
    }

    fn start_table(
        &self,
        starting: Starting,
        start: &Start,
        streams: [OwnedFd; 3],
        client: &Channel,
    ) -> Result<Event, Error> {
        match self.table_for(&start.job)? {
            Some(name) => self.serve_mcp(starting, name, start, streams, client),
            None => Ok(Event::NotATable),
        }
    }

    fn table_for<'a>(&'a self, job: &'a Job) -> Result<Option<&'a str>, Error> {
        let servers = &self.config.mcp;
        let unknown =
            |name: &String| Error::NoServer { name: name.clone(), known: servers.keys().cloned().collect() };
        match job {
            Job::Server(name) if servers.contains_key(name) => Ok(Some(name)),
            Job::Server(name) => Err(unknown(name)),
            Job::Alias { name, args } => {
                let candidates: Vec<_> =
                    servers.iter().filter(|(_, table)| alias_of(&table.command) == Some(name)).collect();
                let exact = candidates
                    .iter()
                    .find(|(_, table)| table.command[1..].iter().map(std::ffi::OsStr::new).eq(args));
                match (exact, &candidates[..]) {
                    (Some((server, _)), _) => Ok(Some(server)),
                    (None, _) if is_general_purpose(name) => Ok(None),
                    // The table's own arguments are used, whatever the agent passed.
                    (None, [(server, _)]) => Ok(Some(server)),
                    (None, _) => Err(unknown(name)),
                }
            }
            Job::Agent(_) | Job::Command(_) => Err(Error::Inside),
        }
    }
}
