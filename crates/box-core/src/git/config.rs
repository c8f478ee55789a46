//! Git's configuration files, read strictly enough that git cannot see a key that we do not.

use std::collections::HashSet;

/// `section.key`, with `*` for a subsection. None of them makes git run a program or write elsewhere.
const HARMLESS: &str = "\
    author.email author.name branch.*.description branch.*.gh-merge-base branch.*.merge branch.*.pushremote \
    branch.*.rebase branch.*.remote branch.*.vscode-merge-base branch.autosetupmerge branch.autosetuprebase \
    branch.sort checkout.defaultremote commit.cleanup commit.verbose committer.email committer.name \
    core.abbrev core.autocrlf core.bare core.commentchar core.compression core.eol core.filemode \
    core.ignorecase core.logallrefupdates core.longpaths core.precomposeunicode core.preloadindex \
    core.quotepath core.repositoryformatversion core.safecrlf core.sharedrepository core.sparsecheckout core.sparsecheckoutcone \
    core.symlinks core.untrackedcache core.whitespace diff.algorithm diff.colormoved diff.renames extensions.objectformat \
    extensions.partialclone extensions.refstorage extensions.relativeworktrees extensions.worktreeconfig \
    fetch.prune fetch.prunetags gc.auto index.sparse index.version init.defaultbranch \
    lfs.repositoryformatversion log.date log.decorate maintenance.auto merge.conflictstyle merge.ff pull.ff \
    pull.rebase push.autosetupremote push.default push.followtags rebase.autosquash rebase.autostash \
    rebase.updaterefs receive.denycurrentbranch receive.denynonfastforwards remote.*.fetch remote.*.gh-resolved \
    remote.*.mirror remote.*.partialclonefilter remote.*.promisor remote.*.prune remote.*.push remote.*.pushurl \
    remote.*.tagopt remote.*.url remote.pushdefault rerere.autoupdate rerere.enabled status.short \
    status.showuntrackedfiles submodule.*.active submodule.*.branch submodule.*.url submodule.active tag.sort \
    user.email user.name";

/// Harmless when they are switched off.
const HARMLESS_OFF: [&str; 3] = ["commit.gpgsign", "core.fsmonitor", "tag.gpgsign"];

/// One line, with the lines that it continues onto.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct Line<'a> {
    /// The header that it is under, as written.
    header: &'a str,
    text: &'a str,
}

/// What the line holds, if it is plain enough that there is only one way to read it.
enum Meaning {
    Nothing,
    Entry { key: String, value: String },
}

pub(crate) fn lines(content: &str) -> Vec<Line<'_>> {
    let (mut lines, mut header, mut start, mut end) = (Vec::new(), "", 0, 0);
    for physical in content.split_inclusive('\n') {
        end += physical.len();
        if physical.trim_end_matches(['\r', '\n']).ends_with('\\') && end < content.len() {
            continue;
        }
        let text = content[start..end].trim_matches([' ', '\t', '\r', '\n']);
        if text.trim_start_matches('\u{feff}').starts_with('[') {
            header = text.trim_start_matches('\u{feff}');
        }
        lines.push(Line { header, text });
        start = end;
    }
    lines
}

/// `section` or `section.*`, for a header that is alone on its line.
fn section(header: &str) -> Option<String> {
    let inner = header.strip_prefix('[')?.strip_suffix(']')?;
    let (name, subsection) = inner.split_once(' ').unzip();
    let (name, plain) = (name.unwrap_or(inner), |text: &str| !text.contains(['"', '\\']));
    let quoted = subsection
        .is_none_or(|sub| sub.strip_prefix('"').and_then(|sub| sub.strip_suffix('"')).is_some_and(plain));
    (quoted && is_word(name))
        .then(|| name.to_ascii_lowercase() + if subsection.is_some() { ".*" } else { "" })
}

fn is_word(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}

/// A value without its quotes, escapes and comment.
fn unquote(written: &str) -> String {
    let (mut value, mut quoted, mut characters) = (String::new(), false, written.trim().chars());
    while let Some(character) = characters.next() {
        match character {
            '"' => quoted = !quoted,
            '\\' => value.extend(characters.next()),
            '#' | ';' if !quoted => return value.trim_end().to_owned(),
            character => value.push(character),
        }
    }
    value
}

