"""Turns the signals that end a process into the cancellation of its attempt."""

import asyncio
import signal
from collections.abc import Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")


async def until_signalled(
    attempt: Awaitable[T], on_signal: Callable[[signal.Signals], None] = lambda _: None
) -> T:
    """For a process that flowtape owns: the handlers stay until the event loop closes."""
    task = asyncio.ensure_future(attempt)

    def stop(number: signal.Signals) -> None:
        on_signal(number)
        task.cancel()

    on_ending_signals(stop)
    return await task


def on_ending_signals(handler: Callable[[signal.Signals], object]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # Under nohup a hang-up is ignored, and must stay so.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, handler, number)
