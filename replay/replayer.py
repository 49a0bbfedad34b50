"""Replays one attempt: its deliveries in their recorded order, and every command compared.

It needs no backend, network, credential or script file, and it writes nothing. An edited script
may change what it does between calls. It stops at the first call that it asks differently,
because the recording has no answer to that. Its child workflows are those on the disk now.
"""

from collections.abc import Callable, Iterable
from itertools import takewhile
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from flowtape._recorder.context import Context
from flowtape._recorder.errors import ScriptError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Attempt, Run
from flowtape._recorder.script import protocol
from flowtape._recorder.script.children import MissingChild, failure_of
from flowtape._recorder.script.drive import drive
from flowtape._recorder.script.host import DEATHS, Host
from flowtape._recorder.script.source import Script, recorded_script
from flowtape._replay.batches import next_deliveries
from flowtape._replay.compare.divergence import (
    QUOTE_LENGTH,
    Divergence,
    DivergenceReporter,
    answer_key,
    awaits_delivery,
    replay_key,
)

BATCH = 2048
CUT_SHORT = (
    "The recording stops before the script's end, so it cannot vouch for the rest of the script."
    " Supply a whole copy, or finish the run with `flowtape resume`."
)

FindChild = Callable[[ev.ChildAsked], Script]
# Compares an attempt with what a script issued, for a recorder that did not journal every command.
Comparison = Callable[[Attempt, list[ev.Command], DivergenceReporter], Divergence | None]


class Replay(Struct, frozen=True, kw_only=True):
    """`identical` is None if the recording lacks something, and `unverifiable` then says what."""

    run_id: str
    attempt: int | None = None
    identical: bool | None
    result: Any = None
    # Whether the script got as far as returning `result`, and the error if it threw instead.
    returned: bool = False
    error: str | None = None
    calls: int = 0
    divergence: Divergence | None = None
    unverifiable: str | None = None


async def replay(
    run: Run,
    context: Context,
    script: Script | None = None,
    number: int | None = None,
    find_child: FindChild | None = None,
) -> Replay:
    """Replay the latest attempt, or another, with its own script and children or edited ones."""
    if not run.attempts:
        lack = "The journal ends before its first attempt. Supply a whole copy of it."
        return Replay(run_id=run.id, identical=None, unverifiable=lack)
    attempt = run.attempt(number)
    if attempt.imported:
        return await _replay_imported(run, attempt, script, context, find_child)
    chosen = script or recorded_script(attempt.started.script, run.sources)
    answers = await _play(run, attempt, chosen, find_child)
    if answers.missing_child:
        return _report(run, attempt, None, None, answers.missing_child)
    divergence = answers.divergence()
    is_unchecked = script and not (divergence or attempt.outcome)
    return _report(run, attempt, answers.outcome, divergence, CUT_SHORT if is_unchecked else None)


async def _replay_imported(
    run: Run,
    attempt: Attempt,
    script: Script | None,
    context: Context,
    find_child: FindChild | None,
) -> Replay:
    from flowtape._replay.claude import replay_check

    if replay_check.cannot_start(run, attempt, script):
        return _report(run, attempt, None, None, " ".join(replay_check.omissions_of(attempt)))
    chosen = script or recorded_script(attempt.started.script, run.sources)
    run, read_again = await replay_check.with_script(run, attempt, chosen, context)
    answers = await _play(run, read_again, chosen, find_child)
    difference = answers.divergence(replay_check.last_difference)
    judged = replay_check.judge(read_again, difference, own_script=script is None)
    # A script that came to its end on the recorded calls leaves nothing unchecked but its result.
    if script and not (any(judged) or read_again.outcome or answers.outcome):
        judged = None, CUT_SHORT
    report = _report(run, read_again, answers.outcome, *judged)
    return replace(report, attempt=attempt.number)


async def _play(
    run: Run, attempt: Attempt, script: Script, find_child: FindChild | None
) -> "RecordedAnswers":
    answers = RecordedAnswers(run, attempt, script, find_child)
    async with Host(script, attempt.started.settings) as host:
        await drive(host, protocol.start(attempt), answers)
    return answers


def _report(
    run: Run,
    attempt: Attempt,
    outcome: ev.Returned | ev.Threw | None,
    divergence: Divergence | None,
    unverifiable: str | None = None,
) -> Replay:
    # What a script returns on answers that may not fit is no result of the run's.
    outcome = None if unverifiable else outcome
    return Replay(
        run_id=run.id,
        attempt=attempt.number,
        identical=None if unverifiable else divergence is None,
        result=ev.present(outcome.value) if isinstance(outcome, ev.Returned) else None,
        returned=isinstance(outcome, ev.Returned),
        error=outcome.error.message if isinstance(outcome, ev.Threw) else None,
        calls=len(attempt.calls),
        divergence=divergence,
        unverifiable=unverifiable,
    )


