"""A script's live timers. They fire in order of deadline, and of creation where those are equal."""

import asyncio
import heapq
from collections.abc import Callable, Iterable

from flowtape._recorder.engine.deadline import AwakeClock
from flowtape._recorder.journal import events as ev


class Timers:
    def __init__(self, fire: Callable[[int], None], clock: AwakeClock) -> None:
        """A script's own timeout is no more to run out during a suspension than a call's."""
        self._fire, self.clock = fire, clock
        # Of the timers that are set and not cleared.
        self._deadlines: dict[int, float] = {}
        self._running: list[tuple[float, int]] = []
        self._held_until = 0.0
        self._alarm: asyncio.TimerHandle | None = None

    def note(self, commands: Iterable[object]) -> None:
        """Take in one step's commands. All its timers count from the same moment."""
        moment = max(self.clock.now(), self._held_until)
        for command in commands:
            if type(command) is ev.TimerSet:
                # As in Claude Code, no delay and 1 ms are the same.
                self._deadlines[command.timer] = moment + max(command.ms, 1) / 1000
            elif type(command) is ev.TimerCleared:
                self._deadlines.pop(command.timer, None)

    def start(self, timer: int) -> None:
        if timer in self._deadlines:
            heapq.heappush(self._running, (self._deadlines[timer], timer))
            self._arm()

    def hold(self, seconds: float) -> None:
        """Stop the script's clock from now for so long. Holds that overlap count once."""
        moment = self.clock.now()
        extra = max(0.0, moment + seconds - max(moment, self._held_until))
        self._held_until = max(self._held_until, moment + seconds)
        self._postpone(extra)

    def skip(self) -> None:
        """Put the script's clock forward to the next timer."""
        if waiting := [due for due, timer in self._running if timer in self._deadlines]:
            self._postpone(self.clock.now() - min(waiting))

    def _postpone(self, seconds: float) -> None:
        self._deadlines = {timer: due + seconds for timer, due in self._deadlines.items()}
        self._running = [(due + seconds, timer) for due, timer in self._running]
        self._arm()

    @property
    def is_waiting(self) -> bool:
        return any(timer in self._deadlines for _, timer in self._running)

    def stop(self) -> None:
        if self._alarm:
            self._alarm.cancel()

    def _arm(self) -> None:
        self.stop()
        if self._running:
            left = self._running[0][0] - self.clock.now()
            self._alarm = asyncio.get_running_loop().call_later(left, self._fire_due)

    def _fire_due(self) -> None:
        moment = self.clock.now()
        while self._running and self._running[0][0] <= moment:
            _, timer = heapq.heappop(self._running)
            if self._deadlines.pop(timer, None) is not None:
                self._fire(timer)
        self._arm()
