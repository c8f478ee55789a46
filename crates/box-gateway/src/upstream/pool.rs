//! A sandbox's open connections to servers, which its clients share.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use box_core::Ongoing;
use box_core::host::HOST_LOOPBACK;
use hyper::body::Incoming;
use hyper::client::conn::{TrySendError, http1, http2};
use hyper::header::{COOKIE, HOST, HeaderValue, PROXY_AUTHORIZATION};
use hyper::http::request::Parts;
use hyper::http::uri::{Authority, Scheme};
use hyper::{Request, Response, Uri, Version};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, sleep, timeout};

use super::{DialError, Dialled, Leave, Wanted};
use crate::directory::Destination;
use crate::refusal::Refusal;
use crate::stream::Stream;
use crate::upload::Upload;
use crate::{CONNECTION_WINDOW, Gateway, STREAM_WINDOW};

/// An unused connection is closed after this, before a middlebox forgets it.
const IDLE: Duration = Duration::from_secs(30);
/// A connection in use that has been silent this long is checked. gRPC servers allow no more than that.
const PING: Duration = Duration::from_secs(310);
/// How long a request waits to share the connection that another is opening.
const SHARING: Duration = Duration::from_secs(1);
/// Streams on one connection, if its server allows as many. They share one flow-control window.
const MAX_STREAMS: usize = 100;
const MAX_RESPONSE_HEAD: usize = 256 << 10;

/// What makes two connections interchangeable.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Route {
    pub to: Destination,
    pub encrypted: bool,
    /// Whether the client speaks HTTP/2. One that does not keeps its header names and its upgrades.
    pub http2: bool,
}

#[derive(Default)]
pub(crate) struct Pool(Mutex<HashMap<Route, Arc<Shelf>>>);

#[derive(Default)]
struct Shelf {
    /// The most recently used is last.
    links: Mutex<Vec<(Link, Instant)>>,
    /// Held while a connection that could be shared is opened. True once a server has declined HTTP/2.
    opening: tokio::sync::Mutex<bool>,
}

struct Link {
    sender: Sender,
    facts: Arc<Facts>,
}

enum Sender {
    Http1(http1::SendRequest<Upload>),
    Http2(http2::SendRequest<Upload>),
}

/// One reference is held by the shelf or the lease of an HTTP/1 link, and one by each HTTP/2 stream.
struct Facts {
    ongoing: Mutex<Ongoing>,
    forwarded: Option<Option<HeaderValue>>,
    multiplexed: Option<Weak<Mutex<Multiplexed>>>,
    slot: Mutex<Option<OwnedSemaphorePermit>>,
}

type Multiplexed = http2::Connection<TokioIo<Stream>, Upload, TokioExecutor>;

impl Facts {
    fn max_streams(&self) -> usize {
        let connection = self.multiplexed.as_ref().and_then(Weak::upgrade);
        connection.map_or(0, |connection| connection.lock().current_max_send_streams().min(MAX_STREAMS))
    }
}

/// The use of a connection for one exchange.
pub(crate) struct Lease {
    link: Link,
    shelf: Arc<Shelf>,
    pub reused: bool,
}

impl Pool {
    /// Closes idle connections, for as long as it is polled.
    pub async fn tend(&self) {
        loop {
            sleep(IDLE / 6).await;
            self.0.lock().retain(|_, shelf| {
                let mut links = shelf.links.lock();
                links.retain(|(link, used)| Arc::strong_count(&link.facts) > 1 || used.elapsed() < IDLE);
                !links.is_empty() || Arc::strong_count(shelf) > 1
            });
        }
    }

    fn shelf(&self, route: &Route) -> Arc<Shelf> {
        let mut shelves = self.0.lock();
        shelves.get(route).cloned().unwrap_or_else(|| shelves.entry(route.clone()).or_default().clone())
    }
}

