"""What a coding client prints: JSON events, one to a line."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, Literal, TypeVar

import msgspec
import orjson

from flowtape._recorder.backends.contract import BackendError, Reporter, Task
from flowtape._recorder.backends.messages import tool_summary
from flowtape._recorder.backends.programs.process import MAX_OUTPUT, Control, Exit, too_much_output
from flowtape._recorder.backends.programs.rewrites import Claim, Rewrites
from flowtape._recorder.journal import events as ev
from flowtape._recorder.platform import clock
from flowtape._recorder.redaction import Redact
from flowtape._recorder.values import has_more_items, well_formed_json

Event = dict[str, Any]
ToolEnding = Literal["done", "failed", "denied"]
T = TypeVar("T")

# Bytes that one try may print in all. Its transcript is about as large.
_MAX_STREAM = 1 << 30
# Values in one event. Decoded, the smallest takes forty times the memory of its text.
_MAX_VALUES = 2_000_000
# What a parser raises when a field is not of the kind that it expects.
ODD_SHAPE = (AttributeError, LookupError, TypeError, ValueError, ArithmeticError, RecursionError)


class EventParser(ABC):
    """Reports the requests and tools in one try's events, and then gives its answer."""

    # Whether it goes on writing to the client through `control`, so that stdin must stay open.
    replies = False
    # Whether the transcript has each event as it came. If not, the parser calls `transcribe`.
    verbatim = True
    # How an event begins, which tells a damaged one from a stray line of text.
    opening = '{"type":'

    def __init__(self, task: Task, reporter: Reporter, redact: Redact) -> None:
        self.task, self.reporter, self.redact = task, reporter, redact
        self.control = Control()
        self.transcribe: Callable[[Event], None] = lambda _: None
        # The client's id for the conversation, once the client has named it.
        self.session: str | None = None
        self.tools: dict[str, ev.ToolUsed] = {}
        # Whether something that the client said could not be read. It may have held usage.
        self.missed_something = False

    @abstractmethod
    def take(self, event: Event) -> None:
        """Follow an event. Raising BackendError ends the client."""

    @abstractmethod
    def finish(self) -> None:
        """Report what is still unreported. The client has ended, however that came about."""

    @abstractmethod
    def answer(self, ending: Exit) -> Any:
        """Return the answer of a client that exited or had concluded, or raise BackendError."""

    def conclude(self) -> None:
        """Say that the try's outcome is known. Nothing that the client does next can spoil it."""
        self.control.ask_to_exit()

    def begin_tool(
        self,
        id: str,
        name: str,
        subject: str | None,
        *,
        writes: bool,
        access: ev.Access | None = None,
    ) -> None:
        if id not in self.tools:
            now = clock.now()
            self.tools[id] = ev.ToolUsed(
                call=self.task.call,
                id=id,
                name=name,
                state="running",
                writes=writes,
                summary=tool_summary(subject, self.redact),
                access=access,
                started=now,
                at=now,
            )
            self.reporter.record(self.tools[id])

    def end_tool(self, id: str, state: ToolEnding, **changes: Any) -> None:
        # A denial also shows as a failure, before or after it is named as one.
        if id in self.tools and self.tools[id].state not in (state, "denied"):
            if state == "denied":
                changes |= {"writes": False, "access": ev.Access()}
            self.amend_tool(id, state=state, at=clock.now(), **changes)

    def report_edits(
        self, id: str, rewrites: Rewrites, claims: Iterable[tuple[str, Claim]]
    ) -> None:
        """Journal what an edit tool says that it does to each file, as soon as that is known."""
        if (found := rewrites.add(claims)) != self.tools[id].rewrites:
            self.amend_tool(id, rewrites=found)

    def amend_tool(self, id: str, **changes: Any) -> None:
        self.tools[id] = msgspec.structs.replace(self.tools[id], **changes)
        self.reporter.record(self.tools[id])


