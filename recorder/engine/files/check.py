"""Carries out the rule for files: journals what it decides, and makes the writes that it plans."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from flowtape._recorder.engine.errors import Paused
from flowtape._recorder.engine.files.workspace import Workspace
from flowtape._recorder.engine.launch import Launch
from flowtape._recorder.errors import FlowtapeError
from flowtape._recorder.journal.history import Version
from flowtape._recorder.journal.model import Call, CallRef
from flowtape._recorder.journal.storage.writer import MemoryWriter
from flowtape._recorder.permissions import grants_more
from flowtape._recorder.platform.clock import now
from flowtape._recorder.reuse.doubts import Question
from flowtape._recorder.reuse.files import FileRule, Writes
from flowtape._recorder.reuse.rule import Want
from flowtape._recorder.text import listed
from flowtape._recorder.workspace import edits


class FileCheck:
    def __init__(
        self,
        launch: Launch,
        journal: MemoryWriter,
        workspace: Workspace,
        current: set[CallRef],
        note: Callable[[str, str], None],
    ) -> None:
        self._launch, self._journal, self._workspace, self._note = launch, journal, workspace, note
        self._run = journal.recording.run
        self.rule = FileRule(self._run, workspace, current, launch.redo, launch.has_tools)
        # For a plan, what the resume would ask, and what it would refuse.
        self.question: Question | None = None
        self.refusal: str | None = None

    def allows(self, want: Want, result: CallRef) -> bool:
        allowed = self.rule.allows(self._run.latest.calls[want.number - 1], self._run.call(result))
        self._journal_checks()
        return allowed

    async def settle(self, live: list[Call]) -> None:
        """Make the files ready for these calls to start, or for the attempt to end."""
        await self._carry_out(self.rule.settle(live))

    async def restart(self, call: Call) -> None:
        """Take out a live call's edits before it tries again from the beginning."""
        await self._workspace.take()
        await self._carry_out(self.rule.restart(call))

    async def _carry_out(self, writes: Writes) -> None:
        rule = self.rule
        self._journal_checks()
        doubts, notices, rule.doubts, rule.notices = rule.doubts, rule.notices, [], []
        for code, message in notices:
            self._note(code, message)
        if doubts:
            self.question = Question(tuple(doubts))
            is_open = self._launch.settings.changed is None or writes.must_pause
            if is_open and not self._launch.plan:
                raise Paused("changed", self.question.text(self._run))
        if foreign := self._from_elsewhere([*writes.restore, *writes.revert]):
            self.refusal = (
                f"This run was recorded elsewhere, and would write to {listed(foreign)}."
                " Look at its edits with `flowtape changes`, and then add --trust."
            )
            if not self._launch.plan:
                raise Paused("trust", self.refusal)
        if (paths := [*writes.restore, *writes.revert]) and self._had_wider_grants():
            self.refusal = (
                f"The resume would write to {listed(paths)}, which agents edited with permissions"
                " that a model's runs do not have. The user can resume it from a shell."
            )
            if not self._launch.plan:
                raise Paused("trust", self.refusal)
        await self._write(writes.restore, "restored")
        await self._write(writes.revert, "reverted")
        for result in writes.worktrees:
            await self._restore_worktree(result)

    def _had_wider_grants(self) -> bool:
        """A model answers `changed` itself, and must not come by a recording's grants that way."""
        earlier = (each.started.settings for each in self._run.attempts[:-1])
        now = self._launch.settings
        return bool(self._launch.delegation) and any(
            grants_more(each, now) or not set(each.allow_exec) <= set(now.allow_exec)
            for each in earlier
        )

    def _from_elsewhere(self, paths: list[str]) -> list[str]:
        if self._launch.trusts_recording:
            return []
        first, steps = self._run.first_local_attempt, self._run.files.steps
        return [
            p for p in paths if any(s.authors and s.authors[0].attempt < first for s in steps[p])
        ]

    async def _write(
        self, versions: dict[str, Version], cause: Literal["restored", "reverted"]
    ) -> None:
        if not (versions and (shared := self._workspace.shared)):
            return None
        whose = (
            "reused calls' edits" if cause == "restored" else "the edits of calls that run again"
        )
        verb = "puts back" if cause == "restored" else "takes out"
        if self._launch.plan:
            return self._note(cause, f"In {', '.join(sorted(versions))}, a resume {verb} {whose}.")
        changes = {path: (self._run.files.version(path), new) for path, new in versions.items()}
        try:
            await shared.write(edits.writes_for(shared.contents, changes), cause)
        except edits.Conflict as conflict:
            raise Paused(
                "conflict",
                f"{listed(conflict.paths)} changed just now, or cannot be written, so {whose} were"
                " left as they are. Resume to look at the files again.",
            ) from None
        return self._note(cause, f"In {listed(sorted(versions), 10)}, the resume {verb} {whose}.")

    async def _restore_worktree(self, result: Call) -> None:
        """Make a kept worktree again if it is lost, unless its edits have been merged."""
        from flowtape._recorder.workspace import worktrees

        tree, shared, history = result.worktree, self._workspace.shared, self._run.files
        if not (tree and shared) or tree.state == "removed" or Path(tree.path).exists():
            return
        ours = self._launch.store.home / "worktrees"
        if result.attempt < self._run.first_local_attempt or Path(tree.path).parent != ours:
            return
        made = history.edits([result.ref])
        if all(edits.current(self._workspace.root, each.path)[0] == each.new for each in made):
            return
        self._note("worktree-restored", f"The lost worktree {tree.path} is made again.")
        if self._launch.plan:
            return

        def recreate() -> None:
            worktrees.recreate(
                self._workspace.root, folder := Path(tree.path), tree.branch, tree.base
            )
            # Its branch may still have those of the edits that the agent committed.
            lacking = {
                e.path: (now, e.new)
                for e in made
                if (now := edits.current(folder, e.path)[0]) != e.new
            }
            edits.write_all(folder, edits.writes_for(shared.contents, lacking))

        try:
            await asyncio.to_thread(recreate)
        except FlowtapeError as error:
            self._note("worktree-lost", f"That failed ({error}). `flowtape changes` has its edits.")

    def _journal_checks(self) -> None:
        checks, self.rule.checks = self.rule.checks, []
        for check in checks:
            self._journal.append(replace(check, at=now()))
