"""Reads one of Claude Code's settings files. A rule that protects is never passed over."""

from pathlib import Path
from typing import Any

import orjson

from flowtape._recorder.errors import InputError
from flowtape._recorder.reading import read_config

LARGEST_FILE = 4 << 20


def read_settings(path: Path) -> dict[str, Any]:
    """Return {} if there is no such file. Raise InputError if its rules cannot be told."""
    try:
        settings = orjson.loads(read_config(path, LARGEST_FILE).strip() or "{}")
        rules = settings.get("permissions", {}) if isinstance(settings, dict) else None
        if not isinstance(rules, dict):
            raise ValueError("the settings and their `permissions` must be JSON objects")
        if not all(isinstance(rules.get(name, []), list) for name in ("deny", "ask")):
            raise ValueError("`deny` and `ask` must be lists")
    except ValueError as error:
        raise InputError(
            f"The deny rules in {path} cannot be read ({error}). Correct that file."
        ) from None
    return dict(settings)
