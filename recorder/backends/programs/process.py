"""Runs agent programs. No process that one starts outlives flowtape, or a cancelled call."""

import asyncio
import contextlib
import errno
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import IO

from msgspec import Struct

from flowtape._recorder.backends.contract import BackendError, NotStarted, Task
from flowtape._recorder.backends.programs.signals import starting_agent
from flowtape._recorder.platform import system, watchdog
from flowtape._recorder.redaction import Redact
from flowtape._recorder.workspace.git import REPOSITORY_VARIABLES

MAX_OUTPUT = 64 << 20
MAX_MESSAGE = 2000
_STDERR_KEPT = 8192
# No less than a pipe holds, so one read empties it.
_READ_SIZE = 1 << 20
# Seconds that a program gets to clean up after SIGTERM, and its children to finish its output.
_GRACE = 0.5
# Seconds that a program gets to store its session and exit, once it has said all that is needed.
_TIME_TO_EXIT = 2.0
_AGENT_MEMORY = 140 << 20
_MARKS = 1 << 24


class Exit(Struct, frozen=True):
    """How a program ended, and the last of what it wrote to stderr."""

    code: int
    stderr: str

    def describe(self, program: str, redact: Redact) -> str:
        how = f"was killed by signal {-self.code}" if self.code < 0 else f"exited with {self.code}"
        tail = redact(self.stderr)[-MAX_MESSAGE:]
        return f"{program} {how}: {tail}" if tail else f"{program} {how}."


class Control:
    """What a running program is sent, and whether anything more is wanted from it."""

    def __init__(self) -> None:
        self.unsent = bytearray()
        self.closed = self.asked_to_exit = False
        # Once the program has started, its id, which is also that of its group and session.
        self.pid: int | None = None
        self.on_change: Callable[[], None] = lambda: None

    def send(self, data: bytes, *, last: bool = False) -> None:
        """Write to the program's stdin, and with `last` close it."""
        if not self.closed:
            self.unsent += data
            self.closed = last
            self.on_change()

    def ask_to_exit(self) -> None:
        """Close the program's stdin, and end the program unless it soon exits."""
        self.closed = self.asked_to_exit = True
        self.on_change()


def too_much_output() -> BackendError:
    """Return the error for an answer or an event that is longer than MAX_OUTPUT."""
    return BackendError("output_limit", f"The program wrote more than {MAX_OUTPUT >> 20} MB.")


def run_folder(environment: Mapping[str, str]) -> Path:
    """A resumed run's folder need not be the current one, so backends are told it as PWD."""
    return Path(environment.get("PWD", "")).absolute()


def find_program(name: str, environment: Mapping[str, str]) -> str | None:
    """Return a program's full path, which still holds when an agent works in another folder."""
    in_run_folder = "/" in name and shutil.which(run_folder(environment) / name)
    found = in_run_folder or shutil.which(name, path=environment.get("PATH", os.defpath))
    return str(Path(found).absolute()) if found else None


