"""Says how two texts, two values or two calls differ, in a line and in linear time."""

from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import compress, count
from operator import ne
from typing import Any

import msgspec
from msgspec import UNSET

from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.keys import KEYED_OPTIONS
from flowtape._recorder.journal.model import Call, Run
from flowtape._recorder.text import clip

QUOTE_LENGTH = 60
MOST_EDITS = 3
# Aligning words takes quadratic time, so past this many the change is given as one edit.
MOST_ALIGNED = 200

_encode = msgspec.json.Encoder().encode


def as_json(value: Any) -> str:
    return "nothing" if value is UNSET else _encode(value).decode()


def changed_words(old: str, new: str) -> str:
    """Return the words that differ, such as `"quick" → "careful", added "twice"`."""
    before, after = _middles(old.split(), new.split())
    if not before and not after:
        return "only in white space"
    if len(before) + len(after) > MOST_ALIGNED or set(before).isdisjoint(after):
        return _edit(before, after)
    # Words are numbered, so that prompts from one template are aligned only once.
    number = dict(zip(before + after, count(), strict=False)).get
    spans = _unequal_spans(tuple(map(number, before)), tuple(map(number, after)))
    told = ", ".join([_edit(before[was], after[now]) for was, now in spans[:MOST_EDITS]])
    return f"{told}, and {len(spans) - MOST_EDITS} more" if len(spans) > MOST_EDITS else told


def differences(old: Any, new: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Yield each place where two JSON values differ. What one side lacks is UNSET."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            inner = f"{path}.{key}" if path else key
            yield from differences(old.get(key, UNSET), new.get(key, UNSET), inner)
    elif isinstance(old, list) and isinstance(new, list):
        for index in range(max(len(old), len(new))):
            was, now = (each[index] if index < len(each) else UNSET for each in (old, new))
            yield from differences(was, now, f"{path}[{index}]")
    # Python takes True for 1.
    elif old != new or isinstance(old, bool) != isinstance(new, bool):
        yield path, old, new


def changed_value(old: Any, new: Any, path: str = "") -> str | None:
    """Return the first place where two JSON values differ, or None if they are equal."""
    found = differences(old, new, path)
    if not (first := next(found, None)):
        return None
    path, was, now = first
    if isinstance(was, str) and isinstance(now, str) and len(was + now) > QUOTE_LENGTH:
        how = changed_words(was, now)
    else:
        how = f"from {clip(as_json(was))} to {clip(as_json(now))}"
    more = sum(1 for _ in found)
    return f"{path} {how}".lstrip() + (f", and {more:,} more" if more else "")


class CallComparer:
    """Compares what calls of one run asked for with what calls of another, or the same, did."""

    def __init__(self, old: Run, new: Run) -> None:
        self._old, self._new = old, new
        # Schemas and definitions can be large, and many calls share them.
        self._told: dict[tuple[str, str | None, str | None], str | None] = {}

    def changes(self, old: Call, new: Call) -> list[tuple[str, str]]:
        """Return each part of the key that differs, as `prompt` or `option`, and in words."""
        was, now, found = old.made, new.made, []
        # An imported call has no key if the files lack its options, and may lack its prompt too.
        before, after = old.prompt, new.prompt
        if before != after and (before or was.key) and (after or now.key):
            found.append(("prompt", f"prompt changed: {changed_words(before, after)}"))
        if was.key and now.key and (was.options, was.definition) != (now.options, now.definition):
            found += [
                ("option", f"option changed: {how}") for how in self._options(was, now) if how
            ]
        return found

    def _options(self, was: ev.CallMade, now: ev.CallMade) -> Iterator[str | None]:
        for name in sorted(KEYED_OPTIONS.intersection(was.options | now.options) - {"schema"}):
            yield changed_value(was.options.get(name, UNSET), now.options.get(name, UNSET), name)
        yield self._stored("schema", was.options.get("schema"), now.options.get("schema"))
        if was.options.get("agentType") == now.options.get("agentType"):
            yield self._stored("agentType's definition", was.definition, now.definition)

    def _stored(self, name: str, old: str | None, new: str | None) -> str | None:
        if (name, old, new) not in self._told:
            was, now = (
                (run.schemas if name == "schema" else run.sources).get(stored or "", UNSET)
                for run, stored in ((self._old, old), (self._new, new))
            )
            self._told[name, old, new] = changed_value(was, now, name)
        return self._told[name, old, new]


def shared_start(old: Sequence[str], new: Sequence[str]) -> int:
    """Return how many words, or characters, both begin with."""
    return next(compress(count(), map(ne, old, new)), min(len(old), len(new)))


def _middles(old: list[str], new: list[str]) -> tuple[list[str], list[str]]:
    while old and new and old[-1] == new[-1]:
        del old[-1], new[-1]
    start = shared_start(old, new)
    return old[start:], new[start:]


@lru_cache(maxsize=256)
def _unequal_spans(old: Sequence[object], new: Sequence[object]) -> list[tuple[slice, slice]]:
    steps = SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    return [(slice(a, b), slice(c, d)) for step, a, b, c, d in steps if step != "equal"]


def _edit(before: list[str], after: list[str]) -> str:
    was, now = " ".join(before), " ".join(after)
    if not (was and now):
        return f'added "{clip(now)}"' if now else f'removed "{clip(was)}"'
    # One word can be a long path, or a whole paragraph in a language without spaces.
    if was[: QUOTE_LENGTH // 2] == now[: QUOTE_LENGTH // 2]:
        skip = shared_start(was, now) - QUOTE_LENGTH // 4
        was, now = f"…{was[skip:]}", f"…{now[skip:]}"
    return f'"{clip(was)}" → "{clip(now)}"'
