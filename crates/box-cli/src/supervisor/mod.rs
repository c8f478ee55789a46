//! The one process of a box that holds its log, starts its sandboxes and serves their gateways.
//!
//! The first client starts it, and it ends with the last.

mod browser;
mod containment;
mod ending;
mod environment;
mod package;
mod publish;
mod reload;
mod run;
mod schema;
mod server;
mod streams;
mod tables;
mod terminal_mode;
mod workload;

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use box_core::EventLog;
use box_core::approvals::{self, Asker};
use box_core::config::Config;
use box_core::policy::thread;
use box_core::records::{Records, files};
use box_core::undo::{Journal, Store};
use box_core::workbench::Player;
use box_gateway::{Secrets, Telemetry};
use box_sandbox::{Channel, Fixtures, Starting, Warden};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use parking_lot::Mutex;
use tokio::runtime::Runtime;

pub use self::browser::OPENER;
use self::reload::{Loaded, Origin};
use self::run::Run;
use self::terminal_mode::TerminalMode;
use crate::box_dir::{BoxDir, RunDir};
use crate::error::{During, Error};
use crate::protocol::{Errand, Event, Opening, Start, VERSION};

/// The log of the supervisor's own troubles is started afresh once it is larger than this.
const MAX_LOG_BYTES: u64 = 1 << 20;

struct Supervisor {
    box_dir: BoxDir,
    run_dir: RunDir,
    /// `None` once the last has left.
    clients: Mutex<Option<usize>>,
    loaded: Mutex<Option<Loaded>>,
    /// The sandbox that was begun for a client that only holds the box. The next run gets it.
    spare: Mutex<Option<Starting>>,
    fixtures: Arc<Fixtures>,
    /// The ports of the host that its runs have published.
    published: Mutex<Vec<u16>>,
    runtime: OnceLock<std::io::Result<Runtime>>,
}

/// What is seen to after a run, which its client need not wait for.
#[derive(Default)]
struct Leftovers {
    sandbox: Option<box_sandbox::Sandbox>,
    log_size: Option<u64>,
}

/// `run_dir` must be locked, and `listener` have a connection waiting.
pub fn spawn(box_dir: BoxDir, run_dir: RunDir, listener: UnixListener) -> Result<(), Error> {
    let path = box_dir.supervisor_log();
    let log = File::options().create(true).append(true).open(&path).during(path.display())?;
    if log.metadata().is_ok_and(|log| log.len() > MAX_LOG_BYTES) {
        log.set_len(0).during(path.display())?;
    }
    let main = |(run_dir, listener): (RunDir, UnixListener)| {
        // Reporting that the log cannot be written, as on a full disk, would panic.
        tracing_subscriber::fmt().with_writer(std::io::stderr).log_internal_errors(false).init();
        let supervisor = Supervisor {
            box_dir,
            run_dir,
            clients: Mutex::new(Some(0)),
            loaded: Mutex::default(),
            spare: Mutex::default(),
            fixtures: Arc::default(),
            published: Mutex::default(),
            runtime: OnceLock::new(),
        };
        supervisor.accept(&listener);
    };
    box_sandbox::process::spawn_daemon(
        (run_dir, listener),
        |(dir, listener)| vec![dir.0.as_fd(), listener.as_fd()],
        log.as_fd(),
        main,
    )
    .during("cannot start the supervisor")
}

fn failure(error: Error) -> Event {
    Event::Failed { message: error.to_string(), status: error.status() }
}

fn answer(value: impl serde::Serialize) -> Result<Event, Error> {
    serde_json::to_value(value).map(Event::Answer).during("cannot write the answer")
}

/// Also whether its file was named.
fn origin_of(Opening { sources, caller, overrides, named }: Opening) -> Result<(Arc<Origin>, bool), Error> {
    let config = Config::load(&sources, &caller, &overrides)?.into();
    Ok((Origin { sources, caller, overrides, config }.into(), named))
}

fn three_streams(descriptors: Vec<OwnedFd>) -> Result<[OwnedFd; 3], Error> {
    descriptors.try_into().map_err(|_| nix::errno::Errno::EBADF).during("the client's streams did not arrive")
}

impl Supervisor {
    fn accept(&self, listener: &UnixListener) {
        std::thread::scope(|scope| {
            let mut watching = false;
            for stream in listener.incoming() {
                let Ok(stream) = stream else {
                    std::thread::sleep(Duration::from_millis(10));
                    continue;
                };
                let mut clients = self.clients.lock();
                let Some(count) = clients.as_mut().filter(|_| is_own_user(&stream)) else { continue };
                match thread().spawn_scoped(scope, || self.serve(&Channel::new(stream))) {
                    Ok(_) => *count += 1,
                    Err(_) if *count == 0 => std::process::exit(1),
                    Err(error) => tracing::error!("cannot serve a client: {error}"),
                }
                watching = watching || thread().spawn_scoped(scope, || self.watch()).is_ok();
            }
        });
    }

