"""Adds what the run file knows to the launch that wrote it, and notes where files disagree."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import UNSET, Raw
from msgspec.structs import asdict, replace

from flowtape._recorder import values
from flowtape._recorder.backends.messages import ANSWER_TOOL
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.stored import loaded
from flowtape._replay.claude.files import rows
from flowtape._replay.claude.files.journal import UNKNOWN_FAILURE
from flowtape._replay.claude.files.model import ClientCall, ClientLaunch, ClientTry, Omission
from flowtape._replay.claude.files.session import ending_of, thrown
from flowtape._replay.claude.files.spill import Spill

CONTRADICTION = "contradiction"
LARGE_FILE = 1 << 20
_NOT_WORDS = re.compile(r"\W+")
_FAILED = ("error", "skipped", "blocked")


class _UnreadRows(rows.RunFile):
    workflow_progress: list[Raw] | None = None  # type: ignore[assignment]


def read_run_file(path: Path, spill: Spill) -> rows.RunFile | None:
    """Return None for a file that is not whole, or not a run file."""
    text = rows.read_bytes(path)
    record = _row_by_row(text, spill) if len(text) > LARGE_FILE else None
    record = record or rows.decode(text, rows.RunFile)
    if record and (record.run_id or record.workflow_progress is not None):
        with suppress(values.UnfitValue):
            record.result, record.args = map(plain_or_unset, (record.result, record.args))
            return record
    return None


def _row_by_row(text: bytes, spill: Spill) -> rows.RunFile | None:
    """Read it so that the previews of its many calls are never all in memory."""
    if not (unread := rows.decode(text, _UnreadRows)) or not unread.workflow_progress:
        return None
    progress = []
    for raw in unread.workflow_progress:
        if not (row := rows.decode(bytes(raw), rows.ProgressRow)):
            return None
        row.prompt_preview = spill.preview(row.prompt_preview)
        row.result_preview = spill.preview(row.result_preview)
        progress.append(row)
    return replace(rows.RunFile(**asdict(unread)), workflow_progress=progress)


def plain_or_unset(value: Any) -> Any:
    return value if value is UNSET else values.plain(value)


def calls_in(record: rows.RunFile) -> list[rows.ProgressRow]:
    calls = (row for row in record.workflow_progress or () if row.type == "workflow_agent")
    return sorted(calls, key=lambda row: row.index or 0)


def is_cached(row: rows.ProgressRow) -> bool:
    return bool(row.cached) or row.state == "cached"


def launch_of(record: rows.RunFile, launches: list[ClientLaunch]) -> ClientLaunch:
    """Return the launch that wrote the file, which is added if it is not among these."""
    launch = next((each for each in launches if each.task == record.task_id), None)
    if launch is None:
        # It may not have been the first launch. `resumed` allows for an earlier one.
        launch = ClientLaunch(record.task_id, rows.moment(record.start_time), resumed=True)
        launches.append(launch)
        launches.sort(key=lambda each: each.at)
    _compare(record, launch)
    launch.name, launch.description = record.workflow_name, record.summary
    launch.script = record.script or launch.script
    launch.script_path = record.script_path or launch.script_path
    if record.args is not UNSET or not launch.args_known:
        launch.args, launch.args_known = record.args, True
    launch.model, launch.logs = record.default_model, record.logs
    if ending := ending_of(record.status):
        launch.ending, launch.ended = ending, rows.moment(record.timestamp) or launch.ended
    if ending == "completed":
        launch.outcome = ev.Returned(value=record.result)
    elif ending == "failed" and record.error:
        launch.outcome = thrown(record.error)
    return launch


def _compare(record: rows.RunFile, launch: ClientLaunch) -> None:
    told = launch.outcome.value if isinstance(launch.outcome, ev.Returned) else UNSET
    for what, theirs, ours in (
        ("script", record.script or UNSET, launch.script or UNSET),
        ("args", values.parsed_args(record.args), values.parsed_args(launch.args)),
        ("result", record.result, told),
    ):
        if theirs is not UNSET and ours is not UNSET and theirs != ours:
            message = f"The run file and the main transcript differ in the {what}."
            launch.omissions.append(Omission(CONTRADICTION, message))


def add_calls(
    record: rows.RunFile, launch: ClientLaunch, by_agent: dict[str, ClientCall], place: int
) -> int:
    """Add the file's calls to the launch's. Return how many results it has only a start of."""
    launch.cached, previews = [], 0
    calls = calls_in(record)
    named = {by_agent.get(row.agent_id or "") for row in calls}
    # A row has no agent if its call was refused, or was still queued when the run ended.
    unnamed = [call for call in launch.client_calls if call not in named]
    refused = (call for call in unnamed if not call.tries)
    queued = (call for call in unnamed if call.tries)
    for row in calls:
        if row.agent_id:
            call = by_agent.get(row.agent_id)
        else:
            call = next(refused if row.state in _FAILED else queued, None)
        if call is None:
            place += 1
            call = _client_call_of(row, place)
            launch.client_calls.append(call)
        elif is_cached(row) and call.done:
            launch.cached.append(call)
        call.label, call.phase = (call.label or row.label, call.phase or row.phase_title)
        call.preview = None if call.prompt else row.prompt_preview
        if call.tries and not is_cached(row):
            _time(call, row)
        if call.done:
            _compare_result(call, row, launch)
        elif row.state in _FAILED:
            _fail(call, row)
        elif row.result_preview is not None and call.key is None:
            call.value, call.closed, call.is_cut = (row.result_preview, call.opened + 0.5, True)
            previews += 1
    if not any(call.key for call in launch.client_calls):
        # Calls are then matched by prompt, so equal prompts must stand in the order of asking.
        order = {by_agent.get(row.agent_id or ""): index for index, row in enumerate(calls)}
        launch.client_calls.sort(key=lambda call: order.get(call, len(calls)))
    return previews


def _client_call_of(row: rows.ProgressRow, place: int) -> ClientCall:
    return ClientCall(tries=[ClientTry(row.agent_id)] if row.agent_id else [], opened=place)


def _time(call: ClientCall, row: rows.ProgressRow) -> None:
    try_ = call.tries[-1]
    try_.model = try_.model or row.model
    try_.started = try_.started or rows.moment(row.started_at)
    call.ended = try_.ended = try_.ended or rows.moment(row.last_progress_at)
    for request in try_.requests:
        if request.error and try_.model:
            request.model = try_.model


def _fail(call: ClientCall, row: rows.ProgressRow) -> None:
    message = row.error or (f"It was {row.state}." if row.state != "error" else None)
    kind = "schema" if ANSWER_TOOL in (message or "") else "agent"
    call.failure = ev.Failure(kind=kind, message=message) if message else UNKNOWN_FAILURE
    if row.state != "error" or (message or "").startswith("API Error"):
        call.throws = False


def _compare_result(call: ClientCall, row: rows.ProgressRow, launch: ClientLaunch) -> None:
    start = loaded(row.result_preview)
    if start is None or start == (value := loaded(call.value)):
        return
    is_cut = start.endswith(("…", "..."))
    if isinstance(value, str):
        if is_cut and value.startswith(start.rstrip(".…")):
            return
        # The client may put a note before a result, and escape some of its punctuation.
        preview, whole = (_NOT_WORDS.sub("", text) for text in (start, value))
        agrees = preview in whole if is_cut else whole.endswith(preview)
    else:
        try:
            agrees = values.parse(start) == value
        except values.UnfitValue:
            agrees = True
    if not agrees:
        message = f"The run file and the journal differ in the result of call {row.index}."
        launch.omissions.append(Omission(CONTRADICTION, message))
