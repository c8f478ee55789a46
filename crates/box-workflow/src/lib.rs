//! Workflow recipes: where they are found, what they may say, which steps come next, and what a run has done.
//!
//! Nothing here starts a step, and a recipe can only name an agent: it has no way to widen a box.
#![forbid(unsafe_code)]

mod document;
pub mod journal;
mod library;
mod progress;
mod recipe;
mod references;
mod report;
mod template;

pub use library::{Found, Library};
pub use progress::{Failure, Outcome, Progress, Ready};
pub use recipe::{Input, Recipe, Step};
pub use report::Report;
