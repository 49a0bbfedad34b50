"""The worktrees of one worker. Readers of one state share one, and none outlives the worker."""

import asyncio
import os
import tempfile
import threading
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from uuid import uuid4

from flowtape._recorder.workspace.git import GitError, git
from flowtape._recorder.workspace.locks import lock_folder, locked_folder
from flowtape._recorder.workspace.transfer import wire
from flowtape._recorder.workspace.transfer.unpack import Checkout, remove_worktree
from flowtape._recorder.workspace.transfer.wire import Refused
from flowtape._recorder.workspace.worktrees import in_thread_uncancelled

# How many worktrees are kept for readers that may still come.
_MOST_IDLE = 2


class _Slot:
    def __init__(self, key: str) -> None:
        self.key, self.users = key, 0
        self.unpacking = asyncio.Lock()
        self.checkout: Checkout | None = None


class Checkouts:
    """For one event loop. It touches neither the clone nor the disk until files arrive."""

    def __init__(self, clone: Path, folder: Path, environment: Mapping[str, str]) -> None:
        """`clone` is any folder of the clone. Worktrees go below `folder`, which may be shared."""
        self._cwd, self._folder, self._environment = clone, folder.resolve(), environment
        self._starting = threading.Lock()
        # The clone's root, this worker's own folder, and the lock that says that it is in use.
        self._place: tuple[Path, Path, int] | None = None
        # By id, with the most recently used last.
        self._shared: dict[str, _Slot] = {}

    @asynccontextmanager
    async def open(self, data: bytes, *, shared: bool) -> AsyncIterator[Checkout]:
        """Yield a worktree with these files. Only agents that cannot write may share one."""
        key = wire.id_of(data) if shared else ""
        slot = self._shared.pop(key, None) or _Slot(key)
        if shared:
            self._shared[key] = slot
        slot.users += 1

        def unpack() -> None:
            clone, folder, _ = self._start()
            slot.checkout = Checkout(clone, folder / uuid4().hex[:12], data, self._environment)

        try:
            async with slot.unpacking:
                if not slot.checkout:
                    await in_thread_uncancelled(unpack)
            assert slot.checkout
            yield slot.checkout
        finally:
            await self._release(slot)

    def close(self) -> None:
        """Remove every worktree. This blocks."""
        if self._place:
            (clone, folder, lock), self._place = self._place, None
            self._shared.clear()
            _remove_all(clone, folder)
            os.close(lock)

    async def _release(self, slot: _Slot) -> None:
        is_reusable = False

        def inspect() -> None:
            nonlocal is_reusable
            with suppress(Refused):
                is_reusable = slot.checkout is not None and not slot.checkout.changed()

        try:
            if slot.key:
                await in_thread_uncancelled(inspect)
        finally:
            slot.users -= 1
            # What one reader has written after all must not reach later ones.
            if not is_reusable and self._shared.get(slot.key) is slot:
                del self._shared[slot.key]
            unwanted = [] if slot.users or self._shared.get(slot.key) is slot else [slot]
            idle = [each for each in self._shared.values() if not each.users]
            unwanted += [self._shared.pop(each.key) for each in idle[:-_MOST_IDLE]]
            if unwanted:
                await in_thread_uncancelled(lambda: _remove(unwanted))

    def _start(self) -> tuple[Path, Path, int]:
        with self._starting, wire.errors_as_refusals(f"make worktrees in {self._folder}"):
            if not self._place:
                clone = _root_of(self._cwd)
                home = self._folder / wire.id_of(os.fsencode(clone))[:12]
                home.mkdir(mode=0o700, parents=True, exist_ok=True)
                # Or another worker could take the new folder for a dead one's, before it is locked.
                with locked_folder(home):
                    _sweep(clone, home)
                    folder = Path(tempfile.mkdtemp(prefix="", dir=home))
                    self._place = clone, folder, lock_folder(folder)
            return self._place


def _root_of(folder: Path) -> Path:
    try:
        return Path(os.fsdecode(git(folder, "rev-parse", "--show-toplevel")[:-1])).resolve()
    except GitError as error:
        raise Refused(
            f"The worker runs in {folder}, which is in no git repository ({error}). Start it in a"
            " clone of the run's repository."
        ) from None


def _sweep(clone: Path, home: Path) -> None:
    """Remove what killed workers have left."""
    for folder in home.iterdir():
        with suppress(OSError), locked_folder(folder, wait=False):
            _remove_all(clone, folder)


def _remove(slots: list[_Slot]) -> None:
    for slot in slots:
        if slot.checkout:
            slot.checkout.remove()


def _remove_all(clone: Path, folder: Path) -> None:
    with suppress(OSError):
        for root in list(folder.iterdir()):
            remove_worktree(clone, root)
        folder.rmdir()
