"""Claude Code's files as a Recording, with an attempt for each launch. Same files, same head."""

import asyncio
from collections.abc import Collection
from contextlib import nullcontext
from pathlib import Path

from flowtape._recorder.context import Context
from flowtape._recorder.errors import JournalError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.fold import apply
from flowtape._recorder.journal.model import Run
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.storage.writer import MemoryWriter
from flowtape._recorder.platform.blocking import wait_for
from flowtape._recorder.script.fork_server import forked_hosts
from flowtape._recorder.values import well_formed
from flowtape._replay.claude.convert.events import EventWriter, new_events
from flowtape._replay.claude.convert.find_script import SourceFinder, trace_launch
from flowtape._replay.claude.convert.match_calls import CALL_CAP, Trace
from flowtape._replay.claude.files.find import Files
from flowtape._replay.claude.files.model import (
    CLIENT,
    ClientCall,
    ClientLaunch,
    ClientRun,
    Omission,
)
from flowtape._replay.claude.files.read import PREVIEWS, gather

# Each launch may try several scripts in several ways, so a limit on one step is not enough.
READING_SECONDS = 300


class _Unchained(MemoryWriter):
    """Only folds its events. They are encoded and hashed later, once the first is known."""

    def __init__(self, recording: Recording) -> None:
        super().__init__(recording)

        def append(event: ev.Event) -> None:
            apply(recording.run, event)
            recording.events.append(event)

        self.append = append


def is_large(files: Files) -> bool:
    """Whether a fork server would save next to nothing, and add to memory that is short."""
    return len(files.transcripts) > CALL_CAP


def read(files: Files, context: Context) -> Recording:
    # The server gets ready while the files are read.
    with nullcontext() if is_large(files) else forked_hosts():
        return recording_of(gather(files, context), context)


def recording_of(client_run: ClientRun, context: Context, path: Path | None = None) -> Recording:
    # The first line lists what is missing, which is known only once the rest is written.
    created = ev.RunCreated(format=ev.FORMAT, run_id=client_run.id, at=client_run.launches[0].at)
    journal = _Unchained(Recording(Run(created), client_run.path))
    omissions = wait_for(add_attempts(client_run, journal, client_run.launches, context))
    missing = [
        *client_run.missing,
        *(omission.missing for omission in omissions if omission.missing),
    ]
    created.imported = ev.Imported(
        client=CLIENT,
        path=well_formed(str(client_run.path)),
        version=next(
            (each.version for each in reversed(client_run.launches) if each.version), None
        ),
        session=client_run.session,
        missing=tuple(dict.fromkeys(missing)),
    )
    chained = MemoryWriter(Recording.empty(path or client_run.path))
    events = new_events(journal)
    # A large run's second fold can then have their memory.
    del client_run, journal
    for event in (created, *events):
        chained.append(event)
        chained.flush()
    return chained.recording


def spending_of(client_run: ClientRun, context: Context) -> Recording:
    """Return a recording that is right about requests, and may lack phases, labels and prompts.

    Only the script can tell what a resume reused, or when a call with no request was made. Where
    there is neither, it is not run.
    """
    first, *resumes = client_run.launches
    tries = (each for client_call in first.client_calls for each in client_call.tries)
    is_plain = not (resumes or first.resumed or first.cached or first.omissions)
    if is_plain and first.name and all(each.requests for each in tries):
        first.script, first.guesses = None, []
    return recording_of(client_run, context)


async def add_attempts(
    client_run: ClientRun, journal: MemoryWriter, wanted: Collection[ClientLaunch], context: Context
) -> list[Omission]:
    """Append an attempt for each of the wanted launches, and return what their files lack."""
    try:
        async with asyncio.timeout(READING_SECONDS):
            return await _add_attempts(client_run, journal, wanted, context)
    except TimeoutError:
        raise JournalError(
            f"The scripts of {client_run.path} ran for more than {READING_SECONDS:g} s on its"
            " recorded results. To see its calls without them, name a copy of its journal.jsonl."
        ) from None


async def _add_attempts(
    client_run: ClientRun, journal: MemoryWriter, wanted: Collection[ClientLaunch], context: Context
) -> list[Omission]:
    writer, run = EventWriter(journal), journal.recording.run
    all_omissions: list[Omission] = []
    cache: dict[object, ClientCall] = {}
    for launch in client_run.launches:
        if launch in wanted:
            sources = SourceFinder(launch, context)
            earlier = list(reversed(cache.values())) if launch.cached is None else launch.cached
            trace, omissions = await trace_launch(launch, earlier, sources, run.last_delivery)
            if trace.script and any(omission.code == PREVIEWS for omission in launch.omissions):
                # A script must never be given a truncated preview as a result.
                trace, omissions = Trace(trace.script), []
            all_omissions += (omissions := [*launch.omissions, *omissions])
            writer.write(launch, trace, omissions, sources)
        for client_call in launch.client_calls:
            # The last line for a key is the one that counts.
            if client_call.closed is not None:
                cache.pop(client_call.key, None)
            if client_call.done:
                cache[client_call.key or client_call] = client_call
    return all_omissions
