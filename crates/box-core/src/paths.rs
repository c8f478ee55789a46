//! Host paths: following links, spelling for policy, and the well-known places.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};

/// Trees that every sandbox can read and run.
pub const SYSTEM_TREES: &[&str] =
    &["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/nix/store"];

/// The harmless part of `/etc`: what programs need to start, and nothing that holds a credential.
pub const ETC: &str = "\
    alternatives bash.bashrc crypto-policies debian_version fonts gai.conf inputrc ld.so.cache \
    ld.so.conf ld.so.conf.d locale.alias localtime lsb-release magic mime.types os-release perl \
    pki/ca-trust pki/tls/cert.pem pki/tls/certs pki/tls/openssl.cnf protocols services shells \
    ssl/cert.pem ssl/certs ssl/openssl.cnf terminfo timezone vim";
/// Directories in `/etc` that carry a version in their name.
pub const VERSIONED_ETC: &[&str] = &["java", "python3"];

/// The files in `/etc` that are written for each sandbox.
pub(crate) const OWN_ETC: [&str; 5] =
    ["/etc/passwd", "/etc/group", "/etc/hosts", "/etc/resolv.conf", "/etc/nsswitch.conf"];
/// All that a sandbox has of `/sys`.
pub const CPU_TREE: &str = "/sys/devices/system/cpu";
pub const DEVICES: [&str; 6] =
    ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];
/// What each sandbox has of its own, for as long as it runs.
pub const SCRATCH: [&str; 2] = ["/tmp", "/dev/shm"];

/// Where distributions keep their bundle of trusted roots.
pub const SYSTEM_BUNDLES: [&str; 5] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

/// Where a sandbox finds what the box gives it: its socket, its CA and its program aliases.
pub const BOX_MOUNT: &str = "/run/box";

/// Below the home directory. They are visible only when named exactly.
const CREDENTIAL_STORES: &[&str] = &[
    ".aws",
    ".azure",
    ".cargo/credentials",
    ".cargo/credentials.toml",
    ".claude/.credentials.json",
    ".codex/auth.json",
    ".config/BraveSoftware",
    ".config/chromium",
    ".config/gcloud",
    ".config/gh",
    ".config/git/credentials",
    ".config/google-chrome",
    ".config/microsoft-edge",
    ".docker",
    ".git-credentials",
    ".gnupg",
    ".kube",
    ".local/share/keyrings",
    ".mozilla",
    ".netrc",
    ".npmrc",
    ".password-store",
    ".pypirc",
    ".ssh",
];

/// Each credential store as it is named and, if links lead elsewhere, where it really is.
pub(crate) fn credential_stores(home: &Path) -> impl Iterator<Item = (PathBuf, PathBuf)> {
    CREDENTIAL_STORES.iter().map(move |store| {
        let (named, top) = (home.join(store), home.join(store.split('/').next().unwrap_or(store)));
        (named.clone(), if top.symlink_metadata().is_ok() { resolve_existing(&named) } else { named })
    })
}

/// The kernel's limit on links in one lookup.
pub const MAX_LINKS: usize = 40;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Link {
    pub path: PathBuf,
    pub target: PathBuf,
}

/// A path with no link in it, and the links that led there.
#[derive(Clone, Debug)]
pub struct Traced {
    pub real: PathBuf,
    pub links: Vec<Link>,
}

impl Traced {
    /// Follows an absolute path that must exist.
    pub fn new(path: &Path) -> io::Result<Self> {
        let mut traced = Self { real: PathBuf::from("/"), links: Vec::new() };
        traced.follow(path)?;
        Ok(traced)
    }

    /// Follows an absolute path as far as it exists.
    pub fn partial(path: &Path) -> Self {
        let mut traced = Self { real: PathBuf::from("/"), links: Vec::new() };
        if traced.follow(path).is_err() {
            traced.real = resolve_existing(path);
        }
        traced
    }

    fn follow(&mut self, path: &Path) -> io::Result<()> {
        for component in path.components() {
            match component {
                Component::RootDir => self.real = PathBuf::from("/"),
                Component::ParentDir => drop(self.real.pop()),
                Component::Normal(name) => {
                    self.real.push(name);
                    if self.real.symlink_metadata()?.is_symlink() {
                        if self.links.len() == MAX_LINKS {
                            return Err(io::Error::other("too many levels of symbolic links"));
                        }
                        let target = self.real.read_link()?;
                        self.links.push(Link { path: self.real.clone(), target: target.clone() });
                        self.real.pop();
                        self.follow(&target)?;
                    }
                }
                Component::CurDir | Component::Prefix(_) => {}
            }
        }
        Ok(())
    }
}

