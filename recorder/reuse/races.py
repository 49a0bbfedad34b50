"""Which timers may have won a race against calls that the user now wants run again.

The journal does not say which timers are timeouts. The signs are that a call was still open when
the timer fired, that both stem from one delivery, and that the script's end did not wait for it.
"""

import math
import re
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator

from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Attempt

_RACE = re.compile(
    r"Promise\s*\.\s*(race|any)\b|\b(wait_for|as_completed|FIRST_COMPLETED)\b|\btimeout(_at)?\("
)


def has_races(sources: Iterable[str]) -> bool:
    """Return whether these scripts use one of the usual ways to wait for the first of several."""
    return any(map(_RACE.search, sources))


def timers_that_beat(attempt: Attempt, keys: set[str]) -> set[int]:
    """Return the deliveries of timers that beat a call with such a key, or one that it led to."""
    set_after = {c.timer: c.after for c in attempt.commands if type(c) is ev.TimerSet}
    timers = {
        e.delivery: set_after[e.timer] for e in attempt.deliveries if type(e) is ev.TimerFired
    }
    if not timers:
        return set()
    calls = {call.answer.delivery: call.made for call in attempt.calls if call.answer}
    asked_after = {c.child: c.after for c in attempt.commands if type(c) is ev.ChildAsked}
    children = (e for e in attempt.deliveries if type(e) is ev.ChildLoaded)
    woken_by = timers | {delivery: made.after for delivery, made in calls.items()}
    woken_by |= {each.delivery: asked_after[each.child] for each in children}

    def leading_to(delivery: int | None) -> Iterator[int]:
        while delivery is not None:
            yield delivery
            delivery = woken_by.get(delivery)

    awaited = set(leading_to(attempt.outcome.after)) if attempt.outcome else set()
    moments, beside = sorted(timers), defaultdict(list)
    for fired, after in timers.items():
        beside[after].append(fired)
    found: set[int] = set()
    for call in attempt.calls:
        began, ended = call.made.after, call.answer.delivery if call.answer else math.inf
        if ended in awaited or bisect(moments, began) == bisect(moments, ended):
            continue
        is_rerun = call.made.key in keys
        for delivery in leading_to(began):
            if is_rerun:
                found.update(fired for fired in beside[delivery] if began < fired < ended)
            is_rerun |= delivery in calls and calls[delivery].key in keys
    return found
