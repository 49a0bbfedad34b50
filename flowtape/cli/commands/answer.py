from pathlib import Path

import click

from flowtape._recorder.context import Context
from flowtape.cli.options import json_option, run_argument
from flowtape.cli.script_args import read_text
from flowtape.cli.text.steered import steered_text
from flowtape.cli.text.terminal import say, show_json
from flowtape.operations.running.steer import answer


@click.command("answer")
@run_argument
@click.argument("call")
@click.argument("value", metavar="VALUE|@FILE")
@json_option
@click.pass_obj
def command(context: Context, run: str, call: str, value: str, as_json: bool) -> None:
    """Answer a call that asks a person: with text, or with JSON if it has a schema.

    A live run gets the answer at once. A paused one keeps it for the next resume.

    \b
      flowtape answer last 4 'Use the staging database.'
      flowtape answer last approve '{"approved": true}'
    """
    text = read_text(Path(value[1:])) if value.startswith("@") else value
    steered = answer(context, run, call, text, typed=True)
    if as_json:
        show_json(steered)
    else:
        say(steered_text(steered))
