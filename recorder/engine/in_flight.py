"""The calls that earlier attempts left with workers, and that no call has re-attached to yet."""

from collections import defaultdict

from msgspec import Struct

from flowtape._recorder.journal.model import Call, Run


class PendingActivity(Struct):
    """An activity that may still be going, or whose answer the call's later tries build on."""

    activity: str
    began_at: int
    # How many of its requests the journal already has.
    requests: int = 0


class InFlight:
    def __init__(self, run: Run) -> None:
        # A fork's parent keeps its own, and a stranger's recording names no activity for us.
        own = (each for each in run.own_attempts[:-1] if each.number >= run.first_local_attempt)
        calls = [call for attempt in own for call in attempt.calls if call.tries]
        taken = {call.continued.ref for call in calls if call.continued}
        self._restarts = {ref for each in run.attempts for ref in each.started.restarts}
        self._by_key: defaultdict[str, list[Call]] = defaultdict(list)
        for call in reversed(calls):
            if not (call.answer or call.ref in taken) and pending_activities(call):
                self._by_key[call.made.key].append(call)
        for waiting in self._by_key.values():
            waiting.sort(key=lambda call: (-call.attempt, call.number))

    def has(self, call: Call) -> bool:
        return bool(self._by_key.get(call.made.key))

    def take(self, call: Call) -> Call | None:
        """Return the latest call with this one's key."""
        return self._by_key[call.made.key].pop(0) if self.has(call) else None

    def is_unwanted(self, earlier: Call) -> bool:
        stopped = earlier.order and earlier.order.action == "stop"
        return bool(stopped) or earlier.ref in self._restarts

    def take_rest(self) -> list[Call]:
        rest = [call for calls in self._by_key.values() for call in calls]
        self._by_key.clear()
        return rest


def pending_activities(call: Call) -> list[PendingActivity]:
    """Return a call's tries whose answers the schema rejected, and then the one cut off."""
    found: dict[str, PendingActivity] = {}
    for try_ in call.all_tries:
        if not (activity := try_.started.activity):
            continue
        found.setdefault(activity, PendingActivity(activity, try_.started.at)).requests += len(
            try_.requests
        )
        if try_.retried:
            found.clear()
        elif try_.failed and try_.failed.error.kind != "schema":
            del found[activity]
    return [*found.values()]
