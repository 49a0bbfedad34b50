"""Finds and reads a run in the client's own folder. The parsers are loaded only if there is one."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from flowtape._recorder.context import Context
from flowtape._recorder.errors import InputError
from flowtape._recorder.project import claude_home

if TYPE_CHECKING:
    from flowtape._replay.claude.files.model import ClientRun


def run_folders(context: Context, session: str | None = None) -> Iterator[Path]:
    """Yield the folders of the client's runs. One that was moved to a new session comes once."""
    home = context.path(claude_home(context.environment))
    found = home.glob(f"projects/*/{session or '*'}/subagents/workflows/wf_*")
    return iter(dict.fromkeys(path.resolve() for path in found if path.is_dir()))


def read_run(context: Context, folder: Path) -> "ClientRun":
    from flowtape._replay.claude.files.find import find
    from flowtape._replay.claude.files.read import gather

    if not (files := find(folder)):
        raise InputError(f"There is no run of Claude Code's at {folder}.")
    return gather(files, context)


def earlier_run(context: Context, session: str, run_id: str) -> "ClientRun | None":
    """Return a session's run with this id, if it has started any agent."""
    # Neither may be read as a pattern or a path. The run's id may be the model's.
    if not re.fullmatch(r"[\w-]{1,200}", session, re.ASCII):
        raise InputError(f"{session[:200]!r} is not the id of a session of Claude Code's.")
    folders = (each for each in run_folders(context, session) if each.name == run_id)
    # With --no-session-persistence an agent has no transcript, and only a .meta.json.
    folder = next((each for each in folders if any(each.glob("agent-*"))), None)
    return read_run(context, folder) if folder else None
