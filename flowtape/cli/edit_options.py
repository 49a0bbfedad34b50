"""What `apply` and `undo` share: their options, and how they report."""

import sys
from typing import Any

import click

from flowtape._recorder.context import Context
from flowtape._recorder.text import count
from flowtape.cli.options import (
    attempt_option,
    combined,
    complete_call,
    json_option,
    run_argument,
    trust_files_option,
)
from flowtape.cli.text.next_step import command
from flowtape.cli.text.terminal import indented, inline, say, show, show_json
from flowtape.operations.edits.apply import Action, EditConflict, apply

edit_options = combined(
    run_argument,
    click.argument("calls", metavar="[CALL]...", nargs=-1, shell_complete=complete_call),
    attempt_option,
    click.option("--skip-unkept", is_flag=True, help="Leave out files whose content was not kept."),
    trust_files_option,
    json_option,
)


def apply_and_report(
    context: Context, action: Action, run: str, calls: tuple[str, ...], as_json: bool, **how: Any
) -> None:
    try:
        applied = apply(context, action, run, calls, **how)
    except EditConflict as conflict:
        say(indented(f"Error: {conflict}"))
        if as_json:
            found = conflict.conflicts.items()
            show_json({"conflicts": [{"path": path, "reason": why} for path, why in found]})
        sys.exit(1)
    if as_json:
        show_json(applied)
    for file in [] if as_json else applied.files:
        merged = " (merged with other changes)" * (file.path in applied.merged)
        show(f"{file.status:<8} {inline(file.path)}{merged}")
    for warning in applied.warnings:
        say(f"note: {inline(warning)}")
    if applied.files:
        done, opposite = (
            ("Put edits into", "undo") if action == "apply" else ("Took edits out of", "apply")
        )
        files = count(len(applied.files), "file")
        back = inline(command(opposite, *_same_edits(run, calls, how)))
        say(f"{done} {files} in {inline(applied.folder)}. `{back}` takes that back.")
    else:
        say(f"Nothing to {action} in {inline(applied.folder)}.")


def _same_edits(run: str, calls: tuple[str, ...], how: dict[str, Any]) -> list[str]:
    """Return the arguments that choose these edits again. With fewer, others would be written."""
    flags = ["--attempt", str(how["attempt"])] if how["attempt"] else []
    flags += ["--skip-unkept"] * how["skip_unkept"] + ["--trust"] * how["trust"]
    if any(word.startswith("-") for word in (run, *calls)):
        return [*flags, "--", run, *calls]
    return [run, *calls, *flags]
