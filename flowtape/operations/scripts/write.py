"""Has a model write a workflow. Nothing of what it writes is run, except on placeholders.

The writing is a run of `write.js`, with an attempt for each round. So caps hold for all rounds
together, and the journal has each answer and what was found in it.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from flowtape._recorder import values
from flowtape._recorder.context import Context
from flowtape._recorder.engine.caps import Caps
from flowtape._recorder.errors import InputError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Status
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.storage import files
from flowtape._recorder.journal.views.summary import Totals, failed_calls
from flowtape._recorder.script.source import SUFFIXES, read_script
from flowtape._recorder.settings import DRY, Settings
from flowtape.operations import lookup
from flowtape.operations.new_files import create
from flowtape.operations.running import start
from flowtape.operations.running.dry_run import Counted
from flowtape.operations.running.resume import ResumeOptions, resume
from flowtape.operations.scripts import write_review

WRITER = Path(__file__).with_suffix(".js")
ROUNDS = 4
# Each aims at fewer calls than this.
SIZES = {"small": 5, "medium": 15, "large": 50, "any": None}
# Permissions are for the written workflow. And an earlier round's answer holds whatever the files
# now are, since it is that answer which is being repaired.
_WRITING = {"permission_mode": "read-only", "allow_tools": "", "reuse": "content"}


class Written(Struct, frozen=True, kw_only=True):
    """`run_id`, `status` and `usage` are the writing's. There is a `script` only if it is `ok`."""

    ok: bool
    run_id: str
    status: Status
    rounds: int
    usage: Totals
    script: str | None = None
    # The output file, or else the copy in the writing's folder.
    path: str | None = None
    # As the dry run made them.
    calls: int = 0
    phases: list[Counted] = []
    warnings: list[str] = []
    # Why there is no script.
    problems: list[str] = []


async def write(
    context: Context,
    task: str,
    options: start.RunOptions,
    *,
    size: str = "medium",
    output: lookup.Reference | None = None,
    will_run: bool = False,
    tell: Callable[[str], None] = lambda _: None,
) -> Written:
    """`options` are those of the workflow's own run. `tell` is given a line about each round."""
    target = None if output is None else context.path(output)
    _check_request(task, size, target)
    launch = start.launch_of(context, read_script(WRITER), options, plan=True)
    if launch.settings.backend == DRY:
        raise InputError("The dry backend has no model to write with. Name another with --backend.")
    # A script that is only saved may be meant for another backend than the one that writes it.
    has_tools, most = launch.has_tools or not will_run, SIZES[size]
    brief = write_review.brief_for(values.well_formed(task), most, launch.args, has_tools=has_tools)
    writing = _Writing(context, options, brief)
    too_large: tuple[int, write_review.Draft] | None = None
    while len(writing.problems) < ROUNDS:
        number = len(writing.problems) + 1
        tell(f"round {number}: the model {'writes' if number == 1 else 'repairs'} the script")
        if (answer := await writing.attempt()) is None:
            break
        draft = await write_review.judge(
            context, answer, options.args, options.settings, has_tools=has_tools
        )
        problems = draft.problems
        if draft.counted:
            # The size is only an aim, so it is worth one more round and never a failure.
            if not most or draft.counted.calls < most or too_large or number == ROUNDS:
                return _saved(writing.recording, draft, most, target)
            too_large, problems = (number - 1, draft), [_too_large(draft.counted.calls, most)]
        writing.problems.append("\n".join(problems))
        tell(f"round {number}: {problems[0]}")
    else:
        # It asks nothing more, and gives the run its true ending.
        await writing.attempt(chosen=too_large and too_large[0])
    if too_large:
        return _saved(writing.recording, too_large[1], most, target)
    recording = writing.recording
    ended = recording.run.latest.ended
    why = [each.message for each in failed_calls(recording.run.latest)]
    if not why and ended and ended.error:
        why = [ended.error.message]
    return replace(_of(recording), problems=why)


def caps_left(context: Context, written: Written) -> dict[str, float]:
    """Return what the writing has left of each cap that the user set. It can be less than 0."""
    run = lookup.open_run(context, written.run_id).run
    caps, settings, defaults = Caps(run), run.latest.started.settings, Settings()
    spent = {
        "max_cost": caps.spent.priced_usd,
        "max_tokens": caps.spent.tokens,
        "max_agents": caps.calls + sum(call.live for call in run.latest.calls),
    }
    return {
        name: round(cap - used, 6)
        for name, used in spent.items()
        if (cap := getattr(settings, name)) not in (None, getattr(defaults, name))
    }


class _Writing:
    recording: Recording

    def __init__(self, context: Context, options: start.RunOptions, brief: str) -> None:
        self._context, self._brief = context, brief
        self._options = replace(
            options, settings={**options.settings, **_WRITING}, has_expectations=False
        )
        self.problems: list[str] = []

    async def attempt(self, chosen: int | None = None) -> str | None:
        """Return the model's answer to the latest problems, or None if the run gave none."""
        args: dict[str, Any] = {"brief": self._brief, "problems": self.problems}
        options = replace(self._options, args={**args, "rounds": ROUNDS, "chosen": chosen})
        if self.problems:
            run_id = self.recording.run.id
            self.recording = await resume(self._context, run_id, ResumeOptions(), options)
        else:
            self.recording = await start.run(self._context, WRITER, options)
        outcome = self.recording.run.latest.outcome
        return str(outcome.value) if isinstance(outcome, ev.Returned) else None


def _check_request(task: str, size: str, target: Path | None) -> None:
    """All of it before anything is spent."""
    if not task.strip():
        raise InputError("The task is empty. Say what the workflow should do.")
    if size not in SIZES:
        raise InputError(f"There is no size {size!r}. There are: {', '.join(SIZES)}.")
    if target is None:
        return
    if SUFFIXES.get(target.suffix.lower(), "javascript") != "javascript":
        raise InputError(f"The workflow is JavaScript, so it cannot be {target.name}. Use .js.")
    if os.path.lexists(target):
        raise InputError(f"{target} exists already. Name another file, or remove it first.")
    nearest = next(each for each in target.parents if os.path.exists(each))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(f"Cannot write to {nearest}. Name a file in another folder.")


def _saved(
    recording: Recording, draft: write_review.Draft, most: int | None, to: Path | None
) -> Written:
    assert draft.counted
    files.replace(copy := recording.path / write_review.FILE, draft.script.encode())
    try:
        if to:
            create(to, draft.script)
    except OSError as error:
        raise InputError(f"Cannot write {to}: {error.strerror}. The script is {copy}.") from None
    calls = draft.counted.calls
    return replace(
        _of(recording),
        ok=True,
        script=draft.script,
        path=values.well_formed(str(to or copy)),
        calls=calls,
        phases=draft.counted.rows,
        warnings=[*draft.warnings, *([_too_large(calls, most)] if most and calls >= most else ())],
    )


def _of(recording: Recording) -> Written:
    run = recording.run
    rounds = sum(bool(call.answer) for call in run.latest.calls)
    usage = Totals.of(run.usage)
    return Written(ok=False, run_id=run.id, status=recording.status, rounds=rounds, usage=usage)


def _too_large(calls: int, most: int) -> str:
    return f"The script makes {calls:,} calls on placeholders, and the aim is fewer than {most}."
