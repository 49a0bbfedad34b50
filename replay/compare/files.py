"""How two runs' files differ: what their agents changed, and what a pair of calls read."""

from functools import cached_property

from flowtape._recorder.journal.history import Version
from flowtape._recorder.journal.model import Call
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.views import authored
from flowtape._recorder.journal.views.call_files import files_checked, files_of
from flowtape._recorder.text import listed
from flowtape._recorder.workspace.contents import RunContents


class FileComparer:
    """Where either run's files were not recorded, nothing is known to differ."""

    def __init__(self, old: Recording, new: Recording) -> None:
        self._old, self._new = _Side(old), _Side(new)
        self._is_known = self._old.is_checked and self._new.is_checked

    def edited_differently(self) -> list[str]:
        if not self._is_known:
            return []
        sides = (side.run for side in (self._old, self._new))
        return _differing(*(authored.edits_of_run(run, run.latest) for run in sides))

    def edits(self, was: Call, now: Call) -> str | None:
        if not self._is_known or (was.sealed and now.sealed):
            return None
        both = [authored.edits_of_calls(self._old.run, [was])]
        both.append(authored.edits_of_calls(self._new.run, [now]))
        # Which calls overlap varies from run to run, so such files count only for the whole run.
        uncertain = {
            path
            for edits in both
            for path, series in edits.items()
            if any(len(step.authors) > 1 for each in series for step in each)
        }
        paths = [path for path in _differing(*both) if path not in uncertain]
        return f"edited differently: {listed(paths)}" if paths else None

    def reads(self, was: Call, now: Call) -> str | None:
        if not self._is_known:
            return None
        old, new = self._old.read_by(was), self._new.read_by(now)
        groups = {
            "read other content of": [p for p in old if p in new and old[p] != new[p]],
            "no longer read": [p for p in old if p not in new],
            "also read": [p for p in new if p not in old],
        }
        return "; ".join(f"{how} {listed(paths)}" for how, paths in groups.items() if paths) or None


class _Side:
    def __init__(self, recording: Recording) -> None:
        self.run, self._contents = recording.run, RunContents(recording.path, read_only=True)
        self.is_checked = files_checked(self.run, self.run.latest)

    def read_by(self, call: Call) -> dict[str, Version]:
        """Return the files that a call read, as they were when it started."""
        if not (files := files_of(self.run, call)):
            return {}
        history, start = self.run.files, call.all_tries[0].start_index
        if (listing := history.worktree_trees.get((call.origin or call).ref)) is not None:
            tree = self._contents.tree(listing) or {}
            return {path: tree.get(path) for path in files.read}
        return {
            path: history.version(path, start) if history.steps.get(path) else self._first.get(path)
            for path in files.read
        }

    @cached_property
    def _first(self) -> dict[str, str]:
        history = self.run.files
        return history.noticed | (self._contents.tree(history.trees[-1][1]) or {})


def _differing(old: authored.Edits, new: authored.Edits) -> list[str]:
    def outcomes(edits: authored.Edits, path: str) -> set[Version]:
        return {series[-1].new for series in edits.get(path, ())}

    return [path for path in sorted(old | new) if outcomes(old, path) != outcomes(new, path)]
