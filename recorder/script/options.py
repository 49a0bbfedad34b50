"""The form of the agent() options that restrict a call. One that is malformed never runs."""

import json
import re
import shlex
from collections.abc import Mapping
from typing import Any

from flowtape._recorder.settings import EXEC

_WORDS = r"\S(?:.*\S)?"
# Each option's example, and what an entry must look like.
LISTS = {
    "bashCommandClamp": ("rules, such as ['Bash(git diff:*)']", rf"Bash\({_WORDS}\)"),
    "disallowedTools": ("tool names or rules, such as ['Bash', 'Write']", _WORDS),
    "inputs": ("globs, such as ['src/*.py']", _WORDS),
}
_OPERATORS = frozenset({"&&", "||", "|", ">", ">>", "<", "&", "2>&1"})
_QUOTED = re.compile(r""""(?:\\.|[^"\\])*"|'[^']*'|\\.""", re.DOTALL)
SWITCHES = ("readOnly", "changes")
# What shapes or restricts an agent, and could do neither to a command.
NOT_FOR_COMMANDS = ("schema", "agentType", "disallowedTools", "bashCommandClamp", "readOnly")


def malformed(options: Mapping[str, Any]) -> str | None:
    """Return what is wrong with a call's options, which have their JavaScript names."""
    for name, (example, form) in LISTS.items():
        entries = options.get(name, [])
        if name == "disallowedTools" and isinstance(entries, str):
            entries = [entries]
        wanted = f"The option {name} must be a list of {example}"
        if not isinstance(entries, list | tuple):
            return f"{wanted}, and is {_quoted(entries)}."
        for entry in entries:
            if not (isinstance(entry, str) and re.fullmatch(form, entry, re.DOTALL)):
                return f"{wanted}, and holds {_quoted(entry)}."
    for name in SWITCHES:
        if not isinstance(options.get(name, False), bool):
            return f"The option {name} must be true or false, and is {_quoted(options[name])}."
    return _unfit_for_command(options) if options.get("backend") == EXEC else None


def malformed_call(command: Any, options: Mapping[str, Any]) -> str | None:
    """Return what is wrong with an `exec` call as it is written. A computed command is no text."""
    if problem := _unfit_for_command({k: v for k, v in options.items() if v is not None}):
        return problem
    if not isinstance(command, str):
        return None
    return malformed_command(command) or shell_syntax(command)


def shell_syntax(command: str) -> str | None:
    """Return a warning if a command's author seems to count on a shell."""
    words = _QUOTED.sub("_", command).split()
    found = (
        f"No shell reads a command, so `{word}` is an argument. Make one call for each program."
        for word in words
        if word in _OPERATORS
    )
    return next(found, None)


def _unfit_for_command(options: Mapping[str, Any]) -> str | None:
    unfit = (name for name in NOT_FOR_COMMANDS if options.get(name, False) is not False)
    return next(
        (f"A command cannot honour the option {name}. Take it out." for name in unfit), None
    )


def malformed_command(command: str) -> str | None:
    """Return why an `exec` call's prompt is no command."""
    try:
        words = shlex.split(command)
    except ValueError as error:
        return f"The command cannot be split into words: {str(error).lower()}."
    if "\0" in command:
        return "The command holds a NUL character, which no program can be given."
    return None if words and words[0] else "The command names no program."


def _quoted(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)[:100]