impl Line<'_> {
    fn meaning(&self) -> Option<Meaning> {
        let text = self.text;
        if text.ends_with('\\') || text.contains(|c: char| c.is_control() && c != '\t') {
            return None;
        } else if text.is_empty() || text.starts_with(['#', ';']) {
            return Some(Meaning::Nothing);
        } else if text.starts_with('[') {
            return section(text).map(|_| Meaning::Nothing);
        }
        let (name, value) = text.split_once('=').unwrap_or((text, "true"));
        let key = format!("{}.{}", section(self.header)?, name.trim().to_ascii_lowercase());
        is_word(name.trim()).then(|| Meaning::Entry { key, value: unquote(value) })
    }

    /// Its key, with `*` for a subsection, and its value. A comment may follow its header.
    pub fn entry(&self) -> Option<(String, String)> {
        let header = &self.header[..=self.header.find(']')?];
        let text = if self.text == self.header { self.text[header.len()..].trim() } else { self.text };
        if let Meaning::Entry { key, value } = (Line { header, text }).meaning()? {
            Some((key, value))
        } else {
            None
        }
    }

    pub fn subsection(&self) -> &str {
        self.header.split('"').nth(1).unwrap_or_default()
    }

    /// The value of a key in one of these sections, read leniently: it only ever adds protection.
    pub fn value_of(&self, sections: &[&str], key: &str) -> Option<String> {
        let section = self.header.strip_prefix('[')?.split([' ', ']']).next()?;
        let entry = if self.text == self.header { self.text.rsplit_once(']')?.1 } else { self.text };
        let (name, value) = entry.split_once('=')?;
        (sections.iter().any(|wanted| wanted.eq_ignore_ascii_case(section))
            && name.trim().eq_ignore_ascii_case(key))
        .then(|| unquote(value))
    }
}

pub(crate) fn is_harmless_key(key: &str) -> bool {
    key.starts_with("advice.") || key.starts_with("color.") || HARMLESS.split(' ').any(|listed| listed == key)
}

/// What `new` adds to `old` that is not known to be harmless. `own_tree` judges a `core.worktree`.
pub(crate) fn first_harm(old: &[u8], new: &[u8], own_tree: impl Fn(&str) -> bool) -> Option<String> {
    let (old, new) = (String::from_utf8_lossy(old), String::from_utf8_lossy(new));
    let known: HashSet<_> = lines(&old).into_iter().collect();
    lines(&new).iter().filter(|line| !known.contains(line)).find_map(|line| {
        let (key, value) = match line.meaning() {
            None => return Some("a line that is not a plain section or key".into()),
            Some(Meaning::Nothing) => return None,
            Some(Meaning::Entry { key, value }) => (key, value),
        };
        // `NAME::ADDRESS` runs a helper program, and a leading dash would be an option of ssh's.
        let helper = value.split_once("::").is_some_and(|(name, _)| !name.contains(['/', '[']));
        let address = key.ends_with("url") || key.ends_with("remote") || key == "remote.pushdefault";
        let harmless = match key.as_str() {
            "core.worktree" => own_tree(&value),
            key if HARMLESS_OFF.contains(&key) => value == "false",
            _ if address && (helper || value.starts_with('-')) => false,
            key => is_harmless_key(key),
        };
        (!harmless).then(|| format!("`{key}`"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const OLD: &str = "[core]\n\tsshCommand = ssh -i key\n[alias]\n\tlg = log \\\n\t\t--graph\n";

    fn harm(added: &str) -> Option<String> {
        first_harm(OLD.as_bytes(), format!("{OLD}{added}").as_bytes(), |tree| tree == "../own")
    }

    #[test]
    fn what_git_writes_in_ordinary_work_is_harmless() {
        let added = "[remote \"origin\"]\n\turl = ssh://[::1]/a.git\n\tfetch = +refs/heads/*:refs/remotes/origin/*\r\n\n\
                     # note\n[branch \"a/b\"]\n\tremote = origin\n[User]\n\tName = \"A # B\"\n[core]\n\tworktree = ../own\n\tbare\n";
        assert_eq!(harm(added), None);
    }

    #[test]
    fn a_key_that_runs_a_program_is_found_in_any_spelling() {
        for added in [
            "[core]\nfsmonitor = x\n",
            "[core]\nsshCommand = ssh -i other\n",
            "[CORE]\n  PAGER=x",
            "[core] pager = x\n",
            "[user] name = a\n",
            "[core]\nworktree = /home\n",
            "[include]\npath = x\n",
            "[includeIf \"gitdir:/\"]\npath = x\n",
            "[remote \"a\"]\nurl = \"e\"xt::sh\n",
            "[remote.a]\nuploadpack = x\n",
            "[submodule \"a\"]\nupdate = !x\n",
            "[user]\n# comment \\\n[alias]\nname = !x\n",
            "[user]\nname = a\r[core]\rpager = x\n",
            "[alias]\n\tlg = log \\\n[user]\nname = !x\n",
            "[user \"a\"] [core] pager = x #\"]\n",
            "\u{feff}[core]\npager = x\n",
        ] {
            assert!(harm(added).is_some(), "{added:?}");
        }
    }
}
