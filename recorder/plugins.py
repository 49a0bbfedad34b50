"""Finds the folders of Claude Code's installed plugins.

The listing is the client's own and undocumented, so an entry that makes no sense is passed over.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path

from flowtape._recorder.project import claude_home
from flowtape._recorder.reading import object_in

# The name of flowtape's own plugin, marketplace, MCP server and skill; and the plugin's id.
OWN_NAME = "flowtape"
OWN_ID = f"{OWN_NAME}@{OWN_NAME}"


def installed_plugins(cwd: Path, environment: Mapping[str, str]) -> Iterator[tuple[str, Path]]:
    """Yield each plugin's name and folder: this project's installations first, then the user's."""
    home = claude_home(environment)
    enabled = object_in(home / "settings.json", "enabledPlugins")
    listing = object_in(home / "plugins/installed_plugins.json", "plugins")
    entries = [
        (key, entry)
        for key, installed in listing.items()
        for entry in (installed if isinstance(installed, list) else [installed])
        if isinstance(entry, dict) and isinstance(entry.get("installPath"), str)
    ]
    for key, entry in sorted(entries, key=lambda each: "projectPath" not in each[1]):
        project = entry.get("projectPath")
        if cwd.is_relative_to(str(project)) if project else enabled.get(key) is not False:
            yield key.partition("@")[0], Path(entry["installPath"])
