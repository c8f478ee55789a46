//! Whether a client is being served, is idle, or has stalled in the head of a request.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, sleep_until};

use crate::stream::Stream;

/// For a TLS handshake, and for a request's head once it has begun.
pub(super) const STALL: Duration = Duration::from_secs(10);
/// Between requests.
pub(super) const IDLE: Duration = Duration::from_secs(60);
pub(super) const MAX_HEAD: usize = 64 << 10;

#[derive(Clone)]
pub(super) struct Activity(Arc<Mutex<State>>);

struct State {
    /// The bodies that are still on their way.
    busy: usize,
    /// When the last response had all been written, or the next head began.
    waiting_since: Option<Instant>,
    /// What has arrived of that head.
    head: Vec<u8>,
}

/// Keeps a connection from counting as idle.
pub(crate) struct Busy(Activity);

impl Clone for Busy {
    fn clone(&self) -> Self {
        self.0.begin()
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.0.lock().busy -= 1;
    }
}

pub(super) enum Lapse {
    Idle,
    Stalled,
}

impl Activity {
    pub fn new() -> Self {
        let state = State { busy: 0, waiting_since: Some(Instant::now()), head: Vec::new() };
        Self(Arc::new(Mutex::new(state)))
    }

    pub fn begin(&self) -> Busy {
        let mut state = self.0.lock();
        state.busy += 1;
        state.waiting_since = None;
        state.head.clear();
        Busy(self.clone())
    }

    /// Whether the head that has just been read had a `Content-Length`, which hyper drops from a chunked one.
    pub fn head_had_length(&self) -> bool {
        let state = self.0.lock();
        let lines = state.head.trim_ascii_start().split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii);
        let mut names = lines.take_while(|line| !line.is_empty()).filter_map(|line| line.get(..15));
        names.any(|name| name.eq_ignore_ascii_case(b"content-length:"))
    }

    /// It looks at intervals, which spares each request a timer of its own.
    pub async fn lapse(&self) -> Lapse {
        loop {
            let now = Instant::now();
            let (since, lapse) = {
                let state = self.0.lock();
                (
                    state.waiting_since.unwrap_or(now),
                    if state.head.is_empty() { Lapse::Idle } else { Lapse::Stalled },
                )
            };
            let deadline = since + if matches!(lapse, Lapse::Idle) { IDLE } else { STALL };
            if deadline <= now {
                return lapse;
            }
            sleep_until(deadline.min(now + STALL)).await;
        }
    }
}

/// A client's stream as hyper sees it.
pub(super) struct Attended {
    pub stream: Stream,
    pub activity: Activity,
    pub http1: bool,
}

impl AsyncRead for Attended {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        into: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let before = into.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(context, into))?;
        let state = &mut *self.activity.0.lock();
        if let Some(since) = state.waiting_since.as_mut().filter(|_| self.http1) {
            if state.head.is_empty() {
                *since = Instant::now();
            }
            let arrived = &into.filled()[before..];
            state.head.extend_from_slice(&arrived[..arrived.len().min(MAX_HEAD - state.head.len())]);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Attended {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        // With no request to answer, this is hyper's own refusal of a head. Ours will say why.
        if self.http1 && self.activity.0.lock().waiting_since.is_some() {
            return Poll::Ready(Ok(parts.iter().map(|part| part.len()).sum()));
        }
        Pin::new(&mut self.stream).poll_write_vectored(context, parts)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.stream).poll_flush(context))?;
        let mut state = self.activity.0.lock();
        if state.busy == 0 && state.waiting_since.is_none() {
            state.waiting_since = Some(Instant::now());
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
