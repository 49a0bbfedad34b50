"""Compares the files that a result depends on, as they were when its call ended, with the disk.

Each file is one of four things:

- *same*;
- *ahead*: later edits of this run lead from that version to the disk's;
- *behind*: earlier edits of this run lead from the disk's version to that one;
- *changed*: anything else, or something outside the run changed it while the call ran.

Agents' edits never make a result stale here. Rules 4 and 7 of `rule.py` deal with those.
"""

from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping

from msgspec import Struct

from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.history import History, Step, Version
from flowtape._recorder.journal.model import Call
from flowtape._recorder.journal.views.inputs import Inputs, Use, folders_above, is_instructions


class Comparison(Struct):
    # The changed files, in order, by how the call depends on them.
    changed: dict[Use, dict[str, None]] = {}
    # For each file that is behind, the steps that would bring it up to date, the oldest first.
    behind: dict[str, list[Step]] = {}

    def add_changed(self, path: str, use: Use) -> None:
        self.changed.setdefault(use, {})[path] = None

    def forget(self, path: str) -> None:
        self.behind.pop(path, None)
        for use in [use for use, paths in self.changed.items() if path in paths]:
            del self.changed[use][path]
            if not self.changed[use]:
                del self.changed[use]


class Disk:
    """The files as the last snapshot found them, and as they will be after the planned writes."""

    def __init__(self, history: History) -> None:
        self.history = history
        self.planned: dict[str, Version] = {}
        # A path is added whenever its planned version changes.
        self.replanned: list[str] = []

    def __getitem__(self, path: str) -> Version:
        return self.planned[path] if path in self.planned else self.history.version(path)

    def plan(self, versions: Mapping[str, Version]) -> None:
        self.planned |= versions
        self.replanned += versions

    def drop_plans(self) -> None:
        self.replanned += self.planned
        self.planned = {}


class _Last(Struct):
    """The latest comparison of one kind of call."""

    comparison: Comparison
    end: int
    # The files that counted for that call in a way of its own.
    own: set[str]
    # How long `History.order` and `Disk.replanned` were.
    steps: int
    plans: int


class Comparer:
    """Compares one result after another, without looking at every changed file for each.

    Calls that saw the same folders differ in few files. So a comparison starts from the last one of
    its kind, and looks again only at the files that can set the two apart.
    """

    def __init__(self, disk: Disk) -> None:
        self._disk, self._history = disk, disk.history
        self._last: dict[Hashable, _Last] = {}
        # The changed files by each folder above them, and those that are instructions.
        self._below: defaultdict[str, set[str]] = defaultdict(set)
        self._instructions: set[str] = set()
        self._steps_indexed = 0

    def compare(self, call: Call, inputs: Inputs, deliveries: Mapping[int, int]) -> Comparison:
        """`deliveries` says where in the journal each attempt that reused the result did so.

        What is returned holds only until the next comparison.
        """
        disk, history = self._disk, self._history
        self._index_new_steps()
        outputs = {path for ref in call.refs for path in history.written_by.get(ref, ())}
        end = _end_of(call, history)
        # Taking out edits is the run's own doing for a result that it had already reused.
        own_reverts = frozenset(at for at, by in history.reverts if deliveries.get(by, at) < at)
        own = inputs.named | outputs | self._instructions
        own.update(*(check.paths for _, check in call.kept))
        folders = {""} if inputs.widened_by or inputs.declared else inputs.listed | inputs.searched
        if folders:
            own |= history.changed_between(call.all_tries[0].start_index, end)
        kind = (
            (bool(inputs.widened_by), inputs.declared, *map(frozenset, (inputs.searched, folders))),
            (
                own_reverts,
                len(history.unlisted),
                *(bisect(history.indices, at) for at, _ in call.kept),
            ),
        )
        if last := self._last.get(kind):
            found = last.comparison
            paths = own | last.own | history.changed_between(*sorted((last.end, end)))
            paths.update(disk.replanned[last.plans :], (p for _, p in history.order[last.steps :]))
        else:
            found, paths = Comparison(), own.union(*(self._below[each] for each in folders))
        for path in sorted(paths & history.disturbed):
            found.forget(path)
            use = inputs.use_of(path, unlisted=path in history.unlisted)
            is_own = path in outputs
            if (
                is_own
                and path != ev.GIT
                and not (use == "tree" and _is_shared(history, path, call))
            ):
                use = "edited"
            if use is None:
                continue
            seen = _exists if use == "listed" else _itself
            reverts = _sparing(call, history.steps[path], own_reverts) if is_own else own_reverts
            steps = _steps_to_restore(disk, call, path, end, seen, reverts)
            if steps is None or (steps and path == ev.GIT):
                found.add_changed(path, use)
            elif steps:
                found.behind[path] = steps
        if folders:
            self._last[kind] = _Last(found, end, own, len(history.order), len(disk.replanned))
        return found

    def _index_new_steps(self) -> None:
        for _, path in self._history.order[self._steps_indexed :]:
            for place in (path, *folders_above(path)):
                self._below[place].add(path)
            if is_instructions(path):
                self._instructions.add(path)
        self._steps_indexed = len(self._history.order)


