"""Imports and exports each of the client's runs as it ends, and later any that were missed.

Both happen in the background. A run counts as recorded only once its end is in the store and at
every endpoint; until then each new session takes it up again. Neither step repeats anything.
"""

import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from flowtape._recorder.context import Context
from flowtape._recorder.errors import FlowtapeError
from flowtape._recorder.journal.storage.store import Store
from flowtape._recorder.platform import system
from flowtape._recorder.reading import object_in
from flowtape.operations.native import client_files, state
from flowtape.operations.native.state import Note

POLL_SECONDS = 0.25
# The client writes transcripts a moment after the fact, so they can end after the run file does.
SETTLE_SECONDS, MOST_SETTLING = 1.0, 30
RUN_FOLDER = r"\A[^\0]+/subagents/workflows/wf_[\w-]{1,200}\Z"


class Launched(Struct, rename="camel"):
    """The Workflow tool's response."""

    run_id: str
    task_id: str
    transcript_dir: Annotated[str, Meta(pattern=RUN_FOLDER)]


def follow(context: Context, launched: Launched, pid: int, at: float) -> None:
    """Wait until a launch that the client made by this time has ended, and record it."""
    data, run = state.folder_of(context), Path(launched.transcript_dir)
    state.since(data)
    with state.lock(data, run.name, wait=True):
        note = Note(store=str(context.store.home), task=launched.task_id, pid=pid)
        note.owes_export = _has_endpoint(context)
        note.save(data, run.name)
        _wait_for_end(run, launched.task_id, pid, at)
        _wait_until_settled(run)
        state.report(data, list(_record(context, data, {run: note})))


def catch_up(context: Context) -> None:
    """Record the runs that had no follower, or whose follower did not get to its end."""
    data = state.folder_of(context)
    since = state.since(data)
    with state.lock(data, "catch-up", wait=False) as is_alone:
        if is_alone:
            began = time.time()
            state.mark_caught_up(data, None)
            state.report(data, list(_record(context, data, dict(_missed(context, data, since)))))
            runs = client_files.run_folders(context)
            if not any(_is_due(each, Note.load(data, each.name), since) for each in runs):
                state.mark_caught_up(data, began)


def _missed(context: Context, data: Path, since: float) -> Iterator[tuple[Path, Note]]:
    for run in client_files.run_folders(context):
        note = Note.load(data, run.name)
        if (note is None or note.store == str(context.store.home)) and _is_due(run, note, since):
            with state.lock(data, run.name, wait=False) as has_no_follower:
                pass
            if has_no_follower:
                yield run, note or Note(store=str(context.store.home))


def _is_due(run: Path, note: Note | None, since: float) -> bool:
    if note is None:
        return max(_written(run)) > since * 1e9
    if note.imported != _written(run):
        return True
    # One that was imported and is not in the store has been removed on purpose.
    return (note.owes_export or not note.has_ended) and (Store(note.store).runs / run.name).exists()


def _run_file(run: Path) -> Path:
    return run.parents[2] / "workflows" / f"{run.name}.json"


def _written(run: Path) -> list[int]:
    """Return what changes with every launch, result and end."""
    return [_time_of(run / "journal.jsonl"), _time_of(_run_file(run))]


def _time_of(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return 0


def _wait_for_end(run: Path, task: str, pid: int, at: float) -> None:
    """A signal leaves no run file. During a resume, the file is still the last launch's."""
    seen = 0
    while system.is_running(pid):
        if (written := _time_of(_run_file(run))) != seen and (told := object_in(_run_file(run))):
            seen, started = written, told.get("startTime")
            # A quick resume may have replaced this launch's file before it was seen.
            if told.get("taskId") == task or (isinstance(started, int) and started > at * 1000):
                return
        time.sleep(POLL_SECONDS)


def _wait_until_settled(run: Path) -> None:
    before = None
    for _ in range(MOST_SETTLING):
        if (times := [_time_of(path) for path in sorted(run.glob("*.jsonl"))]) == before:
            return
        before = times
        time.sleep(SETTLE_SECONDS)


def _record(context: Context, data: Path, runs: Mapping[Path, Note]) -> Iterator[str]:
    """Import the runs, then export them, and yield what went wrong."""
    to_export: dict[str, Note] = {}
    for run, note in runs.items():
        written = _written(run)
        try:
            has_ended = _import(context, run, note)
        # Nobody would see a traceback, and it would keep the other runs back in every session.
        except Exception as error:
            yield f"{run.name} could not be imported. {error}"
            continue
        note = replace(note, imported=written, has_ended=has_ended)
        if _has_endpoint(context):
            note.owes_export, to_export[run.name] = True, replace(note, owes_export=False)
        _save(data, run.name, note)
    if to_export:
        yield from _export(context, data, to_export)


def _save(data: Path, run_id: str, note: Note) -> None:
    """A follower may have taken the run over since it was found missing. Its note then stays."""
    if (current := Note.load(data, run_id)) is None or current.task == note.task:
        note.save(data, run_id)


def _import(context: Context, run: Path, note: Note) -> bool:
    """Bring the store up to date with a run, and return whether it has ended."""
    from flowtape._exporters.otel.finished import ending_of
    from flowtape._replay.claude.files.client_process import ClientProcess
    from flowtape._replay.claude.importer import import_run

    client_run = client_files.read_run(context, run)
    if (last := client_run.launches[-1]).ending is None:
        if note.pid and last.task == note.task:
            is_dead = not system.is_running(note.pid)
        else:
            is_dead = ClientProcess(client_run.session, last).is_alive() is False
        if is_dead:
            # Again, because the client may have written more before it died.
            client_run = client_files.read_run(context, run)
            if (again := client_run.launches[-1]).task == last.task:
                again.ending = again.ending or "killed"
    recording = import_run(client_run, context)[1]
    return ending_of(recording, recording.run.latest) is not None


def _has_endpoint(context: Context) -> bool:
    from flowtape._exporters.otel.config import export_config, is_disabled
    from flowtape.operations.telemetry import config_table

    if is_disabled(context.environment):
        return False
    try:
        config = export_config(None, None, context.environment, config_table(context))
    except FlowtapeError:
        # Settings that cannot be read may name one. The export says what is wrong with them.
        return True
    return bool(config.endpoints or config.file)


def _export(context: Context, data: Path, done: Mapping[str, Note]) -> Iterator[str]:
    from flowtape.operations.store.export import RunExport, export

    try:
        for each in export(context, list(done), None, None, False):
            if not isinstance(each, RunExport):
                yield each.error
            elif failed := next((outcome for outcome in each.outcomes if outcome.error), None):
                yield f"{each.run_id} is stored. {failed.complaint}"
            else:
                _save(data, each.run_id, done[each.run_id])
    except (FlowtapeError, OSError) as error:
        yield f"Runs are stored, but not exported. {error}"
