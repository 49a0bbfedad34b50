"""Spans and metrics to an OTLP endpoint. A ledger moves only when the server has answered."""

from collections.abc import Iterator
from pathlib import Path

from flowtape._exporters.otel import metrics
from flowtape._exporters.otel.config import ExportConfig, OtlpEndpoint
from flowtape._exporters.otel.spans import Span, finished_spans
from flowtape._exporters.otlp import encode_protobuf
from flowtape._exporters.otlp.destinations import Destination, SendResult
from flowtape._exporters.otlp.errors import Undelivered
from flowtape._exporters.otlp.ledger import MetricLedger, SpanLedger, ledger_path, locked_for_append
from flowtape._exporters.otlp.retry import RetryingSender
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.platform.clock import SECOND


class _Remote(Destination):
    def __init__(
        self, config: ExportConfig, endpoint: OtlpEndpoint, home: Path, retry_seconds: float
    ) -> None:
        super().__init__(config, endpoint.address)
        self.signal, self._endpoint, self._home = endpoint.signal, endpoint, home
        self._as_json = endpoint.protocol == "http/json"
        self._sender = RetryingSender(endpoint, retry_seconds)

    def close(self) -> None:
        self._sender.close()

    def _count(
        self, answer: encode_protobuf.ExportResponse, items: int, outcome: SendResult
    ) -> bool:
        """Return whether the request is done with.

        After a partial rejection it is: the server does not say which items it kept, and sending
        them all again would count those twice.
        """
        rejected = min(answer.rejected, items)
        outcome.sent += items - rejected
        outcome.rejected += rejected
        if rejected:
            outcome.error = f"it rejected {outcome.rejected:,} ({answer.message or 'no reason'})"
        return rejected < items


class TracesEndpoint(_Remote):
    _ledger: SpanLedger | None = None

    def _send(self, recording: Recording, outcome: SendResult, force: bool, since: int) -> None:
        path = ledger_path(self._home, self._endpoint, recording.run.id)
        if not self._ledger or self._ledger.path != path:
            self._ledger = SpanLedger(path)
        ledger = self._ledger
        with locked_for_append(path) as file:
            ledger.catch_up(file)
            spans = finished_spans(
                recording, self.config.options, () if force else ledger.ids, since
            )
            for batch in self._batches(spans):
                for part, answer in self._deliver(batch, recording):
                    if self._count(answer, len(part), outcome):
                        ledger.add(file, (span.id for span in part if span.id not in ledger.ids))

    def _deliver(
        self, batch: list[Span], recording: Recording
    ) -> Iterator[tuple[list[Span], encode_protobuf.ExportResponse]]:
        body = encode_protobuf.encode_spans(batch, self._resource(recording), self._as_json)
        try:
            yield batch, self._sender.deliver(body)
        except Undelivered as error:
            if error.cause == "too_large" and (half := len(batch) // 2):
                yield from self._deliver(batch[:half], recording)
                yield from self._deliver(batch[half:], recording)
            elif error.cause in ("too_large", "malformed"):
                # One bad request must not hold up those after it.
                yield batch, encode_protobuf.ExportResponse(len(batch), str(error))
            else:
                raise


class MetricsEndpoint(_Remote):
    def _send(self, recording: Recording, outcome: SendResult, force: bool, since: int) -> None:
        run, options = recording.run, self.config.options
        path = ledger_path(self._home, self._endpoint, run.id)
        with locked_for_append(path.with_suffix(".lock")):
            reported = MetricLedger.load(path)
            before = MetricLedger() if force else reported
            with self.reading:
                totals, last_at = metrics.totals_of(recording, options), run.latest.last_at
            if not (news := metrics.grown(totals, before.totals)):
                return
            # Prometheus refuses a second value for the same millisecond.
            end = max(last_at, before.at + SECOND // 1000)
            start = before.at if options.delta and before.at else run.own_attempts[0].started.at
            if options.delta:
                points = [metrics.increase(series, before.totals) for series in news]
            elif not (points := _cumulative(news, reported, force)):
                return
            resource = self._resource(recording)
            body = encode_protobuf.encode_metrics(
                points, resource, (start, end), delta=options.delta, as_json=self._as_json
            )
            answer = self._deliver(body, outcome)
            # Unlike an increase, a total can be sent again, so a rejected one stays missing.
            done = answer and self._count(answer, len(points), outcome)
            if done and (options.delta or not outcome.rejected):
                for series in metrics.grown(news, reported.totals):
                    reported.add(series)
                reported.at = max(reported.at, end)
                reported.save(path)

    def _deliver(self, body: bytes, outcome: SendResult) -> encode_protobuf.ExportResponse | None:
        try:
            return self._sender.deliver(body)
        except Undelivered as error:
            has_traces = any(each.signal == "traces" for each in self.config.endpoints)
            if not (error.cause == "unsupported" and self._endpoint.implied and has_traces):
                raise
        outcome.skipped = True
        return None


def _cumulative(
    totals: list[metrics.Series], reported: MetricLedger, force: bool
) -> list[metrics.Series]:
    points = []
    for series in totals:
        parts = reported.parts_of(series)
        points.append(metrics.own_part(series, parts))
        points += metrics.other_parts(series, parts) if force else ()
    return [point for point in points if point.values[0]]
