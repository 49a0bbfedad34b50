"""Which calls go to a worker, and what they ask of it. Both sides judge by these."""

import shlex
from collections.abc import Callable, Mapping
from hashlib import sha256
from typing import Any

from flowtape._recorder.backends.contract import Backend, Task
from flowtape._recorder.backends.messages import only_reading
from flowtape._recorder.permissions import grants_more
from flowtape._recorder.settings import Settings
from flowtape._recorder.temporal.messages import Order, encode, task_fields

# The backends whose program is named by --command.
WITH_COMMAND = ("command", "acp")


def grants_writes(settings: Settings) -> bool:
    return grants_more(settings, only_reading(settings))


def stays_local(backend: Backend, options: Mapping[str, Any], settings: Settings) -> bool:
    """Return whether the call may write in the shared folder, which only this machine has."""
    if backend.tools == "none" or options.get("isolation") == "worktree":
        return False
    # Nothing keeps the run's own --command from writing.
    may_write = grants_writes(settings) or (backend.name == "command" and bool(settings.command))
    return may_write and options.get("readOnly") is not True


def order_for(task: Task, backend: Backend, settings: Settings, *, worktree: bool) -> Order:
    if backend.tools == "none":
        settings = Settings(max_output_tokens=settings.max_output_tokens)
    elif task.read_only:
        settings = only_reading(settings)
    return Order(
        backend=backend.name,
        **task_fields(task),
        worktree=worktree,
        permission_mode=settings.permission_mode,
        allow_tools=settings.allow_tools,
        trust_project=settings.trust_project,
        command=command_digest(settings) if backend.name in WITH_COMMAND else None,
        max_output_tokens=settings.max_output_tokens,
    )


def digest_of(order: Order, files: str) -> str:
    return sha256(encode(order) + files.encode()).hexdigest()[:16]


def command_digest(settings: Settings) -> str | None:
    if not settings.command:
        return None
    try:
        return sha256(encode(shlex.split(settings.command))).hexdigest()
    except ValueError:
        return sha256(encode(settings.command)).hexdigest()


def with_texts(value: Any, change: Callable[[str], str]) -> Any:
    """Return a plain JSON value with each of its strings changed."""
    if isinstance(value, dict):
        return {change(key): with_texts(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [with_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
