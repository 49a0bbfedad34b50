"""What the user is told before Claude Code resumes a run: its price there, and in flowtape."""

import asyncio
import os
import shlex
from typing import Any

import msgspec
from msgspec import UNSET, Struct

from flowtape._recorder import prices, values
from flowtape._recorder.context import Context
from flowtape._recorder.errors import FlowtapeError, ScriptError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.storage import files
from flowtape._recorder.script.source import Script, read_script
from flowtape._recorder.text import count
from flowtape._replay.claude.convert.find_script import SourceFinder
from flowtape._replay.claude.convert.next_launch import Forecast, forecast
from flowtape._replay.claude.files.model import ClientRun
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
    return f"{_in_client(context, run, foreseen)} {_in_flowtape(context, run, script, asked.args)}"


def _script(context: Context, asked: Resume, where: SourceFinder) -> Script:
    if asked.script_path or asked.script is None:
        name = None if asked.script_path else asked.name
        return where.child(ev.ChildAsked(child=0, name=name, path=asked.script_path))
    # An inline script has no file yet, and the command that the notice gives needs one.
    path = state.folder_of(context) / "scripts" / f"{asked.run}.js"
    files.make_folder(path.parent)
    files.replace(path, asked.script.encode())
    return read_script(path)


def _in_client(context: Context, run: ClientRun, foreseen: Forecast) -> str:
    reuses = f"Resuming {run.id}, Claude Code will reuse {count(foreseen.reused, 'finished call')}"
    if not foreseen.again:
        return f"{reuses} and pay again for none."
    requests = (
        request for call in foreseen.again for each in call.tries for request in each.requests
    )
    own = own_prices(context)
    cost = sum(prices.cost(each, own) or 0 for each in requests)
    paid = f", which cost ${cost:,.{2 if cost >= 1 else 4}f}," if cost else ""
    return (
        f"{reuses} and pay again for {len(foreseen.again):,}{paid} if the script still makes them."
    )


def _in_flowtape(context: Context, run: ClientRun, script: Script, args: Any) -> str:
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
        plan = plan_of(asyncio.run(resume(context, run.path, how, options)))
    except FlowtapeError as error:
        return f"{command} could not be planned: {error}"
    told = f"{command} would reuse {plan.calls['reused']:,} and run {plan.calls['live']:,}"
    if plan.calls["live"] and plan.more_may_follow:
        return f"{told}. Of any later calls, it runs only those that are new, changed or stale."
    return f"{told}."