    fn serve(&self, client: &Channel) {
        let mut leftovers = Leftovers::default();
        let last_event = self.attend(client, &mut leftovers).unwrap_or_else(failure);
        // Leave before the client hears, or the command after it could join a box that has no run
        // but still holds the old files.
        let last_client = self.leave();
        if last_client {
            if let Some(loaded) = self.loaded.lock().take() {
                loaded.log.close();
            }
            let _ = self.run_dir.0.unlock();
        }
        let _ = client.send(&last_event, &[]);
        drop(leftovers.sandbox);
        if let Some(limit) = leftovers.log_size {
            files::rotate(&self.box_dir.records(), limit);
            self.undo_store().forget_old_runs();
        }
        if last_client {
            std::process::exit(0);
        }
    }

    /// True for the last client, after which no other is accepted.
    fn leave(&self) -> bool {
        let mut clients = self.clients.lock();
        *clients = clients.map(|count| count - 1).filter(|&count| count > 0);
        if clients.is_none() {
            let _ = std::fs::remove_file(self.run_dir.socket());
        }
        clients.is_none()
    }

    fn attend(&self, client: &Channel, leftovers: &mut Leftovers) -> Result<Event, Error> {
        let (version, _) = receive::<String>(client)?;
        if version != VERSION {
            return Err(Error::OtherVersion { running: VERSION, ours: version });
        }
        match receive(client)? {
            (Errand::Run(opening, start), streams) => self.run(*opening, &start, streams, client, leftovers),
            (Errand::Hold(opening), _) => {
                let origin = origin_of(*opening)?;
                *self.spare.lock() = containment::begin(origin.0.config.containment, None).ok();
                self.join(&origin, |notice| drop(client.send(&Event::Notice(notice), &[])))?;
                client.send(&Event::Accepted, &[]).during("the client has gone")?;
                answer(client.receive::<()>().is_ok())
            }
            (Errand::Status, _) => {
                answer(self.loaded.lock().as_ref().map(Loaded::status).unwrap_or_default())
            }
            (Errand::Pending { run, limit }, _) => answer(
                self.log()
                    .as_deref()
                    .and_then(EventLog::desk)
                    .map(|desk| desk.pending(run.as_deref(), limit))
                    .unwrap_or_default(),
            ),
            (Errand::Answer(id, given), _) => {
                let log = self.log();
                let desk = log
                    .as_deref()
                    .and_then(EventLog::desk)
                    .ok_or_else(|| approvals::Error::NotPending(id.clone()))?;
                answer(desk.answer(&id, given)?)
            }
            (Errand::Reset, _) => {
                let loaded = self.loaded.lock();
                answer(loaded.as_ref().map_or_else(
                    || EventLog::reset_at(&self.box_dir.private()),
                    |loaded| loaded.log.reset(),
                )?)
            }
            (Errand::Ask(opening, question), _) => {
                let origin = origin_of(*opening)?;
                let log = self.join(&origin, drop)?;
                let player = |source: &str| Player::new(&log, &origin.0.config, source, "");
                answer(question.answer(player, &self.box_dir.records(), None)?)
            }
        }
    }

