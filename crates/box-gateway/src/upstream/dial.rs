//! One lookup, a decision on each address, and a connection to that very address.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use box_core::approvals::Answers;
use box_core::host::{HOST_LOOPBACK, Host, TELEMETRY_HOST};
use box_core::network::floor;
use box_core::{Ongoing, Outcome, Permit, Request, Standing};
use hyper::header::HeaderValue;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use nix::sys::socket::{setsockopt, sockopt};
use tokio::net::{TcpStream, lookup_host};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

use super::proxy::Proxy;
use crate::Gateway;
use crate::directory::Destination;
use crate::refusal::Refusal;
use crate::stream::Stream;

/// For the lookup, for the connection, and for each handshake.
pub(super) const PATIENCE: Duration = Duration::from_secs(15);
/// For a step that has an alternative: an address that is not the last, or a lookup that a proxy can make.
const HASTE: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub(crate) enum DialError {
    #[error("cannot resolve the host: {0}")]
    Lookup(io::Error),
    #[error("cannot connect to the host: {0}")]
    Connect(io::Error),
    #[error("cannot establish TLS with the host: {0}. To trust a private CA, set SSL_CERT_FILE for `box`")]
    Tls(io::Error),
    #[error("cannot use the upstream proxy: {0}")]
    Proxy(io::Error),
    #[error("the upstream proxy wants a login. Put USER:PASSWORD@ in its URL, in the environment of `box`")]
    ProxyLogin,
    #[error("the upstream proxy refused the connection with status {0}")]
    ProxyRefused(StatusCode),
    #[error("{0} in the environment of `box` is not an http:// or https:// URL, so nothing is dialled")]
    ProxySetting(&'static str),
}

/// What is to be spoken on a connection.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Wanted {
    Bytes,
    /// With this application protocol, if any.
    Tls(Option<Vec<u8>>),
    Http {
        encrypted: bool,
        http2: bool,
    },
    /// A plain WebSocket handshake, which a proxy would not forward as a request.
    Upgrade,
}

/// What the decisions so far mean for reaching a server.
#[derive(Clone)]
pub(crate) struct Leave {
    /// Whether a permit names the very host, which is what opens the host's loopback.
    pub named: bool,
    pub answers: Option<Answers>,
}

pub(crate) struct Dialled {
    pub stream: Stream,
    /// The decision on its address.
    pub ongoing: Ongoing,
    /// Set if it leads to a proxy that forwards each request, with the login for that.
    pub forwarded: Option<Option<HeaderValue>>,
    pub slot: OwnedSemaphorePermit,
}

pub(super) async fn within<T>(
    patience: Duration,
    step: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    timeout(patience, step).await.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()))
}

/// So that a path that has died, as when the machine changes networks, ends in an error and not a hang.
pub(super) fn kept_alive(stream: TcpStream) -> io::Result<Stream> {
    setsockopt(&stream, sockopt::KeepAlive, &true)?;
    setsockopt(&stream, sockopt::TcpKeepIdle, &30)?;
    setsockopt(&stream, sockopt::TcpKeepInterval, &10)?;
    Stream::tcp(stream)
}

/// The connection itself, after a reply that switches protocols.
pub(crate) async fn upgraded<B>(response: Response<B>) -> hyper::Result<Stream> {
    let parts = hyper::upgrade::on(response).await?.downcast::<TokioIo<Stream>>();
    let parts = parts.expect("every upstream connection is a `Stream`");
    let mut stream = parts.io.into_inner();
    stream.put_back(parts.read_buf);
    Ok(stream)
}

/// With the families taking turns, so that one which does not work costs one wait.
async fn resolve(to: &Destination, patience: Duration) -> io::Result<Vec<IpAddr>> {
    if to.host.as_str() == HOST_LOOPBACK {
        return Ok(vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]);
    }
    let mut turns = [0, 0];
    let mut found: Vec<_> = (within(patience, lookup_host((to.host.as_str(), to.port))).await?)
        .map(|address| {
            let turn = &mut turns[usize::from(address.is_ipv6())];
            *turn += 1;
            (*turn, address.ip().to_canonical())
        })
        .collect();
    found.sort_by_key(|(turn, _)| *turn);
    Ok(found.into_iter().map(|(_, address)| address).collect())
}

impl Gateway {
    pub(crate) async fn dial(
        &self,
        to: &Destination,
        wanted: &Wanted,
        leave: &Leave,
    ) -> Result<Dialled, Refusal> {
        if to.host.as_str() == TELEMETRY_HOST {
            return Err(Refusal::Malformed(
                "that host takes only OTLP over HTTP, in a box with `[telemetry]`",
            ));
        }
        let slot = self.slots.clone().try_acquire_owned().map_err(|_| Refusal::Crowded)?;
        let plain = matches!(wanted, Wanted::Http { encrypted: false, .. } | Wanted::Upgrade);
        let proxy = if to.host.as_str() == HOST_LOOPBACK { None } else { self.proxies.choose(to, plain)? };
        let (stream, ongoing, forwarded) = match proxy {
            Some(proxy) => self.reach_by_proxy(to, proxy, wanted, leave).await?,
            None => self.reach(to, leave).await.map(|(stream, ongoing)| (stream, ongoing, None))?,
        };
        let protocols = match wanted {
            Wanted::Tls(protocol) => protocol.iter().cloned().collect(),
            Wanted::Http { encrypted: true, http2: true } => vec![b"h2".to_vec(), b"http/1.1".to_vec()],
            Wanted::Http { encrypted: true, http2: false } => vec![b"http/1.1".to_vec()],
            _ => return Ok(Dialled { stream, ongoing, forwarded, slot }),
        };
        let stream = self.trust.secure(stream, &to.host, protocols).await.map_err(DialError::Tls)?;
        Ok(Dialled { stream, ongoing, forwarded, slot })
    }

