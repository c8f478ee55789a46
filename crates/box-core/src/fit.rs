//! How edited files suit a sandbox that is running, whose mounts and filter are fixed.

use serde::{Deserialize, Serialize};

use crate::config::{Config, Process, Programs, Role};

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(tag = "state", content = "reason", rename_all = "snake_case")]
pub enum Fit {
    #[default]
    Current,
    /// It goes on without something that the files now give or change.
    RestartNeeded(String),
    /// It could do something that the files now forbid.
    Paused(String),
}

impl Fit {
    /// By the configuration alone. `process` is the sandbox's table as it was in `old`.
    pub fn of_table(old: &Config, new: &Config, role: &Role, process: &Process) -> Self {
        let own = old.process(role).unwrap_or(process);
        let now = match new.process(role) {
            _ if matches!(role, Role::Installer(_)) => process,
            Some(now) => now,
            None => return Self::Paused(format!("`[{role}]` has been removed")),
        };
        let grants = |process: &Process| {
            process.grants.iter().map(|grant| (grant.path.real.clone(), grant.right)).collect::<Vec<_>>()
        };
        let is_kept = |(path, right): &(std::path::PathBuf, _)| {
            !path.exists()
                || grants(now).iter().any(|(tree, own)| own == right && crate::paths::within(path, tree))
        };
        let has_new = |now: &[_], old: &[_]| now.iter().any(|glob| !old.contains(glob));
        let writable = |path: &std::path::Path| {
            own.can_change(path) && old.own_files.iter().all(|file| file.real != path)
        };
        let tightened = [
            (
                !grants(own).iter().all(is_kept)
                    || (own.programs == Programs::Any && now.programs != Programs::Any),
                "a grant has been taken away",
            ),
            (
                has_new(&now.deny, &own.deny) || has_new(&now.deny_write, &own.deny_write),
                "`filesystem.deny` or `deny_write` has grown",
            ),
            (
                own.sockets.iter().any(|socket| {
                    socket.real.exists() && now.sockets.iter().all(|kept| kept.real != socket.real)
                }),
                "a socket has been taken away",
            ),
            (
                old.approvals.reviewer.is_some() && new.approvals.reviewer != old.approvals.reviewer,
                "the reviewer has been replaced or removed",
            ),
            (new.labels.iter().any(|label| !old.labels.contains(label)), "a label is new or edited"),
            (
                new.own_files.iter().any(|file| writable(&file.real)),
                "it could change a file that the box now relies on",
            ),
            (
                new.remotes.iter().any(|remote| !old.remotes.iter().any(|own| own.is_at(remote))),
                "an HTTP MCP server is new",
            ),
        ];
        tightened
            .into_iter()
            .find(|(holds, _)| *holds)
            .map_or(Self::Current, |(_, why)| Self::Paused(why.into()))
    }
}
