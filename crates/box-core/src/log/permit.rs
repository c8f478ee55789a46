//! Leave to perform one action, and the logging of how that ended.

use std::sync::Arc;

use super::{Actor, Permitter};
use crate::Denial;
use crate::event::{Event, Fields, Kind, Outcome};
use crate::policy::{Matches, Policy};

/// Dropped without an outcome, its action counts as having happened.
#[must_use]
pub struct Permit {
    pub(super) actor: Actor,
    /// The one that it was decided under.
    pub(super) policy: Arc<Policy>,
    pub(super) permitter: Permitter,
    pub(super) event: Option<Event>,
    pub(super) subject: String,
    pub(super) quiet: bool,
    pub(super) matches: Arc<Matches>,
    pub(super) budgeted: bool,
    /// Whether its action may have been begun.
    pub(super) begun: bool,
}

impl Permit {
    /// The id of what permitted it.
    pub fn rule(&self) -> &str {
        self.permitter.id(&self.policy)
    }

    /// Whether a rule that permitted this tests for the very value, with no wildcard.
    pub fn names(&self, field: &str, value: &str) -> bool {
        self.matches.permits.iter().any(|&rule| self.policy.names(rule, field, value))
    }

    /// Whether other requests may wait for this one's outcome.
    pub fn is_budgeted(&self) -> bool {
        self.budgeted
    }

    /// While this is false, a permit that is dropped counts as unused.
    pub fn set_begun(&mut self, begun: bool) {
        self.begun = begun;
    }

    /// Logs how the action ended. On an error its result must be withheld from the sandbox.
    pub fn finish(self, outcome: Outcome) -> Result<(), Denial> {
        self.finish_batched(outcome)?.write().map(drop)
    }

    /// As [`Self::finish`]. The result must be withheld until the record is written too.
    pub fn finish_batched(mut self, outcome: Outcome) -> Result<Unwritten, Denial> {
        self.log(outcome).map_err(|cause| self.fault(cause))?;
        Ok(Unwritten(self))
    }

    pub(crate) fn finish_with(mut self, kind: Kind, output: Fields) -> Result<(), Denial> {
        self.conclude(kind, output).and_then(|()| self.actor.flush()).map_err(|cause| self.fault(cause))
    }

    fn fault(&mut self, cause: String) -> Denial {
        Denial::fault(std::mem::take(&mut self.subject), cause)
    }

    /// Gives the permit up, for an action that has no outcome of its own. One under a budget always has.
    pub fn release(mut self) {
        self.event.take_if(|_| !self.budgeted);
    }

    fn log(&mut self, outcome: Outcome) -> Result<(), String> {
        let Some(event) = &self.event else { return Ok(()) };
        let (kind, output) = outcome.event(event.action);
        self.conclude(kind, output)
    }

    fn conclude(&mut self, kind: Kind, output: Fields) -> Result<(), String> {
        let Some(event) = self.event.take() else { return Ok(()) };
        let (mut event, mut turn) = (Event { kind, output, ..event }, self.actor.turn());
        turn.conclude(&mut event)?;
        // A file's permit stands for its response, which halves the records of a build.
        if self.quiet || (event.action.is_file() && kind == Kind::Response) {
            return Ok(());
        }
        self.actor.0.records.outcome(&event).map_err(|error| error.to_string())
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if self.event.is_some()
            && let Err(error) = self
                .log(if self.begun { Outcome::Happened } else { Outcome::Failed })
                .and_then(|()| self.actor.flush())
        {
            tracing::error!("an outcome was not logged: {error}");
        }
    }
}

/// A permit whose latest record may not be in the file yet, and which is of no use until it is.
#[must_use]
pub struct Unwritten(pub(super) Permit);

impl Unwritten {
    pub fn write(self) -> Result<Permit, Denial> {
        let mut permit = self.0;
        if !permit.quiet {
            permit.actor.flush().map_err(|cause| permit.fault(cause))?;
        }
        Ok(permit)
    }
}
