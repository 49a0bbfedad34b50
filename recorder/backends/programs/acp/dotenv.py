"""Reads a .env file by the rules of npm's dotenv, which Gemini CLI uses."""

import re
from pathlib import Path

from flowtape._recorder.reading import read_config

# A quoted value may have several lines. If more than a comment follows it, its quotes are text.
_QUOTED = "|".join(rf"{quote}(?:\\{quote}|[^{quote}])*{quote}" for quote in "'\"`")
_ASSIGNMENT = re.compile(
    r"^[^\S\n]*+(?:export\s++)?(?P<name>[A-Za-z0-9_.-]++)(?:\s*+=|:\s)"
    rf"(?P<value>\s*+(?:{_QUOTED})|[^#\n]*+)[^\S\n]*+(?:#.*)?$",
    re.MULTILINE,
)


def variables_in(path: Path) -> dict[str, str]:
    text = re.sub(r"\r\n?", "\n", read_config(path))
    return {name: _meant(value.strip()) for name, value in _ASSIGNMENT.findall(text)}


def _meant(value: str) -> str:
    if value.startswith('"'):
        value = value.replace("\\n", "\n").replace("\\r", "\r")
    is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\"`"
    # A variable ends at a NUL.
    return (value[1:-1] if is_quoted else value).partition("\0")[0]
