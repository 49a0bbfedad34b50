"""Finds the script that workflow() asks for, as it is on the disk now.

Scripts tell a missing child from a failed one by the error's words, so those are Claude Code's.
"""

import os

from flowtape._recorder.errors import ScriptError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.script.saved import SavedWorkflows
from flowtape._recorder.script.source import InvalidScript, Script, read_script
from flowtape._recorder.values import well_formed


class MissingChild(ScriptError):
    """No file has that path, or no saved workflow that name."""


def find_child(asked: ev.ChildAsked, saved: SavedWorkflows, language: ev.Language) -> Script:
    """A path is relative to the folder of `saved`. `language` is the parent's."""
    if asked.name is not None:
        script = _by_name(asked.name, saved)
    # Not a pipe or a device, which could block.
    elif os.path.isfile(path := saved.cwd / (asked.path or "")):
        script = read_script(path)
    else:
        raise MissingChild(
            f"workflow({{scriptPath: '{asked.path}'}}): Workflow script file not found:"
            f" {asked.path}"
        )
    if script.ref.language != language:
        raise ScriptError(f"{script.ref.path} is not in {language}, as its parent is.")
    return script


def failure_of(asked: ev.ChildAsked, error: ScriptError) -> ev.Failure:
    # Without the quoted source line: through that, a script could read any file.
    message = (
        f"{asked.path}: {error.failure.message}" if isinstance(error, InvalidScript) else error
    )
    return ev.Failure(kind="child", message=well_formed(str(message)))


def _by_name(name: str, saved: SavedWorkflows) -> Script:
    if script := saved.script(name):
        return script
    found = list(saved)
    names = sorted({each.name for each in found if not isinstance(each, ScriptError)})
    message = f"workflow('{name}'): no workflow with that name. Available: "
    message += ", ".join(names) or "(none)"
    if unreadable := sum(isinstance(each, ScriptError) for each in found):
        message += f". {unreadable} could not be read; `flowtape workflows` says why."
    raise MissingChild(message)
