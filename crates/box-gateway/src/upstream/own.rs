//! A request of the box's own, to a server that the user or a preset has named.

use box_core::config::Caller;
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::header::HOST;
use hyper::{StatusCode, Uri};
use hyper_util::rt::TokioIo;

use super::dial::connect_to;
use super::{Proxies, Trust};
use crate::directory::Destination;
use crate::stream::Stream;

const MAX_REPLY: usize = 1 << 20;

pub(crate) type Failure = Box<dyn std::error::Error + Send + Sync>;

pub(crate) struct Endpoint {
    url: Uri,
    to: Destination,
    trust: Trust,
    proxies: Proxies,
}

impl Endpoint {
    /// `None` if it is not a URL.
    pub fn new(url: &str, caller: &Caller) -> Option<Self> {
        let url: Uri = url.parse().ok()?;
        let port = if url.scheme_str()? == "https" { 443 } else { 80 };
        let to = Destination::parse(url.authority()?.as_str(), Some(port))?;
        Some(Self { url, to, trust: Trust::new(caller), proxies: Proxies::new(caller) })
    }

    async fn connect(&self) -> Result<Stream, Failure> {
        let Self { to, trust, .. } = self;
        if self.url.scheme_str() != Some("https") {
            return Ok(Stream::tcp(connect_to((to.host.as_str(), to.port)).await?)?);
        }
        let stream = match self.proxies.choose(to, false)? {
            Some(proxy) => proxy.connect(proxy.reach(trust).await?, &to.host.with_port(to.port)).await?,
            None => Stream::tcp(connect_to((to.host.as_str(), to.port)).await?)?,
        };
        Ok(trust.secure(stream, &to.host, Vec::new()).await?)
    }

    pub async fn post(
        &self,
        headers: &[(&str, &str)],
        body: impl Into<Bytes>,
    ) -> Result<(StatusCode, Bytes), Failure> {
        let request = hyper::Request::post(self.url.path_and_query().map_or("/", |own| own.as_str()))
            .header(HOST, self.url.authority().map_or("", |own| own.as_str()));
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(self.connect().await?)).await?;
        let body = Full::new(body.into());
        let exchange = async move {
            let (head, body) = sender.send_request(request.body(body)?).await?.into_parts();
            Ok((head.status, Limited::new(body, MAX_REPLY).collect().await?.to_bytes()))
        };
        tokio::join!(exchange, connection).0
    }
}
