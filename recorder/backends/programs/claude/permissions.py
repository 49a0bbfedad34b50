"""What a Claude Code agent may do, as command-line flags.

Without a permission mode, only flowtape grants anything: the user's and the project's allow rules
and hooks are set aside, because either can approve a write. Their deny rules still hold.
"""

import re
from collections.abc import Mapping
from pathlib import Path

import orjson

from flowtape._recorder.backends.contract import Task
from flowtape._recorder.backends.messages import READ_ONLY_TOOLS
from flowtape._recorder.backends.programs.claude.settings_files import (
    project_settings,
    user_settings,
)
from flowtape._recorder.errors import InputError
from flowtape._recorder.permissions import Mode, mode_of
from flowtape._recorder.settings import Settings

# The client's name for each mode. It has none that is read-only: `flags` builds that from a policy.
_MODES = {
    Mode.READ_ONLY: None,
    Mode.USER_RULES: "dontAsk",
    Mode.EDIT: "acceptEdits",
    Mode.AUTO: "auto",
    Mode.EVERYTHING: "bypassPermissions",
}
# These need no permission, yet start work or wait for people outside the call's record.
_WITHHELD = (
    *("Agent", "Workflow", "SendMessage", "AskUserQuestion", "EnterPlanMode", "EnterWorktree"),
    *("CronCreate", "CronDelete", "ScheduleWakeup", "RemoteTrigger"),
    # These are of no use to an agent, and every request would pay for their descriptions.
    *("ListAgents", "ReportFindings", "CronList", "ExitWorktree"),
)
# The client offers these only when they are named. Unlike a command, each says what it looks at.
_SEARCHES = ("Grep", "Glob")
# These run commands too, which a clamp on Bash would not see.
_OTHER_SHELLS = ("Monitor", "PowerShell", "REPL")
_RULE = re.compile(r"[A-Za-z][\w.*-]*(\(.*\))?", re.DOTALL)


class Permissions:
    """The grants of one attempt, or of its `readOnly` calls."""

    def __init__(self, settings: Settings, environment: Mapping[str, str]) -> None:
        mode = mode_of(settings, set(_MODES))
        for rule in settings.allow_tools:
            if not _RULE.fullmatch(rule):
                raise InputError(f"--allow-tools {rule!r} is not a rule like Edit or Bash(git *).")
        self._mode, self._allowed = _MODES[mode], settings.allow_tools
        self._environment = environment
        self.grants_writes = bool(self._mode) or any(
            rule.partition("(")[0] not in READ_ONLY_TOOLS for rule in self._allowed
        )
        # Then the client runs only the commands that it has found to be read-only.
        self.shell_only_reads = not self._mode and not any(
            rule.startswith(("Bash", "Edit", "Write")) for rule in self._allowed
        )

    def flags(self, task: Task) -> list[str]:
        flags = [f"--permission-mode={self._mode or 'dontAsk'}"]
        withheld = (*_WITHHELD, *(() if task.bash_command_clamp is None else _OTHER_SHELLS))
        flags += [f"--disallowedTools={rule}" for rule in (*withheld, *task.disallowed_tools)]
        flags += [f"--allowedTools={tool}" for tool in _SEARCHES]
        if task.rejections:
            flags += ["--tools", ""]
        if task.rejections or not (self._mode or any("mcp__" in rule for rule in self._allowed)):
            flags.append("--strict-mcp-config")
        if self._mode:
            return flags + [f"--allowedTools={rule}" for rule in self._allowed]
        files = project_settings(Path(task.cwd), self._environment)
        files.append(user_settings(self._environment))
        denied = [*(rule for file in files for rule in file.restrictions()), *task.disallowed_tools]
        policy = {
            "allowManagedPermissionRulesOnly": True,
            "allowManagedHooksOnly": True,
            "sandbox": {"autoAllowBashIfSandboxed": False},
            "permissions": {"allow": self._allowed, "deny": denied},
        }
        return [*flags, "--managed-settings", orjson.dumps(policy).decode()]
