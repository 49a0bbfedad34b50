"""One whole try of each coding client, and a way to read it, or a damaged copy, with no process."""

import asyncio
import json
from datetime import date

import msgspec

from flowtape._recorder.backends.contract import BackendError, Task
from flowtape._recorder.backends.programs.acp import gemini, opencode
from flowtape._recorder.backends.programs.acp.conversation import Conversation
from flowtape._recorder.backends.programs.acp.grants import Grants
from flowtape._recorder.backends.programs.claude.events import ParserSettings
from flowtape._recorder.backends.programs.claude.hooks import HookedParser
from flowtape._recorder.backends.programs.claude.prefix import SharedPrefix
from flowtape._recorder.backends.programs.client import Client
from flowtape._recorder.backends.programs.codex.events import CodexParser
from flowtape._recorder.backends.programs.codex.project import read_project
from flowtape._recorder.backends.programs.codex.sessions import SessionLog
from flowtape._recorder.backends.programs.process import Exit
from flowtape._recorder.backends.validation import valid_error, valid_report
from flowtape._recorder.journal import events as ev
from flowtape._recorder.settings import Settings
from flowtape._recorder.workspace.paths import relative_access

ANSWER = "the answer"
THREAD = "01a2e125-7dcb-79f3-8a03-af07cf81b9cf"
OLD, NEW, DIFF = "a\nb\n", "a\nB\n", "@@ -1,2 +1,2 @@\n a\n-b\n+B\n"
# What each try spends.
TOKENS = 2240


def claude(folder, *, fails=False):
    model, file = "claude-haiku-4-5", f"{folder}/f"
    edit = {"file_path": file, "old_string": "b", "new_string": "B"}

    def request(id, block, stop):
        usage = {"input_tokens": 100, "cache_read_input_tokens": 1000, "output_tokens": 1}
        message = {"id": id, "model": model, "stop_reason": None, "usage": usage}
        delta = {"delta": {"stop_reason": stop}, "usage": {"output_tokens": 20}}
        yield {"type": "system", "subtype": "status", "status": "requesting"}
        yield {"type": "stream_event", "event": {"type": "message_start", "message": message}}
        yield {"type": "assistant", "message": message | {"content": [block]}}
        yield {"type": "stream_event", "event": {"type": "message_delta", **delta}}

    def hook(name, **fields):
        given = {"hook_event_name": name, "transcript_path": f"{folder}/session", "cwd": folder}
        request = {"subtype": "hook_callback", "input": given | fields}
        return {"type": "control_request", "request_id": name, "request": request}

    ready = {"subtype": "success", "request_id": "initialize", "response": {"agents": []}}
    outcome = {"content": [{"type": "tool_result", "tool_use_id": "t"}]}
    edited = {"oldString": "b", "newString": "B", "originalFile": OLD}
    totals = {"inputTokens": 200, "cacheReadInputTokens": 2000, "outputTokens": 40}
    totals |= {"costUSD": 0.0006, "costBasis": "list"}
    result = {"type": "result", "subtype": "success", "is_error": fails, "result": ANSWER}
    limit = {"status": "rejected", "resetsAt": 2_000_000_000}
    failure = [
        {"type": "system", "subtype": "api_retry", "error": "rate_limit"},
        {"type": "rate_limit_event", "rate_limit_info": limit},
        {"type": "assistant", "error": "rate_limit", "message": {"model": "<synthetic>"}},
    ]
    return [
        {"type": "control_response", "response": ready},
        hook("InstructionsLoaded", file_path=f"{folder}/CLAUDE.md"),
        {"type": "system", "subtype": "init", "session_id": "s", "model": model},
        *request("a", {"type": "tool_use", "id": "t", "name": "Edit", "input": edit}, "tool_use"),
        hook("PreToolUse", tool_use_id="t", tool_name="Edit", tool_input=edit),
        {"type": "user", "message": outcome, "tool_use_result": edited},
        hook("PostToolBatch", tool_calls=[{"tool_use_id": "t"}]),
        *request("b", {"type": "text", "text": ANSWER}, "end_turn"),
        *(failure if fails else [hook("Stop")]),
        result | {"modelUsage": {model: totals}, "api_error_status": 429 if fails else None},
    ]


