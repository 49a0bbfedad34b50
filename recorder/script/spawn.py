"""Starts a script host's process. It imports little, so that a caller can start one early.

A host takes about as long to start as flowtape takes to import what it needs. With a head start,
the two happen at once.
"""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from io import FileIO
from typing import Protocol

from flowtape._recorder.platform.system import starting_process, wide_pipe


def start_python(module: str, *fds: int) -> "subprocess.Popen[bytes]":
    """Run a module's `main` in a new process, whose arguments are these descriptors."""
    with starting_process():
        return subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {module} import main; main()", *map(str, fds)],
            pass_fds=fds,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            env={**os.environ, "TZ": "UTC0", "PYTHONHASHSEED": "0"},
            # Ctrl-C is for the parent, which must journal the ending first.
            start_new_session=True,
        )


class Started(Protocol):
    """A Process, or a host from a fork server."""

    inputs: FileIO
    replies: FileIO

    def wait(self) -> int: ...

    def status(self) -> int | None: ...

    def kill(self) -> None: ...


class Process:
    """A host that waits to be told its limits, and the pipes to and from it.

    Not a socket: Codex's sandbox refuses to send on one.
    """

    def __init__(self, language: str) -> None:
        self.language = language
        (reads, inputs), (replies, writes) = wide_pipe(), wide_pipe()
        self.inputs, self.replies = FileIO(inputs, "w"), FileIO(replies)
        with FileIO(reads), FileIO(writes, "w"):
            self._child = start_python(f"{__package__}.{language}.engine", reads, writes)

    def wait(self) -> int:
        return self._child.wait()

    def status(self) -> int | None:
        return self._child.poll()

    def kill(self) -> None:
        self._child.kill()
        self._child.wait()


_early: ContextVar[list[Process]] = ContextVar("early")
_fork: ContextVar[Callable[[bytes], Started | None] | None] = ContextVar("fork", default=None)


@contextmanager
def head_start(*names: object) -> Iterator[None]:
    """Start the host that these file names suggest. A wrong guess costs only the head start."""
    is_python = any(str(name).lower().endswith(".py") for name in names)
    unclaimed = [Process("python" if is_python else "javascript")]
    token = _early.set(unclaimed)
    try:
        yield
    finally:
        _early.reset(token)
        for process in unclaimed:
            process.kill()
            process.inputs.close()
            process.replies.close()


@contextmanager
def using_fork_server(fork: Callable[[bytes], Started | None]) -> Iterator[None]:
    """Ask `fork` first for each JavaScript host of this block. It is given the host's limits."""
    token = _fork.set(fork)
    try:
        yield
    finally:
        _fork.reset(token)


def spawn(language: str, limits: bytes) -> Started:
    if language == "javascript" and (fork := _fork.get()) and (forked := fork(limits)):
        return forked
    unclaimed = _early.get([])
    return unclaimed.pop() if unclaimed and unclaimed[0].language == language else Process(language)
