"""Decides what a try's agent may do when it asks. What is not understood is denied."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from flowtape._recorder.backends.contract import BackendError, Task
from flowtape._recorder.backends.messages import EDIT_TOOLS
from flowtape._recorder.backends.programs.acp.tools import EDITING, READING, ToolCall
from flowtape._recorder.backends.programs.claude.clamp import objection
from flowtape._recorder.errors import InputError
from flowtape._recorder.permissions import Mode, mode_of
from flowtape._recorder.settings import Settings
from flowtape._recorder.workspace.shell import analyse

_WEB_NAMES = frozenset(("WebFetch", "WebSearch"))
_NAMES = EDIT_TOOLS | _WEB_NAMES | {"Bash"}
_SHELL_RULE = re.compile(r"Bash\(.+\)", re.DOTALL)
# An agent that could edit these could have anything run, by git or by the next agent.
_PROTECTED = frozenset(
    (
        *(".git", ".gemini", ".opencode", "opencode.json", "opencode.jsonc", ".claude", ".codex"),
        *(".mcp.json", "flowtape.toml"),
    )
)


@dataclass(frozen=True)
class Grants:
    mode: Mode
    rules: frozenset[str]
    # The names of tools that are denied in any mode.
    forbidden: frozenset[str] = frozenset()

    @classmethod
    def of_run(cls, settings: Settings) -> "Grants":
        for rule in settings.allow_tools:
            if rule not in _NAMES and not _SHELL_RULE.fullmatch(rule):
                raise InputError(
                    f"--allow-tools {rule!r} cannot be kept with an ACP agent. It takes Bash,"
                    " Bash(COMMAND *), Edit, Write, WebFetch and WebSearch."
                )
        return cls(mode_of(settings, set(Mode) - {Mode.AUTO}), _named(settings.allow_tools))

    def of_task(self, task: Task) -> "Grants":
        if unknown := sorted(set(task.disallowed_tools) - _NAMES):
            raise BackendError(
                "setup",
                f"disallowedTools has {unknown[0]!r}, and with an ACP agent it takes only Bash,"
                " Edit, Write, WebFetch and WebSearch. Drop it, or use --backend claude.",
            )
        forbidden = _named(task.disallowed_tools)
        if task.rejections:
            return Grants(Mode.READ_ONLY, frozenset(), _NAMES)
        if task.read_only:
            return Grants(Mode.READ_ONLY, self.rules & _WEB_NAMES, forbidden)
        return Grants(self.mode, self.rules, forbidden)

    @property
    def only_reads(self) -> bool:
        return self.mode < Mode.EDIT and self.rules <= _WEB_NAMES

    @property
    def everything(self) -> bool:
        return self.mode is Mode.EVERYTHING

    @property
    def edits(self) -> bool:
        return "Edit" not in self.forbidden and (self.mode >= Mode.EDIT or "Edit" in self.rules)

    def allow(self, tool: ToolCall) -> bool:
        if tool.name in self.forbidden:
            return False
        if self.everything:
            return True
        if tool.kind in EDITING:
            inside = _inside(tool)
            parts = {part.lower() for path in inside or () for part in path.parts}
            return self.edits and bool(inside) and not parts & _PROTECTED
        if tool.kind in READING:
            return _inside(tool) is not None
        if tool.kind == "think" or tool.name in self.rules:
            return True
        if tool.command is None:
            return False
        shell_rules = [rule for rule in self.rules if _SHELL_RULE.fullmatch(rule)]
        return not (analyse(tool.command, None).writes and objection(tool.command, shell_rules))


def _named(rules: tuple[str, ...]) -> frozenset[str]:
    """The protocol does not tell one edit tool from another."""
    return frozenset("Edit" if rule in EDIT_TOOLS else rule for rule in rules)


def _inside(tool: ToolCall) -> list[Path] | None:
    """Return where a tool's paths lead in its folder, or None if any leads out of it."""
    folder = os.path.realpath(tool.cwd)
    # An agent may drop a `..` before it follows the links, or after.
    paths = (*tool.paths, *map(os.path.normpath, tool.paths))
    try:
        return [Path(os.path.realpath(path)).relative_to(folder) for path in paths]
    except ValueError:
        return None
