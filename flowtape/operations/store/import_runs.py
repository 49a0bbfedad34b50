"""Copies runs of Claude Code's and of colleagues into the store. One that fails stops no other."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import lru_cache, partial
from itertools import chain, count, islice
from pathlib import Path
from typing import Literal, Self

from msgspec import Struct

from flowtape._recorder.context import Context
from flowtape._recorder.errors import FlowtapeError, InputError
from flowtape._recorder.journal.model import Status
from flowtape._recorder.journal.storage.store import Store
from flowtape._recorder.journal.storage.temporary_store import is_private, temporary_home
from flowtape._recorder.journal.views.summary import Counts, Totals, count_calls
from flowtape._recorder.project import claude_home
from flowtape._recorder.reading import open_regular
from flowtape._recorder.values import well_formed
from flowtape._replay.claude.files.find import Files, in_home
from flowtape.operations.process_pool import spread
from flowtape.operations.store.run_folders import Note, RunFinder, Source, Unchanged, path_of

RUNS_FOR_A_PROCESS = 25

# In a run file of Claude Code's, or on the first line of a journal.
_RUN_ID = re.compile(rb'"(?:runId|run_id)"\s*:\s*"(wf_[\w-]+)"')


class Copied(Struct, frozen=True, kw_only=True):
    run_id: str
    change: Literal["new", "updated", "unchanged"]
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


# A run's files, and the only id under which they may be stored now, if others are at work.
_Part = tuple[Files | Path, str | None]
_Outcome = tuple[Copied | Skipped, Note | None]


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

    `progress` is told how many are done of those that must be read, while any is left.
    """
    finder, top = RunFinder(context), top.resolve()
    groups = list(_groups(context, finder, top))
    sources = [each for _, group in groups for each in group]
    to_read = {n: each for n, each in enumerate(sources) if not isinstance(each, Unchanged)}
    done: dict[int, _Outcome] = {}

    def tell_progress() -> None:
        if len(done) < len(to_read):
            progress(len(done), len(to_read))

    tell_progress()
    prepare = partial(_importer, context, [*to_read.values()] if len(to_read) == 1 else [])
    with closing(spread(prepare, _independent(to_read), RUNS_FOR_A_PROCESS)) as outcomes:
        for number, outcome in outcomes:
            if outcome:
                done[number] = outcome
                tell_progress()
    with prepare() if len(done) < len(to_read) else nullcontext() as import_one:
        for number, each in enumerate(sources):
            if isinstance(each, Unchanged):
                yield _unchanged(each)
                continue
            if import_one and number not in done and (outcome := import_one((each, None))):
                done[number] = outcome
                tell_progress()
            yield done[number][0]
    numbers = count()
    for stamp, group in groups:
        notes = [done[n][1] for n in islice(numbers, len(group)) if n in done]
        if all(notes):
            finder.note(stamp, filter(None, notes))
    finder.save(top)


def _groups(
    context: Context, finder: RunFinder, top: Path
) -> Iterator[tuple[str | None, list[Source]]]:
    """Leave out the store's own runs, unless one of them is what was named."""
    # Runs that were made in a sandbox wait in a store of their own.
    temporary = _temporary_store(context) if top == finder.client_home else None
    for stamp, group in chain(finder.groups(top), finder.groups(temporary) if temporary else ()):
        journals = (each for each in group if isinstance(each, Path) and top.is_dir())
        if not any(each.parent != top and context.store.holds(each.parent) for each in journals):
            yield stamp, group


def _independent(sources: dict[int, Files | Path]) -> dict[int, _Part]:
    """Return those that seem to be the only copy of their run. Of several, the order matters."""
    ids = {number: _likely_id(each) for number, each in sources.items()}
    copies = Counter(ids.values())
    return {number: (sources[number], id) for number, id in ids.items() if id and copies[id] == 1}


def _likely_id(source: Files | Path) -> str | None:
    if isinstance(source, Files) and source.run_id:
        return source.run_id
    if path := source.run_file if isinstance(source, Files) else source:
        with suppress(OSError, FlowtapeError), open_regular(path) as file:
            return found[1].decode() if (found := _RUN_ID.search(file.read(1024))) else None
    return None


@contextmanager
def _importer(
    context: Context, alone: list[Files | Path]
) -> Iterator[Callable[[_Part], _Outcome | None]]:
    """`alone` has the run, if there is only one."""
    from flowtape._recorder.script.fork_server import forked_hosts
    from flowtape._replay.claude.convert.recording import is_large
    from flowtape._replay.claude.files.read import gather
    from flowtape._replay.claude.files.session import Session
    from flowtape._replay.claude.importer import import_run
    from flowtape.operations.store.copy_in import copy_in

    # A session's runs are found together, and its transcript can be very long.
    session_at = lru_cache(1)(Session)

    def import_one(part: _Part) -> _Outcome | None:
        each, expected_id = part
        source = well_formed(str(path_of(each)))
        try:
            if isinstance(each, Files):
                client_run = gather(each, context, session_at)
                if expected_id not in (None, client_run.id):
                    return None
                change, recording = import_run(client_run, context)
            else:
                change, recording = copy_in(each, context.store)
        except (FlowtapeError, OSError) as error:
            return Skipped(source, well_formed(str(error))), None
        run = recording.run
        copied = Copied(
            run_id=run.id,
            change=change,
            status=recording.status,
            name=run.name,
            source=source,
            calls=count_calls(run.latest),
            usage=Totals.of(run.usage),
            missing=run.created.imported.missing if run.created.imported else (),
        )
        is_exact = change == "new" and isinstance(each, Files)
        return copied, Note.of(context.store, source, run.id, is_exact)

    is_one_large = any(isinstance(each, Files) and is_large(each) for each in alone)
    with nullcontext() if is_one_large else forked_hosts():
        yield import_one


def _unchanged(found: Unchanged) -> Copied:
    run = found.stored
    return Copied(
        run_id=run.run_id,
        change="unchanged",
        status=run.status,
        name=run.name,
        source=found.source,
        calls=run.calls,
        usage=run.usage,
        missing=run.imported.missing if run.imported else (),
    )


def waiting_runs(context: Context) -> int:
    """Return how many runs `import` would find with no path, without reading them."""
    temporary = _temporary_store(context)
    made_in_sandbox = len(Store(temporary).ids()) if temporary else 0
    return made_in_sandbox + len({path.stem for path in in_home(claude_home(context.environment))})


def _temporary_store(context: Context) -> Path | None:
    home = temporary_home(context.store, context.environment)
    return home if is_private(home) else None
