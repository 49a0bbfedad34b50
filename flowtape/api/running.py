"""Running scripts, and steering a run. It imports little, so that a script's host starts early."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from msgspec import UNSET

from flowtape._recorder.platform.blocking import blocking
from flowtape._recorder.script.spawn import head_start
from flowtape.api.arguments import Options, ResumeArguments, resume_options, run_options

if TYPE_CHECKING:
    import asyncio

    from flowtape._recorder.context import Context
    from flowtape._recorder.journal.recording import Recording
    from flowtape._recorder.worker_event import WorkerEvent
    from flowtape.operations.lookup import Reference
    from flowtape.operations.running.detach import Start
    from flowtape.operations.running.estimate import Estimate
    from flowtape.operations.running.plan import Plan
    from flowtape.operations.running.start import RunOptions
    from flowtape.operations.running.steer import Steered
    from flowtape.results import Run


async def run_async(script: Reference, args: Any = UNSET, **options: Unpack[Options]) -> Run:
    """Run a script, or a saved workflow by its name, and record it.

    A run that fails or pauses is returned, not raised: see `Run.raise_for_status`.
    """
    warnings: list[str] = []
    detach = options.pop("detach", False)
    with nullcontext() if detach else head_start(script):
        from flowtape.operations.running.expect import parse
        from flowtape.operations.running.start import run
        from flowtape.results import result_of

        expectations = parse(options.pop("expect", ()))
        chosen = run_options(
            warnings.append, args=args, has_expectations=bool(expectations), **options
        )
        recording = await _attempt(partial(run, _context(), _plain(script)), chosen, detach)
    return result_of(recording, warnings, expectations)


async def resume_async(run: Reference, **options: Unpack[ResumeArguments]) -> Run:
    """Run a run's script again, reusing every result that still holds."""
    from flowtape.operations.running.expect import parse
    from flowtape.operations.running.resume import resume
    from flowtape.results import result_of

    warnings: list[str] = []
    expectations = parse(options.pop("expect", ()))
    detach = options.pop("detach", False)
    how, chosen = resume_options(
        warnings.append, False, has_expectations=bool(expectations), **options
    )
    start = partial(resume, _context(), _plain(run), how)
    return result_of(await _attempt(start, chosen, detach), warnings, expectations)


async def plan_async(run: Reference, **options: Unpack[ResumeArguments]) -> Plan:
    """Say what `resume` would reuse and what it would run. Nothing is spent or written."""
    from flowtape.operations.running.expect import parse
    from flowtape.operations.running.plan import plan_of
    from flowtape.operations.running.resume import resume

    parse(options.pop("expect", ()))
    options.pop("detach", None)
    chosen = resume_options(lambda _: None, True, **options)
    return plan_of(await resume(_context(), run, *chosen))


async def estimate_async(
    script: Reference, args: Any = UNSET, **options: Unpack[Options]
) -> Estimate:
    """Say what `run` would call and cost. Nothing is spent, asked or stored."""
    from flowtape.operations.running.estimate import estimate
    from flowtape.operations.running.expect import parse

    parse(options.pop("expect", ()))
    options.pop("detach", None)
    chosen = run_options(lambda _: None, args=args, **options)
    return await estimate(_context(), script, chosen)


async def worker_async(
    temporal: str | None = None,
    *,
    backend: str | None = None,
    queue: str | None = None,
    command: str | None = None,
    concurrency: int | None = None,
    permission_mode: str | None = None,
    allow_tools: str | Sequence[str] | None = None,
    trust_project: bool = False,
    on_event: Callable[[WorkerEvent], None] = lambda _: None,
    drain: asyncio.Event | None = None,
) -> None:
    """Serve the calls of runs that have `temporal`, until cancelled.

    Once `drain` is set, it takes no more calls, and returns when the running ones have ended.
    """
    import asyncio

    from flowtape.operations.running.worker import work

    given = {
        "temporal": temporal,
        "backend": backend,
        "queue": queue,
        "command": command,
        "concurrency": concurrency,
        "permission_mode": permission_mode,
        "allow_tools": allow_tools,
        "trust_project": trust_project,
    }
    await work(_context(), given, on_event, drain or asyncio.Event())


run = blocking(run_async)
resume = blocking(resume_async)
plan = blocking(plan_async)
estimate = blocking(estimate_async)
worker = blocking(worker_async)


def stop(
    run: Reference, call: int | str | None = None, *, now: bool = False, retry: bool = False
) -> Steered:
    """Pause or interrupt a live run, or fail or retry one call. Return once that has happened."""
    from flowtape.operations.running.steer import stop

    return stop(_context(), run, None if call is None else str(call), now=now, retry=retry)


def answer(run: Reference, call: int | str, value: Any) -> Steered:
    """Answer a call that asks a person: with text, or with a value that fits its schema."""
    from flowtape.operations.running.steer import answer

    return answer(_context(), run, str(call), value)


def _context() -> Context:
    from flowtape._recorder.context import Context

    return Context.current()


async def _attempt(start: Start, options: RunOptions, detach: bool) -> Recording:
    if not detach:
        return await start(options)
    from flowtape.operations.running.detach import detached

    return await detached(start, options)


def _plain(reference: Reference) -> str | Path:
    """A Run holds its whole recording, which is nothing to send to another process."""
    return reference if isinstance(reference, str) else Path(reference)
