//! One connection from a sandbox: its `net:connect`, its TLS, and what it turns out to speak.

mod activity;
pub(crate) mod anchors;
pub(crate) mod authority;
mod server;
pub(crate) mod sniff;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use box_core::approvals::Answers;
use box_core::host::{Host, PROXY_ADDRESS, SANDBOX_ADDRESS, is_web_port};
use box_core::{Action, Denial, Ongoing, Permit, Request};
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
/// How much a client may send while its connection waits for an answer.
const MAX_UNASKED: usize = 256 << 10;

/// A permitted `net:connect`.
pub(crate) struct Admission {
    pub to: Destination,
    /// Whether its permit names the very host, or the port.
    pub names_host: bool,
    pub names_port: bool,
    /// What has been said about the connection.
    pub answers: Option<Answers>,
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

/// `steered` is where it was steered to, if that is not where it has arrived.
pub(crate) async fn serve(gateway: Arc<Gateway>, stream: TcpStream, steered: Option<SocketAddr>) {
    let converse = async {
        let steered = steered.map_or_else(|| stream.local_addr(), Ok)?;
        if steered == (SANDBOX_ADDRESS, 53).into() {
            return crate::dns::converse(&gateway.directory, stream).await;
        }
        let to = gateway.directory.destination(steered.ip()).ok_or(io::ErrorKind::NotFound)?;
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
        let (request, ongoing) = self.connection(to, None);
        let verdict = self
            .gateway
            .actor
            .decide(request.clone())
            .map(|permit| self.admission(to, permit, &request, ongoing));
        admitted.insert((to.clone(), verdict)).1.clone()
    }

    fn connection(&self, to: &Destination, carried: Option<&Answers>) -> (Request, Ongoing) {
        let (actor, Destination { host, port }) = (&self.gateway.actor, to);
        let answers = actor
            .answers_for(Action::NetConnect)
            .map(|own| carried.map_or(own.clone(), |carried| own.carry(carried)));
        let standing = actor.network().standing_to_connect(host, *port);
        let mut request =
            Request::connect(host, *port, &[]).with_standing(standing).with_answers(answers.as_ref());
        let ongoing = Ongoing::watch(actor, &mut request);
        (request, ongoing)
    }

    fn admission(
        &self,
        to: &Destination,
        permit: Permit,
        request: &Request,
        ongoing: Ongoing,
    ) -> Arc<Admission> {
        let (network, answers, Destination { host, port }) =
            (self.gateway.actor.network(), request.answers().cloned(), to);
        let names_host = permit.names("host", host.as_str())
            || network.names_host(host, *port)
            || answers.as_ref().is_some_and(Answers::names_its_target);
        let names_port = permit.names("port", &port.to_string()) || network.names_port(host, *port);
        // Only an address that is dialled has an outcome.
        permit.release();
        Arc::new(Admission { to: to.clone(), names_host, names_port, answers, ongoing: ongoing.into() })
    }

    /// As [`Self::admit`], for a request. `None` while that is a question, which is put off until the request
    /// has been seen. After it has been told of a denial, the client may try again.
    pub fn admit_request(&self, to: &Destination) -> Result<Option<Arc<Admission>>, Refusal> {
        match self.admit(to) {
            Err(denial) if denial.is_question() => Ok(None),
            Err(denial) => {
                *self.admitted.lock() = None;
                Err(Refusal::Connection(denial))
            }
            Ok(admission) => admission.check().map(|()| Some(admission)).map_err(Refusal::Connection),
        }
    }

    /// Has the connection's question asked, unless what was said about its request answers that.
    pub async fn admit_asking(&self, to: &Destination, carried: Option<&Answers>) -> Verdict {
        let (request, ongoing) = self.connection(to, carried);
        let admission =
            self.admission(to, self.gateway.decide(request.clone(), to).await?, &request, ongoing);
        *self.admitted.lock() = Some((to.clone(), Ok(admission.clone())));
        Ok(admission)
    }

    /// As [`Self::admit`], where no request will be seen. A client that leaves takes its question with it.
    async fn admit_stream(&self, stream: &mut Stream) -> Result<Verdict, Refusal> {
        let gone = async {
            while stream.unread().len() < MAX_UNASKED && stream.look_further().await.unwrap_or(false) {}
        };
        match self.admit(&self.to) {
            Err(denial) if denial.is_question() => tokio::select! {
                () = gone => Err(Refusal::Connection(denial)),
                verdict = self.admit_asking(&self.to, None) => Ok(self.admitted.lock().insert((self.to.clone(), verdict)).1.clone()),
            },
            verdict => Ok(verdict),
        }
    }

    async fn converse(self, mut stream: Stream) -> Next {
        let speech = match stream.protocol() {
            Some(b"h2") => Speech::Http2,
            Some(b"http/1.1" | b"http/1.0") => Speech::Http1,
            // Nothing is decided about a proxy's connection until it names a destination.
            _ if self.to.host.address().map(|own| (own, self.to.port).into())
                == Some(SocketAddr::V4(PROXY_ADDRESS)) =>
            {
                Speech::Http1
            }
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

    async fn tunnel(&self, mut stream: Stream, passthrough: bool) -> Next {
        if let Err(refusal) = self.admit_stream(&mut stream).await {
            return refusal.say(stream).await.map(|()| None);
        }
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
            let web = is_web_port(self.to.port);
            let admitted = if web { self.admit(&self.to) } else { self.admit_stream(stream).await? };
            if !stream.unread().is_empty() {
                return Box::pin(self.listen(stream)).await;
            }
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
                let refused = admitted.as_ref().is_err_and(|denial| !denial.is_question());
                let patience = if refused {
                    HESITATION
                } else if web {
                    IDLE
                } else {
                    STALL
                };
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
        let passes = self.gateway.actor.network().passes_through(&self.to.host, self.to.port);
        let admitted = if passes {
            self.admit_stream(&mut stream).await.map_err(io::Error::other)?
        } else {
            self.admit(&self.to)
        };
        let hello = timeout(STALL, read_hello(&mut stream)).await??;
        // The certificate is for whatever the client asked for, so that it can read a refusal.
        let name = hello.client_hello().server_name().map_or(Some(self.to.host.clone()), Host::parse);
        self.name_agrees = name.as_ref() == Some(&self.to.host);
        if passes && let Ok(admission) = admitted {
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
