//! Which secret a request gets, and how it is put there.

use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use box_core::config::{Placement, Source};
use box_core::{HttpRequest, Reason};
use hyper::HeaderMap;
use hyper::header::{AUTHORIZATION, HeaderName, HeaderValue};
use hyper::http::request::Parts;
use memchr::memmem;
use percent_encoding::{percent_decode_str, percent_encode};

use super::secret::{SecretError, Value};
use super::sigv4::{self, Scope};
use super::{Credential, ESCAPED, with_query};
use crate::refusal::Refusal;
use crate::upload::Upload;

pub(crate) enum Selection {
    None,
    Attach(Attachment),
    Refused {
        reason: Reason,
        /// Whether the client may only be waiting to be asked for its password.
        challenge: bool,
    },
}

/// A secret that a request is to get, if it is permitted.
#[derive(Clone)]
pub(crate) struct Attachment {
    pub(super) credential: Arc<Credential>,
    /// The user, if the client has sent the placeholder as a password and the secret is only that.
    pub(super) user: Option<Vec<u8>>,
}

pub(crate) struct Prepared<'a> {
    attachment: &'a Attachment,
    value: Arc<Value>,
    /// For a signature: its scope, and what stands for the body.
    signing: Option<(Scope, String)>,
}

/// Where a model's API takes a key.
const KEY_HEADERS: [&str; 3] = ["authorization", "x-api-key", "x-goog-api-key"];

impl Selection {
    /// The one whose placeholder the request has. With a key of somebody else's, data could be sent to their account.
    pub(super) fn among_presets(
        mut routes: Vec<&Arc<Credential>>,
        request: &HttpRequest,
        headers: &HeaderMap,
    ) -> Self {
        let refuse =
            |why: &'static str| Self::Refused { reason: Reason::new("credential", why), challenge: false };
        let sent: Vec<_> = KEY_HEADERS.iter().flat_map(|name| headers.get_all(*name)).collect();
        let is_foreign = sent.iter().any(|value| !routes.iter().any(|own| own.is_in(value)));
        routes.retain(
            |own| !matches!(&own.route.source, Source::Login { store, .. } if !store.tokens().exists()),
        );
        let trades = |own: &Credential| {
            let path = percent_decode_str(request.path).decode_utf8_lossy().to_ascii_lowercase();
            matches!(&own.route.source, Source::Login { login, .. } if login.never.iter().any(|part| path.contains(part)))
        };
        match routes.iter().find(|own| sent.iter().any(|value| own.is_in(value))) {
            _ if routes.is_empty() || !request.intercepted => Self::None,
            _ if is_foreign => refuse(
                "This host is reached only with your own key or login. For another, add an `[egress]` route.",
            ),
            Some(own) if trades(own) => {
                refuse("This would give the sandbox a real key. Make one outside, and export it for `box`.")
            }
            found => found
                .map_or(Self::None, |&own| Self::Attach(Attachment { credential: own.clone(), user: None })),
        }
    }

    pub fn attachment(self) -> Option<Attachment> {
        if let Self::Attach(attachment) = self { Some(attachment) } else { None }
    }
}

/// The user and the password of Basic authentication.
fn basic(headers: &HeaderMap) -> Option<(Vec<u8>, Vec<u8>)> {
    let (scheme, encoded) = headers.get(AUTHORIZATION)?.as_bytes().split_at_checked(6)?;
    let pair =
        scheme.eq_ignore_ascii_case(b"basic ").then(|| STANDARD.decode(encoded.trim_ascii()).ok())??;
    let (user, password) = pair.split_at(pair.iter().position(|&byte| byte == b':')?);
    Some((user.into(), password[1..].into()))
}

fn is_parameter(pair: &str, name: &str) -> bool {
    percent_decode_str(pair.split('=').next().unwrap_or_default()).eq(name.bytes())
}

/// Git asks without a password first, and with one only if the server wants it.
fn is_git(request: &HttpRequest) -> bool {
    (request.path.ends_with("/info/refs") && request.query.starts_with("service=git-"))
        || request.path.ends_with("/git-upload-pack")
        || request.path.ends_with("/info/lfs/objects/batch")
}

impl Credential {
    fn is_in(&self, value: &HeaderValue) -> bool {
        memmem::find(value.as_bytes(), self.placeholder.as_bytes()).is_some()
    }

