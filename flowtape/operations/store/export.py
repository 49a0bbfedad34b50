"""Sends runs to destinations, one at a time. A run or a server that fails keeps no other back."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from flowtape._exporters.otel.config import ExportConfig, export_config, is_disabled
from flowtape._exporters.otel.finished import ending_of
from flowtape._exporters.otlp.destinations import Destination, SendResult, destinations_of
from flowtape._recorder.context import Context
from flowtape._recorder.errors import FlowtapeError, InputError
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.platform.clock import SECOND, now
from flowtape.operations import lookup, telemetry

RETRY_SECONDS = 20
# Datadog drops what is older without an error. So may Prometheus, unless it is told otherwise.
OLD_SPAN_HOURS, OLD_METRIC_HOURS = 18, 1


class RunExport(Struct, frozen=True):
    """How one run fared at each destination."""

    run_id: str
    outcomes: list[SendResult]
    may_be_running: bool
    warnings: list[str]


class Unreadable(Struct, frozen=True):
    path: str
    error: str


class Exported(Struct, frozen=True):
    """`exports` has an entry for each run at each destination. `unreadable` are paths of runs."""

    ok: bool
    exports: list[SendResult]
    unreadable: list[str]

    @classmethod
    def of(cls, runs: Sequence[RunExport | Unreadable]) -> Self:
        outcomes = [each for run in runs if isinstance(run, RunExport) for each in run.outcomes]
        unreadable = [run.path for run in runs if isinstance(run, Unreadable)]
        return cls(not (unreadable or any(each.error for each in outcomes)), outcomes, unreadable)


def export(
    context: Context,
    references: Sequence[lookup.Reference],
    otlp: str | None,
    otlp_file: lookup.Reference | None,
    force: bool,
    *,
    everything: bool = False,
) -> Iterator[RunExport | Unreadable]:
    """Yield how each run fared, as soon as that is known. `everything` is all stored runs."""
    if everything == bool(references):
        raise InputError("Name at least one run to export, or give --all, but not both.")
    config = _config(context, otlp, str(context.path(otlp_file)) if otlp_file else None)
    paths = dict.fromkeys(lookup.find_run(context, each) for each in references)
    if everything:
        # The oldest first, since some backends refuse points that are out of order.
        paths = dict.fromkeys(context.store.runs / each for each in reversed(context.store.ids()))
    heads = set()
    with ExitStack() as stack:
        found = destinations_of(config, context.store.home, RETRY_SECONDS)
        destinations = [stack.enter_context(closing(each)) for each in found]
        for path in paths:
            try:
                recording = lookup.open_with_stored_copy(context, path)
            except FlowtapeError as error:
                if len(paths) == 1 and not everything:
                    raise
                yield Unreadable(str(path), str(error))
                continue
            # Two paths can lead to one run.
            if recording.head not in heads:
                heads.add(recording.head)
                yield _export_run(recording, destinations, config, force)
                config = replace(config, warnings=[])


def _config(context: Context, otlp: str | None, otlp_file: str | None) -> ExportConfig:
    if is_disabled(context.environment):
        raise InputError("OTEL_SDK_DISABLED is true, so nothing may be exported. Unset it.")
    config = export_config(otlp, otlp_file, context.environment, telemetry.config_table(context))
    if otlp or otlp_file:
        # A destination that is named replaces those of the environment and the config file.
        endpoints, file = config.endpoints if otlp else [], config.file if otlp_file else None
        config = replace(config, endpoints=endpoints, file=file)
    if not (config.endpoints or config.file):
        raise InputError(
            "There is nowhere to export to. Give --otlp URL or --otlp-file FILE, or set"
            " OTEL_EXPORTER_OTLP_ENDPOINT; OTEL_TRACES_EXPORTER must be unset or otlp."
        )
    telemetry.check_file(config, streams=True)
    return config


def _export_run(
    recording: Recording, destinations: Sequence[Destination], config: ExportConfig, force: bool
) -> RunExport:
    run, outcomes = recording.run, [_send(recording, each, force) for each in destinations]
    sent = {each.signal for each in outcomes if each.sent and each.destination != config.file}
    warnings = list(config.warnings)
    if "traces" in sent and _hours_since(run.own_attempts[0].started.at) > OLD_SPAN_HOURS:
        warnings.append(
            f"{run.id} began over {OLD_SPAN_HOURS} hours ago."
            " Some backends drop old spans without a word."
        )
    # Every point bears the time of the run's last event.
    if "metrics" in sent and _hours_since(run.latest.last_at) > OLD_METRIC_HOURS:
        warnings.append(
            f"{run.id} was last active over an hour ago. Some backends drop old metric points"
            " without a word; --otlp on `run` sends them in time."
        )
    return RunExport(
        run.id,
        outcomes,
        may_be_running=bool(run.attempts) and not ending_of(recording, run.latest),
        warnings=warnings,
    )


def _hours_since(moment: int) -> float:
    return (now() - moment) / (3600 * SECOND)


def _send(recording: Recording, destination: Destination, force: bool) -> SendResult:
    if not destination.down or destination.down.cause == "malformed":
        return destination.send(recording, force=force)
    # Waiting for a server that is down once for each run would take hours.
    return SendResult(
        run_id=recording.run.id,
        signal=destination.signal,
        destination=destination.address,
        error=str(destination.down),
    )
