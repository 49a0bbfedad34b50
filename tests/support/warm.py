"""Runs commands, script hosts and watchdogs as forks of processes that have already done the importing.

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

from flowtape._recorder.platform import system
from flowtape._recorder.script import spawn

JAVASCRIPT = "flowtape._recorder.script.javascript.engine"
HOSTS = (JAVASCRIPT, "flowtape._recorder.script.fork_server")
# Forks share their addresses, so a test of a script's dependence on those is marked `cold`.
PYTHON = "flowtape._recorder.script.python.engine"
WATCHDOG = "flowtape._recorder.platform.watchdog"
# The default of the setting script_memory_mb.
USUAL_MEMORY = 1024 << 20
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
    """One process for commands to fork from, and a much smaller one for each kind of host."""

    def __init__(self):
        of_hosts = {"TZ": "UTC0", "PYTHONHASHSEED": "0"}
        self._hosts, hosts = _start_server("hosts", of_hosts)
        self._python, python = _start_server("python", of_hosts)
        fds = self._hosts.fileno(), self._python.fileno()
        self._commands, commands = _start_server("commands", {}, *fds)
        self._servers = commands, hosts, python
        self.shortcuts = _shortcuts(self._hosts, self._python)

    def server_for(self, env):
        """Return what to fork a command from, or None if only a new process will do."""
        return self._commands if _suits_a_fork(env) else None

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
        self._python.close()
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

    def ends_within(self, seconds):
        return self.returncode is not None or select.select([self._socket], [], [], seconds)[0]

    def poll(self):
        return self.wait() if self.ends_within(0) else None

    def kill(self):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)


class Forkable(subprocess.Popen):
    """With a `server`, a fork of that. Popen still makes the pipes and talks through them."""

    def __init__(self, command, *, server=None, **options):
        self._server, self._fork = server, None
        super().__init__(command, **options)

    def _execute_child(self, *given):
        if not self._server:
            return super()._execute_child(*given)
        command, (cwd, env), pipes = given[0], given[5:7], given[10:16]
        self._fork = Fork(self._server, [pipes[0], pipes[3], pipes[5]], command, env, cwd)
        self.pid = self._fork.pid
        return self._close_pipe_fds(*pipes)

    def poll(self):
        if not self._fork:
            return super().poll()
        self.returncode = self._fork.poll()
        return self.returncode

    def wait(self, timeout=None):
        if not self._fork:
            return super().wait(timeout)
        if not self._fork.ends_within(timeout):
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()


def _suits_a_fork(env):
    # Python adds this one itself, to any environment that names no locale.
    chosen = (name for name, value in env.items() if (name, value) != ("LC_CTYPE", "C.UTF-8"))
    return not any(name.startswith(READ_AT_START) for name in chosen)


def _shortcuts(hosts, python):
    """Return the arguments for `setattr` that make a process fork its hosts and not wait for disks."""
    from flowtape._recorder.backends.programs import process

    servers = dict.fromkeys(HOSTS, hosts) | {PYTHON: python}

    def start_watchdog(marks):
        streams = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
        command = [WATCHDOG, marks.start, marks.stop]
        return Forkable(
            command, server=hosts, stdin=subprocess.PIPE, cwd="/", env={}, bufsize=0, **streams
        )

    def start_python(module, *fds):
        if module not in servers or not _suits_a_fork(os.environ):
            return _start_python(module, *fds)
        with open(os.devnull, "r+b", 0) as null:
            streams = null.fileno(), null.fileno(), 2
            command = [module, *(str(3 + index) for index in range(len(fds)))]
            return Fork(servers[module], [*streams, *fds], command, os.environ, "/")

    # No test cuts the power. `fstat` still refuses a descriptor that is closed.
    syncs = [(os, name, os.fstat) for name in ("fsync", "fdatasync") if hasattr(os, name)]
    return [
        (spawn, "start_python", start_python),
        (process, "_start_watchdog", start_watchdog),
        *syncs,
    ]


def _start_server(kind, env, *fds):
    ours, theirs = socket.socketpair()
    with theirs:
        fds = theirs.fileno(), *fds
        # A fork keeps Python's three streams, so they must have been made for pipes.
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, "-P", __file__, kind, *map(str, fds)]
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
    for module in (*HOSTS, WATCHDOG, "hashlib", "msgspec.json"):
        import_module(module)
    if sys.platform == "linux":
        system._death_signal_setter()
    # As flowtape's own fork server does: each fork gets a copy of an engine that has run nothing.
    host = import_module(JAVASCRIPT)
    new, ready = host.Engine, host.Engine(USUAL_MEMORY)
    _serve(requests)
    os.setsid()
    if sys.argv[0] == WATCHDOG:
        import_module(WATCHDOG).watch(range(*sys.argv[1:]))
        os._exit(0)
    if sys.argv[0] == JAVASCRIPT:
        host.Engine = lambda *limits: ready if limits == (USUAL_MEMORY, "") else new(*limits)
    import_module(sys.argv[0]).main()


def _serve_python(requests):
    for module in (PYTHON, "flowtape._recorder.script.python.machine", "ctypes"):
        import_module(module)
    _serve(requests)
    os.setsid()
    import_module(PYTHON).main()


def _serve_commands(requests, *hosts):
    for package in PACKAGES:
        _import_all(package)
    for library in LIBRARIES:
        import_module(library)
    for each in hosts:
        each.set_inheritable(False)
    for shortcut in _shortcuts(*hosts):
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
    serve = {"hosts": _serve_hosts, "python": _serve_python, "commands": _serve_commands}
    serve[sys.argv[1]](*(socket.socket(fileno=int(fd)) for fd in sys.argv[2:]))
