//! A server's reply on its way to the sandbox, with no secret in it.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::Response;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::ext::ReasonPhrase;
use hyper::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, TRANSFER_ENCODING};
use hyper::http::response::Parts;
use tokio::sync::mpsc;

use crate::canonical;
use crate::client::Busy;
use crate::credentials::Redactor;
use crate::envelope::Envelope;
use crate::refusal::{MARK, RULE, Refusal};
use crate::upload::Ending;
use crate::upstream::Lease;

/// A reply that must be redacted is read whole if it says that it is no longer than this.
const MAX_WHOLE: u64 = 64 << 10;

#[derive(Debug, thiserror::Error)]
pub(crate) enum ReplyError {
    #[error(transparent)]
    Aborted(#[from] hyper::Error),
    #[error("a message is compressed, so it could not be redacted")]
    Compressed,
    #[error("a message is larger than the limit of 64 MiB")]
    LargeMessage,
}

#[derive(Default)]
pub(crate) struct Reply {
    /// Sent before anything that is still to be relayed.
    ready: Bytes,
    relayed: Option<Box<Relayed>>,
    piped: Option<mpsc::Receiver<Result<Bytes, ReplyError>>>,
    pub busy: Option<Busy>,
}

struct Relayed {
    source: Source,
    redactor: Option<Redactor>,
    envelope: Option<Envelope>,
    /// What comes after the frame that was last returned.
    next: Option<Result<Frame<Bytes>, ReplyError>>,
}

/// A body from a server, whose connection is kept if all goes well.
struct Source {
    body: Incoming,
    ended: bool,
    lease: Option<Lease>,
    upload: Option<Ending>,
}

impl Drop for Source {
    fn drop(&mut self) {
        let uploaded = self.upload.as_ref().is_none_or(|ending| matches!(*ending.lock(), Some((Ok(()), _))));
        if let Some(lease) =
            self.lease.take().filter(|_| uploaded && (self.ended || self.body.is_end_stream()))
        {
            lease.give_back();
        }
    }
}

/// Makes a server's head fit to be passed on.
pub(crate) fn clean(head: &mut Parts, redactor: Option<&Redactor>) {
    head.version = hyper::Version::HTTP_11;
    canonical::remove_hop_by_hop(&mut head.headers);
    head.headers.remove(RULE);
    head.headers.remove(MARK);
    if let Some(redactor) = redactor {
        redactor.headers(&mut head.headers);
        if head.extensions.get::<ReasonPhrase>().is_some_and(|reason| redactor.finds(reason.as_bytes())) {
            head.extensions.remove::<ReasonPhrase>();
        }
    }
}

pub(crate) async fn relay(
    response: Response<Incoming>,
    lease: Lease,
    upload: Option<Ending>,
    mut redactor: Option<Redactor>,
) -> Result<Response<Reply>, Refusal> {
    let (mut head, body) = response.into_parts();
    let mut source = Source { body, ended: false, lease: Some(lease), upload };
    let (length, empty) = (source.body.size_hint().exact(), source.body.is_end_stream());
    let coded = |name, plain: &str| {
        !empty
            && head
                .headers
                .get_all(name)
                .iter()
                .any(|coding| !coding.as_bytes().eq_ignore_ascii_case(plain.as_bytes()))
    };
    if coded(TRANSFER_ENCODING, "chunked") {
        return Err(Refusal::BadReply("it has a transfer coding other than chunked"));
    } else if redactor.is_some() && coded(CONTENT_ENCODING, "identity") {
        return Err(Refusal::Compressed);
    }
    clean(&mut head, redactor.as_ref());
    if empty {
        return Ok(Response::from_parts(head, Reply::default()));
    } else if length.is_none() {
        head.headers.remove(CONTENT_LENGTH);
    }
    let envelope =
        redactor.as_ref().and(head.headers.get(CONTENT_TYPE)).and_then(|kind| Envelope::of(kind.as_bytes()));
    let enveloped = envelope.is_some();
    let mut ready = Bytes::new();
    if let Some(redactor) = &mut redactor {
        if length.is_some_and(|length| length <= MAX_WHOLE) && !enveloped {
            let whole = (&mut source.body).collect().await.map_err(Refusal::Upstream)?;
            source.ended = true;
            let trailers = whole.trailers().cloned();
            ready = redactor.last(whole.to_bytes());
            if Some(ready.len() as u64) != length {
                head.headers.insert(CONTENT_LENGTH, ready.len().into());
            }
            let Some(mut trailers) = trailers else { return Ok(Response::from_parts(head, ready.into())) };
            redactor.headers(&mut trailers);
            let relayed =
                Relayed { source, redactor: None, envelope: None, next: Some(Ok(Frame::trailers(trailers))) };
            return Ok(Response::from_parts(
                head,
                Reply { ready, relayed: Some(relayed.into()), ..Reply::default() },
            ));
        }
        redactor.keeps_length = length.is_some() || enveloped;
    }
    let relayed = Some(Relayed { source, redactor, envelope, next: None }.into());
    Ok(Response::from_parts(head, Reply { ready, relayed, ..Reply::default() }))
}

impl Reply {
    /// One that a task writes.
    pub fn piped() -> (mpsc::Sender<Result<Bytes, ReplyError>>, Self) {
        let (sender, receiver) = mpsc::channel(1);
        (sender, Self { piped: Some(receiver), ..Self::default() })
    }
}

impl From<Bytes> for Reply {
    fn from(ready: Bytes) -> Self {
        Self { ready, ..Self::default() }
    }
}

impl Relayed {
    fn poll_frame(&mut self, context: &mut Context) -> Poll<Option<Result<Frame<Bytes>, ReplyError>>> {
        while self.next.is_none() && !self.source.ended {
            let polled = ready!(Pin::new(&mut self.source.body).poll_frame(context));
            let (mut data, mut trailers) = (Bytes::new(), None);
            match polled.map(|frame| frame.map(Frame::into_data)) {
                Some(Ok(Ok(arrived))) => data = arrived,
                Some(Ok(Err(frame))) => (trailers, self.source.ended) = (frame.into_trailers().ok(), true),
                None => self.source.ended = true,
                Some(Err(error)) => {
                    // One more turn lets what came before the abort be written.
                    self.next = Some(Err(error.into()));
                    context.waker().wake_by_ref();
                    return Poll::Pending;
                }
            }
            if let Some(redactor) = &mut self.redactor {
                let between = self.envelope.as_mut().map_or(Ok(false), |envelope| envelope.advance(&data))?;
                let last = between || self.source.ended || self.source.body.is_end_stream();
                data = if last { redactor.last(data) } else { redactor.chunk(data) };
                trailers.iter_mut().for_each(|trailers| redactor.headers(trailers));
            }
            self.next = trailers.map(|trailers| Ok(Frame::trailers(trailers)));
            if !data.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(data))));
            }
        }
        Poll::Ready(self.next.take())
    }
}

impl Body for Reply {
    type Data = Bytes;
    type Error = ReplyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, ReplyError>>> {
        if !self.ready.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.ready)))));
        }
        if let Some(piped) = &mut self.piped {
            return piped.poll_recv(context).map_ok(Frame::data);
        }
        self.relayed.as_mut().map_or(Poll::Ready(None), |relayed| relayed.poll_frame(context))
    }

    fn is_end_stream(&self) -> bool {
        let done = |relayed: &Relayed| {
            relayed.next.is_none() && (relayed.source.ended || relayed.source.body.is_end_stream())
        };
        self.ready.is_empty() && self.piped.is_none() && self.relayed.as_deref().is_none_or(done)
    }

    fn size_hint(&self) -> SizeHint {
        match (&self.relayed, &self.piped) {
            (None, None) => SizeHint::with_exact(self.ready.len() as u64),
            _ => SizeHint::default(),
        }
    }
}
