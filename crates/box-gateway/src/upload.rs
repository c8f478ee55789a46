//! The body of a request: held back as far as a decision needs, then streamed while it stays permitted.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use box_core::{Denial, Ongoing};
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::HeaderMap;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::header::{CONTENT_LENGTH, HeaderValue, TRANSFER_ENCODING};
use parking_lot::Mutex;
use ring::digest::{Context as Digest, SHA256};
use tokio::time::{Sleep, sleep, timeout};

use crate::PIECE;
use crate::client::Busy;

/// More than this is held in a file.
pub(crate) const MAX_IN_MEMORY: u64 = 1 << 20;
/// The most that is held back for a decision or a signature.
const MAX_HELD: u64 = 4 << 30;
/// For the next bytes of a body that has a length, or that is being held back.
const STALL: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum UploadError {
    #[error(transparent)]
    Denied(#[from] Denial),
    #[error("box: the request's body is malformed, or ended early")]
    Broken,
    #[error("box: the request's body stalled for 30 s")]
    Stalled,
    #[error("box: a rule or a signature needs all of this body first, and it is over the limit of 4 GiB")]
    TooLarge,
    #[error("box: cannot hold the request's body: {0}")]
    Storage(std::io::ErrorKind),
}

impl From<std::io::Error> for UploadError {
    fn from(error: std::io::Error) -> Self {
        Self::Storage(error.kind())
    }
}

type Rest = Option<(Incoming, Busy)>;

/// How an upload ended, once it has, and what its client is still sending.
pub(crate) type Ending = Arc<Mutex<Option<(Result<(), UploadError>, Rest)>>>;

/// The start of a body, which can be sent more than once.
#[derive(Clone, Default)]
struct Held {
    memory: Bytes,
    /// What follows `memory`.
    file: Option<Arc<File>>,
    length: u64,
    trailers: Option<HeaderMap>,
}

#[derive(Default)]
pub(crate) struct Upload {
    held: Held,
    rest: Rest,
    declared: Option<u64>,
    sent: u64,
    /// What must stay permitted.
    pub ongoing: Vec<Ongoing>,
    /// The readings of the request whose verdict depends on a size that is not known yet.
    pub metered: Vec<Ongoing>,
    /// The decision on the connection that it is being sent on.
    pub address: Option<Ongoing>,
    stall: Option<Pin<Box<Sleep>>>,
    ending: Option<Ending>,
}

impl Upload {
    pub fn new(body: Incoming, busy: &Busy) -> Self {
        let declared = body.size_hint().exact();
        Self { rest: (!body.is_end_stream()).then(|| (body, busy.clone())), declared, ..Self::default() }
    }

    pub fn length(&self) -> Option<u64> {
        if self.rest.is_none() { Some(self.held.length) } else { self.declared }
    }

    /// The length if it is known, or else what has arrived.
    pub fn known_bytes(&self) -> u64 {
        self.length().unwrap_or(self.held.length)
    }

    /// Holds the body back until it ends, passes `limit` or pauses for `pause`. True if it has ended.
    pub async fn hold(&mut self, limit: u64, pause: Duration, scratch: &Path) -> Result<bool, UploadError> {
        let held = &mut self.held;
        while let Some((rest, _)) = self.rest.as_mut().filter(|_| held.length <= limit) {
            let Ok(frame) = timeout(pause, rest.frame()).await else { break };
            let frame = frame.transpose().map_err(|_| UploadError::Broken)?;
            if frame.is_none() || rest.is_end_stream() {
                self.rest = None;
            }
            match frame.map(Frame::into_data) {
                Some(Ok(data)) => held.push(data, scratch)?,
                Some(Err(trailers)) => held.trailers = trailers.into_trailers().ok(),
                None => {}
            }
        }
        Ok(self.rest.is_none())
    }

    pub async fn hold_all(&mut self, scratch: &Path) -> Result<(), UploadError> {
        if self.known_bytes() <= MAX_HELD && self.hold(MAX_HELD, STALL, scratch).await? {
            return Ok(());
        }
        Err(if self.known_bytes() > MAX_HELD { UploadError::TooLarge } else { UploadError::Stalled })
    }

    /// All of it in memory, or `None` if it is longer than `limit`.
    pub async fn whole(&mut self, limit: u64, scratch: &Path) -> Result<Option<Bytes>, UploadError> {
        if self.known_bytes() > limit || !self.hold(limit, STALL, scratch).await? {
            return if self.known_bytes() > limit { Ok(None) } else { Err(UploadError::Stalled) };
        }
        if let Some(file) = self.held.file.take() {
            let mut memory = Vec::from(std::mem::take(&mut self.held.memory));
            let start = memory.len();
            memory.resize(self.held.length as usize, 0);
            file.read_exact_at(&mut memory[start..], 0)?;
            self.held.memory = memory.into();
        }
        Ok(Some(self.held.memory.clone()))
    }

    pub fn replace(&mut self, body: Bytes) {
        self.held = Held { length: body.len() as u64, memory: body, ..Held::default() };
    }

    /// Takes back what an upload that was cut off had left, so that it can be drained.
    pub fn resume(&mut self, rest: Rest) {
        (self.rest, self.sent) = (rest, 1);
    }

    /// Whether the client has been told to send, if it was waiting for that.
    pub fn has_begun(&self) -> bool {
        self.sent > 0 || self.held.length > 0
    }

    /// Of what is held.
    pub async fn sha256(&self) -> Result<String, UploadError> {
        let (mut digest, mut offset) = (Digest::new(&SHA256), 0);
        while offset < self.held.length {
            let piece = self.held.piece(offset)?;
            digest.update(&piece);
            offset += piece.len() as u64;
            tokio::task::consume_budget().await;
        }
        Ok(box_core::text::hex(digest.finish().as_ref()))
    }

    /// A second copy, if all of it is held.
    pub fn copy(&self) -> Option<Self> {
        self.rest.is_none().then(|| Self {
            held: self.held.clone(),
            ongoing: self.ongoing.clone(),
            ..Self::default()
        })
    }

    /// `None` if there is nothing to send.
    pub fn ending(&mut self) -> Option<Ending> {
        (!self.is_end_stream()).then(|| self.ending.insert(Ending::default()).clone())
    }

    pub fn frame_for_http1(&self, headers: &mut HeaderMap) {
        match self.size_hint().exact() {
            None => {
                headers.remove(CONTENT_LENGTH);
                headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
            }
            Some(0) => {}
            Some(length) => drop(headers.insert(CONTENT_LENGTH, length.into())),
        }
    }

    /// Reads what is left and drops it, since a client that is still sending would miss a refusal.
    pub async fn drain(self, patience: Duration) {
        if let Some((mut rest, _busy)) = self.rest {
            let _ = timeout(patience, async { while let Some(Ok(_)) = rest.frame().await {} }).await;
        }
    }

    fn poll_next(&mut self, context: &mut Context) -> Poll<Result<Option<Frame<Bytes>>, UploadError>> {
        if self.sent < self.held.length {
            return Poll::Ready(Ok(Some(Frame::data(self.held.piece(self.sent)?))));
        } else if let Some(trailers) = self.held.trailers.take() {
            return Poll::Ready(Ok(Some(Frame::trailers(trailers))));
        }
        let Some((rest, _)) = &mut self.rest else { return Poll::Ready(Ok(None)) };
        let Poll::Ready(frame) = Pin::new(rest).poll_frame(context) else {
            // A stream may be silent for as long as it likes.
            if self.declared.is_some() {
                ready!(self.stall.get_or_insert_with(|| Box::pin(sleep(STALL))).as_mut().poll(context));
                return Poll::Ready(Err(UploadError::Stalled));
            }
            return Poll::Pending;
        };
        self.stall = None;
        Poll::Ready(frame.transpose().map_err(|_| UploadError::Broken))
    }

    fn release(&mut self, frame: Frame<Bytes>) -> Result<Frame<Bytes>, UploadError> {
        self.sent += frame.data_ref().map_or(0, |data| data.len() as u64);
        self.ongoing.iter_mut().chain(&mut self.address).try_for_each(Ongoing::check)?;
        for metered in self.metered.iter_mut().filter(|_| self.sent > self.held.length) {
            metered.check_size(self.sent)?;
        }
        Ok(frame)
    }
}

impl Held {
    fn push(&mut self, data: Bytes, scratch: &Path) -> std::io::Result<()> {
        let length = self.length + data.len() as u64;
        if self.length == 0 {
            self.memory = data;
        } else if length <= MAX_IN_MEMORY {
            let mut memory = Vec::from(std::mem::take(&mut self.memory));
            memory.extend_from_slice(&data);
            self.memory = memory.into();
        } else {
            let file = match &self.file {
                Some(file) => file,
                None => self.file.insert(tempfile::tempfile_in(scratch)?.into()),
            };
            file.write_all_at(&data, self.length - self.memory.len() as u64)?;
        }
        self.length = length;
        Ok(())
    }

    /// `offset` is 0, or where an earlier piece ended.
    fn piece(&self, offset: u64) -> std::io::Result<Bytes> {
        let Some((file, at)) = self.file.as_ref().zip(offset.checked_sub(self.memory.len() as u64)) else {
            return Ok(self.memory.clone());
        };
        let mut piece = vec![0; (self.length - offset).min(PIECE as u64) as usize];
        file.read_exact_at(&mut piece, at).map(|()| piece.into())
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = UploadError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, UploadError>>> {
        let next = ready!(self.poll_next(context)).transpose().map(|frame| self.release(frame?));
        let ended = match &next {
            Some(Err(error)) => Some(Err(error.clone())),
            Some(Ok(frame)) if frame.is_data() && !self.is_end_stream() => None,
            _ => Some(Ok(())),
        };
        if let Some((ended, ending)) = ended.and_then(|ended| Some((ended, self.ending.take()?))) {
            let rest = self.rest.take_if(|_| ended.is_err());
            *ending.lock() = Some((ended, rest));
        }
        Poll::Ready(next)
    }

    fn is_end_stream(&self) -> bool {
        self.sent >= self.held.length
            && self.held.trailers.is_none()
            && self.rest.as_ref().is_none_or(|(rest, _)| rest.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        let length = self.length().filter(|_| self.held.trailers.is_none());
        length.map_or_else(SizeHint::default, |length| SizeHint::with_exact(length.saturating_sub(self.sent)))
    }
}
