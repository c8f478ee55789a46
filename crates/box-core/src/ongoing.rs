//! Something that was permitted and is still going on, and must stop when its permit would be denied.

use std::time::{Duration, Instant};

use crate::event::Value;
use crate::log::Frozen;
use crate::{Actor, Denial, Request};

/// A window can close without any event, so a verdict is also renewed this often.
const RENEWAL: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub struct Ongoing {
    actor: Actor,
    request: Request,
    frozen: Frozen,
    /// How much of the history the verdict has been checked against, and when.
    seen: u64,
    checked: Instant,
}

impl Ongoing {
    /// `None` if history cannot change the verdict.
    pub fn watch(actor: &Actor, request: &mut Request) -> Option<Self> {
        actor.may_change(request).then(|| Self::new(actor, request))
    }

    /// Call it before the request is decided.
    pub fn new(actor: &Actor, request: &mut Request) -> Self {
        let frozen = actor.freeze(request);
        Self { frozen, actor: actor.clone(), request: request.clone(), seen: 0, checked: Instant::now() }
    }

    /// Call it with what is to be sent in hand: whatever could be in that was read, and so logged, before.
    pub fn check(&mut self) -> Result<(), Denial> {
        if self.actor.remembered() == self.seen && self.checked.elapsed() < RENEWAL {
            return Ok(());
        }
        self.renew()
    }

    /// As [`Self::check`], for a request whose body has reached this size.
    pub fn check_size(&mut self, body_bytes: u64) -> Result<(), Denial> {
        self.request.input.set("body_bytes", Value::count(body_bytes));
        self.renew()
    }

    fn renew(&mut self) -> Result<(), Denial> {
        let remembered = self.actor.remembered();
        self.actor.confirm(self.request.clone(), &mut self.frozen)?;
        (self.seen, self.checked) = (remembered, Instant::now());
        Ok(())
    }
}
