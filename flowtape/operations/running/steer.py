"""Stops a live run or one of its calls, and gives a person's answer. Each waits for its effect."""

import json
import time
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from flowtape._recorder import values
from flowtape._recorder.context import Context
from flowtape._recorder.errors import InputError, JournalError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Attempt, Call, CallState, Run, Status
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.storage import orders
from flowtape._recorder.journal.storage.reader import Reader
from flowtape._recorder.journal.storage.writer import CannotWrite, Writer
from flowtape._recorder.values import from_python
from flowtape.operations import lookup

LOOK_SECONDS = 0.02
# A run looks for orders ten times a second. One that takes this long is suspended.
PATIENCE_SECONDS = 30


class Steered(Struct, frozen=True, kw_only=True):
    """The run's status, and the call's state, once an order has taken effect."""

    run_id: str
    action: ev.Action
    status: Status
    call: int | None
    state: CallState | None
    # The calls that a run which has stopped still needs a person to answer.
    questions: list[int]


def stop(
    context: Context,
    reference: lookup.Reference,
    call: str | None,
    *,
    now: bool = False,
    retry: bool = False,
    on_wait: Callable[[Attempt], None] = lambda _: None,
) -> Steered:
    """`on_wait` is told when the run has the order, and calls in flight must finish first."""
    if retry and call is None:
        raise InputError("--retry needs a call. `flowtape show RUN` lists them.")
    if now and call is not None:
        raise InputError("--now is for a whole run: a call always stops at once.")
    reader = _reader(context, reference)
    recording = reader.catch_up()
    _require_live(recording)
    attempt = recording.run.latest
    if call is None:
        order = orders.new("interrupt" if now else "pause", attempt.number)
    else:
        number = lookup.find_call(attempt, call).number
        order = orders.new("retry" if retry else "stop", attempt.number, number)
    if not _is_taken(reader, order) and call is not None:
        _require_live(recording)
        raise InputError(orders.obstacle(order, recording.run.latest) or "The run has just ended.")
    if order.action == "pause" and attempt.open_tries and not attempt.ended:
        on_wait(attempt)
    while recording.held and recording.run.latest is attempt and not _is_done(order, attempt):
        time.sleep(LOOK_SECONDS)
        reader.catch_up()
    return _steered(recording, order)


def answer(
    context: Context, reference: lookup.Reference, call: str, value: Any, *, typed: bool = False
) -> Steered:
    """Give it to the live run, or else keep it for the next resume. `typed` text may be JSON."""
    reader = _reader(context, reference)
    recording = reader.catch_up()
    recording.run.require_original("answered")
    asking = lookup.find_call(recording.run.latest, call)
    order = orders.new("answer", asking.attempt, asking.number)
    _require_no_obstacle(order, recording.run)
    order.value = (typed_answer if typed else _fitting)(recording.run, asking, value)
    deadline = time.monotonic() + PATIENCE_SECONDS
    # The run may end, or be resumed, at any moment in between.
    while not (recording.held and _is_taken(reader, order)):
        _require_no_obstacle(order, reader.catch_up().run)
        try:
            return _keep(recording, order)
        except JournalError as error:
            if isinstance(error, CannotWrite) or time.monotonic() > deadline:
                raise
    return _steered(recording, order)


def typed_answer(run: Run, call: Call, text: str) -> Any:
    """Return what typed text stands for: itself, or for a call with a schema, its JSON."""
    if "schema" not in call.made.options:
        return _fitting(run, call, values.well_formed(text))
    try:
        return _fitting(run, call, values.parse(text))
    except values.UnfitValue as error:
        schema = json.dumps(run.schemas.get(call.made.options["schema"]), ensure_ascii=False)
        raise InputError(
            f"The answer {error}. Call {call.number} takes JSON that fits {schema}"
        ) from None


def _fitting(run: Run, call: Call, value: Any) -> Any:
    from flowtape._recorder.schemas import InvalidSchema, Mismatch, Schema

    try:
        value = from_python(value)
        if "schema" in call.made.options:
            return Schema(run.schemas[call.made.options["schema"]]).accept(value)
        if isinstance(value, str):
            return value
    except (Mismatch, InvalidSchema, values.UnfitValue) as error:
        raise InputError(f"The answer does not fit call {call.number}:\n{error}") from None
    raise InputError(f"Call {call.number} has no schema, so its answer must be text.")


def _reader(context: Context, reference: lookup.Reference) -> Reader:
    try:
        journal = lookup.journal_of(lookup.find_run(context, reference))
    except PermissionError as error:
        raise InputError(f"Cannot open {error.filename}. {orders.OWNER_ONLY}") from None
    if not context.store.holds(journal.parent):
        raise InputError(
            f"{reference} is not in this store. Set FLOWTAPE_HOME to its store, or resume it here."
        )
    orders.require_owner(journal.parent)
    if not (reader := Reader(journal)).catch_up().run.attempts:
        raise InputError(f"Run {journal.parent.name} has not begun an attempt.")
    return reader


def _require_live(recording: Recording) -> None:
    if not recording.held or recording.run.latest.ended:
        raise InputError(
            f"Run {recording.run.id} is not running: it is {recording.status}. Nothing was stopped."
        )


def _require_no_obstacle(order: ev.OrderGiven, run: Run) -> None:
    if obstacle := orders.obstacle(order, run.latest):
        raise InputError(obstacle)


def _is_taken(reader: Reader, order: ev.OrderGiven) -> bool:
    """Send an order, and return whether the run applied it."""
    recording, deadline = reader.catch_up(), time.monotonic() + PATIENCE_SECONDS
    waiting = orders.send(recording.path, order)
    try:
        while waiting.exists() and reader.catch_up().held:
            if time.monotonic() > deadline:
                raise InputError(
                    f"Run {recording.run.id} has not reacted for {PATIENCE_SECONDS} s."
                    " If it was suspended with Ctrl-Z, let it go on first."
                )
            time.sleep(LOOK_SECONDS)
    finally:
        waiting.unlink(missing_ok=True)
    applied = reader.catch_up().run.attempts[order.attempt - 1].orders
    return any(each.id == order.id for each in applied)


def _is_done(order: ev.OrderGiven, attempt: Attempt) -> bool:
    """An order for the whole run is done only when the run is free for a resume."""
    if order.call is None:
        return False
    call = attempt.calls[order.call - 1]
    is_new = order.action == "retry" and call.tries[-1].started.at > order.time
    return is_new or call.ended_at is not None


def _keep(recording: Recording, order: ev.OrderGiven) -> Steered:
    with Writer(recording.path) as journal:
        # Holding it keeps a resume out, and does not make the run a running one.
        journal.recording.held = False
        if journal.recording.run.unknown_events:
            raise InputError("The run has events that this flowtape does not know. Upgrade it.")
        _require_no_obstacle(order, journal.recording.run)
        journal.append(order)
        journal.sync()
        journal.save_summary()
    return _steered(journal.recording, order)


def _steered(recording: Recording, order: ev.OrderGiven) -> Steered:
    calls = recording.run.attempts[order.attempt - 1].calls
    return Steered(
        run_id=recording.run.id,
        action=order.action,
        status=recording.status,
        call=order.call,
        state=calls[order.call - 1].state if order.call else None,
        questions=[call.number for call in recording.run.latest.open_questions],
    )
