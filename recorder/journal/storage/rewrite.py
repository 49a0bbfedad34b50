"""Puts a whole journal into the store at once. However that ends, the old one or the new is there.

A new run begins so, and a copy and a re-read import are made so. All else is appended.
"""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import msgspec

from flowtape._recorder.errors import JournalError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.recording import NO_LINE, Recording, line_of, relinked
from flowtape._recorder.journal.storage import files, lock
from flowtape._recorder.journal.storage.drafts import draft_beside
from flowtape._recorder.journal.storage.writer import CannotWrite
from flowtape._recorder.journal.stored import hash_of
from flowtape._recorder.platform.system import sync_file


def copied_lines(
    recording: Recording, run_fields: dict[str, object], more: Iterable[ev.Event] = ()
) -> Iterator[bytes]:
    """Yield a journal's lines with these fields set on the first, and then those of more events.

    Every other line keeps its bytes, but for the link to the line before it.
    """
    lines = recording.lines()
    line = next(lines)
    if run_fields:
        fields = msgspec.json.decode(line, type=dict[str, msgspec.Raw])
        fields.pop("prev", None)
        line = line_of({**fields, **run_fields}, NO_LINE)
    yield line
    for stored in lines:
        yield (line := relinked(stored, hash_of(line)))
    yield from new_lines(more, hash_of(line))


def new_lines(events: Iterable[ev.Event], link: bytes = NO_LINE) -> Iterator[bytes]:
    """Yield the lines of these events, to follow the line with this hash."""
    for event in events:
        yield (line := line_of(event, link))
        link = hash_of(line)


def replace_journal(
    stored: Recording, lines: Iterable[bytes], add_files: Callable[[Path], None] = lambda _: None
) -> None:
    """Replace what was read of a stored run, which may be nothing, unless it has changed since.

    `add_files` puts the files that the journal names into a folder. A new run appears with them.
    """
    folder = stored.path
    try:
        with draft_beside(folder) as draft:
            is_new = not folder.exists()
            add_files(draft if is_new else folder)
            with open(draft / files.JOURNAL, "wb", opener=files.private) as new:
                new.writelines(line + b"\n" for line in lines)
                new.flush()
                sync_file(new.fileno())
            (_add_run if is_new else _swap_journal)(stored, draft)
    except OSError as error:
        raise CannotWrite.of(folder, error) from None


def _add_run(stored: Recording, draft: Path) -> None:
    files.sync_folder(draft)
    try:
        draft.rename(stored.path)
    except OSError:
        if stored.path.exists():
            raise changed_meanwhile(stored) from None
        raise
    files.sync_folder(stored.path.parent)


def _swap_journal(stored: Recording, draft: Path) -> None:
    journal = stored.path / files.JOURNAL
    with open(journal, "ab", opener=files.private) as old:
        lock.hold(old.fileno(), stored.path)
        if journal.stat().st_size != stored.size + stored.torn:
            raise changed_meanwhile(stored)
        (draft / files.JOURNAL).replace(journal)
    files.sync_folder(stored.path)


def changed_meanwhile(stored: Recording) -> JournalError:
    return JournalError(f"Another process wrote to {stored.path.name} meanwhile. Try again.")