def _sparing(call: Call, steps: list[Step], reverts: frozenset[int]) -> frozenset[int]:
    """Return the reverts that left a call's own edits in a file, and took out only later ones."""
    refs, holding, sparing = set(call.refs), set[Version](), set()
    for step in steps if reverts else ():
        if not refs.isdisjoint(step.authors):
            holding = {step.new}
        elif step.cause == "agent" and step.old in holding:
            holding.add(step.new)
        elif step.index in reverts and step.new in holding:
            sparing.add(step.index)
    return frozenset(sparing)


def _steps_to_restore(
    disk: Disk,
    call: Call,
    path: str,
    end: int,
    seen: Callable[[Version], object],
    own_reverts: frozenset[int],
) -> list[Step] | None:
    """Return no steps if the file is same or ahead, some if it is behind, and None if changed."""
    history, steps = disk.history, disk.history.steps[path]
    ran_into_change = any(
        step.cause == "outside" and seen(step.old) != seen(step.new) and during(call, step)
        for step in steps
    )
    # The places from which the result holds: its own end, and wherever the user chose to keep it.
    starts = [] if ran_into_change else [end]

    def relate(version: Version, until: float) -> list[Step] | None:
        known = [step for step in steps if step.index <= until]
        ways = (
            _steps_between(known, start, history.version(path, start), version, seen, own_reverts)
            for start in starts
        )
        return min((way for way in ways if way is not None), key=len, default=None)

    for index, check in call.kept:
        if path in check.paths or relate(history.version(path, index), index) is None:
            starts.append(index)
    return relate(disk[path], float("inf"))


def _steps_between(
    steps: list[Step],
    start: int,
    then: Version,
    now: Version,
    seen: Callable[[Version], object],
    own_reverts: frozenset[int],
) -> list[Step] | None:
    ahead = {then}
    for step in steps:
        is_ours = step.index in own_reverts if step.cause == "reverted" else step.cause != "outside"
        if step.index > start and step.old in ahead and is_ours:
            ahead.add(step.new)
    if seen(now) in map(seen, ahead):
        return []
    way: list[Step] = []
    for step in reversed(steps):
        if step.index <= start and step.new == then and step.cause in ("agent", "commit"):
            way.append(step)
            if (then := step.old) == now:
                return way[::-1]
    return None


def during(call: Call, step: Step) -> bool:
    """Return whether a step came while one of a call's tries was running."""
    while True:
        if step.attempt == call.attempt and any(
            each.start_index < step.index <= (each.end_index or step.index) for each in call.tries
        ):
            return True
        if not call.continued:
            return False
        call = call.continued


def _end_of(call: Call, history: History) -> int:
    """A call that was killed has no end, and its last edits were recorded by the next attempt."""
    if (end := call.tries[-1].end_index) is not None:
        return end
    paths = history.written_by.get(call.ref, ())
    steps = (step for path in paths for step in history.steps[path] if call.ref in step.authors)
    return max([call.tries[-1].start_index, *(step.index for step in steps)])


def _is_shared(history: History, path: str, call: Call) -> bool:
    """Whether it is only by having run at the time that a call counts as a file's author."""
    refs = set(call.refs)
    own = (step for step in history.steps[path] if not refs.isdisjoint(step.authors))
    return all(len(step.authors) > 1 for step in own)


def _exists(version: Version) -> bool:
    return version is not None


def _itself(version: Version) -> Version:
    return version
