//! Secrets, and the placeholders that a sandbox holds instead.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use box_core::config::{Caller, Route};
use box_core::text::random_hex;
use box_core::{LoadError, Reason};
use hyper::HeaderMap;
use hyper::header::{HeaderName, HeaderValue};
use memchr::memmem;

use crate::directory::Destination;
use crate::redact::{Redactor, replace};

/// A shorter value would turn up in ordinary text by chance.
const MIN_RECOGNISED: usize = 8;

/// The routes of one sandbox. It has no `Debug`, so that no message can show a secret.
pub struct Credentials(Vec<Credential>);

struct Credential {
    route: Route,
    secret: Vec<u8>,
    placeholder: String,
    header: HeaderName,
    value: HeaderValue,
    /// Whether this sandbox may use it. One that it may not is still kept out of its environment.
    usable: bool,
}

impl Credentials {
    /// Reads each secret from the caller's environment. `source` names the sandbox.
    pub fn load(routes: &[Route], source: &str, caller: &Caller) -> Result<Self, LoadError> {
        let mut all: Vec<Credential> = Vec::new();
        for route in routes {
            let usable = route.is_used_by(source);
            let name = &route.source;
            let unusable = |cause: &str| {
                LoadError::about(
                    &route.place,
                    format!("{name} {cause}"),
                    format!("export {name} with the secret, for `box`"),
                )
            };
            let secret = caller.var(name).unwrap_or_default().as_bytes().trim_ascii();
            let value = HeaderValue::from_bytes(&[route.prefix.as_bytes(), secret].concat());
            let (header, mut value) = match (HeaderName::try_from(&route.header), value) {
                (Ok(header), Ok(value)) if !secret.is_empty() => (header, value),
                _ if !usable => continue,
                _ if secret.is_empty() => return Err(unusable("is not set, or is blank")),
                _ => return Err(unusable("holds a character that a header cannot")),
            };
            value.set_sensitive(true);
            let placeholder = match all.iter().find(|other| other.route.variable == route.variable) {
                Some(other) => other.placeholder.clone(),
                None => format!("{}{}", route.placeholder_prefix, random_hex(32)),
            };
            all.push(Credential {
                route: route.clone(),
                secret: secret.to_vec(),
                placeholder,
                header,
                value,
                usable,
            });
        }
        Ok(Self(all))
    }

    /// Each variable that the sandbox gets, and its placeholder.
    pub fn placeholders(&self) -> impl Iterator<Item = (&str, &str)> {
        self.usable().map(|credential| (credential.route.variable.as_str(), credential.placeholder.as_str()))
    }

    /// Whether the caller's variable of this name holds a secret.
    pub fn is_source(&self, name: &str) -> bool {
        self.0.iter().any(|credential| credential.route.source == name)
    }

    /// Swaps each secret for its placeholder, in an argument or variable on its way to the sandbox.
    pub fn conceal(&self, text: OsString) -> OsString {
        let recognised = self.0.iter().filter(|credential| credential.secret.len() >= MIN_RECOGNISED);
        OsString::from_vec(recognised.fold(text.into_vec(), |text, credential| {
            replace(&text, &credential.secret, credential.placeholder.as_bytes()).unwrap_or(text)
        }))
    }

    fn usable(&self) -> impl Iterator<Item = &Credential> {
        self.0.iter().filter(|credential| credential.usable)
    }

    /// Attaches the credential that is routed to this request, if one is.
    pub(crate) fn attach(
        &self,
        to: &Destination,
        path: &str,
        encrypted: bool,
        headers: &mut HeaderMap,
    ) -> Result<(), Reason> {
        let Some(credential) = self.usable().find(|c| c.route.covers(&to.host, to.port, path)) else {
            return Ok(());
        };
        let Credential { route, header, placeholder, .. } = credential;
        let carried = |value: &HeaderValue| memmem::find(value.as_bytes(), placeholder.as_bytes()).is_some();
        if !encrypted {
            return Err(Reason::new(
                "credential",
                "credential not permitted on a plaintext request. Use https.",
            ));
        }
        if !route.always && !headers.get_all(header).iter().any(carried) {
            let (name, prefix, variable) = (&route.header, &route.prefix, &route.variable);
            let why = format!(
                "blocked by egress control: requests to this destination must send `{name}: {prefix}${variable}`."
            );
            return Err(Reason::new("credential", why));
        }
        headers.insert(header, credential.value.clone());
        Ok(())
    }

    /// For replies from a server that knows a secret.
    pub(crate) fn redactor(&self, from: &Destination) -> Option<Redactor> {
        let known = self.0.iter().filter(|credential| credential.route.reaches(&from.host, from.port));
        let secrets: Vec<_> = known.map(|credential| credential.secret.clone()).collect();
        (!secrets.is_empty()).then(|| Redactor::new(secrets))
    }
}
