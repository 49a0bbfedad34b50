"""A Python function as a backend. Whatever the function does, its call ends."""

import asyncio
import inspect
import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextvars import copy_context
from hashlib import sha256
from types import CodeType
from typing import Any

from msgspec import Struct

from flowtape._recorder.backends import user_code
from flowtape._recorder.backends.contract import Backend, BackendError, Reporter, Task
from flowtape._recorder.platform.clock import now
from flowtape._recorder.settings import Settings
from flowtape._recorder.values import well_formed

NAME = "function"
CONCURRENCY = 16
_WHO = "The backend function"


class Function(Struct, frozen=True):
    """A backend function, with promises about it. A bare function makes none of them."""

    function: Callable[[Task], Any]
    # It neither reads nor writes files, so its results hold whatever other calls have done.
    sealed: bool = False
    # It honours `task.agent_type`; it works in `task.cwd`.
    agent_types: bool = False
    worktrees: bool = False


def connect(declared: Function, settings: Settings, environment: Mapping[str, str]) -> Backend:
    """Return the backend that asks this function."""
    function, is_async = declared.function, inspect.iscoroutinefunction(declared.function)

    only_backend_errors, caps_usage = user_code.OnlyBackendErrors(environment), settings.caps_usage

    async def ask(task: Task, reporter: Reporter) -> Any:
        started = now()
        with only_backend_errors:
            answer = await (function(task) if is_async else _call_blocking(function, task))
            if isinstance(answer, user_code.Reply):
                reporter.record(user_code.request_of(answer, task, started, settings, NAME, _WHO))
                return user_code.answer_as_json(answer.answer, _WHO)
        if caps_usage:
            raise BackendError(
                "setup",
                "The backend function reported no tokens, so max_tokens, max_cost and budget"
                " cannot be kept. Have it return a flowtape.Reply, or use max_agents.",
            )
        return user_code.answer_as_json(answer, _WHO)

    return Backend(
        name=NAME,
        ask=ask,
        tools="none" if declared.sealed else "unknown",
        concurrency=CONCURRENCY,
        agent_types=declared.agent_types,
        worktrees=declared.worktrees or declared.sealed,
        function=_identity(function),
    )


def _identity(function: Callable[..., Any]) -> str:
    """Return a function's name and a hash of its code, which leaves out comments and line numbers.

    A partial or a bound method is as much its data as its code, so its hash holds in one process.
    """
    if inspect.isfunction(function := inspect.unwrap(function)):
        name, code = function.__qualname__, _code_fingerprint(function.__code__)
    else:
        name, code = type(function).__qualname__, (os.getpid(), repr(function))
    return well_formed(f"{name} {sha256(ascii(code).encode()).hexdigest()[:16]}")


def _code_fingerprint(value: object) -> object:
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, [*map(_code_fingerprint, value.co_consts)]
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value


async def _call_blocking(function: Callable[[Task], Any], task: Task) -> Any:
    answer, error = await asyncio.wrap_future(_in_thread(function, task))
    if error:
        raise error
    return await answer if inspect.isawaitable(answer) else answer


def _in_thread(function: Callable[[Task], Any], task: Task) -> Future[tuple[Any, Any]]:
    """Use a new daemon thread. In a pool, a function that hangs would keep Python from exiting."""
    outcome: Future[tuple[Any, Any]] = Future()
    outcome.set_running_or_notify_cancel()

    def work() -> None:
        try:
            outcome.set_result((function(task), None))
        except BaseException as error:
            # As a value, because a future cannot carry StopIteration.
            outcome.set_result((None, error))

    threading.Thread(target=copy_context().run, args=(work,), daemon=True).start()
    return outcome
