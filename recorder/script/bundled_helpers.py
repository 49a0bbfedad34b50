"""Joins a bundled workflow and the helpers that it uses, since a workflow cannot import.

The wheel holds the joined files, so hatch_build.py runs this too, without flowtape installed.
"""

import re
from functools import cache
from pathlib import Path

PLACEHOLDER = "// flowtape puts here what this file uses of recorder/script/bundled_helpers.js.\n"
_HEADING = "// ---- Helpers that flowtape's bundled workflows share.\n"
_FUNCTION = re.compile(r"^(?://.*\n)*(?:async )?function (\w+)\(.*\n(?:.*\n)*?}\n", re.MULTILINE)


def with_helpers(text: str) -> str:
    """Return a script with the helpers in its placeholder's place, if it has one."""
    own, placeholder, rest = text.partition(f"\n{PLACEHOLDER}")
    if not placeholder:
        return text
    helpers = _helpers()
    used: set[str] = set()
    unread = [own, rest]
    while unread:
        called = (helpers.keys() & re.findall(r"\b(\w+)\(", unread.pop())) - used
        used |= called
        unread += [helpers[name] for name in called]
    return "\n".join([own, _HEADING, *(helpers[name] for name in helpers if name in used)]) + rest


@cache
def _helpers() -> dict[str, str]:
    source = Path(__file__).with_suffix(".js").read_text(encoding="utf-8")
    return {found[1]: found[0] for found in _FUNCTION.finditer(source)}
