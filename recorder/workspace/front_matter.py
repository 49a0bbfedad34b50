"""Reads and writes the front matter of agent definitions and skills.

It knows the YAML that such files use: names with a text or a list. Anything more is read as text.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress

from flowtape._recorder.values import well_formed

Fields = dict[str, str | list[str]]

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$\n?", re.DOTALL | re.MULTILINE)
_FIELD = re.compile(r"""^["']?(\w[\w-]*)["']?[ \t]*:(.*(?:\n(?:[ \t#-].*|$))*)""", re.MULTILINE)
_COMMENT = re.compile(r"(^|[ \t])#.*")
_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^']|'')*\'""")
# An item of a list in brackets, or a comment. In quotes or a rule's brackets, a comma ends nothing.
_ITEM = re.compile(rf"(?<!\S)#.*|({_QUOTED.pattern}|(?=[^\s,])(?:\([^()]*\)|(?!\s#)[^,])+)")


def split(text: str) -> tuple[Fields, str]:
    """Return a file's fields and its body."""
    if not (front := _FRONT_MATTER.match(text)):
        return {}, text
    return {name: _value(rest) for name, rest in _FIELD.findall(front[1])}, text[front.end() :]


def join(fields: Mapping[str, str | list[str]], body: str) -> str:
    """Return a file in which any parser finds these fields and no others."""
    lines = (f"{name}: {_encoded(value)}\n" for name, value in fields.items())
    # With a comment, even front matter without fields is seen as such.
    return f"---\n#\n{''.join(lines)}---\n{body}"


def _value(text: str) -> str | list[str]:
    first, *others = (line.strip() for line in text.split("\n"))
    if first.startswith(("|", ">")):
        return ("\n" if first[0] == "|" else " ").join(others).strip()
    lines = [line for line in (first, *others) if line and line[0] != "#"]
    if lines and all(line.startswith("- ") for line in lines):
        return [_scalar(line[2:]) for line in lines]
    if lines and lines[0].startswith("["):
        items = [item.replace("\n", " ") for item in _ITEM.findall("\n".join(lines)[1:]) if item]
        last = items.pop().removesuffix("]") if items else ""
        return [_scalar(item) for item in (*items, last) if item]
    return _scalar(" ".join(lines))


def _scalar(text: str) -> str:
    if not (quoted := _QUOTED.match(text := text.strip())):
        return _COMMENT.sub("", text).strip()
    if text[0] == "'":
        return quoted[0][1:-1].replace("''", "'")
    with suppress(ValueError):
        return well_formed(json.loads(quoted[0]))
    return quoted[0][1:-1]


def _encoded(value: str | list[str]) -> str:
    if isinstance(value, str) and re.fullmatch(r"true|false|[0-9]+", value):
        return value
    # Claude Code ends front matter at three dashes, wherever they stand.
    return re.sub("-(?=--)", r"\\u002d", json.dumps(value))
