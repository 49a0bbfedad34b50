"""How text, numbers and lists look in a message, on a terminal, and in a file's name."""

import re
import shlex
from collections.abc import Iterable
from itertools import islice


def count(number: int, noun: str) -> str:
    return f"{number:,} {plural(noun, number)}"


def plural(noun: str, number: int) -> str:
    return noun if number == 1 else f"{noun}s"


def dollars(amount: float) -> str:
    return f"${amount:.4f}" if 0 < amount < 1 else f"${amount:,.2f}"


def listed(names: Iterable[str], most: int = 3, count: int | None = None) -> str:
    """Return "a, b, c and 2 more". Given the `count` of all, it reads only those that it shows."""
    some = list(names if count is None else islice(names, most))
    more = (count or len(some)) - most
    return ", ".join(some[:most]) + (f" and {more:,} more" if more > 0 else "")


def clip(text: str, length: int = 60) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def text_width(text: str) -> int:
    """Return how many cells a text takes. A CJK character takes two, and a combining mark none."""
    if text.isascii():
        return len(text)
    # It is slow to import, and most text never needs it.
    from wcwidth import wcswidth

    return max(wcswidth(text), 0) or len(text)


def shell_word(text: str) -> str:
    """Quote a text for a command that is suggested to people. It stays one word, on one line."""
    if text.isprintable():
        return shlex.quote(text)
    escaped = (
        char
        if char.isprintable() and char not in "'\\"
        else "".join(f"\\{byte:03o}" for byte in char.encode(errors="surrogateescape"))
        for char in text
    )
    return f"$'{''.join(escaped)}'"


def file_word(text: str) -> str:
    """Return a text's letters and digits, in any script, as a short and harmless file name."""
    return "-".join(re.findall(r"\w+", text[:200]))[:48].rstrip("-")
