//! The environment of a sandbox, into which almost nothing is inherited.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use box_core::config::{CA_VARIABLES, Caller};
use box_core::paths::BOX_MOUNT;
use box_gateway::Credentials;
use box_sandbox::init;
use nix::unistd::{User, getuid};

use super::workload::Task;

const INHERITED: [&str; 5] = ["HOME", "TERM", "COLORTERM", "LANG", "TZ"];

pub(super) fn user_name(caller: &Caller) -> String {
    let listed = || Some(User::from_uid(getuid()).ok()??.name);
    caller
        .var("USER")
        .and_then(|name| name.to_str().map(String::from))
        .or_else(listed)
        .unwrap_or_else(|| "user".into())
}

/// Later layers win: what is inherited, placeholders, the table's `env`, the box's own names.
pub(super) fn compose(
    caller: &Caller,
    task: &Task,
    user: &str,
    credentials: &Credentials,
) -> Vec<(String, OsString)> {
    let inherited = |name: &String| {
        (INHERITED.contains(&name.as_str())
            || name.starts_with("LC_")
            || task.process.env_pass.contains(name))
            && !credentials.is_source(name)
    };
    let mut env: BTreeMap<_, _> = caller
        .vars()
        .filter(|(name, _)| inherited(name))
        .map(|(name, value)| (name.clone(), value.clone()))
        .collect();
    env.insert("PATH".into(), caller.search_path().into());
    env.extend(["USER", "LOGNAME"].map(|name| (name.into(), user.into())));
    env.extend(credentials.placeholders().map(|(name, value)| (name.into(), value.into())));
    env.extend(task.process.env.iter().map(|(name, value)| (name.clone(), value.into())));

    let own = Path::new(BOX_MOUNT);
    env.extend(CA_VARIABLES.iter().map(|name| (name.to_string(), own.join(init::CA_CERTIFICATE).into())));
    env.insert("PWD".into(), task.cwd.clone().into());
    if let Some(path) = env.get_mut("PATH") {
        *path = [own.join(init::ALIASES).as_os_str(), path].join(":".as_ref());
    }
    env.into_iter().map(|(name, value)| (name, credentials.conceal(value))).collect()
}
