import sys

import click

from flowtape._recorder.context import Context
from flowtape._recorder.text import count
from flowtape.cli.options import (
    attempt_option,
    complete_call,
    json_option,
    run_argument,
    trust_files_option,
)
from flowtape.cli.text.terminal import inline, say, show_json
from flowtape.operations.edits.checkout import checkout
from flowtape.operations.edits.recorded_edits import named


@click.command("checkout")
@run_argument
@click.argument("call", shell_complete=complete_call)
@click.argument("folder", metavar="DIR", type=click.Path())
@attempt_option
@trust_files_option
@json_option
@click.pass_obj
def command(
    context: Context,
    run: str,
    call: str,
    folder: str,
    attempt: int | None,
    trust: bool,
    as_json: bool,
) -> None:
    """Write the files as they were when a call ended into a new folder.

    It exits 1 if some could not be written. The others are there all the same.

    \b
      flowtape checkout last 3 ../after-3
    """
    done = checkout(context, run, call, folder, attempt=attempt, trust=trust)
    if as_json:
        show_json(done)
    say(f"Wrote {count(done.files, 'file')} to {inline(done.folder)}.")
    if done.missing:
        say(
            f"Error: {count(len(done.missing), 'file')} could not be given, as the content"
            f" was not kept or the path cannot be written: {inline(named(done.missing))}."
        )
        sys.exit(1)
