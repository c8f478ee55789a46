//! A WebSocket, once its handshake has been decided.

use std::io;

use box_core::Ongoing;
use bytes::Bytes;
use hyper::header::{CONNECTION, HeaderValue, UPGRADE};
use hyper::http::request::Parts;
use hyper::{HeaderMap, Method, Response, Version};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, split};

use crate::credentials::Redactor;
use crate::forward::{Answered, Outbound};
use crate::refusal::Refusal;
use crate::reply::{self, Reply};
use crate::stream::Stream;
use crate::tunnel::{Cut, pump};
use crate::upstream::Dialled;

const FINAL: u8 = 0x80;
/// The bits that only an extension may set, such as for compression.
const RESERVED: u8 = 0x70;
const CONTROL: u8 = 0x08;
const MASKED: u8 = 0x80;
/// A longer frame is passed on in fragments.
const MAX_FRAGMENT: u64 = 1 << 20;

pub(crate) fn is_named_in(headers: &HeaderMap) -> bool {
    headers.get(UPGRADE).is_some_and(|to| to.as_bytes().eq_ignore_ascii_case(b"websocket"))
}

pub(crate) fn name_in(headers: &mut HeaderMap) {
    headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
}

pub(crate) fn is_handshake(head: &Parts) -> bool {
    is_named_in(&head.headers) && head.method == Method::GET && head.version == Version::HTTP_11
}

pub(crate) struct WebSocket {
    server: Dialled,
    ongoing: Vec<Ongoing>,
    redactor: Option<Redactor>,
}

impl WebSocket {
    /// Takes the server's connection over. Also returns the reply that tells the client so.
    pub async fn open(
        outbound: &Outbound,
        answered: Answered,
        mut ongoing: Vec<Ongoing>,
    ) -> Result<(Self, Response<Reply>), Refusal> {
        let redactor = outbound.gateway.credentials.redactor(&outbound.route.to);
        let (mut head, body) = answered.response.into_parts();
        let server = answered.lease.upgrade(Response::from_parts(head.clone(), body)).await?;
        reply::clean(&mut head, redactor.as_ref());
        name_in(&mut head.headers);
        ongoing.push(server.ongoing.clone());
        Ok((Self { server, ongoing, redactor }, Response::from_parts(head, Reply::default())))
    }

    pub async fn relay(self, mut client: Stream) -> io::Result<()> {
        let Self { mut server, mut ongoing, redactor } = self;
        let ((from_client, to_client), (from_server, to_server)) =
            (split(&mut client), split(&mut server.stream));
        let outbound =
            pump(from_client, to_server, |_| Ok(ongoing.iter_mut().try_for_each(Ongoing::check)?));
        let inbound = async {
            match redactor {
                Some(redactor) => redact(from_server, to_client, redactor).await.map_err(Cut::Io),
                None => pump(from_server, to_client, |_| Ok(())).await,
            }
        };
        tokio::try_join!(outbound, inbound).map(drop).map_err(|cut| {
            server.stream.abort();
            client.abort();
            io::Error::other(cut)
        })
    }
}

/// Passes a server's frames on with their messages redacted, also across fragments.
async fn redact(
    from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    mut redactor: Redactor,
) -> io::Result<()> {
    let mut from = BufReader::new(from);
    loop {
        let mut kind = match from.read_u8().await {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                return to.shutdown().await.or(Ok(()));
            }
            kind => kind?,
        };
        let mut left = match from.read_u8().await? {
            short if short & MASKED != 0 || kind & RESERVED != 0 => {
                return Err(io::Error::other("a frame is encoded, so it could not be redacted"));
            }
            126 => from.read_u16().await?.into(),
            127 => from.read_u64().await?,
            short => short.into(),
        };
        loop {
            let mut data = vec![0; left.min(MAX_FRAGMENT) as usize];
            left -= from.read_exact(&mut data).await? as u64;
            let ends = left == 0 && kind & FINAL != 0;
            let data: Bytes = match (kind & CONTROL != 0, ends) {
                (true, _) => redactor.in_place(data.into()),
                (false, true) => redactor.last(data.into()),
                (false, false) => redactor.chunk(data.into()),
            };
            let mut frame = vec![if ends { kind } else { kind & !FINAL }];
            match data.len() {
                length @ ..126 => frame.push(length as u8),
                length @ ..0x1_0000 => frame.extend([126].into_iter().chain((length as u16).to_be_bytes())),
                length => frame.extend([127].into_iter().chain((length as u64).to_be_bytes())),
            }
            frame.extend_from_slice(&data);
            to.write_all(&frame).await?;
            to.flush().await?;
            if left == 0 {
                break;
            }
            // What follows is a continuation.
            kind &= FINAL;
        }
    }
}
