//! A sandbox's only way out: a stub resolver, and an intercepting HTTP gateway.
//!
//! The resolver answers every name with a synthetic address and asks nobody. A connection to such an
//! address is steered here, where each request is decided before any real lookup or connection.
#![forbid(unsafe_code)]

mod authority;
mod body;
mod canonical;
mod connection;
mod credentials;
mod directory;
mod dns;
mod exchange;
mod floor;
mod redact;
mod refusal;
mod upstream;

use std::io;
use std::net::{SocketAddr, SocketAddrV4};
use std::sync::Arc;
use std::time::Duration;

use box_core::config::Caller;
use box_core::host::Network;
use box_core::{Actor, Denial, Permit, Request};
use tokio::net::{TcpListener, UdpSocket};
use tokio::task::JoinSet;

use self::authority::Authority;
pub use self::credentials::Credentials;
use self::directory::Directory;
use self::upstream::Trust;

/// Further connections of one sandbox wait until one of these ends.
const MAX_CONNECTIONS: usize = 4096;

#[derive(Debug, thiserror::Error)]
#[error("cannot create the gateway's certificate: {0}")]
pub struct CertificateError(#[from] rcgen::Error);

#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but it is what makes and hashes all else"
)]
fn cryptography() -> Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

/// The gateway of one sandbox.
pub struct Gateway {
    actor: Actor,
    network: Network,
    credentials: Credentials,
    authority: Authority,
    directory: Directory,
    trust: Trust,
}

impl Gateway {
    /// Upstream servers are verified against the trust store that `caller` names, or the host's.
    pub fn new(
        actor: Actor,
        network: Network,
        credentials: Credentials,
        caller: &Caller,
    ) -> Result<Arc<Self>, CertificateError> {
        let (authority, trust) = (Authority::new()?, Trust::new(caller));
        Ok(Arc::new(Self { actor, network, credentials, authority, directory: Directory::default(), trust }))
    }

    /// What the sandbox must trust, as PEM. Its key exists only in this process's memory.
    pub fn ca_certificate(&self) -> &str {
        self.authority.certificate()
    }

    /// The address in the sandbox at which a connection meant for `destination` is taken.
    pub fn steer(&self, destination: SocketAddr) -> SocketAddrV4 {
        self.directory.steer(destination)
    }

    /// A decision that has to wait for another request must not hold up the thread that serves that one.
    async fn decide(&self, request: Request) -> Result<Permit, Denial> {
        if self.actor.may_wait(&request) {
            let actor = self.actor.clone();
            return tokio::task::spawn_blocking(move || actor.decide(request))
                .await
                .expect("the runtime lives as long as the process");
        }
        self.actor.decide(request)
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
        let accept = async {
            let mut connections = JoinSet::new();
            loop {
                tokio::select! {
                    Some(_) = connections.join_next() => {}
                    accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => match accepted {
                        Ok((stream, _)) => drop(connections.spawn(connection::serve(self.clone(), stream))),
                        // Out of descriptors, most likely: let some connections end.
                        Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
                    }
                }
            }
        };
        tokio::join!(accept, dns::serve(&self.directory, &resolver)).0
    }
}
