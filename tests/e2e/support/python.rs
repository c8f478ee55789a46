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

/// pytest and what it needs, as wheels that a mock registry can serve.
pub static WHEELS: LazyLock<PathBuf> = LazyLock::new(|| {
    let pins = "iniconfig==2.3.1 packaging==26.4 pluggy==1.7.0 pygments==2.21.1 pytest==9.2.0";
    install("wheels", &[], &format!("{} download -q --no-deps --only-binary :all: {pins}", program("pip")))
});
