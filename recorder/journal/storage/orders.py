"""Orders for a live run. They wait as files in its folder, so only the store's owner can give one.

The run journals an order when it applies it, and removes the file whether or not it did.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import UNSET

from flowtape._recorder.account import login_name
from flowtape._recorder.errors import InputError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Attempt
from flowtape._recorder.journal.storage import files
from flowtape._recorder.platform.clock import now
from flowtape._recorder.reading import read_file
from flowtape._recorder.values import plain, well_formed

_MOST_BYTES = 512 << 20
OWNER_ONLY = "Only the store's owner can steer a run: give the command as that user."


def new(
    action: ev.Action, attempt: int, call: int | None = None, value: Any = UNSET
) -> ev.OrderGiven:
    moment, user = now(), login_name() or os.getuid()
    return ev.OrderGiven(
        id=f"{moment}-{os.urandom(4).hex()}",
        action=action,
        attempt=attempt,
        call=call,
        value=value,
        by=well_formed(f"{user}@{os.uname().nodename}"),
        time=moment,
    )


def require_owner(folder: Path) -> None:
    """Root can write there, but the run and its owner could not read what root wrote."""
    if (owner := folder.stat().st_uid) != os.geteuid():
        from tempfile import TemporaryFile

        # Some mounts show all files under one user, whoever made them.
        with TemporaryFile(dir=folder) as ours:
            if os.fstat(ours.fileno()).st_uid != owner:
                raise InputError(f"Run {folder.name} belongs to user {owner}. {OWNER_ONLY}")


def send(run_folder: Path, order: ev.OrderGiven) -> Path:
    """Leave an order for the run's process, and return the file that is there until it is read."""
    require_owner(run_folder)
    (run_folder / files.ORDERS).mkdir(0o700, exist_ok=True)
    files.replace(path := run_folder / files.ORDERS / order.id, msgspec.json.encode(order))
    return path


def received(run_folder: Path) -> Iterator[ev.OrderGiven]:
    """Yield the waiting orders, the oldest first. Each is removed once the next is asked for."""
    try:
        names = sorted(os.listdir(folder := run_folder / files.ORDERS))
    except OSError:
        return
    # A name with a dot in front is still being written.
    for path in (folder / name for name in names if name[0] != "."):
        try:
            order = msgspec.json.decode(read_file(path, _MOST_BYTES), type=ev.OrderGiven)
            # An answer goes to the script, so it has the limits of any other result.
            order.value = plain(order.value) if order.action == "answer" else UNSET
        except (OSError, ValueError, RecursionError, msgspec.DecodeError):
            pass
        else:
            yield order
        with suppress(OSError):
            path.unlink()


def obstacle(order: ev.OrderGiven, attempt: Attempt) -> str | None:
    """Return why an order cannot be applied to a run's latest attempt."""
    if attempt.imported:
        return "This run is Claude Code's, and can only be steered there."
    if order.attempt != attempt.number:
        return "The run was resumed meanwhile. Look at it again."
    if order.action in ("pause", "interrupt"):
        return None
    if not (order.call and 0 < order.call <= len(attempt.calls)):
        return f"There is no call {order.call}."
    call = attempt.calls[order.call - 1]
    name, before = f"Call {call.number}", call.order
    if order.action == "answer" and not (call.asks_a_person and not attempt.dry):
        return f"{name} does not ask a person."
    if before and before.action == "answer":
        return f"{name} was already answered by {before.by}."
    if before and before.action == "stop":
        return f"{name} was already stopped by {before.by}."
    if call.answer:
        return f"{name} has already ended: it is {call.state}."
    if order.action == "answer":
        return None if call.tries and not attempt.outcome else f"{name} waits for no answer."
    if call.cancelled:
        return f"{name} has already ended: it was cancelled."
    if order.action == "retry" and (call.asks_a_person or not call.tries):
        return f"{name} has no agent at work, so there is nothing to start afresh."
    return None
