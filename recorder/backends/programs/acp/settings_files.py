"""Reads the agents' own files, which may be a stranger's."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from flowtape._recorder.errors import InputError
from flowtape._recorder.project import is_repository
from flowtape._recorder.reading import IS_UTF16, is_utf16

_MAX_SIZE = 1 << 20
_STRING = r'("(?:[^"\\\n]|\\.)*+"?)'
_COMMENT = re.compile(rf"{_STRING}|//[^\r\n\u2028\u2029]*|/\*(?s:.*?)(?:\*/|\Z)")
_LAST_COMMA = re.compile(rf"{_STRING}|,(?=\s*+[\]}}])")


def read_text(path: Path) -> str:
    """Return "" for what is not a file, such as a link to a device."""
    try:
        if not path.is_file():
            return ""
        with path.open("rb") as file:
            content = file.read(_MAX_SIZE + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    if len(content) > _MAX_SIZE:
        raise InputError(f"{path} is larger than {_MAX_SIZE >> 20} MB. Make it smaller.")
    if is_utf16(content):
        raise InputError(f"{path} cannot be read. {IS_UTF16}.")
    return content.decode("utf-8-sig", errors="replace")


def read_settings(path: Path) -> dict[str, Any]:
    return parse_settings(read_text(path), str(path))


def parse_settings(text: str, source: str) -> dict[str, Any]:
    """Parse JSON that may have comments and last commas."""
    for pattern in (_COMMENT, _LAST_COMMA):
        text = pattern.sub(lambda found: found[1] or " ", text)
    try:
        settings = json.loads(text.strip() or "{}")
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source} is not valid JSON: {error}. Correct it.") from None
    if not isinstance(settings, dict):
        raise InputError(f"{source} is not a JSON object. Correct it.")
    return settings


def table(settings: Any, *keys: str) -> dict[str, Any]:
    """Return the object at these keys, or an empty one."""
    for key in keys:
        settings = settings.get(key) if isinstance(settings, dict) else None
    return settings if isinstance(settings, dict) else {}


def instruction_files(folders: list[Path], name: str) -> tuple[Path, ...]:
    """Return those of a project's folders, outermost first. A link out of it is left out."""
    root = folders[-1] if is_repository(folders[-1]) else None
    files = filter(os.path.isfile, (folder / name for folder in reversed(folders)))
    return tuple(f for f in files if f.resolve().is_relative_to((root or f.parent).resolve()))


def existing(paths: Iterable[Path]) -> tuple[Path, ...]:
    return tuple(filter(os.path.exists, paths))
