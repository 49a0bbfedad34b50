"""Finds the file that defines an agentType, where Claude Code would look for it.

The text enters a call's key, so it is the same on every platform: LF line ends and no BOM.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from flowtape._recorder.plugins import installed_plugins
from flowtape._recorder.project import claude_home, project_folders
from flowtape._recorder.reading import is_utf16, read_file
from flowtape._recorder.workspace import front_matter

# A larger file is no definition, and may come from a stranger.
DEFINITION_BYTES = 4 * 2**20


def find_definition(agent_type: str, cwd: Path, environment: Mapping[str, str]) -> str | None:
    """Return the text that defines `agent_type`, or None if it is built in or unknown."""
    plugin, colon, name = agent_type.partition(":")
    if colon:
        return _in_plugin(plugin, name, cwd, environment)
    for folder in _folders(cwd, environment):
        for _, text in _definitions(folder):
            # Outside plugins, the name in the front matter counts and the file's does not.
            if declared_name(text) == agent_type:
                return text
    return None


def saved_as_utf16(agent_type: str, cwd: Path, environment: Mapping[str, str]) -> Path | None:
    """Return a file that is meant to define `agent_type`, and that the client passes over."""
    found = (
        path
        for folder in _folders(cwd, environment)
        for path, content in _files(folder)
        if is_utf16(content)
        and declared_name(_with_lf(content.decode(json.detect_encoding(content), "replace")))
        == agent_type
    )
    return next(found, None)


def declared_name(definition: str) -> str | None:
    """Return the name in a definition's front matter."""
    name = front_matter.split(definition)[0].get("name")
    return name if name and isinstance(name, str) else None


def _folders(cwd: Path, environment: Mapping[str, str]) -> list[Path]:
    projects = (folder / ".claude" for folder in project_folders(cwd, environment))
    return [folder / "agents" for folder in (*projects, claude_home(environment))]


def _definitions(folder: Path) -> Iterator[tuple[Path, str]]:
    return ((path, _with_lf(data.decode(errors="replace"))) for path, data in _files(folder))


def _files(folder: Path) -> Iterator[tuple[Path, bytes]]:
    for path in sorted(folder.rglob("*.md")):
        with suppress(OSError):
            yield path, read_file(path, DEFINITION_BYTES)


def _with_lf(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _in_plugin(plugin: str, name: str, cwd: Path, environment: Mapping[str, str]) -> str | None:
    for root in (root for each, root in installed_plugins(cwd, environment) if each == plugin):
        for path, text in _definitions(root / "agents"):
            subfolders = path.relative_to(root / "agents").parts[:-1]
            if ":".join((*subfolders, declared_name(text) or path.stem)) == name:
                return text
    return None
