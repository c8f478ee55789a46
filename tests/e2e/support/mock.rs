//! An HTTP server on loopback that remembers what reached it.

use std::convert::Infallible;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::{HeaderMap, Request, Response};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::PrivatePkcs8KeyDer;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::runtime::Runtime;
use tokio_rustls::TlsAcceptor;

use super::Project;

/// The names in the mocks' certificate.
pub const HOSTS: &str = "model.test api.test other.test host.box.internal";

pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

static CERTIFICATES: LazyLock<(String, TlsAcceptor)> = LazyLock::new(|| {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, "mock CA");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let (key, names) = (KeyPair::generate().unwrap(), HOSTS.split(' ').map(String::from).collect::<Vec<_>>());
    let certificate = CertificateParams::new(names).unwrap().signed_by(&key, &authority).unwrap();
    #[expect(deprecated, reason = "the provider that box uses")]
    let server = rustls::ServerConfig::builder()
        .with_no_client_auth()
        .with_single_cert(vec![certificate.into()], PrivatePkcs8KeyDer::from(key.serialize_der()).into());
    (authority.pem(), Arc::new(server.unwrap()).into())
});

pub type Reply = Response<BoxBody<Bytes, Infallible>>;

#[derive(Clone, Debug)]
pub struct Seen {
    pub method: String,
    pub target: String,
    pub headers: HeaderMap,
    /// As much as has arrived.
    pub body: Vec<u8>,
}

impl Seen {
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }
}

struct State {
    seen: Mutex<Vec<Seen>>,
    connections: AtomicUsize,
    answer: Box<dyn Fn(&Seen) -> Reply + Send + Sync>,
}

/// It speaks TLS and plain HTTP on one port.
pub struct Mock {
    pub port: u16,
    state: Arc<State>,
    accepting: tokio::task::JoinHandle<()>,
}

pub fn reply(status: u16, body: impl Into<Bytes>) -> Reply {
    Response::builder().status(status).body(Full::new(body.into()).boxed()).unwrap()
}

impl Mock {
    pub fn ok() -> Self {
        Self::new(|_| reply(200, "ok\n"))
    }

    pub fn new(answer: impl Fn(&Seen) -> Reply + Send + Sync + 'static) -> Self {
        let listener = RUNTIME.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let state =
            Arc::new(State { seen: Mutex::default(), connections: 0.into(), answer: Box::new(answer) });
        let (port, shared) = (listener.local_addr().unwrap().port(), state.clone());
        let accepting = RUNTIME.spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                shared.connections.fetch_add(1, SeqCst);
                let state = shared.clone();
                tokio::spawn(async move {
                    let mut first = [0];
                    if stream.peek(&mut first).await.is_ok() && first != [0x16] {
                        serve(state, stream).await;
                    } else if let Ok(stream) = CERTIFICATES.1.accept(stream).await {
                        serve(state, stream).await;
                    }
                });
            }
        });
        Self { port, state, accepting }
    }

    pub fn url(&self, host: &str) -> String {
        format!("https://{host}:{}", self.port)
    }

    pub fn seen(&self) -> Vec<Seen> {
        self.state.seen.lock().clone()
    }

    pub fn connections(&self) -> usize {
        self.state.connections.load(SeqCst)
    }
}

impl Drop for Mock {
    fn drop(&mut self) {
        self.accepting.abort();
    }
}

async fn serve(state: Arc<State>, stream: impl AsyncRead + AsyncWrite + Unpin) {
    let service = service_fn(|request: Request<Incoming>| async {
        let (head, mut body) = request.into_parts();
        let index = {
            let mut seen = state.seen.lock();
            seen.push(Seen {
                method: head.method.to_string(),
                target: head.uri.to_string(),
                headers: head.headers,
                body: Vec::new(),
            });
            seen.len() - 1
        };
        while let Some(frame) = body.frame().await {
            let data = frame?.into_data().unwrap_or_default();
            state.seen.lock()[index].body.extend(data);
        }
        let seen = state.seen.lock()[index].clone();
        Ok::<_, hyper::Error>((state.answer)(&seen))
    });
    let _ = hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(stream), service).await;
}

/// A `[network]` table that reaches the mocks by their names.
pub const NETWORK: &str = "\n[network]\nallow = [\"*.test\"]\nallow_private = [\"*.test\"]\n";

impl Project {
    /// Makes `box` find the mocks by their names, and trust their certificate.
    pub fn with_mocks(self) -> Self {
        self.write("~/mock-ca.pem", &CERTIFICATES.0);
        let file = self.at("~/mock-ca.pem");
        self.resolving(HOSTS).env("SSL_CERT_FILE", file.to_str().unwrap())
    }
}
