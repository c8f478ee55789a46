//! Opens a page in the user's browser for the agent, once a person has agreed.

use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use box_core::Outcome;
use box_core::approvals::Context;
use box_core::network::Published;
use box_gateway::{InnerSocket, Page, Publisher};
use box_sandbox::Channel;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tokio::task::JoinSet;

use super::run::Run;
use super::workload::Workload;
use crate::error::{During, Error};

/// What programs run to open a page.
pub const OPENER: &str = "xdg-open";
/// How long a login's callback can arrive for.
const CALLBACK_TIME: Duration = Duration::from_secs(600);

/// The ports on which a run waits for the browser.
#[derive(Default)]
pub(super) struct Callbacks(std::collections::HashMap<u16, JoinSet<()>>);

impl Run<'_> {
    pub(super) fn open_page(&self, url: &str, agent: &Workload, client: &Channel) -> Result<(), Error> {
        let page = Page::parse(url).filter(|_| self.config.has_browser()).ok_or(Error::NotAPage)?;
        let (actor, url) = (agent.player().actor, page.url());
        let wanted =
            || poll(&mut [PollFd::new(client.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(0);
        let permit = actor.decide_asking(page.request(&actor.network()), Context::default, &wanted)?;
        permit.finish(Outcome::Happened)?;
        self.secrets.expect_login(&url);
        page.callback_port().map_or(Ok(()), |port| self.await_callback(port, agent))?;

        let written = self.caller.var("BROWSER").and_then(|list| list.to_str()?.split(':').next());
        let mut words = written.and_then(shlex::split).unwrap_or(vec![OPENER.into()]);
        words.retain(|word| word != "%s");
        let mut command =
            self.config.untrusted(&actor.policy(), self.caller)?.command(&words, self.caller)?;
        self.config.secret_variables().iter().for_each(|name| _ = command.env_remove(name));
        command.arg(url).process_group(0).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        let mut browser = command.spawn().during("cannot start the browser")?;
        std::thread::Builder::new().spawn(move || browser.wait()).map(drop).during("cannot start a thread")
    }

    fn await_callback(&self, port: u16, agent: &Workload) -> Result<(), Error> {
        let ports = Published { outer: port, inner: port };
        if self.listens_on_host(ports) {
            return Ok(());
        }
        let (runtime, socket) =
            (self.supervisor.runtime()?, Arc::new(agent.sandbox().socket_maker()) as InnerSocket);
        let mut callbacks = self.callbacks.lock();
        let serving = callbacks.0.entry(port).or_default();
        runtime.block_on(serving.shutdown());
        let bound = Publisher::bind(ports);
        for publisher in bound.during(format_args!("cannot wait for the browser on port {port}"))? {
            let served = publisher.serve(socket.clone());
            serving.spawn_on(
                async { drop(tokio::time::timeout(CALLBACK_TIME, served).await) },
                runtime.handle(),
            );
        }
        Ok(())
    }
}
