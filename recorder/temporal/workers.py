"""The workers of a queue as a coordinator sees them: what they offer, and how many there are."""

import asyncio
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

from flowtape._recorder.backends.contract import Backend, BackendError, Reporter, Task
from flowtape._recorder.errors import InputError
from flowtape._recorder.settings import DRY, EXEC, HUMAN, Settings
from flowtape._recorder.temporal import parcels
from flowtape._recorder.temporal.messages import (
    DEFAULT_QUEUE,
    PROTOCOL,
    Offer,
    Parcel,
    Unreadable,
    backend_fields,
    decode,
    hello_queue,
)
from flowtape._recorder.temporal.server import Missing, Server, ServerError

# The server may be away this many times as long as a worker, since a restart takes a while.
SERVER_PATIENCE = 3
MOST_SLOTS = 16_384
_HELLO_SECONDS = 3
# Files are sent again after this long. No namespace keeps a closed activity for under an hour.
_RESEND_SECONDS = 1800


class Workers:
    def __init__(self, server: Server, settings: Settings, offer: Offer) -> None:
        self.server, self.queue = server, settings.queue or DEFAULT_QUEUE
        self.patience, self._offer = settings.worker_timeout, offer
        # How many tries they can serve at once. It follows workers that join or leave.
        self.slots = offer.concurrency
        # How many tries are being followed.
        self.following = 0
        self._sent: dict[str, tuple[float, asyncio.Task[Parcel]]] = {}
        self._heard_at = time.monotonic()
        self._greeting: asyncio.Task[Offer | None] | None = None
        self._counting = asyncio.create_task(self._keep_counting())
        self.backend = Backend(
            name=offer.backend,
            ask=_never_asked,
            concurrency=offer.concurrency,
            **backend_fields(offer),
            resolve_model=self._resolve_model,
        )

    @classmethod
    async def find(cls, settings: Settings, environment: Mapping[str, str]) -> Self:
        """Raise InputError unless a worker answers, and has the run's backend."""
        assert settings.temporal
        queue, patience = settings.queue or DEFAULT_QUEUE, settings.worker_timeout
        server = await Server.connect(
            settings.temporal, environment, "flowtape", SERVER_PATIENCE * patience
        )
        try:
            offer = await _ask_for_offer(server, queue, patience)
        except ServerError as error:
            raise InputError(str(error)) from None
        if offer is None:
            raise InputError(no_worker_message(server, queue, settings.backend))
        if settings.backend not in (None, offer.backend):
            raise InputError(
                f"The workers of the queue {queue!r} have the {offer.backend} backend, and the run"
                f" has {settings.backend}. Give another --backend or --queue."
            )
        return cls(server, settings, offer)

    def check_still_there(self) -> bool:
        """Return False once no worker has answered for too long. It asks in the background."""
        if self._greeting and self._greeting.done():
            greeting, self._greeting = self._greeting, None
            if greeting.result() is None and time.monotonic() - self._heard_at > self.patience:
                self._greeting = greeting
                return False
            self.heard()
        if not self._greeting and time.monotonic() - self._heard_at > _HELLO_SECONDS:
            self._greeting = asyncio.create_task(
                _ask_for_offer(self.server, self.queue, self.patience)
            )
        return True

    def heard(self) -> None:
        self._heard_at = time.monotonic()

    async def send_once(self, digest: str, data: bytes) -> Parcel:
        """Many calls see the same files, so those are stored once and then only named."""
        moment = time.monotonic()
        if digest not in self._sent or moment - self._sent[digest][0] > _RESEND_SECONDS:
            sending = parcels.send(self.server, data, inline=2000)
            self._sent[digest] = moment, asyncio.create_task(sending)
        return await asyncio.shield(self._sent[digest][1])

    def forget_sent(self) -> None:
        """The server has lost what it stored."""
        self._sent = {key: each for key, each in self._sent.items() if not each[1].done()}

    async def close(self) -> None:
        tasks: list[asyncio.Task[Any]] = [self._counting, *(t for _, t in self._sent.values())]
        tasks += [self._greeting] if self._greeting else []
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _resolve_model(self, model: str | None) -> str | None:
        if problem := self._offer.unusable.get(model or ""):
            raise BackendError("setup", problem[:1000])
        return self._offer.models.get(model or "", model)

    async def _keep_counting(self) -> None:
        pause = 0.5
        while True:
            with suppress(ServerError):
                identities = await self.server.pollers(hello_queue(self.queue))
                found = (re.search(r" slots=(\d{1,4})\Z", each) for each in identities)
                slots = sum(int(each[1]) for each in found if each)
                self.slots = min(max(slots, self._offer.concurrency), MOST_SLOTS)
            await asyncio.sleep(pause := min(2 * pause, 10))


def no_worker_message(server: Server, queue: str, backend: str | None) -> str:
    option = "" if queue == DEFAULT_QUEUE else f" --queue {queue}"
    return (
        f"No worker answers on the queue {queue!r}. Start one:"
        f" flowtape worker --temporal {server.address}{option} --backend {backend or 'NAME'}"
    )


async def _ask_for_offer(server: Server, queue: str, patience: float) -> Offer | None:
    """Ask again and again, since the server may hand a greeting to a worker that has just died."""
    began = time.monotonic()
    while time.monotonic() - max(began, server.last_retry_at) < patience:
        id = f"flowtape/hello/{os.urandom(12).hex()}"
        await server.start(id, "flowtape.hello", hello_queue(queue), b"", within=_HELLO_SECONDS)
        with suppress(Missing):
            if (seen := await server.wait_for_end(id)).state == "completed":
                return _offer_in(seen.payload, queue)
    return None


def _offer_in(payload: bytes, queue: str) -> Offer:
    with suppress(Unreadable):
        offer = decode(payload, Offer)
        if offer.protocol == PROTOCOL and offer.backend not in (DRY, EXEC, HUMAN):
            return offer
    raise ServerError(
        f"A worker of the queue {queue!r} does not speak this flowtape's protocol. Run the same"
        " release on every machine, or give another --queue."
    )


async def _never_asked(task: Task, reporter: Reporter) -> Any:
    raise AssertionError("A worker's try goes through a RemoteTry.")