    fn run(
        &self,
        opening: Opening,
        start: &Start,
        streams: Vec<OwnedFd>,
        client: &Channel,
        leftovers: &mut Leftovers,
    ) -> Result<Event, Error> {
        client.send(&Event::Accepted, &[]).during("the client has gone")?;
        let tell = |notice| drop(client.send(&Event::Notice(notice), &[]));
        let named = origin_of(opening)?;
        let origin = &named.0;
        let Origin { config, caller, overrides, .. } = &**origin;
        let begun = containment::begin(config.containment, self.spare.lock().take())?;
        let (log, settled) = std::thread::scope(|scope| {
            let settling = std::thread::Builder::new()
                .spawn_scoped(scope, || containment::settle(config.containment, begun));
            let settling = settling.during("cannot start a thread")?;
            let log = self.join(&named, tell)?;
            Ok::<_, Error>((log, settling.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))))
        })?;
        let (log, (starting, fallback)) = (&log, settled?);
        fallback.into_iter().for_each(tell);
        let secrets = Secrets::new(&config.routes, caller, config.untrusted(&log.policy(), caller)?);
        let records = Arc::new(Records::create(&self.box_dir.records(), config.log_size)?);
        records.flags(overrides, &caller.cwd)?;
        leftovers.log_size = Some(config.log_size);
        let asker = self.asker(origin, &secrets, &records, start.attended.then_some(client))?.into();
        let telemetry =
            Telemetry::start(config, &secrets, caller, log, records.run(), self.runtime()?.handle())?;
        let run = Run {
            supervisor: self,
            containment: starting.containment(),
            warden: Warden::new(config.limits),
            telemetry,
            origin,
            config,
            caller,
            secrets,
            log,
            journal: Journal::new(&self.undo_store(), records.run(), config.undo_size).into(),
            records,
            asker,
            committed: Arc::default(),
            callbacks: Mutex::default(),
        };
        let mode = TerminalMode::of(&streams);
        let streams = three_streams(streams)?;
        let execute = || run.execute(starting, start, streams, client, &mut leftovers.sandbox);
        let (ended, reached) = run.warden.over(execute).during("cannot watch the limits")?;
        if matches!(ended, Err(Error::RunEnded)) {
            mode.into_iter().filter(|_| reached.is_none()).for_each(TerminalMode::restore);
            // Its processes are still dying, and the journal must see what they have left.
            leftovers.sandbox = None;
        }
        let ended = reached.map_or(ended, |limits| Err(Error::Limit(limits)));
        log.desk().into_iter().for_each(|desk| desk.shelves.forget(Some(run.records.run())));
        let status = match &ended {
            Ok(Event::Exited { status }) => Some(*status),
            Ok(_) | Err(Error::RunEnded) => None,
            Err(error) => Some(error.status()),
        };
        if let Err(error) = run.records.end(status.map(i32::from), reached.map(|limits| limits.to_string())) {
            tracing::error!("{error}");
        }
        run.conclude(start.is_narrated(), client);
        run.telemetry.iter().flat_map(|own| own.finish()).for_each(tell);
        ended
    }

    /// Loads the policy and the history for the first client, and a later one's files if they are newer.
    fn join(
        &self,
        (origin, named): &(Arc<Origin>, bool),
        tell: impl Fn(String),
    ) -> Result<Arc<EventLog>, Error> {
        let mut loaded = self.loaded.lock();
        let (notices, loaded) = match &mut *loaded {
            Some(loaded) => (loaded.join(origin, *named)?, loaded),
            none => Loaded::open(origin, *named).map(|(opened, notices)| (notices, none.insert(opened)))?,
        };
        notices.into_iter().for_each(tell);
        Ok(loaded.log.clone())
    }

    fn undo_store(&self) -> Store {
        Store::new(&self.box_dir.private())
    }

    fn log(&self) -> Option<Arc<EventLog>> {
        self.loaded.lock().as_ref().map(|loaded| loaded.log.clone())
    }

    fn asker(
        &self,
        Origin { config, caller, .. }: &Origin,
        secrets: &Secrets,
        records: &Arc<Records>,
        client: Option<&Channel>,
    ) -> Result<Asker, Error> {
        let reviewer = |settings| {
            Ok::<_, Error>(box_gateway::reviewer(
                settings,
                secrets,
                caller,
                config.secret_variables(),
                self.runtime()?.handle().clone(),
            )?)
        };
        let (client, run) = (
            client
                .map(|client| client.as_fd().try_clone_to_owned())
                .transpose()
                .during("cannot copy a channel")?,
            records.run().to_owned(),
        );
        // The message is small enough to be sent in one piece, beside those of the thread that attends the run.
        let bell = client
            .map(Channel::from)
            .map(|client| Box::new(move || drop(client.send(&Event::Asked(run.clone()), &[]))) as _);
        let (settings, watchers, records) =
            (config.approvals.clone(), self.box_dir.watchers(), records.clone());
        Ok(Asker {
            reviewer: config.approvals.reviewer.as_ref().map(reviewer).transpose()?,
            settings,
            bell,
            watchers,
            records,
        })
    }

    fn runtime(&self) -> Result<&Runtime, Error> {
        let build = || {
            let workers =
                std::thread::available_parallelism().map_or(1, |cores| (cores.get() / 2).clamp(1, 4));
            tokio::runtime::Builder::new_multi_thread()
                .worker_threads(workers)
                .max_blocking_threads(4096)
                .thread_stack_size(box_core::policy::STACK_BYTES)
                .enable_all()
                .build()
        };
        self.runtime
            .get_or_init(build)
            .as_ref()
            .map_err(|error| error.kind())
            .during("cannot start the gateway")
    }
}

fn receive<T: serde::de::DeserializeOwned>(client: &Channel) -> Result<(T, Vec<OwnedFd>), Error> {
    client.receive().during("cannot read the client's request")?.ok_or(Error::RunEnded)
}

fn is_own_user(stream: &UnixStream) -> bool {
    getsockopt(stream, PeerCredentials).is_ok_and(|peer| peer.uid() == nix::unistd::getuid().as_raw())
}
