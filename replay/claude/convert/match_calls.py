"""Runs a launch's script again, and answers each call with the client call that recorded it.

The two are matched by key, and failing that by prompt. Results that the client took from its cache
come first, then child workflows, then live results in the journal's order. Timers run on the
transcripts' clock.
"""

import heapq
import re
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property
from itertools import groupby
from operator import attrgetter
from typing import Literal

from msgspec import Struct

from flowtape._recorder.errors import ScriptError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.stored import bytes_on_disk, loaded
from flowtape._recorder.script import protocol
from flowtape._recorder.script.source import Script
from flowtape._replay.claude.convert.keys import FlatChain, Scheme, traced_input
from flowtape._replay.claude.files.journal import UNKNOWN_FAILURE
from flowtape._replay.claude.files.model import ClientCall, ClientLaunch
from flowtape._replay.claude.files.spill import Spill, digest_of
from flowtape._replay.claude.files.transcripts import plain_lines

# Cached results come as they first came, after any child workflow; or, from some clients, at once.
CacheOrder = Literal["recorded", "asked"]

BATCH = 512
BATCH_BYTES = 1 << 20
CALL_CAP = 1000
OVER_THE_CAP = ev.Failure(kind="limit", message=f"Workflow agent() call cap reached ({CALL_CAP}).")
# A script that only polls would never end.
MOST_IDLE_TIMERS = 10_000
# Closer than this, in microseconds, the transcripts' times cannot say who won a race.
CLOSE_RACE = 150_000
_WAITS_FOR_MORE = re.compile(r"\bsetTimeout\b|\bworkflow\s*\(")


class Delivery(Struct, gc=False):
    """A delivery: a client call's result or failure for a call, a timer, or a child."""

    kind: Literal["call", "timer", "child"]
    number: int
    client_call: ClientCall | None = None
    failure: ev.Failure | None = None
    throws: bool = False
    script: Script | None = None
    delivery: int = 0
    at: int = 0


class Trace(Struct):
    """One run of the script. Only its first `trusted` steps are known to be what the client did."""

    script: Script | None = None
    steps: list[protocol.Output | Delivery] = []
    trusted: int | None = None
    # By call number.
    client_calls: dict[int, ClientCall] = {}
    cached: set[int] = set()
    outcome: ev.Returned | ev.Threw | None = None
    logs: list[str] = []
    # Calls that found their client call only by its prompt.
    unkeyed: list[ev.CallMade] = []
    followed: bool = False
    raced: bool = False
    lost_children: list[str] = []


class CallIndex:
    """Client calls by key and by prompt. Each is taken once."""

    def __init__(self, client_calls: Iterable[ClientCall]) -> None:
        self._all = list(client_calls)
        self.left = set(self._all)
        self._by_key: dict[str | None, deque[ClientCall]] = defaultdict(deque)
        for client_call in self._all:
            self._by_key[client_call.key].append(client_call)

    @cached_property
    def _by_text(self) -> dict[Hashable, deque[ClientCall]]:
        """By a prompt's digest, or by a preview's start. Where all keys fit, it is never made."""
        found: dict[Hashable, deque[ClientCall]] = defaultdict(deque)
        for client_call in self._all:
            if client_call.prompt is not None:
                found[digest_of(plain_lines(client_call.prompt))].append(client_call)
            elif client_call.preview is not None:
                found[_start_of(client_call.preview)].append(client_call)
        return found

    def with_key(self, call: ev.CallMade) -> ClientCall | None:
        return self._take(self._by_key.get(call.client_key))

    def with_prompt(self, call: ev.CallMade) -> ClientCall | None:
        client_call = self._take(self._by_text.get(digest_of(plain_lines(call.prompt))))
        return client_call or self._take(self._by_text.get(_start_of(call.prompt)))

    def _take(self, client_calls: deque[ClientCall] | None) -> ClientCall | None:
        while client_calls:
            if (client_call := client_calls.popleft()) in self.left:
                self.left.remove(client_call)
                return client_call
        return None


def _start_of(prompt: str) -> str:
    """Return a prompt's start, short enough that the run file's preview of it gives the same."""
    return " ".join(loaded(prompt).lstrip()[:150].split())


