"""Finds out, before a resume runs or writes anything, whether it has to ask the user.

It makes the attempt as a plan, in memory. A redo can bring more results into doubt, so the plan is
made again until it finds no more.
"""

from typing import TYPE_CHECKING

from msgspec.structs import replace

from flowtape._recorder.engine.attempt import begin, prepare
from flowtape._recorder.engine.files.attempt import Files
from flowtape._recorder.engine.launch import Launch
from flowtape._recorder.engine.notices import Notices
from flowtape._recorder.errors import InputError
from flowtape._recorder.journal.model import Run
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.storage.writer import MemoryWriter
from flowtape._recorder.reuse.doubts import Doubt, FilesChanged, Question
from flowtape._recorder.reuse.unfinished import Unfinished
from flowtape._recorder.settings import DRY

if TYPE_CHECKING:
    from flowtape._recorder.engine.files.check import FileCheck


async def resolve_changed_files(launch: Launch, recording: Recording) -> Launch:
    """Return the launch with all that `redo` runs again. Raise FilesChanged if it must ask."""
    run, answer = recording.run, launch.settings.changed
    if launch.settings.backend == DRY or launch.settings.reuse == "content":
        return launch
    if answer == "keep" and (launch.trusts_recording or run.first_local_attempt == 1):
        return launch
    if not (_has_toolless_results(launch, run) or await _are_files_in_question(launch, recording)):
        return launch
    doubts: list[Doubt] = []
    while True:
        found = await _plan(launch, recording)
        if found and found.refusal and (answer or not found.question):
            raise InputError(found.refusal)
        if not (found and found.question):
            break
        doubts += found.question.doubts
        if found.question.calls <= launch.redo:
            break
        launch = replace(launch, redo=launch.redo | found.question.calls)
    if doubts and answer is None:
        question = Question(tuple(doubts))
        if not launch.plan:
            raise FilesChanged(question.text(run))
        lines = (("question", line) for line in question.lines(run))
        return replace(launch, notices=[*launch.notices, *lines])
    return launch


def _has_toolless_results(launch: Launch, run: Run) -> bool:
    others = (
        each
        for each in run.attempts
        if each.started.settings.backend not in (DRY, launch.settings.backend)
    )
    return launch.has_tools and any(
        call.tries and call.sealed for each in others for call in each.calls
    )


async def _are_files_in_question(launch: Launch, recording: Recording) -> bool:
    """This spares the usual resume a second run of its script."""
    if not recording.run.files.trees:
        return False
    if recording.run.files.written_by and _may_supersede(launch, recording.run):
        return True
    journal = MemoryWriter(recording.first(len(recording.events)))
    begin(launch := replace(launch, plan=True), journal)
    files, run = Files(launch, journal, Notices(journal), ()), journal.recording.run
    try:
        await files.workspace.open()
    finally:
        await files.close()
    if refusal := files.workspace.refusal:
        raise InputError(refusal)
    half_made = any(ref in run.files.written_by for call in Unfinished(run) for ref in call.refs)
    return half_made or bool(run.files.disturbed or run.files.worktree_trees)


def _may_supersede(launch: Launch, run: Run) -> bool:
    """Return whether a finished call may have to run again although no file has changed."""
    last = run.latest
    is_same = (launch.script.ref, launch.args) == (last.started.script, last.started.args)
    is_rerun = launch.discards or launch.restarts or last.started.discards
    return bool(not is_same or is_rerun or last.children or any(c.error for c in last.calls))


async def _plan(launch: Launch, recording: Recording) -> "FileCheck | None":
    async with prepare(replace(launch, plan=True, watchers=())) as attempt:
        files = await attempt.record(MemoryWriter(recording.first(len(recording.events))))
    return files.check if files.is_checked else None
