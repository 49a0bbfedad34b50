"""What a resume would reuse and what it would run. Nothing is spent or written."""

from typing import Any

from msgspec import Struct

from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Call, Run, Tally
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.views.summary import Totals
from flowtape._replay.audit.reasons import Decision, explain_plan


class LastTime(Struct, frozen=True):
    """What those of the live calls that once finished used then: the best guide to their cost."""

    calls: int
    usage: Totals


class Plan(Struct, frozen=True, kw_only=True):
    """It reaches as far as the first live calls, since later ones depend on their results."""

    run_id: str
    attempt: int
    # total, live, reused and failed.
    calls: dict[str, int]
    more_may_follow: bool
    result: Any
    error: str | None
    notices: list[str]
    decisions: list[Decision]
    last_time: LastTime | None


def plan_of(planned: Recording) -> Plan:
    """Describe the latest attempt, which stopped where its first live calls would start."""
    attempt, decisions = planned.run.latest, explain_plan(planned.run)
    live = sum(each.decision == "live" for each in decisions)
    reused = sum(each.decision == "reused" for each in decisions)
    return Plan(
        run_id=planned.run.id,
        attempt=attempt.number,
        calls={"total": len(decisions), "live": live, "reused": reused, "failed": 0},
        more_may_follow=attempt.outcome is None,
        result=attempt.result,
        error=attempt.outcome.error.message if isinstance(attempt.outcome, ev.Threw) else None,
        notices=[notice.message for notice in attempt.notices],
        decisions=decisions,
        last_time=_last_time(planned.run, decisions),
    )


def _last_time(run: Run, decisions: list[Decision]) -> LastTime | None:
    finished = (call for each in run.attempts[:-1] for call in each.calls if call.answer)
    by_key = {call.made.key: call for call in finished}
    earlier: list[Call] = []
    for each in decisions:
        is_edited = each.reason in ("prompt-changed", "option-changed")
        call = run.call(each.cause) if is_edited and each.cause else by_key.get(each.key)
        if each.decision == "live" and call and call.answer:
            earlier.append(call.origin or call)
    spent = Tally.of(call.usage for call in earlier)
    return LastTime(len(earlier), Totals.of(spent)) if spent.tokens else None
