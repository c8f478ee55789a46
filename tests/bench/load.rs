//! The client of the gateway's benchmark. It honours HTTPS_PROXY, and does as little else as it can.
//!
//! For each line `KIND PORT COUNT` that it reads, it prints one figure.

use std::sync::Arc;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rustls::client::Resumption;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

const ROUND: Duration = Duration::from_secs(1);

struct Client {
    tls: TlsConnector,
    /// Looked up once, so that a resolver is not what is measured.
    address: std::net::SocketAddr,
    /// The request that opens a tunnel through a proxy.
    connect: Option<String>,
    port: u16,
    token: String,
}

type Connection = BufReader<TlsStream<BufReader<TcpStream>>>;

impl Client {
    fn new(port: u16) -> Self {
        let variable = |name| std::env::var(name).ok();
        let mut roots = rustls::RootCertStore::empty();
        let bundle = CertificateDer::pem_file_iter(variable("SSL_CERT_FILE").unwrap()).unwrap();
        roots.add_parsable_certificates(bundle.flatten());
        // What every peer has, so that each handshake is the same and whole.
        let provider =
            CryptoProvider { kx_groups: vec![aws_lc_rs::kx_group::X25519], ..aws_lc_rs::default_provider() };
        let builder = rustls::ClientConfig::builder_with_provider(provider.into());
        let mut config = builder
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        config.resumption = Resumption::disabled();

        let target = format!("api.test:{port}");
        let proxy =
            variable("HTTPS_PROXY").map(|url| url.replace("http://", "").replace("localhost", "127.0.0.1"));
        let (login, place) = proxy.as_deref().map(|url| url.rsplit_once('@').unwrap_or(("", url))).unzip();
        let connect = login.map(|login| {
            format!(
                "CONNECT {target} HTTP/1.1\r\nHost: {target}\r\nProxy-Authorization: Basic {}\r\n\r\n",
                STANDARD.encode(login)
            )
        });
        let address =
            std::net::ToSocketAddrs::to_socket_addrs(place.unwrap_or(&target)).unwrap().next().unwrap();
        Self { tls: Arc::new(config).into(), address, connect, port, token: variable("API_TOKEN").unwrap() }
    }

    async fn open(&self, buffer: usize) -> Connection {
        let stream = TcpStream::connect(self.address).await.unwrap();
        stream.set_nodelay(true).unwrap();
        let mut stream = BufReader::with_capacity(buffer, stream);
        if let Some(connect) = &self.connect {
            stream.write_all(connect.as_bytes()).await.unwrap();
            read_head(&mut stream).await;
        }
        BufReader::with_capacity(
            buffer,
            self.tls.connect("api.test".try_into().unwrap(), stream).await.unwrap(),
        )
    }

    fn request(&self, path: &str) -> String {
        format!(
            "GET {path} HTTP/1.1\r\nHost: api.test:{}\r\nAuthorization: Bearer {}\r\n\r\n",
            self.port, self.token
        )
    }
}

/// Returns the body's length, if the head gives one.
async fn read_head(stream: &mut BufReader<impl AsyncRead + Unpin>) -> Option<u64> {
    let (mut line, mut length) = (String::new(), None);
    stream.read_line(&mut line).await.unwrap();
    assert!(line.starts_with("HTTP/1.1 200"), "{line}");
    while line != "\r\n" {
        line.clear();
        assert!(stream.read_line(&mut line).await.unwrap() > 0);
        if let Some((_, value)) =
            line.split_once(':').filter(|(name, _)| name.eq_ignore_ascii_case("content-length"))
        {
            length = value.trim().parse().ok();
        }
    }
    length
}

/// Returns the body's length.
async fn fetch(connection: &mut Connection, request: &str) -> u64 {
    connection.write_all(request.as_bytes()).await.unwrap();
    let declared = read_head(connection).await;
    let mut total = 0;
    loop {
        let mut line = String::new();
        let length = match declared {
            Some(length) => length,
            None => connection
                .read_line(&mut line)
                .await
                .map(|_| u64::from_str_radix(line.trim(), 16).unwrap())
                .unwrap(),
        };
        let framed = length + if declared.is_some() { 0 } else { 2 };
        assert_eq!(
            tokio::io::copy_buf(&mut connection.take(framed), &mut tokio::io::sink()).await.unwrap(),
            framed
        );
        total += length;
        if declared.is_some() || length == 0 {
            return total;
        }
    }
}

async fn measure(kind: &str, client: Arc<Client>, count: usize) -> f64 {
    let (mut tasks, reconnects) = (JoinSet::new(), kind == "connections");
    let mut connections = Vec::new();
    for _ in 0..count {
        connections.push(client.open(if kind == "download" { 256 << 10 } else { 4096 }).await);
        if kind == "requests" {
            fetch(connections.last_mut().unwrap(), &client.request("/small")).await;
        }
    }
    let start = Instant::now();
    for mut connection in connections {
        let client = client.clone();
        match kind {
            "download" => tasks
                .spawn(async move { fetch(&mut connection, &client.request("/large")).await as f64 / 1e6 }),
            "streams" => {
                tasks.spawn(async move { fetch(&mut connection, &client.request("/stream")).await as f64 })
            }
            _ => tasks.spawn(async move {
                let (request, mut done) = (client.request("/small"), 0.0);
                while start.elapsed() < ROUND {
                    if reconnects {
                        connection.shutdown().await.unwrap();
                        connection = client.open(4096).await;
                    }
                    assert_eq!(fetch(&mut connection, &request).await, 1024);
                    done += 1.0;
                }
                done
            }),
        };
    }
    let total: f64 = tasks.join_all().await.into_iter().sum();
    if kind == "streams" { total } else { total / start.elapsed().as_secs_f64() }
}

pub fn main() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    for line in std::io::stdin().lines().map(Result::unwrap) {
        let [kind, port, count] = line.split(' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
        println!(
            "{}",
            runtime.block_on(measure(
                kind,
                Client::new(port.parse().unwrap()).into(),
                count.parse().unwrap()
            ))
        );
    }
}
