"""What the live calls of one attempt share."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from flowtape._recorder.engine.backoff import Backoff
from flowtape._recorder.engine.caps import Caps
from flowtape._recorder.engine.deadline import seconds_of
from flowtape._recorder.engine.delegation import SHARED_CALLS
from flowtape._recorder.engine.errors import CallFailed, Paused
from flowtape._recorder.engine.files.attempt import Files
from flowtape._recorder.engine.launch import Launch
from flowtape._recorder.engine.notices import Notices
from flowtape._recorder.engine.routing import Router
from flowtape._recorder.engine.timers import Timers
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.storage.files import kill_marker
from flowtape._recorder.journal.storage.writer import MemoryWriter

if TYPE_CHECKING:
    from flowtape._recorder.engine.in_flight import InFlight
    from flowtape._recorder.schemas import Schema

# So many calls that all fail with one HTTP status, before any succeeds, pause the run.
ALIKE_FAILURES = 5
REJECTED = "rejected"


class CallContext:
    def __init__(
        self,
        launch: Launch,
        router: Router,
        journal: MemoryWriter,
        record: Callable[[ev.Progress], None],
        timers: Timers,
        files: Files,
        notices: Notices,
    ) -> None:
        self.launch, self.router, self.journal, self._record = launch, router, journal, record
        self.run = journal.recording.run
        self.cwd = str(launch.cwd)
        self.kill_marker = str(kill_marker(journal.recording.path, self.run.latest.number))
        self.caps = Caps(self.run, launch.delegation.budget if launch.delegation else None)
        self.loop, self.clock, self.timers = asyncio.get_running_loop(), timers.clock, timers
        self.files, self.note = files, notices.note
        self.backoff = Backoff(launch.settings)
        # With `paused`, no new call starts. With `halted`, running calls make no new try either.
        self.paused: Paused | None = None
        self.halted: Paused | None = None
        # Deletions of conversations, which wait until the results of those are on disk.
        self.after_sync: list[Callable[[], None]] = []
        # By number, the tasks of the calls that can be stopped now. An order takes its task out.
        self.stoppable: dict[int, asyncio.Task[Any]] = {}
        self._statuses: list[int | None] = []
        self._schemas: dict[str, Schema] = {}

    @cached_property
    def in_flight(self) -> InFlight:
        from flowtape._recorder.engine.in_flight import InFlight

        return InFlight(self.run)

    def record(self, event: ev.Progress) -> None:
        self._record(event)
        if type(event) is ev.RequestMade:
            self.caps.charge(event.usage)

    def time_limits(self, options: dict[str, Any]) -> tuple[float, float]:
        """Return the seconds that a call with these options may take, and may be silent."""
        settings = self.launch.settings
        if not options:
            return settings.timeout, settings.idle_timeout
        total = seconds_of(options.get("timeoutMs")) or settings.timeout
        idle = seconds_of(options.get("stallMs")) or settings.idle_timeout
        if self.launch.delegation:
            return min(total, settings.timeout), min(idle, settings.idle_timeout)
        return total, idle

    def pause(self, cause: Paused) -> None:
        # Calls that have started are already counted in --max-agents, so they may still retry.
        if cause.failure.kind not in ("max_agents", SHARED_CALLS):
            self.halted = self.halted or cause
            self.backoff.release()
        self.paused = self.halted or cause

    def is_every_call_rejected(self, status: int | None) -> bool:
        """Note a call's failure. Return whether the run's setup is at fault, and not the call.

        No list of messages can cover every gateway, but an error that all calls get is plain to
        see. It pauses a run only once, so that a resume can insist.
        """
        if len(self._statuses) < ALIKE_FAILURES:
            self._statuses.append(status)
        if self._statuses != [status] * ALIKE_FAILURES or not 400 <= (status or 0) < 500:
            return False
        endings = (each.ended and each.ended.error for each in self.run.attempts)
        if self.backoff.answered or any(error and error.kind == REJECTED for error in endings):
            return False
        return not any(call.state == "reused" for call in self.run.latest.calls)

    def schema(self, schema_id: str) -> Schema:
        from flowtape._recorder.schemas import InvalidSchema, Schema

        if schema_id not in self._schemas:
            try:
                self._schemas[schema_id] = Schema(self.run.schemas[schema_id])
            except InvalidSchema as error:
                raise CallFailed("invalid_schema", f"The schema is invalid: {error}.") from None
        return self._schemas[schema_id]
