//! The part of the user's git configuration that names them and holds no credential.

use std::path::{Path, PathBuf};

use crate::SourceFile;
use crate::config::{Caller, GIT_CONFIG};
use crate::git::config::{is_harmless_key, lines};
use crate::paths::expand;

const MAX_DEPTH: usize = 10;
/// They are of use only with the user's SSH agent.
const SIGNING: [&str; 3] = ["commit.gpgsign", "gpg.format", "tag.gpgsign"];

/// As `git lfs install` sets them. Without them, large files would be committed whole.
const LFS: [&str; 5] = [
    "git-lfs clean -- %f",
    "git-lfs filter-process",
    "git-lfs filter-process --skip",
    "git-lfs smudge -- %f",
    "git-lfs smudge --skip -- %f",
];

/// The user's files of configuration, in the order that git reads them.
pub(crate) fn files(caller: &Caller, home: &Path) -> Vec<PathBuf> {
    let usual = caller.config_root().map(|root| root.with_file_name("git").join("config"));
    let usual = || usual.into_iter().chain([home.join(".gitconfig")]).collect();
    caller.var("GIT_CONFIG_GLOBAL").map_or_else(usual, |path| vec![caller.cwd.join(path)])
}

pub(crate) struct Identity<'a> {
    pub home: &'a Path,
    pub workspace: &'a Path,
    /// Whether a sandbox could have written a file.
    pub plantable: &'a dyn Fn(&Path) -> bool,
}

impl Identity<'_> {
    fn text(&self, path: &Path) -> Option<String> {
        (path.is_file() && !(self.plantable)(path))
            .then(|| SourceFile::read(path).ok())?
            .map(|file| file.text)
    }

    /// The sandbox's system-wide configuration, and the patterns that it names as `ignores`.
    pub fn compose(&self, files: &[PathBuf], signs: bool, ignores: &str) -> [String; 2] {
        let mut entries = Vec::new();
        [GIT_CONFIG.into()].iter().chain(files).for_each(|file| self.read(file, 0, &mut entries));
        let last = |key: &str| entries.iter().rfind(|(own, _)| own == key).map(|(_, value)| value.as_str());
        let path = |key| last(key).map(|written| expand(written, self.workspace, self.home));
        let signs = signs && last("gpg.format") == Some("ssh");
        let public_key = || {
            let file = path("user.signingkey")?;
            let name = if file.extension().is_some_and(|own| own == "pub") {
                file
            } else {
                file.with_added_extension("pub")
            };
            Some(format!("key::{}", self.text(&name)?.trim()))
        };
        let literal =
            last("user.signingkey").filter(|key| key.starts_with("key::") || key.starts_with("ssh-"));
        let key = signs.then(|| literal.map(String::from).or_else(public_key)).flatten();

        let kept = entries.iter().filter(|(name, _)| {
            !name.contains('*')
                && (is_harmless_key(name)
                    || name.starts_with("filter ")
                    || (key.is_some() && SIGNING.contains(&&**name)))
        });
        let own = key.iter().map(|key| ("user.signingkey", &**key)).chain([("core.excludesfile", ignores)]);
        let entry = |(name, value): (&str, &str)| {
            let (section, name) = name.rsplit_once('.').unwrap_or_default();
            format!(
                "[{section}]\n\t{name} = \"{}\"\n",
                value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', " ")
            )
        };
        let ignored = path("core.excludesfile").or_else(|| Some(files.first()?.with_file_name("ignore")));
        [
            kept.map(|(name, value)| (&**name, &**value)).chain(own).map(entry).collect(),
            ignored.and_then(|file| self.text(&file)).unwrap_or_default(),
        ]
    }

    fn read(&self, file: &Path, depth: usize, entries: &mut Vec<(String, String)>) {
        let Some(text) = self.text(file).filter(|_| depth < MAX_DEPTH) else { return };
        let directory = file.parent().unwrap_or(file);
        for line in lines(&text) {
            match line.entry() {
                Some((key, path))
                    if key == "include.path"
                        || (key == "includeif.*.path" && self.holds(line.subsection(), directory)) =>
                {
                    self.read(&expand(path, directory, self.home), depth + 1, entries)
                }
                // With another filter that is required, git stops where it would have been run.
                Some((key, value))
                    if key == "filter.*.required"
                        || (key.starts_with("filter.") && LFS.contains(&&*value)) =>
                {
                    entries.push((key.replace(".*", &format!(" \"{}\"", line.subsection())), value))
                }
                entry => entries.extend(entry),
            }
        }
    }

    /// Of an `includeIf`'s conditions, only `gitdir` is known.
    fn holds(&self, condition: &str, directory: &Path) -> bool {
        let Some((kind @ ("gitdir" | "gitdir/i"), pattern)) = condition.split_once(':') else { return false };
        let start = match pattern.split_once('/') {
            Some(("~" | "." | "", _)) => expand(pattern, directory, self.home).to_string_lossy().into_owned(),
            _ => format!("**/{}", pattern.trim_end_matches('/')),
        };
        let whole = if pattern.ends_with('/') { format!("{start}/**") } else { start };
        let glob = globset::GlobBuilder::new(&whole)
            .literal_separator(true)
            .case_insensitive(kind != "gitdir")
            .build();
        let own = crate::git::directories(self.workspace).map_or(self.workspace.join(".git"), |[own, _]| own);
        glob.is_ok_and(|glob| glob.compile_matcher().is_match(own))
    }
}
