"""Runs commands and JavaScript hosts as forks of processes that have already done the importing.

Starting Python and importing is most of what either costs. A fork has its own arguments,
environment, folder, descriptors and exit code, and nothing that it does reaches the next one.
"""

import atexit
import fcntl
import gc
import io
import marshal
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from importlib import import_module

from flowtape._recorder.script import spawn

# Not Python's host: its forks would share their addresses, and hide a script's dependence on them.
HOSTS = ("flowtape._recorder.script.javascript.engine", "flowtape._recorder.script.fork_server")
# What few commands need is left for them to import, since each module makes every fork slower.
PACKAGES = ("flowtape.cli", "flowtape.operations", "flowtape._recorder", "flowtape._replay")
LEFT_OUT = ("temporal", "script.python.", *HOSTS, ".worker", ".mcp", ".ui")
LIBRARIES = (
    *("anyio._backends._asyncio", "genai_prices.data", "httpcore2", "httpx2", "jsonschema"),
    *("platformdirs", "regex", "tree_sitter_bash", "truststore", "wcwidth"),
)
# These are read as Python starts or a module is imported, so a fork would not obey them.
READ_AT_START = ("PYTHON", "LANG", "LC_", "TZ", "LD_", "TMPDIR")

_start_python = spawn.start_python


class Warm:
    """One process for commands to fork from, and a much smaller one for hosts."""

    def __init__(self):
        self._hosts, hosts = _start_server({"TZ": "UTC0", "PYTHONHASHSEED": "0"})
        self._commands, commands = _start_server({}, self._hosts.fileno())
        self._servers = commands, hosts
        self.shortcuts = _shortcuts(self._hosts)

    def run(self, command, env, cwd, input):
        """Return the exit code, stdout and stderr, or None if only a new process will do."""
        if not _suits_a_fork(env):
            return None
        with ExitStack() as files:
            reads, writes = zip(*(os.pipe() for _ in range(3)), strict=True)
            reads = [files.enter_context(io.FileIO(fd)) for fd in reads]
            writes = [files.enter_context(io.FileIO(fd, "w")) for fd in writes]
            theirs = reads[0], *writes[1:]
            fork = Fork(self._commands, [file.fileno() for file in theirs], command, env, cwd)
            files.callback(fork.wait)
            files.callback(fork.kill)
            for file in theirs:
                file.close()
            outputs = _communicate((input or "").encode(), writes[0], *reads[1:])
            return fork.wait(), *outputs

    def close(self):
        self._commands.close()
        self._hosts.close()
        for server in self._servers:
            server.kill()
            sys.stderr.write(server.communicate()[1].decode())


class Fork:
    """As much of Popen as flowtape uses for a host. The server sends its id, then its exit code."""

    def __init__(self, server, fds, command, env, cwd):
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(None)
        theirs.settimeout(None)
        # One message, so that threads and processes can share the server.
        with theirs:
            socket.send_fds(server, [b"."], [theirs.fileno(), *fds])
        env = {name: os.fspath(value) for name, value in env.items()}
        self._socket.sendall(marshal.dumps((command, env, os.path.abspath(cwd))))
        self.pid, self.returncode = self._receive(), None

    def _receive(self):
        return int(self._socket.recv(10, socket.MSG_WAITALL))

    def wait(self):
        if self.returncode is None:
            with self._socket:
                self.returncode = self._receive()
        return self.returncode

    def poll(self):
        if self.returncode is None and select.select([self._socket], [], [], 0)[0]:
            self.wait()
        return self.returncode

    def kill(self):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)


def _suits_a_fork(env):
    # Python adds this one itself, to any environment that names no locale.
    chosen = (name for name, value in env.items() if (name, value) != ("LC_CTYPE", "C.UTF-8"))
    return not any(name.startswith(READ_AT_START) for name in chosen)


def _shortcuts(server):
    """Return the arguments for `setattr` that make a process fork its hosts and not wait for disks."""

    def start_python(module, *fds):
        if module not in HOSTS or not _suits_a_fork(os.environ):
            return _start_python(module, *fds)
        with open(os.devnull, "r+b", 0) as null:
            streams = null.fileno(), null.fileno(), 2
            command = [module, *(str(3 + index) for index in range(len(fds)))]
            return Fork(server, [*streams, *fds], command, os.environ, "/")

    # No test cuts the power. `fstat` still refuses a descriptor that is closed.
    syncs = [(os, name, os.fstat) for name in ("fsync", "fdatasync") if hasattr(os, name)]
    return [(spawn, "start_python", start_python), *syncs]


