"""How a run stands, in a few lines: what failed and why, what it cost, and what to type next."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from flowtape._exporters import figures
from flowtape._recorder.journal.model import Attempt, Call, Run
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.views.authored import edits_of_run, last_real_attempt
from flowtape._recorder.journal.views.summary import FailedCall, Summary
from flowtape._recorder.reuse.unfinished import can_go_on
from flowtape._recorder.script.source import locate
from flowtape._recorder.settings import DRY
from flowtape._recorder.text import count
from flowtape.cli.text.files import NOT_CHECKED
from flowtape.cli.text.next_step import command, next_step, reference_of
from flowtape.cli.text.terminal import answerers_text, inline, moment, one_line, quoted

MOST_LISTED = 10


def summary_text(
    recording: Recording, summary: Summary, stored_runs: Path, again: Sequence[str] = ()
) -> str:
    """`stored_runs` is the store's folder of runs. `again` are flags that a resume must repeat."""
    run, reference = recording.run, reference_of(recording, stored_runs)
    dry = " (dry: placeholders, no model was asked)" if summary.dry else ""
    headline = f"{summary.status}{dry}: {one_line(summary.name)} {one_line(summary.run_id)}"
    if not run.attempts:
        return f"{headline}\n  It ended before its first attempt began."
    attempt = run.latest
    totals = f"{figures.calls(summary.calls)} in {figures.duration(summary.seconds)}"
    if summary.usage.input_tokens or summary.usage.output_tokens or not summary.dry:
        totals += f"; {figures.spending(summary.usage)}"
    if (attempts := len(run.own_attempts)) > 1:
        totals += f" (time and tokens of all {attempts} attempts)"
        own = figures.spending(attempt.usage)
        if not (attempt.dry or own == figures.spending(summary.usage) == figures.NOTHING_KNOWN):
            totals += f"\nthis attempt: {own}"
    details = [
        totals,
        *(_dry_calls(attempt) if summary.dry else ()),
        *_answerers(attempt, summary),
        *_failures(summary.failures),
        *(_stopped_after_writing(attempt) if summary.status != "running" else ()),
        *_swallowed(attempt),
        *_files(run, summary, reference),
        *_cause(run, attempt),
        *_questions(run, attempt),
    ]
    lines = (f"  {line}" for detail in details for line in detail.split("\n"))
    return "\n".join([headline, *lines, f"next: {next_step(recording, summary, reference, again)}"])


def _listed(lines: list[str]) -> Iterator[str]:
    yield from (f"  {line}" for line in lines[:MOST_LISTED])
    if len(lines) > MOST_LISTED:
        yield f"  and {len(lines) - MOST_LISTED:,} more"


def _dry_calls(attempt: Attempt) -> Iterator[str]:
    """What a real run would ask for, as far as placeholders can tell."""
    default = attempt.started.settings.model or "the default model"
    groups = Counter(
        (call.made.phase or "no phase", str(call.made.options.get("model", default)))
        for call in attempt.calls
    )
    for (phase, model), number in list(groups.items())[: 5 * MOST_LISTED]:
        yield f"  {one_line(phase)}: {count(number, 'call')} to {one_line(model)}"


def _answerers(attempt: Attempt, summary: Summary) -> Iterator[str]:
    """Say what answered, where the attempt's settings would let one guess wrong."""
    settings, answerers = attempt.started.settings, summary.answered_by or []
    is_as_set = (summary.backend, summary.model) == (settings.backend, settings.model)
    if answerers and (len(answerers) > 1 or not (is_as_set or answerers[0].backend == DRY)):
        yield f"answered by {answerers_text(answerers)}"


def _failures(failures: list[FailedCall]) -> Iterator[str]:
    if failures:
        kinds = Counter(failed.kind for failed in failures)
        causes = ", ".join(f"{number:,} {one_line(kind)}" for kind, number in kinds.most_common())
        yield f"{count(len(failures), 'call')} went wrong ({causes}):"
        yield from _listed(
            [
                f"call {each.call} [{one_line(each.label)}] {one_line(each.message, 200)}"
                for each in failures
            ]
        )


