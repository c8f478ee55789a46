//! An OTLP export request of any signal, and the resource that says whose it is.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use box_core::text::sha256_hex;
use opentelemetry_proto::tonic::collector::logs::v1::ExportLogsServiceRequest;
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::{AnyValue, KeyValue, any_value::Value};
use opentelemetry_proto::tonic::resource::v1::Resource;
use prost::Message;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::upstream::Failure;

/// In the order of [`Batch`]'s variants.
pub(super) const PATHS: [&str; 3] = ["/v1/logs", "/v1/traces", "/v1/metrics"];

#[derive(Serialize)]
#[serde(untagged)]
pub(super) enum Batch {
    Logs(ExportLogsServiceRequest),
    Traces(ExportTraceServiceRequest),
    Metrics(ExportMetricsServiceRequest),
}

/// One that is ready for a sink.
pub(super) struct Parcel {
    /// In [`PATHS`].
    pub signal: usize,
    pub bytes: bytes::Bytes,
}

pub(super) struct Origin {
    name: String,
    pub run: String,
}

pub(super) fn any(value: Value) -> AnyValue {
    AnyValue { value: Some(value) }
}

pub(super) fn pair(key: impl Into<String>, value: Value) -> KeyValue {
    KeyValue { key: key.into(), value: Some(any(value)), ..KeyValue::default() }
}

impl Origin {
    pub fn new(box_dir: &Path, run: &str) -> Self {
        Self { name: format!("box-{}", &sha256_hex(box_dir.as_os_str().as_bytes())[..16]), run: run.into() }
    }
}

impl Batch {
    /// `signal` is in [`PATHS`].
    pub fn decode(signal: usize, bytes: &[u8], is_json: bool) -> Result<Self, Failure> {
        fn read<T: Message + Default + DeserializeOwned>(bytes: &[u8], is_json: bool) -> Result<T, Failure> {
            Ok(if is_json { serde_json::from_slice(bytes)? } else { T::decode(bytes)? })
        }
        match signal {
            0 => read(bytes, is_json).map(Self::Logs),
            1 => read(bytes, is_json).map(Self::Traces),
            _ => read(bytes, is_json).map(Self::Metrics),
        }
    }

    /// A line of JSON for a file, and protobuf for a collector.
    pub fn pack(&self, as_line: bool) -> Parcel {
        let (signal, encode): (_, &dyn Fn() -> Vec<u8>) = match self {
            Self::Logs(own) => (0, &|| own.encode_to_vec()),
            Self::Traces(own) => (1, &|| own.encode_to_vec()),
            Self::Metrics(own) => (2, &|| own.encode_to_vec()),
        };
        let line = || (serde_json::to_string(self).unwrap_or_default() + "\n").into_bytes();
        Parcel { signal, bytes: if as_line { line() } else { encode() }.into() }
    }

    pub fn resources(&mut self) -> Vec<&mut Option<Resource>> {
        match self {
            Self::Logs(own) => own.resource_logs.iter_mut().map(|own| &mut own.resource).collect(),
            Self::Traces(own) => own.resource_spans.iter_mut().map(|own| &mut own.resource).collect(),
            Self::Metrics(own) => own.resource_metrics.iter_mut().map(|own| &mut own.resource).collect(),
        }
    }

    /// Whatever it claimed before, so that an agent cannot pass its own records off as the box's.
    pub fn stamp(&mut self, origin: &Origin, source: &str) {
        for resource in self.resources() {
            let attributes = &mut resource.get_or_insert_default().attributes;
            attributes.retain(|own| !own.key.starts_with("strands.box."));
            let service = attributes
                .iter()
                .all(|own| own.key != "service.name")
                .then_some(("service.name", "strands-box"));
            let ours = [
                ("strands.box.name", &*origin.name),
                ("strands.box.source", source),
                ("strands.box.run.id", &origin.run),
            ];
            attributes.extend(
                service.into_iter().chain(ours).map(|(key, text)| pair(key, Value::StringValue(text.into()))),
            );
        }
    }
}
