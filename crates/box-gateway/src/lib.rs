//! A sandbox's only way out: a stub resolver, and an intercepting gateway.
//!
//! The resolver answers every name with a synthetic address and asks nobody. A connection to such an
//! address is steered here, where each request is decided before any real lookup or connection.
#![forbid(unsafe_code)]

mod canonical;
mod client;
mod credentials;
mod directory;
mod dns;
mod envelope;
mod exchange;
mod forward;
mod mcp;
mod page;
#[doc(hidden)]
pub mod properties;
mod publish;
mod refusal;
mod reply;
mod reviewer;
mod stream;
mod telemetry;
mod tunnel;
mod upload;
mod upstream;
mod websocket;

use std::collections::HashMap;
use std::io;
use std::net::{SocketAddr, SocketAddrV4};
use std::path::PathBuf;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use box_core::approvals::Context;
use box_core::config::{Caller, Remote};
use box_core::mcp::Broker;
use box_core::{Action, Actor, Denial, Permit, Request, Unwritten};
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

pub use self::client::anchors::Anchors;
use self::client::authority::Authority;
pub use self::credentials::{Credentials, Secrets};
use self::directory::{Destination, Directory};
pub use self::page::Page;
pub use self::publish::{InnerSocket, Publisher};
pub use self::reviewer::reviewer;
pub use self::telemetry::Telemetry;
use self::upstream::{Pool, Proxies, Trust};

/// Further connections of one sandbox wait until one of these ends.
const MAX_CONNECTIONS: usize = 4096;
const MAX_UPSTREAM: usize = 8192;
/// How much is copied at a time.
const PIECE: usize = 64 << 10;
/// HTTP/2's flow control. A connection's window is the larger, so that unread streams do not stall the rest.
const STREAM_WINDOW: u32 = 2 << 20;
const CONNECTION_WINDOW: u32 = 256 << 20;

