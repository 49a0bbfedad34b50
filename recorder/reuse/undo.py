"""Which edits of some calls are still on disk, and how far they can be taken out exactly."""

from bisect import bisect
from collections.abc import Callable, Iterable, Iterator, Mapping

from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.history import Step, Version
from flowtape._recorder.journal.model import Call, CallRef, Run
from flowtape._recorder.journal.views.proof import editors, is_mixed, is_proven
from flowtape._recorder.reuse.compare import Disk


class Writers:
    """Those of some calls of earlier attempts whose edits are on disk."""

    def __init__(self, run: Run, chosen: set[CallRef]) -> None:
        disk = Disk(run.files)
        # By attempt: where each was asked for, and the calls that made the edits.
        self._by_attempt: dict[int, tuple[list[int], list[Call]]] = {}
        for call in (call for attempt in run.attempts[:-1] for call in attempt.calls):
            if call.refs[-1] in chosen and any(edits_on_disk(disk, call.refs)):
                places, calls = self._by_attempt.setdefault(call.attempt, ([], []))
                places.append(call.made_index)
                calls.append(call.origin or call)

    def after(self, deliveries: Mapping[int, int]) -> list[Call]:
        """Return those that the script asked for after these places, one for each attempt."""
        found = [
            calls[bisect(places, deliveries[attempt]) :]
            for attempt, (places, calls) in self._by_attempt.items()
            if attempt in deliveries
        ]
        if len(found) == 1:
            return found[0]
        return list({id(call): call for calls in found for call in calls}.values())

    def since(self, disk: Disk, result: Call, deliveries: Mapping[int, int]) -> list[Call]:
        """Return those among a result's own call and the calls made after its deliveries."""
        own = [result] if any(edits_on_disk(disk, result.refs)) else []
        return own + self.after(deliveries)


def edits_on_disk(disk: Disk, calls: Iterable[CallRef]) -> Iterator[tuple[str, list[Step]]]:
    """Yield each file that may still hold an edit of these calls, with its steps from then on."""
    chosen, history = set(calls), disk.history
    for path in sorted({path for call in chosen for path in history.written_by.get(call, ())}):
        steps = _lineage(history.steps[path], disk[path])
        first = next((n for n, s in enumerate(steps) if not chosen.isdisjoint(s.authors)), None)
        if first is not None and steps[first].old != disk[path] and path != ev.GIT:
            yield path, steps[first:]


def entangled(disk: Disk, calls: Iterable[CallRef]) -> set[CallRef]:
    """Return these calls, and all whose edits would have to be taken out along with theirs."""
    found = set(calls)
    pending = set(found)
    while pending:
        steps = (step for _, steps in edits_on_disk(disk, pending) for step in steps)
        pending = {author for step in steps for author in step.authors} - found
        found |= pending
    return found


def undone(
    disk: Disk, calls: set[CallRef], only: Callable[[str, Step], bool] = lambda *_: True
) -> dict[str, Version]:
    """Return the versions that files have without these calls' edits.

    A file is taken back only through versions that these calls alone made. So it stays as it is if
    the user, or another call, has changed it since.
    """
    versions = {}
    for path, steps in edits_on_disk(disk, calls):
        version = disk[path]
        for step in reversed(steps):
            if step.cause != "agent" or not calls.issuperset(step.authors):
                break
            if not only(path, step):
                break
            version = step.old
        if version != disk[path]:
            versions[path] = version
    return versions


def undone_if_proven(run: Run, disk: Disk, calls: set[CallRef]) -> dict[str, Version]:
    """Return the versions that files have without the edits that are surely these calls' own."""
    # A tool that moved a file with the user's change in it has put that change in another file.
    tied = {
        other
        for path, steps in edits_on_disk(disk, calls)
        for step in steps
        if is_mixed(run, path, step)
        for tool in editors(run, path, step)
        if tool.access and len(tool.access.edited) > 1
        for other in tool.access.edited
    }
    return undone(disk, calls, lambda path, step: path not in tied and is_proven(run, path, step))


def mixed_files(run: Run, disk: Disk, calls: set[CallRef]) -> list[str]:
    """Return the files in which these calls' edits are not all that edit tools said they did."""
    edits = edits_on_disk(disk, calls)
    return [path for path, steps in edits if any(is_mixed(run, path, step) for step in steps)]


def _lineage(steps: list[Step], version: Version) -> list[Step]:
    """Return the steps that made a version what it is, the oldest first.

    Reverting or restoring a file only takes it back to an earlier version, with that one's edits.
    """
    first_left = {step.old: n for n, step in reversed([*enumerate(steps)])}
    lineage = []
    for n, step in reversed([*enumerate(steps)]):
        if step.new == version and (step.cause == "agent" or first_left.get(version, n) >= n):
            lineage.append(step)
            version = step.old
    return lineage[::-1]
