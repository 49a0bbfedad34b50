"""Copies Claude Code's runs into the store, and brings copies up to date.

An import never loses a fact and never holds one twice. An attempt that was imported before its
launch had ended is read afresh, and the journal is replaced in one step. If flowtape has built on
it, then, as for any new launch, an attempt is appended which reuses the results already stored.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from stat import S_ISREG
from typing import Literal

from flowtape._recorder.context import Context
from flowtape._recorder.errors import InputError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Attempt, Run
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.storage import files
from flowtape._recorder.journal.storage.reader import read
from flowtape._recorder.journal.storage.rewrite import changed_meanwhile, replace_journal
from flowtape._recorder.journal.storage.store import Store
from flowtape._recorder.journal.storage.writer import MemoryWriter, Writer, summary_text
from flowtape._recorder.platform.blocking import wait_for
from flowtape._recorder.redaction import redactor_for
from flowtape._replay.claude.convert.recording import add_attempts, recording_of
from flowtape._replay.claude.convert.reread import children_of
from flowtape._replay.claude.files.model import ClientLaunch, ClientRun
from flowtape._replay.claude.files.transcripts import conversation_of

Change = Literal["new", "updated", "unchanged"]
Fact = tuple[str | None, ...]


def import_run(client_run: ClientRun, context: Context) -> tuple[Change, Recording]:
    folder = context.store.folder(client_run.id)
    # Read without the lock, so that a run with nothing new may be in use.
    stored = stored_copy(client_run, context.store)
    merged = merge(client_run, stored, context)
    if merged is stored:
        return "unchanged", stored
    if not folder.exists():
        replace_journal(stored, merged.lines(), partial(_fill_new, merged, client_run, context))
        return "new", merged
    kept = len(stored.events) if merged.events[: len(stored.events)] == stored.events else 0
    # First, so that a journal never names a transcript that an interruption left out.
    copy = partial(copy_transcripts, merged.events[kept:], client_run.path, context=context)
    if kept:
        copy(folder)
    else:
        # After an interruption, its old head would make an audit take the new journal for changed.
        (folder / files.SUMMARY).unlink(missing_ok=True)
        replace_journal(stored, merged.lines(), copy)
    with Writer(folder) as journal:
        if journal.recording.head != (stored if kept else merged).head:
            raise changed_meanwhile(stored)
        written = len(journal.recording.events)
        for event, line in islice(zip(merged.events, merged.lines(), strict=True), written, None):
            journal.recording.add_line(event, line)
            if journal.recording.to_unload:
                journal.flush()
        journal.sync()
        journal.save_summary()
    return "updated" if stored.run.attempts else "new", journal.recording


def _fill_new(recording: Recording, client_run: ClientRun, context: Context, draft: Path) -> None:
    """A new run appears with all its files at once, and need not be read back."""
    if draft == recording.path:
        raise changed_meanwhile(recording)
    copy_transcripts(recording.events, client_run.path, draft, context, write=_write)
    _write(draft / files.SUMMARY, summary_text(recording))


def _write(path: Path, content: bytes) -> None:
    with open(path, "wb", opener=files.private) as file:
        file.write(content)


def stored_copy(client_run: ClientRun, store: Store) -> Recording:
    """Return what the store has of a run, which may be nothing."""
    journal = store.folder(client_run.id) / files.JOURNAL
    stored = read(journal) if journal.is_file() else Recording.empty(journal.parent)
    if stored.events and stored.run.created.imported is None:
        raise InputError(f"The store has a run {client_run.id} of flowtape's own. Remove it first.")
    if stored.run.redacted:
        raise InputError(f"The store has a redacted copy of {client_run.id}. Remove it first.")
    return stored


def merge(client_run: ClientRun, stored: Recording, context: Context) -> Recording:
    """Return the stored run with all that the client's files add; itself, if that is nothing."""
    if not stored.run.attempts:
        return recording_of(client_run, context, stored.path)
    known = _facts_in(stored.run.attempts)
    shown = {fact for launch in client_run.launches for fact in _facts_shown(launch)}
    if shown <= known:
        return stored
    _supply_stored_sources(stored.run, client_run)
    merged = stored.first(_settled_length(client_run, stored, shown, shown - known))
    if not merged.run.attempts:
        merged = recording_of(client_run, context, stored.path)
    else:
        held = _facts_in(merged.run.attempts)
        wanted = [each for each in client_run.launches if not held.issuperset(_facts_shown(each))]
        wait_for(add_attempts(client_run, MemoryWriter(merged), wanted, context))
    return stored if _facts_in(merged.run.attempts) <= known else merged


