"""Counts a script's calls by running it on placeholders, in memory.

Nothing is stored, exported, spent or asked. No backend but `dry` is connected, whatever a call or
a child names, and timers do not wait.
"""

import asyncio
import os
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

from msgspec import UNSET, Struct
from msgspec.structs import replace

from flowtape._recorder.context import Context
from flowtape._recorder.engine.attempt import prepare
from flowtape._recorder.errors import ScriptError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Call, Run
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.storage.store import new_run_id
from flowtape._recorder.journal.storage.writer import MemoryWriter
from flowtape._recorder.journal.views.summary import failed_calls
from flowtape._recorder.platform.clock import now
from flowtape._recorder.script.source import Script, locate, parse_script
from flowtape._recorder.settings import DRY, Settings
from flowtape._recorder.workspace import front_matter
from flowtape.operations.running.start import RunOptions, launch_of

# A loop that waits for a certain answer never gets it from a placeholder.
MOST_CALLS, SECONDS = 20_000, 30


class Group(Struct, frozen=True):
    """A phase, and the backend and model that calls name. None leaves the choice to the run."""

    phase: str | None
    backend: str | None
    model: str | None


class Counted(Struct, frozen=True):
    """Calls of one phase on one backend and model. None is a choice that nobody has made yet."""

    phase: str | None
    backend: str | None
    model: str | None
    calls: int


class DryRun(Struct, frozen=True, kw_only=True):
    # In the order of their first calls.
    groups: dict[Group, int] = {}
    # Those of a real run, with the same flags in the same place.
    settings: Settings = Settings()
    # Why the script did not return: it is refused, it threw, or it did not end.
    error: str | None = None
    # Calls that no backend could answer, and errors that parallel() or pipeline() made null.
    problems: list[str] = []
    # What was set aside of the project's settings.
    notices: list[str] = []

    @property
    def calls(self) -> int:
        return sum(self.groups.values())

    @property
    def rows(self) -> list[Counted]:
        counts: Counter[Group] = Counter()
        for group, calls in self.groups.items():
            counts[resolved(group, self.settings)] += calls
        return [Counted(each.phase, each.backend, each.model, n) for each, n in counts.items()]

    @classmethod
    def of(cls, run: Run, settings: Settings) -> Self:
        attempt = run.latest
        failed = (f"Call {each.call} failed: {each.message}" for each in failed_calls(attempt))
        return cls(
            groups=Counter(map(partial(group_of, run), attempt.calls)),
            settings=settings,
            error=_why_not_returned(run),
            problems=list(dict.fromkeys([*failed, *attempt.swallowed_errors])),
            notices=[each.message for each in attempt.notices],
        )


async def dry_run(
    context: Context, script: Script | str, args: Any = UNSET, settings: Mapping[str, Any] = {}
) -> DryRun:
    """Count the calls of a script, or of JavaScript source. A fault of the script's is `error`.

    `settings` are a command's flags. Bad ones, and bad `args`, raise InputError.
    """
    try:
        if isinstance(script, str):
            script = parse_script(script, "workflow.js", "javascript")
        return await count_calls(context, script, args, settings)
    except ScriptError as error:
        return DryRun(error=str(error))


async def count_calls(
    context: Context, script: Script, args: Any, settings: Mapping[str, Any]
) -> DryRun:
    """As `dry_run`, but raise ScriptError if the script cannot start."""
    options = RunOptions(settings=settings, args=args, warn=lambda _: None)
    # A plan has no telemetry.
    real = launch_of(context, script, options, plan=True)
    dry = replace(real.settings, backend=DRY, max_agents=min(real.settings.max_agents, MOST_CALLS))
    launch = replace(real, settings=dry, plan=False, only_counts=True)
    created = ev.RunCreated(format=ev.FORMAT, run_id=new_run_id(), at=now())
    journal = MemoryWriter(Recording.of([created], Path(os.devnull)))
    async with prepare(launch) as attempt:
        with suppress(TimeoutError):
            async with asyncio.timeout(SECONDS):
                await attempt.record(journal)
    return DryRun.of(journal.recording.run, real.settings)


def group_of(run: Run, call: Call) -> Group:
    options, definition = call.made.options, run.sources.get(call.made.definition or "", "")
    backend, model = options.get("backend"), options.get("model") or _defined_model(definition)
    return Group(
        call.made.phase,
        str(backend) if backend else None,
        str(model) if model and model != "inherit" else None,
    )


def resolved(group: Group, settings: Settings) -> Group:
    """Fill in the run's choices, and the user's aliases. No backend is connected to ask it."""
    main = None if settings.backend == DRY else settings.backend
    backend = group.backend or main
    aliases = settings.aliases.get(backend or "", {})
    model = group.model or (settings.model if backend == main else None) or aliases.get("default")
    return Group(group.phase, backend, model and aliases.get(model, model))


@cache
def _defined_model(definition: str) -> Any:
    return front_matter.split(definition)[0].get("model")


def _why_not_returned(run: Run) -> str | None:
    attempt = run.latest
    if isinstance(attempt.outcome, ev.Threw):
        error = attempt.outcome.error
        scripts = (attempt.started.script, *attempt.children.values())
        file = error.position and error.position.file
        return locate(error, next((run.sources[s.source] for s in scripts if s.path == file), ""))
    if attempt.outcome:
        return None
    if not (pause := attempt.ended and attempt.ended.error):
        return f"The script had not ended after {SECONDS} s on placeholders."
    if pause.kind != "max_agents":
        return pause.message
    most = attempt.started.settings.max_agents
    limit = "" if most == MOST_CALLS else ", where --max-agents pauses a run"
    return f"The script had not ended after {most:,} calls{limit}."
