//! `[approvals]`.

use std::time::Duration;

use super::{Loader, Source, raw};
use crate::LoadError;
use crate::host::after_loopback;

#[derive(Clone, Debug, PartialEq)]
pub struct Approvals {
    /// Whether what no rule covers is asked about, if a file has said.
    pub(super) unmatched: Option<bool>,
    pub timeout: Duration,
    /// Whether a question waits for `box approve` when there is no terminal.
    pub wait: bool,
    pub reviewer: Option<Reviewer>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Reviewer {
    pub kind: ReviewerKind,
    pub timeout: Duration,
    /// The command, or where the endpoint's key comes from, and where that is written.
    pub source: Option<(Source, String)>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ReviewerKind {
    Command,
    Endpoint { url: String, model: String, anthropic: bool },
}

impl Default for Approvals {
    fn default() -> Self {
        Self { unmatched: None, timeout: Duration::from_secs(300), wait: false, reviewer: None }
    }
}

impl Loader<'_> {
    /// Lays a file's table over what the layers above it have said. Their `unmatched = "deny"` stays.
    pub(super) fn approvals(&self, table: &raw::Approvals, above: Approvals) -> Result<Approvals, LoadError> {
        let unmatched = self.choice(&table.unmatched, &["deny", "ask"], &[])? == "ask";
        Ok(Approvals {
            unmatched: table
                .unmatched
                .as_ref()
                .map(|_| unmatched && above.unmatched != Some(false))
                .or(above.unmatched),
            timeout: table.timeout.as_ref().map_or(Ok(above.timeout), |text| self.duration(text))?,
            wait: table.wait.unwrap_or(above.wait),
            reviewer: table.reviewer.as_ref().map(|own| self.reviewer(own)).transpose()?.or(above.reviewer),
        })
    }

    fn reviewer(&self, table: &toml::Spanned<raw::Reviewer>) -> Result<Reviewer, LoadError> {
        let raw::Reviewer { command, url, model, api, secret, timeout } = table.get_ref();
        let timeout = timeout.as_ref().map_or(Ok(Duration::from_secs(30)), |text| self.duration(text))?;
        let place = self.file.place(table.span().start);
        let is_command =
            !command.is_empty() && url.is_none() && model.is_none() && api.is_none() && secret.is_none();
        let Some((url, model)) = url.as_ref().zip(model.clone()).filter(|_| command.is_empty()) else {
            self.require(
                table,
                is_command,
                "a reviewer is a command or an endpoint",
                "give it `command`, or else `url` and `model`",
            )?;
            return Ok(Reviewer {
                kind: ReviewerKind::Command,
                timeout,
                source: Some((self.outside_command(command.clone()), place)),
            });
        };
        let address = url.get_ref().trim_end_matches('/');
        let rest = address.strip_prefix("http://").unwrap_or_default();
        let is_local = rest.split('/').next().and_then(after_loopback).is_some();
        self.require(
            url,
            (address.starts_with("https://") || is_local) && !address.contains('@'),
            "its answers could be forged on the way",
            "use https://, or http://localhost, with no login",
        )?;
        let usual = if address.ends_with("/messages") || address.contains("//api.anthropic.com") {
            ["anthropic", "openai"]
        } else {
            ["openai", "anthropic"]
        };
        let anthropic = self.choice(api, &usual, &[])? == "anthropic";
        let end = if anthropic { "/messages" } else { "/chat/completions" };
        let url = match address.matches('/').count() {
            _ if address.contains(end) => address.into(),
            2 => format!("{address}/v1{end}"),
            _ => format!("{address}{end}"),
        };
        let source = secret.as_ref().map(|secret| self.secret_source(&secret.reference)).transpose()?;
        self.require(
            table,
            !matches!(source, Some(Source::Aws { .. })),
            "AWS keys are not one value",
            "use an API key",
        )?;
        Ok(Reviewer {
            kind: ReviewerKind::Endpoint { url, model, anthropic },
            timeout,
            source: source.map(|source| (source, place)),
        })
    }
}
