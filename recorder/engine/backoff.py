"""Run-wide waiting: when one call meets a rate limit, an outage or a quota, every call waits."""

import asyncio
import random
import time
from contextlib import suppress

from flowtape._recorder.settings import Settings

LONGEST_DELAY = 60.0
# A provider that asks for more than this has a quota to reset, and the run pauses instead.
LONGEST_RETRY_AFTER = 300.0
# The event loop's clock stops while a laptop sleeps, so a long wait looks at the time this often.
_LOOK_SECONDS = 10.0


class Backoff:
    def __init__(self, settings: Settings) -> None:
        self._first_delay = settings.retry_delay
        # The time before which no call may try, or 0 if there has been no reason to wait.
        self.until = 0.0
        self._released = asyncio.Event()
        # Tries that the provider has answered: while this grows, a rate limit is lifting.
        self.answered = 0

    def delay(self, failures: int, retry_after: float | None) -> None:
        delay = min(self._first_delay * 2 ** min(failures - 1, 16), LONGEST_DELAY)
        if retry_after is None:
            retry_after = delay * random.uniform(0.75, 1)
        self.until = max(self.until, time.time() + retry_after)

    def release(self) -> None:
        """End all waiting, because the run is pausing."""
        self.until = 0.0
        self._released.set()

    async def wait(self) -> None:
        while (left := self.until - time.time()) > 0 and not self._released.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._released.wait(), min(left, _LOOK_SECONDS))
