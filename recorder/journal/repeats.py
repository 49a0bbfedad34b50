"""A call that an earlier attempt made too is journalled as a `repeat`, without its prompt.

Only the lines know of this. A recording holds the `call` event that a `repeat` stands for.
"""

from collections.abc import Hashable
from functools import cached_property

import msgspec
from msgspec import UNSET

from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.fold import MisplacedEvent
from flowtape._recorder.journal.model import Call, Run

_encode = msgspec.json.Encoder().encode


def call_of(repeat: ev.CallRepeated, run: Run) -> ev.CallMade:
    calls = run.attempts[n - 1].calls if 0 < (n := repeat.from_attempt) < len(run.attempts) else ()
    if not 0 < repeat.from_call <= len(calls):
        raise MisplacedEvent("this repeat event does not follow from those before it")
    earlier = calls[repeat.from_call - 1].made
    return ev.CallMade(
        after=repeat.after,
        at=repeat.at,
        call=repeat.call,
        prompt=earlier.prompt,
        options=earlier.options if repeat.options is UNSET else repeat.options,
        label=earlier.label if repeat.label is UNSET else repeat.label,
        phase=earlier.phase if repeat.phase is UNSET else repeat.phase,
        key=earlier.key,
        definition=earlier.definition,
        child=repeat.child,
        line=repeat.line,
    )


class Repeats:
    """Finds the earlier calls that those of a run's latest attempt repeat."""

    def __init__(self, run: Run) -> None:
        self._earlier = run.attempts[:-1]
        self._last = self._earlier[-1].calls if self._earlier else []

    def shortest(self, made: ev.CallMade) -> ev.CallMade | ev.CallRepeated:
        """Return the event to journal for a call that has its key."""
        if not self._earlier or not (call := self._most_alike(made)):
            return made
        earlier = call.made
        # The key alone will not do: in someone else's journal, it may stand beside any prompt.
        if call.prompt != made.prompt or earlier.definition != made.definition:
            return made
        repeat = ev.CallRepeated(
            after=made.after,
            at=made.at,
            call=made.call,
            from_attempt=call.attempt,
            from_call=earlier.call,
            child=made.child,
            line=made.line,
        )
        # As text, because Python takes True for 1.
        if (made.options or earlier.options) and _encode(made.options) != _encode(earlier.options):
            repeat.options = made.options
        if made.label != earlier.label:
            repeat.label = made.label
        if made.phase != earlier.phase:
            repeat.phase = made.phase
        return repeat

    def _most_alike(self, made: ev.CallMade) -> Call | None:
        if made.call <= len(self._last):
            call = self._last[made.call - 1]
            if call.made.key == made.key and call.made.label == made.label:
                return call
        return self._index.get((made.key, made.label, made.phase)) or self._index.get(made.key)

    @cached_property
    def _index(self) -> dict[Hashable, Call]:
        index: dict[Hashable, Call] = {}
        for call in (call for attempt in self._earlier for call in attempt.calls):
            made = call.made
            index[made.key] = index[made.key, made.label, made.phase] = call
        return index
