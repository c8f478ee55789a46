//! One secret: read from its source, and read again when it has expired.

use std::collections::VecDeque;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use box_core::SourceFile;
use box_core::config::{Caller, CommandError, Source, Untrusted};
use parking_lot::Mutex;
use percent_encoding::percent_encode;
use serde_json::Value as Json;

use super::redact::{Spellings, in_base64};
use super::tokens::Tokens;
use super::{ESCAPED, aws, command};

/// For what a command prints, if it does not say when that expires.
const DEFAULT_TTL: Duration = Duration::from_secs(300);
/// A file is read again after this, and a source is never asked more often.
pub(super) const BRIEFLY: Duration = Duration::from_secs(1);
/// How long before its expiry a secret is renewed, if it lives at least twice as long.
const MARGIN: Duration = Duration::from_secs(60);
/// A former value may still be valid, so this many are still redacted.
const MAX_FORMER: usize = 8;

/// None of these holds any part of a secret or of a command's output.
#[derive(Clone, Debug, thiserror::Error)]
pub enum SecretError {
    #[error("{0} is not set, or is blank")]
    Unset(String),
    #[error("the secret is blank")]
    Blank,
    #[error("the secret holds a character that a header cannot, or more than one line")]
    Unsendable,
    #[error("the secret's file cannot be used: {0}")]
    File(String),
    #[error("the secret's command cannot be run: {0}")]
    Command(Arc<CommandError>),
    #[error("the secret's command failed ({0}). Run it yourself to see why")]
    Failed(String),
    #[error("the secret's command printed JSON with no {0}")]
    Incomplete(&'static str),
    #[error("the login cannot be used: {0}")]
    Login(String),
    #[error("there is no AWS profile `{0}`")]
    NoProfile(String),
    #[error("the request cannot be signed: {0}")]
    Unsignable(&'static str),
}

/// It has no `Debug`, so that no message can show it.
#[derive(PartialEq)]
pub(super) struct Value {
    pub text: Vec<u8>,
    pub aws: Option<aws::Identity>,
}

/// What a source gave, and when that expires if it says.
pub(super) type Fetched = (Value, Option<SystemTime>);

/// What a source is read with.
pub(super) struct Surroundings {
    pub caller: Caller,
    pub untrusted: Untrusted,
}

pub(super) struct Secret {
    pub source: Source,
    ttl: Option<Duration>,
    surroundings: Arc<Surroundings>,
    state: Mutex<State>,
    /// So that requests which find it expired together ask its source once.
    fetching: Mutex<()>,
    /// Whether a person has just agreed to open its login page.
    pub expects_login: AtomicBool,
}

#[derive(Default)]
struct State {
    latest: Option<Latest>,
    /// The newest first.
    known: VecDeque<Arc<Value>>,
    /// The value that a server has last rejected.
    rejected: Option<Arc<Value>>,
    /// Whether it has been sent in Base64.
    encoded: bool,
    spellings: Spellings,
}

struct Latest {
    value: Result<Arc<Value>, SecretError>,
    /// By the wall clock, which goes on while the machine sleeps.
    fetched: SystemTime,
    lifetime: Duration,
}

impl Latest {
    fn is_younger_than(&self, age: Duration) -> bool {
        age == Duration::MAX || self.fetched.elapsed().is_ok_and(|elapsed| elapsed < age)
    }
}

impl Secret {
    pub fn new(source: Source, ttl: Option<Duration>, surroundings: Arc<Surroundings>) -> Self {
        Self {
            source,
            ttl,
            surroundings,
            state: Mutex::default(),
            fetching: Mutex::default(),
            expects_login: false.into(),
        }
    }

    fn cached(&self) -> Option<Result<Arc<Value>, SecretError>> {
        let state = self.state.lock();
        state
            .latest
            .as_ref()
            .filter(|latest| latest.is_younger_than(latest.lifetime))
            .map(|latest| latest.value.clone())
    }

    /// It blocks while a command runs.
    pub fn load(&self) -> Result<Arc<Value>, SecretError> {
        let _fetching = self.fetching.lock();
        self.cached().unwrap_or_else(|| {
            let result = self.fetch();
            let fetched = SystemTime::now();
            let lifetime = match (&result, &self.source) {
                (Ok(_), Source::Variable(_)) => Duration::MAX,
                (Err(_), _) | (_, Source::File(_) | Source::Login { .. }) => BRIEFLY,
                (Ok((_, Some(expiry))), _) => {
                    let left = expiry.duration_since(fetched).unwrap_or_default();
                    (left - MARGIN.min(left / 2)).min(self.ttl.unwrap_or(Duration::MAX))
                }
                (Ok((_, None)), _) => self.ttl.unwrap_or(DEFAULT_TTL),
            };
            let value = result.map(|(value, _)| Arc::new(value));
            let mut state = self.state.lock();
            if let Some(new) = value.as_ref().ok().filter(|new| !state.known.contains(new)) {
                state.known.push_front(new.clone());
                state.known.truncate(MAX_FORMER + 1);
                state.respell();
            }
            state.latest = Some(Latest { value: value.clone(), fetched, lifetime });
            value
        })
    }

    pub async fn current(self: &Arc<Self>) -> Result<Arc<Value>, SecretError> {
        if let Some(cached) = self.cached() {
            return cached;
        }
        let this = self.clone();
        tokio::task::spawn_blocking(move || this.load())
            .await
            .expect("the runtime lives as long as the process")
    }

    /// A server has rejected this value. After the first time, its source is asked at most once a second.
    pub fn reject(&self, value: &Arc<Value>) {
        let rejected = |latest: &mut Latest| latest.value.as_ref().is_ok_and(|own| Arc::ptr_eq(own, value));
        let mut state = self.state.lock();
        let first = state.rejected.replace(value.clone()).is_none();
        if let Some(latest) = state.latest.as_mut().filter(|latest| latest.lifetime != Duration::MAX)
            && rejected(latest)
        {
            latest.lifetime = if first { Duration::ZERO } else { latest.lifetime.min(BRIEFLY) };
        }
    }

    pub fn outdate(&self) {
        self.state.lock().latest = None;
    }

    /// The latest value that it has had, without asking its source.
    pub fn known(&self) -> Option<Arc<Value>> {
        self.state.lock().known.front().cloned()
    }

    pub fn spellings(&self) -> Spellings {
        self.state.lock().spellings.clone()
    }

    /// Call it before the secret is sent in Base64.
    pub fn expect_encoded(&self) {
        let mut state = self.state.lock();
        if !std::mem::replace(&mut state.encoded, true) {
            state.respell();
        }
    }

    fn fetch(&self) -> Result<Fetched, SecretError> {
        let (text, expiry) = match &self.source {
            Source::Variable(name) => {
                let text = self.surroundings.caller.var(name).unwrap_or_default().as_bytes().trim_ascii();
                (
                    Some(text.to_vec())
                        .filter(|text| !text.is_empty())
                        .ok_or_else(|| SecretError::Unset(name.clone()))?,
                    None,
                )
            }
            Source::File(path) => (read(path)?.into(), None),
            Source::Command(words) => parse(command::run(words, &self.surroundings)?)?,
            Source::Login { store, .. } => {
                let rejected = self.state.lock().rejected.clone();
                (
                    Tokens::current(
                        store,
                        rejected.as_ref().map(|own| &own.text[..]),
                        &self.surroundings.caller,
                    )?,
                    None,
                )
            }
            Source::Aws { profile, credentials, config } => {
                return aws::fetch(profile.as_deref(), credentials, config, &self.surroundings);
            }
        };
        match text.trim_ascii() {
            [] => Err(SecretError::Blank),
            text if text.iter().any(u8::is_ascii_control) => Err(SecretError::Unsendable),
            text => Ok((Value { text: text.to_vec(), aws: None }, expiry.or_else(|| expiry_of_jwt(text)))),
        }
    }
}

impl State {
    fn respell(&mut self) {
        let mut texts = Vec::new();
        for value in &self.known {
            // A signing key is never sent, so no server could echo it.
            let sent = value
                .aws
                .as_ref()
                .map_or(Some(&value.text[..]), |aws| aws.token.as_deref().map(str::as_bytes));
            let Some(sent) = sent else { continue };
            let password =
                sent.splitn(2, |&byte| byte == b':').nth(1).filter(|own| self.encoded && own.len() >= 4);
            for text in [Some(sent), password].into_iter().flatten() {
                let in_json = text.split(|&byte| byte == b'/').collect::<Vec<_>>().join(&b"\\/"[..]);
                texts.extend([text.to_vec(), percent_encode(text, ESCAPED).to_string().into(), in_json]);
            }
            if self.encoded {
                texts.extend(in_base64(sent).chain([STANDARD.encode(sent).into_bytes()]));
            }
        }
        self.spellings = Spellings::new(texts);
    }
}

pub(super) fn read(path: &std::path::Path) -> Result<String, SecretError> {
    SourceFile::read(path).map(|file| file.text).map_err(|error| SecretError::File(error.cause().into()))
}

/// A command prints the secret alone, or a JSON object that may also say when it expires.
fn parse(output: Vec<u8>) -> Result<(Vec<u8>, Option<SystemTime>), SecretError> {
    let Ok(json @ Json::Object(_)) = serde_json::from_slice(&output) else { return Ok((output, None)) };
    let token = ["access_token", "accessToken", "token"].iter().find_map(|key| json[key].as_str());
    let token = token.ok_or(SecretError::Incomplete("`token` or `access_token`"))?;
    let relative = seconds(&json["expires_in"]).and_then(|left| SystemTime::now().checked_add(left));
    Ok((
        token.into(),
        relative
            .or_else(|| ["expires_at", "expires_on", "expiry"].iter().find_map(|key| instant(&json[key]))),
    ))
}

fn seconds(json: &Json) -> Option<Duration> {
    Duration::try_from_secs_f64(json.as_f64().or_else(|| json.as_str()?.parse().ok())?).ok()
}

/// From Unix time or RFC 3339.
pub(super) fn instant(json: &Json) -> Option<SystemTime> {
    let written = || json.as_str()?.parse::<jiff::Timestamp>().ok().map(SystemTime::from);
    seconds(json).and_then(|since| SystemTime::UNIX_EPOCH.checked_add(since)).or_else(written)
}

pub(super) fn expiry_of_jwt(token: &[u8]) -> Option<SystemTime> {
    let claims = URL_SAFE_NO_PAD.decode(token.split(|&byte| byte == b'.').nth(1)?).ok()?;
    instant(&serde_json::from_slice::<Json>(&claims).ok()?["exp"])
}
