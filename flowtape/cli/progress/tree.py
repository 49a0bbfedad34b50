"""One frame of the live tree. It always fits the terminal: what matters most gets the rows."""

from collections.abc import Collection, Iterator
from heapq import nsmallest
from itertools import islice, zip_longest

from rich.cells import cell_len, set_cell_size

from flowtape._exporters import figures
from flowtape._recorder.journal.model import Call
from flowtape._recorder.journal.views.call_report import State, state_of
from flowtape._recorder.platform.clock import SECOND
from flowtape._recorder.text import count
from flowtape.cli.progress.tracker import CallTracker, Phase, tally
from flowtape.cli.text.terminal import one_line

# A text and its style. Text is never parsed for markup.
Piece = tuple[str, str]
Line = list[Piece]

# From the first to get a row to the last. Each has its own mark, for terminals without colour.
MARKS: dict[State, Piece] = {
    "running": ("●", "cyan"),
    "failed": ("✗", "red"),
    "waiting": ("…", "yellow"),
    "unfinished": ("?", "yellow"),
    "done": ("✓", "green"),
    "cancelled": ("–", "yellow"),
    "reused": ("↺", "bright_blue"),
    "queued": ("·", "dim"),
}
SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
MOST_ROWS = 40
DOT: Piece = (" · ", "dim")


def rows_in(height: int) -> int:
    """Return how many rows a frame has above its totals."""
    return max(1, min(height - 2, MOST_ROWS) - 1)


