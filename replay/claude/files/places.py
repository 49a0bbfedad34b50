"""Lists the folders under a path that may hold runs, and the state of their files. It opens none.

It uses plain strings: pathlib would take longer than the disk.
"""

import os
import time
from collections.abc import Iterable, Iterator
from hashlib import blake2b
from pathlib import Path

from msgspec import Struct

from flowtape._recorder.journal.storage import drafts
from flowtape._replay.claude.files import find
from flowtape._replay.claude.files.find import Files

NOT_SEARCHED = {".git", "node_modules", "tool-results", "memory"}
_RUNS = "/subagents/workflows"
_SECOND = 10**9
_now = time.time_ns


class Place(Struct, frozen=True, gc=False):
    folder: str
    # It changes whenever a file of a run here does. None if a change could go unseen.
    stamp: str | None
    # Whether it is the folder that the user named.
    named: bool = False
    # The runs whose run file is here, and which are found in a folder of their own.
    elsewhere: frozenset[str] = frozenset()
    problem: OSError | None = None

    def client_runs(self) -> list[Files]:
        if self.problem:
            return [find.unreadable(self.problem)]
        found = find.runs_in(Path(self.folder), named=self.named)
        return [run for run in found if run.folder.name not in self.elsewhere]


def places_under(top: Path, *, named: bool = True, skip: Path | None = None) -> Iterator[Place]:
    """Yield folders in order of name, each before those inside it. No link is followed to one."""
    waiting, run_folders = [str(top)], set[str]()
    skipped = skip and str(skip)
    while waiting:
        if (folder := waiting.pop()) == skipped:
            continue
        try:
            inner, names = _listing(folder)
        except OSError as error:
            run_folders.add(folder)
            yield Place(folder, None, problem=error)
            continue
        waiting += [os.path.join(folder, name) for name in sorted(inner, reverse=True)]
        is_named = named and folder == str(top)
        parent, _, name = folder.rpartition("/")
        paths, elsewhere = [f"{folder}/{each}" for each in names], set()
        if parent.endswith(_RUNS) and find.RUN_ID.fullmatch(name):
            run_folders.add(folder)
            session = parent.removesuffix(_RUNS)
            paths += [f"{session}.jsonl", f"{session}/workflows/{name}.json"]
        elif name == "workflows":
            ids = {each[:-5] for each in names if each.startswith("wf_") and each[-5:] == ".json"}
            elsewhere = {each for each in ids if f"{parent}{_RUNS}/{each}" in run_folders}
            if len(elsewhere) == len(names):
                continue
            paths.append(f"{parent}.jsonl")
            for each in sorted(ids - elsewhere):
                paths += _files_in(f"{parent}{_RUNS}/{each}")
        elif not names:
            continue
        stamp = stamp_of(paths, is_named, sorted(elsewhere))
        yield Place(folder, stamp, is_named, frozenset(elsewhere))


def _listing(folder: str) -> tuple[list[str], list[str]]:
    """Return the folders to search, and the files that may be a run's."""
    inner, names = [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            name = entry.name
            if not entry.is_dir(follow_symlinks=False):
                if ".json" in name.lower():
                    names.append(name)
            elif name not in NOT_SEARCHED and not name.startswith(drafts.PREFIX):
                inner.append(name)
    return inner, sorted(names)


def _files_in(folder: str) -> list[str]:
    try:
        return [folder, *(f"{folder}/{name}" for name in _listing(folder)[1])]
    except OSError:
        return [folder]


def stamp_of(paths: Iterable[str], *more: object) -> str | None:
    """Return a hash of the files' states, or None if one changed too lately to trust that.

    The time of the last change is one that no program can set back, but it moves in steps. So a
    second write within the same step would look like none.
    """
    states, now = [*more], _now()
    for path in paths:
        if state := state_of(path):
            step = _SECOND // 50 if state[0] % _SECOND else 2 * _SECOND
            if abs(now - state[0]) < step:
                return None
        states += path, state
    return blake2b(repr(states).encode(), digest_size=12).hexdigest()


def state_of(path: str) -> tuple[int, int, int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino
