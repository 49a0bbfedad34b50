"""One live call's part in recording files: snapshots around each try, and its tools' paths."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from flowtape._recorder.backends.contract import Backend
from flowtape._recorder.engine.errors import Paused
from flowtape._recorder.engine.files.snapshots import Snapshots
from flowtape._recorder.engine.files.workspace import Workspace
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.history import Edit
from flowtape._recorder.journal.model import Attempt, Call, Run
from flowtape._recorder.journal.views.inputs import inputs_of
from flowtape._recorder.text import listed
from flowtape._recorder.workspace.edits import Conflict, writes_for
from flowtape._recorder.workspace.paths import relative_access


class CallFiles:
    def __init__(self, call: Call, workspace: Workspace) -> None:
        self._call, self._workspace = call, workspace
        self._worktree: Snapshots | None = None
        self._worktree_root: Path | None = None

    @property
    def _snapshots(self) -> Snapshots | None:
        return self._worktree if self._worktree_root else self._workspace.shared

    async def work_in(self, worktree: Path, earlier: Call | None) -> None:
        self._worktree_root = worktree
        self._worktree = await self._workspace.of_worktree(self._call, worktree, earlier)
        if earlier and self._worktree:
            await self._workspace.take(self._worktree)

    async def before_try(self, attempt: Attempt, *, may_write: bool) -> None:
        if not self._worktree_root:
            await self._workspace.take()
            if shared := self._workspace.shared:
                # An ignored file that the call declares is followed like one that a tool names.
                shared.follow(inputs_of(self._call, attempt.subfolder).declared or ())
            if may_write:
                self._workspace.claim_as_writer()
        if refusal := self._workspace.refusal:
            raise Paused("setup", refusal)

    @asynccontextmanager
    async def during_try(self, *, is_elsewhere: bool = False) -> AsyncIterator[None]:
        """However the try ends, even by an interrupt, its edits are recorded as its own."""
        if (snapshots := self._snapshots) is None:
            yield
            return
        # An agent on another machine is the author of nothing in the shared folder.
        if self._worktree_root or not is_elsewhere:
            snapshots.authors.running[self._call.number] = self._call.tries[-1]
        try:
            yield
        finally:
            try:
                await self._workspace.take(snapshots)
                if self._worktree_root:
                    await self._follow_outside()
            finally:
                snapshots.authors.running.pop(self._call.number, None)

    async def _follow_outside(self) -> None:
        """What a call read beyond its worktree is followed with the shared folder."""
        paths = inputs_of(self._call, "").outside.named
        if paths and (shared := self._workspace.shared):
            shared.named |= paths
            await self._workspace.take()

    async def reset_worktree(self, made: list[Edit]) -> None:
        """Take these edits out of the call's own worktree, as far as their content was kept."""
        if self._worktree:
            changes = {each.path: (each.new, each.old) for each in made}
            with suppress(Conflict):
                await self._worktree.write(writes_for(self._worktree.contents, changes), "reverted")

    def read_only_breach(self, run: Run, backend: Backend) -> str | None:
        """Say which files changed without permission, where the backend cannot prevent it."""

        def only_reads(call: Call) -> bool:
            is_alike = any(each.started.backend == backend.name for each in call.tries[-1:])
            return call.read_only or (backend.only_reads and is_alike)

        call = self._call
        if not (only_reads(call) and backend.tools == "unknown"):
            return None
        # A change that a neighbour was allowed to make is taken for that one's.
        edits = run.files.edits([call.ref])
        paths = [each.path for each in edits if all(only_reads(run.call(a)) for a in each.authors)]
        why = "The call is readOnly" if call.read_only else "The run grants no edits"
        return f"{why}, and {listed(paths)} changed while it ran." if paths else None

    def relative(self, access: ev.Access) -> ev.Access:
        """Return it with the journal's paths. The files that it names are followed from now on."""
        access = relative_access(access, str(self._worktree_root or self._workspace.root))
        if snapshots := self._snapshots:
            snapshots.named.update(access.read, access.edited, access.instructions)
        return access

    def note(self, tool: ev.ToolUsed) -> None:
        if (snapshots := self._snapshots) and tool.access and tool.access.edited:
            snapshots.authors.note(tool)
            if tool.state != "running":
                snapshots.take_soon(tool.access.edited)
