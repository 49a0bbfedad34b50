"""Turns what people type for RUN, CALL, SCRIPT and WHEN into the thing itself."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, tzinfo
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flowtape._recorder.context import Context
from flowtape._recorder.errors import InputError, ScriptError
from flowtape._recorder.journal.model import COPIED_IN, Attempt, Call, Run
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.storage import files
from flowtape._recorder.journal.storage.reader import read
from flowtape._recorder.platform.clock import SECOND, now
from flowtape._recorder.script.saved import SavedWorkflows
from flowtape._recorder.script.source import SUFFIXES, Script, read_script

if TYPE_CHECKING:
    from flowtape._replay.claude.files.find import Files

Reference = str | os.PathLike[str]

UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}
BUNDLED = Path(__file__).parents[1] / "workflows"


def find_run(context: Context, reference: Reference) -> Path:
    """Return the path that RUN stands for. A stored run goes before a file of the same name."""
    path = context.path(reference)
    if isinstance(reference, str) and os.sep not in reference:
        try:
            return context.store.find(reference, context.cwd, context.environment)
        except InputError:
            if not (reference and os.path.exists(path)):
                raise
    if not os.path.exists(path):
        raise InputError(f"There is no run at {path}. `flowtape ls` lists the stored ones.")
    return path.resolve()


def open_run(context: Context, reference: Reference, *, damaged: bool = False) -> Recording:
    """Read RUN, ours or Claude Code's. Damage to ours is an error unless `damaged` is set."""
    path = find_run(context, reference)
    if client_run := claude_files(context, path):
        from flowtape._replay.claude.convert.recording import read as read_client_run

        return read_client_run(client_run, context)
    journal = journal_of(path)
    return read(journal, damaged=damaged, outside=not context.store.holds(journal.parent))


def open_with_stored_copy(context: Context, path: Path) -> Recording:
    """Read a run as `import` would leave it, writing nothing.

    A run of Claude Code's can go on in two places: the client adds to its own folder, and flowtape
    resumes the copy in the store. Then neither has all that was spent, so the two are merged.
    """
    if not (client_files := claude_files(context, path)):
        return open_run(context, path)
    from flowtape._replay.claude import importer
    from flowtape._replay.claude.convert.recording import recording_of
    from flowtape._replay.claude.files.read import gather

    client_run = gather(client_files, context)
    stored = importer.stored_copy(client_run, context.store)
    if stored.events:
        return importer.merge(client_run, stored, context)
    return recording_of(client_run, context)


def claude_files(context: Context, path: Path) -> "Files | None":
    """Return the files of the run at this path, if it is Claude Code that wrote them."""
    if context.store.holds(journal_of(path).parent):
        return None
    from flowtape._replay.claude.files import find

    return find.find(path)


def journal_of(path: Path) -> Path:
    if path.name in (files.SUMMARY, files.PAGE):
        path = path.parent
    return path / files.JOURNAL if path.is_dir() else path


def is_stored(context: Context, recording: Recording) -> bool:
    """Return whether it was read from the journal of a run in the store."""
    return context.store.holds(recording.path) and recording.file == recording.path / files.JOURNAL


def require_trusted_script(context: Context, recording: Recording, trusted: bool) -> None:
    """Refuse to execute Python that came from outside the store: its host is no sandbox.

    A copy in the store is trusted once it has been resumed here, which took --trust.
    """
    attempts = recording.run.attempts
    scripts = (ref for each in attempts for ref in (each.started.script, *each.children.values()))
    is_python = any(ref.language == "python" for ref in scripts)
    if not is_python or trusted:
        return
    is_copy = any(notice.code == COPIED_IN for each in attempts for notice in each.notices)
    if not context.store.holds(recording.path) or (is_copy and not attempts[-1].made_here):
        raise InputError(
            f"{recording.path} holds a Python workflow from outside the store, and Python can do"
            " anything that you can. Read its source, then pass --trust."
        )


def require_unused(context: Context, folder: Path, recording: Recording) -> None:
    """Refuse a folder in which what is written would mix with other files, or with runs."""
    if os.path.lexists(folder) and not (folder.is_dir() and not any(folder.iterdir())):
        raise InputError(f"{folder} exists already. Name a new folder, or an empty one.")
    real = Path(os.path.realpath(folder))
    is_in_theirs = recording.run.created.imported and real.is_relative_to(recording.path)
    if real.is_relative_to(context.store.runs.resolve()) or is_in_theirs:
        raise InputError(f"{folder} is among recorded runs. Name a folder elsewhere.")


