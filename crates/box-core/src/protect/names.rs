//! The names of files that the host will later run or trust.

use super::Protection::{self, *};

/// Each is a run of whole names. Whatever is below one is protected too.
const PROTECTED: &[(Protection, &str)] = &[
    (
        AgentSettings,
        ".claude .claude.json .codex .cursor .gemini .kiro .mcp.json .opencode opencode.json opencode.jsonc",
    ),
    (BoxFiles, ".box box.toml policy.dw"),
    (
        EditorTasks,
        ".idea/runconfigurations .idea/workspace.xml .vscode/launch.json .vscode/mcp.json .vscode/settings.json .vscode/tasks.json .zed/settings.json .zed/tasks.json",
    ),
    (GitConfig, ".config/git/config .gitconfig"),
    (GitHooks, ".husky"),
    (
        ShellStartup,
        ".bash_aliases .bash_login .bash_logout .bash_profile .bashrc .config/direnv .config/fish .envrc .profile .zlogin .zlogout .zprofile .zshenv .zshrc",
    ),
];

/// In an agent's directory: its work and its logs, which nothing runs.
const AGENT_WORK: &str = "\
    cache debug file-history history.jsonl log logs plans projects scheduled_tasks.lock sessions specs \
    statsig steering tmp todos worktrees";

/// Packages that are unpacked here may ship any name, and nothing treats them as a project.
const DEPENDENCIES: &str = "\
    .cache .cargo .gradle .m2 .npm .pnpm-store .tox .venv .yarn bower_components dist-packages node_modules pods \
    site-packages target vendor venv";

fn lists(list: &str, name: &[u8]) -> bool {
    list.split(' ').any(|listed| listed.as_bytes().eq_ignore_ascii_case(name))
}

pub(crate) fn is_dependency_directory(name: &[u8]) -> bool {
    lists(DEPENDENCIES, name)
}

pub(super) fn all() -> impl Iterator<Item = (Protection, &'static str)> {
    PROTECTED.iter().flat_map(|(protection, list)| list.split(' ').map(|pattern| (*protection, pattern)))
}

/// `names` is a path, of which the first `granted` names lead to the grant. With `as_link`, a link
/// that would stand in for a protected name's directory counts too.
pub(super) fn protection(names: &[&[u8]], granted: usize, as_link: bool) -> Option<Protection> {
    // Most names can be passed over by their first letter.
    let starts =
        (0..names.len()).filter(|&start| matches!(names[start][0] | 0x20, b'.' | b'b' | b'o' | b'p'));
    let in_dependency =
        |start: usize| names[..start].iter().skip(granted).any(|name| lists(DEPENDENCIES, name));
    let last = names.len().checked_sub(1)?;
    if names[last].to_ascii_lowercase().ends_with(b".code-workspace") && !in_dependency(last) {
        return Some(EditorTasks);
    }
    starts.filter(|&start| names[start].contains(&b'.')).find_map(|start| {
        let rest = &names[start..];
        let matches = |(protection, pattern): &(Protection, &str)| {
            let length = pattern.split('/').count();
            let is_work = *protection == AgentSettings
                && rest.get(1).is_some_and(|name| {
                    // Cursor's rules are prose. Codex's approve commands.
                    lists(AGENT_WORK, name) || (*pattern == ".cursor" && *name == b"rules")
                });
            pattern.split('/').zip(rest).all(|(part, name)| part.as_bytes().eq_ignore_ascii_case(name))
                && (rest.len() >= length || as_link)
                && !is_work
        };
        all().find(matches).filter(|_| !in_dependency(start)).map(|(protection, _)| protection)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_protected_at_any_depth_but_not_in_dependencies() {
        for (path, as_link, expected) in [
            ("w/.envrc", false, Some(ShellStartup)),
            ("w/a/b/.MCP.json", false, Some(AgentSettings)),
            ("w/.claude/hooks/x.sh", false, Some(AgentSettings)),
            ("w/.claude/worktrees/a/src/main.rs", false, None),
            ("w/.claude/worktrees/a/.claude/settings.json", false, Some(AgentSettings)),
            ("w/.vscode/tasks.json", false, Some(EditorTasks)),
            ("w/.codex/rules/default.rules", false, Some(AgentSettings)),
            ("w/.cursor/rules/style.mdc", false, None),
            ("w/.vscode/extensions.json", false, None),
            ("w/.vscode", false, None),
            ("w/.vscode", true, Some(EditorTasks)),
            ("w/node_modules/a/.vscode/tasks.json", false, None),
            ("w/.claude/node_modules/a/index.js", false, Some(AgentSettings)),
            ("vendor/.envrc", false, Some(ShellStartup)),
            ("w/sub/box.toml", false, Some(BoxFiles)),
            ("w/src/profile.rs", false, None),
        ] {
            let names: Vec<_> = path.split('/').map(str::as_bytes).collect();
            assert_eq!(protection(&names, 1, as_link), expected, "{path}");
        }
    }
}
