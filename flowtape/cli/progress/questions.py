"""Puts an attempt's questions to the person at the terminal, one at a time."""

import sys
from contextlib import suppress
from typing import Any

from msgspec import UNSET

from flowtape._exporters.text import as_text
from flowtape._recorder.context import Context
from flowtape._recorder.errors import InputError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Call
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.storage import orders
from flowtape.cli.progress.keyboard import Keyboard, is_attended
from flowtape.cli.progress.tracker import CallTracker
from flowtape.cli.text.next_step import command, reference_of
from flowtape.cli.text.terminal import one_line, quoted, say


def waiting_lines(tracker: CallTracker, call: Call) -> str:
    """Tell of a question that is not asked here."""
    label = f" {one_line(call.made.label)}" if call.made.label else ""
    run = reference_of(tracker.recording, Context.current().store.runs)
    answer = command("answer", run, str(call.number), "VALUE")
    return f"  waiting {call.number}{label}: {one_line(call.prompt, 200)}\n    {answer}"


def send_order(
    tracker: CallTracker, action: ev.Action, call: int | None = None, value: Any = UNSET
) -> bool:
    """Return whether the order is on its way. If it is not, the person has been told why."""
    try:
        orders.send(tracker.recording.path, orders.new(action, tracker.attempt.number, call, value))
    except (OSError, InputError) as error:
        say(quoted(f"The run could not be told: {error}"))
        return False
    return True


class Questions:
    """Which question is being asked, and what becomes of the text that is typed for it."""

    def __init__(self, tracker: CallTracker) -> None:
        self._tracker = tracker
        self.current: Call | None = None
        # A call goes on waiting until the run has taken its answer in.
        self._answered: set[int] = set()

    @property
    def next(self) -> Call | None:
        waiting = self._tracker.questions.values()
        return next((call for call in waiting if call.number not in self._answered), None)

    def ask(self, call: Call) -> None:
        self.current = call
        label = f" [{one_line(call.made.label)}]" if call.made.label else ""
        say(quoted(f"Call {call.number}{label} asks you:\n{call.prompt}"))
        if (schema := self._tracker.recording.run.options_of(call).get("schema")) is not None:
            say(quoted(f"Answer with JSON that fits:\n{as_text(schema)}"))

    def withdraw_if_settled(self) -> bool:
        """Return whether the question has just gone away, with no answer from here."""
        if not (call := self.current) or call.number in self._tracker.questions:
            return False
        why = "was answered elsewhere" if call.state == "done" else "no longer waits for an answer"
        self.current = None
        say(f"Call {call.number} {why}.")
        return True

    def answer(self, text: str) -> None:
        """The question stays if the text does not fit. A stray Enter is no answer."""
        from flowtape.operations.running.steer import typed_answer

        if not (call := self.current) or not text.strip():
            return
        try:
            value = typed_answer(self._tracker.recording.run, call, text)
        except InputError as error:
            say(quoted(str(error)))
            return
        if send_order(self._tracker, "answer", call.number, value=value):
            self._answered.add(call.number)
            self.current = None


class PlainAsker:
    """Asks where no frame is drawn. The terminal echoes and edits the line, in its usual mode."""

    def __init__(self, recording: Recording) -> None:
        self._tracker, self._keyboard = CallTracker(recording), Keyboard(self._forget_prompt)
        self._questions = Questions(self._tracker)
        self._prompted = self._ended = False
        self._told: Call | None = None

    def listen(self) -> None:
        self._tracker.catch_up()
        questions = self._questions
        if self._ended or not is_attended():
            if (call := questions.next) and call is not self._told:
                self._told = call
                say(waiting_lines(self._tracker, call))
            return
        if questions.current and questions.current.number not in self._tracker.questions:
            self._end_line()
            questions.withdraw_if_settled()
        if not questions.current and (call := questions.next):
            self._keyboard.discard()
            questions.ask(call)
        if not (call := questions.current):
            return
        if not self._prompted:
            self._prompted = True
            with suppress(OSError):
                sys.stderr.write(f"answer {call.number}> ")
                sys.stderr.flush()
        if (text := self._keyboard.read()) is None:
            # Nobody is left to answer, and the run must not wait for ever.
            self._end_line()
            self._ended, self._told = True, call
            send_order(self._tracker, "pause")
        elif text:
            self._prompted = False
            questions.answer(text.removesuffix("\n"))

    def close(self) -> None:
        self._end_line()
        self._keyboard.close()

    def _end_line(self) -> None:
        """Half an answer must reach neither the next question nor a shell."""
        if self._prompted and is_attended():
            self._keyboard.discard()
            say()
        self._forget_prompt()

    def _forget_prompt(self) -> None:
        self._prompted = False
