"""Makes values from outside into JSON that the journal, the script and jq all read alike."""

import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from flowtape._recorder import limits

# An escaped backslash, a surrogate pair, or (in the group) half of one.
_ESCAPE = r"(?i)\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f]..)"
# JSON text up to the next place, outside a string, where an item can start. It never backtracks.
_ITEM = r"""(?:[^"\[{,]++|"(?:[^"\\]++|\\.)*+"?+)*+[\[{,]"""
# Python neither prints nor parses an integer of more than 4,300 digits.
_MOST_BITS = 14_000


class UnfitValue(ValueError):
    """A value is not JSON, or is past a limit. The message completes "it ..."."""


def well_formed(text: str) -> str:
    """Replace each half of a surrogate pair, which UTF-8 cannot carry, with U+FFFD."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def well_formed_json(text: str) -> str:
    """Do the same to the escapes in a JSON text. The fast parsers refuse half a pair."""
    if "\\u" not in text:
        return text
    return re.sub(_ESCAPE, lambda escape: "\\ufffd" if escape[1] else escape[0], text)


def plain(value: Any, depth: int = 0) -> Any:
    """Return a copy made of JSON's types alone. As in JavaScript, NaN and Infinity become null."""
    if isinstance(value, str):
        if len(value) > limits.VALUE_CHARACTERS:
            raise UnfitValue(f"is longer than {limits.VALUE_CHARACTERS:,} characters")
        return well_formed(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, int):
        if value and value.bit_length() > _MOST_BITS:
            raise UnfitValue("holds a number with thousands of digits")
        return value
    if depth >= limits.NESTING:
        raise _too_deep()
    if isinstance(value, dict):
        return {well_formed(str(key)): plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, depth + 1) for item in value]
    raise UnfitValue(f"holds a {type(value).__name__}, which is not JSON")


def from_python(value: Any) -> Any:
    """Like `plain`, but it also takes dataclasses, models, paths, dates and the like."""
    if value is None or type(value) in (str, int, float, bool):
        return plain(value)
    try:
        text = json.dumps(value, default=_to_builtins)
        return plain(json.loads(text))
    except UnfitValue:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise UnfitValue(f"is not JSON: {error}") from None


def _to_builtins(value: Any) -> Any:
    import msgspec

    return msgspec.to_builtins(value, enc_hook=_encode_other, str_keys=True)


def _encode_other(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if hasattr(value, "model_dump") and not isinstance(value, type):
        return value.model_dump(mode="json")
    advice = "; is an `await` missing?" if hasattr(value, "__await__") else ""
    raise UnfitValue(f"holds a {type(value).__name__}, which is not JSON{advice}")


def has_more_items(text: str | bytes | bytearray, most: int) -> bool:
    """Whether parsing a JSON text would make about this many values. Asking takes no memory."""
    if len(text) <= most:
        return False
    pattern = f"(?s)(?:{_ITEM}){{{most}}}+"
    if isinstance(text, str):
        return sum(map(text.count, "[{,")) > most and bool(re.match(pattern, text))
    return sum(map(text.count, b"[{,")) > most and bool(re.match(pattern.encode(), text))


def parse(text: str) -> Any:
    """Return the plain value of a JSON text."""
    if has_more_items(text, limits.ITEMS):
        raise UnfitValue(f"holds more than {limits.ITEMS:,} items")
    try:
        # Unlike the faster parsers, this one takes lone surrogates and integers of any size.
        value = json.loads(plain(text), parse_constant=_refuse_constant)
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise UnfitValue(f"is not valid JSON: {error.msg} at {where}") from None
    except RecursionError:
        raise _too_deep() from None
    except UnfitValue:
        raise
    except ValueError:
        raise UnfitValue("holds a number with thousands of digits") from None
    return plain(value)


def _too_deep() -> UnfitValue:
    return UnfitValue(f"is nested more than {limits.NESTING} levels deep")


def _refuse_constant(name: str) -> None:
    raise UnfitValue(f"is not valid JSON: {name} is not a JSON value")


def looks_like_json(text: str) -> bool:
    return text.lstrip().startswith(("{", "["))


def parsed_args(args: Any) -> Any:
    """As in Claude Code, args that are a string holding a JSON object or array arrive parsed."""
    if isinstance(args, str) and looks_like_json(args):
        with suppress(UnfitValue):
            return parse(args)
    return args


def objects_in(value: Any) -> Iterator[dict[str, Any]]:
    """Yield every object in a JSON value, at any depth, the outer ones first."""
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from objects_in(item)
