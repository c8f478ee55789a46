//! A server over HTTP as a stream of lines, for the box's own client to ask for its tools.

use std::sync::Arc;

use box_core::config::Remote;
use bytes::Bytes;
use hyper::header::HOST;
use serde_json::Value as Json;
use tokio::io::{AsyncBufReadExt, AsyncWrite, AsyncWriteExt, BufReader, DuplexStream, split};

use super::Hearer;
use crate::Gateway;
use crate::directory::Destination;
use crate::forward::Outbound;
use crate::upstream::{Leave, Route};

struct Lines<'a, W> {
    client: &'a mut W,
    /// The revision that `initialize` agreed on, which later requests must name.
    version: &'a mut Option<String>,
}

impl<W: AsyncWrite + Unpin + Send> Hearer for Lines<'_, W> {
    async fn frame(&mut self, frame: Bytes) -> bool {
        let Ok(message) = serde_json::from_slice::<Json>(&frame) else { return false };
        *self.version =
            self.version.take().or_else(|| Some(message["result"]["protocolVersion"].as_str()?.into()));
        self.client.write_all(format!("{message}\n").as_bytes()).await.is_err()
            || message.get("method").is_none()
    }
}

impl Gateway {
    /// Posts each line from `client` to the server's first destination, at `/mcp` if that has no path.
    /// Returns why it could not, in words.
    pub async fn bridge(
        self: Arc<Self>,
        server: &Remote,
        client: DuplexStream,
        encrypted: bool,
    ) -> Result<(), String> {
        let (place, path) = server.address.split_once('/').unwrap_or((&server.address, "mcp"));
        let to = Destination::parse(place, Some(if encrypted { 443 } else { 80 }));
        let request = hyper::Request::post(format!("/{path}")).header(HOST, place).body(()).ok();
        let (to, request) = to.zip(request).ok_or("its first destination is not one host and path")?;
        let credential = self.credentials.routed(&to, request.uri().path()).filter(|_| encrypted);
        let route = Route { to, encrypted, http2: false };
        let mut outbound = Outbound {
            gateway: self,
            head: request.into_parts().0,
            route,
            leave: Leave { named: true, answers: None },
            websocket: false,
            credential,
        };
        let ((lines, mut client), mut version) = (split(client), None);
        let mut lines = BufReader::new(lines).lines();
        while let Ok(Some(line)) = lines.next_line().await {
            let stated = serde_json::from_str::<Json>(&line).unwrap_or_default();
            let stated = stated["params"]["_meta"]["io.modelcontextprotocol/protocolVersion"].as_str();
            if let Some(Ok(version)) = version.as_deref().or(stated).map(str::parse) {
                outbound.head.headers.insert("mcp-protocol-version", version);
            }
            let posted =
                outbound.post(line.into(), Lines { client: &mut client, version: &mut version }).await;
            let mut head = posted.map_err(|refusal| refusal.to_string())?;
            if !head.status.is_success() {
                return Err(format!("it answered {}", head.status));
            } else if let Some(session) = head.headers.remove("mcp-session-id") {
                outbound.head.headers.insert("mcp-session-id", session);
            }
        }
        Ok(())
    }
}