def _supply_stored_sources(stored: Run, client_run: ClientRun) -> None:
    """The files lack children and scripts launched by path, which may since have left the disk."""
    attempts = {each.started.launch.task: each for each in stored.attempts if each.started.launch}
    for launch in client_run.launches:
        if attempt := attempts.get(launch.task):
            launch.guesses.insert(0, stored.sources[attempt.started.script.source])
            launch.children = children_of(stored, attempt)


def _settled_length(
    client_run: ClientRun, stored: Recording, shown: set[Fact], new: set[Fact]
) -> int:
    """Return how many stored events stay: all, less the last attempts if the files have grown."""
    if stored.run.unknown_events:
        # The client's files could not give those events again.
        return len(stored.events)
    grown = [set(_facts_shown(launch)) for launch in client_run.launches]
    stale = {fact for facts in grown if facts & new for fact in facts}
    first = None
    for attempt in reversed(stored.run.attempts):
        facts = _facts_in([attempt], own=True)
        if not (attempt.imported and facts <= shown):
            break
        first = attempt.started if facts & stale else first
    return stored.events.index(first) if first else len(stored.events)


def _facts_shown(launch: ClientLaunch) -> Iterator[Fact]:
    if launch.task:
        told = {"launched": True, "ended": launch.ending, "logged": launch.logs is not None}
        yield from ((fact, launch.task) for fact, is_so in told.items() if is_so)
    for client_call in launch.client_calls:
        for client_try in client_call.tries:
            yield "started", client_try.id
            yield from (("asked", client_try.id, request.id) for request in client_try.requests)
        if client_call.tries and client_call.key and client_call.closed is not None:
            yield "answered", client_call.tries[-1].id


def _facts_in(attempts: Iterable[Attempt], *, own: bool = False) -> set[Fact]:
    facts: set[Fact] = set()
    for attempt in attempts:
        if (launch := attempt.started.launch) and launch.task:
            told = {"launched": True, "ended": attempt.ended, "logged": launch.logs}
            facts.update((fact, launch.task) for fact, is_so in told.items() if is_so)
        for call in attempt.calls:
            for try_ in (each for each in call.tries if each.started.agent):
                agent = try_.started.agent
                facts.add(("started", agent))
                facts.update(("asked", agent, request.id) for request in try_.requests)
                # flowtape may have inferred a failure that the files do not record.
                is_answered = call.answer and not (own and call.error)
                if is_answered and call.made.client_key and try_ is call.tries[-1]:
                    facts.add(("answered", agent))
    return facts


def copy_transcripts(
    events: Iterable[object],
    source: Path,
    folder: Path,
    context: Context,
    write: Callable[[Path, bytes], None] = files.replace,
) -> None:
    """Copy the transcripts that these events name, if they lie in `source`, without secrets."""
    redact = redactor_for(context.environment)
    tries = (event for event in events if isinstance(event, ev.TryStarted) and event.agent)
    for name in dict.fromkeys(each.transcript or "" for each in tries):
        is_plain = os.sep not in name and name != files.JOURNAL and name[1:].endswith(".jsonl")
        if is_plain and _is_regular(original := source / name):
            files.make_folder(folder)
            write(folder / name, conversation_of(original, redact))


def _is_regular(path: Path) -> bool:
    """A link is not."""
    try:
        return S_ISREG(path.lstat().st_mode)
    except (OSError, ValueError):
        return False
