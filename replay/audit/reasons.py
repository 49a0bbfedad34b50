"""Why each call was reused or ran live, worked out from the journal after the fact.

An audit and a plan both read their reasons here. What the journal shows is enough for most of them,
also in runs that another client recorded. Which writer made a result too old is the rule's own
decision, and is asked of the same `Writes` that the rule uses. What files did to a result is in the
journal, as the call's `check`.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Literal, cast

from msgspec import Struct

from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Attempt, Call, CallRef, CallState, Run
from flowtape._recorder.reuse.answers import kept_answers, questions_of
from flowtape._recorder.reuse.memory import write_of
from flowtape._recorder.reuse.writes import Writes
from flowtape._recorder.text import clip
from flowtape._replay.compare.changes import CallComparer
from flowtape._replay.compare.pairing import PairedCall, identity, pair, paired_calls

Reason = Literal[
    "reused",
    "cached",
    "new",
    "prompt-changed",
    "option-changed",
    "failed-before",
    "unfinished-before",
    "unstarted-before",
    "answer-kept",
    "dry-before",
    "denied-before",
    "rerun",
    "follows-writer",
    "file-changed",
    "edits-missing",
    "no-tools",
    "redone",
    "client-rerun",
    "stopped",
    "unmatched",
]


class Decision(Struct, kw_only=True, gc=False):
    """One call of one attempt. If it was not run, `reason` says why it was not reused."""

    attempt: int
    call: int
    label: str
    key: str
    decision: Literal["reused", "live", "not-run"]
    state: CallState
    reason: Reason
    why: str
    # The call that the reason is about: the result's origin, the call as it was, or the writer.
    cause: CallRef | None
    # An equal call had a result from an earlier attempt, which no other call was given.
    paid_twice: bool


Why = tuple[Reason, str, Call | None]


def explain(run: Run) -> Iterator[list[Decision]]:
    """Yield each attempt's decisions."""
    history = _History(run)
    for attempt in run.attempts:
        yield _Explainer(history, attempt, planned=False).decisions()
        if attempt is not run.latest:
            history.add(attempt)


def explain_plan(run: Run) -> list[Decision]:
    """Return the decisions of the latest attempt, whose waiting calls will run live."""
    history = _History(run)
    # A reused call names its origin, and needs no history.
    if not all(call.origin for call in run.latest.calls):
        for attempt in run.attempts[:-1]:
            _Explainer(history, attempt, planned=False).decisions()
            history.add(attempt)
    return _Explainer(history, run.latest, planned=True).decisions()


class _History:
    """What the attempts so far have left behind."""

    def __init__(self, run: Run) -> None:
        self.run, self.comparer = run, CallComparer(run, run)
        # By key and place in the journal, the live results that no later result has replaced.
        self.results: dict[str, dict[int, Call]] = defaultdict(dict)
        # By key, the calls that got no result when they were last made.
        self.misses: dict[str, list[Call]] = {}
        # For each of those, by place in the journal, the older result that it ran instead of using.
        self.passed_over: dict[int, int] = {}
        self.placeholders: dict[str, Call] = {}
        # The calls of the latest attempt, and those of earlier ones that it ended before making.
        self.pairs: list[PairedCall] = []
        # For a delivery number, the attempt that discarded its result.
        self.discarded: dict[int, int] = {}
        self.last_writer: Call | None = None

    def add(self, attempt: Attempt) -> None:
        misses: dict[str, list[Call]] = defaultdict(list)
        earlier: dict[str, Iterator[Call]] = {}
        for call in (each for each in attempt.calls if not each.origin):
            key = identity(call)
            if key not in earlier:
                earlier[key] = iter(self.misses.get(key, ()))
            before = next(earlier[key], None)
            if call.is_origin:
                self.results[key][call.made_index] = call
                if attempt.dry:
                    self.placeholders[key] = call
            else:
                # If it never left the queue, an earlier failure still explains it better.
                misses[key].append(call if call.live else before or call)
            if call.tries and call.wrote:
                self.last_writer = call
        for key, not_made_again in earlier.items():
            self.misses[key] = [*misses.get(key, ()), *not_made_again]

    def is_dry(self, call: Call) -> bool:
        return self.run.attempts[call.attempt - 1].dry


