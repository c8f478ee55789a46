//! One connection from a sandbox: its `net:connect`, its TLS, and then its requests.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use box_core::host::Host;
use box_core::{Denial, Request};
use hyper::client::conn::http1::SendRequest;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::LazyConfigAcceptor;

use crate::Gateway;
use crate::body::Body;
use crate::directory::Destination;
use crate::refusal::Refusal;

/// For the TLS handshake, for a request's head, and between requests.
const PATIENCE: Duration = Duration::from_secs(60);
/// How long a refused client has to show that it speaks HTTP.
const REFUSED_PATIENCE: Duration = Duration::from_secs(3);
const TLS_HANDSHAKE: u8 = 0x16;

pub(crate) struct Connection {
    pub gateway: Arc<Gateway>,
    pub to: Destination,
    pub encrypted: bool,
    /// Whether the TLS server name, if there was one, is the destination's.
    pub name_agrees: bool,
    /// The verdict of `net:connect`: whether its permit names the host. A denial is not acted on
    /// by closing, since only a reply to a request can say why.
    pub admitted: Result<bool, Denial>,
    /// How much of the history that verdict has been checked against.
    pub seen: Mutex<u64>,
    pub upstream: Mutex<Option<SendRequest<Body>>>,
}

pub(crate) async fn serve(gateway: Arc<Gateway>, stream: TcpStream) {
    if let Err(error) = accept(gateway, stream).await {
        tracing::debug!("a connection ended early: {error}");
    }
}

impl Gateway {
    pub(crate) fn connect_request(&self, to: &Destination) -> Request {
        Request::connect(&to.host, to.port, &[]).with_standing(self.network.standing(&to.host, to.port))
    }
}

async fn accept(gateway: Arc<Gateway>, mut stream: TcpStream) -> io::Result<()> {
    let to = gateway.directory.destination(stream.local_addr()?.ip()).ok_or(io::ErrorKind::NotFound)?;
    stream.set_nodelay(true)?;
    let admitted = gateway.actor.decide(gateway.connect_request(&to)).map(|permit| {
        let named = permit.names_host(to.host.as_str());
        // Only an address that is dialled has an outcome.
        permit.release();
        named
    });
    let mut first = [0; 8];
    let patience = if admitted.is_ok() { PATIENCE } else { REFUSED_PATIENCE };
    let length = timeout(patience, stream.peek(&mut first)).await.unwrap_or(Ok(0))?;
    let encrypted = first[0] == TLS_HANDSHAKE;
    let mut method = first[..length].iter().take_while(|&&byte| byte != b' ');
    if !encrypted && (length == 0 || !method.all(u8::is_ascii_alphabetic)) {
        // Many clients of other protocols show their user a line that they do not understand.
        let refusal = admitted
            .map_or_else(Refusal::Connection, |_| Refusal::Unimplemented("a protocol other than HTTP"));
        stream.write_all(format!("{refusal}\r\n").as_bytes()).await?;
        stream.shutdown().await?;
        // Closing with input unread would reset the connection, and the line could be lost.
        return timeout(REFUSED_PATIENCE, tokio::io::copy(&mut stream, &mut tokio::io::sink()))
            .await?
            .map(drop);
    }
    let mut connection = Connection {
        gateway,
        to,
        encrypted,
        name_agrees: true,
        admitted,
        seen: Mutex::new(0),
        upstream: Mutex::new(None),
    };
    if !encrypted {
        return connection.speak_http(stream).await;
    }

    let handshake = async {
        let hello = LazyConfigAcceptor::new(Default::default(), stream).await?;
        // The certificate is for whatever the client asked for, so that it can read a refusal.
        let name = hello.client_hello().server_name().and_then(Host::parse);
        let name = name.as_ref().unwrap_or(&connection.to.host);
        connection.name_agrees = *name == connection.to.host;
        hello.into_stream(connection.gateway.authority.server_for(name).map_err(io::Error::other)?).await
    };
    let stream = timeout(PATIENCE, handshake).await??;
    connection.speak_http(stream).await
}

impl Connection {
    async fn speak_http(self, stream: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<()> {
        let connection = Arc::new(self);
        let service = service_fn(|request| {
            let connection = connection.clone();
            async move { Ok::<_, Infallible>(connection.respond(request).await) }
        });
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(PATIENCE)
            .auto_date_header(false)
            .serve_connection(TokioIo::new(stream), service)
            .await
            .map_err(io::Error::other)
    }
}
