//! Secrets, and the placeholders that a sandbox holds instead.

mod attach;
mod aws;
pub(crate) mod command;
mod login;
mod placeholder;
mod redact;
mod secret;
mod sigv4;
mod tokens;

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;

use box_core::config::{Caller, Placement, Route, Source, Untrusted};
use box_core::text::random_hex;
use box_core::{HttpRequest, LoadError};
use hyper::header::{ACCEPT_ENCODING, HeaderValue, RANGE, SEC_WEBSOCKET_EXTENSIONS};
use hyper::{HeaderMap, Uri};
use memchr::memmem::Finder;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC};

pub(crate) use self::attach::{Attachment, Prepared, Selection};
pub(crate) use self::login::TokenRequest;
pub(crate) use self::redact::Redactor;
use self::redact::{Spellings, replace};
pub(crate) use self::secret::SecretError;
use self::secret::{Secret, Surroundings};
use crate::directory::Destination;

/// A shorter value would turn up in ordinary text by chance.
const MIN_RECOGNISED: usize = 8;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
/// Code hosts take a token as the password of this user, or of any.
const GIT_USER: &str = "x-access-token";

/// The secrets of one run, which its sandboxes share. Nothing here has `Debug`.
pub struct Secrets(Vec<(Route, Arc<Secret>)>, Arc<Surroundings>);

/// The routes as one sandbox has them.
pub struct Credentials(Vec<Arc<Credential>>);

struct Credential {
    route: Route,
    secret: Arc<Secret>,
    placeholder: String,
    /// Whether this sandbox may use it. One that it may not is still kept out of its sight.
    usable: bool,
}

impl Secrets {
    pub fn new(routes: &[Route], caller: &Caller, untrusted: Untrusted) -> Self {
        let surroundings = Arc::new(Surroundings { caller: caller.clone(), untrusted });
        let mut all: Vec<(Route, Arc<Secret>)> = Vec::new();
        for route in routes {
            let shared = all.iter().find(|(other, _)| other.source == route.source && other.ttl == route.ttl);
            let new = || Arc::new(Secret::new(route.source.clone(), route.ttl, surroundings.clone()));
            all.push((route.clone(), shared.map_or_else(new, |(_, secret)| secret.clone())));
        }
        Self(all, surroundings)
    }

    /// For a server that is given a secret itself. `place` is where its reference is written.
    pub fn reveal(&self, source: &Source, place: &str) -> Result<String, LoadError> {
        self.keep(source, place)?()
            .map_err(|cause| LoadError::about(place, cause, "correct the reference, or what it names"))
    }

    /// Reads a secret of the box's own now, and gives a way to get it as it is later.
    pub(crate) fn keep(
        &self,
        source: &Source,
        place: &str,
    ) -> Result<impl Fn() -> Result<String, String> + use<>, LoadError> {
        let secret = Secret::new(source.clone(), None, self.1.clone());
        secret.load().map_err(|error| unloadable(source, place, &error))?;
        Ok(move || {
            secret
                .load()
                .map(|value| String::from_utf8_lossy(&value.text).into())
                .map_err(|error| error.to_string())
        })
    }

    /// Gives a way to take the secrets out of a text, as they are by then.
    pub(crate) fn censor(&self) -> impl Fn(&str) -> String + use<> {
        let secrets: Vec<_> = self.0.iter().map(|(_, secret)| secret.clone()).collect();
        move |text| {
            let clean = secrets.iter().fold(text.into(), |text, secret| swap(text, secret, "[REDACTED]"));
            String::from_utf8_lossy(&clean).into()
        }
    }

    /// A person has agreed to open this page. If it is a login's, that login will be kept.
    pub fn expect_login(&self, url: &str) {
        for (route, secret) in &self.0 {
            if matches!(&route.source, Source::Login { login, .. } if login.pages.iter().any(|page| url.starts_with(page)))
            {
                secret.expects_login.store(true, std::sync::atomic::Ordering::SeqCst);
            }
        }
    }

