//! One connection from a sandbox: its `net:connect`, its TLS, and what it turns out to speak.

mod activity;
pub(crate) mod anchors;
pub(crate) mod authority;
mod server;
pub(crate) mod sniff;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use box_core::host::{Host, is_web_port};
use box_core::{Denial, Ongoing, Request};
use parking_lot::Mutex;
use rustls::server::{Accepted, Acceptor};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::StartHandshake;

pub(crate) use self::activity::Busy;
use self::activity::{IDLE, STALL};
use self::sniff::Speech;
use crate::Gateway;
use crate::directory::Destination;
use crate::refusal::Refusal;
use crate::stream::Stream;
use crate::tunnel::Tunnel;
use crate::websocket::WebSocket;

/// How long a client is silent before its server may be one that speaks first.
const PAUSE: Duration = Duration::from_millis(200);
/// FTP, SMTP, POP3, IMAP, MySQL, NATS and VNC, whose servers always do.
const GREETING_PORTS: [u16; 8] = [21, 25, 110, 143, 587, 3306, 4222, 5900];
/// How long a client has to show what it speaks, if it has begun to, or is refused anyway.
const HESITATION: Duration = Duration::from_secs(2);

/// A permitted `net:connect`.
pub(crate) struct Admission {
    pub to: Destination,
    /// Whether its permit names the very host, or the port.
    pub names_host: bool,
    pub names_port: bool,
    ongoing: Mutex<Ongoing>,
}

impl Admission {
    pub fn check(&self) -> Result<(), Denial> {
        self.ongoing.lock().check()
    }

    pub fn ongoing(&self) -> Ongoing {
        self.ongoing.lock().clone()
    }
}

type Verdict = Result<Arc<Admission>, Denial>;

/// What a connection becomes once its last response has been sent.
pub(crate) enum Switch {
    /// The client took the gateway for a proxy, and asked for this.
    Connect(Destination),
    WebSocket(Box<WebSocket>),
}

pub(crate) struct Client {
    pub gateway: Arc<Gateway>,
    pub to: Destination,
    pub encrypted: bool,
    /// Whether the TLS server name, if there was one, is the destination's.
    pub name_agrees: bool,
    /// Whether it can still ask for another destination, as it would of a proxy.
    pub may_proxy: bool,
    /// The latest verdict. A denial waits here for a request, since only a reply can say why.
    admitted: Mutex<Option<(Destination, Verdict)>>,
    pub switch: Mutex<Option<Switch>>,
}

pub(crate) async fn serve(gateway: Arc<Gateway>, stream: TcpStream) {
    let converse = async {
        let to = gateway.directory.destination(stream.local_addr()?.ip()).ok_or(io::ErrorKind::NotFound)?;
        let mut next = Some((Client::new(gateway, to, true), Stream::tcp(stream)?));
        while let Some((client, stream)) = next {
            next = client.converse(stream).await?;
        }
        io::Result::Ok(())
    };
    if let Err(error) = converse.await {
        tracing::debug!("a connection ended early: {error}");
    }
}

/// The same connection with a layer taken off, if there is more to it.
type Next = io::Result<Option<(Client, Stream)>>;

impl Client {
    fn new(gateway: Arc<Gateway>, to: Destination, may_proxy: bool) -> Self {
        let (admitted, switch) = Default::default();
        Self { gateway, to, encrypted: false, name_agrees: true, may_proxy, admitted, switch }
    }

    /// Decides `net:connect`, once for as long as the destination and the rules stay the same.
    pub fn admit(&self, to: &Destination) -> Verdict {
        let mut admitted = self.admitted.lock();
        let outdated = |verdict: &Verdict| verdict.as_ref().is_ok_and(|own| own.ongoing.lock().is_outdated());
        if let Some((_, verdict)) = admitted.as_ref().filter(|(own, verdict)| own == to && !outdated(verdict))
        {
            return verdict.clone();
        }
        let (actor, network, Destination { host, port }) =
            (&self.gateway.actor, self.gateway.actor.network(), to);
        let mut request =
            Request::connect(host, *port, &[]).with_standing(network.standing_to_connect(host, *port));
        let ongoing = Ongoing::watch(actor, &mut request).into();
        let verdict = actor.decide(request).map(|permit| {
            let names_host = permit.names("host", host.as_str()) || network.names_host(host, *port);
            let names_port = permit.names("port", &port.to_string()) || network.names_port(host, *port);
            // Only an address that is dialled has an outcome.
            permit.release();
            Arc::new(Admission { to: to.clone(), names_host, names_port, ongoing })
        });
        admitted.insert((to.clone(), verdict)).1.clone()
    }

    /// As [`Self::admit`], for a request. After it has been told of a denial, the client may try again.
    pub fn admit_request(&self, to: &Destination) -> Result<Arc<Admission>, Refusal> {
        let admission = self.admit(to).inspect_err(|_| *self.admitted.lock() = None);
        admission.and_then(|admission| admission.check().map(|()| admission)).map_err(Refusal::Connection)
    }

