"""run.json: a run at a glance. It is derived from the journal, and can always be made again."""

import time
from collections import Counter
from typing import Any
from weakref import WeakKeyDictionary

from msgspec import Struct

from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Attempt, Call, CallRef, Run, Status, Tally
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.views.authored import (
    last_real_attempt,
    results_in_use,
    worktree_holders,
)
from flowtape._recorder.journal.views.call_files import files_checked
from flowtape._recorder.journal.views.charges import charges_of
from flowtape._recorder.platform.clock import SECOND
from flowtape._recorder.settings import DRY
from flowtape._recorder.values import well_formed

DAY = 86_400 * SECOND


class Counts(Struct, frozen=True):
    """Calls of one attempt. A failed call is also a live one. A waiting one is not."""

    total: int = 0
    live: int = 0
    reused: int = 0
    failed: int = 0
    cancelled: int = 0


class Totals(Struct, frozen=True, gc=False):
    """Input includes cached tokens. A null cost is unknown. Incomplete counts are a lower bound."""

    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    cost_usd: float | None
    complete: bool

    @classmethod
    def of(cls, tally: Tally) -> "Totals":
        return cls(*(getattr(tally, name) for name in cls.__struct_fields__))


class Spend(Struct, frozen=True, gc=False):
    """What one phase of one attempt spent on one model on one day (UTC), or first reused."""

    attempt: int
    day: str
    phase: str | None
    model: str | None
    reused: bool
    usage: Tally


class FailedCall(Struct, frozen=True):
    """A call of the latest attempt that failed, or that was denied a tool (kind `denied`)."""

    call: int
    label: str
    kind: str
    message: str


class Answerer(Struct, frozen=True, gc=False):
    """A backend and model that gave some of an attempt's results, in it or in an earlier one."""

    backend: str
    model: str | None
    calls: int

    @property
    def name(self) -> str:
        return f"{self.backend} {self.model}" if self.model else self.backend


class KeptWorktree(Struct, frozen=True, kw_only=True):
    """A worktree that a call of any attempt left, because it had changed."""

    attempt: int
    call: int
    label: str
    path: str
    branch: str
    base: str
    # Its call failed or was cut off, or the run no longer uses its result.
    abandoned: bool


class CouldSave(Struct, frozen=True):
    """The latest attempt's live calls that --cache might have saved, and what they cost."""

    calls: int
    usage: Totals


class Overview(Struct, frozen=True, kw_only=True):
    """What lists and sums need of run.json. `calls` is of the latest attempt; `usage` is of all."""

    run_id: str
    name: str
    status: Status
    dry: bool
    path: str
    head: str
    attempts: int
    # What gave most of the results: `model` as it was asked for, or None if the run set none.
    backend: str | None
    model: str | None
    # The one that gave most comes first. None only in a run.json that is older than this field.
    answered_by: list[Answerer] | None = None
    cwd: str | None
    # Those of the latest attempt. `project` is the path of the project's root.
    user: str | None = None
    project: str | None = None
    tags: dict[str, str] = {}
    # Microseconds since the Unix epoch, as in the journal.
    started_at: int
    updated_at: int
    # The time that attempts were running.
    seconds: float
    parent: ev.Parent | None
    imported: ev.Imported | None
    redacted: ev.Redacted | None = None
    calls: Counts
    usage: Totals
    spend: list[Spend]
    error: str | None
    # The length of the journal that this was made from.
    journal_bytes: int

    def __fspath__(self) -> str:
        """So that the library's functions take it for the run."""
        return self.path


class Summary(Overview, frozen=True, kw_only=True):
    """All of run.json. `failures`, `logs` and `result` are of the latest attempt."""

    failures: list[FailedCall]
    logs: list[str]
    result: Any
    worktrees: list[KeptWorktree] = []
    # False if it has results whose files were not recorded, as an import and format 1 do.
    files_checked: bool = False
    cacheable: CouldSave | None = None


# A run is summed up as it ends, for run.json, and at once again for its caller.
_latest: WeakKeyDictionary[Recording, Summary] = WeakKeyDictionary()


def summarise(recording: Recording) -> Summary:
    last, state = _latest.get(recording), (recording.head, recording.status, recording.size)
    if last is None or (last.head, last.status, last.journal_bytes) != state:
        last = _latest[recording] = _summarise(recording)
    return last


def _summarise(recording: Recording) -> Summary:
    run = recording.run
    latest = run.latest if run.attempts else None
    error = latest and latest.ended and latest.ended.error
    answerers = answered_by(latest) if latest else []
    backend, model = _main_choice(run, answerers) if latest else (None, None)
    return Summary(
        run_id=run.id,
        name=run.name,
        status=recording.status,
        dry=latest.dry if latest else False,
        path=well_formed(str(recording.path)),
        head=recording.head,
        attempts=len(run.attempts),
        backend=backend,
        model=model,
        answered_by=answerers,
        cwd=latest.started.cwd if latest else None,
        user=latest.started.user if latest else None,
        project=latest.started.project if latest else None,
        tags=latest.started.tags if latest else {},
        started_at=run.created.at,
        updated_at=latest.last_at if latest else run.created.at,
        seconds=sum(each.last_at - each.started.at for each in run.own_attempts) / SECOND,
        parent=run.created.parent,
        imported=run.created.imported,
        redacted=run.redacted,
        calls=count_calls(latest) if latest else Counts(),
        usage=Totals.of(run.usage),
        spend=spend_of(run),
        failures=failed_calls(latest) if latest else [],
        error=error.message if error else None,
        logs=[line.text for line in latest.logs] if latest else [],
        result=latest.result if latest else None,
        journal_bytes=recording.size,
        worktrees=_kept_worktrees(recording),
        files_checked=files_checked(run, latest) if latest else True,
        cacheable=_could_save(latest) if latest else None,
    )


