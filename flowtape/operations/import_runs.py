"""Copies runs of Claude Code's and of colleagues into the store. One that fails stops no other."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Self

from msgspec import Struct

from flowtape._recorder.context import Context
from flowtape._recorder.errors import FlowtapeError, InputError
from flowtape._recorder.journal.model import Status
from flowtape._recorder.journal.store import Store
from flowtape._recorder.journal.summary import Counts, Totals, count_calls
from flowtape._recorder.journal.temporary_store import is_private, temporary_home
from flowtape._recorder.project import claude_home
from flowtape._recorder.values import well_formed
from flowtape._replay.claude.files.find import Files, find_all, in_home
from flowtape._replay.claude.files.read import gather
from flowtape._replay.claude.files.session import Session
from flowtape._replay.claude.importer import Change, import_run
from flowtape.operations.copy_in import copy_in, find_journals


class Copied(Struct, frozen=True, kw_only=True):
    run_id: str
    change: Change
    status: Status
    name: str
    source: str
    calls: Counts
    usage: Totals
    missing: tuple[str, ...]


class Skipped(Struct, frozen=True):
    source: str
    error: str


class Imported(Struct, frozen=True):
    ok: bool
    new: int
    updated: int
    unchanged: int
    runs: list[Copied]
    errors: list[Skipped]

    @classmethod
    def of(cls, found: Sequence[Copied | Skipped]) -> Self:
        runs = [each for each in found if isinstance(each, Copied)]
        errors = [each for each in found if isinstance(each, Skipped)]
        changes = Counter(each.change for each in runs)
        return cls(
            not errors, changes["new"], changes["updated"], changes["unchanged"], runs, errors
        )


def source_folder(context: Context, path: str | os.PathLike[str] | None) -> Path:
    top = context.path(path or claude_home(context.environment))
    if os.path.exists(top):
        return top
    if not path and (temporary := _temporary_store(context)):
        return temporary
    raise InputError(f"There is nothing at {top}. Name the folder that holds the runs.")


def import_runs(
    context: Context, top: Path, progress: Callable[[int, int], None] = lambda _done, _of: None
) -> Iterator[Copied | Skipped]:
    """Import each run at or under a path, and yield how it fared.

    Before each, `progress` is told how many are done, and how many there are.
    """
    is_default = top == context.path(claude_home(context.environment))
    # Claude Code's folder holds no run of flowtape's. Those made in a sandbox stand in their place.
    ours = _temporary_store(context) if is_default else top.resolve()
    journals = find_journals(ours, context.store) if ours else ()
    found: list[Files | Path] = [*find_all(top.resolve()), *journals]
    # A session's runs are found together, and its transcript can be very long.
    session_at = lru_cache(1)(Session)
    for done, each in enumerate(found):
        progress(done, len(found))
        source = well_formed(str(each.path if isinstance(each, Files) else each))
        try:
            if isinstance(each, Files):
                change, recording = import_run(gather(each, context, session_at), context)
            else:
                change, recording = copy_in(each, context.store)
        except (FlowtapeError, OSError) as error:
            yield Skipped(source, well_formed(str(error)))
            continue
        run = recording.run
        yield Copied(
            run_id=run.id,
            change=change,
            status=recording.status,
            name=run.name,
            source=source,
            calls=count_calls(run.latest),
            usage=Totals.of(run.usage),
            missing=run.created.imported.missing if run.created.imported else (),
        )


def waiting_runs(context: Context) -> int:
    """Return how many runs `import` would find with no path, without reading them."""
    temporary = _temporary_store(context)
    made_in_sandbox = len(Store(temporary).ids()) if temporary else 0
    return made_in_sandbox + len({path.stem for path in in_home(claude_home(context.environment))})


def _temporary_store(context: Context) -> Path | None:
    home = temporary_home(context.store, context.environment)
    return home if is_private(home) else None
