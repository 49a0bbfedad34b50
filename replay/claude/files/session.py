"""Reads the main transcript, the only record of earlier launches' scripts, args and results.

Only the use of the Workflow tool, its notifications and edits to scripts are taken from it.
"""

import re
from contextlib import suppress
from html import unescape
from pathlib import Path
from typing import Any

from msgspec import UNSET

from flowtape._recorder import limits, values
from flowtape._recorder.journal import events as ev
from flowtape._replay.claude.files import rows
from flowtape._replay.claude.files.model import ClientLaunch, ClientTry, Ending

_SIGNS = (b'"Workflow"', b'"runId"', b"<task-notification>", b'js"')
_ENDINGS: dict[str | None, Ending] = {
    "completed": "completed",
    "failed": "failed",
    "killed": "killed",
}
_STACK = re.compile(r"\n[ \t]+at .*", re.DOTALL)


def ending_of(status: str | None) -> Ending | None:
    return _ENDINGS.get(status)


def thrown(error: str) -> ev.Threw:
    stack = _STACK.search(error)
    message = error[: stack.start()] if stack else error
    return ev.Threw(error=ev.Failure(kind="script", message=message, stack=stack and stack[0][1:]))


class Session:
    """`launches` are by run id, in order. Each use of an instance reads one run's, once."""

    def __init__(self, path: Path) -> None:
        self.launches: dict[str, list[ClientLaunch]] = {}
        self._id: str | None = None
        self._uses: dict[str, tuple[dict[str, Any], int]] = {}
        self._tasks: dict[str | None, ClientLaunch] = {}
        # What each script file held, as far as the session's own tools wrote it.
        self._scripts: dict[str | None, str] = {}
        # Lines that may tell of a launch or of its end, and cannot be read.
        self.path, self.unreadable = path, 0
        for line in rows.lines_of(path):
            if not any(sign in line for sign in _SIGNS):
                continue
            if row := rows.decode(line, rows.SessionRow):
                self._take(row)
            elif not line.startswith(b'{"type":"api-request'):
                self.unreadable += any(sign in line for sign in _SIGNS[:3])

    def run_of(self, try_: ClientTry) -> str | None:
        """Return the id of the run that an agent belongs to, if only one was going at the time."""
        going = {
            run_id
            for run_id, launches in self.launches.items()
            for launch in launches
            if launch.at <= try_.started <= (launch.ended or try_.started)
        }
        return going.pop() if len(going) == 1 and try_.session == self._id else None

    def _take(self, row: rows.SessionRow) -> None:
        at = rows.moment(row.timestamp)
        for block in row.message.blocks if row.message else ():
            if block.type == "tool_use" and isinstance(block.input, dict):
                if block.name == "Workflow":
                    self._uses[block.id or ""] = (block.input, at)
                else:
                    self._follow_edit(block.name, block.input)
            elif use := self._uses.pop(block.tool_use_id or "", None):
                self._launch(*use, row)
        text = row.message.text if row.message and row.type == "user" else row.content
        if isinstance(text, str):
            for notification in text.split("<task-notification>")[1:]:
                self._notified(notification, at)

    def _follow_edit(self, tool: str | None, given: dict[str, Any]) -> None:
        match tool, given:
            case "Write", {"file_path": str(path), "content": str(text)}:
                self._scripts[path] = text
            case "Edit", {"file_path": str(path), "old_string": str(old), "new_string": str(new)}:
                if old and path in self._scripts:
                    text = self._scripts.pop(path)
                    times = text.count(old) if given.get("replace_all") else 1
                    # Each such edit can multiply the length.
                    if len(text) + times * (len(new) - len(old)) <= limits.SCRIPT_BYTES:
                        self._scripts[path] = text.replace(old, new, times)

    def _launch(self, given: dict[str, Any], at: int, row: rows.SessionRow) -> None:
        reply = _texts(row.tool_use_result)
        if "runId" not in reply:
            return
        path = reply.get("scriptPath")
        home = reply.get("transcriptDir", "").rpartition("/projects/")[0]
        launch = ClientLaunch(
            task=reply.get("taskId"),
            at=at,
            resumed="resumeFromRunId" in given,
            name=reply.get("workflowName"),
            description=reply.get("summary"),
            script=None if given.get("scriptPath") else _texts(given).get("script"),
            script_path=path,
            guesses=[self._scripts[path]] if path in self._scripts else [],
            args=given.get("args", UNSET),
            args_known=True,
            version=row.version,
            cwd=row.cwd,
            home_then=Path(home) if home else None,
        )
        if launch.script is not None:
            self._scripts[path] = launch.script
        self._id, self._tasks[launch.task] = row.session_id, launch
        self.launches.setdefault(reply["runId"], []).append(launch)

    def _notified(self, text: str, at: int) -> None:
        task = _element("task-id", text)
        launch = self._tasks.get(task) if task else None
        if not launch or launch.ending:
            return
        launch.ending, launch.ended = ending_of(_element("status", text)), at
        if launch.ending == "failed":
            error = (_element("summary", text) or "").partition('" failed: ')[2]
            launch.outcome = thrown(error) if error else None
        elif launch.ending == "completed" and (result := _element("result", text)) is not None:
            # A long result is cut short there, and so is not known.
            with suppress(values.UnfitValue):
                launch.outcome = ev.Returned(value=values.parse(result))


def _texts(fields: Any) -> dict[str, str]:
    pairs = fields.items() if isinstance(fields, dict) else ()
    return {name: value for name, value in pairs if isinstance(value, str)}


def _element(name: str, text: str) -> str | None:
    inside, closed, _ = text.partition(f"<{name}>")[2].partition(f"</{name}>")
    return unescape(inside) if closed else None
