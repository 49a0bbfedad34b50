"""A Python function as a backend. Whatever the function does, its call ends."""

import asyncio
import inspect
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import copy_context
from hashlib import sha256
from types import CodeType
from typing import Any

import msgspec
from msgspec import Struct

from flowtape._recorder.backends.contract import Backend, BackendError, Reporter, Task
from flowtape._recorder.clock import now
from flowtape._recorder.journal import events as ev
from flowtape._recorder.script.python.shapes import as_json
from flowtape._recorder.settings import Settings
from flowtape._recorder.values import UnfitValue, well_formed

NAME = "function"
CONCURRENCY = 16


class Reply(Struct, frozen=True):
    """An answer, with what it took. Input tokens include the cached ones."""

    answer: Any
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    # Without a cost, the tokens are priced by the model: this one, else the task's.
    cost_usd: float | None = None
    model: str | None = None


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
    capped = (settings.max_tokens, settings.max_cost, settings.budget) != (None, None, None)
    function, is_async = declared.function, inspect.iscoroutinefunction(declared.function)

    async def ask(task: Task, reporter: Reporter) -> Any:
        started = now()
        with only_backend_errors(environment):
            answer = await (function(task) if is_async else _call_blocking(function, task))
            if isinstance(answer, Reply):
                reporter.record(request_of(answer, task, started, settings))
                return usable(answer.answer)
        if capped:
            raise BackendError(
                "setup",
                "The backend function reported no tokens, so max_tokens, max_cost and budget"
                " cannot be kept. Have it return a flowtape.Reply, or use max_agents.",
            )
        return usable(answer)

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
        name, meaning = function.__qualname__, _meaning(function.__code__)
    else:
        name, meaning = type(function).__qualname__, (os.getpid(), repr(function))
    return well_formed(f"{name} {sha256(ascii(meaning).encode()).hexdigest()[:16]}")


def _meaning(value: object) -> object:
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, [*map(_meaning, value.co_consts)]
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


@contextmanager
def only_backend_errors(environment: Mapping[str, str]) -> Iterator[None]:
    """Turn whatever someone else's code raises into the failure of its try."""
    try:
        yield
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        if _is_being_cancelled():
            raise asyncio.CancelledError from None
        raise failure(error, environment) from None


def _is_being_cancelled() -> bool:
    return bool((task := asyncio.current_task()) and task.cancelling())


def request_of(
    reply: Reply, task: Task, started: int, settings: Settings, name: str = NAME
) -> ev.RequestMade:
    counts = msgspec.structs.asdict(reply)
    try:
        usage = msgspec.convert(counts, ev.Usage)
    except msgspec.ValidationError as error:
        what = "The function's Reply" if name == NAME else f"The {name} backend's usage"
        raise BackendError("agent", f"{what} is invalid: {error}") from None
    model = well_formed(str(reply.model or task.model or name))
    request = ev.RequestMade(
        call=task.call,
        provider=name,
        model=model,
        usage=usage,
        stop="stop",
        started=started,
        at=now(),
    )
    # With no tokens and no cost, the engine sees that the reply was not counted.
    if usage.cost_usd is None and (usage.input_tokens or usage.output_tokens):
        from flowtape._recorder.prices import vendors_cost

        request.usage = msgspec.structs.replace(
            usage, cost_usd=vendors_cost(request, settings.prices)
        )
    return request


def usable(answer: Any, who: str = "The backend function") -> Any:
    if answer is None:
        raise BackendError("agent", f"{who} returned None.")
    try:
        return as_json(answer)
    except UnfitValue as error:
        raise BackendError("agent", f"{who}'s answer {error}.") from None


def failure(error: BaseException, environment: Mapping[str, str]) -> BackendError:
    """The message is journalled, and an SDK's error may quote its key."""
    from flowtape._recorder.redaction import redactor, secrets_in_environment

    redact = redactor(secrets_in_environment(environment))
    if isinstance(error, BackendError):
        return BackendError(error.kind, redact(str(error)), error.retry_after, status=error.status)
    return BackendError("agent", redact(f"{type(error).__name__}: {error}".removesuffix(": ")))
