"""Keeps a run's script as a saved workflow. It never overwrites."""

import re
from pathlib import Path

from msgspec import Struct

from flowtape._recorder.context import Context
from flowtape._recorder.errors import InputError
from flowtape._recorder.project import claude_home, how_to_trust, project_of
from flowtape._recorder.script.saved import Saved
from flowtape._recorder.script.source import Script, recorded_script, renamed, suffix_of
from flowtape._recorder.text import file_word
from flowtape._recorder.values import well_formed
from flowtape.operations import lookup
from flowtape.operations.new_files import create

_NAME = re.compile(r"\w[\w.-]*")
_NAME_BYTES = 200


class SavedScript(Struct, frozen=True, kw_only=True):
    run_id: str
    name: str
    path: str
    # What may keep it from running by that name as it ran before.
    notes: list[str]


def save(
    context: Context,
    reference: lookup.Reference,
    *,
    name: str | None,
    user: bool,
    attempt: int | None,
    trust: bool,
) -> SavedScript:
    recording = lookup.open_run(context, reference)
    run = recording.run
    run.require_original("saved")
    chosen = run.attempt(attempt)
    if not run.sources[chosen.started.script.source]:
        raise InputError(f"Run {run.id} was recorded without its script, so there is none to save.")
    # Once it is saved, it runs by name like the user's own.
    lookup.require_trusted_script(context, recording, trust)
    script = recorded_script(chosen.started.script, run.sources)
    is_chosen, name = name is not None, _name(script, name)
    folder = _folder(context, user)
    saved = lookup.saved_workflows(context)
    for other in saved.named(name):
        # A name that came with a recording must not put a stranger's script in a known one's place.
        hides = other.origin != "project" and other.script.text != script.text
        if (hides and not is_chosen) or Path(other.script.ref.path).parent == folder:
            raise InputError(
                f"The name {name} belongs to {other.script.ref.path}. Choose another with --name."
            )
    path = folder / f"{name}{suffix_of(script.ref)}"
    _write(path, renamed(script, name))
    notes = []
    first = next(saved.named(name), None)
    if first and (note := _obstacle(context, first, path)):
        notes.append(note)
    if chosen.children:
        children = ", ".join(dict.fromkeys(each.name for each in chosen.children.values()))
        notes.append(f"Its child workflows ({children}) are not saved with it.")
    return SavedScript(run_id=run.id, name=name, path=well_formed(str(path)), notes=notes)


def _name(script: Script, given: str | None) -> str:
    name = script.ref.name if given is None else given
    if _NAME.fullmatch(name) and len(name.encode()) <= _NAME_BYTES and lookup.is_name(name):
        return name
    if given is None and (word := file_word(name)):
        return word
    raise InputError(
        f"{name[:100]!r} will not do as a workflow's name. Give --name one of letters, digits,"
        " `-`, `_` and `.`, without a file's suffix."
    )


def _folder(context: Context, user: bool) -> Path:
    if user:
        return context.path(claude_home(context.environment)) / "workflows"
    project = project_of(context.cwd, context.environment)
    folder = project / ".claude/workflows"
    if not folder.resolve().is_relative_to(project.resolve()):
        raise InputError(f"{folder} is a link out of the project. Remove that, or use --user.")
    return folder


def _write(path: Path, text: str) -> None:
    try:
        create(path, text)
    except OSError as error:
        if isinstance(error, FileExistsError) and path.parent.is_dir():
            raise InputError(f"{path} exists already. Choose another name with --name.") from None
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


def _obstacle(context: Context, first: Saved, path: Path) -> str | None:
    trust = how_to_trust(context.cwd, context.environment)
    if first.script.ref.path != well_formed(str(path)):
        hint = "" if first.origin == "project" else f" {trust}"
        return f"Here, the name still runs {first.script.ref.path}.{hint}"
    return f"Python runs by name only in a trusted project. {trust}" if first.needs_trust else None