    /// Decides `net:connect` for an address, or for a name that only a proxy can resolve.
    async fn permit_address(
        &self,
        to: &Destination,
        address: Option<IpAddr>,
        leave: &Leave,
    ) -> Result<(Permit, Ongoing), Refusal> {
        let (Destination { host, port }, network) = (to, self.actor.network());
        let refusal = match address {
            _ if host.as_str() == HOST_LOOPBACK => (!leave.named).then(floor::unnamed_loopback),
            Some(address) => floor::refusal(address, network.may_be_private(host, *port)),
            None => floor::refusal_by_name(host, network.may_be_private(host, *port)),
        };
        let standing = refusal.map_or_else(|| network.standing_to_connect(host, *port), Standing::Refused);
        let addresses = address.map(floor::spellings).unwrap_or_default();
        let mut request = Request::connect(host, *port, &addresses)
            .with_standing(standing)
            .with_answers(leave.answers.as_ref());
        let ongoing = Ongoing::watch(&self.actor, &mut request);
        let mut permit = self.decide(request, to).await.map_err(Refusal::Connection)?;
        permit.set_begun(true);
        Ok((permit, ongoing))
    }

    async fn reach(&self, to: &Destination, leave: &Leave) -> Result<(Stream, Ongoing), Refusal> {
        let addresses = resolve(to, PATIENCE).await.map_err(DialError::Lookup)?;
        let mut failure = None;
        for (index, &address) in addresses.iter().enumerate() {
            let (permit, ongoing) = self.permit_address(to, Some(address), leave).await?;
            let patience = if index + 1 == addresses.len() { PATIENCE } else { HASTE };
            let connected = within(patience, connect_to((address, to.port))).await.and_then(kept_alive);
            match conclude(permit, connected)? {
                Ok(stream) => return Ok((stream, ongoing)),
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        Err(DialError::Connect(failure.unwrap_or_else(|| io::ErrorKind::AddrNotAvailable.into())).into())
    }

    /// A proxy is given the name, unless a rule is about addresses: then it gets the one that was decided.
    async fn reach_by_proxy(
        &self,
        to: &Destination,
        proxy: &Proxy,
        wanted: &Wanted,
        leave: &Leave,
    ) -> Result<(Stream, Ongoing, Option<Option<HeaderValue>>), Refusal> {
        let by_address = self.actor.policy().uses_addresses(to.host.as_str());
        let addresses = match resolve(to, if by_address { PATIENCE } else { HASTE }).await {
            Err(error) if by_address => return Err(DialError::Lookup(error).into()),
            found => found.unwrap_or_default(),
        };
        // The proxy could pick any of them, so one that is refused stands for all.
        let private = self.actor.network().may_be_private(&to.host, to.port);
        let refused = addresses.iter().find(|&&address| floor::refusal(address, private).is_some());
        let address = refused.or(addresses.first()).copied();
        let (permit, ongoing) = self.permit_address(to, address, leave).await?;
        let forwards = !by_address && *wanted == Wanted::Http { encrypted: false, http2: false };
        let connect = async {
            let stream = proxy.reach(&self.trust).await?;
            if forwards {
                return Ok(stream);
            }
            let host = address.filter(|_| by_address).map_or_else(|| to.host.clone(), Host::from);
            let tunnel = timeout(PATIENCE, proxy.connect(stream, &host.with_port(to.port))).await;
            tunnel.unwrap_or_else(|_| Err(DialError::Proxy(io::ErrorKind::TimedOut.into())))
        };
        let stream = conclude(permit, connect.await)??;
        Ok((stream, ongoing, forwards.then(|| proxy.authorization.clone())))
    }
}

fn conclude<T, E>(permit: Permit, result: Result<T, E>) -> Result<Result<T, E>, Refusal> {
    let outcome = if result.is_ok() { Outcome::Happened } else { Outcome::Failed };
    permit.finish(outcome).map(|()| result).map_err(Refusal::Connection)
}

/// Asked afterwards, so that it holds for whoever has answered.
pub(super) async fn connect_to(place: impl tokio::net::ToSocketAddrs) -> io::Result<TcpStream> {
    let stream = TcpStream::connect(place).await?;
    let (own, peer) = (stream.local_addr()?, stream.peer_addr()?);
    let is_local = peer.ip().to_canonical().is_loopback() || peer.ip() == own.ip();
    if is_local && box_core::claims::is_claimed(peer.port()) {
        return Err(io::Error::other(format!("a sandbox of this box has taken port {}", peer.port())));
    }
    Ok(stream)
}
