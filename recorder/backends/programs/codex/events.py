"""Reads the events of `codex exec`, and the session log that Codex keeps meanwhile.

The events give usage only as a total, and only on success. They name no model or service tier. The
log has all of these; without it, the total is reported.
"""

import re
import time
from datetime import datetime
from typing import Any

from flowtape._recorder.backends.contract import BackendError, ErrorKind, Reporter, Task
from flowtape._recorder.backends.programs.codex.errors import failure
from flowtape._recorder.backends.programs.codex.gate import Gate
from flowtape._recorder.backends.programs.codex.project import Project
from flowtape._recorder.backends.programs.codex.sessions import SessionLog
from flowtape._recorder.backends.programs.codex.tools import Tools
from flowtape._recorder.backends.programs.codex.usage import Meter
from flowtape._recorder.backends.programs.config_files import table
from flowtape._recorder.backends.programs.event_stream import (
    ODD_SHAPE,
    Event,
    EventParser,
    checked,
    is_amount,
)
from flowtape._recorder.backends.programs.process import Exit
from flowtape._recorder.journal import events as ev
from flowtape._recorder.platform import clock
from flowtape._recorder.redaction import Redact

_CANNOT_CONTINUE = re.compile(r"^Error: thread/(resume|fork)", re.MULTILINE)
_NOT_BILLED = ("rate_limit", "quota", "auth", "setup", "invalid_request", "server")
# How long a stop waits for a command that the agent left running. A server would never end.
_COMMAND_SECONDS = 300


