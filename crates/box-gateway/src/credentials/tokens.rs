//! A login's tokens: as they are kept, as the agent is shown them, and their renewal, which only the box does.

use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use box_core::config::Caller;
use box_core::harness::{LoginStore, PLACEHOLDER_MARK};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json};

use super::placeholder;
use super::secret::{SecretError, expiry_of_jwt};
use crate::upstream::{Endpoint, Failure};

const FORMAT: u32 = 1;
const PATIENCE: Duration = Duration::from_secs(30);
/// How long before its expiry a token is renewed, if it lives at least twice as long.
const MARGIN: u64 = 120;
/// How long the agent is told that a placeholder lasts.
const YEAR: u64 = 365 * 86_400;

// OAuth's spelling, and AWS's.
const ACCESS: [&str; 2] = ["access_token", "accessToken"];
pub(super) const REFRESH: [&str; 2] = ["refresh_token", "refreshToken"];
const LIFETIME: [&str; 2] = ["expires_in", "expiresIn"];
const CLIENT: [&str; 4] = ["client_id", "client_secret", "clientId", "clientSecret"];

pub(super) type Fields = Map<String, Json>;

/// It has no `Debug`, so that no message can show it.
#[derive(Serialize, Deserialize)]
pub(super) struct Tokens {
    v: u32,
    url: String,
    /// Whether the agent has asked in JSON, and not in a form.
    json: bool,
    client: Fields,
    reply: Fields,
    /// In Unix time.
    renew_at: Option<u64>,
}

pub(super) fn find<'a>(fields: &'a Fields, names: [&'a str; 2]) -> Option<(&'a str, &'a str)> {
    names.into_iter().find_map(|name| Some((name, fields.get(name)?.as_str()?)))
}

fn seconds(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs()
}

/// Agents read a JWT's claims, which are no secret without its signature.
fn disguise(token: &str) -> String {
    let as_jwt = || {
        let [head, claims, _] = token.split('.').collect::<Vec<_>>()[..] else { return None };
        let mut claims: Fields = serde_json::from_slice(&URL_SAFE_NO_PAD.decode(claims).ok()?).ok()?;
        claims.insert("exp".into(), (seconds(SystemTime::now()) + YEAR).into());
        Some(format!("{head}.{}.{PLACEHOLDER_MARK}", URL_SAFE_NO_PAD.encode(Json::from(claims).to_string())))
    };
    as_jwt().unwrap_or_else(|| placeholder::resembling(token) + PLACEHOLDER_MARK)
}

fn mask(fields: &mut Fields) {
    for (name, value) in fields {
        let lower = name.to_ascii_lowercase();
        match value {
            _ if LIFETIME.contains(&&**name) => *value = YEAR.into(),
            Json::String(text) if ["token", "secret", "key"].iter().any(|end| lower.ends_with(end)) => {
                *text = disguise(text)
            }
            Json::Object(inner) => mask(inner),
            _ => {}
        }
    }
}

impl Tokens {
    /// `None` if the reply to this request has no token.
    pub fn new(url: String, json: bool, mut request: Fields, reply: Fields) -> Option<Self> {
        request.retain(|name, _| CLIENT.contains(&&**name));
        let mut tokens = Self { v: FORMAT, url, json, client: request, reply: Fields::new(), renew_at: None };
        tokens.take(reply).map(|()| tokens)
    }

    /// A reply without a refresh token leaves the old one in force.
    fn take(&mut self, reply: Fields) -> Option<()> {
        let (now, (_, access)) = (seconds(SystemTime::now()), find(&reply, ACCESS)?);
        let stated = LIFETIME.iter().find_map(|name| reply.get(*name)?.as_u64());
        let left = stated.or_else(|| Some(seconds(expiry_of_jwt(access.as_bytes())?).saturating_sub(now)));
        self.renew_at = left.map(|left| now.saturating_add(left - MARGIN.min(left / 2)));
        self.reply.extend(reply.into_iter().filter(|(_, value)| !value.is_null()));
        Some(())
    }

    pub fn load(store: &LoginStore) -> Result<Self, SecretError> {
        let text =
            std::fs::read(store.tokens()).map_err(|_| SecretError::Login("there is none. Log in".into()))?;
        let tokens = serde_json::from_slice::<Self>(&text).ok().filter(|tokens| tokens.v <= FORMAT);
        tokens.ok_or_else(|| {
            SecretError::Login("its file is damaged or was written by a newer box. Log in again".into())
        })
    }

    /// The store must be locked.
    pub fn save(&self, store: &LoginStore) -> std::io::Result<()> {
        store.save(&serde_json::to_vec(self)?)
    }

    /// The server's reply, with placeholders.
    pub fn masked(mut self) -> Json {
        mask(&mut self.reply);
        self.reply.into()
    }

    fn access(&self) -> &[u8] {
        find(&self.reply, ACCESS).unwrap_or_default().1.as_bytes()
    }

    /// The access token, renewed if it is due or has been `rejected`.
    pub fn current(
        store: &LoginStore,
        rejected: Option<&[u8]>,
        caller: &Caller,
    ) -> Result<Vec<u8>, SecretError> {
        let is_due = |tokens: &Self| {
            find(&tokens.reply, REFRESH).is_some()
                && (rejected == Some(tokens.access())
                    || tokens.renew_at.is_some_and(|time| seconds(SystemTime::now()) >= time))
        };
        let failed = |cause: Failure| SecretError::Login(format!("it could not be renewed: {cause}"));
        let mut tokens = Self::load(store)?;
        if is_due(&tokens) {
            // Another box may have been first.
            let _lock = store.lock().map_err(|error| failed(error.into()))?;
            tokens = Self::load(store)?;
            if is_due(&tokens) {
                tokens.renew(store, caller).map_err(failed)?;
            }
        }
        Ok(tokens.access().into())
    }

    fn renew(&mut self, store: &LoginStore, caller: &Caller) -> Result<(), Failure> {
        let ((name, token), mut fields) =
            (find(&self.reply, REFRESH).ok_or("it has no refresh token")?, self.client.clone());
        // An endpoint that knows no clients does nothing but renew.
        if name == REFRESH[0] || !fields.is_empty() {
            fields.insert(
                if name == REFRESH[0] { "grant_type" } else { "grantType" }.into(),
                "refresh_token".into(),
            );
        }
        fields.insert(name.into(), token.into());
        let pairs = fields.iter().filter_map(|(name, value)| Some((name, value.as_str()?)));
        let (kind, body) = match self.json {
            true => ("application/json", serde_json::to_string(&fields)?),
            false => (
                "application/x-www-form-urlencoded",
                form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish(),
            ),
        };
        let endpoint = Endpoint::new(&self.url, caller).ok_or("its address is damaged")?;
        let headers = [("content-type", kind), ("user-agent", concat!("box/", env!("CARGO_PKG_VERSION")))];
        let post = async { tokio::time::timeout(PATIENCE, endpoint.post(&headers, body)).await };
        let (status, reply) =
            tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(post)??;
        if [400, 401].contains(&status.as_u16()) && memchr::memmem::find(&reply, b"invalid_grant").is_some() {
            std::fs::remove_file(store.tokens())?;
            return Err("it has ended. Log in again".into());
        }
        let taken = serde_json::from_slice(&reply)
            .ok()
            .filter(|_| status.is_success())
            .and_then(|reply| self.take(reply));
        taken.ok_or_else(|| format!("the server answered {status}, with no token"))?;
        Ok(self.save(store)?)
    }
}
