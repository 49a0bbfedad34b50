"""Puts a run's edits into the current folder, or takes them out: all of them, or none."""

import shlex
from collections.abc import Sequence
from contextlib import ExitStack
from functools import reduce
from pathlib import Path
from typing import Literal

from msgspec import Struct

from flowtape._recorder.context import Context
from flowtape._recorder.errors import FlowtapeError, InputError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.history import Version, status_of
from flowtape._recorder.journal.model import Run
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.storage.writer import Writer
from flowtape._recorder.journal.views.authored import ChangedFile, changed_files
from flowtape._recorder.journal.views.proof import is_proven
from flowtape._recorder.platform.clock import now
from flowtape._recorder.values import well_formed
from flowtape._recorder.workspace import edits
from flowtape._recorder.workspace.listing import recorded_folder
from flowtape._recorder.workspace.merging import Merger, NotKept, Overlap
from flowtape.operations import lookup
from flowtape.operations.edits.recorded_edits import (
    Selection,
    merging,
    named,
    open_with_last_edits,
    require_trusted_edits,
)

Action = Literal["apply", "undo"]
Reason = Literal["changed", "mixed", "not-kept", "unwritable"]

_REASONS: dict[Reason, str] = {
    "changed": "Changed in the same place, by you or by another call",
    "mixed": "Also changed while the agent worked, by you or by a formatter",
    "not-kept": "Their content was not kept (--skip-unkept leaves them out)",
    "unwritable": "They cannot be written, or lead out of the folder",
}


class Applied(Struct, frozen=True, kw_only=True):
    """`files` were written, and each has the status of what was done to it now."""

    action: Action
    folder: str
    files: list[ChangedFile]
    # Of those, the ones that had other changes, which they keep.
    merged: list[str]
    # Edited files that were left alone, though they are not as the command would have them.
    skipped: list[str]
    warnings: list[str]


class EditConflict(FlowtapeError):
    """`apply` or `undo` wrote nothing. `conflicts` has the files that stood in the way, and why."""

    def __init__(self, conflicts: dict[str, Reason], revert_all: str = "") -> None:
        super().__init__(conflicts, revert_all)
        self.conflicts, self._revert_all = conflicts, revert_all

    def __str__(self) -> str:
        lines = ["No file was written."]
        for reason, words in _REASONS.items():
            if paths := [path for path, each in self.conflicts.items() if each == reason]:
                lines.append(f"{words}: {named(paths)}.")
        if "mixed" in self.conflicts.values():
            lines.append(f"To revert those changes along with the agents': {self._revert_all}")
        return "\n".join(lines)


def apply(
    context: Context,
    action: Action,
    reference: lookup.Reference,
    calls: Sequence[str],
    *,
    attempt: int | None = None,
    trust: bool = False,
    skip_unkept: bool = False,
) -> Applied:
    with ExitStack() as stack:
        recording, journal = open_with_last_edits(context, reference), None
        _refuse_if_unfit(recording)
        # A journal outside the store is not ours to add to.
        if lookup.is_stored(context, recording):
            # The writer reads the run again, and a large one should not be in memory twice.
            folder = recording.path
            del recording
            journal = stack.enter_context(Writer(folder))
            recording = journal.recording
            # Holding it keeps a resume out, and does not make the run a running one.
            recording.held = False
        selection = Selection(recording, calls, attempt)
        require_trusted_edits(context, recording, selection.authors, trust)
        root, _ = recorded_folder(context.cwd, context.environment)
        merger, _ = stack.enter_context(merging(context, recording))
        plan = _Plan(action, root, selection, merger, skip_unkept)
        plan.add_all(recording.run.files.applied)
        if plan.conflicts:
            run = recording.run.id if journal else str(recording.path)
            raise EditConflict(plan.conflicts, _reverting(run, selection, attempt, root))
        plan.write()
        if journal and plan.changes:
            journal.append(plan.event())
            journal.sync()
            journal.save_summary()
    return plan.outcome(recording.run)


def _reverting(run: str, selection: Selection, attempt: int | None, root: Path) -> str:
    """Return a command that takes out the edits. In a subfolder, git would skip other files."""
    chosen = [str(call.number) for call in selection.calls]
    chosen += [] if attempt is None else ["--attempt", str(attempt)]
    git = ["git", "-C", well_formed(str(root)), "apply", "-R"]
    return f"{shlex.join(['flowtape', 'changes', run, *chosen])} | {shlex.join(git)}"


def _refuse_if_unfit(recording: Recording) -> None:
    run = recording.run
    run.require_original("applied or undone")
    if recording.held:
        raise InputError(f"Run {run.id} is still running. Stop it, or wait for it.")
    if run.unknown_events:
        raise InputError(
            f"Run {run.id} has events that this flowtape does not know, which may be about its"
            " files. Upgrade flowtape."
        )


