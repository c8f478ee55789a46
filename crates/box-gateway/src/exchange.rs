//! One request: made canonical, decided, given its credential and forwarded.

use std::sync::Arc;
use std::time::Duration;

use box_core::{HttpRequest, Outcome, Permit, Reason, Request, Standing};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use hyper::header::{
    ACCEPT_ENCODING, CONNECTION, CONTENT_ENCODING, CONTENT_LENGTH, EXPECT, HOST, HeaderName, HeaderValue,
    PROXY_AUTHORIZATION, TE, TRANSFER_ENCODING, UPGRADE,
};
use hyper::http::request::Parts;
use hyper::{HeaderMap, Method, Response, Version};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use crate::body::{self, Body, BodyError, Rechecked, Redacted};
use crate::canonical;
use crate::connection::Connection;
use crate::refusal::{MARK, RULE, Refusal};

/// The most that is buffered to learn the size of a chunked body, when a rule needs it.
const MAX_MEASURED: usize = 16 << 20;
/// How long a refused body is read, since a client that is still sending would miss the answer.
const DRAIN: Duration = Duration::from_secs(2);
/// How long a budgeted request's status is awaited after its client has hung up.
const ABANDONED: Duration = Duration::from_secs(30);

type Answer = Result<Response<Body>, Refusal>;

impl Connection {
    pub async fn respond(self: Arc<Self>, request: hyper::Request<Incoming>) -> Response<Body> {
        let (head, incoming) = request.into_parts();
        let waits_to_send = head.headers.contains_key(EXPECT);
        let mut body = Some(body::streamed(incoming));
        let refusal = match self.exchange(head, &mut body).await {
            Ok(response) => return response,
            Err(refusal) => refusal,
        };
        if let Some(mut unsent) = body.filter(|_| !waits_to_send) {
            let _ = timeout(DRAIN, async { while let Some(Ok(_)) = unsent.frame().await {} }).await;
        }
        refusal.into_response()
    }

    /// Takes `body` only to send it.
    async fn exchange(self: Arc<Self>, mut head: Parts, body: &mut Option<Body>) -> Answer {
        let actor = &self.gateway.actor;
        self.admitted.clone().map_err(Refusal::Connection)?;
        actor
            .recheck(&mut self.seen.lock(), || self.gateway.connect_request(&self.to))
            .map_err(Refusal::Connection)?;
        if head.method == Method::CONNECT {
            return Err(Refusal::Unimplemented("CONNECT"));
        } else if head.headers.get(UPGRADE).is_some_and(|to| to.as_bytes().eq_ignore_ascii_case(b"websocket"))
        {
            return Err(Refusal::Unimplemented("WebSocket"));
        }
        if actor.policy().uses_field("body_bytes")
            && let Some(unmeasured) = body.take_if(|body| body.size_hint().exact().is_none())
        {
            *body = Some(measure(unmeasured).await?);
        }
        let length = body.as_ref().and_then(|body| body.size_hint().exact());
        let request = self.prepare(&mut head, length)?;

        let permit = self.gateway.decide(request.clone()).await.map_err(Refusal::Request)?;
        if !permit.is_budgeted() {
            return self.forward(head, body.take(), request, permit).await;
        }
        // Unseen, its reply would count as spent whatever it was, so it outlives its client.
        let (mut answer, answered) = oneshot::channel();
        let body = body.take();
        tokio::spawn(async move {
            let response = tokio::select! {
                response = self.forward(head, body, request, permit) => response,
                () = async { answer.closed().await; sleep(ABANDONED).await } => return,
            };
            let _ = answer.send(response);
        });
        answered.await.unwrap_or(Err(Refusal::Stopping))
    }

    /// Rewrites the head to what will be sent, and returns the request that describes just that.
    fn prepare(&self, head: &mut Parts, length: Option<u64>) -> Result<Request, Refusal> {
        let (gateway, to) = (&self.gateway, &self.to);
        let path = canonical::path(head.uri.path())
            .ok_or(Refusal::Malformed("its path has a bad `%` escape, or no `/`"))?;
        let request = Request::http(&HttpRequest {
            host: &to.host,
            port: to.port,
            method: head.method.as_str(),
            path: &path,
            query: head.uri.query().unwrap_or_default(),
            body_bytes: length.unwrap_or_default(),
            intercepted: self.encrypted,
        });
        // Some servers read `post` as POST, which a rule on POST would miss.
        if head.method.as_str().bytes().any(|byte| byte.is_ascii_lowercase()) {
            return Err(Refusal::Malformed("its method is not in upper case"));
        }
        if !self.name_agrees || !canonical::names_only(head, to) {
            let why =
                "request authority rejected: the name looked up, the TLS server name and `Host` must agree.";
            return Ok(request.with_standing(Standing::Refused(Reason::new("authority", why))));
        }

        let target = head.uri.query().map_or_else(|| path.clone(), |query| format!("{path}?{query}"));
        head.uri = target.try_into().map_err(|_| Refusal::Malformed("its target is not valid"))?;
        head.version = Version::HTTP_11;
        let headers = &mut head.headers;
        remove_hop_by_hop(headers);
        match length {
            None => {
                headers.remove(CONTENT_LENGTH);
                headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
            }
            Some(0) => {}
            Some(length) => drop(headers.insert(CONTENT_LENGTH, length.into())),
        }
        if gateway.credentials.redactor(to).is_some() {
            headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        }
        Ok(request.with_standing(match gateway.credentials.attach(to, &path, self.encrypted, headers) {
            Ok(()) => gateway.network.standing(&to.host, to.port),
            Err(reason) => Standing::Refused(reason),
        }))
    }