def find_call(attempt: Attempt, reference: str) -> Call:
    """Return the call with this number, label or key prefix."""
    calls, number = attempt.calls, reference.removeprefix("#")
    if number.isdecimal() and len(number) < 9 and 0 < int(number) <= len(calls):
        return calls[int(number) - 1]
    found = [call for call in calls if call.label == reference]
    if not found and len(reference) >= 4:
        found = [call for call in calls if _has_key(call, reference)]
    if len(found) == 1:
        return found[0]
    if found:
        numbers = ", ".join(str(call.number) for call in found[:10])
        raise InputError(f"{reference!r} fits {len(found)} calls ({numbers}). Give a number.")
    raise InputError(
        f"None of the {len(calls)} calls has the number, label or key {reference!r}."
        " `flowtape show RUN` lists them."
    )


def find_calls(run: Run, reference: str) -> list[Call]:
    """Return the calls that `--rerun` names: as CALL does, by a glob or a phase's title, or `all`.

    Those of earlier attempts are among them, or a resume would fall back on their results.
    """
    if reference.removeprefix("#").isdecimal():
        with suppress(InputError):
            return [find_call(run.latest, reference)]
    calls = [call for attempt in run.attempts for call in attempt.calls]
    if reference == "all":
        return calls
    named = [call for call in calls if reference in (call.label, call.made.phase)]
    if found := named or [call for call in calls if fnmatchcase(call.label, reference)]:
        return found
    if len(reference) >= 4 and any(_has_key(call, reference) for call in run.latest.calls):
        return [find_call(run.latest, reference)]
    raise InputError(
        f"None of the {len(run.latest.calls)} calls has the number, label, phase or key"
        f" {reference!r}. `flowtape show RUN` lists them."
    )


def _has_key(call: Call, prefix: str) -> bool:
    keys = (key for key in (call.made.key, call.made.client_key) if key)
    return any(key.startswith(prefix) or key.partition(":")[2].startswith(prefix) for key in keys)


def saved_workflows(context: Context, settings: Mapping[str, Any] | None = None) -> SavedWorkflows:
    """Return what names stand for. `settings` are a command's, which may trust the project."""
    from flowtape.operations.settings.config import is_trusted

    trusted = is_trusted(context, settings or {})
    return SavedWorkflows(
        cwd=context.cwd, environment=context.environment, trusted=trusted, bundled=BUNDLED
    )


def is_name(reference: Reference) -> bool:
    """Say whether SCRIPT can be a saved workflow's name."""
    is_word = isinstance(reference, str) and os.sep not in reference
    return is_word and Path(reference).suffix.lower() not in SUFFIXES


def find_script(
    context: Context, reference: Reference, settings: Mapping[str, Any] | None = None
) -> Script:
    """Return the script in this file, or the saved workflow of this name."""
    path, name = context.path(reference), str(reference)
    if not is_name(reference):
        return read_script(path)
    saved = saved_workflows(context, settings)
    if os.path.isfile(path):
        # A file in a project that is not trusted takes no name from anyone else either.
        others = (each.script for each in saved.named(name) if each.origin != "project")
        return (None if saved.trusted else next(others, None)) or read_script(path)
    if script := saved.script(name):
        return script
    raise ScriptError(f"There is no file {reference}. {saved.missing(name)}")


def parse_since(text: str, zone: tzinfo | None = None) -> int:
    """Return the time that an age or a date stands for. Without a zone, a date is local."""
    if age := re.fullmatch(r"([0-9]{1,9})([smhdw])", text.strip().lower()):
        return now() - int(age[1]) * UNITS[age[2]] * SECOND
    try:
        moment = datetime.fromisoformat(text.strip())
        return round(moment.replace(tzinfo=moment.tzinfo or zone).timestamp() * SECOND)
    except (ValueError, OverflowError, OSError):
        raise InputError(
            f"--since {text!r} is no time. Write an age such as 30m, 2h or 7d, or a date such as"
            " 2026-01-31 or 2026-01-31T09:00+01:00."
        ) from None
