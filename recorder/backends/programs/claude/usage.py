"""Reports each request of a try once, as it ends, and reconciles them with the client's totals.

What the totals hold beyond those requests (compaction, a search, a permission classifier) is
reported as an aggregate.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from flowtape._recorder import prices
from flowtape._recorder.backends.contract import ErrorKind, Reporter, Task
from flowtape._recorder.backends.messages import billed_requests, counts_in, usage_of
from flowtape._recorder.backends.programs.event_stream import ODD_SHAPE, Event, count_in, is_amount
from flowtape._recorder.journal import events as ev
from flowtape._recorder.platform import clock
from flowtape._recorder.settings import Price

# A count's name in a message -> in the closing totals.
_COUNTS = {
    "input_tokens": "inputTokens",
    "output_tokens": "outputTokens",
    "cache_read_input_tokens": "cacheReadInputTokens",
    "cache_creation_input_tokens": "cacheCreationInputTokens",
    "ephemeral_1h_input_tokens": "cacheCreationEphemeral1hInputTokens",
    "web_search_requests": "webSearchRequests",
}
# Two sums of one price list differ by less than this share.
_ROUNDING = 0.001


class _Request(Struct):
    id: str
    model: str
    started: int
    counts: Counter[str]
    # The message's `usage`, each field as it was last given.
    usage: dict[str, Any]
    stop: str | None = None

    def count(self, usage: Event | None) -> None:
        self.counts |= counts_in(usage)
        self.usage |= {name: value for name, value in (usage or {}).items() if value}


class Meter:
    def __init__(self, task: Task, reporter: Reporter, own_prices: Mapping[str, Price]) -> None:
        self._task, self._reporter, self._own_prices = task, reporter, own_prices
        self.model = task.model or "unknown"
        self._asked_at = clock.now()
        self._open: dict[str, _Request] = {}
        self._seen: set[str] = set()
        self._streaming = ""
        self._unanswered = False
        self._reported: list[ev.RequestMade] = []
        self._totals = _by_model(None)
        # What the tries that this one continues had used, once that is known.
        self._earlier = None if task.session else _by_model(None)
        self._clients_cost = 0.0
        # Whether some usage was missing or unreadable. The closing totals make up for that.
        self.has_gaps = False

    def asked(self) -> None:
        self._asked_at, self._unanswered = clock.now(), True

    def started(self, message: Event) -> None:
        self._streaming = str(message.get("id"))
        self.count(message)

    def count(self, message: Event, *, is_streamed: bool = False) -> None:
        """Follow a request by its message's id. Each event about it repeats its running counts."""
        id = str(message.get("id"))
        if is_streamed and id not in self._seen and self._streaming in self._open:
            id = self._streaming
        if id not in self._seen:
            self._seen.add(id)
            self._unanswered = False
            model = str(message.get("model") or self.model)
            self._open[id] = _Request(id, model, self._asked_at, Counter(), {})
        if request := self._open.get(id):
            request.count(message.get("usage"))
            request.stop = message.get("stop_reason")

    def ended(self, usage: Event | None, stop: str | None) -> None:
        if request := self._open.get(self._streaming):
            request.count(usage)
            request.stop = stop
            if stop:
                has_input = usage_of(request.counts).input_tokens > 0
                self.has_gaps |= not (has_input and is_amount((usage or {}).get("output_tokens")))
                self._end(request)

    def failed(self, kind: ErrorKind) -> None:
        if request := self._open.get(self._streaming):
            self._end(request, error=kind)
        else:
            self._report(self._request(self.model, ev.Usage(cost_usd=0.0), error=kind))
        self._asked_at = clock.now()

    def begin_at(self, totals: Event) -> None:
        """Take the totals of a conversation that has not yet gone on."""
        self._earlier = _by_model(totals)

    def catch_up(self, totals: Event) -> None:
        """Take the conversation's totals between two requests, and report what they add."""
        if self._earlier is not None and not self._open:
            used = _by_model(totals).items()
            self._report_other_tokens({name: each - self._earlier[name] for name, each in used})

    def take_totals(self, result: Event) -> None:
        totals = result.get("model_usage_since_last_result")
        # modelUsage also counts the tries that this one continues.
        if totals is None and not self._task.session:
            totals = result.get("modelUsage")
        try:
            self._totals = _by_model(totals)
        except ODD_SHAPE:
            # The answer is paid for, and is kept.
            self.has_gaps = True
            return
        self._clients_cost = sum(
            counts["costUSD"]
            for counts in (totals or {}).values()
            # For a model that it does not know, the client guesses.
            if counts.get("costBasis") in ("list", "managed") and is_amount(counts.get("costUSD"))
        )

    def finish(self, *, concluded: bool, failed: bool) -> None:
        if (self._unanswered and not concluded) or (self.has_gaps and not self._totals):
            self._report(self._request(self.model, ev.Usage(complete=False)))
        # A client that streams no usage shows one output token a request: its totals have the rest.
        for request in list(self._open.values()):
            self._end(request, complete=bool(self._totals) and not failed)
        self._report_other_tokens(self._totals)
        self._report_other_cost()

    def _report_other_tokens(self, totals: Mapping[str, Counter[str]]) -> None:
        reported: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for request in self._reported:
            reported[request.model] += _counts_of(request.usage)
        # The totals may spell a model's name differently than its requests did. So the remainder
        # of a model is capped by the remainder over all models, or it would be counted twice.
        lacking = sum(totals.values(), Counter()) - sum(reported.values(), Counter())
        for model in sorted(totals, key=lambda model: model not in reported):
            if rest := (totals[model] - reported[model]) & lacking:
                lacking -= rest
                self._report(self._request(model, usage_of(rest), aggregated=True))

    def _report_other_cost(self) -> None:
        """The client may know of a charge that flowtape does not. A cap must count the higher."""
        if not self._clients_cost or self._own_prices:
            return
        costs = [prices.cost(request, {}) for request in self._reported]
        rest = self._clients_cost - sum(cost or 0 for cost in costs)
        if None not in costs and rest > _ROUNDING * self._clients_cost:
            usage = ev.Usage(cost_usd=round(rest, 12))
            self._report(self._request(self.model, usage, aggregated=True))
            self._reporter.note(
                "client-cost",
                "Claude Code reports a higher cost than flowtape's prices give, so its own counts.",
            )

    def _end(self, request: _Request, *, complete: bool = False, **fields: Any) -> None:
        del self._open[request.id]
        usage = usage_of(request.counts, complete=complete or request.stop is not None)
        fields |= {"id": request.id, "stop": request.stop, "started": request.started}
        model = request.model
        # Bedrock answers under the vendor's name, but bills by the profile that was asked for.
        if "anthropic." in self.model and model != self.model:
            model, fields["response_model"] = self.model, model
        for billed in billed_requests(self._request(model, usage, **fields), request.usage):
            self._report(billed)
        self._asked_at = clock.now()

    def _request(self, model: str, usage: ev.Usage, **fields: Any) -> ev.RequestMade:
        fields = {"started": self._asked_at, "at": clock.now(), **fields}
        return ev.RequestMade(
            call=self._task.call, provider="anthropic", model=model, usage=usage, **fields
        )

    def _report(self, request: ev.RequestMade) -> None:
        self._reporter.record(request)
        self._reported.append(request)


def _by_model(totals: Event | None) -> defaultdict[str, Counter[str]]:
    found: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for model, counts in (totals or {}).items():
        named = {ours: count_in(counts, theirs) for ours, theirs in _COUNTS.items()}
        found[model.partition("[")[0]].update(named)
    return found


def _counts_of(usage: ev.Usage) -> Counter[str]:
    return Counter(
        input_tokens=usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens,
        output_tokens=usage.output_tokens,
        cache_read_input_tokens=usage.cache_read_tokens,
        cache_creation_input_tokens=usage.cache_write_tokens,
        ephemeral_1h_input_tokens=usage.cache_write_1h_tokens,
        web_search_requests=usage.web_searches,
    )
