"""Whether a change to a file is an agent's alone. It is pure.

That an edit tool named the file is not enough: the user may have changed it too, between the same
two snapshots. The tools' `rewrites` must lead from the old version to the new one. Earlier releases
recorded none, so nothing is proven of their edits. Where they do, it does not matter that a command
was running too.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from operator import attrgetter

from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.history import Step, Version
from flowtape._recorder.journal.model import Run


def is_proven(run: Run, path: str, step: Step) -> bool:
    if step.cause != "agent":
        return False
    calls = map(run.call, step.authors)
    # flowtape itself writes the edits of a result from the cache, before the call's try.
    if all(not call.tries or step.index < call.tries[0].start_index for call in calls):
        return step.by_edit_tool
    # A snapshot can find a file half written. Then only several steps together make a rewrite.
    steps = run.files.steps[path]
    at = bisect_left(steps, step.index, key=attrgetter("index"))
    spans = (steps[max(at - back, 0) : at + 1 + on] for back in range(3) for on in range(3))
    return any(_are_rewrites(run, path, span) for span in spans)


def is_mixed(run: Run, path: str, step: Step) -> bool:
    """Return whether edit tools made a change, and what they reported does not account for it."""
    # There may be no such tool: one that was denied no longer names its file.
    is_checked = all(tool.rewrites is not None for tool in editors(run, path, step))
    is_in_shared_folder = not any(run.call(each).worktree for each in step.authors)
    return (
        is_checked and is_in_shared_folder and step.by_edit_tool and not is_proven(run, path, step)
    )


def editors(run: Run, path: str, step: Step) -> Iterator[ev.ToolUsed]:
    """Yield the tool calls with which a step's authors edited its file."""
    tools = (tool for author in step.authors for tool in run.call(author).tools)
    return (tool for tool in tools if tool.access and path in tool.access.edited)


def _are_rewrites(run: Run, path: str, steps: list[Step]) -> bool:
    if not (steps and all(step.cause == "agent" for step in steps)):
        return False
    leads_to: defaultdict[Version, set[Version]] = defaultdict(set)
    for tool in (tool for step in steps for tool in editors(run, path, step)):
        for old, new in tool.rewrites or ():
            leads_to[old].add(new)
    pending = [steps[0].old]
    while pending:
        if steps[-1].new in (reached := leads_to.pop(pending.pop(), set())):
            return True
        pending += reached
    return False
