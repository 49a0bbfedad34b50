"""Foresees which finished calls Claude Code will reuse in a resume, by the client's own rule.

A call is reused if its key has a result, until the first call whose key the journal lacks: from
there on all are paid for. A call that failed or was cut off runs again without ending the reuse,
but so does each call that the journal marks as following a failure.
"""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from flowtape._recorder.journal import events as ev
from flowtape._recorder.script.source import Script
from flowtape._replay.claude.convert.find_script import SourceFinder, trace_launch
from flowtape._replay.claude.convert.keys import drive_keyed, schemes_for
from flowtape._replay.claude.convert.match_calls import CallMatcher, Delivery, Trace
from flowtape._replay.claude.files import rows
from flowtape._replay.claude.files.model import ClientCall, ClientLaunch, ClientRun


class Forecast(Struct, frozen=True):
    """`again` also has calls that the script may no longer make. Only running it would tell."""

    reused: int
    again: list[ClientCall]


class _Resume(CallMatcher):
    """Runs the script for as long as the client would answer it from its journal."""

    def __init__(
        self, run: ClientRun, script: Script, results: Iterable[ClientCall], sources: SourceFinder
    ) -> None:
        launch = ClientLaunch(version=run.launches[-1].version, ending="completed")
        self.scheme = schemes_for(launch.version)[0]
        super().__init__(launch, script, list(results), (self.scheme, "recorded"), sources.child, 0)
        lines = (
            rows.decode(line, rows.JournalLine)
            for line in rows.lines_of(run.path / "journal.jsonl")
        )
        self._last_lines = {line.key: replace(line, result=None) for line in lines if line}
        self._reusing, self._after_failure = True, False
        self._cut_off: list[ev.CallMade] = []
        self.runs_any = False

    def _find_client_call(self, call: ev.CallMade) -> None:
        line = self._last_lines.get(call.client_key)
        if line is None or (line.type == "failed" and not line.marks_followers):
            self._reusing = False
        elif line.type == "failed":
            self._after_failure = True
        elif line.type != "result":
            self._cut_off.append(call)
        elif self._reusing and not (line.follows_failure and self._after_failure):
            return super()._find_client_call(call)
        self.runs_any = True
        return None

    def _next(self) -> list[Delivery]:
        if not self._reusing:
            return []
        if (due := super()._next()) or not self._cut_off:
            return due
        # A call that a usage limit refused has no last line, and finished calls can follow it.
        return [Delivery("call", self._cut_off.pop(0).call)]


async def forecast(run: ClientRun, script: Script, args: Any, sources: SourceFinder) -> Forecast:
    ended = [call for each in run.launches for call in each.client_calls if call.closed is not None]
    results = [call for call in {call.key: call for call in ended}.values() if call.done]
    resume = _Resume(run, script, results, sources)
    await drive_keyed(script, args, resume.scheme, resume.cached_salts, resume)
    reused = set(resume.trace.client_calls.values())
    again = [call for call in await _current(run, sources) if call not in reused]
    return Forecast(len(reused), again if resume.runs_any else [])


async def _current(run: ClientRun, sources: SourceFinder) -> list[ClientCall]:
    """Return the finished calls of the last launch. The journal also has those it superseded."""
    last = run.launches[-1]
    cached = last.cached
    if cached is None:
        # Only the run file lists them, and a killed launch has none.
        earlier = [call for each in run.launches[:-1] for call in each.client_calls if call.done]
        trace = (await trace_launch(last, earlier[::-1], sources, 0))[0] if earlier else Trace()
        cached = [trace.client_calls[call] for call in trace.cached]
    return [call for call in (*cached, *last.client_calls) if call.done]
