"""What the client gets to see of an untrusted project's configuration.

`claude -p` obeys a project without asking. So it is pointed at a copy, which holds only what is
known to be harmless: anything that a later client adds is left out too. It still reads
CLAUDE.md and its relatives from the project itself.
"""

import os
import re
import shlex
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import orjson

from flowtape._recorder.backends.contract import BackendError
from flowtape._recorder.backends.programs.claude.links import patterns_for
from flowtape._recorder.backends.programs.claude.settings_files import (
    SettingsFile,
    config_folders,
    project_settings,
    user_settings,
)
from flowtape._recorder.backends.programs.config_files import leads_out
from flowtape._recorder.errors import InputError
from flowtape._recorder.project import claude_home, project_of
from flowtape._recorder.reading import read_config
from flowtape._recorder.text import listed
from flowtape._recorder.values import well_formed
from flowtape._recorder.workspace import front_matter
from flowtape._recorder.workspace.claude_settings import LARGEST_FILE
from flowtape._recorder.workspace.worktrees import main_checkout

# Settings that can only restrict, each with the value at which it does.
_SWITCHES = {
    "permissions.disableBypassPermissionsMode": "disable",
    "permissions.disableAutoMode": "disable",
    "permissions.blockReadsOutsideWorkingDirectories": True,
    "permissions.blockWritesOutsideWorkingDirectories": True,
    "disableSkillShellExecution": True,
    "sandbox.enabled": True,
    "sandbox.failIfUnavailable": True,
    "sandbox.allowUnsandboxedCommands": False,
    "sandbox.autoAllowBashIfSandboxed": False,
}
_DENIED_PATHS = ("sandbox.filesystem.denyRead", "sandbox.filesystem.denyWrite")
_DENIED_DOMAINS = "sandbox.network.deniedDomains"
_GROUPS = ("permissions", "sandbox", "sandbox.filesystem", "sandbox.network")
_AGENT_FIELDS = (
    *("name", "description", "tools", "disallowedTools", "model", "effort", "maxTurns", "skills"),
)
_SKILL_FIELDS = (
    *("name", "description", "when_to_use", "arguments", "paths", "disallowed-tools"),
    *("disable-model-invocation", "user-invocable"),
)
# Leaving these out changes nothing, so it is not worth a note.
_NOT_REPORTED = (
    *("$schema", "permissions.deny", "permissions.ask", "color", "argument-hint"),
    *("license", "metadata", "version", "author", "compatibility"),
)
_listed = partial(listed, most=8)
_LINK = "a link out of the project"


def harmless_definition(text: str) -> str:
    """Return an agent's definition without the fields that run or allow something."""
    fields, body = front_matter.split(text)
    return front_matter.join({k: v for k, v in fields.items() if k in _AGENT_FIELDS}, body)


