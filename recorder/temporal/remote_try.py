"""The coordinator's side of one try: it starts the activity, or re-attaches, and follows it.

A worker pays for nothing before the server has taken its first heartbeat. So an activity that
ended without one was free, and is started again under the next id.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Protocol

from flowtape._recorder.temporal import parcels
from flowtape._recorder.temporal.messages import (
    Ending,
    Failure,
    Job,
    Progress,
    Report,
    Unreadable,
    Written,
    cap_flag,
    decode,
    encode,
)
from flowtape._recorder.temporal.server import ActivityState, Missing, Server, ServerError
from flowtape._recorder.temporal.workers import Workers, no_worker_message

# Most short tries end before the first look, which then costs nothing.
FIRST_LOOK_SECONDS = 1.5
LOOK_SECONDS = 0.5
MOST_LOOKS_A_SECOND = 200
# A dispatch is lost if its worker has sent no first heartbeat for so long.
_CLAIM_SECONDS = 2.0
_MOST_DISPATCHES = 20
# How long a cancel waits for the worker to end its agent, and to say what that spent.
_CANCEL_SECONDS = 10.0
_ABANDON_SECONDS = 5.0


class Follower(Protocol):
    def report(self, report: Report, root: str) -> None:
        """Take a report as the worker made it, in its checkout at `root`. Each comes once."""

    def alive(self) -> None: ...

    def waiting(self) -> None:
        """No worker is known to be at work, so the call's time limits must not run."""

    def must_stop(self) -> bool: ...

    def may_begin(self) -> bool:
        """Return whether a try that no worker has taken yet is still wanted."""


class Withdrawn(Exception):
    """The try ended before any worker began it."""


class NoWorker(Withdrawn):
    pass


async def can_attach(server: Server, activity: str) -> bool:
    """Return whether an earlier attempt's try is still going, or has its result waiting."""
    return (await _last_dispatch(server, activity))[1].state in ("queued", "running", "completed")


async def abandon(server: Server, activity: str) -> tuple[bool, list[Report]]:
    """Cancel an earlier attempt's try. Return whether it was still going, and its reports."""
    id, seen = await _last_dispatch(server, activity)
    if was_going := seen.state in ("queued", "running"):
        with suppress(Missing):
            await server.cancel(id)
    reports: list[Report] = []
    with suppress(Missing, Unreadable):
        if was_going or seen.state == "cancelling":
            try:
                seen = await asyncio.wait_for(server.wait_for_end(id), _ABANDON_SECONDS)
            except TimeoutError:
                # Its worker may be dead, and then the last heartbeat is all there is.
                seen = await server.describe(id)
        if seen.payload:
            progress = decode(seen.payload, Progress)
            for parcel in progress.earlier:
                listed = decode(await parcels.receive(server, parcel), tuple[Report, ...])
                reports += (each for each in listed if not isinstance(each, Written))
            reports += progress.latest
    return was_going, reports


async def _last_dispatch(server: Server, activity: str) -> tuple[str, ActivityState]:
    with suppress(Missing):
        for number in range(_MOST_DISPATCHES):
            seen = await server.describe(id := _dispatch(activity, number))
            if seen.state != "ended" or seen.payload:
                return id, seen
    return activity, ActivityState("ended")


