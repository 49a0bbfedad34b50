"""Reads --args. Text that only looks like JSON is refused, not passed on."""

import os
from pathlib import Path
from typing import Any

from flowtape._recorder import limits, values
from flowtape._recorder.errors import InputError
from flowtape._recorder.reading import read_utf8


def from_option(option: str) -> Any:
    """Return the value of --args: JSON, plain text, or either of them from @FILE."""
    text, source = (
        (read_text(Path(option[1:])), option[1:]) if option.startswith("@") else (option, "--args")
    )
    try:
        return values.parse(text)
    except values.UnfitValue as error:
        meant_as_json = values.looks_like_json(text) or source.lower().endswith(".json")
        if len(text) > limits.VALUE_CHARACTERS or (
            meant_as_json and values.has_more_items(text, limits.ITEMS)
        ):
            raise InputError(
                f"{source} {error}. Pass less, such as the paths of files for agents to read."
            ) from None
        if meant_as_json:
            raise InputError(
                f"{source} {error}. Correct it; to pass it as text, write it as a JSON string."
            ) from None
    return values.well_formed(text)


def read_text(path: Path) -> str:
    try:
        text = read_utf8(os.path.expanduser(path), limits.VALUE_CHARACTERS)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    return text if len(text) > limits.VALUE_CHARACTERS else text.rstrip("\n")
