"""One OTLP request over gRPC, which is the optional `grpc` extra."""

from pathlib import Path
from urllib.parse import urlsplit

import grpc

from flowtape._exporters.otel.config import OtlpEndpoint
from flowtape._exporters.otlp.encode_protobuf import ExportResponse, read_response
from flowtape._exporters.otlp.errors import Cause, Undelivered
from flowtape._recorder.platform.network import is_loopback

_METHODS = {
    "traces": "/opentelemetry.proto.collector.trace.v1.TraceService/Export",
    "metrics": "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export",
}
_CAUSES: dict[grpc.StatusCode, Cause] = {
    grpc.StatusCode.UNAVAILABLE: "unreachable",
    grpc.StatusCode.ABORTED: "busy",
    grpc.StatusCode.CANCELLED: "busy",
    grpc.StatusCode.OUT_OF_RANGE: "busy",
    grpc.StatusCode.DATA_LOSS: "busy",
    grpc.StatusCode.RESOURCE_EXHAUSTED: "busy",
    grpc.StatusCode.INVALID_ARGUMENT: "malformed",
    grpc.StatusCode.UNIMPLEMENTED: "unsupported",
}


class GrpcChannel:
    def __init__(self, endpoint: OtlpEndpoint) -> None:
        self._endpoint = endpoint
        parts = urlsplit(endpoint.url)
        target = parts.netloc.rpartition("@")[2]
        options = [
            ("grpc.enable_http_proxy", int(not is_loopback(endpoint.url))),
            ("grpc.initial_reconnect_backoff_ms", 200),
        ]
        compression = grpc.Compression.Gzip if endpoint.gzip else None
        if parts.scheme == "http":
            self._channel = grpc.insecure_channel(target, options, compression)
        else:
            paths = (endpoint.certificate, endpoint.client_key, endpoint.client_certificate)
            try:
                files = [Path(path).read_bytes() if path else None for path in paths]
            except OSError as error:
                raise Undelivered("refused", f"a certificate cannot be read ({error})") from None
            credentials = grpc.ssl_channel_credentials(*files)
            self._channel = grpc.secure_channel(target, credentials, options, compression)
        self._export: grpc.UnaryUnaryMultiCallable[bytes, bytes] = self._channel.unary_unary(
            _METHODS[endpoint.signal]
        )

    def send(self, body: bytes) -> ExportResponse:
        endpoint = self._endpoint
        try:
            answer = self._export(body, endpoint.timeout, tuple(endpoint.headers.items()))
        except grpc.RpcError as error:
            code, details = error.code(), error.details() or ""
            too_large = code == grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than" in details
            cause = "too_large" if too_large else _CAUSES.get(code, "refused")
            raise Undelivered(cause, f"{code.name} {details}") from None
        return read_response(endpoint.signal, answer, as_json=False)

    def close(self) -> None:
        self._channel.close()
