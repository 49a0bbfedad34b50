"""Every call that differs between Linux and macOS. Child processes import it: keep it light."""

import os
import resource
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial

_PR_SET_PDEATHSIG = 1
_SIGKILL = 9
_IN_MODIFY = 2
# Linux has not enforced this limit since 2.4, so it can carry a number.
_RLIMIT_LOCKS = 10


def sync_file(fd: int) -> None:
    """Return once what was written to the file would survive a power cut."""
    if sys.platform == "darwin":
        import fcntl

        try:
            # On macOS, fsync stops at the drive's cache.
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
        except OSError:
            # Network file systems refuse it.
            os.fsync(fd)
    else:
        os.fdatasync(fd)


def wide_pipe() -> tuple[int, int]:
    """Return a pipe that holds much, so that its writer seldom waits. Only Linux can widen one."""
    ends = os.pipe()
    if sys.platform == "linux":
        import fcntl

        # It is refused once the user's pipes take 64 MB in all.
        with suppress(OSError):
            fcntl.fcntl(ends[0], fcntl.F_SETPIPE_SZ, 1 << 19)
    return ends


@contextmanager
def starting_process() -> Iterator[None]:
    """Put off Ctrl-Z and the terminal's other stops until the block ends. Start each helper so.

    On Linux, Python starts one with vfork. If the child is stopped before its exec, the parent can
    neither stop nor go on, and the shell never gets its terminal back. The child inherits the
    blocked signals, so an agent, which may need them, is started with `starting_agent` instead.
    """
    import signal

    stops = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
    blocked_before = signal.pthread_sigmask(signal.SIG_BLOCK, stops)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, stops - blocked_before)


def die_with_parent() -> None:
    """Have this process killed when the thread that started it ends. Only Linux can."""
    if sys.platform == "linux":
        _death_signal_setter()()


@cache
def _death_signal_setter() -> Callable[[], object]:
    """Looked up once, for the forks of a server to share."""
    import ctypes

    return partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, ctypes.c_ulong(_SIGKILL))


def peak_memory() -> int:
    """Return this process's peak resident size in bytes."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if sys.platform == "linux":
        # Linux's ru_maxrss starts at the size of the program that this one replaced.
        return _kilobytes("/proc/self/status", b"VmHWM:") or peak * 1024
    return peak


def available_memory() -> int:
    """Return roughly how many bytes new processes can take."""
    if sys.platform == "linux":
        free = _kilobytes("/proc/meminfo", b"MemAvailable:")
        limit = _read("/sys/fs/cgroup/memory.max").strip()
        return min(free, int(limit)) if limit.isdigit() else free
    # macOS keeps little memory free, and gives up its caches on demand.
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


def mark_process(pid: int, mark: int) -> None:
    """Give a process a number that all its descendants inherit. Only Linux can.

    Unlike a parent, a session or a variable, it outlasts a double fork, setsid and `env -i`.
    """
    if sys.platform == "linux":
        try:
            resource.prlimit(pid, _RLIMIT_LOCKS, (mark, resource.RLIM_INFINITY))
        except (OSError, ValueError):
            # It has ended, or is not ours to change. Its parent and group still give it away.
            return


def stop_on_write(path: str, group: int) -> int | None:
    """Have the kernel send SIGSTOP to a process group when a file is written. Only Linux can.

    Return a descriptor that is then readable, and must be read for the next write to count.
    """
    if sys.platform == "linux":
        import ctypes
        import fcntl
        import signal

        library = ctypes.CDLL(None)
        if (fd := int(library.inotify_init1(os.O_CLOEXEC))) < 0:
            return None
        try:
            fcntl.fcntl(fd, fcntl.F_SETOWN, -group)
            fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGSTOP)
            fcntl.fcntl(fd, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
            if library.inotify_add_watch(fd, os.fsencode(path), _IN_MODIFY) >= 0:
                return fd
        except OSError:
            # The group has ended, or a sandbox lacks these calls.
            pass
        os.close(fd)
    return None


def pid_namespace() -> str:
    """Return the name of the list of processes that this one sees, or "" if there is only one."""
    try:
        return os.readlink("/proc/self/ns/pid")
    except OSError:
        return ""


def is_running(pid: int, started: str = "") -> bool:
    """`started` is when, in Linux's ticks. It tells the process from a later one with its id."""
    if sys.platform == "linux":
        fields = _read(f"/proc/{pid}/stat").rpartition(b")")[2].decode().split()
        return bool(fields) and fields[0] != "Z" and started in ("", fields[19])
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def list_processes() -> list[tuple[int, int, int, int]]:
    """Return the id, parent, group and mark of every process that has not ended."""
    if sys.platform == "linux":
        found = (_describe(int(name)) for name in os.listdir("/proc") if name.isdigit())
        return [process for process in found if process]
    import subprocess

    listing = subprocess.run(["/bin/ps", "-axo", "pid=,ppid=,pgid=,stat="], capture_output=True)
    rows = (line.split() for line in listing.stdout.splitlines())
    return [(int(row[0]), int(row[1]), int(row[2]), 0) for row in rows if row[3][:1] != b"Z"]


if sys.platform == "linux":

    def _describe(pid: int) -> tuple[int, int, int, int] | None:
        # The program's name comes before these fields, and may hold spaces and brackets.
        fields = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
        if not fields or fields[0] == b"Z":
            return None
        try:
            mark = resource.prlimit(pid, _RLIMIT_LOCKS)[0]
        except OSError:
            mark = 0
        return pid, int(fields[1]), int(fields[2]), mark


def _kilobytes(path: str, field: bytes) -> int:
    """Return a field of a /proc file in bytes, or 0 where a sandbox leaves it out."""
    words = _read(path).partition(field)[2].split()
    return int(words[0]) * 1024 if words else 0


def _read(path: str) -> bytes:
    """Return a file of /proc or /sys, or nothing if it is gone or belongs to someone else."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""
