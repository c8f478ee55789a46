//! The real lookup and connection, made only once a request has been permitted.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use box_core::config::Caller;
use box_core::host::HOST_LOOPBACK;
use box_core::{Outcome, Reason, Request, Standing};
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, lookup_host};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use crate::body::Body;
use crate::directory::Destination;
use crate::refusal::Refusal;
use crate::{Gateway, floor};

/// For the lookup, for each address, and for the TLS handshake.
const PATIENCE: Duration = Duration::from_secs(15);

#[derive(Debug, thiserror::Error)]
pub(crate) enum DialError {
    #[error("cannot resolve the host: {0}")]
    Lookup(io::Error),
    #[error("cannot connect to the host: {0}")]
    Connect(io::Error),
    #[error("cannot establish TLS with the host: {0}. To trust a private CA, set SSL_CERT_FILE for `box`")]
    Tls(io::Error),
}

/// The roots that upstream servers are verified against, loaded at first use.
pub(crate) struct Trust {
    file: Option<PathBuf>,
    directories: Vec<PathBuf>,
    connector: OnceLock<TlsConnector>,
}

/// Where distributions keep their bundle. The supervisor's own environment is another client's.
const SYSTEM_BUNDLES: [&str; 5] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

impl Trust {
    pub fn new(caller: &Caller) -> Self {
        let directories = caller.var("SSL_CERT_DIR").into_iter().flat_map(std::env::split_paths);
        Self {
            file: caller.var("SSL_CERT_FILE").map(|file| caller.cwd.join(file)),
            directories: directories.map(|directory| caller.cwd.join(directory)).collect(),
            connector: OnceLock::new(),
        }
    }

    fn connector(&self) -> &TlsConnector {
        self.connector.get_or_init(|| {
            let system = || SYSTEM_BUNDLES.iter().map(PathBuf::from).find(|bundle| bundle.exists());
            let file = self.file.clone().or_else(system);
            let places = self.directories.iter().map(|directory| (None, Some(directory.as_path())));
            let mut roots = RootCertStore::empty();
            for (file, directory) in places.chain([(file.as_deref(), None)]) {
                let loaded = rustls_native_certs::load_certs_from_paths(file, directory);
                loaded.errors.iter().for_each(|error| tracing::warn!("trust store: {error}"));
                roots.add_parsable_certificates(loaded.certs);
            }
            let mut client = ClientConfig::builder_with_provider(crate::cryptography())
                .with_safe_default_protocol_versions()
                .expect("the default provider supports the default versions")
                .with_root_certificates(roots)
                .with_no_client_auth();
            client.alpn_protocols = vec![b"http/1.1".to_vec()];
            Arc::new(client).into()
        })
    }
}

async fn patiently<T>(step: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout(PATIENCE, step).await?
}

impl Gateway {
    /// `named` says that a permit names this very host, which is what opens the host's loopback.
    pub(crate) async fn dial(
        &self,
        to: &Destination,
        encrypted: bool,
        named: bool,
    ) -> Result<SendRequest<Body>, Refusal> {
        let stream = self.connect(to, named).await?;
        if !encrypted {
            return speak_http(stream).await;
        }
        let name = ServerName::try_from(to.host.to_string())
            .map_err(|error| DialError::Tls(io::Error::other(error)))?;
        speak_http(patiently(self.trust.connector().connect(name, stream)).await.map_err(DialError::Tls)?)
            .await
    }

    async fn connect(&self, to: &Destination, named: bool) -> Result<TcpStream, Refusal> {
        let Destination { host, port } = to;
        let to_host = host.as_str() == HOST_LOOPBACK;
        let addresses: Vec<IpAddr> = if to_host {
            vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]
        } else {
            let found = patiently(lookup_host((host.as_str(), *port))).await.map_err(DialError::Lookup)?;
            found.map(|address| address.ip().to_canonical()).collect()
        };
        let mut failure = None;
        for address in addresses {
            let refusal = if !to_host {
                floor::refusal(address, self.network.may_be_private(host, *port))
            } else if named || self.network.names(host, *port) {
                None
            } else {
                Some(Reason::new(
                    "address_floor",
                    "The host's loopback is reached only by a permit that names `host.box.internal`.",
                ))
            };
            let standing = refusal.map_or_else(|| self.network.standing(host, *port), Standing::Refused);
            let request = Request::connect(host, *port, &floor::spellings(address)).with_standing(standing);
            let permit = self.decide(request).await.map_err(Refusal::Connection)?;
            let connected = patiently(TcpStream::connect((address, *port))).await;
            let outcome = if connected.is_ok() { Outcome::Happened } else { Outcome::Failed };
            permit.finish(outcome).map_err(Refusal::Connection)?;
            match connected.and_then(|stream| stream.set_nodelay(true).map(|()| stream)) {
                Ok(stream) => return Ok(stream),
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        Err(DialError::Connect(failure.unwrap_or_else(|| io::ErrorKind::AddrNotAvailable.into())).into())
    }
}

async fn speak_http(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> Result<SendRequest<Body>, Refusal> {
    let (sender, connection) = handshake(TokioIo::new(stream)).await.map_err(Refusal::Upstream)?;
    // It ends when the sender and the last reply are dropped. Its errors surface through those.
    tokio::spawn(connection);
    Ok(sender)
}
