"""Measures a command from start to exit, together with every process that it starts.

Following descendants needs Linux. Elsewhere, cpu covers the children that the command waits for,
and memory is that of its largest process.
"""

import ctypes
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_PR_SET_CHILD_SUBREAPER = 36
_SAMPLE_SECONDS = 0.01


class Cost(NamedTuple):
    wall: float
    cpu: float
    # The sum of each process's own peak, so pages that they share count once for each.
    megabytes: float


def measure(
    command: Sequence[str | Path], *, cwd: Path, env: Mapping[str, str], at_once: bool = False
) -> tuple[Cost, str]:
    """Run a command that leaves nothing running, and return its cost and its stdout.

    With `at_once`, memory adds up only the peaks of processes that were alive at the same time.
    """
    if sys.platform == "linux":
        # Children that the command does not wait for become ours, so their cpu is not lost.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        started = time.perf_counter()
        process = subprocess.Popen(
            command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr
        )
        with (watch := _MemoryWatch(process.pid)) as peaks:
            _, status, usage = os.wait4(process.pid, 0)
            wall = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(status)
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            raise SystemExit(f"{command[0]} exited with {process.returncode}:\n{stderr.read()}")
        output = stdout.read()
    usages = [usage]
    for pid in peaks.keys() - {process.pid}:
        with suppress(ChildProcessError):
            usages.append(os.wait4(pid, 0)[2])
    cpu = sum(each.ru_utime + each.ru_stime for each in usages)
    largest = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    if (
        sys.platform == "linux"
        and usage.ru_maxrss <= resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    ):
        # On Linux a child's figure starts at this process's, so it says nothing.
        largest = 0
    total = watch.most_at_once if at_once else sum(peaks.values())
    return Cost(wall, cpu, max(largest, total) / 2**20), output


def median(costs: Sequence[Cost]) -> Cost:
    """Return the median of each figure, taken separately."""
    return Cost(*map(statistics.median, zip(*costs, strict=True)))


def scrubbed_environment(home: Path) -> dict[str, str]:
    """Return an environment with no credentials, telemetry settings or Python switches."""
    return {"PATH": "/usr/bin:/bin", "HOME": str(home), "FLOWTAPE_HOME": str(home / "flowtape")}


class _MemoryWatch:
    """While entered, keeps the peak resident bytes of a process and each descendant, by pid."""

    def __init__(self, root: int) -> None:
        self._root, self.most_at_once = root, 0
        self._peaks: dict[int, int] = {}
        self._finished = threading.Event()
        self._thread = threading.Thread(target=self._watch)

    def __enter__(self) -> dict[int, int]:
        self._thread.start()
        return self._peaks

    def __exit__(self, *exception: object) -> None:
        self._finished.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._finished.wait(_SAMPLE_SECONDS):
            self.most_at_once = max(self.most_at_once, self._sample(self._root))

    def _sample(self, pid: int, parents: int = 0) -> int:
        """Return the sum of the peaks of a process and its living descendants."""
        peak = total = 0
        is_new = pid not in self._peaks
        # A process can end between any two reads.
        with suppress(OSError):
            for line in Path(f"/proc/{pid}/status").read_text().splitlines():
                if line.startswith("VmHWM:"):
                    peak = self._peaks[pid] = int(line.split()[1]) * 1024
            # Until a new process has loaded its program, it shows its parent's memory: all of it
            # after a vfork, and most of it in the millisecond after a fork.
            total = 0 if is_new or peak == parents else peak
            for thread in Path(f"/proc/{pid}/task").iterdir():
                for child in (thread / "children").read_text().split():
                    total += self._sample(int(child), peak)
        return total