class CodexParser(EventParser):
    """Reads one try."""

    def __init__(
        self, task: Task, reporter: Reporter, redact: Redact, log: SessionLog, project: Project
    ) -> None:
        super().__init__(task, reporter, redact)
        self.model: str = task.model or "unknown"
        # Whether the model has answered a request.
        self.answered = False
        self._log, self._project = log, project
        self._tools = Tools(self, project.sandbox_for(task))
        self._gate: Gate | None = None
        self._tier = log.settings.get("service_tier")
        self._asked_at = clock.now()
        self._searches = 0
        # Whether the model has said something for which no usage has been logged yet.
        self._usage_is_pending = False
        # Whether that was a tool call.
        self._called_a_tool = False
        # Whether the last tool of a request has just ended, so that another request is next.
        self._is_between_requests = False
        self._stop_by: float | None = None
        self._meter = Meter(continues=task.session is not None)
        self._is_completed = False
        self._resets_at: float | None = None
        self._error: str | None = None
        # Why flowtape ended the client.
        self._ended_for: Exception | None = None
        self._text = ""

    def take(self, event: Event) -> None:
        match checked(event["type"] if "item" in event else event.get("type", ""), str):
            case "thread.started" if self.session is None:
                self._start(checked(event["thread_id"], str))
            case "item.started" | "item.completed":
                item, ended = event["item"], event["type"] == "item.completed"
                is_message = checked(item["type"], str) == "agent_message"
                if is_message and ended and not self._is_completed:
                    self._text = checked(item["text"], str)
                self._tools.take_event(item, ended=ended)
            case "turn.completed":
                self._meter.take_total(event.get("usage"))
                self._is_completed, self._error = True, None
                self._let_exit()
            case "turn.failed" if not self._is_completed:
                self._error = str(event["error"]["message"])
                self._let_exit()
            case "error":
                self._error = str(event["message"])

    def _start(self, thread: str) -> None:
        self.session = thread
        if self.control.pid:
            self._gate = Gate(self.control.pid, lambda: self._log.path, self._may_go_on)
        self.reporter.session(thread)
        if files := self._project.instruction_files:
            self.reporter.read(ev.Access(instructions=tuple(dict.fromkeys(map(str, files)))))

    def _let_exit(self) -> None:
        if self._gate:
            self._gate.open()
        self.conclude()

    def _may_go_on(self) -> bool:
        """Read the log of the client, which is being held, and end it if it has to stop."""
        assert self._gate
        # Once Codex has been let go, a request is under way, and is left to finish.
        self._is_between_requests = False
        try:
            self._read_log()
            if self._stop_by is None:
                if not (self._is_between_requests and self.reporter.must_stop()):
                    return True
                self._stop_by = time.monotonic() + _COMMAND_SECONDS
                if not self._gate.was_in_time:
                    self._report(ev.Usage(complete=False))
            self._gate.hold()
            if self._gate.commands_are_running() and time.monotonic() < self._stop_by:
                self.reporter.alive()
                return False
            raise BackendError("stopped", "The agent was stopped between two requests.")
        except Exception as error:
            # Raised in a callback of the event loop, it would reach nobody.
            self._ended_for = error
            self._gate.end()
            return False

    def _read_log(self) -> None:
        for record in self._log.new_records(self.session) if self.session else ():
            self.reporter.alive()
            try:
                kind, at = checked(record["type"], str), _moment(record["timestamp"])
                self._take_record(kind, record["payload"], at)
            except ODD_SHAPE:
                # The log's format is Codex's own. The turn's total makes up for missed usage.
                self.missed_something = True
                self.reporter.read(ev.Access(everything=True))
                # To go on waiting for a tool's lost output would keep a cap from ever applying.
                if not (payload := table(record, "payload")) or "output" in payload:
                    self._settle_tools()

    def _settle_tools(self) -> None:
        try:
            self._tools.settle()
        except ODD_SHAPE:
            self.missed_something = True

    def _take_record(self, kind: str, payload: Event, at: int) -> None:
        match checked(payload.get("type", kind), str):
            case "turn_context":
                self.model, self._asked_at = checked(payload["model"], str), at
            case "thread_settings_applied":
                self._tier = payload["thread_settings"].get("service_tier")
            case "web_search_call":
                self._searches += (payload.get("action") or {}).get("type", "search") == "search"
            case "token_usage_record":
                self._take_usage(payload, at)
            case "token_count":
                if self._usage_is_pending and payload.get("info") is None:
                    # The server reports none, which a cap has to know.
                    self._usage_is_pending, self._is_between_requests = False, self._called_a_tool
                    stop = "tool_use" if self._called_a_tool else "end_turn"
                    self._report(ev.Usage(complete=False), at=at, stop=stop)
                limits = payload.get("rate_limits") or {}
                windows = filter(None, (limits.get("primary"), limits.get("secondary")))
                spent = [each["resets_at"] for each in windows if each["used_percent"] >= 100]
                self._resets_at = max(filter(is_amount, spent), default=None)
            case "item_completed":
                self._tools.take_effect(payload["item"])
            case "message" if payload["role"] == "assistant":
                self._take_response(is_call=self._tools.are_awaited)
            case "function_call" | "custom_tool_call":
                self._take_response(is_call=True)
                self._tools.take_call(payload)
            case "function_call_output" | "custom_tool_call_output" if self._tools.are_awaited:
                self._tools.take_output(payload["call_id"], payload["output"])
                self._asked_at, self._is_between_requests = at, not self._tools.are_awaited

    def _take_response(self, *, is_call: bool) -> None:
        self.answered = self._usage_is_pending = True
        self._called_a_tool, self._is_between_requests = is_call, False

    def _take_usage(self, payload: Event, at: int) -> None:
        if usage := self._meter.take_request(payload, self._searches):
            self._usage_is_pending = self._is_between_requests = False
            self._searches = 0
            self._report(usage, id=payload.get("response_id"), at=at)

    def finish(self) -> None:
        if self._gate:
            self._gate.close()
        self._read_log()
        was_asking = not (self._tools.are_awaited or self._stop_by)
        self._settle_tools()
        has_started = self.session or self._is_completed
        if self.missed_something or (has_started and self._log.path is None):
            self.reporter.read(ev.Access(everything=True))
        rest = self._meter.rest(has_gaps=self.missed_something, is_owed=self._usage_is_pending)
        if not self._is_completed and self.session and (self._error or was_asking):
            kind = self._failure().kind if self._error else None
            # A request that was turned away is free. One that broke off is not, nor counted.
            known = kind in _NOT_BILLED and self._log.path is not None
            self._report(ev.Usage(cost_usd=0.0 if known else None, complete=known), error=kind)
            if not known and rest == ev.Usage(complete=False):
                return
        if rest:
            self._report(rest, aggregated=True)

    def _report(self, usage: ev.Usage, at: int | None = None, **fields: Any) -> None:
        at = at or clock.now()
        self.reporter.record(
            ev.RequestMade(
                call=self.task.call,
                provider="openai",
                model=self.model,
                usage=usage,
                service_tier=None if self._tier in ("default", "auto") else self._tier,
                started=min(self._asked_at, at),
                at=at,
                **fields,
            )
        )
        self._asked_at = at

    def answer(self, ending: Exit) -> str:
        if self._is_completed:
            return self._text
        if self._ended_for:
            raise self._ended_for
        if self._error:
            raise self._failure()
        # Before its first event, the client was refusing its flags, configuration or thread.
        kind: ErrorKind = "agent" if self.session or ending.code < 0 else "setup"
        if kind == "setup" and self.task.session and _CANNOT_CONTINUE.search(ending.stderr):
            kind = "session_lost"
        raise BackendError(kind, f"No result: {ending.describe('codex', self.redact)}")

    def _failure(self) -> BackendError:
        return failure(self._error or "", self._resets_at, time.time())


def _moment(timestamp: str) -> int:
    return round(datetime.fromisoformat(timestamp).timestamp() * clock.SECOND)
