"""Records the files around each try of an agent that can see them.

A run whose agents cannot see files never opens it, and so pays nothing for it.
"""

import asyncio
import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from flowtape._recorder.engine.files.authors import Authors, killed_calls, may_write_unseen
from flowtape._recorder.engine.files.snapshots import FAILURES, Snapshots
from flowtape._recorder.engine.launch import Launch
from flowtape._recorder.errors import InputError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Call
from flowtape._recorder.journal.storage import files
from flowtape._recorder.journal.storage.lock import is_held
from flowtape._recorder.journal.storage.writer import CannotWrite, MemoryWriter
from flowtape._recorder.journal.views.inputs import Inputs, folders_above, inputs_of, pattern_of
from flowtape._recorder.platform.clock import now
from flowtape._recorder.project import CONFIG_FILE, claude_home, project_folders
from flowtape._recorder.values import well_formed
from flowtape._recorder.workspace import listing
from flowtape._recorder.workspace.contents import (
    KNOWN_VERSIONS,
    ProjectContents,
    RunContents,
    existing_project,
    project_folder,
)
from flowtape._recorder.workspace.paths import relative_path
from flowtape._recorder.workspace.privacy import private_files
from flowtape._recorder.workspace.tree import Found, Tree
from flowtape._recorder.workspace.versions import as_text


