"""`--expect PATH=VALUE`: a gate on what a script returned."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from msgspec import UNSET, Struct

from flowtape._recorder.errors import InputError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.text import clip

Expect = str | Iterable[str] | Mapping[str, Any]

SHOWN = 200


class Expectation(Struct, frozen=True):
    path: str
    # Any of these will do. Typed, `3` is the number and also the text.
    values: tuple[Any, ...]


def parse(expect: Expect) -> list[Expectation]:
    """Read expectations before anything runs, so that a typo costs nothing."""
    if not isinstance(expect, Mapping):
        return [_typed(text) for text in ([expect] if isinstance(expect, str) else expect)]
    try:
        plain = msgspec.json.decode(msgspec.json.encode(dict(expect)))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"expect must map paths to JSON values: {error}.") from None
    return [Expectation(path, (value,)) for path, value in plain.items()]


def unmet(recording: Recording, expectations: Iterable[Expectation]) -> list[str]:
    """Say how the result differs from what was expected. A script that did not return has none."""
    attempts = recording.run.attempts
    if not (attempts and isinstance(outcome := attempts[-1].outcome, ev.Returned)):
        return []
    found = ((each, _at(ev.present(outcome.value), each.path)) for each in expectations)
    return [
        f"{each.path.strip('.') or 'the result'} is {_shown(value)}, not {_shown(each.values[-1])}"
        for each, value in found
        if not any(_equal(value, wanted) for wanted in each.values)
    ]


def _typed(text: str) -> Expectation:
    path, equals, value = text.partition("=")
    if not equals:
        raise InputError(
            f"--expect {text!r} names no value. Write PATH=VALUE, as in verdict=clean."
        )
    try:
        return Expectation(path.strip(), (value, msgspec.json.decode(value)))
    except (ValueError, RecursionError):
        return Expectation(path.strip(), (value,))


def _at(value: Any, path: str) -> Any:
    for step in filter(None, path.split(".")):
        if isinstance(value, list) and step.isdecimal() and int(step[:12]) < len(value):
            value = value[int(step[:12])]
        else:
            value = value.get(step, UNSET) if isinstance(value, dict) else UNSET
    return value


def _equal(one: Any, other: Any) -> bool:
    from flowtape._replay.compare.changes import differences

    return not any(differences(one, other))


def _shown(value: Any) -> str:
    import json

    text = "missing" if value is UNSET else json.dumps(value, ensure_ascii=False)
    return clip(text, SHOWN)
