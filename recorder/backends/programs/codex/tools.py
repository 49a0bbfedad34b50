"""Reports an agent's tool calls, and the files that each saw.

Codex's events tell at once that a tool runs, but omit a command's folder and a moved file's new
name. Its log has those. Neither has a command that the sandbox stopped, a patch that did not apply
or input to a running command. So each of the model's calls must be matched by what Codex logged of
its effects, and one that is not counts as having seen everything.
"""

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from flowtape._recorder.backends.programs.event_stream import Event, EventParser, decode_event
from flowtape._recorder.backends.programs.rewrites import (
    Claim,
    Patched,
    Replaced,
    Rewrites,
    Written,
)
from flowtape._recorder.journal.events import Access
from flowtape._recorder.workspace.shell import analyse

_EVERYTHING = Access(everything=True)
_NOT_TOOLS = ("agent_message", "reasoning", "error", "todo_list")
# These touch no file. `wait` only collects more of a script's output.
_HARMLESS = re.compile(r"wait|update_plan|tool_search|(clock__)?(curr_time|sleep)")
_EXITED_BADLY = re.compile(r'^Process exited with code [1-9]|"exit_code":[1-9]', re.MULTILINE)
_BLOCKED = re.compile(r"read-only file system|operation not permitted", re.IGNORECASE)
_REJECTED = re.compile(
    r"(Script error:\s*)?(patch rejected|approval policy is|.{0,40}rejected by"
    r"|exec_command failed: .*Rejected\()"
)
_FAILED = re.compile(r"Script failed|unable to|.{0,40}(aborted by user|failed)", re.DOTALL)
# It also takes a string that is never closed, which would be read again from each quote in it.
_STRING = re.compile(
    r""""(?:[^"\\\n]|\\.)*+(")?|'(?:[^'\\\n]|\\.)*+(')?|`(?:[^`\\$]|\\.|\$(?!\{))*+(`)?"""
)
_MAY_REPEAT = re.compile(r"\b(for|while|do|function|class)\b|=>|\)\s*\{")
# In a patch, which may be inside a script's string.
_ADDED = re.compile(r"\*\*\* Add File: ([^\n\\]+)")
_INDIRECT = re.compile(r"\btools\b(?!\.\w+\()|\b(eval|Function|globalThis)\b|`")


