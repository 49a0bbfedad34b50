"""Where runs are kept: `runs/<run id>/` under $FLOWTAPE_HOME."""

import heapq
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from flowtape._recorder.errors import InputError, JournalError
from flowtape._recorder.journal.storage import files, lock
from flowtape._recorder.journal.storage.reader import UNREADABLE, read
from flowtape._recorder.journal.views.summary import Overview, overview_of
from flowtape._recorder.project import project_of, same_project
from flowtape._recorder.reading import JSON_BYTES, read_file
from flowtape._recorder.text import listed
from flowtape._recorder.values import well_formed

PREFIX = "wf_"

_decode_overview = msgspec.json.Decoder(Overview).decode


def new_run_id() -> str:
    return PREFIX + os.urandom(6).hex()


class Store:
    """Finds, lists and removes runs. Only a Writer creates anything."""

    def __init__(self, home: str | Path) -> None:
        self.home = Path(os.path.realpath(home))
        if well_formed(str(self.home)) != str(self.home):
            raise InputError(f"The path {self.home} is not UTF-8. Set FLOWTAPE_HOME to another.")
        self.runs = self.home / "runs"

    def folder(self, run_id: str) -> Path:
        # An id may come from someone else's journal.
        if not run_id.startswith(PREFIX) or not run_id.replace("-", "_").isidentifier():
            raise InputError(f"{run_id!r} cannot be the id of a stored run.")
        return self.runs / run_id

    def holds(self, folder: Path) -> bool:
        return folder.resolve().parent == self.runs.resolve()

    def ids(self) -> list[str]:
        """Return the ids of all runs, the one written to last first."""
        return [run_id for run_id, _ in self.by_time_written()]

    def find(self, reference: str, cwd: Path, environment: Mapping[str, str]) -> Path:
        """Return the folder of the run with this id or unique prefix, or of a project's `last`."""
        if reference == "last":
            return self._last(cwd, environment)
        prefix = reference if reference.startswith(PREFIX) else PREFIX + reference
        found = sorted(name for name in self._names() if reference and name.startswith(prefix))
        if prefix in found or len(found) == 1:
            return self.runs / found[0]
        if found:
            raise InputError(
                f"{reference!r} fits {len(found)} runs: {listed(found, 5)}. Give more of the id."
            )
        raise InputError(f"There is no run {reference!r} in {self.runs}. `flowtape ls` lists them.")

    def overview(self, run_id: str) -> Overview:
        """Return a run's run.json, or what it would say if it were up to date."""
        return self._current(run_id, self._saved_overview(run_id))

    def overviews(self) -> Iterator[tuple[str, Overview | JournalError]]:
        """Yield each run's id with its overview, or why it has none, the last active first."""
        for run_id, saved in self._by_activity():
            try:
                yield run_id, self._current(run_id, saved)
            except JournalError as error:
                yield run_id, error

    def remove(self, folder: Path) -> None:
        """Delete a run, unless a process is writing it."""
        from flowtape._recorder.journal.storage.drafts import draft_beside

        with open(folder / files.JOURNAL, "ab", opener=files.private) as journal:
            lock.hold(journal.fileno(), folder)
            with draft_beside(folder) as draft:
                # First, so that a kill cannot leave half of the run to be seen.
                shutil.rmtree(folder.rename(draft / folder.name))

    def _last(self, cwd: Path, environment: Mapping[str, str]) -> Path:
        is_in_project = same_project(cwd, environment)
        for run_id, saved in self._by_activity():
            # run.json names the folder even if it is out of date, or the journal is damaged.
            with suppress(JournalError):
                if is_in_project((saved or self._current(run_id, None)).cwd):
                    return self.runs / run_id
        project = project_of(cwd, environment)
        raise InputError(f"No run was made in {project} yet. `flowtape ls` lists all runs.")

    def _by_activity(self) -> Iterator[tuple[str, Overview | None]]:
        """Yield ids and run.json, reading no more of them than it takes to know the order.

        An import or a backup writes an old run anew. But no run was active after it was written.
        """
        waiting: list[tuple[int, str, Overview | None]] = []
        for run_id, journal in self.by_time_written():
            written = journal.st_mtime_ns // 1000 if journal else 0
            while waiting and -waiting[0][0] >= written:
                yield heapq.heappop(waiting)[1:]
            saved = self._saved_overview(run_id)
            is_fresh = saved and journal and journal.st_size == saved.journal_bytes
            active = min(saved.updated_at, written) if saved and is_fresh else written
            heapq.heappush(waiting, (-active, run_id, saved))
        yield from (each[1:] for each in sorted(waiting))

    def by_time_written(self) -> list[tuple[str, os.stat_result | None]]:
        """Return each run's id and the state of its journal, the one written to last first."""
        journals = [(run_id, self._stat_journal(run_id)) for run_id in self._names()]
        # A folder that never had a journal is not a run.
        runs = (
            (run_id, journal)
            for run_id, journal in journals
            if journal or not self._has_no_journal(run_id)
        )
        return sorted(runs, key=lambda each: each[1].st_mtime_ns if each[1] else 0, reverse=True)

    def _has_no_journal(self, run_id: str) -> bool:
        try:
            return {files.JOURNAL, files.SUMMARY}.isdisjoint(os.listdir(self.runs / run_id))
        except OSError:
            return False

    def _current(self, run_id: str, saved: Overview | None) -> Overview:
        # An earlier release summed up a resumed run in another way.
        is_alike = saved and (saved.answered_by is not None or saved.attempts == 1)
        is_here = saved and saved.path == f"{self.runs}/{run_id}"
        if saved and is_alike and is_here and saved.status != "running":
            journal = self._stat_journal(run_id)
            if journal and journal.st_size == saved.journal_bytes:
                return saved
        return overview_of(read(self.runs / run_id / files.JOURNAL))

    # These three use plain strings: pathlib would double the time of listing thousands of runs.

    def _names(self) -> list[str]:
        names = os.listdir(self.runs) if self.runs.is_dir() else []
        return [name for name in names if name.startswith(PREFIX)]

    def _stat_journal(self, run_id: str) -> os.stat_result | None:
        try:
            return os.stat(f"{self.runs}/{run_id}/{files.JOURNAL}")
        except OSError:
            return None

    def _saved_overview(self, run_id: str) -> Overview | None:
        try:
            return _decode_overview(read_file(f"{self.runs}/{run_id}/{files.SUMMARY}", JSON_BYTES))
        except (OSError, *UNREADABLE):
            return None
