"""Display on stderr while an attempt runs: a live tree on a terminal, and plain lines elsewhere.

It looks at the recording a few times a second, so a run never waits for it call by call.
"""

from __future__ import annotations

import asyncio
import os
import sys
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import asynccontextmanager, closing

from flowtape._exporters import figures
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Call
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.platform.clock import SECOND, now
from flowtape.cli.progress.keyboard import Keyboard, go_on_in_background, in_background
from flowtape.cli.progress.questions import PlainAsker, waiting_lines
from flowtape.cli.progress.tracker import CallTracker, tally
from flowtape.cli.text.terminal import QUOTE, one_line, quoted, say

TICK_SECONDS = 0.2
# How often in each tick it looks for keys.
LISTENS = 6
# Plain lines about calls: this many at once, then one a second. The rest are only counted.
BURST = 50
TOTALS_SECONDS = 10
# The most characters shown of a log line, and of all the lines of one log().
LONGEST_LINE = 2000
LONGEST_LOG = 20_000
_CUT = "… (`flowtape show --all` has the rest)"


@asynccontextmanager
async def follow(
    recording: Recording, *, quiet: bool, statuses: Collection[str] = (), asks: bool = False
) -> AsyncIterator[None]:
    """Report on the latest attempt until the block is left. Notices get through `quiet`.

    With `asks`, questions are put to the person at the terminal even where no tree is drawn.
    """

    async def tick() -> None:
        while True:
            for _ in range(LISTENS):
                await asyncio.sleep(TICK_SECONDS / LISTENS)
                progress.listen()
            progress.report()

    with closing(start(recording, quiet=quiet, statuses=statuses, asks=asks)) as progress:
        ticker = asyncio.create_task(tick())
        try:
            yield
        finally:
            ticker.cancel()


def start(
    recording: Recording, *, quiet: bool, statuses: Collection[str], asks: bool = False
) -> Display:
    go_on_in_background()
    if quiet:
        progress = Display(recording)
    else:
        say(_heading(recording))
        can_draw = sys.stderr and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        progress = (_Tree if can_draw else _Lines)(recording, statuses)
    if asks and not isinstance(progress, _Tree):
        progress.ask_in_lines(recording)
    try:
        progress.report()
    except BaseException:
        # The first report on a large run is long enough for a Ctrl-C, and has taken the terminal.
        progress.close()
        raise
    return progress


def _heading(recording: Recording) -> str:
    run = recording.run
    backend = run.latest.started.settings.backend
    where = f" on {one_line(backend)}" if backend else ""
    dry = " (placeholders, no model is asked)" if run.latest.dry else ""
    again = f", attempt {run.latest.number}" if run.latest.number > 1 else ""
    return f"{one_line(run.name)} {one_line(run.id)}{where}{dry}{again}"


def _said(event: ev.Noted | ev.Logged) -> str:
    if isinstance(event, ev.Noted):
        return quoted(f"note: {event.message}")
    lines = event.text[:LONGEST_LOG].split("\n")
    shown = [line[:LONGEST_LINE] + _CUT * (len(line) > LONGEST_LINE) for line in lines]
    if len(event.text) > LONGEST_LOG and len(lines[-1]) <= LONGEST_LINE:
        shown[-1] += _CUT
    return quoted(QUOTE + "\n".join(shown))


class Display:
    """Of one attempt. By itself it tells only of notices."""

    def __init__(self, recording: Recording) -> None:
        self.attempt = recording.run.latest
        self._noted = 0
        self._asker: PlainAsker | None = None

    def ask_in_lines(self, recording: Recording) -> None:
        self._asker = PlainAsker(recording)

    def listen(self) -> None:
        """Act on what was typed."""
        if self._asker:
            self._asker.listen()

    def report(self) -> None:
        """Tell what is new."""
        for notice in self.attempt.notices[self._noted :]:
            say(_said(notice))
        self._noted = len(self.attempt.notices)

    def close(self) -> None:
        if self._asker:
            self._asker.close()
        self.report()


