"""The calls that ask a person. They take no slot, count against no cap, and need no task."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from flowtape._recorder.engine.call_context import CallContext
from flowtape._recorder.engine.deadline import seconds_of
from flowtape._recorder.engine.errors import CallFailed, Paused, stopped_by
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Call
from flowtape._recorder.platform.clock import now
from flowtape._recorder.reuse.answers import kept_answers, questions_of
from flowtape._recorder.reuse.rule import Name
from flowtape._recorder.settings import HUMAN
from flowtape._recorder.text import listed, plural

WAITING = "waiting"


class People:
    def __init__(
        self, context: CallContext, end: Callable[[Call, Any, ev.Failure | None], None]
    ) -> None:
        """`end` gives the script a call's value or its failure."""
        self._context, self._end = context, end
        # The open questions by their calls' numbers, and when those with a `timeoutMs` run out.
        self._open: dict[int, Call] = {}
        self._due: dict[int, float] = {}

    def ask(self, calls: list[Call]) -> None:
        context = self._context
        for call in calls:
            try:
                if call.order:
                    raise stopped_by(call.order)
                if "schema" in call.made.options:
                    context.schema(call.made.options["schema"])
            except CallFailed as failed:
                self._end(call, None, failed.failure)
                continue
            context.record(ev.TryStarted(call=call.number, backend=HUMAN, at=now()))
            self._open[call.number] = call
            if seconds := seconds_of(call.made.options.get("timeoutMs")):
                self._due[call.number] = context.clock.now() + seconds
        for name, call in questions_of(context.run.latest) if calls and self._kept else ():
            if call.number in self._open and (given := self._kept.pop(name, None)):
                context.journal.append(replace(given, attempt=call.attempt, call=call.number))
                self.close(call, given.value, None)

    def close(self, call: Call, value: Any, failure: ev.Failure | None) -> None:
        del self._open[call.number]
        self._due.pop(call.number, None)
        self._end(call, value, failure)

    def is_asking(self, call: Call) -> bool:
        return call.number in self._open

    def expire(self, moment: float) -> None:
        # As with the script's own timers, a pause must not pass for a timeout.
        late = [] if self._context.paused else [n for n, due in self._due.items() if due <= moment]
        for number in late:
            failure = ev.Failure(kind="timeout", message="Nobody answered within timeoutMs.")
            self.close(self._open[number], None, failure)

    def pause_if_waiting(self) -> None:
        """Nothing else can move. Waiting needs no process, unless that asks or must time out."""
        if self._open and not (self._due or self._context.launch.waits_for_people):
            which = f"{plural('call', len(self._open))} {listed(map(str, self._open), 10)}"
            self._context.pause(Paused(WAITING, f"It waits for a person to answer {which}."))

    @cached_property
    def _kept(self) -> dict[Name, ev.OrderGiven]:
        return kept_answers(self._context.run.attempts)
