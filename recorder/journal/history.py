"""What happened to each file during a run, as its snapshots tell it.

Only files that changed are here. The versions of all the others are in the list that the first
snapshot names. An index is the place of an event in the journal.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from operator import attrgetter, itemgetter
from typing import Literal

from msgspec import Struct

from flowtape._recorder.journal import events as ev

Version = str | None
# `commit` is a move of HEAD to a descendant, which the user may do without spoiling any result.
Cause = Literal["agent", "outside", "restored", "reverted", "commit"]
Status = Literal["added", "changed", "removed"]


class Step(Struct, frozen=True, gc=False):
    """One change to one file."""

    index: int
    attempt: int
    old: Version
    new: Version
    cause: Cause
    # The calls that may have made it.
    authors: tuple[ev.CallRef, ...]
    # No command can have made it. `views/proof.py` says whether the user can have had a part.
    by_edit_tool: bool


class Edit(Struct, frozen=True, gc=False):
    """What some calls did to one file, and every call that may have had a part in that."""

    path: str
    old: Version
    new: Version
    authors: tuple[ev.CallRef, ...]

    @property
    def status(self) -> Status:
        return status_of(self.old, self.new)


def status_of(old: Version, new: Version) -> Status:
    return "added" if old is None else "removed" if new is None else "changed"


class History:
    def __init__(self) -> None:
        self.steps: defaultdict[str, list[Step]] = defaultdict(list)
        # The index and the path of each of those steps, in order.
        self.order: list[tuple[int, str]] = []
        # The index and the attempt of each snapshot in which flowtape took edits out.
        self.reverts: list[tuple[int, int]] = []
        # The steps in each call's own worktree, by path.
        self.in_worktree: defaultdict[ev.CallRef, dict[str, list[Step]]] = defaultdict(dict)
        self.written_by: defaultdict[ev.CallRef, set[str]] = defaultdict(set)
        # Files that something other than an agent has changed. No other can make a result stale.
        self.disturbed: set[str] = set()
        self.unlisted: set[str] = set()
        self.unlisted_in_worktrees: set[str] = set()
        self.noticed: dict[str, str] = {}
        # A later tree is recorded only if the run was moved without its list of files.
        self.trees: list[tuple[int, str]] = []
        self.git: list[tuple[int, ev.GitState]] = []
        self.worktree_trees: dict[ev.CallRef, str] = {}
        # Where the snapshots of the shared folder are, and the attempt that took the last.
        self.indices: list[int] = []
        self.last_attempt = 0
        self.folder = ""
        self.scope: ev.Scope | None = None
        self.applied: list[tuple[int, ev.FilesApplied]] = []

    def add(self, event: ev.SnapshotTaken, index: int, attempt: int) -> None:
        for change in event.changes:
            step = _step(event, change, index, attempt)
            if event.worktree is not None:
                steps = self.in_worktree[ev.CallRef(attempt, event.worktree)]
                steps.setdefault(change.path, []).append(step)
                continue
            self.steps[change.path].append(step)
            self.order.append((index, change.path))
            for author in step.authors:
                self.written_by[author].add(change.path)
            if step.cause in ("outside", "reverted"):
                self.disturbed.add(change.path)
        if event.worktree is not None and event.tree:
            self.worktree_trees[ev.CallRef(attempt, event.worktree)] = event.tree
        if event.worktree is not None:
            self.unlisted_in_worktrees.update(event.unlisted)
        else:
            self.indices.append(index)
            self.reverts += [(index, attempt)] if event.cause == "reverted" else []
            self.last_attempt = attempt
            self.unlisted.update(event.unlisted)
            self.noticed |= event.noticed
            self.folder, self.scope = event.folder or self.folder, event.scope or self.scope
            self.trees += [(index, event.tree)] if event.tree else []
            self.git += [(index, event.git)] if event.git else []

    def covers(self, index: int) -> bool:
        """Return whether every change since this place in the journal is known."""
        return bool(self.trees) and self.trees[-1][0] < index

    def version(self, path: str, index: int | None = None) -> Version:
        """Return the version, at a place in the journal or now, of a file that has changed."""
        steps = self.steps[path]
        before = (
            len(steps) if index is None else bisect_right(steps, index, key=attrgetter("index"))
        )
        return steps[before - 1].new if before else steps[0].old

    def changed_between(self, start: int, end: int) -> set[str]:
        """Return the files with a step after one place in the journal, and up to another."""
        first, last = (bisect_right(self.order, at, key=itemgetter(0)) for at in (start, end))
        return {path for _, path in self.order[first:last]}

    def git_at(self, index: int | None = None) -> ev.GitState:
        before = (
            len(self.git) if index is None else bisect_right(self.git, index, key=itemgetter(0))
        )
        return self.git[before - 1][1] if before else ev.GitState()

    def tree_at(self, first: dict[str, str], index: int | None = None) -> dict[str, str]:
        """Return every file's version, given the list that the latest `tree` names."""
        tree = self.noticed | first
        since = self.trees[-1][0]
        for path, steps in self.steps.items():
            if steps and steps[-1].index >= since and path != ev.GIT:
                if (version := self.version(path, index)) is None:
                    tree.pop(path, None)
                else:
                    tree[path] = version
        return tree

    def edits(self, calls: Iterable[ev.CallRef]) -> list[Edit]:
        """Return what these calls did, by path. Steps that follow on from each other are joined."""
        chosen, runs = set(calls), []
        for path in {path for call in chosen for path in self.written_by.get(call, ())}:
            runs.append((path, [s for s in self.steps[path] if not chosen.isdisjoint(s.authors)]))
        for call in sorted(chosen & self.in_worktree.keys(), key=attrgetter("attempt", "call")):
            runs += self.in_worktree[call].items()
        edits: list[Edit] = []
        for path, steps in sorted(runs, key=itemgetter(0)):
            for step in steps if path != ev.GIT else ():
                old, authors = step.old, step.authors
                if edits and (edits[-1].path, edits[-1].new) == (path, old):
                    old, authors = edits[-1].old, (*edits.pop().authors, *authors)
                if old != step.new:
                    edits.append(Edit(path, old, step.new, tuple(dict.fromkeys(authors))))
        return edits


def _step(event: ev.SnapshotTaken, change: ev.Change, index: int, attempt: int) -> Step:
    authors = tuple(ev.CallRef(event.attempt or attempt, call) for call in change.calls)
    cause: Cause = event.cause or ("agent" if authors else "outside")
    if cause == "outside" and change.path == ev.GIT and event.git and event.git.descends:
        cause = "commit"
    return Step(index, attempt, change.old, change.new, cause, authors, change.proven)