class EventStream:
    """Cuts output into events, for the transcript and the parser."""

    def __init__(self, parser: EventParser) -> None:
        self._parser = parser
        self._pending = bytearray()
        self._received = 0
        # Whether an event has had the protocol's own key. What comes earlier is another program's.
        self._has_begun = False
        self._transcript = None
        parser.transcribe = self._transcribe
        if path := parser.task.transcript:
            try:
                self._transcript = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            except OSError as error:
                raise _unwritable(error) from None

    def feed(self, chunk: bytes) -> None:
        self._pending += chunk
        self._received += len(chunk)
        if self._received > _MAX_STREAM:
            raise BackendError("output_limit", f"The client wrote over {_MAX_STREAM >> 30} GB.")
        if len(self._pending) > MAX_OUTPUT:
            raise too_much_output()
        if self._transcript is not None:
            # Its time tells watchers when the client last spoke, also in the middle of a message.
            with suppress(OSError):
                os.utime(self._transcript)
        if b"\n" in chunk:
            *lines, self._pending = self._pending.split(b"\n")
            for line in filter(bytearray.strip, lines):
                self._take(line.decode(errors="replace"))

    def end(self) -> None:
        """Take a last line that has no end. If it is torn, how the client ended says more."""
        line, self._pending = self._pending, bytearray()
        if line.strip():
            self._take(line.decode(errors="replace"), may_be_torn=True)

    def close(self) -> None:
        if self._transcript is not None:
            os.close(self._transcript)

    def _transcribe(self, event: Event) -> None:
        if self._transcript is not None:
            text = self._parser.redact(_encoded(event))
            try:
                os.write(self._transcript, f"{text}\n".encode())
            except OSError as error:
                raise _unwritable(error) from None

    def _take(self, line: str, *, may_be_torn: bool = False) -> None:
        event, opening = decode_event(line.removeprefix("\ufeff")), self._parser.opening
        if event is None and not self._has_begun and opening in line:
            # A wrapper or a profile may leave its text unended, as when it sets a terminal's title.
            banner, brace, rest = line.partition('{"')
            if event := decode_event(brace + rest):
                self._transcribe({"type": "text", "text": banner})
        if event is None:
            self._transcribe({"type": "text", "text": line})
            # It may have been the answer, or a question after which nothing more comes.
            if opening in line or (self._has_begun and line.startswith('{"')):
                self._parser.missed_something = True
                if not may_be_torn:
                    raise BackendError("agent", self._not_json(line))
            return
        self._has_begun = self._has_begun or opening.strip('{":') in event
        # A message that arrives in pieces is printed whole as well.
        if self._parser.verbatim and event.get("type") != "stream_event":
            self._transcribe(event)
        try:
            self._parser.take(event)
        except ODD_SHAPE as error:
            self._parser.missed_something = True
            raise BackendError(
                "agent", f"The client printed a {_type_of(event)!r} event of unknown shape."
            ) from error

    def _not_json(self, line: str) -> str:
        # Redacted first, since a secret that is cut in two would pass.
        start = self._parser.redact(line)[:60]
        return f"The client sent a message that is not valid JSON. It begins {start!r}."


def decode_event(line: str) -> Event | None:
    """Return the JSON object on a line, or None if it holds something else."""
    if has_more_items(line, _MAX_VALUES):
        raise BackendError("output_limit", f"The client wrote over {_MAX_VALUES:,} values at once.")
    try:
        event = orjson.loads(well_formed_json(line))
    except orjson.JSONDecodeError:
        return None
    return event if isinstance(event, dict) else None


def checked(value: Any, kind: type[T]) -> T:
    """Return a field's value. One of another kind is an ODD_SHAPE, and is never converted."""
    if not isinstance(value, kind):
        raise TypeError(f"{type(value).__name__} is not {kind.__name__}")
    return value


def is_amount(value: Any) -> bool:
    """Return whether a value can be a count, a cost or a time."""
    return type(value) in (int, float) and 0 <= value <= ev.LARGEST


def count_in(usage: Event, name: str, *, needed: bool = False) -> int:
    """Return a count of tokens. One that cannot be true is an ODD_SHAPE."""
    if (value := usage.get(name)) is None and not needed:
        return 0
    if value is None or not is_amount(value):
        raise ValueError(f"{name} is no count")
    return int(value)


def _encoded(event: Event) -> str:
    try:
        return orjson.dumps(event).decode()
    except orjson.JSONEncodeError:
        text = f"(a {_type_of(event)!r} event that is too deeply nested to store)"
        return orjson.dumps({"type": "text", "text": text}).decode()


def _type_of(event: Event) -> str:
    kind = event.get("type") or event.get("method")
    return kind[:100] if isinstance(kind, str) else "nameless"


def _unwritable(error: OSError) -> BackendError:
    return BackendError("setup", f"The agent's transcript cannot be written: {error}")
