"""Everything that an attempt is started with."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any

from msgspec import UNSET, Struct

from flowtape._recorder.backends import has_tools
from flowtape._recorder.backends.contract import Connect
from flowtape._recorder.engine.delegation import Delegation
from flowtape._recorder.journal.model import Call, CallRef
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.storage.store import Store
from flowtape._recorder.script.saved import SavedWorkflows
from flowtape._recorder.script.source import Script
from flowtape._recorder.settings import Settings

# Entered once the attempt is journalled, and left once its end is. The recording grows meanwhile.
Watcher = Callable[[Recording], AbstractAsyncContextManager[object]]


class Launch(Struct, frozen=True, kw_only=True):
    script: Script
    args: Any = UNSET
    settings: Settings
    cwd: Path
    environment: Mapping[str, str]
    store: Store
    tags: dict[str, str] = {}
    # Files that flowtape writes for the user, which are no input of any agent's.
    own_files: Sequence[str] = ()
    # What workflow('name') finds.
    saved: SavedWorkflows
    # The script came with someone else's recording, so its calls choose no backend.
    outside_script: bool = False
    # Set if a model asked for the attempt.
    delegation: Delegation | None = None
    # Makes the backend that the settings name, where that is not a built-in one.
    connect: Connect | None = None
    # Live results of earlier attempts, by delivery number, that must not be reused.
    discards: tuple[int, ...] = ()
    # Results and cut-off calls that run again because the user answered `redo`.
    redo: frozenset[CallRef] = frozenset()
    # Whether attempts that were recorded elsewhere may have their edits written to the folder.
    trusts_recording: bool = False
    # Cut-off calls that must start afresh.
    restarts: tuple[CallRef, ...] = ()
    # Codes and messages to journal when the attempt starts.
    notices: Sequence[tuple[str, str]] = ()
    # Stop before the first live call, and need no backend.
    plan: bool = False
    # A dry run that is not stored: its timers do not wait, and Python may only compute and read.
    only_counts: bool = False
    # Whether someone at the terminal can answer, so that a question need not pause the run.
    waits_for_people: bool = False
    watchers: Sequence[Watcher] = ()
    # The trace that the attempt is part of, and the TRACEPARENT to give a call's agent.
    traceparent: str | None = None
    traceparent_of: Callable[[Recording, Call], str | None] | None = None

    @property
    def function(self) -> str | None:
        return self.connect(self.settings, self.environment).function if self.connect else None

    @property
    def has_tools(self) -> bool:
        """Whether the run's own backend can see files. A plan knows this without connecting."""
        if self.connect:
            return self.connect(self.settings, self.environment).tools != "none"
        return has_tools(self.settings.backend)