def default_concurrency(agent_memory: int = _AGENT_MEMORY) -> int:
    """Agents mostly wait, so memory limits them and cores do not. Half is left to their tools."""
    return max(2, min(16, system.available_memory() // 2 // agent_memory))


def child_environment(environment: Mapping[str, str], task: Task) -> dict[str, str]:
    """Return the variables for a task's program: the user's, less those about flowtape's place."""
    variables = {k: v for k, v in environment.items() if k not in REPOSITORY_VARIABLES}
    variables["PWD"] = task.cwd
    if task.traceparent:
        variables["TRACEPARENT"] = task.traceparent
    return variables


class Launcher:
    """Starts one backend's programs, under one watchdog."""

    def __init__(self) -> None:
        first = (1 << 62) + int.from_bytes(os.urandom(4)) * _MARKS
        self._marks = range(first, first + _MARKS)
        self._unused_marks = iter(self._marks)
        self._watchdog: subprocess.Popen[bytes] | None = None

    async def run(
        self,
        command: Sequence[str],
        *,
        control: Control,
        cwd: str,
        environment: Mapping[str, str],
        output: Callable[[bytes], None],
        alive: Callable[[], None],
        kill_marker: str | None = None,
        with_stderr: bool = False,
    ) -> Exit:
        """Run a program to its end. If `output` raises, the program is ended as on cancellation.

        `with_stderr` gives `output` both streams, in the order in which they were written.
        """
        mark = next(self._unused_marks)
        process = self._start(command, cwd, environment, with_stderr, mark)
        control.pid = process.pid
        self._tell_watchdog(process.pid, kill_marker or "")
        child = _Child(process, control, output, alive)
        try:
            if not await child.exits():
                await child.end_tree(range(mark, mark + 1))
            return await child.finish()
        except BaseException:
            await child.end_tree(range(mark, mark + 1))
            raise
        finally:
            child.close()
            self._tell_watchdog(-process.pid)

    async def close(self) -> None:
        """End the watchdog, and with it any daemon that an agent left."""
        if self._watchdog:
            ending, self._watchdog = self._watchdog, None
            await asyncio.to_thread(ending.communicate)

    def _start(
        self,
        command: Sequence[str],
        cwd: str,
        environment: Mapping[str, str],
        with_stderr: bool,
        mark: int,
    ) -> subprocess.Popen[bytes]:
        try:
            if not self._watchdog:
                with system.starting_process():
                    self._watchdog = _start_watchdog(self._marks)
            with starting_agent() as in_child:
                return subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT if with_stderr else subprocess.PIPE,
                    bufsize=0,
                    cwd=cwd,
                    env=environment,
                    # With no terminal, nothing in it can wait for a password.
                    start_new_session=True,
                    preexec_fn=partial(_mark_self, mark, in_child),
                )
        except OSError as error:
            raise NotStarted(
                "setup", f"cannot start {command[0]}: {_cause(command[0], error)}"
            ) from None
        except ValueError as error:
            raise NotStarted("invalid_request", f"an option is unusable: {error}") from None

    def _tell_watchdog(self, pid: int, kill_marker: str = "") -> None:
        if self._watchdog and self._watchdog.stdin:
            with contextlib.suppress(BrokenPipeError):
                self._watchdog.stdin.write(f"{pid} {os.fsencode(kill_marker).hex()}\n".encode())


def _cause(program: str, error: OSError) -> str:
    """The system reports a missing interpreter as if the program itself were missing."""
    if error.filename != program or error.errno not in (errno.ENOENT, errno.ENOEXEC):
        return str(error)
    try:
        with open(program, "rb") as file:
            named = re.match(rb"#![ \t]*([^ \t\n]+)", file.read(256))
    except OSError:
        return str(error)
    if error.errno == errno.ENOEXEC:
        return (
            "it is no program for this system. If it is a script, begin it with a line such as"
            " #!/bin/sh, with no byte order mark."
        )
    if not named:
        return "the loader that it needs is missing. Install a build of it for this system."
    interpreter = os.fsdecode(named[1])
    if os.path.exists(interpreter):
        return f"its interpreter {interpreter!r} cannot start. Repair it, or name another."
    advice = "Install it, or correct that line."
    if interpreter.endswith("\r"):
        advice = "The file has CRLF line ends. Convert them to LF, as with dos2unix."
    return f"its first line names the interpreter {interpreter!r}, which does not exist. {advice}"


def _mark_self(mark: int, then: Callable[[], None] | None) -> None:
    """Runs in the child. A mark from outside would come too late for a daemon started at once."""
    system.mark_process(os.getpid(), mark)
    if then:
        then()


def _start_watchdog(marks: range) -> subprocess.Popen[bytes]:
    # It starts without site-packages, so it is told which folder flowtape was imported from.
    root = Path(watchdog.__file__).parents[watchdog.__name__.count(".")]
    code = (
        f"import sys; sys.path.append({str(root)!a}); "
        f"from {watchdog.__name__} import watch; watch({marks})"
    )
    return subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", code],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        cwd="/",
        start_new_session=True,
    )


