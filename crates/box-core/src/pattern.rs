//! Globs over true paths, for labels and `deny` lists.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use globset::{Glob, GlobBuilder, GlobMatcher};

use crate::paths::{Link, Traced, below, expand, resolve_existing};
use crate::source::Mistake;

/// Matches a path, or anything below a directory that matches.
#[derive(Clone, Debug)]
pub struct PathPattern {
    text: String,
    /// The literal start, as written and with its links resolved.
    roots: Vec<PathBuf>,
    /// The links in it. Without them the next run would resolve it differently.
    pub(crate) links: Vec<Link>,
    rest: Rest,
    /// The pattern read as a plain path, since a directory may really be called `[id]`.
    verbatim: Vec<PathBuf>,
}

#[derive(Clone, Debug)]
enum Rest {
    Tree,
    Contents,
    /// Compiled at first use, which keeps a regular expression out of start-up.
    Glob(Glob, OnceLock<GlobMatcher>),
}

impl PathPattern {
    pub(crate) fn new(text: &str, bases: &[&Path], home: &Path) -> Result<Self, Mistake> {
        if text.is_empty() {
            return Err(Mistake::new("the pattern is empty", "write a path or a glob"));
        }
        let split = match text.find(['*', '?', '[', '{']) {
            Some(wildcard) => text[..wildcard].rfind('/').map_or(0, |slash| slash + 1),
            None => text.len(),
        };
        let (literal, glob) = text.split_at(split);
        let rest = match glob.trim_end_matches('/') {
            "" => Rest::Tree,
            "**" => Rest::Contents,
            glob => {
                let glob = GlobBuilder::new(glob)
                    .literal_separator(true)
                    .build()
                    .map_err(|e| Mistake::new(e.to_string(), "use `*`, `**`, `?`, `[abc]` and `{a,b}`"))?;
                Rest::Glob(glob, OnceLock::new())
            }
        };
        let (mut roots, mut links) = (Vec::new(), Vec::new());
        for base in bases {
            let written = expand(literal, base, home);
            let traced = Traced::partial(&written);
            links.extend(traced.links);
            roots.push(traced.real);
            roots.push(written);
        }
        roots.sort();
        roots.dedup();
        let verbatim = bases
            .iter()
            .filter(|_| text.contains(['[', '{']))
            .map(|base| resolve_existing(&expand(text, base, home)));
        Ok(Self { text: text.into(), roots, links, rest, verbatim: verbatim.collect() })
    }

    /// One true path, whatever characters are in it.
    pub(crate) fn exactly(path: PathBuf) -> Self {
        Self {
            text: path.display().to_string(),
            roots: vec![path],
            links: Vec::new(),
            rest: Rest::Tree,
            verbatim: Vec::new(),
        }
    }

    pub fn may_match_within(&self, tree: &Path) -> bool {
        self.roots.iter().any(|root| below(tree, root).or(below(root, tree)).is_some())
    }

    pub fn matches(&self, path: &Path) -> bool {
        if self.verbatim.iter().any(|tree| below(path, tree).is_some()) {
            return true;
        }
        self.roots.iter().filter_map(|root| below(path, root)).any(|rest| match &self.rest {
            Rest::Tree => true,
            Rest::Contents => !rest.is_empty(),
            Rest::Glob(glob, matcher) => {
                let matcher = matcher.get_or_init(|| glob.compile_matcher());
                Path::new(OsStr::from_bytes(rest))
                    .ancestors()
                    .any(|part| !part.as_os_str().is_empty() && matcher.is_match(part))
            }
        })
    }
}

impl PartialEq for PathPattern {
    fn eq(&self, other: &Self) -> bool {
        (&self.text, &self.roots) == (&other.text, &other.roots)
    }
}

/// As it was written.
impl std::fmt::Display for PathPattern {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_as_documented() {
        for (pattern, path, expected) in [
            ("data/**", "/no/w/data/a/b", true),
            ("data/**", "/no/w/data", false),
            ("data/**", "/no/w/database/a", false),
            ("data", "/no/w/data/a", true),
            ("./data/", "/no/w/data", true),
            ("*.pem", "/no/w/a.pem", true),
            ("*.pem", "/no/w/sub/a.pem", false),
            ("**/*.pem", "/no/w/sub/a.pem", true),
            ("**/*.pem", "/no/w/a.pem", true),
            ("**/secrets", "/no/w/a/secrets/b", true),
            ("~/k/*.key", "/no/h/k/a.key", true),
            ("app/[id]", "/no/w/app/[id]/page", true),
            ("../other/*", "/no/other/a", true),
        ] {
            let compiled = PathPattern::new(pattern, &[Path::new("/no/w")], Path::new("/no/h")).unwrap();
            assert_eq!(compiled.matches(Path::new(path)), expected, "{pattern} on {path}");
        }
    }
}
