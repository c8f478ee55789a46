//! The lines of a run's records as log records and spans, with Strands Box's attributes.

use box_core::Correlation;
use box_core::policy::Policy;
use jiff::Timestamp;
use opentelemetry_proto::tonic::collector::logs::v1::ExportLogsServiceRequest;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::{ArrayValue, InstrumentationScope, KeyValue, any_value::Value};
use opentelemetry_proto::tonic::logs::v1::{LogRecord, ResourceLogs, ScopeLogs, SeverityNumber};
use opentelemetry_proto::tonic::trace::v1::{ResourceSpans, ScopeSpans, Span, span::SpanKind};
use ring::digest::{SHA256, digest};
use serde::Deserialize;
use serde_json::Value as Json;

use super::batch::{Batch, Origin, any, pair};

const DECISION: &str = "strands.box.policy.decision";

#[derive(Default, Deserialize)]
#[serde(default)]
struct Line {
    time: Timestamp,
    kind: String,
    action: String,
    subject: String,
    verdict: String,
    rule: String,
    reason: Option<String>,
    enforced: Option<bool>,
    request: Option<String>,
    count: Option<i64>,
    source: Option<String>,
    status: Option<i64>,
    limit: Option<String>,
    input: Json,
    #[serde(flatten)]
    correlation: Correlation,
}

/// What has yet to be sent.
pub(super) struct Digest<'a> {
    origin: &'a Origin,
    include: &'a [&'static str],
    decisions: Vec<LogRecord>,
    spans: Vec<Span>,
    controls: Vec<LogRecord>,
}

fn text(text: &str) -> Value {
    Value::StringValue(text.into())
}

fn list<'a>(items: impl IntoIterator<Item = &'a str>) -> Value {
    Value::ArrayValue(ArrayValue { values: items.into_iter().map(text).map(any).collect() })
}

fn attributes<'a>(
    prefix: &'a str,
    all: impl IntoIterator<Item = (&'a str, Option<Value>)>,
) -> impl Iterator<Item = KeyValue> {
    all.into_iter().filter_map(move |(key, value)| Some(pair(format!("{prefix}{key}"), value?)))
}

fn log_record(name: &str, time: Timestamp, refused: bool, attributes: Vec<KeyValue>) -> LogRecord {
    let time = time.as_nanosecond() as u64;
    let (severity, word) =
        if refused { (SeverityNumber::Warn, "WARN") } else { (SeverityNumber::Info, "INFO") };
    LogRecord {
        time_unix_nano: time,
        observed_time_unix_nano: time,
        severity_number: severity.into(),
        severity_text: word.into(),
        event_name: name.into(),
        attributes,
        ..LogRecord::default()
    }
}

/// The trace, the span and whether it is sampled.
fn parent(header: &str) -> Option<(u128, u64, bool)> {
    let [_, trace, span, flags, ..] = header.split('-').collect::<Vec<_>>()[..] else { return None };
    let own = (
        u128::from_str_radix(trace, 16).ok()?,
        u64::from_str_radix(span, 16).ok()?,
        u8::from_str_radix(flags, 16).ok()? & 1 == 1,
    );
    (trace.len() == 32 && span.len() == 16 && own.0 != 0 && own.1 != 0).then_some(own)
}

impl Line {
    fn attributes(&self, policy: &Policy) -> Vec<KeyValue> {
        let (rule, category) =
            (policy.reason_of(&self.rule), self.action.split(':').next().unwrap_or_default());
        // The input of a tool's own action is its arguments, which are not sent.
        let is_tool = self.action.contains("::")
            || !["fs", "net", "http", "websocket", "shell", "mcp"].contains(&category);
        let input = if is_tool { &Json::Null } else { &self.input };
        let field = |name: &str| input[name].as_str();
        let cause = match &*self.rule {
            _ if self.verdict == "permit" => "permitted",
            _ if rule.is_some() => "forbidden",
            "default-deny" | "unmatched" => "no_match",
            "fault" => "internal_fault",
            _ => "enforcement",
        };
        let place = field("host").zip(input["port"].as_i64()).map(|(host, port)| format!("{host}:{port}"));
        let decided = [
            ("action", Some(text(&self.action))),
            ("resource", Some(text(place.as_deref().or(field("program")).unwrap_or(&self.subject)))),
            ("principal", self.source.as_deref().or(field("source")).map(text)),
            ("verdict", Some(text(&self.verdict))),
            ("cause", Some(text(cause))),
            ("reason", self.reason.as_deref().map(text)),
            ("rule", Some(text(&self.rule))),
            ("description", rule.and_then(|own| own.description.as_deref()).map(text)),
            ("category", Some(text(if is_tool { "mcp" } else { category }))),
            ("determining.ids", Some(list(rule.map(|_| &*self.rule)))),
            ("enforced", self.enforced.map(Value::BoolValue)),
            ("repeats", self.count.map(Value::IntValue)),
        ];
        let arguments = input["args"].as_array().map(|args| list(args.iter().filter_map(Json::as_str)));
        let about = [
            ("error.type", (cause == "internal_fault").then(|| text("fault"))),
            ("server.address", field("host").map(text)),
            ("server.port", input["port"].as_i64().map(Value::IntValue)),
            ("http.request.method", field("method").filter(|_| place.is_some()).map(text)),
            ("file.path", (category == "fs").then(|| text(&self.subject))),
            ("process.command", field("program").map(text)),
            ("process.command_args", arguments),
            ("process.working_directory", field("cwd").map(text)),
            ("strands.box.request.id", self.request.as_deref().map(text)),
            ("jsonrpc.request.id", self.correlation.jsonrpc_id.as_deref().map(text)),
        ];
        attributes("strands.box.policy.", decided).chain(attributes("", about)).collect()
    }
}

