//! Streamable HTTP: carries the frames of an MCP server's exchanges to the broker, and acts on its word.

mod bridge;
mod events;

use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use box_core::mcp::{Claims, Conversation, Handled, MAX_MESSAGE, Onward};
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::header::{ACCEPT, ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, HeaderValue};
use hyper::http::response::Parts;
use hyper::{HeaderMap, Method, Response};
use tokio::sync::mpsc::Sender;
use tokio::time::{interval, timeout};

use self::events::{Event, Events};
use crate::forward::{Answered, Outbound, Unanswered};
use crate::refusal::Refusal;
use crate::reply::{Reply, ReplyError};
use crate::upload::Upload;

const METHOD: &str = "mcp-method";
const NAME: &str = "mcp-name";
/// For a message of the box's own.
const PATIENCE: Duration = Duration::from_secs(30);
/// How often a stream's open requests are looked over.
const TICK: Duration = Duration::from_millis(250);
const MAX_REGISTRATION: usize = 64 << 10;

/// One exchange with an MCP server.
#[derive(Clone)]
pub(crate) struct Brokered(pub Arc<dyn Conversation>);

/// If it is dropped, the client has gone, and its calls must not be made.
struct Waiting<'a>(Option<&'a Brokered>);

impl Waiting<'_> {
    fn end(mut self) {
        self.0 = None;
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.iter().for_each(|brokered| drop(brokered.0.abandon("was left")));
    }
}

fn content_type(headers: &HeaderMap) -> String {
    let kinds = headers
        .get_all(CONTENT_TYPE)
        .iter()
        .map(|kind| String::from_utf8_lossy(kind.as_bytes()).to_ascii_lowercase());
    kinds.collect::<Vec<_>>().join(",")
}

/// Whether a body would be read as other text than its bytes say in UTF-8.
fn is_encoded(headers: &HeaderMap) -> bool {
    let other =
        |charset: &str| !charset.trim_start_matches(['=', ' ', '"']).replace('-', "").starts_with("utf8");
    headers.get_all(CONTENT_ENCODING).iter().any(|coding| coding != "identity")
        || content_type(headers).split("charset").skip(1).any(other)
}

fn claims(headers: &HeaderMap) -> Claims {
    let claim = |name| {
        let values: Vec<_> =
            headers.get_all(name).iter().map(|value| String::from_utf8_lossy(value.as_bytes())).collect();
        let text = (!values.is_empty()).then(|| values.join(","))?;
        let encoded =
            text.strip_prefix("=?base64?").and_then(|rest| STANDARD.decode(rest.strip_suffix("?=")?).ok());
        Some(encoded.map_or(text, |bytes| String::from_utf8_lossy(&bytes).into_owned()))
    };
    Claims { method: claim(METHOD), name: claim(NAME) }
}

async fn frame_of(outbound: &Outbound, upload: &mut Upload) -> Result<Bytes, Refusal> {
    let frame = upload.whole(MAX_MESSAGE as u64, &outbound.gateway.scratch).await?;
    frame.ok_or(Refusal::Frame("it is larger than the limit of 64 MiB"))
}

async fn whole(mut body: Reply) -> Result<Bytes, ReplyError> {
    let mut collected = Vec::new();
    while let Some(frame) = body.frame().await.transpose()? {
        collected.extend_from_slice(&frame.into_data().unwrap_or_default());
        if collected.len() > MAX_MESSAGE {
            return Err(ReplyError::LargeMessage);
        }
    }
    Ok(collected.into())
}

