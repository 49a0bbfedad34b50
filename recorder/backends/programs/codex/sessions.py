"""The threads that Codex stores: following the log of one, and removing it."""

import re
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import date, timedelta
from pathlib import Path

from flowtape._recorder.backends.contract import BackendError, Session
from flowtape._recorder.backends.programs.config_files import table
from flowtape._recorder.backends.programs.event_stream import Event, decode_event
from flowtape._recorder.backends.programs.process import MAX_OUTPUT, find_program
from flowtape._recorder.platform import system
from flowtape._recorder.project import home_folder

# Codex stores this with each thread that flowtape starts.
SOURCE = "flowtape"
_UNNEEDED = ".flowtape-unneeded"
# Codex would take any other word for a flag, or for the name of one of the user's threads.
_THREAD_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def codex_home(environment: Mapping[str, str]) -> Path:
    return Path(environment.get("CODEX_HOME") or home_folder(environment) / ".codex")


class SessionLog:
    """Follows the file in which Codex records a thread. A resumed one is read from its end."""

    def __init__(self, home: Path, session: Session | None) -> None:
        if session and not _THREAD_ID.fullmatch(session.id):
            raise BackendError("session_lost", "That is not the id of a Codex thread.")
        self._home, self._offset = home, 0
        self.path = _find(home, session.id) if session else None
        # Codex logs a thread's settings only when they change.
        self.settings: Event = {}
        # Whether the thread to continue is known to hold nothing from the model.
        self.is_unanswered = self.path is not None
        for record in self._new_records():
            payload = table(record, "payload")
            if payload.get("type") == "thread_settings_applied":
                self.settings = table(payload, "thread_settings")
            if payload.keys() & {"forked_from_id", "usage", "call_id"}:
                self.is_unanswered = False
        if session and session.branch:
            # A branch has a file of its own, which refers to the original for the past.
            self.path, self._offset = None, 0

    def new_records(self, thread: str) -> Iterator[Event]:
        """Yield the records that were added since the last time. An unreadable one is empty."""
        self.path = self.path or _find(self._home, thread, any_day=False)
        return self._new_records()

    def _new_records(self) -> Iterator[Event]:
        if self.path is None:
            return
        with suppress(OSError), self.path.open("rb") as file:
            file.seek(self._offset)
            while (line := file.readline(MAX_OUTPUT)).endswith(b"\n") or len(line) == MAX_OUTPUT:
                self._offset += len(line)
                if line.strip():
                    yield _record(line)


def _record(line: bytes) -> Event:
    with suppress(BackendError):
        return decode_event(line.decode(errors="replace")) or {}
    return {}


def _find(home: Path, thread: str, *, any_day: bool = True) -> Path | None:
    if not _THREAD_ID.fullmatch(thread):
        return None
    days = [f"{date.today() - timedelta(days):%Y/%m/%d}" for days in (0, 1, -1)]
    patterns = (f"sessions/{day}/*{thread}.jsonl" for day in days + ["*/*/*"] * any_day)
    return next((path for pattern in patterns for path in home.glob(pattern)), None)


def remove_session(id: str, environment: Mapping[str, str]) -> None:
    """Delete a thread if flowtape started it. The id may come from anyone's journal."""
    home = codex_home(environment)
    program = find_program(environment.get("FLOWTAPE_CODEX_BIN") or "codex", environment)
    with suppress(OSError, BackendError, subprocess.TimeoutExpired):
        if not (program and (path := _find(home, id))):
            return
        if (header := _header(path)).get("thread_source") != SOURCE:
            return
        # Codex keeps a thread that a branch refers to. The mark has it go with its last branch.
        (mark := path.with_suffix(_UNNEEDED)).touch()
        # Removing the log would leave the copies in Codex's databases.
        command = [program, "delete", "--force", "-c", "analytics.enabled=false", id]
        with system.starting_process():
            subprocess.run(
                command, input=b"", capture_output=True, cwd=home, env=environment, timeout=10
            )
        if not path.exists():
            mark.unlink(missing_ok=True)
            origin = str(header.get("forked_from_id"))
            if (log := _find(home, origin)) and log.with_suffix(_UNNEEDED).exists():
                remove_session(origin, environment)


def _header(log: Path) -> Event:
    with log.open("rb") as file:
        return table(_record(file.readline(MAX_OUTPUT)), "payload")