    async fn forward(&self, head: Parts, body: Option<Body>, request: Request, permit: Permit) -> Answer {
        let gateway = &self.gateway;
        let mut body = body.unwrap_or_default();
        if !body.is_end_stream() {
            let requests = [(request, 0), (gateway.connect_request(&self.to), *self.seen.lock())];
            body = Rechecked { body, actor: gateway.actor.clone(), requests }.boxed_unsync();
        }
        let mut outgoing = hyper::Request::from_parts(head, body);
        let mut kept = self.upstream.lock().take();
        let named = permit.names_host(self.to.host.as_str()) || matches!(self.admitted, Ok(true));
        let response = loop {
            let reused = match &mut kept {
                Some(sender) => sender.ready().await.is_ok(),
                None => false,
            };
            let mut sender = match kept.take().filter(|_| reused) {
                Some(sender) => sender,
                None => match gateway.dial(&self.to, self.encrypted, named).await {
                    Ok(sender) => sender,
                    Err(refusal) => {
                        return Err(permit
                            .finish(Outcome::Failed)
                            .map_or_else(Refusal::Request, |()| refusal));
                    }
                },
            };
            match sender.try_send_request(outgoing).await {
                Ok(response) => {
                    *self.upstream.lock() = Some(sender);
                    break response;
                }
                // The server closed an idle connection before any of the request was sent.
                Err(mut error) => match error.take_message().filter(|_| reused) {
                    Some(unsent) => outgoing = unsent,
                    None => return Err(failure(error.into_error())),
                },
            }
        };
        permit.finish(Outcome::Status(response.status().as_u16().into())).map_err(Refusal::Request)?;
        self.relay(response)
    }

    fn relay(&self, response: Response<Incoming>) -> Answer {
        let (mut head, body) = response.into_parts();
        head.version = Version::HTTP_11;
        remove_hop_by_hop(&mut head.headers);
        head.headers.remove(RULE);
        head.headers.remove(MARK);
        let Some(redactor) = self.gateway.credentials.redactor(&self.to) else {
            return Ok(Response::from_parts(head, body::streamed(body)));
        };
        // The reason phrase is among the extensions.
        head.extensions.clear();
        redactor.headers(&mut head.headers);
        if body.is_end_stream() {
            return Ok(Response::from_parts(head, Body::default()));
        } else if head.headers.get_all(CONTENT_ENCODING).iter().any(|coding| coding != "identity") {
            return Err(Refusal::Compressed);
        }
        head.headers.remove(CONTENT_LENGTH);
        Ok(Response::from_parts(head, Redacted { body, redactor }.boxed_unsync()))
    }
}

/// An upload that was cut off by a denial reports that denial.
fn failure(error: hyper::Error) -> Refusal {
    match std::error::Error::source(&error).and_then(|cause| cause.downcast_ref()) {
        Some(BodyError::Denied(denial)) => Refusal::Request(denial.clone()),
        _ => Refusal::Upstream(error),
    }
}

async fn measure(mut body: Body) -> Result<Body, Refusal> {
    let mut collected = Vec::new();
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(|_| Refusal::Malformed("its body ended early"))?;
        collected.extend_from_slice(&frame.into_data().unwrap_or_default());
        if collected.len() > MAX_MEASURED {
            return Err(Refusal::Unmeasured);
        }
    }
    Ok(body::whole(collected))
}

fn remove_hop_by_hop(headers: &mut HeaderMap) {
    let listed =
        headers.get_all(CONNECTION).iter().flat_map(|value| value.as_bytes().split(|&byte| byte == b','));
    let listed: Vec<_> = listed.filter_map(|name| HeaderName::from_bytes(name.trim_ascii()).ok()).collect();
    let always = [CONNECTION, EXPECT, PROXY_AUTHORIZATION, TE, TRANSFER_ENCODING, UPGRADE];
    let unregistered = ["keep-alive", "proxy-connection"].map(HeaderName::from_static);
    for name in listed.into_iter().filter(|name| name != HOST).chain(always).chain(unregistered) {
        headers.remove(name);
    }
}
