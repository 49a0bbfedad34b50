"""Bringing runs into the store, and copying, sending or removing them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from flowtape._recorder.context import Context
from flowtape.operations.lookup import Reference

if TYPE_CHECKING:
    from flowtape.operations.store.export import Exported
    from flowtape.operations.store.extract import Extracted
    from flowtape.operations.store.import_runs import Imported
    from flowtape.operations.store.share import Shared


def import_runs(path: Reference | None = None) -> Imported:
    """Copy the runs at or under a path into the store. The default is Claude Code's folder."""
    from flowtape.operations.store.import_runs import Imported, import_runs, source_folder

    context = Context.current()
    return Imported.of(list(import_runs(context, source_folder(context, path))))


def export(
    *runs: Reference,
    otlp: str | None = None,
    otlp_file: Reference | None = None,
    force: bool = False,
    all: bool = False,
) -> Exported:
    """Send the spans and metrics that a destination does not have yet, of `all` runs or these."""
    from flowtape.operations.store.export import Exported, export

    return Exported.of(
        list(export(Context.current(), runs, otlp, otlp_file, force, everything=all))
    )


def share(
    run: Reference, output: Reference, *, content: bool = True, transcripts: bool = False
) -> Shared:
    """Write a redacted copy of a run into a new folder, as a journal and a page."""
    from flowtape.operations.store.share import share

    return share(Context.current(), run, output, content=content, transcripts=transcripts)


def extract(run: Reference, folder: Reference, *, attempt: int | None = None) -> Extracted:
    """Write a run's script, args, result and calls as files, into a new folder."""
    from flowtape.operations.store.extract import extract

    return extract(Context.current(), run, folder, attempt)


def remove(*runs: Reference, worktrees: bool = False) -> list[str]:
    """Remove runs from the store for good, and return their ids. If one is refused, all stay.

    With `worktrees`, their kept worktrees and branches go too, with all work in them.
    """
    from flowtape.operations.store.remove import removable, remove

    context = Context.current()
    return list(remove(context, removable(context, runs), with_worktrees=worktrees))
