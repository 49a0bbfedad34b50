"""The page's data for a run, and for an attempt with a row for each call.

A row holds no prompt, result or transcript: those are in the call's `detail`.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, count
from operator import ne

from msgspec import Struct

from flowtape._exporters.page.analysis import analyse
from flowtape._exporters.page.source import Json, Reports, Source, Why
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Attempt, Call, CallRef, Tally
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.stored import LABEL_LENGTH
from flowtape._recorder.journal.views.call_files import files_checked
from flowtape._recorder.journal.views.call_report import (
    STATES,
    attempt_status,
    is_live,
    redacted_label,
    state_of,
)
from flowtape._recorder.journal.views.summary import answered_by
from flowtape._recorder.platform.clock import now

# No secret is longer, so one that reaches into an excerpt lies whole within this much around it.
AROUND = 4000
EXCERPT = 20


class Row(Struct, kw_only=True, omit_defaults=True, gc=False):
    call: int
    label: str
    state: str
    made_at: int
    phase: str | None = None
    started_at: int | None = None
    ended_at: int | None = None
    # When each try started and ended.
    tries: list[tuple[int, int | None]] = []
    usage: Tally | None = None
    origin: CallRef | None = None
    why: Why | None = None


class Banner(Struct, frozen=True):
    tone: str
    title: str
    text: str = ""
    message: str | None = None


def version_of(recording: Recording) -> str:
    return f"{recording.head}-{recording.status}"


def run_data(source: Source, reports: Reports) -> Json:
    """Return what is the same whichever attempt is shown."""
    recording, run = source.recording, source.recording.run
    own = {each.number for each in run.own_attempts}
    attempts = [
        {
            "number": attempt.number,
            "status": attempt_status(recording, attempt),
            "dry": attempt.dry,
            "inherited": attempt.number not in own,
            "usage": _usage(source, attempt),
        }
        for attempt in run.attempts
    ]
    return {
        "id": run.id,
        "name": run.name,
        "head": recording.head,
        "status": recording.status,
        "version": version_of(recording),
        "states": STATES,
        "attempts": attempts,
        "usage": reports.usage,
        "by_phase": reports.by_phase,
        "by_model": reports.by_model,
        "schemas": {name: source.text(schema) for name, schema in run.schemas.items()},
        "banners": list(_run_banners(recording)),
        "findings": reports.findings,
        "waste": reports.waste,
    }


def attempt_data(source: Source, attempt: Attempt, reports: Reports) -> Json:
    live, args = is_live(source.recording, attempt), ev.present(attempt.started.args)
    until = max(now(), attempt.last_at) if live else attempt.last_at
    rows = [
        Row(
            call=call.number,
            label=label,
            state=state_of(call, live=live),
            made_at=call.made.at,
            phase=call.made.phase,
            started_at=call.started_at,
            ended_at=call.ended_at,
            tries=[(each.started.at, each.ended_at) for each in call.tries],
            usage=usage if (usage := source.usage(call)).tokens or not usage.complete else None,
            origin=call.origin.ref if call.origin else None,
            why=reports.reasons.get(call.ref),
        )
        for call, label in zip(attempt.calls, _labels(source, attempt.calls), strict=True)
    ]
    return {
        "number": attempt.number,
        "description": attempt.started.script.description,
        "tags": list(attempt.started.tags.items()),
        "answerers": [each.name for each in answered_by(attempt)],
        "started_at": attempt.started.at,
        "ended_at": until,
        "banners": list(_attempt_banners(source.recording, attempt)),
        "analysis": analyse(attempt, until),
        "calls": rows,
        "logs": [(line.at, line.text) for line in attempt.logs],
        "args": None if args is None else source.text(args),
        "result": None if attempt.result is None else source.text(attempt.result),
    }


def _usage(source: Source, attempt: Attempt) -> Tally:
    return Tally() if attempt.dry else Tally.of(map(source.usage, attempt.calls))


def _labels(source: Source, calls: Sequence[Call]) -> list[str]:
    """Where prompts that start alike stand in for labels, add the words in which they differ."""
    labels = [call.label for call in calls]
    alike = defaultdict(list)
    for call in calls:
        if not call.made.label and len(call.prompt) > LABEL_LENGTH:
            labels[call.number - 1] = label = redacted_label(call, source.redact)
            alike[label].append(call)
    for group in (each for each in alike.values() if len(each) > 1):
        fork = _shared_length(call.prompt for call in group)
        near = slice(max(0, fork - AROUND), fork + AROUND)
        texts = [" ".join(source.redact(call.prompt[near]).split()) for call in group]
        if len(set(texts)) > 1:
            shared = _shared_length(texts)
            start = max(texts[0].rfind(" ", 0, shared) + 1, shared - EXCERPT)
            for call, text in zip(group, texts, strict=True):
                labels[call.number - 1] += f"… {text[start : shared + EXCERPT]}"
    return labels


def _shared_length(texts: Iterable[str]) -> int:
    first = last = next(rest := iter(texts))
    for text in rest:
        first, last = min(first, text), max(last, text)
    return next(compress(count(), map(ne, first, last)), len(first))


def _run_banners(recording: Recording) -> Iterator[Banner]:
    if not recording.run.attempts:
        yield Banner("warning", "This run has no attempt.", "Its script had not begun.")
    if imported := recording.run.created.imported:
        title = f"Recorded by {' '.join(filter(None, (imported.client, imported.version)))}."
        if missing := ", ".join(imported.missing):
            yield Banner("warning", title, f"Missing from that recording: {missing}.")
        else:
            yield Banner("info", title)


def _attempt_banners(recording: Recording, attempt: Attempt) -> Iterator[Banner]:
    if attempt.dry:
        yield Banner("dry", "A dry run.", "No model was asked, and every result is a placeholder.")
    if not files_checked(recording.run, attempt):
        yield Banner(
            "info", "Files not checked.", "Some results were recorded without their files."
        )
    if (ended := attempt.ended) and (error := ended.error):
        title = "The script failed" if ended.status == "failed" else "The run stopped"
        place = f"at {at.file}:{at.line}:{at.column}" if (at := error.position) else ""
        yield Banner(ended.status, title, place, error.message)
