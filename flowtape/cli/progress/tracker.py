"""An attempt's calls, sorted by phase and state as events arrive.

Keeping it up takes constant time an event, and reading it takes time by the phase, not by the call.
So progress costs the same at call 100,000 as at call 1.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from flowtape._exporters import figures
from flowtape._recorder.engine.caps import Caps
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Call, Tally
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.storage import silence
from flowtape._recorder.journal.views.call_report import STATES, State, state_of
from flowtape._recorder.platform.clock import SECOND, now

_MOVES = {ev.CallMade, ev.TryStarted, ev.Answered, ev.Reused, ev.CallCancelled}
_REPORTS = {ev.ToolUsed, ev.FilesRead, ev.TryFailed}
_CODES: dict[str, int] = {state: code for code, state in enumerate(STATES, 1)}


class Phase:
    def __init__(self) -> None:
        # In each state, by number, in the order in which they reached it.
        self.calls: defaultdict[State, dict[int, Call]] = defaultdict(dict)
        self.spent = Tally()

    @property
    def counts(self) -> dict[State, int]:
        return {state: len(calls) for state, calls in self.calls.items() if calls}


class CallTracker:
    """Follows the attempt that is the recording's latest when the tracker is made."""

    def __init__(self, recording: Recording) -> None:
        self.recording, self.attempt = recording, recording.run.latest
        # By title, in the order in which they were entered. None holds the calls without one.
        self.phases: defaultdict[str | None, Phase] = defaultdict(Phase)
        self.counts = dict.fromkeys(STATES, 0)
        # The calls that wait for a person, by number.
        self.questions: dict[int, Call] = {}
        self.pausing = False
        # Byte n is the state of call n. Searching bytes finds the next in a state at once.
        self._states = bytearray(1)
        self._event_counts: defaultdict[int, int] = defaultdict(int)
        self._silent: dict[int, int] = {}
        self._live_calls: set[int] = set()
        self._caps = Caps(recording.run)
        self._seen = len(events := recording.events)
        while events[self._seen - 1] is not self.attempt.started:
            self._seen -= 1

    @property
    def live(self) -> bool:
        return self.recording.held and not self.attempt.ended

    @property
    def clock(self) -> int:
        return now() if self.live else self.attempt.last_at

    def catch_up(self) -> list[ev.Event | ev.Unknown]:
        """Take in the events that are new since the last call, and return them."""
        events: list[Any] = self.recording.events[self._seen :]
        calls = self.attempt.calls
        self._seen += len(events)
        moved: dict[int, None] = {}
        self._states += bytes(len(calls) + 1 - len(self._states))
        for event in events:
            if type(event) in _MOVES:
                self._event_counts[event.call] += 1
                moved[event.call] = None
            elif type(event) in _REPORTS:
                self._event_counts[event.call] += 1
            elif type(event) is ev.RequestMade and not event.attempt:
                self._event_counts[event.call] += 1
                self.phases[calls[event.call - 1].made.phase].spent.add(event.usage)
            elif type(event) is ev.PhaseEntered:
                # Calls before it may be in a phase that has to be listed before it.
                self._sort(moved)
                moved.clear()
                self.phases.setdefault(event.title, Phase())
            elif type(event) is ev.OrderGiven:
                self.pausing |= event.action == "pause"
        self._sort(moved)
        if not self.live and (self.counts["queued"] or self.counts["running"]):
            self._sort(range(1, len(calls) + 1))
        self._silent = silence.read(self.recording.path) if self.counts["running"] else {}
        return events

    def beside(self, number: int, statuses: Collection[str], count: int) -> list[Call]:
        """Return the next calls in these states, nearest first. A negative count looks back."""
        codes, states = [_CODES[state] for state in statuses or STATES], self._states
        calls: list[Call] = []
        while len(calls) < abs(count):
            if count > 0:
                places = [states.find(code, number + 1) for code in codes]
            else:
                places = [states.rfind(code, 0, number) for code in codes]
            if not (found := [place for place in places if place > 0]):
                break
            number = min(found) if count > 0 else max(found)
            calls.append(self.attempt.calls[number - 1])
        return calls

    def events_of(self, call: Call) -> int:
        return self._event_counts[call.number]

    def silence(self, call: Call) -> float | None:
        """Return the seconds since a running call was heard from, if the run finds that long."""
        heard_at = self._silent.get(call.number, 0)
        # An earlier time is that of an earlier try, or of an attempt that was killed.
        return (self.clock - heard_at) / SECOND if heard_at >= call.tries[-1].started.at else None

    def totals(self) -> list[str]:
        """Return how far the attempt is, and what the run has used of each cap."""
        settings, spent = self.attempt.started.settings, self._caps.spent
        parts = [
            figures.duration((self.clock - self.attempt.started.at) / SECOND),
            f"{self._caps.calls + len(self._live_calls):,}/{settings.max_agents:,} agents",
        ]
        if self.attempt.dry:
            return parts
        if settings.max_tokens is not None:
            parts.append(f"{figures.tokens(spent)}/{settings.max_tokens:,} tokens")
        elif spent.tokens:
            parts.append(f"{figures.tokens(spent)} tokens")
        if settings.max_cost is not None:
            parts.append(f"{figures.cost(spent)}/${settings.max_cost:,g}")
        elif spent.cost_usd:
            parts.append(figures.cost(spent))
        return parts

    def _sort(self, numbers: Iterable[int]) -> None:
        live = self.live
        for number in numbers:
            call = self.attempt.calls[number - 1]
            self._move(number, call, state_of(call, live=live))

    def _move(self, number: int, call: Call, state: State) -> None:
        before = STATES[code - 1] if (code := self._states[number]) else None
        if state != before:
            calls = self.phases[call.made.phase].calls
            if before:
                del calls[before][number]
                self.counts[before] -= 1
            calls[state][number], self._states[number] = call, _CODES[state]
            self.counts[state] += 1
            if not (call.made.options and call.asks_a_person):
                if call.live and call.is_agent:
                    self._live_calls.add(number)
            elif state == "running" and not self.attempt.dry:
                self.questions[number] = call
            else:
                self.questions.pop(number, None)


def tally(counts: Mapping[State, int]) -> list[tuple[State, str]]:
    """Return a phrase for each state that has calls, always in the same order."""
    return [(state, f"{counts[state]:,} {state}") for state in STATES if counts.get(state)]
