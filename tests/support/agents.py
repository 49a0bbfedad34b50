"""Drives a backend without the loop, and watches the processes of agents."""

import asyncio
import os
import subprocess
import time

from flowtape._recorder import backends
from flowtape._recorder.backends.contract import BackendError, Task
from flowtape._recorder.journal import events as ev
from flowtape._recorder.settings import Settings


class Asked:
    """One try on a fresh backend: its `answer` or `error`, and what it reported."""

    def __init__(
        self, backend, settings=None, *, env=None, cancel_when=None, stop_when=None, **task
    ):
        self.requests, self.tool_events, self.signs_of_life = [], [], 0
        self.reads, self.sessions, self.notes, self._stop_when = [], [], [], stop_when
        self.answer = self.error = None
        connected = backends.connect(backend, settings or Settings(), os.environ | (env or {}))
        task = Task(**{"call": 1, "prompt": "hi", "cwd": os.getcwd(), **task})
        asyncio.run(self._ask(connected, task, cancel_when))

    async def _ask(self, backend, task, cancel_when):
        asking = asyncio.create_task(backend.ask(task, self))
        try:
            async with asyncio.timeout(60):
                while cancel_when and not asking.done() and not cancel_when(self):
                    await asyncio.sleep(0.01)
                if cancel_when:
                    asking.cancel()
                await asyncio.wait([asking])
            if not asking.cancelled():
                self.answer = asking.result()
        except BackendError as error:
            self.error = error
        finally:
            await backend.close()

    def record(self, event):
        (self.requests if isinstance(event, ev.RequestMade) else self.tool_events).append(event)

    def estimate(self, so_far):
        pass

    def read(self, access):
        self.reads.append(access)

    def session(self, id):
        self.sessions.append(id)

    def note(self, code, message):
        self.notes.append(message)

    def must_stop(self):
        return bool(self._stop_when and self._stop_when(self))

    def alive(self):
        self.signs_of_life += 1

    @property
    def tools(self):
        """The name, state and `writes` of each tool call as it was last reported."""
        last = {event.id: event for event in self.tool_events}
        return [(tool.name, tool.state, tool.writes) for tool in last.values()]


def running(pid):
    """Whether a process exists and is not merely waiting to be reaped."""
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value
