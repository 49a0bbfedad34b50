"""The rows of Claude Code's files, as far as they are used.

The format is undocumented, so every field is optional and unknown ones are ignored. A row that
cannot be read is never guessed at: it is skipped, and its line is reported.
"""

import errno
import os
import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from io import BufferedReader, FileIO
from pathlib import Path
from typing import Annotated, Any, BinaryIO, TypeVar

import msgspec
from msgspec import UNSET, Meta, Struct

from flowtape._recorder import limits, values
from flowtape._recorder.errors import JournalError
from flowtape._recorder.reading import IS_UTF16, is_utf16

T = TypeVar("T")
Count = Annotated[int, Meta(ge=0, le=2**40)] | None
Milliseconds = Annotated[float, Meta(ge=0, le=2**42)] | None

# Bytes of a line, or of a run file. There is room for a value of the largest size and its row.
LONGEST_ROW = 2 * limits.VALUE_CHARACTERS

_READ_WHOLE = 1 << 20
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


class Camel(Struct, kw_only=True, gc=False, rename="camel"):
    """The client's own fields are in camel case; those of the API's messages are not."""


class JournalLine(Camel):
    type: str
    key: str | None = None
    agent_id: str | None = None
    label: str | None = None
    phase: str | None = None
    result: Any = UNSET
    input_sha256: str | None = None
    follows_failure: bool | None = None
    # Clients that do not write this end the reuse at a failed call.
    marks_followers: bool | None = None


class ProgressRow(Camel):
    """A run file's row for one call, or for a phase."""

    type: str = ""
    index: Count = None
    label: str | None = None
    phase_title: str | None = None
    agent_id: str | None = None
    model: str | None = None
    state: str | None = None
    cached: bool | None = None
    started_at: Milliseconds = None
    last_progress_at: Milliseconds = None
    prompt_preview: str | None = None
    result_preview: str | None = None
    error: str | None = None


class RunFile(Camel):
    run_id: str | None = None
    task_id: str | None = None
    workflow_name: str | None = None
    summary: str | None = None
    script: str | None = None
    script_path: str | None = None
    args: Any = UNSET
    status: str | None = None
    result: Any = UNSET
    error: str | None = None
    logs: list[str] | None = None
    start_time: Milliseconds = None
    timestamp: str | None = None
    default_model: str | None = None
    workflow_progress: list[ProgressRow] | None = None


class UsageDetails(Struct, gc=False, omit_defaults=True):
    ephemeral_1h_input_tokens: Count = None
    thinking_tokens: Count = None
    web_search_requests: Count = None


class ApiUsage(Struct, gc=False, omit_defaults=True):
    """A message's usage, or that of one of its `iterations`, which has a type and a model."""

    input_tokens: Count = None
    output_tokens: Count = None
    cache_read_input_tokens: Count = None
    cache_creation_input_tokens: Count = None
    cache_creation: UsageDetails | None = None
    output_tokens_details: UsageDetails | None = None
    server_tool_use: UsageDetails | None = None
    service_tier: str | None = None
    speed: str | None = None
    inference_geo: str | None = None
    iterations: "list[ApiUsage] | None" = None
    type: str | None = None
    model: str | None = None


class Block(Struct, gc=False):
    type: str = ""
    text: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    is_error: bool | None = None


class Message(Struct, gc=False):
    id: str | None = None
    model: str | None = None
    content: str | list[Block] | None = None
    stop_reason: str | None = None
    usage: ApiUsage | None = None

    @property
    def blocks(self) -> list[Block]:
        content = self.content
        return [Block("text", content)] if isinstance(content, str) else content or []

    @property
    def text(self) -> str:
        if isinstance(self.content, str):
            return self.content
        return "\n".join(block.text for block in self.blocks if block.text is not None)


class Attachment(Struct, gc=False):
    type: str = ""
    message: Any = None


class TranscriptRow(Camel):
    """A transcript's row for what the user, a tool or the model said."""

    type: str = ""
    message: Message | None = None
    timestamp: str | None = None
    session_id: str | None = None
    version: str | None = None
    cwd: str | None = None
    is_meta: bool | None = None
    is_compact_summary: bool | None = None
    attachment: Attachment | None = None
    requested_model: str | None = None
    is_api_error_message: bool | None = None
    api_error_status: Count = None
    tool_denial_kind: str | None = None


class SessionRow(TranscriptRow):
    """A row of the main transcript. A queued notification has `content` in place of a message."""

    content: Any = None
    tool_use_result: Any = None


def decode(text: bytes, kind: type[T]) -> T | None:
    """Return a JSON text as a `kind`, or None if it is not one, or is too large."""
    if len(text) > LONGEST_ROW or values.has_more_items(text, limits.ITEMS):
        return None
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        pass
    # JavaScript writes lone surrogates, which only the slow parser takes.
    try:
        return msgspec.convert(values.parse(text.decode("utf-8-sig")), kind)
    except (ValueError, msgspec.ValidationError):
        return None


def read_bytes(path: Path) -> bytes:
    """Return a file's content, or of a longer one just enough that `decode` refuses it."""
    try:
        with _opened(path) as file:
            size = min(os.fstat(file.fileno()).st_size, LONGEST_ROW + len(BOM_UTF8))
            return file.read(size + 1).removeprefix(BOM_UTF8)
    except OSError as error:
        raise _unreadable(path, error) from None


def lines_of(path: Path) -> Iterator[bytes]:
    """Yield each line, or of a longer one just enough that `decode` refuses it."""
    try:
        with _opened(path, 1 << 18) as file:
            while line := file.readline(LONGEST_ROW + 1):
                yield line
                while line and not line.endswith(b"\n") and len(line) > LONGEST_ROW:
                    line = file.readline(LONGEST_ROW + 1)
    except OSError as error:
        raise _unreadable(path, error) from None


@contextmanager
def _opened(path: Path, buffer: int = 1 << 13) -> Iterator[BinaryIO]:
    with BufferedReader(FileIO(path), buffer) as file:
        if is_utf16(file.peek()):
            raise OSError(errno.EILSEQ, IS_UTF16)
        yield file


def lines_except(path: Path, unwanted: re.Pattern[bytes]) -> Iterator[bytes]:
    """Yield the lines that do not start with a match. Of a short file, no other is even copied."""
    try:
        with open(path, "rb", 0) as file:
            is_short = os.fstat(file.fileno()).st_size <= _READ_WHOLE
            text = file.readall() if is_short else b""
    except OSError as error:
        raise _unreadable(path, error) from None
    if not is_short or is_utf16(text):
        yield from (line for line in lines_of(path) if not unwanted.match(line))
    start, size, is_unwanted = 0, len(text), unwanted.match
    while start < size:
        end = text.find(b"\n", start) + 1 or size
        if not is_unwanted(text, start, end):
            yield text[start:end]
        start = end


def _unreadable(path: Path, error: OSError) -> JournalError:
    return JournalError(f"Cannot read {path}: {error.strerror}.")


def moment(when: str | float | None) -> int:
    """Return an ISO time, or one in milliseconds, as a journal's time. 0 is unknown."""
    if not isinstance(when, str):
        return int((when or 0) * 1000)
    try:
        at = (datetime.fromisoformat(when) - _EPOCH) // _MICROSECOND
    except (ValueError, TypeError, OverflowError):
        return 0
    return at if 0 < at < 2**52 else 0
