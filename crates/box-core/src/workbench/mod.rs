//! Trying a policy out. Each request is built and decided by the code that serves a sandbox.

mod describe;
mod learn;
mod player;
mod replay;
mod scenario;
mod show;
mod why;

pub use self::describe::Description;
pub use self::learn::learn;
pub(crate) use self::learn::{beginning, quoted, rule};
pub use self::player::Player;
pub use self::replay::{Flip, Replayed, replay};
pub use self::scenario::{Scenarios, Tested};
pub use self::show::{Effective, effective};
pub use self::why::{Explanation, Question};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Load(#[from] crate::LoadError),
    #[error(transparent)]
    Open(#[from] crate::OpenError),
    #[error("cannot read the records: {0}")]
    Records(#[from] std::io::Error),
}
