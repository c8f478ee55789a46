//! The gateway's own answers, each of which says why.

use box_core::Denial;
use box_core::text::printable;
use hyper::header::{CONTENT_TYPE, HeaderName, HeaderValue};
use hyper::{Response, StatusCode};

use crate::body::{self, Body};
use crate::upstream::DialError;

/// Only the gateway sets these: they are removed from an origin's reply.
pub(crate) const RULE: HeaderName = HeaderName::from_static("x-box-rule");
pub(crate) const MARK: HeaderName = HeaderName::from_static("x-strands-box-egress");

#[derive(Debug, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("{0}")]
    Connection(Denial),
    #[error("http:request gate: {0}")]
    Request(Denial),
    #[error("response blocked by egress control: it is compressed, so a secret in it could not be redacted")]
    Compressed,
    #[error("box: the request is malformed: {0}")]
    Malformed(&'static str),
    #[error("box: {0} is not implemented in this version")]
    Unimplemented(&'static str),
    #[error("box: a rule depends on `body_bytes`, so a body over 16 MiB must be sent with a Content-Length")]
    Unmeasured,
    #[error("box: {0}")]
    Unreachable(#[from] DialError),
    #[error("box: the exchange with the server failed: {0}")]
    Upstream(hyper::Error),
    #[error("box: the box is stopping")]
    Stopping,
}

impl Refusal {
    pub fn into_response(self) -> Response<Body> {
        let (status, rule) = match &self {
            Self::Connection(denial) | Self::Request(denial) => (StatusCode::FORBIDDEN, Some(denial.rule())),
            Self::Compressed => (StatusCode::FORBIDDEN, Some("credential")),
            Self::Malformed(_) => (StatusCode::BAD_REQUEST, None),
            Self::Unimplemented(_) => (StatusCode::NOT_IMPLEMENTED, None),
            Self::Unmeasured => (StatusCode::PAYLOAD_TOO_LARGE, None),
            Self::Unreachable(_) | Self::Upstream(_) | Self::Stopping => (StatusCode::BAD_GATEWAY, None),
        };
        let mut response = Response::new(body::whole(format!("{self}\n")));
        *response.status_mut() = status;
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
        if let Some(rule) = rule {
            headers.insert(MARK, HeaderValue::from_static("refused"));
            headers.extend(HeaderValue::from_bytes(printable(rule).as_bytes()).map(|rule| (RULE, rule)));
        }
        response
    }
}
