"""Copies a run that flowtape recorded elsewhere into the store. Its files are a stranger's.

The copy ends in a notice that marks all its attempts as someone else's, so it has no more say than
it had outside. It takes the place only of an earlier copy, and only if it has all of its lines.
"""

import os
import re
import shutil
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from flowtape._recorder.errors import InputError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import COPIED_IN
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.storage import files
from flowtape._recorder.journal.storage.reader import read
from flowtape._recorder.journal.storage.rewrite import copied_lines, replace_journal
from flowtape._recorder.journal.storage.store import Store
from flowtape._recorder.journal.storage.writer import Writer
from flowtape._recorder.reading import open_regular
from flowtape._recorder.values import well_formed
from flowtape._replay.audit.report import against_summary
from flowtape._replay.claude.importer import Change

_RUN_ID = re.compile(r"wf_[a-z0-9][a-z0-9_-]{0,63}")
_TRANSCRIPT = r"\w[\w.-]{0,120}\.jsonl"
# By folder, the names that flowtape gives. All else of a run is made again, or is for a live one.
_NAMES = {
    "": re.compile(rf"{files.KILLED}\d{{1,9}}|agent-{_TRANSCRIPT}", re.ASCII),
    files.TRANSCRIPTS: re.compile(_TRANSCRIPT, re.ASCII),
    files.CONTENTS: re.compile("[0-9a-f]{32}"),
}
_NAMED_TRANSCRIPT = re.compile(rf"({files.TRANSCRIPTS}/)?{_TRANSCRIPT}", re.ASCII)


def copy_in(journal: Path, store: Store) -> tuple[Change, Recording]:
    """Raise InputError or JournalError, and change nothing, if the run cannot be taken."""
    _refuse_link(journal)
    theirs = read(journal, outside=True)
    run = theirs.run
    if not run.attempts:
        raise InputError("The run ended before it began, so it has nothing to import.")
    if not _RUN_ID.fullmatch(run.id):
        raise InputError(f"{run.id[:80]!r} is no id that flowtape gives. Ask for the run again.")
    folder = store.folder(run.id)
    has_run = (folder / files.JOURNAL).exists()
    stored = read(folder / files.JOURNAL) if has_run else Recording.empty(folder)
    if _begins_with(stored, theirs, len(theirs.events)):
        return "unchanged", stored
    if not _begins_with(theirs, stored, len(stored.events) - _ends_in_mark(stored)):
        raise InputError(
            f"The store has another run with the id {run.id}, or the same one continued in another"
            " way. It stays. Name this one by its path, or `flowtape rm` the other first."
        )
    if stored.events and not _ends_in_mark(stored):
        raise InputError(
            f"Run {run.id} is your own, and this copy adds someone else's work to it. Yours stays."
            " Name this one by its path, or `flowtape rm` yours first."
        )
    if theirs.held:
        raise InputError(f"Run {run.id} is still running. Import it when it has ended.")
    # The mark would put a changed last line under the chain, where no audit could find it again.
    if changed := next((e for e in against_summary(theirs) if e.severity == "error"), None):
        raise InputError(changed.message)
    _check_transcript_names(theirs)
    names = list(_side_files(journal.parent))
    message = f"It was copied into the store from {well_formed(str(journal.parent))}."
    mark = ev.Noted(code=COPIED_IN, message=message, at=run.latest.last_at)
    lines = copied_lines(theirs, {}, [mark])
    # After an interruption, its old head would make an audit take the new journal for changed.
    (folder / files.SUMMARY).unlink(missing_ok=True)
    replace_journal(stored, lines, partial(_copy_files, journal.parent, names))
    with Writer(folder) as copy:
        copy.save_summary()
    return "updated" if stored.events else "new", copy.recording


def _begins_with(whole: Recording, start: Recording, length: int) -> bool:
    """Say whether both have the same first lines. A head stands for all lines up to its own."""
    if not length or len(whole.events) < length:
        return not length
    ours, other = (next(islice(each.heads(), length - 1, None)) for each in (whole, start))
    return ours == other


def _ends_in_mark(stored: Recording) -> bool:
    return any(type(each) is ev.Noted and each.code == COPIED_IN for each in stored.events[-1:])


def _check_transcript_names(theirs: Recording) -> None:
    for event in theirs.events:
        name = event.transcript if type(event) is ev.TryStarted else None
        if name and not _NAMED_TRANSCRIPT.fullmatch(name):
            raise InputError(
                f"The journal names {name[:80]!r} as a transcript, which flowtape never does."
                " Ask for the run again."
            )


def _side_files(source: Path) -> Iterator[Path]:
    """Yield the files that go with a journal, relative to its folder."""
    for inner, pattern in _NAMES.items():
        _refuse_link(folder := source / inner)
        for name in sorted(os.listdir(folder)) if folder.is_dir() else ():
            # The run's own folder may also hold the sender's notes. macOS adds dot files anywhere.
            if not pattern.fullmatch(name) and (not inner or name.startswith(".")):
                continue
            _refuse_link(path := folder / name)
            if not (pattern.fullmatch(name) and path.is_file()):
                raise InputError(f"{path} is no file that flowtape writes. Remove it first.")
            yield Path(inner, name)


def _refuse_link(path: Path) -> None:
    if path.is_symlink():
        raise InputError(f"{path} is a link, which could lead to your own files. Remove it first.")


def _copy_files(source: Path, names: list[Path], folder: Path) -> None:
    for name in names:
        files.make_folder((copy := folder / name).parent)
        # A transcript only grows, so what is there already stays as it is.
        with open_regular(source / name) as original, open(copy, "ab", opener=files.private) as to:
            original.seek(to.tell())
            shutil.copyfileobj(original, to)
        # A kill marker's time is its content.
        status = (source / name).stat()
        os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
