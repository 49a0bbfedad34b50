"""All that is printed passes through here, so text from scripts and models stays text.

Data goes to stdout, and progress and errors go to stderr.
"""

import re
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from flowtape._exporters.text import safe
from flowtape._recorder.journal.views.summary import Answerer
from flowtape._recorder.platform.clock import SECOND
from flowtape._recorder.text import count, text_width

# The characters that `safe` spells out and a JSON encoder leaves as they are, in UTF-8.
_UNSAFE_IN_JSON = re.compile(rb"\x7f|\xc2[\x80-\x9f]|\xe2\x80[\xa8-\xae]|\xe2\x81[\xa6-\xa9]")
QUOTE = "  | "
_LONG_LINE = 1000
_CUT = "… (--all shows the rest)"


def inline(text: str) -> str:
    """Return a whole text as one safe line, so that no part of it can pass for another line."""
    return safe(text).replace("\n", "\\n")


def quoted(text: str) -> str:
    """Mark each line of a text after its first, so that none passes for one of flowtape's own."""
    return text.replace("\n", f"\n{QUOTE}")


def indented(text: str) -> str:
    """Keep the lines of a message after its first away from the margin, where flowtape's begin."""
    return re.sub(r"\n(?=\S)", "\n  ", text)


def one_line(text: str, length: int = 80) -> str:
    """Return the start of a text as one safe line."""
    line = safe(" ".join(text[: 4 * length].split()))
    return line if len(line) <= length else line[: length - 1] + "…"


def moment(at: int) -> str:
    """Return a journal's time in the local time zone."""
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(at / SECOND))


def answerers_text(listed: Sequence[Answerer]) -> str:
    return ", ".join(f"{one_line(each.name)} ({count(each.calls, 'call')})" for each in listed[:10])


def show(text: str = "") -> None:
    """Print data."""
    print(safe(text), flush=True)


def say(text: str = "") -> None:
    """Print progress or an error. A run goes on although nobody is listening."""
    with suppress(OSError):
        print(safe(text), file=sys.stderr, flush=True)


def show_json(value: Any) -> None:
    text = msgspec.json.format(msgspec.json.encode(value))
    if not text.isascii() or b"\x7f" in text:
        text = _UNSAFE_IN_JSON.sub(lambda found: b"\\u%04x" % ord(found[0].decode()), text)
    sys.stdout.buffer.writelines((text, b"\n"))
    sys.stdout.buffer.flush()


def show_value(value: Any) -> None:
    """Print a result: text as it is, and anything else as JSON.

    Only a terminal is protected from the text. A file or a pipe gets its bytes, and a newline.
    """
    if not isinstance(value, str):
        show_json(value)
    elif sys.stdout.isatty():
        show(value)
    else:
        sys.stdout.buffer.writelines((value.encode(), b"\n"))
        sys.stdout.buffer.flush()


def section(title: str, text: str, most: int | None = None, *, last: bool = False) -> str:
    """Indent a text under a title. With `most`, keep only that many first, or last, lines."""
    lines = text.removesuffix("\n").split("\n") if text else []
    if most is not None:
        kept = lines[-most:] if last else lines[:most]
        kept = [line if len(line) <= _LONG_LINE else f"{line[:_LONG_LINE]}{_CUT}" for line in kept]
        if left := len(lines) - len(kept):
            note = f"… and {left:,} more (--all shows them)"
            kept.insert(0 if last else most, note)
        lines = kept
    return "\n".join([inline(title), *(line and f"  {line}" for line in lines)])


def table(headers: Sequence[str], rows: Iterable[Sequence[str]], right: Iterable[str] = ()) -> str:
    """Lay out cells that are already text. The columns named in `right` hold numbers."""
    lines, numeric = [headers, *([inline(cell) for cell in row] for row in rows)], set(right)
    columns = []
    for header, cells in zip(headers, zip(*lines, strict=True), strict=True):
        width = max(len(header) + 2, *map(text_width, cells))
        pad = str.rjust if header in numeric else str.ljust
        columns.append([pad(cell, width + len(cell) - text_width(cell)) for cell in cells])
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))
