//! Real clients and servers, at the versions in tests/python/requirements.txt.

use std::path::PathBuf;
use std::sync::LazyLock;

use super::install;

/// A virtual environment, installed at first use.
pub static ENVIRONMENT: LazyLock<PathBuf> = LazyLock::new(|| {
    let files = [("requirements.txt", include_str!("../../python/requirements.txt"))];
    install("python", &files, "/usr/bin/python3 -m venv . && bin/pip install -q -r requirements.txt")
});

pub fn program(name: &str) -> String {
    format!("{}/bin/{name}", ENVIRONMENT.display())
}
