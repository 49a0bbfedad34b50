"""The store of a command that cannot write to the user's, as inside a coding client's sandbox.

New runs go to the temporary folder, and the user's store is still read. It is never the other way
round: whatever ran in the sandbox can write here, so outside it these runs are a stranger's.
"""

import heapq
import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from flowtape._recorder.errors import InputError, JournalError
from flowtape._recorder.journal.storage.store import Store
from flowtape._recorder.journal.views.summary import Overview
from flowtape._recorder.project import same_project


def store_for(home: str, environment: Mapping[str, str]) -> Store:
    """Return the store at `home`, or a temporary one in front of it if it cannot be written."""
    usual = Store(home)
    # Outside a sandbox, a FLOWTAPE_HOME that cannot be written is a mistake to be told of.
    in_sandbox = any(name.startswith("CODEX_SANDBOX") for name in environment)
    if _is_writable(usual.runs) or (environment.get("FLOWTAPE_HOME") and not in_sandbox):
        return usual
    if not _is_writable(folder := temporary_home(usual, environment)):
        return usual
    with suppress(OSError):
        folder.mkdir(0o700)
    return TemporaryStore(folder, usual) if is_private(folder) else usual


def temporary_home(usual: Store, environment: Mapping[str, str]) -> Path:
    name = sha256(f"{os.getuid()} {usual.home}".encode()).hexdigest()[:8]
    return Path(environment.get("TMPDIR") or "/tmp", f"flowtape-store-{name}")


def is_private(folder: Path) -> bool:
    """Say whether it is a folder of this user's alone. Anyone could have taken the name first."""
    try:
        found = folder.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o77


def _is_writable(folder: Path) -> bool:
    nearest = next((each for each in (folder, *folder.parents) if os.path.exists(each)), folder)
    return os.access(nearest, os.W_OK)


class TemporaryStore(Store):
    """A run of the `usual` store is found, and then treated like any run outside the store."""

    def __init__(self, home: Path, usual: Store) -> None:
        super().__init__(home)
        self.usual = usual

    def find(self, reference: str, cwd: Path, environment: Mapping[str, str]) -> Path:
        if reference == "last":
            is_in_project = same_project(cwd, environment)
            for _, each in self.overviews():
                if isinstance(each, Overview) and is_in_project(each.cwd):
                    return Path(each.path)
        try:
            return super().find(reference, cwd, environment)
        except InputError:
            with suppress(InputError):
                return self.usual.find(reference, cwd, environment)
            raise

    def overviews(self) -> Iterator[tuple[str, Overview | JournalError]]:
        own = set(self.ids())
        usual = (each for each in self.usual.overviews() if each[0] not in own)
        return heapq.merge(super().overviews(), usual, key=_age)


def _age(entry: tuple[str, Overview | JournalError]) -> float:
    # A run that cannot be read has no time, and must not hold back those behind it.
    return -entry[1].updated_at if isinstance(entry[1], Overview) else float("-inf")
