"""The commands as functions. They print nothing, and what a command refuses with 2, they raise.

RUN is what the commands take (an id, a prefix, "last" or a path), or a Run. Each function imports
what it needs when it is called, so that a replay never loads the backends.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from datetime import UTC, datetime, tzinfo
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack

from msgspec import UNSET

from flowtape._recorder.blocking import blocking
from flowtape._recorder.context import Context
from flowtape._recorder.errors import InputError
from flowtape._recorder.script.spawn import head_start
from flowtape.operations import lookup
from flowtape.operations.expect import Expect, parse
from flowtape.operations.lookup import Reference
from flowtape.results import Run, result_of

if TYPE_CHECKING:
    import asyncio

    from flowtape._recorder.account import Tags
    from flowtape._recorder.backends.contract import Task
    from flowtape._recorder.backends.function import Function
    from flowtape._recorder.journal.recording import Recording
    from flowtape._recorder.journal.search import Match
    from flowtape._recorder.worker_event import WorkerEvent
    from flowtape._replay.audit.report import Audit
    from flowtape._replay.compare.diff import Diff
    from flowtape._replay.replayer import Replay
    from flowtape.operations.apply import Applied
    from flowtape.operations.changes import Changes
    from flowtape.operations.check import Checked
    from flowtape.operations.checkout import Checkout
    from flowtape.operations.detach import Start
    from flowtape.operations.estimate import Estimate
    from flowtape.operations.export import Exported
    from flowtape.operations.extract import Extracted
    from flowtape.operations.import_runs import Imported
    from flowtape.operations.page import Page
    from flowtape.operations.plan import Plan
    from flowtape.operations.resume import ResumeOptions
    from flowtape.operations.runs import Entry
    from flowtape.operations.save import SavedScript
    from flowtape.operations.setup import Setup
    from flowtape.operations.share import Shared
    from flowtape.operations.start import RunOptions
    from flowtape.operations.steer import Steered
    from flowtape.operations.trust import Trust
    from flowtape.operations.usage import Usage
    from flowtape.operations.workflows import Workflows
    from flowtape.operations.write import Written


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


class EditOptions(TypedDict, total=False):
    """What `apply` and `undo` take."""

    attempt: int | None
    skip_unkept: bool
    trust: bool


async def run_async(script: Reference, args: Any = UNSET, **options: Unpack[Options]) -> Run:
    """Run a script, or a saved workflow by its name, and record it.

    A run that fails or pauses is returned, not raised: see `Run.raise_for_status`.
    """
    warnings: list[str] = []
    expectations = parse(options.pop("expect", ()))
    detach = options.pop("detach", False)
    with nullcontext() if detach else head_start(script):
        from flowtape.operations.start import run

        chosen = _run_options(
            warnings.append, args=args, has_expectations=bool(expectations), **options
        )
        recording = await _attempt(partial(run, Context.current(), _plain(script)), chosen, detach)
    return result_of(recording, warnings, expectations)


async def resume_async(run: Reference, **options: Unpack[ResumeArguments]) -> Run:
    """Run a run's script again, reusing every result that still holds."""
    from flowtape.operations.resume import resume

    warnings: list[str] = []
    expectations = parse(options.pop("expect", ()))
    detach = options.pop("detach", False)
    how, chosen = _resume_options(
        warnings.append, False, has_expectations=bool(expectations), **options
    )
    start = partial(resume, Context.current(), _plain(run), how)
    return result_of(await _attempt(start, chosen, detach), warnings, expectations)


async def plan_async(run: Reference, **options: Unpack[ResumeArguments]) -> Plan:
    """Say what `resume` would reuse and what it would run. Nothing is spent or written."""
    from flowtape.operations.plan import plan_of
    from flowtape.operations.resume import resume

    parse(options.pop("expect", ()))
    options.pop("detach", None)
    chosen = _resume_options(lambda _: None, True, **options)
    return plan_of(await resume(Context.current(), run, *chosen))


async def estimate_async(
    script: Reference, args: Any = UNSET, **options: Unpack[Options]
) -> Estimate:
    """Say what `run` would call and cost. Nothing is spent, asked or stored."""
    from flowtape.operations.estimate import estimate

    parse(options.pop("expect", ()))
    options.pop("detach", None)
    chosen = _run_options(lambda _: None, args=args, **options)
    return await estimate(Context.current(), script, chosen)


async def replay_async(
    run: Reference,
    *,
    script: Reference | None = None,
    attempt: int | None = None,
    trust: bool = False,
) -> Replay:
    """Run a recording again offline, with its own script or an edited one, and compare."""
    from flowtape.operations.replay import replay

    return await replay(Context.current(), run, script, attempt, trust)


