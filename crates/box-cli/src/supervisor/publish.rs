//! The ports that a run publishes, from before its command starts until its end.

use std::sync::Arc;

use box_core::config::Containment;
use box_core::network::Published;
use box_gateway::{InnerSocket, Publisher};
use box_sandbox::{Channel, Sandbox};
use tokio::task::JoinSet;

use super::Supervisor;
use super::run::Run;
use crate::error::{During, Error};
use crate::protocol::Event;

pub(super) struct Ports<'a> {
    supervisor: &'a Supervisor,
    numbers: Vec<u16>,
    bound: Vec<Publisher>,
    serving: JoinSet<std::io::Result<()>>,
}

impl Run<'_> {
    /// A port that another run of this box has stays with that run, so that `box exec` works beside it.
    pub(super) fn publish(&self, client: &Channel) -> Result<Ports<'_>, Error> {
        let supervisor = self.supervisor;
        let mut ports = Ports { supervisor, numbers: Vec::new(), bound: Vec::new(), serving: JoinSet::new() };
        for &port in &self.config.publish {
            let mut published = supervisor.published.lock();
            if ports.numbers.contains(&port.outer) || self.listens_on_host(port) {
                continue;
            } else if published.contains(&port.outer) {
                let notice = format!("port {} stays published for another run of this box", port.outer);
                let _ = client.send(&Event::Notice(notice), &[]);
                continue;
            }
            ports
                .bound
                .extend(Publisher::bind(port).during(format_args!("cannot publish port {}", port.outer))?);
            ports.numbers.push(port.outer);
            published.push(port.outer);
        }
        Ok(ports)
    }

    /// Whether the sandbox's own listener is at that port of the host's.
    pub(super) fn listens_on_host(&self, port: Published) -> bool {
        self.containment == Containment::Landlock && port.outer == port.inner
    }
}

impl Ports<'_> {
    pub fn serve(&mut self, sandbox: &Sandbox) -> Result<(), Error> {
        let socket: InnerSocket = Arc::new(sandbox.socket_maker());
        for publisher in self.bound.drain(..) {
            self.serving.spawn_on(publisher.serve(socket.clone()), self.supervisor.runtime()?.handle());
        }
        Ok(())
    }
}

impl Drop for Ports<'_> {
    /// It waits, so that the next run finds the ports free.
    fn drop(&mut self) {
        if let Some(Ok(runtime)) = self.supervisor.runtime.get().filter(|_| !self.serving.is_empty()) {
            runtime.block_on(self.serving.shutdown());
        }
        self.supervisor.published.lock().retain(|port| !self.numbers.contains(port));
    }
}