    async fn converse(self, mut stream: Stream) -> Next {
        let speech = match stream.protocol() {
            Some(b"h2") => Speech::Http2,
            Some(b"http/1.1" | b"http/1.0") => Speech::Http1,
            _ => match self.listen(&mut stream).await {
                Ok(Heard::Client(speech)) => speech,
                Ok(Heard::Server(tunnel)) => return tunnel.relay(stream).await.map(|()| None),
                Ok(Heard::Nothing) => return Ok(None),
                Err(refusal) => return refusal.say(stream).await.map(|()| None),
            },
        };
        match speech {
            Speech::Tls if !self.encrypted => self.answer_tls(stream).await,
            Speech::Http1 => {
                let gateway = self.gateway.clone();
                match self.serve_http1(stream).await? {
                    Some((Switch::Connect(to), stream)) => Ok(Some((Self::new(gateway, to, false), stream))),
                    Some((Switch::WebSocket(socket), stream)) => socket.relay(stream).await.map(|()| None),
                    None => Ok(None),
                }
            }
            Speech::Http2 => self.serve_http2(stream).await.map(|()| None),
            Speech::Tls | Speech::Other => self.tunnel(stream, false).await,
        }
    }

    async fn tunnel(&self, stream: Stream, passthrough: bool) -> Next {
        match Tunnel::open(self, passthrough, stream.protocol()).await {
            Ok(tunnel) => tunnel.relay(stream).await,
            Err(refusal) => refusal.say(stream).await,
        }
        .map(|()| None)
    }

    /// Waits until one side has shown what the connection speaks.
    async fn listen(&self, stream: &mut Stream) -> Result<Heard, Refusal> {
        let pause = if GREETING_PORTS.contains(&self.to.port) { Duration::ZERO } else { PAUSE };
        if stream.unread().is_empty() && timeout(pause, stream.look_further()).await.is_err() {
            let admitted = self.admit(&self.to);
            let web = is_web_port(self.to.port);
            if !web && admitted.as_ref().is_ok_and(|admission| Tunnel::may_open(self, admission)) {
                let mut tunnel = Tunnel::open(self, false, stream.protocol()).await?;
                tokio::select! {
                    _ = stream.look_further() => {}
                    () = tunnel.greeted() => return Ok(Heard::Server(Box::new(tunnel))),
                }
                // It would be dialled again at once.
                if sniff::of_client(stream.unread()) == Some(Speech::Other) {
                    return Ok(Heard::Server(Box::new(tunnel)));
                }
            } else {
                let patience = admitted.as_ref().map_or(HESITATION, |_| if web { IDLE } else { STALL });
                if timeout(patience, stream.look_further()).await.is_err() {
                    return Err(admitted.map_or_else(Refusal::Connection, |_| Refusal::Silent));
                }
            }
        }
        if stream.unread().is_empty() {
            // A connection that is only opened and closed is decided all the same.
            let _ = self.admit(&self.to);
            return Ok(Heard::Nothing);
        }
        loop {
            if let Some(speech) = sniff::of_client(stream.unread()) {
                return Ok(Heard::Client(speech));
            } else if !matches!(timeout(HESITATION, stream.look_further()).await, Ok(Ok(true))) {
                return Ok(Heard::Client(if is_web_port(self.to.port) {
                    Speech::Http1
                } else {
                    Speech::Other
                }));
            }
        }
    }

    async fn answer_tls(mut self, mut stream: Stream) -> Next {
        let admitted = self.admit(&self.to);
        let hello = timeout(STALL, read_hello(&mut stream)).await??;
        // The certificate is for whatever the client asked for, so that it can read a refusal.
        let name = hello.client_hello().server_name().map_or(Some(self.to.host.clone()), Host::parse);
        self.name_agrees = name.as_ref() == Some(&self.to.host);
        if self.gateway.actor.network().passes_through(&self.to.host, self.to.port)
            && let Ok(admission) = admitted
        {
            match Tunnel::authorise(&self, &admission, true) {
                Ok(_) => return self.tunnel(stream, true).await,
                Err(denial) => *self.admitted.lock() = Some((self.to.clone(), Err(denial))),
            }
        }
        let offered = hello.client_hello().alpn().map(|protocols| protocols.map(<[u8]>::to_vec).collect());
        let server = self.gateway.authority.server_for(name.as_ref().unwrap_or(&self.to.host), offered);
        stream.discard_unread();
        let handshake =
            StartHandshake::from_parts(hello, stream).into_stream(server.map_err(io::Error::other)?);
        let stream = Stream::tls(timeout(STALL, handshake).await??);
        Ok(Some((Self { encrypted: true, may_proxy: false, ..self }, stream)))
    }
}

enum Heard {
    Client(Speech),
    Server(Box<Tunnel>),
    Nothing,
}

/// Leaves what it has read in the stream, which a passthrough host gets as it is.
async fn read_hello(stream: &mut Stream) -> io::Result<Accepted> {
    let (mut acceptor, mut fed) = (Acceptor::default(), 0);
    loop {
        while fed < stream.unread().len() {
            fed += acceptor.read_tls(&mut &stream.unread()[fed..])?;
        }
        match acceptor.accept().map_err(|(error, _)| io::Error::other(error))? {
            Some(hello) => return Ok(hello),
            None if fed < 64 << 10 && stream.look_further().await? => {}
            None => return Err(io::ErrorKind::InvalidData.into()),
        }
    }
}
