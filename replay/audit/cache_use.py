"""Finds the requests that got nothing from the provider's prompt cache, from counts and times.

A journal has no cache keys. So a write counts as read if any later request may have read it, and a
miss counts as an expiry only where the same prefix is known to have been there. Each finding comes
with the usage that the request would have had otherwise.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate

from msgspec.structs import replace

from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Call
from flowtape._recorder.platform.clock import SECOND

LIFETIME = 300 * SECOND
LONG_LIFETIME = 3600 * SECOND

Miss = tuple[Call, ev.RequestMade, ev.Usage]


def expired(calls: list[Call]) -> Iterator[Miss]:
    """Yield the requests that would have read a prefix, had they come sooner."""
    for call, request, _, missed in _expiries(calls):
        yield call, request, _with_fewer_writes(request.usage, missed, read=missed)


def _expiries(calls: list[Call]) -> Iterator[tuple[Call, ev.RequestMade, ev.RequestMade, int]]:
    """Yield each late request, the one before it, and the tokens that it did not find."""
    for requests in _by_model(calls):
        # The latest request of each conversation, and the latest to cache a prefix of each size.
        of_call: dict[int, ev.RequestMade] = {}
        of_size: dict[int, ev.RequestMade] = {}
        lifetime = LIFETIME
        for call, request in requests:
            if request.aggregated:
                continue
            usage = request.usage
            before = of_call.get(call.made_index)
            before = before or (of_call.get(call.continued.made_index) if call.continued else None)
            # A conversation that shrank was compacted, and has a new prefix.
            if not before or before.usage.input_tokens > usage.input_tokens:
                before = of_size.get(_prefix(usage)) if usage.cache_write_tokens else None
            if before and request.started - before.started > lifetime:
                missed = min(_prefix(before.usage), usage.input_tokens) - usage.cache_read_tokens
                if missed > 0:
                    yield call, request, before, missed
            of_call[call.made_index] = of_size[_prefix(usage)] = request
            if usage.cache_write_tokens:
                lifetime = LONG_LIFETIME if usage.cache_write_1h_tokens else LIFETIME


def unread(calls: list[Call]) -> Iterator[Miss]:
    """Yield the requests that wrote a prefix, of which most was never read.

    An agent cannot know which request is its last, so one that read its own writes wasted none.
    A write that expired is told of once, with the request that came too late for it.
    """
    outlived = {id(before) for _, _, before, _ in _expiries(calls)}
    for requests in _by_model(calls):
        cached: dict[int, int] = {}
        first_read: dict[int, int] = {}
        readers: set[int] = set()
        # What each request read that its own conversation had not cached.
        foreign: list[int] = []
        for call, request in requests:
            key, read = call.made_index, request.usage.cache_read_tokens
            if key in first_read and read > first_read[key]:
                readers.add(key)
            first_read.setdefault(key, read)
            foreign.append(read if read > cached.get(key, 0) else 0)
            cached[key] = max(cached.get(key, 0), _prefix(request.usage))
        # Clocks and queues blur the order, so any request that ended after a write began counts.
        ended = sorted(zip((request.at for _, request in requests), foreign, strict=True))
        most_from = [*accumulate((read for _, read in reversed(ended)), max, initial=0)][::-1]
        for call, request in requests:
            usage = request.usage
            if request.aggregated or call.made_index in readers or id(request) in outlived:
                continue
            later = most_from[bisect_left(ended, (request.started, 0))]
            never = _prefix(usage) - max(usage.cache_read_tokens, later)
            if 2 * never > _prefix(usage):
                yield call, request, _with_fewer_writes(usage, never)


def written_for_others(calls: list[Call]) -> Iterator[Miss]:
    """Yield calls' first requests that wrote a prefix with which other calls could then begin."""
    for requests in _by_model(calls):
        firsts = [(call, request) for call, request in requests if request is call.requests[0]]
        shared = max((request.usage.cache_read_tokens for _, request in firsts), default=0)
        for call, request in firsts:
            usage = request.usage
            if (tokens := min(usage.cache_write_tokens, shared - usage.cache_read_tokens)) > 0:
                yield call, request, _with_fewer_writes(usage, tokens, read=tokens)


def tokens_between(usage: ev.Usage, instead: ev.Usage) -> int:
    """Return how many tokens would have been billed as another kind."""
    return max(
        instead.cache_read_tokens - usage.cache_read_tokens,
        usage.cache_write_tokens - instead.cache_write_tokens,
    )


def _by_model(calls: list[Call]) -> Iterable[list[tuple[Call, ev.RequestMade]]]:
    """Each model has its own cache. Its requests come in the order in which they began."""
    found = defaultdict(list)
    for call in calls:
        for request in call.requests:
            if request.usage.input_tokens:
                found[request.response_model or request.model].append((call, request))
    return [sorted(each, key=lambda pair: pair[1].started) for each in found.values()]


def _prefix(usage: ev.Usage) -> int:
    """Return how many of a request's tokens were in the cache after it."""
    return usage.cache_read_tokens + usage.cache_write_tokens


def _with_fewer_writes(usage: ev.Usage, fewer: int, read: int = 0) -> ev.Usage:
    written = max(0, usage.cache_write_tokens - fewer)
    return replace(
        usage,
        cache_read_tokens=usage.cache_read_tokens + read,
        cache_write_tokens=written,
        cache_write_1h_tokens=min(usage.cache_write_1h_tokens, written),
    )
