"""OTLP's requests and responses, through OpenTelemetry's own encoder and messages.

The SDK's tracer and instruments are not used: they choose ids and times, and their queues drop.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import orjson
from google.protobuf import json_format
from google.protobuf.message import DecodeError
from msgspec import Struct
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.common import trace_encoder
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics_service
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as trace_service
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.metrics.v1 import metrics_pb2
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from flowtape._exporters.otel import semconv
from flowtape._exporters.otel.config import Signal
from flowtape._exporters.otel.metrics import Series
from flowtape._exporters.otel.spans import Span
from flowtape._exporters.otlp import encode_json
from flowtape._recorder import VERSION

_SCOPE = InstrumentationScope(semconv.SCOPE, VERSION)
_UNSET = trace.Status()
_NO_STATE = trace.TraceState()


class ExportResponse(Struct, frozen=True):
    """What a server said of a request that it took. It does not say which items it rejected."""

    rejected: int = 0
    message: str = ""


def encode_spans(spans: Sequence[Span], resource: Mapping[str, str], as_json: bool) -> bytes:
    if as_json:
        return encode_json.encode_spans(spans, resource)
    shared = Resource(resource)
    request = trace_encoder.encode_spans([_readable(span, shared) for span in spans])
    return request.SerializeToString()


def encode_metrics(
    points: Iterable[Series],
    resource: Mapping[str, str],
    times: tuple[int, int],
    *,
    delta: bool,
    as_json: bool,
) -> bytes:
    request = metrics_service.ExportMetricsServiceRequest()
    entry = request.resource_metrics.add(resource={"attributes": _pairs(resource.items())})
    scope = entry.scope_metrics.add(scope={"name": semconv.SCOPE, "version": VERSION})
    metrics: dict[str, metrics_pb2.Metric] = {}
    for series in points:
        instrument = series.instrument
        if instrument.name not in metrics:
            metrics[instrument.name] = scope.metrics.add(
                name=instrument.name, unit=instrument.unit, description=instrument.description
            )
        _add_point(metrics[instrument.name], series, times, delta)
    if as_json:
        return orjson.dumps(json_format.MessageToDict(request, use_integers_for_enums=True))
    return request.SerializeToString()


def read_response(signal: Signal, body: bytes, as_json: bool) -> ExportResponse:
    """Read a successful response. Many servers send an empty one, or a word of their own."""
    response: Any = (
        trace_service.ExportTraceServiceResponse()
        if signal == "traces"
        else metrics_service.ExportMetricsServiceResponse()
    )
    with suppress(DecodeError, json_format.ParseError, UnicodeDecodeError, RecursionError):
        if as_json:
            json_format.Parse(body, response, ignore_unknown_fields=True)
        else:
            response.ParseFromString(body)
    partial = response.partial_success
    rejected = partial.rejected_spans if signal == "traces" else partial.rejected_data_points
    return ExportResponse(max(rejected, 0), partial.error_message)


def _context(trace_id: bytes, span_id: bytes, remote: bool = False) -> trace.SpanContext:
    ids = int.from_bytes(trace_id), int.from_bytes(span_id)
    return trace.SpanContext(*ids, is_remote=remote, trace_state=_NO_STATE)


def _readable(span: Span, resource: Resource) -> ReadableSpan:
    failed = semconv.ERROR_TYPE in span.attributes
    # Only an attempt's span can have its parent in another process.
    is_root = span.attributes.get(semconv.OPERATION) == semconv.INVOKE_WORKFLOW
    return ReadableSpan(
        name=span.name,
        context=_context(span.trace, span.id),
        parent=_context(span.trace, span.parent, is_root) if span.parent else None,
        resource=resource,
        attributes=span.attributes,
        events=[Event(event.name, event.attributes, event.at * 1000) for event in span.events],
        links=[trace.Link(_context(*span.link))] if span.link else (),
        kind=trace.SpanKind.CLIENT if span.client else trace.SpanKind.INTERNAL,
        status=trace.Status(trace.StatusCode.ERROR, span.message) if failed else _UNSET,
        start_time=span.start * 1000,
        end_time=span.end * 1000,
        instrumentation_scope=_SCOPE,
    )


def _add_point(
    metric: metrics_pb2.Metric, series: Series, times: tuple[int, int], delta: bool
) -> None:
    point: dict[str, Any] = {
        "attributes": _pairs(series.labels),
        "start_time_unix_nano": times[0] * 1000,
        "time_unix_nano": times[1] * 1000,
    }
    if bounds := series.instrument.bounds:
        count, total, *buckets = series.values
        point |= {"count": count, "sum": total, "bucket_counts": buckets, "explicit_bounds": bounds}
    else:
        metric.sum.is_monotonic = True
        point["as_int" if isinstance(series.values[0], int) else "as_double"] = series.values[0]
    data = metric.histogram if bounds else metric.sum
    data.data_points.add(**point)
    data.aggregation_temporality = (
        metrics_pb2.AGGREGATION_TEMPORALITY_DELTA
        if delta
        else metrics_pb2.AGGREGATION_TEMPORALITY_CUMULATIVE
    )


def _pairs(attributes: Iterable[tuple[str, str | bool]]) -> list[KeyValue]:
    return [KeyValue(key=key, value=_value(value)) for key, value in attributes]


def _value(value: str | bool) -> AnyValue:
    return AnyValue(bool_value=value) if isinstance(value, bool) else AnyValue(string_value=value)