impl Outbound {
    /// Posts a message of the box's own in the client's session. `hear` gets each frame until it returns true.
    async fn post(&self, message: Vec<u8>, mut hear: impl Hearer) -> Result<Parts, Refusal> {
        let mut own = self.clone();
        let method = serde_json::from_slice::<serde_json::Value>(&message).ok();
        let method = method.and_then(|message| HeaderValue::try_from(message["method"].as_str()?).ok());
        let headers = &mut own.head.headers;
        let particular = |name: &str| {
            name.starts_with("mcp-param-")
                || [METHOD, NAME, "last-event-id", "content-length"].contains(&name)
        };
        let names: Vec<_> = headers.keys().filter(|name| particular(name.as_str())).cloned().collect();
        names.into_iter().for_each(|name| drop(headers.remove(name)));
        headers.extend(method.map(|method| (hyper::header::HeaderName::from_static(METHOD), method)));
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.insert(ACCEPT, HeaderValue::from_static("application/json, text/event-stream"));
        own.head.method = Method::POST;
        let mut upload = Upload::default();
        upload.replace(message.into());
        let exchange = async {
            let answered = own.ask(&mut upload).await.map_err(|unanswered| unanswered.refusal)?;
            let (head, body) = own.relay(answered).await?.into_parts();
            if !content_type(&head.headers).contains("text/event-stream") {
                hear.frame(whole(body).await?).await;
                return Ok(head);
            }
            let mut events = Events::new(body);
            while let Some(event) = events.next().await? {
                if let Some(message) = event.message()
                    && hear.frame(message).await
                {
                    break;
                }
            }
            Ok(head)
        };
        timeout(PATIENCE, exchange).await.unwrap_or(Err(Refusal::Late))
    }
}

/// Takes the frames of a reply, and says when it has had enough.
trait Hearer: Send {
    fn frame(&mut self, frame: Bytes) -> impl Future<Output = bool> + Send;
}

impl Hearer for () {
    async fn frame(&mut self, _: Bytes) -> bool {
        true
    }
}

impl Hearer for &Brokered {
    /// The broker keeps the reply to its own request from going onward.
    async fn frame(&mut self, frame: Bytes) -> bool {
        matches!(
            self.run(move |broker| broker.server_said(&frame)).await,
            Handled { onward: Onward::Nothing, back: None, .. }
        )
    }
}

