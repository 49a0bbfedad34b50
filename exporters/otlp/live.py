"""Exports a run as it goes, from a process of its own that follows the journal.

The run shares no lock, queue or interpreter with it, so no backend can slow the run, and a run
that is killed still gets its trace. This is the run's side: it starts the process and waits for it.
"""

import asyncio
import os
import subprocess
import sys
import threading
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import msgspec

from flowtape._exporters.otel.config import ExportConfig
from flowtape._exporters.otlp.live_request import ExportRequest
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.storage import files
from flowtape._recorder.platform import system

# After Ctrl-C people want their shell back. The process then finishes on its own.
INTERRUPTED_SECONDS = 1.0


@asynccontextmanager
async def exporting(
    recording: Recording,
    *,
    config: ExportConfig,
    home: Path,
    environment: Mapping[str, str],
    warn: Callable[[str], None],
) -> AsyncIterator[None]:
    """A watcher. The end of the process's input tells it that the attempt is over."""
    loop, gone = asyncio.get_running_loop(), asyncio.Event()
    journal, attempt = recording.path / files.JOURNAL, recording.run.latest.number
    with system.starting_process():
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.live_process"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=environment,
            # Ctrl-C is for the run, whose ending this process has yet to send.
            process_group=0,
        )

    def relay() -> None:
        assert process.stdout
        # The loop is closed if the run did not wait.
        with process.stdout as lines, suppress(RuntimeError):
            for line in lines:
                loop.call_soon_threadsafe(warn, line.decode(errors="replace").rstrip())
            if code := process.wait():
                advice = f"`flowtape export {recording.run.id}` sends what is missing."
                loop.call_soon_threadsafe(warn, f"The exporter ended with code {code}. {advice}")
            loop.call_soon_threadsafe(gone.set)
        process.wait()

    threading.Thread(target=relay, daemon=True).start()
    assert process.stdin
    request = ExportRequest(config, os.fsencode(home), os.fsencode(journal), attempt)
    with suppress(BrokenPipeError):
        process.stdin.write(msgspec.json.encode(request) + b"\n")
        process.stdin.flush()
    try:
        yield
    finally:
        with suppress(BrokenPipeError):
            process.stdin.close()
        hurried = recording.status in ("interrupted", "running")
        with suppress(TimeoutError):
            await asyncio.wait_for(gone.wait(), INTERRUPTED_SECONDS if hurried else None)
