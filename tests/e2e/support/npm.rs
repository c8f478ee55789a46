//! The real agent, MCP server and npm, at the versions in tests/npm/package-lock.json.

use std::path::PathBuf;
use std::sync::LazyLock;

use super::install;

const MANIFEST: &str = include_str!("../../npm/package.json");
const LOCK: &str = include_str!("../../npm/package-lock.json");

/// `node_modules`, installed at first use.
pub static MODULES: LazyLock<PathBuf> = LazyLock::new(|| {
    let script = "npm ci --ignore-scripts --no-audit --no-fund && mkdir -p node_modules/.node && \
                  cp \"$(node -p process.execPath)\" node_modules/.node/node";
    install("npm", &[("package.json", MANIFEST), ("package-lock.json", LOCK)], script).join("node_modules")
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
