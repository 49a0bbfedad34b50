"""Which timers may have won a race against calls that the user now wants run again.

The journal does not say which timers are timeouts. The signs are that a call was still open when
the timer fired, that both stem from one delivery, and that the script's end did not wait for it.

The guesses err in known ways:

- A `parallel()` branch that only sleeps wakes nothing, like a timeout that lost (`rule.py`). An
  edit of a writing call elsewhere can then re-run what follows that `parallel()`.
- `--rerun` of a call that ran beside a sleep can re-run what follows the sleep.
- After an edit, races are looked for only in a script that `_RACE` matches. There the timer that
  was set next to a call counts as its timeout, even if it is only a sleep.
- So an edit alone misses a race built from `new Promise`, and a second timeout around a call's
  own. `--rerun` finds both.
"""

import math
import re
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter

from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Attempt, Run

_RACE = re.compile(
    r"Promise\s*\.\s*(race|any)\b|\bFIRST_COMPLETED\b"
    r"|\b(asyncio\.wait|wait_for|as_completed|timeout|timeout_at)\("
)
_Question = ev.CallMade | ev.TimerSet | ev.ChildAsked


def has_races(run: Run, attempt: Attempt) -> bool:
    """Return whether its scripts use one of the usual ways to wait for the first of several."""
    scripts = {each.source for each in (attempt.started.script, *attempt.children.values())}
    return any(_RACE.search(run.sources[each]) for each in scripts)


def timers_that_beat(attempt: Attempt, keys: set[str]) -> set[int]:
    """Return the deliveries of timers that beat a call with such a key, or one that it led to."""
    causes, beside = _causes(attempt), defaultdict(list)
    for delivery, cause in causes.items():
        if type(cause) is ev.TimerSet:
            beside[cause.after].append(delivery)
    found: set[int] = set()
    for call, ended in _overtaken(attempt, causes):
        is_rerun = False
        for each in _leading_to(call, causes):
            if is_rerun := is_rerun or (type(each) is ev.CallMade and each.key in keys):
                found.update(fired for fired in beside[each.after] if call.after < fired < ended)
    return found


def beaten_calls(attempt: Attempt) -> dict[int, set[int]]:
    """Return, by a timer's delivery, the calls that it beat and those that led to them.

    Nobody asked for these to run again, and a sleep that is taken for a timeout costs its branch's
    results. So only the timers nearest to a call count, or if it has none, to what led to it.
    """
    fired = {e.timer: e.delivery for e in attempt.deliveries if type(e) is ev.TimerFired}
    if not fired:
        return {}
    causes, own = _causes(attempt), _nearest_timers(attempt)
    timers: dict[int, list[int]] = {}
    for command in attempt.commands:
        if type(command) is not ev.TimerSet:
            inherited = timers.get(id(causes.get(command.after)), [])
            timers[id(command)] = own.get(id(command)) or inherited
    beaten: dict[int, set[int]] = {}
    for call, ended in _overtaken(attempt, causes):
        for timer in (each for each in timers[id(call)] if call.after < fired.get(each, 0) < ended):
            calls = beaten.setdefault(fired[timer], set())
            for each in _leading_to(call, causes):
                calls.update([each.call] if type(each) is ev.CallMade else ())
                if id(each) in own:
                    break
    return beaten


def _causes(attempt: Attempt) -> dict[int, _Question]:
    """Return the command that each delivery answers."""
    timers = {c.timer: c for c in attempt.commands if type(c) is ev.TimerSet}
    children = {c.child: c for c in attempt.commands if type(c) is ev.ChildAsked}

    def cause(event: ev.Delivery) -> _Question | None:
        if isinstance(event, ev.TimerFired):
            return timers.get(event.timer)
        if isinstance(event, ev.ChildLoaded):
            return children.get(event.child)
        return attempt.calls[event.call - 1].made

    # Someone else's journal may answer what was never asked, or have an answer wake its own call.
    found = ((event.delivery, cause(event)) for event in attempt.deliveries)
    return {delivery: each for delivery, each in found if each and each.after < delivery}


def _leading_to(command: _Question | None, causes: dict[int, _Question]) -> Iterator[_Question]:
    """Yield a command, the one whose answer woke it, and so on."""
    while command:
        yield command
        command = causes.get(command.after)


def _overtaken(
    attempt: Attempt, causes: dict[int, _Question]
) -> Iterator[tuple[ev.CallMade, float]]:
    """Yield each call that was open when a timer fired and was not awaited, with its delivery."""
    moments = sorted(e.delivery for e in attempt.deliveries if type(e) is ev.TimerFired)
    last = causes.get(attempt.outcome.after) if attempt.outcome else None
    awaited = set(map(id, _leading_to(last, causes)))
    for call in attempt.calls:
        began, ended = call.made.after, call.answer.delivery if call.answer else math.inf
        if id(call.made) not in awaited and bisect(moments, began) != bisect(moments, ended):
            yield call.made, ended


def _nearest_timers(attempt: Attempt) -> dict[int, list[int]]:
    """Return, by the `id` of a call or a child, the timers just before and after it in its step."""
    nearest = defaultdict(list)
    for _, group in groupby(attempt.commands, attrgetter("after")):
        step = list(group)
        for commands in (step, step[::-1]):
            timer = None
            for command in commands:
                if type(command) is ev.TimerSet:
                    timer = command.timer
                elif timer:
                    nearest[id(command)].append(timer)
    return nearest
