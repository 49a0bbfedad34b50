"""Finds a text whatever its case, its Unicode form and the JSON escapes that it is written with.

`Needle.split` decides what is a match. `Needle.lines_in` only spares that work: it looks at raw
JSON, many times faster, and may name a line in vain.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from unicodedata import normalize

import msgspec

from flowtape._recorder.errors import InputError
from flowtape._recorder.redaction import HIDDEN
from flowtape._recorder.values import well_formed

# Characters of an excerpt on each side of the match.
BEFORE, AFTER = 40, 80
# A result may be JSON, with a string of JSON in it, which has another.
MOST_LEVELS = 3
# An anchor of this many bytes is seldom found in vain.
LONG_ENOUGH = 5

# An escape, what some encoder escapes although it is ASCII, and what stands between JSON's parts.
_MAY_BE_ESCAPED = re.compile(
    r"""(?:(?<! ) ++)?(?:\\u[0-9a-f]{0,4}|\\[bfnrt]|[\0-\x1f\x7f"\\/<>&'=+`,:{}\[\]]) *"""
)
_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+')
# Forms of a letter that are neither its upper nor its lower case.
_OTHER_FORMS = {"i": "İı", "σ": "ς", "ß": "ẞ"}


class Needle:
    """`redact` is applied before an excerpt is cut, since a part of a secret cannot be told."""

    def __init__(self, text: str, redact: Callable[[str], str] | None = None) -> None:
        if not text.strip():
            raise InputError("Give a text to search for.")
        self._redact = redact
        self._folded = _fold(normalize("NFC", well_formed(text)))
        is_plain = self._folded.isascii() and "?" not in self._folded
        self._ascii_letters = self._folded.encode() if is_plain else None
        anchor = _anchor_of(self._folded)
        forms = {form for letter in anchor for form in _forms(letter)}
        self._table, longer = _case_table(set(anchor))
        self._anchor = anchor.encode().translate(self._table)
        self._is_ascii, self._has_case = anchor.isascii(), len(forms) > len(set(anchor))
        # Where the anchor is written in another way, one of these is there.
        signs = longer | {parts[-1] for each in forms if (parts := normalize("NFD", each)) != each}
        foreign = _forms(max(anchor)) if not self._is_ascii else set()
        self._variant_bytes = [each.encode() for each in signs]
        self._escapes = {start for each in signs | foreign for start in _escape_starts(each)}
        self._first_bytes = {each.encode()[0] for each in foreign}

    def lines_in(self, json: bytes) -> set[int]:
        """Return where each line starts that may hold the text."""
        starts: set[int] = set()
        # A search for one byte costs next to nothing, so those come first.
        if self._is_ascii or any(byte in json for byte in self._first_bytes):
            starts.update(lines_with(self._anchor, self._in_one_case(json)))
        for sign in self._variant_bytes:
            if sign[0] in json:
                starts.update(lines_with(sign, json))
        for escape in self._escapes:
            starts.update(lines_with(escape, json))
        return starts

    def split(self, text: str) -> tuple[str, str, str] | None:
        """Return what is before the first match, the match, and what is after it."""
        for _ in range(MOST_LEVELS + 1):
            text = normalize("NFC", text)
            if (start := self._find(text)) >= 0:
                end = start + len(self._folded)
                return text[:start], text[start:end], text[end:]
            text, escapes = _ESCAPES.subn(_unescaped, text) if "\\" in text else (text, 0)
            if not escapes:
                break
        return None

    def excerpt(self, text: str) -> str | None:
        """Return the first match with the text around it, on one line."""
        if not (parts := self.split(text)):
            return None
        if self._redact and not (parts := self.split(self._redact("".join(parts)))):
            return HIDDEN
        before, found, after = parts
        line = " ".join(f"{before[-BEFORE:]}{found}{after[:AFTER]}".split())
        return "…" * (len(before) > BEFORE) + line + "…" * (len(after) > AFTER)

    def _find(self, text: str) -> int:
        # One character that is not ASCII makes folding slow, and only two fold to ASCII.
        if self._ascii_letters and "İ" not in text and "ı" not in text:
            return text.encode("ascii", "replace").lower().find(self._ascii_letters)
        return _fold(text).find(self._folded)

    def _in_one_case(self, json: bytes) -> bytes:
        if not self._has_case:
            return json
        return json.lower() if self._is_ascii else json.translate(self._table)


def lines_with(part: bytes, text: bytes, end: int | None = None) -> Iterator[int]:
    """Yield where each line with this part starts. CPython searches twice as fast backwards."""
    end = len(text) if end is None else end
    while end >= 0 and (found := text.rfind(part, 0, end)) >= 0:
        end = text.rfind(b"\n", 0, found)
        yield end + 1


def _fold(text: str) -> str:
    """Return a text in one case, and as long as it was."""
    if text.isascii():
        return text.lower()
    # Turkish has a dotted capital and a dotless small i, and Greek a final sigma.
    return text.replace("İ", "i").lower().replace("ı", "i").replace("ς", "σ")


def _unescaped(escapes: re.Match[str]) -> str:
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(f'"{escapes[0]}"', type=str)
    return escapes[0]


def _anchor_of(folded: str) -> str:
    """Return a long part that JSON writes in few ways. Each form of an i would cost a search."""
    parts = _MAY_BE_ESCAPED.split(folded)
    without_i = max((piece for part in parts for piece in part.split("i")), key=_size)
    return without_i if _size(without_i) >= LONG_ENOUGH else max(parts, key=_size)


def _size(text: str) -> int:
    return len(text.encode())


def _forms(letter: str) -> set[str]:
    cases = (each for each in (letter, letter.upper(), letter.title()) if len(each) == 1)
    return {*cases, *_OTHER_FORMS.get(letter, "")}


def _escape_starts(letter: str) -> set[bytes]:
    """Letters of one script begin alike, so one search finds them all."""
    digits = letter.encode("utf-16-be")[:1].hex().encode()
    return {b"\\u" + digits, b"\\u" + digits.upper()}


def _case_table(letters: set[str]) -> tuple[bytes, set[str]]:
    """Return a table that gives a letter's forms the same bytes, and the forms of other sizes."""
    table, others = bytes(range(256)).lower(), set()
    for letter in letters:
        for form in _forms(letter):
            if _size(form) != _size(letter):
                others.add(form)
                continue
            for one, other in zip(letter.encode(), form.encode(), strict=True):
                table = table.replace(bytes([table[other]]), bytes([table[one]]))
    return table, others
