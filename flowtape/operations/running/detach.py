"""Starts an attempt in a process of its own, which outlives the shell and the program.

The request goes to that process on its stdin. It replies once on its stdout: with the run's folder
when the attempt is journalled, or with the error that kept it from starting.
"""

import asyncio
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO

from msgspec.structs import replace

from flowtape._recorder.errors import FlowtapeError, InputError, JournalError, ScriptError
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.storage import files
from flowtape._recorder.journal.storage.reader import read
from flowtape._recorder.platform import sandbox
from flowtape._recorder.platform.system import starting_process
from flowtape._recorder.reuse.doubts import FilesChanged
from flowtape.operations.running.signals import until_signalled
from flowtape.operations.running.start import RunOptions

# `start.run` or `resume.resume`, with all but the options given.
Start = Callable[[RunOptions], Awaitable[Recording]]

STDERR = "stderr"
# The errors that callers tell apart, the narrowest first. Their subclasses may not unpickle.
_ERRORS = (FilesChanged, ScriptError, InputError, JournalError)
# The folder that flowtape was imported from. The working folder may be a stranger's: hence -P.
_MAIN = (
    f"import sys; sys.path.append({str(Path(__file__).parents[3])!a});"
    f" from {__name__} import serve; serve()"
)


async def detached(start: Start, options: RunOptions) -> Recording:
    """Return the run as it is once it has started."""
    if options.connect:
        raise InputError("A function as the backend lives in this process, so it cannot detach.")
    if options.has_expectations:
        raise InputError("A detached run has no exit code for --expect. Leave one of them out.")
    if sandbox.ends_with_command():
        raise InputError(
            "This sandbox ends every process with the command, so a detached run would be killed"
            f" at once. {sandbox.WAY_OUT} Or leave out --detach."
        )
    sent = replace(options, warn=_warn, watchers=(), waits_for_people=False)
    # A file, because the script's process would keep a pipe open for as long as the run goes on.
    with TemporaryFile("w+", errors="replace") as stderr:
        with starting_process():
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-c", _MAIN),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                start_new_session=True,
            )
        reply, _ = await process.communicate(pickle.dumps((start, sent)))
        stderr.seek(0)
        for line in stderr:
            options.warn(line.rstrip())
    if not reply:
        raise FlowtapeError("The detached process ended before the run began. Try it attached.")
    if isinstance(outcome := pickle.loads(reply), Exception):
        raise outcome
    return read(outcome / files.JOURNAL)


def serve() -> None:
    """Be the detached process."""
    # It was started with the stop signals blocked, which would make each agent slower to start.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    sandbox.let_threads_wake_asyncio()
    request = sys.stdin.buffer.read()
    # Its parent is then init, so the program that asked for it has no child to wait for.
    if os.fork():
        os._exit(0)
    start, options = pickle.loads(request)
    with open(os.dup(1), "wb") as caller:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        options = replace(options, watchers=[partial(_announce, caller)])
        try:
            with suppress(asyncio.CancelledError):
                asyncio.run(until_signalled(start(options)))
        except (FlowtapeError, OSError) as error:
            if caller.closed:
                _warn(f"Error: {error}")
            else:
                kind = next((each for each in _ERRORS if isinstance(error, each)), FlowtapeError)
                _reply(caller, kind(str(error)))


@asynccontextmanager
async def _announce(caller: BinaryIO, recording: Recording) -> AsyncIterator[None]:
    os.dup2(files.private(recording.path / STDERR, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    _reply(caller, recording.path)
    yield


def _reply(caller: BinaryIO, outcome: Path | Exception) -> None:
    # If the caller has gone meanwhile, the run goes on all the same.
    with suppress(BrokenPipeError), caller:
        pickle.dump(outcome, caller)


def _warn(text: str) -> None:
    print(text, file=sys.stderr, flush=True)  # noqa: T201
