import click

from flowtape._recorder.context import Context
from flowtape._recorder.journal.model import Attempt
from flowtape._recorder.text import count
from flowtape.cli.options import json_option, run_argument
from flowtape.cli.text.steered import steered_text
from flowtape.cli.text.terminal import say, show_json
from flowtape.operations.running.steer import stop


@click.command("stop")
@run_argument
@click.argument("call", required=False)
@click.option("--now", is_flag=True, help="Interrupt the calls in flight, as Ctrl-C does.")
@click.option("--retry", is_flag=True, help="Start the call afresh, and do not fail it.")
@json_option
@click.pass_obj
def command(
    context: Context, run: str, call: str | None, now: bool, retry: bool, as_json: bool
) -> None:
    """Pause a live run once its calls in flight have finished, or stop one call.

    A stopped call fails, so the script gets null. The command returns when the stop has taken
    effect.

    \b
      flowtape stop last
      flowtape stop last 12 --retry
    """
    steered = stop(context, run, call, now=now, retry=retry, on_wait=_say_what_is_left)
    if as_json:
        show_json(steered)
    else:
        say(steered_text(steered))


def _say_what_is_left(attempt: Attempt) -> None:
    say(f"Waiting for {count(attempt.open_tries, 'call')} in flight; --now does not.")
