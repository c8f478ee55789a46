//! `[egress.*]`: which credential is attached to requests for which destinations.

use super::{Loader, raw};
use crate::LoadError;
use crate::host::{Host, HostPattern};
use crate::source::Mistake;

#[derive(Clone, Debug)]
pub struct Route {
    pub name: String,
    destinations: Vec<Destination>,
    /// The variable of `box` that holds the secret.
    pub source: String,
    /// The variable of the sandbox that holds the placeholder.
    pub variable: String,
    pub header: String,
    pub prefix: String,
    /// Attach the secret even to a request that lacks the placeholder.
    pub always: bool,
    pub placeholder_prefix: String,
    used_by: Option<Vec<String>>,
    /// Where `secret.ref` is written.
    pub place: String,
}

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
    pub fn covers(&self, host: &Host, port: u16, path: &str) -> bool {
        self.destinations.iter().any(|to| to.host.matches_web(host, port) && to.path.matches(path))
    }

    /// Whether any path on this host gets the secret, so that any reply from it could echo it.
    pub fn reaches(&self, host: &Host, port: u16) -> bool {
        self.destinations.iter().any(|to| to.host.matches_web(host, port))
    }

    /// `source` is `agent`, `tool.NAME` or `mcp.NAME`.
    pub fn is_used_by(&self, source: &str) -> bool {
        match &self.used_by {
            Some(users) => users.iter().any(|user| user == source),
            None => !source.starts_with("mcp."),
        }
    }
}

impl Loader<'_> {
    /// `sources` are the names that `used_by` may list.
    pub(super) fn routes(
        &self,
        tables: &raw::Table<raw::Egress>,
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
                    route.variable != other.variable || route.source == other.source,
                    &format!("`egress.{}` also puts its placeholder in {}", other.name, route.variable),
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
        self.choice(&secret.placement, &["header"], &["basic_auth", "query_param"])?;
        for user in table.used_by.iter().flatten() {
            let fix = format!("use one of: {}", sources.join(", "));
            self.require(user, sources.contains(user.get_ref()), "no such table", &fix)?;
        }
        let checked = |text: &Option<raw::Text>, valid: fn(&str) -> bool, fix| {
            let check = |text: &raw::Text| {
                self.require(text, valid(text.get_ref()), "it cannot be sent in a header", fix)?;
                Ok::<_, LoadError>(text.get_ref().clone())
            };
            text.as_ref().map(check).transpose()
        };
        let header = checked(&secret.header, is_token, "use letters, digits and `-`")?
            .unwrap_or_else(|| "Authorization".into());
        let bearer = if header.eq_ignore_ascii_case("authorization") { "Bearer " } else { "" };
        let plain = |text: &str| !text.contains(|c: char| c.is_control() || c == '{' || c == '}');
        let source = self.secret_source(&secret.reference)?;
        let variable = secret.env.as_ref().unwrap_or(&source);
        let destination =
            |text: &raw::Text| Destination::parse(text.get_ref()).map_err(|mistake| self.at(text, mistake));
        Ok(Route {
            name: name.get_ref().clone(),
            destinations: table.destinations.iter().map(destination).collect::<Result<_, _>>()?,
            variable: self.variable(variable)?,
            prefix: checked(&secret.prefix, plain, "remove braces and control characters")?
                .unwrap_or_else(|| bearer.into()),
            header,
            always: self.choice(&secret.inject, &["phantom", "always"], &[])? == "always",
            placeholder_prefix: checked(
                &secret.phantom_prefix,
                is_token,
                "use 1 to 64 of A-Z a-z 0-9 . _ ~ -",
            )?
            .unwrap_or_else(|| "strands_box_".into()),
            used_by: (table.used_by.as_ref())
                .map(|users| users.iter().map(|user| user.get_ref().clone()).collect()),
            place: self.file.place(secret.reference.span().start),
            source: source.into_inner(),
        })
    }

    fn secret_source(&self, reference: &raw::Text) -> Result<raw::Text, LoadError> {
        match reference.get_ref().split_once("://") {
            Some(("env", name)) => Ok(raw::Text::new(reference.span(), name.to_owned())),
            Some((scheme @ ("file" | "cmd" | "aws" | "credsd"), _)) => {
                Err(self.unimplemented(reference, &format!("`{scheme}://`")))
            }
            // No excerpt: the line may hold the secret itself.
            _ => Err(LoadError::about(
                self.file.place(reference.span().start),
                "`secret.ref` must name where the secret is, not hold it",
                "write \"env://NAME\" and export NAME for `box`",
            )),
        }
    }
}

fn is_token(text: &str) -> bool {
    (1..=64).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._~-".contains(&byte))
}
