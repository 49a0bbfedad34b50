"""Takes snapshots of one folder: finds which files have changed, and keeps their content.

It blocks, and one thread may use it at a time. A file is read only if its size, times, inode or
mode differ from when it was last read.
"""

import os
import re
import stat
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import filterfalse
from pathlib import Path

import msgspec
from msgspec import Struct

from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.storage import files
from flowtape._recorder.workspace import listing
from flowtape._recorder.workspace.contents import ProjectContents
from flowtape._recorder.workspace.versions import (
    CLOCK_NANOSECONDS,
    LARGEST_KEPT,
    as_bytes,
    as_text,
    hash_in,
    read_version,
    stamp_of,
)

# In place of the version of a file that flowtape itself has written.
_OWN = "own"
# One snapshot keeps no more content than this. Of further files it keeps the hashes.
_MOST_BYTES_KEPT = 2 << 30
# They are different at each reading.
_NEVER_RECORDED = (b"/proc/", b"/sys/", b"/dev/")
# How the files begin that flowtape writes on request: run.json, spans, and a run's page.
_OWN_OUTPUT = re.compile(
    rb'\{\n  "run_id": "wf_|\{"resourceSpans"'
    rb'|<!doctype html>.{0,4096}<meta name="generator" content="flowtape',
    re.DOTALL,
)

_Stamp = tuple[int, int, int, int]


class Found(Struct):
    """What one snapshot found."""

    # Path -> its old version and its new one.
    changes: dict[str, tuple[str | None, str | None]] = {}
    noticed: dict[str, str] = {}
    # Those of the noticed that have changed since the last snapshot.
    recent: list[str] = []
    unlisted: list[str] = []


