"""One writer holds a run: an advisory lock on the journal itself, which ends with the process."""

import fcntl
import os
import time
from pathlib import Path

from flowtape._recorder.errors import JournalError
from flowtape._recorder.journal.storage import files

HOLDER = "writer"
# A reader that asks whether a run is live holds the lock for microseconds.
WAIT_SECONDS = 0.25


def _try_lock(fd: int, mode: int) -> bool:
    try:
        fcntl.flock(fd, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_held(fd: int) -> bool:
    """Return whether a writer has this journal."""
    free = _try_lock(fd, fcntl.LOCK_SH)
    fcntl.flock(fd, fcntl.LOCK_UN)
    return not free


def hold(fd: int, folder: Path) -> None:
    """Become the writer until `fd` is closed, or say who is."""
    deadline = time.monotonic() + WAIT_SECONDS
    while not _try_lock(fd, fcntl.LOCK_EX):
        if time.monotonic() > deadline:
            note = folder / HOLDER
            holder = note.read_text(errors="replace") if note.exists() else "another process"
            raise JournalError(
                f"Run {folder.name} is held by {holder}. Wait for it to end or stop it;"
                f" `flowtape watch {folder.name}` follows it."
            )
        time.sleep(0.005)
    # An import or a removal may have taken the file away while this waited.
    journal = folder / files.JOURNAL
    if not (journal.exists() and os.path.samestat(os.fstat(fd), journal.stat())):
        raise JournalError(f"Run {folder.name} was replaced or removed meanwhile. Try again.")


def describe_holder() -> bytes:
    return f"process {os.getpid()} on {os.uname().nodename}".encode()
