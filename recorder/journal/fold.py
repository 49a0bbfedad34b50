"""The one fold from events to a Run. A live run and a stored one both pass through it.

It is pure, takes constant time an event, and every prefix of a journal folds to a valid Run.
"""

from collections.abc import Callable
from typing import Any

from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Attempt, Call, Run, Try
from flowtape._recorder.settings import HUMAN


class MisplacedEvent(ValueError):
    """An event refers to something that the events before it do not hold."""


def apply(run: Run, event: ev.Event | ev.Unknown) -> None:
    """Add one event to a run."""
    try:
        _STEPS[type(event)](run, event)
        if (at := getattr(event, "at", 0)) and at > (attempt := run.attempts[-1]).last_at:
            attempt.last_at = at
    except LookupError:
        tag = event.__struct_config__.tag
        raise MisplacedEvent(f"this {tag} event does not follow from those before it") from None
    run.length += 1


def _require(condition: object) -> None:
    if not condition:
        raise LookupError


def _call(attempt: Attempt, number: int) -> Call:
    if number < 1:
        raise LookupError
    return attempt.calls[number - 1]


def _command(run: Run, event: ev.Command) -> Attempt:
    attempt = run.attempts[-1]
    attempt.commands.append(event)
    return attempt


def _delivery(run: Run, event: ev.Delivery) -> Attempt:
    attempt = run.attempts[-1]
    attempt.deliveries.append(event)
    if event.delivery > run.last_delivery:
        run.last_delivery = event.delivery
    return attempt


def _end_try(run: Run, call: Call, at: int) -> None:
    if call.tries and (last := call.tries[-1]).ended_at is None:
        last.ended_at, last.end_index, attempt = at, run.length, run.attempts[-1]
        attempt.open_tries -= 1
        attempt.spent.complete &= last.metered


def _unknown(run: Run, event: ev.Unknown) -> None:
    run.unknown_events.setdefault(event.event, []).append(len(run.attempts))


def _redacted(run: Run, event: ev.Redacted) -> None:
    run.redacted = event


def _source(run: Run, event: ev.SourceStored) -> None:
    run.sources[event.id] = event.text


def _schema(run: Run, event: ev.SchemaStored) -> None:
    run.schemas[event.id] = event.schema


def _attempt(run: Run, event: ev.AttemptStarted) -> None:
    _require(event.number == len(run.attempts) + 1 and event.script.source in run.sources)
    run.attempts.append(Attempt(event, run.last_delivery))


def _end(run: Run, event: ev.AttemptEnded) -> None:
    run.latest.ended = event


def _notice(run: Run, event: ev.Noted) -> None:
    run.latest.notices.append(event)


def _call_made(run: Run, event: ev.CallMade) -> None:
    attempt = run.attempts[-1]
    if event.call != len(attempt.calls) + 1:
        raise LookupError
    if event.definition is not None:
        _require(event.definition in run.sources)
    if event.options and (schema := event.options.get("schema")) is not None:
        _require(isinstance(schema, str) and schema in run.schemas)
    attempt.commands.append(event)
    attempt.calls.append(Call(len(run.attempts), event.call, event, run.length))
    if event.phase is not None:
        attempt.phases.setdefault(event.phase, event.at)


def _phase(run: Run, event: ev.PhaseEntered) -> None:
    _command(run, event).phases.setdefault(event.title, event.at)


def _log(run: Run, event: ev.Logged) -> None:
    _command(run, event).logs.append(event)


def _outcome(run: Run, event: ev.Returned | ev.Threw) -> None:
    _command(run, event).outcome = event


def _answer(run: Run, event: ev.Answered | ev.Reused) -> None:
    call = _call(run.attempts[-1], event.call)
    if call.answer:
        raise LookupError
    if isinstance(event, ev.Answered):
        call.error, call.live = event.error, not call.cached
        call.state = "failed" if event.error else "done" if call.live else "reused"
    else:
        origin = _call(run.attempts[event.from_attempt - 1], event.from_call)
        _require(origin.is_origin and 0 < event.from_attempt < call.attempt)
        call.origin, call.sealed, call.state = origin, origin.sealed, "reused"
    call.answer, call.answer_index = event, run.length
    _delivery(run, event)
    if call.tries:
        _end_try(run, call, event.at)


def _load(run: Run, event: ev.ChildLoaded) -> None:
    if event.script:
        _require(event.script.source in run.sources)
        run.latest.children[event.child] = event.script
    _delivery(run, event)


