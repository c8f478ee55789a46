//! An agent's exchanges with its maker's token endpoint, whose tokens never reach the sandbox.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use box_core::config::Source;
use box_core::harness::{LoginStore, PLACEHOLDER_MARK};
use box_core::{HttpRequest, Reason, Request, Standing};
use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use hyper::header::{ACCEPT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, HeaderValue};
use hyper::{Response, StatusCode};
use serde_json::{Value as Json, json};

use super::secret::{Secret, SecretError};
use super::tokens::{Fields, REFRESH, Tokens, find};
use crate::forward::Outbound;
use crate::refusal::Refusal;
use crate::reply::Reply;
use crate::upload::Upload;

const MAX_BODY: usize = 64 << 10;

pub(crate) struct TokenRequest {
    secret: Arc<Secret>,
    store: LoginStore,
    home: PathBuf,
    /// The path at which what it brings is renewed.
    renewal: String,
    json: bool,
    fields: Fields,
}

fn answer(status: StatusCode, body: &Json) -> Response<Reply> {
    let (mut response, body) = (Response::new(()), Bytes::from(body.to_string()));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response.headers_mut().insert(CONTENT_LENGTH, body.len().into());
    response.map(|()| body.into())
}

impl TokenRequest {
    /// `None` if the request is for anything else.
    pub async fn read(outbound: &mut Outbound, upload: &mut Upload) -> Result<Option<Self>, Refusal> {
        let Outbound { gateway, head, route, .. } = outbound;
        let found = gateway.credentials.usable().find_map(|credential| {
            let Source::Login { login, store, home } = &credential.route.source else { return None };
            // As leniently as a server might read it.
            let is_endpoint =
                |path: &str| path.to_ascii_lowercase().trim_end_matches('/').ends_with(&login.token_path);
            let path = head.uri.path();
            (login.token_hosts.iter().any(|host| host == route.to.host.as_str())
                && (is_endpoint(path) || box_core::url::aliases(path).iter().any(|own| is_endpoint(own))))
            .then(|| {
                let renewal = login.renewed_at.get(path).map_or(path, String::as_str).to_owned();
                (credential.secret.clone(), store.clone(), home.clone(), renewal)
            })
        });
        let Some((secret, store, home, renewal)) = found else { return Ok(None) };
        let body = upload.whole(MAX_BODY as u64, &gateway.scratch).await?;
        let body = body.ok_or(Refusal::Malformed("a request for a token is over 64 KiB"))?;
        head.headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        let as_json = serde_json::from_slice(&body).ok();
        let as_form =
            || form_urlencoded::parse(&body).map(|(name, value)| (name.into(), value.into())).collect();
        Ok(Some(Self {
            secret,
            store,
            home,
            renewal,
            json: as_json.is_some(),
            fields: as_json.unwrap_or_else(as_form),
        }))
    }

    /// An agent that renews its placeholders gets others, and the server hears nothing.
    pub fn own_answer(&self) -> Option<Response<Reply>> {
        find(&self.fields, REFRESH).filter(|(_, token)| token.contains(PLACEHOLDER_MARK))?;
        Some(match Tokens::load(&self.store) {
            Ok(tokens) => answer(StatusCode::OK, &tokens.masked()),
            Err(cause) => answer(
                StatusCode::BAD_REQUEST,
                &json!({ "error": "invalid_grant", "error_description": cause.to_string() }),
            ),
        })
    }

    /// Keeps the tokens of a reply, if a person has agreed to this login.
    pub async fn keep(
        self,
        outbound: &Outbound,
        response: Response<Reply>,
    ) -> Result<Response<Reply>, Refusal> {
        let (head, body) = response.into_parts();
        let body = Limited::new(body, MAX_BODY).collect().await.ok().map(|whole| whole.to_bytes());
        let body = body.ok_or(Refusal::BadReply("a reply with tokens is cut off, or over 64 KiB"))?;
        let (to, path) = (&outbound.route.to, outbound.head.uri.path());
        let url = format!("{}{}", to.host.https_origin(to.port), self.renewal);
        let tokens = serde_json::from_slice(&body)
            .ok()
            .and_then(|reply| Tokens::new(url, self.json, self.fields, reply));
        let tokens = match tokens {
            Some(tokens) => tokens,
            None if head.status.is_success() && !body.is_empty() => {
                return Err(Refusal::BadReply(
                    "it could hold a token, and is not in a form that the box can keep",
                ));
            }
            None => return Ok(Response::from_parts(head, body.into())),
        };
        if !self.secret.expects_login.swap(false, SeqCst) {
            let described = HttpRequest {
                host: &to.host,
                port: to.port,
                method: "POST",
                path,
                query: "",
                body_bytes: 0,
                intercepted: true,
            };
            let question = Reason::new(
                "login",
                "The agent has logged in. If that was you, the login is kept for all your boxes.",
            );
            let request =
                Request::http(&described).with_standing(Standing::Granted("login")).with_question(question);
            let answers = outbound.gateway.actor.answers_to(&request);
            outbound
                .gateway
                .decide(request.with_answers(answers.as_ref()), to)
                .await
                .map_err(Refusal::Request)?
                .release();
        }
        let Self { store, home, .. } = self;
        let save = move || {
            store
                .lock()
                .and_then(|_lock| tokens.save(&store).and_then(|()| store.expect_files(&home)))
                .map(|()| tokens)
        };
        let saved = tokio::task::spawn_blocking(save).await.map_err(|_| Refusal::Stopping)?;
        let tokens = saved.map_err(|error| SecretError::Login(format!("it could not be kept: {error}")))?;
        self.secret.outdate();
        Ok(answer(head.status, &tokens.masked()))
    }
}
