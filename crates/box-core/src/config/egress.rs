//! `[egress.*]`: which credential is attached to requests for which destinations.

use std::time::Duration;

use super::{Loader, Source, raw};
use crate::LoadError;
use crate::harness::{Key, PLACEHOLDER_MARK};
use crate::host::{Host, HostPattern};
use crate::source::Mistake;
use crate::text::sha256_hex;

#[derive(Clone, Debug)]
pub struct Route {
    pub name: String,
    destinations: Vec<Destination>,
    pub source: Source,
    pub placement: Placement,
    /// The variable of the sandbox that holds the placeholder.
    pub variable: Option<String>,
    /// Attach the secret even to a request that lacks the placeholder.
    pub always: bool,
    /// With none, the placeholder looks like the secret.
    pub placeholder_prefix: Option<String>,
    /// The longest that a command's answer is used for.
    pub ttl: Option<Duration>,
    used_by: Option<Vec<String>>,
    /// Where `secret.ref` is written.
    pub place: String,
    /// The placeholder of a preset's route. Such routes can overlap, and a request need not use any.
    pub preset: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Placement {
    Header {
        name: String,
        prefix: String,
    },
    Basic,
    Query(String),
    /// In whichever of the usual headers has the placeholder, since clients of one API differ in that.
    AsSent,
    /// AWS Signature Version 4.
    Signature,
}

/// The headers that say where a request goes or where it ends, which a secret must not replace.
const FRAMING: [&str; 6] = ["connection", "content-length", "host", "te", "transfer-encoding", "upgrade"];

#[derive(Clone, Debug)]
struct Destination {
    host: HostPattern,
    path: PathTest,
}

#[derive(Clone, Debug)]
enum PathTest {
    /// Whole segments, with no trailing slash.
    Prefix(String),
    Suffix(String),
}

impl PathTest {
    fn matches(&self, path: &str) -> bool {
        match self {
            Self::Prefix(prefix) => {
                path.strip_prefix(prefix).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
            }
            Self::Suffix(suffix) => path.ends_with(suffix),
        }
    }

    fn overlaps(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Prefix(a), Self::Prefix(b)) | (Self::Suffix(a), Self::Suffix(b)) => {
                self.matches(b) || other.matches(a)
            }
            _ => true,
        }
    }
}

impl Destination {
    fn parse(text: &str) -> Result<Self, Mistake> {
        let (host, path) = text.find('/').map_or((text, ""), |slash| text.split_at(slash));
        let path = match path.strip_prefix("/*") {
            Some(suffix) if !suffix.is_empty() => PathTest::Suffix(suffix.into()),
            _ => PathTest::Prefix(path.trim_end_matches("/*").trim_end_matches('/').into()),
        };
        let (PathTest::Prefix(literal) | PathTest::Suffix(literal)) = &path;
        if literal.contains(['*', '?']) {
            return Err(Mistake::new(
                format!("`{text}` has a query or a wildcard inside its path"),
                "write `host/prefix` or `host/*suffix`",
            ));
        }
        Ok(Self { host: HostPattern::parse(if text.contains("://") { text } else { host })?, path })
    }

    fn overlaps(&self, other: &Self) -> bool {
        self.host.overlaps(&other.host) && self.path.overlaps(&other.path)
    }
}

impl Route {
    pub(super) fn of_preset(
        name: &str,
        source: Source,
        key: Option<&Key>,
        destinations: &[String],
    ) -> Result<Self, Mistake> {
        let placement =
            if matches!(source, Source::Aws { .. }) { Placement::Signature } else { Placement::AsSent };
        let placeholder = |key: &Key| format!("{}{}", key.prefix, sha256_hex(key.variable.as_bytes()));
        Ok(Self {
            name: name.into(),
            destinations: destinations
                .iter()
                .map(|text| Destination::parse(text))
                .collect::<Result<_, _>>()?,
            variable: key.map(|key| key.variable.clone()),
            always: placement == Placement::Signature,
            placeholder_prefix: None,
            ttl: None,
            used_by: Some(vec!["agent".into()]),
            place: format!("the {name} preset"),
            preset: Some(key.map_or(PLACEHOLDER_MARK.into(), placeholder)),
            source,
            placement,
        })
    }

    pub(super) fn hosts(&self) -> impl Iterator<Item = HostPattern> {
        self.destinations.iter().map(|to| to.host.clone())
    }

    pub(super) fn host_of(destination: &str) -> Result<HostPattern, Mistake> {
        Destination::parse(destination).map(|to| to.host)
    }

    pub fn covers(&self, host: &Host, port: u16, path: &str) -> bool {
        self.destinations.iter().any(|to| to.host.matches_web(host, port) && to.path.matches(path))
    }

    /// Whether any path on this host gets the secret, so that any reply from it could echo it.
    pub fn reaches(&self, host: &Host, port: u16) -> bool {
        self.destinations.iter().any(|to| to.host.matches_web(host, port))
    }

    /// Each destination as `host[:port][/prefix]`.
    pub fn prefixes(&self) -> impl Iterator<Item = String> {
        self.destinations.iter().map(|to| match &to.path {
            PathTest::Prefix(prefix) => format!("{}{prefix}", to.host),
            PathTest::Suffix(_) => to.host.to_string(),
        })
    }

    pub(super) fn overlaps(&self, pattern: &HostPattern) -> bool {
        self.destinations.iter().any(|to| to.host.overlaps_any_port(pattern))
    }

    /// `source` is `agent`, `tool.NAME` or `mcp.NAME`.
    pub fn is_used_by(&self, source: &str) -> bool {
        match &self.used_by {
            Some(users) => users.iter().any(|user| user == source),
            None => source == "agent" || source.starts_with("tool."),
        }
    }
}