class _Child:
    """A running program and its pipes.

    asyncio's own subprocess waits for the pipes to close, which a grandchild can put off for ever.
    """

    def __init__(
        self,
        process: subprocess.Popen[bytes],
        control: Control,
        output: Callable[[bytes], None],
        alive: Callable[[], None],
    ) -> None:
        assert process.stdin and process.stdout
        self._process, self._alive = process, alive
        self._loop = asyncio.get_running_loop()
        self._control = control
        self._stderr = b""
        self._failure: Exception | None = None
        self._exited = False
        self._changed = asyncio.Event()
        self._stdin = process.stdin
        self._open = {process.stdout}
        os.set_blocking(self._stdin.fileno(), False)
        control.on_change = self._on_control_change
        self._on_control_change()
        self._loop.add_reader(process.stdout, self._read, process.stdout, output)
        if process.stderr:
            self._open.add(process.stderr)
            self._loop.add_reader(process.stderr, self._read, process.stderr, self._keep_stderr)
        threading.Thread(target=self._reap, daemon=True).start()

    async def exits(self) -> bool:
        """Wait for the program to exit. Return False if it is asked_to_exit and does not."""
        await self._until(
            lambda: self._exited or bool(self._failure) or self._control.asked_to_exit
        )
        await self._until(lambda: self._exited or bool(self._failure), _TIME_TO_EXIT)
        if self._failure:
            raise self._failure
        return self._exited

    async def finish(self) -> Exit:
        await self._until(lambda: not self._open or self._failure is not None, _GRACE)
        if self._failure:
            raise self._failure
        watchdog.send([-self._process.pid], signal.SIGKILL)
        code = self._process.returncode if self._exited else -signal.SIGKILL
        return Exit(code, self._stderr.decode(errors="replace").strip())

    async def end_tree(self, marks: range) -> None:
        tree = watchdog.find_tree({self._process.pid}, marks)
        watchdog.send(tree, signal.SIGTERM)
        try:
            await self._until(lambda: self._exited, _GRACE)
        finally:
            watchdog.kill_tree(tree | {self._process.pid}, marks)
        await self._until(lambda: self._exited, _GRACE)

    def close(self) -> None:
        self._close_stdin()
        for pipe in list(self._open):
            self._close(pipe)

    async def _until(self, condition: Callable[[], bool], seconds: float | None = None) -> None:
        if condition():
            return
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    self._changed.clear()
                    await self._changed.wait()

    def _reap(self) -> None:
        self._process.wait()
        # The loop may have closed since.
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._note_exit)

    def _note_exit(self) -> None:
        self._exited = True
        self._changed.set()

    def _on_control_change(self) -> None:
        if not self._stdin.closed:
            self._loop.add_writer(self._stdin, self._write)
        self._changed.set()

    def _write(self) -> None:
        control = self._control
        try:
            del control.unsent[: os.write(self._stdin.fileno(), control.unsent)]
        except BlockingIOError:
            return
        except BrokenPipeError:
            # A program need not read its input.
            control.unsent.clear()
            control.closed = True
        if not control.unsent:
            self._loop.remove_writer(self._stdin)
            if control.closed:
                self._stdin.close()

    def _read(self, pipe: IO[bytes], receive: Callable[[bytes], None]) -> None:
        try:
            if chunk := os.read(pipe.fileno(), _READ_SIZE):
                self._alive()
                receive(chunk)
                return
        except Exception as error:
            self._failure = self._failure or error
        self._close(pipe)

    def _keep_stderr(self, chunk: bytes) -> None:
        self._stderr = (self._stderr + chunk)[-_STDERR_KEPT:]

    def _close_stdin(self) -> None:
        if not self._stdin.closed:
            self._loop.remove_writer(self._stdin)
            self._stdin.close()

    def _close(self, pipe: IO[bytes]) -> None:
        self._loop.remove_reader(pipe)
        self._open.remove(pipe)
        pipe.close()
        self._changed.set()