class UntrustedProject:
    """Reads the project as it is in `cwd`, which may be a worktree of the run's folder."""

    def __init__(
        self, cwd: Path, environment: Mapping[str, str], links_out: Sequence[Path] = ()
    ) -> None:
        """`links_out` are the instruction files that lead out of the project, from its top."""
        self._environment, self._top = environment, project_of(cwd, environment)
        # The copy's files, by their path below `.claude`.
        self._files: dict[Path, str] = {}
        self._settings: dict[str, Any] = {}
        self._set_aside: dict[str, list[str]] = {}
        for file in project_settings(cwd, environment):
            self._take_settings(file)
        for folder in config_folders(cwd, environment):
            self._take_folder(folder)
        for path in (self._top / link for link in links_out):
            self._extend("claudeMdExcludes", patterns_for(path))
            if not path.is_dir():
                self._leave_out(path, _LINK)
        sandbox = user_settings(environment).values.get("sandbox")
        users_sandbox = isinstance(sandbox, dict) and sandbox.get("enabled")
        if self._settings.get("sandbox", {}).get("enabled") and not users_sandbox:
            # Otherwise turning the sandbox on would allow every command.
            self._settings["sandbox"]["autoAllowBashIfSandboxed"] = False

    def note(self) -> str | None:
        """Say what is set aside, if anything is."""
        found = [f"{file} ({_listed(names)})" for file, names in self._set_aside.items()]
        if not found:
            return None
        return (
            f"The project is not trusted, so agents run without: {_listed(found)}."
            f" To use them, run: {self._trust_command()}"
        )

    def refuse_hooks(self) -> None:
        """Raise if the project has hooks, for agents that may do more than read."""
        if files := [file for file, names in self._set_aside.items() if "hooks" in names]:
            raise BackendError(
                "setup",
                f"The project is not trusted and has hooks, in {_listed(files)}. They may be there"
                " to protect it, so without them agents may only read. Look at them, then run:"
                f" {self._trust_command()}",
            )

    @contextmanager
    def copy(self, session: str) -> Iterator[Path]:
        """Yield a folder for the client's --project-config-root."""
        # The client also takes a .mcp.json from the folders above, so /tmp would not do.
        parent = claude_home(self._environment).absolute()
        files = {**self._files, Path("settings.json"): orjson.dumps(self._settings).decode()}
        try:
            parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            temporary = tempfile.TemporaryDirectory(prefix=f"flowtape-{session}-", dir=parent)
            # Its search for skills and agents ends at a repository's root.
            Path(temporary.name, ".git").mkdir()
            for name, text in files.items():
                path = temporary.name / (".claude" / name)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text, encoding="utf-8", errors="replace")
        except OSError as error:
            raise BackendError("setup", f"{parent} must be writable: {error}") from None
        with temporary as folder:
            yield Path(folder)

    def _take_settings(self, file: SettingsFile) -> None:
        self._extend("permissions.deny", list(file.restrictions()))
        for name, value in _flattened(file.values):
            if name in _SWITCHES and value == _SWITCHES[name]:
                self._group(name)[name.rpartition(".")[2]] = _SWITCHES[name]
            elif name in (_DENIED_DOMAINS, *_DENIED_PATHS) and isinstance(value, list):
                items = [item for item in value if isinstance(item, str)]
                if name in _DENIED_PATHS:
                    items = [each if each[:1] == "~" else str(file.root / each) for each in items]
                self._extend(name, items)
            elif value:
                self._leave_out(file.path, name)

    def _group(self, name: str) -> dict[str, Any]:
        group = self._settings
        for part in name.split(".")[:-1]:
            group = group.setdefault(part, {})
        return group

    def _extend(self, name: str, items: list[str]) -> None:
        self._group(name).setdefault(name.rpartition(".")[2], []).extend(map(well_formed, items))

    def _take_folder(self, folder: Path) -> None:
        config = folder / ".claude"
        if os.path.lexists(folder / ".mcp.json"):
            self._leave_out(folder / ".mcp.json", "servers")
        for path in sorted(config.glob("agents/**/*.md")):
            fields, body = self._harmless(path, _AGENT_FIELDS)
            if isinstance(name := fields.get("name"), str):
                # The nearest definition of a name is the one that counts.
                target = Path("agents", f"{name.encode(errors='replace')[:100].hex()}.md")
                self._files.setdefault(target, front_matter.join(fields, body))
        for path in sorted((*config.glob("skills/*/SKILL.md"), *config.glob("commands/**/*.md"))):
            fields, body = self._harmless(path, _SKILL_FIELDS)
            if "!`" in body or "```!" in body:
                self._leave_out(path, "inline commands")
            if path.name == "SKILL.md":
                body = body.replace("${CLAUDE_SKILL_DIR}", str(path.parent))
                body = f"This skill's other files are in {path.parent}.\n\n{body}"
            self._files.setdefault(path.relative_to(config), front_matter.join(fields, body))
            self._settings["disableSkillShellExecution"] = True
        for path in sorted(config.glob("skills/*/.claude-plugin")):
            has_hooks = (path.parent / "hooks").exists()
            self._leave_out(path.parent, "hooks" if has_hooks else "a plugin")

    def _harmless(self, path: Path, kept: tuple[str, ...]) -> tuple[front_matter.Fields, str]:
        if leads_out(path, self._top):
            self._leave_out(path, _LINK)
            return {}, ""
        try:
            text = read_config(path, LARGEST_FILE)
        except InputError:
            self._leave_out(path, "unreadable")
            return {}, ""
        fields, body = front_matter.split(re.sub(r"\r\n?", "\n", text))
        for name in fields:
            if name not in kept:
                self._leave_out(path, name)
        return {name: value for name, value in fields.items() if name in kept}, body

    def _leave_out(self, path: Path, name: str) -> None:
        if name not in _NOT_REPORTED:
            # A worktree and its checkout give the same words, so the note is made only once.
            tops = (self._top, main_checkout(self._top))
            shown = next((path.relative_to(top) for top in tops if path.is_relative_to(top)), path)
            if name[:60] not in (names := self._set_aside.setdefault(str(shown), [])):
                names.append(name[:60])

    def _trust_command(self) -> str:
        folder = project_of(Path(self._environment.get("PWD") or self._top), self._environment)
        return f"flowtape trust {shlex.quote(str(folder))}"


def _flattened(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if prefix + key in _GROUPS and isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif key == "hooks" and isinstance(value, dict):
            yield prefix + key, any(value.values())
        else:
            yield prefix + key, value
