"""What every script host does in its child process: read steps, write replies, die on time.

No engine can be trusted to interrupt itself, so the deadline is an alarm whose default action
kills the process. The parent learns why from the exit status.
"""

import marshal
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from flowtape._recorder.platform.system import die_with_parent

OUT_OF_MEMORY = 86
STEP_TOO_LARGE = 87
# About how long a line of a reply is, and how much of a step may leave before the step ends.
LINE_BYTES = 1 << 15
EARLY_BYTES = 4 << 20

_TEMPORARY = os.environ.get("TMPDIR") or "/tmp"
_random_bytes = os.urandom


def encode_limits(seconds: float, memory_mb: int, cwd: str, plugin: str) -> bytes:
    """Return what the parent sends before the first step."""
    return marshal.dumps((seconds, memory_mb << 20, cwd, plugin))


class Outbox:
    """The commands of one step.

    A large step's first lines leave at once, so that the parent journals them while the script
    goes on. The rest wait in a file that has no name: the script may be in an endless loop, whose
    commands belong neither in memory nor in the journal.
    """

    def __init__(self) -> None:
        # `Parent.serve` sets these two. An engine may be older than its parent's pipes.
        self.limit = sys.maxsize
        self.send: Callable[[bytes], None]
        self._items: list[bytes] = []
        self._bytes = self._total = 0
        self._lines: list[bytes] = []
        self._fd: int | None = None
        self._filed = 0

    def add(self, commands: bytes) -> None:
        """Take the JSON of a command, or of several with commas between them."""
        # An endless loop must not fill the disk either.
        self._total += len(commands)
        if self._total > self.limit:
            os._exit(STEP_TOO_LARGE)
        if self._bytes > LINE_BYTES:
            line = b"[%b],\n" % b",".join(self._items)
            if self._total <= EARLY_BYTES:
                self.send(line)
            else:
                self._lines.append(line)
            self._items, self._bytes = [], 0
            if self._lines:
                self._file_lines()
        self._items.append(commands)
        self._bytes += len(commands)

    def reply(self) -> Iterator[bytes]:
        """Yield the rest of the step's reply in pieces, and start the next step."""
        for at in range(0, self._filed, LINE_BYTES):
            yield os.pread(self.file(), min(LINE_BYTES, self._filed - at), at)
        if self._filed:
            with suppress(OSError):
                os.ftruncate(self.file(), 0)
        yield from self._lines
        yield b"[%b]\n" % b",".join(self._items)
        self._items, self._lines = [], []
        self._bytes = self._filed = self._total = 0

    def _file_lines(self) -> None:
        """What the disk has no room for stays in memory."""
        with suppress(OSError):
            while self._lines:
                if os.pwrite(self.file(), self._lines[0], self._filed) < len(self._lines[0]):
                    return
                self._filed += len(self._lines.pop(0))

    def file(self) -> int:
        # Importing `tempfile` in the middle of a Python script would run under that script's rules.
        if self._fd is None:
            name = os.path.join(_TEMPORARY, f"flowtape-{_random_bytes(12).hex()}")
            self._fd = os.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
            os.unlink(name)
        return self._fd


class Parent:
    """The child's ends of the pipes."""

    # How long one input may take, and the bytes that the script may use.
    seconds: float
    memory: int
    plugin: str

    def __init__(self, *pipes: int) -> None:
        """The pipes are those that the command line names, unless given."""
        inputs, replies = pipes or map(int, sys.argv[1:3])
        die_with_parent()
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        self._inputs = os.fdopen(inputs, "rb", 1 << 16)
        self._replies = os.fdopen(replies, "wb", 1 << 16)
        try:
            self.seconds, self.memory, cwd, self.plugin = marshal.load(self._inputs)
        except EOFError:
            os._exit(0)
        os.chdir(cwd)

    def serve(
        self, feed: Callable[[bytes], None], drain: Callable[[], Iterable[bytes]], outbox: Outbox
    ) -> None:
        """Answer steps until the parent hangs up. `drain` gives the rest of the outbox's reply."""
        outbox.limit, outbox.send = self.memory, self._send
        for line in self._inputs:
            signal.setitimer(signal.ITIMER_REAL, self.seconds)
            if line == b"\n":
                for piece in drain():
                    self._send(piece)
            else:
                feed(line)
            signal.setitimer(signal.ITIMER_REAL, 0)
        os._exit(0)

    def _send(self, piece: bytes) -> None:
        # A parent that is slow to read is no fault of the script's.
        left, _ = signal.setitimer(signal.ITIMER_REAL, 0)
        self._replies.write(piece)
        self._replies.flush()
        signal.setitimer(signal.ITIMER_REAL, left)
