"""Turns the lines of Claude Code's journal into calls, and gives each to the launch that made it.

The journal marks no resume. Times tell launches apart where transcripts exist; failing that, the
run file's list of agents does, and last the keys: one launch never repeats a key that ended, and
never extends its chain twice from one place.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from sys import intern

from msgspec import UNSET

from flowtape._recorder import values
from flowtape._recorder.errors import JournalError
from flowtape._recorder.journal import events as ev
from flowtape._replay.claude.files import rows
from flowtape._replay.claude.files.model import (
    UNEXPLAINED,
    ClientCall,
    ClientLaunch,
    ClientTry,
    Omission,
)
from flowtape._replay.claude.files.resumes import Chain
from flowtape._replay.claude.files.spill import Spill

_KINDS = ("started", "result", "failed")
UNSTARTED = "result-without-start"
MOST_LAUNCHES = 500
UNKNOWN_FAILURE = ev.Failure(kind="agent", message=UNEXPLAINED)


class Journal:
    """The lines that are known, and the numbers of those that should be and cannot be read."""

    def __init__(self, path: Path | None, spill: Spill) -> None:
        self._spill = spill
        self.lines: list[rows.JournalLine] = []
        self.unreadable: list[int] = []
        # The hash of the first launch's script and args.
        self.input_hash: str | None = None
        for number, text in enumerate(rows.lines_of(path) if path else (), 1):
            if not text.isspace() and not self._take(rows.decode(text, rows.JournalLine)):
                self.unreadable.append(number)

    def _take(self, line: rows.JournalLine | None) -> bool:
        if line is None:
            return False
        if line.type == "launched":
            self.input_hash = self.input_hash or line.input_sha256
        elif line.type in _KINDS:
            if not (line.key or line.agent_id) or (line.type == "result") == (line.result is UNSET):
                return False
            try:
                if line.result is not UNSET:
                    line.result = self._spill.value(values.plain(line.result))
            except values.UnfitValue:
                return False
            # A large journal repeats these many times.
            line.key, line.agent_id = (each and intern(each) for each in (line.key, line.agent_id))
            line.type = intern(line.type)
            self.lines.append(line)
        return True


class CallSorter:
    """Fills launches with calls, and adds each launch that only its calls are a sign of."""

    def __init__(
        self,
        launches: list[ClientLaunch],
        client_tries: dict[str, ClientTry],
        listed: dict[str, ClientLaunch],
    ) -> None:
        """`listed` has the agents that a run file names as live, and that file's launch."""
        self._known, self._client_tries, self._listed = list(launches), client_tries, listed
        self._times = list(accumulate((launch.at for launch in launches), max))
        self._launches = launches
        if not launches or launches[0].resumed:
            launches.insert(0, ClientLaunch())
        self._current = 0
        self._open: dict[str | None, ClientCall] = {}
        self._ended_here: set[str | None] = set()
        self._ended: set[str | None] = set()
        self._chain = Chain()
        self.by_agent: dict[str, ClientCall] = {}

    def sort(self, lines: list[rows.JournalLine]) -> None:
        for place, line in enumerate(lines):
            call = self.by_agent.get(line.agent_id or "")
            if call is None and line.type != "started" and not line.agent_id:
                call = self._open.get(line.key)
            if call is None:
                call = self._start(line, place)
                if line.type == "result":
                    self._note_unstarted(line)
            if line.type != "started":
                self._end(call, line, place)

    def _note_unstarted(self, line: rows.JournalLine) -> None:
        message = (
            f"The journal has a result of {f'agent {line.agent_id}' if line.agent_id else line.key}"
            " and no start for it. Supply the whole journal.jsonl."
        )
        self._launches[self._current].omissions.append(Omission(UNSTARTED, message))

    def add_unjournalled(self, place: int) -> int:
        """Add the agents that left a transcript and no line, and return the place after them.

        Where there is no journal at all, the transcripts' own answers stand in for its results.
        """
        unjournalled = [try_ for id, try_ in self._client_tries.items() if id not in self.by_agent]
        unjournalled.sort(key=lambda try_: (try_.started, try_.id))
        starts = [try_.started for try_ in unjournalled]
        ends = {at: rank for rank, at in enumerate(sorted(try_.ended for try_ in unjournalled), 1)}
        for index, try_ in enumerate(unjournalled):
            call = ClientCall(
                prompt=try_.prompt, tries=[try_], opened=place + index, ended=try_.ended
            )
            if not place and try_.answer is not UNSET and not try_.failure:
                before = max(bisect_left(starts, try_.ended) - 1, index)
                call.value = try_.answer
                call.closed = before + ends[try_.ended] / (len(unjournalled) + 1)
            (self._launch_of(try_) or self._launches[0]).client_calls.append(call)
            self.by_agent[try_.id] = call
        return place + len(unjournalled)

    def _start(self, line: rows.JournalLine, place: int) -> ClientCall:
        try_ = (
            (self._client_tries.get(line.agent_id) or ClientTry(line.agent_id))
            if line.agent_id
            else None
        )
        self._advance(line.key, try_)
        # A stalled agent is replaced by another under the same key.
        if not (line.key and (call := self._open.get(line.key))):
            call = self._open[line.key] = ClientCall(line.key, opened=place)
            self._launches[self._current].client_calls.append(call)
        call.label, call.phase = (call.label or line.label, call.phase or line.phase)
        if try_:
            call.tries.append(try_)
            call.prompt = try_.prompt if call.prompt is None else call.prompt
            call.ended = try_.ended
            self.by_agent[try_.id] = call
        return call

    def _end(self, call: ClientCall, line: rows.JournalLine, place: int) -> None:
        call.key = call.key or line.key
        if line.key and line.key != call.key:
            call.closing_key = line.key
        if line.type == "result":
            call.salt = line.agent_id if call.key in self._ended else None
        call.value, call.closed = line.result, place
        call.failure = None if call.done else UNKNOWN_FAILURE
        self._ended.add(call.key)
        if self._open.get(call.key) is call:
            del self._open[call.key]
            self._ended_here.add(call.key)

    def _launch_of(self, try_: ClientTry) -> ClientLaunch | None:
        if try_.id in self._listed:
            return self._listed[try_.id]
        index = bisect_right(self._times, try_.started) if try_.started else 0
        return self._known[index - 1] if index else None

    def _advance(self, key: str | None, try_: ClientTry | None) -> None:
        launch, launches = self._launch_of(try_) if try_ else None, self._launches
        current, began = launches[self._current], try_.started if try_ else 0
        prompt = try_.prompt if try_ and current.task is None else None
        is_another = self._chain.forks_at(key, prompt) or (
            current.task is None and _has_failed(self._open.get(key) if key else None)
        )
        if launch and launch is not current and launches.index(launch) > self._current:
            self._enter(launches.index(launch))
        elif (key and key in self._ended_here) or _is_after(current, began) or is_another:
            if began or self._current + 1 == len(launches):
                launches.insert(self._current + 1, ClientLaunch(resumed=True))
            if len(launches) > MOST_LAUNCHES:
                raise JournalError(f"The journal repeats its keys more than {MOST_LAUNCHES} times.")
            # The starts just before a repeated one most likely belong with it.
            moved = [] if began else list(_last_starts(current))
            self._enter(self._current + 1)
            launches[self._current].client_calls += reversed(moved)
            self._open = {call.key: call for call in moved}

    def _enter(self, index: int) -> None:
        self._current, self._open, self._ended_here = index, {}, set()
        self._chain.restart()


