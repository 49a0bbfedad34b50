"""The child process that runs Python. It is no sandbox: it only makes a run repeatable."""

import gc
import os
import resource
import signal
from contextlib import suppress

from flowtape._recorder.platform.system import peak_memory
from flowtape._recorder.script import child

MEMORY_CHECK_SECONDS = 0.02
# Address space that threads and libraries reserve without using it.
RESERVED_BYTES = 1 << 30


def _limit_memory(most: int) -> None:
    """Watch what is in use, which any system tells. The hard limit stops one huge allocation."""
    ceiling = peak_memory() + most

    def check(*_: object) -> None:
        with suppress(RecursionError):
            if peak_memory() > ceiling:
                os._exit(child.OUT_OF_MEMORY)

    signal.signal(signal.SIGPROF, check)
    signal.setitimer(signal.ITIMER_PROF, MEMORY_CHECK_SECONDS, MEMORY_CHECK_SECONDS)
    # It cannot be raised above a limit that is already there.
    with suppress(ValueError, OSError):
        hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
        resource.setrlimit(resource.RLIMIT_DATA, (ceiling + RESERVED_BYTES, hard))


def main() -> None:
    # Imports and fan-outs make many objects that all stay alive: frequent collections find nothing.
    gc.set_threshold(100_000, 20, 100)
    from flowtape._recorder.script.python.machine import Machine

    machine = Machine(outbox := child.Outbox())
    parent = child.Parent()
    _limit_memory(parent.memory)
    if parent.plugin:
        # The guard would refuse it later.
        with suppress(OSError):
            outbox.file()
    exec(parent.plugin, {})
    try:
        parent.serve(machine.feed, outbox.reply, outbox)
    except MemoryError:
        os._exit(child.OUT_OF_MEMORY)
