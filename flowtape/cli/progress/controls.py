"""What the keys do, and the frame that follows: the tree, a list of calls, or one call."""

from collections.abc import Collection
from time import monotonic

from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Call
from flowtape._recorder.journal.storage import orders
from flowtape.cli.progress import tree
from flowtape.cli.progress.call_view import call_rows
from flowtape.cli.progress.line_editor import LineEditor
from flowtape.cli.progress.questions import Questions, send_order
from flowtape.cli.progress.tracker import CallTracker
from flowtape.cli.progress.tree import Line
from flowtape.cli.text.terminal import inline, one_line, say

FILTERS = [(), ("running",), ("failed",), ("done",), ("queued",), ("reused",), ("cancelled",)]
# Keys change their meaning, to or from an answer, only after a break in typing of this length.
BREAK_SECONDS = 1.0
_SAME_AS = {"k": "up", "j": "down", "g": "home", "G": "end", " ": "page-down", "q": "escape"}
_SAME_AS |= {"right": "enter", "left": "escape"}
_ACTIONS: dict[str, ev.Action] = {"s": "stop", "r": "retry", "p": "pause"}


class Controls:
    def __init__(self, tracker: CallTracker, statuses: Collection[str]) -> None:
        self._tracker, self.statuses = tracker, tuple(statuses)
        self._questions, self._editor = Questions(tracker), LineEditor()
        # It stays chosen whatever its state becomes, so that a key never lands on another call.
        self._chosen: Call | None = None
        # The first row shown of the chosen call, if it is open.
        self._top: int | None = None
        self._rows: tuple[object, list[Line]] = (None, [])
        self._page = 1
        # The action that waits for a yes, and why the last key did nothing.
        self._proposed: ev.Action | None = None
        self._refusal = ""
        # Whether Esc has put the questions aside, and whether keys are for one that went away.
        self._put_off = self._typing_on = False
        self._pressed_at = -BREAK_SECONDS

    def catch_up(self) -> None:
        """Bring the next question up, or take away one that was settled elsewhere."""
        if self._questions.withdraw_if_settled():
            self._typing_on, self._editor = bool(self._editor.text), LineEditor()
        self._put_off &= bool(self._tracker.questions)
        if monotonic() - self._pressed_at >= BREAK_SECONDS:
            self._typing_on = False
            if not (self._put_off or self._proposed or self._top is not None):
                self._ask(self._questions.next)

    def press(self, keys: list[str]) -> None:
        self._pressed_at, self._refusal = monotonic(), ""
        for index, key in enumerate(keys, 1):
            if self._questions.current:
                # Enter with more behind it in the same instant is a line break in pasted text.
                self._type("\n" if key == "enter" and index < len(keys) else key)
            elif self._proposed:
                action, self._proposed = self._proposed, None
                if key in ("y", "Y"):
                    self._order(action)
            elif not self._typing_on:
                self._command(_SAME_AS.get(key, key))

    def frame(self, width: int, height: int) -> tuple[list[Line], int | None]:
        """Return the lines, and the cursor's column if an answer is being typed."""
        foot, cursor = [self._key_line()], None
        if call := self._questions.current:
            lead = f"answer {call.number}> "
            text, column = self._editor.shown(max(1, width - len(lead) - 1))
            foot.append([(lead, "bold yellow"), (text, "")])
            cursor = len(lead) + column
            # The question is above the frame, and must not be pushed out of sight by it.
            height = min(height, max(8, height // 3))
        height -= len(foot)
        self._page = max(1, tree.rows_in(height) - 1)
        if not self._chosen:
            lines = tree.frame(self._tracker, self.statuses, width, height)
        elif self._top is None:
            lines = tree.list_frame(self._tracker, self.statuses, self._chosen, width, height)
        else:
            rows = self._rows_of(self._chosen, width)
            self._top = max(0, min(self._top, len(rows) - self._page))
            lines = tree.call_frame(self._tracker, self._chosen, rows, self._top, width, height)
        return [*lines, *(tree.fit(line, width) for line in foot)], cursor

    def _rows_of(self, call: Call, width: int) -> list[Line]:
        version = (call.number, self._tracker.events_of(call), width)
        if self._rows[0] != version:
            self._rows = (version, call_rows(call, width))
        return self._rows[1]

    def _key_line(self) -> Line:
        if self._proposed:
            return [("y/n ", "bold reverse"), (f" {self._consequence(self._proposed)}", "bold")]
        if self._refusal:
            return [(self._refusal, "yellow")]
        if self._questions.current:
            keys = ["Enter send", "Esc answer later"]
        elif not self._chosen:
            keys = ["↑↓ choose a call", "f filter", "p pause"]
        elif self._top is None:
            keys = ["↑↓ move", "Enter open", "s stop", "r retry", "f filter", "p pause", "Esc back"]
        else:
            keys = ["↑↓ scroll", "s stop", "r retry", "p pause", "Esc back"]
        if self._tracker.attempt.imported:
            keys = [each for each in keys if each.split()[0] not in _ACTIONS]
        if self._questions.next and not self._questions.current:
            return [("a answer", "bold yellow"), tree.DOT, (" · ".join(keys), "dim")]
        return [(" · ".join(keys), "dim")]

    def _consequence(self, action: ev.Action) -> str:
        if action == "pause" or not (call := self._chosen):
            return "Pause the run? Calls in flight finish first."
        name = f"call {call.number} [{one_line(call.label, 16)}]"
        if action == "stop":
            return f"Stop {name}? Its work is lost; the script gets null."
        return f"Retry {name}? Its work is lost; it starts afresh."

    def _command(self, key: str) -> None:
        far = 1 << 60
        steps = {"up": -1, "down": 1, "page-up": -self._page, "page-down": self._page}
        if step := (steps | {"home": -far, "end": far}).get(key):
            self._move(step)
        elif key == "enter" and self._chosen:
            self._top = 0 if self._top is None else None
        elif key == "enter":
            self._choose_first()
        elif key == "escape" and self._top is not None:
            self._top = None
        elif key == "escape":
            self._chosen = None
        elif key == "f":
            self._next_filter()
        elif key == "a":
            chosen = self._chosen and self._tracker.questions.get(self._chosen.number)
            self._put_off = False
            self._ask(chosen or self._questions.next)
        elif key in _ACTIONS and self._may(_ACTIONS[key]):
            self._proposed = _ACTIONS[key]

    def _move(self, step: int) -> None:
        calls = self._tracker.attempt.calls
        if self._top is not None:
            self._top = max(0, self._top + step)
        elif abs(step) > max(len(calls), self._page):
            edge = len(calls) + 1 if step > 0 else 0
            self._choose(self._tracker.beside(edge, self.statuses, -1 if step > 0 else 1))
        elif self._chosen:
            self._choose(self._tracker.beside(self._chosen.number, self.statuses, step))
        else:
            self._choose_first()

    def _choose(self, calls: list[Call]) -> None:
        self._chosen = calls[-1] if calls else self._chosen

    def _choose_first(self) -> None:
        beside = self._tracker.beside
        self._choose(beside(0, self.statuses or ("running",), 1) or beside(0, self.statuses, 1))

    def _next_filter(self) -> None:
        at = FILTERS.index(self.statuses) if self.statuses in FILTERS else len(FILTERS)
        present = {state for state, count in self._tracker.counts.items() if count}
        self.statuses = next((each for each in FILTERS[at + 1 :] if each[0] in present), ())
        if self._chosen:
            self._chosen = self._top = None
            self._choose_first()

    def _may(self, action: ev.Action) -> bool:
        attempt, call = self._tracker.attempt, None if action == "pause" else self._chosen
        if not call and action != "pause":
            self._refusal = "First choose a call, with ↑ or ↓."
        else:
            order = orders.new(action, attempt.number, call.number if call else None)
            self._refusal = inline(orders.obstacle(order, attempt) or "")
        return not self._refusal

    def _order(self, action: ev.Action) -> None:
        # The call may have ended while the person made up their mind.
        if self._may(action):
            call = self._chosen.number if self._chosen and action != "pause" else None
            send_order(self._tracker, action, call)

    def _ask(self, call: Call | None) -> None:
        if call and not self._questions.current:
            self._questions.ask(call)

    def _type(self, key: str) -> None:
        if key == "escape":
            self._questions.current, self._put_off, self._editor = None, True, LineEditor()
        elif key != "enter":
            self._editor.press(key)
        elif (text := self._editor.text).strip() and (call := self._questions.current):
            say(f"answer {call.number}> {inline(text)}")
            self._editor = LineEditor()
            self._questions.answer(text)
            # Whatever is typed next is for the next question, if there is one.
            self._ask(self._questions.next)
