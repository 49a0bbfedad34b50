"""The runs at or under a path, and which of them are as they were when they were imported.

That is noted in the store's `imports.json`. A note counts only while neither the run's files nor
its stored journal have changed, so the file can be lost or be out of date without harm.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from flowtape._recorder import VERSION
from flowtape._recorder.context import Context
from flowtape._recorder.errors import JournalError
from flowtape._recorder.journal.storage import files
from flowtape._recorder.journal.storage.store import Store
from flowtape._recorder.journal.views.summary import Overview
from flowtape._recorder.project import claude_home
from flowtape._recorder.reading import JSON_BYTES, read_file
from flowtape._replay.claude.files import find
from flowtape._replay.claude.files.find import Files
from flowtape._replay.claude.files.places import Place, places_under, state_of

NOTES = "imports.json"


class Note(Struct, frozen=True, array_like=True, gc=False):
    source: str
    run_id: str
    journal: tuple[int, ...] | None
    # Whether the stored run was made from these files of Claude Code's, and from nothing else.
    is_exact: bool

    @classmethod
    def of(cls, store: Store, source: str, run_id: str, is_exact: bool) -> "Note":
        return cls(source, run_id, _journal_state(store, run_id), is_exact)


class Unchanged(Struct, frozen=True):
    source: str
    stored: Overview


# Claude Code's files, a journal of flowtape's, or the store's copy of either.
Source = Files | Path | Unchanged


class _Notes(Struct):
    # Another release may read more from the same files.
    version: str
    # By a folder's stamp, which covers its path.
    places: dict[str, list[Note]] = {}
    # The stamps under each path that was imported, so that those of earlier states can be dropped.
    stamps: dict[str, list[str]] = {}


class RunFinder:
    """With `exact`, a stored copy stands only for files that would give the same run again."""

    def __init__(self, context: Context, *, exact: bool = False) -> None:
        self._store = store = context.store
        self._exact = exact
        self.client_home = context.path(claude_home(context.environment)).resolve()
        self._before = _Notes(VERSION)
        with suppress(OSError, ValueError, RecursionError):
            notes = msgspec.json.decode(read_file(store.home / NOTES, JSON_BYTES), type=_Notes)
            self._before = notes if notes.version == VERSION else self._before
        self._now: dict[str, list[Note]] = {}

    def groups(self, top: Path) -> Iterator[tuple[str | None, list[Source]]]:
        """Yield the runs of each folder, with its stamp from before any of them was read."""
        if not top.is_dir():
            journal = top.with_name(files.JOURNAL) if top.name == files.SUMMARY else top
            yield None, [*find.runs_at(top), *_own_journal(journal)]
            return
        is_home = find.is_home(top)
        for place in places_under(top / "projects" if is_home else top, named=not is_home):
            notes = self._before.places.get(place.stamp or "")
            if notes is not None and (unchanged := self._unchanged(notes)) is not None:
                self.note(place.stamp, notes)
                yield None, unchanged
            else:
                yield place.stamp, [*place.client_runs(), *_own_journal_in(place)]
        # The rest of the client's own folder holds no runs, and can be large. A copy may have some.
        if is_home and top != self.client_home:
            for place in places_under(top, skip=top / "projects"):
                yield None, [*_own_journal_in(place)]

    def note(self, stamp: str | None, notes: Iterable[Note]) -> None:
        """Note that these are all the runs of a folder, and that the store has all of each."""
        if stamp:
            self._now[stamp] = list(notes)

    def save(self, top: Path) -> None:
        before, key = self._before, ascii(str(top))
        if not self._store.home.is_dir() or self._now == {
            stamp: before.places.get(stamp) for stamp in before.stamps.get(key, ())
        }:
            return
        stamps, places = {**before.stamps, key: list(self._now)}, before.places | self._now
        kept = {each: places[each] for some in stamps.values() for each in some if each in places}
        with suppress(OSError):
            content = msgspec.json.encode(_Notes(VERSION, kept, stamps))
            files.replace(self._store.home / NOTES, content)

    def _unchanged(self, notes: list[Note]) -> list[Source] | None:
        found: list[Source] = []
        for note in notes:
            is_same = note.journal and note.journal == _journal_state(self._store, note.run_id)
            if not is_same or (self._exact and not note.is_exact):
                return None
            try:
                found.append(Unchanged(note.source, self._store.overview(note.run_id)))
            except JournalError:
                return None
        return found


def path_of(source: Files | Path) -> Path:
    return source.path if isinstance(source, Files) else source


def _own_journal_in(place: Place) -> list[Path]:
    return _own_journal(Path(place.folder, files.JOURNAL))


def _own_journal(path: Path) -> list[Path]:
    return [path] if find.kind_of(path) == "flowtape" else []


def _journal_state(store: Store, run_id: str) -> tuple[int, ...] | None:
    return state_of(f"{store.runs}/{run_id}/{files.JOURNAL}")