def codex(folder, *, fails=False):
    """Those with a timestamp are records of the session log."""

    def usage(requests):
        counts = {"input_tokens": 1100, "cached_input_tokens": 1000, "output_tokens": 20}
        return {name: count * requests for name, count in counts.items()}

    def record(kind, /, **payload):
        return {"timestamp": "2026-01-01T00:00:00.000Z", "type": kind, "payload": payload}

    def item(id, kind, **fields):
        return {"type": "item.completed", "item": {"id": id, "type": kind, **fields}}

    def effect(id, kind, **fields):
        return record("event_msg", type="item_completed", item={"id": id, "type": kind, **fields})

    file, limits = f"{folder}/f", {"primary": {"used_percent": 100.0, "resets_at": 2_000_000_000}}
    change = {"type": "update", "unified_diff": DIFF, "move_path": None}
    patch = {"type": "custom_tool_call", "name": "apply_patch", "input": "*** Update File: f"}
    command = {"type": "function_call", "name": "exec_command", "arguments": '{"cmd": "cat f"}'}
    failed = {"type": "turn.failed", "error": {"message": "You’ve hit your usage limit."}}
    return [
        {"type": "thread.started", "thread_id": THREAD},
        record("turn_context", model="gpt-5"),
        item("0", "agent_message", text="I will look first."),
        record("response_item", call_id="p", **patch),
        record("response_item", call_id="c", **command),
        record("token_usage_record", usage=usage(1), thread_token_usage=usage(1), response_id="a"),
        item("1", "file_change", changes=[{"path": file}], status="completed"),
        effect("p", "FileChange", changes={file: change}),
        item("2", "command_execution", command="cat f", status="completed"),
        effect("c", "CommandExecution", command=["cat", "f"], cwd=f"file://{folder}"),
        record("response_item", type="custom_tool_call_output", call_id="p", output=[{"text": ""}]),
        record("response_item", type="function_call_output", call_id="c", output=NEW),
        item("3", "agent_message", text=ANSWER),
        record("response_item", type="message", role="assistant"),
        record("token_usage_record", usage=usage(1), thread_token_usage=usage(2), response_id="b"),
        record("event_msg", type="token_count", info={}, rate_limits=limits),
        failed if fails else {"type": "turn.completed", "usage": usage(2)},
    ]


def acp(folder, *, fails=False):
    def update(kind, /, **fields):
        params = {"sessionId": "s", "update": {"sessionUpdate": kind, **fields}}
        return {"method": "session/update", "params": params}

    file = f"{folder}/f"
    tool = {"toolCallId": "replace__1", "title": "f", "kind": "edit", "locations": [{"path": file}]}
    tool["content"] = [{"type": "diff", "path": file, "oldText": OLD, "newText": NEW}]
    tool["rawInput"] = {"filepath": file, "diff": DIFF}
    options = [{"optionId": kind, "kind": kind} for kind in ("allow_once", "reject_once")]
    asked = {"sessionId": "s", "toolCall": tool, "options": options}
    total = {"inputTokens": 2200, "outputTokens": 30, "thoughtTokens": 10}
    part = {"model": "m", "token_count": {"input_tokens": 2200, "output_tokens": 30}}
    ended = {"stopReason": "end_turn", "usage": total, "_meta": {"quota": {"model_usage": [part]}}}
    error = {"code": 429, "message": "Rate limit", "data": {"details": "later"}}
    messages = [
        {"id": 1, "result": {"protocolVersion": 1}},
        {"id": 2, "result": {"sessionId": "s", "models": {"currentModelId": "m"}}},
        update("usage_update", used=1100, size=1048576),
        update("tool_call", status="pending", **tool),
        {"id": 0, "method": "session/request_permission", "params": asked},
        update("tool_call_update", toolCallId="replace__1", status="completed"),
        update("agent_message_chunk", content={"type": "text", "text": ANSWER[:4]}),
        update("agent_message_chunk", content={"type": "text", "text": ANSWER[4:]}),
        {"id": 3} | ({"error": error} if fails else {"result": ended}),
    ]
    return [{"jsonrpc": "2.0", **each} for each in messages]


