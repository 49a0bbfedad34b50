"""What a running script has issued and what it waits for. Every command leaves through here.

Nothing that the garbage collector's timing could change may become a command.
"""

import asyncio
import json
import os
import sys
from collections import Counter
from contextvars import ContextVar
from typing import Any

from flowtape._recorder import limits
from flowtape._recorder.errors import FlowtapeError
from flowtape._recorder.script.child import OUT_OF_MEMORY, Outbox
from flowtape._recorder.script.python import failures
from flowtape._recorder.script.python.event_loop import Loop

_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode


class NotInWorkflow(FlowtapeError):
    """agent(), or another primitive, was called by code that flowtape is not running."""


class AgentError(Exception):
    """agent() or workflow() cannot give what the script asked for, through the script's fault."""


class Session:
    def __init__(self, outbox: Outbox) -> None:
        self.loop = Loop(self._set_timer, self._clear_timer, self._callback_failed)  # type: ignore[abstract]
        self.after = 0
        self.ended = False
        self.collecting = False
        self.issued: Counter[str] = Counter()
        # By number: the future that waits, and what to call the call in the log.
        self.calls: dict[int, tuple[asyncio.Future[Any], dict[str, Any]]] = {}
        self.children: dict[int, asyncio.Future[Any]] = {}
        # Coroutines of primitives that nothing has awaited yet, with their scope and line.
        self.unstarted: dict[object, tuple[Any, Scope, int | None]] = {}
        self.budget: int | None = None
        self.spent = 0
        # An attempt in journal format 1 replays as it ran, with the words and limits of then.
        self.is_format_1 = False
        self._logged = 0
        self._outbox = outbox
        self._schema_ids: dict[str, str] = {}

    def issue(self, command: dict[str, Any]) -> None:
        if self.ended:
            return
        if self.issued[event := command["event"]] >= limits.COMMANDS:
            self._exceed(f"issued more than {limits.COMMANDS} {event}s")
        text = self._json(command)
        if event in ("log", "phase") and not self.is_format_1:
            self._logged += len(text)
            if self._logged > limits.LOG_CHARACTERS:
                self._exceed(f"logged more than {limits.LOG_CHARACTERS} characters")
        self._outbox.add(text.encode())
        self.issued[event] += 1

    def _exceed(self, limit: str) -> None:
        message, position = f"The script {limit}", failures.running_at(sys._getframe())
        self.fail({"kind": "limit", "message": message, "position": position})
        raise RuntimeError(message)

    def ask(self, event: str, command: dict[str, Any]) -> int:
        """Issue a command that a delivery will answer, and return its number."""
        number = self.issued[event] + 1
        self.issue({"event": event, event: number, **command})
        return number

    def schema_id(self, schema: Any) -> str:
        if (text := _encode(schema)) not in self._schema_ids:
            name = str(len(self._schema_ids) + 1)
            if not self.ended:
                self._post({"event": "schema", "id": name, "schema": schema})
            self._schema_ids[text] = name
        return self._schema_ids[text]

    def log(self, text: str, swallowed: bool = False) -> None:
        if not self.collecting:
            self.issue({"event": "log", "text": failures.repeatable(text), "swallowed": swallowed})

    def end(self, command: dict[str, Any]) -> None:
        if not self.ended:
            self._post(command)
            self.ended = True
            self.loop.stop_running()

    def fail(self, failure: dict[str, Any]) -> None:
        self.end({"event": "throw", "error": failure})

    def _post(self, command: dict[str, Any]) -> None:
        self._outbox.add(self._json(command).encode())

    def _json(self, command: dict[str, Any]) -> str:
        command["after"] = self.after
        if len(text := _encode(command)) > limits.VALUE_CHARACTERS:
            raise ValueError(f"A value is longer than {limits.VALUE_CHARACTERS} characters as JSON")
        return text

    def _set_timer(self, ms: int) -> int:
        return self.ask("timer", {"ms": ms})

    def _clear_timer(self, timer: int) -> None:
        self.issue({"event": "clear", "timer": timer})

    def _callback_failed(self, error: BaseException) -> None:
        Scope(self, "").swallow("a timer's callback", error)


class Scope:
    """One script: the main one, or a child, whose calls all belong to one phase."""

    def __init__(
        self, session: Session, path: str, child: int = 0, name: str = "", phase: str | None = None
    ) -> None:
        self.session, self.path, self.child = session, path, child
        self.name, self.phase = name, phase

    def say(self, text: str, swallowed: bool = False) -> None:
        self.session.log(f"[{self.name}] {text}" if self.child else text, swallowed)

    def swallow(self, what: str, error: BaseException) -> None:
        die_if_out_of_memory(error)
        self.say(f"{what} failed: {failures.message_of(error)}", swallowed=True)

    def line(self) -> int | None:
        """Return the line of this script that is running."""
        frame: Any = sys._getframe(1)
        while frame and frame.f_code.co_filename != self.path:
            frame = frame.f_back
        return frame.f_lineno if frame else None


SCOPE: ContextVar[Scope | None] = ContextVar("scope", default=None)


def scope_for(primitive: str) -> Scope:
    if scope := SCOPE.get():
        return scope
    raise NotInWorkflow(
        f"{primitive} works only in a workflow that flowtape is running, on its main thread."
        " Start this one with `flowtape run FILE` or flowtape.run(FILE)."
    )


def die_if_out_of_memory(error: BaseException) -> None:
    if isinstance(error, MemoryError):
        os._exit(OUT_OF_MEMORY)
