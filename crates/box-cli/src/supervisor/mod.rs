//! The one process of a box that holds its log, starts its sandboxes and serves their gateways.
//!
//! The first client starts it, and it ends with the last.

mod environment;
mod package;
mod publish;
mod run;
mod schema;
mod server;
mod streams;
mod tables;
mod workload;

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use box_core::EventLog;
use box_core::config::{Config, Sources};
use box_core::policy::thread;
use box_core::records::Records;
use box_gateway::Secrets;
use box_sandbox::{Channel, Fixtures, Starting};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use parking_lot::Mutex;
use tokio::runtime::Runtime;

use self::run::Run;
use crate::box_dir::{BoxDir, RunDir};
use crate::error::{During, Error};
use crate::protocol::{Event, Opening, VERSION};

/// The log of the supervisor's own troubles is started afresh once it is larger than this.
const MAX_LOG_BYTES: u64 = 1 << 20;

struct Supervisor {
    box_dir: BoxDir,
    run_dir: RunDir,
    /// `None` once the last has left.
    clients: Mutex<Option<usize>>,
    /// The files that the box is running under, and its log.
    loaded: Mutex<Option<(Sources, Arc<EventLog>)>>,
    fixtures: Arc<Fixtures>,
    /// The ports of the host that its runs have published.
    published: Mutex<Vec<u16>>,
    runtime: OnceLock<std::io::Result<Runtime>>,
}

/// `run_dir` must be locked, and `listener` have a connection waiting.
pub fn spawn(box_dir: BoxDir, run_dir: RunDir, listener: UnixListener) -> Result<(), Error> {
    let path = box_dir.supervisor_log();
    let log = File::options().create(true).append(true).open(&path).during(path.display())?;
    if log.metadata().is_ok_and(|log| log.len() > MAX_LOG_BYTES) {
        log.set_len(0).during(path.display())?;
    }
    let main = |(run_dir, listener): (RunDir, UnixListener)| {
        tracing_subscriber::fmt().with_writer(std::io::stderr).init();
        let supervisor = Supervisor {
            box_dir,
            run_dir,
            clients: Mutex::new(Some(0)),
            loaded: Mutex::default(),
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

fn three_streams(descriptors: Vec<OwnedFd>) -> Result<[OwnedFd; 3], Error> {
    descriptors.try_into().map_err(|_| nix::errno::Errno::EBADF).during("the client's streams did not arrive")
}

impl Supervisor {
    fn accept(&self, listener: &UnixListener) {
        std::thread::scope(|scope| {
            for stream in listener.incoming() {
                let Ok(stream) = stream else {
                    std::thread::sleep(Duration::from_millis(10));
                    continue;
                };
                let mut clients = self.clients.lock();
                let Some(count) = clients.as_mut().filter(|_| is_own_user(&stream)) else { continue };
                match thread().spawn_scoped(scope, || self.serve(&Channel::new(stream))) {
                    Ok(_) => *count += 1,
                    Err(_) if *count == 0 => return,
                    Err(error) => tracing::error!("cannot serve a client: {error}"),
                }
            }
        });
    }

    fn serve(&self, client: &Channel) {
        let mut leftovers = None;
        let last_event = self.run(client, &mut leftovers).unwrap_or_else(failure);
        // Leave before the client hears, or the command after it could join a box that has no run
        // but still holds the old files.
        let last_client = self.leave();
        if last_client {
            if let Some((_, log)) = &*self.loaded.lock() {
                log.close();
            }
            let _ = self.run_dir.0.unlock();
        }
        let _ = client.send(&last_event, &[]);
        drop(leftovers);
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

    /// `leftovers` gets the emptied sandbox, whose dismantling the client need not wait for.
    fn run(&self, client: &Channel, leftovers: &mut Option<box_sandbox::Sandbox>) -> Result<Event, Error> {
        // First of all, so that the kernel builds namespaces while the policy loads.
        let starting = Starting::new();
        let (version, _) = receive::<String>(client)?;
        if version != VERSION {
            return Err(Error::OtherVersion { running: VERSION, ours: version });
        }
        let (Opening { sources, caller, overrides, start }, streams) = receive(client)?;
        client.send(&Event::Accepted, &[]).during("the client has gone")?;
        let config = Config::load(&sources, &caller, &overrides)?;
        let (log, notices) = self.log(&sources, &config)?;
        notices.into_iter().for_each(|notice| drop(client.send(&Event::Notice(notice), &[])));
        let secrets = Secrets::new(&config.routes, &caller, config.untrusted(log.policy(), &caller)?);
        let records = Arc::new(Records::create(&self.box_dir.records())?);
        let run = Run { supervisor: self, config, caller, secrets, log, records, committed: Arc::default() };
        let ended = run.execute(starting?, &start, three_streams(streams)?, client, leftovers);
        let status = match &ended {
            Ok(Event::Exited { status }) => Some(*status),
            Ok(_) | Err(Error::RunEnded) => None,
            Err(error) => Some(error.status()),
        };
        if let Err(error) = run.records.end(status.map(i32::from)) {
            tracing::error!("{error}");
        }
        ended
    }

    /// Loads the policy and the history for the first run. Later runs must bring the same files.
    fn log(&self, sources: &Sources, config: &Config) -> Result<(Arc<EventLog>, Vec<String>), Error> {
        let mut loaded = self.loaded.lock();
        if let Some((running, log)) = &*loaded {
            return if running == sources {
                Ok((log.clone(), Vec::new()))
            } else {
                Err(Error::OtherSources(describe(running, sources)))
            };
        }
        let (log, notices) = EventLog::open(config.load_policy(sources)?, &self.box_dir.history())?;
        let log = Arc::new(log);
        *loaded = Some((sources.clone(), log.clone()));
        Ok((log, notices))
    }

    fn runtime(&self) -> Result<&Runtime, Error> {
        let build = || {
            let workers =
                std::thread::available_parallelism().map_or(1, |cores| (cores.get() / 2).clamp(1, 4));
            tokio::runtime::Builder::new_multi_thread()
                .worker_threads(workers)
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

fn describe(running: &Sources, offered: &Sources) -> String {
    match (&running.config, &offered.config) {
        (None, _) => "the built-in defaults".into(),
        (Some(ours), Some(theirs)) if ours.path == theirs.path => {
            "its configuration and policy as they were before they were edited".into()
        }
        (Some(ours), _) => format!("another configuration, {}", ours.path.display()),
    }
}
