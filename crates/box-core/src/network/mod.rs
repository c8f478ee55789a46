//! `[network]`: what it says about a connection or a request, apart from the policy.

pub mod floor;

use std::sync::LazyLock;

use crate::event::{Action, Value};
use crate::host::{HOST_LOOPBACK, Host, HostPattern, is_web_port};
use crate::{HttpRequest, Reason, Request, Standing};

/// Package registries, toolchains' downloads, and where code hosts keep their files.
const DOWNLOADS: &str = "\
    registry.npmjs.org registry.yarnpkg.com repo.yarnpkg.com nodejs.org jsr.io npm.jsr.io deno.land \
    pypi.org files.pythonhosted.org conda.anaconda.org repo.anaconda.com releases.astral.sh \
    crates.io index.crates.io static.crates.io static.rust-lang.org \
    proxy.golang.org sum.golang.org go.dev dl.google.com \
    repo.maven.apache.org repo1.maven.org maven.google.com services.gradle.org plugins.gradle.org \
    plugins-artifacts.gradle.org rubygems.org index.rubygems.org repo.packagist.org api.nuget.org \
    repo.hex.pm builds.hex.pm pub.dev hackage.haskell.org cran.r-project.org cache.nixos.org \
    deb.debian.org archive.ubuntu.com security.ubuntu.com dl-cdn.alpinelinux.org \
    api.github.com codeload.github.com raw.githubusercontent.com objects.githubusercontent.com \
    release-assets.githubusercontent.com";
const CODE_HOSTS: &str = "github.com gitlab.com bitbucket.org codeberg.org";

/// The hosts of `mode = "common"`.
pub static COMMON_HOSTS: LazyLock<Vec<&str>> =
    LazyLock::new(|| DOWNLOADS.split(' ').chain(CODE_HOSTS.split(' ')).collect());

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Mode {
    #[default]
    Blocked,
    Common,
    Open,
}

/// `[network]`, as it applies to one sandbox.
#[derive(Clone, Debug, Default)]
pub struct Network {
    pub(crate) mode: Mode,
    pub(crate) allow: Vec<HostPattern>,
    pub(crate) deny: Vec<HostPattern>,
    pub(crate) allow_private: Vec<HostPattern>,
    pub(crate) passthrough: Vec<HostPattern>,
}

/// A port on the host's loopback that leads to one in the agent's sandbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Published {
    pub outer: u16,
    pub inner: u16,
}

impl std::str::FromStr for Published {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (outer, inner) = text.split_once(':').unwrap_or((text, text));
        let port = |text: &str| text.parse().ok().filter(|&port| port != 0);
        let published = port(outer).zip(port(inner)).map(|(outer, inner)| Self { outer, inner });
        published.ok_or("write a port from 1 to 65535, or \"HOST_PORT:SANDBOX_PORT\"")
    }
}

fn any(patterns: &[HostPattern], host: &Host, port: u16) -> bool {
    patterns.iter().any(|pattern| pattern.matches(host, port))
}

impl Network {
    /// Adds another file's hosts.
    pub(crate) fn add(&mut self, other: Self) {
        self.allow.extend(other.allow);
        self.deny.extend(other.deny);
        self.allow_private.extend(other.allow_private);
        self.passthrough.extend(other.passthrough);
    }

    /// For whatever could be sent to the host.
    pub fn standing(&self, host: &Host, port: u16) -> Standing {
        if any(&self.deny, host, port) {
            Standing::Refused(Reason::new("network.deny", "The host is in `[network] deny`."))
        } else if any(&self.allow, host, port) {
            Standing::Granted("network.allow")
        } else if self.mode == Mode::Open {
            Standing::Granted("network.mode")
        } else {
            Standing::Undecided
        }
    }

    pub fn standing_to_connect(&self, host: &Host, port: u16) -> Standing {
        match self.standing(host, port) {
            Standing::Undecided
                if self.mode == Mode::Common
                    && is_web_port(port)
                    && COMMON_HOSTS.contains(&host.as_str()) =>
            {
                Standing::Granted("network.mode")
            }
            standing => standing,
        }
    }

    pub fn standing_of(&self, request: &HttpRequest, is_download: impl FnOnce() -> bool) -> Standing {
        if self.mode == Mode::Common && is_download() {
            self.standing_to_connect(request.host, request.port)
        } else {
            self.standing(request.host, request.port)
        }
    }

    /// Gives a request that is under way, and got its standing from `old`, the one that it has now.
    pub(crate) fn revise(&self, old: &Self, request: &mut Request) {
        let text = |name| request.input.get(name).and_then(Value::as_str);
        let port = request.input.get("port").and_then(Value::as_int).and_then(|port| port.try_into().ok());
        let Some((host, port)) =
            text("host").and_then(Host::parse).zip(port).filter(|_| !request.action.is_tool())
        else {
            return;
        };
        let address =
            text("ip").and_then(|address| address.parse().ok()).filter(|_| host.as_str() != HOST_LOOPBACK);
        // A download stays one.
        let is_download =
            old.mode == Mode::Common && matches!(request.standing, Standing::Granted("network.mode"));
        let standing =
            match address.and_then(|address| floor::refusal(address, self.may_be_private(&host, port))) {
                Some(refusal) => Standing::Refused(refusal),
                None if request.action == Action::NetConnect || is_download => {
                    self.standing_to_connect(&host, port)
                }
                None => self.standing(&host, port),
            };
        match (&request.standing, standing) {
            (Standing::Undecided | Standing::Granted("network.allow" | "network.mode"), standing)
            | (_, standing @ Standing::Refused(_)) => request.standing = standing,
            _ => {}
        }
    }

