"""What the plugin remembers between sessions. It lies in the folder that the client gives it."""

import fcntl
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import msgspec
from msgspec import Struct

from flowtape._recorder.context import Context
from flowtape._recorder.journal.storage import files
from flowtape._recorder.plugins import OWN_ID
from flowtape._recorder.project import claude_home
from flowtape._recorder.values import well_formed

# Seconds. Some file systems and shells compare no finer.
COARSEST_FILE_TIME = 2


def usual_folder(context: Context) -> Path:
    home = context.path(claude_home(context.environment))
    return home / "plugins/data" / OWN_ID.replace("@", "-")


def since(folder: Path) -> float:
    """Return when recording began, which is now if it had not. Older runs are left alone."""
    if not (stamp := folder / "since").exists():
        files.make_folder(folder)
        stamp.touch(0o600)
        mark_caught_up(folder, stamp.stat().st_mtime)
    return stamp.stat().st_mtime


def mark_caught_up(folder: Path, at: float | None) -> None:
    """Tell detach.sh that nothing written before this time is owed. None takes that back."""
    stamp = folder / "caught-up"
    if at is None:
        stamp.unlink(missing_ok=True)
    else:
        stamp.touch(0o600)
        os.utime(stamp, (at - COARSEST_FILE_TIME,) * 2)


def folder_of(context: Context) -> Path:
    return Path(context.environment.get("CLAUDE_PLUGIN_DATA") or usual_folder(context))


class Note(Struct, kw_only=True):
    """How far the recording of one run has got."""

    # The store of the session that launched it. Other sessions may have other stores.
    store: str
    # The launch that was last followed, and the client's process.
    task: str | None = None
    pid: int | None = None
    # Whether an export was due and has not succeeded.
    owes_export: bool = False
    # The times of the run's files at its last import, and whether it had ended by then.
    imported: list[int] = []
    has_ended: bool = False

    @classmethod
    def load(cls, folder: Path, run_id: str) -> Self | None:
        try:
            return msgspec.json.decode((folder / "runs" / run_id).read_bytes(), type=cls)
        except (FileNotFoundError, msgspec.DecodeError):
            return None

    def save(self, folder: Path, run_id: str) -> None:
        files.make_folder(folder / "runs")
        files.replace(folder / "runs" / run_id, msgspec.json.encode(self))


@contextmanager
def lock(folder: Path, name: str, *, wait: bool) -> Iterator[bool]:
    """Hold a lock that ends with the process, and yield whether it was to be had."""
    files.make_folder(folder / "locks")
    with open(folder / "locks" / name, "ab", opener=files.private) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            is_held = False
        else:
            is_held = True
        yield is_held


def report(folder: Path, problems: Sequence[str]) -> None:
    """Leave a message for the next hook to show, since the background has no terminal."""
    if not problems:
        return
    more = f" There are {len(problems) - 1:,} more such problems." * (len(problems) > 1)
    message = f"flowtape: {well_formed(problems[0])[:500]}{more} Each new session tries again."
    files.make_folder(folder)
    files.replace(folder / "problem.json", msgspec.json.encode({"systemMessage": message}))
