import asyncio
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from flowtape._exporters import figures
from flowtape._recorder.context import Context
from flowtape._recorder.errors import InputError
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.text import count
from flowtape.cli import ending
from flowtape.cli.attempt_options import attempt_options
from flowtape.cli.foreground import Foreground
from flowtape.cli.text import next_step
from flowtape.cli.text.terminal import indented, one_line, quoted, say, show_json, show_value, table
from flowtape.operations.running.signals import until_signalled
from flowtape.operations.running.start import run
from flowtape.operations.scripts.write import SIZES, Written, caps_left, write

# In the suggested run. --command is left out, since it may hold a secret.
_REPEATED = ("backend", "model", "args", "max_agents", "max_tokens", "max_cost")


@click.command("write")
@click.argument("task")
@click.option(
    "--size",
    type=click.Choice(list(SIZES)),
    default="medium",
    help="Aim at under 5, 15 (the default) or 50 calls, or at any number.",
)
@click.option("-o", "--output", metavar="FILE", help="Save the script in this new file.")
@click.option("--run", "will_run", is_flag=True, help="Run the script once it has passed.")
@attempt_options
@click.pass_obj
def command(
    context: Context, /, task: str, size: str, output: str | None, will_run: bool, **options: Any
) -> None:
    """Have a model write a workflow for TASK, and print it.

    The script is checked and dry-run, and the model repairs it, for up to four rounds in all. The
    writing is a recorded run, in which the model can only read. Exits 1 if no script passed, 4 if
    the writing paused, and with --run as `run` does. A cap covers the writing and the run together.

    \b
      flowtape write 'Find dead code in src/, and verify each finding' --backend claude -o dead.js
      flowtape write 'Compare three names for the library' --size small --run --max-cost 1
    """
    if not will_run and (flag := next((n for n in ("expect", "detach") if options[n]), None)):
        raise InputError(f"--{flag} is for the written workflow's run. Add --run.")
    foreground, stopped_by = Foreground(context, **options), [signal.SIGINT]
    writing = write(
        context,
        task,
        replace(foreground.options, watchers=[partial(_notices, set())], waits_for_people=False),
        size=size,
        output=output,
        will_run=will_run,
        tell=lambda line: None if options["quiet"] else say(quoted(line)),
    )
    try:
        written = asyncio.run(until_signalled(writing, stopped_by.append))
    except asyncio.CancelledError:
        say("The writing was interrupted, and there is no script.")
        sys.exit(ending.exit_code(None, stopped_by[-1]))
    if not (written.ok and options["quiet"]):
        say(_summary(written))
    is_paused = written.status == "paused" and not written.ok
    if will_run and written.path:
        left = caps_left(context, written)
        if not (used_up := [name for name in left if left[name] <= 0]):
            if left and not options["quiet"]:
                caps = " ".join(f"{_flag(name)} {cap:.12g}" for name, cap in left.items())
                say(f"The run has what the writing left: {caps}")
            settings = {**foreground.options.settings, **left}
            foreground.options = replace(foreground.options, settings=settings)
            foreground.run_to_end(partial(run, context, Path(written.path)))
        say(f"The writing used up {_flag(used_up[0])}, so the script was not run.")
        is_paused = True
    if options["as_json"]:
        show_json(written)
    elif written.script and output is None:
        show_value(written.script.removesuffix("\n"))
    if written.path and not options["quiet"]:
        given = (name for name in _REPEATED if options[name])
        flags = [word for name in given for word in (_flag(name), options[name])]
        say(f"next: {next_step.command('run', output or written.path, *flags)}   # once read")
    sys.exit(ending.EXIT_CODES["paused"] if is_paused else 0 if written.ok else 1)


def _flag(setting: str) -> str:
    return f"--{setting.replace('_', '-')}"


@asynccontextmanager
async def _notices(told: set[str], recording: Recording) -> AsyncIterator[None]:
    """Each round is an attempt, and would repeat them."""
    yield
    for notice in recording.run.latest.notices:
        if notice.message not in told:
            told.add(notice.message)
            say(quoted(f"note: {notice.message}"))


def _summary(written: Written) -> str:
    rounds, spent = count(written.rounds, "round"), figures.spending(written.usage)
    how = f"in {rounds}, as {written.run_id}: {spent}"
    if not written.ok:
        problems = (indented(f"Error: {each}") for each in written.problems)
        shown = f"next: {next_step.command('show', written.run_id)}"
        return "\n".join([*problems, f"No script was written {how}.", shown])
    lines = [f"Written {how}.\nOn placeholders it makes {count(written.calls, 'call')}."]
    rows = [
        [
            *(one_line(each or "-", 40) for each in (row.phase, row.backend, row.model)),
            f"{row.calls:,}",
        ]
        for row in written.phases
    ]
    if rows:
        lines.append(table(("PHASE", "BACKEND", "MODEL", "CALLS"), rows, right=("CALLS",)))
    return "\n".join([*lines, *(quoted(f"warning: {each}") for each in written.warnings)])