async def write_async(
    task: str,
    args: Any = UNSET,
    *,
    size: Literal["small", "medium", "large", "any"] = "medium",
    output: Reference | None = None,
    **options: Unpack[Options],
) -> Written:
    """Have a model write a workflow, and repair it until it passes `check` and a dry run.

    The script is not run: pass the result's `path` to `run`. If none passed, `ok` is false.
    """
    from flowtape.operations.write import write

    if options.pop("expect", None) or options.pop("detach", None):
        raise InputError("`expect` and `detach` are for the written workflow. Give them to `run`.")
    chosen = _run_options(lambda _: None, args=args, **options)
    return await write(Context.current(), task, chosen, size=size, output=output)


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

    from flowtape.operations.worker import work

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
    await work(Context.current(), given, on_event, drain or asyncio.Event())


worker = blocking(worker_async)
run = blocking(run_async)
resume = blocking(resume_async)
plan = blocking(plan_async)
estimate = blocking(estimate_async)
replay = blocking(replay_async)
write = blocking(write_async)


def stop(
    run: Reference, call: int | str | None = None, *, now: bool = False, retry: bool = False
) -> Steered:
    """Pause or interrupt a live run, or fail or retry one call. Return once that has happened."""
    from flowtape.operations.steer import stop

    return stop(Context.current(), run, None if call is None else str(call), now=now, retry=retry)


def answer(run: Reference, call: int | str, value: Any) -> Steered:
    """Answer a call that asks a person: with text, or with a value that fits its schema."""
    from flowtape.operations.steer import answer

    return answer(Context.current(), run, str(call), value)


def audit(run: Reference, *, head: str | None = None) -> Audit:
    """Check a run's hash chain and keys, say why each call ran, and find wasted money."""
    from flowtape.operations.audit import audit_with_prices

    context = Context.current()
    return audit_with_prices(context, lookup.open_run(context, run, damaged=True), head)


def load(run: Reference) -> Run:
    """Read a run. None of its code is executed."""
    from flowtape.operations.later_prices import open_priced

    return result_of(open_priced(Context.current(), run))


def diff(old: Reference, new: Reference) -> Diff:
    """Compare two runs: script, args, calls, results, tokens, cost and time."""
    from flowtape._replay.compare.diff import diff
    from flowtape.operations.later_prices import open_priced

    context = Context.current()
    return diff(open_priced(context, old), open_priced(context, new))


def changes(
    run: Reference, call: int | str | None = None, *, attempt: int | None = None
) -> Changes:
    """Return what a run's agents changed, or one call: the files, and a patch for `git apply`."""
    from flowtape.operations.changes import changes

    return changes(Context.current(), run, None if call is None else str(call), attempt)


def apply(run: Reference, *calls: int | str, **options: Unpack[EditOptions]) -> Applied:
    """Put a run's edits, or these calls', into the current folder, or raise EditConflict."""
    from flowtape.operations.apply import apply

    return apply(Context.current(), "apply", run, [*map(str, calls)], **options)


def undo(run: Reference, *calls: int | str, **options: Unpack[EditOptions]) -> Applied:
    """Take a run's edits, or these calls', out of the current folder, or raise EditConflict."""
    from flowtape.operations.apply import apply

    return apply(Context.current(), "undo", run, [*map(str, calls)], **options)


def checkout(
    run: Reference,
    call: int | str,
    folder: Reference,
    *,
    attempt: int | None = None,
    trust: bool = False,
) -> Checkout:
    """Write the files as they were when a call ended into a new folder."""
    from flowtape.operations.checkout import checkout

    return checkout(Context.current(), run, str(call), folder, attempt=attempt, trust=trust)


def extract(run: Reference, folder: Reference, *, attempt: int | None = None) -> Extracted:
    """Write a run's script, args, result and calls as files, into a new folder."""
    from flowtape.operations.extract import extract

    return extract(Context.current(), run, folder, attempt)


def save(
    run: Reference,
    *,
    name: str | None = None,
    user: bool = False,
    attempt: int | None = None,
    trust: bool = False,
) -> SavedScript:
    """Keep a run's script as a named workflow, in .claude/workflows. It never overwrites."""
    from flowtape.operations.save import save

    return save(Context.current(), run, name=name, user=user, attempt=attempt, trust=trust)


def list_runs(
    *,
    status: str | Sequence[str] = (),
    name: str | None = None,
    backend: str | None = None,
    since: str | datetime | None = None,
    here: bool = False,
    tags: Tags | None = None,
    limit: int | None = None,
) -> list[Entry]:
    """List the store's runs, the latest first. One that cannot be read has the status `damaged`."""
    from flowtape.operations import runs

    context = Context.current()
    statuses = [status] if isinstance(status, str) else status
    wanted = runs.filter_of(context, statuses, name, backend, _time(since), here, tags)
    return list(islice(runs.entries(context, wanted), _limit(limit)))


def search(
    text: str,
    *,
    status: str | Sequence[str] = (),
    name: str | None = None,
    backend: str | None = None,
    since: str | datetime | None = None,
    here: bool = False,
    tags: Tags | None = None,
    limit: int | None = None,
) -> list[Match]:
    """Find a text in prompts, results, errors and tool calls. An unreadable run is a warning."""
    from warnings import warn

    from flowtape._recorder.needle import Needle
    from flowtape.operations import runs
    from flowtape.operations.search import search

    context = Context.current()
    statuses = [status] if isinstance(status, str) else status
    wanted = runs.filter_of(context, statuses, name, backend, _time(since), here, tags)
    return list(islice(search(context.store, Needle(text), wanted, warn), _limit(limit)))


