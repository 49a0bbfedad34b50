"""Takes answers, usage and errors from someone else's Python: a function, or a package."""

import asyncio
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import msgspec
from msgspec import Struct

from flowtape._recorder.backends.contract import BackendError, Task
from flowtape._recorder.journal import events as ev
from flowtape._recorder.platform.clock import now
from flowtape._recorder.settings import Settings
from flowtape._recorder.values import UnfitValue, from_python, well_formed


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


class OnlyBackendErrors(AbstractContextManager[None]):
    """Turns whatever someone else's code raises into the failure of its try."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or isinstance(error, KeyboardInterrupt):
            return
        if _is_being_cancelled():
            raise asyncio.CancelledError from None
        raise failure(error, self._environment) from None


def _is_being_cancelled() -> bool:
    return bool((task := asyncio.current_task()) and task.cancelling())


def request_of(
    reply: Reply, task: Task, started: int, settings: Settings, name: str, who: str
) -> ev.RequestMade:
    counts = msgspec.structs.asdict(reply)
    try:
        usage = msgspec.convert(counts, ev.Usage)
    except msgspec.ValidationError as error:
        raise BackendError("agent", f"{who}'s usage is invalid: {error}") from None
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


def answer_as_json(answer: Any, who: str) -> Any:
    if answer is None:
        raise BackendError("agent", f"{who} returned None.")
    try:
        return from_python(answer)
    except UnfitValue as error:
        raise BackendError("agent", f"{who}'s answer {error}.") from None


def failure(error: BaseException, environment: Mapping[str, str]) -> BackendError:
    """The message is journalled, and an SDK's error may quote its key."""
    from flowtape._recorder.redaction import redactor, secrets_in_environment

    redact = redactor(secrets_in_environment(environment))
    if isinstance(error, BackendError):
        return error.with_message(redact(str(error)))
    return BackendError("agent", redact(f"{type(error).__name__}: {error}".removesuffix(": ")))