class Tree:
    def __init__(
        self,
        root: Path,
        scope: ev.Scope,
        contents: ProjectContents | None,
        is_private: Callable[[str], object],
        skipped: Iterable[Path] = (),
    ) -> None:
        """Without `contents` nothing is kept. `skipped` are folders to leave out, as the store."""
        self.root, self.scope = root, scope
        # Whether an agent may have written files that it did not name since the last snapshot.
        self.has_writers = False
        self._root, self._contents, self._is_private = os.fsencode(root), contents, is_private
        self._skipped = tuple(os.fsencode(folder) + b"/" for folder in skipped)
        inside = (each for each in self._skipped if each.startswith(self._root + b"/"))
        self._skipped_here = tuple(each[len(self._root) + 1 :] for each in inside)
        self._versions: dict[bytes, str] = {}
        self._known: dict[bytes, tuple[_Stamp, str]] = {}
        # Files that tools have named, and of those, the ones that no snapshot has looked for yet.
        self._named: set[bytes] = set()
        self._newly_named: set[bytes] = set()
        self._unlisted: set[bytes] = set()
        # The last listing, and the files to look at for as long as no file comes or goes.
        self._listed: list[bytes] = []
        self._wanted: dict[bytes, None] | None = None
        # Whether each folder that this snapshot has asked about is a link, or is behind one.
        self._links: dict[bytes, bool] = {}
        self._outputs = {(each.st_dev, each.st_ino) for each in _redirections()}
        self._temporary = os.fsencode(os.path.realpath(tempfile.gettempdir())) + b"/"
        self._last_scan = self._bytes_left = 0

    @property
    def versions(self) -> dict[str, str]:
        return {as_text(path): version for path, version in self._versions.items()}

    def start_from(
        self, versions: dict[str, str], unlisted: Iterable[str], named: Iterable[str]
    ) -> None:
        """Compare the next snapshot with the last one of an earlier attempt."""
        self._versions = {as_bytes(path): version for path, version in versions.items()}
        self._unlisted.update(map(as_bytes, unlisted))
        self._named.update(map(as_bytes, named))
        # The list may be a stranger's, and must not have files from elsewhere copied.
        self._unlisted.update(p for p in self._versions if {b"", b"..", b".git"} & {*p.split(b"/")})

    def follow(self, paths: Iterable[str]) -> None:
        """Name files that earlier snapshots would have found, had they been there."""
        self._named.update(map(as_bytes, paths))

    def version(self, path: str) -> str | None:
        return self._versions.get(as_bytes(path))

    def assume(self, versions: dict[str, str | None]) -> Found:
        """Take a snapshot of writes that are about to be made."""
        found = Found()
        for path, version in versions.items():
            self._note(as_bytes(path), version, found, extra=False)
        return found

    def scan(self, named: Iterable[str] = (), own: Iterable[str] = ()) -> Found:
        """Take a snapshot. `named` are files that tools named, and `own` are flowtape's own."""
        found, began = Found(), time.time_ns()
        self._newly_named = set(map(as_bytes, named)) - self._named
        self._named |= self._newly_named
        self._unlist(map(as_bytes, own), found)
        wanted = self._wanted_of(self._list())
        extra = self._named_beyond(wanted)
        if any(path not in self._unlisted and path[:1] != b"/" for path in extra):
            # It may not be ignored at all, but have been made since the listing.
            wanted = self._wanted_of(self._list())
            extra = [path for path in extra if path not in wanted]
        self._compare([*wanted], found, began)
        self._compare(extra, found, began, extra=True)
        if self._last_scan and any(path.endswith(".gitignore") for path in found.changes):
            self._separate_unignored(found)
        self._last_scan = began
        return found

    def scan_only(self, paths: Iterable[str]) -> Found:
        """Take a snapshot of some files that it already has."""
        self._compare([*map(as_bytes, paths)], found := Found(), time.time_ns())
        return found

    def load_known(self, file: Path) -> None:
        """Spare this run the reading of files that an earlier one in this folder has read."""
        with suppress(OSError, msgspec.DecodeError):
            saved = file.read_bytes()
            self._known = msgspec.msgpack.decode(saved, type=dict[bytes, tuple[_Stamp, str]])
        if self._contents and self.scope == "content":
            # That run may have kept no content: there was no repository yet, or it is removed.
            kept = self._contents.hashes()
            self._known = {
                path: (stamp, version)
                for path, (stamp, version) in self._known.items()
                if hash_in(version) in kept or stamp[2] > LARGEST_KEPT
            }

    def save_known(self, file: Path) -> None:
        known = {path: entry for path, entry in self._known.items() if path in self._versions}
        files.replace(file, msgspec.msgpack.encode(known))

    def changed_at(self, path: str) -> int:
        """Return when a file last changed, in nanoseconds. For one that is gone, its folder's."""
        place = Path(os.fsdecode(os.path.join(self._root, as_bytes(path))))
        return (
            next(each for each in (place, *place.parents) if os.path.lexists(each))
            .lstat()
            .st_ctime_ns
        )

    def _wanted_of(self, listed: list[bytes]) -> dict[bytes, None]:
        """In git's order, folder by folder, the kernel finds files sooner than in a set's."""
        if self._wanted is None or listed != self._listed:
            self._listed = listed
            self._wanted = wanted = dict.fromkeys(listed)
            # A file that git has come to ignore is still followed: it has not been removed.
            wanted |= dict.fromkeys(filterfalse(wanted.__contains__, self._versions))
            for path in self._unlisted:
                wanted.pop(path, None)
        return self._wanted

    def _named_beyond(self, wanted: dict[bytes, None]) -> list[bytes]:
        never = (*_NEVER_RECORDED, *self._skipped, *self._skipped_here)
        others = (path for path in self._named if path not in wanted and not path.startswith(never))
        return [
            p for p in others if p in self._versions or os.path.lexists(os.path.join(self._root, p))
        ]

    def _list(self) -> list[bytes]:
        try:
            if self.scope == "content":
                return self._without_skipped(listing.list_repository(self._root))
            if self.scope == "versions":
                return list(listing.walk(self._root, self._skipped))
        except listing.TooManyFiles:
            self.scope = "named"
        return []

    def _without_skipped(self, paths: list[bytes]) -> list[bytes]:
        if not self._skipped_here:
            return paths
        return [path for path in paths if not (path + b"/").startswith(self._skipped_here)]

    def _compare(
        self, paths: list[bytes], found: Found, began: int, *, extra: bool = False
    ) -> None:
        known, versions, self._bytes_left = self._known, self._versions, _MOST_BYTES_KEPT
        self._links.clear()
        root = os.open(self._root, os.O_RDONLY)
        try:
            # The list grows as folders in it turn out to be repositories.
            for path in paths:
                try:
                    status = os.lstat(path, dir_fd=root)
                except (OSError, ValueError):
                    version = None
                else:
                    stamp = stamp_of(status)
                    if (entry := known.get(path)) and entry[0] == stamp:
                        version = entry[1]
                    elif not extra and self._is_behind_link(path):
                        version = None
                    elif stat.S_ISDIR(status.st_mode):
                        paths += [] if extra else self._inside(path)
                        version = None
                    elif (version := self._read(path, status, extra)) == _OWN:
                        self._unlist([path], found)
                        continue
                    elif version and not extra and stamp[0] < began - CLOCK_NANOSECONDS:
                        known[path] = stamp, version
                if version != versions.get(path):
                    self._note(path, version, found, extra)
        finally:
            os.close(root)
            if self._contents:
                self._contents.commit()

    def _is_behind_link(self, path: bytes) -> bool:
        """If a link has taken a folder's place, the files that it leads to are not the folder's."""
        if not (folder := path.rstrip(b"/").rpartition(b"/")[0]):
            return False
        if folder not in self._links:
            is_link = os.path.islink(os.path.join(self._root, folder))
            self._links[folder] = is_link or self._is_behind_link(folder)
        return self._links[folder]

    def _inside(self, folder: bytes) -> list[bytes]:
        prefix = folder.rstrip(b"/") + b"/"
        with suppress(listing.TooManyFiles):
            inner = listing.list_inner(os.path.join(self._root, prefix[:-1]), self._skipped)
            paths = self._without_skipped([prefix + each for each in inner if each != b"./"])
            return [path for path in paths if path not in self._unlisted]
        return []

    def _read(self, path: bytes, status: os.stat_result, extra: bool) -> str | None:
        """Return a file's version, or _OWN for something that flowtape itself has written."""
        if not extra and (status.st_dev, status.st_ino) in self._outputs:
            return _OWN
        version, content = read_version(os.path.join(self._root, path), status)
        if version is None or content is None or extra:
            return version
        if _OWN_OUTPUT.match(content) and not self._may_be_the_projects(path):
            return _OWN
        is_kept = (
            self.scope == "content" and self._bytes_left > 0 and not self._is_private(as_text(path))
        )
        if self._contents and is_kept:
            self._contents.put(hash_in(version), content)
            self._bytes_left -= len(content)
        return version

    def _may_be_the_projects(self, path: bytes) -> bool:
        """A file that looks like flowtape's output can also be a fixture, or an agent's work."""
        if self.has_writers or path in self._versions or path in self._named:
            return True
        return self.scope == "content" and listing.is_tracked(os.path.join(self._root, path))

    def _note(self, path: bytes, version: str | None, found: Found, extra: bool) -> None:
        if version is None and path.startswith(self._temporary):
            # An agent's scratch file has been cleaned away, which makes no result wrong.
            return
        old = self._versions.pop(path, None)
        if version:
            self._versions[path] = version
        if not (old and version):
            self._wanted = None
        if extra:
            self._unlist([path], found)
        if extra and version and not old and path in self._newly_named:
            found.noticed[name := as_text(path)] = version
            if not path.startswith(self._temporary) and 0 < self._last_scan < self.changed_at(name):
                found.recent.append(name)
        else:
            found.changes[as_text(path)] = old, version

    def _unlist(self, paths: Iterable[bytes], found: Found) -> None:
        if new := set(paths) - self._unlisted:
            self._unlisted |= new
            self._wanted = None
            found.unlisted += sorted(map(as_text, new))

    def _separate_unignored(self, found: Found) -> None:
        """A file that was there all along, and that git has stopped ignoring, is nobody's edit."""
        for path, (old, new) in list(found.changes.items()):
            if new and not old and self.changed_at(path) < self._last_scan - CLOCK_NANOSECONDS:
                found.noticed[path] = new
                del found.changes[path]


def _redirections() -> Iterable[os.stat_result]:
    """Yield the files that this process's output goes to."""
    for descriptor in (1, 2):
        with suppress(OSError):
            yield os.fstat(descriptor)
