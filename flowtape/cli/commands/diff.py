import sys
from collections.abc import Iterator

import click

from flowtape._exporters import figures
from flowtape._recorder.context import Context
from flowtape._replay.compare.diff import CallChange, Calls, Diff, Side, diff
from flowtape.cli.options import complete_run, json_option
from flowtape.cli.text.files import NOT_CHECKED
from flowtape.cli.text.terminal import inline, one_line, show, show_json
from flowtape.operations.reports.later_prices import open_priced

MOST_LISTED = 20


@click.command("diff")
@click.argument("old", metavar="RUN", shell_complete=complete_run)
@click.argument("new", metavar="RUN", shell_complete=complete_run)
@click.option("--calls", "every_call", is_flag=True, help="List every call that differs.")
@json_option
@click.pass_obj
def command(context: Context, old: str, new: str, every_call: bool, as_json: bool) -> None:
    """Compare two runs: script, args, calls, results, edits, tokens, cost and time.

    It exits with 1 if they differ in anything but tokens, cost, time, backend or model.

    \b
      flowtape diff wf_3f9 last
    """
    report = diff(open_priced(context, old), open_priced(context, new))
    if as_json:
        show_json(report)
    else:
        show("\n".join(map(inline, _lines(report, None if every_call else MOST_LISTED))))
    sys.exit(0 if report.identical else 1)


def _lines(report: Diff, most: int | None) -> Iterator[str]:
    old, new, delta = report.old, report.new, report.delta
    yield f"{'no difference' if report.identical else 'different'}: {old.run_id} → {new.run_id}"
    if report.script:
        yield "script:"
        yield from (f"  {line}" for line in report.script.split("\n"))
    if report.args:
        yield f"args: {one_line(report.args, 300)}"
    yield from _calls(report.calls, most)
    if report.files:
        more = f" and {len(report.files) - most:,} more" if most and report.files[most:] else ""
        yield f"files edited differently: {', '.join(report.files[:most])}{more}"
    if unchecked := [side.run_id for side in (old, new) if not side.files_checked]:
        yield f"{NOT_CHECKED}: {', '.join(dict.fromkeys(unchecked))}"
    for name, change in (("result", report.result), ("ending", report.ending)):
        if change:
            yield f"{name}: {one_line(change, 300)}"
    if _answerer(old) != _answerer(new):
        yield f"answered by: {_answerer(old)} → {_answerer(new)}"
    both_whole = old.usage.complete and new.usage.complete
    tokens = f" ({delta.input_tokens + delta.output_tokens:+,})" if both_whole else ""
    yield f"tokens: {figures.tokens(old.usage)} → {figures.tokens(new.usage)}{tokens}"
    dollars = f" ({delta.cost_usd:+,.4f})" if both_whole and delta.cost_usd is not None else ""
    yield f"cost: {figures.cost(old.usage)} → {figures.cost(new.usage)}{dollars}"
    times = f"{figures.duration(old.seconds)} → {figures.duration(new.seconds)}"
    yield f"time: {times} ({delta.seconds:+.1f}s)"


def _answerer(side: Side) -> str:
    return one_line(", ".join(sorted(each.name for each in side.answered_by)) or "nothing", 200)


def _calls(calls: Calls, most: int | None) -> Iterator[str]:
    kinds = {"changed": calls.changed, "added": calls.added, "removed": calls.removed}
    counts = (f", {len(changes):,} {kind}" for kind, changes in kinds.items() if changes)
    yield f"calls: {calls.same:,} same{''.join(counts)}"
    for mark, (kind, changes) in zip("~+-", kinds.items(), strict=True):
        yield from (f"  {mark} {_call(change)}" for change in changes[:most])
        if most and len(changes) > most:
            yield f"  and {len(changes) - most:,} more {kind}; --calls lists them"


def _call(change: CallChange) -> str:
    numbers = "→".join(str(each) for each in dict.fromkeys((change.old, change.new)) if each)
    result = change.result and f"result: {change.result}"
    details = filter(None, (change.asked, change.files, result))
    return f"{numbers} [{one_line(change.label, 40)}] {one_line('; '.join(details), 400)}".rstrip()
