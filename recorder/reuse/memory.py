"""Works out what the reuse rule may draw on, from the journal alone: there is no other state."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter

from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Attempt, Call, CallRef, Run
from flowtape._recorder.reuse.races import beaten_calls, has_races, timers_that_beat
from flowtape._recorder.reuse.rule import Memory, Name, NoResult, Record, Want, named
from flowtape._recorder.reuse.writes import Write
from flowtape._recorder.settings import DRY, EXEC


def wants_in(commands: Iterable[object]) -> Iterator[Want]:
    for command in commands:
        if type(command) is ev.CallMade:
            yield Want("call", command.call, command.after, command.key)
        elif type(command) is ev.TimerSet:
            yield Want("timer", command.timer, command.after, f"timer:{command.ms}")
        elif type(command) is ev.ChildAsked:
            yield Want(
                "child", command.child, command.after, f"child:{command.name or command.path}"
            )


def remember(run: Run) -> Memory:
    """Return what a run's latest attempt, which is just starting, inherits."""
    *earlier, current = run.attempts
    memory = Memory()
    # To a real attempt, a dry one never happened.
    counted = [*(each for each in earlier if current.dry or not each.dry), current]
    last: Attempt | None = None
    for attempt in counted:
        rerun = set(attempt.started.restarts)
        if attempt.started.discards:
            rerun |= (discarded := _origins(counted, set(attempt.started.discards)))
            _discard(memory, discarded)
        if rerun and last:
            keys = {call.made.key for each in counted for call in each.calls if call.ref in rerun}
            _forget_timers(memory, timers_that_beat(last, keys))
        if attempt is not current and _did_new_work(attempt):
            _add_attempt(memory, last := attempt)
    if last and has_races(run, last) and (beaten := beaten_calls(last)):
        wants = named(wants_in(last.commands))
        names = {want.number: name for name, want in wants if want.kind == "call"}
        memory.beaten = {timer: {names[call] for call in calls} for timer, calls in beaten.items()}
    return memory


def write_of(call: Call) -> Write | None:
    """Return a Write if the live call that gave this call's result may have changed files."""
    origin = call.origin or call
    return Write(call.ref, origin.answer_index or 0) if origin.wrote else None


def _origins(attempts: list[Attempt], deliveries: set[int]) -> set[CallRef]:
    """Return the live calls whose results came under these delivery numbers."""
    return {
        CallRef(attempt.number, event.call)
        for attempt in attempts
        for event in attempt.deliveries
        if event.delivery in deliveries and type(event) is ev.Answered
    }


def _did_new_work(attempt: Attempt) -> bool:
    """An attempt that was stopped while it only repeated old deliveries is left out of account."""
    if attempt.deliveries and attempt.deliveries[-1].delivery > attempt.inherited_deliveries:
        return True
    return any(call.tries for call in attempt.calls)


def _discard(memory: Memory, origins: set[CallRef]) -> None:
    for name, record in memory.named.items():
        if isinstance(record, Record) and record.origin in origins:
            memory.named[name] = NoResult.FAILED
    memory.nameless = [record for record in memory.nameless if record.origin not in origins]
    memory.dropped = [record for record in memory.dropped if record.origin not in origins]


def _forget_timers(memory: Memory, deliveries: set[int]) -> None:
    for name, record in memory.named.items():
        if isinstance(record, Record) and record.delivery in deliveries:
            memory.named[name] = NoResult.UNFINISHED


def _add_attempt(memory: Memory, attempt: Attempt) -> None:
    """Add an attempt's results to the memory.

    Older results that it did not use lose their names (rule 3). If it may have changed files,
    those of them that could see files are dropped (rule 7).
    """
    reached = dict(_outcomes(attempt, memory))
    claimed = {record.origin for record in reached.values() if isinstance(record, Record)}
    old = [*memory.named.values(), *memory.nameless]
    # Unused timers and children, which have no origin, are forgotten: they cost nothing to redo.
    left = [r for r in old if isinstance(r, Record) and r.origin and r.origin not in claimed]
    wrote = bool(left) and any(call.wrote for call in attempt.calls if call.tries)
    memory.named = reached
    memory.nameless = [record for record in left if record.sealed or not wrote]
    memory.dropped = [record for record in memory.dropped if record.origin not in claimed]
    memory.dropped += [record for record in left if wrote and not record.sealed]


def _outcomes(attempt: Attempt, memory: Memory) -> Iterator[tuple[Name, Record | NoResult]]:
    fired = {e.timer: e.delivery for e in attempt.deliveries if type(e) is ev.TimerFired}
    loaded = {e.child: e.delivery for e in attempt.deliveries if type(e) is ev.ChildLoaded}
    wakers = {command.after for command in attempt.commands} if fired else set()
    names = dict(named(wants_in(attempt.commands)))
    abandoned = _abandoned(attempt, names) if fired else {}
    for name, want in names.items():
        if want.kind == "call":
            call = attempt.calls[want.number - 1]
            yield name, _outcome(call, memory.named.get(name))
        elif (delivery := (fired if want.kind == "timer" else loaded).get(want.number)) is None:
            yield name, NoResult.UNFINISHED if want.kind == "timer" else NoResult.UNSTARTED
        elif want.kind == "child":
            yield name, Record(want.key, delivery)
        else:
            abandoned_calls = abandoned.get(want.after, frozenset())
            yield (
                name,
                Record(
                    want.key,
                    delivery,
                    woke_nothing=delivery not in wakers,
                    abandoned_calls=abandoned_calls,
                ),
            )


def _abandoned(attempt: Attempt, names: dict[Name, Want]) -> dict[int, frozenset[Name]]:
    """Return the calls that the script ended without, by the delivery that woke them."""
    calls = (name for name, want in names.items() if want.kind == "call")
    left = (n for n in calls if attempt.outcome and not attempt.calls[names[n].number - 1].answer)
    return {after: frozenset(group) for after, group in groupby(left, itemgetter(0))}


def _outcome(call: Call, before: Record | NoResult | None) -> Record | NoResult:
    if call.answer is None:
        if call.tries:
            return NoResult.UNFINISHED
        return before if isinstance(before, NoResult) else NoResult.UNSTARTED
    if call.error:
        return NoResult.FAILED
    origin = call.origin or call
    # Claude Code lets a model answer in the person's place, and that is no approval.
    if call.asks_a_person and not (origin.order or any(each.dry for each in origin.tries)):
        return NoResult.UNSTARTED
    # Nor is a model's account of a command that command's result.
    if call.is_command and not any(each.started.backend in (EXEC, DRY) for each in origin.tries):
        return NoResult.UNSTARTED
    return Record(
        call.made.key,
        call.answer.delivery,
        called=origin.made_index,
        sealed=origin.sealed,
        write=write_of(origin),
        origin=origin.ref,
        by_a_person=call.asks_a_person,
        weight=origin.weight,
    )