    pub(super) fn select(self: &Arc<Self>, request: &HttpRequest, headers: &HeaderMap) -> Selection {
        let (route, placeholder) = (&self.route, self.placeholder.as_bytes());
        let refuse =
            |why: String, challenge| Selection::Refused { reason: Reason::new("credential", why), challenge };
        if !request.intercepted {
            return refuse("credential not permitted on a plaintext request. Use https.".into(), false);
        }
        let holds = |text: &[u8]| memmem::find(text, placeholder).is_some();
        let pair = self.takes_passwords().then(|| basic(headers)).flatten();
        let pair = pair.filter(|(user, password)| holds(user) || holds(password));
        let carried = match &route.placement {
            Placement::Header { name, .. } => {
                headers.get_all(name).iter().any(|value| holds(value.as_bytes()))
            }
            Placement::Basic | Placement::AsSent => false,
            Placement::Query(name) => {
                let value = |pair: &str| percent_decode_str(pair).collect::<Vec<_>>();
                request.query.split('&').any(|pair| is_parameter(pair, name) && holds(&value(pair)))
            }
            // A link that AWS itself has signed must stay as it is.
            Placement::Signature => match sigv4::presigned_with(request.query) {
                Some(scope) if !holds(scope.as_bytes()) => return Selection::None,
                _ => true,
            },
        };
        if carried || pair.is_some() || route.always {
            let user = pair.map(|(user, _)| if holds(&user) { super::GIT_USER.into() } else { user });
            return Selection::Attach(Attachment { credential: self.clone(), user });
        }
        let anonymous = !headers.contains_key(AUTHORIZATION);
        if anonymous && self.takes_passwords() && is_git(request) {
            return Selection::None;
        }
        let variable = route.variable.as_deref().unwrap_or_default();
        let form = match &route.placement {
            Placement::Header { name, prefix } => format!("`{name}: {prefix}${variable}`"),
            Placement::Query(name) => format!("`{name}=${variable}` in the query"),
            _ => format!("${variable} as the password of Basic authentication"),
        };
        let why = format!("blocked by egress control: requests to this destination must send {form}.");
        refuse(why, anonymous && route.placement == Placement::Basic)
    }
}

impl Attachment {
    pub fn is_renewable(&self) -> bool {
        matches!(self.credential.secret.source, Source::Command(_) | Source::File(_) | Source::Login { .. })
    }

    pub async fn prepare(
        &self,
        head: &Parts,
        host: &str,
        upload: &mut Upload,
        scratch: &Path,
    ) -> Result<Prepared<'_>, Refusal> {
        let mut signing = None;
        if self.credential.route.placement == Placement::Signature {
            let scope = Scope::of(head, host)?;
            let payload = match scope.payload(head)? {
                Some(payload) => payload,
                None => {
                    upload.hold_all(scratch).await?;
                    upload.sha256().await?
                }
            };
            signing = Some((scope, payload));
        }
        Ok(Prepared { attachment: self, value: self.credential.secret.current().await?, signing })
    }
}

impl Prepared<'_> {
    /// After a server has rejected it: the same with a new secret, if its source has one.
    pub async fn renewed(self) -> Option<Self> {
        let secret = &self.attachment.credential.secret;
        secret.reject(&self.value);
        let value = secret.current().await.ok().filter(|value| *value != self.value)?;
        Some(Self { value, ..self })
    }

    pub fn attach(&self, head: &mut Parts) -> Result<(), SecretError> {
        let (Attachment { credential, user }, secret) = (self.attachment, &self.value.text[..]);
        let basic = |pair: &[u8]| {
            credential.secret.expect_encoded();
            (AUTHORIZATION, format!("Basic {}", STANDARD.encode(pair)).into_bytes())
        };
        let (name, value) = match (&credential.route.placement, user) {
            (Placement::Basic, _) if secret.contains(&b':') => basic(secret),
            (_, Some(user)) => basic(&[user, &b":"[..], secret].concat()),
            (Placement::Basic, None) => basic(&[super::GIT_USER.as_bytes(), b":", secret].concat()),
            (Placement::Header { name, prefix }, None) => {
                let name = HeaderName::try_from(name).map_err(|_| SecretError::Unsendable)?;
                (name, [prefix.as_bytes(), secret].concat())
            }
            (Placement::Query(name), None) => {
                let own = format!("{name}={}", percent_encode(secret, ESCAPED));
                let mut pairs: Vec<_> =
                    head.uri.query().into_iter().flat_map(|query| query.split('&')).collect();
                let place = pairs.iter().position(|pair| is_parameter(pair, name)).unwrap_or(pairs.len());
                pairs.retain(|pair| !is_parameter(pair, name));
                pairs.insert(place, &own);
                head.uri = with_query(&head.uri, pairs.into_iter()).ok_or(SecretError::Unsendable)?;
                return Ok(());
            }
            (Placement::AsSent, None) => {
                let carrier =
                    |name: &&str| head.headers.get_all(*name).iter().any(|value| credential.is_in(value));
                let name = KEY_HEADERS.into_iter().find(carrier).unwrap_or(KEY_HEADERS[0]);
                let prefix = if name == AUTHORIZATION { "Bearer " } else { "" };
                (HeaderName::from_static(name), [prefix.as_bytes(), secret].concat())
            }
            (Placement::Signature, None) => {
                let signed = self.signing.as_ref().zip(self.value.aws.as_ref()).and_then(
                    |((scope, payload), identity)| {
                        scope.sign(head, payload, secret, identity, SystemTime::now())
                    },
                );
                return signed
                    .ok_or(SecretError::Unsignable("a header is not text, or its target is over 16 KiB"));
            }
        };
        let mut value = HeaderValue::try_from(value).map_err(|_| SecretError::Unsendable)?;
        value.set_sensitive(true);
        head.headers.insert(name, value);
        Ok(())
    }
}
