"""What agents may do: the permission modes, their names and their order. And what `exec` may run.

Claude Code's names and Codex's both work with either backend, so that one run can use the two.
"""

import shlex
from enum import IntEnum

from flowtape._recorder.errors import InputError
from flowtape._recorder.settings import Settings

# The kind of pause for a command that no rule allows.
NOT_ALLOWED = "allow_exec"


class Mode(IntEnum):
    """From the narrowest to the widest."""

    READ_ONLY = 0
    # What the user's own allow rules grant, and nothing that would have to be asked for.
    USER_RULES = 1
    EDIT = 2
    # A classifier judges each action. Only Claude Code has one.
    AUTO = 3
    EVERYTHING = 4


MODES = {
    **dict.fromkeys(("read-only", "plan"), Mode.READ_ONLY),
    **dict.fromkeys(("default", "manual", "dontAsk"), Mode.USER_RULES),
    **dict.fromkeys(("acceptEdits", "workspace-write"), Mode.EDIT),
    "auto": Mode.AUTO,
    **dict.fromkeys(("bypassPermissions", "danger-full-access"), Mode.EVERYTHING),
}


def mode_of(settings: Settings, supported: set[Mode]) -> Mode:
    """Return the mode that the settings name, if a backend supports it."""
    name = settings.permission_mode or "read-only"
    names = [each for each, mode in MODES.items() if mode in supported]
    if name not in names:
        raise InputError(f"--permission-mode {name!r} is not one of {', '.join(names)}.")
    return MODES[name]


def grants_more(now: Settings, before: Settings) -> bool:
    """Return whether an agent may do something under these settings that it could not before."""
    new, old = (each.permission_mode or "read-only" for each in (now, before))
    if new in MODES and old in MODES:
        is_wider = MODES[new] > MODES[old]
    else:
        # The `command` backend passes any word on to its program, and only that knows the order.
        is_wider = new != old and MODES.get(new) is not Mode.READ_ONLY
    return is_wider or not set(now.allow_tools) <= set(before.allow_tools)


def may_execute(words: list[str], settings: Settings) -> bool:
    """Return whether a rule has these words. A last, unquoted `*` stands for any further ones."""
    for rule in settings.allow_exec:
        allowed = shlex.split(rule)
        is_open = allowed[-1:] == ["*"] and rule.split()[-1] == "*"
        if words[: len(allowed) - 1] == allowed[:-1] if is_open else words == allowed:
            return True
    return False


def rule_for(command: str) -> str:
    """Return the rule that allows this command and no other."""
    is_literal = command.isprintable() and command.split()[-1] != "*"
    return command if is_literal else shlex.join(shlex.split(command))
