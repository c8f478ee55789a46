//! A copy of the Rust toolchain that the unprivileged user can reach.

use std::path::PathBuf;
use std::sync::LazyLock;

use super::install;

pub static TOOLCHAIN: LazyLock<PathBuf> =
    LazyLock::new(|| install("toolchain", &[], "cp -r \"$(rustc --print sysroot)\"/{bin,lib} ."));
