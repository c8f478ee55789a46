//! A connection in either direction, with or without TLS, whose next bytes can be looked at first.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio_rustls::TlsStream;

pub(crate) struct Stream {
    /// Taken from the transport already, and next to be read.
    unread: Bytes,
    transport: Transport,
}

enum Transport {
    Tcp(TcpStream),
    Tls(Box<TlsStream<Stream>>),
}

/// Calls a method of whichever transport it is.
macro_rules! transport {
    ($stream:expr, $method:ident($($argument:expr),*)) => {
        match &mut $stream.transport {
            Transport::Tcp(inner) => Pin::new(inner).$method($($argument),*),
            Transport::Tls(inner) => Pin::new(inner).$method($($argument),*),
        }
    };
}

impl Stream {
    pub fn tcp(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Self { unread: Bytes::new(), transport: Transport::Tcp(stream) })
    }

    pub fn tls(stream: impl Into<TlsStream<Self>>) -> Self {
        Self { unread: Bytes::new(), transport: Transport::Tls(Box::new(stream.into())) }
    }

    /// The protocol that was agreed in the TLS handshake.
    pub fn protocol(&self) -> Option<&[u8]> {
        match &self.transport {
            Transport::Tcp(_) => None,
            Transport::Tls(tls) => tls.get_ref().1.alpn_protocol(),
        }
    }

    pub fn unread(&self) -> &[u8] {
        &self.unread
    }

    pub fn discard_unread(&mut self) {
        self.unread = Bytes::new();
    }

    pub fn put_back(&mut self, bytes: Bytes) {
        self.unread = if self.unread.is_empty() { bytes } else { [&bytes[..], &self.unread].concat().into() };
    }

    /// Adds to [`Self::unread`]. False at the end of the stream. Nothing is lost if it is cancelled.
    pub async fn look_further(&mut self) -> io::Result<bool> {
        let mut more = Vec::with_capacity(4096);
        let length = match &mut self.transport {
            Transport::Tcp(inner) => inner.read_buf(&mut more).await,
            Transport::Tls(inner) => inner.read_buf(&mut more).await,
        }?;
        self.unread = if self.unread.is_empty() { more } else { [&self.unread[..], &more].concat() }.into();
        Ok(length > 0)
    }

    /// Closes it so that the peer sees an error, not an end.
    pub fn abort(self) {
        let mut stream = &self;
        loop {
            match &stream.transport {
                Transport::Tcp(tcp) => return drop(tcp.set_zero_linger()),
                Transport::Tls(tls) => stream = tls.get_ref().0,
            }
        }
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        into: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        if self.unread.is_empty() {
            return Poll::Ready(match ready!(transport!(self, poll_read(context, into))) {
                // Many peers close without TLS's own notice. HTTP's framing shows whether that cut anything.
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(()),
                result => result,
            });
        }
        let length = self.unread.len().min(into.remaining());
        into.put_slice(&self.unread[..length]);
        self.unread.advance(length);
        if self.unread.is_empty() {
            self.unread = Bytes::new();
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        transport!(self, poll_write(context, bytes))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        match parts {
            // One part can go by `send`, which the kernel handles with less work.
            [part] => self.poll_write(context, part),
            _ => transport!(self, poll_write_vectored(context, parts)),
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        transport!(self, poll_flush(context))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        transport!(self, poll_shutdown(context))
    }
}
