"""The files of a run's folder. They hold prompts and results, so only their owner may read them."""

import os
from collections.abc import Iterable
from pathlib import Path

JOURNAL = "journal.jsonl"
SUMMARY = "run.json"
# Only in a shared copy.
PAGE = "index.html"
TRANSCRIPTS = "transcripts"
# The list of the folder's files, and both sides of each change, by hash.
CONTENTS = "files"
ORDERS = "orders"
KILLED = "killed-"


def kill_marker(run_folder: Path, attempt: int) -> Path:
    """Return the file whose time says when a killed attempt's agents were ended."""
    return run_folder / f"{KILLED}{attempt}"


def private(path: str | Path, flags: int) -> int:
    """An opener for open()."""
    return os.open(path, flags, 0o600)


def make_folder(folder: Path) -> None:
    """Like mkdir -p, which would give the parents the default mode."""
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(0o700, exist_ok=True)


def replace(path: Path, content: bytes | Iterable[bytes]) -> None:
    """Write a file so that a reader sees the old content or the new, never a part."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with open(draft, "wb", opener=private) as file:
            file.writelines([content] if isinstance(content, bytes) else content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def sync_folder(folder: Path) -> None:
    """Make a folder's new entries survive a power cut."""
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
