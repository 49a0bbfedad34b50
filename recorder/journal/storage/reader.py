"""Reads a journal, whole or as it grows. It never writes, and never keeps the writer waiting.

Any line is one of three things: whole, the torn last line that a crash leaves, or damage. Reading
stops at the first that is not whole. A BOM, CRLF endings and blank lines make no difference.
Every format up to the current one is read, and so is an event or field that a later release added.
"""

import os
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, get_args

import msgspec

from flowtape._recorder import limits
from flowtape._recorder.errors import JournalError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal import stored
from flowtape._recorder.journal.fold import MisplacedEvent
from flowtape._recorder.journal.recording import PREV, Damage, Recording, link_of
from flowtape._recorder.journal.storage.lock import is_held
from flowtape._recorder.journal.stored import LineFile, Stored, hash_of
from flowtape._recorder.reading import IS_UTF16, is_utf16, open_regular
from flowtape._recorder.values import has_more_items

# The largest value, at four bytes a character, and room for the rest of its event.
LINE_BYTES = 5 * limits.VALUE_CHARACTERS
# The deepest value, and room for what holds it.
NESTING = limits.NESTING + 10
# In a line of someone else's journal: the most that a script can give out at once, and its event.
LINE_ITEMS = limits.STEP_ITEMS + 100
OPENING = b'{"event":"run"'

decode_event = msgspec.json.Decoder(ev.Event).decode
_KNOWN = {kind.__struct_config__.tag for kind in get_args(ev.Event)}
UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class _Frame(msgspec.Struct):
    """What a line has in every format."""

    event: str
    format: Any = None


class _NewerFormat(Exception):
    def __init__(self, format: int) -> None:
        self.format = format


def _event_on(line: bytes) -> ev.Event | ev.Unknown:
    try:
        event: ev.Event = decode_event(line)
    except msgspec.ValidationError:
        frame = msgspec.json.decode(line, type=_Frame)
        if frame.event not in _KNOWN:
            return ev.Unknown(frame.event)
        if frame.event in ("run", "attempt") and type(frame.format) is int:
            _check_format(frame.format)
        raise
    if type(event) is ev.AttemptStarted or type(event) is ev.RunCreated:
        _check_format(event.format)
    if len(line) > 2 * NESTING and line.count(b"[") + line.count(b"{") > NESTING:
        _check_nesting(msgspec.structs.astuple(event))
    return event


def _check_nesting(level: Iterable[Any]) -> None:
    """Whatever shows or compares a value recurses into it, and must not run out of stack."""
    for _ in range(NESTING):
        nested = (each for each in level if isinstance(each, dict | list))
        level = [part for e in nested for part in (e.values() if isinstance(e, dict) else e)]
        if not level:
            return
    raise RecursionError(f"it is nested more than {limits.NESTING} levels deep")


def _check_format(format: int) -> None:
    if not 1 <= format <= ev.FORMAT:
        raise _NewerFormat(format)


def read(journal: Path, *, damaged: bool = False, outside: bool = False) -> Recording:
    """Return what a journal holds. Damage is an error, unless the caller wants to see it."""
    return Reader(journal, outside=outside).catch_up(damaged=damaged)


