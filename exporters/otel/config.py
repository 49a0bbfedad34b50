"""What is sent where: flags, then the standard OTEL_* variables, then a config file's table.

Nothing is sent unless one of them names a destination. No message repeats a header or a whole URL.
"""

import os
import re
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import unquote, urlsplit, urlunsplit

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from flowtape._exporters.otel import semconv
from flowtape._recorder.errors import InputError
from flowtape._recorder.redaction import secrets_in_environment, without_secrets
from flowtape._recorder.values import well_formed

Signal = Literal["traces", "metrics"]

PROTOCOLS = ("http/protobuf", "http/json", "grpc")
CAPTURE_VARIABLES = (
    "OTEL_INSTRUMENTATION_GENAI_CAPTURE_CONTENT",
    "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT",
)
# Claude Code's own limit for a piece of content.
CONTENT_LENGTH = 60_000
_COUNT_VARIABLE = re.compile(
    r"OTEL_(BSP_MAX_EXPORT_BATCH_SIZE|(SPAN_)?ATTRIBUTE_VALUE_LENGTH_LIMIT)"
)
_TIME_VARIABLE = re.compile(
    r"OTEL_(BSP_SCHEDULE_DELAY|METRIC_EXPORT_INTERVAL|EXPORTER_OTLP_(TRACES_|METRICS_)?TIMEOUT)"
)


