//! Something that was permitted and is still going on, and must stop when its permit would be denied.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::event::Value;
use crate::network::Network;
use crate::policy::Frozen;
use crate::{Actor, Denial, Reason, Request, Standing};

/// A window can close without any event, so a verdict is also renewed this often.
const RENEWAL: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub struct Ongoing {
    actor: Actor,
    request: Arc<Request>,
    frozen: Frozen,
    /// Whether it carries HTTP that no rule sees.
    opaque: bool,
    /// The rules that its verdict is from.
    edition: u64,
    network: Arc<Network>,
    /// If history can change the verdict: how much of it that has been checked against, and when.
    checked: Option<(u64, Instant)>,
}

impl Ongoing {
    /// Call it before the request is decided.
    pub fn watch(actor: &Actor, request: &mut Request) -> Self {
        let (edition, network) = (actor.edition(), actor.network());
        let checked = actor.may_change(request).then(|| (0, Instant::now()));
        let frozen = checked.map(|_| actor.freeze(request)).unwrap_or_default();
        Self {
            actor: actor.clone(),
            request: request.clone().into(),
            frozen,
            opaque: false,
            edition,
            network,
            checked,
        }
    }

    /// For a tunnel that must end if a new rule has to see into it.
    pub fn opaque(self, opaque: bool) -> Self {
        Self { opaque, ..self }
    }

    /// Whether the rules have changed since its verdict.
    pub fn is_outdated(&self) -> bool {
        self.edition != self.actor.edition()
    }

    /// Call it with what is to be sent in hand: whatever could be in that was read, and so logged, before.
    pub fn check(&mut self) -> Result<(), Denial> {
        let recent =
            |(seen, time): (u64, Instant)| seen == self.actor.remembered() && time.elapsed() < RENEWAL;
        if !self.is_outdated() && self.checked.is_none_or(recent) { Ok(()) } else { self.renew() }
    }

    /// As [`Self::check`], for a request whose body has reached this size.
    pub fn check_size(&mut self, body_bytes: u64) -> Result<(), Denial> {
        Arc::make_mut(&mut self.request).input.set("body_bytes", Value::count(body_bytes));
        self.renew()
    }

    fn renew(&mut self) -> Result<(), Denial> {
        let (actor, mut request) = (&self.actor, Request::clone(&self.request));
        let (edition, remembered, network) = (actor.edition(), actor.remembered(), actor.network());
        if edition != self.edition {
            network.revise(&self.network, &mut request);
            if let Some(rule) = self.opaque.then(|| actor.inspector(&mut request)).flatten() {
                let why = format!("The rule `{rule}` has to see the requests that this tunnel carries.");
                request.standing = Standing::Refused(Reason::new("tunnel", why));
            }
        }
        actor.confirm(request.clone(), &mut self.frozen)?;
        self.checked = actor.may_change(&mut request).then(|| (remembered, Instant::now()));
        (self.request, self.edition, self.network) = (request.into(), edition, network);
        Ok(())
    }
}
