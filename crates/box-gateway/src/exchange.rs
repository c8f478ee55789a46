//! One request: made canonical, decided, given its credential and forwarded.

use std::sync::Arc;
use std::time::Duration;

use box_core::policy::Sizing;
use box_core::{HttpRequest, Ongoing, Outcome, Permit, Reason, Request, Standing};
use hyper::body::Incoming;
use hyper::header::{
    CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, EXPECT, HeaderValue, TRANSFER_ENCODING, UPGRADE,
};
use hyper::http::request::Parts;
use hyper::{Method, Response, StatusCode, Version};
use tokio::sync::oneshot;
use tokio::time::sleep;

use crate::canonical::{self, Target};
use crate::client::{Admission, Busy, Client, Switch};
use crate::credentials::{Attachment, Prepared, Selection};
use crate::directory::Destination;
use crate::refusal::Refusal;
use crate::reply::{self, Reply};
use crate::upload::{Ending, MAX_IN_MEMORY, Upload};
use crate::upstream::{DialError, Lease, Route};
use crate::websocket::{self, WebSocket};

/// A body of unknown size is measured before its verdict, unless it grows past this or pauses.
const MEASURED: (u64, Duration) = (16 << 20, Duration::from_secs(1));
/// A body up to this size that comes without a pause is held, so that it can be sent again.
const REPEATABLE: (u64, Duration) = (64 << 10, Duration::from_millis(20));
const DRAIN: Duration = Duration::from_secs(2);
/// How long a budgeted request's status is awaited after its client has hung up.
const ABANDONED: Duration = Duration::from_secs(30);
/// How many connections a request is tried on, when they turn out to have been closing.
const MAX_TRIES: usize = 4;

type Answer = Result<Response<Reply>, Refusal>;

/// A permitted request.
struct Exchange {
    client: Arc<Client>,
    head: Parts,
    route: Route,
    /// Whether a permit names the very host.
    named: bool,
    websocket: bool,
    credential: Option<Attachment>,
    permits: Vec<Permit>,
}

impl Client {
    /// `ambiguous` says that the head gave both a length and a transfer coding.
    pub async fn respond(
        self: Arc<Self>,
        request: hyper::Request<Incoming>,
        ambiguous: bool,
        busy: Busy,
    ) -> Response<Reply> {
        let (head, body) = request.into_parts();
        let waits_to_send = head.headers.contains_key(EXPECT);
        let grpc = head
            .headers
            .get(CONTENT_TYPE)
            .is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"));
        let mut upload = Upload::new(body, &busy);
        let answer = if ambiguous {
            Err(Refusal::Malformed("it has both Content-Length and Transfer-Encoding"))
        } else {
            self.exchange(head, &mut upload).await
        };
        let mut response = match answer {
            Ok(response) => response,
            Err(refusal) => {
                if !waits_to_send && !grpc && !matches!(refusal, Refusal::Upload(_)) {
                    upload.drain(DRAIN).await;
                }
                refusal.into_response(grpc)
            }
        };
        response.body_mut().busy = Some(busy);
        response
    }

    /// Takes `upload` only to send it.
    async fn exchange(self: Arc<Self>, head: Parts, upload: &mut Upload) -> Answer {
        if head.method == Method::CONNECT {
            return self.connect(&head);
        }
        let exchange = self.decide(head, upload).await?;
        if !exchange.permits.iter().any(Permit::is_budgeted) {
            return exchange.forward(upload).await;
        }
        // Unseen, its reply would count as spent whatever it was, so it outlives its client.
        let ((mut answer, answered), mut upload) = (oneshot::channel(), std::mem::take(upload));
        tokio::spawn(Box::pin(async move {
            let response = tokio::select! {
                response = exchange.forward(&mut upload) => response,
                () = async { answer.closed().await; sleep(ABANDONED).await } => return,
            };
            let _ = answer.send(response);
        }));
        answered.await.unwrap_or(Err(Refusal::Stopping))
    }

    /// Nothing is decided or dialled yet: what follows is a connection to that host like any other.
    fn connect(&self, head: &Parts) -> Answer {
        if !self.may_proxy || head.version == Version::HTTP_2 {
            return Err(Refusal::Malformed("CONNECT is taken only in plain HTTP/1, and only once"));
        }
        let to = head.uri.authority().and_then(|authority| Destination::parse(authority.as_str(), None));
        let to = to.ok_or(Refusal::Malformed("CONNECT needs a host and a port"))?;
        *self.switch.lock() = Some(Switch::Connect(self.gateway.directory.meaning(to)));
        Ok(Response::default())
    }

