"""What Claude Code's files say about a run. Nothing here comes from running its script.

A large run's prompts and results are on disk (see `spill`).
"""

from __future__ import annotations

import os
import re
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from msgspec import UNSET, Struct

from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import CallRef
from flowtape._recorder.script.source import Script

CLIENT = "claude-code"
KEY_PREFIX = "v2:"
# A placeholder for an error message that the files lack. Comparisons skip it.
UNEXPLAINED = "Claude Code recorded no reason."
# The code of a notice: the attempt may be several launches.
UNMARKED_RESUMES = "unmarked-resumes"

Ending = Literal["completed", "failed", "killed"]
# The name or the path that workflow() was given.
Target = tuple[str | None, str | None]


@lru_cache(64)
def version_of(text: str | None) -> tuple[int, ...]:
    """Return a client's version for comparing, or () where it is not known."""
    found = re.search(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})", text or "")
    return tuple(map(int, found.groups())) if found else ()


class ClientTry(Struct, gc=False):
    """One agent of the client's: a try. Its events are yet to be given a call's number."""

    id: str
    # The name of its transcript, if that was found.
    transcript: str | None = None
    prompt: str | None = None
    model: str | None = None
    requests: list[ev.RequestMade] = []
    tools: dict[str, ev.ToolUsed] = {}
    # The answer, or the API error, that the transcript ends with. An answer is kept only where
    # there is no journal.
    answer: Any = UNSET
    failure: ev.Failure | None = None
    # Why the agent was ended after a tool call, with no chance to answer.
    stopped: str | None = None
    started: int = 0
    ended: int = 0
    version: str | None = None
    cwd: str | None = None
    session: str | None = None
    unreadable: int = 0


class ClientCall(Struct, eq=False, gc=False):
    """A call that the client took up, or refused."""

    key: str | None = None
    # Set if the line that ends the client call has another key than the one that starts it.
    closing_key: str | None = None
    salt: str | None = None
    label: str | None = None
    phase: str | None = None
    prompt: str | None = None
    # The run file's start of the prompt.
    preview: str | None = None
    tries: list[ClientTry] = []
    value: Any = UNSET
    # Whether `value` is only the run file's start of the result.
    is_cut: bool = False
    # Beside a `value`, it says that the value is no answer.
    failure: ev.Failure | None = None
    # Whether agent() threw. None is unknown.
    throws: bool | None = None
    # Where it starts and ends among the journal's lines, and when it ended.
    opened: float = 0
    closed: float | None = None
    ended: int = 0
    # The call that holds its result, once that is journalled.
    origin: CallRef | None = None

    @property
    def done(self) -> bool:
        return self.value is not UNSET

    @property
    def started(self) -> int:
        return self.tries[0].started if self.tries else 0


class Omission(Struct, frozen=True):
    """Something that the files lack or get wrong. `missing` names it in a word or two."""

    code: str
    message: str
    missing: str | None = None


class StoredChild(Struct, frozen=True):
    """A child workflow as an earlier reading found it, and whether that fitted the files."""

    script: Script
    confirmed: bool


class ClientLaunch(Struct, eq=False):
    """One use of the Workflow tool: the run itself, or a resume."""

    task: str | None = None
    at: int = 0
    resumed: bool = False
    name: str | None = None
    description: str | None = None
    script: str | None = None
    # Whether `script` was supplied with --script, and not read from the files.
    supplied: bool = False
    script_path: str | None = None
    # Texts that may be the script, where the files do not say which is.
    guesses: list[str] = []
    children: dict[Target, StoredChild] = {}
    args: Any = UNSET
    args_known: bool = False
    version: str | None = None
    cwd: str | None = None
    # The client's configuration folder, as it was named then and as it is found now.
    home_then: Path | None = None
    home: Path | None = None
    model: str | None = None
    client_calls: list[ClientCall] = []
    # Client calls of earlier launches whose results it was given. None is unknown.
    cached: list[ClientCall] | None = None
    ending: Ending | None = None
    ended: int = 0
    outcome: ev.Returned | ev.Threw | None = None
    logs: list[str] | None = None
    omissions: list[Omission] = []

    @property
    def finished(self) -> bool:
        """Whether the script came to its end."""
        return self.ending in ("completed", "failed")

    def folders(self, here: Path) -> list[Path]:
        """Return where its working folder may be: as it was, moved along with the run, or here."""
        places = [Path(self.cwd)] if self.cwd else []
        if self.cwd and self.home and self.home_then:
            way = os.path.relpath(self.cwd, self.home_then)
            places.append(Path(os.path.normpath(self.home / way)))
        return list(dict.fromkeys([*filter(os.path.isdir, places), here]))


class ClientRun(Struct):
    id: str
    # Where the transcripts lie, or else the one file that there is.
    path: Path
    session: str | None
    launches: list[ClientLaunch]
    missing: list[str]