#[derive(Debug, thiserror::Error)]
#[error("cannot create the gateway's certificate: {0}")]
pub struct CertificateError(#[from] rcgen::Error);

/// The gateway of one sandbox.
pub struct Gateway {
    actor: Actor,
    credentials: Credentials,
    /// The MCP servers that are reached over HTTP.
    servers: Vec<(Remote, Broker)>,
    telemetry: Option<Arc<Telemetry>>,
    authority: Authority,
    directory: Directory,
    trust: Trust,
    proxies: Proxies,
    pool: Pool,
    /// The program that has last connected to each destination, while that could be asked about.
    diallers: Mutex<HashMap<Destination, Option<String>>>,
    /// One for each connection to a server.
    slots: Arc<Semaphore>,
    /// Where large bodies are held, in files that have no name.
    scratch: PathBuf,
}

impl Gateway {
    /// The trust store and the upstream proxy are those that `caller` names, or the host's.
    pub fn new(
        actor: Actor,
        credentials: Credentials,
        servers: Vec<(Remote, Broker)>,
        telemetry: Option<Arc<Telemetry>>,
        caller: &Caller,
        scratch: PathBuf,
    ) -> Result<Arc<Self>, CertificateError> {
        Ok(Arc::new(Self {
            actor,
            credentials,
            servers,
            telemetry,
            authority: Authority::new()?,
            directory: Directory::default(),
            trust: Trust::new(caller),
            proxies: Proxies::new(caller),
            pool: Pool::default(),
            diallers: Mutex::default(),
            slots: Semaphore::new(MAX_UPSTREAM).into(),
            scratch,
        }))
    }

    /// What the sandbox must trust. Real roots slow each client's start, so only a passthrough host brings them.
    pub fn anchors(&self) -> Anchors {
        let mut certificates = vec![self.authority.certificate().clone()];
        if self.actor.network().has_passthrough() {
            certificates.extend(self.trust.roots());
        }
        Anchors::new(&certificates)
    }

    /// The address in the sandbox at which a connection meant for `destination` is taken.
    pub fn steer(&self, destination: SocketAddr, program: &dyn Fn() -> Option<String>) -> SocketAddrV4 {
        let steered = self.directory.steer(destination);
        if self.actor.policy().may_ask(Action::NetConnect) {
            let mut diallers = self.diallers.lock();
            if diallers.len() == MAX_CONNECTIONS {
                diallers.clear();
            }
            diallers.extend(self.directory.destination((*steered.ip()).into()).map(|to| (to, program())));
        }
        steered
    }

    /// A decision that has to wait, for another request or for an answer, must not hold up the thread that serves
    /// the others. Until [`Permit::set_begun`], its permit counts as unused.
    async fn decide(&self, mut request: Request, to: &Destination) -> Result<Permit, Denial> {
        let unused = |mut permit: Permit| {
            permit.set_begun(false);
            permit
        };
        if !self.actor.may_wait(&mut request) {
            let again = request.answers().is_some().then(|| request.clone());
            request = match (self.actor.decide_batched(request), again) {
                (Err(denial), Some(again)) if denial.is_question() => again,
                (decided, _) => return written(decided?).await.map(unused),
            };
        }
        let (actor, program) = (self.actor.clone(), self.diallers.lock().get(to).cloned().flatten());
        // It goes with this future, which goes with the client.
        let client = Arc::new(());
        let waiting = Arc::downgrade(&client);
        let context = move || Context { program: program.clone(), arguments: None };
        let decide =
            move || actor.decide_asking(request, context, &|| waiting.strong_count() > 0).map(unused);
        tokio::task::spawn_blocking(decide).await.expect("the runtime lives as long as the process")
    }

    /// Serves the two sockets in the sandbox's network until the future is dropped.
    pub async fn serve(
        self: Arc<Self>,
        resolver: std::net::UdpSocket,
        listener: std::net::TcpListener,
    ) -> io::Result<()> {
        resolver.set_nonblocking(true)?;
        listener.set_nonblocking(true)?;
        let (resolver, listener) = (UdpSocket::from_std(resolver)?, TcpListener::from_std(listener)?);
        let accepting = accept(listener, |stream| client::serve(self.clone(), stream, None));
        tokio::join!(accepting, dns::serve(&self.directory, &resolver), self.pool.tend()).0
    }

    /// For a sandbox with no network of its own: what takes each of its connections, with where that was steered to,
    /// and what serves them until it is dropped.
    pub fn serve_handed(
        self: Arc<Self>,
    ) -> (impl Fn(std::net::TcpStream, SocketAddrV4) + Send + Sync, impl Future<Output = io::Result<()>> + Send)
    {
        let (sender, mut handed) =
            tokio::sync::mpsc::channel::<(std::net::TcpStream, SocketAddrV4)>(MAX_CONNECTIONS);
        let serve = async move {
            let mut connections = JoinSet::new();
            let accepting = async {
                loop {
                    tokio::select! {
                        Some(_) = connections.join_next() => {}
                        Some((stream, steered)) = handed.recv(), if connections.len() < MAX_CONNECTIONS => {
                            if let Ok(stream) = stream.set_nonblocking(true).and_then(|()| TcpStream::from_std(stream)) {
                                connections.spawn(client::serve(self.clone(), stream, Some(steered.into())));
                            }
                        }
                        else => return Ok(()),
                    }
                }
            };
            tokio::join!(accepting, self.pool.tend()).0
        };
        // One that finds no room is closed.
        (move |stream, steered| drop(sender.try_send((stream, steered))), serve)
    }
}

/// Lets the other requests that are ready add their records first, so that one write serves them all.
async fn written(record: Unwritten) -> Result<Permit, Denial> {
    let mut yielded = false;
    // Not `yield_now`, which would also wait for the kernel to be asked what else is ready.
    std::future::poll_fn(|context| {
        if std::mem::replace(&mut yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
    record.write()
}

/// Dropping it ends every connection.
async fn accept<F>(listener: TcpListener, serve: impl Fn(TcpStream) -> F) -> io::Result<()>
where
    F: Future<Output = ()> + Send + 'static,
{
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            Some(_) = connections.join_next() => {}
            accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => match accepted {
                Ok((stream, _)) => drop(connections.spawn(serve(stream))),
                // Out of descriptors, most likely: let some connections end.
                Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            }
        }
    }
}
