"""The files that a run's agents changed."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypedDict, Unpack

from flowtape._recorder.context import Context
from flowtape.operations.lookup import Reference

if TYPE_CHECKING:
    from flowtape.operations.edits.apply import Applied
    from flowtape.operations.edits.changes import Changes
    from flowtape.operations.edits.checkout import Checkout


class EditOptions(TypedDict, total=False):
    """What `apply` and `undo` take."""

    attempt: int | None
    skip_unkept: bool
    trust: bool


def changes(
    run: Reference, call: int | str | None = None, *, attempt: int | None = None
) -> Changes:
    """Return what a run's agents changed, or one call: the files, and a patch for `git apply`."""
    from flowtape.operations.edits.changes import changes

    return changes(Context.current(), run, None if call is None else str(call), attempt)


def apply(run: Reference, *calls: int | str, **options: Unpack[EditOptions]) -> Applied:
    """Put a run's edits, or these calls', into the current folder, or raise EditConflict."""
    from flowtape.operations.edits.apply import apply

    return apply(Context.current(), "apply", run, [*map(str, calls)], **options)


def undo(run: Reference, *calls: int | str, **options: Unpack[EditOptions]) -> Applied:
    """Take a run's edits, or these calls', out of the current folder, or raise EditConflict."""
    from flowtape.operations.edits.apply import apply

    return apply(Context.current(), "undo", run, [*map(str, calls)], **options)


def checkout(
    run: Reference,
    call: int | str,
    folder: Reference,
    *,
    attempt: int | None = None,
    trust: bool = False,
) -> Checkout:
    """Write the files as they were when a call ended into a new folder."""
    from flowtape.operations.edits.checkout import checkout

    return checkout(Context.current(), run, str(call), folder, attempt=attempt, trust=trust)
