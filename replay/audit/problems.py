"""What an audit reports about how a run went. None of it makes the record untrue.

There is one finding for each kind of trouble in an attempt, however many calls it touches. Trouble
is a warning in the latest attempt, and information once another attempt has followed.
"""

from collections.abc import Iterator

from msgspec import UNSET

from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Attempt, Call, Run, Tally
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.views.findings import Finding, Severity
from flowtape._recorder.journal.views.undefined_in_prompt import UndefinedFinder
from flowtape._recorder.text import clip, count, dollars
from flowtape._replay.audit.reasons import Decision
from flowtape._replay.claude.files.model import UNMARKED_RESUMES
from flowtape._replay.compare.changes import as_json

MOST_NAMED = 3
# An accepted answer is suspect if a rejected one was this long, and this many times its length.
SUBSTANTIAL_CHARACTERS = 200
SHRINKAGE = 4


def finding_for(code: str, severity: Severity, what: str, cases: list[tuple[Call, str]]) -> Finding:
    """Return one finding for some calls of an attempt, each with its detail."""
    named = "; ".join(
        f"call {call.number} ({clip(call.label, 40)}) {clip(' '.join(detail.split()), 160)}".strip()
        for call, detail in cases[:MOST_NAMED]
    )
    more = f"; and {len(cases) - MOST_NAMED:,} more" if len(cases) > MOST_NAMED else ""
    attempt, many = cases[0][0].attempt, count(len(cases), "call")
    message = f"In attempt {attempt}, {many} {what}: {named}{more}".rstrip(".") + "."
    return Finding(code, severity, message, attempt, [call.number for call, _ in cases])


def problems(recording: Recording, decisions: list[list[Decision]]) -> Iterator[Finding]:
    """Yield what went wrong, or may have, given the decisions of each attempt."""
    attempts = recording.run.attempts
    # Trouble with a result that is still in use is told once, where it is used.
    kept = {call.origin.made_index for last in attempts[-1:] for call in last.calls if call.origin}
    for attempt, its_decisions in zip(attempts, decisions, strict=True):
        yield from _problems(recording, attempt, its_decisions, kept)


def may_hide_resumes(run: Run) -> bool:
    """Whether some attempt may be several launches, which the client's files do not tell apart."""
    imported = (attempt for attempt in run.attempts if attempt.imported)
    return any(notice.code == UNMARKED_RESUMES for each in imported for notice in each.notices)


def _problems(
    recording: Recording, attempt: Attempt, decisions: list[Decision], kept: set[int]
) -> Iterator[Finding]:
    run, latest = recording.run, attempt is recording.run.latest
    severity: Severity = "warning" if latest else "info"
    # Where damage hides the rest of the journal, nothing is known of how the attempt went on.
    if not attempt.ended and not (latest and recording.damage):
        yield _unfinished(attempt, severity, running=latest and recording.held)
    if twice := [(attempt.calls[each.call - 1], "") for each in decisions if each.paid_twice]:
        price = "nothing, being dry" if attempt.dry else _price(Tally.of(c.usage for c, _ in twice))
        what = f"ran live although an earlier attempt had the result, and cost {price}"
        yield finding_for("paid-twice", "warning", what, twice)
    calls = [
        call for call in attempt.calls if latest or not (call.origin or call.made_index in kept)
    ]
    for code, what, cases in (
        ("swallowed-failure", "failed and the script went on", _swallowed_failures(attempt)),
        ("denied-tool", "could not use a tool", _denials(calls)),
        (
            "suspicious-retry",
            "met the schema only by saying far less",
            _much_shorter_after_retry(calls),
        ),
        (
            "undefined-in-prompt",
            "had a missing value in the prompt",
            _undefined_in_prompts(run, attempt, calls),
        ),
    ):
        if found := list(cases):
            yield finding_for(code, severity, what, found)
    yield from _swallowed_errors(attempt, severity)
    if not attempt.usage.complete and not (latest and recording.held):
        yield from _incomplete_usage(attempt)
    yield from _notices(attempt)