def usage(
    *runs: Reference,
    by: str | Sequence[str] = (),
    since: str | datetime | None = None,
    until: str | datetime | None = None,
    here: bool = False,
    requests: bool = False,
    tags: Tags | None = None,
) -> Usage:
    """Sum up tokens, cost and what reuse saved, over these runs or all stored ones.

    A row is a workflow, or what `by` names, or with `requests` one request.
    """
    from flowtape.operations.usage import Usage, parse_until, sum_up

    end = None if until is None else parse_until(str(until))
    start = _time(since, UTC)
    sums = sum_up(Context.current(), runs, by, start, end, here=here, requests=requests, tags=tags)
    return Usage.of(sums)


def markdown(run: Reference, *, attempt: int | None = None, all: bool = False) -> str:
    """Return a run as Markdown, as for a CI job's summary. `all` cuts nothing short."""
    from flowtape.operations.markdown import markdown

    return markdown(Context.current(), run, attempt, everything=all)


def export(
    *runs: Reference,
    otlp: str | None = None,
    otlp_file: Reference | None = None,
    force: bool = False,
    all: bool = False,
) -> Exported:
    """Send the spans and metrics that a destination does not have yet, of `all` runs or these."""
    from flowtape.operations.export import Exported, export

    return Exported.of(
        list(export(Context.current(), runs, otlp, otlp_file, force, everything=all))
    )


def import_runs(path: Reference | None = None) -> Imported:
    """Copy the runs at or under a path into the store. The default is Claude Code's folder."""
    from flowtape.operations.import_runs import Imported, import_runs, source_folder

    context = Context.current()
    return Imported.of(list(import_runs(context, source_folder(context, path))))


def remove(*runs: Reference, worktrees: bool = False) -> list[str]:
    """Remove runs from the store for good, and return their ids. If one is refused, all stay.

    With `worktrees`, their kept worktrees and branches go too, with all work in them.
    """
    from flowtape.operations.remove import removable, remove

    context = Context.current()
    return list(remove(context, removable(context, runs), with_worktrees=worktrees))


def view(
    run: Reference,
    output: Reference | None = None,
    *,
    attempt: int | None = None,
    transcripts: bool = False,
) -> Page:
    """Write a run as one HTML page that works offline. Transcripts hold source code."""
    from flowtape.operations.page import write_page

    return write_page(Context.current(), run, output, attempt, transcripts=transcripts)


def share(
    run: Reference, output: Reference, *, content: bool = True, transcripts: bool = False
) -> Shared:
    """Write a redacted copy of a run into a new folder, as a journal and a page."""
    from flowtape.operations.share import share

    return share(Context.current(), run, output, content=content, transcripts=transcripts)


def check(*scripts: Reference) -> Checked:
    """Find mistakes in scripts, or in saved workflows, without running them."""
    from flowtape.operations.check import check_scripts

    if not scripts:
        raise InputError("Name at least one script to check.")
    return check_scripts(Context.current(), scripts)


def list_workflows() -> Workflows:
    """List the workflows that `run` can run by name."""
    from flowtape.operations.workflows import list_workflows

    return list_workflows(Context.current())


def trust(folder: Reference | None = None, *, remove: bool = False) -> Trust:
    """Trust the project that a folder is in, by default the current one, or take that back."""
    from flowtape.operations.trust import set_trust

    return set_trust(Context.current(), folder, remove=remove)


def setup(client: str, *, remove: bool = False) -> Setup:
    """Put flowtape inside the client "claude" or "codex", or take that back."""
    from flowtape.operations.setup import set_up

    return set_up(Context.current(), client, remove=remove)


async def _attempt(start: Start, options: RunOptions, detach: bool) -> Recording:
    if not detach:
        return await start(options)
    from flowtape.operations.detach import detached

    return await detached(start, options)


def _plain(reference: Reference) -> str | Path:
    """A Run holds its whole recording, which is nothing to send to another process."""
    return reference if isinstance(reference, str) else Path(reference)


def _limit(limit: int | None) -> int | None:
    if limit is not None and limit < 1:
        raise InputError(f"limit must be at least 1, not {limit}.")
    return limit


def _time(since: str | datetime | None, zone: tzinfo | None = None) -> int | None:
    return None if since is None else lookup.parse_since(str(since), zone)


def _resume_options(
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
    from flowtape.operations.resume import ResumeOptions

    calls = [str(call) for call in ([rerun] if isinstance(rerun, int | str) else rerun)]
    how = ResumeOptions(
        script=script, rerun=calls, plan=plan, fork=fork, trust=trust, force=force, cwd=cwd
    )
    return how, _run_options(warn, **options)


def _run_options(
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
    from flowtape.operations.start import RunOptions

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
    from flowtape._recorder.script.python.shapes import as_json
    from flowtape._recorder.values import UnfitValue

    try:
        return args if args is UNSET else as_json(args)
    except UnfitValue as error:
        raise InputError(f"args {error}.") from None
