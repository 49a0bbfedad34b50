"""Starts an agent's program safely from Ctrl-Z, and with job control still working inside it."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_STOPS = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
_FROM_TERMINAL = {*_STOPS, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP}


@contextmanager
def starting_agent() -> Iterator[Callable[[], None] | None]:
    """Yield the `preexec_fn` for a program that is started in the block, in a new session.

    `system.starting_process` would leave the stop signals blocked in all that the agent runs, and
    a test that suspends a job would hang. Only a `preexec_fn` can unblock them.
    """
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    if not (blocked & _STOPS or _has_terminal()):
        yield None
        return

    def in_child() -> None:
        # What came before it left the terminal's job was meant for flowtape. Ignoring drops it.
        for number in _STOPS | (signal.sigpending() & _FROM_TERMINAL):
            signal.signal(number, signal.SIG_IGN)
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked - _STOPS)

    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, _FROM_TERMINAL)
        yield in_child
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True