class Reader:
    """Follows one journal file. One from `outside` the store is held to one more bound."""

    def __init__(self, journal: Path, *, outside: bool = False, content: bool = True) -> None:
        """Without `content`, a large run's prompts and results read as empty, to save memory."""
        self._journal, self._outside, self._content = journal, outside, content
        self._recording = Recording.empty(journal.parent, journal)
        self._lines = 0
        self._last_whole = 0
        self._file: LineFile | None = None

    def catch_up(self, *, damaged: bool = False) -> Recording:
        """Fold the lines that are new since the last call into the same Recording."""
        recording = self._recording
        try:
            with open_regular(self._journal) as file:
                # Before reading: if there is no writer now, what is read next is the whole run.
                recording.held = is_held(file.fileno())
                if self._file and not os.path.sameopenfile(self._file.fd, file.fileno()):
                    self._file = None
                file.seek(recording.size)
                recording.torn = 0
                recording.damage = self._read_lines(file)
        except OSError as error:
            raise JournalError(f"Cannot read {self._journal}: {error.strerror}.") from None
        if recording.damage and not damaged:
            raise JournalError(
                f"{self._journal}, line {recording.damage.line}: {recording.damage.problem}."
                " Restore the file from a copy; `flowtape audit` reports on the lines before it."
            )
        return recording

    def _read_lines(self, file: BinaryIO) -> Damage | None:
        recording = self._recording
        for raw in _raw_lines(file):
            if len(raw) > LINE_BYTES:
                return Damage(self._lines + 1, f"this line is longer than {LINE_BYTES >> 20} MiB")
            if self._outside and has_more_items(raw, LINE_ITEMS):
                return Damage(self._lines + 1, f"this line holds more than {LINE_ITEMS:,} items")
            if line := (raw if recording.size else raw.removeprefix(BOM_UTF8)).strip():
                try:
                    event = _event_on(line)
                except _NewerFormat as newer:
                    return self._refuse_format(newer.format, line, file)
                except UNREADABLE as error:
                    return self._torn_or_damaged(raw, line, file, error)
                if link_of(line) != recording.link:
                    return self._locate_change(line, file)
                try:
                    if not recording.events and not isinstance(event, ev.RunCreated):
                        raise MisplacedEvent("a journal starts with a run event")
                    recording.fold(event, line)
                except MisplacedEvent as error:
                    return Damage(self._lines + 1, str(error))
                if len(line) > stored.LONG_LINE and recording.should_unload(event, line):
                    self._unload(event, file, recording.size + raw.index(b"{"), len(line))
                self._last_whole = self._lines + 1
            self._lines += raw.endswith(b"\n")
            recording.size += len(raw)
        return None

    def _unload(self, event: object, file: BinaryIO, offset: int, length: int) -> None:
        if not self._content:
            return stored.forget(event)
        self._file = self._file or LineFile(os.dup(file.fileno()), self._journal)
        return stored.unload(event, Stored(self._file, offset, length, self._recording.link))

    def _refuse_format(self, format: int, line: bytes, file: BinaryIO) -> Damage:
        """Ask for an upgrade, unless the next line shows that the number itself was changed."""
        problem = f"it is in journal format {format}, and this flowtape reads 1 to {ev.FORMAT}"
        following = next(_nonblank_lines(file), None)
        if following and PREV in following and link_of(following) != hash_of(line):
            return Damage(self._lines + 1, f"this line was changed ({problem})")
        raise JournalError(f"Cannot read {self._journal}: {problem}. Upgrade flowtape.")

    def _torn_or_damaged(
        self, raw: bytes, line: bytes, file: BinaryIO, error: Exception
    ) -> Damage | None:
        if not self._recording.events and is_utf16(raw):
            raise JournalError(f"Cannot read {self._journal}: {IS_UTF16}.")
        # A torn line has no newline, unless an editor has added one. Then it counts as torn if it
        # is the last line, lacks the closing quote and brace, and has at most one `prev`.
        cut_short = not raw.endswith(b"\n") or (
            line.count(PREV) < 2 and not line.endswith(b'"}') and not any(_nonblank_lines(file))
        )
        is_flowtape = self._recording.events or OPENING.startswith(line[: len(OPENING)])
        # A raw CR means that the newlines were converted to CRs. That is damage, not a torn line.
        if cut_short and is_flowtape and b"\r" not in line:
            self._recording.torn = len(raw)
            return None
        return Damage(self._lines + 1, f"this is not a flowtape event ({error})")

    def _locate_change(self, line: bytes, file: BinaryIO) -> Damage:
        """Say which line was changed: this one, whose link is wrong, or the one that it links to.

        A change to this line also breaks the next line's link. A change to the one before does not.
        """
        following = next(_nonblank_lines(file), None)
        if not self._last_whole or (following and link_of(following) != hash_of(line)):
            return Damage(self._lines + 1, "this line was changed, or is out of place")
        return Damage(self._last_whole, "this line was changed, or a line after it is missing")


def _raw_lines(file: BinaryIO) -> Iterator[bytes]:
    return iter(partial(file.readline, LINE_BYTES + 1), b"")


def _nonblank_lines(file: BinaryIO) -> Iterator[bytes]:
    return filter(None, map(bytes.strip, _raw_lines(file)))