class TelemetrySection(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """`[telemetry]` in the user's config file."""

    endpoint: str = ""
    traces_endpoint: str = ""
    metrics_endpoint: str = ""
    protocol: str = ""
    headers: dict[str, str] = {}
    compression: str = ""
    certificate: str = ""
    client_certificate: str = ""
    client_key: str = ""
    timeout: Annotated[float, Meta(gt=0, le=3600)] = 10
    file: str = ""
    traces: bool = True
    metrics: bool = True
    histograms: bool = False
    temporality: Literal["cumulative", "delta"] = "cumulative"
    content: bool = False
    user: bool = False
    project: bool = False
    service_name: str = ""
    resource_attributes: dict[str, str] = {}


class OtlpEndpoint(Struct, frozen=True, kw_only=True):
    """Where one signal goes."""

    signal: Signal
    url: str
    # Whether the URL was made from a base URL, whose server need not take this signal.
    implied: bool
    protocol: str
    headers: dict[str, str]
    gzip: bool
    timeout: float
    certificate: str
    client_certificate: str
    client_key: str

    def __repr__(self) -> str:
        return f"OtlpEndpoint({self.address})"

    @property
    def address(self) -> str:
        return without_secrets(self.url)


class SignalOptions(Struct, frozen=True, kw_only=True):
    """What spans and metrics say."""

    resource: dict[str, str] = {}
    content: bool = False
    content_length: int = CONTENT_LENGTH
    user: bool = False
    project: bool = False
    # The newest conventions, which fewer backends read.
    latest: bool = False
    histograms: bool = False
    delta: bool = False
    # What to hide in any text, besides what has the shape of a secret.
    secrets: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"SignalOptions(content={self.content})"


class ExportConfig(Struct, frozen=True, kw_only=True):
    endpoints: list[OtlpEndpoint]
    file: str | None
    options: SignalOptions
    batch_size: int
    # Seconds between live sends.
    span_interval: float
    metric_interval: float
    # About variables that were ignored.
    warnings: list[str] = []

    @property
    def traced(self) -> bool:
        return bool(self.file) or any(each.signal == "traces" for each in self.endpoints)


def is_disabled(environment: Mapping[str, str]) -> bool:
    return environment.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"


def export_config(
    otlp: str | None, otlp_file: str | None, environment: Mapping[str, str], section: Any
) -> ExportConfig:
    """Return the config, which may have no destination. `section` is the config file's table."""
    table = _table(section)
    variables = {
        name: value.strip().encode(errors="replace").decode()
        for name, value in environment.items()
        if name.startswith("OTEL_") and value.strip()
    }
    signals: tuple[Signal, ...] = ("traces", "metrics")
    endpoints = (_endpoint(signal, otlp, variables, table) for signal in signals)
    file = otlp_file or table.file
    secrets = tuple(map(well_formed, secrets_in_environment(environment)))
    return ExportConfig(
        endpoints=[endpoint for endpoint in endpoints if endpoint],
        file=_absolute(file) if file else None,
        options=replace(_options(variables, environment, table), secrets=secrets),
        batch_size=int(_first_number(variables, "OTEL_BSP_MAX_EXPORT_BATCH_SIZE")) or 512,
        span_interval=_first_number(variables, "OTEL_BSP_SCHEDULE_DELAY") or 1,
        metric_interval=_first_number(variables, "OTEL_METRIC_EXPORT_INTERVAL") or 60,
        warnings=_unreadable_numbers(variables),
    )


def _table(section: Any) -> TelemetrySection:
    if isinstance(section, dict):
        section = {name.replace("-", "_"): value for name, value in section.items()}
    try:
        return msgspec.convert(section, TelemetrySection)
    except msgspec.ValidationError as error:
        problem = str(error).replace("`", "").replace("$.", "")
        raise InputError(
            f"The [telemetry] table of flowtape.toml is unusable: {problem}."
            f" It takes {', '.join(TelemetrySection.__struct_fields__)}."
        ) from None


def _options(
    variables: Mapping[str, str], environment: Mapping[str, str], table: TelemetrySection
) -> SignalOptions:
    resource = table.resource_attributes | _pairs(variables, "OTEL_RESOURCE_ATTRIBUTES")
    service = variables.get("OTEL_SERVICE_NAME") or resource.get(semconv.SERVICE_NAME)
    capture = next((variables[name].lower() for name in CAPTURE_VARIABLES if name in variables), "")
    temporality = variables.get("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE")
    limits = ("OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT", "OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT")
    return SignalOptions(
        resource=resource | {semconv.SERVICE_NAME: service or table.service_name or "flowtape"},
        content=capture in ("span_only", "span_and_event", "true") if capture else table.content,
        content_length=int(_first_number(variables, *limits)) or CONTENT_LENGTH,
        latest="gen_ai_latest_experimental" in variables.get("OTEL_SEMCONV_STABILITY_OPT_IN", ""),
        user=_is_on(environment, "user", table.user),
        project=_is_on(environment, "project", table.project),
        histograms=table.histograms,
        delta=(temporality or table.temporality).lower() in ("delta", "lowmemory"),
    )


def _is_on(environment: Mapping[str, str], setting: str, default: bool) -> bool:
    text = environment.get(name := f"FLOWTAPE_TELEMETRY_{setting.upper()}", "").strip().lower()
    if text not in ("", "true", "1", "false", "0"):
        raise InputError(f"{name} must be true or false.")
    return text in ("true", "1") if text else default


def _endpoint(
    signal: Signal, otlp: str | None, variables: Mapping[str, str], table: TelemetrySection
) -> OtlpEndpoint | None:
    def spellings(setting: str) -> tuple[str, str]:
        return f"OTEL_EXPORTER_OTLP_{signal}_{setting}".upper(), f"OTEL_EXPORTER_OTLP_{setting}"

    def chosen(setting: str) -> str:
        own, shared = spellings(setting.upper())
        return variables.get(own) or variables.get(shared) or getattr(table, setting)

    own, shared = spellings("ENDPOINT")
    configured = getattr(table, f"{signal}_endpoint")
    places = (
        (otlp or "", "--otlp", True),
        (variables.get(own, ""), own, False),
        (variables.get(shared, ""), shared, True),
        (configured, f"telemetry.{signal}_endpoint", False),
        (table.endpoint, "telemetry.endpoint", True),
    )
    if not (found := next((place for place in places if place[0]), None)):
        return None
    url, source, is_base = found
    theirs = {table.endpoint, table.traces_endpoint, table.metrics_endpoint} - {""}
    if theirs and url.rstrip("/") not in {each.rstrip("/") for each in theirs}:
        # The table describes another server, whose credentials must not go to this one.
        table = TelemetrySection()
    if not _is_wanted(signal, variables, table):
        return None
    protocol = _one_of(chosen("protocol") or PROTOCOLS[0], PROTOCOLS, "protocol")
    if protocol == "grpc" and not find_spec("grpc"):
        raise InputError(
            "OTLP over gRPC needs flowtape's `grpc` extra. Install grpcio beside flowtape,"
            " or set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf and use the HTTP port."
        )
    insecure = any(variables.get(name, "").lower() == "true" for name in spellings("INSECURE"))
    if protocol == "grpc" and "://" not in url:
        url = f"{'http' if insecure else 'https'}://{url}"
    return OtlpEndpoint(
        signal=signal,
        url=_url(url, source, f"/v1/{signal}" if is_base and protocol != "grpc" else None),
        implied=is_base,
        protocol=protocol,
        headers=_headers(table.headers, _pairs(variables, *spellings("HEADERS"))),
        gzip=_one_of(chosen("compression") or "none", ("none", "gzip"), "compression") == "gzip",
        timeout=min(_first_number(variables, *spellings("TIMEOUT")), 3600) or table.timeout,
        certificate=_file(chosen("certificate")),
        client_certificate=_file(chosen("client_certificate")),
        client_key=_file(chosen("client_key")),
    )


def _is_wanted(signal: Signal, variables: Mapping[str, str], table: TelemetrySection) -> bool:
    if signal == "traces" and variables.get("OTEL_TRACES_SAMPLER", "").lower() == "always_off":
        return False
    exporters = variables.get(f"OTEL_{signal.upper()}_EXPORTER")
    return "otlp" in exporters.lower() if exporters else bool(getattr(table, signal))


def _url(text: str, source: str, path: str | None) -> str:
    try:
        parts = urlsplit(text.strip())
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            parts.hostname.encode("idna")
            if path:
                # People paste the URL for traces where the base belongs.
                base = parts.path.rstrip("/").removesuffix("/v1/traces")
                parts = parts._replace(path=base + path)
            if (url := urlunsplit(parts)).isprintable():
                return url
    except ValueError:
        pass
    raise InputError(f"{source} is not an http(s) URL. Write it like http://127.0.0.1:4318.")


def _one_of(value: str, known: tuple[str, ...], what: str) -> str:
    if value.lower() not in known:
        raise InputError(f"There is no OTLP {what} {value!r}. Use one of: {', '.join(known)}.")
    return value.lower()


def _file(path: str) -> str:
    if not path:
        return ""
    if not os.path.isfile(file := _absolute(path)):
        raise InputError(f"There is no OTLP certificate or key at {file}. Correct the path.")
    return file


def _absolute(path: str) -> str:
    return str(Path(os.path.expanduser(path)).absolute())


def _number(name: str, text: str) -> float | None:
    """Return a count, or a time in seconds. None if the variable holds no such thing."""
    if _COUNT_VARIABLE.fullmatch(name):
        return int(text) if re.fullmatch(r"[0-9]{1,12}", text) else None
    if not (time := re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]*)?) ?(ms|s|m|)", text)):
        return None
    amount, unit = float(time[1]), time[2] or "ms"
    # The specification says milliseconds, but OpenTelemetry's Python SDK reads a timeout as
    # seconds. Nobody means a timeout this short.
    if not time[2] and name.endswith("TIMEOUT") and amount < 100:
        unit = "s"
    return amount * {"ms": 0.001, "s": 1, "m": 60}[unit]


