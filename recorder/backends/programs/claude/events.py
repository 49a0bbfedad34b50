"""Reads the events of `claude -p`: its requests, its tool calls and its answer."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from flowtape._recorder.backends.contract import BackendError, ErrorKind, Reporter, Task
from flowtape._recorder.backends.messages import ANSWER_TOOL, EDIT_TOOLS, tool_subject
from flowtape._recorder.backends.programs.claude.errors import KINDS, failure_of
from flowtape._recorder.backends.programs.claude.tools import claims_in, use_of
from flowtape._recorder.backends.programs.claude.usage import Meter
from flowtape._recorder.backends.programs.event_stream import Event, EventParser, checked, is_amount
from flowtape._recorder.backends.programs.process import Exit
from flowtape._recorder.backends.programs.rewrites import Rewrites
from flowtape._recorder.redaction import Redact
from flowtape._recorder.settings import Price


class ParserSettings(Struct, frozen=True, kw_only=True):
    """What is the same for every try of an attempt."""

    redact: Redact
    home: Path
    prices: dict[str, Price]
    # Whether the client runs only the commands that it has found to be read-only.
    shell_only_reads: bool


def stopped() -> BackendError:
    return BackendError("stopped", "The agent was stopped before its next request.")


class ClaudeParser(EventParser):
    """Reads one try."""

    def __init__(self, task: Task, reporter: Reporter, parser_settings: ParserSettings) -> None:
        super().__init__(task, reporter, parser_settings.redact)
        self._parser_settings = parser_settings
        self.meter = Meter(task, reporter, parser_settings.prices)
        # Where the agent's shell stands.
        self.cwd = task.cwd
        self.told_to_stop = False
        # The commands that may have written, for all that flowtape can tell.
        self._may_have_written: set[str] = set()
        # The edit tools that are running, and the file of each.
        self._editing: dict[str, tuple[str, Rewrites]] = {}
        self._result: Event | None = None
        self._failure: BackendError | None = None
        self._error: str | None = None
        self._resets_at: float | None = None
        self._text: str | None = None
        # Text that the output limit cut off, which the client then has the model continue.
        self._beginning = ""
        self._output: Any = None

    def take(self, event: Event) -> None:
        match checked(event.get("type", ""), str):
            case "stream_event":
                self._stream(event["event"])
            case "assistant":
                self._assistant(event)
            case "user":
                self._tool_results(event["message"]["content"], event.get("tool_use_result"))
            case "system":
                self._system(event)
            case "rate_limit_event":
                limit = event.get("rate_limit_info") or {}
                spent = limit.get("status") == "rejected" and not limit.get("isUsingOverage")
                resets_at = limit.get("resetsAt")
                self._resets_at = resets_at if spent and is_amount(resets_at) else None
            case "result":
                self._take_result(event)

    def _system(self, event: Event) -> None:
        match event.get("subtype"):
            case "init":
                self.session = event.get("session_id")
                self.meter.model = str(event.get("model") or self.meter.model)
            case "status" if event.get("status") == "requesting":
                self.meter.asked()
            case "api_retry":
                self.meter.failed(KINDS.get(event.get("error"), "connection"))
            case "permission_denied":
                self.deny(event)

    def _stream(self, event: Event) -> None:
        if event["type"] == "message_start":
            self._text = None
            self.meter.started(event["message"])
        elif event["type"] == "message_delta":
            stop = event["delta"].get("stop_reason")
            self.meter.ended(event.get("usage"), stop)
            if stop == "max_tokens":
                self._beginning, self._text = self._beginning + (self._text or ""), None
                # The client asks for the rest at once, and has no hook there to wait in.
                if self.reporter.must_stop():
                    raise stopped()

    def _assistant(self, event: Event) -> None:
        message = event["message"]
        if event.get("error") or message.get("model") == "<synthetic>":
            self._error = str(event.get("error") or "") or None
            return
        self.meter.count(message, is_streamed=not event.get("parent_tool_use_id"))
        for block in message["content"]:
            if block["type"] == "text" and not event.get("parent_tool_use_id"):
                self._text = checked(block["text"], str)
            elif block["type"] == "tool_use" and block["name"] == ANSWER_TOOL:
                self._output = block["input"]
            elif block["type"] == "tool_use" and block["id"] not in self.tools:
                self.describe_tool(block["id"], block["name"], block.get("input"))

    def describe_tool(self, id: str, name: str, given: Any) -> None:
        """Report a tool call as running, or correct that report."""
        use = use_of(name, given, self.cwd, self._parser_settings.home)
        self.cwd, writes = use.cwd or self.cwd, use.writes
        if name == "Bash" and writes:
            self._may_have_written.add(id)
            writes = not (self._parser_settings.shell_only_reads or self.task.read_only)
        if not (tool := self.tools.get(id)):
            self.begin_tool(id, name, tool_subject(given), writes=writes, access=use.access)
        elif tool.state == "running" and (tool.writes, tool.access) != (writes, use.access):
            self.amend_tool(id, writes=writes, access=use.access)
        if name in EDIT_TOOLS and use.access.edited and self.tools[id].state == "running":
            path, rewrites = self._editing.setdefault(id, (use.access.edited[0], Rewrites()))
            self.report_edits(id, rewrites, ((path, each) for each in claims_in(given)))

    def _tool_results(self, content: Any, result: Any) -> None:
        for block in content if isinstance(content, list) else ():
            if block["type"] == "tool_result":
                self._beginning, self._text = "", None
                if (id := block["tool_use_id"]) in self._editing:
                    path, rewrites = self._editing.pop(id)
                    self.report_edits(id, rewrites, ((path, each) for each in claims_in(result)))
                self.end_tool(id, "failed" if block.get("is_error") else "done")

    def deny(self, denial: Event) -> None:
        if (id := denial["tool_use_id"]) not in self.tools:
            self.describe_tool(id, denial["tool_name"], denial.get("tool_input"))
        self.end_tool(id, "denied")

    def _take_result(self, result: Event) -> None:
        for denial in result.get("permission_denials") or ():
            self.deny(denial)
        # The client's own tally of the calls that ran tells whether its commands only read.
        if ran := (result.get("tool_calls") or {}).get("not_refused"):
            writes = bool(ran.get("may_change") or ran.get("sent"))
            for id, tool in self.tools.items():
                if (
                    id in self._may_have_written
                    and tool.state != "denied"
                    and tool.writes != writes
                ):
                    self.amend_tool(id, writes=writes)
        self.meter.take_totals(result)
        if self._text is None and result.get("result") is not None:
            checked(result["result"], str)
        self._result, self._failure = result, failure_of(result, self._error, self._resets_at)
        self.conclude()

    def finish(self) -> None:
        failure = self._failure
        if failure and self._error and failure.kind not in ("refusal", "output_limit"):
            self.meter.failed(failure.kind)
        self.meter.has_gaps |= self.missed_something
        self.meter.finish(concluded=self._result is not None, failed=failure is not None)

    def answer(self, ending: Exit) -> Any:
        result = self._result
        if result is None:
            # A client that exits before its first event has refused its flags or its settings.
            kind: ErrorKind = "agent" if self.session or ending.code < 0 else "setup"
            raise BackendError(kind, f"No result: {ending.describe('claude', self.redact)}")
        if self._failure:
            raise self._failure
        if self.task.schema is not None:
            output = result.get("structured_output", self._output)
            if output is not None:
                return output
        # The client calls it a success, with an empty result.
        if result.get("terminal_reason") == "hook_stopped":
            raise stopped() if self.told_to_stop else BackendError("agent", "A hook stopped it.")
        # The result joins the last message's text blocks; the dialect wants the last alone.
        return (result.get("result") or "") if self._text is None else self._beginning + self._text
