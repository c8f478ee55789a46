//! Real agents, MCP servers and npm, at the versions in tests/npm/package-lock.json.

use std::path::PathBuf;
use std::sync::LazyLock;

use super::install;

const MANIFEST: &str = include_str!("../../npm/package.json");
const LOCK: &str = include_str!("../../npm/package-lock.json");

/// Puts Node 22 or later in `node_modules/.node`: the system's if it is that new, or else conda-forge's.
pub const NODE: &str = r#"if (($(node -p 'parseInt(process.versions.node)') >= 22)); then
    install -D "$(node -p process.execPath)" node_modules/.node/bin/node
else
    micromamba create -qy -p "$PWD/node_modules/.node" -c conda-forge nodejs=22 || { echo "Install Node 22, or micromamba" >&2; false; }
fi"#;

/// `node_modules`, installed at first use.
pub static MODULES: LazyLock<PathBuf> = LazyLock::new(|| {
    let script = format!("npm ci --ignore-scripts --no-audit --no-fund && {NODE}");
    install("npm", &[("package.json", MANIFEST), ("package-lock.json", LOCK)], &script).join("node_modules")
});

pub fn node() -> PathBuf {
    MODULES.join(".node/bin/node")
}

pub fn codex() -> PathBuf {
    let (package, target) =
        if cfg!(target_arch = "aarch64") { ("arm64", "aarch64") } else { ("x64", "x86_64") };
    MODULES.join(format!("@openai/codex-linux-{package}/vendor/{target}-unknown-linux-musl/bin/codex"))
}

/// A PATH with the packages' programs.
pub fn path() -> String {
    format!("{0}/.bin:{0}/.node/bin:/usr/bin", MODULES.display())
}

pub fn claude() -> PathBuf {
    let architecture = if cfg!(target_arch = "aarch64") { "arm64" } else { "x64" };
    MODULES.join(format!("@anthropic-ai/claude-code-linux-{architecture}/claude"))
}

/// An `[mcp.files]` table for `server-filesystem`, serving `~/documents`.
pub fn filesystem_server(home: &std::path::Path) -> String {
    let (modules, home, path) = (MODULES.display(), home.display(), path());
    format!(
        r#"
        [mcp.files]
        type = "stdio"
        command = ["mcp-server-filesystem", "{home}/documents"]
        workspace = "~/documents"
        env.PATH = "{path}"
        filesystem.read = ["{modules}", "~/documents"]
        "#
    )
}