    /// Whether `allow` lists this very host, with no wildcard.
    pub fn names_host(&self, host: &Host, port: u16) -> bool {
        self.allow.iter().any(|pattern| pattern.is_exact() && pattern.matches(host, port))
    }

    pub fn names_port(&self, host: &Host, port: u16) -> bool {
        self.allow.iter().any(|pattern| pattern.has_port() && pattern.matches(host, port))
    }

    pub fn may_be_private(&self, host: &Host, port: u16) -> bool {
        any(&self.allow_private, host, port)
    }

    pub fn passes_through(&self, host: &Host, port: u16) -> bool {
        any(&self.passthrough, host, port)
    }

    pub fn has_passthrough(&self) -> bool {
        !self.passthrough.is_empty()
    }
}

impl std::fmt::Display for Network {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&format!("{:?}", self.mode).to_lowercase())?;
        let lists = [
            ("allow", &self.allow),
            ("deny", &self.deny),
            ("allow_private", &self.allow_private),
            ("passthrough", &self.passthrough),
        ];
        let mut lists = lists.into_iter().filter(|(_, hosts)| !hosts.is_empty());
        lists.try_for_each(|(name, hosts)| {
            write!(f, "; {name} {}", hosts.iter().map(ToString::to_string).collect::<Vec<_>>().join(", "))
        })
    }
}

impl HttpRequest<'_> {
    /// Whether it only fetches. `content_type` is `None` for a request with no body.
    pub fn is_download(&self, content_type: Option<&str>) -> bool {
        let Self { host, method, path, query, .. } = *self;
        match (method, content_type) {
            // Git asks this first when it pushes, and shows the refusal that it gets here.
            ("GET" | "HEAD", None) => !query.contains("git-receive-pack"),
            ("POST", Some("application/x-git-upload-pack-request")) => {
                // The API and the pages of a repository have paths that can end in any name.
                let repository = path.strip_suffix("/git-upload-pack").filter(|repository| {
                    let nested = host.as_str() == "gitlab.com" && repository.ends_with(".git");
                    (repository.matches('/').count() == 2 || nested)
                        && !repository.starts_with("/api/")
                        && !["/-/", "//", "%", ";", "\\"].iter().any(|part| repository.contains(part))
                });
                repository.is_some()
                    && query.is_empty()
                    && CODE_HOSTS.split(' ').any(|own| own == host.as_str())
            }
            // `npm install` asks about known flaws in what it has fetched.
            ("POST", _) => {
                host.as_str() == "registry.npmjs.org"
                    && query.is_empty()
                    && matches!(
                        path,
                        "/-/npm/v1/security/advisories/bulk" | "/-/npm/v1/security/audits/quick"
                    )
            }
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn common_permits_fetching_and_nothing_else() {
        const PACK: Option<&str> = Some("application/x-git-upload-pack-request");
        let network = Network { mode: Mode::Common, ..Network::default() };
        for (line, content_type, permitted) in [
            ("GET registry.npmjs.org 443 /@scope%2Fname", None, true),
            ("HEAD deb.debian.org 80 /debian/x", None, true),
            ("GET github.com 443 /a/b.git/info/refs?service=git-upload-pack", None, true),
            ("POST github.com 443 /a/b/git-upload-pack", PACK, true),
            ("POST gitlab.com 443 /a/b/c.git/git-upload-pack", PACK, true),
            (
                "POST registry.npmjs.org 443 /-/npm/v1/security/advisories/bulk",
                Some("application/json"),
                true,
            ),
            ("GET github.com 443 /a/b.git/info/refs?service=git-receive-pack", None, false),
            ("POST github.com 443 /a/b.git/git-receive-pack", PACK, false),
            ("POST github.com 443 /a/b/git-upload-pack", Some("application/json"), false),
            ("POST github.com 443 /a/b/create/main/git-upload-pack", PACK, false),
            ("POST gitlab.com 443 /api/v4/projects/1/repository/files/a.git/git-upload-pack", PACK, false),
            ("POST api.github.com 443 /a/b/git-upload-pack", PACK, false),
            ("PUT registry.npmjs.org 443 /name", Some("application/json"), false),
            ("PUT crates.io 443 /api/v1/crates/new", None, false),
            ("GET pypi.org 443 /simple", Some(""), false),
            ("GET upload.pypi.org 443 /", None, false),
            ("GET github.com 8443 /", None, false),
        ] {
            let [method, host, port, target] = line.split(' ').collect::<Vec<_>>()[..] else { panic!() };
            let (path, query) = target.split_once('?').unwrap_or((target, ""));
            let (host, port) = (&Host::parse(host).unwrap(), port.parse().unwrap());
            let request = HttpRequest { host, port, method, path, query, body_bytes: 0, intercepted: true };
            let standing = network.standing_of(&request, || request.is_download(content_type));
            assert_eq!(matches!(standing, Standing::Granted(_)), permitted, "{line}");
        }
    }
}