class RecordedAnswers:
    """Answers a script from a recorded attempt, and notes how the script differs from it."""

    def __init__(
        self, run: Run, attempt: Attempt, script: Script, find_child: FindChild | None
    ) -> None:
        self._run, self._attempt = run, attempt
        self._find_child = find_child
        self._asked: dict[int, ev.ChildAsked] = {}
        self.missing_child: str | None = None
        self._schemas = dict(run.schemas)
        self._divergences = DivergenceReporter(run, attempt, script, self._schemas)
        self._questions = filter(awaits_delivery, attempt.commands)
        self._issued: list[ev.Command] = []
        self._delivered = 0
        self._unanswerable: Divergence | None = None
        self.outcome: ev.Returned | ev.Threw | None = None

        recorded = attempt.outcome
        self._died = _is_death(recorded)
        paused = attempt.ended is not None and attempt.ended.status == "paused"
        # A process that is stopped may not have journalled the script's last commands.
        self._cut_short = self._died or not (recorded or paused)

    def take_part(self, commands: list[protocol.Output]) -> None:
        for command in () if self._unanswerable else commands:
            if isinstance(command, ev.SchemaStored):
                self._schemas[command.id] = command.schema
            elif not self._follows(command):
                return

    async def exchange(self, commands: list[protocol.Output]) -> Iterable[protocol.Input] | None:
        self.take_part(commands)
        if self.outcome or self._unanswerable:
            return None
        # If the recorded host died, send one input a step: a step's commands die with its host.
        batch = next_deliveries(self._attempt, self._delivered, 1 if self._died else BATCH)
        if self._find_child:
            # A file is loaded only once the script itself has asked for it.
            batch[1:] = takewhile(lambda event: not isinstance(event, ev.ChildLoaded), batch[1:])
        self._delivered += len(batch)
        return map(self._input, batch) if batch else None

    def _input(self, event: ev.Delivery) -> protocol.Input:
        if isinstance(event, ev.ChildLoaded) and self._find_child and event.child in self._asked:
            asked = self._asked[event.child]
            try:
                self._divergences.children[event.child] = script = self._find_child(asked)
                return protocol.load(script, event.child, event.delivery)
            except MissingChild:
                # The copy of an imported run's child may be the only one.
                if event.script and not self._attempt.imported:
                    self.missing_child = (
                        f"The child workflow {asked.name or asked.path!r} is not here. Run this in"
                        " its project, or without --script to use the recorded source."
                    )
            except ScriptError as error:
                if event.script:
                    message = failure_of(asked, error).message
                    return protocol.Load(delivery=event.delivery, child=event.child, error=message)
        return protocol.input_for(event, self._attempt, self._run)

    def divergence(self, compare_rest: Comparison | None = None) -> Divergence | None:
        """Return the difference that matters most: in a call, the result, or anything else."""
        if self._unanswerable:
            return self._unanswerable
        last = self._issued[-1] if self.outcome else None
        # How many of its last commands a host sends before it dies is a matter of chance.
        fatal = last.after if last and self._died and _is_death(last) else None
        if missing := next((each for each in self._questions if each.after != fatal), None):
            return self._divergences.describe(missing, last)
        if compare_rest:
            return compare_rest(self._attempt, self._issued, self._divergences)
        recorded, issued = self._attempt.commands, self._issued
        if (outcome := self._attempt.outcome) and (
            not last or replay_key(last) != replay_key(outcome)
        ):
            return self._divergences.describe(outcome, last)
        if self._died:
            recorded = recorded[:-1]
            while len(recorded) >= len(issued) > 0 and recorded[-1].after == fatal:
                recorded.pop()
        for index in range(len(recorded) if self._cut_short else max(len(recorded), len(issued))):
            was, came = _at(recorded, index), _at(issued, index)
            if not (was and came) or (was.after, replay_key(was)) != (came.after, replay_key(came)):
                return self._divergences.describe(was, came)
        return None

    def _follows(self, command: ev.Command) -> bool:
        self._issued.append(command)
        if isinstance(command, ev.Returned | ev.Threw):
            self.outcome = command
        elif awaits_delivery(command):
            if isinstance(command, ev.ChildAsked):
                self._asked[command.child] = command
            recorded = next(self._questions, None)
            if answer_key(recorded) != answer_key(command) if recorded else not self._cut_short:
                self._unanswerable = self._divergences.describe(recorded, command)
            elif isinstance(command, ev.CallMade):
                self._drop_prompt(command, recorded)
        return self._unanswerable is None

    def _drop_prompt(self, call: ev.CallMade, recorded: ev.Command | None) -> None:
        """Its prompt is the recorded one, which may be on disk. Past the end, none is compared."""
        if isinstance(recorded, ev.CallMade):
            call.prompt = recorded.prompt
        elif len(self._issued) > len(self._attempt.commands):
            call.prompt = call.prompt[:QUOTE_LENGTH]


def _is_death(command: ev.Command | None) -> bool:
    return isinstance(command, ev.Threw) and command.error.kind in DEATHS


def _at(commands: list[ev.Command], index: int) -> ev.Command | None:
    return commands[index] if index < len(commands) else None
