"""Matches paths against globs, reading each character once.

A glob may come from a model or from someone else's journal. As a regular expression, one with many
wildcards would take exponential time. Here all the ways in which it may match advance together.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import Enum
from unicodedata import normalize

_Mark = Enum("_Mark", "ONE STAR STARS OPEN OR CLOSE END")
_WILDCARDS = {"?": _Mark.ONE, "*": _Mark.STAR, "**": _Mark.STARS}
_PART = re.compile(r"\*\*/|\*\*|\[[^\]/]{1,255}+\]|.", re.DOTALL)
# Places, in all the steps that are kept for the next path.
_MOST_REMEMBERED = 100_000

# A character that stands for itself, or a mark.
_Token = str | _Mark
# The tokens that may come next, by index.
_Places = frozenset[int]


class Pattern:
    """A glob that matches a folder matches all below it. Brackets also stand for themselves."""

    def __init__(self, globs: Iterable[str]) -> None:
        # macOS may write an accented letter as two characters.
        forms = {normalize(form, glob or "**") for glob in globs for form in ("NFC", "NFD")}
        self._tokens: list[_Token] = []
        starts = []
        for glob in forms:
            starts.append(len(self._tokens))
            self._tokens += (*_tokens_of(glob), _Mark.END)
        self._ends = {at for at, token in enumerate(self._tokens) if token is _Mark.END}
        self._jumps = _jumps_in(self._tokens)
        self._start = self._reachable(starts)
        self._steps: dict[tuple[_Places, str], _Places] = {}

    def fullmatch(self, path: str) -> bool:
        places = self._start
        for character in path:
            if character == "/" and not self._ends.isdisjoint(places):
                return True
            if (after := self._steps.get((places, character))) is None:
                after = self._step(places, character)
            if not (places := after):
                return False
        return not self._ends.isdisjoint(places)

    def _step(self, places: _Places, character: str) -> _Places:
        after = []
        for at in places:
            token = self._tokens[at]
            if token is _Mark.STARS or (token is _Mark.STAR and character != "/"):
                after.append(at)
            elif token == character or (token is _Mark.ONE and character != "/"):
                after.append(at + 1)
        if len(self._steps) * len(places) > _MOST_REMEMBERED:
            self._steps.clear()
        return self._steps.setdefault((places, character), self._reachable(after))

    def _reachable(self, places: list[int]) -> _Places:
        found = set()
        while places:
            if (at := places.pop()) not in found:
                found.add(at)
                places += self._jumps.get(at, ())
        return frozenset(found)


def _tokens_of(glob: str) -> Iterator[_Token]:
    parts = _PART.findall(re.sub(r"\*{3,}", "**", glob))
    braces = _braces_in(parts)
    for at, part in enumerate(parts):
        if at in braces:
            yield from braces[at]
        elif part == "**/":
            yield from _either([], [_Mark.STARS, "/"])
        elif len(part) > 1 and part[0] == "[":
            # Folders such as app/[id] are common, so a class is taken for any one character.
            yield from _either([_Mark.ONE], part)
        else:
            yield _WILDCARDS.get(part, part)


def _braces_in(parts: list[str]) -> dict[int, list[_Token]]:
    """Return what each brace of a pair, and each comma in it, stands for."""
    meanings: dict[int, list[_Token]] = {}
    unclosed: list[list[int]] = []
    for at, part in enumerate(parts):
        if part == "{":
            unclosed.append([at])
        elif part == "," and unclosed:
            unclosed[-1].append(at)
        elif part == "}" and unclosed:
            start, *commas = unclosed.pop()
            meanings |= {comma: [_Mark.OR] for comma in commas}
            # Without a comma they may be part of a name, as in a template's {{project}}.
            meanings[start] = [_Mark.OPEN] if commas else _either([], "{")
            meanings[at] = [_Mark.CLOSE] if commas else _either([], "}")
    return meanings


def _either(one: Iterable[_Token], other: Iterable[_Token]) -> list[_Token]:
    return [_Mark.OPEN, *one, _Mark.OR, *other, _Mark.CLOSE]


def _jumps_in(tokens: list[_Token]) -> dict[int, list[int]]:
    """Return where each place leads without taking a character."""
    jumps = defaultdict[int, list[int]](list)
    unclosed: list[list[int]] = []
    for at, token in enumerate(tokens):
        if token is _Mark.OPEN:
            unclosed.append([at])
        elif token is _Mark.OR:
            unclosed[-1].append(at)
        elif token is _Mark.CLOSE:
            start, *others = unclosed.pop()
            for other in others:
                jumps[start].append(other + 1)
                jumps[other].append(at)
        if token in (_Mark.OPEN, _Mark.CLOSE, _Mark.STAR, _Mark.STARS):
            jumps[at].append(at + 1)
    return jumps