class Workspace:
    """The files of one attempt. For a plan it only looks, and keeps nothing."""

    def __init__(
        self, launch: Launch, journal: MemoryWriter, note: Callable[[str, str], None]
    ) -> None:
        self._launch, self._journal, self._note = launch, journal, note
        self._run, self._folder = journal.recording.run, journal.recording.path
        self._opening: asyncio.Task[None] | None = None
        self._project: ProjectContents | None = None
        self._repository: listing.Repository | None = None
        self._writer_lock: int | None = None
        self._children_seen = 0
        self._known_content: set[str] = set()
        self._to_close: list[ProjectContents] = []
        # None until it is open, and if files cannot be recorded.
        self.shared: Snapshots | None = None
        self.root = launch.cwd
        # Why nothing is recorded, if the user can mend that. No call may then start.
        self.refusal: str | None = None

    async def open(self) -> None:
        """Take the attempt's first snapshot, unless that has been done."""
        self._opening = self._opening or asyncio.create_task(self._open())
        await asyncio.shield(self._opening)

    async def take(self, snapshots: Snapshots | None = None) -> None:
        """Take a snapshot of a worktree, or of the shared folder."""
        if snapshots is None and not (self._opening and self._opening.done()):
            return await self.open()
        if snapshots := snapshots or self.shared:
            snapshots.own.update(self._own_files())
            with self._noting_failures():
                await snapshots.take()
        return None

    async def of_worktree(self, call: Call, root: Path, earlier: Call | None) -> Snapshots | None:
        """Begin to record a call's own worktree, which has just been made or taken over.

        All that the `earlier` call did there is recorded again as this one's, since a kill may
        have kept its last edits out of the journal.
        """
        await self.open()
        if self.shared is None:
            return None
        history = self._run.files

        def record(event: ev.SnapshotTaken) -> None:
            # No one else works there, so a change is the call's whatever its tools said.
            changes = tuple(
                replace(each, calls=(call.number,), proven=True) for each in event.changes
            )
            self._record(replace(event, worktree=call.number, changes=changes))

        def first() -> tuple[Snapshots, str]:
            project = ProjectContents(self._launch.store, str(self.root))
            self._to_close.append(project)
            tree = Tree(root, "content", project, self._private_files())
            snapshots = Snapshots(tree, RunContents(self._folder, project), None, record)
            if earlier:
                steps = history.in_worktree.get(earlier.ref, {})
                # An ignored file is in no list, but its first step says how it began.
                began = {path: old for path in steps if (old := steps[path][0].old)}
                tree.start_from((self._first_list(earlier) or {}) | began, (), steps)
                return snapshots, history.worktree_trees[earlier.ref]
            snapshots.scan()
            return snapshots, self._keep_tree(snapshots, project)

        with self._noting_failures():
            snapshots, tree = await asyncio.to_thread(first)
            snapshots.journal(Found(), (), tree=tree)
            return snapshots
        return None

    def claim_as_writer(self) -> None:
        """Say so if another run that may write is using the folder. Each holds a file's lock."""
        if self._writer_lock is not None or not self._project:
            return
        own = self._project.folder / f"writer-{self._run.id}"
        self._writer_lock = files.private(own, os.O_CREAT)
        fcntl.flock(self._writer_lock, fcntl.LOCK_EX)
        for other in sorted(set(self._project.folder.glob("writer-*")) - {own}):
            with suppress(FileNotFoundError), other.open("rb") as file:
                if is_held(file.fileno()):
                    self._note(
                        "shared-folder",
                        f"Run {other.name.removeprefix('writer-')} may also be changing files in"
                        f" {self.root}. Each run may take the other's edits for its own.",
                    )

    async def close(self) -> None:
        if self._opening:
            await asyncio.wait([self._opening])
        if self.shared:
            await self.shared.close()
        self._release()

    def _release(self) -> None:
        if self._project and not self._launch.plan:
            with suppress(OSError):
                if self.shared:
                    self.shared.tree.save_known(self._project.folder / KNOWN_VERSIONS)
                (self._project.folder / f"writer-{self._run.id}").unlink()
        if self._writer_lock is not None:
            os.close(self._writer_lock)
        for project in self._to_close:
            project.close()

    # What the rule for files asks

    def has_content(self, version: str) -> bool:
        is_new = version not in self._known_content
        if is_new and self.shared and self.shared.contents.get(version) is not None:
            self._known_content.add(version)
        return version in self._known_content

    def differences_from(self, commit: str) -> dict[str, bool] | None:
        found = self._repository.differences(commit) if self._repository else None
        return None if found is None else {as_text(path): found[path] for path in found}

    def is_as_left(self, killed: Call) -> bool:
        edited = inputs_of(killed, "").edited
        if not (edited or may_write_unseen(killed.tries[-1])):
            return True
        if self.shared is None or (killed_at := self._killed_at(killed.attempt)) is None:
            return False
        if may_write_unseen(killed.tries[-1]):
            return self._last_touched <= killed_at
        return all(self.shared.tree.changed_at(path) <= killed_at for path in edited)

    def has_worktree_as_left(self, cut_off: Call) -> bool:
        from flowtape._recorder.workspace.worktrees import is_untouched

        tree = cut_off.worktree
        if not tree or (folder := Path(tree.path)).parent != self._launch.store.home / "worktrees":
            return False
        if tree.state == "removed":
            return not os.path.lexists(folder)
        left = tree.at * 1000 if tree.state == "kept" else self._killed_at(cut_off.attempt)
        return bool(left and self._first_list(cut_off) is not None and is_untouched(folder, left))

    def _first_list(self, call: Call) -> dict[str, str] | None:
        """Return the files with which a call's worktree began."""
        listed = self._run.files.worktree_trees.get(call.ref)
        return self.shared.contents.tree(listed) if self.shared and listed else None

    @cached_property
    def _last_touched(self) -> int:
        """When a file last changed, or a folder, as it does when a file is removed from it."""
        assert self.shared
        paths = self.shared.tree.versions.keys() - self._run.files.unlisted
        folders = {"", *(folder for path in paths for folder in folders_above(path))}
        return max(map(self.shared.tree.changed_at, paths | folders))

    def _killed_at(self, attempt: int) -> int | None:
        """The watchdog leaves a file once it has ended a killed attempt's agents."""
        with suppress(OSError):
            return files.kill_marker(self._folder, attempt).stat().st_mtime_ns
        return None

    def record_killed(self) -> None:
        """Journal a killed attempt's last edits, and nothing else, with no new attempt."""
        try:
            snapshots, found, _ = self._first_snapshot()
            self._journal_what_was_killed(snapshots, found, self._run.latest.last_at)
        finally:
            self._release()

    async def _open(self) -> None:
        with self._noting_failures():
            snapshots, found, fields = await asyncio.to_thread(self._first_snapshot)
            self._journal_what_was_killed(snapshots, found, now())
            snapshots.journal(found, snapshots.authors.attribute(found.changes), **fields)
            self.shared = snapshots
            if snapshots.tree.scope == "named":
                self._note(
                    "files-named-only",
                    f"{self.root} is too large to record. Only files that agents name are checked.",
                )
            if fields["tree"] and len(self._run.files.trees) > 1:
                self._note(
                    "files-not-checked",
                    "Earlier results' files are not checked: the run's `files` folder is missing.",
                )

    def _private_files(self) -> Callable[[str], object]:
        try:
            return private_files(self.root, self._launch.environment, self._launch.cwd)
        except InputError as error:
            self.refusal = str(error)
            raise

    def _first_snapshot(self) -> tuple[Snapshots, Found, dict[str, Any]]:
        launch, history = self._launch, self._run.files
        self.root, scope = listing.recorded_folder(launch.cwd, launch.environment)
        opened = existing_project if launch.plan else ProjectContents
        self._project = project = opened(launch.store, str(self.root))
        self._to_close += [project] if project else []
        skipped = [launch.store.home, claude_home(launch.environment) / "projects"]
        is_private = self._private_files()
        tree = Tree(self.root, scope, None if launch.plan else project, is_private, skipped)
        tree.load_known(project_folder(launch.store, str(self.root)) / KNOWN_VERSIONS)
        if scope == "content":
            self._repository = listing.Repository(self.root, history.git_at())
        contents = RunContents(self._folder, project, read_only=launch.plan)
        snapshots = Snapshots(tree, contents, self._repository, self._record)
        snapshots.own.update(self._own_files())
        first = contents.tree(history.trees[-1][1]) if history.trees else None
        if first is not None:
            self._start_from(snapshots, history.tree_at(first))
        tree.has_writers = any(may_write_unseen(call.tries[-1]) for call in killed_calls(self._run))
        found, git = snapshots.scan()
        new_tree = None
        if first is None:
            found.changes = {}
            new_tree = self._keep_tree(snapshots, project)
        elif project and not launch.plan:
            # A fork, or a run from elsewhere, is new to the project's store.
            project.keep_for(self._run.id, contents.get(history.trees[-1][1]) or b"")
        snapshots.keep_content(found)
        folder = well_formed(str(self.root))
        return (
            snapshots,
            found,
            {"folder": folder, "scope": tree.scope, "tree": new_tree, "git": git},
        )

    def _start_from(self, snapshots: Snapshots, versions: dict[str, str]) -> None:
        """Go on following all that the earlier attempts' calls depend on."""
        inputs, unlisted = [*self._inputs_so_far()], self._run.files.unlisted
        named = {path for each in inputs for path in each.named}
        if globs := {glob for each in inputs for glob in each.declared or ()}:
            snapshots.globs.start_from(globs)
            # A glob no longer finds those of its files that have been removed.
            named.update(filter(pattern_of(tuple(globs)).fullmatch, unlisted & versions.keys()))
        snapshots.tree.start_from(versions, unlisted, named)

    def _keep_tree(self, snapshots: Snapshots, project: ProjectContents | None) -> str:
        listed = msgspec.json.encode(snapshots.tree.versions, order="sorted")
        if project and not self._launch.plan:
            project.keep_for(self._run.id, listed)
        return snapshots.contents.put(listed)

    def _journal_what_was_killed(self, snapshots: Snapshots, found: Found, at: int) -> None:
        """Give a killed attempt's calls the changes that were made before its agents were ended."""
        number, running = self._run.files.last_attempt, killed_calls(self._run)
        if not running or (killed_at := self._killed_at(number)) is None:
            return
        before = {
            path: pair
            for path, pair in found.changes.items()
            if snapshots.tree.changed_at(".git/logs/HEAD" if path == ev.GIT else path) <= killed_at
        }
        if theirs := [each for each in Authors.of_killed(running).attribute(before) if each.calls]:
            killed = Found({each.path: found.changes.pop(each.path) for each in theirs})
            killed.unlisted = [path for path in found.unlisted if path in killed.changes]
            snapshots.journal(killed, theirs, at, attempt=number)

    def _inputs_so_far(self) -> Iterator[Inputs]:
        for attempt in self._run.attempts:
            for call in attempt.calls:
                if call.tries and not call.sealed:
                    inputs = inputs_of(call, attempt.subfolder)
                    yield inputs.outside if call.worktree else inputs

    def _own_files(self) -> Iterator[str]:
        """Editing one prompt in a script must not make every call that saw the tree stale."""
        launch, children = self._launch, self._run.latest.children
        paths = [ref.path for ref in islice(children.values(), self._children_seen, None)]
        self._children_seen = len(children)
        paths += [launch.script.ref.path, *launch.own_files]
        paths += [
            str(each / CONFIG_FILE) for each in project_folders(launch.cwd, launch.environment)
        ]
        inside = (relative_path(os.path.realpath(path), str(self.root)) for path in paths)
        return (path for path in inside if not path.startswith("/"))

    def _record(self, event: ev.SnapshotTaken) -> None:
        self._journal.append(event)
        self._journal.flush()

    @contextmanager
    def _noting_failures(self) -> Iterator[None]:
        try:
            yield
        except CannotWrite:
            raise
        except FAILURES as error:
            self._note("snapshot-failed", f"The files in {self.root} cannot be recorded: {error}")
