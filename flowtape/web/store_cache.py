"""Keeps what was read of the store between requests, so that a page can ask every second."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

from flowtape._recorder.errors import InputError, JournalError
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.storage.files import JOURNAL
from flowtape._recorder.journal.storage.reader import Reader
from flowtape._recorder.journal.storage.store import Store
from flowtape._recorder.journal.views.summary import Overview, overview_of
from flowtape.operations.reports.runs import Entry, entry_of

# A run in memory is a few times the size of its journal.
MOST_RECORDINGS = 16

State = tuple[int, int, int] | None


class NoSuchRun(InputError):
    pass


class _Journal:
    """Reads only the lines that are new. Hold `lock` while using what it read."""

    def __init__(self, path: Path) -> None:
        self.lock = threading.Lock()
        self._path, self._reader = path, Reader(path)
        self._state: os.stat_result | None = None

    def catch_up(self) -> Recording:
        before = self._state
        try:
            now = self._state = self._path.stat()
        except OSError:
            raise NoSuchRun(f"There is no run {self._path.parent.name} in the store.") from None
        has_grown = before and os.path.samestat(before, now) and now.st_size > before.st_size
        if has_grown or (before and _state(before) == _state(now)):
            with suppress(JournalError):
                return self._reader.catch_up()
        # An import replaces a journal, and someone may have edited or restored it.
        self._reader = Reader(self._path)
        return self._reader.catch_up()


class StoreCache:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._journal = lru_cache(MOST_RECORDINGS)(_Journal)
        self._listing = threading.Lock()
        self._known: dict[str, tuple[State, Entry]] = {}

    @contextmanager
    def recording(self, run_id: str) -> Iterator[Recording]:
        """Yield a stored run as it is now. It does not change meanwhile."""
        journal = self._journal(self._store.folder(run_id) / JOURNAL)
        with journal.lock:
            yield journal.catch_up()

    def entries(self) -> dict[str, Entry]:
        """Return all runs by the name of their folder."""
        with self._listing:
            self._known = {
                run_id: self._entry(run_id, journal and _state(journal))
                for run_id, journal in self._store.by_time_written()
            }
            return {run_id: entry for run_id, (_, entry) in self._known.items()}

    def _entry(self, run_id: str, state: State) -> tuple[State, Entry]:
        was, entry = self._known.get(run_id, (None, None))
        # A run that is killed changes its status, and not its journal.
        if isinstance(entry, Overview) and entry.status == "running":
            with suppress(InputError, JournalError), self.recording(run_id) as recording:
                return state, overview_of(recording)
        elif entry and was == state:
            return state, entry
        return state, entry_of(self._store, run_id)


def _state(journal: os.stat_result) -> State:
    return journal.st_ino, journal.st_size, journal.st_ctime_ns
