"""A call's time limits. Time for which flowtape itself was suspended counts against neither.

After Ctrl-Z, or a laptop's sleep, every limit would seem to have run out at once, while the answers
that arrived meanwhile are still waiting to be read.
"""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from flowtape._recorder.errors import no_answer_within, no_sign_of_life_for
from flowtape._recorder.platform.clock import now

TICK_SECONDS = 0.1
_LONGEST_GAP = 2 * TICK_SECONDS


class AwakeClock:
    """Counts only the time in which this process was running. It knows that by ticking."""

    def __init__(self) -> None:
        self._last_read, self._awake = time.monotonic(), 0.0
        # Those of the running tries. Each tick looks at them, so that none needs a timer.
        self.deadlines: set[Deadline] = set()
        # What else is to be done at each tick, given the time.
        self.listeners: list[Callable[[float], None]] = []
        self._tick()

    def now(self) -> float:
        moment = time.monotonic()
        passed = moment - self._last_read
        self._awake += passed if passed < _LONGEST_GAP else _LONGEST_GAP
        self._last_read = moment
        return self._awake

    def stop(self) -> None:
        self._ticker.cancel()

    def silent_for(self, seconds: float) -> dict[int, int]:
        """Return the calls that have been silent so long, with the time at which each was heard."""
        since = self.now() - seconds
        return {each.call: each.heard_at for each in self.deadlines if each.last_sign <= since}

    def _tick(self) -> None:
        moment = self.now()
        self.deadlines -= {each for each in self.deadlines if each.expire_if_due(moment)}
        self._ticker = asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick)
        for listener in self.listeners:
            listener(moment)


class Deadline:
    """Enter it around each try. It raises TimeoutError; the total is shared by all the tries."""

    def __init__(
        self, clock: AwakeClock, task: asyncio.Task[Any], call: int, total: float, idle: float
    ) -> None:
        self._clock, self._task, self._total, self.idle = clock, task, total, idle
        # Added to both limits where another machine keeps them.
        self.grace = 0.0
        self._used = self._began = 0.0
        # The last sign of life by the awake clock, and by the wall clock for other processes.
        self.call, self.last_sign, self.heard_at = call, 0.0, 0

    def __enter__(self) -> None:
        self.alive()
        self._began, self._has_expired = self.last_sign, False
        self._clock.deadlines.add(self)

    def __exit__(self, kind: object, *_: object) -> None:
        self._clock.deadlines.discard(self)
        self._used += self._clock.now() - self._began
        # A cancellation that someone else asked for as well goes on as one.
        if self._has_expired and not self._task.uncancel() and kind is asyncio.CancelledError:
            raise TimeoutError

    @property
    def left(self) -> float:
        """Of the total, when the current try began."""
        return max(self._total - self._used, 0.001)

    def hold(self) -> None:
        """Count the time since the last sign of life against neither limit."""
        self._began += self._clock.now() - self.last_sign
        self.alive()

    def restart(self) -> None:
        self._used = 0.0

    def alive(self) -> None:
        self.last_sign, self.heard_at = self._clock.now(), now()

    def explain(self) -> str:
        if self._used >= self._total:
            return no_answer_within(self._total)
        return no_sign_of_life_for(self.idle)

    def expire_if_due(self, moment: float) -> bool:
        ends = min(self._began + self._total - self._used, self.last_sign + self.idle)
        if ends + self.grace <= moment:
            self._has_expired = self._task.cancel()
        return self._has_expired


def seconds_of(milliseconds: Any) -> float | None:
    """Read a call's `timeoutMs` or `stallMs`."""
    valid = type(milliseconds) in (int, float) and milliseconds > 0
    return min(milliseconds / 1000, 1e8) if valid else None
