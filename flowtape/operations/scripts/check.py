"""Finds mistakes in scripts without running them."""

import os
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from flowtape._recorder.check.check import check
from flowtape._recorder.check.diagnostics import Diagnostic
from flowtape._recorder.context import Context
from flowtape._recorder.errors import ScriptError
from flowtape._recorder.script.source import InvalidScript
from flowtape._recorder.values import well_formed
from flowtape.operations import lookup


class Unreadable(Struct, frozen=True):
    file: str
    message: str


class Checked(Struct, frozen=True):
    """It is `ok` if every script was read and no finding is an error."""

    ok: bool
    findings: list[Diagnostic]
    unreadable: list[Unreadable]


def check_scripts(context: Context, references: Iterable[lookup.Reference]) -> Checked:
    findings: list[Diagnostic] = []
    unreadable = []
    for reference in dict.fromkeys(references):
        try:
            findings += _check(context, reference)
        except ScriptError as error:
            unreadable.append(
                Unreadable(well_formed(os.fspath(reference)), well_formed(str(error)))
            )
    has_errors = any(each.severity == "error" for each in findings)
    return Checked(not (has_errors or unreadable), findings, unreadable)


def _check(context: Context, reference: lookup.Reference) -> list[Diagnostic]:
    try:
        findings = check(lookup.find_script(context, reference))
    except InvalidScript as refused:
        findings = check(refused)
    # A file is named as it was given, so that an editor can open it from the same folder.
    path, given = (well_formed(os.fspath(each)) for each in (context.path(reference), reference))
    return [replace(each, file=given) if each.file == path else each for each in findings]