class _Lines(Display):
    def __init__(self, recording: Recording, statuses: Collection[str]) -> None:
        super().__init__(recording)
        self._tracker, self._statuses = CallTracker(recording), statuses
        # Failures have their own allowance, so that a rush of good news can't drown them.
        self._allowance = {"failed": float(BURST), "other": float(BURST)}
        self._reported_at = self._totalled_at = now()
        self._unlisted = 0

    def report(self) -> None:
        earned, self._reported_at = max(0, now() - self._reported_at) / SECOND, now()
        for kind, left in self._allowance.items():
            self._allowance[kind] = min(BURST, left + earned)
        lines = list(self._lines(self._tracker.catch_up()))
        is_due = now() - self._totalled_at >= TOTALS_SECONDS * SECOND or not self._tracker.live
        if self._unlisted and is_due:
            counts = ", ".join(text for _, text in tally(self._tracker.counts))
            totals = ", ".join(self._tracker.totals())
            lines.append(f"  … {self._unlisted:,} not listed; so far {counts} ({totals})")
            self._unlisted, self._totalled_at = 0, now()
        if lines:
            say("\n".join(lines))

    def _lines(self, events: list[ev.Event | ev.Unknown]) -> Iterator[str]:
        calls = self.attempt.calls
        for event in events:
            if type(event) is ev.Answered or type(event) is ev.Reused:
                call = calls[event.call - 1]
                if self._may_list(state := call.state):
                    yield f"  {state} {call.number} {one_line(call.label)}{_outcome(call)}"
            elif type(event) is ev.TryStarted and calls[event.call - 1].asks_a_person:
                yield from self._question(event.call)
            elif type(event) is ev.TryStarted and "running" in self._statuses:
                if self._may_list("running"):
                    yield f"  running {event.call} {one_line(calls[event.call - 1].label)}"
            elif type(event) is ev.TryFailed:
                call = calls[event.call - 1]
                # A call's last failure is told with its ending.
                if call.ended_at is None and self._may_list("running"):
                    why = one_line(event.error.message, 200)
                    yield f"  running {call.number} {one_line(call.label)}: a try failed: {why}"
            elif type(event) is ev.PhaseEntered:
                yield f"phase {one_line(event.title)}"
            elif type(event) is ev.Logged or type(event) is ev.Noted:
                yield _said(event)

    def _question(self, number: int) -> Iterator[str]:
        if not self._asker and (call := self._tracker.questions.get(number)):
            yield waiting_lines(self._tracker, call)

    def _may_list(self, state: str) -> bool:
        if self._statuses and state not in self._statuses:
            return False
        if self._allowance[kind := "failed" if state == "failed" else "other"] < 1:
            self._unlisted += 1
            return False
        self._allowance[kind] -= 1
        return True


class _Tree(_Lines):
    """In a background job it falls back to plain lines, since the screen is then the shell's."""

    def __init__(self, recording: Recording, statuses: Collection[str]) -> None:
        from flowtape.cli.progress.controls import Controls
        from flowtape.cli.progress.screen import Screen

        super().__init__(recording, statuses)
        self._screen = Screen()
        self._keyboard = Keyboard(on_leave=self._screen.leave)
        self._controls = Controls(self._tracker, statuses)

    def report(self) -> None:
        if in_background():
            go_on_in_background()
            self._screen.leave()
            super().report()
            return
        has_keys = self._tracker.live and self._keyboard.take()
        said = []
        for event in self._tracker.catch_up():
            if type(event) is ev.Logged or type(event) is ev.Noted:
                said.append(_said(event))
            elif type(event) is ev.TryStarted and not has_keys:
                said += self._question(event.call)
        if said:
            say("\n".join(said))
        if has_keys:
            self._controls.catch_up()
        self._draw(has_keys)

    def listen(self) -> None:
        if self._tracker.live and self._keyboard.take() and (keys := self._keyboard.pressed()):
            self._controls.press(keys)
            self._draw(has_keys=True)

    def close(self) -> None:
        with closing(self._keyboard), closing(self._screen):
            self.report()
            if not in_background():
                self._draw(has_keys=False)

    def _draw(self, has_keys: bool) -> None:
        from flowtape.cli.progress import tree

        size = self._screen.size
        if has_keys:
            self._screen.draw(*self._controls.frame(*size))
        else:
            self._screen.draw(tree.frame(self._tracker, self._controls.statuses, *size))


def _outcome(call: Call) -> str:
    if call.error:
        return f": {one_line(call.error.message, 200)}"
    if call.started_at is None or call.ended_at is None:
        return ""
    took, usage = figures.duration((call.ended_at - call.started_at) / SECOND), call.usage
    return f" ({took}, {figures.tokens(usage)} tokens)" if usage.tokens else f" ({took})"
