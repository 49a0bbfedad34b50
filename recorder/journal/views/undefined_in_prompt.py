"""Finds prompts into which a script put `undefined` or `[object Object]` by mistake.

The words are fine where someone wrote them. So one counts as a mistake only if the text around it
occurs neither in a script nor in the arguments nor in any result.
"""

import re
from collections.abc import Iterator
from itertools import islice

import msgspec

from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Attempt, Run

_WORD = re.compile(r"undefined|\[object(?: Object)?\]")
_CONTEXT = 4
# Escapes and quotes differ between a script, a JSON result and the prompt that was made of them.
_NOISE = re.compile(r"\\[nrt]|[\W_]")


def _may_have_one(text: str) -> bool:
    return "undefined" in text or "[object" in text


def _occurrences(text: str) -> Iterator[tuple[str, set[str]]]:
    """Yield each such word with the letters before it and after it."""
    for word in _WORD.finditer(text) if _may_have_one(text) else ():
        before = _NOISE.sub("", text[max(0, word.start() - 40) : word.start()])[-_CONTEXT:]
        after = _NOISE.sub("", text[word.end() : word.end() + 40])[:_CONTEXT]
        sides = {f"{before}<{word[0]}" if before else "", f"{word[0]}>{after}" if after else ""}
        yield word[0], sides - {""}


class UndefinedFinder:
    def __init__(self, run: Run, attempt: Attempt) -> None:
        self._run, self._attempt = run, attempt
        self._written: set[str] = set()
        self._sources_read = self._deliveries_read = 0
        self._read(msgspec.json.encode(ev.present(attempt.started.args)).decode())

    def find(self, prompt: str) -> str | None:
        """Return the word that got into a prompt by mistake, if any did."""
        if not _may_have_one(prompt) or self._attempt.started.script.language != "javascript":
            return None
        for word, sides in _occurrences(prompt):
            self._catch_up()
            if self._written.isdisjoint(sides):
                return word
        return None

    def _catch_up(self) -> None:
        sources, deliveries = self._run.sources, self._attempt.deliveries
        for source in islice(sources.values(), self._sources_read, None):
            self._read(source)
        for event in deliveries[self._deliveries_read :]:
            if isinstance(event, ev.Answered | ev.Reused):
                value = self._attempt.calls[event.call - 1].value
                self._read(msgspec.json.encode(value).decode())
        self._sources_read, self._deliveries_read = len(sources), len(deliveries)

    def _read(self, text: str) -> None:
        for _, sides in _occurrences(text):
            self._written |= sides
