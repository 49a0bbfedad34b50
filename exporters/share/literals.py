"""Looks for plain words, many times as fast as a pattern, to spare it most of a text."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator


def folded(text: str) -> str:
    """Return a text of the same length, with an ASCII letter for each that IGNORECASE takes so."""
    if not text.isascii():
        text = text.replace("\u0130", "i").replace("\u0131", "i").replace("\u017f", "s")
    return text.lower()


def lines_with(text: str, literals: Iterable[str]) -> list[tuple[int, int]]:
    """Return the start and end of each line that has one of these, in order."""
    return sorted({line for literal in literals for line in _lines_with(text, literal)})


def _lines_with(text: str, literal: str) -> Iterator[tuple[int, int]]:
    end = -1
    while (at := text.find(literal, end + 1)) >= 0:
        if (end := text.find("\n", at + len(literal))) < 0:
            end = len(text)
        yield text.rfind("\n", 0, at) + 1, end


def sub_in_lines(
    pattern: re.Pattern[str],
    replacement: str | Callable[[re.Match[str]], str],
    text: str,
    literals: Collection[str],
) -> tuple[str, int]:
    """Do as `subn`, for a pattern whose every match lies within a line and has one of these."""
    pieces: list[str] = []
    done = total = 0
    is_one_line = "\n" not in text or any("\n" in each for each in literals)
    if is_one_line:
        return (
            pattern.subn(replacement, text) if any(map(text.__contains__, literals)) else (text, 0)
        )
    for start, end in lines_with(text, literals):
        line, count = pattern.subn(replacement, text[start:end])
        if count:
            pieces += (text[done:start], line)
            done, total = end, total + count
    return "".join([*pieces, text[done:]]), total
