//! OTLP: a run's decisions and its agent's own signals, sent to files and collectors.
//!
//! Each sink has a thread that follows the run's records on disk, so no decision waits for it.

mod batch;
mod courier;
mod decisions;
mod receiver;

use std::sync::Arc;
use std::time::{Duration, Instant};

use box_core::config::{Caller, Config};
use box_core::records::files;
use box_core::{Correlation, EventLog, LoadError};
use hyper::HeaderMap;
use tokio::runtime::Handle;

use self::batch::Origin;
use self::courier::{Courier, Mailbox};
use crate::Secrets;

/// How long the end of a run waits for its sinks.
const LAST_CALL: Duration = Duration::from_secs(3);
/// W3C Trace Context's.
const MAX_TRACE_HEADER: usize = 512;

pub struct Telemetry {
    origin: Arc<Origin>,
    mailboxes: Vec<Arc<Mailbox>>,
    /// One export is decoded at a time, since it can grow a hundredfold.
    decoding: Arc<tokio::sync::Mutex<()>>,
}

impl Telemetry {
    /// `None` for a box with no sink.
    pub fn start(
        config: &Config,
        secrets: &Secrets,
        caller: &Caller,
        log: &Arc<EventLog>,
        run: &str,
        runtime: &Handle,
    ) -> Result<Option<Arc<Self>>, LoadError> {
        if config.telemetry.is_empty() {
            return Ok(None);
        }
        let origin = Arc::new(Origin::new(&config.box_dir, run));
        let mut this = Self { origin, mailboxes: Vec::new(), decoding: Default::default() };
        for sink in &config.telemetry {
            let records = files::Follower::new(&files::directory(&config.private()), run);
            let courier = Courier::new(sink, secrets, caller, runtime.clone())?;
            this.mailboxes.push(courier.spawn(records, this.origin.clone(), log.clone())?);
        }
        Ok(Some(this.into()))
    }

    /// Sends what is left, and returns a notice for each sink that has missed something.
    pub fn finish(&self) -> Vec<String> {
        self.mailboxes.iter().for_each(|mailbox| mailbox.close());
        let deadline = Instant::now() + LAST_CALL;
        self.mailboxes.iter().filter_map(|mailbox| mailbox.outcome(deadline)).collect()
    }
}

impl Drop for Telemetry {
    fn drop(&mut self) {
        self.mailboxes.iter().for_each(|mailbox| mailbox.close());
    }
}

pub(crate) fn correlation(headers: &HeaderMap) -> Option<Correlation> {
    let text =
        |name| headers.get(name)?.to_str().ok().filter(|own| own.len() <= MAX_TRACE_HEADER).map(String::from);
    Some(Correlation {
        traceparent: Some(text("traceparent")?),
        tracestate: text("tracestate"),
        jsonrpc_id: None,
    })
}
