"""Ends agents' process trees: for a cancelled call, and for all of them when flowtape is gone.

The watchdog is a small process that reads a pipe. However flowtape ends, the pipe closes. It runs
without site-packages, so this module imports only the standard library and `system`.
"""

import os
import signal
import sys
from collections.abc import Iterable

from flowtape._recorder.platform import system


def find_tree(leaders: set[int], marks: range) -> set[int]:
    """Return the leaders, their groups, the marked processes, and all their descendants."""
    children: dict[int, list[int]] = {}
    pending = []
    for pid, parent, group, mark in system.list_processes():
        children.setdefault(parent, []).append(pid)
        if pid in leaders or group in leaders or mark in marks:
            pending.append(pid)
    tree = set()
    while pending:
        tree.add(pid := pending.pop())
        pending += children.pop(pid, ())
    return tree


def kill_tree(leaders: set[int], marks: range) -> None:
    """Kill what `find_tree` finds. All are stopped first, so none can fork out of reach."""
    stopped: set[int] = set()
    while running := find_tree(leaders | stopped, marks) - stopped:
        send(running, signal.SIGSTOP)
        stopped |= running
    send(stopped, signal.SIGKILL)


def send(pids: Iterable[int], number: int) -> None:
    """Signal those of the processes that still exist. A negative id names a group."""
    for pid in pids:
        try:
            os.kill(pid, number)
        except (ProcessLookupError, PermissionError):
            continue


def watch(marks: range) -> None:
    """Follow lines of "PID MARKER" (started) and "-PID" (ended) until the pipe closes.

    MARKER is the path of the task's `kill_marker` in hex, or nothing.
    """
    markers: dict[int, bytes] = {}
    for line in sys.stdin:
        pid, _, marker = line.partition(" ")
        if int(pid) > 0:
            markers[int(pid)] = bytes.fromhex(marker)
        else:
            markers.pop(-int(pid), None)
    kill_tree(set(markers), marks)
    for path in filter(None, set(markers.values())):
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
