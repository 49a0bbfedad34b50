"""A worker: it takes tries from a queue, keeps the server told of each, and hands in its ending.

It begins a try only once the server has taken its first heartbeat, and it keeps an ending for as
long as the server is away. So whatever it pays for, the coordinator can find.
"""

import asyncio
import os
import socket
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import UNSET

from flowtape._recorder.backends.contract import BackendError
from flowtape._recorder.errors import InputError
from flowtape._recorder.settings import Settings
from flowtape._recorder.temporal import parcels
from flowtape._recorder.temporal.agents import Agents
from flowtape._recorder.temporal.messages import (
    DEFAULT_QUEUE,
    PROTOCOL,
    Ending,
    Failure,
    Job,
    Parcel,
    Unreadable,
    cap_flag,
    decode,
    encode,
    hello_queue,
)
from flowtape._recorder.temporal.reports import Reports
from flowtape._recorder.temporal.server import ABANDONED, Dispatch, Missing, Server, ServerError
from flowtape._recorder.values import well_formed
from flowtape._recorder.worker_event import WorkerEvent

BEAT_SECONDS = 0.5
# So many polls wait at once, if as many slots are free.
_POLLS = 4


class Worker:
    def __init__(
        self,
        settings: Settings,
        environment: Mapping[str, str],
        clone: Path,
        scratch: Path,
        tell: Callable[[WorkerEvent], None],
    ) -> None:
        self._settings, self._environment, self._tell = settings, environment, tell
        self._queue = settings.queue or DEFAULT_QUEUE
        self._name = well_formed(f"{os.getpid()}@{socket.gethostname()}")[:200]
        self._agents = Agents(settings, environment, clone, scratch)
        self._slots = asyncio.Semaphore(self._agents.offer.concurrency)
        self._serving: set[asyncio.Task[None]] = set()

    async def serve(self, drain: asyncio.Event) -> None:
        """After `drain`, finish the running tries. If cancelled, give them up for a retry."""
        offer, address = self._agents.offer, self._settings.temporal or ""
        tasks: list[asyncio.Task[Any]] = []
        try:
            # Coordinators add up the slots in the identities of a queue's pollers.
            identity = f"{self._name} slots={offer.concurrency}"
            self._server = await Server.connect(address, self._environment, identity, 10)
            await self._server.pollers(self._queue)
            self._server.retry_seconds = ABANDONED.total_seconds()
            polls = [self._take_tries() for _ in range(min(_POLLS, offer.concurrency))]
            tasks += map(asyncio.create_task, [drain.wait(), self._serve_offers(), *polls])
            what = f"{offer.backend}, {offer.concurrency} at once, from the queue {self._queue}"
            self._tell(WorkerEvent(event="ready", message=f"{what} at {address}"))
            for done in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
                done.result()
            await _end(tasks)
            if self._serving:
                self._tell(WorkerEvent(event="draining", message=f"{len(self._serving)} running"))
                await asyncio.wait(self._serving)
        except ServerError as error:
            raise InputError(str(error)) from None
        finally:
            await _end([*tasks, *self._serving])
            await self._agents.close()

    async def _serve_offers(self) -> None:
        while True:
            with suppress(Missing):
                greeting = await self._server.poll(hello_queue(self._queue))
                await self._server.complete(greeting.token, encode(self._agents.offer))

    async def _take_tries(self) -> None:
        while True:
            await self._slots.acquire()
            task = asyncio.create_task(self._serve(await self._server.poll(self._queue)))
            self._serving.add(task)
            task.add_done_callback(self._serving.discard)
            task.add_done_callback(lambda _: self._slots.release())

    async def _serve(self, dispatch: Dispatch) -> None:
        server, reports, id = self._server, Reports(self._server, self._name), dispatch.id[:200]
        try:
            if await server.heartbeat(dispatch.token, await reports.progress()):
                return await server.confirm_cancel(dispatch.token, b"")
            self._tell(WorkerEvent(event="started", id=id))
            work = asyncio.create_task(self._work(dispatch, reports))
            try:
                is_cancelled = await self._heartbeat_until_done(dispatch, reports, work)
            except asyncio.CancelledError:
                await _end([work])
                with suppress(TimeoutError):
                    async with asyncio.timeout(5):
                        await self._send_ending(dispatch, reports, work, False)
                raise
            finally:
                await _end([work])
            await self._send_ending(dispatch, reports, work, is_cancelled)
        except ServerError as error:
            self._tell(WorkerEvent(event="dropped", id=id, message=str(error)))
        return None

    async def _heartbeat_until_done(
        self, dispatch: Dispatch, reports: Reports, work: asyncio.Task[Ending]
    ) -> bool:
        """Send heartbeats until the work has ended. Return whether it was cancelled."""
        is_cancelled = False
        while not (await asyncio.wait([work], timeout=BEAT_SECONDS))[0]:
            if await self._server.heartbeat(dispatch.token, await reports.progress()):
                is_cancelled = is_cancelled or work.cancel()
            await self._look_for_cap(dispatch, reports)
        return is_cancelled

    async def _look_for_cap(self, dispatch: Dispatch, reports: Reports) -> None:
        # A try without tools is one request, which no cap cuts short.
        may_stop = self._agents.offer.tools != "none" and not reports.is_capped
        if may_stop and reports.job and reports.job.capped:
            with suppress(Missing):
                await self._server.get(cap_flag(dispatch.id))
                reports.is_capped = True

    async def _work(self, dispatch: Dispatch, reports: Reports) -> Ending:
        try:
            job = decode(await parcels.receive(self._server, decode(dispatch.input, Parcel)), Job)
            if job.protocol != PROTOCOL:
                raise Unreadable("it has another protocol")
            reports.job, reports.heard_at = job, time.monotonic()
            return await self._agents.serve(self._server, job, reports)
        except Unreadable as error:
            message = (
                f"The worker {self._name} cannot read the call: {error}. Run the same release of"
                " flowtape on every machine."
            )
            return Ending(failure=Failure(kind="setup", message=message))
        except OSError as error:
            message = well_formed(f"The worker {self._name} cannot prepare the call: {error}.")
            return Ending(failure=Failure(kind="setup", message=message))
        except ServerError:
            raise
        except Exception as error:
            # Silence would pass for a dead worker, and the call would be paid for again and again.
            message = f"The worker {self._name} failed: {type(error).__name__}: {error}"
            return self._agents.failed(BackendError("agent", message))

    async def _send_ending(
        self, dispatch: Dispatch, reports: Reports, work: asyncio.Task[Ending], is_cancelled: bool
    ) -> None:
        stopped = Failure(kind="connection", message=f"The worker {self._name} stopped the try.")
        ending = Ending(failure=stopped) if work.cancelled() else work.result()
        if not ending.failure and ending.answer is UNSET:
            ending = Ending(failure=stopped, edits=ending.edits)
        sending = asyncio.create_task(parcels.send(self._server, encode(ending)))
        try:
            # A large ending takes a while, and is paid for: no cancel stops it.
            while not (await asyncio.wait([sending], timeout=BEAT_SECONDS))[0]:
                await self._server.heartbeat(dispatch.token, await reports.progress())
        finally:
            await _end([sending])
        payload = await reports.progress(sending.result())
        if is_cancelled and ending.failure:
            await self._server.confirm_cancel(dispatch.token, payload)
        else:
            await self._server.complete(dispatch.token, payload)
        event = "answered" if not ending.failure else "cancelled" if is_cancelled else "failed"
        # A refusal is for whoever runs the worker to mend. Other messages may quote a prompt.
        message = None
        if failure := ending.failure:
            message = failure.message if failure.kind == "setup" else failure.kind
        self._tell(WorkerEvent(event=event, id=dispatch.id[:200], message=message))


async def _end(tasks: list[asyncio.Task[Any]]) -> None:
    for task in tasks:
        if not task.cancelling():
            task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
