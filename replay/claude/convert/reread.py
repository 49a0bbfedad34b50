"""Reads an imported attempt again, with a script or a child that was not at hand the first time.

It needs only the attempt itself, so it works on a copy whose originals are gone. The new attempt
reuses the old one's results, and so costs nothing.
"""

from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from flowtape._recorder.context import Context
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Attempt, Call, Run
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.storage.writer import MemoryWriter
from flowtape._recorder.script.source import Script, recorded_script
from flowtape._replay.claude.convert.events import EventWriter, has_only_previews, new_events
from flowtape._replay.claude.convert.find_script import SourceFinder, trace_launch
from flowtape._replay.claude.files.journal import UNKNOWN_FAILURE, UNSTARTED
from flowtape._replay.claude.files.model import (
    CLIENT,
    ClientCall,
    ClientLaunch,
    ClientTry,
    Ending,
    Omission,
    StoredChild,
    Target,
)
from flowtape._replay.claude.files.read import PREVIEWS
from flowtape._replay.claude.files.run_file import CONTRADICTION

# What is wrong with the files themselves stays so, whichever script is run.
FAULTS_OF_FILES = (
    *(PREVIEWS, CONTRADICTION, UNSTARTED, "missing-lines", "unreadable-session"),
    *("unreadable-lines", "unreadable-run-file", "unreadable-transcript"),
)
_ENDINGS: dict[str, Ending] = {
    "completed": "completed",
    "degraded": "completed",
    "failed": "failed",
}


async def reread_if_better(run: Run, script: Script, args: Any, context: Context) -> list[ev.Event]:
    """Return an attempt to add before a resume, if it gives more results the key of their call."""
    attempt = run.latest
    launch = attempt.started.launch
    has_types = any("agentType" in call.made.options for call in attempt.calls)
    if (launch and launch.followed and not has_types) or has_only_previews(attempt):
        return []
    # An edit is for the reuse rule to judge, so what the recording has goes first.
    if launch and launch.followed:
        script = recorded_script(attempt.started.script, run.sources)
    if launch and launch.args:
        args = attempt.started.args
    copy, events = await reread(run, attempt, script, args, context, here_only=True)
    before = {(call.made.key, call.made.client_key) for call in attempt.calls}
    results = (call.made for call in copy.latest.calls if call.origin and call.made.key)
    return events if any((made.key, made.client_key) not in before for made in results) else []


async def reread(
    run: Run,
    attempt: Attempt,
    script: Script,
    args: Any,
    context: Context,
    *,
    here_only: bool = False,
) -> tuple[Run, list[ev.Event]]:
    """Return a copy of the run that ends with this attempt and its new reading, and that one."""
    run = replace(
        run,
        attempts=run.attempts[: attempt.number],
        sources=dict(run.sources),
        schemas=dict(run.schemas),
    )
    launch = _launch_of(attempt, script, args)
    launch.children = children_of(run, attempt)
    earlier = [
        _client_call_of(call)
        for old in reversed(run.attempts[:-1])
        for call in old.calls
        if old.imported and call.state == "done"
    ]
    if reused := [_client_call_of(call) for call in attempt.calls if call.origin]:
        known = {client_call.origin for client_call in reused}
        earlier = reused + [
            client_call for client_call in earlier if client_call.origin not in known
        ]
    sources = SourceFinder(launch, context, here_only=here_only)
    trace, omissions = await trace_launch(launch, earlier, sources, run.last_delivery)
    journal = MemoryWriter(Recording(run, context.cwd))
    EventWriter(journal).write(launch, trace, [*launch.omissions, *omissions], sources)
    return run, new_events(journal)


def children_of(run: Run, attempt: Attempt) -> dict[Target, StoredChild]:
    confirmed = bool(attempt.started.launch and attempt.started.launch.reproduced)
    return {
        (asked.name, asked.path): StoredChild(recorded_script(ref, run.sources), confirmed)
        for asked in attempt.commands
        if isinstance(asked, ev.ChildAsked) and (ref := attempt.children.get(asked.child))
    }


def _launch_of(attempt: Attempt, script: Script, args: Any) -> ClientLaunch:
    started, ended = attempt.started, attempt.ended
    facts = started.launch or ev.ClientLaunch()
    kept = (notice for notice in attempt.notices if notice.code in FAULTS_OF_FILES)
    return ClientLaunch(
        task=facts.task,
        at=started.at,
        resumed=attempt.number > 1,
        name=started.script.name,
        script=script.text,
        supplied=script.ref.source != started.script.source,
        script_path=script.ref.path,
        args=args,
        args_known=facts.args or args is not UNSET,
        version=started.recorder.removeprefix(CLIENT).strip() or None,
        cwd=started.cwd,
        model=started.settings.model,
        client_calls=[_client_call_of(call) for call in attempt.calls if _has_client_call(call)],
        ending=_ENDINGS.get(ended.status, "killed") if ended else None,
        ended=ended.at if ended else 0,
        outcome=attempt.outcome,
        logs=[line.text for line in attempt.logs] if facts.logs else None,
        omissions=[Omission(notice.code, notice.message) for notice in kept],
    )


def _has_client_call(call: Call) -> bool:
    return call.live and not (call.error and call.error.kind == "limit")


def _client_call_of(call: Call) -> ClientCall:
    made, source = call.made, call.origin or call
    starts = (try_.started for try_ in source.tries)
    is_whole = bool(made.key) or any(try_.started.transcript for try_ in source.tries)
    threw = isinstance(call.answer, ev.Answered) and call.answer.throws
    # Not `source.value`, which would load it.
    value = source.answer.value if isinstance(source.answer, ev.Answered) else None
    return ClientCall(
        key=made.client_key,
        salt=made.client_salt,
        label=made.label,
        phase=made.phase,
        prompt=made.prompt if is_whole else None,
        preview=made.prompt or None,
        tries=[ClientTry(start.agent, started=start.at) for start in starts if start.agent],
        value=value if source.state == "done" or value is not None else UNSET,
        failure=call.error,
        throws=threw or (None if _may_have_thrown(call) else False),
        opened=source.made_index,
        closed=source.answer_index,
        ended=source.ended_at or 0,
        origin=source.ref if source.state == "done" else None,
    )


def _may_have_thrown(call: Call) -> bool:
    return call.error == UNKNOWN_FAILURE or bool(call.error and call.error.kind == "schema")
