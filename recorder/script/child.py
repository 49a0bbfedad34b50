"""What every script host does in its child process: read steps, write replies, die on time.

No engine can be trusted to interrupt itself, so the deadline is an alarm whose default action
kills the process. The parent learns why from the exit status.
"""

import marshal
import os
import signal
import sys
from collections.abc import Callable, Iterator

from flowtape._recorder.system import die_with_parent

OUT_OF_MEMORY = 86


def encode_limits(seconds: float, memory_mb: int, cwd: str, plugin: str) -> bytes:
    """Return what the parent sends before the first step."""
    return marshal.dumps((seconds, memory_mb << 20, cwd, plugin))


def _array(items: list[str]) -> Iterator[bytes]:
    """Piece by piece: joined, the first step of a large fan-out would be held three times over."""
    yield b"["
    for index, item in enumerate(items):
        yield b"," + item.encode() if index else item.encode()
    items.clear()
    yield b"]\n"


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

    def serve(self, feed: Callable[[bytes], None], drain: Callable[[], list[str]]) -> None:
        """Answer steps until the parent hangs up. `drain` gives the items of the reply's array."""
        for line in self._inputs:
            signal.setitimer(signal.ITIMER_REAL, self.seconds)
            if line == b"\n":
                items = drain()
                # A parent that is slow to read is no fault of the script's.
                signal.setitimer(signal.ITIMER_REAL, 0)
                self._replies.writelines(_array(items))
                self._replies.flush()
            else:
                feed(line)
                signal.setitimer(signal.ITIMER_REAL, 0)
        os._exit(0)
