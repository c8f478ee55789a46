//! Which mode a run is contained in.

use box_core::config::Containment::{self, Landlock, Namespaces};
use box_sandbox::{SetupError, Starting};

/// `begun` is a sandbox with namespaces, if one has been started on the chance that it would be wanted.
pub(super) fn choose(
    wanted: Option<Containment>,
    begun: Option<Starting>,
    tell: impl Fn(String),
) -> Result<Starting, SetupError> {
    if wanted == Some(Landlock) {
        return Starting::new(Landlock);
    }
    match begun.map_or_else(|| Starting::new(Namespaces), Ok)?.ready() {
        Err(SetupError::Namespaces { cause, .. }) if wanted.is_none() => {
            tell(format!("using Landlock mode, since {cause}. See `box doctor`"));
            Starting::new(Landlock)
        }
        ready => ready,
    }
}
