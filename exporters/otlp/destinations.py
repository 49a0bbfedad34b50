"""Sends what a destination lacks of a run. Live export and `export` are both calls of `send`.

Nothing is queued: what is missing is always the journal less what the destination acknowledged.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from threading import Event, Lock

from msgspec import Struct

from flowtape._exporters.otel import semconv
from flowtape._exporters.otel.config import ExportConfig, Signal
from flowtape._exporters.otel.spans import Span
from flowtape._exporters.otlp.errors import Undelivered
from flowtape._recorder.journal.recording import Recording

# Characters of content in one request. Receivers commonly refuse more than 4 MB.
BATCH_TEXT = 400_000


class SendResult(Struct, kw_only=True):
    """How one run fared at one destination. Counts are of spans, or of metrics' data points."""

    run_id: str
    signal: Signal
    destination: str
    sent: int = 0
    rejected: int = 0
    # Why something is still missing there.
    error: str | None = None
    # The server behind a base URL turned out to take only traces.
    skipped: bool = False

    @property
    def complaint(self) -> str:
        return f"Not all {self.signal} reached {self.destination}: {self.error}."


class Destination(ABC):
    signal: Signal = "traces"

    def __init__(self, config: ExportConfig, address: str) -> None:
        self.config, self.address = config, address
        # Set from any thread, it ends a `send` after the request in flight.
        self.stop = Event()
        # Held while the recording is looked at, and never while a server is waited for. Others who
        # share it may add events between any two spans.
        self.reading = Lock()
        # The last failure of a kind that any other run would meet too.
        self.down: Undelivered | None = None

    def send(self, recording: Recording, *, force: bool = False, since: int = 0) -> SendResult:
        """`since` is how many events the journal had at a `send` that left nothing missing."""
        outcome = SendResult(run_id=recording.run.id, signal=self.signal, destination=self.address)
        self.down = None
        try:
            self._send(recording, outcome, force, since)
        except Undelivered as error:
            self.down, outcome.error = error, str(error)
        return outcome

    @abstractmethod
    def _send(self, recording: Recording, outcome: SendResult, force: bool, since: int) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    def _resource(self, recording: Recording) -> Mapping[str, str]:
        # Runs that shared a series would overwrite each other's totals.
        return self.config.options.resource | {semconv.SERVICE_INSTANCE: recording.run.id}

    def _batches(self, spans: Iterator[Span]) -> Iterator[list[Span]]:
        def next_span() -> Span | None:
            with self.reading:
                return next(spans, None)

        batch: list[Span] = []
        text = 0
        while span := next_span():
            batch.append(span)
            if self.config.options.content:
                text += len(repr(span))
            if len(batch) >= self.config.batch_size or text >= BATCH_TEXT:
                yield batch
                batch, text = [], 0
                if self.stop.is_set():
                    raise Undelivered("refused", "it was too slow to wait for")
        if batch:
            yield batch


def destinations_of(config: ExportConfig, home: Path, retry_seconds: float) -> list[Destination]:
    """`home` is the store's. A failed request is tried again for `retry_seconds`."""
    found: list[Destination] = []
    if config.file:
        from flowtape._exporters.otlp.file import SpanFile

        found.append(SpanFile(config, Path(config.file)))
    for endpoint in config.endpoints:
        from flowtape._exporters.otlp.endpoint import MetricsEndpoint, TracesEndpoint

        kind = TracesEndpoint if endpoint.signal == "traces" else MetricsEndpoint
        found.append(kind(config, endpoint, home, retry_seconds))
    return found