def _start_server(env, *fds):
    ours, theirs = socket.socketpair()
    with theirs:
        fds = theirs.fileno(), *fds
        # A fork keeps Python's three streams, so they must have been made for pipes.
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, "-P", __file__, *map(str, fds)]
        return ours, subprocess.Popen(command, env=env, pass_fds=fds, **pipes)


def _communicate(input, stdin, *outputs):
    """Write the input, and return the text of each output once nobody holds it open."""
    read = dict.fromkeys(outputs, b"")
    os.set_blocking(stdin.fileno(), False)
    while unread := [file for file in outputs if not file.closed]:
        readable, writable, _ = select.select(unread, [] if stdin.closed else [stdin], [])
        for file in readable:
            read[file] += (more := file.read(1 << 20))
            if not more:
                file.close()
        if writable:
            try:
                input = input[stdin.write(input) or 0 :]
            except BrokenPipeError:
                input = b""
            if not input:
                stdin.close()
    return [io.TextIOWrapper(io.BytesIO(each), "utf-8").read() for each in read.values()]


def _serve(requests):
    """Fork for each request, and return only in a fork, which by then is as it was asked for."""
    # A collection in a fork would write to every object, and so copy every page.
    gc.freeze()
    ended, wake = socket.socketpair()
    signal.signal(signal.SIGCHLD, lambda *_: None)
    wake.setblocking(False)
    signal.set_wakeup_fd(wake.fileno())
    callers = {}
    while True:
        if ended in select.select([requests, ended], [], [])[0]:
            ended.recv(4096)
            while callers and (child := os.waitpid(-1, os.WNOHANG))[0]:
                with callers.pop(child[0]) as caller:
                    _send(caller, os.waitstatus_to_exitcode(child[1]))
            continue
        if not (fds := socket.recv_fds(requests, 1, 6)[1]):
            sys.exit()
        caller = socket.socket(fileno=fds.pop(0))
        if not (pid := os.fork()):
            break
        for fd in fds:
            os.close(fd)
        callers[pid] = caller
        _send(caller, pid)

    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with caller.makefile("rb") as request:
        sys.argv[:], env, cwd = marshal.load(request)
    for each in (requests, ended, wake, caller, *callers.values()):
        each.close()
    for number, fd in enumerate([_out_of_the_way(fd) for fd in fds]):
        os.dup2(fd, number)
        os.close(fd)
    os.environ.update(env)
    os.chdir(cwd)


def _send(caller, number):
    # The caller may have been killed.
    with suppress(OSError):
        caller.sendall(b"%10d" % number)


def _out_of_the_way(fd):
    moved = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 100)
    os.close(fd)
    return moved


def _import_all(package):
    from pkgutil import iter_modules

    for module in iter_modules(import_module(package).__path__, f"{package}."):
        if not any(part in module.name for part in LEFT_OUT):
            (_import_all if module.ispkg else import_module)(module.name)


def _serve_hosts(requests):
    for module in (*HOSTS, "ctypes", "hashlib", "msgspec.json"):
        import_module(module)
    _serve(requests)
    os.setsid()
    import_module(sys.argv[0]).main()


def _serve_commands(requests, hosts):
    for package in PACKAGES:
        _import_all(package)
    for library in LIBRARIES:
        import_module(library)
    hosts.set_inheritable(False)
    for shortcut in _shortcuts(hosts):
        setattr(*shortcut)
    _serve(requests)
    try:
        sys.exit(import_module("flowtape.cli.main").main())
    except SystemExit as end:
        if not isinstance(end.code, int):
            raise
        # The steps of Python's own exit, but for freeing every module.
        threading._shutdown()
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(end.code)


if __name__ == "__main__":
    sockets = [socket.socket(fileno=int(fd)) for fd in sys.argv[1:]]
    (_serve_commands if sockets[1:] else _serve_hosts)(*sockets)
