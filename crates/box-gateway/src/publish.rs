//! Ports of the host's loopback that lead to a server in a sandbox.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use box_core::network::Published;
use tokio::io::split;
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use crate::stream::Stream;
use crate::tunnel::pump;

const LOOPBACK: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

/// Makes a non-blocking TCP socket in the sandbox's network, for IPv6 if told so. It may block briefly.
pub type InnerSocket = Arc<dyn Fn(bool) -> io::Result<OwnedFd> + Send + Sync>;

pub struct Publisher {
    listener: std::net::TcpListener,
    inner: u16,
}

impl Publisher {
    /// One for each family that the host's loopback has.
    pub fn bind(port: Published) -> io::Result<Vec<Self>> {
        let bind = |address: IpAddr| match std::net::TcpListener::bind((address, port.outer)) {
            Err(error) if address.is_ipv6() && error.kind() != io::ErrorKind::AddrInUse => None,
            bound => Some(bound.map(|listener| Self { listener, inner: port.inner })),
        };
        LOOPBACK.into_iter().filter_map(bind).collect()
    }

    pub async fn serve(self, socket: InnerSocket) -> io::Result<()> {
        self.listener.set_nonblocking(true)?;
        let listener = TcpListener::from_std(self.listener)?;
        crate::accept(listener, |outer| forward(outer, self.inner, socket.clone())).await
    }
}

async fn forward(outer: TcpStream, port: u16, socket: InnerSocket) {
    let Ok(mut outer) = Stream::tcp(outer) else { return };
    for address in LOOPBACK {
        let socket = socket.clone();
        let connect = async {
            let socket = tokio::task::spawn_blocking(move || socket(address.is_ipv6())).await??;
            Stream::tcp(TcpSocket::from_std_stream(socket.into()).connect((address, port).into()).await?)
        };
        let Ok(mut inner) = connect.await else { continue };
        let ((from_outer, to_outer), (from_inner, to_inner)) = (split(&mut outer), split(&mut inner));
        match tokio::try_join!(pump(from_outer, to_inner, |_| Ok(())), pump(from_inner, to_outer, |_| Ok(())))
        {
            Ok(_) => return,
            Err(_) => inner.abort(),
        }
        break;
    }
    outer.abort();
}
