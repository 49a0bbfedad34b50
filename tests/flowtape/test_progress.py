import os
import pty
import re
import termios
from contextlib import suppress

import pytest
from wcwidth import wcswidth

from flowtape._recorder.journal import events as ev
from flowtape.cli.progress import display, tree
from flowtape.cli.progress.tracker import CallTracker
from tests.support.journals import EPOCH, Journal

HOSTILE = r"""
phase('\x1b]0;phase\x07')
log('\x1b[2J [bold]log')
return await agent('hi', { label: '\x9b31m [red]label' })
"""


def frame(journal, statuses=(), width=80, height=24):
    tracker = CallTracker(journal.recording)
    tracker.catch_up()
    lines = tree.frame(tracker, statuses, width, height)
    return ["".join(text for text, _ in line) for line in lines]


def crowd(phases=2):
    """1,000 calls: every 300th failed, the next 40 after 600 are running and the rest queue."""
    journal = Journal(max_tokens=5000, max_cost=2)
    for number in range(1, 1001):
        journal.call(f"item-{number}", phase=f"P{number % phases}", start=number <= 640)
    usage = ev.Usage(input_tokens=1000, output_tokens=200, cost_usd=0.25)
    request = {"provider": "p", "model": "m", "usage": usage, "started": EPOCH, "at": EPOCH}
    journal.add(ev.RequestMade(call=601, **request))
    tool = {"id": "t", "name": "Grep", "state": "running", "summary": "TODO"}
    journal.add(ev.ToolUsed(call=601, started=EPOCH, at=EPOCH, **tool))
    for number in range(1, 601):
        journal.answer(number, error=None if number % 300 else "broke")
    return journal


def on_terminal(cli, *arguments, env=None, hang_up=False):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    env = {"TERM": "xterm-256color", **(env or {})}
    with cli.start(*arguments, stderr=theirs, env=env) as process:
        os.close(theirs)
        drawn = b""
        with suppress(OSError):
            while not (hang_up and b" agents" in drawn) and (chunk := os.read(ours, 65536)):
                drawn += chunk
        os.close(ours)
        return drawn.decode(errors="replace"), process.communicate(timeout=60)[0]


def test_a_crowded_tree_shows_what_runs_what_failed_and_the_caps():
    lines = frame(crowd())
    text = "\n".join(lines)
    assert "P0  20 running · 180 queued · 298 done · 2 failed" in text
    assert re.search(r"601 item-601 .* 1,200  Grep TODO", text)
    assert re.search(r"✗ +300 item-300 .* broke", text)
    assert lines[-1].endswith("640/1,000 agents · ≥1,200/5,000 tokens · ≥$0.2500/$2")


@pytest.mark.parametrize(("width", "height"), [(80, 24), (200, 70), (20, 6), (3, 3)])
@pytest.mark.parametrize("phases", [2, 500])
def test_the_tree_fits_any_terminal(width, height, phases):
    lines = frame(crowd(phases), (), width, height)
    assert len(lines) < height
    assert max(map(wcswidth, lines)) < width


def test_the_tree_filters_by_status():
    assert re.findall(r"item-\d+", "".join(frame(crowd(), ("failed",)))) == ["item-300", "item-600"]


def test_calls_of_a_dead_run_are_unfinished():
    journal = crowd()
    journal.recording.held = False
    text = "\n".join(frame(journal))
    assert "200 unfinished" in text and "running" not in text
    assert "640/1,000 agents" in text


def test_only_agents_count_against_the_cap_on_calls():
    journal = Journal()
    journal.call("agent")
    journal.add(ev.CallMade(call=2, prompt="true", options={"backend": "exec"}, after=0, at=EPOCH))
    journal.add(ev.TryStarted(call=2, backend="exec", at=EPOCH))
    assert "1/1,000 agents" in frame(journal)[-1]


def test_wide_text_lines_up():
    journal = Journal()
    for label in ("plain", "日本語のラベル", "한국어" * 20, "e\u0301te\u0301"):
        journal.answer(journal.call(label))
    assert len({wcswidth(line[: line.index(".0s")]) for line in frame(journal)[1:5]}) == 1


def test_plain_lines_do_not_flood_and_failures_get_through(capsys):
    journal = Journal()
    shown = display.start(journal.recording, quiet=False, statuses=())
    for number in range(1, 10_001):
        journal.answer(journal.call("item"), error="broke" if number == 9000 else None)
        if number % 100 == 0:
            shown.report()
    journal.end()
    shown.close()
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) < 100
    assert "  failed 9000 item: broke" in lines
    assert "9,999 done, 1 failed" in lines[-1]


def test_quiet_lets_only_notices_through(capsys):
    journal = Journal()
    journal.add(ev.Noted(code="a", message="early", at=EPOCH))
    shown = display.start(journal.recording, quiet=True, statuses=())
    journal.answer(journal.call("item"))
    journal.add(ev.Logged(text="a log", at=EPOCH), ev.Noted(code="b", message="late", at=EPOCH))
    shown.close()
    assert capsys.readouterr().err == "note: early\nnote: late\n"


def test_a_terminal_gets_the_tree_and_no_escape_of_the_scripts(cli):
    run = ("run", cli.script(HOSTILE), "--backend", "dry")
    drawn, _ = on_terminal(cli, *run)
    assert "\x1b[32m  ✓ " in drawn
    for text in (r"\x1b]0;phase\x07", r"\x1b[2J [bold]log", r"\x9b31m [red]label"):
        assert text in drawn
    assert not re.search("\x1b]|\x1b\\[2J|\x07|\x9b", drawn)
    assert "\x1b[?25l" not in drawn, "a killed run would leave the cursor hidden"

    colourless, _ = on_terminal(cli, *run, env={"NO_COLOR": "1"})
    assert "✓" in colourless and not re.search(r"\x1b\[(\d;)?[39]\d", colourless)
    assert "\x1b" not in on_terminal(cli, *run, env={"TERM": "dumb"})[0]
    assert on_terminal(cli, *run, "--quiet")[0] == ""


def test_a_run_outlives_its_terminal(cli):
    script = cli.script("await new Promise(done => setTimeout(done, 500)); log('x'); return 7")
    assert on_terminal(cli, "run", script, "--backend", "dry", hang_up=True)[1] == "7\n"
    assert cli("show", "last", "--json").json["status"] == "completed"