def frame(tracker: CallTracker, statuses: Collection[str], width: int, height: int) -> list[Line]:
    rows = rows_in(height)
    phases, hidden = _choose_phases(tracker, max(1, rows // 3))
    planned = [each for each in tracker.attempt.started.script.phases if each not in tracker.phases]
    above = [[(f"… {count(hidden, 'other phase')}", "dim")]] if hidden else []
    below = [[("· then " + ", ".join(map(one_line, planned)), "dim")]] if planned else []
    below = below if tracker.live else []
    chosen = _choose_calls(phases, statuses, rows - len(phases) - len(above) - len(below))
    label_width = _label_width([call for calls in chosen.values() for _, call in calls], width)
    lines = [*above]
    for title, phase in phases.items():
        lines.append(_phase_line(title, phase))
        lines += (_call_line(tracker, state, call, label_width) for state, call in chosen[title])
    return [fit(line, width) for line in [*[*lines, *below][:rows], _totals(tracker, statuses)]]


def list_frame(
    tracker: CallTracker, statuses: Collection[str], chosen: Call, width: int, height: int
) -> list[Line]:
    """The calls on either side of the chosen one, in the order in which they were made."""
    room = max(0, rows_in(height) - 2)
    before, after = (tracker.beside(chosen.number, statuses, count) for count in (-room, room))
    before = before[: max(room // 2, room - len(after))]
    calls = [*reversed(before), chosen, *after[: room - len(before)]]
    label_width = _label_width(calls, width)
    phase = chosen.made.phase
    lines = [_phase_line(phase, tracker.phases[phase])]
    for call in calls:
        line = _call_line(tracker, state_of(call, live=tracker.live), call, label_width)
        if call is chosen:
            (mark, colour), number, (label, _), *rest = line
            line = [(f">{mark[1:]}", colour), number, (label, "reverse"), *rest]
        lines.append(line)
    return [fit(line, width) for line in [*lines[-rows_in(height) :], _totals(tracker, statuses)]]


def call_frame(
    tracker: CallTracker, call: Call, rows: list[Line], top: int, width: int, height: int
) -> list[Line]:
    """One call, with as many of its rows from `top` on as fit."""
    shown = rows[top : top + rows_in(height) - 1]
    state = state_of(call, live=tracker.live)
    heading = _call_line(tracker, state, call, _label_width([call], width))
    foot = _totals(tracker, ())
    if len(shown) < len(rows):
        foot = [(f"rows {top + 1:,}–{top + len(shown):,} of {len(rows):,}", "dim"), DOT, *foot]
    return [fit(line, width) for line in [heading, *shown, foot]]


def _label_width(calls: list[Call], width: int) -> int:
    widest = max((cell_len(one_line(call.label)) for call in calls), default=0)
    return min(widest, max(12, width // 3))


def _totals(tracker: CallTracker, statuses: Collection[str]) -> Line:
    totals = [piece for part in tracker.totals() for piece in (DOT, (part, "bold"))][1:]
    if tracker.attempt.dry:
        totals += [DOT, ("dry", "yellow")]
    if statuses:
        totals += [DOT, (f"only {', '.join(statuses)}", "dim")]
    if tracker.pausing and tracker.live:
        totals = [("pausing", "yellow"), DOT, *totals]
    return totals


def _choose_phases(tracker: CallTracker, most: int) -> tuple[dict[str | None, Phase], int]:
    """Keep those with calls running, then those with failures, then the latest."""

    def rank(title: str | None) -> tuple[bool, bool]:
        calls = tracker.phases[title].calls
        return not calls.get("running"), not calls.get("failed")

    kept = set(nsmallest(most, reversed(tracker.phases), key=rank))
    phases = {title: phase for title, phase in tracker.phases.items() if title in kept}
    return phases, len(tracker.phases) - len(phases)


def _choose_calls(
    phases: dict[str | None, Phase], statuses: Collection[str], room: int
) -> dict[str | None, list[tuple[State, Call]]]:
    def candidates(state: State, most: int) -> list[tuple[State, Call]]:
        # The next in the queue and the longest running, but the latest of those that ended.
        order = iter if state in ("queued", "running") else reversed
        queues = (order(phase.calls[state].values()) for phase in reversed(phases.values()))
        in_turn = (call for row in zip_longest(*queues) for call in row if call)
        wanted = not statuses or state in statuses
        return [(state, call) for call in islice(in_turn, max(0, most))] if wanted else []

    # However many calls are running, some failures stay in sight.
    chosen = candidates("running", room - len(candidates("failed", room // 4)))
    for state in list(MARKS)[1:]:
        chosen += candidates(state, room - len(chosen))
    chosen.sort(key=lambda each: each[1].number)
    return {title: [each for each in chosen if each[1].made.phase == title] for title in phases}


def _phase_line(title: str | None, phase: Phase) -> Line:
    line = [("Calls" if title is None else one_line(title, 40), "bold")]
    for index, (state, text) in enumerate(tally(phase.counts)):
        line += [DOT if index else ("  ", ""), (text, MARKS[state][1])]
    if phase.spent.tokens:
        line += [DOT, (f"{figures.tokens(phase.spent)} tokens", "dim")]
    if phase.spent.cost_usd:
        line += [DOT, (figures.cost(phase.spent), "dim")]
    return line


def _call_line(tracker: CallTracker, state: State, call: Call, label_width: int) -> Line:
    mark, colour = MARKS[state]
    if state == "running":
        mark = SPINNER[tracker.clock * 5 // SECOND % len(SPINNER)]
    started, tokens = call.started_at, call.usage.tokens
    took = (
        figures.duration(((call.ended_at or tracker.clock) - started) / SECOND) if started else ""
    )
    # An error needs the room more than an empty column does.
    spent = f"{tokens:>8,}  " if tokens else "" if call.error else " " * 10
    return [
        (f"  {mark} ", colour),
        (f"{call.number:>{len(str(len(tracker.attempt.calls)))}} ", "dim"),
        (_sized(one_line(call.label), label_width), "dim" if state == "queued" else ""),
        (f" {took:>7}  {spent}", "dim"),
        *_doing(tracker, state, call),
    ]


def _doing(tracker: CallTracker, state: State, call: Call) -> Iterator[Piece]:
    if len(call.tries) > 1:
        yield f"try {len(call.tries)}  ", "yellow"
    if call.error:
        yield one_line(call.error.message, 200), "red"
    elif state == "running" and call.asks_a_person:
        yield "waits for an answer", "yellow"
    elif state == "running":
        last = call.tries[-1]
        if not last.failed and (silence := tracker.silence(call)):
            yield f"silent {figures.duration(silence)}  ", "yellow"
        if last.failed:
            yield f"failed: {one_line(last.failed.error.message, 200)}", "yellow"
        elif tool := next((t for t in reversed(last.tools.values()) if t.state == "running"), None):
            yield one_line(tool.name, 40), "cyan"
            yield f" {one_line(tool.summary or '', 200)}", "dim"
    elif state != "done":
        yield state, "dim"
    elif call.denied:
        yield f"denied {one_line(call.denied[0].name, 40)}", "yellow"


def _sized(text: str, cells: int) -> str:
    """Pad or cut a text to a number of the terminal's cells, of which a CJK character takes two."""
    if cell_len(text) <= cells:
        return set_cell_size(text, cells)
    return set_cell_size(text, max(0, cells - 1)) + "…"


def fit(line: Line, width: int) -> Line:
    # The last column stays free: some terminals wrap as soon as it is written.
    fitted: Line = []
    room = width - 1
    for text, style in line:
        if (cells := cell_len(text)) > room:
            return [*fitted, (_sized(text, room), style)] if room > 0 else fitted
        fitted.append((text, style))
        room -= cells
    return fitted
