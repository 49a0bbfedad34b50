"""Answers the client over its control protocol. It waits for each answer before it goes on.

Unlike the hooks of settings files, these callbacks also run under the read-only policy.
"""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress

import msgspec

from flowtape._recorder.backends.contract import BackendError, Reporter, Task
from flowtape._recorder.backends.messages import ANSWER_TOOL
from flowtape._recorder.backends.programs.claude.clamp import objection
from flowtape._recorder.backends.programs.claude.events import ClaudeParser, ParserSettings
from flowtape._recorder.backends.programs.claude.prefix import SharedPrefix
from flowtape._recorder.backends.programs.claude.sessions import SessionFile
from flowtape._recorder.backends.programs.event_stream import Event, checked
from flowtape._recorder.journal import events as ev
from flowtape._recorder.values import well_formed

# Past its timeout a hook counts as passed, and flowtape may have been suspended for days.
_CALLBACK = {"hookCallbackIds": ["flowtape"], "timeout": 2_000_000}
_HOOKS = {
    "InstructionsLoaded": [_CALLBACK],
    "PreToolUse": [{**_CALLBACK, "onFailure": "block"}],
    "PostToolBatch": [_CALLBACK],
    "Stop": [_CALLBACK],
}
_STOP = {"continue": False, "stopReason": "The run was paused."}
# These make requests of their own, which only the client's totals show.
_SPENDING_TOOLS = ("WebSearch", "WebFetch")
# Under a subscription the client asks a server before it answers with its totals.
_TOTALS_SECONDS = 3.0


def _line(message: Event) -> bytes:
    return msgspec.json.encode(message) + b"\n"


INITIALIZE = _line(
    {
        "type": "control_request",
        "request_id": "initialize",
        "request": {"subtype": "initialize", "hooks": _HOOKS},
    }
)


