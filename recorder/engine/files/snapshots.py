"""Journals the snapshots of one folder: the shared one, or a call's own worktree.

One is taken at a time, on another thread. Calls that ask while one is under way share the next.
"""

import asyncio
import sqlite3
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Literal

from flowtape._recorder.engine.files.authors import Authors
from flowtape._recorder.errors import FlowtapeError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.platform.clock import now
from flowtape._recorder.workspace import edits
from flowtape._recorder.workspace.contents import RunContents
from flowtape._recorder.workspace.globs import Globs
from flowtape._recorder.workspace.listing import Repository
from flowtape._recorder.workspace.tree import Found, Tree
from flowtape._recorder.workspace.versions import version_of

# What can go wrong with the folder, git or the store. None of it may cost a call its result.
FAILURES = (OSError, sqlite3.Error, FlowtapeError)
# Stands for a version that no snapshot saw.
_UNSEEN = version_of("f", b"\0unseen")


class Snapshots:
    def __init__(
        self,
        tree: Tree,
        contents: RunContents,
        repository: Repository | None,
        record: Callable[[ev.SnapshotTaken], None],
    ) -> None:
        self.tree, self.contents, self.authors = tree, contents, Authors()
        self._repository, self._record = repository, record
        # Files that tools have named, and flowtape's own, since the last snapshot.
        self.named: set[str] = set()
        self.own: set[str] = set()
        self.globs = Globs(tree.root)
        self._lock = asyncio.Lock()
        self._begun = 0
        self._tasks: set[asyncio.Task[Any]] = set()

    def follow(self, globs: tuple[str, ...]) -> None:
        """Have the files of an `inputs` option in later snapshots, even if git ignores them."""
        self.named.update(globs)
        self.globs.add(globs)

    async def take(self) -> None:
        """Return once a snapshot that began after this call is in the journal."""
        task = self._start(self._take(self._begun + 1))
        try:
            await asyncio.shield(task)
        except asyncio.CancelledError:
            # A call must count as running until its last snapshot has named the authors.
            await asyncio.wait([task])
            raise

    def take_soon(self, paths: tuple[str, ...]) -> None:
        """Record these files now that an edit of them has ended, so that a kill cannot lose it."""
        if all(map(self.tree.version, paths)):
            self._start(self._take_only(paths))
        else:
            self._start(self._take(self._begun + 1))

    async def write(
        self,
        writes: Mapping[str, edits.Write],
        cause: Literal["restored", "reverted"] | None,
        call: int | None = None,
    ) -> None:
        """Change files, and journal that as flowtape's doing or as a call's. It raises Conflict."""
        await asyncio.shield(self._start(self._write(writes, cause, call)))

    async def close(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks)

    def scan(self) -> tuple[Found, ev.GitState | None]:
        """Take a snapshot without journalling it. This blocks."""
        named, own, self.named, self.own = self.named, self.own, set(), set()
        new, followed = self.globs.expand(list_all=self.tree.scope == "named")
        self.tree.follow(followed)
        found, git = self.tree.scan(named | new, own), None
        if self._repository:
            before, git = self._repository.state.head, self._repository.changed_state()
            if git and git.head != before:
                found.changes[ev.GIT] = before, git.head
        return found, git

    def keep_content(self, found: Found) -> None:
        """Copy both sides of each change into the run's folder. This blocks."""
        self.contents.copy_in(version for pair in found.changes.values() for version in pair)

    def journal(
        self, found: Found, changes: Iterable[ev.Change], at: int | None = None, **fields: Any
    ) -> None:
        if found.changes or found.noticed or found.unlisted or any(fields.values()):
            event = ev.SnapshotTaken(
                changes=tuple(changes),
                noticed=found.noticed,
                unlisted=tuple(found.unlisted),
                at=at or now(),
                **fields,
            )
            self._record(event)

    def _start(self, work: Any) -> asyncio.Task[None]:
        """A snapshot has its own task. Once the tree has moved on, the journal must follow."""
        task: asyncio.Task[None] = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        # A failure of one that nobody waits for shows again in the next that somebody does.
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return task

    async def _take(self, wanted: int) -> None:
        async with self._lock:
            if self._begun < wanted:
                self._begun += 1
                await self._scan_and_journal(self.scan, None)

    async def _take_only(self, paths: tuple[str, ...]) -> None:
        async with self._lock:
            await self._scan_and_journal(lambda: (self.tree.scan_only(paths), None), paths)

    async def _scan_and_journal(
        self, scan: Callable[[], tuple[Found, ev.GitState | None]], paths: tuple[str, ...] | None
    ) -> None:
        ended, scope = self.authors.ended_edits(paths), self.tree.scope
        self.tree.has_writers = bool(self.authors.writers())
        found, git = await asyncio.to_thread(self._scan_and_store, scan)
        narrowed = self.tree.scope if self.tree.scope != scope else None
        for change in self.authors.attribute(dict.fromkeys(found.recent, (None, None))):
            # An ignored file is followed only once it is named. It may have changed since then.
            if not change.calls:
                found.changes[change.path] = _UNSEEN, found.noticed[change.path]
                found.noticed[change.path] = _UNSEEN
        self.journal(found, self.authors.attribute(found.changes), git=git, scope=narrowed)
        self.authors.forget(ended)

    async def _write(
        self,
        writes: Mapping[str, edits.Write],
        cause: Literal["restored", "reverted"] | None,
        call: int | None,
    ) -> None:
        def write() -> tuple[Found, None]:
            edits.write_all(self.tree.root, writes)
            return self.tree.scan_only(writes), None

        async with self._lock:
            if call is None:
                found, _ = await asyncio.to_thread(self._scan_and_store, write)
                self.journal(found, _changes(found), cause=cause if found.changes else None)
                return
            # A call's edits are journalled first. After a kill in between they are then known to
            # be missing, where the other way round they would pass for the user's.
            found, _ = await asyncio.to_thread(self._scan_and_store, partial(self._assume, writes))
            self.journal(found, _changes(found, call))
            try:
                await asyncio.to_thread(edits.write_all, self.tree.root, writes)
            finally:
                await self._scan_and_journal(lambda: (self.tree.scan_only(writes), None), ())

    def _assume(self, writes: Mapping[str, edits.Write]) -> tuple[Found, None]:
        if moved := [p for p, each in writes.items() if self.tree.version(p) != each.expected]:
            raise edits.Conflict(moved)
        files = {path: each.file for path, each in writes.items()}
        versions = {
            p: f"{f.kind}:{self.contents.put(f.content)}" if f else None for p, f in files.items()
        }
        return self.tree.assume(versions), None

    def _scan_and_store(
        self, scan: Callable[[], tuple[Found, ev.GitState | None]]
    ) -> tuple[Found, ev.GitState | None]:
        found, git = scan()
        self.keep_content(found)
        return found, git


def _changes(found: Found, *calls: int) -> Iterable[ev.Change]:
    return (
        ev.Change(path=path, old=old, new=new, calls=calls, proven=bool(calls))
        for path, (old, new) in sorted(found.changes.items())
    )
