"""Texts and values as people read them, the same in a terminal, in Markdown and on a page."""

import re
from typing import Any

import msgspec

# Control characters other than tab and newline, and the marks that reorder text.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def safe(text: str) -> str:
    """Return text with everything that a terminal would obey spelled out."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def as_text(value: Any) -> str:
    """Return a result as people read it: text as it is, and anything else as JSON."""
    if isinstance(value, str):
        return value
    return msgspec.json.format(msgspec.json.encode(value)).decode()