    /// Rewrites the head to what will be sent, and decides the request that describes just that.
    async fn decide(self: Arc<Self>, mut head: Parts, upload: &mut Upload) -> Result<Exchange, Refusal> {
        let gateway = &*self.gateway;
        let Target { to, encrypted, agrees } = Target::of(&head, &self)?;
        let admission = self.admit_request(&to)?;
        let websocket = head.version == Version::HTTP_11 && websocket::is_named_in(&head.headers);
        let chunked = head.headers.contains_key(TRANSFER_ENCODING);
        let aliases = canonical::rewrite(&mut head, &to)?;
        let mut described = HttpRequest {
            host: &to.host,
            port: to.port,
            method: head.method.as_str(),
            path: head.uri.path(),
            query: head.uri.query().unwrap_or_default(),
            body_bytes: upload.known_bytes(),
            intercepted: encrypted,
        };
        let sizing = match upload.length() {
            Some(_) => Sizing::Unneeded,
            None => gateway.actor.sizing(Request::http(&described)),
        };
        match sizing {
            Sizing::Exact => upload.hold_all(&gateway.scratch).await?,
            Sizing::Running => drop(upload.hold(MEASURED.0, MEASURED.1, &gateway.scratch).await?),
            Sizing::Unneeded => {}
        }
        described.body_bytes = upload.known_bytes();

        let selection = gateway.credentials.select(&described, &head.headers);
        let content_type = (upload.length() != Some(0))
            .then(|| head.headers.get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok()).unwrap_or_default());
        let is_download = || !websocket && aliases.is_empty() && described.is_download(content_type);
        let mut standing = match &selection {
            _ if !agrees => Standing::Refused(Reason::new(
                "authority",
                "request authority rejected: the name looked up, the TLS server name and `Host` must agree.",
            )),
            Selection::Refused { reason, .. } => Standing::Refused(reason.clone()),
            _ => gateway.network.standing_of(&described, is_download),
        };
        let refuse = |denial| match selection {
            Selection::Refused { challenge: true, .. } => Refusal::Challenge(denial),
            _ => Refusal::Request(denial),
        };
        for alias in &aliases {
            let request = Request::http(&alias.apply(described)).with_standing(Standing::Granted("alias"));
            gateway.actor.verify(request).map_err(Refusal::Request)?;
        }

        let (mut permits, mut handshake) = (Vec::with_capacity(1), None);
        if websocket {
            // A forbid on either action stops it, and a permit on either allows it.
            let mut request = Request::websocket(&described);
            if matches!(standing, Standing::Undecided) && gateway.actor.would_permit(request.clone()) {
                standing = Standing::Granted("websocket:connect");
            } else {
                request = request.with_standing(Standing::Granted("http:request"));
            }
            upload.ongoing.extend(Ongoing::watch(&gateway.actor, &mut request));
            handshake = Some(request);
        }
        let mut request = Request::http(&described).with_standing(standing);
        if websocket || upload.length() != Some(0) {
            upload.ongoing.extend(admission.ongoing());
            if sizing == Sizing::Running && upload.length().is_none() {
                upload.metered = Some(Ongoing::new(&gateway.actor, &request));
            }
            upload.ongoing.extend(Ongoing::watch(&gateway.actor, &mut request));
        }
        permits.push(gateway.decide(request).await.map_err(refuse)?);
        if let Some(request) = handshake {
            match gateway.decide(request).await {
                Ok(permit) => permits.push(permit),
                Err(denial) => return Err(fail(permits, Refusal::Request(denial))),
            }
            head.headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
            head.headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
        } else if chunked && upload.length() == Some(0) {
            head.headers.insert(CONTENT_LENGTH, 0.into());
        }
        let named = names_host(&admission, &permits);
        let route = Route { to, encrypted, http2: head.version == Version::HTTP_2 };
        Ok(Exchange {
            client: self,
            head,
            route,
            named,
            websocket,
            credential: selection.attachment(),
            permits,
        })
    }
}

fn names_host(admission: &Admission, permits: &[Permit]) -> bool {
    admission.names_host || permits.iter().any(|permit| permit.names("host", admission.to.host.as_str()))
}

/// Logs that nothing was sent.
fn fail(permits: Vec<Permit>, refusal: Refusal) -> Refusal {
    let logged = permits.into_iter().map(|permit| permit.finish(Outcome::Failed)).fold(Ok(()), Result::and);
    logged.map_or_else(Refusal::Request, |()| refusal)
}

/// A request that was answered.
struct Answered {
    response: Response<Incoming>,
    lease: Lease,
    ending: Option<Ending>,
}

/// One that was not, and whether the server may have acted on it.
struct Unanswered {
    refusal: Refusal,
    sent: bool,
}

impl<T: Into<Refusal>> From<T> for Unanswered {
    fn from(cause: T) -> Self {
        Self { refusal: cause.into(), sent: false }
    }
}

