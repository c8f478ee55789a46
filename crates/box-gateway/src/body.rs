//! Bodies as they stream through: rechecked on the way out, redacted on the way in.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use box_core::{Actor, Denial, Request};
use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::{Frame, Incoming, SizeHint};

use crate::redact::Redactor;

#[derive(Debug, thiserror::Error)]
pub(crate) enum BodyError {
    #[error(transparent)]
    Http(#[from] hyper::Error),
    #[error(transparent)]
    Denied(#[from] Denial),
}

pub(crate) type Body = UnsyncBoxBody<Bytes, BodyError>;
type Polled = Poll<Option<Result<Frame<Bytes>, BodyError>>>;

pub(crate) fn whole(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

pub(crate) fn streamed(body: Incoming) -> Body {
    body.map_err(Into::into).boxed_unsync()
}

/// An upload that stops when history turns one of its permits into a denial.
pub(crate) struct Rechecked {
    pub body: Body,
    pub actor: Actor,
    /// Each request, with how much of the history it has been checked against.
    pub requests: [(Request, u64); 2],
}

impl hyper::body::Body for Rechecked {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Polled {
        let Self { body, actor, requests } = &mut *self;
        let frame = ready!(Pin::new(body).poll_frame(context));
        // After the frame is in hand: whatever could be in it was read, and so logged, before now.
        if frame.is_some() {
            for (request, seen) in requests {
                actor.recheck(seen, || request.clone())?;
            }
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// A reply from a server that knows a secret. Its trailers are dropped.
pub(crate) struct Redacted {
    pub body: Incoming,
    pub redactor: Redactor,
}

impl hyper::body::Body for Redacted {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Polled {
        loop {
            let data = match ready!(Pin::new(&mut self.body).poll_frame(context)).transpose()? {
                Some(frame) => self.redactor.chunk(frame.into_data().unwrap_or_default()),
                None => {
                    let rest = self.redactor.rest();
                    return Poll::Ready((!rest.is_empty()).then(|| Ok(Frame::data(rest))));
                }
            };
            if !data.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(data))));
            }
        }
    }
}