class RemoteTry:
    def __init__(self, workers: Workers, activity: str, follower: Follower) -> None:
        self._workers, self._server, self._follower = workers, workers.server, follower
        self._activity = self._id = activity
        self._worker = self.root = ""
        self._signs = self._lists_read = self._latest_read = 0
        self._is_flagged = False

    async def ending(self, make_job: Callable[[], Awaitable[Job]]) -> Ending:
        """Raise ServerError if the server is gone. The activity then goes on, for a resume.

        If it is cancelled, it ends the worker's agent first, and returns what that had by then.
        """
        self._workers.following += 1
        try:
            job = await make_job()
            given = encode(await parcels.send(self._server, encode(job)))
            for number in range(_MOST_DISPATCHES):
                self._id = _dispatch(self._activity, number)
                await self._server.start(self._id, "flowtape.try", self._workers.queue, given)
                if (seen := await self._follow(job.order.backend)).payload:
                    return await self._ending_in(seen)
                if seen.state != "ended":
                    break
            return _failed("connection", "Its activity ended before any worker began it.")
        except Missing:
            self._workers.forget_sent()
            return _failed("connection", "The Temporal server has lost its activity.")
        except Unreadable as error:
            with suppress(Missing):
                await self._server.terminate(self._id)
            return _failed("agent", f"What the worker sent cannot be read: {error}.")
        except asyncio.CancelledError:
            with suppress(ServerError, Unreadable, TimeoutError):
                async with asyncio.timeout(_CANCEL_SECONDS):
                    return await self._cancel()
            raise
        finally:
            self._workers.following -= 1

    async def _follow(self, backend: str) -> ActivityState:
        """Return the activity once it has ended, or has been ended because its worker is lost."""
        ended = asyncio.create_task(self._server.wait_for_end(self._id))
        pause, last, silent = FIRST_LOOK_SECONDS, ActivityState("queued"), 0.0
        try:
            while True:
                began = time.monotonic()
                if (await asyncio.wait([ended], timeout=pause))[0]:
                    return ended.result()
                seen = await self._server.describe(self._id)
                if seen.state not in ("queued", "running", "cancelling"):
                    return seen
                # Counted in pauses, so that time in which the server was away does not count.
                was_away = self._server.last_retry_at >= began
                silent = silent + pause if seen == last and not was_away else 0.0
                if was_away or not seen.payload:
                    self._follower.waiting()
                if seen.state == "queued":
                    await self._withdraw_if_unwanted(backend)
                elif silent >= (self._workers.patience if seen.payload else _CLAIM_SECONDS):
                    return await self._terminate()
                elif seen.payload != last.payload:
                    await self._read(seen.payload)
                if not self._is_flagged and self._follower.must_stop():
                    self._is_flagged = True
                    await self._server.put(cap_flag(self._id), b"")
                last = seen
                pause = max(LOOK_SECONDS, self._workers.following / MOST_LOOKS_A_SECOND)
        finally:
            ended.cancel()
            await asyncio.gather(ended, return_exceptions=True)

    async def _withdraw_if_unwanted(self, backend: str) -> None:
        is_served = self._workers.check_still_there()
        if is_served and self._follower.may_begin():
            return
        if not (await self._terminate()).payload:
            workers = self._workers
            raise (
                Withdrawn
                if is_served
                else NoWorker(no_worker_message(self._server, workers.queue, backend))
            )

    async def _terminate(self) -> ActivityState:
        with suppress(Missing):
            await self._server.terminate(self._id)
        # A heartbeat or a result may have come just before.
        return await self._server.describe(self._id)

    async def _cancel(self) -> Ending:
        with suppress(Missing):
            await self._server.cancel(self._id)
        if not (seen := await self._server.describe(self._id)).payload:
            seen = await self._terminate()
        elif seen.state == "cancelling":
            seen = await self._server.wait_for_end(self._id)
        return await self._ending_in(seen) if seen.payload else Ending()

    async def _ending_in(self, seen: ActivityState) -> Ending:
        progress = await self._read(seen.payload)
        if progress.ending:
            return decode(await parcels.receive(self._server, progress.ending), Ending)
        return _failed("connection", f"The worker {self._worker} has stopped answering.")

    async def _read(self, payload: bytes) -> Progress:
        progress = decode(payload, Progress)
        self._worker, self.root = progress.worker, progress.root
        self._workers.heard()
        for parcel in progress.earlier[self._lists_read :]:
            self._pass_on(decode(await parcels.receive(self._server, parcel), tuple[Report, ...]))
            self._lists_read, self._latest_read = self._lists_read + 1, 0
        self._pass_on(progress.latest)
        if progress.signs_of_life != self._signs:
            self._signs = progress.signs_of_life
            self._follower.alive()
        return progress

    def _pass_on(self, reports: tuple[Report, ...]) -> None:
        for report in reports[self._latest_read :]:
            self._latest_read += 1
            self._follower.report(report, self.root)


def _dispatch(activity: str, number: int) -> str:
    return f"{activity}/{number + 1}" if number else activity


def _failed(kind: str, message: str) -> Ending:
    return Ending(failure=Failure(kind=kind, message=message))  # type: ignore[arg-type]
