//! The real agent and MCP server, at the versions in tests/npm/package-lock.json.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use super::CACHE;

const MANIFEST: &str = include_str!("../../npm/package.json");
const LOCK: &str = include_str!("../../npm/package-lock.json");

/// `node_modules`, installed at first use.
pub static MODULES: LazyLock<PathBuf> = LazyLock::new(|| {
    let directory = CACHE.join(format!("npm-{}", &box_core::text::sha256_hex(LOCK.as_bytes())[..12]));
    fs::create_dir_all(&directory).unwrap();
    let lock = File::open(&directory).unwrap();
    lock.lock().unwrap();
    if !directory.join("installed").exists() {
        fs::write(directory.join("package.json"), MANIFEST).unwrap();
        fs::write(directory.join("package-lock.json"), LOCK).unwrap();
        let script = "umask 022 && npm ci --ignore-scripts --no-audit --no-fund && \
                      mkdir -p node_modules/.node && cp \"$(node -p process.execPath)\" node_modules/.node/node && \
                      chmod -R a+rX . && touch installed";
        let npm = Command::new("sh").args(["-c", script]).current_dir(&directory).output().unwrap();
        assert!(npm.status.success(), "npm ci failed:\n{}", String::from_utf8_lossy(&npm.stderr));
    }
    directory.join("node_modules")
});

pub fn claude() -> PathBuf {
    let architecture = if cfg!(target_arch = "aarch64") { "arm64" } else { "x64" };
    MODULES.join(format!("@anthropic-ai/claude-code-linux-{architecture}/claude"))
}

/// An `[mcp.files]` table for `server-filesystem`, serving `~/documents`.
pub fn filesystem_server(home: &std::path::Path) -> String {
    let (modules, home) = (MODULES.display(), home.display());
    format!(
        r#"
        [mcp.files]
        type = "stdio"
        command = ["mcp-server-filesystem", "{home}/documents"]
        workspace = "~/documents"
        env.PATH = "{modules}/.bin:{modules}/.node:/usr/bin"
        filesystem.read = ["{modules}", "~/documents"]
        "#
    )
}
