//! What the tests are told of the host, and hosts with less to offer.
//!
//! `BOX_TEST_MODE=landlock` runs every command without user namespaces, as in a default container.
//! `BOX_TEST_CGROUP` names a cgroup that is delegated to the tests' user, and that they run below.

use std::path::PathBuf;
use std::sync::LazyLock;

use super::install;

/// Functions of `programs/host.py`.
pub const CONTAINER: &str = "no_namespaces,container";
/// How the line begins by which `auto` says what it has picked.
pub const FALLBACK: &str = "box: notice: using Landlock mode, since ";

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
    install("host", &[("host.py", include_str!("../programs/host.py"))], "true").join("host.py")
});

pub fn is_landlock() -> bool {
    let mode = std::env::var("BOX_TEST_MODE").unwrap_or_else(|_| "namespaces".into());
    assert!(["namespaces", "landlock"].contains(&&*mode), "BOX_TEST_MODE is {mode}");
    mode == "landlock"
}

/// For a difference that docs/hosts.md lists.
pub fn by_mode<T>(namespaces: T, landlock: T) -> T {
    if is_landlock() { landlock } else { namespaces }
}

pub fn cgroup() -> Option<PathBuf> {
    std::env::var_os("BOX_TEST_CGROUP").map(PathBuf::from)
}

/// The words that put the command after them on a host with these traits.
pub fn wrapper(traits: &str) -> Vec<String> {
    let words = ["/usr/bin/python3", "-IS", PROGRAM.to_str().unwrap(), traits];
    words.into_iter().filter(|_| !traits.is_empty()).map(String::from).collect()
}
