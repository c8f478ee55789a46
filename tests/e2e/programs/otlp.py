"""OpenTelemetry's own SDK and protobuf definitions. See telemetry.rs."""

import json
import sys


def send():
    from opentelemetry.exporter.otlp.proto.http import Compression
    from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor

    resource = Resource.create({"service.name": "my-agent", "strands.box.source": "box"})
    traces = TracerProvider(resource=resource)
    traces.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter(compression=Compression.Gzip)))
    traces.get_tracer("agent").start_span("think").end()
    metrics = MeterProvider([PeriodicExportingMetricReader(OTLPMetricExporter())], resource=resource)
    metrics.get_meter("agent").create_counter("tokens").add(7)


def flat(attributes):
    def plain(value):
        own = getattr(value, value.WhichOneof("value"))
        return [plain(item) for item in own.values] if value.HasField("array_value") else own

    return {pair.key: plain(pair.value) for pair in attributes}


def exports(line):
    """A line is a signal and its protobuf in hex, or OTLP's JSON, whose ids are in hex and not base64."""
    import base64

    from google.protobuf.json_format import ParseDict  # type: ignore[import]
    from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest as Logs
    from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest as Metrics
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest as Traces

    def with_ids(members):
        ids = members.keys() & {"traceId", "spanId", "parentSpanId"}
        return members | {name: base64.b64encode(bytes.fromhex(members[name])).decode() for name in ids}

    if line.startswith("{"):
        members = json.loads(line, object_hook=with_ids)
        kind = {"resourceLogs": Logs, "resourceSpans": Traces, "resourceMetrics": Metrics}[next(iter(members))]
        return ParseDict(members, kind())
    path, body = line.split()
    return {"/v1/logs": Logs, "/v1/traces": Traces, "/v1/metrics": Metrics}[path].FromString(bytes.fromhex(body))


def decode():
    """Prints each record, span and metric with its resource's attributes."""
    for line in sys.stdin:
        request = exports(line)
        field, groups = request.ListFields()[0]
        signal = field.name.removeprefix("resource_")
        for group in groups:
            for scope in getattr(group, f"scope_{signal}"):
                for item in getattr(scope, {"logs": "log_records"}.get(signal, signal)):
                    own = {"signal": signal, "name": item.event_name if signal == "logs" else item.name}
                    if signal != "metrics":
                        own |= flat(item.attributes) | {"trace": item.trace_id.hex()}
                    print(json.dumps(flat(group.resource.attributes) | own))


globals()[sys.argv[1]]()
