import sys
from collections.abc import Iterator
from itertools import groupby

import click

from flowtape._exporters import figures
from flowtape._recorder.context import Context
from flowtape._recorder.journal.model import Run, Tally
from flowtape._recorder.journal.views.summary import count_calls
from flowtape._recorder.text import clip, count
from flowtape._replay.audit.problems import MOST_NAMED
from flowtape._replay.audit.report import Audit
from flowtape._replay.audit.waste import Waste
from flowtape.cli.options import json_option, run_argument
from flowtape.cli.text.decisions import decision_lines
from flowtape.cli.text.terminal import inline, one_line, show, show_json
from flowtape.operations import lookup
from flowtape.operations.reports.audit import audit_with_prices

MOST_EXPLAINED = 10


@click.command("audit")
@run_argument
@click.option("--head", metavar="HASH", help="Fail unless the journal ends in this hash.")
@click.option("--calls", "every_call", is_flag=True, help="List every call of every attempt.")
@json_option
@click.pass_obj
def command(context: Context, run: str, head: str | None, every_call: bool, as_json: bool) -> None:
    """Check a run's hash chain and keys, and say why each call was reused or ran live.

    It also lists wasted money, largest first. It exits with 1 if the record cannot be trusted.
    Waste and warnings, such as work that was paid for twice, leave the exit code at 0.

    \b
      flowtape audit last
      flowtape audit wf_3f9 --head "$(cat head.txt)"
    """
    recording = lookup.open_run(context, run, damaged=True)
    report = audit_with_prices(context, recording, head)
    if as_json:
        show_json(report)
    else:
        show("\n".join(map(inline, _lines(report, recording.run, every_call))))
    sys.exit(0 if report.ok else 1)


def _lines(report: Audit, run: Run, every_call: bool) -> Iterator[str]:
    broken = any(finding.code == "broken-chain" for finding in report.findings)
    status = "" if broken else f" ({report.status})"
    yield f"{'ok' if report.ok else 'not ok'}: {one_line(report.name)} {report.run_id}{status}"
    chain = f"chain: {count(report.events, 'event')}"
    yield f"{chain} read, then damage" if broken else f"{chain}, head {report.head}"
    keys = report.keys
    schemes = f" ({', '.join(keys.schemes)})" if keys.schemes else ""
    yield f"keys: {keys.matched:,} of {keys.checked:,} match{schemes}"
    by_attempt = {n: list(calls) for n, calls in groupby(report.calls, lambda each: each.attempt)}
    for attempt in run.attempts:
        dry = " (dry)" if attempt.dry else ""
        yield f"attempt {attempt.number}{dry}: {figures.calls(count_calls(attempt))}"
        decisions = by_attempt.get(attempt.number, [])
        if every_call:
            yield from decision_lines(decisions)
        elif attempt.number > 1:
            live = [each for each in decisions if each.decision == "live"]
            yield from decision_lines(live, MOST_EXPLAINED)
    for finding in report.findings:
        yield f"{finding.severity} {one_line(finding.code)}: {' '.join(finding.message.split())}"
    for each in report.waste:
        yield _waste_line(each, run)


def _waste_line(waste: Waste, run: Run) -> str:
    amount = count(waste.tokens, "token")
    if waste.cost_usd is not None:
        amount = figures.cost(Tally(priced_usd=waste.cost_usd))
    named = [
        f"call {ref.call} ({clip(one_line(run.call(ref).label), 40)})"
        + (f" of attempt {ref.attempt}" if run.attempts[1:] else "")
        for ref in waste.calls[:MOST_NAMED]
    ]
    more = f", and {len(waste.calls) - MOST_NAMED:,} more" if waste.calls[MOST_NAMED:] else ""
    return f"waste {waste.code}, {amount}: {waste.message} See {', '.join(named)}{more}."