def _unreadable_numbers(variables: Mapping[str, str]) -> list[str]:
    return [
        f"{name} is ignored, because {text[:40]!r} is not {wanted}."
        for pattern, wanted in (
            (_COUNT_VARIABLE, "a whole number"),
            (_TIME_VARIABLE, "a time such as 2500 (milliseconds) or 2.5s"),
        )
        for name, text in variables.items()
        if pattern.fullmatch(name) and _number(name, text) is None
    ]


def _first_number(variables: Mapping[str, str], *spellings: str) -> float:
    """Return what the first of these variables that holds a number says, else 0."""
    numbers = (_number(name, variables.get(name, "")) for name in spellings)
    return next((number for number in numbers if number is not None), 0)


def _pairs(variables: Mapping[str, str], *spellings: str) -> dict[str, str]:
    """Return what the first of these variables that is set says."""
    name = next((name for name in spellings if name in variables), "")
    items = [item.partition("=") for item in variables.get(name, "").split(",") if item.strip()]
    if not all(key.strip() and equals for key, equals, _ in items):
        raise InputError(f"{name} must be a list like key=value,key=value. Write a comma as %2C.")
    return {unquote(key).strip(): unquote(value).strip() for key, _, value in items}


def _headers(*layers: Mapping[str, str]) -> dict[str, str]:
    headers = {name.lower(): value.strip() for layer in layers for name, value in layer.items()}
    for name, value in headers.items():
        if not (re.fullmatch(r"[a-z0-9_.-]+", name) and re.fullmatch(r"[ -~]*", value)):
            raise InputError(
                "An OTLP header holds a line break or another character that HTTP forbids."
                " Check OTEL_EXPORTER_OTLP_HEADERS and telemetry.headers."
            )
    return headers
