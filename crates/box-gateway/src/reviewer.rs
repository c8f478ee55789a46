//! Puts a question to `approvals.reviewer`, from outside every sandbox.

use box_core::LoadError;
use box_core::approvals::{INSTRUCTIONS, Reviewer};
use box_core::config::{self, Caller, ReviewerKind, Source};
use serde_json::{Value as Json, json};
use tokio::runtime::Handle;

use crate::credentials::Secrets;
use crate::upstream::{Endpoint, Failure};

struct Model {
    endpoint: Endpoint,
    name: String,
    anthropic: bool,
}

/// `hidden` are the variables that hold the run's secrets.
pub fn reviewer(
    settings: &config::Reviewer,
    secrets: &Secrets,
    caller: &Caller,
    hidden: Vec<String>,
    runtime: Handle,
) -> Result<Reviewer, LoadError> {
    let (timeout, runner, censor) = (settings.timeout, secrets.runner(), secrets.censor());
    let ReviewerKind::Endpoint { url, model, anthropic } = &settings.kind else {
        let words =
            if let Some((Source::Command(words), _)) = &settings.source { words.clone() } else { Vec::new() };
        return Ok(Box::new(move |case| {
            let output = runner
                .run(&words, censor(case).as_bytes(), &hidden, timeout)
                .map_err(|error| error.to_string())?;
            Ok(String::from_utf8_lossy(&output).into())
        }));
    };
    let endpoint = Endpoint::new(url, caller)
        .ok_or_else(|| LoadError::about("approvals.reviewer", "`url` is not a URL", "correct it"))?;
    let key = settings.source.as_ref().map(|(source, place)| secrets.keep(source, place)).transpose()?;
    let model = Model { endpoint, name: model.clone(), anthropic: *anthropic };
    Ok(Box::new(move |case| {
        let key = key.as_ref().map(|key| key()).transpose()?;
        let reply = runtime.block_on(async {
            tokio::time::timeout(timeout, model.ask(&censor(case), key.as_deref())).await
        });
        let reply = reply.map_err(|_| "it did not answer in time")?.map_err(|error| error.to_string())?;
        Ok(key.map_or(reply.clone(), |key| reply.replace(&key, "[REDACTED]")))
    }))
}

impl Model {
    async fn ask(&self, case: &str, key: Option<&str>) -> Result<String, Failure> {
        let (case, bearer) =
            (json!({ "role": "user", "content": case }), key.map(|key| format!("Bearer {key}")));
        let mut headers = vec![("content-type", "application/json")];
        let body = if self.anthropic {
            headers.extend(
                key.map(|key| ("x-api-key", key)).into_iter().chain([("anthropic-version", "2023-06-01")]),
            );
            json!({ "model": self.name, "max_tokens": 1024, "system": INSTRUCTIONS, "messages": [case] })
        } else {
            headers.extend(bearer.as_deref().map(|bearer| ("authorization", bearer)));
            json!({ "model": self.name, "messages": [{ "role": "system", "content": INSTRUCTIONS }, case] })
        };
        let (status, reply) = self.endpoint.post(&headers, body.to_string()).await?;
        if !status.is_success() {
            return Err(format!("it answered {status}").into());
        }
        let reply: Json = serde_json::from_slice(&reply)?;
        let text = match self.anthropic {
            true => {
                reply["content"].as_array().into_iter().flatten().find_map(|block| block["text"].as_str())
            }
            false => reply["choices"][0]["message"]["content"].as_str(),
        };
        Ok(text.ok_or("its reply has no text")?.into())
    }
}
