"""Searches a journal without folding it: only the lines that may hold the text are parsed.

So it checks no chain, and finds what a damaged journal still holds.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Literal

import msgspec
from msgspec import UNSET, Struct

from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.storage.needle import Needle, lines_with
from flowtape._recorder.journal.storage.reader import LINE_BYTES, UNREADABLE, decode_event

Field = Literal["prompt", "result", "error", "tool"]

BLOCK_BYTES = 1 << 20


class Match(Struct, frozen=True, gc=False):
    """`call` is None for the result or the error of the attempt itself."""

    run_id: str
    attempt: int
    call: int | None
    field: Field
    excerpt: str


def matches_in(journal: str, run_id: str, needle: Needle) -> list[Match]:
    """Return the first match in each prompt, result, error and tool call. It may raise OSError."""
    # A tool call has two events, and a call's last error is that of its last try.
    found: dict[Match, None] = {}
    # The excerpt of each prompt that matches, by attempt and call.
    prompts: dict[tuple[int, int], str] = {}
    attempt = 0

    def lines_in(block: bytes) -> set[int]:
        starts = needle.lines_in(block)
        return starts.union(lines_with(b'"repeat"', block)) if starts or prompts else starts

    for line in _likely_lines(journal, lines_in):
        try:
            event = decode_event(line)
            if type(event) is ev.AttemptStarted:
                attempt = event.number
                continue
            if type(event) is ev.CallRepeated:
                if excerpt := prompts.get((event.from_attempt, event.from_call)):
                    prompts[attempt, event.call] = excerpt
                    found[Match(run_id, attempt, event.call, "prompt", excerpt)] = None
                continue
            for field, value in _searched(event):
                if (excerpt := _excerpt(value, needle)) is not None:
                    call = getattr(event, "call", None)
                    found[Match(run_id, attempt, call, field, excerpt)] = None
                    if type(event) is ev.CallMade:
                        prompts[attempt, event.call] = excerpt
        except UNREADABLE:
            continue
    return list(found)


def transcripts_in(journal: str) -> dict[str, tuple[int, int]]:
    """Return the name of each transcript, with the attempt and the call that last wrote to it."""
    found, attempt = {}, 0
    for line in _likely_lines(journal, lambda block: set(lines_with(b'"transcript"', block))):
        with suppress(*UNREADABLE):
            event = decode_event(line)
            if type(event) is ev.AttemptStarted:
                attempt = event.number
            elif type(event) is ev.TryStarted and event.transcript:
                found[event.transcript] = attempt, event.call
    return found


def _searched(event: ev.Event) -> Iterator[tuple[Field, Any]]:
    if type(event) is ev.CallMade:
        yield "prompt", event.prompt
    elif type(event) is ev.Answered or type(event) is ev.Returned:
        yield "result", event.value
    elif type(event) is ev.ToolUsed:
        yield "tool", f"{event.name}: {event.summary}" if event.summary else event.name
    elif type(event) is ev.TryFailed:
        yield "error", event.output
    elif type(event) is ev.Logged and event.swallowed:
        yield "error", event.text
    if error := getattr(event, "error", None):
        yield "error", error.message if isinstance(error, ev.Failure) else None


def _excerpt(value: Any, needle: Needle) -> str | None:
    if value is None or value is UNSET:
        return None
    if isinstance(value, str):
        return needle.excerpt(value)
    # People type JSON with and without spaces.
    compact = msgspec.json.encode(value).decode()
    return needle.excerpt(msgspec.json.format(compact, indent=0)) or needle.excerpt(compact)


def _likely_lines(journal: str, lines_in: Callable[[bytes], set[int]]) -> Iterator[bytes]:
    """Yield the lines that may match, and those before them that may start an attempt."""
    # A file object would take longer to make than a journal of the usual size takes to read.
    fd = os.open(journal, os.O_RDONLY | os.O_NONBLOCK)
    try:
        # A pipe or a device has no size, so it is not read.
        left, rest = os.fstat(fd).st_size, b""
        while left > 0 and (read := os.read(fd, min(left, max(BLOCK_BYTES, len(rest))))):
            left -= len(read)
            block, rest = rest + read, b""
            if left:
                block, _, rest = block.rpartition(b"\n")
                rest = rest if len(rest) <= LINE_BYTES else b""
            if (starts := lines_in(block)) or left:
                attempts = lines_with(b'"attempt"', block, None if left else max(starts))
                for start in sorted(starts.union(attempts)):
                    yield block[start : block.find(b"\n", start) + 1 or None]
    finally:
        os.close(fd)
