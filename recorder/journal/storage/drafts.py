"""Folders beside the runs in which one is put together or taken apart, out of everyone's sight."""

import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from flowtape._recorder.journal.storage import files

PREFIX = ".draft-"
# A draft that is younger may be about to be locked.
_GRACE_SECONDS = 60
# When this process last looked for abandoned drafts in each folder.
_searched: dict[Path, float] = {}


@contextmanager
def draft_beside(folder: Path) -> Iterator[Path]:
    """Yield a new, empty folder. Unless it is renamed, it is then removed with its content."""
    files.make_folder(folder.parent)
    _remove_abandoned(folder.parent)
    draft = folder.with_name(PREFIX + os.urandom(6).hex())
    draft.mkdir(0o700)
    try:
        with _locked(draft):
            yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _remove_abandoned(runs: Path) -> None:
    """A draft's lock ends with its process, so one that can be locked was left by a kill."""
    # Not for each run of a large import, which would take quadratic time.
    if runs in _searched and time.monotonic() - _searched[runs] < _GRACE_SECONDS:
        return
    _searched[runs] = time.monotonic()
    for draft in (runs / name for name in os.listdir(runs) if name.startswith(PREFIX)):
        with suppress(OSError):
            if time.time() - draft.stat().st_mtime > _GRACE_SECONDS:
                with _locked(draft):
                    shutil.rmtree(draft)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    fd = os.open(folder, os.O_RDONLY)
    try:
        # Some network file systems lock no folder. A draft is then kept safe only by its age.
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise
        except OSError:
            pass
        yield
    finally:
        os.close(fd)
