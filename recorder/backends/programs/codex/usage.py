"""Adds up a try's requests, and finds what the thread's totals hold beyond them."""

from collections import Counter
from contextlib import suppress
from typing import Any

import msgspec

from flowtape._recorder.backends.programs.event_stream import ODD_SHAPE, Event, count_in
from flowtape._recorder.journal import events as ev

# Codex's name for a count -> ours.
_COUNTS = {
    "input_tokens": "input_tokens",
    "output_tokens": "output_tokens",
    "cached_input_tokens": "cache_read_tokens",
    "cache_write_input_tokens": "cache_write_tokens",
    "reasoning_output_tokens": "reasoning_tokens",
}
_NEEDED = ("input_tokens", "output_tokens")


class Meter:
    def __init__(self, *, continues: bool) -> None:
        self._continues = continues
        # What the thread had used before this try, once that is known.
        self._earlier: Counter[str] | None = None if continues else Counter()
        self._reported: Counter[str] = Counter()
        # The thread's usage after the last request in the log, and at the end of the turn.
        self._so_far: Counter[str] = Counter()
        self._total: Counter[str] | None = None
        self._seen: set[tuple[Any, ...]] = set()

    def take_request(self, record: Event, searches: int) -> ev.Usage | None:
        """Return the usage in a record of the log, or None if that came before."""
        counts = _counts(record["usage"])
        if so_far := _counts_if_sound(record.get("thread_token_usage")):
            if (key := (record.get("response_id"), *so_far.items())) in self._seen:
                return None
            self._seen.add(key)
            self._so_far = so_far
            if self._earlier is None:
                self._earlier = so_far - counts - self._reported
        self._reported += counts
        return _usage(counts + Counter(web_searches=searches))

    def take_total(self, usage: Any) -> None:
        self._total = _counts_if_sound(usage)

    def rest(self, *, has_gaps: bool, is_owed: bool) -> ev.Usage | None:
        """Return what no request has reported.

        With `has_gaps` a record may be missing. With `is_owed` that of the last response is.
        """
        has_gaps |= is_owed
        if self._earlier is None:
            # The total of a continued thread includes the tries before it.
            is_unknown = has_gaps or (self._total is not None and not self._reported)
            return ev.Usage(complete=False) if is_unknown else None
        rest = (self._total or self._so_far) - self._earlier - self._reported
        is_made_up = self._total is not None and not self._continues and (bool(rest) or not is_owed)
        complete = is_made_up or not has_gaps
        return _usage(rest, complete=complete) if rest or not complete else None


def _counts(usage: Event) -> Counter[str]:
    named = {ours: count_in(usage, its, needed=its in _NEEDED) for its, ours in _COUNTS.items()}
    return +Counter(named)


def _counts_if_sound(usage: Any) -> Counter[str] | None:
    with suppress(*ODD_SHAPE):
        return _counts(usage)
    return None


def _usage(counts: Counter[str], *, complete: bool = True) -> ev.Usage:
    return msgspec.convert({**counts, "complete": complete}, ev.Usage)
