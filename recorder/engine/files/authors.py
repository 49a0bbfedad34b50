"""Says which calls may have made a change that a snapshot found.

A change belongs to the running calls that named its file in an edit tool, or ran a command that may
write. With none of those, it came from outside.
"""

from collections import defaultdict
from collections.abc import Iterable

from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Call, Run, Try

ToolEdit = tuple[str, int, str]


class Authors:
    def __init__(self) -> None:
        self.running: dict[int, Try] = {}
        # By path, the edits that no snapshot has seen the end of: (call, tool id) -> has it ended.
        self._edits: defaultdict[str, dict[tuple[int, str], bool]] = defaultdict(dict)

    @classmethod
    def of_killed(cls, calls: Iterable[Call]) -> "Authors":
        authors = cls()
        for call in calls:
            authors.running[call.number] = call.tries[-1]
            for tool in call.tries[-1].tools.values():
                authors.note(tool)
        return authors

    def note(self, tool: ev.ToolUsed) -> None:
        for path in tool.access.edited if tool.access else ():
            self._edits[path][tool.call, tool.id] = tool.state != "running"

    def ended_edits(self, paths: Iterable[str] | None) -> list[ToolEdit]:
        """Ask before a snapshot, and `forget` these after it. A later change is then not theirs."""
        chosen = self._edits if paths is None else [path for path in paths if path in self._edits]
        return [
            (path, call, tool)
            for path in chosen
            for (call, tool), has_ended in self._edits[path].items()
            if has_ended or call not in self.running
        ]

    def forget(self, edits: list[ToolEdit]) -> None:
        for path, call, tool in edits:
            self._edits[path].pop((call, tool), None)
            if not self._edits[path]:
                del self._edits[path]

    def writers(self) -> set[int]:
        """Return the running calls that may write to files without naming them."""
        return {call for call, try_ in self.running.items() if may_write_unseen(try_)}

    def attribute(self, changes: dict[str, tuple[str | None, str | None]]) -> list[ev.Change]:
        unseen = self.writers() if changes else set()
        attributed = []
        for path, (old, new) in sorted(changes.items()):
            editors = {call for call, _ in self._edits.get(path, ())}
            calls, proven = tuple(sorted(editors | unseen)), bool(editors) and not unseen
            attributed.append(ev.Change(path=path, old=old, new=new, calls=calls, proven=proven))
        return attributed


def killed_calls(run: Run) -> list[Call]:
    """Return the calls that were at work in the shared folder at the run's last snapshot here."""
    if (number := run.files.last_attempt) < run.first_local_attempt:
        return []
    calls = run.attempts[number - 1].calls
    return [c for c in calls if c.state == "running" and not (c.sealed or c.worktree)]


def may_write_unseen(try_: Try) -> bool:
    """A command's process can outlast it, so this holds until the try ends."""
    tools = (tool for tool in try_.tools.values() if tool.writes)
    is_unknown = try_.started.tools == "unknown"
    return is_unknown or any(
        not (tool.access and tool.access.edited) or tool.access.everything for tool in tools
    )
