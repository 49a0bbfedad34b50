"""A run together with its hash chain: what every command works on, live or stored.

A line is its event as JSON, with the SHA-256 of the line before it as the last field, `prev`.
The hash of the last line is the run's head.

An event is encoded once, when it is appended. Whatever copies or hashes it later takes the line as
it stands, because the line may hold fields, or be an event, that only a later release knows.
"""

from __future__ import annotations

from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import msgspec
from msgspec import Struct

from flowtape._recorder.errors import JournalError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal import stored
from flowtape._recorder.journal.fold import apply
from flowtape._recorder.journal.model import Run, Status
from flowtape._recorder.journal.repeats import call_of
from flowtape._recorder.journal.stored import Stored, hash_of

NO_LINE = b"0" * 64
PREV = b',"prev":"'

_encode = msgspec.json.Encoder(enc_hook=Stored.load).encode


def link_of(line: bytes) -> bytes:
    """Return the hash that a line holds for the line before it."""
    return line[-66:-2]


def line_of(fields: ev.Event | dict[str, object], link: bytes) -> bytes:
    return b'%b%b%b"}' % (_encode(fields)[:-1], PREV, link)


def relinked(line: bytes, link: bytes) -> bytes:
    """Return the same line, as it must be to follow the line with this hash."""
    return line[:-66] + link + line[-2:]


class Damage(Struct, frozen=True):
    """The first line of a journal that cannot be trusted."""

    line: int
    problem: str


class Recording(Struct, eq=False, weakref=True):
    """A journal in memory."""

    run: Run
    # The run's folder, and the file that was read, which outside the store may have any name.
    path: Path
    file: Path | None = None
    # One for each line. A `repeat` is here as the `call` that it stands for.
    events: list[ev.Event | ev.Unknown] = []
    # The lines of the last events, for as long as they are not in that file.
    unwritten: list[bytes] = []
    # Those before them that are in a scratch file, or that were too short to go there.
    in_scratch: list[bytes | Stored] = []
    # Bytes of long lines so far, and the unwritten ones whose content is to leave memory: each
    # with its event, its place in `unwritten` and in the file, and its hash.
    long_bytes: int = 0
    to_unload: list[tuple[object, int, int, bytes]] = []
    # The hash of the last line.
    link: bytes = NO_LINE
    # Bytes of whole lines, and of a torn line after them.
    size: int = 0
    torn: int = 0
    damage: Damage | None = None
    # Whether a process is writing it.
    held: bool = False

    @classmethod
    def of(cls, events: Iterable[ev.Event], path: Path) -> Recording:
        """Chain events that come from no journal file."""
        recording = cls.empty(path)
        for event in events:
            recording.append(event)
        return recording

    @classmethod
    def empty(cls, path: Path, file: Path | None = None) -> Recording:
        """Until its first line is whole, a run is known only by the name of its folder."""
        return cls(Run(ev.RunCreated(format=ev.FORMAT, run_id=path.name, at=0)), path, file)

    def __repr__(self) -> str:
        # asyncio.run takes the repr of its result, which in full would be the whole run.
        return f"<Recording of {self.run.id}, {len(self.events):,} events>"

    @property
    def head(self) -> str:
        return self.link.decode()

    @property
    def status(self) -> Status:
        if self.run.attempts and (ended := self.run.latest.ended):
            return ended.status
        return "running" if self.held else "interrupted"

    @property
    def ok(self) -> bool:
        """Whether the run completed, or is degraded and was allowed to be."""
        if self.status == "degraded":
            return self.run.latest.started.settings.allow_failures
        return self.status == "completed"

    def append(self, event: ev.Event) -> None:
        """Add a new event."""
        self.add_line(event, line_of(event, self.link))

    def add_line(self, event: ev.Event | ev.Unknown, line: bytes) -> None:
        """Add an event whose line is not in this recording's file."""
        self.fold(event, line)
        if len(line) > stored.LONG_LINE and self.should_unload(event, line):
            self.to_unload.append((event, len(self.unwritten), self.size, self.link))
        self.unwritten.append(line)
        self.size += len(line) + 1

    def should_unload(self, event: object, line: bytes) -> bool:
        """Count a long line, and say whether its prompt or result should be left on disk."""
        self.long_bytes += len(line)
        return self.long_bytes > stored.HELD_BYTES and stored.has_content(event)

    def fold(self, event: ev.Event | ev.Unknown, line: bytes) -> None:
        if type(event) is ev.CallRepeated:
            event = call_of(event, self.run)
        if not self.events and isinstance(event, ev.RunCreated):
            self.run.created = event
        else:
            apply(self.run, event)
        self.events.append(event)
        self.link = hash_of(line)

    def lines(self) -> Iterator[bytes]:
        """Yield each event's line. Those in the file are read again, and checked to be the same."""
        link, others = NO_LINE, self._other_lines()
        for line in islice(self._file_lines(), self._events_in_file):
            if link_of(line) != link:
                break
            link = hash_of(line)
            yield line
        following = next(others, None)
        if link != (link_of(following) if following else self.link):
            raise JournalError(f"{self.file} changed while it was being read. Try again.")
        if following:
            yield following
            yield from others

    def heads(self) -> Iterator[str]:
        """Yield the head that the journal had after each event."""
        return (hash_of(line).decode() for line in self.lines())

    def first(self, length: int) -> Recording:
        """Return a copy, in memory, of the journal as it was when it had this many events."""
        shared = min(length, self._events_in_file)
        copy = Recording.empty(self.path, self.file if shared else None)
        for event in self.events[:shared]:
            copy.fold(event, b"")
        if shared == len(self.events):
            copy.link, copy.size, copy.long_bytes = self.link, self.size, self.long_bytes
            return copy
        for index, line in enumerate(islice(self.lines(), length)):
            if index < shared:
                copy.link, copy.size = hash_of(line), copy.size + len(line) + 1
            else:
                copy.add_line(self.events[index], line)
        return copy

    @property
    def _events_in_file(self) -> int:
        return len(self.events) - len(self.in_scratch) - len(self.unwritten)

    def _other_lines(self) -> Iterator[bytes]:
        for each in self.in_scratch:
            yield each.line() if isinstance(each, Stored) else each
        yield from self.unwritten

    def _file_lines(self) -> Iterator[bytes]:
        if self.file:
            with self.file.open("rb") as file:
                yield from filter(None, (raw.removeprefix(BOM_UTF8).strip() for raw in file))
