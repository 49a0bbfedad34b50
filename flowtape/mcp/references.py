"""What a model may name: a stored run of its own project, and a script in JavaScript.

The server is outside the client's sandbox and deny rules, so it reads no other file for a model.
"""

import os
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from flowtape._recorder.context import Context
from flowtape._recorder.engine.delegation import refuse_python
from flowtape._recorder.errors import InputError, JournalError, ScriptError
from flowtape._recorder.journal.storage import files
from flowtape._recorder.project import same_project
from flowtape._recorder.reading import object_in
from flowtape._recorder.script.source import SUFFIXES
from flowtape._recorder.values import well_formed
from flowtape.mcp.policy import HOW_TO_READ_ALL, reads_all_projects
from flowtape.operations import lookup


def run_folder(context: Context, run: str) -> Path:
    if os.sep in run:
        raise InputError(
            "A run is named by its id, or `last`, and not by a path. `list` has the ids. The user"
            " can bring another run into the store with `flowtape import`."
        )
    folder = context.store.find(run, context.cwd, context.environment)
    is_here = same_project(context.cwd, context.environment)
    if not (is_here(_made_in(context, folder)) or reads_all_projects(context)):
        raise InputError(f"That run belongs to another project. {HOW_TO_READ_ALL}")
    return folder


def _made_in(context: Context, folder: Path) -> str | None:
    with suppress(JournalError):
        return context.store.overview(folder.name).cwd
    # `audit` is for damaged runs too, and their run.json still names the folder.
    cwd = object_in(folder / files.SUMMARY).get("cwd")
    return cwd if isinstance(cwd, str) else None


def script_file(context: Context, script: str, *, trusted: bool) -> Path:
    """Return the file for a script's text, its path or a saved workflow's name."""
    if "\n" in script.strip() or "export const meta" in script:
        return _saved_text(context, script)
    if "\0" in (script := script.strip()) or not script:
        raise ScriptError("`script` must be a script's text, a file's path or a workflow's name.")
    if not lookup.is_name(script):
        return javascript_file(context.path(script))
    saved = lookup.saved_workflows(context, {"trust_project": trusted})
    if not (found := next(saved.named(script), None)):
        raise ScriptError(saved.missing(script))
    refuse_python(found.script.ref)
    return Path(found.script.ref.path)


def javascript_file(path: Path) -> Path:
    """An error quotes a line of the script, which must not show what another file holds."""
    languages = {SUFFIXES.get(Path(each).suffix.lower()) for each in (path, os.path.realpath(path))}
    if languages != {"javascript"}:
        raise ScriptError(
            f"{path} is not a .js or .mjs file. Only the user may run another, such as Python,"
            " which can do anything that they can."
        )
    if not os.path.isfile(path):
        raise ScriptError(f"There is no script file {path}.")
    return path


def _saved_text(context: Context, text: str) -> Path:
    """It is named by its content, so a resume finds the text that the run was given."""
    content = well_formed(text).encode()
    path = context.store.home / "mcp/scripts" / f"{sha256(content).hexdigest()[:16]}.js"
    files.make_folder(path.parent)
    files.replace(path, content)
    return path
