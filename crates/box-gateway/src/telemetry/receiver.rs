//! Takes the OTLP that a sandbox sends, once its request has been permitted like any other.

use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use hyper::header::{CONTENT_ENCODING, CONTENT_TYPE, HeaderValue, RETRY_AFTER};
use hyper::http::request::Parts;
use hyper::{Method, Response, StatusCode};

use super::Telemetry;
use super::batch::{Batch, PATHS};
use crate::refusal::Refusal;
use crate::reply::Reply;
use crate::upload::Upload;

/// As sent, and once it is decompressed.
const MAX_EXPORT: u64 = 4 << 20;
const MAX_RESOURCES: usize = 1024;
const TOO_LARGE: (StatusCode, &str) =
    (StatusCode::PAYLOAD_TOO_LARGE, "an export is limited to 4 MiB and 1,024 resources");

impl Telemetry {
    pub(crate) async fn receive(
        self: &Arc<Self>,
        head: &Parts,
        upload: &mut Upload,
        scratch: &Path,
    ) -> Result<Response<Reply>, Refusal> {
        let header = |name| head.headers.get(name).and_then(|own| own.to_str().ok()).unwrap_or_default();
        let (is_json, is_gzip) =
            (header(CONTENT_TYPE).starts_with("application/json"), header(CONTENT_ENCODING) == "gzip");
        let signal = PATHS.iter().position(|own| head.method == Method::POST && *own == head.uri.path());
        let taken = match (signal, upload.whole(MAX_EXPORT, scratch).await?) {
            (None, _) => Err((StatusCode::NOT_FOUND, "POST to /v1/traces, /v1/logs or /v1/metrics")),
            (_, None) => Err(TOO_LARGE),
            (Some(signal), Some(body)) => {
                // The turn goes with the work, which outlives a client that hangs up.
                let (turn, this) = (self.decoding.clone().lock_owned().await, self.clone());
                let take = move || (this.take(signal, body, is_json, is_gzip), turn).0;
                tokio::task::spawn_blocking(take).await.map_err(|_| Refusal::Stopping)?
            }
        };
        let (status, kind, body) = match taken {
            Ok(()) if is_json => (StatusCode::OK, "application/json", "{}".into()),
            Ok(()) => (StatusCode::OK, "application/x-protobuf", String::new()),
            Err((status, why)) => (status, "text/plain", format!("box: {why}\n")),
        };
        let mut response = Response::new(Bytes::from(body).into());
        *response.status_mut() = status;
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
        response
            .headers_mut()
            .extend((status == StatusCode::SERVICE_UNAVAILABLE).then_some((RETRY_AFTER, 1.into())));
        Ok(response)
    }

    fn take(
        &self,
        signal: usize,
        mut body: Bytes,
        is_json: bool,
        is_gzip: bool,
    ) -> Result<(), (StatusCode, &'static str)> {
        let malformed = (StatusCode::BAD_REQUEST, "this is not OTLP in protobuf or JSON, plain or with gzip");
        if is_gzip {
            let mut plain = Vec::new();
            flate2::read::MultiGzDecoder::new(&*body)
                .take(MAX_EXPORT + 1)
                .read_to_end(&mut plain)
                .map_err(|_| malformed)?;
            body = Some(plain).filter(|plain| plain.len() as u64 <= MAX_EXPORT).ok_or(TOO_LARGE)?.into();
        }
        let mut batch = Batch::decode(signal, &body, is_json).map_err(|_| malformed)?;
        if batch.resources().len() > MAX_RESOURCES {
            return Err(TOO_LARGE);
        }
        batch.stamp(&self.origin, "agent");
        let posted: Vec<_> = self.mailboxes.iter().filter_map(|mailbox| mailbox.post(&batch)).collect();
        // If one has taken it, sending it again would give that one two.
        let is_refused = !posted.is_empty() && !posted.contains(&true);
        if is_refused { Err((StatusCode::SERVICE_UNAVAILABLE, "the collector is behind")) } else { Ok(()) }
    }
}
