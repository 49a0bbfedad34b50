"""Waits for a coroutine from plain code, also where a loop is already running, as in a notebook.

Ctrl-C cancels the coroutine, and goes on as KeyboardInterrupt only once that has cleaned up.
"""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import wraps
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def blocking(function: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    """Return the synchronous form of `NAME_async`."""

    @wraps(function)
    def wait(*args: P.args, **options: P.kwargs) -> T:
        return wait_for(function(*args, **options))

    wait.__name__ = wait.__qualname__ = function.__name__.removesuffix("_async")
    return wait


def wait_for(coroutine: Coroutine[Any, Any, T]) -> T:
    if asyncio._get_running_loop():
        return _on_another_thread(coroutine)
    # Without a factory, Runner would unset the event loop that the caller has set for this thread.
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        return runner.run(coroutine)


def _on_another_thread(coroutine: Coroutine[Any, Any, T]) -> T:
    loop, ended = asyncio.new_event_loop(), threading.Event()
    task = loop.create_task(coroutine)

    def work() -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(asyncio.wait([task]))
        finally:
            ended.set()

    threading.Thread(target=work, name="flowtape").start()
    try:
        ended.wait()
    except BaseException:
        # The loop is closed if the task has just ended.
        with suppress(RuntimeError):
            loop.call_soon_threadsafe(task.cancel)
        ended.wait()
        raise
    return task.result()