impl<'a> Digest<'a> {
    pub fn begin(origin: &'a Origin, include: &'a [&'static str]) -> Self {
        let mut this =
            Self { origin, include, decisions: Vec::new(), spans: Vec::new(), controls: Vec::new() };
        let line = Line { time: Timestamp::now(), ..Line::default() };
        ["policy_installed", "box_started"].iter().for_each(|operation| this.control(operation, &line));
        this
    }

    pub fn add(&mut self, written: &[u8], policy: &Policy) {
        let Ok(line) = serde_json::from_slice::<Line>(written) else { return };
        match (&*line.kind, &*line.action) {
            ("decision" | "repeats", _) if self.include.contains(&&*line.verdict) => {
                self.decision(&line, written, policy)
            }
            ("control", "policy:reload") => self.control("policy_installed", &line),
            ("control", action) => self.control(&action.replace(':', "_"), &line),
            ("end", _) => self.control("box_stopped", &line),
            _ => {}
        }
    }

    fn control(&mut self, operation: &str, line: &Line) {
        let refused = line.verdict == "deny";
        let all = [
            ("operation", Some(text(operation))),
            ("outcome", Some(text(if refused { "refused" } else { "ok" }))),
            ("subject", (!line.subject.is_empty()).then(|| text(&line.subject))),
            (
                "reason",
                line.reason
                    .clone()
                    .or(line.limit.as_ref().map(|limit| format!("the limit of {limit}")))
                    .map(Value::StringValue),
            ),
            ("detail", line.status.map(|status| text(&format!("exit status {status}")))),
        ];
        let record = log_record(
            "strands.box.control",
            line.time,
            refused,
            attributes("strands.box.control.", all).collect(),
        );
        self.controls.extend(self.include.contains(&"trace").then_some(record));
    }

    /// Its span is a child of the sender's, if that was named, and otherwise in a trace of the run's.
    fn decision(&mut self, line: &Line, written: &[u8], policy: &Policy) {
        let parent = line.correlation.traceparent.as_deref().and_then(parent);
        let traced = [
            ("parent_span_id", parent.map(|(_, span, _)| text(&format!("{span:016x}")))),
            ("parent_sampled", parent.map(|(.., sampled)| Value::BoolValue(sampled))),
            ("state", parent.and(line.correlation.tracestate.as_deref()).map(text)),
        ];
        let mut all = line.attributes(policy);
        all.extend(attributes("strands.box.trace.", traced));
        let id = |bytes: &[u8], length| digest(&SHA256, bytes).as_ref()[..length].to_vec();
        let record = LogRecord {
            trace_id: parent
                .map_or_else(|| id(self.origin.run.as_bytes(), 16), |(trace, ..)| trace.to_be_bytes().into()),
            span_id: id(written, 8),
            ..log_record(DECISION, line.time, line.verdict == "deny", all)
        };
        self.spans.push(Span {
            trace_id: record.trace_id.clone(),
            span_id: record.span_id.clone(),
            parent_span_id: parent.map(|(_, span, _)| span.to_be_bytes().into()).unwrap_or_default(),
            name: DECISION.into(),
            kind: SpanKind::Internal.into(),
            start_time_unix_nano: record.time_unix_nano,
            end_time_unix_nano: record.time_unix_nano,
            attributes: record.attributes.clone(),
            ..Span::default()
        });
        self.decisions.push(record);
    }

    pub fn take(&mut self) -> Vec<Batch> {
        let scope =
            |name: &str| Some(InstrumentationScope { name: name.into(), ..InstrumentationScope::default() });
        let scope_logs: Vec<_> =
            [("strands-box.policy", &mut self.decisions), ("strands-box.control", &mut self.controls)]
                .into_iter()
                .filter(|(_, records)| !records.is_empty())
                .map(|(name, records)| ScopeLogs {
                    scope: scope(name),
                    log_records: std::mem::take(records),
                    ..ScopeLogs::default()
                })
                .collect();
        let mut batches = Vec::new();
        if !scope_logs.is_empty() {
            let resource_logs = vec![ResourceLogs { scope_logs, ..ResourceLogs::default() }];
            batches.push(Batch::Logs(ExportLogsServiceRequest { resource_logs }));
        }
        if !self.spans.is_empty() {
            let spans = std::mem::take(&mut self.spans);
            let scope_spans =
                vec![ScopeSpans { scope: scope("strands-box.policy"), spans, ..ScopeSpans::default() }];
            let resource_spans = vec![ResourceSpans { scope_spans, ..ResourceSpans::default() }];
            batches.push(Batch::Traces(ExportTraceServiceRequest { resource_spans }));
        }
        batches.iter_mut().for_each(|batch| batch.stamp(self.origin, "box"));
        batches
    }
}
