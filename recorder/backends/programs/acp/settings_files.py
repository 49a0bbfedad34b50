"""Reads the agents' own files, which may be a stranger's."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from flowtape._recorder.backends.programs.config_files import leads_out
from flowtape._recorder.errors import InputError
from flowtape._recorder.project import is_repository
from flowtape._recorder.reading import read_config

_STRING = r'("(?:[^"\\\n]|\\.)*+"?)'
_COMMENT = re.compile(rf"{_STRING}|//[^\r\n\u2028\u2029]*|/\*(?s:.*?)(?:\*/|\Z)")
_LAST_COMMA = re.compile(rf"{_STRING}|,(?=\s*+[\]}}])")


def read_settings(path: Path) -> dict[str, Any]:
    return parse_settings(read_config(path), str(path))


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


def instruction_files(folders: list[Path], name: str) -> tuple[Path, ...]:
    """Return those of a project's folders, outermost first. A link out of it is left out."""
    root = folders[-1] if is_repository(folders[-1]) else None
    files = filter(os.path.isfile, (folder / name for folder in reversed(folders)))
    return tuple(f for f in files if not leads_out(f, root or f.parent))


def existing(paths: Iterable[Path]) -> tuple[Path, ...]:
    return tuple(filter(os.path.exists, paths))
