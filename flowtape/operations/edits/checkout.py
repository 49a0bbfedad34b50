"""Writes the files as they were when a call ended into a new folder."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from flowtape._recorder.context import Context
from flowtape._recorder.errors import InputError
from flowtape._recorder.journal.model import Call
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.values import well_formed
from flowtape._recorder.workspace import edits
from flowtape._recorder.workspace.contents import RunContents
from flowtape._recorder.workspace.listing import recorded_folder
from flowtape._recorder.workspace.privacy import private_files
from flowtape.operations import lookup
from flowtape.operations.edits.recorded_edits import (
    not_recorded,
    open_with_last_edits,
    opened_contents,
    require_trusted_edits,
)


class Checkout(Struct, frozen=True, kw_only=True):
    folder: str
    # How many files were written.
    files: int
    # Those that could not be given: their content was not kept, or their path is not allowed.
    missing: list[str]


def checkout(
    context: Context,
    reference: lookup.Reference,
    call: str,
    folder: lookup.Reference,
    *,
    attempt: int | None,
    trust: bool,
) -> Checkout:
    recording, target = open_with_last_edits(context, reference), context.path(folder)
    recording.run.require_original("checked out")
    found = lookup.find_call(recording.run.attempt(attempt), call)
    source = found.origin or found
    lookup.require_unused(context, target, recording)
    with opened_contents(context, recording) as contents:
        tree = _tree_after(source, recording, contents)
        require_trusted_edits(context, recording, [source.ref], trust)
        from_disk = _disk_reader(context)
        try:
            target.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot make {target}: {error.strerror}. Name another.") from None
        written, missing = 0, []
        for path, version in sorted(tree.items()):
            content = contents.get(version)
            content = from_disk(path, version) if content is None else content
            if content is not None and _write(target, path, edits.File(version[0], content)):
                written += 1
            else:
                missing.append(path)
    return Checkout(folder=well_formed(str(target)), files=written, missing=missing)


def _tree_after(call: Call, recording: Recording, contents: RunContents) -> dict[str, str]:
    history = recording.run.files
    is_running = recording.status == "running" and call.attempt == recording.run.latest.number
    if not call.tries or (is_running and call.ended_at is None):
        state = "has not ended" if is_running else "never started"
        raise InputError(f"Call {call.number} {state}. `flowtape show RUN` lists the others.")
    # A call that was killed has no end, and the next attempt recorded its last edits.
    steps = (step for path in history.written_by.get(call.ref, ()) for step in history.steps[path])
    own = (step.index for step in steps if call.ref in step.authors)
    end = max([call.tries[-1].end_index or call.tries[-1].start_index, *own])
    listing = history.worktree_trees.get(call.ref)
    if listing is None and (call.worktree or history.scope == "named" or not history.covers(end)):
        raise not_recorded(recording)
    if (tree := contents.tree(listing or history.trees[-1][1])) is None:
        raise InputError(
            f"The list of files is missing from {recording.path}. Copy the run with its `files`"
            " folder."
        )
    if listing is None:
        tree = history.tree_at(tree, end)
    for path, made in history.in_worktree.get(call.ref, {}).items():
        tree[path] = made[-1].new or ""
    return {
        path: version
        for path, version in tree.items()
        if version and path not in history.unlisted and not path.startswith("/")
    }


def _disk_reader(context: Context) -> Callable[[str, str], bytes | None]:
    """A run that was moved lacks the files that never changed. The current folder may have them."""
    root, _ = recorded_folder(context.cwd, context.environment)
    is_private = private_files(root, context.environment, context.cwd)

    def read(path: str, version: str) -> bytes | None:
        with suppress(edits.Conflict):
            found, content = (None, None) if is_private(path) else edits.current(root, path)
            return content if found == version else None
        return None

    return read


def _write(folder: Path, path: str, file: edits.File) -> bool:
    """One file at a time, so that a large project need not fit into memory."""
    try:
        edits.write_all(folder, {path: edits.Write(None, file)})
    except edits.Conflict:
        return False
    return True
