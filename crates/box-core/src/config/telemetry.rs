//! `[telemetry.*]`, and the variables by which a sandbox finds the box's OTLP receiver.

use std::path::{Component, Path, PathBuf};

use super::{Config, Loader, MAX_TABLE_NAME, Process, Role, Source, raw};
use crate::LoadError;
use crate::host::{TELEMETRY_HOST, after_loopback};
use crate::paths::{Traced, resolve_existing, within};

const WORDS: [&str; 5] = ["deny", "permit", "trace", "logs", "metrics"];

#[derive(Clone, Debug)]
pub struct Sink {
    pub name: String,
    pub target: Target,
    pub include: Vec<&'static str>,
    /// The header, its secret, and where that is written.
    pub secret: Option<(String, Source, String)>,
}

#[derive(Clone, Debug)]
pub enum Target {
    File(PathBuf),
    /// The URL that `/v1/logs` and the like are added to.
    Collector(String),
}

fn variables() -> [(&'static str, String); 3] {
    [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://{TELEMETRY_HOST}")),
        ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", format!("http://{TELEMETRY_HOST}/v1/traces")),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf".into()),
    ]
}

impl Process {
    fn names_receiver(&self) -> bool {
        self.command.iter().any(|word| word.contains(TELEMETRY_HOST))
    }
}

impl Loader<'_> {
    pub(super) fn expand_telemetry(&self, word: &raw::Text) -> Result<String, LoadError> {
        let expand =
            |text: String, (name, value): &(&str, String)| text.replace(&format!("${{{name}}}"), value);
        let text = variables().iter().fold(word.get_ref().clone(), expand);
        let fix = format!("use one of: {}", variables().map(|(name, _)| name).join(", "));
        self.require(word, !text.contains("${OTEL_"), "box has no such telemetry variable", &fix)?;
        Ok(text)
    }

    pub(super) fn sinks(
        &self,
        tables: &raw::Table<raw::Telemetry>,
        box_dir: &Path,
    ) -> Result<Vec<Sink>, LoadError> {
        let sink = |(name, table): (&raw::Text, &raw::Telemetry)| {
            let raw::Telemetry { kind, destination, include, secret } = table;
            let others = ["langfuse", "langsmith", "cloudwatch_logs", "cloudwatch_traces"];
            let target = match self.choice(&Some(kind.clone()), &["file", "otlp"], &others)? {
                "file" => {
                    self.require(
                        kind,
                        secret.is_none(),
                        "a file has no use for a secret",
                        "remove `secret`",
                    )?;
                    self.telemetry_file(destination, box_dir)?
                }
                _ => self.collector(destination, secret.is_some())?,
            };
            Ok(Sink {
                name: self.name(name, MAX_TABLE_NAME)?,
                target,
                include: include.as_ref().map_or(Ok(WORDS.into()), |words| self.included(words))?,
                secret: secret.as_ref().map(|secret| self.header_secret(secret)).transpose()?,
            })
        };
        tables.iter().map(sink).collect()
    }

    fn telemetry_file(&self, text: &raw::Text, box_dir: &Path) -> Result<Target, LoadError> {
        let written = Path::new(text.get_ref());
        let is_whole = (written.is_absolute() || written.starts_with("~"))
            && !written.components().any(|part| part == Component::ParentDir);
        self.require(text, is_whole, "it is not a whole path", "start it with / or ~, and use no `..`")?;
        let (path, private) = (self.path(text.get_ref()), box_dir.join(super::PRIVATE));
        let real = resolve_existing(&path);
        // What is directly in `private/`, or in the folders of the box's own there, is read back.
        let is_apart = real.strip_prefix(&private).is_ok_and(|rest| {
            let own = ["records", "history", "pins", "approvals", "undo", "made"];
            rest.iter().next().is_some_and(|first| {
                !own.iter().any(|own| Path::new(first).file_stem().is_some_and(|stem| stem == *own))
            })
        });
        self.require(
            text,
            is_apart || !within(&real, box_dir),
            "it is among the box's own files",
            "put it outside `box_dir`, or in its private/telemetry/",
        )?;
        Ok(Target::File(path))
    }

    fn collector(&self, text: &raw::Text, has_secret: bool) -> Result<Target, LoadError> {
        let url = text.get_ref().trim_end_matches('/');
        let plain = url.strip_prefix("http://");
        let is_base = (plain.is_some() || url.starts_with("https://")) && !url.contains(['@', '?', '#']);
        if !is_base {
            // No excerpt: the line may hold a password.
            let fix = "write it like \"https://collector.example:4318\", with no login or query";
            return Err(LoadError::about(
                self.file.place(text.span().start),
                "`destination` is not a collector's base URL",
                fix,
            ));
        }
        let is_exposed =
            has_secret && plain.is_some_and(|rest| rest.split('/').next().and_then(after_loopback).is_none());
        self.require(
            text,
            !is_exposed,
            "its secret could be read on the way",
            "use https://, or http://localhost",
        )?;
        Ok(Target::Collector(url.into()))
    }

    fn included(&self, list: &toml::Spanned<Vec<raw::Text>>) -> Result<Vec<&'static str>, LoadError> {
        self.require(
            list,
            !list.get_ref().is_empty(),
            "it includes nothing",
            "remove `include` to have everything",
        )?;
        let mut words = Vec::new();
        for text in list.get_ref() {
            let word = self.choice(&Some(text.clone()), &WORDS, &["mcp_tool_calls"])?;
            self.require(text, !words.contains(&word), "it is listed twice", "keep one of the two")?;
            words.push(word);
        }
        Ok(words)
    }

    fn header_secret(
        &self,
        raw::HeaderSecret { reference, header }: &raw::HeaderSecret,
    ) -> Result<(String, Source, String), LoadError> {
        let source = self.secret_source(&raw::Text::new(
            reference.span(),
            reference.get_ref().replacen("secret://", "env://", 1),
        ))?;
        self.require(
            reference,
            !matches!(source, Source::Aws { .. }),
            "AWS keys are not one value",
            "use a token",
        )?;
        for name in header.iter() {
            let is_token = !name.get_ref().is_empty()
                && name.get_ref().chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
            self.require(name, is_token, "it is not a header's name", "write the name alone")?;
        }
        let header =
            header.as_ref().map_or("authorization".into(), |name| name.get_ref().to_ascii_lowercase());
        Ok((header, source, self.file.place(reference.span().start)))
    }
}

impl Config {
    /// A command that names the receiver has one, even with no table.
    pub(super) fn settle_telemetry(&mut self) {
        if self.telemetry.is_empty() && self.processes().any(Process::names_receiver) {
            let target = Target::File(self.private().join("telemetry/records.jsonl"));
            self.telemetry.push(Sink { name: "default".into(), target, include: WORDS.into(), secret: None });
        }
        for sink in &self.telemetry {
            if let Target::File(path) = &sink.target {
                self.own_files.push(Traced::partial(path));
            }
        }
        let has_own = |name: &String| name.starts_with("OTEL_EXPORTER_OTLP_") && name.ends_with("ENDPOINT");
        if !self.telemetry.is_empty() && !self.agent.env.keys().chain(&self.agent.env_pass).any(has_own) {
            variables()
                .into_iter()
                .for_each(|(name, value)| _ = self.agent.env.entry(name.into()).or_insert(value));
        }
    }

    pub(super) fn may_send_telemetry(&self, role: &Role, process: &Process) -> bool {
        !self.telemetry.is_empty() && (*role == Role::Agent || process.names_receiver())
    }
}
