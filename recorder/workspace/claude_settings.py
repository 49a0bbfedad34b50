"""Reads one of Claude Code's settings files. A rule that protects is never passed over."""

from codecs import BOM_UTF16_LE
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson

from flowtape._recorder.errors import InputError
from flowtape._recorder.reading import read_config, read_file
from flowtape._recorder.values import well_formed_json

LARGEST_FILE = 4 << 20


def read_settings(path: Path) -> dict[str, Any]:
    """Return {} if there is no such file. Raise InputError if its rules cannot be told."""
    try:
        settings = orjson.loads(well_formed_json(_text_of(path)).strip() or "{}")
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


def _text_of(path: Path) -> str:
    """Claude Code also takes its settings in UTF-16, as Windows PowerShell writes them."""
    with suppress(OSError):
        if path.is_file() and (content := read_file(path, LARGEST_FILE)).startswith(BOM_UTF16_LE):
            return content.decode("utf-16", "replace")
    return read_config(path, LARGEST_FILE)