impl Shelf {
    fn take(&self) -> Option<Link> {
        let mut links = self.links.lock();
        for index in (0..links.len()).rev() {
            let (Link { sender, facts }, used) = &mut links[index];
            match sender {
                Sender::Http1(_) => return Some(links.remove(index).0),
                Sender::Http2(sender) if sender.is_closed() => drop(links.remove(index)),
                Sender::Http2(sender) if Arc::strong_count(facts) <= facts.max_streams() => {
                    *used = Instant::now();
                    return Some(Link { sender: Sender::Http2(sender.clone()), facts: facts.clone() });
                }
                Sender::Http2(_) => {}
            }
        }
        None
    }

    async fn reuse(self: &Arc<Self>) -> Result<Option<Lease>, Refusal> {
        while let Some(mut link) = self.take() {
            if let Sender::Http1(sender) = &mut link.sender
                && sender.ready().await.is_err()
            {
                continue;
            }
            link.facts.ongoing.lock().check().map_err(Refusal::Connection)?;
            return Ok(Some(Lease { link, shelf: self.clone(), reused: true }));
        }
        Ok(None)
    }
}

impl Gateway {
    /// An upgrade gets a connection of its own.
    pub(crate) async fn lease(&self, route: &Route, leave: &Leave, upgrade: bool) -> Result<Lease, Refusal> {
        // An open connection to the host's loopback is only for those who could have opened it.
        let shares = !upgrade && (leave.named || route.to.host.as_str() != HOST_LOOPBACK);
        let shelf = if shares { self.pool.shelf(route) } else { Arc::default() };
        match shelf.reuse().await? {
            Some(lease) => Ok(lease),
            None => Box::pin(self.open(route, leave, upgrade, shelf)).await,
        }
    }

    async fn open(
        &self,
        route: &Route,
        leave: &Leave,
        upgrade: bool,
        shelf: Arc<Shelf>,
    ) -> Result<Lease, Refusal> {
        let mut opening = None;
        if route.http2 {
            opening = timeout(SHARING, shelf.opening.lock()).await.ok().filter(|declined| !**declined);
            if let Some(lease) = shelf.reuse().await? {
                return Ok(lease);
            }
        }
        let Route { to, encrypted, http2 } = route;
        let wanted = |http2| Wanted::Http { encrypted: *encrypted, http2 };
        let first = if upgrade && !encrypted { Wanted::Upgrade } else { wanted(*http2) };
        let dialled = match self.dial(to, &first, leave).await {
            Err(Refusal::Unreachable(DialError::Tls(error)))
                if !http2 && !upgrade && refuses_protocol(&error) =>
            {
                self.dial(to, &wanted(true), leave).await?
            }
            dialled => dialled?,
        };
        let shared = if *encrypted { dialled.stream.protocol() == Some(b"h2") } else { *http2 };
        let link = Link::new(dialled, shared).await.map_err(Refusal::Upstream)?;
        if let Sender::Http2(sender) = &link.sender {
            let copy = Link { sender: Sender::Http2(sender.clone()), facts: link.facts.clone() };
            shelf.links.lock().push((copy, Instant::now()));
        }
        if let Some(mut declined) = opening {
            *declined = !shared;
        }
        Ok(Lease { link, shelf: shelf.clone(), reused: false })
    }
}

fn refuses_protocol(error: &std::io::Error) -> bool {
    let alert = rustls::Error::AlertReceived(rustls::AlertDescription::NoApplicationProtocol);
    error.get_ref().and_then(|cause| cause.downcast_ref()) == Some(&alert)
}

