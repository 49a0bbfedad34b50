"""Where an attempt's time went: its critical path, and the barriers at which results waited.

Each call, timer and child names the delivery that woke it. The figures follow from that:

Critical path
    The chain of calls, each woken by the one before, that the attempt's end waited for. Without an
    end, it leads to the unfinished call that has run longest.
Barrier
    Work that one delivery started together, and all that it led to, is in, and the last result
    wakes further calls. The results that woke nothing have *waited* until then. A reused result
    took no time, so it neither waits nor is waited for.
Held
    How much sooner a barrier would have opened, had no result taken longer than is usual there. A
    result takes the running time of the calls that led to it, so a queue makes no straggler.
Stragglers
    The calls that were still out when half of that time had passed. *The* straggler came last.
Lost at barriers
    The time in which a barrier on the critical path was held.

The journal does not say which results a script used. So the slowest item of a pipeline, going on to
its next stage, has the shape of a barrier. It is none if other items made that call before it.

Everything here is pure. Times are microseconds.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from statistics import median_high, median_low

from msgspec import Struct

from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Attempt, Call


class Barrier(Struct, frozen=True, kw_only=True):
    # The call that came last; None if it was a timer or a child's script.
    straggler: int | None
    stragglers: list[int]
    opened_at: int
    waiting: list[int]
    # The waits of those calls' results, added up.
    waited: int
    held: int
    critical: bool


class Analysis(Struct, frozen=True, kw_only=True):
    critical_path: list[int] = []
    # How long those calls ran, and how long they queued first.
    critical_running: int = 0
    critical_queued: int = 0
    barriers: list[Barrier] = []
    lost_at_barriers: int = 0


class _Step(Struct, gc=False):
    """Something that the script waited for."""

    after: int
    # None while it has not come.
    delivery: int | None
    at: int
    # Where the script asked for it. The items of a pipeline's stage have this in common.
    place: Hashable
    call: Call | None = None
    queued: int = 0
    running: int = 0
    # The number of steps, and their running time, from the script's start to the end of this one.
    depth: int = 0
    took: int = 0

    @property
    def reused(self) -> bool:
        return self.call is not None and self.call.state == "reused"


class _Fork(Struct, gc=False):
    """Work that one delivery started together."""

    parent: _Fork | None
    # Its branches that have not ended. A fork within it counts as one.
    out: int
    # `took` of the step that started it.
    took: int = 0
    # The results that woke nothing, and their depths.
    idle: list[_Step] = []
    depths: set[int] = set()
    # The places that its branches went on to.
    reached: set[Hashable] = set()

    def goes_on(self, step: _Step, places: set[Hashable]) -> bool:
        """Whether a step that wakes work at these places is a branch that follows the others."""
        # All calls have one place if a helper makes them. Then only the depth tells the stage.
        return not places.isdisjoint(self.reached) and self.depths != {step.depth}


def analyse(attempt: Attempt | None, now: int | None = None) -> Analysis:
    """Work out the figures. Give `now` for a live attempt, whose calls have run until then."""
    if attempt is None:
        return Analysis()
    steps = list(_steps(attempt, max(now or 0, attempt.last_at)))
    path = _critical_path(attempt, steps)
    barriers = list(_barriers(steps, {step.delivery for step in path}))
    return Analysis(
        critical_path=[step.call.number for step in path if step.call],
        critical_running=sum(step.running for step in path if step.call),
        critical_queued=sum(step.queued for step in path),
        barriers=barriers,
        lost_at_barriers=_covered([each for each in barriers if each.critical]),
    )


def _steps(attempt: Attempt, now: int) -> Iterator[_Step]:
    """Yield what was delivered, in that order, and then the calls that were not."""
    timers = {each.timer: each for each in attempt.commands if type(each) is ev.TimerSet}
    children = {each.child: each for each in attempt.commands if type(each) is ev.ChildAsked}
    for event in attempt.deliveries:
        if isinstance(event, ev.Answered | ev.Reused):
            yield _call_step(attempt, attempt.calls[event.call - 1], now)
        elif isinstance(event, ev.TimerFired) and (timer := timers.get(event.timer)):
            slept = max(0, event.at - timer.at)
            yield _Step(timer.after, event.delivery, event.at, "timer", running=slept)
        elif isinstance(event, ev.ChildLoaded) and (child := children.get(event.child)):
            yield _Step(child.after, event.delivery, event.at, (child.name, child.path))
    for call in attempt.calls:
        if call.answer is None:
            yield _call_step(attempt, call, now)


def _call_step(attempt: Attempt, call: Call, now: int) -> _Step:
    made, ended = call.made, call.ended_at or now
    script = attempt.children.get(made.child or 0, attempt.started.script)
    # A phase that the script does not declare may be named after an item, not after a stage.
    phase = made.phase if made.phase in script.phases or not made.line else None
    place = script.source, made.line, phase
    step = _Step(made.after, call.answer.delivery if call.answer else None, ended, place, call)
    if not step.reused:
        started = call.started_at or ended
        step.queued, step.running = max(0, started - made.at), max(0, ended - started)
    return step


def _critical_path(attempt: Attempt, steps: list[_Step]) -> list[_Step]:
    delivered = {step.delivery: step for step in steps if step.delivery is not None}
    if attempt.outcome:
        step = delivered.pop(attempt.outcome.after, None)
    elif unfinished := [step for step in steps if step.delivery is None]:
        step = max(unfinished, key=lambda each: (each.running, each.queued))
    else:
        step = delivered.popitem()[1] if delivered else None
    path = []
    while step:
        path.append(step)
        # Popped, so that a journal whose deliveries wake each other in a ring still ends.
        step = delivered.pop(step.after, None)
    return path[::-1]


def _woken(steps: list[_Step]) -> dict[int, list[_Step]]:
    """Return the work that each delivery woke. A timer or a child that led to no call is none."""
    woken: defaultdict[int, list[_Step]] = defaultdict(list)
    for step in reversed(steps):
        if step.call or step.delivery in woken:
            woken[step.after].append(step)
    return dict(woken)


def _barriers(steps: list[_Step], critical: set[int | None]) -> Iterator[Barrier]:
    woken = _woken(steps)
    # It waits for more branches than there are, so that it never opens.
    outermost = _Fork(None, out=2 * len(steps) + 1)
    start = _Step(ev.START, ev.START, 0, None)
    wakers = {ev.START: (start, _Fork(outermost, len(woken.get(ev.START, ()))))}
    for step in steps:
        if step.delivery is None or step.after not in wakers:
            continue
        work = woken.get(step.delivery, [])
        if not (work or step.call):
            continue
        waker, fork = wakers[step.after]
        step.depth, step.took = waker.depth + 1, waker.took + step.running
        places = {each.place for each in work}
        fork.out -= 1
        idle: list[_Step] = []
        began = fork.took
        while not fork.out and fork.parent and not fork.goes_on(step, places):
            idle += fork.idle
            began = fork.took
            fork.parent.reached |= fork.reached
            fork = fork.parent
            fork.out -= 1
        if not work:
            # Nothing follows yet, so these results wait on for the fork around theirs.
            fork.idle += (*idle, step)
            fork.depths.add(step.depth)
            continue
        if (waiting := [each for each in idle if not each.reused]) and not step.reused:
            yield _barrier(waiting, step, began, step.delivery in critical)
        fork.out += 1
        fork.reached |= places
        wakers[step.delivery] = step, _Fork(fork, len(work), step.took) if work[1:] else fork


def _barrier(waiting: list[_Step], last: _Step, began: int, critical: bool) -> Barrier:
    results = [*waiting, last]
    usual = began + _usual([each.took - began for each in results])
    held = max(0, last.at - max(each.at - max(0, each.took - usual) for each in results))
    return Barrier(
        straggler=last.call.number if last.call else None,
        stragglers=sorted(
            each.call.number for each in results if each.call and each.at > last.at - held / 2
        ),
        opened_at=last.at,
        waiting=[each.call.number for each in waiting if each.call],
        waited=sum(max(0, last.at - each.at) for each in waiting),
        held=held,
        critical=critical,
    )


def _usual(times: list[int]) -> int:
    """Return the median, less those within a tenth of the longest, unless nearly all are."""
    slow = 0.9 * max(times)
    faster = [time for time in times if time < slow]
    return median_high(faster) if 3 * len(faster) >= len(times) else median_low(times)


def _covered(barriers: list[Barrier]) -> int:
    """Return the time in which at least one of them was held. They come in order of opening."""
    total, earliest = 0, 2**63
    for barrier in reversed(barriers):
        began = barrier.opened_at - barrier.held
        total += max(0, min(barrier.opened_at, earliest) - began)
        earliest = min(earliest, began)
    return total
