"""Where the content of files is kept. Both places are private, and apart from the user's `.git`.

A run's own folder has its list of files, and both sides of every change, so the run can be moved.
The content of unchanged files is kept once for all runs in a project, in a SQLite database.
"""

import fcntl
import os
import re
import shutil
import sqlite3
import zlib
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path

import msgspec

from flowtape._recorder.journal.storage import files
from flowtape._recorder.journal.storage.store import Store
from flowtape._recorder.workspace.locks import lock_folder, locked_folder
from flowtape._recorder.workspace.versions import hash_in, hash_of

# In a project's folder: each file's version by its size and times, so that it is not read again.
KNOWN_VERSIONS = "versions"
# Larger than any list of files or kept content. A stranger's file could unpack without end.
_LARGEST = 256 << 20
_TABLES = """
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    CREATE TABLE IF NOT EXISTS contents (hash TEXT PRIMARY KEY, packed BLOB);
    CREATE TABLE IF NOT EXISTS trees (run TEXT, hash TEXT, PRIMARY KEY (run, hash));
"""


class ProjectContents:
    """The content of one project's files. While it is open, nothing is deleted from it."""

    def __init__(self, store: Store, root: str) -> None:
        self.folder = project_folder(store, root)
        files.make_folder(self.folder)
        self._lock = lock_folder(self.folder, fcntl.LOCK_SH)
        self._database = _connect(self.folder)

    def put(self, hash: str, content: bytes) -> None:
        """Keep it, as of the next `commit`."""
        if not self._database.execute("SELECT 1 FROM contents WHERE hash = ?", [hash]).fetchone():
            packed = zlib.compress(content, 1)
            self._database.execute("INSERT OR IGNORE INTO contents VALUES (?, ?)", [hash, packed])

    def packed(self, hash: str) -> bytes | None:
        return _packed(self._database, hash)

    def hashes(self) -> set[str]:
        return {hash for (hash,) in self._database.execute("SELECT hash FROM contents")}

    def keep_for(self, run_id: str, listing: bytes) -> None:
        """Have the files of this list kept for as long as the run is in the store."""
        self.put(tree := hash_of(listing), listing)
        self._database.execute("INSERT OR IGNORE INTO trees VALUES (?, ?)", [run_id, tree])
        self.commit()

    def commit(self) -> None:
        self._database.commit()

    def close(self) -> None:
        self._database.close()
        os.close(self._lock)


class RunContents:
    """The content that a run needs, from its own folder or else from its project's."""

    def __init__(
        self, run_folder: Path, project: ProjectContents | None = None, *, read_only: bool = False
    ) -> None:
        self._read_only = read_only
        self._folder, self._project = run_folder / files.CONTENTS, project

    def get(self, version: str) -> bytes | None:
        """Return a version's content, or None if it was not kept or has been damaged."""
        if not re.fullmatch("[0-9a-f]{32}", hash := hash_in(version)):
            return None
        packed, path = None, self._folder / hash
        with suppress(OSError):
            if path.is_file() and path.stat().st_size <= _LARGEST:
                packed = path.read_bytes()
        return _unpacked(packed or (self._project.packed(hash) if self._project else None), hash)

    def put(self, content: bytes) -> str:
        self._write(hash := hash_of(content), zlib.compress(content, 1))
        return hash

    def copy_in(self, versions: Iterable[str | None]) -> None:
        """Copy from the project's contents those of these versions that it has."""
        for hash in {hash_in(version) for version in versions if version}:
            if self._project and (packed := self._project.packed(hash)):
                self._write(hash, packed)

    def tree(self, id: str) -> dict[str, str] | None:
        """Return the list of files and versions that a snapshot names."""
        return _decoded_tree(self.get(id))

    def _write(self, hash: str, packed: bytes) -> None:
        if not (self._read_only or (self._folder / hash).exists()):
            files.make_folder(self._folder)
            files.replace(self._folder / hash, packed)


def existing_project(store: Store, root: str) -> ProjectContents | None:
    return ProjectContents(store, root) if project_folder(store, root).is_dir() else None


def remove_unused(store: Store) -> None:
    """Delete the content that no stored run needs. A project with a run going is left for later."""
    for folder in (store.home / "projects").glob("*"):
        with suppress(BlockingIOError), locked_folder(folder, wait=False):
            _sweep(store, folder)


def _sweep(store: Store, folder: Path) -> None:
    with closing(_connect(folder)) as database:
        rows = database.execute("SELECT run, hash FROM trees").fetchall()
        gone = {run for run, _ in rows if not (store.runs / run).exists()}
        if trees := {tree for run, tree in rows if run not in gone}:
            if gone:
                _delete_all_but(database, trees, gone)
            return
    shutil.rmtree(folder)


def _delete_all_but(database: sqlite3.Connection, trees: set[str], gone: set[str]) -> None:
    needed = set(trees)
    for tree in trees:
        listing = _decoded_tree(_unpacked(_packed(database, tree), tree)) or {}
        needed.update(hash_in(version) for version in listing.values())
    unused = [row for row in database.execute("SELECT hash FROM contents") if row[0] not in needed]
    database.executemany("DELETE FROM contents WHERE hash = ?", unused)
    database.executemany("DELETE FROM trees WHERE run = ?", [[run] for run in gone])
    database.commit()
    if unused:
        database.execute("VACUUM")


def project_folder(store: Store, root: str) -> Path:
    return store.home / "projects" / hash_of(os.fsencode(root))


def _connect(folder: Path) -> sqlite3.Connection:
    os.close(files.private(folder / "contents.db", os.O_CREAT))
    # Snapshots are taken on a pool's threads, one at a time.
    database = sqlite3.connect(folder / "contents.db", timeout=600, check_same_thread=False)
    database.executescript(_TABLES)
    return database


def _packed(database: sqlite3.Connection, hash: str) -> bytes | None:
    row = database.execute("SELECT packed FROM contents WHERE hash = ?", [hash]).fetchone()
    return row[0] if row else None


def _unpacked(packed: bytes | None, hash: str) -> bytes | None:
    with suppress(zlib.error):
        if packed and hash_of(content := zlib.decompressobj().decompress(packed, _LARGEST)) == hash:
            return content
    return None


def _decoded_tree(content: bytes | None) -> dict[str, str] | None:
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        return msgspec.json.decode(content or b"", type=dict[str, str])
    return None
