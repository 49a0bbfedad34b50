"""Numbers as people read them, the same in every command."""

import time
from collections.abc import Sequence

from flowtape._exporters.figures import calls, cost, count, dollars, duration, spending, tokens
from flowtape._recorder.clock import SECOND
from flowtape._recorder.journal.summary import Answerer
from flowtape.cli.text.terminal import one_line

__all__ = [
    "answerers",
    "calls",
    "cost",
    "count",
    "dollars",
    "duration",
    "moment",
    "spending",
    "tokens",
]


def moment(at: int) -> str:
    """Return a journal's time in the local time zone."""
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(at / SECOND))


def answerers(listed: Sequence[Answerer]) -> str:
    return ", ".join(f"{one_line(each.name)} ({count(each.calls, 'call')})" for each in listed[:10])
