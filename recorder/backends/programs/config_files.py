"""Looking into the clients' configuration, which may be a stranger's, and writing it as TOML."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from flowtape._recorder.errors import InputError

T = TypeVar("T")


def leads_out(path: Path, top: Path) -> bool:
    return not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(top))


def table(settings: Any, *keys: str) -> dict[str, Any]:
    """Return the object at these keys, or an empty one."""
    for key in keys:
        settings = settings.get(key) if isinstance(settings, dict) else None
    return settings if isinstance(settings, dict) else {}


def list_in(settings: Mapping[str, Any], key: str, kind: type[T], source: Path) -> list[T]:
    """Return the list under a key, if any. One of another form may be meant to deny something."""
    items = settings.get(key)
    if items is None or (isinstance(items, list) and all(isinstance(i, kind) for i in items)):
        return items or []
    what = "strings" if kind is str else "tables"
    raise InputError(f"`{key}` in {source} must be a list of {what}. Correct it.")


def inline_toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{inline_toml(k)}={inline_toml(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(inline_toml, value)) + "]"
    # JSON's strings, numbers and booleans are TOML's, but for DEL and lone surrogates.
    text = json.dumps(value, ensure_ascii=False, default=str).replace("\x7f", "\\u007f")
    return re.sub("[\ud800-\udfff]", "?", text)
