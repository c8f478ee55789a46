//! One request: made canonical, decided, and answered.

use std::sync::Arc;
use std::time::Duration;

use box_core::host::TELEMETRY_HOST;
use box_core::policy::Sizing;
use box_core::{Action, HttpRequest, Ongoing, Outcome, Permit, Reason, Request, Standing};
use hyper::body::Incoming;
use hyper::header::{CONTENT_LENGTH, CONTENT_TYPE, EXPECT, TRANSFER_ENCODING};
use hyper::http::request::Parts;
use hyper::{Method, Response, StatusCode, Version};
use tokio::sync::oneshot;
use tokio::time::sleep;

use crate::canonical::{self, Target};
use crate::client::{Admission, Busy, Client, Switch};
use crate::credentials::{Selection, TokenRequest};
use crate::directory::Destination;
use crate::forward::{Outbound, Unanswered};
use crate::mcp::Brokered;
use crate::refusal::Refusal;
use crate::reply::Reply;
use crate::telemetry;
use crate::upload::Upload;
use crate::upstream::{Leave, Route};
use crate::websocket::{self, WebSocket};

/// A body of unknown size is measured before its verdict, unless it grows past this or pauses.
const MEASURED: (u64, Duration) = (16 << 20, Duration::from_secs(1));
const DRAIN: Duration = Duration::from_secs(2);
/// How long a budgeted request's status is awaited after its client has hung up.
const ABANDONED: Duration = Duration::from_secs(30);

type Answer = Result<Response<Reply>, Refusal>;

