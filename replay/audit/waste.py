"""Money that a run need not have spent, as far as its journal shows it.

No dollar is counted twice: each request goes to the first kind that claims it, and the costliest
calls are ranked by what no kind has claimed. Only the run's own attempts count, as in its cost.
Everything here is pure.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import pairwise, takewhile
from statistics import median
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Attempt, Call, CallRef, Run, Try
from flowtape._recorder.prices import cost
from flowtape._recorder.settings import Price
from flowtape._recorder.text import count
from flowtape._replay.audit import cache_use

Code = Literal["unused-result", "schema-retry", "cache-expired", "cache-unread", "costly-calls"]

# The costly few hold over half of the cost. They are at most this many and a fifth of all calls,
# and each costs this many times the median.
MOST_COSTLY = 10
COSTLY_FACTOR = 3
_MESSAGES: dict[Code, str] = {
    "unused-result": "{calls} did work that nothing could have used."
    " Await each call, or do not make it.",
    "schema-retry": "{calls} had to answer again to fit the schema."
    " Say in the prompt what it asks for, or loosen it.",
    "cache-expired": "{calls} paid for a prefix again, as its cache had expired since the request"
    " before. Shorten the wait, or use a longer-lived cache.",
    "cache-unread": "{calls} paid extra to write a cache that nothing in this run read."
    " Start prompts with what they share, or turn caching off.",
    "costly-calls": "{calls} of {paid:,} held {share:.0%} of the cost."
    " A smaller model or a narrower task saves most there.",
}


class Waste(Struct, frozen=True, kw_only=True):
    """One kind of waste in a run. `calls` come costliest first."""

    code: Code
    # None where a price is missing.
    cost_usd: float | None
    # The tokens that it concerns.
    tokens: int
    message: str
    calls: list[CallRef]


class _Part(Struct, frozen=True, gc=False):
    """What was wasted of one request."""

    call: Call
    dollars: float | None
    tokens: int


def waste(run: Run, prices: Mapping[str, Price] | None = None) -> list[Waste]:
    """Return each kind that occurs, largest first. `prices` are for requests that had none."""
    calls = [call for attempt in run.own_attempts for call in attempt.calls if call.tries]
    bill = _Bill(run, prices or {})
    for call in _unused(run, calls):
        for request in call.requests:
            bill.claim("unused-result", call, request)
    for call in calls:
        for request in _schema_retries(call):
            bill.claim("schema-retry", call, request)
    for call, request, instead in cache_use.expired(calls):
        bill.claim("cache-expired", call, request, instead)
    # While an attempt has no end, a request may yet come that reads the cache.
    if run.attempts and run.latest.ended:
        for call, request, instead in cache_use.unread(calls):
            bill.claim("cache-unread", call, request, instead)
    found = [_summed(code, parts) for code, parts in bill.claimed.items()]
    found += _costly(calls, bill)
    return sorted(found, key=lambda each: (each.cost_usd or 0, each.tokens), reverse=True)


class _Bill:
    """Prices requests, and gives each to one kind of waste at most."""

    def __init__(self, run: Run, prices: Mapping[str, Price]) -> None:
        self._run, self._prices = run, prices
        self._taken: set[int] = set()
        self.claimed: defaultdict[Code, list[_Part]] = defaultdict(list)

    def paid(self, request: ev.RequestMade) -> float | None:
        if request.usage.cost_usd is not None:
            return request.usage.cost_usd
        if not _tokens(request):
            return 0.0
        return cost(request, self._prices) if self._prices else None

    def beyond(self, call: Call, request: ev.RequestMade, instead: ev.Usage) -> float | None:
        """Return what a request cost more than it would have with other usage."""
        if not (dollars := self.paid(request)):
            return dollars
        own = {**self._prices, **self._run.attempts[call.attempt - 1].started.settings.prices}
        whole, less = cost(request, own), cost(replace(request, usage=instead), own)
        # As a share of what was recorded, since prices may have changed since.
        return dollars * (1 - less / whole) if whole and less is not None else None

    def claim(
        self, code: Code, call: Call, request: ev.RequestMade, instead: ev.Usage | None = None
    ) -> None:
        """Claim all of a request, or what it cost beyond the usage that it could have had."""
        dollars, tokens = self.paid(request), _tokens(request)
        if instead:
            tokens = cache_use.tokens_between(request.usage, instead)
            dollars = self.beyond(call, request, instead)
        if id(request) not in self._taken and (tokens if dollars is None else dollars > 0):
            self._taken.add(id(request))
            self.claimed[code].append(_Part(call, dollars, tokens))


def _tokens(request: ev.RequestMade) -> int:
    return request.usage.input_tokens + request.usage.output_tokens


def _summed(code: Code, parts: list[_Part], **figures: float) -> Waste:
    by_call: defaultdict[CallRef, float] = defaultdict(float)
    for part in parts:
        by_call[part.call.ref] += part.dollars or 0
    priced = all(part.dollars is not None for part in parts)
    calls = count(len(by_call), "call")
    return Waste(
        code=code,
        cost_usd=round(sum(by_call.values()), 10) if priced else None,
        tokens=sum(part.tokens for part in parts),
        message=_MESSAGES[code].format(calls=calls, **figures),
        calls=sorted(by_call, key=by_call.__getitem__, reverse=True),
    )


def _unused(run: Run, calls: list[Call]) -> Iterator[Call]:
    """Yield the calls whose work reached neither the script's later steps nor the files.

    The journal does not say which results a script read, so one that it could have read is used.
    """
    if not (run.attempts and isinstance(run.latest.outcome, ev.Returned)):
        # A resume may yet take up any of them.
        return
    every = (call for attempt in run.attempts for call in attempt.calls)
    taken_up = {each.made_index for call in every for each in (call.origin, call.continued) if each}
    unheeded = {
        attempt.number: set(_deliveries_after_last_command(attempt)) for attempt in run.own_attempts
    }
    for call in calls:
        attempt = run.attempts[call.attempt - 1]
        if call.made_index in taken_up or call.wrote:
            continue
        if call.answer is None:
            is_unused = isinstance(attempt.outcome, ev.Returned)
        else:
            is_unused = call.is_origin and call.answer.delivery in unheeded[call.attempt]
        if is_unused:
            yield call


def _deliveries_after_last_command(attempt: Attempt) -> Iterator[int]:
    """Yield the deliveries after which the script did nothing more, as its attempt was cut off."""
    # Another client's files may lack what the script did.
    if attempt.commands and not attempt.outcome and not attempt.imported:
        last = attempt.commands[-1].after
        for event in takewhile(lambda each: each.delivery != last, reversed(attempt.deliveries)):
            yield event.delivery


def _schema_retries(call: Call) -> Iterator[ev.RequestMade]:
    """Yield the requests that would not have been made, had the first answer fitted."""
    if "schema" not in call.made.options:
        return
    rejected = False
    for try_ in call.tries:
        yield from try_.requests if rejected else _answered_again(try_)
        rejected |= try_.failed is not None and try_.failed.error.kind == "schema"


def _answered_again(try_: Try) -> list[ev.RequestMade]:
    """Claude Code checks answers itself, within a try.

    An answer is the one tool call that the journal leaves out, so a request that stopped for a
    tool, and began none, gave an answer.
    """
    requests = [each for each in try_.requests if not each.aggregated]
    if try_.started.tools != "reported" or len(requests) < 2:
        return []
    began = [tool.started for tool in try_.tools.values()]
    answers = [
        index
        for index, (request, following) in enumerate(pairwise([*requests, requests[-1]]))
        if request.stop == "tool_use"
        and not any(request.started <= at <= max(request.at, following.started) for at in began)
    ]
    return requests[answers[0] + 1 : answers[-1] + 1] if answers else []


def _costly(calls: list[Call], bill: _Bill) -> list[Waste]:
    dollars, tokens = {}, {}
    for call in calls:
        paid = [bill.paid(request) for request in call.requests]
        if None in paid:
            # A share of a total that is not known would be a guess.
            return []
        if spent := sum(filter(None, paid)):
            dollars[call.ref], tokens[call.ref] = spent, call.usage.tokens
    total = sum(dollars.values())
    left = dict(dollars)
    for part in (part for parts in bill.claimed.values() for part in parts):
        left[part.call.ref] -= part.dollars or 0
        tokens[part.call.ref] -= part.tokens
    ranked = sorted((c for c in calls if c.ref in left), key=lambda c: left[c.ref], reverse=True)
    usual = median(dollars.values()) if dollars else 0
    few = ranked[: min(MOST_COSTLY, len(ranked) // 5)]
    # One call has to write the prefix that all share, and that does not make it a costly one.
    writes = cache_use.written_for_others(calls)
    shared = {call.ref: bill.beyond(call, first, instead) or 0 for call, first, instead in writes}
    few = [c for c in few if left[c.ref] - shared.get(c.ref, 0) >= COSTLY_FACTOR * usual]
    if sum(left[call.ref] for call in few) <= total / 2:
        return []
    parts = [_Part(call, left[call.ref], tokens[call.ref]) for call in few]
    share = sum(dollars[call.ref] for call in few) / total
    return [_summed("costly-calls", parts, paid=len(ranked), share=share)]
