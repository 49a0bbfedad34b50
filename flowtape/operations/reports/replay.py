"""Replays a run."""

from functools import cache
from pathlib import Path

from msgspec.structs import replace

from flowtape._recorder.context import Context
from flowtape._recorder.errors import InputError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Attempt
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.script.children import MissingChild, find_child
from flowtape._recorder.script.source import Script
from flowtape._replay import replayer
from flowtape._replay.replayer import Replay
from flowtape.operations import lookup

UNREPEATABLE = (
    "The script is unchanged, so the likely cause is in the workflow's own code: a clock,"
    " randomness, I/O, the order of a set of objects, or a module that it imports."
    " `flowtape check` finds most of these."
)


async def replay(
    context: Context,
    reference: lookup.Reference,
    script: lookup.Reference | None = None,
    number: int | None = None,
    trust: bool = False,
) -> Replay:
    recording = lookup.open_run(context, reference)
    recording.run.require_original("replayed")
    lookup.require_trusted_script(context, recording, trust)
    edited = None if script is None else lookup.find_script(context, script)
    if not recording.run.attempts:
        return await replayer.replay(recording.run, context)
    attempt = recording.run.attempt(number)
    _refuse_foreign_children(attempt, edited)
    children = _children_on_disk(context, recording, attempt, edited) if edited else None
    report = await replayer.replay(recording.run, context, edited, number, children)
    recorded = attempt.started.script
    unchanged = edited is None or (edited.ref.source == recorded.source and not attempt.children)
    if report.divergence and unchanged and recorded.language == "python":
        message = f"{report.divergence.message}\n  {UNREPEATABLE}"
        return replace(report, divergence=replace(report.divergence, message=message))
    return report


def _children_on_disk(
    context: Context, recording: Recording, attempt: Attempt, edited: Script
) -> replayer.FindChild:
    """They are looked for here, and for a stored run then in the folder that it ran in."""

    @cache
    def find(name: str | None, path: str | None, cwd: Path = context.cwd) -> Script:
        asked = ev.ChildAsked(child=0, name=name, path=path)
        saved = lookup.saved_workflows(replace(context, cwd=cwd))
        try:
            return find_child(asked, saved, edited.ref.language)
        except MissingChild:
            then = Path(attempt.started.cwd)
            is_foreign = attempt.number < recording.run.first_local_attempt
            if cwd == then or is_foreign or not context.store.holds(recording.path):
                raise
            return find(name, path, then)

    return lambda asked: find(asked.name, asked.path)


def _refuse_foreign_children(attempt: Attempt, edited: Script | None) -> None:
    """A child may come from the journal, and a Python host would execute whatever it was given."""
    if edited and attempt.children and edited.ref.language != attempt.started.script.language:
        raise InputError(
            f"The recorded child workflows are not in {edited.ref.language}, so {edited.ref.path}"
            " cannot be replayed with them. Try `flowtape resume --plan --script`."
        )