class _Plan:
    """What each file is to become."""

    def __init__(
        self, action: Action, root: Path, selection: Selection, merger: Merger, skip_unkept: bool
    ) -> None:
        self._action, self._root, self._folder = action, root, well_formed(str(root))
        self._selection, self._merger, self._skip_unkept = selection, merger, skip_unkept
        whose = {ref for call in selection.calls for ref in call.refs} or selection.authors
        self._calls = tuple(sorted(whose, key=lambda ref: (ref.attempt, ref.call)))
        self.changes: dict[str, ev.Change] = {}
        self._writes: dict[str, edits.Write] = {}
        self.conflicts: dict[str, Reason] = {}
        self._merged: list[str] = []
        self._skipped: list[str] = []

    def add_all(self, earlier: list[tuple[int, ev.FilesApplied]]) -> None:
        # Among repeated lines, a second merge could find another place for the same edit.
        done: dict[str, Version] = {}
        for event in (event for _, event in earlier if event.folder == self._folder):
            for change in event.changes:
                done.pop(change.path, None)
                if (event.action, event.calls) == (self._action, self._calls):
                    done[change.path] = change.new
        for path in self._selection.edits:
            is_ignored_or_outside = self._selection.is_ignored_or_outside(path)
            try:
                version, content = edits.current(self._root, path)
                if path not in done or done[path] != version:
                    self._add(path, version, content)
            except edits.Conflict:
                self._refuse(path, "unwritable", skip=is_ignored_or_outside)
            except NotKept:
                self._refuse(path, "not-kept", skip=is_ignored_or_outside or self._skip_unkept)
            except Overlap:
                self._refuse(path, "changed", skip=False)

    def write(self) -> None:
        try:
            edits.write_all(self._root, self._writes)
        except edits.Conflict as conflict:
            raise EditConflict(dict.fromkeys(conflict.paths, "unwritable")) from None

    def event(self) -> ev.FilesApplied:
        return ev.FilesApplied(
            action=self._action,
            folder=self._folder,
            calls=self._calls,
            changes=tuple(self.changes.values()),
            time=now(),
        )

    def outcome(self, run: Run) -> Applied:
        selection = self._selection
        warnings = [*selection.warnings()]
        if apart := [path for path in self._skipped if selection.is_ignored_or_outside(path)]:
            warnings.append(f"Left alone, as ignored or outside the project: {named(apart)}.")
        if unkept := [path for path in self._skipped if not selection.is_ignored_or_outside(path)]:
            warnings.append(f"Left alone, as {selection.why_not_kept()}: {named(unkept)}.")
        if self._action == "undo" and (unproven := self._unproven(run)):
            warnings.append(
                "No edit tool accounts for these changes, so anything that you changed in them"
                f" while the agent worked was taken out too: {named(unproven)}."
            )
        files = [
            ChangedFile(each.path, status_of(change.old, change.new), each.calls)
            for each in changed_files(selection.edits, selection.attempt)
            if (change := self.changes.get(each.path))
        ]
        return Applied(
            action=self._action,
            folder=self._folder,
            files=files,
            merged=self._merged,
            skipped=self._skipped,
            warnings=warnings,
        )

    def _unproven(self, run: Run) -> list[str]:
        """Return the written files whose edits the user may have had a part in."""
        return [
            path
            for path in self.changes
            if any(
                not is_proven(run, path, step)
                for series in self._selection.edits[path]
                for step in series
                if not any(run.call(a).worktree for a in step.authors)
            )
        ]

    def _add(self, path: str, version: Version, content: bytes | None) -> None:
        merger = self._merger
        folders = [
            merger.chains([(step.old, step.new) for step in series])
            for series in self._selection.edits[path]
        ]
        if self._action == "undo":
            folders = [[chain[::-1] for chain in reversed(chains)] for chains in reversed(folders)]
        # Where worktrees conflict, the one that the file came from goes first.
        folders.sort(key=lambda chains: not any(version in chain[:-1] for chain in chains))
        is_recorded = any(version in chain for chains in folders for chain in chains)
        if not is_recorded:
            merger.learn(version, content)
        if (target := reduce(merger.carry, folders, version)) == version:
            return
        # Unless what is overwritten was kept, this could not be taken back.
        merger.file(version)
        if self._action == "undo" and path in self._selection.mixed:
            self.conflicts[path] = "mixed"
        self._writes[path] = edits.Write(version, merger.file(target))
        self.changes[path] = ev.Change(path=path, old=version, new=target)
        self._merged += [] if is_recorded else [path]

    def _refuse(self, path: str, reason: Reason, *, skip: bool) -> None:
        if skip:
            self._skipped.append(path)
        else:
            self.conflicts[path] = reason