class HookedParser(ClaudeParser):
    """Reads one try of a client that was sent INITIALIZE, and sends it the prompt."""

    replies = True

    def __init__(
        self,
        task: Task,
        reporter: Reporter,
        parser_settings: ParserSettings,
        *,
        prompt: str,
        agent: str | None,
        prefix: SharedPrefix,
    ) -> None:
        super().__init__(task, reporter, parser_settings)
        self._prompt, self._agent, self._prefix = prompt, agent, prefix
        self._is_initialized = False
        self._file: SessionFile | None = None
        self._instructions: set[str] = set()
        self._has_unseen_requests = False
        self._asked_totals = 0
        self._wants_totals: dict[str, tuple[Callable[[Event], None], asyncio.Event]] = {}
        self._waiting: set[asyncio.Task[None]] = set()

    def take(self, event: Event) -> None:
        match event:
            case {"type": "control_response", "response": {"request_id": str(id)} as response} if (
                id.startswith("totals")
            ):
                self._got_totals(id, response.get("response") or {})
            # A second prompt would be worked on and paid for again.
            case {"type": "control_response"} if not self._is_initialized:
                self._is_initialized = True
                self._initialized(event["response"])
            case {"type": "system", "subtype": "compact_boundary"}:
                self._has_unseen_requests = True
            case {"type": "control_request"} | {"request": {"subtype": "hook_callback"}}:
                self._called(checked(event["request_id"], str), event["request"])
            case {"type": "stream_event", "event": {"type": "message_start"}}:
                self._prefix.answered()
        super().take(event)

    def finish(self) -> None:
        for waiting in self._waiting:
            waiting.cancel()
        self._prefix.failed()
        super().finish()
        # On a busy machine the client sometimes calls no hook for the files that it starts with.
        for path in self._file.instructions() if self._file else ():
            self._report_instructions(path)

    def _report_instructions(self, path: object) -> None:
        if isinstance(path, str) and path not in self._instructions:
            self._instructions.add(path)
            self.reporter.read(ev.Access(instructions=(path,)))

    def _initialized(self, response: Event) -> None:
        about = response.get("response") or {}
        if response.get("subtype") != "success" or about.get("hooks_applied") is False:
            why = response.get("error") or "it takes no hooks"
            raise BackendError("setup", f"Claude Code cannot be supervised: {why}.")
        # Given an unknown type, the client would run its default agent.
        known = [agent["name"] for agent in about.get("agents", ())]
        if self._agent and known and self._agent not in known:
            message = f"agent type {self._agent!r} not found. Available agents: {', '.join(known)}"
            raise BackendError("unknown_agent_type", message)
        self._later(self._send_prompt())

    async def _send_prompt(self) -> None:
        if self.task.session and not self.task.rejections:
            await self._ask_totals(self.meter.begin_at)
        await self._prefix.wait()
        message = {"role": "user", "content": well_formed(self._prompt)}
        # `client_composed` delivers the text as it is: no /command runs and no @file is read.
        self.control.send(_line({"type": "user", "message": message, "client_composed": True}))

    def _called(self, id: str, request: Event) -> None:
        if request["subtype"] != "hook_callback":
            # Such as a question from an MCP server, which nobody is there to answer.
            return self._respond({"subtype": "error", "request_id": id, "error": "Not supported."})
        hook = request["input"]
        self._file = self._file or SessionFile(hook["transcript_path"])
        match hook["hook_event_name"]:
            case "InstructionsLoaded":
                self._report_instructions(checked(hook["file_path"], str))
            case "PreToolUse" if hook["tool_name"] != ANSWER_TOOL:
                return self._before_tool(id, hook, self._file)
            case "PostToolBatch":
                self.cwd = hook["cwd"]
                if ran := {call["tool_use_id"] for call in hook["tool_calls"]} & set(self.tools):
                    return self._later(self._before_request(id, ran, self._file))
                return self._reply(id, self._verdict())
            case "Stop":
                # A missing structured answer, or a hook of the user's, would start another request.
                return self._reply(id, self._verdict())
        return self._reply(id, {})

    def _before_tool(self, id: str, hook: Event, file: SessionFile) -> None:
        tool, name, given = hook["tool_use_id"], hook["tool_name"], hook["tool_input"]
        # Only now is it certain where an earlier `cd` has left the shell.
        self.cwd = hook["cwd"]
        self.describe_tool(tool, name, given)
        self._has_unseen_requests |= name in _SPENDING_TOOLS
        clamp = self.task.bash_command_clamp
        if clamp is not None and name == "Bash" and (why := objection(given["command"], clamp)):
            self.deny(hook)
            denial = {"permissionDecision": "deny", "permissionDecisionReason": why}
            self._reply(id, {"hookSpecificOutput": {"hookEventName": "PreToolUse", **denial}})
        elif self.tools[tool].writes:
            self._later(self._before_write(id, tool, file))
        else:
            self._reply(id, {})

    async def _before_write(self, id: str, tool: str, file: SessionFile) -> None:
        """An agent that goes on after a kill must know of every change that it began."""
        await file.has_call(tool)
        self._reply(id, {})

    async def _before_request(self, id: str, tools: set[str], file: SessionFile) -> None:
        if self._has_unseen_requests:
            self._has_unseen_requests = False
            await self._ask_totals(self.meter.catch_up)
        await file.has_results(tools)
        self._reply(id, self._verdict())

    async def _ask_totals(self, take: Callable[[Event], None]) -> None:
        """A late answer is dropped: the closing totals will have what it would have added."""
        self._asked_totals += 1
        id, answered = f"totals-{self._asked_totals}", asyncio.Event()
        self._wants_totals[id] = (take, answered)
        request = {"subtype": "get_usage", "skip_behaviors": True}
        self.control.send(_line({"type": "control_request", "request_id": id, "request": request}))
        with suppress(TimeoutError):
            await asyncio.wait_for(answered.wait(), _TOTALS_SECONDS)
        del self._wants_totals[id]

    def _got_totals(self, id: str, usage: Event) -> None:
        if id in self._wants_totals:
            take, answered = self._wants_totals[id]
            if (totals := usage.get("session", {}).get("model_usage")) is not None:
                take(totals)
            answered.set()

    def _verdict(self) -> Event:
        self.told_to_stop = self.reporter.must_stop()
        return _STOP if self.told_to_stop else {}

    def _reply(self, id: str, output: Event) -> None:
        self._respond({"subtype": "success", "request_id": id, "response": output})

    def _respond(self, response: Event) -> None:
        self.control.send(_line({"type": "control_response", "response": response}))

    def _later(self, step: Coroutine[None, None, None]) -> None:
        waiting = asyncio.create_task(step)
        self._waiting.add(waiting)
        waiting.add_done_callback(self._waiting.discard)