impl Exchange {
    async fn forward(mut self, upload: &mut Upload) -> Answer {
        let ongoing = if self.websocket { upload.ongoing.clone() } else { Vec::new() };
        let Answered { response, lease, ending } = match self.ask(upload).await {
            Ok(answered) => answered,
            Err(Unanswered { refusal, sent: true }) => return Err(refusal),
            Err(Unanswered { refusal, sent: false }) => return Err(fail(self.permits, refusal)),
        };
        for permit in self.permits {
            let record = permit.finish_batched(Outcome::Status(response.status().as_u16().into()));
            drop(crate::written(record.map_err(Refusal::Request)?).await.map_err(Refusal::Request)?);
        }
        let redactor = self.client.gateway.credentials.redactor(&self.route.to);
        match response.status() {
            StatusCode::PROXY_AUTHENTICATION_REQUIRED if lease.is_forwarded() => {
                Err(DialError::ProxyLogin.into())
            }
            StatusCode::SWITCHING_PROTOCOLS
                if self.websocket && websocket::is_named_in(response.headers()) =>
            {
                let (mut head, body) = response.into_parts();
                let mut server = lease.upgrade(Response::from_parts(head.clone(), body)).await?;
                reply::clean(&mut head, redactor.as_ref());
                head.headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
                head.headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
                let ongoing = ongoing.into_iter().chain(server.ongoing.take()).collect();
                *self.client.switch.lock() =
                    Some(Switch::WebSocket(WebSocket { server, ongoing, redactor }.into()));
                Ok(Response::from_parts(head, Reply::default()))
            }
            StatusCode::SWITCHING_PROTOCOLS => {
                Err(Refusal::BadReply("it switches to a protocol that was not asked for"))
            }
            _ => reply::relay(response, lease, ending, redactor).await,
        }
    }

    /// Sends the request, and once more with a new secret if the server has rejected one that expires.
    async fn ask(&mut self, upload: &mut Upload) -> Result<Answered, Unanswered> {
        let gateway = self.client.gateway.clone();
        let renewable = self.credential.as_ref().is_some_and(Attachment::is_renewable);
        let limit = if renewable { MAX_IN_MEMORY } else { REPEATABLE.0 };
        if upload.length().is_some_and(|length| length <= limit) {
            upload.hold(limit, REPEATABLE.1, &gateway.scratch).await?;
        }
        gateway.credentials.ask_for_plain_replies(&self.route.to, &mut self.head.headers);
        let Some(credential) = self.credential.take() else {
            return self.send(None, upload).await;
        };
        let secret =
            credential.prepare(&self.head, self.route.to.host.as_str(), upload, &gateway.scratch).await?;
        let spare = upload.copy().filter(|_| renewable);
        let answered = self.send(Some(&secret), upload).await?;
        if answered.response.status() != StatusCode::UNAUTHORIZED {
            return Ok(answered);
        }
        match (secret.renewed().await, spare) {
            (Some(secret), Some(mut spare)) => self.send(Some(&secret), &mut spare).await,
            _ => Ok(answered),
        }
    }

    async fn send(&self, secret: Option<&Prepared<'_>>, upload: &mut Upload) -> Result<Answered, Unanswered> {
        let (mut tries, mut sent) = (0, false);
        loop {
            let leased = self.client.gateway.lease(&self.route, self.named, self.websocket).await;
            let mut lease = leased.map_err(|refusal| Unanswered { refusal, sent })?;
            if lease.is_forwarded() && self.head.method == Method::TRACE {
                return Err(Refusal::Malformed("TRACE would echo the upstream proxy's login").into());
            }
            let mut head = self.head.clone();
            secret.map_or(Ok(()), |secret| secret.attach(&mut head))?;
            let (spare, ending) = (upload.copy(), upload.ending());
            let mut body = std::mem::take(upload);
            body.address = ending.as_ref().and_then(|_| lease.ongoing());
            let mut failure = match lease.send(head, body, self.route.encrypted).await {
                Ok(response) => return Ok(Answered { response, lease, ending }),
                Err(failure) => failure,
            };
            if let Some(Err(error)) = ending.as_ref().and_then(|ending| ending.get()) {
                return Err(Unanswered { refusal: error.clone().into(), sent: true });
            }
            let unsent = failure.take_message().map(hyper::Request::into_body);
            let (error, reused) = (failure.into_error(), lease.reused);
            lease.retire();
            let declined = unsent.is_some() || was_declined(&error);
            // The server closed an idle connection just as it was used again.
            let crossed = reused && self.head.method.is_safe() && !error.is_parse();
            (tries, sent) = (tries + 1, sent || !declined);
            match unsent.or(spare).filter(|_| (declined || crossed) && tries < MAX_TRIES) {
                Some(again) => *upload = again,
                None => return Err(Unanswered { refusal: Refusal::Upstream(error), sent }),
            }
        }
    }
}

/// Whether an HTTP/2 server has said that it did not act on the request.
fn was_declined(error: &hyper::Error) -> bool {
    let cause = std::error::Error::source(error).and_then(|cause| cause.downcast_ref::<h2::Error>());
    cause.is_some_and(|cause| {
        let leaving = cause.is_go_away() && cause.reason() == Some(h2::Reason::NO_ERROR);
        cause.is_remote() && (leaving || cause.reason() == Some(h2::Reason::REFUSED_STREAM))
    })
}
