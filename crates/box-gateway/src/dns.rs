//! The stub resolver. It forwards nothing, so a lookup carries no data out.

use box_core::host::Host;
use hickory_proto::op::{Message, MessageType, OpCode, ResponseCode};
use hickory_proto::rr::{RData, Record, RecordType};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};

use crate::directory::Directory;

const TTL_SECONDS: u32 = 60;

pub(crate) async fn serve(directory: &Directory, socket: &UdpSocket) {
    let mut packet = [0; 1500];
    loop {
        if let Ok((length, client)) = socket.recv_from(&mut packet).await
            && let Some(reply) = answer(directory, &packet[..length])
        {
            let _ = socket.send_to(&reply, client).await;
        }
    }
}

/// The same over TCP, which is all that a sandbox has in Landlock mode.
pub(crate) async fn converse(directory: &Directory, mut stream: TcpStream) -> std::io::Result<()> {
    stream.set_nodelay(true)?;
    loop {
        let mut packet = vec![0; stream.read_u16().await?.into()];
        stream.read_exact(&mut packet).await?;
        let reply = answer(directory, &packet).ok_or(std::io::ErrorKind::InvalidData)?;
        stream.write_all(&[&(reply.len() as u16).to_be_bytes()[..], &reply].concat()).await?;
    }
}

fn answer(directory: &Directory, packet: &[u8]) -> Option<Vec<u8>> {
    let request = Message::from_vec(packet).ok().filter(|m| m.metadata.message_type == MessageType::Query)?;
    let query = request.queries.into_iter().next()?;
    let mut reply = Message::response(request.metadata.id, OpCode::Query);
    reply.metadata.recursion_desired = request.metadata.recursion_desired;
    reply.metadata.recursion_available = true;
    match Host::parse(&query.name.to_ascii()) {
        Some(host) if query.query_type == RecordType::A => {
            let local = host.as_str().rsplit('.').next() == Some("localhost");
            let address = if local { std::net::Ipv4Addr::LOCALHOST } else { directory.address_of(host) };
            reply.add_answer(Record::from_rdata(query.name.clone(), TTL_SECONDS, RData::A(address.into())));
        }
        Some(_) => {}
        None => reply.metadata.response_code = ResponseCode::NXDomain,
    }
    reply.add_query(query);
    reply.to_vec().ok()
}