class _Explainer:
    """Explains one attempt."""

    def __init__(self, history: _History, attempt: Attempt, planned: bool) -> None:
        self._history, self._attempt = history, attempt
        # What a script has not waited for by its end is never started.
        self._will_run = planned and not attempt.outcome
        self._claimed = {call.origin.made_index for call in attempt.calls if call.origin}
        self._spare: dict[str, OrderedDict[int, Call]] = {}
        self._missed: dict[str, Iterator[Call]] = {}
        # For a call that followed a writer, the call that began the chain.
        self._roots: dict[int, Call] = {}
        self._first_live = next((call for call in attempt.calls if call.live), None)
        history.discarded |= dict.fromkeys(attempt.started.discards, attempt.number)

    @cached_property
    def _writes(self) -> Writes:
        writes, calls = Writes(), self._attempt.calls
        for event in self._attempt.deliveries:
            call = calls[event.call - 1] if isinstance(event, ev.Answered | ev.Reused) else None
            writes.note_delivery(event.delivery, write_of(call) if call else None)
        return writes

    @cached_property
    def _kept(self) -> dict[int, ev.OrderGiven]:
        """By call, the answers that people gave between attempts."""
        kept = kept_answers(self._history.run.attempts[: self._attempt.number])
        return {
            call.number: kept[name] for name, call in questions_of(self._attempt) if name in kept
        }

    def decisions(self) -> list[Decision]:
        history, attempt = self._history, self._attempt
        pairs = paired_calls(attempt)
        finished = isinstance(attempt.outcome, ev.Returned)
        # Pairing is slow, and is skipped for a latest attempt that reused every result.
        is_asked = attempt is not history.run.latest or not all(c.origin for c in attempt.calls)
        old = history.pairs if is_asked else []
        unpaired = pair(old, pairs, finished=finished) if old else []
        history.pairs = pairs if finished else pairs + unpaired
        return [self._decide(paired) for paired in pairs]

    def _decide(self, paired: PairedCall) -> Decision:
        call, check, result = paired.call, paired.call.check, None
        why: Why
        if origin := call.origin:
            words = f"result of call {origin.number} of attempt {origin.attempt}"
            kept = f", kept although {check.message}" if check and check.decision == "kept" else ""
            why = "reused", words + kept, origin
        elif cached := call.cached:
            why = "cached", f"result of call {cached.call} of {cached.run_id}", None
        elif call.attempt == 1:
            why = "new", "new", None
        else:
            miss = self._miss(paired)
            result = self._spare_result(paired, miss)
            why = self._why_live(paired, miss, result)
            if check and check.decision == "stale":
                # A result that no longer held was not there to be paid for twice.
                stale = self._history.run.call(check.result)
                why, result = (cast(Reason, check.reason), check.message, stale), None
        if call.attempt > 1 and call.tries and call.wrote:
            self._writes.note_live(call.ref)
        reason, words, cause = why
        runs = call.live or self._will_run
        return Decision(
            attempt=call.attempt,
            call=call.number,
            label=call.label,
            key=call.made.client_key or call.made.key,
            decision="reused" if call.state == "reused" else "live" if runs else "not-run",
            state=call.state,
            reason=reason,
            why=words,
            cause=cause.ref if cause else None,
            paid_twice=result is not None and self._was_paid(call, result),
        )

    def _was_paid(self, call: Call, result: Call) -> bool:
        was_refused = call.cancelled and call.cancelled.reason == "paused" and not call.usage.tokens
        runs = (call.live or self._will_run) and not was_refused
        return runs and self._attempt.dry == self._history.is_dry(result)

    def _miss(self, paired: PairedCall) -> Call | None:
        """Take an equal call that last got no result."""
        if not (misses := self._history.misses.get(paired.key)):
            return None
        if paired.key not in self._missed:
            self._missed[paired.key] = iter(misses)
        return next(self._missed[paired.key], None)

    def _spare_result(self, paired: PairedCall, miss: Call | None) -> Call | None:
        """Take an earlier result with this key that no call of this attempt was given."""
        history, dry, call = self._history, self._attempt.dry, paired.call
        if not (paired.key and (results := history.results.get(paired.key))):
            return None
        if paired.key not in self._spare:
            self._spare[paired.key] = OrderedDict(
                (index, result)
                for index, result in results.items()
                if index not in self._claimed and (dry or not history.is_dry(result))
            )
        spare, was = self._spare[paired.key], paired.partner and paired.partner.call
        if miss and miss.live:
            # Its last live run gave no result. Only the older result that it skipped then counts.
            result = spare.pop(history.passed_over.get(miss.made_index, 0), None)
        else:
            result = spare.pop((was.origin or was).made_index, None) if was else None
            result = result or (spare.popitem(last=False)[1] if spare else None)
        if result and not call.is_origin:
            history.passed_over[call.made_index] = result.made_index
        elif result and dry == history.is_dry(result):
            del results[result.made_index]
        return result

    def _why_live(self, paired: PairedCall, miss: Call | None, result: Call | None) -> Why:
        history = self._history
        if paired.call.asks_a_person and (given := self._kept.get(paired.call.number)):
            words = f"gets the answer that {given.by} gave after attempt {given.attempt}"
            return "answer-kept", words, history.run.call(CallRef(given.attempt, given.call or 0))
        if miss and miss.state == "waiting":
            what = "its answer no longer holds" if miss.order else "nobody answered"
            return "unfinished-before", f"was asked in attempt {miss.attempt}, and {what}", miss
        if miss and miss.error:
            problem = clip(" ".join(miss.error.message.split()), 120)
            return "failed-before", f"failed in attempt {miss.attempt}: {problem}", miss
        if miss and miss.live:
            return "unfinished-before", f"did not finish in attempt {miss.attempt}", miss
        if result and not (paired.call.live or self._will_run):
            return "stopped", f"got no answer; its result is in attempt {result.attempt}", result
        if result:
            return self._why_passed_over(paired.call, result)
        if miss:
            return "unstarted-before", f"did not start in attempt {miss.attempt}", miss
        if not self._attempt.dry and (dry := history.placeholders.get(paired.key)):
            return "dry-before", f"attempt {dry.attempt} was dry and gave a placeholder", dry
        if (was := paired.partner) and (changes := history.comparer.changes(was.call, paired.call)):
            reason: Reason = "prompt-changed" if changes[0][0] == "prompt" else "option-changed"
            return reason, "; ".join(words for _, words in changes), was.call
        if was and not was.call.made.key:
            return "unmatched", f"the files lack what {_name(was.call)} asked before", was.call
        if history.results.get(paired.key):
            return "new", "new: every earlier result with this key went to an equal call", None
        return "new", "new", None

    def _why_passed_over(self, call: Call, result: Call) -> Why:
        """The call had a good result, and was not given it."""
        history = self._history
        if self._attempt.imported:
            return self._why_client_reran(call, result)
        if result.answer and (number := history.discarded.get(result.answer.delivery)):
            if denied := result.denied:
                words = f"was denied {denied[0].name} in attempt {result.attempt}, so it runs again"
                return "denied-before", words, result
            return "rerun", f"given to --rerun in attempt {number}", result
        if not result.sealed and (writer := self._writer_since(result, call)):
            return "follows-writer", self._follows(call, writer), writer
        return "unmatched", f"its result from attempt {result.attempt} no longer fits here", result

    def _writer_since(self, result: Call, call: Call) -> Call | None:
        """Return the call that may have changed files between a result and a call."""
        if writer := self._writes.writer_since(result.made_index, call.made.after):
            return self._history.run.call(writer)
        earlier = self._history.last_writer
        return earlier if earlier and earlier.attempt > result.attempt else None

    def _follows(self, call: Call, writer: Call) -> str:
        if writer.attempt != call.attempt:
            return f"follows {_name(writer)} of attempt {writer.attempt}, a later writing call"
        if writer.origin:
            return f"follows {_name(writer)}, a writing call whose result is newer than its own"
        self._roots[call.number] = root = self._roots.get(writer.number, writer)
        again = "ran again" if self._history.pairs[writer.number - 1].partner else "was added"
        since = f" after {_name(root)}" if root is not writer else ""
        return f"follows {_name(writer)}, a writing call that {again}{since}"

    def _why_client_reran(self, call: Call, result: Call) -> Why:
        first = self._first_live
        words = f"unchanged, with a result from attempt {result.attempt}, but Claude Code"
        if first and first.number < call.number:
            words += f" re-runs what follows an edit or a failure: {_name(first)}"
            return "client-rerun", words, first
        if call.made.client_key != result.made.client_key:
            return "client-rerun", f"{words} keys a call by all before it, which differed", result
        return "client-rerun", f"{words} did not use it", result


def _name(call: Call) -> str:
    return f"call {call.number} ({clip(call.label, 40)})"
