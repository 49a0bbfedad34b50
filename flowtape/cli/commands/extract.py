import click

from flowtape._recorder.context import Context
from flowtape._recorder.text import count
from flowtape.cli.options import attempt_option, json_option, run_argument
from flowtape.cli.text.terminal import inline, say, show_json
from flowtape.operations.store.extract import extract


@click.command("extract")
@run_argument
@click.argument("folder", metavar="DIR", type=click.Path())
@attempt_option
@json_option
@click.pass_obj
def command(context: Context, run: str, folder: str, attempt: int | None, as_json: bool) -> None:
    """Write a run's script, args, result and calls as files, into a new folder.

    \b
      flowtape extract last ../steps
    """
    done = extract(context, run, folder, attempt)
    if as_json:
        show_json(done)
    calls, files = count(done.calls, "call"), count(len(done.files), "file")
    say(f"Wrote {files}, with {calls}, to {inline(done.folder)}.")