def _could_save(attempt: Attempt) -> CouldSave | None:
    found = attempt.ended and attempt.ended.cacheable
    return CouldSave(found.calls, Totals.of(Tally.of([found.usage]))) if found else None


def _kept_worktrees(recording: Recording) -> list[KeptWorktree]:
    run = recording.run
    going = run.latest.number if run.attempts and recording.status == "running" else None
    kept = [
        (call, tree)
        for call in worktree_holders(run)
        if (tree := call.worktree) and tree.state != "removed"
        if call.ended_at is not None or call.attempt != going
    ]
    if not kept:
        return []
    last = last_real_attempt(run)
    in_use, made = results_in_use(last), {call.made.key for call in last.calls}
    if not isinstance(last.outcome, ev.Returned):
        # The script may yet come to these results.
        in_use |= {call.ref for call, _ in kept if call.is_origin and call.made.key not in made}
        # A resume goes on with these calls' conversations, in their worktrees.
        cut_off = (call for call in last.calls if not call.answer)
        in_use |= {call.ref for call in cut_off if any(each.session for each in call.tries)}
    return [
        KeptWorktree(
            attempt=call.attempt,
            call=call.number,
            label=call.label,
            path=tree.path,
            branch=tree.branch,
            base=tree.base,
            abandoned=call.ref not in in_use,
        )
        for call, tree in kept
    ]


def overview_of(recording: Recording) -> Overview:
    summary = summarise(recording)
    return Overview(**{name: getattr(summary, name) for name in Overview.__struct_fields__})


def answered_by(attempt: Attempt) -> list[Answerer]:
    """Say what really gave the results. After a resume, that need not be what the settings name."""
    counts = Counter(filter(None, map(_answerer, attempt.calls)))
    return [Answerer(backend, model, calls) for (backend, model), calls in counts.most_common()]


def _answerer(call: Call) -> tuple[str, str | None] | None:
    source = call.origin or call
    if not (source.tries and source.answer) or source.error:
        return None
    if (last := source.tries[-1]).started.backend == DRY:
        return DRY, None
    if not last.requests:
        return last.started.backend, last.started.model
    # A client also asks a small model for chores, and that one writes least.
    request = max(last.requests, key=lambda each: each.usage.output_tokens)
    return last.started.backend, request.response_model or request.model


def _main_choice(run: Run, answerers: list[Answerer]) -> tuple[str | None, str | None]:
    settings = run.latest.started.settings
    if not answerers:
        return settings.backend, settings.model
    main = (answerers[0].backend, answerers[0].model)
    call = next(each.origin or each for each in run.latest.calls if _answerer(each) == main)
    settings = run.attempts[call.attempt - 1].started.settings
    if settings.backend not in (None, main[0]):
        return main
    asked = call.made.options.get("model", "inherit")
    return main[0], settings.model and (settings.model if asked == "inherit" else str(asked))


def savings(run: Run) -> dict[CallRef, Tally]:
    """Return what each reused call saved. A result saves its cost once, for the first to use it."""
    saved, counted = {}, set()
    for attempt in run.attempts:
        for call in [] if attempt.dry else attempt.calls:
            if call.origin and call.origin.ref not in counted:
                counted.add(call.origin.ref)
                saved[call.ref] = call.origin.usage
            elif cached := call.cached:
                saved[call.ref] = Tally.of([cached.usage])
    return saved


def count_calls(attempt: Attempt) -> Counts:
    states = Counter(call.state for call in attempt.calls)
    live = sum(call.live for call in attempt.calls if not call.origin) - states["waiting"]
    return Counts(len(attempt.calls), live, states["reused"], states["failed"], states["cancelled"])


def failed_calls(attempt: Attempt) -> list[FailedCall]:
    """Return the calls that make a run degraded."""
    suspects = (call for call in attempt.calls if call.error or not call.sealed)
    return [failed for call in suspects if (failed := _as_failed(call))]


def _as_failed(call: Call) -> FailedCall | None:
    if error := call.error:
        return FailedCall(call.number, call.label, error.kind, error.message)
    if denied := call.denied:
        names = ", ".join(dict.fromkeys(tool.name for tool in denied))
        return FailedCall(call.number, call.label, "denied", f"It was not allowed to use {names}.")
    return None


def spend_of(run: Run) -> list[Spend]:
    """Return the run's own usage, in groups from which `usage` can make most of its sums."""
    groups: dict[tuple[int, int, str | None, str | None, bool, bool], Tally] = {}
    for call, at, model, usage in charges_of(run, savings(run)):
        # Kept apart, so that a price which is set later can be applied to just these.
        unpriced = usage.cost_usd is None and usage.input_tokens + usage.output_tokens > 0
        key = (call.attempt, at // DAY, call.made.phase, model, call.state == "reused", unpriced)
        (groups.get(key) or groups.setdefault(key, Tally())).add(usage)
    return [
        Spend(attempt, time.strftime("%F", time.gmtime(day * 86_400)), phase, model, reused, usage)
        for (attempt, day, phase, model, reused, _), usage in groups.items()
    ]