def _stopped_after_writing(attempt: Attempt) -> Iterator[str]:
    tried = (call for call in attempt.calls if call.tries)
    if calls := [call for call in tried if _was_cut_off(call) and _began_to_write(call)]:
        yield f"{count(len(calls), 'call')} stopped after writing, perhaps halfway:"
        yield from _listed([f"call {call.number} [{one_line(call.label)}]" for call in calls])


def _was_cut_off(call: Call) -> bool:
    if call.error:
        return can_go_on(call.error) or call.error.kind == "timeout"
    # One that still reads as running was killed with its run.
    return call.state in ("cancelled", "running")


def _began_to_write(call: Call) -> bool:
    """Unlike `Call.wrote`, this does not suspect a reader just because it was killed."""
    return any(
        each.started.tools == "unknown" or any(tool.writes for tool in each.tools.values())
        for each in call.all_tries
        if not (each.failed and each.failed.not_started)
    )


def _questions(run: Run, attempt: Attempt) -> Iterator[str]:
    if waiting := [call for call in attempt.calls if call.cancelled and call.state == "waiting"]:
        # Without a line of their own above them, they would read as part of the list before.
        if not ((error := attempt.ended and attempt.ended.error) and error.kind == "waiting"):
            yield f"{count(len(waiting), 'call')} asked a person:"
        yield from _listed([_question(run, call) for call in waiting])


def _question(run: Run, call: Call) -> str:
    if call.order:
        return f"call {call.number} keeps the answer of {one_line(call.order.by)} for a resume"
    schema = run.schemas.get(call.made.options.get("schema", ""))
    form = one_line(json.dumps(schema, ensure_ascii=False), 400)
    form = f" (answer with JSON that fits {form})" if schema else ""
    return f"call {call.number} asks: {one_line(call.prompt, 400)}{form}"


def _swallowed(attempt: Attempt) -> Iterator[str]:
    if errors := attempt.swallowed_errors:
        yield f"the script went on after {count(len(errors), 'error')} of its own:"
        yield from _listed([one_line(text, 200) for text in errors])


def _files(run: Run, summary: Summary, reference: str) -> Iterator[str]:
    if edits := edits_of_run(run, last_real_attempt(run)):
        look = command("changes", reference)
        yield inline(f"{count(len(edits), 'file')} changed: {look}")
    if not summary.files_checked:
        yield f"{NOT_CHECKED}: some results were recorded without their files"
    for tree in summary.worktrees:
        where = inline(f"{tree.path} (from {tree.base[:10]})")
        yield f"worktree kept{', abandoned' * tree.abandoned} [{one_line(tree.label)}]: {where}"
    if saving := summary.cacheable:
        calls, usage = count(saving.calls, "call"), saving.usage
        cost = "" if usage.cost_usd is None else f", {figures.cost(usage)}"
        known = usage.input_tokens or usage.output_tokens
        yield f"--cache could have saved up to {calls}" + (
            f" ({figures.tokens(usage)} tokens{cost})" if known else ""
        )


def _cause(run: Run, attempt: Attempt) -> Iterator[str]:
    if not (error := attempt.ended and attempt.ended.error):
        return
    scripts = [attempt.started.script, *attempt.children.values()]
    at_fault = (ref for ref in scripts if error.position and ref.path == error.position.file)
    position = error.position and replace(error.position, file=inline(error.position.file))
    shown = replace(error, message=quoted(error.message), position=position)
    text = locate(shown, run.sources[next(at_fault, scripts[0]).source])
    # What a script throws needs no position, and would then begin a line.
    yield text if position or attempt.outcome is None else f"error: {text}"
    if (
        error.stack
        and attempt.started.script.language == "python"
        and error.stack.count('File "') > 1
    ):
        yield quoted(f"\n{error.stack}")[1:]
    if error.resets_at:
        yield f"It is expected to lift at {moment(error.resets_at)}."
