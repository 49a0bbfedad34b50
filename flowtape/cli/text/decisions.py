"""Why each call was reused or runs live, as `resume --plan` and `audit` print it."""

from collections.abc import Iterator

from flowtape._exporters import figures
from flowtape._recorder.journal.model import Run, Tally
from flowtape._replay.audit.reasons import Decision
from flowtape.cli.text.terminal import inline, one_line
from flowtape.operations.running.plan import Plan

LABEL_WIDTH = 32
KEY_WIDTH = 11


def decision_lines(decisions: list[Decision], most: int | None = None) -> Iterator[str]:
    """Yield a line for each call."""
    shown = decisions[:most]
    labels = [one_line(each.label, LABEL_WIDTH) for each in shown]
    width = max(map(len, labels), default=0)
    digits = len(str(shown[-1].call)) if shown else 0
    for each, label in zip(shown, labels, strict=True):
        why = " ".join(each.why.split())
        key = one_line(each.key[:KEY_WIDTH])
        yield f"  {each.call:>{digits}}  {label:<{width}}  {key}  {each.decision:<7} {why}"
    if len(decisions) > len(shown):
        yield f"  and {len(decisions) - len(shown):,} more"


def plan_text(plan: Plan, run: Run) -> str:
    reused, live = plan.calls["reused"], plan.calls["live"]
    saved = Tally.of(call.origin.usage for call in run.latest.calls if call.origin)
    lines = [
        f"plan for {plan.run_id}, attempt {plan.attempt}: {reused:,} reused, {live:,} live",
        *decision_lines(plan.decisions),
        *plan.notices,
        *([f"Reuse saves {figures.spending(saved)}."] if saved.tokens else []),
        *_earlier_cost(plan),
        f"{_outlook(plan)} Nothing was spent or written.",
    ]
    return "\n".join(map(inline, lines))


def _earlier_cost(plan: Plan) -> Iterator[str]:
    if last := plan.last_time:
        which = f"{last.calls:,} of the {plan.calls['live']:,} live calls"
        if last.calls == plan.calls["live"]:
            which = f"the live call{'s' * (last.calls > 1)}"
        yield f"Last time, {which} used {figures.spending(last.usage)}."


def _outlook(plan: Plan) -> str:
    if plan.error is not None:
        return f"The script would fail: {one_line(plan.error, 200)}"
    if not plan.more_may_follow:
        return "The script would return without a live call."
    return f"More calls may follow {'the live ones' if plan.calls['live'] else 'a timer'}."