/// Resolves as much of an absolute path as exists, and keeps the rest as written.
pub fn resolve_existing(path: &Path) -> PathBuf {
    if let Ok(real) = path.canonicalize() {
        return real;
    }
    let mut components = path.components();
    match components.next_back() {
        Some(Component::Normal(name)) => resolve_existing(components.as_path()).join(name),
        Some(Component::ParentDir) => {
            let mut real = resolve_existing(components.as_path());
            real.pop();
            real
        }
        _ => path.to_owned(),
    }
}

/// The absolute form of a path that may start with `~` or be relative to `base`.
pub fn expand(path: impl AsRef<Path>, base: &Path, home: &Path) -> PathBuf {
    let path = path.as_ref();
    let joined = path.strip_prefix("~").map_or_else(|_| base.join(path), |rest| home.join(rest));
    joined.components().collect()
}

/// Removes each `..`, without looking at the disk.
pub fn normalise(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for component in path.components() {
        match component {
            Component::ParentDir => _ = plain.pop(),
            component => plain.push(component),
        }
    }
    plain
}

/// The part of `path` below `tree`, empty for the tree itself.
///
/// Both must be normalised, which makes this a plain comparison of bytes; it runs on every open.
pub fn below<'a>(path: &'a Path, tree: &Path) -> Option<&'a [u8]> {
    let tree = tree.as_os_str().as_bytes();
    let tree = tree.strip_suffix(b"/").unwrap_or(tree);
    match path.as_os_str().as_bytes().strip_prefix(tree)? {
        [] => Some(&[]),
        [b'/', rest @ ..] => Some(rest),
        _ => None,
    }
}

/// Whether `path` is `tree` or lies below it.
pub fn within(path: &Path, tree: impl AsRef<Path>) -> bool {
    below(path, tree.as_ref()).is_some()
}

pub fn is_system(path: &Path) -> bool {
    SYSTEM_TREES.iter().any(|tree| within(path, tree))
}

/// Whether every sandbox can read the path, or has one of its own there.
pub(crate) fn is_runtime(path: &Path) -> bool {
    let in_etc = |rest: &Path| {
        ETC.split(' ').any(|name| rest.starts_with(name))
            || VERSIONED_ETC.iter().any(|stem| rest.to_string_lossy().starts_with(stem))
    };
    is_system(path)
        || OWN_ETC.iter().any(|own| within(path, own))
        || path.strip_prefix("/etc").is_ok_and(in_etc)
        || ["/proc", BOX_MOUNT].iter().any(|tree| within(path, tree))
}

/// A path as policy sees it: under the home directory it starts with `~`.
pub fn spell(path: &Path, home: &Path) -> String {
    match below(path, home) {
        Some([]) => "~".to_owned(),
        Some(rest) => ["~/", &String::from_utf8_lossy(rest)].concat(),
        None => path.to_string_lossy().into_owned(),
    }
}

/// Whether showing all of `path` would give a sandbox the user's home or the host's own state.
pub fn too_broad(path: &Path, home: &Path) -> bool {
    let whole = ["/home", "/etc", "/var", "/tmp", "/run", "/sys", "/dev", "/dev/shm", "/root"];
    within(home, path)
        || whole.iter().any(|tree| path == Path::new(tree))
        || ["/proc", BOX_MOUNT].iter().any(|tree| within(path, tree))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_components_count_as_home() {
        let home = Path::new("/home/ann");
        assert_eq!(spell(Path::new("/home/ann"), home), "~");
        assert_eq!(spell(Path::new("/home/ann/a/b"), home), "~/a/b");
        assert_eq!(spell(Path::new("/home/anna/a"), home), "/home/anna/a");
    }

    #[test]
    fn everything_is_within_the_root() {
        assert!(within(Path::new("/"), "/"));
        assert!(within(Path::new("/a"), "/"));
        assert!(!within(Path::new("/"), "/a"));
    }
}
