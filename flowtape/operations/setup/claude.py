"""Installs the plugin in Claude Code.

The client loads it from a copy, which outlasts a move of the package to another Python.
"""

import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import msgspec

from flowtape._recorder.context import Context
from flowtape._recorder.plugins import OWN_ID, OWN_NAME
from flowtape._recorder.project import claude_home
from flowtape._recorder.reading import object_in
from flowtape.operations.native import state
from flowtape.operations.setup import common
from flowtape.operations.setup.common import Commands, Setup
from flowtape.operations.telemetry import ENDPOINT_VARIABLES, config_table

PACKAGE = "@anthropic-ai/claude-code"
MANAGED = Path(
    "/Library/Application Support/ClaudeCode" if sys.platform == "darwin" else "/etc/claude-code"
)
MARKETPLACE = {
    "name": OWN_NAME,
    "description": "flowtape's plugin for Claude Code",
    "owner": {"name": OWN_NAME},
    "plugins": [{"name": OWN_NAME, "source": "./plugin"}],
}
# Mods are older, but were not asked about a workflow's agents.
OLDEST_WITH_CAPS = [2, 1, 292]
NO_CAPS = "max_cost and max_agents do not stop Claude Code's own runs, and a resume gets no notice"


def install(context: Context) -> Setup:
    claude, program = Commands(context, "claude", PACKAGE), common.own_program()
    # Read first: the plugin could keep no cap from a file that cannot be read.
    telemetry = config_table(context)
    home, changes = _home(context), []
    copy, settings = home / OWN_NAME, home / "settings.json"
    contents = {f"plugin/{name}": data for name, data in common.contents_of(common.PLUGIN).items()}
    contents[".claude-plugin/marketplace.json"] = msgspec.json.encode(MARKETPLACE)
    is_new = common.fill(copy, contents)
    if is_new:
        changes.append(f"wrote the plugin to {copy}")
    known = _marketplace(home)
    if known.get("path") != str(copy):
        claude.run("plugin", "marketplace", "add", str(copy))
        changes.append(f"added that folder as the marketplace {OWN_NAME}, in {settings}")
    elif is_new and _is_installed(home):
        # Older clients run a copy of their own, which they keep by version.
        claude.run("plugin", "update", OWN_ID)
    options = object_in(settings, "pluginConfigs", OWN_ID, "options")
    if not _is_installed(home) or options.get("program") != program:
        claude.run("plugin", "install", OWN_ID, "--scope", "user", "--config", f"program={program}")
        changes.append(f"installed the plugin {OWN_ID}, which runs {program}")
    if object_in(settings, "enabledPlugins").get(OWN_ID) is not True:
        claude.run("plugin", "enable", OWN_ID, "--scope", "user")
        changes.append(f"enabled the plugin {OWN_ID}")
    state.since(state.usual_folder(context))

    no_hooks = _why_no_hooks(settings)
    no_mods = no_hooks or _why_no_mods(claude)
    is_too_old = not no_mods and _is_too_old(claude)
    notes = []
    if no_hooks:
        notes.append(f"{no_hooks}, so runs are recorded only by `flowtape import`. {NO_CAPS}.")
    elif no_mods:
        notes.append(f"Caps do not work: {no_mods}. Runs are still recorded, but {NO_CAPS}.")
    elif is_too_old:
        notes.append(
            f"Caps do not work: they need Claude Code {'.'.join(map(str, OLDEST_WITH_CAPS))}"
            f" (upgrade it: npm install -g {PACKAGE}). Runs are still recorded."
        )
    if no_mods and any(map(context.environment.get, ENDPOINT_VARIABLES)) and not telemetry:
        notes.append(
            "Without mods, the plugin cannot see OTEL_* variables. To have runs exported, set"
            f" endpoint under [telemetry] in {context.user_config}."
        )
    return Setup(
        client="claude",
        installed=True,
        program=program,
        records=not no_hooks,
        caps=not (no_mods or is_too_old),
        changes=changes,
        notes=notes,
    )


def remove(context: Context) -> Setup:
    home, changes = _home(context), []
    if _is_installed(home):
        Commands(context, "claude", PACKAGE).run("plugin", "uninstall", OWN_ID, "--scope", "user")
        changes.append(f"uninstalled the plugin {OWN_ID}")
    if _marketplace(home):
        Commands(context, "claude", PACKAGE).run("plugin", "marketplace", "remove", OWN_NAME)
        changes.append(f"removed the marketplace {OWN_NAME}")
    if common.remove_folder(home / OWN_NAME):
        changes.append(f"removed {home / OWN_NAME}")
    return Setup(client="claude", installed=False, changes=changes)


def _home(context: Context) -> Path:
    return context.path(claude_home(context.environment))


def _marketplace(home: Path) -> dict[str, Any]:
    return object_in(home / "plugins/known_marketplaces.json", OWN_NAME, "source")


def _is_installed(home: Path) -> bool:
    entries = object_in(home / "plugins/installed_plugins.json", "plugins").get(OWN_ID) or ()
    return any(isinstance(each, dict) and each.get("scope") == "user" for each in entries)


def _managed_files() -> list[Path]:
    return [MANAGED / "managed-settings.json", *sorted(MANAGED.glob("managed-settings.d/*.json"))]


def _why_no_hooks(settings: Path) -> str | None:
    switches = [(settings, "disableAllHooks")]
    for path in _managed_files():
        switches += [(path, "disableAllHooks"), (path, "allowManagedHooksOnly")]
    found = (f"{path} sets {name}" for path, name in switches if object_in(path).get(name) is True)
    return next(found, None)


def _is_too_old(claude: Commands) -> bool:
    found = re.search(r"\d+\.\d+\.\d+", claude.attempt("--version").stdout)
    return found is not None and [int(each) for each in found[0].split(".")] < OLDEST_WITH_CAPS


def _why_no_mods(claude: Commands) -> str | None:
    guard = ("pluginConfigs", "cc-plugin-sec-default@builtin", "options")
    for path in _managed_files():
        if object_in(path, *guard).get("allowManagedModsOnly") is True:
            return f"{path} sets allowManagedModsOnly"
    # Asked to test a folder without a mod, the client first says whether it would load any.
    with tempfile.TemporaryDirectory(prefix="flowtape-") as empty:
        done = claude.attempt("plugin", "test", empty)
    said = done.stdout + done.stderr
    if "no hooks module to load" in said:
        return None
    if "turned off" in said:
        return f"Claude Code has mods turned off ({said.strip().splitlines()[0]})"
    return f"this Claude Code has no mods (upgrade it: npm install -g {PACKAGE})"
