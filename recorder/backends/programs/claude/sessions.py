"""The conversations that the client stores for flowtape, in its own folder."""

import asyncio
import re
import shutil
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import orjson

from flowtape._recorder.backends.programs.event_stream import ODD_SHAPE
from flowtape._recorder.project import claude_home
from flowtape._recorder.reading import open_regular

# An id may come from a stranger's journal. This start tells flowtape's sessions from the user's.
_PREFIX = "f107a9e0"
_OURS = re.compile(_PREFIX + r"(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
# The client writes a session ten times a second. This is how long it may take on a busy machine.
_WRITE_SECONDS = 2.0
_LOOK_SECONDS = 0.02
_MOST_READ = 64 << 20
_INSTRUCTIONS = '"attachment":{"type":"instructions"'


def new_id() -> str:
    return _PREFIX + str(uuid.uuid4())[len(_PREFIX) :]


def is_ours(id: str) -> bool:
    return _OURS.fullmatch(id) is not None


def remove_session(id: str, environment: Mapping[str, str]) -> None:
    """Delete a conversation that flowtape started, and what the client keeps beside it."""
    if not is_ours(id):
        return
    home = claude_home(environment)
    with suppress(OSError):
        for path in _files(id, home):
            shutil.rmtree(path.with_suffix(""), ignore_errors=True)
            path.unlink()
        # A kill leaves the copy of an untrusted project's settings behind.
        for path in home.glob(f"flowtape-{id}-*"):
            shutil.rmtree(path, ignore_errors=True)
    for folder in ("session-env", "file-history", "tasks"):
        shutil.rmtree(home / folder / id, ignore_errors=True)


def is_unanswered(id: str, environment: Mapping[str, str]) -> bool:
    """Return whether the conversation is there, and no model has said anything in it."""
    with suppress(OSError):
        for path in _files(id, claude_home(environment)):
            with path.open("rb") as lines:
                answers = (line for line in lines if b'"role":"assistant"' in line)
                return all(b'"model":"<synthetic>"' in line for line in answers)
    return False


def _files(id: str, home: Path) -> list[Path]:
    return list((home / "projects").glob(f"*/{id}.jsonl"))


class SessionFile:
    """Follows what the client has written of a conversation, which is all that a kill leaves."""

    def __init__(self, path: str) -> None:
        self._path = Path(path)
        self._read = 0
        self._calls: set[str] = set()
        self._results: set[str] = set()
        self._is_kept = True
        self._instructions: list[str] = []

    def instructions(self) -> list[str]:
        """Return the instruction files that the conversation began with, as far as is written."""
        self._look()
        return self._instructions

    async def has_call(self, id: str) -> None:
        await self._until({id}, self._calls)

    async def has_results(self, ids: set[str]) -> None:
        await self._until(ids, self._results)

    async def _until(self, wanted: set[str], stored: set[str]) -> None:
        for _ in range(int(_WRITE_SECONDS / _LOOK_SECONDS)):
            self._look()
            if wanted <= stored or not self._is_kept:
                return
            await asyncio.sleep(_LOOK_SECONDS)
        # The user's settings can turn sessions off.
        self._is_kept = self._read > 0

    def _look(self) -> None:
        with suppress(OSError, ValueError), open_regular(self._path) as file:
            file.seek(self._read)
            new = file.read(_MOST_READ)
            lines = new[: new.rfind(b"\n") + 1]
            self._read += len(lines)
            text = lines.decode(errors="replace")
            self._calls.update(re.findall(r'"id":"([^"]*)"', text))
            self._results.update(re.findall(r'"tool_use_id":"([^"]*)"', text))
            for line in text.split("\n") if _INSTRUCTIONS in text else ():
                with suppress(*ODD_SHAPE):
                    files = (
                        orjson.loads(line)["attachment"]["files"] if _INSTRUCTIONS in line else ()
                    )
                    self._instructions += [each["path"] for each in files]
