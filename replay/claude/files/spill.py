"""Keeps the prompts and results of a large run of Claude Code's out of memory.

As in a journal, the first few megabytes stay as they are. Each long one after that becomes a
`Stored` in a temporary file, so whatever looks inside a prompt or a result asks `loaded` for it.
"""

from collections.abc import Hashable
from hashlib import sha256
from typing import Any

from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.stored import Scratch, loaded


class Spill:
    def __init__(self) -> None:
        self._scratch = Scratch()

    def prompt(self, text: str) -> str:
        return text and self._scratch.set_aside(ev.CallMade(call=0, prompt=text)).prompt

    def preview(self, text: str | None) -> str | None:
        """The ellipsis at its end makes Python take two bytes for each of its characters."""
        return text and self._scratch.set_aside(ev.CallMade(call=0, prompt=text), 2).prompt

    def value(self, value: Any) -> Any:
        answer = ev.Answered(delivery=0, call=0, value=value, at=0)
        return value and self._scratch.set_aside(answer).value


def digest_of(prompt: str | None) -> Hashable:
    """Return what stands for a prompt in a set or as a key. An unknown prompt stays None."""
    return None if prompt is None else sha256(loaded(prompt).encode()).digest()
