//! Other sandboxes, as commands that run the words after them.

use crate::support::{Project, install, npm};

pub const BUBBLEWRAP: &str = "bwrap --unshare-all --ro-bind / / --dev /dev --proc /proc";

/// The directories with `srt` and its Node, as a PATH.
pub fn srt_path() -> String {
    let files = [
        ("package.json", include_str!("peers/package.json")),
        ("package-lock.json", include_str!("peers/package-lock.json")),
    ];
    let modules =
        install("peers", &files, &format!("npm ci --ignore-scripts --no-audit --no-fund && {}", npm::NODE));
    format!("{0}/node_modules/.bin:{0}/node_modules/.node/bin", modules.display())
}

/// With the project writable, and the network filtered.
pub fn srt(project: &Project) -> String {
    let settings = serde_json::json!({
        "network": { "allowedDomains": ["api.test"], "deniedDomains": [] },
        "filesystem": { "denyRead": [], "allowWrite": ["."], "denyWrite": [] },
    });
    project.write("~/srt.json", settings.to_string());
    format!("env PATH={}:/usr/bin srt --settings {}", srt_path(), project.at("~/srt.json").display())
}

pub fn codex() -> String {
    format!("{} sandbox --", npm::codex().display())
}
