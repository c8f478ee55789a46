//! The gateway's own answers, each of which says why, in a form that the client will show.

use std::io;
use std::time::Duration;

use box_core::Denial;
use box_core::text::printable;
use bytes::Bytes;
use hyper::header::{CONTENT_TYPE, HeaderName, HeaderValue, WWW_AUTHENTICATE};
use hyper::{Response, StatusCode};
use percent_encoding::{CONTROLS, utf8_percent_encode};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use crate::credentials::SecretError;
use crate::reply::{Reply, ReplyError};
use crate::stream::Stream;
use crate::upload::UploadError;
use crate::upstream::DialError;

/// Only the gateway sets these: they are removed from an origin's reply.
pub(crate) const RULE: HeaderName = HeaderName::from_static("x-box-rule");
pub(crate) const MARK: HeaderName = HeaderName::from_static("x-strands-box-egress");
/// How long a client has to read its last answer.
const LINGER: Duration = Duration::from_secs(3);

#[derive(Debug, thiserror::Error)]
pub(crate) enum Refusal {
    /// The client must begin a new session, or log in.
    #[error("box: the MCP server answered {0} when asked for its tools")]
    Listing(StatusCode, Option<HeaderValue>),
    #[error("{0}")]
    Connection(Denial),
    #[error("http:request gate: {0}")]
    Request(Denial),
    /// For a client that sends its password only when it is asked.
    #[error("http:request gate: {0}")]
    Challenge(Denial),
    #[error("response blocked by egress control: it is compressed, so a secret in it could not be redacted")]
    Compressed,
    #[error("box: the request is malformed: {0}")]
    Malformed(&'static str),
    #[error("box: the request is malformed: {0}")]
    Unparsed(hyper::Error),
    #[error("box: the request's head is over the limit of 64 KiB or 100 headers")]
    LargeHead,
    #[error("box: the request's head was not complete after 10 s")]
    StalledHead,
    #[error(
        "box: the client said nothing. If it waits for its server to speak first, it needs a permit that \
         names the host or the port, such as \"HOST:PORT\" in `[network] allow`"
    )]
    Silent,
    #[error(transparent)]
    Upload(UploadError),
    #[error("box: blocked by egress control: {0}")]
    Secret(#[from] SecretError),
    #[error("box: {0}")]
    Unreachable(#[from] DialError),
    #[error("box: the exchange with the server failed: {0}")]
    Upstream(hyper::Error),
    #[error("box: the server's reply cannot be passed on: {0}")]
    BadReply(&'static str),
    #[error("box: the server's reply cannot be passed on: {0}")]
    Cut(#[from] ReplyError),
    #[error("box: the MCP server has not answered in time. For a slow tool, raise its `timeout`")]
    Late,
    #[error("MCP frame refused: {0}")]
    Frame(&'static str),
    /// In JSON-RPC.
    #[error("{}", String::from_utf8_lossy(answer))]
    Broker { answer: Vec<u8>, rule: Option<String>, retry_after: Option<u64> },
    #[error("box: this sandbox has 8,192 connections to servers open, which is the limit")]
    Crowded,
    #[error("box: the box is stopping")]
    Stopping,
}

impl From<UploadError> for Refusal {
    fn from(error: UploadError) -> Self {
        match error {
            UploadError::Denied(denial) => Self::Request(denial),
            other => Self::Upload(other),
        }
    }
}

impl Refusal {
    fn status(&self) -> StatusCode {
        match self {
            Self::Connection(_) | Self::Request(_) | Self::Compressed => StatusCode::FORBIDDEN,
            Self::Frame(_) | Self::Broker { .. } => StatusCode::FORBIDDEN,
            Self::Listing(status, _) => *status,
            Self::Late => StatusCode::GATEWAY_TIMEOUT,
            Self::Challenge(_) => StatusCode::UNAUTHORIZED,
            Self::Malformed(_) | Self::Unparsed(_) | Self::Upload(UploadError::Broken) => {
                StatusCode::BAD_REQUEST
            }
            Self::LargeHead => StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
            Self::StalledHead | Self::Silent | Self::Upload(UploadError::Stalled) => {
                StatusCode::REQUEST_TIMEOUT
            }
            Self::Upload(UploadError::TooLarge) => StatusCode::PAYLOAD_TOO_LARGE,
            Self::Crowded => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::BAD_GATEWAY,
        }
    }

    fn head(&self) -> Response<()> {
        let mut response = Response::new(());
        *response.status_mut() = self.status();
        let headers = response.headers_mut();
        let kind = if matches!(self, Self::Broker { .. }) {
            "application/json"
        } else {
            "text/plain; charset=utf-8"
        };
        headers.insert(CONTENT_TYPE, HeaderValue::from_static(kind));
        if let Self::Listing(_, Some(challenge)) = self {
            headers.insert(WWW_AUTHENTICATE, challenge.clone());
        }
        let rule = match self {
            Self::Connection(denial) | Self::Request(denial) | Self::Challenge(denial) => denial.rule(),
            Self::Compressed => "credential",
            Self::Broker { rule: Some(rule), .. } => rule,
            Self::Frame(_) | Self::Broker { .. } => "frame",
            _ => return response,
        };
        headers.insert(MARK, HeaderValue::from_static("refused"));
        headers.extend(HeaderValue::from_bytes(printable(rule).as_bytes()).map(|rule| (RULE, rule)));
        if let Self::Connection(Denial { retry_after: Some(seconds), .. })
        | Self::Request(Denial { retry_after: Some(seconds), .. })
        | Self::Broker { retry_after: Some(seconds), .. } = self
        {
            headers.insert(hyper::header::RETRY_AFTER, (*seconds).into());
        }
        if matches!(self, Self::Challenge(_)) {
            headers.insert(WWW_AUTHENTICATE, HeaderValue::from_static("Basic realm=\"box\""));
        }
        response
    }

    pub fn into_response(self, grpc: bool) -> Response<Reply> {
        let mut response = self.head();
        if !grpc {
            return response.map(|()| Bytes::from(format!("{self}\n")).into());
        }
        // A gRPC client shows only what is in its own status: PERMISSION_DENIED or UNAVAILABLE.
        let code = if response.headers().contains_key(RULE) { 7 } else { 14 };
        const ESCAPED: &percent_encoding::AsciiSet = &CONTROLS.add(b'%');
        let message = utf8_percent_encode(&self.to_string(), ESCAPED).to_string();
        *response.status_mut() = StatusCode::OK;
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
        headers.insert("grpc-status", code.into());
        headers.extend(
            HeaderValue::try_from(message).map(|text| (HeaderName::from_static("grpc-message"), text)),
        );
        response.map(|()| Reply::default())
    }

    /// Ends a connection that no HTTP server is answering.
    pub async fn say(self, mut stream: Stream) -> io::Result<()> {
        let say = async {
            let words = match stream.unread() {
                [b'S', b'S', b'H', b'-', ..] => self.for_ssh(),
                // PostgreSQL's client ignores an error until it has given up on encryption.
                [0, 0, 0, 8, 4, 0xd2, 0x16, ..] => {
                    while stream.read_u64().await? >> 16 == 0x0008_04d2 {
                        stream.write_all(b"N").await?;
                    }
                    self.for_postgresql()
                }
                [0, 0, _, _, 0, 3, ..] => self.for_postgresql(),
                _ => self.for_http(),
            };
            stream.write_all(&words).await?;
            stream.shutdown().await?;
            // Closing with input unread would reset the connection, and the answer could be lost.
            tokio::io::copy(&mut stream, &mut tokio::io::sink()).await.map(drop)
        };
        timeout(LINGER, say).await?
    }

    fn for_http(&self) -> Vec<u8> {
        let (head, text) = (self.head(), format!("{self}\n"));
        let mut words = format!("HTTP/1.1 {}\r\n", head.status()).into_bytes();
        for (name, value) in head.headers() {
            words.extend([name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"].concat());
        }
        words.extend(format!("connection: close\r\ncontent-length: {}\r\n\r\n{text}", text.len()).bytes());
        words
    }

    /// A greeting and SSH_MSG_DISCONNECT, as RFC 4253 lays them out.
    fn for_ssh(&self) -> Vec<u8> {
        let text = self.to_string();
        let (disconnect, by_application) = (1, 11u32.to_be_bytes());
        let message = [
            &[disconnect][..],
            &by_application,
            &(text.len() as u32).to_be_bytes(),
            text.as_bytes(),
            &[0; 4],
        ];
        let message = message.concat();
        let padding = (message.len() + 9).next_multiple_of(8) - message.len() - 5;
        let length = (message.len() + padding + 1) as u32;
        [b"SSH-2.0-box\r\n", &length.to_be_bytes()[..], &[padding as u8], &message, &vec![0; padding]]
            .concat()
    }

    /// An ErrorResponse, with the code for a rejected connection.
    fn for_postgresql(&self) -> Vec<u8> {
        let fields = format!("SFATAL\0C08004\0M{self}\0\0");
        [b"E", &(fields.len() as u32 + 4).to_be_bytes()[..], fields.as_bytes()].concat()
    }
}