def _unfinished(attempt: Attempt, severity: Severity, running: bool) -> Finding:
    in_flight = [call.number for call in attempt.calls if call.state == "running"]
    if running:
        message = f"Attempt {attempt.number} is still running."
        return Finding("running", "info", message, attempt.number, in_flight)
    message = f"Attempt {attempt.number} has a start and no end: its process died"
    message += f" with {len(in_flight):,} of its calls in flight." if in_flight else "."
    return Finding("no-end", severity, message, attempt.number, in_flight)


def _price(usage: Tally) -> str:
    if not usage.tokens and not usage.complete:
        return "an unknown number of tokens"
    price = "price unknown" if usage.cost_usd is None else dollars(usage.cost_usd)
    return f"{'' if usage.complete else 'at least '}{usage.tokens:,} tokens ({price})"


def _swallowed_failures(attempt: Attempt) -> Iterator[tuple[Call, str]]:
    if isinstance(attempt.outcome, ev.Returned):
        yield from ((call, error.message) for call in attempt.calls if (error := call.error))


def _swallowed_errors(attempt: Attempt, severity: Severity) -> Iterator[Finding]:
    if errors := attempt.swallowed_errors:
        message = (
            f"In attempt {attempt.number}, the script went on after {len(errors):,} of its own"
            f" errors. The first: {clip(' '.join(errors[0].split()), 200)}"
        )
        yield Finding("swallowed-error", severity, message, attempt.number)


def _denials(calls: list[Call]) -> Iterator[tuple[Call, str]]:
    for call in calls:
        if not call.sealed and (denied := call.denied):
            yield call, "was denied " + ", ".join(dict.fromkeys(tool.name for tool in denied))


def _much_shorter_after_retry(calls: list[Call]) -> Iterator[tuple[Call, str]]:
    for call in calls:
        origin = call.origin or call
        if len(origin.tries) > 1 and origin.state == "done":
            outputs = (each.rejected for each in origin.tries)
            rejected = max((_size(each) for each in outputs if each is not UNSET), default=0)
            accepted = _size(call.value)
            if rejected >= max(SUBSTANTIAL_CHARACTERS, SHRINKAGE * accepted):
                yield call, f"gave {accepted:,} characters after {rejected:,} were rejected"


def _size(output: object) -> int:
    return len(output if isinstance(output, str) else as_json(output))


def _undefined_in_prompts(
    run: Run, attempt: Attempt, calls: list[Call]
) -> Iterator[tuple[Call, str]]:
    # A result can echo its prompt, so each prompt is judged by what had come before it.
    so_far = Attempt(attempt.started, attempt.inherited_deliveries, calls=attempt.calls)
    finder = UndefinedFinder(run, so_far)
    reached = {event.delivery: count for count, event in enumerate(attempt.deliveries, 1)}
    for call in calls:
        if (count := reached.get(call.made.after, 0)) > len(so_far.deliveries):
            so_far.deliveries += attempt.deliveries[len(so_far.deliveries) : count]
        if word := finder.find(call.prompt):
            yield call, f"has `{word}`"


def _incomplete_usage(attempt: Attempt) -> Iterator[Finding]:
    if calls := [(call, "") for call in attempt.calls if call.tries and not call.usage.complete]:
        # A program that never reports tokens is working as intended.
        silent = all(each.started.tools == "unknown" for call, _ in calls for each in call.tries)
        what = "did not report all usage, so totals are a lower bound"
        yield finding_for("incomplete-usage", "info" if silent else "warning", what, calls)


def _notices(attempt: Attempt) -> Iterator[Finding]:
    """The recorder's own remarks. On an imported attempt they say what the files lacked."""
    severity: Severity = "warning" if attempt.imported else "info"
    by_code: dict[str, list[ev.Noted]] = {}
    for notice in attempt.notices:
        if notice.code != "undefined-in-prompt":
            by_code.setdefault(notice.code, []).append(notice)
    for code, notices in by_code.items():
        more = f" There are {len(notices) - 1:,} more like it." if notices[1:] else ""
        message = f"Attempt {attempt.number}: {notices[0].message}{more}"
        calls = [notice.call for notice in notices if notice.call]
        yield Finding(code, severity, message, attempt.number, calls)
