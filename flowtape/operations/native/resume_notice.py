"""What the user is told before Claude Code resumes a run: its price there, and in flowtape."""

import asyncio
import os
import shlex
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import UNSET, Struct

from flowtape._recorder import prices, values
from flowtape._recorder.context import Context
from flowtape._recorder.errors import FlowtapeError, ScriptError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Call, Run, Try
from flowtape._recorder.journal.storage import files
from flowtape._recorder.script.source import Script, read_script
from flowtape._recorder.text import count, dollars
from flowtape._replay.claude.convert.find_script import SourceFinder
from flowtape._replay.claude.convert.next_launch import Forecast, forecast
from flowtape._replay.claude.files.model import ClientRun, ClientTry
from flowtape.operations.native import client_files, state
from flowtape.operations.native.caps import own_prices
from flowtape.operations.running.plan import plan_of
from flowtape.operations.running.resume import ResumeOptions, resume
from flowtape.operations.running.start import RunOptions

# Longer args would bury the notice.
MOST_ARGS = 300


class Resume(Struct, rename="camel", kw_only=True):
    """The Workflow tool's input."""

    session: str
    run: str
    script: str | None = None
    script_path: str | None = None
    name: str | None = None
    args: Any = UNSET


def notice_for(context: Context, asked: Resume) -> str | None:
    """Return None if nothing has been paid for, or if the client will refuse the launch."""
    if not (run := client_files.earlier_run(context, asked.session, asked.run)):
        return None
    where = SourceFinder(run.launches[-1], context, here_only=True)
    try:
        script = _script(context, asked, where)
        foreseen = asyncio.run(forecast(run, script, values.parsed_args(asked.args), where))
    except ScriptError:
        return None
    in_flowtape, only_here = _in_flowtape(context, run, script, asked.args)
    return f"{_in_client(context, run, foreseen, only_here)} {in_flowtape}"


def _script(context: Context, asked: Resume, where: SourceFinder) -> Script:
    if asked.script_path or asked.script is None:
        name = None if asked.script_path else asked.name
        return where.child(ev.ChildAsked(child=0, name=name, path=asked.script_path))
    # An inline script has no file yet, and the command that the notice gives needs one.
    path = state.folder_of(context) / "scripts" / f"{asked.run}.js"
    files.make_folder(path.parent)
    files.replace(path, asked.script.encode())
    return read_script(path)


def _in_client(context: Context, run: ClientRun, foreseen: Forecast, only_here: list[Call]) -> str:
    parts = []
    if foreseen.again:
        paid = _paid(context, (each for call in foreseen.again for each in call.tries))
        parts.append(
            f"{len(foreseen.again):,}{paid}{',' * bool(paid)} if the script still makes them"
        )
    if only_here:
        paid = _paid(context, (each for call in only_here for each in call.tries))
        parts.append(f"{len(only_here):,} that finished in flowtape{paid}")
    reuses = f"Resuming {run.id}, Claude Code will reuse {count(foreseen.reused, 'finished call')}"
    return f"{reuses} and pay again for {', and for '.join(parts) or 'none'}."


def _paid(context: Context, tries: Iterable[ClientTry | Try]) -> str:
    own = own_prices(context)
    cost = sum(prices.cost(request, own) or 0 for each in tries for request in each.requests)
    return f", which cost {dollars(cost)}" if cost else ""


def _in_flowtape(
    context: Context, run: ClientRun, script: Script, args: Any
) -> tuple[str, list[Call]]:
    """Return what is told of `flowtape resume`, and the results that only it would reuse."""
    words = ["flowtape", "resume", run.id, "--backend", "claude"]
    last = run.launches[-1]
    is_edited = script.text != last.script
    if is_edited:
        words += ["--script", os.fspath(script.ref.path)]
    if args is not UNSET and values.parsed_args(args) != last.args:
        text = msgspec.json.encode(args).decode()
        words += ["--args", text if len(text) <= MOST_ARGS else "@FILE"]
    how = ResumeOptions(script=script.ref.path if is_edited else None, plan=True)
    options = RunOptions(settings={"backend": "claude"}, args=args, warn=lambda _: None)
    command = f"`{shlex.join(words)}`"
    try:
        planned = asyncio.run(resume(context, run.path, how, options))
    except FlowtapeError as error:
        return f"{command} could not be planned: {error}", []
    plan = plan_of(planned)
    told = f"{command} would reuse {plan.calls['reused']:,} and run {plan.calls['live']:,}"
    if plan.calls["live"] and plan.more_may_follow:
        told += ". Of any later calls, it runs only those that are new, changed or stale"
    return f"{told}.", _only_in_flowtape(planned.run)


def _only_in_flowtape(planned: Run) -> list[Call]:
    """Return the calls whose results the plan reuses, and which the client's journal lacks."""
    imported = (call for each in planned.attempts if each.imported for call in each.calls)
    in_client = {call.made.key for call in imported if call.is_origin}
    origins = (call.origin for call in planned.latest.calls if call.origin)
    return [each for each in origins if each.made.key not in in_client]
