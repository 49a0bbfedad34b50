"""Removes runs from the store, with all that was kept elsewhere only for them.

A journal may be a stranger's, so it chooses nothing that is deleted: a worktree must have the place
and the branch that flowtape would have given it, and a backend deletes only sessions that it made.
"""

import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from flowtape._recorder import backends
from flowtape._recorder.context import Context
from flowtape._recorder.errors import InputError, JournalError
from flowtape._recorder.journal.model import Run
from flowtape._recorder.journal.storage import files, lock
from flowtape._recorder.journal.storage.reader import read
from flowtape._recorder.journal.storage.store import PREFIX, Store
from flowtape._recorder.reuse.unfinished import own_sessions
from flowtape._recorder.workspace import contents, worktrees
from flowtape.operations import lookup


class Worktree(Struct, frozen=True):
    repository: Path
    folder: Path
    branch: str


class Removal(Struct, frozen=True):
    """A stored run, its worktrees that are still there, and its sessions by backend and id."""

    folder: Path
    worktrees: list[Worktree] = []
    sessions: list[tuple[str, str]] = []


def removable(context: Context, references: Iterable[lookup.Reference]) -> list[Removal]:
    """All are checked here, so that a mistake removes none."""
    folders = dict.fromkeys(_stored_folder(context, each) for each in references)
    return [_removal(context.store, folder) for folder in folders]


def remove(context: Context, removals: list[Removal], *, with_worktrees: bool) -> Iterator[str]:
    """Yield each run's id once it is gone."""
    for removal in removals:
        # First, since only the run knows of them, should git refuse.
        for tree in removal.worktrees if with_worktrees else ():
            try:
                worktrees.remove(tree.repository, tree.folder, tree.branch)
            except worktrees.WorktreeError as error:
                raise InputError(
                    f"Cannot remove the worktree {tree.folder} ({error}). Run"
                    f" {removal.folder.name} is still there, and can be removed without it."
                ) from None
        try:
            context.store.remove(removal.folder)
        except OSError as error:
            problem = error.strerror or error
            raise JournalError(f"Cannot remove {removal.folder}: {problem}.") from None
        for backend, id in removal.sessions:
            backends.remove_session(backend, id, context.environment)
        yield removal.folder.name
    try:
        contents.remove_unused(context.store)
    except (OSError, sqlite3.Error) as error:
        raise JournalError(
            f"The runs are removed, but not their snapshots in {context.store.home / 'projects'}"
            f" ({error}). The next rm tries again."
        ) from None


def _stored_folder(context: Context, reference: lookup.Reference) -> Path:
    store, path = context.store, lookup.find_run(context, reference)
    folder = (path.parent if path.name in (files.JOURNAL, files.SUMMARY) else path).resolve()
    if not (store.holds(folder) and folder.name.startswith(PREFIX) and folder.is_dir()):
        raise InputError(f"{folder} is not a run in {store.runs}, and rm removes nothing else.")
    if os.access(journal := folder / files.JOURNAL, os.R_OK):
        with journal.open("rb") as file:
            if lock.is_held(file.fileno()):
                raise InputError(f"Run {folder.name} is still running. Stop it, or wait for it.")
    return folder


def _removal(store: Store, folder: Path) -> Removal:
    with suppress(JournalError):
        run = read(folder / files.JOURNAL, damaged=True).run
        # A copy under another name has the sessions and worktrees of its original.
        if run.id == folder.name:
            return Removal(folder, [*_worktrees(store, run)], [*dict.fromkeys(_sessions(run))])
    return Removal(folder)


def _worktrees(store: Store, run: Run) -> Iterator[Worktree]:
    for attempt in run.attempts[run.first_local_attempt - 1 :]:
        for call in attempt.calls:
            name = f"{run.id}-{call.attempt}-{call.number}"
            folder, tree = store.home / "worktrees" / name, call.worktree
            is_ours = tree and tree.branch in (f"flowtape/{name}", f"flowtape-{name}")
            if tree and is_ours and folder.is_dir() and not folder.is_symlink():
                yield Worktree(Path(attempt.started.cwd), folder, tree.branch)


def _sessions(run: Run) -> Iterator[tuple[str, str]]:
    """The latest first: a client may keep a conversation that another has branched from."""
    for attempt in reversed(run.attempts):
        for call in attempt.calls:
            if any(each.session for each in call.tries):
                yield from ((call.tries[0].started.backend, id) for id in own_sessions(run, call))
