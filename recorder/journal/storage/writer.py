"""Appends to a journal. An event is folded at once, and is on disk after the next `sync`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

import msgspec

from flowtape._recorder.errors import JournalError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.keys import content_id
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.storage import files, lock
from flowtape._recorder.journal.storage.reader import read
from flowtape._recorder.journal.stored import LineFile, Scratch, Stored, unload
from flowtape._recorder.journal.views.summary import summarise
from flowtape._recorder.platform.system import sync_file

LINES_A_WRITE = 1024


class CannotWrite(JournalError):
    """The disk refused a write. Everything before it is safe."""

    @classmethod
    def of(cls, folder: Path, error: OSError) -> "CannotWrite":
        advice = "Make room there, or check its permissions."
        return cls(f"Cannot write to {folder}: {error.strerror}. {advice}")


def summary_text(recording: Recording) -> bytes:
    """Return the content of its run.json."""
    return msgspec.json.format(msgspec.json.encode(summarise(recording))) + b"\n"


class MemoryWriter:
    """Appends to a recording and to no file. A plan and a reading of a client's files use it."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.append = recording.append
        self._scratch = Scratch()

    def store_source(self, text: str) -> str:
        """Journal a script or an agent definition unless the run has it, and return its id."""
        source = content_id(text.encode())
        if source not in self.recording.run.sources:
            self.append(ev.SourceStored(id=source, text=text))
        return source

    def store_schema(self, schema: ev.SchemaStored) -> None:
        if schema.id not in self.recording.run.schemas:
            self.append(schema)

    def flush(self) -> None:
        """Move a large run's new prompts and results out of memory."""
        recording = self.recording
        if recording.to_unload:
            lines: list[bytes | Stored] = [*recording.unwritten]
            for event, index, _, _ in recording.to_unload:
                line = recording.unwritten[index]
                lines[index] = self._scratch.take(event, line) or line
            recording.in_scratch += lines
            recording.unwritten, recording.to_unload = [], []

    def sync(self) -> None:
        """Put the appended events on disk."""
        self.flush()

    def save_summary(self) -> None:
        """Replace run.json."""


class Writer(MemoryWriter):
    """The one process that may add to a run. It creates the journal or takes it over."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._failure: CannotWrite | None = None
        self._file: LineFile | None = None
        journal = folder / files.JOURNAL
        with self._writing():
            files.make_folder(folder)
            self._fd = files.private(journal, os.O_RDWR | os.O_APPEND | os.O_CREAT)
        try:
            lock.hold(self._fd, folder)
            super().__init__(read(journal))
            with self._writing():
                files.replace(folder / lock.HOLDER, lock.describe_holder())
                self._prepare_tail()
        except BaseException:
            os.close(self._fd)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.recording.held = False
        with suppress(OSError):
            (self._folder / lock.HOLDER).unlink()
        os.close(self._fd)

    def flush(self) -> None:
        """Hand the appended events to the system: readers see them, and SIGKILL spares them."""
        recording = self.recording
        if lines := recording.unwritten:
            to_unload, recording.unwritten, recording.to_unload = recording.to_unload, [], []
            with self._writing():
                for start in range(0, len(lines), LINES_A_WRITE):
                    unwritten = memoryview(b"\n".join([*lines[start : start + LINES_A_WRITE], b""]))
                    while unwritten:
                        unwritten = unwritten[os.write(self._fd, unwritten) :]
                for event, index, offset, link in to_unload:
                    unload(event, Stored(self._for_reading(), offset, len(lines[index]), link))

    def sync(self) -> None:
        self.flush()
        with self._writing():
            sync_file(self._fd)

    def save_summary(self) -> None:
        self.flush()
        text = summary_text(self.recording)
        with self._writing():
            files.replace(self._folder / files.SUMMARY, text)

    def _for_reading(self) -> LineFile:
        if not self._file:
            # A duplicate of the writer's descriptor would hold the lock for as long as it lived.
            journal = self._folder / files.JOURNAL
            self._file = LineFile(os.open(journal, os.O_RDONLY), journal)
        return self._file

    def _prepare_tail(self) -> None:
        recording = self.recording
        if recording.torn:
            torn = os.pread(self._fd, recording.torn, recording.size)
            files.replace(self._folder / f"torn-{recording.size}", torn)
            os.ftruncate(self._fd, recording.size)
            recording.torn = 0
        if not recording.size:
            files.sync_folder(self._folder)
            files.sync_folder(self._folder.parent)
        elif os.pread(self._fd, 1, recording.size - 1) != b"\n":
            recording.size += os.write(self._fd, b"\n")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        # After a failed write the file may end in half a line, which nothing may follow.
        if self._failure:
            raise self._failure
        try:
            yield
        except OSError as error:
            self._failure = CannotWrite.of(self._folder, error)
            raise self._failure from None
