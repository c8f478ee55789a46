//! `box policy generate-schema`: asks each server for its tools.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::path::Path;

use box_core::Actor;
use box_core::config::{Remote, Role};
use box_core::policy::schema_files;
use box_mcp_broker::discover;
use box_sandbox::{Channel, Starting};
use serde_json::Value as Json;
use tokio::net::unix::pipe::{Receiver, Sender};

use super::run::Run;
use super::server::with_errors;
use crate::error::{During, Error};
use crate::protocol::{Event, Start};

/// The inner error says why a server's tools are unknown.
type Tools = Result<Result<Vec<Json>, String>, Error>;

/// A server that no longer knows `initialize` is asked again in the stateless way.
fn in_either_revision(ask: impl Fn(bool) -> Tools) -> Tools {
    Ok(match ask(false)? {
        Err(cause) => ask(true)?.map_err(|_| cause),
        tools => tools,
    })
}

impl Run<'_> {
    pub(super) fn write_schemas(
        &self,
        directory: &Path,
        start: &Start,
        streams: &[OwnedFd; 3],
        client: &Channel,
    ) -> Result<Event, Error> {
        let mut servers = BTreeMap::new();
        let mut add = |server: &String, tools: Result<_, _>| {
            let tools = tools.map_err(|cause| Error::Undiscovered { server: server.clone(), cause })?;
            Ok::<_, Error>(servers.insert(server.clone(), tools))
        };
        for name in self.config.mcp.keys() {
            let tools =
                in_either_revision(|stateless| self.ask_local(name, stateless, start, &streams[2], client));
            add(name, tools.unwrap_or_else(|error| Err(error.to_string())))?;
        }
        for remote in &self.config.remotes {
            let ask =
                |encrypted| in_either_revision(|stateless| self.ask_remote(remote, stateless, encrypted));
            add(&remote.name, ask(true)?.or_else(|cause| ask(false).ok().and_then(Result::ok).ok_or(cause)))?;
        }
        std::fs::create_dir_all(directory).during(directory.display())?;
        let files = schema_files(&self.config.label_names(), &servers);
        for (path, text) in
            ["actions.cedarschema", "events.dwschema"].map(|name| directory.join(name)).iter().zip(files)
        {
            // In place of what is there, which could be a link that a sandbox has left.
            let _ = std::fs::remove_file(path);
            let file = std::fs::File::create_new(path);
            file.and_then(|mut file| std::io::Write::write_all(&mut file, text.as_bytes()))
                .during(path.display())?;
        }
        Ok(Event::Exited { status: 0 })
    }

    fn ask_local(
        &self,
        name: &String,
        stateless: bool,
        start: &Start,
        stderr: &OwnedFd,
        client: &Channel,
    ) -> Tools {
        with_errors(stderr, client, |errors| {
            let (_workload, output, input) =
                self.start_server(Starting::new(self.containment)?, name, start, &errors, client)?;
            self.supervisor.runtime()?.block_on(async {
                let output = Receiver::from_owned_fd(output.into()).during("cannot create a pipe")?;
                let input = Sender::from_owned_fd(input.into()).during("cannot create a pipe")?;
                Ok(discover(output, input, stateless).await.map_err(|error| error.to_string()))
            })
        })
    }

    /// With the agent's network and credentials, since that is who will call it.
    fn ask_remote(&self, remote: &Remote, stateless: bool, encrypted: bool) -> Tools {
        let (source, network) =
            (Role::Agent.to_string(), self.config.network_for(&Role::Agent, &self.config.agent));
        let credentials = self.secrets.for_sandbox(&source)?;
        let gateway = self.gateway(
            &Actor::new(self.log.clone(), self.records.clone(), source, network, None),
            credentials,
        )?;
        let (ours, theirs) = tokio::io::duplex(64 << 10);
        let (output, input) = tokio::io::split(ours);
        Ok(self.supervisor.runtime()?.block_on(async {
            tokio::select! {
                biased;
                Err(cause) = gateway.bridge(remote, theirs, encrypted) => Err(cause),
                tools = discover(output, input, stateless) => tools.map_err(|error| error.to_string()),
            }
        }))
    }
}