    pub(crate) fn runner(&self) -> command::Runner {
        command::Runner(self.1.clone())
    }

    /// Reads each secret that the sandbox named `user` may use.
    pub fn for_sandbox(&self, user: &str) -> Result<Credentials, LoadError> {
        let mut all: Vec<Arc<Credential>> = Vec::new();
        for (route, secret) in &self.0 {
            let usable = route.is_used_by(user);
            let is_login = matches!(route.source, Source::Login { .. });
            let loaded = ((usable && !is_login)
                || matches!(route.source, Source::Variable(_) | Source::File(_)))
            .then(|| secret.load());
            let value = match loaded.transpose() {
                // An agent may have no use for the AWS profile that its preset has found.
                Err(error)
                    if usable && !(route.preset.is_some() && route.placement == Placement::Signature) =>
                {
                    return Err(unloadable(&route.source, &route.place, &error));
                }
                value => value.ok().flatten(),
            };
            if route.placement == Placement::Basic {
                secret.expect_encoded();
            }
            let text = value.as_ref().map(|value| String::from_utf8_lossy(&value.text)).unwrap_or_default();
            let shared = all.iter().find(|other| other.usable && other.route.variable == route.variable);
            let placeholder = match (&route.placeholder_prefix, &route.placement) {
                (_, Placement::Signature) => AWS_KEY_ID.into(),
                _ if let Some(own) = &route.preset => own.clone(),
                _ if let Some(other) = shared.filter(|_| route.variable.is_some()) => {
                    other.placeholder.clone()
                }
                (Some(prefix), _) => format!("{prefix}{}", random_hex(32)),
                (None, Placement::Basic) => {
                    placeholder::resembling(text.split_once(':').map_or(&text, |pair| pair.1))
                }
                (None, _) => placeholder::resembling(&text),
            };
            all.push(Credential { route: route.clone(), secret: secret.clone(), placeholder, usable }.into());
        }
        Ok(Credentials(all))
    }
}

/// Puts `with` in place of each spelling of the secret.
fn swap(text: Vec<u8>, secret: &Secret, with: &str) -> Vec<u8> {
    let signing_key = secret.known().filter(|value| value.aws.is_some()).map(|value| value.text.clone());
    let spellings = secret.spellings();
    let recognised = spellings.texts().chain(signing_key).filter(|own| own.len() >= MIN_RECOGNISED);
    recognised.fold(text, |text, own| replace(&text, &Finder::new(&own), with.as_bytes()).unwrap_or(text))
}

fn unloadable(source: &Source, place: &str, error: &SecretError) -> LoadError {
    let fix = match source {
        Source::Variable(name) => format!("export {name} with the secret, for `box`"),
        _ => "correct the reference, or what it names".into(),
    };
    LoadError::about(place, error.to_string(), fix)
}

/// What a sandbox signs with. The gateway drops that signature.
const AWS_KEY_ID: &str = "AKIABOXPLACEHOLDER00";
const AWS_KEY: &str = "boxPlaceholder/boxPlaceholder/0123456789";

impl Credential {
    fn takes_passwords(&self) -> bool {
        match &self.route.placement {
            Placement::Header { name, .. } => name.eq_ignore_ascii_case("authorization"),
            placement => *placement == Placement::Basic,
        }
    }
}

impl Credentials {
    /// The variables that the sandbox gets in place of secrets.
    pub fn placeholders(&self) -> Vec<(String, String)> {
        let mut variables = Vec::new();
        for credential in self.usable() {
            variables
                .extend(credential.route.variable.clone().map(|name| (name, credential.placeholder.clone())));
            if let Some(aws) = credential.secret.known().as_ref().and_then(|value| value.aws.as_ref()) {
                let keys = aws::VARIABLES.into_iter().zip([AWS_KEY_ID, AWS_KEY]);
                let region = aws
                    .region
                    .iter()
                    .flat_map(|region| [("AWS_REGION", &**region), ("AWS_DEFAULT_REGION", region)]);
                variables.extend(keys.chain(region).map(|(name, value)| (name.into(), value.into())));
            }
        }
        variables
    }

