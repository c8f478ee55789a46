//! What the `dev` preset finds on the host, so that ordinary work needs no configuration.

pub(crate) mod identity;
mod secrets;
pub(crate) mod toolchains;

use std::path::{Path, PathBuf};

pub(crate) use self::secrets::RULE as SECRETS_RULE;
pub use self::secrets::UserSecrets;
use crate::git;

/// The git directory that a linked worktree or a submodule has elsewhere. A `.git` file could name any repository,
/// so that must name the workspace in turn.
pub(crate) fn repository_elsewhere(workspace: &Path) -> Option<PathBuf> {
    let pointer = workspace.join(".git");
    let own = git::pointer_target(workspace, &git::read(&pointer)?)?;
    let text = |name| git::read(&own.join(name)).and_then(|bytes| String::from_utf8(bytes).ok());
    if let Some(back) = text("gitdir") {
        let common = own.parent().filter(|place| place.ends_with("worktrees"))?.parent()?;
        return (git::join(&own, back.trim_end()) == pointer).then(|| common.to_owned());
    }
    let back =
        git::config::lines(&text("config")?).iter().find_map(|line| line.value_of(&["core"], "worktree"))?;
    (git::join(&own, back) == workspace && own.iter().any(|name| name == "modules")).then_some(own)
}
