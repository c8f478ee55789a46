//! Puts a question to `approvals.reviewer`, from outside every sandbox.

use std::sync::Arc;

use box_core::LoadError;
use box_core::approvals::{INSTRUCTIONS, Reviewer};
use box_core::config::{self, Caller, ReviewerKind, Source};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::Uri;
use hyper::header::{CONTENT_TYPE, HOST};
use hyper_util::rt::TokioIo;
use serde_json::{Value as Json, json};
use tokio::net::TcpStream;
use tokio::runtime::Handle;

use crate::credentials::Secrets;
use crate::directory::Destination;
use crate::stream::Stream;
use crate::upstream::{Proxies, Trust};

const MAX_REPLY: usize = 1 << 20;

type Failure = Box<dyn std::error::Error + Send + Sync>;

struct Endpoint {
    url: Uri,
    to: Destination,
    model: String,
    anthropic: bool,
    trust: Trust,
    proxies: Proxies,
}

/// `hidden` are the variables that hold the run's secrets.
pub fn reviewer(
    settings: &config::Reviewer,
    secrets: &Secrets,
    caller: &Caller,
    hidden: Vec<String>,
    runtime: Handle,
) -> Result<Reviewer, LoadError> {
    let (timeout, runner, censor) = (settings.timeout, secrets.runner(), secrets.censor());
    let ReviewerKind::Endpoint { url, model, anthropic } = &settings.kind else {
        let words =
            if let Some((Source::Command(words), _)) = &settings.source { words.clone() } else { Vec::new() };
        return Ok(Box::new(move |case| {
            let output = runner
                .run(&words, censor(case).as_bytes(), &hidden, timeout)
                .map_err(|error| error.to_string())?;
            Ok(String::from_utf8_lossy(&output).into())
        }));
    };
    let place = |url: Uri| {
        Some((
            Destination::parse(
                url.authority()?.as_str(),
                Some(if url.scheme_str()? == "https" { 443 } else { 80 }),
            )?,
            url,
        ))
    };
    let (to, url) = url
        .parse()
        .ok()
        .and_then(place)
        .ok_or_else(|| LoadError::about("approvals.reviewer", "`url` is not a URL", "correct it"))?;
    let key = settings.source.as_ref().map(|(source, place)| secrets.keep(source, place)).transpose()?;
    let endpoint = Arc::new(Endpoint {
        url,
        to,
        model: model.clone(),
        anthropic: *anthropic,
        trust: Trust::new(caller),
        proxies: Proxies::new(caller),
    });
    Ok(Box::new(move |case| {
        let key = key.as_ref().map(|key| key()).transpose()?;
        let reply = runtime.block_on(async {
            tokio::time::timeout(timeout, endpoint.ask(&censor(case), key.as_deref())).await
        });
        let reply = reply.map_err(|_| "it did not answer in time")?.map_err(|error| error.to_string())?;
        Ok(key.map_or(reply.clone(), |key| reply.replace(&key, "[REDACTED]")))
    }))
}

impl Endpoint {
    async fn connect(&self) -> Result<Stream, Failure> {
        let Self { to, trust, .. } = self;
        if self.url.scheme_str() != Some("https") {
            return Ok(Stream::tcp(TcpStream::connect((to.host.as_str(), to.port)).await?)?);
        }
        let stream = match self.proxies.choose(to, false)? {
            Some(proxy) => proxy.connect(proxy.reach(trust).await?, &to.host.with_port(to.port)).await?,
            None => Stream::tcp(TcpStream::connect((to.host.as_str(), to.port)).await?)?,
        };
        Ok(trust.secure(stream, &to.host, Vec::new()).await?)
    }

    async fn ask(&self, case: &str, key: Option<&str>) -> Result<String, Failure> {
        let target = self.url.path_and_query().map_or("/", |own| own.as_str());
        let mut request = hyper::Request::post(target)
            .header(HOST, self.url.authority().map_or("", |own| own.as_str()))
            .header(CONTENT_TYPE, "application/json");
        let case = json!({ "role": "user", "content": case });
        let (body, credential) = if self.anthropic {
            request = request.header("anthropic-version", "2023-06-01");
            (
                json!({ "model": self.model, "max_tokens": 1024, "system": INSTRUCTIONS, "messages": [case] }),
                key.map(|key| ("x-api-key", key.into())),
            )
        } else {
            (
                json!({ "model": self.model, "messages": [{ "role": "system", "content": INSTRUCTIONS }, case] }),
                key.map(|key| ("authorization", format!("Bearer {key}"))),
            )
        };
        let request =
            credential.into_iter().fold(request, |request, (name, value)| request.header(name, value));
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(self.connect().await?)).await?;
        let exchange = async move {
            let response =
                sender.send_request(request.body(Full::new(Bytes::from(body.to_string())))?).await?;
            if !response.status().is_success() {
                return Err(format!("it answered {}", response.status()).into());
            }
            let reply: Json = serde_json::from_slice(
                &Limited::new(response.into_body(), MAX_REPLY).collect().await?.to_bytes(),
            )?;
            let text = match self.anthropic {
                true => {
                    reply["content"].as_array().into_iter().flatten().find_map(|block| block["text"].as_str())
                }
                false => reply["choices"][0]["message"]["content"].as_str(),
            };
            Ok::<_, Failure>(text.ok_or("its reply has no text")?.into())
        };
        tokio::join!(exchange, connection).0
    }
}
