//! The environment of a sandbox, into which almost nothing is inherited.

use std::collections::BTreeMap;
use std::ffi::OsString;

use box_core::config::{CA_VARIABLES, Caller};
use box_core::host::PROXY_ADDRESS;
use box_core::paths::BOX_MOUNT;
use box_core::view::View;
use box_gateway::Credentials;
use box_sandbox::init;
use nix::unistd::{User, getuid};

use super::workload::Task;

const INHERITED: [&str; 5] = ["HOME", "TERM", "COLORTERM", "LANG", "TZ"];
/// By these, programs are told where to put what they would put in `/tmp`.
const TEMPORARY: [&str; 4] = ["TMPDIR", "XDG_RUNTIME_DIR", "TMUX_TMPDIR", "CLAUDE_CODE_TMPDIR"];

pub(super) fn user_name(caller: &Caller) -> String {
    let listed = || Some(User::from_uid(getuid()).ok()??.name);
    caller
        .var("USER")
        .and_then(|name| name.to_str().map(String::from))
        .or_else(listed)
        .unwrap_or_else(|| "user".into())
}

/// The gateway logs in to the upstream proxy, so a sandbox that is given its URL gets no password.
fn without_login(name: &str, value: &OsString) -> OsString {
    let url = value.to_str().filter(|_| name.to_ascii_lowercase().ends_with("_proxy"));
    match url.and_then(|url| url.rsplit_once('@')) {
        Some((_, place)) => format!("http://{place}").into(),
        None => value.clone(),
    }
}

/// Later layers win: what is inherited, placeholders, the table's `env`, the box's own names.
pub(super) fn compose(
    caller: &Caller,
    task: &Task,
    user: &str,
    credentials: &Credentials,
    view: &View,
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
        .map(|(name, value)| (name.clone(), without_login(name, value)))
        .collect();
    env.insert("PATH".into(), caller.search_path().into());
    env.extend(["USER", "LOGNAME"].map(|name| (name.into(), user.into())));
    if view.annex.is_some() {
        env.insert("HOME".into(), view.own_home().into());
        env.extend(TEMPORARY.map(|name| (name.into(), view.place("/tmp").into())));
        let proxy = format!("http://{PROXY_ADDRESS}");
        for (name, value) in
            [("http_proxy", &*proxy), ("https_proxy", &proxy), ("no_proxy", "localhost,127.0.0.1,::1")]
        {
            env.extend([name.into(), name.to_uppercase()].map(|name| (name, value.into())));
        }
    }
    env.extend(credentials.placeholders().into_iter().map(|(name, value)| (name, value.into())));
    env.extend(task.process.env.iter().map(|(name, value)| (name.clone(), view.rehomed(value).into())));

    // A program may look for such a file before it opens it, and only an open is led to the annex.
    for value in env.values_mut().filter(|value| view.files.iter().any(|(path, _)| **value == **path)) {
        *value = view.place(&value).into();
    }

    let own = view.place(BOX_MOUNT);
    if task.aliases.iter().any(|alias| alias == super::OPENER) {
        env.insert("BROWSER".into(), own.join(init::ALIASES).join(super::OPENER).into());
    }
    env.extend(CA_VARIABLES.iter().map(|name| (name.to_string(), own.join(init::CA_CERTIFICATE).into())));
    // Any Java reads this, wherever its own trust store is. The user's options come later, and win.
    let java = env.entry("JAVA_TOOL_OPTIONS".into()).or_default();
    let mut store = format!("-Djavax.net.ssl.trustStore={}", own.join(init::JAVA_TRUST_STORE).display());
    store.extend(
        view.annex.iter().map(|annex| format!(" -Djava.io.tmpdir={}", annex.place("/tmp").display())),
    );
    *java =
        if java.is_empty() { store.into() } else { [store.as_ref(), java.as_os_str()].join(" ".as_ref()) };
    let count =
        env.get("GIT_CONFIG_COUNT").and_then(|count| count.to_str()?.parse::<u32>().ok()).unwrap_or_default();
    for (index, (key, value)) in (u64::from(count)..).zip(credentials.git_settings()) {
        env.insert(format!("GIT_CONFIG_KEY_{index}"), key.into());
        env.insert(format!("GIT_CONFIG_VALUE_{index}"), value.into());
        env.insert("GIT_CONFIG_COUNT".into(), (index + 1).to_string().into());
    }
    env.insert("PWD".into(), task.cwd.clone().into());
    if let Some(path) = env.get_mut("PATH") {
        *path = [own.join(init::ALIASES).as_os_str(), path].join(":".as_ref());
    }
    env.values_mut().for_each(|value| *value = credentials.conceal(std::mem::take(value)));
    env.extend(task.secrets.iter().map(|(name, value)| (name.clone(), value.into())));
    env.into_iter().collect()
}
