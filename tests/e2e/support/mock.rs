//! An HTTP server on loopback that remembers what reached it.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::{HeaderMap, Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::PrivatePkcs8KeyDer;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::runtime::Runtime;
use tokio_rustls::TlsAcceptor;

use super::Project;

/// The names that lead to the mocks.
pub const HOSTS: &str = "model.test api.test other.test host.box.internal";

/// These are in their certificate too, and are reached only through a mock proxy.
const PUBLIC_HOSTS: &str = "far.example github.com registry.npmjs.org pypi.org files.pythonhosted.org \
                            index.crates.io static.crates.io proxy.golang.org api.anthropic.com \
                            platform.claude.com api.openai.com auth.openai.com chatgpt.com \
                            bedrock-runtime.us-west-2.amazonaws.com prod.us-east-1.auth.desktop.kiro.dev \
                            runtime.us-east-1.kiro.dev";

pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

pub struct Certificates {
    pub authority: String,
    /// The server's certificate and key.
    pub identity: String,
    pub server: rustls::ServerConfig,
}

pub static CERTIFICATES: LazyLock<Certificates> = LazyLock::new(|| {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.key_usages = vec![rcgen::KeyUsagePurpose::KeyCertSign];
    authority.distinguished_name.push(DnType::CommonName, "mock CA");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let names: Vec<_> = HOSTS.split(' ').chain(PUBLIC_HOSTS.split(' ')).map(String::from).collect();
    let key = KeyPair::generate().unwrap();
    let mut leaf = CertificateParams::new(names).unwrap();
    leaf.use_authority_key_identifier_extension = true;
    let certificate = leaf.signed_by(&key, &authority).unwrap();
    let identity = [certificate.pem(), key.serialize_pem()].concat();
    let server =
        rustls::ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![certificate.into()], PrivatePkcs8KeyDer::from(key.serialize_der()).into());
    Certificates { authority: authority.pem(), identity, server: server.unwrap() }
});

pub type Reply = Response<BoxBody<Bytes, std::io::Error>>;

#[derive(Clone, Debug)]
pub struct Seen {
    pub method: String,
    pub target: String,
    pub http2: bool,
    /// With `host` in either version.
    pub headers: HeaderMap,
    /// As much as has arrived.
    pub body: Vec<u8>,
    /// Once the body has ended, whether it did so in good order.
    pub complete: Option<bool>,
}

impl Seen {
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap().trim_end())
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
    Response::builder()
        .status(status)
        .body(Full::new(body.into()).map_err(|never| match never {}).boxed())
        .unwrap()
}

impl Mock {
    pub fn ok() -> Self {
        Self::new(|_| reply(200, "ok\n"))
    }

    pub fn new(answer: impl Fn(&Seen) -> Reply + Send + Sync + 'static) -> Self {
        Self::speaking(&["h2", "http/1.1"], answer)
    }

    pub fn speaking(protocols: &[&str], answer: impl Fn(&Seen) -> Reply + Send + Sync + 'static) -> Self {
        let mut server = CERTIFICATES.server.clone();
        server.alpn_protocols = protocols.iter().map(|protocol| protocol.as_bytes().into()).collect();
        let acceptor = TlsAcceptor::from(Arc::new(server));
        let listener = RUNTIME.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let state =
            Arc::new(State { seen: Mutex::default(), connections: 0.into(), answer: Box::new(answer) });
        let (port, shared) = (listener.local_addr().unwrap().port(), state.clone());
        let accepting = RUNTIME.spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                shared.connections.fetch_add(1, SeqCst);
                let (state, acceptor) = (shared.clone(), acceptor.clone());
                tokio::spawn(async move {
                    let mut first = [0; 3];
                    if stream.peek(&mut first).await.is_ok() && first[0] != 0x16 {
                        serve(state, first == *b"PRI", stream).await;
                    } else if let Ok(stream) = acceptor.accept(stream).await {
                        serve(state, stream.get_ref().1.alpn_protocol() == Some(b"h2"), stream).await;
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

async fn serve(state: Arc<State>, http2: bool, stream: impl AsyncRead + AsyncWrite + Unpin) {
    // In a task of its own, so that it sees a body fail even when its connection has.
    let service = service_fn(|request| {
        let answer = tokio::spawn(answer(state.clone(), http2, request));
        async { answer.await.unwrap() }
    });
    let stream = TokioIo::new(stream);
    let _ = if http2 {
        hyper::server::conn::http2::Builder::new(TokioExecutor::new()).serve_connection(stream, service).await
    } else {
        hyper::server::conn::http1::Builder::new().serve_connection(stream, service).await
    };
}

async fn answer(state: Arc<State>, http2: bool, request: Request<Incoming>) -> hyper::Result<Reply> {
    let (mut head, mut body) = request.into_parts();
    if let Some(authority) = head.uri.authority().filter(|_| http2) {
        head.headers.insert("host", authority.as_str().try_into().unwrap());
    }
    let (method, target) = (head.method.to_string(), head.uri.path_and_query().unwrap().to_string());
    let index = {
        let mut seen = state.seen.lock();
        seen.push(Seen { method, target, http2, headers: head.headers, body: Vec::new(), complete: None });
        seen.len() - 1
    };
    while let Some(frame) = body.frame().await {
        let frame = frame.inspect_err(|_| state.seen.lock()[index].complete = Some(false))?;
        state.seen.lock()[index].body.extend(frame.into_data().unwrap_or_default());
    }
    state.seen.lock()[index].complete = Some(true);
    let seen = state.seen.lock()[index].clone();
    Ok(tokio::task::block_in_place(|| (state.answer)(&seen)))
}

/// A `[network]` table that reaches the mocks by their names.
pub const NETWORK: &str = "\n[network]\nallow = [\"*.test\"]\nallow_private = [\"*.test\"]\n";

impl Project {
    /// Makes `box` find the mocks by their names, and trust their certificate.
    pub fn with_mocks(self) -> Self {
        self.write("~/mock-ca.pem", &CERTIFICATES.authority);
        self.write("~/mock.pem", &CERTIFICATES.identity);
        let file = self.at("~/mock-ca.pem");
        self.resolving(HOSTS).env("SSL_CERT_FILE", file.to_str().unwrap())
    }
}
