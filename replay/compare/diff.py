"""Compares the latest attempts of two runs.

Runs differ if a script, the args, a call, a result, the agents' edits or the ending does. The order
of calls, what they read, what answered them, tokens, cost and time never make a difference: they
always vary.
"""

from collections.abc import Iterator
from difflib import unified_diff
from typing import Any

from msgspec import Struct

from flowtape._recorder.errors import InputError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Attempt, Call, Run, Status
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.views.summary import Answerer, Totals, summarise
from flowtape._recorder.text import clip
from flowtape._replay.compare.changes import CallComparer, changed_value
from flowtape._replay.compare.files import FileComparer
from flowtape._replay.compare.pairing import pair, paired_calls


class Side(Struct, frozen=True):
    """One of the runs. As in run.json, `usage` and `seconds` cover all of its own attempts."""

    run_id: str
    name: str
    status: Status
    backend: str | None
    model: str | None
    answered_by: list[Answerer]
    calls: int
    args: Any
    result: Any
    error: str | None
    usage: Totals
    seconds: float
    files_checked: bool


class CallChange(Struct, frozen=True, gc=False):
    """A call by its number on each side, with what it asked and got differently, in words."""

    old: int | None
    new: int | None
    label: str
    asked: str | None = None
    result: str | None = None
    # How its edits differ, and what else it read, which may explain another result.
    files: str | None = None


class Calls(Struct):
    same: int = 0
    added: list[CallChange] = []
    removed: list[CallChange] = []
    changed: list[CallChange] = []


class Delta(Struct, frozen=True):
    """New less old. A cost that is unknown on either side is null."""

    input_tokens: int
    output_tokens: int
    cost_usd: float | None
    seconds: float


class Diff(Struct, frozen=True, kw_only=True):
    """`script` is a unified diff, and the other texts name the first change. None is no change."""

    identical: bool
    old: Side
    new: Side
    script: str | None
    args: str | None
    calls: Calls
    # The files that the runs' agents changed differently.
    files: list[str]
    result: str | None
    ending: str | None
    delta: Delta


def diff(old: Recording, new: Recording) -> Diff:
    was, now = _side(old), _side(new)
    before, after = old.run.latest, new.run.latest
    script = "\n".join(_script_lines(old.run, new.run)) or None
    args = changed_value(before.started.args, after.started.args)
    comparer = FileComparer(old, new)
    calls, files = _calls(old.run, new.run, comparer), comparer.edited_differently()
    result = changed_value(was.result, now.result)
    ending = None
    if (was.status, was.error) != (now.status, now.error):
        ending = f"from {_ending(was)} to {_ending(now)}"
    all_calls_same = calls.same == was.calls == now.calls
    return Diff(
        identical=all_calls_same and not (script or args or files or result or ending),
        old=was,
        new=now,
        script=script,
        args=args,
        calls=calls,
        files=files,
        result=result,
        ending=ending,
        delta=_delta(was, now),
    )


def _side(recording: Recording) -> Side:
    run = recording.run
    if not run.attempts:
        raise InputError(f"Run {run.id} ended before it began, so there is nothing to compare.")
    summary = summarise(recording)
    return Side(
        run_id=run.id,
        name=run.name,
        status=summary.status,
        backend=summary.backend,
        model=summary.model,
        answered_by=summary.answered_by or [],
        calls=summary.calls.total,
        args=ev.present(run.latest.started.args),
        result=summary.result,
        error=summary.error,
        usage=summary.usage,
        seconds=summary.seconds,
        files_checked=summary.files_checked,
    )


def _ending(side: Side) -> str:
    return f"{side.status} ({clip(side.error, 120)})" if side.error else side.status


def _delta(was: Side, now: Side) -> Delta:
    old, new = was.usage, now.usage
    return Delta(
        new.input_tokens - old.input_tokens,
        new.output_tokens - old.output_tokens,
        None
        if old.cost_usd is None or new.cost_usd is None
        else round(new.cost_usd - old.cost_usd, 10),
        round(now.seconds - was.seconds, 6),
    )


def _scripts(attempt: Attempt) -> dict[str | None, ev.ScriptRef]:
    """Children go by name. The main script is compared whatever it is called."""
    return {None: attempt.started.script, **{ref.name: ref for ref in attempt.children.values()}}


def _script_lines(old: Run, new: Run) -> Iterator[str]:
    before, after = _scripts(old.latest), _scripts(new.latest)
    for name in before | after:
        was, now = before.get(name), after.get(name)
        yield from unified_diff(
            old.sources[was.source].splitlines() if was else [],
            new.sources[now.source].splitlines() if now else [],
            f"{old.id} {was.path if was else '(none)'}",
            f"{new.id} {now.path if now else '(none)'}",
            n=2,
            lineterm="",
        )


def _calls(old: Run, new: Run, files: FileComparer) -> Calls:
    pairs, comparer, calls = paired_calls(new.latest), CallComparer(old, new), Calls()
    unpaired = pair(paired_calls(old.latest), pairs, finished=new.latest.outcome is not None)
    calls.removed = [CallChange(each.call.number, None, each.call.label) for each in unpaired]
    for paired in pairs:
        now = paired.call
        if not paired.partner:
            calls.added.append(CallChange(None, now.number, now.label))
            continue
        was = paired.partner.call
        asked = "; ".join(words for _, words in comparer.changes(was, now)) or None
        result, edits = _changed_result(was, now), files.edits(was, now)
        if asked or result or edits:
            words = "; ".join(filter(None, (edits, files.reads(was, now)))) or None
            change = CallChange(was.number, now.number, now.label, asked, result, words)
            calls.changed.append(change)
        else:
            calls.same += 1
    return calls


def _changed_result(was: Call, now: Call) -> str | None:
    old, new = _outcome(was), _outcome(now)
    return changed_value(was.value, now.value) if old == new else f"from {old} to {new}"


def _outcome(call: Call) -> str:
    if error := call.error:
        return f"a failure ({error.kind})"
    return "an answer" if call.answer else "no answer"
