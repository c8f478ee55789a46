//! What the tests share.

pub mod host;
pub mod mock;
pub mod npm;
pub mod processes;
mod project;
pub mod python;
pub mod raw;
pub mod rust;
pub mod terminal;

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;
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

/// A directory of the cache in which `script` has been run, once for these files.
pub fn install(name: &str, files: &[(&str, &str)], script: &str) -> PathBuf {
    let digest = box_core::text::sha256_hex(format!("{files:?}{script}").as_bytes());
    let directory = CACHE.join(format!("{name}-{}", &digest[..12]));
    fs::create_dir_all(&directory).unwrap();
    let lock = File::open(&directory).unwrap();
    lock.lock().unwrap();
    if !directory.join("installed").exists() {
        files.iter().for_each(|(file, text)| fs::write(directory.join(file), text).unwrap());
        let script = format!("umask 022; {script} && chmod -R a+rX . && touch installed");
        let mut bash = Command::new("bash");
        let ran = bash.args(["-c", &script]).current_dir(&directory).output().unwrap();
        assert!(ran.status.success(), "installing {name} failed:\n{}", String::from_utf8_lossy(&ran.stderr));
    }
    directory
}
