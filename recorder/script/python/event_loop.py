"""An asyncio event loop that waits for nothing: flowtape steps it.

It has no selector, no threads and no clock but its timers, which the journal fires. So what it
does depends only on the order of deliveries. Tasks and futures hash by their age and not by their
address, because asyncio keeps them in sets, and the order of those decides which runs first.
"""

import asyncio
import math
import sys
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterable
from contextvars import Context
from functools import wraps
from itertools import count
from threading import get_ident
from typing import Any, NoReturn

LONGEST_TIMER_MS = 2**31

_ages = count()


def _hash_by_age(future: Any) -> int:
    age: int | None = getattr(future, "_age", None)
    if age is None:
        age = future._age = next(_ages)
    return age


class Future(asyncio.Future[Any]):
    __hash__ = _hash_by_age


class Task(asyncio.Task[Any]):
    __hash__ = _hash_by_age


class _Stepped:
    """The part of a loop's interface that a workflow can have."""

    def __init__(
        self,
        set_timer: Callable[[int], int],
        clear_timer: Callable[[int], None],
        report: Callable[[BaseException], None],
    ) -> None:
        self._set_timer, self._clear_timer, self._report = set_timer, clear_timer, report
        self._loop: Any = self
        self._thread = get_ident()
        self._ready: deque[asyncio.Handle] = deque()
        self._turns: deque[asyncio.Future[Any]] = deque()
        self._now = 0.0
        self.timers: dict[int, asyncio.TimerHandle] = {}
        self._timer_numbers: dict[int, int] = {}
        # Held until they end well, so that the garbage collector decides nothing.
        self._tasks: dict[int, asyncio.Task[Any]] = {}

    def install(self) -> None:
        """Become this process's running loop, for good."""
        asyncio._set_running_loop(self._loop)
        sys.set_asyncgen_hooks(finalizer=self._close_generator)
        asyncio.tasks._GatheringFuture.__hash__ = _hash_by_age  # type: ignore[attr-defined]
        asyncio.as_completed = asyncio.tasks.as_completed = _in_order(asyncio.as_completed)

    def run_until_quiet(self) -> None:
        ready, turns = self._ready, self._turns
        while ready or turns:
            if ready:
                if not (handle := ready.popleft()).cancelled():
                    handle._run()
            elif not (turn := turns.popleft()).cancelled():
                turn.set_result(None)

    def own_turn(self) -> asyncio.Future[Any]:
        """Return a future that ends once nothing else is ready and earlier turns are over."""
        self._turns.append(turn := self.create_future())
        return turn

    def stop_running(self) -> None:
        self._ready.clear()
        self._turns.clear()

    def fire(self, timer: int) -> None:
        if handle := self.timers.pop(timer, None):
            del self._timer_numbers[id(handle)]
            self._now = max(self._now, handle.when())
            self._ready.append(handle)

    def unawaited_errors(self) -> list[BaseException]:
        """Return the errors of the tasks that nothing has awaited."""
        failed = (task for task in self._tasks.values() if task._log_traceback)
        return [error for task in failed if (error := task.exception())]

    def time(self) -> float:
        return self._now

    def call_soon(
        self, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> asyncio.Handle:
        self._ready.append(handle := asyncio.Handle(callback, args, self._loop, context))
        return handle

    def call_soon_threadsafe(self, *args: Any, context: Context | None = None) -> asyncio.Handle:
        if get_ident() != self._thread:
            _refuse("call_soon_threadsafe")
        return self.call_soon(*args, context=context)

    def call_later(self, delay: float, *args: Any, context: Context | None = None) -> Any:
        return self.call_at(self._now + delay, *args, context=context)

    def call_at(
        self,
        when: float,
        callback: Callable[..., object],
        *args: Any,
        context: Context | None = None,
    ) -> asyncio.TimerHandle:
        handle = asyncio.TimerHandle(when, callback, args, self._loop, context)
        if when != math.inf:
            timer = self._set_timer(round(min(max(when - self._now, 0) * 1000, LONGEST_TIMER_MS)))
            self.timers[timer], self._timer_numbers[id(handle)] = handle, timer
        return handle

    def _timer_handle_cancelled(self, handle: asyncio.TimerHandle) -> None:
        if timer := self._timer_numbers.pop(id(handle), None):
            del self.timers[timer]
            self._clear_timer(timer)

    def create_future(self) -> asyncio.Future[Any]:
        return Future(loop=self._loop)

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        task = Task(coro, loop=self._loop, **options)
        self._tasks[id(task)] = task
        task.add_done_callback(self._release)
        return task

    def _release(self, task: asyncio.Task[Any]) -> None:
        if not task._log_traceback:
            del self._tasks[id(task)]

    def _close_generator(self, generator: AsyncGenerator[Any, Any]) -> None:
        self.create_task(generator.aclose())

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        # All but a callback's errors come from finalisers, whose moment is not repeatable.
        if "handle" in context:
            self._report(context["exception"])

    def get_task_factory(self) -> None:
        return None

    def get_debug(self) -> bool:
        return False

    def is_running(self) -> bool:
        return True

    def is_closed(self) -> bool:
        return False


def _refuse(method: str) -> NoReturn:
    raise RuntimeError(
        f"A workflow's event loop has no {method}(): threads, sockets and subprocesses could not"
        " be replayed. Have an agent do this, or pass its outcome in args."
    )


def _refusal(method: str) -> Callable[..., NoReturn]:
    return lambda *_args, **_options: _refuse(method)


def _in_order(as_completed: Any) -> Any:
    """asyncio puts coroutines in a set before it starts them. This starts them first."""

    @wraps(as_completed)
    def started_in_order(fs: Iterable[Any], **options: Any) -> Any:
        if not (asyncio.isfuture(fs) or asyncio.iscoroutine(fs)):
            fs = [asyncio.ensure_future(each) for each in dict.fromkeys(fs)]
        return as_completed(fs, **options)

    return started_in_order


# The rest of asyncio's interface fails too, but would not say why.
for _name in vars(asyncio.AbstractEventLoop).keys() - vars(_Stepped).keys():
    if not _name.startswith("_"):
        setattr(_Stepped, _name, _refusal(_name))


class Loop(_Stepped, asyncio.AbstractEventLoop):  # type: ignore[misc]
    """What `asyncio.get_running_loop()` gives a workflow."""