    /// Settings that make git answer a server's request for a password with the placeholder.
    pub fn git_settings(&self) -> impl Iterator<Item = (String, String)> {
        self.usable().filter(|own| own.takes_passwords()).flat_map(|credential| {
            // A placeholder holds no character that a shell would read.
            let helper =
                format!("!f() {{ echo username={GIT_USER}; echo password={}; }}; f", credential.placeholder);
            credential
                .route
                .prefixes()
                .map(move |place| (format!("credential.https://{place}.helper"), helper.clone()))
        })
    }

    /// Whether the caller's variable of this name holds a secret.
    pub fn is_source(&self, name: &str) -> bool {
        self.0.iter().any(|credential| match &credential.route.source {
            Source::Variable(own) => own == name,
            Source::Aws { .. } => aws::VARIABLES.contains(&name),
            Source::File(_) | Source::Command(_) | Source::Login { .. } => false,
        })
    }

    /// Swaps each secret for its placeholder, in an argument or variable on its way to the sandbox.
    pub fn conceal(&self, text: OsString) -> OsString {
        let swap = |text, own: &Arc<Credential>| swap(text, &own.secret, &own.placeholder);
        OsString::from_vec(self.0.iter().fold(text.into_vec(), swap))
    }

    fn usable(&self) -> impl Iterator<Item = &Arc<Credential>> {
        self.0.iter().filter(|credential| credential.usable)
    }

    pub(crate) fn select(&self, request: &HttpRequest, headers: &HeaderMap) -> Selection {
        let mut routed =
            self.usable().filter(|own| own.route.covers(request.host, request.port, request.path)).peekable();
        match routed.peek() {
            None => Selection::None,
            Some(first) if first.route.placement != Placement::AsSent => first.select(request, headers),
            Some(_) => Selection::among_presets(routed.collect(), request, headers),
        }
    }

    /// For a request of the box's own, which has no placeholder.
    pub(crate) fn routed(&self, to: &Destination, path: &str) -> Option<Attachment> {
        let routed =
            self.usable().find(|own| own.route.preset.is_none() && own.route.covers(&to.host, to.port, path));
        routed.map(|credential| Attachment { credential: credential.clone(), user: None })
    }

    /// For replies from a server that knows a secret.
    pub(crate) fn redactor(&self, from: &Destination) -> Option<Redactor> {
        let known = self.0.iter().filter(|credential| credential.route.reaches(&from.host, from.port));
        let spellings =
            known.map(|credential| credential.secret.spellings()).filter(|spellings| !spellings.is_empty());
        spellings
            .reduce(|all, more| Spellings::new(all.texts().chain(more.texts()).collect()))
            .map(Redactor::new)
    }

    /// A secret could not be found in a reply that is compressed, or is asked for in pieces.
    pub(crate) fn ask_for_plain_replies(&self, to: &Destination, headers: &mut HeaderMap) {
        if self.redactor(to).is_some() {
            headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
            headers.remove(SEC_WEBSOCKET_EXTENSIONS);
            // AWS's clients fetch a large object in pieces, and what it holds is not an echo.
            let mut known = self.0.iter().filter(|credential| credential.route.reaches(&to.host, to.port));
            if known.any(|credential| credential.route.placement != Placement::Signature) {
                headers.remove(RANGE);
            }
            for name in ["grpc-accept-encoding", "connect-accept-encoding"] {
                if let Some(codings) = headers.get_mut(name) {
                    *codings = HeaderValue::from_static("identity");
                }
            }
        }
    }
}

fn with_query<'a>(target: &Uri, pairs: impl Iterator<Item = &'a str>) -> Option<Uri> {
    let query = pairs.collect::<Vec<_>>().join("&");
    format!("{}{}{query}", target.path(), if query.is_empty() { "" } else { "?" }).try_into().ok()
}
