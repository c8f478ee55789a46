//! Wires one sandbox to the log and to a gateway, and attends it for its client.

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use box_core::annex::Annex;
use box_core::config::{Containment, Process, Remote, Role, search};
use box_core::files::FileRules;
use box_core::launch::is_general_purpose;
use box_core::paths::{BOX_MOUNT, Traced};
use box_core::workbench::Player;
use box_core::{Actor, Fit};
use box_gateway::{Credentials, Gateway};
use box_mcp_broker::{Pins, Server, Transport};
use box_sandbox::{Anchors, Channel, Control, Program, Report, Sandbox, Setup, Starting, init};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tokio::task::JoinHandle;

use super::environment;
use super::reload::Member;
use super::run::Run;
use crate::error::{During, Error};
use crate::protocol::{Event, Start};

/// What one sandbox is for.
pub(super) struct Task<'a> {
    pub role: Role,
    pub process: &'a Process,
    pub words: Vec<OsString>,
    pub cwd: PathBuf,
    pub aliases: Vec<String>,
    /// Variables with real secrets, which only a server's own table can ask for.
    pub secrets: Vec<(String, String)>,
}

pub(super) struct Workload {
    sandbox: Sandbox,
    member: Arc<Member>,
    /// What edits of the box's files mean for it.
    news: Channel,
    program: String,
    /// Only the agent's is kept open.
    requests: Option<UnixListener>,
    terminal: Option<OwnedFd>,
    _gateway: Serving,
}

struct Serving(JoinHandle<std::io::Result<()>>);

impl Drop for Serving {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Run<'_> {
    pub(super) fn launch(
        &self,
        starting: Starting,
        task: Task,
        start: &Start,
        streams: [OwnedFd; 3],
    ) -> Result<Workload, Error> {
        let (config, source) = (self.config, task.role.to_string());
        let credentials = self.secrets.for_sandbox(&source)?;
        let args: Vec<_> = task.words.iter().map(|word| credentials.conceal(word.clone())).collect();
        let name = args.first().ok_or(Error::NoCommand)?.clone();
        let shown = name.to_string_lossy().into_owned();
        let annex = (self.containment == Containment::Landlock).then(Annex::new).transpose();
        let annex = annex.during("cannot name the sandbox's directory")?;
        let path = self
            .find_program(&name, &task, annex.as_ref())
            .ok_or(Error::NotStarted { program: shown.clone(), errno: Errno::ENOENT })?;
        let executable = |program: &Traced| {
            nix::unistd::access(&program.real, nix::unistd::AccessFlags::X_OK).is_ok()
                && program.real.is_file()
        };
        let on_host = Traced::new(&path).ok().filter(executable);
        let (policy, network) = (self.log.policy(), config.network_for(&task.role, task.process));
        let rules = Arc::new(FileRules::new(
            config,
            &task.role,
            task.process,
            &policy,
            on_host.as_ref(),
            self.committed.clone(),
            annex,
        ));
        let actor =
            Actor::new(self.log.clone(), self.records.clone(), source, network, Some(self.asker.clone()));
        let (news, teller) = Channel::pair().during("cannot create a channel")?;
        let member = Arc::new(Member {
            origin: self.origin.clone(),
            records: self.records.clone(),
            role: task.role.clone(),
            process: task.process.clone(),
            program: on_host,
            rules: rules.clone(),
            actor: actor.clone(),
            news: teller,
            limits: self.warden.describe(),
            fit: Default::default(),
        });
        self.supervisor.loaded.lock().iter_mut().for_each(|loaded| loaded.enrol(&member, &policy));

        let user = environment::user_name(self.caller);
        let env = environment::compose(self.caller, &task, &user, &credentials, rules.view());
        let gateway = self.gateway(&actor, credentials)?;
        let box_gateway::Anchors { pem, jks } = gateway.anchors();
        let steering = gateway.clone();
        let (hand_over, handed) = gateway.clone().serve_handed();
        let setup = Setup {
            rules,
            actor,
            journal: self.journal.clone(),
            program: Program {
                path: path.into(),
                args,
                env,
                cwd: task.cwd.into(),
                user,
                inheritance: start.inheritance.clone(),
                foreground: start.foreground,
            },
            streams,
            anchors: Anchors { pem, jks },
            aliases: task.aliases,
            fixtures: self.supervisor.fixtures.clone(),
            steer: Box::new(move |destination, program| steering.steer(destination, program)),
            hand_over: Box::new(hand_over),
        };
        let (sandbox, endpoints) = starting.start(setup, &self.warden)?;
        let runtime = self.supervisor.runtime()?;
        let serving = match endpoints.network {
            Some((resolver, listener)) => runtime.spawn(gateway.serve(resolver, listener)),
            None => runtime.spawn(handed),
        };
        Ok(Workload {
            sandbox,
            member,
            news,
            program: shown,
            requests: (task.role == Role::Agent).then_some(endpoints.requests),
            terminal: endpoints.terminal,
            _gateway: Serving(serving),
        })
    }

