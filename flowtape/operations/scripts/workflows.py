"""The workflows that can be run by name."""

from msgspec import Struct

from flowtape._recorder.context import Context
from flowtape._recorder.errors import ScriptError
from flowtape._recorder.values import well_formed
from flowtape.operations import lookup


class Listed(Struct):
    name: str
    origin: str
    description: str
    path: str
    # The file that `run NAME` takes instead of this one.
    shadowed_by: str | None
    # It is Python, and its project is not trusted.
    needs_trust: bool


class Workflows(Struct):
    workflows: list[Listed]
    unreadable: list[str]


def list_workflows(context: Context) -> Workflows:
    listed, unreadable = [], []
    first: dict[str, str] = {}
    for found in lookup.saved_workflows(context):
        if isinstance(found, ScriptError):
            unreadable.append(well_formed(str(found)).partition("\n")[0])
            continue
        name, ref = found.name, found.script.ref
        listed.append(
            Listed(
                name, found.origin, ref.description, ref.path, first.get(name), found.needs_trust
            )
        )
        first.setdefault(name, ref.path)
    return Workflows(listed, unreadable)