def _has_failed(call: ClientCall | None) -> bool:
    """Old clients write no line for a failure, so only its transcript tells it from a stall."""
    return bool(call and call.tries and call.tries[-1].failure)


def _is_after(launch: ClientLaunch, at: int) -> bool:
    """An agent that was not awaited can start just after its launch has ended."""
    return bool(launch.ended) and at > launch.ended + 2_000_000


def _last_starts(launch: ClientLaunch) -> Iterator[ClientCall]:
    last_end = max((call.closed or 0 for call in launch.client_calls), default=0)
    while launch.client_calls and launch.client_calls[-1].opened > last_end:
        yield launch.client_calls.pop()


def settle_failures(launch: ClientLaunch) -> None:
    """Explain failures, and put those whose line came late or never where they happened."""
    ends = sorted(
        (call.closed, call.ended) for call in launch.client_calls if call.closed is not None
    )
    times = list(accumulate((at for _, at in ends), max))
    for call in launch.client_calls:
        if call.done:
            if call.tries and call.tries[-1].stopped and call.value == "":
                call.failure = ev.Failure(kind="agent", message=call.tries[-1].stopped)
            continue
        if call.tries and call.tries[-1].failure:
            call.failure, call.throws = call.tries[-1].failure, False
        if call.failure and (call.closed is None or call.failure.kind == "rate_limit"):
            later = bisect_right(times, call.ended)
            place = ends[later][0] - 0.5 if later < len(ends) else float("inf")
            call.closed = max(call.opened + 0.25, min(place, call.closed or place))