def _try(run: Run, event: ev.TryStarted) -> None:
    attempt = run.attempts[-1]
    call = _call(attempt, event.call)
    if call.tries:
        _end_try(run, call, event.at)
    elif not call.origin:
        # One backend makes all the tries of a call.
        call.cached, call.sealed = event.cached, event.tools == "none"
    if earlier := event.continues:
        _require(0 < earlier.attempt < call.attempt)
        call.continued = _call(run.attempts[earlier.attempt - 1], earlier.call)
    call.tries.append(Try(event, run.length))
    call.live = not call.cached
    if call.state == "queued":
        call.state = "running"
    attempt.open_tries += 1


def _request(run: Run, event: ev.RequestMade) -> None:
    _require(event.attempt is None or event.attempt > 0)
    _call(run.attempts[(event.attempt or 0) - 1], event.call).tries[-1].requests.append(event)
    run.latest.spent.add(event.usage)


def _tool(run: Run, event: ev.ToolUsed) -> None:
    _call(run.latest, event.call).tries[-1].tools[event.id] = event


def _read(run: Run, event: ev.FilesRead) -> None:
    _call(run.latest, event.call).tries[-1].reads += (event.access,)


def _session(run: Run, event: ev.SessionStarted) -> None:
    _call(run.latest, event.call).tries[-1].session = event.id


def _try_failed(run: Run, event: ev.TryFailed) -> None:
    call = _call(run.latest, event.call)
    call.tries[-1].failed = event
    _end_try(run, call, event.at)


def _worktree(run: Run, event: ev.WorktreeChanged) -> None:
    _call(run.latest, event.call).worktree = event


def _snapshot(run: Run, event: ev.SnapshotTaken) -> None:
    attempt, authors = run.latest, run.attempts[(event.attempt or 0) - 1]
    _require(event.attempt is None or event.attempt > 0)
    for number in {call for change in event.changes for call in change.calls}:
        _call(authors, number)
    if event.folder:
        attempt.subfolder = attempt.started.cwd.removeprefix(event.folder).lstrip("/")
    run.files.add(event, run.length, attempt.number)


def _check(run: Run, event: ev.ResultChecked) -> None:
    _require(event.result.attempt > 0)
    result = _call(run.attempts[event.result.attempt - 1], event.result.call)
    _call(run.latest, event.call).check = event
    if event.decision == "kept":
        result.kept += ((run.length, event),)


def _applied(run: Run, event: ev.FilesApplied) -> None:
    run.files.applied.append((run.length, event))


def _order(run: Run, event: ev.OrderGiven) -> None:
    _require(event.attempt == len(run.attempts))
    if event.action in ("stop", "retry", "answer"):
        call = _call(run.latest, event.call or 0)
        call.order = event
        if event.action == "retry":
            call.tries[-1].retried = True
    run.latest.orders.append(event)


def _cancel(run: Run, event: ev.CallCancelled) -> None:
    call = _call(run.latest, event.call)
    call.cancelled = event
    if not call.answer:
        # A question outlasts a pause or an interrupt: it can be answered before the next resume.
        was_asked = call.tries and call.tries[0].started.backend == HUMAN
        call.state = "waiting" if was_asked and event.reason != "unawaited" else "cancelled"
    _end_try(run, call, event.at)


# RunCreated is not here. Only the first line may be one, and that line makes the Run.
_STEPS: dict[type, Callable[[Run, Any], object]] = {
    ev.Unknown: _unknown,
    ev.Redacted: _redacted,
    ev.SourceStored: _source,
    ev.SchemaStored: _schema,
    ev.AttemptStarted: _attempt,
    ev.AttemptEnded: _end,
    ev.Noted: _notice,
    ev.CallMade: _call_made,
    ev.PhaseEntered: _phase,
    ev.Logged: _log,
    ev.TimerSet: _command,
    ev.TimerCleared: _command,
    ev.ChildAsked: _command,
    ev.Returned: _outcome,
    ev.Threw: _outcome,
    ev.Answered: _answer,
    ev.Reused: _answer,
    ev.TimerFired: _delivery,
    ev.ChildLoaded: _load,
    ev.TryStarted: _try,
    ev.RequestMade: _request,
    ev.ToolUsed: _tool,
    ev.FilesRead: _read,
    ev.SessionStarted: _session,
    ev.TryFailed: _try_failed,
    ev.WorktreeChanged: _worktree,
    ev.SnapshotTaken: _snapshot,
    ev.ResultChecked: _check,
    ev.FilesApplied: _applied,
    ev.CallCancelled: _cancel,
    ev.OrderGiven: _order,
}
