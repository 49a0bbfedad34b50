"""Why each call was reused or runs live, as `resume --plan` and `audit` print it."""

from collections.abc import Iterator

from flowtape._recorder.journal.model import Call, Run, Tally
from flowtape._replay.audit.reasons import Decision
from flowtape.cli.text import figures
from flowtape.cli.text.terminal import inline, one_line
from flowtape.operations.plan import Plan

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
        *_earlier_cost(plan, run),
        f"{_outlook(plan)} Nothing was spent or written.",
    ]
    return "\n".join(map(inline, lines))


def _earlier_cost(plan: Plan, run: Run) -> Iterator[str]:
    """The best guide to what the live calls will cost is what they cost when they last finished."""
    finished = (call for each in run.attempts[:-1] for call in each.calls if call.answer)
    by_key = {call.made.key: call for call in finished}
    earlier: list[Call] = []
    for each in plan.decisions:
        is_edited = each.reason in ("prompt-changed", "option-changed")
        call = run.call(each.cause) if is_edited and each.cause else by_key.get(each.key)
        if each.decision == "live" and call and call.answer:
            earlier.append(call.origin or call)
    spent = Tally.of(call.usage for call in earlier)
    if spent.tokens:
        which = f"{len(earlier):,} of the {plan.calls['live']:,} live calls"
        if len(earlier) == plan.calls["live"]:
            which = f"the live call{'s' * (len(earlier) > 1)}"
        yield f"Last time, {which} used {figures.spending(spent)}."


def _outlook(plan: Plan) -> str:
    if plan.error is not None:
        return f"The script would fail: {one_line(plan.error, 200)}"
    if not plan.more_may_follow:
        return "The script would return without a live call."
    return f"More calls may follow {'the live ones' if plan.calls['live'] else 'a timer'}."