    pub(super) fn gateway(&self, actor: &Actor, credentials: Credentials) -> Result<Arc<Gateway>, Error> {
        let box_dir = &self.supervisor.box_dir;
        let brokered = |remote: &Remote| {
            let pins = Pins::new(&box_dir.pins(), &remote.name);
            (
                remote.clone(),
                Server::new(actor.clone(), &remote.name, Transport::Http, remote.timeout, pins).into_broker(),
            )
        };
        let servers = self.config.remotes.iter().map(brokered).collect();
        Ok(Gateway::new(
            actor.clone(),
            credentials,
            servers,
            self.telemetry.clone(),
            self.caller,
            box_dir.private(),
        )?)
    }

    fn find_program(&self, name: &OsStr, task: &Task, annex: Option<&Annex>) -> Option<PathBuf> {
        if let Some((path, _)) = &task.process.program {
            return Some(path.clone());
        }
        if name.as_encoded_bytes().contains(&b'/') {
            return Some(self.caller.cwd.join(name).components().collect());
        }
        let stands_for_table = |alias: &String| name == alias.as_str() && !is_general_purpose(alias);
        if name == "box" || task.aliases.iter().any(stands_for_table) {
            let alias = Path::new(BOX_MOUNT).join(init::ALIASES).join(name);
            return Some(annex.map(|annex| annex.place(&alias)).unwrap_or(alias));
        }
        let search_path = task.process.env.get("PATH").map_or(self.caller.search_path(), OsStr::new);
        // The supervisor's own working directory is the root.
        let directories = std::env::split_paths(search_path).map(|directory| task.cwd.join(directory));
        search(name, &std::env::join_paths(directories).ok()?).next()
    }
}

impl Workload {
    /// Passes controls one way and reports the other, until the workload or the client ends.
    pub fn attend(&self, client: &Channel, mut on_request: impl FnMut(Channel)) -> Result<Event, Error> {
        let ended = self.converse(client, &mut on_request);
        if matches!(ended, Err(Error::RunEnded | Error::Io { .. })) {
            self.kill();
        }
        ended
    }

    fn converse(&self, client: &Channel, on_request: &mut impl FnMut(Channel)) -> Result<Event, Error> {
        let terminal: Vec<_> = self.terminal.iter().map(AsFd::as_fd).collect();
        client.send(&Event::Started, &terminal).map_err(|_| Error::RunEnded)?;
        let mut paused = false;
        loop {
            let sources = [self.sandbox.as_fd(), client.as_fd(), self.news.as_fd()]
                .into_iter()
                .chain(self.requests.iter().map(AsFd::as_fd));
            let mut sources: Vec<_> = sources.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
            match poll(&mut sources, PollTimeout::NONE) {
                Err(Errno::EINTR) => continue,
                polled => polled.during("cannot wait for the sandbox")?,
            };
            let ready = |index: usize| sources.get(index).is_some_and(|source| source.any().unwrap_or(true));
            if ready(0) {
                match self.sandbox.report().ok_or(Error::RunEnded)? {
                    Report::Stopped { .. } if paused => {}
                    Report::Stopped { signal } => {
                        client.send(&Event::Stopped { signal }, &[]).map_err(|_| Error::RunEnded)?
                    }
                    Report::Exited { status } => return Ok(Event::Exited { status: status as u8 }),
                    Report::NotStarted { errno } => {
                        return Err(Error::NotStarted {
                            program: self.program.clone(),
                            errno: Errno::from_raw(errno),
                        });
                    }
                }
            }
            if ready(1) {
                let (control, _) = client.receive().ok().flatten().ok_or(Error::RunEnded)?;
                // If the sandbox has just ended, its report is next.
                let _ = (!paused).then(|| self.sandbox.control(control));
            }
            if let Some(Ok(Some((event, _)))) = ready(2).then(|| self.news.receive()) {
                if let Event::Refitted(fit) = &event
                    && paused != matches!(fit, Fit::Paused(_))
                {
                    paused = !paused;
                    let _ = self.sandbox.control(Control::Pause(paused));
                }
                client.send(&event, &[]).map_err(|_| Error::RunEnded)?;
            }
            if let Some(requests) = self.requests.as_ref().filter(|_| ready(3))
                && let Ok((stream, _)) = requests.accept()
            {
                on_request(Channel::new(stream));
            }
        }
    }

    pub fn player(&self) -> Player {
        Player { actor: self.member.actor.clone(), rules: self.member.rules.clone() }
    }

    pub fn kill(&self) {
        self.sandbox.kill();
    }

    pub fn sandbox(&self) -> &Sandbox {
        &self.sandbox
    }

    pub fn into_sandbox(self) -> Sandbox {
        self.sandbox
    }
}
