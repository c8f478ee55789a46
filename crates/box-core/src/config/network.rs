//! `[network]`, and the ports that are published.

use std::net::SocketAddr;

use super::{Loader, Remote, Route, raw};
use crate::LoadError;
use crate::network::{Mode, Network, Published};
use crate::source::Mistake;

impl Loader<'_> {
    pub(super) fn network(
        &self,
        table: &raw::Network,
        routes: &[Route],
        remotes: &[Remote],
    ) -> Result<Network, LoadError> {
        let passthrough = self.hosts(&table.passthrough)?;
        for (text, pattern) in table.passthrough.iter().zip(&passthrough) {
            let brokered = remotes.iter().any(|remote| remote.overlaps(pattern));
            self.require(
                text,
                !brokered,
                "an MCP server's calls cannot be decided without interception",
                "remove the host",
            )?;
            if let Some(route) = routes.iter().find(|route| route.overlaps(pattern)) {
                let cause = format!("`egress.{}` cannot attach its secret without interception", route.name);
                return Err(self.at(text, Mistake::new(cause, "remove the host from one of the two")));
            }
        }
        Ok(Network {
            mode: match self.choice(&table.mode, &["blocked", "common", "open"], &[])? {
                "common" => Mode::Common,
                "open" => Mode::Open,
                _ => Mode::Blocked,
            },
            allow: self.hosts(&table.allow)?,
            deny: self.hosts(&table.deny)?,
            allow_private: self.hosts(&table.allow_private)?,
            passthrough,
        })
    }

    pub(super) fn published(&self, document: &raw::Document) -> Result<Vec<Published>, LoadError> {
        let mut all = Vec::new();
        for entry in &document.network.publish {
            let text = match entry.get_ref() {
                raw::Port::Number(port) => port.to_string(),
                raw::Port::Pair(text) => text.clone(),
            };
            all.push(text.parse().map_err(|fix| self.at(entry, Mistake::new("it is not a port", fix)))?);
        }
        for raw::Ingress { listen, workload_port } in &document.agent.ingress {
            let address = listen.get_ref().parse::<SocketAddr>().ok().filter(|at| at.ip().is_loopback());
            let published = address.and_then(|at| format!("{}:{workload_port}", at.port()).parse().ok());
            let mistake = Mistake::new(
                "only a port of the host's loopback can be published",
                "write \"127.0.0.1:PORT\"",
            );
            all.push(published.ok_or_else(|| self.at(listen, mistake))?);
        }
        Ok(all)
    }
}
