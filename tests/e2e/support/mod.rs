//! What the tests share.

pub mod mock;
pub mod npm;
pub mod processes;
mod project;
pub mod terminal;

use std::time::{Duration, Instant};

pub use self::project::{CACHE, PERMIT_PROGRAMS, Project, Ran, Running};

/// Only so that a fault fails a test instead of hanging it.
pub const PATIENCE: Duration = Duration::from_secs(60);

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "never happened: {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "expected {part:?} in:\n{text}");
}
