"""An attempt's dealings with files. Each part is loaded only when the attempt first needs it."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING

from flowtape._recorder.engine.files.cache import Cache
from flowtape._recorder.engine.launch import Launch
from flowtape._recorder.engine.notices import Notices
from flowtape._recorder.journal.model import Call, CallRef
from flowtape._recorder.journal.storage.writer import MemoryWriter

if TYPE_CHECKING:
    from flowtape._recorder.engine.files.check import FileCheck
    from flowtape._recorder.engine.files.workspace import Workspace
    from flowtape._recorder.workspace.transfer import Packer


class Files:
    def __init__(
        self, launch: Launch, journal: MemoryWriter, notices: Notices, current: Iterable[CallRef]
    ) -> None:
        """`current` are the results that were in use when the attempt began."""
        self._launch, self._journal, self._current = launch, journal, current
        self._note = notices.note
        run = journal.recording.run
        is_real = not run.latest.dry
        self.cache = (
            Cache(launch, journal, lambda: self.workspace) if is_real and not launch.plan else None
        )
        # Whether results or conversations of earlier attempts have to be checked.
        has_commands = (call.is_command for each in run.attempts for call in each.calls)
        self.is_checked = (
            is_real
            and len(run.attempts) > 1
            and (bool(run.files.trees) or launch.has_tools or any(has_commands))
        )

    @cached_property
    def workspace(self) -> Workspace:
        from flowtape._recorder.engine.files.workspace import Workspace

        return Workspace(self._launch, self._journal, self._note)

    @cached_property
    def check(self) -> FileCheck:
        from flowtape._recorder.engine.files.check import FileCheck

        return FileCheck(
            self._launch, self._journal, self.workspace, set(self._current), self._note
        )

    @cached_property
    def packer(self) -> Packer:
        from flowtape._recorder.workspace.transfer import Packer

        launch = self._launch
        return Packer(launch.cwd, launch.environment, skipped=[launch.store.home])

    def continued(self, call: Call) -> Call | None:
        """Return the cut-off call of an earlier attempt whose conversation this one continues."""
        return self.check.rule.continued.pop(call.number, None) if self.is_checked else None

    def replaced(self, call: Call) -> Call | None:
        """Return the cut-off call of an earlier attempt whose work this one begins again."""
        return self.check.rule.replaced.pop(call.number, None) if self.is_checked else None

    async def close(self) -> None:
        if self.cache:
            self.cache.close()
        if "workspace" in vars(self):
            await self.workspace.close()
