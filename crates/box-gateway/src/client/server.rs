//! The HTTP servers that a sandbox's clients talk to.

use std::convert::Infallible;
use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::sync::Arc;

use hyper::header::TRANSFER_ENCODING;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::AsyncWriteExt;

use super::activity::{Activity, Attended, Lapse, MAX_HEAD};
use super::{Client, Switch};
use crate::refusal::Refusal;
use crate::stream::Stream;
use crate::{CONNECTION_WINDOW, STREAM_WINDOW};

/// Further streams of one connection wait in the client.
const MAX_STREAMS: u32 = 4096;

impl Client {
    pub(super) async fn serve_http1(self, stream: Stream) -> io::Result<Option<(Switch, Stream)>> {
        let (client, activity) = (Arc::new(self), Activity::new());
        let service = service_fn(|request: hyper::Request<_>| {
            let ambiguous = request.headers().contains_key(TRANSFER_ENCODING) && activity.head_had_length();
            let response = client.clone().respond(request, ambiguous, activity.begin());
            Box::pin(async { Ok::<_, Infallible>(response.await) })
        });
        let mut connection = http1::Builder::new()
            .header_read_timeout(None)
            .max_header_size(MAX_HEAD)
            .preserve_header_case(true)
            .auto_date_header(false)
            .serve_connection(
                TokioIo::new(Attended { stream, activity: activity.clone(), http1: true }),
                service,
            );
        let ended = tokio::select! {
            biased;
            ended = poll_fn(|context| connection.poll_without_shutdown(context)) => Ok(ended),
            lapse = activity.lapse() => Err(lapse),
        };
        let http1::Parts { io, read_buf, .. } = connection.into_parts();
        let mut stream = io.into_inner().stream;
        let switch = client.switch.lock().take();
        match (ended, switch) {
            (Ok(Ok(())), Some(switch)) => {
                stream.put_back(read_buf);
                return Ok(Some((switch, stream)));
            }
            (Ok(Ok(())) | Err(Lapse::Idle), _) => stream.shutdown().await?,
            (Err(Lapse::Stalled), _) => Refusal::StalledHead.say(stream).await?,
            (Ok(Err(error)), _) if error.is_parse_too_large() => Refusal::LargeHead.say(stream).await?,
            (Ok(Err(error)), _) if error.is_parse() => Refusal::Unparsed(error).say(stream).await?,
            // Only an error tells a client whose reply has no length that it was cut short.
            (Ok(Err(_)), _) => stream.abort(),
        }
        Ok(None)
    }

    pub(super) async fn serve_http2(self, stream: Stream) -> io::Result<()> {
        let (client, activity) = (Arc::new(self), Activity::new());
        let service = service_fn(|request| {
            let response = client.clone().respond(request, false, activity.begin());
            async { Ok::<_, Infallible>(response.await) }
        });
        let connection = http2::Builder::new(TokioExecutor::new())
            .max_concurrent_streams(MAX_STREAMS)
            .max_header_list_size(MAX_HEAD as u32)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .auto_date_header(false)
            .serve_connection(
                TokioIo::new(Attended { stream, activity: activity.clone(), http1: false }),
                service,
            );
        let mut connection = pin!(connection);
        tokio::select! {
            biased;
            ended = &mut connection => return ended.map_err(io::Error::other),
            _ = activity.lapse() => connection.as_mut().graceful_shutdown(),
        }
        connection.await.map_err(io::Error::other)
    }
}
