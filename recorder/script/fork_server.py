"""Starts many JavaScript hosts quickly, as forks of a process whose engine is ready.

The server itself never sees a script. So each still gets a process of its own, with an untouched
engine and the same limits, and nothing that it does outlasts that process.
"""

import gc
import marshal
import os
import signal
import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from io import FileIO

from flowtape._recorder.platform.system import die_with_parent
from flowtape._recorder.script import spawn

# A request for a host is the length of its limits with its two pipes, then the limits. One of the
# two orders follows, and only _WAIT has a reply: the exit status.
_NUMBER = struct.Struct("i")
_KILL, _WAIT = b"k", b"w"


@contextmanager
def forked_hosts() -> Iterator[None]:
    """Have a server start the JavaScript hosts of this block. It pays from the second on."""
    with closing(_Server()) as server, spawn.using_fork_server(server.fork):
        yield


class _Server:
    """The parent's end. It has one host at a time."""

    def __init__(self) -> None:
        self.socket, theirs = socket.socketpair()
        # A program may have set a default.
        self.socket.settimeout(None)
        theirs.settimeout(None)
        with theirs:
            self._process = spawn.start_python(__name__, theirs.fileno())
        self.is_free, self._has_forked = True, False

    def fork(self, limits: bytes) -> "_Fork | None":
        """Return None if it is busy or gone, or if a sandbox refuses to send on a socket."""
        if not self.is_free:
            return None
        self.is_free = False
        (reads, inputs), (replies, writes) = os.pipe(), os.pipe()
        with FileIO(reads), FileIO(writes, "w"):
            try:
                socket.send_fds(self.socket, [_NUMBER.pack(len(limits))], [reads, writes])
                self.socket.sendall(limits)
            except OSError:
                os.close(inputs)
                os.close(replies)
                return None
        self._has_forked = True
        return _Fork(self, FileIO(inputs, "w"), FileIO(replies))

    def close(self) -> None:
        try:
            # It first reaps its last host, which in a container nothing else might.
            if self._has_forked:
                with suppress(OSError):
                    self.socket.shutdown(socket.SHUT_WR)
                    self._process.wait()
        finally:
            self.socket.close()
            self._process.kill()
            self._process.wait()


class _Fork:
    """A host that the server started, and that only the server can wait for."""

    def __init__(self, server: _Server, inputs: FileIO, replies: FileIO) -> None:
        self._server, self.inputs, self.replies = server, inputs, replies
        self._status: int | None = None

    def wait(self) -> int:
        if self._status is None:
            # What the host dies of, if the server is gone.
            self._status = -signal.SIGKILL
            with suppress(OSError, struct.error):
                self._server.socket.sendall(_WAIT)
                (self._status,) = _NUMBER.unpack(_receive(self._server.socket, _NUMBER.size))
                self._server.is_free = True
        return self._status

    def status(self) -> int | None:
        return self._status

    def kill(self) -> None:
        if self._status is None:
            self._status = -signal.SIGKILL
            with suppress(OSError):
                self._server.socket.sendall(_KILL)
                self._server.is_free = True


def _receive(connection: socket.socket, size: int) -> bytes:
    """Return so many bytes, or fewer if the other end is gone."""
    received = b""
    while len(received) < size and (more := connection.recv(size - len(received))):
        received += more
    return received


def main() -> None:
    # The parent may die in the middle of a request.
    with suppress(EOFError, ConnectionError):
        _serve_requests()
    os._exit(0)


def _serve_requests() -> None:
    from flowtape._recorder.script import child
    from flowtape._recorder.script.javascript.engine import Engine, serve

    die_with_parent()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # If that is ignored, no exit status is kept.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    parent = socket.socket(fileno=int(sys.argv[1]))

    @cache
    def engine_for(memory: int, plugin: str) -> Engine:
        engine = Engine(memory, plugin)
        # A fork must copy each page that its garbage collector visits.
        gc.freeze()
        return engine

    while True:
        header, pipes, _, _ = socket.recv_fds(parent, _NUMBER.size, 2)
        if not header:
            return
        _, memory, _, plugin = marshal.loads(_receive(parent, *_NUMBER.unpack(header)))
        engine = engine_for(memory, plugin)
        if not (pid := os.fork()):
            try:
                parent.close()
                serve(child.Parent(*pipes), engine)
            finally:
                os._exit(1)
        for pipe in pipes:
            os.close(pipe)
        if (order := parent.recv(1)) != _WAIT:
            os.kill(pid, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if order == _WAIT:
            parent.sendall(_NUMBER.pack(status))
