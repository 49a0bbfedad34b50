"""Keeps the prompts and results of a large run on disk, and reads each back when it is wanted.

A recording holds its first few megabytes of them, so a small run never comes here. Past that, the
field of each event is replaced with a `Stored`, which says where the event's line is. It is no
text, so code that forgets `loaded` fails instead of showing something else.
"""

import os
from hashlib import sha256
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from flowtape._recorder.errors import JournalError
from flowtape._recorder.journal import events as ev

T = TypeVar("T")

# A shorter line takes little more memory than the note of where it is.
LONG_LINE = 600
# Bytes of long lines whose content a recording holds.
HELD_BYTES = 2 << 20
LABEL_LENGTH = 60

_FIELDS: dict[type, str] = {ev.CallMade: "prompt", ev.Answered: "value", ev.TryFailed: "output"}
_decode = msgspec.json.Decoder(ev.CallMade | ev.Answered | ev.TryFailed).decode


def hash_of(line: bytes) -> bytes:
    return sha256(line).hexdigest().encode()


def label_of(prompt: str) -> str:
    return " ".join(prompt[:1000].split())[:LABEL_LENGTH]


class LineFile:
    """Stays open while anything refers to it, so it outlasts a run that is removed or replaced."""

    def __init__(self, fd: int, name: object) -> None:
        self.fd, self.name = fd, name

    def __del__(self, close: Any = os.close) -> None:
        close(self.fd)


class Stored:
    """Stands for a prompt or a result. It compares, and is pickled, as what it stands for."""

    # Not a Struct, which msgspec would encode in the content's place.
    __slots__ = ("file", "hash", "label", "length", "offset")

    def __init__(self, file: LineFile, offset: int, length: int, hash: bytes) -> None:
        self.file, self.offset, self.length, self.hash = file, offset, length, hash
        # Lists show a prompt's start for each call, and should not have to read them all.
        self.label = ""

    def line(self) -> bytes:
        try:
            line = os.pread(self.file.fd, self.length, self.offset)
        except OSError as error:
            raise JournalError(f"Cannot read {self.file.name}: {error.strerror}.") from None
        if hash_of(line) != self.hash:
            raise JournalError(f"{self.file.name} changed while it was being read. Try again.")
        return line

    def load(self) -> Any:
        event = _decode(self.line())
        return getattr(event, _FIELDS[type(event)])

    def __eq__(self, other: object) -> bool:
        is_same_line = isinstance(other, Stored) and other.hash == self.hash
        return is_same_line or bool(self.load() == loaded(other))

    def __reduce__(self) -> tuple[Any, ...]:
        return loaded, (self.load(),)


def loaded(value: T) -> T:
    """Return the content of an event's field, wherever it is kept."""
    return value.load() if isinstance(value, Stored) else value


def bytes_on_disk(value: object) -> int:
    """Return about how much memory loading a field would add."""
    return value.length if isinstance(value, Stored) else 0


def whole(event: T) -> T:
    """Return an event, or a copy of it that has its prompt or result."""
    field = _FIELDS.get(type(event))
    if field and type(value := getattr(event, field)) is Stored:
        return replace(event, **{field: loaded(value)})  # type: ignore[type-var]
    return event


def has_content(event: object) -> bool:
    return type(event) in _FIELDS


def unload(event: Any, place: Stored) -> None:
    """Replace an event's prompt or result with the place of its line."""
    if type(event) is ev.CallMade:
        place.label = label_of(loaded(event.prompt))
    setattr(event, _FIELDS[type(event)], place)


def forget(event: Any) -> None:
    """Drop an event's prompt or result for good."""
    setattr(event, _FIELDS[type(event)], "")


class Scratch:
    """A file without a name, for the long lines of events that go to no journal."""

    def __init__(self) -> None:
        self._file: LineFile | None = None
        self._size = self._offered = 0

    def set_aside(self, event: T, weight: int = 1) -> T:
        """Take an event's content if it is long, once a few megabytes have been left in memory.

        `weight` is how many times the length of its line it takes in memory.
        """
        line = msgspec.json.encode(event) if has_content(event) else b""
        if len(line) * weight > LONG_LINE:
            self._offered += len(line)
            if self._offered > HELD_BYTES:
                self.take(event, line)
        return event

    def take(self, event: object, line: bytes) -> Stored | None:
        """Move an event's content here. Where there is no room for it, it stays in memory."""
        try:
            if not self._file:
                from tempfile import TemporaryFile

                with TemporaryFile() as file:
                    self._file = LineFile(os.dup(file.fileno()), "a temporary file")
            if os.pwrite(self._file.fd, line, self._size) < len(line):
                return None
        except OSError:
            return None
        unload(event, place := Stored(self._file, self._size, len(line), hash_of(line)))
        self._size += len(line)
        return place