impl Link {
    /// The connection's task ends when its senders and replies are dropped. Its errors surface through those.
    async fn new(Dialled { stream, ongoing, forwarded, slot }: Dialled, shared: bool) -> hyper::Result<Self> {
        let mut multiplexed = None;
        let sender = if shared {
            let (sender, connection) = http2::Builder::new(TokioExecutor::new())
                .initial_stream_window_size(STREAM_WINDOW)
                .initial_connection_window_size(CONNECTION_WINDOW)
                .max_header_list_size(MAX_RESPONSE_HEAD as u32)
                .timer(TokioTimer::new())
                .keep_alive_interval(PING)
                .keep_alive_timeout(IDLE)
                .handshake(TokioIo::new(stream))
                .await?;
            let connection = Arc::new(Mutex::new(connection));
            let driven = connection.clone();
            tokio::spawn(std::future::poll_fn(move |context| {
                std::pin::Pin::new(&mut *driven.lock()).poll(context)
            }));
            multiplexed = Some(Arc::downgrade(&connection));
            Sender::Http2(sender)
        } else {
            let (sender, connection) = http1::Builder::new()
                .preserve_header_case(true)
                .title_case_headers(true)
                .max_header_size(MAX_RESPONSE_HEAD)
                .allow_obsolete_multiline_headers_in_responses(true)
                .allow_spaces_after_header_name_in_responses(true)
                .handshake(TokioIo::new(stream))
                .await?;
            tokio::spawn(connection.with_upgrades());
            Sender::Http1(sender)
        };
        let facts = Facts { ongoing: ongoing.into(), forwarded, multiplexed, slot: Some(slot).into() };
        Ok(Self { sender, facts: facts.into() })
    }
}

impl Lease {
    /// The decision on the connection's address.
    pub fn ongoing(&self) -> Ongoing {
        self.link.facts.ongoing.lock().clone()
    }

    /// Whether the other end is a proxy, which answers some requests itself.
    pub fn is_forwarded(&self) -> bool {
        self.link.facts.forwarded.is_some()
    }

    /// `head` has only a path as its target, and a canonical `Host`.
    pub async fn send(
        &mut self,
        mut head: Parts,
        body: Upload,
        encrypted: bool,
    ) -> Result<Response<Incoming>, TrySendError<Request<Upload>>> {
        let absolute = |uri: Uri, host: &HeaderValue| {
            let mut parts = uri.into_parts();
            parts.scheme = Some(if encrypted { Scheme::HTTPS } else { Scheme::HTTP });
            parts.authority = Authority::try_from(host.as_bytes()).ok();
            Uri::from_parts(parts).expect("a canonical host is an authority")
        };
        match &mut self.link.sender {
            Sender::Http2(sender) => {
                head.uri = absolute(head.uri, &head.headers[HOST]);
                head.headers.remove(HOST);
                head.version = Version::HTTP_2;
                sender.try_send_request(Request::from_parts(head, body)).await
            }
            Sender::Http1(sender) => {
                if let Some(login) = &self.link.facts.forwarded {
                    head.uri = absolute(head.uri, &head.headers[HOST]);
                    head.headers.extend(login.clone().map(|login| (PROXY_AUTHORIZATION, login)));
                }
                if head.version == Version::HTTP_2 && head.headers.contains_key(COOKIE) {
                    let crumbs: Vec<_> =
                        head.headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
                    let joined = HeaderValue::from_bytes(&crumbs.join(&b"; "[..]));
                    head.headers.insert(COOKIE, joined.expect("header values joined are a header value"));
                }
                body.frame_for_http1(&mut head.headers);
                head.version = Version::HTTP_11;
                sender.try_send_request(Request::from_parts(head, body)).await
            }
        }
    }

    /// For an exchange that has ended in good order.
    pub fn give_back(self) {
        if matches!(self.link.sender, Sender::Http1(_)) {
            self.shelf.links.lock().push((self.link, Instant::now()));
        }
    }

    /// For a connection that its server is closing.
    pub fn retire(self) {
        self.shelf.links.lock().retain(|(link, _)| !Arc::ptr_eq(&link.facts, &self.link.facts));
    }

    /// The connection, once `response` has switched it to another protocol.
    pub async fn upgrade(self, response: Response<Incoming>) -> Result<Dialled, Refusal> {
        let stream = super::dial::upgraded(response).await.map_err(Refusal::Upstream)?;
        let slot = self.link.facts.slot.lock().take().ok_or(Refusal::Stopping)?;
        Ok(Dialled { stream, ongoing: self.ongoing(), forwarded: None, slot })
    }
}