STREAMS = {"claude": claude, "codex": codex, "gemini": acp, "opencode": acp}


class Heard:
    """Reads a client's lines and its log. What is reported must be fit for the journal."""

    @classmethod
    def of(cls, name, folder, events, damaged=(), **options):
        """`damaged` has, by an event's index, the line that takes its place."""
        lines, log = [], []
        for index, event in enumerate(events):
            line = damaged[index] if index in damaged else json.dumps(event).encode()
            (log if "timestamp" in event else lines).append(line)
        return cls(name, folder, lines, log, **options)

    def __init__(self, name, folder, lines, log=(), session=None):
        self.requests, self.tools, self.reads = [], {}, []
        self.answer = self.error = None
        self._folder, self._lines, self._session = folder, lines, session
        if not (day := folder / f"sessions/{date.today():%Y/%m/%d}").exists():
            day.mkdir(parents=True)
            (folder / "f").write_text(OLD)
            (folder / "session").write_text('"id":"t" "tool_use_id":"t"\n')
        if name == "codex":
            (day / f"rollout-{THREAD}.jsonl").write_bytes(b"".join(line + b"\n" for line in log))
        asyncio.run(self._ask(name))

    async def _ask(self, name):
        client = Client(name, name, {}, program=name, redact=str)
        client.launcher = self
        self.parser = parser = self._parser(name)
        try:
            self.answer = await client.run([], b"", parser)
        except BackendError as error:
            self.error = valid_error(error)

    def _parser(self, name):
        folder, settings = self._folder, Settings(permission_mode="acceptEdits")
        task = Task(call=1, prompt="p", cwd=str(folder), session=self._session)
        home = {"HOME": str(folder)}
        if name == "claude":
            same = ParserSettings(redact=str, home=folder, prices={}, shell_only_reads=False)
            return HookedParser(task, self, same, prompt="p", agent=None, prefix=SharedPrefix())
        if name == "codex":
            project = read_project(folder, folder, home, sandbox="workspace-write", trusted=False)
            return CodexParser(task, self, str, SessionLog(folder, None), project)
        given = (task, Grants.of_run(settings), folder)
        is_gemini = name == "gemini"
        profile = gemini._Gemini(settings, *given) if is_gemini else opencode._OpenCode(*given)
        profile._environment = home
        return Conversation(profile, "p", self, str)

    async def run(self, _, *, control, output, **__):
        """In the place of the launcher."""
        self.control = control
        for line in self._lines:
            output(line + b"\n")
            await asyncio.sleep(0)
        return Exit(0, "")

    def record(self, event):
        event = valid_report(event, 1)
        if isinstance(event, ev.RequestMade):
            self.requests.append(event)
        else:
            self.tools[event.id] = event
            self._fit(event.access or ev.Access())

    def read(self, access):
        self.reads.append(self._fit(access))

    def _fit(self, access):
        text = msgspec.json.encode(relative_access(access, str(self._folder)))
        return msgspec.json.decode(text, type=ev.Access)

    def estimate(self, so_far):
        valid_report(so_far, 1)

    def must_stop(self):
        return False

    def session(self, *_):
        pass

    note = alive = session

    @property
    def tokens(self):
        """None if they are not said to be complete."""
        usages = [each.usage for each in self.requests]
        is_complete = usages and all(each.complete for each in usages)
        return sum(u.input_tokens + u.output_tokens for u in usages) if is_complete else None
