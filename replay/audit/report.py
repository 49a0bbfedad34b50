"""Checks that a recording is what it claims to be, and explains every call in it.

An error means that the record cannot be trusted. A run that failed, crashed or wasted money, and
says so truly, is ok. An audit executes no script of flowtape's own, and writes nothing.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice

import msgspec
from msgspec import Struct

from flowtape._recorder.context import Context
from flowtape._recorder.journal.keys import VERSION, Keys, content_id
from flowtape._recorder.journal.model import Attempt, Call, CallRef, Run, Status, Tally
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.storage import files
from flowtape._recorder.journal.views.findings import Finding
from flowtape._recorder.journal.views.summary import Totals
from flowtape._recorder.reading import JSON_BYTES, read_file
from flowtape._recorder.settings import Price
from flowtape._replay.audit.problems import finding_for, may_hide_resumes, problems
from flowtape._replay.audit.reasons import Decision, explain
from flowtape._replay.audit.waste import Waste, waste

SEVERITIES = ("error", "warning", "info")


class KeyCounts(Struct):
    """How many keys were computed afresh, under which schemes, and how many came out the same."""

    checked: int = 0
    matched: int = 0
    schemes: list[str] = []


class Audit(Struct, frozen=True, kw_only=True):
    """`calls` has every call of every attempt. Findings come gravest first, waste largest."""

    run_id: str
    name: str
    status: Status
    ok: bool
    head: str
    # The events whose chain holds.
    events: int
    keys: KeyCounts
    # None where a resume cannot be told from a call that the script repeats.
    paid_twice: int | None
    paid_twice_usage: Totals
    findings: list[Finding]
    waste: list[Waste]
    calls: list[Decision]


class _SavedHead(Struct):
    run_id: str
    head: str
    status: str
    journal_bytes: int


def audit(
    recording: Recording,
    context: Context,
    head: str | None = None,
    prices: Mapping[str, Price] | None = None,
) -> Audit:
    """Audit a run.

    `head` is its last hash as it was kept somewhere else. `prices` are for requests that had none.
    """
    run, keys = recording.run, KeyCounts()
    decisions = list(explain(run))
    findings = [
        *_chain(recording),
        *(against_summary(recording) if head is None else _against_head(recording, head)),
        *_stored(run),
        *_unknown_events(run),
        *_keys(recording, context, keys),
        *problems(recording, decisions),
    ]
    calls = [each for of_attempt in decisions for each in of_attempt]
    twice = [run.call(CallRef(each.attempt, each.call)) for each in calls if each.paid_twice]
    return Audit(
        run_id=run.id,
        name=run.name,
        status=recording.status,
        ok=all(finding.severity != "error" for finding in findings),
        head=recording.head,
        events=len(recording.events),
        keys=keys,
        paid_twice=None if may_hide_resumes(run) else len(twice),
        paid_twice_usage=Totals.of(Tally.of(call.usage for call in twice)),
        findings=sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity)),
        waste=waste(run, prices),
        calls=calls,
    )


def _chain(recording: Recording) -> Iterator[Finding]:
    if damage := recording.damage:
        message = f"Journal line {damage.line}: {damage.problem}. Nothing after it was audited."
        yield Finding("broken-chain", "error", message, line=damage.line)
    elif not (recording.events or recording.held):
        message = "The file holds no event, so there is nothing to audit. Supply a whole copy."
        yield Finding("empty-journal", "error", message)
    elif not recording.run.attempts:
        yield Finding("no-attempt", "warning", "The journal ends before its first attempt.")
    if recording.torn and not recording.held:
        message = (
            f"The journal ends in a torn line of {recording.torn:,} bytes, as a crash leaves it."
            " A resume sets it aside."
        )
        yield Finding("torn-tail", "warning", message)


def _against_head(recording: Recording, head: str) -> Iterator[Finding]:
    if (wanted := head.strip().lower()) == recording.head:
        return
    message = f"The journal's head is {recording.head}, not {wanted or 'the empty one given'}."
    if len(wanted) != len(recording.head):
        message += " A head has 64 digits."
    elif line := _line_with_hash(recording, wanted):
        message += f" That was its head after {line:,} events: those are intact, and more follow."
    else:
        message += " It was rewritten or cut short, or that is another run's head."
    yield Finding("wrong-head", "error", message)


def _line_with_hash(recording: Recording, wanted: str) -> int | None:
    return next((line for line, head in enumerate(recording.heads(), 1) if head == wanted), None)


def against_summary(recording: Recording) -> Iterator[Finding]:
    """No later line holds the hash of the last line. run.json does, unless it is out of date."""
    summary = recording.path / files.SUMMARY
    is_beside = recording.file == recording.path / files.JOURNAL
    if recording.damage or recording.held or not is_beside:
        return
    with suppress(OSError, msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        saved = msgspec.json.decode(read_file(summary, JSON_BYTES), type=_SavedHead)
        is_known = saved.head == recording.head or _line_with_hash(recording, saved.head)
        if is_known or saved.run_id != recording.run.id:
            return
        # Only an attempt's end waits for the disk, so a power cut can leave run.json ahead.
        may_be_ahead = saved.status == "running" and saved.journal_bytes > recording.size
        message = (
            "run.json has a head that the journal lacks: the journal's end was changed or lost."
            " Restore it from a copy, or delete run.json to accept it as it is."
        )
        yield Finding("summary-mismatch", "warning" if may_be_ahead else "error", message)


def _stored(run: Run) -> Iterator[Finding]:
    for source, text in run.sources.items():
        if content_id(text.encode()) != source:
            message = f"The stored source {source} does not hash to its id."
            yield Finding("wrong-source", "error", message)
    for name, schema in run.schemas.items():
        if content_id(msgspec.json.encode(schema)) != name:
            message = f"The stored schema {name} does not hash to its id."
            yield Finding("wrong-schema", "error", message)


def _unknown_events(run: Run) -> Iterator[Finding]:
    if kinds := ", ".join(islice(run.unknown_events, 5)):
        message = f"A later flowtape added events ({kinds}). Only their hashes were checked."
        yield Finding("unknown-event", "info", message)


def _keys(recording: Recording, context: Context, counts: KeyCounts) -> Iterator[Finding]:
    if mark := recording.run.redacted:
        lacking = "" if mark.content else " without content"
        message = (
            f"This is a redacted copy{lacking} of the run with head {mark.head}."
            " It has a chain of its own, and no keys to check."
        )
        yield Finding("redacted", "info", message)
    else:
        yield from _own_keys(recording.run, counts)
        yield from _client_keys(recording, context, counts)


def _own_keys(run: Run, counts: KeyCounts) -> Iterator[Finding]:
    keys = Keys(run)
    # An imported call may have no key until a later reading reuses its result under one.
    imported = (call for each in run.attempts if each.imported for call in each.calls)
    learnt = {(call.origin.made_index, call.made.key) for call in imported if call.origin}
    for attempt in (each for each in run.attempts if not each.imported):
        wrong = [
            (call, "")
            for call in attempt.calls
            if not keys.is_right(call.made, call.prompt, attempt.started.format)
        ]
        counts.checked += len(attempt.calls)
        counts.matched += len(attempt.calls) - len(wrong)
        counts.schemes = [VERSION]
        if wrong:
            yield finding_for("wrong-key", "error", "had a key that the inputs do not give", wrong)
        if unfit := list(_unfit_reuses(run, attempt, learnt)):
            yield finding_for("wrong-reuse", "error", "got a result that does not belong", unfit)


def _unfit_reuses(
    run: Run, attempt: Attempt, learnt: set[tuple[int, str]]
) -> Iterator[tuple[Call, str]]:
    for call in attempt.calls:
        if origin := call.origin:
            key = call.made.key
            if origin.made.key != key and (origin.made_index, key) not in learnt:
                yield call, f"has another key than call {origin.number} of attempt {origin.attempt}"
            elif run.attempts[origin.attempt - 1].dry and not attempt.dry:
                yield call, f"got a placeholder from attempt {origin.attempt}"


def _client_keys(recording: Recording, context: Context, counts: KeyCounts) -> Iterator[Finding]:
    run = recording.run
    if not any(attempt.imported for attempt in run.attempts):
        return
    from flowtape._replay.claude.key_audit import check_keys

    check = check_keys(recording, context)
    counts.checked += check.checked
    counts.matched += check.matched
    counts.schemes += [check.scheme] if check.scheme else []
    if check.unverifiable:
        yield Finding("unverifiable-keys", "warning", check.unverifiable)
    by_attempt: dict[int, list[tuple[Call, str]]] = {}
    for ref in check.wrong:
        by_attempt.setdefault(ref.attempt, []).append((run.call(ref), ""))
    for wrong in by_attempt.values():
        yield finding_for("wrong-key", "error", "had a key that the script does not give", wrong)
