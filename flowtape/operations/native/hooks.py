"""Takes the plugin's JSON to the code that it is for. It loads no other: an agent may wait."""

import os
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from flowtape._recorder.context import Context
from flowtape._recorder.errors import InputError
from flowtape._recorder.journal.storage.temporary_store import TemporaryStore
from flowtape._recorder.values import well_formed_json

T = TypeVar("T")

# From hooks/detach.sh, and from the mod.
IN_BACKGROUND = ("follow", "catch-up")
QUESTIONS = ("caps", "price", "resume")


def in_background(context: Context, name: str, given: bytes, at: float) -> None:
    """`at` is when the client ran the hook."""
    # Out of the client's process group, unless detach.sh has seen to that.
    with suppress(PermissionError):
        os.setsid()
    from flowtape.operations.native import record

    if isinstance(context.store, TemporaryStore):
        # A run would count as recorded there, and never reach the user's store once that is mended.
        context = replace(context, store=context.store.usual)
    if name == "catch-up":
        record.catch_up(context)
    elif (pid := context.environment.get("CLAUDE_PID", "")).isdecimal():
        launched = _read(given, record.Launched, "tool_response")
        record.follow(context, launched, int(pid), at)


def answer(context: Context, name: str, given: bytes) -> Any:
    if name == "resume":
        from flowtape.operations.native.resume_notice import Resume, notice_for

        return {"notice": notice_for(context, _read(given, Resume))}
    from flowtape.operations.native import caps

    session, run_id = _read(given, str, "session"), _read(given, str, "run")
    if name == "price":
        requests = _read(given, list[caps.Request], "requests")
        models = _read(given, list[str], "models")
        try:
            return caps.price(context, session, run_id, requests, models)
        except (AttributeError, TypeError, ValueError, ArithmeticError) as error:
            # A `usage` is the API's own object, in whatever shape a gateway gave it.
            raise _unreadable(error) from None
    return caps.caps_of(context, session, run_id)


def _read(given: bytes, kind: type[T], field: str | None = None) -> T:
    try:
        whole = msgspec.json.decode(well_formed_json(given.decode(errors="replace")), type=dict)
        return msgspec.convert(whole.get(field) if field else whole, kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise _unreadable(error) from None


def _unreadable(error: Exception) -> InputError:
    return InputError(
        f"The plugin sent what this flowtape cannot read ({error})."
        " Run `flowtape setup claude` again."
    )
