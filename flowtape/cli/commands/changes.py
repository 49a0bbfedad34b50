import re
import sys

import click

from flowtape._recorder.context import Context
from flowtape.cli.options import attempt_option, complete_call, json_option, run_argument
from flowtape.cli.text.terminal import inline, say, show, show_json, table
from flowtape.operations.edits.changes import Changes, changes

_BINARY = re.compile(r"^GIT binary patch\n.*?(?=^diff --git |\Z)", re.MULTILINE | re.DOTALL)


@click.command("changes")
@run_argument
@click.argument("call", required=False, shell_complete=complete_call)
@click.option("--stat", is_flag=True, help="List the files, and the calls that changed them.")
@attempt_option
@json_option
@click.pass_obj
def command(
    context: Context, run: str, call: str | None, stat: bool, attempt: int | None, as_json: bool
) -> None:
    """Print what a run's agents changed, or one call, as a patch that `git apply` takes.

    \b
      flowtape changes last --stat
      flowtape changes last 3 > fix.patch
    """
    found = changes(context, run, call, attempt)
    if as_json:
        show_json({"files": found.files})
    elif not found.files:
        say("No file was changed.")
    elif stat:
        show(_stat(found))
    elif not sys.stdout.isatty():
        sys.stdout.buffer.write(found.patch)
        sys.stdout.buffer.flush()
    elif found.patch:
        text = found.patch.decode(errors="backslashreplace")
        show(_BINARY.sub("Binary file\n", text).removesuffix("\n"))
    for warning in found.warnings:
        say(f"note: {inline(warning)}")


def _stat(found: Changes) -> str:
    def lines(path: str) -> str:
        if path not in found.lines:
            return "unknown"
        return "+{:,} -{:,}".format(*counts) if (counts := found.lines[path]) else "binary"

    rows = (
        (file.status, file.path, lines(file.path), ", ".join(map(str, file.calls)))
        for file in found.files
    )
    return table(("STATUS", "FILE", "LINES", "CALLS"), rows)
