"""Finds and reads the client's settings files."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct

from flowtape._recorder.backends.contract import BackendError
from flowtape._recorder.errors import InputError
from flowtape._recorder.project import claude_home, project_folders
from flowtape._recorder.workspace.claude_settings import read_settings
from flowtape._recorder.workspace.worktrees import main_checkout

_ROOTED_PATH = re.compile(r"^(Read|Edit|Write)\((?=/[^/])")


class SettingsFile(Struct, frozen=True):
    path: Path
    # What its paths are relative to.
    root: Path
    values: dict[str, Any]

    def restrictions(self) -> Iterator[str]:
        """Yield the rules that it denies or would ask a person about, valid from any file."""
        rules = self.values.get("permissions", {})
        for rule in map(str, (*rules.get("deny", ()), *rules.get("ask", ()))):
            # "/x" is relative to where the rule was written; "//x" is absolute.
            rooted = _ROOTED_PATH.match(rule)
            yield f"{rooted[0]}/{self.root}{rule[rooted.end() :]}" if rooted else rule


def config_folders(cwd: Path, environment: Mapping[str, str]) -> list[Path]:
    """Return the folders whose `.claude` is the project's and not the user's, nearest first."""
    own = claude_home(environment).resolve()
    return [each for each in project_folders(cwd, environment) if each.resolve() / ".claude" != own]


def project_settings(cwd: Path, environment: Mapping[str, str]) -> list[SettingsFile]:
    top = project_folders(cwd, environment)[-1]
    # A worktree lacks the uncommitted settings of its main checkout.
    return [
        _read(checkout / folder.relative_to(top) / ".claude" / name, folder)
        for checkout in sorted({top, main_checkout(top)})
        for folder in config_folders(cwd, environment)
        for name in ("settings.json", "settings.local.json")
    ]


def user_settings(environment: Mapping[str, str]) -> SettingsFile:
    home = claude_home(environment)
    return _read(home / "settings.json", home)


def _read(path: Path, root: Path) -> SettingsFile:
    try:
        return SettingsFile(path, root, read_settings(path))
    except InputError as error:
        raise BackendError("setup", str(error)) from None
