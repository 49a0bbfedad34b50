"""Reads files, from git's objects or from the disk, as entries that can be compared.

Both are taken byte for byte. Git is never asked to look at a file, so it runs no filter.
"""

import hashlib
import os
import stat
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from flowtape._recorder.workspace.git import git
from flowtape._recorder.workspace.transfer import wire
from flowtape._recorder.workspace.transfer.wire import Changes, Entry, Mode, Refused
from flowtape._recorder.workspace.versions import CLOCK_NANOSECONDS, stamp_of

_BYTES_AT_ONCE = 64 << 20


def run_git(repo: Path, *arguments: str, input: bytes = b"") -> bytes:
    """Run git without `refs/replace`, which another clone may not have."""
    return git(repo, "--no-replace-objects", *arguments, input=input)


def git_words(repo: Path, *arguments: str, input: bytes = b"") -> list[str]:
    return run_git(repo, *arguments, input=input).decode(errors="replace").split()


def as_stdin(names: Iterable[str]) -> bytes:
    return "".join(f"{name}\n" for name in names).encode()


def algorithm_of(hash: str) -> str:
    return "sha1" if len(hash) == 40 else "sha256"


def blob_hash(content: bytes, algorithm: str) -> str:
    return hashlib.new(algorithm, b"blob %d\0%b" % (len(content), content)).hexdigest()


def entry(mode: bytes, hash: bytes) -> Entry:
    known = (wire.EXECUTABLE, wire.LINK, wire.SUBMODULE)
    return next((each for each in known if each == mode.decode()), wire.FILE), hash.decode()


def tree(repo: Path, commit: str, prefix: bytes = b"") -> dict[bytes, Entry]:
    entries = {}
    for row in run_git(repo, "ls-tree", "-r", "-z", "--full-tree", commit).split(b"\0")[:-1]:
        about, _, path = row.partition(b"\t")
        mode, _, hash = about.split()
        entries[prefix + path] = entry(mode, hash)
    return entries


def sizes(repo: Path, hashes: Iterable[str], kind: str) -> dict[str, int]:
    """Return the size of each of these objects that the repository has."""
    rows = run_git(repo, "cat-file", "--batch-check", input=as_stdin(hashes)).decode().splitlines()
    return {row[0]: int(row[2]) for row in map(str.split, rows) if row[1] == kind}


def objects(repo: Path, wanted: dict[str, int]) -> Iterator[tuple[str, bytes]]:
    """Yield the content of objects, given their sizes, without holding all of them at once."""
    batches: list[list[str]] = []
    room = 0
    for hash, size in wanted.items():
        if room <= 0:
            batches.append([])
            room = _BYTES_AT_ONCE
        batches[-1].append(hash)
        room -= size
    for batch in batches:
        output, end = run_git(repo, "cat-file", "--batch", input=as_stdin(batch)), -1
        for hash in batch:
            start = output.index(b"\n", end + 1) + 1
            end = start + wanted[hash]
            yield hash, output[start:end]


def difference(old: dict[bytes, Entry], new: dict[bytes, Entry]) -> Changes:
    changed = [path for path in old.keys() | new.keys() if old.get(path) != new.get(path)]
    return {path: new.get(path) for path in sorted(changed)}


class FolderEntries:
    """The files in one folder. A file is hashed again only if its size or times have changed."""

    def __init__(self, root: Path, algorithm: str) -> None:
        self.root, self.algorithm = root, algorithm
        self._prefix = os.fsencode(root) + b"/"
        self._known: dict[bytes, tuple[tuple[int, ...], Entry]] = {}

    def entries(self, paths: Iterable[bytes]) -> dict[bytes, Entry]:
        """Leave out what is no file or link, and what lies behind a link."""
        found, settled = {}, time.time_ns() - CLOCK_NANOSECONDS
        is_real = {b"": True}

        def is_real_folder(folder: bytes) -> bool:
            if folder not in is_real:
                above = is_real_folder(os.path.dirname(folder))
                is_real[folder] = above and not os.path.islink(self._prefix + folder)
            return is_real[folder]

        for path in paths:
            try:
                status = os.lstat(self._prefix + path)
                if not (mode := _mode(status)) or not is_real_folder(path.rpartition(b"/")[0]):
                    continue
                stamp = stamp_of(status)
                if (known := self._known.get(path)) and known[0] == stamp:
                    found[path] = known[1]
                    continue
                found[path] = mode, self._hash(path, mode, status.st_size)
            except (FileNotFoundError, NotADirectoryError):
                continue
            if status.st_ctime_ns < settled:
                self._known[path] = stamp, found[path]
        return found

    def contents(self, files: dict[bytes, Entry]) -> dict[bytes, bytes]:
        size = {path: os.lstat(self._prefix + path).st_size for path in files}
        wire.check_size(sum(size.values()), sorted(size, key=lambda path: -size[path])[:3])
        contents = {}
        for path, (mode, hash) in files.items():
            if mode == wire.LINK:
                contents[path] = os.readlink(self._prefix + path)
            else:
                with open(self._prefix + path, "rb", opener=_open_no_follow) as file:
                    contents[path] = file.read(size[path] + 1)
            if blob_hash(contents[path], self.algorithm) != hash:
                raise FileChanging(f"{wire.quoted([path])} keeps changing. Stop what writes to it.")
        return contents

    def _hash(self, path: bytes, mode: Mode, size: int) -> str:
        if mode == wire.LINK:
            return blob_hash(os.readlink(self._prefix + path), self.algorithm)
        digest = hashlib.new(self.algorithm, b"blob %d\0" % size)
        with open(self._prefix + path, "rb", buffering=0, opener=_open_no_follow) as file:
            while block := file.read(min(size + 1, 1 << 20)):
                digest.update(block)
        return digest.hexdigest()


class FileChanging(Refused):
    """A file changed between being hashed and being read."""


def _mode(status: os.stat_result) -> Mode | None:
    if stat.S_ISREG(status.st_mode):
        return wire.EXECUTABLE if status.st_mode & stat.S_IXUSR else wire.FILE
    return wire.LINK if stat.S_ISLNK(status.st_mode) else None


def _open_no_follow(path: str | bytes, flags: int) -> int:
    """The file may have been swapped for a link or a pipe since it was looked at."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)
