"""Spreads work that only reads over the cores. The library cannot: its caller may have threads.

Importing and starting a pool of `multiprocessing` would use up most of what it saved.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import BinaryIO, TypeVar

import msgspec

Part = TypeVar("Part")
Result = TypeVar("Result")


def map_forked(
    work: Callable[[Part], Result], parts: Sequence[Part], kind: type[Result]
) -> list[Result]:
    """Do the first part here, and each other in a process of its own, or here if that fails."""
    children = [_start(work, part) for part in parts[1:]]
    results = [work(parts[0])]
    for part, child in zip(parts[1:], children, strict=True):
        try:
            results.append(msgspec.msgpack.decode(_output(*child) if child else b"", type=kind))
        except msgspec.DecodeError:
            results.append(work(part))
    return results


def _start(work: Callable[[Part], object], part: Part) -> tuple[int, BinaryIO] | None:
    reading, writing = os.pipe()
    with open(writing, "wb") as pipe:
        try:
            pid = os.fork()
        except OSError:
            os.close(reading)
            return None
        if not pid:
            try:
                # Or it would wait for ever to write, once its parent is gone.
                os.close(reading)
                pipe.write(msgspec.msgpack.encode(work(part)))
                pipe.flush()
            finally:
                os._exit(0)
    return pid, open(reading, "rb")


def _output(pid: int, pipe: BinaryIO) -> bytes:
    with pipe:
        output = pipe.read()
    # It is gone already if the command was started with SIGCHLD ignored.
    with suppress(ChildProcessError):
        os.waitpid(pid, 0)
    return output
