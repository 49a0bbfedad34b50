"""Finished calls that a resume does not reuse, and whose edits are still on disk.

The script was edited, `--rerun` named them, or they came after a call that runs again. Live calls
should find the files as a clean run would, so those edits come out first. If such a result is
borrowed after all, its edits are put back like any that are missing.

Edits that may not be the calls' alone come out only on request. That is no question, since the
user asked for these calls to run, and an unattended resume after an edit of the script must go on.
"""

from collections.abc import Callable, Iterable, Mapping
from itertools import takewhile

from msgspec import Struct

from flowtape._recorder.journal.history import Step, Version
from flowtape._recorder.journal.model import Call, CallRef, Run
from flowtape._recorder.journal.views.proof import is_proven
from flowtape._recorder.permissions import grants_more
from flowtape._recorder.reuse.compare import Disk
from flowtape._recorder.reuse.doubts import Doubt
from flowtape._recorder.reuse.undo import edits_on_disk, entangled, undone
from flowtape._recorder.reuse.unfinished import Unfinished
from flowtape._recorder.text import listed, plural


class Plan(Struct):
    revert: dict[str, Version] = {}
    doubts: list[Doubt] = []
    notices: list[tuple[str, str]] = []


class Superseded:
    def __init__(
        self,
        run: Run,
        disk: Disk,
        committed: Callable[[str], Iterable[str] | None],
        has_tools: bool,
    ) -> None:
        """`committed` gives the files that differ between a commit and HEAD."""
        self._run, self._disk, self._committed = run, disk, committed
        self._has_tools = has_tools
        self.taken_out: set[CallRef] = set()

    def plan(
        self,
        current: set[CallRef],
        settled: set[CallRef],
        tested: set[CallRef],
        writable: Callable[[dict[str, Version]], dict[str, Version]],
        answer: str | None,
    ) -> Plan:
        """`tested` came after a command that runs again, on the files as they are."""
        run, disk, plan = self._run, self._disk, Plan()
        calls = current - tested
        standing = self._with_edits(_built_on(run, calls - settled))
        if standing:
            message = f"Left as it is, since reused calls built on it: {self._edits_of(standing)}."
            plan.notices.append(("old-edits", message))
        if not (calls := self._with_edits((calls - standing | _discarded(run)) - settled)):
            return plan
        edits, why = self._edits_of(calls), self._why_uncertain(calls)
        others = entangled(disk, calls) - calls
        revert = writable(undone(disk, calls))
        if not why and len(revert) < len(list(edits_on_disk(disk, calls))):
            why = "the earlier content was not kept"
        can_redo = bool(writable(undone(disk, calls | others)))
        if why and not (can_redo and answer == "redo"):
            advice = " To take such edits out first, resume with --changed redo." * can_redo
            plan.notices.append(("old-edits", f"Left as it is: {edits}, and {why}.{advice}"))
            return plan
        if why:
            plan.doubts.append(Doubt(f"{edits}, and {why}", frozenset(others)))
        # Calls that are reused or continue are redone through the doubt, not here.
        self.taken_out = calls | (others - settled - {each.ref for each in Unfinished(run)})
        plan.revert = writable(undone(disk, self.taken_out))
        return plan

    def relied_on(
        self, result: Call, behind: Mapping[str, list[Step]], reused: set[CallRef]
    ) -> CallRef | None:
        """Return an earlier call whose edits this result saw, and which are gone for good."""
        authors = (each for steps in behind.values() for step in steps for each in step.authors)
        gone = (each for each in authors if each in self.taken_out and each not in reused)
        began = result.made_index
        return next((c for c in gone if (self._run.call(c).answer_index or began) < began), None)

    def _with_edits(self, calls: set[CallRef]) -> set[CallRef]:
        """A command just runs again, on whatever it left."""
        agents = (ref for ref in calls if not self._run.call(ref).is_command)
        return {ref for ref in agents if any(edits_on_disk(self._disk, [ref]))}

    def _edits_of(self, calls: set[CallRef]) -> str:
        paths = [path for path, _ in edits_on_disk(self._disk, calls)]
        numbers = [str(number) for number in sorted({ref.call for ref in calls})]
        whose = f"{plural('call', len(numbers))} {listed(numbers)}"
        return f"{listed(paths)} {'have' if len(paths) > 1 else 'has'} old edits of {whose}"

    def _why_uncertain(self, calls: set[CallRef]) -> str | None:
        run, history = self._run, self._run.files
        edits = dict(edits_on_disk(self._disk, calls))
        steps = [step for each in edits.values() for step in each]
        if min(ref.attempt for ref in calls) < run.first_local_attempt:
            return "the run was recorded elsewhere"
        before = (
            run.attempts[number - 1].started.settings for number in {c.attempt for c in calls}
        )
        if any(grants_more(each, run.latest.started.settings) for each in before):
            return "the permissions are narrower now"
        if not self._has_tools:
            return "this backend has no tools to make them again"
        if any(step.cause != "agent" for step in steps):
            return "you have changed some of those files since"
        if not all(calls.issuperset(step.authors) for step in steps):
            return "they are mixed with other calls' edits"
        unproven = [s for path in edits for s in edits[path] if not is_proven(run, path, s)]
        if not all(step.by_edit_tool for step in unproven):
            return "a command made them, so they may include changes of yours"
        if unproven:
            return "they may include changes that you made while the agent worked"
        for head in {history.git_at(step.index).head for step in steps} - {history.git_at().head}:
            paths = self._committed(head) if head else None
            if paths is None or not edits.keys().isdisjoint(paths):
                return "some of those files have been committed since"
        return None


def _discarded(run: Run) -> set[CallRef]:
    """Return the results that were discarded since a call last ran."""
    idle = takewhile(lambda each: not any(c.tries for c in each.calls), reversed(run.attempts))
    deliveries = {delivery for attempt in idle for delivery in attempt.started.discards}
    calls = (call for attempt in run.attempts for call in attempt.calls) if deliveries else ()
    chosen = (c for c in calls if c.is_origin and c.answer and c.answer.delivery in deliveries)
    return {ref for call in chosen for ref in call.refs}


def _built_on(run: Run, calls: Iterable[CallRef]) -> set[CallRef]:
    """Return those that ended before a result that this attempt has borrowed was asked for.

    The script no longer makes them, and what it keeps stands on their edits.
    """
    latest = run.latest
    borrowed = (
        call.origin
        for call in latest.calls
        if call.origin and call.answer and call.answer.delivery > latest.inherited_deliveries
    )
    last = max((each.made_index for each in borrowed if not each.sealed), default=0)
    return {ref for ref in calls if (run.call(ref).answer_index or last) < last}
