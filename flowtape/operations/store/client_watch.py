"""Follows a run of Claude Code's while it goes on. Nothing is written, there or in the store.

Its files are read afresh whenever they change. A reading is not the one before with more at its
end, as a journal is, so what is new in it is added to a recording that only grows.
"""

import os
import time
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import suppress
from pathlib import Path

from flowtape._recorder.context import Context
from flowtape._recorder.errors import FlowtapeError, InputError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.fold import MisplacedEvent
from flowtape._recorder.journal.model import Attempt
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.platform.clock import QUIET, SECOND, now
from flowtape._recorder.project import claude_home, same_project
from flowtape._replay.claude.convert.recording import recording_of
from flowtape._replay.claude.files import find
from flowtape._replay.claude.files.client_process import ClientProcess
from flowtape._replay.claude.files.places import state_of
from flowtape._replay.claude.files.read import gather
from flowtape._replay.claude.files.spill import digest_of
from flowtape.operations import lookup

# Reading takes longer as a run grows. This keeps it to a fifth of the time.
_REST = 4


def find_run(context: Context, reference: str) -> Path:
    """As for every command, but an id or `last` can also be of a run that is not imported."""
    try:
        stored = lookup.find_run(context, reference)
    except InputError:
        if found := (_going_here(context) if reference == "last" else _by_id(context, reference)):
            return found
        raise
    if reference == "last" and (going := _going_here(context)):
        # Of two that are going, flowtape's own is the one that `last` means to other commands.
        return stored if lookup.open_run(context, stored).held else going
    return stored


def follower_of(context: Context, path: Path) -> "Follower | None":
    """Return one for a run of Claude Code's, or for a copy that its files are ahead of."""
    if lookup.claude_files(context, path):
        return Follower(context, path)
    copy = lookup.open_run(context, path)
    if copy.held or not (imported := copy.run.created.imported) or not copy.run.latest.imported:
        return None
    with suppress(FlowtapeError, OSError):
        run = (follower := Follower(context, Path(imported.path))).reading.run
        is_behind = not copy.run.latest.ended or run.latest.started.at > copy.run.latest.started.at
        if run.id == copy.run.id and is_behind:
            return follower
    return None


def is_going(latest: Attempt, client: ClientProcess | None = None) -> bool:
    """Claude Code holds no lock. Where its process cannot be seen, only a long silence tells."""
    if latest.ended:
        return False
    is_alive = client.is_alive() if client else None
    return abs(now() - latest.last_at) < QUIET if is_alive is None else is_alive


class Follower:
    """`reading` is the run as its files last showed it."""

    def __init__(self, context: Context, path: Path) -> None:
        self._context, self._path = context, path
        self._task: str | None = None
        self._client: ClientProcess | None = None
        # The reading that was last added, and whether the run was going then.
        self._added: tuple[Recording, bool] | None = None
        self._read()
        self._start_over()

    @property
    def is_going(self) -> bool:
        return is_going(self.reading.run.latest, self._client)

    def catch_up(self) -> Recording:
        """Return the recording that grows. It is `held` until the run has ended."""
        # Asked first, so that the last reading is made after the client's last write.
        going = self.is_going
        if (time.monotonic() >= self._due or not going) and self._changed() != self._stamp:
            self._read()
            going = self.is_going
        if self._added != (self.reading, going):
            self._added = self.reading, going
            try:
                self._add_news(going)
            except MisplacedEvent:
                self._start_over()
                self._add_news(going)
        self._grown.held = going
        return self._grown

    def _files(self) -> find.Files:
        if files := find.find(self._path):
            return files
        raise InputError(f"The run at {self._path} is no longer there.")

    def _changed(self) -> list[object]:
        files = self._files()
        paths = (files.journal, files.run_file, *files.sessions, *files.transcripts.values())
        return [(path, state_of(str(path))) for path in paths if path]

    def _read(self) -> None:
        began, context = time.monotonic(), self._context
        self._stamp = self._changed()
        client_run = gather(self._files(), context)
        self.reading = recording_of(client_run, context)
        launch = client_run.launches[-1]
        if not self._client or launch.task != self._task:
            self._task, self._client = launch.task, ClientProcess(client_run.session, launch)
        self._due = time.monotonic() + _REST * (time.monotonic() - began)

    def _start_over(self) -> None:
        self._grown = Recording.empty(self.reading.path)
        self._seen: set[Hashable] = set()
        self._added = None

    def _add_news(self, going: bool) -> None:
        """Raise MisplacedEvent if this reading numbers the calls in another way than the last."""
        for identity, event in _identified(self.reading):
            # What the files lack so far may be on its way.
            if identity not in self._seen and not (going and type(event) is ev.Noted):
                self._seen.add(identity)
                self._grown.fold(event, b"")


def _identified(reading: Recording) -> Iterator[tuple[Hashable, ev.Event | ev.Unknown]]:
    """Yield each event with what it has in common with itself in any other reading."""
    attempt, repeats = 0, Counter[Hashable]()
    for event in reading.events:
        attempt += type(event) is ev.AttemptStarted
        names = ("call", "id", "state", "agent", "phase", "title", "text", "code", "timer", "child")
        key = (attempt, type(event), *(getattr(event, name, None) for name in names))
        if type(event) is ev.CallMade:
            key += (event.label, digest_of(event.prompt))
        repeats[key] += 1
        yield (key, repeats[key]), event


def _by_id(context: Context, reference: str) -> Path | None:
    prefix = "wf_" + reference.removeprefix("wf_")
    runs = find.in_home(claude_home(context.environment)) if len(prefix) > 3 else ()
    found = {path.stem: path for path in runs if path.stem.startswith(prefix)}
    if len(found) > 1 and prefix not in found:
        listed = ", ".join(sorted(found)[:5])
        raise InputError(f"{reference!r} fits {len(found)} runs: {listed}. Give more of the id.")
    return found.get(prefix) or next(iter(found.values()), None)


def _going_here(context: Context) -> Path | None:
    """Return the folder of the project's run that Claude Code last worked on, if it is going."""
    is_here = same_project(context.cwd, context.environment)
    runs = ((_last_written(path), path) for path in find.in_home(claude_home(context.environment)))
    for _, path in sorted((each for each in runs if now() - each[0] < QUIET), reverse=True):
        with suppress(FlowtapeError, OSError):
            follower = Follower(context, path)
            if is_here(follower.reading.run.latest.started.cwd) and follower.is_going:
                return path
    return None


def _last_written(folder: Path) -> float:
    with suppress(OSError), os.scandir(folder) as entries:
        return max((each.stat().st_mtime for each in entries), default=0) * SECOND
    return 0