class CallMatcher:
    def __init__(
        self,
        launch: ClientLaunch,
        script: Script,
        earlier: Sequence[ClientCall],
        way: tuple[Scheme, CacheOrder],
        find_child: Callable[[ev.ChildAsked], Script],
        last_delivery: int,
    ) -> None:
        """`earlier` are the results that the client may have had cached, the newest first."""
        self.trace = Trace(script)
        self._launch, self._find_child, self._delivery = launch, find_child, last_delivery
        self._scheme, self._cache_order = way
        self._live, self._cache = CallIndex(launch.client_calls), CallIndex(earlier)
        live_keys = {client_call.key for client_call in launch.client_calls}
        keys = live_keys.union(client_call.key for client_call in earlier)
        self._flat = FlatChain(lambda _, key: key in keys, launch.version)
        self.cached_salts = {
            client_call.key: client_call.salt
            for client_call in earlier
            if client_call.key and client_call.salt and client_call.key not in live_keys
        }
        self._places: dict[int, int] = {}
        ended = [
            client_call for client_call in launch.client_calls if client_call.closed is not None
        ]
        self._endings = deque(sorted(ended, key=attrgetter("closed")))
        self._waiting: dict[ClientCall, ev.CallMade] = {}
        self._at_once: list[tuple[float, int, Delivery]] = []
        self._children: deque[ev.ChildAsked] = deque()
        self._timers: list[tuple[int, int]] = []
        self._cleared: set[int] = set()
        self._sent: list[Delivery] = []
        self._parts: list[protocol.Output] = []
        self._spill = Spill()
        self._clock, self._idle_timers, self._any_key_fits = launch.at, 0, False
        # Several results can go in one step if nothing that they wake could come between them.
        self._batch = 1 if earlier or _WAITS_FOR_MORE.search(script.body) else BATCH

    def take_part(self, commands: list[protocol.Output]) -> None:
        for command in commands:
            if isinstance(command, ev.CallMade):
                command.prompt = self._spill.prompt(command.prompt)
        self._parts += commands

    async def exchange(self, commands: list[protocol.Output]) -> Sequence[protocol.Input] | None:
        self.take_part(commands)
        commands, self._parts = self._parts, []
        unrecorded = deque(self._sent)
        for after, woken in groupby(commands, lambda command: getattr(command, "after", 0)):
            while unrecorded and unrecorded[0].delivery <= after:
                self.trace.steps.append(unrecorded.popleft())
            for command in woken:
                self._take(command)
        self.trace.steps += unrecorded
        self._settle_flat_keys()
        self._sent = [] if self.trace.outcome else self._next()
        if not self._sent:
            self._conclude()
        return [self._input(given) for given in self._sent] or None

    def _take(self, command: protocol.Output) -> None:
        match command:
            case ev.CallMade():
                self._places[command.call] = len(self.trace.steps)
                if self._scheme == "flat":
                    self._flat.pending.append(command)
                else:
                    self._find_client_call(command)
            case ev.TimerSet():
                heapq.heappush(self._timers, (self._clock + 1000 * command.ms, command.timer))
            case ev.TimerCleared():
                self._cleared.add(command.timer)
            case ev.ChildAsked():
                self._children.append(command)
            case ev.Logged():
                self.trace.logs.append(command.text)
            case ev.Returned() | ev.Threw():
                self.trace.outcome = command
        self.trace.steps.append(command)

    def _settle_flat_keys(self) -> None:
        """A call waits for its key only while a delivery may yet bring the one that came first."""
        while True:
            for call in self._flat.confirmed():
                self._find_client_call(call)
            is_due = self._endings and self._endings[0] in self._waiting
            can_go_on = (is_due or self._at_once or self._children) and not self.trace.outcome
            if can_go_on or not self._flat.pending:
                return
            self._find_client_call(self._flat.take())

    def _find_client_call(self, call: ev.CallMade) -> None:
        live = self._live.with_key(call)
        client_call = live or self._cache.with_key(call)
        self._any_key_fits |= client_call is not None
        if client_call is None:
            client_call = live = self._live.with_prompt(call)
            # In a launch that was cut short, an unmatched call may simply have been queued.
            if not client_call and (self._launch.finished or not self._any_key_fits):
                client_call = self._cache.with_prompt(call)
            if client_call and (client_call.key or client_call.done):
                self.trace.unkeyed.append(call)
        if client_call is None:
            return self._unrecorded(call)
        self.trace.client_calls[call.call] = client_call
        if live:
            self._waiting[client_call] = call
        else:
            self.trace.cached.add(call.call)
            turn = (client_call.closed or 0) if self._cache_order == "recorded" else 0
            cached = Delivery("call", call.call, client_call, client_call.failure)
            heapq.heappush(self._at_once, (turn, call.call, cached))
        return None

    def _unrecorded(self, call: ev.CallMade) -> None:
        if (
            call.call > CALL_CAP >= len(self._launch.client_calls)
            and len(self.trace.client_calls) == CALL_CAP
        ):
            refusal = Delivery("call", call.call, failure=OVER_THE_CAP, throws=True)
            heapq.heappush(self._at_once, (0, call.call, refusal))
        else:
            self._stop_trusting(self._places[call.call])

    def _stop_trusting(self, place: int | None = None) -> None:
        known = (self.trace.trusted, place, len(self.trace.steps))
        self.trace.trusted = min(each for each in known if each is not None)

    def _next(self) -> list[Delivery]:
        if self._at_once and (self._cache_order == "asked" or not self._children):
            return [heapq.heappop(self._at_once)[2]]
        if self._children:
            return [self._load(self._children.popleft())]
        while self._timers and self._timers[0][1] in self._cleared:
            heapq.heappop(self._timers)
        results: list[Delivery] = []
        room = BATCH_BYTES
        while len(results) < self._batch and self._endings and self._endings[0] in self._waiting:
            if room <= 0 or self._timer_wins(self._endings[0]):
                break
            room -= bytes_on_disk(self._endings[0].value)
            results.append(self._end(self._endings.popleft()))
        return results or self._when_no_result_is_due()

    def _timer_wins(self, client_call: ClientCall) -> bool:
        if not self._timers:
            return False
        due = self._timers[0][0]
        self.trace.raced |= not client_call.ended or abs(due - client_call.ended) < CLOSE_RACE
        return due < client_call.ended

    def _when_no_result_is_due(self) -> list[Delivery]:
        if not (self._endings or self._live.left or self._launch.finished):
            return []
        if self._timers and self._idle_timers < MOST_IDLE_TIMERS:
            self._idle_timers += 1
            due, timer = heapq.heappop(self._timers)
            self._clock = max(self._clock, due)
            return [Delivery("timer", timer, at=self._clock)]
        if failed := next(
            (client_call for client_call in self._waiting if client_call.failure), None
        ):
            self._endings.remove(failed)
            return [self._end(failed)]
        # Old clients write no line for a failure, yet the script went on.
        if silent := next(
            (client_call for client_call in self._waiting if client_call.closed is None), None
        ):
            self._stop_trusting()
            return [self._end(silent)]
        return []

    def _end(self, client_call: ClientCall) -> Delivery:
        call, self._idle_timers = self._waiting.pop(client_call), 0
        self._clock = max(self._clock, client_call.ended)
        given = Delivery("call", call.call, client_call, client_call.failure, at=self._clock)
        if not client_call.done:
            given.failure = client_call.failure or UNKNOWN_FAILURE
            # Refused, stalled every time, or without a valid structured answer.
            by_signs = len(client_call.tries) != 1 or "schema" in call.options
            given.throws = by_signs if client_call.throws is None else client_call.throws
        return given

    def _load(self, asked: ev.ChildAsked) -> Delivery:
        try:
            return Delivery("child", asked.child, script=self._find_child(asked))
        except ScriptError as error:
            self._stop_trusting()
            self.trace.lost_children.append(asked.name or asked.path or "")
            return Delivery(
                "child", asked.child, failure=ev.Failure(kind="child", message=str(error))
            )

    def _input(self, given: Delivery) -> protocol.Input:
        self._delivery = given.delivery = delivery = self._delivery + 1
        given.at = given.at or self._clock
        error = given.failure.message if given.failure else None
        if given.kind == "timer":
            return protocol.Fire(delivery=delivery, timer=given.number)
        if given.kind == "child":
            if given.script is None:
                return protocol.Load(delivery=delivery, child=given.number, error=error)
            return traced_input(protocol.load(given.script, given.number, delivery), self._scheme)
        result = protocol.Result(
            delivery=delivery, call=given.number, value=None, error=error, throws=given.throws
        )
        if client_call := given.client_call:
            result.value, result.note = ev.present(loaded(client_call.value)), client_call.salt
            requests = (each for try_ in client_call.tries for each in try_.requests)
            result.spent = sum(each.usage.output_tokens for each in requests)
        return result

    def _conclude(self) -> None:
        trace, launch = self.trace, self._launch
        came_to_its_end = trace.outcome is not None or not launch.finished
        cache_is_used = launch.cached is None or not self._cache.left
        trace.followed = came_to_its_end and cache_is_used and not self._live.left
        if trace.lost_children and trace.outcome is None:
            trace.followed = False
        if trace.followed:
            trace.trusted = None
