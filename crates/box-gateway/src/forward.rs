//! Sends a permitted request, with its credential, on a connection that turns out to be open.

use std::sync::Arc;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::http::request::Parts;
use hyper::{Method, Response, StatusCode};

use crate::Gateway;
use crate::credentials::{Attachment, Prepared};
use crate::refusal::Refusal;
use crate::reply::{self, Reply};
use crate::upload::{Ending, MAX_IN_MEMORY, Upload};
use crate::upstream::{DialError, Lease, Leave, Route};

/// A body up to this size that comes without a pause is held, so that it can be sent again.
const REPEATABLE: (u64, Duration) = (64 << 10, Duration::from_millis(20));
/// How many connections a request is tried on, when they turn out to have been closing.
const MAX_TRIES: usize = 4;

#[derive(Clone)]
pub(crate) struct Outbound {
    pub gateway: Arc<Gateway>,
    pub head: Parts,
    pub route: Route,
    pub leave: Leave,
    pub websocket: bool,
    pub credential: Option<Attachment>,
}

/// A request that was answered.
pub(crate) struct Answered {
    pub response: Response<Incoming>,
    pub lease: Lease,
    ending: Option<Ending>,
}

/// One that was not, and whether the server may have acted on it.
pub(crate) struct Unanswered {
    pub refusal: Refusal,
    pub sent: bool,
}

impl<T: Into<Refusal>> From<T> for Unanswered {
    fn from(cause: T) -> Self {
        Self { refusal: cause.into(), sent: false }
    }
}

impl Outbound {
    /// Sends the request, and once more with a new secret if the server has rejected one that expires.
    pub async fn ask(&mut self, upload: &mut Upload) -> Result<Answered, Unanswered> {
        let credential = self.credential.clone();
        let Self { gateway, head, route, .. } = self;
        let renewable = credential.as_ref().is_some_and(Attachment::is_renewable);
        let limit = if renewable { MAX_IN_MEMORY } else { REPEATABLE.0 };
        if upload.length().is_some_and(|length| length <= limit) {
            upload.hold(limit, REPEATABLE.1, &gateway.scratch).await?;
        }
        let secret = match &credential {
            Some(own) => Some(own.prepare(head, route.to.host.as_str(), upload, &gateway.scratch).await?),
            None => None,
        };
        // Only now, since a login is not read until it is used.
        gateway.credentials.ask_for_plain_replies(&route.to, &mut head.headers);
        let Some(secret) = secret else { return self.send(None, upload).await };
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
            let leased = self.gateway.lease(&self.route, &self.leave, self.websocket).await;
            let mut lease = leased.map_err(|refusal| Unanswered { refusal, sent })?;
            if lease.is_forwarded() && self.head.method == Method::TRACE {
                return Err(Refusal::Malformed("TRACE would echo the upstream proxy's login").into());
            }
            let mut head = self.head.clone();
            secret.map_or(Ok(()), |secret| secret.attach(&mut head))?;
            let (spare, ending) = (upload.copy(), upload.ending());
            let mut body = std::mem::take(upload);
            body.address = ending.as_ref().map(|_| lease.ongoing());
            let mut failure = match lease.send(head, body, self.route.encrypted).await {
                Ok(response) => return Ok(Answered { response, lease, ending }),
                Err(failure) => failure,
            };
            if let Some((Err(error), rest)) = ending.as_ref().and_then(|ending| ending.lock().take()) {
                upload.resume(rest);
                return Err(Unanswered { refusal: error.into(), sent: true });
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

    /// The reply as the sandbox may see it, unless it switches protocols.
    pub async fn relay(
        &self,
        Answered { response, lease, ending }: Answered,
    ) -> Result<Response<Reply>, Refusal> {
        match response.status() {
            StatusCode::PROXY_AUTHENTICATION_REQUIRED if lease.is_forwarded() => {
                Err(DialError::ProxyLogin.into())
            }
            StatusCode::SWITCHING_PROTOCOLS => {
                Err(Refusal::BadReply("it switches to a protocol that was not asked for"))
            }
            _ => {
                reply::relay(response, lease, ending, self.gateway.credentials.redactor(&self.route.to)).await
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
