"""The keys, without a terminal. tests/real/test_terminal.py presses them in one."""

import re

import pytest
from wcwidth import wcswidth

from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.storage import orders, silence
from flowtape.cli.progress import controls, display, tracker
from flowtape.cli.progress.keyboard import Keyboard
from tests.support.journals import EPOCH, SECOND, Journal


class Seat:
    """Someone in front of a journal's live tree, with a clock that moves only when told to."""

    def __init__(self, folder):
        self.journal, self.seconds = Journal(), 0
        self.journal.recording.path = folder
        self._tracker = tracker.CallTracker(self.journal.recording)
        self._controls = controls.Controls(self._tracker, ())

    def ask(self, prompt="Ship it?"):
        number, after = (
            len(self.journal.attempt.calls) + 1,
            self.journal.recording.run.last_delivery,
        )
        made = {"prompt": prompt, "options": {"backend": "human"}, "after": after}
        self.journal.add(ev.CallMade(call=number, at=EPOCH, **made))
        self.journal.add(ev.TryStarted(call=number, backend="human", at=EPOCH))

    def look(self, width=80, height=24):
        self._tracker.catch_up()
        self._controls.catch_up()
        lines, _ = self._controls.frame(width, height)
        return "\n".join("".join(text for text, _ in line) for line in lines)

    def press(self, *keys):
        self.look()
        for key in keys:
            self._controls.press([key])
        return self.look()

    def orders(self):
        sent = orders.received(self.journal.recording.path)
        return [(each.action, each.call, ev.present(each.value)) for each in sent]


@pytest.fixture
def seat(tmp_path, monkeypatch):
    seat = Seat(tmp_path)
    monkeypatch.setattr(controls, "monotonic", lambda: seat.seconds)
    monkeypatch.setattr(tracker, "now", lambda: EPOCH + seat.seconds * SECOND)
    return seat


def chosen(frame):
    return int(re.search(r"^> . +(\d+)", frame, re.MULTILINE)[1])


def test_moving_follows_the_filter(seat):
    for number in range(1, 1001):
        seat.journal.call("item", start=number <= 640)
    for number in range(1, 601):
        seat.journal.answer(number, error=None if number % 300 else "broke")
    moves = ["down", "up", "end", "down", "home", "up", "page-down", "f", "end", "f", "j", "j", "f"]
    expected = [601, 600, 1000, 1000, 1, 1, 20, 601, 640, 300, 600, 600, 1]
    assert [chosen(seat.press(key)) for key in moves] == expected
    assert "only queued" in seat.press("f") and "only" not in seat.press("f")


def test_only_a_yes_throws_work_away_and_only_that_of_the_chosen_call(seat):
    for label in "abc":
        seat.journal.call(label)
    assert "First choose" in seat.press("s")
    seat.press("f", "down", "s", "enter", "r", "r", "p", "n", "y", "s")
    seat.journal.answer(1)
    assert "already ended" in seat.press("y")
    assert seat.orders() == []
    seat.press("down", "s", "y", "down", "r", "y", "p", "y")
    assert seat.orders() == [("stop", 2, None), ("retry", 3, None), ("pause", None, None)]


def test_an_open_call_follows_its_tools_and_scrolls(seat):
    seat.journal.call("a")
    assert "prompt\n  Do it" in seat.press("down", "enter")
    for number in range(50):
        tool = {"id": str(number), "name": "Grep", "state": "done", "summary": f"\x1b[{number}m"}
        seat.journal.add(ev.ToolUsed(call=1, started=EPOCH, at=EPOCH, **tool))
    assert r"Grep \x1b[0m" in seat.look()
    seat.journal.answer(1)
    assert "Grep \\x1b[49m\nresult\n  done\nrows" in seat.press("end")


@pytest.mark.parametrize(("width", "height"), [(80, 24), (200, 70), (20, 6), (3, 5)])
def test_every_view_fits_the_terminal(seat, width, height):
    for _ in range(100):
        seat.journal.call("日本語" * 30)
    seat.ask()
    for keys in ("日本語" * 99, ["escape"], ["down"], ["enter"], "s"):
        seat.press(*keys)
        lines = seat.look(width, height).split("\n")
        assert len(lines) < height and max(map(wcswidth, lines)) < width


def test_silence_is_told_only_of_the_present_try(seat, tmp_path):
    for label in ("silent", "talking", "silent-before"):
        seat.journal.call(label)
    silence.write(tmp_path, {1: EPOCH + 20 * SECOND, 3: EPOCH - SECOND})
    seat.seconds = 50
    assert re.findall(r"(\w+) .* silent (\S+)", seat.look()) == [("1", "30.0s")]
    (tmp_path / "silent").write_text("{damaged")
    assert "30.0s" not in seat.look()


def test_keys_never_turn_into_an_answer_nor_an_answer_into_keys(seat):
    seat.journal.call("a")
    seat.press("down")
    seat.ask()
    assert "a answer" in seat.press("j", "k", "enter", "escape")
    seat.seconds += 2
    assert seat.press(*"no, ").endswith("answer 2> no, ")
    seat.journal.answer(2)
    seat.press(*"too risky, spy", "enter")
    assert seat.orders() == []


def test_an_answer_can_be_edited_and_is_free(seat):
    seat.ask()
    keys = ["enter", *"junk", "erase-line", *"es no", "erase-word", "backspace", "home", "y"]
    assert "0/1,000 agents" in seat.press(*keys, "enter")
    assert seat.orders() == [("answer", 1, "yes")]


def test_plain_lines_tell_of_a_question_whatever_the_filter(seat, capsys):
    seat.ask("Ship\n\x1b[2Jit?")
    display.start(seat.journal.recording, quiet=False, statuses=("failed",)).close()
    told = r"  waiting 1: Ship \\x1b\[2Jit\?\n    flowtape answer \S+ 1 VALUE\n"
    assert re.search(told, capsys.readouterr().err)


def test_a_keys_code_may_arrive_in_pieces(monkeypatch):
    reads = ["j\x1b", "[", "A\x1b[15~\x1bOB\r\n\x1b", "", "é\x00"]
    monkeypatch.setattr(Keyboard, "read", lambda _: reads.pop(0))
    keyboard = Keyboard(on_leave=print)
    keys = [key for _ in range(5) for key in keyboard.pressed()]
    keyboard.close()
    assert keys == ["j", "up", "down", "enter", "escape", "é"]