class Tools:
    """The tool calls of one try."""

    def __init__(self, parser: EventParser, sandbox: str) -> None:
        self._parser, self._sandbox = parser, sandbox
        # A command's words, or a patch's files -> the ids of its events, and what the log adds.
        self._awaiting_log: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
        self._logged: defaultdict[tuple[str, ...], list[Event]] = defaultdict(list)
        # The model's calls since its last request, the outputs so far, and their effects' ids.
        self._calls: dict[str, Event] = {}
        self._outputs: dict[str, list[str]] = {}
        self._effects: list[str] = []
        # By id, the patches that the log has yet to describe, and the files that calls may add.
        self._patching: dict[str, Rewrites] = {}
        self._added = Rewrites()

    @property
    def are_awaited(self) -> bool:
        """Whether the model has made a call that has no output yet."""
        return bool(self._calls)

    def take_event(self, item: Event, *, ended: bool) -> None:
        id, kind, parser = item["id"], item["type"], self._parser
        if kind in _NOT_TOOLS:
            return
        if id not in parser.tools:
            self._begin(id, kind, item)
        if ended:
            states: dict[Any, Any] = {"declined": "denied", "failed": "failed"}
            parser.end_tool(id, states.get(item.get("status"), "done"))

    def _begin(self, id: str, kind: str, item: Event) -> None:
        begin, key = self._parser.begin_tool, None
        if kind == "command_execution":
            use = self._command(item["command"], None)
            begin(id, kind, item["command"], **use)
            key = _words(item["command"])
        elif kind == "file_change":
            key = tuple(sorted(change["path"] for change in item["changes"]))
            begin(id, kind, " ".join(key), writes=True, access=Access(edited=key, everything=True))
            self._patching[id] = self._added.looking_at(key)
        elif kind == "web_search":
            begin(id, kind, item.get("query"), writes=False, access=Access(network=True))
        else:
            name = f"mcp__{item['server']}__{item.get('tool')}" if "server" in item else kind
            begin(id, name, None, writes=True, access=Access(everything=True, network=True))
        if key:
            self._awaiting_log[key].append(id)
            self._join_with_log(key)

    def take_effect(self, item: Event) -> None:
        """Follow the log's record of something that a tool did."""
        match item["type"]:
            case "CommandExecution":
                self._logged[key := tuple(item["command"])].append(item)
                self._join_with_log(key)
            case "FileChange":
                self._logged[key := tuple(sorted(item["changes"]))].append(item)
                self._join_with_log(key)
            case "ImageView":
                path = _path(item["path"])
                access = Access(read=(path,)) if path else _EVERYTHING
                self._parser.begin_tool(item["id"], "view_image", path, writes=False, access=access)
                self._parser.end_tool(item["id"], "done")
            case "McpToolCall" | "WebSearch":
                pass
            case _:
                return
        if self._calls:
            self._effects.append(item["id"])

    def _join_with_log(self, key: tuple[str, ...]) -> None:
        if not (self._awaiting_log[key] and self._logged[key]):
            return
        id, item = self._awaiting_log[key].pop(0), self._logged[key].pop(0)
        if self._parser.tools[id].state == "denied":
            return
        if item["type"] == "FileChange":
            moved = filter(None, (change.get("move_path") for change in item["changes"].values()))
            rewrites = self._patching.pop(id).add(_claims_in(item["changes"]))
            self._parser.amend_tool(id, access=Access(edited=(*key, *moved)), rewrites=rewrites)
        else:
            self._parser.amend_tool(id, **self._command(shlex.join(key), _path(item.get("cwd"))))

    def _command(self, command: str, cwd: str | None) -> dict[str, Any]:
        use = analyse(command, cwd)
        return {"access": use.access, "writes": use.writes and self._sandbox != "read-only"}

    def take_call(self, call: Event) -> None:
        self._calls[call["call_id"]] = call
        # Codex does not log what an added file replaces, and is being held just now.
        for name in _ADDED.findall(str(call.get("input") or call.get("arguments"))):
            self._added.look(os.path.join(self._parser.task.cwd, name.strip()))

    def take_output(self, id: str, output: Any) -> None:
        # A script can send further messages under its call's id.
        if id in self._calls and id not in self._outputs:
            parts = [{"text": output}] if isinstance(output, str) else output
            self._outputs[id] = [part.get("text", "") for part in parts]
            if len(self._outputs) == len(self._calls):
                self.settle()

    def settle(self) -> None:
        """Report those of the model's calls that were denied, or did more than is known."""
        calls, outputs, effects = self._calls, self._outputs, self._effects
        self._calls, self._outputs, self._effects = {}, {}, []
        unmatched = {id: _effects_of(call) for id, call in calls.items() if id not in effects}
        # A script's effects have ids of their own, so they can only be counted.
        counts = [count for count in unmatched.values() if count is not None]
        adds_up = sum(counts) == sum(id not in calls for id in effects)
        for id, call in calls.items():
            denied = self._is_denial(outputs.get(id, []))
            count = unmatched.get(id, 0)
            is_known = count == 0 or (count is not None and adds_up)
            if denied or not is_known:
                failed = id not in outputs or any(map(_FAILED.match, outputs[id][:1]))
                self._report(call, "denied" if denied else "failed" if failed else "done", is_known)

    def _is_denial(self, texts: list[str]) -> bool:
        blocked = _BLOCKED.search("\n".join(filter(_EXITED_BADLY.search, texts)))
        is_sandboxed = self._sandbox != "danger-full-access"
        return bool(blocked and is_sandboxed) or any(map(_REJECTED.match, texts))

    def _report(self, call: Event, state: str, is_known: bool) -> None:
        id, given = call["call_id"], call.get("arguments") or call.get("input") or ""
        summary = str((decode_event(given) or {}).get("cmd", given))
        writes = not is_known and self._sandbox != "read-only" and call["name"] != "view_image"
        access = Access() if is_known else _EVERYTHING
        self._parser.begin_tool(id, call["name"], summary, writes=writes, access=access)
        # Not `end_tool`: a command that the sandbox stopped may have done part of its work.
        self._parser.amend_tool(id, state=state)


def _claims_in(changes: Event) -> Iterator[tuple[str, Claim]]:
    for path, change in changes.items():
        match change:
            case {"type": "update", "unified_diff": str(diff)}:
                yield path, Patched(diff, change.get("move_path"))
            case {"type": "add", "content": str(content)}:
                yield path, Written(content)
            case {"type": "delete", "content": str(content)}:
                yield path, Replaced(content, "")


def _effects_of(call: Event) -> int | None:
    """Return how many effects a call has if all goes well, or None if its text does not tell."""
    if call["name"] != "exec":
        return 0 if _HARMLESS.fullmatch(call["name"]) else None
    code = _STRING.sub(lambda found: '""' if found.lastindex else found[0], call["input"])
    uses = list(re.finditer(r"\btools\.(\w+)\(", code))
    if _INDIRECT.search(code) or (uses and _MAY_REPEAT.search(code, 0, uses[-1].start())):
        return None
    return sum(not _HARMLESS.fullmatch(use[1]) for use in uses)


def _words(command: str) -> tuple[str, ...] | None:
    try:
        return tuple(shlex.split(command))
    except ValueError:
        return None


def _path(place: Any) -> str | None:
    """Return the absolute path that the log gives, as it is or as a file URL."""
    path = unquote(place[7:]) if str(place).startswith("file://") else str(place)
    return path if path.startswith("/") else None
