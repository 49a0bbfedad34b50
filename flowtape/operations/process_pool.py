"""Spreads long work over the cores, in fresh processes that take one part at a time.

Unlike a fork, that is safe in a program with threads. Unlike `multiprocessing`, it does not run the
program's main module again. Each process takes some tenths of a second to start.
"""

import gc
import os
import pickle
import selectors
import signal
import subprocess
import sys
from collections.abc import Callable, Generator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from io import FileIO
from math import ceil
from pathlib import Path
from typing import Any, TypeVar

from flowtape._recorder.platform.system import available_memory, die_with_parent
from flowtape._recorder.script.spawn import start_python

Part = TypeVar("Part")
Result = TypeVar("Result")

MOST_PROCESSES = 32
BYTES_A_PROCESS = 256 << 20
# For a process to clean up after an interruption.
GRACE_SECONDS = 5


def spread(
    prepare: Callable[[], AbstractContextManager[Callable[[Part], Result]]],
    parts: Mapping[int, Part],
    least: int,
) -> Generator[tuple[int, Result], None, None]:
    """Yield each part's number and result as it is done. All of it must pickle.

    Each process enters `prepare()` once, for the function that does a part. There is one for no
    fewer than `least` parts. What is not yielded is left to the caller: everything if there is
    too little to spread, and any part whose process failed, so that the caller meets its error.
    """
    count = min(len(parts) // least, usable_cores(), available_memory() // BYTES_A_PROCESS)
    if count < 2:
        return
    waiting = iter(parts.items())
    with ExitStack() as stack:
        ready = stack.enter_context(selectors.DefaultSelector())
        workers: list[_Worker] = []
        with suppress(OSError):
            for _ in range(min(count, MOST_PROCESSES)):
                workers.append(stack.enter_context(closing(_Worker())))
        # All at once, before any is waited for.
        for worker in workers:
            stack.callback(worker.interrupt)

        def give_next(worker: _Worker) -> None:
            if (given := next(waiting, None)) and worker.send(given[1]):
                ready.register(worker.results, selectors.EVENT_READ, (given[0], worker))

        for worker in workers:
            worker.send(prepare)
            give_next(worker)
        while ready.get_map():
            for key, _ in ready.select():
                number, worker = ready.unregister(key.fileobj).data
                try:
                    result = pickle.load(worker.results)
                except (EOFError, pickle.UnpicklingError):
                    continue
                give_next(worker)
                yield number, result


class _Worker:
    def __init__(self) -> None:
        (reads, parts), (results, writes) = os.pipe(), os.pipe()
        self._parts, self.results = open(parts, "wb"), open(results, "rb")  # noqa: SIM115
        with FileIO(reads), FileIO(writes, "w"):
            self._process = start_python(__name__, reads, writes)

    def send(self, message: object) -> bool:
        """Say whether the process was still there."""
        try:
            pickle.dump(message, self._parts)
            self._parts.flush()
        except BrokenPipeError:
            return False
        return True

    def interrupt(self) -> None:
        self._process.terminate()

    def close(self) -> None:
        with suppress(BrokenPipeError):
            self._parts.close()
        self.results.close()
        try:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(GRACE_SECONDS)
        finally:
            self._process.kill()
            self._process.wait()


def usable_cores() -> int:
    """A script's time limit goes by the clock, so more processes than cores would shorten it."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_bytes().split())
        return min(cores, ceil(quota / period))
    return cores


def main() -> None:
    die_with_parent()
    parts, results = open(int(sys.argv[1]), "rb"), open(int(sys.argv[2]), "wb")  # noqa: SIM115
    try:
        prepare: Any = pickle.load(parts)
        # As Ctrl-C, which asyncio turns into a cancellation, so that a part can clean up.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
        is_first = True
        with prepare() as work:
            while True:
                pickle.dump(work(pickle.load(parts)), results)
                results.flush()
                # The modules that the first part loaded need never be searched for garbage.
                if is_first:
                    gc.freeze()
                    is_first = False
    finally:
        os._exit(0)
