"""The keyword arguments of the functions that run a script, and what they become."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from msgspec import UNSET

from flowtape._recorder.errors import InputError

if TYPE_CHECKING:
    from flowtape._recorder.account import Tags
    from flowtape._recorder.backends.contract import Task
    from flowtape._recorder.backends.function import Function
    from flowtape.operations.lookup import Reference
    from flowtape.operations.running.expect import Expect
    from flowtape.operations.running.resume import ResumeOptions
    from flowtape.operations.running.start import RunOptions


class Options(TypedDict, total=False):
    """What `run` and `resume` take. One that is left out comes from variables and flowtape.toml."""

    backend: str | Callable[[Task], Any] | Function | None
    otlp: str | None
    otlp_file: Reference | None
    expect: Expect
    tags: Tags | None
    # Return once it has started, in a process that outlives this one.
    detach: bool

    model: str | None
    command: str | None
    endpoints: Mapping[str, str] | None
    aliases: Mapping[str, Mapping[str, str]] | None
    prices: Mapping[str, Mapping[str, float]] | None
    max_output_tokens: int | None
    temporal: str | None
    queue: str | None
    worker_timeout: float | None
    permission_mode: str | None
    allow_tools: str | Sequence[str] | None
    allow_exec: str | Sequence[str] | None
    concurrency: int | None
    max_agents: int | Literal["none"] | None
    max_tokens: int | Literal["none"] | None
    max_cost: float | Literal["none"] | None
    budget: int | Literal["none"] | None
    timeout: float | None
    idle_timeout: float | None
    retries: int | None
    retry_delay: float | None
    script_timeout: float | None
    script_memory_mb: int | None
    trust_project: bool | None
    wait_for_quota: bool | None
    changed: Literal["keep", "redo"] | None
    cache: bool | None
    reuse: Literal["safe", "content"] | None
    allow_failures: bool | None


class ResumeArguments(Options, total=False):
    """What `resume` and `plan` take besides."""

    script: Reference | None
    args: Any
    rerun: int | str | Sequence[int | str]
    fork: bool
    cwd: Reference | None
    trust: bool
    force: bool


def resume_options(
    warn: Callable[[str], None],
    plan: bool,
    /,
    *,
    script: Reference | None = None,
    rerun: int | str | Sequence[int | str] = (),
    fork: bool = False,
    cwd: Reference | None = None,
    trust: bool = False,
    force: bool = False,
    **options: Any,
) -> tuple[ResumeOptions, RunOptions]:
    from flowtape.operations.running.resume import ResumeOptions

    calls = [str(call) for call in ([rerun] if isinstance(rerun, int | str) else rerun)]
    how = ResumeOptions(
        script=script, rerun=calls, plan=plan, fork=fork, trust=trust, force=force, cwd=cwd
    )
    return how, run_options(warn, **options)


def run_options(
    warn: Callable[[str], None],
    /,
    *,
    args: Any = UNSET,
    tags: Tags | None = None,
    has_expectations: bool = False,
    otlp: str | None = None,
    otlp_file: Reference | None = None,
    **settings: Any,
) -> RunOptions:
    from flowtape._recorder.account import parse_tags
    from flowtape._recorder.backends import function
    from flowtape.operations.running.start import RunOptions

    connect = None
    if callable(backend := settings.get("backend")):
        backend = function.Function(backend)
    if isinstance(backend, function.Function):
        settings["backend"], connect = function.NAME, partial(function.connect, backend)
    return RunOptions(
        settings=settings,
        args=_as_data(args),
        tags=parse_tags(tags),
        has_expectations=has_expectations,
        connect=connect,
        otlp=otlp,
        otlp_file=os.fspath(otlp_file) if otlp_file else None,
        warn=warn,
    )


def _as_data(args: Any) -> Any:
    from flowtape._recorder.values import UnfitValue, from_python

    try:
        return args if args is UNSET else from_python(args)
    except UnfitValue as error:
        raise InputError(f"args {error}.") from None