impl Loader<'_> {
    /// `sources` are the names that `used_by` may list.
    pub(super) fn routes(
        &self,
        tables: Vec<(&raw::Text, &raw::Egress)>,
        sources: &[String],
    ) -> Result<Vec<Route>, LoadError> {
        let mut routes: Vec<Route> = Vec::new();
        for (name, table) in tables {
            let route = self.route(name, table, sources)?;
            let shared = |other: &&Route| {
                sources.iter().any(|source| route.is_used_by(source) && other.is_used_by(source))
            };
            for other in routes.iter().filter(shared) {
                for (text, own) in table.destinations.iter().zip(&route.destinations) {
                    self.require(
                        text,
                        !other.destinations.iter().any(|theirs| own.overlaps(theirs)),
                        &format!("it overlaps a destination of `egress.{}`", other.name),
                        "give each destination one credential",
                    )?;
                }
                self.require(
                    name,
                    route.variable.is_none()
                        || route.variable != other.variable
                        || route.source == other.source,
                    &format!("`egress.{}` puts its placeholder in the same variable", other.name),
                    "give one of them another `secret.env`",
                )?;
            }
            routes.push(route);
        }
        Ok(routes)
    }

    fn route(&self, name: &raw::Text, table: &raw::Egress, sources: &[String]) -> Result<Route, LoadError> {
        let secret = &table.secret;
        self.require(name, !table.destinations.is_empty(), "it has no destinations", "list a host")?;
        self.choice(&table.protocol, &["http"], &[])?;
        for user in table.used_by.iter().flatten() {
            let fix = format!("use one of: {}", sources.join(", "));
            self.require(user, sources.contains(user.get_ref()), "no such table", &fix)?;
        }
        let source = self.secret_source(&secret.reference)?;
        let placement = self.placement(secret, &source)?;
        let always = self.choice(&secret.inject, &["phantom", "always"], &[])? == "always"
            || placement == Placement::Signature;
        let variable = match (&secret.env, &source) {
            (Some(name), _) => Some(self.variable(name)?),
            (None, Source::Variable(name)) => {
                Some(self.variable(&raw::Text::new(secret.reference.span(), name.clone()))?)
            }
            (None, _) => None,
        };
        self.require(
            &secret.reference,
            always || variable.is_some(),
            "its placeholder has no variable",
            "name one in `secret.env`, or set `secret.inject = \"always\"`",
        )?;
        let ttl = |text: &raw::Text| {
            self.require(text, matches!(source, Source::Command(_)), "only `cmd://` expires", "remove it")?;
            self.duration(text)
        };
        let destination =
            |text: &raw::Text| Destination::parse(text.get_ref()).map_err(|mistake| self.at(text, mistake));
        Ok(Route {
            name: name.get_ref().clone(),
            destinations: table.destinations.iter().map(destination).collect::<Result<_, _>>()?,
            placeholder_prefix: self.checked(&secret.phantom_prefix, is_token, TOKEN_RULE)?,
            ttl: secret.ttl.as_ref().map(ttl).transpose()?,
            used_by: (table.used_by.as_ref())
                .map(|users| users.iter().map(|user| user.get_ref().clone()).collect()),
            place: self.file.place(secret.reference.span().start),
            source,
            placement,
            variable,
            always,
            preset: None,
        })
    }

    fn checked(
        &self,
        text: &Option<raw::Text>,
        valid: fn(&str) -> bool,
        fix: &str,
    ) -> Result<Option<String>, LoadError> {
        let check = |text: &raw::Text| {
            self.require(text, valid(text.get_ref()), "it cannot be sent in a request", fix)?;
            Ok(text.get_ref().clone())
        };
        text.as_ref().map(check).transpose()
    }

    fn placement(&self, secret: &raw::Secret, source: &Source) -> Result<Placement, LoadError> {
        let refuse = |keys: &[&Option<raw::Text>], cause| {
            keys.iter().copied().flatten().try_for_each(|key| self.require(key, false, cause, "remove it"))
        };
        let raw::Secret { placement, header, prefix, param, .. } = secret;
        if matches!(source, Source::Aws { .. }) {
            let others =
                [placement, header, prefix, param, &secret.env, &secret.inject, &secret.phantom_prefix];
            return refuse(&others, "a signed route takes only `secret.ref`").map(|()| Placement::Signature);
        }
        let other = "this key belongs to another `secret.placement`";
        match self.choice(placement, &["header", "basic_auth", "query_param"], &[])? {
            "basic_auth" => refuse(&[header, prefix, param], other).map(|()| Placement::Basic),
            "query_param" => {
                refuse(&[header, prefix], other)?;
                let missing = Mistake::new("`query_param` needs a parameter", "name it in `secret.param`");
                let name = self.checked(param, is_token, TOKEN_RULE)?;
                name.map(Placement::Query).ok_or_else(|| self.at(&secret.reference, missing))
            }
            _ => {
                refuse(&[param], other)?;
                let free = |name: &str| is_token(name) && !FRAMING.contains(&&*name.to_ascii_lowercase());
                let name = self.checked(header, free, "name a header such as `X-Api-Key`")?;
                let name = name.unwrap_or_else(|| "Authorization".into());
                let bearer = if name.eq_ignore_ascii_case("authorization") { "Bearer " } else { "" };
                let plain = |text: &str| !text.contains(|c: char| c.is_control() || c == '{' || c == '}');
                let prefix = self.checked(prefix, plain, "remove braces and control characters")?;
                Ok(Placement::Header { name, prefix: prefix.unwrap_or_else(|| bearer.into()) })
            }
        }
    }
}

const TOKEN_RULE: &str = "use 1 to 64 of A-Z a-z 0-9 . _ ~ -";

fn is_token(text: &str) -> bool {
    (1..=64).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._~-".contains(&byte))
}
