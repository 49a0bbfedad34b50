"""A run's metrics, as totals since its start. As the journal grows, no total ever falls.

Each run has series of its own, and no label is unbounded within one.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from operator import sub

from msgspec import Struct

from flowtape._exporters.otel import semconv
from flowtape._exporters.otel.attribution import attribution
from flowtape._exporters.otel.config import SignalOptions
from flowtape._exporters.otel.finished import agent_name, ending_of, error_of, outcome_of, times_of
from flowtape._exporters.otel.semconv import Instrument
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Attempt, Call, CallRef, Tally
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.views.summary import savings
from flowtape._recorder.platform.clock import SECOND
from flowtape._recorder.redaction import redactor

Labels = tuple[tuple[str, str | bool], ...]
# A counter's total. For a histogram: its count, its sum, then each bucket's count.
Values = list[int | float]
# What was sent of a total under each choice of the optional labels. See `Series.choice`.
Parts = dict[str, Values]

_OPTIONAL = (semconv.USER, semconv.PROJECT)


class Series(Struct):
    instrument: Instrument
    labels: Labels
    values: Values

    @property
    def key(self) -> str:
        """It leaves out the user and project, so that asking for them sends no total twice."""
        kept = (label for label in self.labels if label[0] not in _OPTIONAL)
        return " ".join([self.instrument.name, *(f"{key}={each!r}" for key, each in kept)])

    @property
    def choice(self) -> str:
        """The names of the optional labels that it has."""
        return " ".join(name for name, _ in self.labels if name in _OPTIONAL)


def totals_of(recording: Recording, options: SignalOptions) -> list[Series]:
    """Return the series of the attempts that the run paid for."""
    meter = _Meter(options, savings(recording.run))
    firsts: dict[tuple[str | None, str | None], int] = {}
    for attempt in recording.run.own_attempts:
        first = firsts.setdefault((attempt.started.user, attempt.started.project), attempt.number)
        # Another user's or project's attempts have series of their own, named or not.
        apart = ((semconv.ATTEMPT, str(first)),) if first != min(firsts.values()) else ()
        meter.attempt(attempt, ending_of(recording, attempt), apart)
    return [
        # Rounded, so that a sum taken in another order does not count as growth.
        Series(instrument, labels, [round(value, 10) for value in values])
        for (instrument, labels), values in meter.values.items()
    ]


def grown(totals: Iterable[Series], sent: Mapping[str, Values]) -> list[Series]:
    """Return the series that are ahead of what was sent. An older copy of a run has none."""
    return [series for series in totals if series.values[0] > sent.get(series.key, [0])[0]]


def increase(series: Series, sent: Mapping[str, Values]) -> Series:
    return _less(series, sent.get(series.key) or [0] * len(series.values))


def own_part(series: Series, parts: Parts) -> Series:
    """Leave out what a server has under other labels, since a query adds the series up."""
    for choice, values in parts.items():
        if choice != series.choice:
            series = _less(series, values)
    return series


def other_parts(series: Series, parts: Parts) -> Iterator[Series]:
    """Yield what `own_part` leaves out, unless it has a label that is no longer asked for."""
    for choice, values in parts.items():
        if (names := set(choice.split())) < set(series.choice.split()):
            kept = (each for each in series.labels if each[0] in names or each[0] not in _OPTIONAL)
            yield Series(series.instrument, tuple(kept), values)


def _less(series: Series, before: Values) -> Series:
    values = [max(round(value, 10), 0) for value in map(sub, series.values, before)]
    return Series(series.instrument, series.labels, values)


class _Meter:
    def __init__(self, options: SignalOptions, saved: dict[CallRef, Tally]) -> None:
        self._options, self._histograms, self._savings = options, options.histograms, saved
        self._redact = cache(redactor(options.secrets))
        self.values: dict[tuple[Instrument, Labels], Values] = {}

    def attempt(self, attempt: Attempt, ending: ev.Ending | None, apart: Labels) -> None:
        name = self._redact(attempt.started.script.name)
        whose = attribution(attempt, self._options, self._redact).items()
        labels: Labels = (*whose, *apart, (semconv.DRY, attempt.dry))
        if ending:
            self._add(semconv.ATTEMPTS_COUNTER, (*labels, (semconv.STATUS, ending)), 1)
        if ending and not attempt.dry:
            workflow = (semconv.GEN_AI_WORKFLOW, name)
            whole = _operation(labels, semconv.INVOKE_WORKFLOW, None, workflow)
            self._time(semconv.WORKFLOW_DURATION, whole, attempt.started.at, attempt.last_at)
        for call in attempt.calls:
            if call.answer or ending:
                self._add(semconv.CALLS_COUNTER, (*labels, (semconv.STATE, outcome_of(call))), 1)
            if not attempt.dry:
                self._call(call, attempt, labels)

    def _call(self, call: Call, attempt: Attempt, labels: Labels) -> None:
        if saved := self._savings.get(call.ref):
            self._add(semconv.SAVED_TOKENS_COUNTER, labels, saved.tokens)
            self._add(semconv.SAVED_COST_COUNTER, labels, saved.priced_usd)
        elif call.answer and call.tries:
            agent = (semconv.AGENT_NAME, self._redact(agent_name(call) or "default"))
            invoked = _operation(labels, semconv.INVOKE_AGENT, error_of(call), agent)
            self._time(semconv.AGENT_DURATION, invoked, *times_of(call, attempt))
        for request in call.requests:
            self._request(request, labels)
        for tool in call.tools if self._histograms else ():
            if tool.state != "running":
                error = None if tool.state == "done" else tool.state
                used = _operation(
                    labels, semconv.EXECUTE_TOOL, error, (semconv.TOOL_NAME, tool.name)
                )
                self._time(semconv.TOOL_DURATION, used, tool.started, tool.at)

    def _request(self, request: ev.RequestMade, labels: Labels) -> None:
        usage = request.usage
        model = (
            (semconv.PROVIDER, semconv.provider_name(request.provider, request.server)),
            (semconv.REQUEST_MODEL, self._redact(request.model)),
            (semconv.RESPONSE_MODEL, self._redact(request.response_model or request.model)),
        )
        chat = _operation(labels, semconv.CHAT, None, *model)
        outcome = _operation(labels, semconv.CHAT, request.error, *model)
        # Providers give one count for text, images and documents together.
        tokens = (*chat, (semconv.MODALITY, "unknown"))
        for field, counter in semconv.TOKEN_COUNTERS.items():
            self._add(counter, tokens, getattr(usage, field))
        self._add(semconv.COST_COUNTER, chat, usage.cost_usd or 0.0)
        priced = (semconv.PRICED, usage.cost_usd is not None)
        self._add(semconv.REQUESTS_COUNTER, (*outcome, priced), 1)
        if self._histograms and not request.aggregated:
            self._time(semconv.REQUEST_DURATION, outcome, request.started, request.at)
            self._observe(semconv.REQUEST_INPUT, outcome, usage.input_tokens)
            self._observe(semconv.REQUEST_OUTPUT, outcome, usage.output_tokens)

    def _add(self, counter: Instrument, labels: Labels, amount: float) -> None:
        if amount > 0:
            self.values.setdefault((counter, labels), [0])[0] += amount

    def _time(self, histogram: Instrument, labels: Labels, start: int, end: int) -> None:
        self._observe(histogram, labels, max(end - start, 0) / SECOND)

    def _observe(self, histogram: Instrument, labels: Labels, amount: float) -> None:
        values = self.values.setdefault((histogram, labels), [0] * (len(histogram.bounds) + 3))
        values[0] += 1
        values[1] += amount
        values[2 + bisect_left(histogram.bounds, amount)] += 1


def _operation(labels: Labels, name: str, error: str | None, *more: tuple[str, str]) -> Labels:
    failed = ((semconv.ERROR_TYPE, error),) if error else ()
    return (*labels, (semconv.OPERATION, name), *more, *failed)
