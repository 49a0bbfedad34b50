"""Whether the user trusts a project. Nothing inside a project has a say in that.

A record for a folder covers the folders below it, but not a repository among them: what is cloned
into a trusted folder is still someone else's.
"""

import os
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path
from typing import Literal

from msgspec import Struct

from flowtape._recorder.context import Context
from flowtape._recorder.errors import InputError
from flowtape._recorder.journal.storage import files
from flowtape._recorder.project import home_folder, is_repository, project_folders, repository_of
from flowtape._recorder.reading import object_in
from flowtape._recorder.values import well_formed


class Trust(Struct, frozen=True):
    """How a project stands. `by` is whose record trusts it, and `through` the folder it names."""

    path: str
    trusted: bool
    by: Literal["flowtape", "claude-code"] | None = None
    through: str | None = None


def trust_of(context: Context, folder: Path) -> Trust:
    folder = folder.resolve()
    path = well_formed(str(repository_of(folder, context.environment)))
    folders = project_folders(folder, context.environment)
    # As in Claude Code, a repository is known by its root alone.
    if is_repository(folders[-1]):
        folders = folders[-1:]
    for each in folders:
        if os.path.isfile(_record(context, each)):
            return Trust(path, True, "flowtape", well_formed(str(each)))
    projects = object_in(_claude_state(context.environment), "projects")
    for each in folders:
        entry = projects.get(str(each))
        if isinstance(entry, dict) and entry.get("hasTrustDialogAccepted") is True:
            return Trust(path, True, "claude-code", str(each))
    return Trust(path, False)


def set_trust(context: Context, given: str | os.PathLike[str] | None, *, remove: bool) -> Trust:
    """Record that a folder's project is trusted, or take that back, and say how it then stands."""
    folder = Path(os.path.realpath(context.path(given or ".")))
    if not (remove or folder.is_dir()):
        raise InputError(f"{folder} is not a folder. Name the project that you trust.")
    project = repository_of(folder, context.environment)
    record = _record(context, project)
    try:
        if remove:
            record.unlink(missing_ok=True)
        else:
            files.make_folder(record.parent)
            files.replace(record, os.fsencode(project) + b"\n")
    except OSError as error:
        raise InputError(
            f"Cannot write to {record.parent}: {error.strerror}. Check its permissions."
        ) from None
    return trust_of(context, folder)


def _record(context: Context, folder: Path) -> Path:
    """One file a project, so that two commands at once cannot undo each other."""
    return context.user_config.with_name("trusted") / sha256(os.fsencode(folder)).hexdigest()[:32]


def _claude_state(environment: Mapping[str, str]) -> Path:
    return Path(environment.get("CLAUDE_CONFIG_DIR") or home_folder(environment), ".claude.json")
