//! Which mode a run is contained in.

use box_core::config::Containment::{self, Landlock, Namespaces};
use box_sandbox::{SetupError, Starting};

/// Starts a sandbox, so that the kernel builds it while the policy loads. `spare` is one that has been started already.
pub(super) fn begin(wanted: Option<Containment>, spare: Option<Starting>) -> Result<Starting, SetupError> {
    let first = wanted.unwrap_or(Namespaces);
    spare.filter(|own| own.containment() == first).map_or_else(|| Starting::new(first), Ok)
}

/// Waits for the host's answer. With it comes a notice, if `auto` has had to fall back.
pub(super) fn settle(
    wanted: Option<Containment>,
    begun: Starting,
) -> Result<(Starting, Option<String>), SetupError> {
    match begun.ready() {
        Err(SetupError::Namespaces { cause, .. }) if wanted.is_none() => Ok((
            Starting::new(Landlock)?,
            Some(format!("using Landlock mode, since {cause}. See `box doctor`")),
        )),
        ready => Ok((ready?, None)),
    }
}
