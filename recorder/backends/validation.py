"""Checks what a backend hands over, so that no line is journalled that a reader would refuse.

msgspec checks types when it decodes and not when it encodes, and a backend passes on what a server,
a client or a user's function gave it. A bad field is replaced and not refused, since the request
that it describes has been paid for.
"""

from typing import Any, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import fields, replace

from flowtape._recorder.backends.contract import BackendError, NotStarted
from flowtape._recorder.journal import events as ev
from flowtape._recorder.platform.clock import now
from flowtape._recorder.values import well_formed

Report = TypeVar("Report", ev.RequestMade, ev.ToolUsed)
Fields = TypeVar("Fields", bound=Struct)

_UNFIT = (msgspec.MsgspecError, TypeError, ValueError, OverflowError)


def valid_report(event: Report, call: int) -> Report:
    """Return a request or a tool call as the journal's reader would, as one of this call's."""
    event = replace(event, call=call)
    if isinstance(event, ev.RequestMade):
        event.attempt = None
        if not _is_amount(event.usage.cost_usd):
            # A negative cost would hide others from a cap.
            event.usage = replace(event.usage, cost_usd=None)
    try:
        return _read_back(event, type(event))
    except _UNFIT:
        pass
    if isinstance(event, ev.ToolUsed):
        return _repaired(event, state="failed", writes=True, started=now(), at=now())
    usage = _repaired(event.usage)
    # Some servers report -1 for a count that they lack.
    event.usage = usage if usage == event.usage else replace(usage, complete=False)
    return _repaired(event, started=now(), at=now())


def valid_error(error: BackendError) -> BackendError:
    kind, wait, message = error.kind, error.retry_after, str(error)
    if not (isinstance(kind, str) and kind.isascii()):
        kind, message = "agent", f"{kind!a}: {message}"
    make = NotStarted if isinstance(error, NotStarted) else BackendError
    return make(kind, message, wait if _is_amount(wait) else None, status=error.status)


def _is_amount(value: object) -> bool:
    return isinstance(value, int | float) and value >= 0


def _repaired(struct: Fields, **fallbacks: Any) -> Fields:
    """Give each unreadable field its fallback, or its default. The rest are names: their text."""
    values = {}
    for field in fields(struct):
        value = getattr(struct, field.name)
        try:
            values[field.name] = _read_back(value, field.type)
        except _UNFIT:
            default = well_formed(str(value)) if field.required else field.default
            values[field.name] = fallbacks.get(field.name, default)
    return type(struct)(**values)


def _read_back(value: Any, kind: type[Report]) -> Report:
    return msgspec.json.decode(msgspec.json.encode(value), type=kind)
