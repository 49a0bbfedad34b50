"""One call as people look at it: what `show RUN CALL` prints and what the page embeds.

A reused call is described by the tries of the live call that it came from, but spent nothing.
"""

from collections.abc import Callable
from typing import Any, Literal

from msgspec import UNSET, Struct, convert

from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Attempt, Call, CallRef, CallState, Try
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.stored import label_of
from flowtape._recorder.journal.views.call_files import CallFiles, files_of, is_unchecked
from flowtape._recorder.journal.views.summary import Totals

# An unfinished call was queued or running when its process died.
State = CallState | Literal["unfinished"]
STATES: tuple[State, ...] = (
    "running",
    "queued",
    "waiting",
    "done",
    "reused",
    "failed",
    "cancelled",
    "unfinished",
)


class TryReport(Struct, frozen=True, kw_only=True, gc=False):
    backend: str
    model: str | None
    started_at: int
    ended_at: int | None
    requests: list[ev.RequestMade]
    tools: list[ev.ToolUsed]
    error: ev.Failure | None
    # Only where the schema rejected an answer.
    rejected: Any = UNSET
    # Only where the error's message was cut.
    whole_error: Any = UNSET
    # As the journal has it: relative to the run's folder, and unchecked.
    transcript: str | None


class Check(Struct, frozen=True, kw_only=True, gc=False):
    """An earlier result fitted the call, and was `stale`, or was `kept` in spite of a doubt."""

    decision: Literal["stale", "kept"]
    reason: str
    message: str
    paths: tuple[str, ...]
    result: CallRef


class CallReport(Struct, frozen=True, kw_only=True, gc=False):
    call: int
    attempt: int
    label: str
    phase: str | None
    state: State
    dry: bool
    key: str
    script: str
    line: int | None
    prompt: str
    # As written, so `schema` is the id of the schema.
    options: dict[str, Any]
    model_asked: str | None
    models_used: list[str]
    made_at: int
    started_at: int | None
    ended_at: int | None
    usage: Totals
    reused_from: CallRef | None
    # The other run that --cache took its result from.
    cached: ev.Cached | None
    wrote: bool
    # False if it may have used files that were not recorded. Then, or without tools, no `files`.
    files_checked: bool
    files: CallFiles | None
    check: Check | None
    worktree: ev.WorktreeChanged | None
    tries: list[TryReport]
    error: ev.Failure | None
    result: Any


def is_live(recording: Recording, attempt: Attempt) -> bool:
    return attempt is recording.run.latest and recording.status == "running"


def attempt_status(recording: Recording, attempt: Attempt | None) -> str:
    if attempt is None:
        return recording.status
    if attempt.ended:
        return attempt.ended.status
    return "running" if is_live(recording, attempt) else "interrupted"


def state_of(call: Call, *, live: bool) -> State:
    state = call.state
    return "unfinished" if not live and state in ("queued", "running") else state


def models_used(call: Call) -> list[str]:
    requests = (call.origin or call).requests
    return list(dict.fromkeys([each.response_model or each.model for each in requests]))


def redacted_label(call: Call, redact: Callable[[str], str]) -> str:
    """The start of a prompt is redacted before it is cut, since the cut may split a secret."""
    if call.made.label:
        return redact(call.made.label)
    return label_of(redact(call.prompt[:1000]))


def describe(call: Call, recording: Recording) -> CallReport:
    attempt, made, source = recording.run.attempts[call.attempt - 1], call.made, call.origin or call
    asked = (
        made.options.get("model")
        or recording.run.attempts[source.attempt - 1].started.settings.model
    )
    return CallReport(
        call=made.call,
        attempt=call.attempt,
        label=call.label,
        phase=made.phase,
        state=state_of(call, live=is_live(recording, attempt)),
        dry=source.tries[0].dry if source.tries else attempt.dry,
        key=made.key,
        script=recording.run.script_of(attempt, made.child).path,
        line=made.line,
        prompt=call.prompt,
        options=made.options,
        model_asked=None if asked is None else str(asked),
        models_used=models_used(call),
        made_at=made.at,
        started_at=call.started_at,
        ended_at=call.ended_at,
        usage=Totals.of(call.usage),
        reused_from=source.ref if call.origin else None,
        cached=source.cached,
        wrote=call.wrote,
        files_checked=not is_unchecked(recording.run, call),
        files=files_of(recording.run, call),
        check=convert(call.check, Check, from_attributes=True) if call.check else None,
        worktree=source.worktree,
        tries=[_describe_try(each) for each in source.tries],
        error=call.error,
        result=call.value,
    )


def _describe_try(try_: Try) -> TryReport:
    return TryReport(
        backend=try_.started.backend,
        model=try_.started.model,
        started_at=try_.started.at,
        ended_at=try_.ended_at,
        requests=try_.requests,
        tools=list(try_.tools.values()),
        error=try_.failed.error if try_.failed else None,
        rejected=try_.rejected,
        whole_error=try_.whole_error,
        transcript=try_.started.transcript,
    )
