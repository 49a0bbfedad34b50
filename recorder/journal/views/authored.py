"""Which of a run's edits belong to some of its calls, or to the run as a whole. It is pure.

A file's history also has edits that were taken out again: those of a try that started afresh, of a
call that was redone, or that the user reverted before another call did the work. They do not count.
"""

from collections.abc import Collection, Iterable, Iterator

from msgspec import Struct

from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.history import Status, Step, Version, status_of
from flowtape._recorder.journal.model import Attempt, Call, CallRef, Run

# The edits of one file in one folder, the oldest first. Others may have changed it between them.
Series = list[Step]
# By path: the series of the shared folder, and then that of each worktree.
Edits = dict[str, list[Series]]
# The last edit that a version of a file holds, and those before it.
_Held = tuple[Step, "_Held"] | None


class ChangedFile(Struct, frozen=True, gc=False):
    """`calls` are those that changed the file, or may have."""

    path: str
    status: Status
    calls: list[int]


def last_real_attempt(run: Run) -> Attempt:
    """A dry attempt says nothing about which results stand."""
    return next((each for each in reversed(run.attempts) if not each.dry), run.attempt(None))


def results_in_use(attempt: Attempt) -> set[CallRef]:
    return {ref for call in attempt.calls if call.answer and not call.error for ref in call.refs}


def worktree_holders(run: Run) -> list[Call]:
    """Return the last call in each worktree. One that goes on takes over the earlier call's."""
    calls = (call for attempt in run.attempts for call in attempt.calls)
    return [*{call.worktree.path: call for call in calls if call.worktree}.values()]


def edits_of_calls(run: Run, calls: Iterable[Call]) -> Edits:
    """Return what these calls had done when they ended, whatever became of it later."""
    history, refs = run.files, {ref for call in calls for ref in call.refs}
    last = max((ref.attempt for ref in refs), default=0)
    edits = {}
    for path in {path for ref in refs for path in history.written_by.get(ref, ())}:
        _, theirs = _follow(history.steps[path], refs, last)
        edits[path] = [[step for step in theirs if not refs.isdisjoint(step.authors)]]
    return _with_worktrees(run, edits, refs)


def edits_of_run(run: Run, attempt: Attempt) -> Edits:
    """Return the edits that the run stood for when this attempt ended.

    In the shared folder they are those of its calls, and all that earlier attempts left there. Of
    worktrees, only those count whose result the attempt has.
    """
    if not (run.files.steps or run.files.in_worktree):
        return {}
    refs = {ref for call in attempt.calls for ref in call.refs}
    edits = {}
    for path, steps in run.files.steps.items():
        # A killed attempt's last edits are recorded by the next one.
        so_far = [s for s in steps if (s.authors[0] if s.authors else s).attempt <= attempt.number]
        standing, theirs = _follow(so_far, refs, attempt.number)
        was_reverted_by_hand = standing == theirs[: len(standing)]
        edits[path] = [theirs if was_reverted_by_hand else standing]
    return _with_worktrees(run, edits, results_in_use(attempt))


def authors_of(series: Iterable[Series]) -> set[CallRef]:
    return {author for each in series for step in each for author in step.authors}


def changed_files(edits: Edits, attempt: Attempt) -> list[ChangedFile]:
    """Authors get the numbers that they have in this attempt. One that has none is left out."""
    numbers = numbers_in(attempt, authors_of(each for all in edits.values() for each in all))
    files = []
    for path, series in edits.items():
        calls = sorted({numbers[each] for each in authors_of(series) if each in numbers})
        files.append(ChangedFile(path, status_of(series[0][0].old, series[-1][-1].new), calls))
    return files


def numbers_in(attempt: Attempt, refs: Collection[CallRef]) -> dict[CallRef, int]:
    """Return the number of the call that each of these is, was reused by, or was continued by."""
    if all(ref.attempt == attempt.number for ref in refs):
        return {ref: ref.call for ref in refs}
    return {ref: call.number for call in attempt.calls for ref in call.refs if ref in refs}


def _with_worktrees(run: Run, edits: Edits, refs: set[CallRef]) -> Edits:
    for ref in sorted(refs, key=lambda ref: (ref.attempt, ref.call)):
        for path, steps in run.files.in_worktree.get(ref, {}).items():
            edits.setdefault(path, []).append(_follow(steps, refs, ref.attempt)[0])
    edits.pop(ev.GIT, None)
    real = ((path, [each for each in edits[path] if _has_effect(each)]) for path in sorted(edits))
    return {path: series for path, series in real if series}


def _has_effect(series: Series) -> bool:
    return bool(series) and series[0].old != series[-1].new


def _follow(steps: list[Step], calls: set[CallRef], last: int) -> tuple[Series, Series]:
    """Return the edits that a file holds in the end, and that it held after these calls' last.

    A file that returns to a version holds the edits that it held then. What flowtape itself took
    out, up to the attempt `last`, is in neither.
    """
    held: dict[Version, _Held] = {steps[0].old: None} if steps else {}
    now: _Held = None
    theirs: _Held = None
    for step in steps:
        before, now = now, (step, now) if step.cause == "agent" else held.get(step.new, now)
        held[step.new] = now
        if step.cause == "agent" and not calls.isdisjoint(step.authors):
            theirs = now
        elif step.cause == "reverted" and step.attempt <= last and theirs:
            is_taken_out = theirs[0] in _steps_in(before) and theirs[0] not in _steps_in(now)
            theirs = now if is_taken_out else theirs
    return [*_steps_in(now)][::-1], [*_steps_in(theirs)][::-1]


def _steps_in(held: _Held) -> Iterator[Step]:
    while held:
        step, held = held
        yield step