/// A permitted request.
struct Exchange {
    client: Arc<Client>,
    outbound: Outbound,
    brokered: Option<Brokered>,
    /// Whether only `websocket:connect` has permitted it.
    only_websocket: bool,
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
                if (!waits_to_send || upload.has_begun()) && !grpc && !matches!(refusal, Refusal::Upload(_)) {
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
        let websocket = websocket::is_handshake(&head) && upload.length() == Some(0);
        let server = gateway.servers.iter().find(|(server, _)| server.serves(&to.host, to.port));
        let brokered = server.map(|(_, broker)| Brokered(broker()));
        let chunked = head.headers.contains_key(TRANSFER_ENCODING);
        let aliases = canonical::rewrite(&mut head, &to)?;
        // It goes on as it was written, which a signature may cover.
        let (query, _) = box_core::url::unescaped(head.uri.query().unwrap_or_default());
        let mut described = HttpRequest {
            host: &to.host,
            port: to.port,
            method: head.method.as_str(),
            path: head.uri.path(),
            query: &query,
            body_bytes: upload.known_bytes(),
            intercepted: encrypted,
        };
        let sizing = match upload.length() {
            Some(_) => Sizing::Unneeded,
            None => {
                let sizings = aliases
                    .of(described)
                    .chain([described])
                    .map(|own| gateway.actor.sizing(Request::http(&own)));
                sizings.max().unwrap_or(Sizing::Unneeded)
            }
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
        let is_download = || !websocket && !aliases.overrides_method() && described.is_download(content_type);
        let mut standing = match &selection {
            _ if !agrees => Standing::Refused(Reason::new(
                "authority",
                "request authority rejected: the name looked up, the TLS server name and `Host` must agree.",
            )),
            _ if websocket && brokered.is_some() => Standing::Refused(Reason::new(
                "tunnel",
                "An MCP server's calls cannot be decided inside a WebSocket.",
            )),
            Selection::Refused { reason, .. } => Standing::Refused(reason.clone()),
            _ => gateway.actor.network().standing_of(&described, is_download),
        };
        let refuse = |denial| match selection {
            Selection::Refused { challenge: true, .. } => Refusal::Challenge(denial),
            _ => Refusal::Request(denial),
        };
        let streams = websocket || upload.length() != Some(0);
        let metered = sizing == Sizing::Running && upload.length().is_none();
        let mut watch = |request: &mut Request| {
            upload.metered.extend(metered.then(|| Ongoing::watch(&gateway.actor, request)));
            upload.ongoing.extend(streams.then(|| Ongoing::watch(&gateway.actor, request)));
        };
        let (answers, mut readings) = (gateway.actor.answers_for(Action::HttpRequest), Vec::new());
        for alias in aliases.of(described) {
            let mut request = Request::http(&alias)
                .with_standing(Standing::Granted("alias"))
                .with_answers(answers.as_ref());
            if gateway.actor.counts_only(&mut request, &mut Request::http(&described)) {
                return Err(Refusal::Malformed(
                    "a history rule would miss it as it is spelled. Send its plain path and method",
                ));
            }
            watch(&mut request);
            readings.extend(answers.is_some().then(|| request.clone()));
            gateway.actor.verify_unasked(request).map_err(Refusal::Request)?;
        }

        let (mut permits, mut handshake, mut only_websocket) = (Vec::with_capacity(1), None, false);
        if websocket {
            // A forbid on either action stops it, and a permit on either allows it.
            let mut request = Request::websocket(&described).with_answers(answers.as_ref());
            if matches!(standing, Standing::Undecided) && gateway.actor.would_permit(request.clone()) {
                only_websocket = !gateway.actor.would_permit(Request::http(&described));
                standing = Standing::Granted("websocket:connect");
            } else {
                request = request.with_standing(Standing::Granted("http:request"));
            }
            watch(&mut request);
            handshake = Some(request);
        }
        let request = Request::http(&described).with_standing(standing).with_answers(answers.as_ref());
        let mut request = request.with_correlation(telemetry::correlation(&head.headers));
        watch(&mut request);
        // Only once its body has been read is a client seen to give up.
        if answers.is_some() && !metered && (admission.is_none() || gateway.actor.would_ask(&request)) {
            upload.hold(MEASURED.0, MEASURED.1, &gateway.scratch).await?;
        }
        permits.push(gateway.decide(request, &to).await.map_err(refuse)?);
        // A question about another reading of it is answered with its own, or not at all.
        readings.into_iter().try_for_each(|alias| gateway.actor.verify(alias)).map_err(Refusal::Request)?;
        let admission = match admission {
            Some(admission) => admission,
            None => self.admit_asking(&to, answers.as_ref()).await.map_err(Refusal::Connection)?,
        };
        upload.ongoing.extend(streams.then(|| admission.ongoing()));
        if let Some(request) = handshake {
            permits.push(gateway.decide(request, &to).await.map_err(Refusal::Request)?);
            websocket::name_in(&mut head.headers);
        } else if chunked && upload.length() == Some(0) {
            head.headers.insert(CONTENT_LENGTH, 0.into());
        }
        let answers = admission.answers.as_ref().zip(answers).map(|(own, request)| own.carry(&request));
        let leave = Leave { named: names_host(&admission, &permits), answers };
        let route = Route { to, encrypted, http2: head.version == Version::HTTP_2 };
        let (gateway, credential) = (self.gateway.clone(), selection.attachment());
        let outbound = Outbound { gateway, head, route, leave, websocket, credential };
        Ok(Exchange { client: self, outbound, brokered, only_websocket, permits })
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

impl Exchange {
    async fn forward(self, upload: &mut Upload) -> Answer {
        let Self { client, mut outbound, mut permits, mut brokered, only_websocket } = self;
        if let Some(receiver) =
            client.gateway.telemetry.as_ref().filter(|_| outbound.route.to.host.as_str() == TELEMETRY_HOST)
        {
            permits.iter_mut().for_each(|permit| permit.set_begun(true));
            let response =
                Box::pin(receiver.receive(&outbound.head, upload, &client.gateway.scratch)).await?;
            let status = response.status().as_u16().into();
            permits
                .into_iter()
                .try_for_each(|permit| permit.finish(Outcome::Status(status)))
                .map_err(Refusal::Request)?;
            return Ok(response);
        }
        if brokered.is_some() {
            let applies = Box::pin(Brokered::applies(&outbound, upload)).await?;
            brokered = brokered.filter(|_| applies);
        }
        let for_tokens = TokenRequest::read(&mut outbound, upload).await?;
        if let Some(response) = for_tokens.as_ref().and_then(TokenRequest::own_answer) {
            return Ok(response);
        }
        permits.iter_mut().for_each(|permit| permit.set_begun(true));
        let ongoing = if outbound.websocket { upload.ongoing.clone() } else { Vec::new() };
        let asked = match &brokered {
            Some(brokered) => Box::pin(brokered.ask(&mut outbound, upload)).await,
            None => outbound.ask(upload).await,
        };
        let answered = match asked {
            Ok(answered) => answered,
            Err(Unanswered { refusal, sent: true }) => return Err(refusal),
            Err(Unanswered { refusal, sent: false }) => return Err(fail(permits, refusal)),
        };
        let status = answered.response.status();
        for permit in permits {
            let record = permit.finish_batched(Outcome::Status(status.as_u16().into()));
            drop(crate::written(record.map_err(Refusal::Request)?).await.map_err(Refusal::Request)?);
        }
        if outbound.websocket
            && status == StatusCode::SWITCHING_PROTOCOLS
            && websocket::is_named_in(answered.response.headers())
        {
            let (socket, response) = Box::pin(WebSocket::open(&outbound, answered, ongoing)).await?;
            *client.switch.lock() = Some(Switch::WebSocket(socket.into()));
            return Ok(response);
        } else if only_websocket && status.is_success() {
            return Err(Refusal::BadReply(
                "only a WebSocket is permitted here, and the server did not open one",
            ));
        }
        let response = outbound.relay(answered).await?;
        match (for_tokens, brokered) {
            (Some(request), _) => Box::pin(request.keep(&outbound, response)).await,
            (_, Some(brokered)) => Box::pin(brokered.relay(outbound, response)).await,
            _ => Ok(response),
        }
    }
}
