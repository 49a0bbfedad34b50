"""A call's key: a versioned hash of what the script asked for, and of nothing else.

Position, label, phase, timeouts, the run's settings and the script's language play no part.
"""

from collections.abc import Iterable, Mapping
from functools import cached_property
from hashlib import sha256
from typing import Any

import msgspec

from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Run

VERSION = "k1"
KEYED_OPTIONS = frozenset(
    {
        "schema",
        "model",
        "effort",
        "agentType",
        "isolation",
        "disallowedTools",
        "bashCommandClamp",
        "backend",
        "readOnly",
        "changes",
    }
)
_LATER_OPTIONS = ("readOnly", "changes")
# Every option that agent() acts on.
OPTIONS = KEYED_OPTIONS | {"label", "phase", "timeoutMs", "stallMs", "inputs"}

_encode = msgspec.json.Encoder(order="sorted").encode


def content_id(content: bytes) -> str:
    """Return the id under which a source or a schema is stored."""
    return sha256(content).hexdigest()[:16]


def _canonical(value: Any) -> Any:
    """JavaScript has one kind of number, so 1.0 and 1 must hash alike."""
    if isinstance(value, dict):
        return {key: _canonical(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_canonical(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _digest(value: Any) -> str:
    return sha256(_encode(_canonical(value))).hexdigest()


def named_as_now(options: dict[str, Any]) -> dict[str, Any]:
    """A release that did not know `readOnly` recorded it under Python's name."""
    if "read_only" not in options:
        return options
    return {"readOnly" if name == "read_only" else name: v for name, v in options.items()}


class Keys:
    """Computes the keys of one run's calls. A schema is hashed once, not once a call."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._schema_digests: dict[str, str] = {}

    def is_right(self, call: ev.CallMade, prompt: str, format: int) -> bool:
        """Check a recorded key. A release that did not know an option left it out."""
        return any(call.key == self.of(call, prompt, format, each) for each in ((), _LATER_OPTIONS))

    def in_run(self, call: ev.CallMade) -> str:
        """Return a new call's key. If the run knows the call by such an older key, it keeps it."""
        key = self.of(call, call.prompt)
        return self._older_keys.get(key, key)

    @cached_property
    def _older_keys(self) -> dict[str, str]:
        older = {}
        earlier = self._run.attempts[:-1]
        for call in (call for attempt in earlier for call in attempt.calls if call.made.options):
            options = named_as_now(call.made.options)
            if any(options.get(name) is True for name in _LATER_OPTIONS):
                made = msgspec.structs.replace(call.made, options=options)
                if made.key == self.of(made, call.prompt, ignoring=_LATER_OPTIONS):
                    older[self.of(made, call.prompt)] = made.key
        return older

    def of(
        self, call: ev.CallMade, prompt: str, format: int = ev.FORMAT, ignoring: Iterable[str] = ()
    ) -> str:
        """`format` is that of the call's attempt."""
        asked = self._asked(call.options) if call.options else {}
        for name in ignoring:
            asked.pop(name, None)
        if format == 1:
            # Those attempts ignored the option.
            asked.pop("bashCommandClamp", None)
        if call.definition:
            asked["definition"] = self._run.sources[call.definition]
        return f"{VERSION}:{sha256(_encode((prompt, asked))).hexdigest()}"

    def _asked(self, options: Mapping[str, Any]) -> dict[str, Any]:
        asked = {name: _canonical(options[name]) for name in KEYED_OPTIONS.intersection(options)}
        if schema := asked.get("schema"):
            if schema not in self._schema_digests:
                self._schema_digests[schema] = _digest(self._run.schemas[schema])
            asked["schema"] = self._schema_digests[schema]
        for name in _LATER_OPTIONS:
            if asked.get(name) is False:
                del asked[name]
        for name in ("disallowedTools", "bashCommandClamp"):
            if isinstance(rules := asked.get(name), list):
                asked[name] = sorted(rules, key=str)
        return asked
