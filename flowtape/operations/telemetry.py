"""Connects attempts and commands to the exporters. Without a destination it loads none of them."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from flowtape._exporters.otel.ids import traceparent_of, valid_traceparent
from flowtape._recorder.context import Context
from flowtape._recorder.errors import InputError
from flowtape.operations.settings import config_files

if TYPE_CHECKING:
    from flowtape._exporters.otel.config import ExportConfig
    from flowtape._recorder.engine.launch import Launch

ENDPOINT_VARIABLES = [f"OTEL_EXPORTER_OTLP_{of}ENDPOINT" for of in ("", "TRACES_", "METRICS_")]


def attach(
    context: Context,
    launch: "Launch",
    otlp: str | None,
    otlp_file: str | None,
    warn: Callable[[str], None],
) -> "Launch":
    """Put the attempt in the trace that it was started in, and export it if anything says where."""
    environment = launch.environment
    launch = replace(launch, traceparent=valid_traceparent(environment.get("TRACEPARENT")))
    table = config_table(context)
    if not (otlp or otlp_file or table or any(map(environment.get, ENDPOINT_VARIABLES))):
        return launch

    from flowtape._exporters.otel.config import export_config, is_disabled
    from flowtape._exporters.otlp.live import exporting

    if is_disabled(environment):
        if otlp or otlp_file:
            warn("Nothing is exported, because OTEL_SDK_DISABLED is true.")
        return launch
    try:
        export = export_config(otlp, otlp_file, environment, table)
        check_file(export, streams=False)
    except InputError as error:
        if otlp or otlp_file:
            raise
        # The variables may be meant for other programs, and are no reason not to run.
        warn(f"Nothing is exported. {error}")
        return launch
    if not (export.endpoints or export.file):
        return launch
    for warning in export.warnings:
        warn(warning)
    if export.file:
        # A path such as /dev/stdout would mean something else to the exporting process.
        export = replace(export, file=os.path.realpath(export.file))
    home = context.store.home
    watcher = partial(exporting, config=export, home=home, environment=environment, warn=warn)
    return replace(
        launch,
        watchers=[*launch.watchers, watcher],
        traceparent_of=traceparent_of if export.traced else None,
    )


def config_table(context: Context) -> Any:
    return config_files.from_user(context).get("telemetry", {})


def check_file(export: "ExportConfig", *, streams: bool) -> None:
    """Refuse a file that spans cannot be added to, or would spoil. A pipe needs `streams`."""
    if not export.file:
        return
    path = Path(export.file)
    existing = next(each for each in (path, *path.parents) if os.path.exists(each))
    if existing.is_dir() == (existing == path) or not os.access(existing, os.W_OK):
        raise InputError(f"Cannot write spans to {path}. Name a file that you may write.")
    if path.is_file():
        with path.open("rb") as file:
            start = b"".join(file.read(200).decode("utf-8-sig", "replace").encode().split())
        if not b'{"resourceSpans"'.startswith(start[:16]):
            raise InputError(f"{path} holds something other than spans. Name another file.")
    elif existing == path and not streams:
        raise InputError(f"A run writes spans only to a file. `flowtape export` can write {path}.")