impl Brokered {
    async fn run<T: Send + 'static>(&self, step: impl FnOnce(&dyn Conversation) -> T + Send + 'static) -> T {
        let conversation = self.0.clone();
        tokio::task::spawn_blocking(move || step(&*conversation))
            .await
            .expect("the runtime lives as long as the process")
    }

    /// False for a login to the same host, which sends a form or registers a client.
    pub async fn applies(outbound: &Outbound, upload: &mut Upload) -> Result<bool, Refusal> {
        let (frame, headers) = (frame_of(outbound, upload).await?, &outbound.head.headers);
        // No JSON parser would read it.
        let is_form = content_type(headers).starts_with("application/x-www-form")
            && frame.first().is_some_and(u8::is_ascii_lowercase);
        let registers = || {
            let members: serde_json::Map<_, _> = serde_json::from_slice(&frame).ok()?;
            let is_message = members
                .keys()
                .any(|key| ["method", "id", "jsonrpc"].iter().any(|own| key.eq_ignore_ascii_case(own)));
            (members.contains_key("redirect_uris") && !is_message).then_some(())
        };
        let logs_in = is_form || (frame.len() < MAX_REGISTRATION && registers().is_some());
        Ok(outbound.head.method != hyper::Method::POST || is_encoded(headers) || !logs_in)
    }

    /// Sends what the broker lets through of the request.
    pub async fn ask(&self, outbound: &mut Outbound, upload: &mut Upload) -> Result<Answered, Unanswered> {
        let frame = frame_of(outbound, upload).await?;
        let headers = &mut outbound.head.headers;
        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        if frame.is_empty() {
            return outbound.ask(upload).await;
        } else if is_encoded(headers) {
            return Err(Refusal::Frame("it is compressed, or is not UTF-8").into());
        }
        let (claims, mut failure) = (claims(headers), None);
        while let Some(question) = self
            .run({
                let frame = frame.clone();
                move |broker| broker.question(&frame)
            })
            .await
        {
            failure = match outbound.post(question, self).await {
                Ok(head) if matches!(head.status.as_u16(), 401 | 404) => {
                    let challenge = head.headers.get(hyper::header::WWW_AUTHENTICATE).cloned();
                    Some(Refusal::Listing(head.status, challenge))
                }
                posted => posted.err(),
            };
        }
        // It says more than that the tools could not be listed.
        if let Some(
            refusal @ (Refusal::Unreachable(_)
            | Refusal::Connection(_)
            | Refusal::Secret(_)
            | Refusal::Listing(..)),
        ) = failure
        {
            return Err(refusal.into());
        }
        let waiting = Waiting(Some(self));
        let handled = self.run(move |broker| broker.client_said(&frame, &claims)).await;
        waiting.end();
        match handled {
            Handled { onward: Onward::Unchanged, .. } => {}
            Handled { onward: Onward::Changed(frame), back: None, .. } => {
                outbound.head.headers.remove(CONTENT_LENGTH);
                upload.replace(frame.into());
            }
            Handled { back: Some(answer), denial, .. } => {
                let (rule, retry_after) =
                    denial.map(|own| (Some(own.rule().into()), own.retry_after)).unwrap_or_default();
                return Err(Refusal::Broker { answer, rule, retry_after }.into());
            }
            Handled { .. } => return Err(Refusal::Frame("the policy does not permit it").into()),
        }
        timeout(self.0.patience(), outbound.ask(upload))
            .await
            .unwrap_or(Err(Unanswered { refusal: Refusal::Late, sent: true }))
    }

    /// What the broker lets through of the reply.
    pub async fn relay(
        self,
        outbound: Outbound,
        response: Response<Reply>,
    ) -> Result<Response<Reply>, Refusal> {
        let (mut head, body) = response.into_parts();
        let kind = content_type(&head.headers);
        let streams = kind.contains("text/event-stream");
        let answers = kind.contains("json") && outbound.head.method == Method::POST;
        if !streams && !answers {
            return Ok(Response::from_parts(head, body));
        } else if is_encoded(&head.headers) || (streams && kind.contains("json")) {
            return Err(Refusal::BadReply("the broker could not read it as its client would"));
        }
        head.headers.remove(CONTENT_LENGTH);
        if !streams {
            let frame = timeout(self.0.patience(), whole(body)).await.map_err(|_| Refusal::Late)??;
            return match self.hear(&outbound, frame.clone()).await {
                Onward::Changed(changed) => Ok(Response::from_parts(head, Bytes::from(changed).into())),
                // A failure that is not in JSON-RPC is HTTP's own, and no client reads it as a message.
                Onward::Nothing if head.status.is_success() && frame.len() > "null".len() => {
                    Err(Refusal::BadReply("it is not an answer to the request"))
                }
                _ => Ok(Response::from_parts(head, frame.into())),
            };
        }
        let (sender, piped) = Reply::piped();
        tokio::spawn(async move {
            tokio::select! {
                () = self.pass_events(&outbound, Events::new(body), &sender) => {}
                () = sender.closed() => {}
            }
        });
        Ok(Response::from_parts(head, piped))
    }

    /// If the stream fails its requests, the client is answered in the server's place.
    async fn pass_events(
        &self,
        outbound: &Outbound,
        mut events: Events,
        sender: &Sender<Result<Bytes, ReplyError>>,
    ) {
        let (mut resumable, mut ticks) = (false, interval(TICK));
        let (answers, error) = loop {
            let event = tokio::select! {
                event = events.next() => event,
                _ = ticks.tick() => match self.run(|broker| broker.overdue()).await {
                    answers if answers.is_empty() => continue,
                    answers => break (answers, None),
                },
            };
            let event = match event {
                Ok(Some(event)) => event,
                // The client asks for the rest on another stream.
                Ok(None) if resumable => return,
                Ok(None) => break (self.run(|broker| broker.abandon("ended without answering")).await, None),
                Err(error) => {
                    let what = format!("broke off its answer: {error}");
                    break (self.run(move |broker| broker.abandon(&what)).await, Some(error));
                }
            };
            resumable |= event.has_id();
            let onward = match event.message() {
                Some(message) => self.hear(outbound, message).await,
                None => Onward::Unchanged,
            };
            let bytes = match onward {
                Onward::Unchanged if event.is_marked() => event.with(event.message().as_deref()),
                Onward::Unchanged => event.0,
                Onward::Changed(message) => event.with(Some(&message)),
                Onward::Nothing => event.with(None),
            };
            let _ = sender.send(Ok(bytes)).await;
        };
        let failure = error.filter(|_| answers.is_empty()).map(Err);
        for last in answers
            .iter()
            .map(|answer| Ok(Event(Bytes::new()).with(Some(answer))))
            .chain(failure)
            .collect::<Vec<_>>()
        {
            let _ = sender.send(last).await;
        }
    }

    async fn hear(&self, outbound: &Outbound, frame: Bytes) -> Onward {
        let Handled { onward, back, .. } = self.run(move |broker| broker.server_said(&frame)).await;
        if let Some(refusal) = back {
            // If it does not arrive, the server is left to give up waiting.
            let _ = outbound.post(refusal, ()).await;
        }
        onward
    }
}
