"""Holds Codex still while flowtape reads what it has just logged.

`codex exec` cannot be asked to stop between two requests, and a few milliseconds lie between a
tool's output and the next one. On Linux the kernel stops Codex as it writes to its log, however
busy flowtape is. Elsewhere the log is polled, and a request can slip out before Codex is stopped.
"""

import asyncio
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from flowtape._recorder.platform import system, watchdog

_POLL_SECONDS = 0.005
# The kernel's signal can land just after the one that lets Codex go on, so that one is repeated.
_RELEASE_SECONDS = 0.1


class Gate:
    """Calls `read` after each write to the log. Codex goes on once that returns True."""

    def __init__(self, pid: int, log: Callable[[], Path | None], read: Callable[[], bool]) -> None:
        self._pid, self._log, self._read = pid, log, read
        self._loop = asyncio.get_running_loop()
        self._watch: int | None = None
        self._size: int | None = None
        # Whether Codex was stopped at the very write that is being read.
        self.was_in_time = False
        self._timer: asyncio.Handle = self._loop.call_soon(self._check)
        self._waking: asyncio.Handle | None = None

    def commands_are_running(self) -> bool:
        """Return whether Codex has a child in a session of its own, as it gives each command."""
        for pid in watchdog.find_tree({self._pid}, range(0)):
            with suppress(OSError):
                if os.getsid(pid) != self._pid:
                    return True
        return False

    def hold(self) -> None:
        watchdog.send([-self._pid], signal.SIGSTOP)

    def end(self) -> None:
        """Kill Codex where it stands. Its log is whole, and any other signal would wake it."""
        self.close()
        watchdog.kill_tree({self._pid}, range(0))

    def close(self) -> None:
        """Stop watching. Codex stays as it is, held or not."""
        self._timer.cancel()
        if self._waking:
            self._waking.cancel()
        if self._watch is not None:
            self._loop.remove_reader(self._watch)
            os.close(self._watch)
            self._watch = None

    def open(self) -> None:
        """Stop watching, and let Codex go on for good."""
        self.close()
        watchdog.send([-self._pid], signal.SIGCONT)

    def _check(self) -> None:
        self._timer.cancel()
        self.was_in_time = self._watch is not None
        if self._has_grown():
            self.hold()
            if self._waking:
                self._waking.cancel()
            self._waking = self._loop.call_later(_RELEASE_SECONDS, self._wake_children)
        wait = _POLL_SECONDS if self._watch is None else _RELEASE_SECONDS
        self._timer = self._loop.call_later(wait, self._check)
        if self._read():
            watchdog.send([-self._pid], signal.SIGCONT)

    def _wake_children(self) -> None:
        """Let a new child go on that was stopped with Codex's group, just as it left the group."""
        processes = system.list_processes()
        group = {pid for pid, _, leader, _ in processes if leader == self._pid}
        children = {pid for pid, parent, _, _ in processes if parent in group}
        watchdog.send(children - group, signal.SIGCONT)

    def _has_grown(self) -> bool:
        if (path := self._log()) is None:
            return False
        if self._size is None:
            self._size, self._watch = 0, system.stop_on_write(str(path), self._pid)
            if self._watch is not None:
                self._loop.add_reader(self._watch, self._check)
        before = self._size
        with suppress(OSError):
            self._size = path.stat().st_size
        if self._watch is not None:
            with suppress(BlockingIOError):
                os.read(self._watch, 4096)
        return self._size != before
